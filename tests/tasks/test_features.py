"""A frozen front runs once for each record, and that changes no result."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from sojourn import Task, simulate
from sojourn.client.supervised import Supervised
from sojourn.client.training import Trainer
from sojourn.config import settings
from sojourn.simulation.backends import broadcast
from sojourn.tasks import cost, features, front, given, models
from sojourn.tasks.front import Featured
from sojourn.tasks.task import Rows
from tests.small_task import SETTINGS

Y = torch.arange(300) % 3
X = torch.randn(300, 1, 12, 12, generator=torch.Generator().manual_seed(0))
X += Y[:, None, None, None] * torch.arange(12).remainder(2)
QUICK = SETTINGS | {"rounds": 3, "train.batch-size": 20}
PRIVATE = {"privacy.enabled": True, "privacy.seeded": True}
both_ways = pytest.mark.parametrize("privacy", [{}, PRIVATE], ids=["plain", "private"])
seen = torch.zeros((), dtype=torch.int64).share_memory_()  # workers count into it too


class Counted(nn.Conv2d):
    def forward(self, x):
        seen.add_(len(x))
        return super().forward(x)


class Net(nn.Module):
    """Its frozen layers lie beside its head, with plain functions between them."""

    def __init__(self, middle=None):
        super().__init__()
        self.first, self.norm = Counted(1, 8, 3), nn.BatchNorm2d(8)
        self.middle, self.second = middle or nn.Identity(), nn.Conv2d(8, 6, 5, 5)
        self.requires_grad_(False)
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(24, 3)

    def forward(self, x):
        x = self.middle(functional.relu(self.norm(self.first(x)), inplace=True))
        if x.shape[1] == self.first.out_channels:
            x = self.second(x)
        return self.head(self.dropout(x.flatten(1)))


class Skip(Net):
    def forward(self, x):
        return super().forward(x) + x.mean((1, 2, 3))[:, None]


class Modulated(Net):
    """A trained weight reaches the frozen layers, though no gradient does."""

    def forward(self, x):
        return super().forward(x * (1 + self.head.bias[0].detach()))


class Stepwise(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.blocks = container([nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 6, 5, 5)])
        self.head = nn.Linear(24, 3)
        self.blocks.requires_grad_(False)

    def forward(self, x):
        for block in self.blocks[:2]:
            x = block(x)
        return self.head(self.blocks[len(self.blocks) - 1](x).flatten(1))


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class InTrainingOnly(nn.Module):
    def forward(self, x):
        return x * (1 + self.training)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = Encoder(12, 64).requires_grad_(False), nn.Linear(64, 3)

    def forward(self, steps, lengths):
        return self.head(self.encoder(steps, lengths=lengths)["pooled"])


class Encoder(nn.Linear):
    def forward(self, steps, lengths):
        states = super().forward(steps).tanh()
        return {
            "states": states,
            "pooled": states[torch.arange(len(steps)), lengths - 1],
            "no": None,
        }


def padded(records):
    steps = [x[0, : 2 + int(x.abs().sum()) % 9] for x, _ in records]
    return (pad_sequence(steps, True), torch.tensor([*map(len, steps)])), [
        int(y) for _, y in records
    ]


class Flipped(torch.utils.data.Dataset):
    def __init__(self, rows, chance):
        self.rows, self.chance = rows, chance

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        x = X[self.rows[at]]
        return x.flip(1) if self.chance() else x, Y[self.rows[at]]


def task_of(model, **more):
    return Task(model, [(X[i:240:6], Y[i:240:6]) for i in range(6)], (X[240:], Y[240:]), **more)


def load(task, **values):
    with given.named(task) as name:
        return Supervised(settings.load(QUICK | values | {"task.name": name}))


def kept(task):
    store = load(task).features
    return store and [each.shape for each in store.front.kept]


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (Net, [(6, 2, 2)]),
        (Skip, [(6, 2, 2)]),
        (lambda: nn.Sequential(nn.Sequential(Net())), [(6, 2, 2)]),
        (lambda: models.gabor((1, 12, 12), 3), [(63,)]),
        (lambda: Net(nn.Dropout(1e-9)), [(8, 10, 10)]),
        (lambda: Net(Centred()), [(8, 10, 10)]),
        (lambda: Net(InTrainingOnly()), [(8, 10, 10)]),
        (lambda: Stepwise(nn.ModuleList), [(6, 2, 2)]),
        (lambda: Stepwise(lambda blocks: nn.Sequential(*blocks)), [(6, 2, 2)]),
        (Modulated, None),
        (lambda: Net().requires_grad_(), None),
        (lambda: models.mlp((1, 12, 12), 3), None),
        (lambda: models.lenet((1, 12, 12), 3), None),
    ],
)
def test_the_front_ends_where_training_chance_or_the_batch_comes_in(model, shapes):
    assert kept(task_of(model)) == shapes


@both_ways
@pytest.mark.parametrize(
    "task", [task_of(Skip), task_of(Sequences, collate=padded)], ids=["images", "sequences"]
)
def test_features_change_no_result(task, privacy, tmp_path, monkeypatch):
    assert kept(task) in ([(6, 2, 2)], [(64,)])
    quick = simulate(QUICK | privacy | {"out": tmp_path / "quick"}, task=task)
    monkeypatch.setattr(front, "find", lambda *_: None)
    plain = simulate(QUICK | privacy | {"out": tmp_path / "plain"}, task=task)
    assert (quick.delivered, quick.loss) == (18, pytest.approx(plain.loss, rel=1e-4))
    torch.testing.assert_close(
        *(load_file(run.folder / "model.safetensors") for run in (quick, plain))
    )


@both_ways
def test_each_record_goes_through_the_front_once(privacy, tmp_path, monkeypatch):
    def loaded(*args, load=Supervised.digest):  # the last thing before round 1
        seen.zero_()
        return load(*args)

    monkeypatch.setattr(Supervised, "digest", loaded)
    simulate(QUICK | privacy | {"out": tmp_path}, task=task_of(Net))
    assert seen == 300 - features.BLOCK_RECORDS * bool(privacy)  # DP-SGD's trial took a block


def test_results_depend_on_neither_workers_nor_resuming(tmp_path):
    class ByBatch(nn.Module):
        def forward(self, x):
            return x + 1e-6 * len(x)  # as a kernel's rounding may

    def stop(row):
        if row["round"] == 2:
            raise KeyboardInterrupt

    task, values = task_of(lambda: Net(ByBatch())), QUICK | {"checkpoint-every-s": 0}
    assert kept(task) == [(6, 2, 2)]
    simulate(values | {"out": tmp_path / "whole"}, task=task)
    values |= {"out": tmp_path / "broken", "workers": 2}
    with pytest.raises(KeyboardInterrupt):
        simulate(values, stop, task=task)
    simulate(values, resume=True, task=task)
    whole, broken = ((tmp_path / n / "model.safetensors").read_bytes() for n in ("whole", "broken"))
    assert whole == broken


def draw(workload, data, rows, key=0):
    with workload.features.front.skipped():
        return workload.features.of(key, data).batch(np.array(rows))[0]


@pytest.mark.parametrize("chance", [lambda: torch.rand(()) < 1e-9, np.random.default_rng(0).random])
def test_augmented_records_are_never_kept_and_pay_for_their_front(chance):
    own = (lambda: chance() < 0.5) if isinstance(chance(), float) else chance
    workload = load(replace(task_of(Net), vehicles=[Flipped(range(40), own)] * 6))
    assert not isinstance(draw(workload, workload.data[0], [0]), Featured)
    assert not isinstance(draw(workload, workload.data[0], [0], "test"), Featured)
    head, frozen = 2 * 2 * 24 * 3, 2 * (800 * 9 + 24 * 200)
    assert workload.relative_cost * cost.LENET_TRAINING_FLOPS == pytest.approx(frozen + head)
    assert load(task_of(Net)).relative_cost * cost.LENET_TRAINING_FLOPS == pytest.approx(head)


def test_data_beyond_the_memory_limit_runs_through_the_model(monkeypatch):
    monkeypatch.setattr(features, "MAX_BYTES", 110 * (24 * 4 + 8))  # the test set and one vehicle
    workload = load(task_of(Net))
    inputs = [draw(workload, workload.data[key], [0], key) for key in (0, 1)]
    assert [isinstance(each, Featured) for each in inputs] == [True, False]


def test_a_record_that_fails_spoils_no_other():
    records = [(X[0, :, :5], 0), *zip(X[1:40], Y[1:40].tolist(), strict=True)]
    workload = load(replace(task_of(Net), vehicles=[records] * 6), **PRIVATE)
    assert draw(workload, workload.data[0], [1]).equal(X[1:2])
    assert isinstance(draw(workload, workload.data[0], [39]), Featured)


def test_collected_records_get_their_features(tmp_path, monkeypatch):
    def collect(drive):
        rows = (torch.arange(3) + int(drive.time_s[-1]) + int(drive.trip) % 97) % len(X)
        return X[rows], Y[rows]

    road = {"traffic.source": "highway", "fleet.size": 8, "task.history-s": 60, "rounds": 4}
    values, task = (
        QUICK | road | {"fleet.flops": "forward", "radio.overhead-s": 3},
        Task(Net, collect=collect),
    )
    hashed, of_record = seen.clone().zero_().share_memory_(), features._WithFeatures._hash
    monkeypatch.setattr(
        features._WithFeatures, "_hash", lambda *a: hashed.add_(1) and of_record(*a)
    )
    quick = simulate(values | {"out": tmp_path / "quick"}, task=task)
    assert hashed > 0
    monkeypatch.setattr(front, "find", lambda *_: None)
    plain = simulate(values | {"out": tmp_path / "plain"}, task=task)
    assert quick.loss == pytest.approx(plain.loss, rel=1e-4)


@pytest.mark.parametrize("repeatable", [True, False])
@pytest.mark.parametrize("spare", [3, 10_000])
def test_collected_records_may_expire_and_share_slots(monkeypatch, repeatable, spare):
    found = load(task_of(Net)).features.front
    monkeypatch.setattr(features, "MAX_BYTES", (40 + spare) * (24 * 4 + 8))
    store, random = features.FeatureStore(found, {0: 40}, range(1), 32), np.random.default_rng(0)
    with found.skipped():
        (expected,) = found.features(X)
        for oldest in range(40, 80, 5):
            data = Rows(X, Y, np.r_[:40, oldest : oldest + 30])
            rows = random.permutation(70)[:20]
            (drawn,) = store.of(0, data, repeatable).batch(rows)[0].features
            torch.testing.assert_close(drawn, expected[data.rows[rows]])


def test_steps_that_are_only_timed_skip_the_front_too():
    workload = load(task_of(Net))
    seen.zero_()
    with workload.rehearsal() as test:
        Trainer(workload, test, 9, np.random.default_rng(0)).train()
    assert seen == 60


def test_a_worker_that_inherits_nothing_computes_its_own():
    scores = (workload := load(task_of(Net))).evaluate(False)
    assert broadcast.unpack(broadcast.pack(workload), "cpu").evaluate(False) == scores
