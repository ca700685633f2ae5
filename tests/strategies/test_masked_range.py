"""Masks change nothing, whatever the size of an update."""

from functools import partial

import numpy as np
import pytest
import torch
from flwr.serverapp import strategy as flower
from safetensors.numpy import load_file

from sojourn import Task
from sojourn.client import dhm_mod, privacy_guard_mod
from sojourn.errors import InputError
from sojourn.protocol import masked_round
from sojourn.protocol.fleet import Outcome
from sojourn.strategies import AVFL, DHM, FedAvg, FedBuff, FedNova, Ruan, SecureAggregation
from tests.stage import Nodes, adds, answer, arrays, drives, road, run, stands, table
from tests.strategies.test_own_rules import normalising, one_round, with_statistics
from tests.strategies.test_secure_aggregation import RELAYED, relaying, weight, with_mods

by_default = partial(SecureAggregation, relayed_keys=True, min_cohort=3)


@pytest.mark.parametrize("size", [1e-30, 1e-9, 1e-4, 50.0, 1e6, 1e30])
@pytest.mark.parametrize("kind", [flower.FedAvg, FedNova, Ruan, partial(FedBuff, buffer_size=3)])
def test_an_update_of_any_size_is_summed_as_without_masks(kind, size):
    nodes = [adds(size * d, n, num_steps=n // 10) for d, n in [(1, 100), (2, 300), (-0.5, 400)]]
    plain = weight(kind(fraction_evaluate=0), Nodes(*nodes))
    strategy = by_default(kind(fraction_evaluate=0))
    assert weight(strategy, relaying(*nodes)) == pytest.approx(plain, rel=1e-3, abs=0)
    assert strategy.dispatcher.tally() == "3 delivered"


def test_one_late_jump_is_not_clipped_and_only_then_do_uploads_grow():
    def jumps(message, context):
        return answer(message, 3e4 if message.content["config"]["server-round"] == 2 else 0.5, 600)

    grid = relaying(jumps, adds(0.5, 600), adds(0.5, 600))
    assert weight(by_default(FedAvg(fraction_evaluate=0)), grid, 3) == pytest.approx(1e4 + 4 / 3)
    sizes = [
        len(masked_round.words_of(a)) for a in grid.answers if "header" in masked_round.fields_of(a)
    ]
    assert sizes == [8] * 6 + [11] * 6


def test_small_updates_stay_in_one_word_and_zero_ones_are_not_asked_for_again():
    for delta, uploads in ((1e-4, 9), (0.0, 6)):
        grid = relaying(*[adds(delta, 600)] * 3)
        found = weight(by_default(FedAvg(fraction_evaluate=0)), grid, 2)
        assert found == pytest.approx(2 * delta, rel=1e-4, abs=0)
        sizes = [
            len(masked_round.words_of(a))
            for a in grid.answers
            if "header" in masked_round.fields_of(a)
        ]
        assert sizes == [8] * uploads


def test_a_weight_above_the_expected_one_counts_in_full():
    grid = relaying(adds(1.0, 1_000_000), adds(2.0, 500), adds(2.0, 500))
    assert weight(by_default(FedAvg(fraction_evaluate=0)), grid) == pytest.approx(1002 / 1001)


@pytest.mark.parametrize("variance", [4e3, 1e12])
def test_a_large_variance_leaves_a_small_update_its_precision(variance):
    grid = relaying(*[with_statistics(variance, 600, 0.01)] * 3)
    model = one_round(by_default(FedAvg()), grid, normalising())
    found = [model[name].numpy().item() for name in ("bn.running_var", "w", "n")]
    assert found == pytest.approx([variance, 0.01, 10], rel=1e-4)


def test_a_small_variance_is_not_drowned_beside_a_large_one():
    def node(message, context):
        reply = answer(message, 1.0, 600)
        reply.content["arrays"].update(arrays(**{"b.running_var": np.full(1, 2e-7)}))
        return reply

    model = arrays(w=np.zeros(1), **{"a.running_var": np.ones(1), "b.running_var": np.zeros(1)})
    model = one_round(by_default(FedAvg()), relaying(*[node] * 3), model)
    assert model["b.running_var"].numpy() == pytest.approx(2e-7, rel=1e-2)


def test_a_clipped_sum_is_not_applied_when_its_vehicles_have_gone():
    nodes = Nodes(*[with_mods(adds(1e3, 600, num_steps=2), RELAYED)] * 5)
    grid = road(nodes, stands(0), stands(0), drives(200, 40), stationary=2)
    strategy = by_default(FedAvg(deadline_s=30, fraction_evaluate=0))
    assert weight(strategy, grid) == 0
    assert strategy.dispatcher.outcomes[Outcome.DELIVERED] == 0
    assert any("headers" in masked_round.fields_of(message) for message in nodes.sent)


@pytest.mark.parametrize("delta", [np.nan, np.inf, 1e300])
def test_an_update_that_is_not_finite_says_so(delta):
    grid = Nodes(*[with_mods(adds(delta), RELAYED, privacy_guard_mod, dhm_mod)] * 3)
    strategy = by_default(DHM(fraction_evaluate=0))
    assert weight(strategy, grid) == 0
    assert ["NaN or infinity" in a.reason for a in strategy.dispatcher.finished] == [True] * 3


@pytest.mark.parametrize("kind", [Ruan, partial(AVFL, amplification="full")])
def test_an_alpha_above_eight_is_applied_or_refused(kind):
    def three(**known):
        return relaying(*(adds(1.0, 100, num_steps=steps, **known) for steps in (2, 20, 40)))

    found = weight(by_default(kind(full_steps=40, fraction_evaluate=0)), three(full_steps=40))
    assert found == pytest.approx((20 + 2 + 1) / 3, rel=1e-4)
    with pytest.raises(InputError, match=r"α above 8.*full-steps"):
        weight(by_default(kind(full_steps=40, fraction_evaluate=0)), three())


def raw_regression():
    inputs = torch.randn(140, 3, generator=torch.Generator().manual_seed(0))
    targets = 5e4 + 1e3 * inputs.sum(1, keepdim=True)
    shares = list(zip(inputs.split(20), targets.split(20), strict=True))
    model, loss = partial(torch.nn.Linear, 3, 1), torch.nn.functional.mse_loss
    return Task(model=model, vehicles=shares[:6], test=shares[6], loss=loss, metrics={})


@pytest.mark.parametrize(("rate", "name"), [(1e-7, "avfl"), (1e-4, "fednova"), (1e3, "avfl")])
def test_under_dp_no_rate_costs_a_second_update(tmp_path, rate, name, caplog):
    private = {"privacy.enabled": True, "train.learning-rate": rate, "rounds": 1, "workers": 1}
    private |= {"task.name": f"{__name__}:raw_regression", "traffic.source": "parked"}
    private |= {"strategy.name": name, "round.growth": "constant"}
    assert run(tmp_path, private | {"secure-aggregation.enabled": True}).delivered == 6
    assert "asked for again" not in caplog.text


def test_a_run_in_raw_units_gives_the_same_model_masked(tmp_path):
    alike = {"task.name": f"{__name__}:raw_regression", "traffic.source": "parked", "workers": 1}
    alike |= {"round.growth": "constant", "train.batch-size": 5, "rounds": 3}
    for on in (True, False):
        run(tmp_path / str(on), alike | {"secure-aggregation.enabled": on})
    masked, plain = (load_file(tmp_path / f"{on}/model.safetensors") for on in (True, False))
    assert plain["bias"] > 1e4
    assert all(masked[name] == pytest.approx(plain[name], rel=1e-5) for name in plain)
    assert [row["outcome"] for row in table(tmp_path / "True/attempts.csv")] == ["delivered"] * 18
