"""The wrapper and its mod, on a stock Grid and on the road."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower

from sojourn.client import SecureAggregationMod, dhm_mod, secure_aggregation_mod
from sojourn.errors import InputError, RunFailedError
from sojourn.privacy import keys
from sojourn.privacy.vault import FileVault, MemoryVault
from sojourn.protocol import masked_round
from sojourn.protocol.fleet import Outcome
from sojourn.strategies import (
    AVFL,
    DHM,
    FADAS,
    FedAsync,
    FedAvg,
    FedBuff,
    FedNova,
    Port,
    Ruan,
    SecureAggregation,
)
from tests.stage import Nodes, adds, answer, arrays, drives, road, stands, values

RELAYED = SecureAggregationMod(relayed_keys=True)
THREE = [
    adds(1.0, 1, num_steps=10, label_counts=[1, 1]),
    adds(2.0, 3, num_steps=40, label_counts=[1, 1]),
    adds(-0.5, 4, num_steps=20, label_counts=[1, 0]),
]


def with_mods(train, *mods):
    app = ClientApp(mods=list(mods))
    app.train()(train)
    return app


def masked(strategy, **options):
    return SecureAggregation(strategy, relayed_keys=True, min_cohort=3, max_weight=1000, **options)


def relaying(*apps):
    return Nodes(*(with_mods(app, RELAYED, dhm_mod) for app in apps))


def weight(strategy, grid, rounds=1):
    return values(strategy.start(grid, arrays(0.0), rounds).arrays)[0]


def test_masked_avfl_and_dhm_by_hand(caplog):
    avfl = AVFL(full_steps=40, amplification="full", fraction_evaluate=0)
    assert weight(masked(avfl), relaying(*THREE)) == pytest.approx((4 + 6 - 4) / 8, abs=1e-3)
    dhm = DHM(use_similarity=False, fraction_evaluate=0)
    assert weight(masked(dhm), relaying(*THREE)) == pytest.approx((1 + 2 - 0.25) / 2.5, abs=1e-6)
    assert "merely curious" in caplog.text


@pytest.mark.parametrize(
    "kind",
    [
        *(
            AVFL,
            DHM,
            FedAvg,
            partial(AVFL, full_steps=40, amplification="sqrt", server_momentum=0.5),
        ),
        *(partial(Ruan, full_steps=40), partial(FedNova, local_momentum=0.5)),
        *(flower.FedAvg, flower.FedAvgM, flower.FedAdam, flower.FedYogi, flower.FedAdagrad),
        partial(flower.FedProx, proximal_mu=0.1),
    ],
)
def test_a_masked_strategy_equals_its_plain_form(kind):
    plain = weight(kind(fraction_evaluate=0), Nodes(*(with_mods(a, dhm_mod) for a in THREE)), 2)
    found = weight(masked(kind(fraction_evaluate=0)), relaying(*THREE), 2)
    assert found == pytest.approx(plain, abs=2e-3)


def test_buffers_pass_through_the_mask_unamplified():
    def node(message, context):
        reply = answer(message, 3, examples=100, num_steps=10)
        reply.content["arrays"]["n"] = arrays(n=np.int64(5000))["n"]
        return reply

    model = arrays(w=np.float32([0]), n=np.int64(0), **{"a.running_var": np.float32([1])})
    strategy = masked(AVFL(full_steps=40, amplification="full"))
    result, _ = strategy.train_round(1, model, ConfigRecord(), relaying(node, node, node))
    found = [array.numpy().item() for array in result.values()]
    assert found == pytest.approx([12, 5000, 4], abs=1e-3)


@pytest.mark.parametrize("kind", [FedAsync, Port, flower.Krum, flower.FedMedian, flower.QFedAvg])
def test_a_strategy_that_needs_single_updates_is_refused(kind):
    strategy = kind(client_learning_rate=0.1) if kind is flower.QFedAvg else kind()
    with pytest.raises(InputError, match=r"secure-aggregation\.enabled"):
        masked(strategy)


@pytest.mark.parametrize(
    ("strategy", "nodes", "setting"),
    [
        (AVFL(), 2, "number of nodes"),
        (AVFL(close_at=2), 4, "close_at"),
        (AVFL(cohort=2), 4, "cohort"),
        (flower.FedAvg(fraction_train=0.5), 4, "fraction_train"),
    ],
)
def test_a_cohort_below_the_minimum_fails_before_round_one(strategy, nodes, setting):
    grid = relaying(*[adds()] * nodes)
    with pytest.raises(InputError, match=setting):
        weight(masked(strategy, patience_s=0.1), grid)
    assert not any("arrays" in message.content for message in grid.sent)


def test_nothing_falls_back_to_plaintext():
    grid = relaying(adds(), adds())
    assert weight(AVFL(fraction_evaluate=0), grid) == 0
    assert all("does not mask" in reply.error.reason for reply in grid.answers)
    mixed = Nodes(*[with_mods(adds(1.0), RELAYED)] * 3, adds(99.0))
    assert weight(masked(AVFL(fraction_evaluate=0)), mixed) == pytest.approx(1, abs=1e-3)


def test_a_report_holds_only_the_listed_fields():
    grid = relaying(*[adds(1.0, 7, num_steps=2, loss=0.3)] * 3)
    weight(masked(AVFL(fraction_evaluate=0)), grid)
    report = next(a for a in grid.answers if "metrics" in a.content).content
    assert {name: set(record) for name, record in report.items()} == {
        masked_round.FIELDS: {"header"},
        masked_round.WORDS: {"words"},
        "metrics": {"num-steps"},
    }


@pytest.mark.parametrize("trick", ["replay", "other model", "other terms"])
def test_a_bad_report_is_refused_alone(trick):
    honest, seen = with_mods(adds(1.0), RELAYED), []

    def first(message, context):
        seen.append(honest(message, context))
        return seen[-1]

    def odd(message, context):
        if trick == "other model":
            message.content["arrays"] = arrays(5.0)
        if trick == "other terms":
            config = message.content["config"]
            config[masked_round.CONFIG_KEY] = config[masked_round.CONFIG_KEY].replace("1000", "999")
        reply = honest(message, context)
        reply.content = seen[-1].content if trick == "replay" else reply.content
        return reply

    strategy = masked(AVFL(fraction_evaluate=0))
    assert weight(strategy, Nodes(first, honest, honest, odd)) == pytest.approx(1, abs=1e-3)
    assert +strategy.dispatcher.outcomes == {Outcome.DELIVERED: 3, Outcome.FAILED: 1}


def test_below_the_minimum_nothing_opens():
    apps = [with_mods(adds(num_steps=20), RELAYED)] * 5
    grid = road(Nodes(*apps), stands(0), stands(0), drives(250, 30), stationary=2)
    strategy = masked(FedAvg(deadline_s=30, fraction_evaluate=0))
    assert weight(strategy, grid) == 0
    assert +strategy.dispatcher.outcomes == {Outcome.BELOW_COHORT: 2, Outcome.LEFT_COVERAGE: 1}


def test_asynchronous_batches_are_discounted_whole():
    fast, slow = adds(1.0, num_steps=2), adds(4.0, num_steps=3)
    nodes = Nodes(*(with_mods(app, RELAYED) for app in [fast] * 3 + [slow] * 3 + [fast] * 2))
    strategy = masked(FedBuff(buffer_size=3, fraction_evaluate=0))
    found = weight(strategy, road(nodes, *[stands(0)] * 6, stationary=2), 2)
    assert found == pytest.approx(1 + 4 / 2**0.5, abs=1e-5)


def test_masked_fadas_takes_its_first_step():
    strategy = masked(FADAS(buffer_size=3, server_learning_rate=0.5, fraction_evaluate=0))
    assert weight(strategy, relaying(*[adds()] * 3)) == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize("floor", [{"min_cohort": 4}, {"min_helpers": 3}])
def test_a_node_on_relayed_keys_keeps_its_own_floor(floor):
    app = with_mods(adds(1.0), SecureAggregationMod(relayed_keys=True, **floor))
    assert weight(masked(AVFL(fraction_evaluate=0)), grid := Nodes(*[app] * 3)) == 0
    assert "the node asks for at least" in grid.answers[-1].error.reason


@pytest.fixture
def certified(tmp_path):
    """A roster, and the configurations of two helpers and three vehicles with vaults on disk."""
    authority = keys.Authority(MemoryVault())
    vaults = [FileVault.create(tmp_path / f"{index}.vault") for index in range(5)]
    for vault in vaults[:2]:
        keys.pin(vault, authority.public_key)
    for vault in vaults[2:]:
        keys.pin(vault, authority.public_key, authority.certify(keys.vehicle_key(vault)))
    roster = authority.sign_roster([keys.helper_key(vault) for vault in vaults[:2]], 3)
    return roster, [{"vault": str(vault.path)} for vault in vaults]


def test_certified_nodes_train_while_a_helper_is_down_for_a_time(certified):
    roster, configs = certified
    app, outages = with_mods(adds(1.0, 100), secure_aggregation_mod), [True, True]

    def flaky(message, context):
        if "headers" in masked_round.fields_of(message) and outages and outages.pop():
            raise ConnectionError
        return app(message, context)

    grid = Nodes(flaky, *[app] * 4, configs=configs)
    strategy = SecureAggregation(AVFL(fraction_evaluate=0), roster, patience_s=2)
    assert weight(strategy, grid, 2) == pytest.approx(2, abs=1e-3)
    assert {m.metadata.dst_node_id for m in grid.sent if "arrays" in m.content} == {
        12,
        13,
        14,
    }
    outages += [True] * 999
    with pytest.raises(RunFailedError, match="stayed down"):
        weight(SecureAggregation(AVFL(), roster, patience_s=0.2), grid)


def test_asked_again_a_vehicle_sends_the_same_bytes_and_refuses_relayed_keys(certified):
    roster, configs = certified
    app = with_mods(adds(1.0, 100), secure_aggregation_mod)
    grid = Nodes(*[app] * 5, configs=configs)
    weight(SecureAggregation(AVFL(fraction_evaluate=0), roster), grid)
    message, reply = next(
        p for p in zip(grid.sent, grid.answers, strict=True) if "arrays" in p[0].content
    )
    assert (
        app(message, grid.contexts[message.metadata.dst_node_id]).content.object_id
        == reply.content.object_id
    )

    strategy = masked(AVFL(fraction_evaluate=0))
    assert weight(strategy, grid) == 0
    assert "not signed" in grid.answers[-1].error.reason


def test_a_vehicle_bounds_alpha_whatever_the_server_asks():
    strategy = masked(AVFL(full_steps=400, amplification="full", max_alpha=8, fraction_evaluate=0))
    greedy = replace(strategy.strategy.full_weighting(), max_alpha=1e3)
    strategy._weighting = lambda: greedy
    assert weight(strategy, relaying(*[adds(1.0, 900, num_steps=1)] * 3)) == pytest.approx(
        8, abs=1e-3
    )


def test_a_masked_variance_is_never_negative():
    model = arrays(w=np.zeros(1), **{"a.running_var": np.ones(999)})
    result, _ = masked(AVFL()).train_round(
        1, model, ConfigRecord(), relaying(*[adds(-1 + 1e-9, 7)] * 3)
    )
    assert 0 <= result["a.running_var"].numpy().min() < 1e-3


def test_one_slow_node_does_not_hold_up_an_asynchronous_wave():
    nodes = Nodes(*[with_mods(adds(), RELAYED)] * 6, seconds=[0] * 5 + [999])
    strategy = masked(FedBuff(buffer_size=5, fraction_evaluate=0))
    assert weight(strategy, nodes, 2) == pytest.approx(2, abs=1e-4)


def test_weights_far_below_max_weight_are_not_drowned():
    strategy = SecureAggregation(FedNova(), relayed_keys=True, min_cohort=3)
    assert weight(strategy, relaying(*[adds(num_steps=2)] * 3)) == pytest.approx(1, rel=1e-3)


def test_a_strategy_can_be_started_twice_and_helpers_count_as_available(certified):
    roster, configs = certified
    grid = Nodes(*[with_mods(adds(1.0, 100), secure_aggregation_mod)] * 5, configs=configs)
    strategy = SecureAggregation(AVFL(min_available_nodes=5, fraction_evaluate=0), roster)
    assert [weight(strategy, grid) for _ in range(2)] == pytest.approx([1, 1], abs=1e-3)
    assert strategy.dispatcher.tally() == "6 delivered"
