"""DP-SGD on nested and collated data, on others' models, and the model that it leaves."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.overrides import TorchFunctionMode

from sojourn.errors import InputError, RefusedError
from sojourn.privacy import clipping, nested, torch_models, unfused
from sojourn.privacy.verification import choose_method
from tests.privacy.test_sensitivity import Block, train


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def by_autograd(model, loss, batches, count, clip):
    total = 0
    for inputs, targets in map(batches, np.arange(count)[:, None]):
        value = loss(model(inputs), targets)
        parts = torch.autograd.grad(value, [*model.parameters()], materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts]).float()
        total = total + gradient * min(1, clip / gradient.norm())
    return total


def assert_as_autograd(model, loss, batches, count, method, tolerance=1e-3):
    found = train(model, batches, count, loss, clip=0.1, method=method)
    expected = by_autograd(model, loss, batches, count, clip=0.1)
    assert (found - expected).norm() < tolerance * expected.norm()


def in_rows(inputs, targets):
    return lambda rows: nested.take((inputs, targets), rows)


def two_heads(given, left, right):
    return {"class": left(given["seen"][0]), "place": (right(given["seen"][1]), None)}


def two_losses(outputs, targets):
    place = functional.mse_loss(outputs["place"][0], targets[1]["place"])
    return cross_entropy(outputs["class"], targets[0]) + place


def test_nested_inputs_targets_and_outputs_take_a_single_pass():
    model = Block(two_heads, nn.Linear(3, 2), nn.Linear(4, 2))
    inputs = {"seen": [torch.randn(7, 3), torch.randn(7, 4)]}
    targets = torch.arange(7) % 2, {"place": torch.randn(7, 2)}
    method = choose_method(model, two_losses, inputs, targets)
    assert method.batched and method.single_pass
    for given_method in (method, None):
        assert_as_autograd(model, two_losses, in_rows(inputs, targets), 7, given_method)


def masked_mean(outputs, targets):
    errors = (outputs[..., 0] - targets[0]).square()
    return (errors * targets[1]).sum() / targets[1].sum()


def test_a_mean_over_unmasked_terms_is_taken_within_each_record():
    model, inputs = nn.Linear(3, 1), torch.randn(7, 5, 3)
    targets = torch.randn(7, 5), torch.arange(5) <= torch.arange(7)[:, None] % 5
    method = choose_method(model, masked_mean, inputs, targets)
    assert method.averaged
    assert_as_autograd(model, masked_mean, in_rows(inputs, targets), 7, method)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_outputs_need_no_rows(reduction):
    def loss(outputs, targets):
        steps, (_, cell) = outputs
        return cross_entropy(steps[-1] + cell[0], targets, reduction=reduction)

    model = Block(lambda x, lstm: lstm(x.transpose(0, 1)), nn.LSTM(3, 2))
    x, y = torch.randn(7, 4, 3), torch.arange(7) % 2
    method = choose_method(model, loss, x, y)
    assert method.batched and method.averaged == (reduction == "mean")
    assert_as_autograd(model, loss, in_rows(x, y), 7, method)


def test_outputs_may_be_a_list_of_records_or_any_object():
    x, y = torch.randn(7, 3), torch.arange(7) % 2
    for wrap, loss in (
        (list, lambda outputs, y: cross_entropy(torch.stack(outputs), y)),
        (lambda z: torch.distributions.Categorical(logits=z), lambda d, y: -d.log_prob(y).mean()),
    ):
        model = nn.Sequential(nn.Linear(3, 2), Block(wrap))
        assert_as_autograd(model, loss, in_rows(x, y), 7, choose_method(model, loss, x, y))


def test_a_recurrent_model_that_squeezes_runs_in_batches():
    model = Block(lambda x, gru: gru(x)[1].squeeze().log_softmax(1), nn.GRU(3, 2, batch_first=True))
    x, y = torch.randn(7, 4, 3), torch.arange(7) % 2
    method = choose_method(model, cross_entropy, x, y)
    assert method.batched
    found = train(model, in_rows(x, y), 7, clip=1e3, method=method)
    expected = torch.autograd.grad(7 * cross_entropy(model(x), y), [*model.parameters()])
    assert torch.allclose(found, torch.cat([each.flatten() for each in expected]), atol=1e-5)


# Padding changes what all but the packed one compute.
COLLATED = {
    "padded": (partial(pad_sequence, batch_first=True), lambda x, r: r(x.transpose(0, 1))[0][-1]),
    "time-major": (pad_sequence, lambda x, rnn: rnn(x)[0].mean(0)),
    "packed": (partial(pack_sequence, enforce_sorted=False), lambda x, rnn: rnn(x)[1][0]),
    "augmented": (
        lambda each: (x := pad_sequence(each)) + 1e-9 * torch.randn(x.shape),
        lambda x, rnn: rnn(x)[1][0],
    ),
}


def collating(collate, records):
    return lambda rows: (collate([records[row] for row in rows]), torch.tensor(rows % 2))


@settings(max_examples=12)
@given(st.sampled_from([*COLLATED]), st.lists(st.integers(2, 3), min_size=12, max_size=16))
def test_a_collated_record_is_not_padded_by_the_others(name, lengths):
    torch.manual_seed(0)
    collate, forward = COLLATED[name]
    model = Block(forward, nn.GRU(3, 2))
    public = collating(collate, torch.randn(5, 4, 3))  # these never show any padding
    method = choose_method(model, cross_entropy, batches=public, records=5)
    assert method.averaged
    private = collating(collate, [torch.randn(length, 3) for length in (*lengths, 9)])
    assert_as_autograd(model, cross_entropy, private, len(lengths) + 1, method)


def test_collated_records_of_one_shape_run_side_by_side_and_a_bad_one_is_left_out():
    collate, forward = COLLATED["time-major"]
    model, calls = Block(forward, nn.GRU(3, 2)), []
    records = [torch.randn(2 + row % 2, 3) for row in range(20)]
    batches = collating(collate, records)
    method = choose_method(model, cross_entropy, batches=batches, records=20)
    model.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape))
    sound = train(model, batches, 20, method=method)
    assert sorted(calls) == [(2, 1, 3), (3, 1, 3)]
    records.append(torch.randn(2, 5))
    assert torch.allclose(train(model, batches, 21, method=method), sound, atol=1e-5)


def test_mixing_is_refused_in_collated_batches_too():
    model = Block(lambda x, rnn: rnn(x)[0][-1], nn.GRU(3, 2, batch_first=True))
    batches = collating(pad_sequence, [torch.randn(2 + row % 2, 3) for row in range(9)])
    with pytest.raises(RefusedError, match=r"layer layers\.0, a GRU, one sample's output depends"):
        choose_method(model, cross_entropy, batches=batches, records=9)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.TransformerEncoderLayer(4, 2, 4), r"1\.self_attn, a Multihead.*batch_first=True"),
        (nn.Softmax(dim=0), "layer 1, a Softmax, .* within each sample"),
        (nn.Embedding(2, 4, max_norm=1), "layer 1, a Embedding; leave out its max_norm"),
        (type("Own", (nn.BatchNorm1d,), {})(5), "layer 1, a Own; use GroupNorm"),
    ],
)
def test_a_refusal_names_the_layer_and_the_remedy(layer, words):
    model = nn.Sequential(nn.Linear(4, 4), layer, nn.Flatten(), nn.Linear(20, 2))
    torch_models.convert(model)
    with pytest.raises(RefusedError, match=words):
        choose_method(model, cross_entropy, torch.randn(4, 5, 4), torch.arange(4) % 2)


def test_records_that_take_different_branches_each_take_their_own(monkeypatch):
    model = Block(
        lambda x, gru: gru(x if x.sum() > 0 else -x)[0][:, -1], nn.GRU(3, 2, 1, True, True)
    )
    x, y = torch.randn(9, 4, 3), torch.arange(9) % 2
    method = clipping.Method(batched=True, single_pass=False)
    monkeypatch.setattr(clipping.Clipper, "one_by_one", None)
    monkeypatch.setattr(clipping, "MAX_GRADIENT_NUMBERS", 250)  # two parts
    assert_as_autograd(model, cross_entropy, in_rows(x, y), 9, method)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_floating_types_run_side_by_side(dtype):
    layers = nn.GRU(4, 4, batch_first=True), nn.MultiheadAttention(4, 2, batch_first=True)
    model = Block(lambda x, gru, attend: attend(x, gru(x)[0], x)[0].mean(1), *layers).to(dtype)
    x, y = torch.randn(7, 5, 4, dtype=dtype), torch.arange(7) % 4
    method = choose_method(model, cross_entropy, x, y)
    assert method.batched
    tolerance = max(1e-4, 8 * torch.finfo(dtype).eps)
    assert_as_autograd(model, cross_entropy, in_rows(x, y), 7, method, tolerance)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_hugging_face_transformer_runs_side_by_side(kind):
    import transformers

    ids = torch.randint(1, 20, (7, 6))
    mask = (torch.arange(6) < torch.tensor([6, 3, 6, 4, 5, 6, 2])[:, None]).long()
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    config.update({name: 0.0 for name in config.to_dict() if "drop" in name})
    if kind == "bert":
        config.intermediate_size = 8
        inner = transformers.AutoModelForSequenceClassification.from_config(config)
        more, loss = {}, lambda outputs, labels: cross_entropy(outputs.logits, labels)
    else:  # it ties its weights, returns a cache, and computes its own loss
        inner = transformers.AutoModelForCausalLM.from_config(config)
        more, loss = {"labels": ids.masked_fill(mask == 0, -100)}, lambda outputs, _: outputs.loss
    model = Block(lambda given, it: it(**given), inner)
    inputs, labels = {"input_ids": ids, "attention_mask": mask, **more}, torch.arange(7) % 2
    method = choose_method(model, loss, inputs, labels)
    assert method.batched and method.averaged
    assert_as_autograd(model, loss, in_rows(inputs, labels), 7, method)


def sequence_model():
    def forward(x, lstm, attend, narrow):
        x = lstm(x)[0]
        return narrow(attend(x, x, x)[0], x[..., :3], x[..., :3])[0]

    return Block(
        forward,
        nn.LSTM(3, 2, bidirectional=True),
        nn.MultiheadAttention(4, 2, add_bias_kv=True),
        nn.MultiheadAttention(4, 2, bias=False, kdim=3, vdim=3),
    )


def saved(state, folder):
    save_file({name: tensor.clone() for name, tensor in state.items()}, folder / "model")
    return folder / "model"


def test_recurrent_and_attention_layers_keep_their_names():
    model = sequence_model()
    assert torch_models.convert(model) == []
    sequence_model().load_state_dict(torch_models.original_state(model))


def test_the_layers_of_an_earlier_run_get_their_names_back(tmp_path):
    model, x = sequence_model(), torch.randn(5, 2, 3)
    earlier = copy.deepcopy(model)
    assert len(torch_models.convert(earlier, opacus_layers=True)) == 3
    state = torch_models.original_state(earlier)
    torch.testing.assert_close(state, dict(model.state_dict()))
    loaded = torch_models.load_private(sequence_model(), saved(earlier.state_dict(), tmp_path))
    assert torch.equal(loaded(x), model.eval()(x))


def test_a_model_whose_norms_were_replaced_or_kept_loads_as_it_was_trained(tmp_path):
    def build():
        tracking = nn.InstanceNorm1d(4, track_running_stats=True)
        return nn.Sequential(nn.BatchNorm1d(4), nn.Conv1d(4, 4, 1), tracking, nn.BatchNorm1d(4))

    model, x = build(), torch.randn(3, 4, 5)
    model[3].running_mean.fill_(2)  # pretrained, which the model that loads it is not
    assert len(torch_models.convert(model)) == 3
    nn.init.normal_(model[0].weight)
    loaded = torch_models.load_private(build(), saved(model.state_dict(), tmp_path))
    assert torch.equal(loaded(x), model.eval()(x))
    with pytest.raises(InputError, match=r"another model.* 3\.bias"):
        torch_models.load_private(build()[:3], tmp_path / "model")


@settings(max_examples=60)
@given(
    st.fixed_dictionaries(dict.fromkeys(["bias", "add_bias_kv", "add_zero_attn"], st.booleans())),
    st.fixed_dictionaries(dict.fromkeys(["need_weights", "average_attn_weights"], st.booleans())),
    st.sampled_from([4, 3]),
    st.sampled_from([(), (3,)]),
    st.sampled_from([None, "shared", "by head"]),
    st.sampled_from([torch.bool, torch.float32]),
)
def test_attention_spelled_out_is_torchs(options, asked, key_width, batch, pairs, dtype):
    class SpelledOut(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is functional.multi_head_attention_forward:
                return unfused.attend(functional.linear, *args, **kwargs)
            return func(*args, **kwargs or {})

    torch.manual_seed(0)
    layer = nn.MultiheadAttention(4, 2, kdim=key_width, vdim=key_width, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    inputs = torch.randn(5, *batch, 4), *torch.randn(2, 2, *batch, key_width)
    shapes = {"shared": (5, 2), "by head": (2 * math.prod(batch), 5, 2)}
    masks = {"key_padding_mask": (*batch, 2)} | ({"attn_mask": shapes[pairs]} if pairs else {})
    asked = asked | {name: (torch.rand(shape) < 0.4).to(dtype) for name, shape in masks.items()}
    with SpelledOut():
        found = layer(*inputs, **asked)
    torch.testing.assert_close(found, layer(*inputs, **asked), atol=1e-4, rtol=0, equal_nan=True)
