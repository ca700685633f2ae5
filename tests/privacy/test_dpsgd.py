import copy
import random

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from sojourn.errors import RefusedError
from sojourn.privacy import torch_models, verification
from sojourn.privacy.budget import Budget
from sojourn.privacy.clipping import clipped_sum
from sojourn.privacy.dpsgd import train_privately
from sojourn.privacy.ledger import Ledger, SecureNoise
from sojourn.privacy.vault import FileVault, MemoryVault
from sojourn.tasks import models

cross_entropy = nn.functional.cross_entropy


def converted(model):
    torch_models.convert(model)
    return model


def tied():
    layer = nn.Linear(12, 12)
    return nn.Sequential(
        nn.Conv2d(3, 3, 3, padding=1), layer, nn.Tanh(), layer, nn.Flatten(), nn.Linear(3 * 144, 4)
    )


def partly_frozen():
    model = models.build("lenet", (3, 12, 12), 4)
    model[0].weight.requires_grad_(False)
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(12, 5, batch_first=True), nn.Linear(5, 4)

    def forward(self, images):
        return self.head(self.lstm(images[:, 0])[0][:, -1])


def head(features):
    return nn.Flatten(), nn.Linear(features, 4)


MODELS = {
    "lenet": lambda: models.build("lenet", (3, 12, 12), 4),
    "cnn": lambda: models.build("cnn", (3, 12, 12), 4),
    "resnet18": lambda: converted(models.build("resnet18", (3, 12, 12), 4)),
    "strided": lambda: nn.Sequential(nn.Conv2d(3, 4, (3, 2), 2, (1, 0)), nn.ReLU(True), *head(144)),
    "grouped": lambda: nn.Sequential(nn.Conv2d(3, 3, 3, groups=3, dilation=2), *head(192)),
    "sequence": lambda: nn.Sequential(nn.Linear(12, 2), nn.ReLU(True), nn.LayerNorm(2), *head(72)),
    "tied": tied,
    "frozen": partly_frozen,
    "recurrent": lambda: converted(Recurrent()),
}


def flat(model, sums):
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([sums.get(p, torch.zeros_like(p)).flatten() for p in trained])


def one_by_one(model, loss, inputs, targets, clip):
    trained, total = [p for p in model.parameters() if p.requires_grad], 0
    for x, y in zip(inputs[:, None], targets[:, None], strict=True):
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss(model(x), y), trained)])
        total = total + gradient * min(1, clip / gradient.norm())
    return total


@pytest.mark.parametrize("name", MODELS)
def test_the_clipped_sum_is_that_of_one_backward_pass_per_sample(name):
    torch.manual_seed(0)
    model, batch = (
        MODELS[name]().double(),
        (torch.randn(5, 3, 12, 12).double(), torch.arange(5) % 4),
    )
    for clip, layout in ((0.1, torch.contiguous_format), (1e6, torch.channels_last)):
        batch = batch[0].contiguous(memory_format=layout), batch[1]
        found = flat(model, clipped_sum(model, cross_entropy, *batch, clip))
        expected = one_by_one(model, cross_entropy, *batch, clip)
        assert (found - expected).norm() < 1e-4 * expected.norm()


def test_class_weights_do_not_couple_the_samples():
    model, batch = nn.Linear(2, 2), (torch.randn(4, 2), torch.tensor([0, 0, 0, 1]))
    weights = torch.tensor([1.0, 9.0])

    def by_hand(outputs, targets):
        return cross_entropy(outputs, targets) * weights[targets[0]] / 1.8  # their harmonic mean

    found = flat(model, clipped_sum(model, nn.CrossEntropyLoss(weights), *batch, 999))
    assert torch.allclose(found, one_by_one(model, by_hand, *batch, 999), atol=1e-5)


@pytest.mark.parametrize("name", ["lenet", "tied"])
@pytest.mark.parametrize("value", [1e6, 1e30, float("inf"), float("nan")])
def test_one_record_moves_the_sum_by_at_most_the_clip(name, value):
    model, inputs, targets = MODELS[name](), torch.randn(6, 3, 12, 12), torch.arange(6) % 4
    inputs[0] = value
    with_it, without = (
        flat(model, clipped_sum(model, cross_entropy, inputs[start:], targets[start:], 0.5))
        for start in (0, 1)
    )
    assert (with_it - without).norm() <= 0.5 + 1e-4


def private_update(vault, records, steps, seeded=None, sizes=None, model=None):
    """Train on zeros at σ = 2, q = 0.1 and a declared size of 100. Returns the update."""
    ledger, model = Ledger(vault), model or nn.Linear(200, 100, bias=False)
    ledger.enrol(Budget(99, 1e-5, sample_rate=0.1, noise=2.0, steps=9999), examples=100)
    nn.init.zeros_(model.weight)

    def batches(rows):
        assert ledger.account().spent >= steps  # paid before any data is touched
        (sizes if sizes is not None else []).append(len(rows))
        return torch.zeros(len(rows), model.in_features), torch.zeros(len(rows), dtype=torch.long)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    train_privately(
        model, optimizer, cross_entropy, batches, records, ledger, steps, clip=3, seeded=seeded
    )
    return model.weight.detach()


@pytest.mark.parametrize("records", [0, 100, 3000])
@pytest.mark.parametrize("seeded", [None, np.random.default_rng(0)])
def test_the_noise_is_as_predicted_whatever_the_true_count(records, seeded):
    update = private_update(MemoryVault(), records, steps=16, seeded=seeded)
    assert update.std() == pytest.approx(0.5 * 2 * 3 / 10 * 4, rel=0.03)  # lr·σ·C/(q·n)·√steps


def test_both_parts_of_a_complex_weight_are_noised():
    model = nn.Linear(200, 100, bias=False, dtype=torch.complex64)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(torch.complex64))
    model.register_forward_hook(lambda *call: call[2].real + call[2].imag)
    update = private_update(MemoryVault(), 100, steps=1, model=model)
    assert [update.real.std(), update.imag.std()] == pytest.approx([0.5 * 2 * 3 / 10] * 2, rel=0.03)


def test_batch_sizes_are_binomial(monkeypatch):
    monkeypatch.setattr("sojourn.privacy.dpsgd.clipped_sum", lambda *_: {})  # only rows matter
    sizes = []
    private_update(MemoryVault(), 200, 1000, np.random.default_rng(0), sizes, nn.Linear(1, 2))
    assert (np.mean(sizes), np.var(sizes)) == (
        pytest.approx(20, rel=0.03),
        pytest.approx(18, rel=0.15),
    )


def test_secure_noise_is_normal():
    noise = SecureNoise()
    assert stats.kstest(noise.normal(100_001), "norm").statistic < 0.015
    assert stats.kstest(noise.uniform(100_000), "uniform").statistic < 0.015


def test_a_real_node_repeats_no_noise_and_refuses_a_seed(tmp_path):
    vault, updates = FileVault.create(tmp_path / "vault"), []
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)  # noqa: NPY002
        updates.append(private_update(vault, 100, 1).flatten())
    assert abs(np.corrcoef(updates)[0, 1]) < 0.05
    with pytest.raises(RefusedError, match="no seed"):
        private_update(vault, 100, 1, np.random.default_rng(0))


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(32),
        nn.BatchNorm1d(32, affine=False),
        nn.BatchNorm1d(32).requires_grad_(False),
    ],
)
def test_every_kind_of_batch_norm_is_refused_and_converted(layer):
    model, inputs = nn.Sequential(layer), torch.randn(3, 32)
    assert verification.mixes_samples(model, inputs)
    with pytest.raises(RefusedError, match="BatchNorm1d"):
        torch_models.check(model)
    assert torch_models.convert(model) == ["BatchNorm1d by GroupNorm"]
    assert not verification.mixes_samples(model, inputs)
    assert model(inputs).std() > 0.5


def test_a_buffer_cannot_follow_the_data():
    model = nn.Linear(1, 2)
    model.seen = nn.Buffer(torch.zeros(()))

    def count(layer, inputs):
        layer.seen += len(inputs[0])

    model.register_forward_pre_hook(count)
    private_update(MemoryVault(), 100, 3, model=model)
    assert model.seen == 0
    model(torch.zeros(7, 1))
    assert model.seen == 7  # outside DP-SGD it does


def one_step_on(model, inputs, targets):
    ledger = Ledger(MemoryVault())
    ledger.enrol(Budget(99, 1e-5, sample_rate=1.0, noise=0.0, steps=9), examples=5)
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    train_privately(
        model, sgd, cross_entropy, lambda r: (inputs[r], targets[r]), len(inputs), ledger, 1
    )
    return model.weight.detach()


def test_a_record_that_raises_is_left_out_but_a_broken_model_is_not_hidden():
    model, inputs, targets = nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 0, 1, 77])
    without = one_step_on(copy.deepcopy(model), inputs[:4], targets[:4])
    assert torch.allclose(one_step_on(model, inputs, targets), without, atol=1e-6)
    with pytest.raises(RuntimeError, match="shapes"):
        one_step_on(nn.Linear(4, 2), inputs, targets)


def test_a_model_that_mixes_samples_is_refused():
    model = nn.Linear(3, 2)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] - inputs[0].mean(0))
    with pytest.raises(RefusedError, match="depends on the others"):
        one_step_on(model, torch.randn(5, 3), torch.zeros(5, dtype=torch.long))
