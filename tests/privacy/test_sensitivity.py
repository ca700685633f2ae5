"""What one record can do to a private step, through the public `train_privately`."""

import copy
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from sojourn.errors import RefusedError
from sojourn.privacy import dpsgd, torch_models
from sojourn.privacy.budget import Budget
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.vault import MemoryVault
from sojourn.privacy.verification import choose_method

cross_entropy = functional.cross_entropy
WIDTH = 6  # records are sequences of WIDTH places with WIDTH features
WEIGHTS = torch.tensor([1.0, 3.0, 3.0])  # their harmonic mean is 1.8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def train(model, batches, records, loss=cross_entropy, clip=1.0, optimizer=None, steps=1, **more):
    """Take every record in each step, with no noise. The gradient is the clipped sum."""
    ledger = Ledger(MemoryVault())
    budget = Budget(99, 1e-5, sample_rate=1.0, noise=0.0, steps=steps)
    ledger.enrol(budget, examples=more.pop("examples", 1))
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0)
    taken = dpsgd.train_privately(
        model, optimizer, loss, batches, records, ledger, steps, clip=clip, **more
    )
    assert taken == steps
    return torch.cat([p.grad.float().flatten() for p in model.parameters() if p.grad is not None])


def clipped(model, x, y, **more):
    return train(model, lambda rows: (x[rows], y[rows]), len(x), **more)


def by_autograd(model, x, y, clip=1.0):
    trained, total = [p for p in model.parameters() if p.requires_grad], 0
    for one, label in zip(x[:, None], y[:, None], strict=True):
        parts = torch.autograd.grad(cross_entropy(model(one), label), trained)
        gradient = torch.cat([part.flatten() for part in parts])
        total = total + gradient * min(1, clip / gradient.norm())
    return total


def sequences(count):
    """They end in zeros, in no order of length."""
    x, lengths = torch.randn(count, WIDTH, WIDTH), torch.randint(1, WIDTH + 1, (count, 1))
    return x * (torch.arange(WIDTH) < lengths)[..., None], torch.arange(count) % 3


class Block(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def packed(x, lstm):
    lengths = x.ne(0).any(dim=2).sum(dim=1).clamp(min=1)
    _, (last, _) = lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return x + last[0][:, None].to(x)


def by_length(x, layer):
    order = x.ne(0).sum(dim=(1, 2)).argsort(stable=True)
    return layer(x[order])[order.argsort()]


def embedded(x, embedding):
    return x + embedding((x[..., 0] > 0).long())


def linear():
    return nn.Linear(WIDTH, WIDTH)


def fixed_norm(kind=nn.BatchNorm1d, **options):
    norm = kind(WIDTH, track_running_stats=True, **options)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return norm.eval()


def recurrent(kind, **options):
    """Runs time-major, and uses both its outputs and its last states."""

    def run(x, rnn):
        rnn.flatten_parameters()
        outputs, last = rnn(x.transpose(0, 1))
        states = last if isinstance(last, tuple) else (last,)
        return outputs.transpose(0, 1) + sum(each.mean((0, 2)) for each in states)[:, None, None]

    return Block(run, kind(WIDTH, **options))


def unrolled(x, lstm, gru):
    state, hidden, outputs = None, None, []
    for step in x.unbind(1):
        state = lstm(step, state)
        outputs.append(hidden := gru(state[0], hidden))
    return torch.stack(outputs, dim=1)


def masked(x, attend):
    later = torch.ones(WIDTH, WIDTH, dtype=torch.bool).triu(1)
    keys = x[..., : attend.kdim].tanh()
    return attend(x, keys, keys, attn_mask=later, key_padding_mask=is_padding(x))[0]


def is_padding(x):
    return x.eq(0).all(dim=2) & (torch.arange(WIDTH) > 0)


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True)
    return Block(
        lambda x, encode: encode(x, src_key_padding_mask=is_padding(x)),
        nn.TransformerEncoder(layer, 2),
    )


def tied(x, embedding):
    return x + functional.linear(embedding((x[..., 0] > 0).long()).tanh(), embedding.weight)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.gain = nn.Parameter(torch.randn(9, WIDTH)), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.gain * x + self.places[: x.shape[1]]


SEPARATE = {
    "rnn": lambda: recurrent(nn.RNN, hidden_size=WIDTH, nonlinearity="relu", bias=False),
    "deep gru": lambda: recurrent(nn.GRU, hidden_size=3, num_layers=2, bidirectional=True),
    "lstm": lambda: recurrent(nn.LSTM, hidden_size=5, proj_size=3, bidirectional=True),
    "cells": lambda: Block(unrolled, nn.LSTMCell(WIDTH, 4), nn.GRUCell(4, WIDTH)),
    "masked": lambda: Block(masked, nn.MultiheadAttention(WIDTH, 2, batch_first=True)),
    "narrow keys": lambda: Block(
        masked, nn.MultiheadAttention(WIDTH, 2, add_bias_kv=True, kdim=4, vdim=4, batch_first=True)
    ),
    "encoder": encoder,
    "bare": Bare,
    "tied": lambda: Block(tied, nn.Embedding(WIDTH, WIDTH, padding_idx=0)),
    "looked up twice": lambda: Block(
        lambda x, e: embedded(x, e) * embedded(-x, e), nn.Embedding(2, WIDTH, padding_idx=1)
    ),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(linear()),
    "linear": lambda: nn.Sequential(linear(), nn.Tanh()),
    "conv1d": lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
    "conv2d": lambda: Block(lambda x, conv: conv(x[:, None])[:, 0], nn.Conv2d(1, 1, 3, padding=1)),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "group norm": lambda: nn.GroupNorm(2, WIDTH),
    "fixed batch norm": fixed_norm,
    "fixed instance norm": lambda: fixed_norm(nn.InstanceNorm1d, affine=True),
    "embedding": lambda: Block(embedded, nn.Embedding(2, WIDTH)),
    "positions": lambda: Block(lambda x, e: x + e(torch.arange(WIDTH)), nn.Embedding(WIDTH, WIDTH)),
    "gru": lambda: Block(lambda x, gru: gru(x)[0], nn.GRU(WIDTH, WIDTH, batch_first=True)),
    "packed": lambda: Block(packed, nn.LSTM(WIDTH, WIDTH, batch_first=True)),
    "sorted": lambda: Block(by_length, linear()),
    "attention": lambda: Block(
        lambda x, attend: attend(x, x, x)[0], nn.MultiheadAttention(WIDTH, 2, batch_first=True)
    ),
    "twice": lambda: Block(lambda x, layer: layer(layer(x).tanh()), linear()),
    "reused": lambda: Block(lambda x, it: functional.linear(it(x).tanh(), it.weight.T), linear()),
}
MIXING = {
    "standardised": lambda: Block(lambda x: (x - x.mean(0)) / (x.std(0) + 0.1)),
    "running sum": lambda: Block(lambda x: x.cumsum(0)),
    "rolled": lambda: Block(lambda x: x + x.roll(1, 0)),
    "largest": lambda: Block(lambda x: x / x.abs().max()),
}


def network(*blocks):
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(WIDTH * WIDTH, 3))
    torch_models.convert(model)
    return model


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([*SEPARATE, *MIXING]), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
    st.sampled_from([1.0, 100.0, torch.nan]),
    st.sampled_from([cross_entropy, nn.CrossEntropyLoss(label_smoothing=0.1)]),
    st.integers(0, 99),
)
def test_one_more_record_moves_the_sum_by_at_most_the_clip(names, dtype, scale, loss, seed):
    torch.manual_seed(seed)
    model = network(*[(SEPARATE | MIXING)[name]() for name in names]).to(dtype)
    x, y = sequences(WIDTH + 1)
    x[0] *= scale
    try:
        more, fewer = (clipped(model, x[n:].to(dtype), y[n:], loss=loss, clip=0.1) for n in (0, 1))
    except RefusedError:
        assert MIXING.keys() & names
        return
    rounding = torch.finfo(dtype).eps * (more.norm() + fewer.norm())  # of the finished gradients
    assert fewer.norm() > 0
    assert (more - fewer).norm() <= 0.1 + 1e-5 + rounding


@pytest.mark.parametrize("name", SEPARATE)
def test_a_model_that_keeps_samples_apart_gets_autograds_clipped_sum(name):
    model, (x, y) = network(SEPARATE[name]()), sequences(WIDTH)
    method = choose_method(model, cross_entropy, x, y)
    assert method.batched == (name != "packed")
    assert method.single_pass or name not in ("linear", "attention", "masked", "encoder")
    expected = by_autograd(model, x, y, clip=0.1)
    for each in {method, replace(method, single_pass=False)}:
        found = clipped(model, x, y, clip=0.1, method=each)
        assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_refused_even_behind_a_head_of_zeros(name):
    model = network(linear(), MIXING[name]())
    nn.init.zeros_(model[-1].weight)
    with pytest.raises(RefusedError, match=r"layer 1, a Block, one sample.* depends on the others"):
        clipped(model, *sequences(5))
    assert not model[-1].weight.any()


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x / x.abs().max() if x.abs().max() > 500 else x,
        lambda x: x + x.mean(0) - x.mean(0).detach(),
        lambda x: x + x.roll(1, 0) - x.roll(1, 0) * (len(x) == 1) if random.random() < 0.01 else x,
        lambda x: x * len(x),
    ],
    ids=["on outliers", "in the gradient", "by chance", "by size"],
)
def test_mixing_that_hardly_shows_keeps_records_from_meeting(mix):
    model, (x, y), sizes = network(linear(), Block(mix)), sequences(5), []
    method = choose_method(model, cross_entropy, x, y)
    x[0] *= 1e4
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    found = clipped(model, x, y, method=method)
    assert set(sizes) == {1}
    assert torch.allclose(found, by_autograd(model, x, y), atol=1e-5)


@pytest.mark.parametrize(
    "block",
    [
        nn.Dropout(),
        nn.Dropout1d(),
        Block(lambda x: x + torch.randn_like(x)),
        Block(lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3)),
        fixed_norm(),
    ],
)
def test_a_sound_model_runs_in_batches_and_is_checked_only_once(block):
    model, sizes = network(linear(), block, linear()), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    clipped(model, *sequences(9))
    sizes.clear()
    clipped(model, *sequences(9))
    assert sizes == [9]


def test_a_model_is_checked_again_when_it_has_changed():
    model = network(linear())
    clipped(model, *sequences(5))
    model.insert(1, MIXING["rolled"]())
    with pytest.raises(RefusedError, match="depends on the others"):
        clipped(model, *sequences(5))


def test_a_lone_record_counts_although_the_model_squeezes():
    model, (x, y) = nn.Sequential(network(), Block(torch.squeeze)), sequences(1)
    assert torch.allclose(clipped(model, x, y), by_autograd(model[0], x, y), atol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(WEIGHTS),
        nn.CrossEntropyLoss(10 * WEIGHTS),
        partial(cross_entropy, weight=WEIGHTS),
        lambda out, y: cross_entropy(out, y, WEIGHTS),
        lambda out, y: nn.NLLLoss(WEIGHTS)(out.log_softmax(1), y),
        lambda out, y: cross_entropy(out[y >= 0], y[y >= 0], weight=WEIGHTS),  # beyond vmap
    ],
)
def test_class_weights_count_whether_or_not_a_record_is_clipped(loss):
    model, (x, y) = network(), sequences(2)
    for clip, factors in ((1e3, (1 / 1.8, 3 / 1.8)), (0.01, (1 / 3, 1))):
        alone = [by_autograd(model, x[n, None], y[n, None], clip) for n in (0, 1)]
        expected = factors[0] * alone[0] + factors[1] * alone[1]
        found = clipped(model, x, y, loss=loss, clip=clip)
        assert (found - expected).norm() < 1e-4 * expected.norm()


def focal(out, y):
    losses = functional.binary_cross_entropy_with_logits(out[:, 0], y.float(), reduction="none")
    return ((0.25 + 0.5 * y) * (1 - (-losses).exp()) ** 2 * losses).mean()


def by_hand(out, y):
    return (cross_entropy(out, y, reduction="none") * WEIGHTS[y]).mean()


LABELS, ONE_HOT, BINARY = torch.arange(3), torch.eye(3), torch.tensor([[0.0], [1.0]])


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(
    ("width", "y", "loss", "shares"),
    [
        (3, LABELS, by_hand, [1 / 3, 1, 1]),
        (3, ONE_HOT, lambda out, y: by_hand(out, y.argmax(1)), [1 / 3, 1, 1]),
        (3, ONE_HOT, nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), [1 / 3, 1, 1]),
        (1, BINARY, nn.BCEWithLogitsLoss(pos_weight=torch.tensor([19.0])), [1 / 19, 1]),
        (1, BINARY, lambda out, y: ((4 - 3 * y) * (out - y).square()).mean(), [1, 1 / 4]),
        (1, LABELS[:2], focal, [1 / 3, 1]),
    ],
)
def test_a_class_gets_its_weights_share_of_the_clip(width, y, loss, shares, batched):
    model, x = nn.Linear(4, width), torch.randn(len(y), 4)
    method = choose_method(model, loss, x, y)
    assert method.batched
    step = partial(clipped, model, loss=loss, clip=1e-3, method=replace(method, batched=batched))
    alone = torch.stack([step(x[n, None], y[n, None]) for n in range(len(y))])
    assert (alone.norm(dim=1) / 1e-3).tolist() == pytest.approx(shares, rel=1e-3)
    assert torch.allclose(step(x, y), alone.sum(dim=0), atol=1e-8)


@pytest.mark.parametrize(
    ("width", "y", "loss"),
    [
        (3, LABELS, nn.CrossEntropyLoss(label_smoothing=0.1, ignore_index=1)),
        (3, LABELS, lambda out, y: cross_entropy(out + WEIGHTS.log(), y)),
        (3, ONE_HOT, nn.MSELoss()),
        (1, BINARY, nn.BCEWithLogitsLoss()),
        (1, BINARY, nn.MSELoss()),
        (1, BINARY, nn.PoissonNLLLoss()),
        (1, torch.tensor([[0.0], [0.4], [1]]), lambda o, y: ((1 + y) * (o - y).square()).mean()),
    ],
)
def test_an_unweighted_loss_or_a_regression_has_no_class_shares(width, y, loss):
    assert not choose_method(nn.Linear(4, width), loss, torch.randn(len(y), 4), y).class_shares


@pytest.mark.parametrize("target", [-1, 0.5, 7, 1e30, torch.nan])
def test_a_target_that_is_no_label_gets_no_more_than_the_clip(target):
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([19.0]))
    found = clipped(nn.Linear(4, 1), torch.ones(1, 4), BINARY[1:] * target, loss=loss, clip=0.01)
    assert found.norm() <= 0.01 + 1e-8


def test_ignored_targets_add_nothing_and_the_others_count_alike():
    model, x = nn.Conv1d(WIDTH, 3, 1), torch.randn(3, WIDTH, 4)
    y = torch.tensor([[0, 1, 2, 1], [2, 9, 9, 9], [9, 9, 9, 9]])
    found = clipped(model, x, y, loss=nn.CrossEntropyLoss(ignore_index=9), clip=1e3)
    total = cross_entropy(model(x), y, ignore_index=9, reduction="sum") / 4
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(total, [*model.parameters()])])
    assert torch.allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_an_unclipped_step_is_that_of_plain_training(reduction):
    model, (x, y), loss = network(), sequences(5), nn.CrossEntropyLoss(reduction=reduction)
    expected = torch.autograd.grad(loss(model(x), y), [*model.parameters()])
    found = clipped(model, x, y, loss=loss, clip=1e3, examples=5)
    assert torch.allclose(found, torch.cat([g.flatten() for g in expected]), atol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: cross_entropy(out, y).sqrt(),
        lambda out, y: cross_entropy(out, y, WEIGHTS, reduction="none").sum() / WEIGHTS[y].sum(),
        lambda out, y: cross_entropy(out, y, 1 / y.bincount(minlength=3).clamp(min=1)),
        lambda out, y: cross_entropy(out, y) + (out @ out.T).logsumexp(1).mean(),
    ],
    ids=["root", "divided by hand", "weights of the batch", "contrastive"],
)
def test_a_loss_that_does_not_split_into_records_is_refused(loss):
    with pytest.raises(RefusedError, match="neither the mean nor the sum"):
        clipped(network(), *sequences(5), loss=loss)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_move_under_a_fused_optimizer_and_large_gradients_are_clipped(dtype):
    model = nn.Linear(32, 2).to(dtype)
    nn.init.zeros_(model.weight)
    x, y = torch.full((1, 32), 300, dtype=dtype), torch.tensor([0])
    sgd = torch.optim.SGD(model.parameters(), lr=1, fused=True)
    assert clipped(model, x, y, optimizer=sgd).norm() == pytest.approx(1, rel=0.01)
    assert model.weight.float().abs().flatten().tolist() == pytest.approx([1 / 8] * 64, rel=0.01)


def test_layers_of_several_types_are_clipped_together():
    casts = [Block(partial(torch.Tensor.to, dtype=dtype)) for dtype in (torch.half, torch.double)]
    model = nn.Sequential(linear(), casts[0], linear().half(), casts[1], network().double())
    x, y = sequences(1)
    assert clipped(model, x, y, clip=0.01).norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("place", [0, 3, 6])
@pytest.mark.parametrize("fault", ["short", "unreadable", "label", "integers"])
@pytest.mark.parametrize("knows_shapes", [True, False])
def test_a_bad_record_is_left_out_alone(fault, place, knows_shapes):
    model, (x, y) = network(linear()), sequences(6)
    records = list(zip(x, y, strict=True))
    bad = {"short": (x[0, :4], y[0]), "label": (x[0], y[0] + 77), "integers": (x[0].long(), y[0])}
    records.insert(place, bad.get(fault))

    def batches(rows):
        if knows_shapes and not len(rows):
            return x[:0], y[:0]
        if len({records[row][0].dtype for row in rows}) > 1:
            raise TypeError
        return torch.utils.data.default_collate([records[row] for row in rows])

    assert torch.allclose(train(model, batches, 7), by_autograd(model, x, y), atol=1e-5)


def test_a_nan_that_spreads_through_a_batch_takes_no_other_record_with_it():
    model, (x, y) = network(Block(lambda x: x + 0 * x.mean(0))), sequences(5)
    x[0] = torch.nan
    assert torch.allclose(clipped(model, x, y), by_autograd(model, x[1:], y[1:]), atol=1e-5)


class Hoarder(nn.Linear):
    """Keeps the largest input that it has seen, in every way."""

    def __init__(self):
        super().__init__(2, 3)
        self.frozen = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.left_out, self.trained = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.rebound, self.unset = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
        self.expanded = nn.Buffer(torch.zeros(1).expand(3))
        self.unset, self.number, self.history = None, 0.0, {"seen": []}

    def forward(self, x):
        largest = x.max()
        self.frozen.copy_(largest)
        self.left_out.data = largest.clone()
        self.trained.data.copy_(largest)
        self.expanded[0] = largest
        self.rebound = self.unset = largest.expand(2)
        self.register_buffer("new", largest)
        self.number = float(largest)
        self.history["seen"].append(largest)
        return super().forward(x)


def test_only_the_optimizer_changes_the_model():
    model = Hoarder()
    before = copy.deepcopy(model.state_dict())
    sgd = torch.optim.SGD([model.weight, model.bias, model.trained], lr=1)
    clipped(model, torch.rand(5, 2), torch.arange(5) % 3, optimizer=sgd, steps=2)
    after = model.state_dict()
    assert list(after) == list(before)
    assert [name for name in after if not after[name].equal(before[name])] == ["weight", "bias"]
    assert (model.number, model.history) == (0, {"seen": []})


def test_what_one_record_leaves_in_an_attribute_does_not_reach_the_next():
    model, (x, y) = network(), sequences(5)
    plain, model.last = copy.deepcopy(model), 0

    def carry(layer, inputs):
        shifted, layer.last = inputs[0] + layer.last, inputs[0].max()
        return shifted

    model.register_forward_pre_hook(carry)
    assert torch.allclose(clipped(model, x, y, steps=2), by_autograd(plain, x, y), atol=1e-5)


@pytest.mark.parametrize("frozen_by", ["parameters", "mode"])
def test_a_frozen_batch_norm_is_a_fixed_map(frozen_by):
    norm = fixed_norm() if frozen_by == "mode" else fixed_norm().train().requires_grad_(False)
    model, (x, y), mean = network(), sequences(5), norm.running_mean.clone()
    found = clipped(model.insert(0, norm), x, y)
    assert (norm.training, model.training, norm.running_mean.equal(mean)) == (False, True, True)
    assert torch.allclose(found, by_autograd(model.eval(), x, y), atol=1e-5)
