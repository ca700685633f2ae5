"""Each strategy against a case that is worked out by hand."""

import math

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp import strategy as flower

from sojourn.client import dhm_mod
from sojourn.protocol.weighting import HeterogeneityMeasure, effective_steps, jensen_shannon
from sojourn.strategies import (
    AVFL,
    DHM,
    FADAS,
    EarlyStopping,
    FedAsync,
    FedAvg,
    FedBuff,
    FedNova,
    Growth,
    Port,
    Ruan,
)
from tests.stage import Nodes, adds, answer, arrays, drives, road, stands, values

UNEVEN = adds(1.0, examples=1, num_steps=10), adds(2.0, examples=3, num_steps=40)


def weight(strategy, grid, rounds=1):
    strategy.fraction_evaluate = 0
    return values(strategy.start(grid, arrays(0.0), rounds).arrays)[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"amplification": "none"}, (1 + 6) / 4),
        ({"amplification": "sqrt"}, (2 + 6) / 4),
        ({"amplification": "scheduled"}, (1 + 6) / 4),  # all 40 steps were assigned: no cap above 1
        ({"amplification": "full"}, (4 + 6) / 4),  # as FedAvg weights it would be 10/7
        ({"amplification": "full", "max_alpha": 3}, (3 + 6) / 4),
    ],
)
def test_amplification_is_not_normalised_away(options, expected):
    assert weight(AVFL(full_steps=40, **options), Nodes(*UNEVEN)) == expected


def test_avfl_also_works_in_flowers_own_loop():
    strategy = AVFL(full_steps=40, amplification="full", fraction_evaluate=0)
    assert values(flower.Strategy.start(strategy, Nodes(*UNEVEN), arrays(0.0), 2).arrays) == [5]


def test_without_a_step_count_avfl_is_fedavg():
    assert weight(AVFL(full_steps=40), Nodes(adds(1.0, 1), adds(2.0, 3))) == 1.75


def test_server_momentum():
    assert weight(AVFL(server_momentum=0.5), Nodes(adds(), adds()), 3) == 1 + 1.5 + 1.75


@pytest.mark.parametrize(("restarts", "reached"), [(False, 1 + 0.5 - 0.25), (True, 1)])
def test_momentum_that_has_overshot_can_be_dropped(restarts, reached):
    def goes_to_one(message, context):
        return answer(message, 1 - values(message.content["arrays"])[0])

    strategy = AVFL(server_momentum=0.5, restarts_momentum=restarts)
    assert weight(strategy, Nodes(goes_to_one, goes_to_one), 3) == reached


@pytest.mark.parametrize(("discounted", "kept"), [(False, 0.6), (True, 0.6 - 1 / 2)])
def test_staleness_can_count_towards_the_server_momentum(discounted, kept):
    """Both nodes start from one model, so the second update is stale by 1."""
    grid = road(Nodes(adds(1.0, 100), adds(1.0, 150)), stands(0), stands(0))
    strategy = FedAvg(buffer_size=1, server_momentum=0.6, staleness_is_momentum=discounted)
    assert weight(strategy, grid, 2) == pytest.approx(1 + (1 + kept))


def test_fedavg_drops_unfinished_work():
    assert weight(FedAvg(full_steps=40), Nodes(*UNEVEN)) == 2


def test_fedavg_equals_flowers_on_parked_traffic():
    random = np.random.default_rng(0)
    apps = [adds(random.normal(size=999).astype("f4"), int(n)) for n in random.integers(1, 999, 9)]
    model = arrays(w=random.normal(size=999).astype("f4"))
    parked = road(Nodes(*apps), *[stands(0)] * 9, traffic__source="parked")
    ours = FedAvg(fraction_evaluate=0).start(parked, model, 1)
    theirs = flower.FedAvg(fraction_evaluate=0).start(Nodes(*apps), model, 1)
    assert values(ours.arrays) == pytest.approx(values(theirs.arrays), abs=1e-6)


def test_ruan_scales_by_beta_and_counts_the_lost():
    apps = *UNEVEN, adds(examples=9999)
    grid = road(Nodes(*apps), stands(0), stands(0), drives(200, 10), train__batch_size=1)
    assert weight(Ruan(full_steps=40), grid) == (4 + 6) / (1 + 3 + 2)


def test_fednova():
    # Σp·a = (10 + 3·40)/4, and Σp·Δ/a = (1/10 + 3·2/40)/4.
    assert weight(FedNova(), Nodes(*UNEVEN)) == pytest.approx(32.5 * 0.0625)
    assert effective_steps(3, momentum=0.5) == 1 + 1.5 + 1.75


def race():
    """A fast node that adds 1 each 1.4 s, and a slow one that adds 10 each 3.4 s."""
    return road(Nodes(adds(1.0, 100), adds(10.0, 300)), stands(0), stands(0))


def test_fedbuff_discounts_a_stale_update():
    # Buffers: (fast, fast), then (slow at staleness 1, fast). The fast node restarts on each reply.
    assert weight(FedBuff(buffer_size=2), race(), 2) == pytest.approx(1 + (10 / 2**0.5 + 1) / 2)


def test_fedasync_mixes_in_models_and_not_updates():
    share = 0.6 / 3**0.5  # the slow node's model, 10, comes third, two versions late
    assert weight(FedAsync(), race(), 3) == pytest.approx((1 - share) * 1.2 + share * 10)


def test_fedasync_hinge():
    strategy = FedAsync(hinge=1, hinge_slope=2)
    assert weight(strategy, race(), 3) == pytest.approx(0.8 * 1.2 + 0.2 * 10)


def test_fadas_divides_its_rate_by_a_long_delay():
    means, squares = (0.1, 0.19, 1.171), (0.01, 0.0199, 1.019701)
    steps = [mean / math.sqrt(square) for mean, square in zip(means, squares, strict=True)]
    strategy = FADAS(buffer_size=1, server_learning_rate=1)
    assert weight(strategy, race(), 3) == pytest.approx(steps[0] + steps[1] + steps[2] / 2)


def test_port_weighs_models_by_size_freshness_and_agreement():
    grid = road(Nodes(adds(1.0, 100), adds(-10.0, 300)), stands(0), stands(0))
    stale, fresh = 300 * (3 * 10 / 11 + 0), 100 * (3 + 1)
    expected = (stale * -10 + fresh * 2) / (stale + fresh)
    assert weight(Port(buffer_size=2), grid, 2) == pytest.approx(expected)


def test_port_waits_for_a_node_at_the_staleness_bound():
    grid = road(Nodes(adds(1.0, 100), adds(1.0, 5000)), stands(0), stands(0))
    weight(Port(buffer_size=1, staleness_bound=2), grid, 3)
    assert grid.now() == pytest.approx(50.4, abs=0.01)


def test_the_heterogeneity_score():
    assert (jensen_shannon([1, 0], [0, 1]), jensen_shannon([2, 2], [1, 1])) == (1, 0)
    measure = HeterogeneityMeasure(norm_scale=4, reference=(0, 1))
    assert measure.score(2, [0, 5], 0.5) == pytest.approx(0.15 + 0.4 + 0.15)
    assert measure.score(0, [5, 0], -3) == 0.05


def scored(delta, **metrics):
    return lambda message, context: dhm_mod(message, context, adds(delta, 7, **metrics))


@pytest.mark.parametrize(
    ("off", "first", "second"),
    [
        ({}, 0.15 + 0.4 + 0.3, 0.3),
        ({"use_norm": False}, 1, 0.05),
        ({"use_similarity": False}, 0.45 / 0.6, 0.5),
        ({"use_performance": False}, 0.55 / 0.7, 0.3 / 0.7),
    ],
)
def test_dhm_weighs_by_the_terms_that_are_on(off, first, second):
    nodes = Nodes(
        scored(0.5, label_counts=[0, 4], performance=1.0),
        scored(2.0, label_counts=[4, 0], performance=0.0),
    )
    expected = (first * 0.5 + second * 2) / (first + second)
    assert weight(DHM(reference=[0, 1], **off), nodes) == pytest.approx(expected)
    assert set(nodes.answers[0].content["metrics"]) == {"num-examples", "dhm-score"}


def test_dhm_scores_a_stock_clients_norm_itself():
    assert weight(DHM(), Nodes(adds(0.5), adds(2.0))) == (0.25 + 2) / 1.5


def test_cohort_growth():
    assert [Growth(10, 20, 30, "sigmoid", 1, 10)(r) for r in (1, 9, 10, 30)] == [10, 13, 15, 20]
    assert [Growth(10, 20, 11, "linear")(r) for r in (1, 4, 11)] == [10, 13, 20]
    assert Growth(10, 20, 11, "constant")(1) == 20


def test_early_stopping_needs_patience_misses_in_a_row():
    losses = iter([9, 5, 4.95, 3, 3.5, 2.95, 0])
    strategy = AVFL(early_stopping=EarlyStopping(2, min_improvement=0.1), fraction_evaluate=0)
    result = strategy.start(
        Nodes(adds(), adds()), arrays(0.0), 9, evaluate_fn=lambda *_: {"loss": next(losses)}
    )
    assert values(result.arrays) == [5]


def test_buffers_are_averaged_and_keep_their_types():
    def node(message, context):
        reply = answer(message, num_steps=10)
        moved = {"w": np.float16([2]), "bn.running_var": np.float32([0.25])}
        reply.content["arrays"] = arrays(**moved, count=np.int64(2**40 + context.node_id * 2))
        return reply

    model = arrays(w=np.float16([1]), count=np.int64(0), **{"bn.running_var": np.float32([1])})
    strategy = AVFL(full_steps=40, amplification="full")
    result, _ = strategy.train_round(1, model, ConfigRecord(), Nodes(node, node))
    found = {name: (array.dtype, array.numpy().tolist()) for name, array in result.items()}
    assert found == {
        "w": ("float16", [5]),
        "count": ("int64", 2**40 + 21),
        "bn.running_var": ("float32", [0.25]),  # amplified, it would be −2
    }


def test_half_precision_is_summed_without_overflow():
    nodes = Nodes(*[adds(np.float16(1000), examples=60000)] * 3)
    result, _ = FedAvg().train_round(1, arrays(w=np.float16([0])), ConfigRecord(), nodes)
    assert values(result) == [1000]
