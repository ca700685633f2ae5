"""Flower's own HttpGrid, on a SuperLink in this process whose nodes' links fail on cue."""

import contextlib
import math
import time
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.run import Run
from flwr.superlink.grid import HttpGrid

from sojourn.config import settings
from sojourn.deploy.live_fleet import LiveFleet, Members
from sojourn.errors import RunFailedError
from sojourn.protocol.fleet import Outcome
from sojourn.protocol.flower_internals import set_message_id
from sojourn.rounds import grid_fleet
from sojourn.rounds.grid_fleet import GridFleet
from sojourn.strategies import FedAvg, FedBuff
from tests.desk import desk
from tests.stage import Nodes, adds, answer, arrays, values

STALL_S = 30  # after which a silent upload expires, as it does after 180 s on a real SuperLink


class Runtime:
    """A SuperLink's Runtime API. Node 10 + i adds `deltas[i]` to the model."""

    def __init__(self, *deltas):
        self.deltas = dict(enumerate(deltas, 10))
        self.silent_until_s = {}  # by node: the last part of its reply comes only then
        self.deaf = set()  # the nodes whose messages are lost on the way down
        self.failures, self.calls, self.received = Counter(), Counter(), Counter()
        self.expiry_s, self.garbles = time.monotonic() + STALL_S, set()
        self.objects, self._unread, self._senders = {}, [], {}
        self.grid = HttpGrid(token="token")
        self.grid.set_run(Run.create_empty(0))
        self.grid._client = self

    def cut(self, *nodes, seconds=math.inf):
        self.silent_until_s |= dict.fromkeys(nodes, time.monotonic() + seconds)

    def GetNodes(self, request):
        self._count("GetNodes")
        return SimpleNamespace(nodes=[SimpleNamespace(node_id=node) for node in self.deltas])

    def PushMessages(self, request):
        self._count("PushMessages")
        known = [m.metadata.dst_node_id in self.deltas for m in request.messages_list]
        ids = [m.metadata.message_id * k for m, k in zip(request.messages_list, known, strict=True)]
        self._unread += [i for i in ids if i and i not in self._unread]
        parts = [i for tree in request.message_object_trees for i in _ids(tree)]
        return SimpleNamespace(message_ids=ids, objects_to_push=parts, session_id="")

    def PushObject(self, request):
        self._count("PushObject")
        self.objects[request.object_id] = request.object_content
        return SimpleNamespace(stored=True)

    def PullMessages(self, request):
        self._count("PullMessages")
        read = [i for i in self._unread if i in request.message_ids]
        self._unread = [i for i in self._unread if i not in read]
        replies = [reply for reply in map(self._answer, read) if reply]
        return SimpleNamespace(
            messages_list=[message_to_proto(remove_content_from_message(r)) for r in replies],
            message_object_trees=[get_object_tree(reply) for reply in replies],
        )

    def PullObject(self, request):
        self._count("PullObject")
        sender, now_s = self._senders.get(request.object_id), time.monotonic()
        has_come = now_s >= self.silent_until_s.get(sender, 0)
        return SimpleNamespace(
            object_found=has_come or now_s < self.expiry_s,
            object_available=has_come,
            object_content=b"?" if sender in self.garbles else self.objects[request.object_id],
        )

    def ConfirmMessageReceived(self, request):
        self._count("ConfirmMessageReceived")

    def _answer(self, message_id):
        message = inflate_object_from_contents(message_id, self.objects, keep_object_contents=True)
        set_message_id(message, message_id)
        self.received[node := message.metadata.dst_node_id] += 1
        if node in self.deaf:
            return None
        reply = answer(message, self.deltas[node])
        if message.metadata.message_type == "evaluate":
            reply.content = RecordDict(
                {"metrics": MetricRecord({"num-examples": 1, "delta": self.deltas[node]})}
            )
        set_message_id(reply, reply.object_id)
        self.objects |= {i: part.deflate() for i, part in get_all_nested_objects(reply).items()}
        self._senders[reply.object_id] = node
        return reply

    def _count(self, call):
        self.calls[call] += 1
        if self.failures[call] > 0:
            self.failures[call] -= 1
            request = httpx.Request("POST", "http://127.0.0.1")
            httpx.Response(500, request=request).raise_for_status()


def _ids(tree):
    return [tree.object_id, *(i for child in tree.children for i in _ids(child))]


@pytest.fixture(params=["stock", "deployed"])
def grid_of(request):
    with contextlib.ExitStack() as stack:

        def make(runtime):
            if request.param == "stock":
                return runtime.grid
            url = stack.enter_context(desk(lambda: runtime.deltas))
            fleet = LiveFleet(Members(runtime.grid, url, 3600), settings.load({}))
            fleet.overhead_s, fleet.poll_s = 0.0, 0.02
            return fleet

        yield make


def change(strategy, grid, number=1):
    """What one round adds to the model. It must not have waited for an upload to expire."""
    began_s = time.monotonic()
    result, _ = strategy.train_round(number, arrays(0.0), ConfigRecord(), grid)
    assert time.monotonic() - began_s < STALL_S / 2
    return result and values(result)[0]


def questions(*nodes):
    return [Message(RecordDict({"arrays": arrays(0.0)}), node, "train") for node in nodes]


def senders(replies):
    return [reply.metadata.src_node_id for reply in replies]


def test_a_round_closes_without_cut_nodes_and_uses_them_once_they_are_back(grid_of):
    runtime, strategy = Runtime(10.0, 1.0, 10.0, 3.0), FedAvg(deadline_s=1)
    grid = grid_of(runtime)
    runtime.cut(10, 12)
    assert change(strategy, grid) == 2
    assert strategy.dispatcher.outcomes == {Outcome.DELIVERED: 2, Outcome.DEADLINE: 2}
    runtime.silent_until_s.clear()
    strategy.deadline_s = 60
    assert change(strategy, grid, 2) == 6
    assert runtime.calls["ConfirmMessageReceived"] == 8  # the two late replies were cleared away


def test_a_slow_upload_counts_if_it_ends_in_time(grid_of):
    runtime = Runtime(1.0, 3.0)
    runtime.cut(10, seconds=0.5)
    assert change(FedAvg(deadline_s=60), grid_of(runtime)) == 2


def test_an_asynchronous_strategy_goes_on_past_a_cut_node():
    runtime, strategy = Runtime(10.0, 1.0), FedBuff(buffer_size=1, fraction_evaluate=0)
    runtime.cut(10)
    assert values(strategy.start(runtime.grid, arrays(0.0), 3).arrays) == [3]
    assert time.monotonic() < runtime.expiry_s


def test_an_asynchronous_strategy_asks_again_for_a_message_that_was_lost():
    runtime, strategy = Runtime(1.0, 1.0), FedBuff(buffer_size=1000, fraction_evaluate=0)
    runtime.deaf.add(10)
    strategy.start(runtime.grid, arrays(0.0), num_rounds=4, timeout=0.25)
    assert strategy.dispatcher.outcomes[Outcome.LINK_LOST] >= 1
    assert runtime.received[10] >= 2


@pytest.mark.parametrize("fault", ["expires", "garbled"])
def test_an_upload_that_cannot_be_read_costs_only_its_own_update(fault, caplog):
    runtime = Runtime(10.0, 1.0)
    if fault == "expires":
        runtime.cut(10)
        runtime.expiry_s = 0
    else:
        runtime.garbles.add(10)
    assert change(FedAvg(deadline_s=60), runtime.grid) == 1
    assert "Left out the reply of node 10" in caplog.text


def test_a_node_that_lost_its_message_is_asked_again(grid_of, monkeypatch):
    monkeypatch.setattr(grid_fleet, "MIN_GRACE_S", 0.1, raising=False)
    runtime, strategy = Runtime(3.0, 1.0), FedAvg(deadline_s=0.7)
    grid = grid_of(runtime)
    runtime.deaf.add(10)
    assert change(strategy, grid) == 1
    runtime.deaf.clear()
    strategy.deadline_s = 10
    assert change(strategy, grid, 2) == 2


def test_a_silent_node_is_asked_ever_more_rarely_until_it_answers():
    runtime, clock = Runtime(1.0), SimpleNamespace(now_s=0)
    fleet = GridFleet(runtime.grid)
    fleet.now = lambda: clock.now_s

    def busy_s():
        began_s = clock.now_s
        fleet.cancel(fleet.push_messages(questions(10)))
        while not len(fleet.statuses()) and clock.now_s < 1000:
            clock.now_s += 1
            fleet.wait_until(0)
        return clock.now_s - began_s

    runtime.deaf.add(10)
    assert [busy_s() for _ in range(3)] == [15, 30, 60]
    runtime.deaf.clear()
    assert senders(fleet.ask(questions(10), 60)) == [10]
    runtime.deaf.add(10)
    assert busy_s() == 15


def test_a_simulated_node_stays_busy_until_it_answers():
    fleet = GridFleet(Nodes(adds(), seconds=[math.inf]))
    fleet.cancel(fleet.push_messages(questions(10)))
    fleet.now = lambda: 1e6
    fleet.wait_until(0)
    assert len(fleet.statuses()) == 0


def test_a_cut_helper_holds_up_no_other_answer():
    runtime = Runtime(1.0, 1.0)
    runtime.cut(10)
    fleet = GridFleet(runtime.grid)
    for _ in range(2):  # the second time, it is still busy with the first question
        assert senders(fleet.ask(questions(10, 11), 0.5)) == [11]
    assert time.monotonic() < runtime.expiry_s


def test_evaluation_ends_at_the_deadline_without_a_cut_node():
    class CutAfterTraining(FedAvg):
        def configure_evaluate(self, *arguments):
            runtime.cut(10)
            return super().configure_evaluate(*arguments)

    runtime = Runtime(10.0, 1.0)
    result = CutAfterTraining(deadline_s=1).start(runtime.grid, arrays(0.0), 1)
    assert result.evaluate_metrics_clientapp[1]["delta"] == 1
    assert time.monotonic() < runtime.expiry_s


@pytest.mark.parametrize(
    "call", ["PushMessages", "PushObject", "PullMessages", "PullObject", "ConfirmMessageReceived"]
)
def test_a_request_that_fails_once_loses_nothing(call):
    runtime = Runtime(1.0, 3.0)
    runtime.failures[call] = 1
    assert change(FedAvg(deadline_s=60), runtime.grid) == 2
    assert runtime.received == {10: 1, 11: 1}


def test_messages_that_cannot_be_sent_are_lost_and_the_next_round_goes_on(caplog):
    runtime, strategy = Runtime(1.0, 3.0), FedAvg(deadline_s=60)
    runtime.failures.update(PushMessages=3, GetNodes=1)
    assert [change(strategy, runtime.grid, number) for number in (1, 2)] == [None, 2]
    assert strategy.dispatcher.outcomes[Outcome.LINK_LOST] == 2
    assert "failed to send messages" in caplog.text


def test_a_grid_that_keeps_failing_ends_the_run(monkeypatch):
    monkeypatch.setattr(grid_fleet, "MAX_OUTAGE_S", 0.1, raising=False)
    runtime = Runtime(1.0, 3.0)
    runtime.failures["PullMessages"] = math.inf
    with pytest.raises(RunFailedError, match=r"failed to fetch replies.*500"):
        change(FedAvg(deadline_s=60), runtime.grid)


def test_messages_that_the_superlink_refuses_are_lost_at_once():
    fleet = GridFleet(Runtime(1.0).grid)
    ids = fleet.push_messages(questions(98, 10, 99))
    lost = [(ending.message_id, ending.outcome) for ending in fleet.endings()]
    assert lost == [(ids[0], Outcome.LINK_LOST), (ids[2], Outcome.LINK_LOST)]


def test_many_cut_uploads_are_not_each_asked_for_at_every_poll():
    runtime = Runtime(*[1.0] * 100)
    runtime.cut(*runtime.deltas)
    fleet = GridFleet(runtime.grid)
    fleet.push_messages(questions(*runtime.deltas))
    fleet.wait_until(0)
    runtime.calls.clear()
    began_s = time.monotonic()
    fleet.sleep(1)
    assert runtime.calls["PullMessages"] == 0
    assert 0 < runtime.calls["PullObject"] <= 100 * (3 + time.monotonic() - began_s)
