"""What a server may count on, of every Fleet alike."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from sojourn.config import settings
from sojourn.deploy.live_fleet import LiveFleet
from sojourn.protocol.fleet import Assignment, Outcome
from sojourn.rounds.grid_fleet import GridFleet
from sojourn.storage.state import Decoder, Encoder
from sojourn.strategies import AVFL
from tests.deploy.members import members
from tests.stage import Nodes, adds, arrays, road, stands, values

QUICK, SLOW, HELPER = 10, 11, 12


def nodes():
    """On any clock, the first answers at once and the second takes minutes."""
    return Nodes(adds(1.0, 1), adds(5.0, 50_000), adds(9.0), seconds=[0, 999])


def plain(monkeypatch):
    return GridFleet(nodes())


def simulated(monkeypatch):
    return road(nodes(), stands(0), stands(50), stationary=1, seconds=9999)


def live(monkeypatch):
    config = settings.load({"roadside.positions": "0,0", "radio.overhead-s": 0})
    return LiveFleet(members(nodes(), monkeypatch, [HELPER]), config)


@pytest.fixture(params=[plain, simulated, live], ids=lambda make: make.__name__)
def make(request, monkeypatch):
    def made():
        fleet = request.param(monkeypatch)
        fleet.set_aside([HELPER])
        return fleet

    return made


def request_to(node):
    config = ConfigRecord(Assignment(steps=5).to_config())
    return Message(RecordDict({"arrays": arrays(0.0), "config": config}), node, "train")


def next_endings(fleet):
    give_up_s = fleet.now() + 30
    while not (endings := fleet.endings()) and fleet.now() < give_up_s:
        fleet.wait_until(give_up_s)
    return endings


def test_its_vehicles_are_listed_and_its_helpers_are_not(make):
    fleet = make()
    fleet.wait_for_vehicles(2)
    table = fleet.statuses()
    assert (table.node_id.tolist(), fleet.size) == ([QUICK, SLOW], 2)
    assert {len(column) for column in vars(table).values()} == {2}
    assert fleet.cells.covers(table.position_m).all()
    assert HELPER in fleet.stationary()
    assert len(fleet.steps_left()) == 2
    assert (fleet.steps_left() >= 10).all()


def test_a_reply_ends_its_message_once_and_waits_to_be_fetched(make):
    fleet = make()
    began_s = fleet.now()
    quick, slow = fleet.push_messages([request_to(QUICK), request_to(SLOW)])
    (ending,) = next_endings(fleet)
    assert (ending.message_id, ending.outcome) == (quick, Outcome.DELIVERED)
    assert quick != slow
    assert began_s <= ending.time_s <= fleet.now()
    assert fleet.endings() == []
    (reply,) = fleet.pull_messages([quick])
    assert (reply.metadata.src_node_id, values(reply.content["arrays"])) == (QUICK, [1])
    if timing := ending.timing:
        assert began_s <= timing.downloaded_s <= timing.trained_s <= ending.time_s
        assert timing.bits > 2 * 8 * arrays(0.0).count_bytes()


def test_a_cancelled_message_never_ends(make):
    fleet = make()
    ids = fleet.push_messages([request_to(QUICK), request_to(SLOW)])
    fleet.sleep(0.5)  # the first has arrived unseen, and the second is at work
    timings = fleet.cancel(ids)
    fleet.sleep(0.1)
    assert fleet.endings() == []
    assert set(timings) in (set(), set(ids))
    assert QUICK in fleet.statuses().node_id


def test_a_helper_can_be_asked_while_a_vehicle_works(make):
    fleet = make()
    fleet.push_messages([request_to(SLOW)])
    (reply,) = fleet.ask([request_to(HELPER)], 30)
    assert values(reply.content["arrays"]) == [9]
    assert fleet.endings() == []


def test_listeners_hear_only_vehicles_in_reach(make):
    fleet, heard = make(), []
    fleet.listen(heard.append)
    assert len(heard) == (fleet.cells.radius_m < np.inf)  # without cells there are no beacons
    assert all(each.node_id.tolist() == [QUICK, SLOW] for each in heard)


def test_its_clock_goes_on_from_a_checkpoint(make):
    fleet, encoder = make(), Encoder()
    fleet.sleep(0.3)
    state = fleet.state_dict()
    encoded, saved_s = encoder.encode(state), fleet.now()
    resumed = make()
    resumed.load_state_dict(Decoder(bytes(encoder.blob)).decode(encoded))
    assert 0.3 <= resumed.now() < saved_s + 5


def test_a_round_closes_without_the_slow_vehicle(make):
    rule = AVFL(close_at=1, cohort=2, deadline_s=30)
    model, _ = rule.train_round(1, arrays(0.0), ConfigRecord(), make())
    assert (values(model), rule.dispatcher.tally()) == ([1], "1 delivered, 1 deadline")
