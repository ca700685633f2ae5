"""A user's task is trained and measured as it is written."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from sojourn import Task
from sojourn.client.supervised import Supervised
from sojourn.client.training import Trainer
from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.vault import MemoryVault
from sojourn.server.journal import ROUND_COLUMNS
from sojourn.tasks import factory
from sojourn.tasks.prepared import PreparedTask
from sojourn.tasks.task import CPU
from tests.stage import run, table

Y = (torch.arange(600) >= 400).long()  # sorted, so that most batches hold one class
X = torch.randn(600, 8, generator=torch.Generator().manual_seed(0)) + Y[:, None]
WEIGHTS = torch.tensor([1.0, 9.0])
both_ways = pytest.mark.parametrize("private", [False, True], ids=["plain", "private"])


def task_of(model=lambda: nn.Linear(8, 2), x=X, y=Y, **more):
    return Task(model, **{"vehicles": [(x[::20], y[::20])] * 6, "test": (x, y)} | more)


@pytest.fixture
def load(monkeypatch):
    def load(task, private):
        monkeypatch.setattr(factory, "load", lambda *_: task)
        return Supervised(settings.load({"privacy.enabled": private, "train.batch-size": 30}))

    return load


def update(workload):
    """Evaluate, as the server does, and then train on vehicle 0."""
    workload.evaluate(on_validation=False)
    trainer = Trainer(workload, workload.data[0], 2, np.random.default_rng(0))
    if workload.budget is None:
        trainer.train()
        return trainer.metrics["train_loss"]
    ledger = Ledger(MemoryVault())
    ledger.enrol(workload.budget, 30)
    return trainer.train_privately(ledger, 2, trainer.random, np.inf)


def f1(out, y):
    said = out.argmax(1)
    return 2 * (said * y).sum() / (said.sum() + y.sum())


def auc(out, y):
    if len(y.unique()) < 2:
        raise ValueError("only one class is present")
    return (out[y == 1, 1, None] > out[y == 0, 1]).float().mean()


@pytest.mark.parametrize(
    "more",
    [
        {"metrics": {"f1": f1, "auc": auc}},
        {"metrics": {"recall": lambda out, y: out[y == 1].argmax(1).float().mean()}},
        {"loss": nn.CrossEntropyLoss(WEIGHTS)},
        {"loss": nn.CrossEntropyLoss(ignore_index=1)},
        {"loss": nn.CrossEntropyLoss(reduction="sum")},
        {"loss": lambda out, y: (out[:, 0] - 5 * y).square().mean().sqrt()},
    ],
)
def test_the_loss_and_the_metrics_see_the_whole_test_set(more):
    task, sizes = PreparedTask(task_of(**more), seed=0), []
    measures, outputs = {"loss": task.loss, **task.metrics}, task.model(X).detach()
    task.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    expected = {name: float(measure(outputs, Y)) for name, measure in measures.items()}
    assert task.evaluate(task.test, CPU) == pytest.approx(expected, rel=1e-5)
    assert sizes == [250, 250, 100]


@pytest.mark.parametrize("extra", [lambda out: out * 2, lambda out: out.std(), lambda out: out.T])
def test_outputs_of_several_parts_are_measured_whole(extra):
    class Model(nn.Linear):
        def forward(self, x):
            return (out := super().forward(x)), extra(out)

    def loss(out, y):
        return functional.cross_entropy(out[0], y) + out[1].max()

    task = PreparedTask(task_of(lambda: Model(8, 2), loss=loss), seed=0)
    assert task.evaluate(task.test, CPU) == pytest.approx({"loss": loss(task.model(X), Y).item()})


def test_outputs_too_large_to_hold_are_refused_only_where_a_measure_needs_them(monkeypatch):
    monkeypatch.setattr("sojourn.tasks.measures.MAX_MEMORY_SHARE", 0)
    task = PreparedTask(task_of(loss=nn.CrossEntropyLoss(WEIGHTS)), seed=0)
    assert task.evaluate(task.test, CPU)["loss"] == pytest.approx(
        task.loss(task.model(X), Y).item()
    )
    with pytest.raises(InputError, match="outputs for all 600 examples"):
        PreparedTask(task_of(metrics={"f1": f1}), seed=0)


def test_the_loss_and_the_metrics_follow_the_model_to_its_device(load):
    metrics = {
        "module": nn.NLLLoss(WEIGHTS),
        "partial": partial(functional.nll_loss, weight=WEIGHTS),
    }
    workload = load(task_of(loss=nn.CrossEntropyLoss(WEIGHTS), metrics=metrics), private=False)
    workload.device, task = torch.device("meta"), workload.task
    Trainer(workload, workload.data[0], 2, np.random.default_rng(0))
    assert task.loss.weight.is_meta
    assert task.metrics["module"].weight.is_meta
    assert task.metrics["partial"].keywords["weight"].is_meta


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8).half(), nn.Linear(8, 2)

    def forward(self, x):
        return self.second(self.first(x).float())


@both_ways
@pytest.mark.parametrize("model", [lambda: nn.Linear(8, 2).half(), Mixed])
@pytest.mark.parametrize("own", [None, torch.optim.SGD, torch.optim.Adam])
def test_float16_weights_move(load, private, model, own):
    optimizer = own and partial(own, lr=0.1, fused=True)
    workload = load(task_of(model, X.half(), optimizer=optimizer), private)
    weight = next(workload.model.parameters())
    before = weight.detach().clone()
    update(workload)
    assert weight.isfinite().all()
    assert (weight != before).float().mean() > 0.9


@both_ways
@pytest.mark.parametrize("own", [torch.optim.Adam, torch.optim.Adagrad])
def test_an_adaptive_optimizer_trains_float16_weights(load, private, own):
    x = X.half().index_fill(1, torch.tensor(0), 0)  # so that some gradients are zero
    workload = load(task_of(lambda: nn.Linear(8, 2).half(), x, optimizer=own), private)
    before = workload.model.weight.detach().clone()
    update(workload)
    assert workload.model.weight.dtype == torch.float16
    assert 0 < (workload.model.weight - before).abs().max() < 0.03


def test_steps_too_small_for_float16_add_up_as_in_float32():
    task = PreparedTask(task_of(optimizer=partial(torch.optim.Adam, lr=1e-4)), seed=0)
    weight = nn.Parameter(torch.ones(1).half())
    optimizer = task.optimizer([weight])
    for _ in range(100):
        weight.grad = torch.full_like(weight, 1e-4)
        optimizer.step()
    assert weight.item() == pytest.approx(0.99, abs=5e-4)


@pytest.mark.parametrize("name", ROUND_COLUMNS)
def test_a_metric_cannot_take_the_name_of_another_column(name):
    task = task_of(metrics={name: f1})
    if name == "accuracy":
        assert PreparedTask(task, seed=0).metrics == {name: f1}
        return
    with pytest.raises(InputError, match=f"metric named '{name}'"):
        PreparedTask(task, seed=0)


def digest_of(rate=0.1, beta=0.9, dropout=0.1, weight=9.0, threshold=0.0, **more):
    written = {
        "model": lambda: nn.Sequential(nn.Dropout(dropout), nn.Linear(8, 2)),
        "y": (torch.arange(600) == 301).long(),
        "optimizer": partial(torch.optim.Adam, lr=rate, betas=(beta, 0.99)),
        "loss": nn.CrossEntropyLoss(torch.tensor([1.0, weight])),
        "metrics": {"alarms": lambda out, y: (out[:, 1] > threshold).float().mean()},
    }
    return PreparedTask(task_of(**written | more), seed=0).training_digest()


@pytest.mark.parametrize("name", ["rate", "beta", "dropout", "weight", "threshold"])
def test_the_training_digest_follows_each_hyperparameter(name):
    assert digest_of() == digest_of() != digest_of(**{name: 0.5})


def test_the_training_digest_depends_on_neither_chance_nor_rounding():
    unseeded = np.random.default_rng()
    metrics = {"seeded": lambda *_: torch.rand(()), "unseeded": lambda *_: unseeded.random()}
    assert digest_of(metrics=metrics) == digest_of(metrics=metrics)
    assert digest_of(weight=9.000001) == digest_of()


def pretrained(kind=nn.BatchNorm1d, **options):
    norm = kind(8, track_running_stats=True, **options)
    norm.running_mean.fill_(3), norm.running_var.fill_(4)
    return norm


def backbone(norm):
    return nn.Sequential(nn.Linear(8, 8), norm, nn.Dropout())


def headed(part):
    return nn.Sequential(part, nn.Flatten(), nn.LazyLinear(2))


def instance_norm():
    norm = pretrained(nn.InstanceNorm1d, affine=True).requires_grad_(False)
    return nn.Sequential(nn.Linear(8, 24), nn.Unflatten(1, (8, 3)), norm, nn.Dropout())


@both_ways
@pytest.mark.parametrize(
    ("model", "drops"),
    [
        (lambda: headed(backbone(pretrained().requires_grad_(False))), True),
        (lambda: headed(backbone(pretrained().eval())), True),
        (lambda: headed(backbone(pretrained(affine=False).eval())), True),
        (lambda: headed(backbone(pretrained(affine=False)).requires_grad_(False)), True),
        (lambda: headed(backbone(pretrained()).requires_grad_(False).eval()), False),
        (lambda: headed(backbone(pretrained()).requires_grad_(False)).eval(), False),
        (lambda: headed(backbone(pretrained()).eval()), True),
        (lambda: headed(instance_norm()), True),
    ],
)
def test_a_frozen_norm_keeps_its_statistics(load, private, model, drops):
    workload = load(task_of(model), private)
    update(workload)
    *_, norm, dropout = workload.model[0]
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([3] * 8, [4] * 8)
    assert (norm.training, dropout.training, list(workload.converted)) == (False, drops, [])


def test_a_model_that_arrives_in_eval_mode_trains_as_usual(load):
    workload = load(task_of(lambda: headed(backbone(pretrained())).eval()), private=False)
    update(workload)
    assert all(layer.training for layer in workload.model.modules())
    assert (workload.model[0][1].running_mean != 3).all()


def test_a_pretrained_batch_norm_keeps_its_statistics_under_dp_and_still_learns(load):
    workload = load(task_of(lambda: headed(backbone(pretrained())).eval()), private=True)
    update(workload)
    _, norm, dropout = workload.model[0]
    assert workload.converted == ["BatchNorm1d by one that keeps its statistics fixed"]
    assert (norm.running_mean.tolist(), norm.training, dropout.training) == ([3] * 8, False, True)
    assert (norm.weight != 1).all()


def test_a_frozen_batch_norm_without_statistics_is_converted_with_its_weights(load):
    def model():
        norm = nn.BatchNorm1d(8, track_running_stats=False).requires_grad_(False).eval()
        norm.weight.fill_(5)
        return headed(norm)

    workload = load(task_of(model), private=True)
    update(workload)
    assert workload.converted == ["BatchNorm1d by GroupNorm"]
    assert workload.model[0].weight.tolist() == [5] * 8


def test_mixing_behind_a_head_of_zeros_is_refused_before_round_one(load):
    def model():
        head = nn.Linear(8, 2)
        nn.init.zeros_(head.weight)
        head.register_forward_pre_hook(lambda _, inputs: inputs[0] - inputs[0].mean(0))
        return head

    with pytest.raises(InputError, match="depends on the others"):
        load(task_of(model), private=True)


class Watchful(nn.Linear):
    """Its tied weights need one record at a time, and it keeps the largest input."""

    def __init__(self):
        super().__init__(8, 8)
        self.largest = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, x):
        self.largest.copy_(self.largest.maximum(x.max()))
        return functional.linear(super().forward(x).tanh(), self.weight.T)[:, :2]


def test_the_way_of_clipping_is_chosen_once_at_the_start(load):
    workload, sizes = load(task_of(Watchful), private=True), []
    workload.model.register_forward_pre_hook(
        lambda model, inputs: sizes.append(len(inputs[0])) if model.training else None
    )
    update(workload)
    assert sizes == [1] * 60


def test_nothing_of_a_vehicles_data_stays_in_the_model(tmp_path, monkeypatch):
    task = task_of(Watchful, vehicles=[(X[:5] + 1000, Y[:5])] * 6)
    monkeypatch.setattr(factory, "load", lambda *_: task)
    private = {"privacy.enabled": True, "traffic.source": "parked", "workers": 1, "rounds": 1}
    assert run(tmp_path, private).delivered == 6
    assert load_file(tmp_path / "model.safetensors")["largest"] <= X.max()


@pytest.mark.parametrize(
    ("bad", "zeros"),
    [(None, 10), ((X[0, :5], 0), 11), ((X[0], 77), 10)],
    ids=["lost", "short", "label"],
)
def test_a_bad_record_stops_neither_the_start_nor_the_update(load, bad, zeros):
    records = [bad, *zip(X[390:410], Y[390:410].tolist(), strict=True)]
    workload = load(task_of(vehicles=[records] * 6), private=True)
    assert update(workload) == 2
    assert workload.task.label_counts[0].tolist() == [zeros, 10]


def test_a_vehicle_with_no_record_that_fits_is_still_refused(load):
    with pytest.raises(InputError, match="does not fit the data of vehicle 1"):
        load(task_of(vehicles=[(X, Y), (X[:9, :5], Y[:9])]), private=True)


@both_ways
@pytest.mark.parametrize("nothing", [[], (X[:0], Y[:0]), (X.numpy()[:0], [])])
def test_a_vehicle_without_records_is_passed_over(tmp_path, monkeypatch, private, nothing):
    task = task_of(vehicles=[nothing, *[(X[::20], Y[::20])] * 6])
    monkeypatch.setattr(factory, "load", lambda *_: task)
    more = {"privacy.enabled": True, "privacy.seeded": True} if private else {}
    summary = run(tmp_path, {"traffic.source": "parked", "workers": 1, "round.vehicles": 7} | more)
    assert set(summary.outcomes) == {"delivered"}
    assert "0" not in {row["vehicle"] for row in table(tmp_path / "attempts.csv")}


def test_a_vehicle_with_secret_noise_hides_that_it_has_no_records(monkeypatch):
    monkeypatch.setattr(factory, "load", lambda *_: task_of(vehicles=[[], (X, Y)]))
    assert update(Supervised(settings.load({"fleet.declared-examples": 30}))) == 2
