"""A user's rule runs as written or is refused, and server optimisers step only trained weights."""

import json
import random
import threading
from collections import defaultdict, deque
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from flwr.serverapp import strategy as flower
from safetensors.numpy import load_file

from sojourn import Task
from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.server import factory
from sojourn.storage.state import Decoder, Encoder
from sojourn.strategies import AVFL, DHM, FADAS, FedAvg, FedBuff, Rule, Weighting
from tests.stage import Nodes, adds, answer, arrays, run, values
from tests.strategies.test_secure_aggregation import masked, relaying, weight

POISONED = adds(1.0), adds(2.0), adds(900.0)
OPTIMISERS = [
    flower.FedAdam,
    flower.FedYogi,
    flower.FedAdagrad,
    partial(flower.FedAvgM, server_momentum=0.9, server_learning_rate=2.0),
]


class MedianOfReplies:
    def aggregate_train(self, server_round, replies):
        assert len([reply for reply in replies if reply.has_content()]) == 3  # a first reading
        return arrays(np.median([values(reply.content["arrays"]) for reply in replies])), None


class FlowersMedian(MedianOfReplies, flower.FedAvg):
    pass


class OurMedian(MedianOfReplies, FedAvg):
    pass


class MedianChange(FedAvg):
    def change(self, updates):
        return np.median([update.delta for update in updates], axis=0)


class AdamOnMedian(flower.FedAdam, flower.FedMedian):
    pass


class AdamWithoutOutliers(flower.FedAdam):
    def aggregate_train(self, server_round, replies):
        kept = [reply for reply in replies if values(reply.content["arrays"])[0] < 100]
        return super().aggregate_train(server_round, kept)


class Halved(FedAvg):
    needs_only_the_mean = True

    def change(self, updates):
        return super().change(updates) / 2


class Logged(flower.FedAvg):
    needs_only_the_mean = True

    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


def overriding(kind, method):
    return type("Mine", (kind,), {method: lambda *args: None})()


def patched(strategy):
    strategy.aggregate_train = lambda *args: None
    return strategy


def clipping(strategy):
    return flower.DifferentialPrivacyServerSideFixedClipping(strategy, 0.0, 1e9, 3)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (FlowersMedian, "MedianOfReplies.aggregate_train"),
        (OurMedian, "MedianOfReplies.aggregate_train"),
        (MedianChange, "MedianChange.change"),
        (AdamOnMedian, "FedMedian.aggregate_train"),
        (partial(overriding, AVFL, "read"), "Mine.read"),
        (partial(overriding, DHM, "full_weighting"), "Mine.full_weighting"),
        (partial(overriding, FedBuff, "collect"), "Mine.collect"),
        (partial(overriding, flower.FedAvg, "_check_and_log_replies"), "_check_and_log_replies"),
        (partial(overriding, Halved, "change"), "Mine.change"),  # a parent cannot vouch for it
        (lambda: patched(AVFL()), "own aggregate_train"),
        (lambda: patched(flower.FedAvg()), "own aggregate_train"),
        (lambda: clipping(flower.FedAvg()), "FixedClipping.aggregate_train"),
        (partial(flower.FedAvg, train_metrics_aggr_fn=print), "train_metrics_aggr_fn"),
        (partial(FedAvg, train_metrics_aggr_fn=print), "train_metrics_aggr_fn"),
    ],
)
def test_an_override_of_the_aggregation_is_refused_under_masks(make, named):
    with pytest.raises(InputError, match=rf"{named}.*secure-aggregation\.enabled=false"):
        masked(make())


def test_a_method_that_is_set_later_is_refused_before_any_training():
    inner, grid = AVFL(), relaying(*POISONED)
    strategy = masked(inner)
    patched(inner)
    with pytest.raises(InputError, match="needs_only_the_mean = True"):
        weight(strategy, grid)
    assert not any("arrays" in message.content for message in grid.sent)


@pytest.mark.parametrize("name", ["FlowersMedian", "MedianChange"])
def test_a_run_and_a_comparison_refuse_a_median_before_round_one(tmp_path, name):
    chosen = {"strategy.name": f"{__name__}:{name}", "secure-aggregation.enabled": True}
    with pytest.raises(InputError, match="cannot run under masks"):
        factory.check(settings.load(chosen))
    with pytest.raises(InputError, match="cannot run under masks"):
        run(tmp_path / "out", chosen | TINY)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", [FlowersMedian, OurMedian, MedianChange])
def test_without_masks_a_median_is_a_median(kind):
    assert values(one_round(kind(), Nodes(*POISONED), arrays(0.0))) == [2]


@pytest.mark.parametrize(("kind", "expected"), [(Halved, 1), (Logged, 2)])
def test_a_rule_that_needs_only_the_mean_may_say_so(kind, expected):
    grid = relaying(adds(1.0, 100), adds(2.0, 100), adds(3.0, 100))
    assert weight(masked(kind(fraction_evaluate=0)), grid) == pytest.approx(expected, abs=1e-4)


def test_a_weighting_of_ones_own_is_applied_inside_the_masks():
    class Even(Rule):
        def weighting(self):
            return Weighting(by="reports")

    grid = relaying(adds(1.0, 100), adds(2.0, 100), adds(6.0, 800))
    assert weight(masked(Even(fraction_evaluate=0)), grid) == pytest.approx(3, abs=1e-3)


def test_a_weighting_with_code_of_its_own_is_refused_under_masks():
    class Squared(Weighting):
        def weight(self, metrics, delta):
            return super().weight(metrics, delta) ** 2

    class Mine(Rule):
        def weighting(self):
            return Squared()

    with pytest.raises(InputError, match="not the methods of Squared"):
        weight(masked(Mine()), relaying(*POISONED))


@pytest.mark.parametrize(
    ("method", "answer", "message"),
    [
        ("change", lambda: np.float32(1), r"Mine.change must return .* shape \(1,\)"),
        ("change", lambda: np.ones((1, 1)), r"gave a ndarray of shape \(1, 1\)"),
        ("change", lambda: None, "gave a NoneType"),
        ("weighting", lambda: Weighting(by="speed"), "by must be one of"),
        ("weighting", lambda: Weighting(amplification="log"), "amplification must be one of"),
        ("extra_records", lambda: {"config": ConfigRecord()}, "may not use the name 'config'"),
        ("extra_records", lambda: {"arrays": arrays(1.0)}, "may not use the name 'arrays'"),
    ],
)
def test_a_wrong_answer_of_a_rule_is_named(method, answer, message):
    rule = type("Mine", (Rule,), {method: lambda *_: answer()})(fraction_evaluate=0)
    with pytest.raises(InputError, match=message):
        rule.start(Nodes(*POISONED), arrays(0.0), num_rounds=1)


def test_a_rules_own_attributes_outlive_a_checkpoint_or_are_named():
    class Mine(Rule):
        def __init__(self):
            super().__init__()
            self.recent, self.dice = deque(maxlen=2), random.Random(0)
            self.seen, self.lock = defaultdict(list), threading.Lock()
            self.bind(Nodes(*POISONED))

    before, after, encoder = Mine(), Mine(), Encoder()
    before.recent.extend([1, 2, 3])
    before.seen[4].append(before.dice.random())
    with pytest.warns(UserWarning, match="cannot hold") as caught:
        stored = json.dumps(encoder.encode(before.state_dict()))
    assert ["Mine.lock" in str(each.message) for each in caught] == [True]
    after.load_state_dict(Decoder(bytes(encoder.blob)).decode(json.loads(stored)))
    assert (after.recent, after.recent.maxlen) == (deque([2, 3]), 2)
    assert after.dice.random() == before.dice.random()
    assert (after.seen[4], after.seen[5]) == (before.seen[4], [])


class KeepsItsArguments(Rule):
    def __init__(self, trim=0.1):
        super().__init__()


def test_a_constructor_that_takes_no_other_arguments_is_told_to():
    with pytest.raises(InputError, match=r"must take \*\*kwargs"):
        factory.check(settings.load({"strategy.name": f"{__name__}:KeepsItsArguments"}))


@pytest.mark.parametrize("parent", [AVFL, flower.FedAvg])
def test_a_subclass_that_leaves_the_aggregation_alone_runs_under_masks(parent):
    class Decaying(parent):
        def __init__(self):
            super().__init__(fraction_evaluate=0)

        def configure_train(self, server_round, arrays, config, grid):
            config["rate"] = 1 / server_round
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_evaluate(self, server_round, replies):
            return None

    def node(message, context):
        return answer(message, message.content["config"]["rate"], 100)

    assert weight(masked(Decaying()), relaying(*[node] * 3), 2) == pytest.approx(1.5, abs=1e-4)


def one_round(strategy, grid, model, rounds=1):
    """As in a run, where Flower's strategies are adapted."""
    if not hasattr(strategy, "train_round"):
        strategy = factory.FlowerAdapter(strategy)
    for number in range(1, rounds + 1):
        model, _ = strategy.train_round(number, model, ConfigRecord(), grid)
    return model


FROZEN = np.random.default_rng(0).uniform(0.1, 9, 99).astype("f4")


def with_statistics(variance, examples=100, delta=1.0):
    def node(message, context):
        reply, got = answer(message, delta, examples), message.content["arrays"]
        reply.content["arrays"].update(
            arrays(**{"bn.running_var": np.float32([variance]), "n": got["n"].numpy() + 10})
        )
        reply.content["arrays"].update({name: got[name] for name in got if "frozen" in name})
        return reply

    return node


def normalising():
    statistics = {"bn.running_var": np.float32([1]), "frozen.running_var": FROZEN}
    return arrays(w=np.float32([0]), n=np.int64(0), frozen=FROZEN, **statistics)


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("kind", [*OPTIMISERS, flower.FedAvg, partial(AVFL, server_momentum=0.9)])
def test_statistics_are_only_averaged_and_frozen_arrays_stay(kind, masks):
    nodes = with_statistics(0.01, 100), with_statistics(0.02, 700), with_statistics(0.04, 300)
    strategy, grid = (masked(kind()), relaying(*nodes)) if masks else (kind(), Nodes(*nodes))
    model = {name: a.numpy() for name, a in one_round(strategy, grid, normalising(), 3).items()}
    assert (model["bn.running_var"], model["n"]) == (pytest.approx(0.27 / 11, abs=2e-5), 30)
    assert model["frozen"].tolist() == model["frozen.running_var"].tolist() == FROZEN.tolist()
    stock = kind(fraction_evaluate=0).start(Nodes(adds(), adds()), arrays(0.0), 3)
    assert model["w"] == pytest.approx(values(stock.arrays), rel=1e-4)


@pytest.mark.parametrize(
    ("make", "variance"),
    [
        (flower.FedMedian, 0.02),
        (partial(flower.FedTrimmedAvg, beta=0.34), 0.02),
        (AdamOnMedian, 0.02),
        (MedianChange, 0.02),
        (AdamWithoutOutliers, 0.015),
    ],
)
def test_a_robust_rule_keeps_poisoned_statistics_out(make, variance):
    nodes = Nodes(with_statistics(0.01), with_statistics(0.02), with_statistics(1e6, delta=900.0))
    model = one_round(make(), nodes, normalising())
    assert model["bn.running_var"].numpy() == pytest.approx(variance)


def test_an_optimiser_inside_a_wrapper_only_averages_statistics():
    def node(message, context):
        return answer(message, -0.5)

    model = arrays(**{"bn.running_var": np.ones(1)})
    adam = flower.FedAdam()
    assert one_round(clipping(adam), Nodes(*[node] * 3), model)["bn.running_var"].numpy() == 0.5
    assert type(adam) is flower.FedAdam


@pytest.mark.parametrize(
    "kind", [DHM, partial(FedBuff, buffer_size=3), partial(FADAS, buffer_size=3)]
)
def test_statistics_have_the_same_weights_with_and_without_masks(kind):
    nodes = with_statistics(0.1, 1), with_statistics(0.2, 1, 0.5), with_statistics(0.9, 900)
    plain = one_round(kind(), Nodes(*nodes), normalising())["bn.running_var"].numpy()
    found = one_round(masked(kind()), relaying(*nodes), normalising())["bn.running_var"].numpy()
    assert found == pytest.approx(plain, abs=1e-5)


class Scaled(torch.nn.Linear):
    """Its buffer becomes 0.25 in any training step."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("spread", torch.ones(1))

    def forward(self, inputs):
        if self.training:
            self.spread.fill_(0.25)
        return super().forward(inputs)


def scaled_task():
    data = torch.eye(2).repeat(4, 1), torch.arange(2).repeat(4)
    return Task(model=Scaled, vehicles=[data] * 6, test=data)


TINY = {"task.name": f"{__name__}:scaled_task", "traffic.source": "parked", "workers": 1}


@pytest.mark.parametrize(
    "chosen",
    [
        {"strategy.name": "flwr.serverapp.strategy:FedAdam"},
        {"strategy.name": "flwr.serverapp.strategy:FedAdam", "secure-aggregation.enabled": True},
        {"strategy.server-momentum": 0.9, "secure-aggregation.enabled": True},
    ],
)
def test_a_buffer_of_any_name_is_a_statistic_in_a_run(tmp_path, chosen):
    run(tmp_path, TINY | chosen)
    assert load_file(tmp_path / "model.safetensors")["spread"] == pytest.approx(0.25, abs=1e-4)
