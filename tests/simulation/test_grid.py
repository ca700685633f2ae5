import math
from unittest import mock

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st

from sojourn.errors import RunFailedError
from sojourn.protocol.fleet import Assignment, Outcome
from sojourn.protocol.records import bits
from sojourn.radio import ofdma
from sojourn.scheduler import Greedy
from sojourn.simulation import MobileGrid
from sojourn.strategies import AVFL
from tests.stage import Nodes, adds, answer, arrays, drives, road, stands, values

MODEL = arrays(*np.zeros(156_250))  # 10 Mbit
# At 150 m the paper's channel gives 23 dBm an SNR of 23 − 40 − 87.04 + 104 = −0.04 dB on 10 MHz.
UP_BPS = 10e6 * math.log2(1 + 10**-0.004365)
# The unit spreads 30 dBm over 50 MHz, which is 23.01 dBm on a vehicle's 10 MHz.
DOWN_BPS = 10e6 * math.log2(1 + 10**-0.003335)
ROUGH = {"radio__channel": "umi", "radio__shadowing": True, "radio__fading": True}


def ask(node, model=MODEL, **assigned):
    config = ConfigRecord(Assignment(**assigned).to_config())
    return Message(RecordDict({"arrays": model, "config": config}), node, "train")


def endings(grid, *messages):
    grid.push_messages(messages)
    found = []
    while len(found) < len(messages):
        grid.wait_until(math.inf)
        found += grid.endings()
    return found


def test_a_turn_takes_overhead_download_compute_overhead_and_upload():
    grid, message = road(Nodes(adds(examples=300)), stands(150)), ask(10)
    (reply,) = grid.send_and_receive([message])
    transfers_s = bits(message.content) / DOWN_BPS + bits(reply.content) / UP_BPS
    assert transfers_s == pytest.approx(2.01, abs=0.01)
    assert grid.now() == pytest.approx(0.2 + 3 + 0.2 + transfers_s, rel=1e-5)


def test_two_uploads_on_one_noma_sub_channel_get_the_rates_of_successive_cancellation():
    noma = {"radio__access": "noma", "radio__sub_channels": 1, "radio__bandwidth_mhz": 10}
    grid = road(Nodes(adds(), adds()), stands(150), stands(150), **noma)
    first, last = endings(grid, ask(10), ask(11))
    snr, size = 10**-0.004365, bits(grid.pull_messages([first.message_id])[0].content)
    # The signal that is decoded first has the other as noise, and leaves it a hundredth of itself.
    decoded_first_bps, decoded_last_bps = (
        10e6 * math.log2(1 + snr / (1 + share * snr)) for share in (1, 0.01)
    )
    together_s = size / decoded_last_bps
    alone_s = (size - decoded_first_bps * together_s) / UP_BPS
    assert first.time_s - first.timing.upload_s == pytest.approx(together_s, rel=1e-4)
    assert last.time_s - first.time_s == pytest.approx(alone_s, rel=1e-4)


def test_packet_loss_stretches_transfers():
    grid = road(Nodes(adds(examples=300)), stands(150), radio__packet_loss=0.5)
    grid.send_and_receive([ask(10)])
    assert grid.now() == pytest.approx(3.4 + 2 * 2.013, abs=0.01)


def test_an_upload_waits_for_its_slot_and_keeps_to_its_bandwidth():
    (ending,) = endings(road(Nodes(adds()), stands(150)), ask(10, slot_s=20, bandwidth_hz=5e6))
    assert ending.time_s == pytest.approx(20 + 2 / math.log2(1 + 2 * 0.99), abs=0.01)


def test_two_uploads_share_a_narrow_band():
    grid = road(Nodes(adds(), adds()), stands(150), stands(-150), radio__bandwidth_mhz=10)
    both = endings(grid, ask(10, slot_s=20), ask(11, slot_s=20))
    assert [e.time_s for e in both] == pytest.approx([20 + 2 / math.log2(2.98)] * 2, abs=0.01)


def test_a_passing_vehicle_contends_like_any_other():
    busy = {"radio__bandwidth_mhz": 10, "radio__passing_activity": 1}
    grid = road(Nodes(adds()), stands(150), stands(20), **busy)
    assert grid.get_node_ids() == [10]
    assert endings(grid, ask(10, slot_s=20))[0].time_s == pytest.approx(21.27, abs=0.01)


def test_a_vehicle_that_drives_off_never_answers():
    grid = road(Nodes(adds(examples=2000)), drives(0, 30))
    assert grid.send_and_receive([ask(10)], timeout=60) == []
    assert (grid.now(), grid.get_node_ids()) == (11, [])


def test_a_second_unit_takes_the_vehicle_over():
    grid = road(Nodes(adds(examples=1500)), drives(0, 30), roadside__positions="0,0; 500,0")
    assert len(grid.send_and_receive([ask(10)])) == 1


def test_a_handover_pauses_a_transfer():
    def delivered_s(pause_s):
        units = {"roadside__positions": "0,0; 200,0", "radio__handover_s": pause_s}
        return endings(road(Nodes(adds()), drives(89.9, 1), **units), ask(10, slot_s=10))[0].time_s

    assert delivered_s(0.5) - delivered_s(0) == pytest.approx(0.5, abs=0.01)


def test_a_second_without_signal_loses_the_link():
    (ending,) = endings(road(Nodes(adds()), stands(900), roadside__radius_m=1000), ask(10))
    assert (ending.outcome, ending.time_s) == (Outcome.LINK_LOST, pytest.approx(1.2))


def test_looking_does_not_move_time_and_waiting_ends_on_an_arrival():
    grid = road(Nodes(adds()), drives(-400, 10))
    assert [grid.get_node_ids() for _ in range(9)] == [[]] * 9
    assert grid.now() == 0
    grid.wait_until(50)
    assert (grid.now(), grid.get_node_ids()) == (10, [10])


def test_a_trip_that_vanishes_and_returns_keeps_its_owner():
    def flickers(t):
        return None if t == 3 else (0, 0)

    grid = road(Nodes(adds(), adds()), flickers)
    grid.wait_until(3.5)
    assert grid.get_node_ids() == []
    grid.wait_until(9)
    assert (grid.now(), grid.get_node_ids()) == (4, [10])


def test_a_new_trip_takes_the_longest_idle_owner():
    def during(start, stop):
        return lambda t: (0, 0) if start <= t < stop else None

    grid = road(Nodes(adds(), adds()), during(0, 5), during(0, 2), during(7, 99))
    grid.wait_until(50)
    assert (grid.now(), grid.get_node_ids()) == (7, [11])


def test_a_stock_strategy_that_polls_for_nodes_lets_time_pass():
    grid = road(Nodes(adds(), adds()), stands(0), drives(-400, 10))
    result = FedAvg(fraction_evaluate=0).start(grid, arrays(0.0), num_rounds=1)
    assert values(result.arrays) == [1]
    assert grid.now() > 10


def test_a_stock_strategy_does_not_wait_past_the_end_of_the_traffic():
    grid = road(Nodes(adds(), adds()), stands(0), seconds=5)
    with pytest.raises(RunFailedError, match="traffic-ended"):
        FedAvg().start(grid, arrays(0.0))


def test_a_wrapped_app_keeps_its_state_on_the_real_highway():
    def counts(message, context):
        context.state["turns"] = ConfigRecord({"n": context.state.get("turns", {"n": 0})["n"] + 1})
        return answer(message, examples=10)

    nodes = Nodes(*[counts] * 3)
    with MobileGrid(nodes, {"traffic.source": "highway"}) as grid:
        FedAvg(fraction_evaluate=0).start(grid, arrays(0.0), num_rounds=4)
    assert sum(c.state["turns"]["n"] for c in nodes.contexts.values()) == len(nodes.sent) >= 8


trips = st.lists(st.tuples(st.integers(-700, 300), st.integers(5, 40)), min_size=2, max_size=10)


def attempts_on(paths, seed=0, **settings):
    def obeys(message, context):
        return answer(message, num_steps=Assignment.of(message).steps)

    grid = road(Nodes(*[obeys] * 6), *paths, seconds=40, seed=seed, **ROUGH | settings)
    strategy = AVFL(
        scheduler=Greedy(), full_steps=20, cohort=4, deadline_s=12, min_available_nodes=1
    )
    attempts = []
    for number in range(1, 5):
        strategy.train_round(number, MODEL, ConfigRecord(), grid)
        attempts += strategy.dispatcher.selected
    return attempts


@given(trips, st.integers(0, 99))
def test_no_cell_ever_exceeds_its_band(starts, seed):
    with mock.patch.object(ofdma, "link_rates_bps", wraps=ofdma.link_rates_bps) as rates:
        crowded = {"radio__bandwidth_mhz": 15, "radio__passing_activity": 0.5}
        paths = [stands(0)] + [drives(*start) for start in starts]
        attempts_on(paths, seed, roadside__positions="0,0; 400,0", **crowded)
    assert rates.call_count
    for (links, granted_hz, *_), _ in rates.call_args_list:
        for cell in (0, 1):
            here = links.cell == cell
            uplinks_hz = granted_hz[here & (links.broadcast == ofdma.UPLINK)].sum()
            groups = set(links.broadcast[here]) - {ofdma.UPLINK}
            downlinks_hz = sum(granted_hz[here & (links.broadcast == g)].max() for g in groups)
            assert uplinks_hz + downlinks_hz <= 15e6 * (1 + 1e-9)


@given(st.integers(-290, 290), st.integers(5, 40), st.floats(-1, 1), st.integers(0, 99))
def test_nothing_is_delivered_out_of_coverage(x, speed, lead_s, seed):
    leaves_s = (300 - x) / speed
    grid = road(Nodes(adds()), drives(x, speed), seed=seed, **ROUGH)
    (ending,) = endings(grid, ask(10, arrays(*np.zeros(9999)), slot_s=leaves_s - lead_s))
    assert ending.outcome is not Outcome.DELIVERED or ending.time_s <= leaves_s


@given(trips, st.integers(1, 25), st.integers(-40, 40))
def test_a_vehicles_future_does_not_change_a_decision_already_due(starts, split_s, new_speed):
    def swerves(x, speed):
        return lambda t: (x + speed * min(t, split_s) + new_speed * max(t - split_s, 0), 0)

    def due(paths):
        return [
            (a.round, a.vehicle, a.start_s, a.assignment, a.predicted_sojourn_s)
            for a in attempts_on([stands(0), *paths])
            if a.start_s <= split_s
        ]

    assert due([drives(*s) for s in starts]) == due([swerves(*s) for s in starts]) != []
