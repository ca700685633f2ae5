"""Any PyTorch task trains: nested, of varying length, in any floating type."""

import logging
from collections import OrderedDict, UserDict
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from sojourn import Task, simulate
from sojourn.client.supervised import Supervised
from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.simulation.backends import broadcast
from sojourn.tasks import given
from sojourn.tasks.batches import Reader
from sojourn.tasks.prepared import PreparedTask
from sojourn.tasks.task import CPU, as_examples, join, record_digests
from tests.small_task import SETTINGS

COUNT = 491  # the test set's last batch then has a single record
Y = torch.arange(COUNT) % 3
X = 4 * torch.eye(4)[Y] + torch.randn(COUNT, 4, generator=torch.Generator().manual_seed(0))
SEQUENCES = [x.repeat(1 + row % 5, 1) for row, x in enumerate(X)]
QUICK = SETTINGS | {"rounds": 2, "train.batch-size": 20, "train.learning-rate": 0.2}
PRIVATE = {"privacy.enabled": True, "privacy.seeded": True, "privacy.epsilon": 50}


def linear():
    return nn.Linear(4, 3)


def task_of(model, data, **more):
    """`data` gives the records of a slice."""
    vehicles = [data(slice(start, start + 40)) for start in range(0, 240, 40)]
    return Task(model, vehicles, data(slice(240, None)), **more)


def rows_of(model, record, **more):
    return task_of(model, lambda part: list(map(record, range(COUNT)[part])), **more)


class Two(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, left, right, scale=1):
        return scale * super().forward(torch.cat([left, right], dim=1))


class Whole(Two):
    def forward(self, batch):
        return super().forward(batch["a"], batch["b"][0])


class Heads(nn.Linear):
    def forward(self, x):
        out = super().forward(x)
        return {"class": out[:, :3], "more": (out[:, 3],)}


class Named(nn.Linear):
    def forward(self, x):
        return OrderedDict(logits=super().forward(x), hidden=x)


class Pooled(nn.Linear):
    def forward(self, steps, lengths):
        return super().forward(steps.sum(1) / lengths[:, None])


class Tagger(nn.Linear):
    def forward(self, steps):
        return super().forward(steps).mT


class Squeezed(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


def padded(records):
    steps, labels = zip(*records, strict=True)
    return pad_sequence(steps, True), torch.tensor(list(map(len, steps))), list(labels)


def padded_columns(rows):
    *inputs, labels = padded([(torch.tensor(row["steps"]), row["label"]) for row in rows])
    return UserDict(steps=inputs[0], lengths=inputs[1], labels=torch.tensor(labels))


def padded_tags(records):
    tags = [label.repeat(len(steps)) for steps, label in records]
    return padded(records)[0], pad_sequence(tags, True, -100)


def picture(row):
    return Image.fromarray((X[row].clamp(0, 4) * 63).byte().reshape(2, 2).numpy())


def unlabelled(label):
    return Y.masked_fill(torch.arange(COUNT).remainder(5).eq(0) | (torch.arange(COUNT) < 40), label)


FORMS = {
    "arguments": task_of(Two, lambda s: ((X[s, :2], X[s, 2:].numpy()), Y[s])),
    "three tensors": task_of(Two, lambda s: TensorDataset(X[s, :2], X[s, 2:], Y[s])),
    "keywords": rows_of(Two, lambda r: ({"right": X[r, 2:], "left": X[r, :2]}, Y[r])),
    "one dict": task_of(Whole, lambda s: ({"a": X[s, :2], "b": (X[s, 2:],)}, Y[s])),
    "unzipped": task_of(linear, lambda s: (tuple(X[s]), tuple(Y[s].tolist()))),
    "heads": task_of(
        lambda: Heads(4, 4),
        lambda s: (X[s], {"class": Y[s].int(), "sum": X[s].mean(1)}),
        loss=lambda out, y: (
            functional.cross_entropy(out["class"], y["class"])
            + 0.1 * functional.mse_loss(out["more"][0], y["sum"])
        ),
        metrics={"accuracy": lambda out, y: (out["class"].argmax(1) == y["class"]).float().mean()},
    ),
    "logits": task_of(lambda: Named(4, 3), lambda s: (X[s], Y[s])),
    "rows": rows_of(linear, lambda r: {"id": r, "v": X[r].tolist(), "t": "a", "label": int(Y[r])}),
    "pictures": rows_of(
        lambda: nn.Sequential(nn.Flatten(), nn.LayerNorm(4, elementwise_affine=False), linear()),
        lambda r: {"img": picture(r), "label": int(Y[r])},
    ),
    "padded": task_of(
        lambda: Pooled(4, 3), lambda s: (SEQUENCES[s], Y[s].tolist()), collate=padded
    ),
    "padded rows": rows_of(
        lambda: Pooled(4, 3),
        lambda r: {"steps": SEQUENCES[r].tolist(), "label": int(Y[r])},
        collate=padded_columns,
    ),
    "tags": rows_of(
        lambda: Tagger(4, 3),
        lambda r: (SEQUENCES[r], Y[r]),
        collate=padded_tags,
        metrics={"accuracy": lambda out, y: (out.argmax(1) == y)[y >= 0].float().mean()},
    ),
    "bfloat16": task_of(lambda: linear().bfloat16(), lambda s: (X[s].bfloat16(), Y[s])),
    "bfloat16 from NumPy": task_of(lambda: linear().bfloat16(), lambda s: (X[s].numpy(), Y[s])),
    "float64": rows_of(lambda: linear().double(), lambda r: (X[r].double(), Y[r].int())),
    "ignored": task_of(linear, lambda s: (X[s], unlabelled(-100)[s])),
    "ignored by hand": task_of(
        linear,
        lambda s: (X[s], unlabelled(255)[s]),
        loss=lambda out, y: functional.cross_entropy(out, y, ignore_index=255),
    ),
    "one logit": task_of(lambda: nn.Linear(4, 1), lambda s: (X[s], Y[s].eq(1).int())),
    "squeezed": task_of(
        lambda: Squeezed(4, 1),
        lambda s: (X[s], Y[s].eq(1).float()),
        loss=nn.BCEWithLogitsLoss(),
        metrics={"accuracy": lambda out, y: ((out > 0) == y).float().mean()},
    ),
}


@pytest.mark.parametrize("privacy", [{}, PRIVATE], ids=["plain", "private"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_learns_and_its_model_loads(form, privacy, tmp_path):
    longer = {"train.epochs": 5, "train.learning-rate": 0.5} if privacy else {}
    summary = simulate(QUICK | privacy | longer | {"out": tmp_path}, task=FORMS[form])
    assert (summary.outcomes, summary.accuracy > 0.9) == ({"delivered": 12}, True)
    model, saved = FORMS[form].model(), load_file(tmp_path / "model.safetensors")
    model.load_state_dict(saved)
    assert {each.dtype for each in saved.values()} == {next(model.parameters()).dtype}


@pytest.mark.parametrize("flops", ["training", "forward"])
def test_a_recurrent_model_that_dp_has_trained_loads_into_its_class(flops, tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(4, 3, batch_first=True)

        def forward(self, x):
            return self.rnn(x[:, None])[0][:, -1]

    values = QUICK | PRIVATE | {"out": tmp_path, "rounds": 1, "fleet.flops": flops}
    assert simulate(values, task=task_of(Recurrent, pairs())).delivered == 6
    Recurrent().load_state_dict(load_file(tmp_path / "model.safetensors"))


def test_a_model_that_squeezes_trains_on_a_lone_record(tmp_path):
    task = replace(FORMS["squeezed"], vehicles=[(X[:1], Y[:1].float())] * 6)
    assert simulate(QUICK | {"out": tmp_path}, task=task).delivered == 12


def test_a_float64_model_gets_its_data_unrounded():
    x = np.full((COUNT, 4), 1 + 1e-12)
    task = PreparedTask(task_of(lambda: linear().double(), lambda s: (x[s], Y[s])), 0)
    assert task.test.tensors()[0][0, 0].item() == 1 + 1e-12


def test_accuracy_and_label_counts_pass_over_ignored_labels():
    task = PreparedTask(FORMS["ignored by hand"], 0)
    x, y = task.test.tensors()
    right = (task.model(x).argmax(1) == y)[y != 255].double().mean()
    assert task.evaluate(task.test, CPU)["accuracy"] == pytest.approx(float(right))
    assert task.label_counts.sum(axis=1).tolist() == [0] + [32] * 5


def pairs(x=X, y=Y):
    return lambda part: (x[part], y[part])


@pytest.mark.parametrize(
    ("task", "why"),
    [
        (rows_of(linear, lambda r: (SEQUENCES[r][:, 0], X[r, 0])), r"collate=|does not fit"),
        (rows_of(lambda: Tagger(4, 3), lambda r: (SEQUENCES[r], Y[r, None])), "collate="),
        (task_of(linear, pairs(SEQUENCES)), "collate="),
        (rows_of(linear, lambda r: {"x": X[r], "kind": 1}), "x, kind, and none is named label"),
        (rows_of(linear, lambda r: {"x": X[r], "label": "car"}), "holds a str"),
        (rows_of(linear, lambda r: {"a": X[r], "b": X[r], "y": 1}), "a, b, and `forward` takes"),
        (rows_of(linear, lambda r: X[r]), "must be a pair"),
        (task_of(linear, lambda s: DataLoader(X[s])), "Give its `dataset`"),
        (task_of(Two, lambda s: ((X[s, :2], X[:, 2:]), Y[s])), "40 or 491 inputs and 40 targets"),
        (replace(FORMS["heads"], loss=None), "no default loss"),
        (task_of(lambda: nn.Linear(4, 4), pairs(y=X.view(-1, 2, 2))), r"\(2, 4\), and the targets"),
        (task_of(lambda: nn.Linear(4, 1), pairs(y=X[:, 0]), loss=nn.MSELoss()), "target size"),
        (task_of(lambda: nn.Linear(4, 1), pairs()), "0 to 2, for one output"),
        (
            task_of(linear, pairs(y=Y + 1), loss=lambda o, y: functional.nll_loss(o, y - 1)),
            "1 to 3",
        ),
        (task_of(lambda: linear().requires_grad_(False), pairs()), "no weight to train"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(task, why):
    with pytest.raises(InputError, match=why):
        PreparedTask(task, 0)


def test_columns_that_the_model_does_not_get_are_named(tmp_path, caplog):
    logging.getLogger("flwr.sojourn").addHandler(caplog.handler)
    simulate(QUICK | {"out": tmp_path, "rounds": 1}, task=FORMS["rows"])
    logging.getLogger("flwr.sojourn").removeHandler(caplog.handler)
    assert "does not get these columns: id." in caplog.text


@pytest.mark.parametrize("form", ["one dict", "heads", "keywords", "padded"])
def test_joined_parts_give_the_batch_that_the_whole_would(form):
    task, rows = FORMS[form], np.array([45, 2, 41, 3])
    parts = [as_examples(data, Reader(task.collate)) for data in task.vehicles[:2]]
    joined = join([parts[0].subset(np.arange(40)), parts[1]])
    for at, row in enumerate(rows):
        alone = parts[row // 40].batch(np.array([row % 40]))
        torch.testing.assert_close(joined.batch(rows[at : at + 1]), alone)
    assert len(set(record_digests(joined.subset(rows)))) == 4
    if form == "padded":
        assert joined.batch(rows)[0][0].shape == (4, 4, 4)


def test_vehicles_collect_sequences_as_they_drive(tmp_path):
    def collect(drive):
        row = int(drive.time_s[-1] + 7 * int(drive.trip)) % COUNT
        return [(SEQUENCES[row].double(), int(Y[row]))]

    task = Task(lambda: Pooled(4, 3).double(), collect=collect, collate=lambda r: padded(r))
    road = {"traffic.source": "highway", "fleet.size": 8, "task.history-s": 60, "rounds": 4}
    summary = simulate(QUICK | road | {"out": tmp_path, "radio.overhead-s": 3}, task=task)
    assert summary.delivered > 0
    assert "failed" not in summary.outcomes


def test_a_task_object_resumes_on_other_workers_and_only_with_its_data(tmp_path):
    def stop(row):
        if row["round"] == 2:
            raise KeyboardInterrupt

    task, values = FORMS["padded"], QUICK | {"checkpoint-every-s": 0, "rounds": 3}
    simulate(values | {"task.name": task, "out": tmp_path / "whole"})
    with pytest.raises(KeyboardInterrupt):
        simulate(values | {"task": task, "out": tmp_path / "broken"}, stop)
    stored = settings.load(
        tmp_path / "broken/config.toml", {"out": tmp_path / "broken", "workers": 2}
    )
    assert stored.task.name == "__given__:task"
    with pytest.raises(InputError, match=r"simulate\(settings, task=task\)"):
        simulate(stored, resume=True)
    with pytest.raises(InputError, match="has changed"):
        simulate(stored, resume=True, task=replace(task, vehicles=task.vehicles[::-1]))
    simulate(stored, resume=True, task=task)
    whole, broken = ((tmp_path / n / "model.safetensors").read_bytes() for n in ("whole", "broken"))
    assert whole == broken


def test_a_task_object_reaches_a_worker_that_inherits_nothing():
    with given.named(FORMS["padded rows"]) as name:
        workload = Supervised(settings.load(QUICK | {"task.name": name}))
    assert broadcast.unpack(broadcast.pack(workload), "cpu").evaluate(False) == workload.evaluate(
        False
    )


def test_two_tasks_are_one_too_many():
    with pytest.raises(InputError, match="two tasks"):
        simulate({"task.name": "emnist"}, task=FORMS["rows"])
