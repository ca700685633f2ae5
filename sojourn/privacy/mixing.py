"""Whether one sample's output depends on the others in its batch, and in which layer."""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sojourn.errors import RefusedError
from sojourn.privacy import nested
from sojourn.privacy.nested import Nested
from sojourn.privacy.torch_models import device_of, named, preserved, seeded, widened


def mixes_samples(model: nn.Module, inputs: Nested, scale: float = 3.0) -> bool:
    """Tell whether one sample's output depends on the others, which clipping cannot bound.

    The others are replaced by copies of it, and by themselves times `scale` and `-scale`.
    Inputs and outputs must have a row for each sample.
    """
    row = 1  # not the first, which a running sum over the batch leaves alone

    def among(own: Tensor, others: Tensor) -> Tensor:
        return torch.cat([others[:row], own[row, None], others[row + 1 :]])

    def output(others: Nested) -> list[Tensor]:
        with preserved(model), seeded(device_of(model)), torch.no_grad():
            return _numbers(nested.take(model(nested.mapped(among, inputs, others)), row))

    def scaled(factor: float, tensor: Tensor) -> Tensor:
        return tensor * factor if tensor.is_floating_point() else tensor

    usual = output(inputs)
    for change in (
        lambda tensor: tensor[row].expand_as(tensor),
        partial(scaled, scale),
        partial(scaled, -scale),
        lambda tensor: tensor if tensor.is_floating_point() else torch.zeros_like(tensor),
    ):
        with contextlib.suppress(Exception):  # not every model can take such records
            pairs = zip(usual, output(nested.mapped(change, inputs)), strict=True)
            if any(old.shape == new.shape and _differ(old, new, 1e-4) for old, new in pairs):
                return True
    return False


def differs_from_parts(whole: Nested, parts: list[Nested], tolerance: float = 1e-3) -> bool:
    """Tell whether a batch's tensors hold other numbers than its parts' do, in any arrangement."""
    for joint, *apart in zip(*map(_numbers, [whole, *parts]), strict=False):
        pooled = torch.cat([each.flatten() for each in apart])
        comparable = len(pooled) == joint.numel()  # a constant or a total is not
        if comparable and _differ(joint.flatten().sort().values, pooled.sort().values, tolerance):
            return True
    return False


def refusal(model: nn.Module, together: Nested, alone: list[Nested]) -> RefusedError:
    """Name the first layer that is given the same numbers in a batch, and returns others."""
    culprit = model
    with contextlib.suppress(Exception):  # a model that mixes may well fail on one record
        calls = (_calls(model, inputs) for inputs in (together, *alone))
        for (layer, given, returned), *apart in zip(*calls, strict=False):
            _, given_apart, returned_apart = map(list, zip(*apart, strict=True))
            is_fed_alike = not differs_from_parts(given, given_apart)
            if is_fed_alike and differs_from_parts(returned, returned_apart):
                culprit = layer
                break
    remedy = (
        "if the samples come first in its input, give it batch_first=True"
        if getattr(culprit, "batch_first", None) is False
        else "compute within each sample, as LayerNorm does, and never along the batch's dimension"
    )
    return RefusedError(
        f"in {named(model, culprit)}, one sample's output depends on the others; {remedy}"
    )


def _calls(model: nn.Module, inputs: Nested) -> list[tuple[nn.Module, list[Tensor], list[Tensor]]]:
    """Return each call of a layer, with what went in and came out, in the order that they end."""
    begun, calls = list[Any](), list[Any]()
    with preserved(model), torch.no_grad():  # which takes the hooks off again
        for layer in model.modules():
            layer.register_forward_pre_hook(
                lambda _, *given: begun.append(_numbers(given)), prepend=True, with_kwargs=True
            )
            layer.register_forward_hook(
                lambda called, _, returned: calls.append((called, begun.pop(), _numbers(returned)))
            )
        model(nested.cloned(inputs))
    return calls


def _numbers(values: Nested) -> list[Tensor]:
    floats = (tensor for tensor in nested.tensors(values) if tensor.is_floating_point())
    return [tensor.detach().nan_to_num(0, 0, 0) for tensor in floats]


def _differ(usual: Tensor, other: Tensor, tolerance: float) -> bool:
    allowed = max(tolerance, 4 * torch.finfo(usual.dtype).eps) * widened(usual).norm() + 1e-6
    return bool((widened(other) - widened(usual)).norm() > allowed)
