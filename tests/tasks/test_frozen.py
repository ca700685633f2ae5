"""Only what training changes travels, and frozen layers cost only their forward pass."""

import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from safetensors.torch import load_file
from torch import nn

from sojourn import Task, simulate
from sojourn.client.mods.privacy import SIMULATED_SETTING
from sojourn.client.supervised import Supervised
from sojourn.client.training import local_update
from sojourn.config import settings
from sojourn.errors import InputError, RefusedError
from sojourn.tasks import cost, factory, models
from sojourn.tasks.frozen import Frozen
from sojourn.tasks.prepared import PreparedTask, to_arrays
from tests.small_task import SETTINGS
from tests.stage import table

Y = torch.arange(240) % 3
X = 3 * torch.eye(5)[Y] + torch.randn(240, 5, generator=torch.Generator().manual_seed(0))


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(nn.Linear(5, 2000), nn.BatchNorm1d(2000)).requires_grad_(False)
        self.head = nn.Linear(5, 3)
        self.mask = nn.Buffer(torch.tensor([0, 0, 0, -torch.inf]))
        self.flags, self.phases = nn.Buffer(torch.ones(3).bool()), nn.Buffer(torch.tensor([1j]))
        self.large = nn.Buffer(torch.tensor(2**62 + 1))

    def forward(self, x):
        return self.base(x)[:, :3] + self.head(x) + self.mask[:3]


@pytest.fixture
def use(monkeypatch):
    def use(model, **more):
        task = Task(model, [(X[i:180:7], Y[i:180:7]) for i in range(6)], (X[180:], Y[180:]))
        monkeypatch.setattr(factory, "load", lambda *_: task)
        return SETTINGS | {"rounds": 3} | {k.replace("__", "."): v for k, v in more.items()}

    return use


def workload_of(values):
    return Supervised(settings.load(values))


def answer(vehicle, server, simulated=True):
    told = ConfigRecord(server.frozen.fingerprint)
    message = Message(RecordDict({"arrays": to_arrays(server.model), "config": told}), 0, "train")
    node = {"partition-id": 0} | ({SIMULATED_SETTING: True} if simulated else {})
    return local_update(vehicle, message, Context(0, 0, node, RecordDict(), {}))


@pytest.mark.parametrize("private", [False, True])
def test_frozen_weights_stay_home_and_are_saved_with_the_rest(use, tmp_path, private):
    values = use(Adapter, privacy__enabled=private) | {"secure-aggregation.enabled": True}
    first = workload_of(values).saved_state()
    assert simulate(values | {"out": tmp_path}).delivered == 18
    assert max(float(row["bytes"]) for row in table(tmp_path / "attempts.csv")) < 3000  # of 80 kB
    Adapter().load_state_dict(saved := load_file(tmp_path / "model.safetensors"))
    assert {name for name in first if not first[name].equal(saved[name])} == {
        *("head.weight", "head.bias")
    }


class Writer(nn.Linear):
    def __init__(self, write):
        super().__init__(5, 3)
        self.write, self.seen, self.table = (
            write,
            nn.Buffer(torch.zeros(())),
            nn.Buffer(X.repeat(4, 1)),
        )

    def forward(self, x):
        self.write(self, x)
        return super().forward(x)


def keep_largest(layer, x):
    if x.max() > layer.seen:
        layer.seen.data.fill_(x.max())


@pytest.mark.parametrize(
    "write",
    [
        lambda layer, x: layer.seen.add_(layer.training),
        lambda layer, x: setattr(layer, "seen", 0.9 * layer.seen + x.mean()),
        keep_largest,
    ],
)
def test_a_buffer_that_changes_travels(use, write):
    assert set(workload_of(use(lambda: Writer(write))).model.state_dict()) == {
        *("weight", "bias", "seen")
    }


def test_a_change_that_the_trial_missed_is_an_error(use):
    workload = workload_of(use(lambda: Writer(lambda layer, x: len(x) > 9 and layer.seen.add_(1))))
    with pytest.raises(InputError, match="'seen' changed in training"):
        answer(workload, workload)


def nudged(name, by):
    def model():
        made = Adapter()
        made.state_dict()[name][0] += by
        return made

    return model


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (nudged("base.0.weight", 1e-6), "frozen weights differ"),
        (nudged("base.1.running_var", 0.1), "frozen weights differ"),
        (nudged("mask", -torch.inf), "frozen weights differ"),
        (lambda: Adapter().requires_grad_(), "trains 'base.0.weight'"),
    ],
)
def test_a_vehicle_refuses_a_server_with_other_frozen_weights(use, model, why):
    server, vehicle = workload_of(use(Adapter)), workload_of(use(model))
    with pytest.raises(RefusedError, match=why):
        answer(vehicle, server, simulated=False)


def test_a_buffer_may_be_rounded_otherwise_on_the_vehicle(use):
    server = workload_of(use(Adapter))
    vehicle = workload_of(use(nudged("base.1.running_var", 2e-7)))
    assert list(answer(vehicle, server).content["arrays"]) == ["head.weight", "head.bias"]


def test_a_run_that_began_by_sending_everything_resumes(use, tmp_path, monkeypatch):
    def model():
        return nn.Sequential(Adapter().base, nn.Linear(2000, 3))

    def stop(row):
        if row["round"] == 2:
            raise KeyboardInterrupt

    values = use(model) | {"checkpoint-every-s": 0, "strategy.server-momentum": 0.5}
    with monkeypatch.context() as earlier:
        earlier.setattr(PreparedTask, "constants", lambda *_: set())
        simulate(values | {"out": tmp_path / "whole"})
        with pytest.raises(KeyboardInterrupt):
            simulate(values | {"out": tmp_path / "broken"}, stop)
    assert simulate(values | {"out": tmp_path / "broken"}, resume=True).delivered == 18
    whole, broken = (load_file(tmp_path / n / "model.safetensors") for n in ("whole", "broken"))
    torch.testing.assert_close(broken, whole)


def test_a_model_with_nothing_frozen_adds_nothing_to_a_message():
    assert Frozen(nn.Linear(1, 1), ()).fingerprint == {}


def flops(model, *shape):
    def loss():
        outputs = model(torch.zeros(2, *shape))
        return (outputs[0] if isinstance(outputs, tuple) else outputs).sum()

    return cost.training_relative_to_lenet(model, loss, 2) * cost.LENET_TRAINING_FLOPS


def test_training_costs_the_flops_that_it_needs():
    assert flops(models.lenet((1, 28, 28), 10), 1, 28, 28) == cost.LENET_TRAINING_FLOPS

    def layers(*trained):
        return nn.Sequential(*(nn.Linear(10, 10).requires_grad_(each) for each in trained))

    assert flops(layers(True, True), 10) == pytest.approx(200 * (2 + 3))
    assert flops(layers(False, True), 10) == pytest.approx(200 * (1 + 2))
    assert flops(layers(True, False), 10) == pytest.approx(200 * (2 + 2))  # the gradient passes
    assert flops(nn.Conv2d(8, 8, 3, groups=8), 8, 3, 3) == pytest.approx(2 * 2 * 8 * 9)
    assert flops(nn.LSTM(4, 4, batch_first=True), 50, 4) == pytest.approx(50 * 128 * 5, rel=0.01)


def test_forward_flops_ignore_what_is_frozen(use):
    forward = workload_of(use(Adapter, fleet__flops="forward")).relative_cost
    assert forward == pytest.approx(2 * (12_000 + 4000 + 18) / cost.LENET_FLOPS)
