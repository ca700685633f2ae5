"""Barriers, arrivals and bad replies."""

import subprocess
import sys

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, MetricRecord

from sojourn.protocol.fleet import Outcome
from sojourn.scheduler import Chosen
from sojourn.strategies import AVFL, FADAS, FedAsync, FedAvg, FedBuff, Port
from tests.stage import Nodes, adds, answer, arrays, drives, road, stands, values


def one_round(strategy, grid):
    result, _ = strategy.train_round(1, arrays(0.0), ConfigRecord(), grid)
    return result and values(result)[0]


def three_speeds():
    """Replies of 1, 2 and 3 come after 1.4, 2.4 and 9.4 s."""
    return road(Nodes(adds(1.0, 100), adds(2.0, 200), adds(3.0, 900)), *[stands(0)] * 3)


@pytest.mark.parametrize(
    ("barrier", "closes_s", "expected"),
    [({"close_at": 2}, 2.4, 5 / 3), ({"deadline_s": 2}, 2, 1), ({"deadline_s": 60}, 9.4, 8 / 3)],
)
def test_a_round_closes_at_the_nth_reply_or_the_deadline(barrier, closes_s, expected):
    grid = three_speeds()
    assert one_round(AVFL(**barrier), grid) == pytest.approx(expected)
    assert grid.now() == pytest.approx(closes_s, abs=1e-3)


def test_an_empty_round_leaves_the_model_alone():
    strategy = FedAvg(deadline_s=1.2, fraction_evaluate=0)
    assert values(strategy.start(three_speeds(), arrays(7.0), 1).arrays) == [7]
    assert strategy.dispatcher.tally() == "3 deadline"


def test_a_vehicle_that_arrives_in_mid_round_is_scheduled():
    grid = road(Nodes(adds(1.0), adds(3.0)), stands(0), drives(-350, 10))
    strategy = AVFL(cohort=2, min_available_nodes=1)
    assert one_round(strategy, grid) == 2
    assert [attempt.start_s for attempt in strategy.dispatcher.selected] == [0, 5]


def test_an_invalid_upload_does_not_count_towards_the_barrier():
    grid = road(Nodes(adds(np.nan, 100), adds(2.0, 200)), stands(0), stands(0))
    assert one_round(AVFL(close_at=1), grid) == 2


def test_the_deadline_holds_on_the_wall_clock_and_a_late_node_is_left_in_peace():
    nodes = Nodes(adds(1.0), adds(9.0), seconds=[0, 999])
    result = AVFL(deadline_s=0.2, fraction_evaluate=0).start(nodes, arrays(0.0), 3)
    assert values(result.arrays) == [3]
    assert [message.metadata.dst_node_id for message in nodes.sent].count(11) == 1


@pytest.mark.parametrize("kind", [FedBuff, FedAsync, FADAS, Port])
def test_asynchronous_rounds_do_not_wait_for_a_slow_node_on_the_wall_clock(kind):
    nodes = Nodes(adds(1.0), adds(-99.0), seconds=[0, 999])
    result = kind(buffer_size=2).start(nodes, arrays(0.0), 3)
    assert values(result.arrays)[0] > 0
    assert len(result.train_metrics_clientapp) == len(result.evaluate_metrics_clientapp) == 3


def test_the_user_chooses_the_nodes():
    scheduler = Chosen(lambda server_round, free: [node for node in free if node != 11])
    assert one_round(AVFL(scheduler=scheduler), Nodes(adds(1.0), adds(99.0), adds(3.0))) == 2


def _set(record, key, value):
    return lambda content: content[record].update({key: value})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content["arrays"].clear(), "lacks array 'w'"),
        (_set("arrays", "v", Array(np.ones(1))), "unknown array 'v'"),
        (_set("arrays", "w", Array(np.ones(2))), "(2,)"),
        (_set("arrays", "w", Array(np.array([np.inf]))), "NaN or infinity"),
        (_set("arrays", "w", Array(np.array(["a"]))), "array 'w'"),
        (_set("arrays", "w", Array("float64", (1,), "numpy.ndarray", b"?")), "cannot be read"),
        (lambda content: content.pop("arrays"), "0 ArrayRecords"),
        (lambda content: content.update(metrics=MetricRecord()), "lacks the metric"),
        *(
            (_set("metrics", "num-examples", n), "num-examples")
            for n in (0, -1, np.nan, 1e300, [1])
        ),
        (_set("metrics", "num-steps", 0), "num-steps"),
        (lambda content: 1 / 0, "ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("kind", [AVFL, FedBuff])
def test_a_bad_reply_is_left_out_counted_and_named(kind, damage, cause, caplog):
    def broken(message, context):
        reply = answer(message, 99.0)
        damage(reply.content)
        return reply

    strategy = kind()
    assert one_round(strategy, Nodes(adds(1.0), broken)) == pytest.approx(1)
    assert strategy.dispatcher.outcomes[Outcome.FAILED] == 1
    (message,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "node 11" in message
    assert cause in message


def test_metrics_that_only_some_nodes_send_are_not_averaged():
    nodes = Nodes(adds(loss=1.0, extra=5.0), adds(loss=3.0))
    assert dict(AVFL().train_round(1, arrays(0.0), ConfigRecord(), nodes)[1]) == {"loss": 2}


def test_importing_the_strategies_loads_nothing_heavy():
    code = "import sys, sojourn.strategies, sojourn.client, sojourn.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "sumo", "traci"} & set(loaded)


def test_a_node_that_does_all_its_assigned_steps_has_finished():
    assert one_round(FedAvg(full_steps=10), Nodes(*[adds(num_steps=10, full_steps=20)] * 2)) == 1


def test_a_fraction_of_zero_trains_nobody():
    nodes = Nodes(adds(), adds())
    assert (one_round(AVFL(fraction_train=0.0), nodes), nodes.sent) == (None, [])
