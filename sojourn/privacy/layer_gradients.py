"""Each sample's gradient in one layer, from the layer's input and its output's gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from sojourn.privacy.conversion import is_fixed_norm
from sojourn.privacy.precision import widened

FEW_CHANNELS = 4  # below this, copying the input's patches beats a grouped convolution
VECTOR_LANES = 16  # narrower groups are faster channels-last, and wider ones channels-first
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True)
class SampleGradients:
    """Of one parameter. They need not exist one by one: only norms and one sum are wanted."""

    parameter: Tensor
    squared_norms: Tensor
    weighted_sum: Callable[[Tensor], Tensor]


def stored(parameter: Tensor, gradients: Tensor) -> SampleGradients:
    rows = widened(gradients).reshape(len(gradients), -1)
    return SampleGradients(
        parameter,
        _squared_norms(rows),
        lambda weights: (weights.to(rows) @ rows).view(parameter.shape),
    )


def is_supported(layer: nn.Module) -> bool:
    return type(layer) in GradSampleModule.GRAD_SAMPLERS or type(layer) in BATCH_NORMS


def of_layer(layer: nn.Module, inputs: list[Tensor], back: Tensor) -> list[SampleGradients]:
    inputs, back = [widened(each) for each in inputs], widened(back)
    if type(layer) is nn.Linear:
        return _linear(layer, inputs[0], back)
    if type(layer) is nn.Conv2d and _is_plain(layer):
        return _convolution(layer, inputs[0], back)
    if type(layer) is nn.GroupNorm:
        return _group_norm(layer, inputs[0], back)
    if is_fixed_norm(layer):
        return _fixed_norm(layer, inputs[0], back)
    inputs = [each.contiguous() for each in inputs]  # Opacus misreads channels-last strides
    by_opacus = GradSampleModule.GRAD_SAMPLERS[type(layer)](layer, inputs, back)
    return [stored(parameter, gradients) for parameter, gradients in by_opacus.items()]


def _linear(layer: nn.Linear, inputs: Tensor, back: Tensor) -> list[SampleGradients]:
    inputs, back = (part.reshape(len(part), -1, part.shape[-1]) for part in (inputs, back))

    def weighted_sum(weights: Tensor) -> Tensor:
        return (back * weights.to(back)[:, None, None]).flatten(0, 1).T @ inputs.flatten(0, 1)

    if _norms_are_cheaper(back.shape[1], layer.weight):
        weight = SampleGradients(layer.weight, _outer_squared_norms(inputs, back), weighted_sum)
    else:
        weight = stored(layer.weight, back.mT @ inputs)
    return [weight] if layer.bias is None else [weight, stored(layer.bias, back.sum(dim=1))]


def _convolution(layer: nn.Conv2d, inputs: Tensor, back: Tensor) -> list[SampleGradients]:
    samples, shape = len(inputs), layer.weight.shape
    geometry = (layer.stride, layer.padding)

    def weighted_sum(weights: Tensor) -> Tensor:
        scaled = back * weights.to(back)[:, None, None, None]
        return conv2d_weight(inputs, shape, scaled, *geometry)  # type: ignore[no-any-return]

    if _norms_are_cheaper(math.prod(back.shape[2:]), layer.weight):
        norms = _outer_squared_norms(_patches(layer, inputs).mT, back.flatten(2).mT)
        weight = SampleGradients(layer.weight, norms, weighted_sum)
    elif layer.in_channels < FEW_CHANNELS:
        weight = stored(layer.weight, back.flatten(2) @ _patches(layer, inputs).mT)
    else:
        # The samples become the groups of one convolution.
        narrow = layer.in_channels < VECTOR_LANES
        inputs, grouped = (_side_by_side(part, narrow) for part in (inputs, back))
        stacked = (samples * shape[0], *shape[1:])
        gradients = conv2d_weight(inputs, stacked, grouped, *geometry, groups=samples)
        weight = stored(layer.weight, gradients.reshape(samples, *shape))
    return [weight] if layer.bias is None else [weight, stored(layer.bias, _over_places(back))]


def _group_norm(layer: nn.GroupNorm, inputs: Tensor, back: Tensor) -> list[SampleGradients]:
    normalised = functional.group_norm(inputs, layer.num_groups, eps=layer.eps)
    return _scale_and_shift(layer, normalised, back)


def _fixed_norm(layer: Any, inputs: Tensor, back: Tensor) -> list[SampleGradients]:
    mean, variance = layer.running_mean.to(inputs), layer.running_var.to(inputs)
    normalised = functional.batch_norm(inputs, mean, variance, eps=layer.eps)
    return _scale_and_shift(layer, normalised, back)


def _scale_and_shift(layer: Any, normalised: Tensor, back: Tensor) -> list[SampleGradients]:
    scale = stored(layer.weight, _over_places(normalised.mul_(back)))
    return [scale] if layer.bias is None else [scale, stored(layer.bias, _over_places(back))]


def _side_by_side(images: Tensor, channels_last: bool) -> Tensor:
    """All samples' channels as those of a single image."""
    if not channels_last:
        return images.reshape(1, -1, *images.shape[2:])
    return images.permute(2, 3, 0, 1).reshape(1, *images.shape[2:], -1).permute(0, 3, 1, 2)


def _is_plain(layer: nn.Conv2d) -> bool:
    padded_with_zeros = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return padded_with_zeros and layer.groups == 1 and layer.dilation == (1, 1)


def _patches(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    """(samples, channels × kernel, places), as `unfold` gives, but in a single copy."""
    rows, columns = (int(padding) for padding in layer.padding)
    padded = functional.pad(inputs, (columns, columns, rows, rows)).contiguous()
    for dimension, (size, stride) in enumerate(
        zip(layer.kernel_size, layer.stride, strict=True), 2
    ):
        padded = padded.unfold(dimension, size, stride)
    return padded.permute(0, 1, 4, 5, 2, 3).flatten(1, 3).flatten(2)


def _norms_are_cheaper(places: int, weight: Tensor) -> bool:
    """Than the gradients themselves: Gram matrices grow with the square of the places."""
    outputs, inputs = len(weight), weight[0].numel()
    return places == 1 or 2 * places * (inputs + outputs) < inputs * outputs


def _outer_squared_norms(inputs: Tensor, back: Tensor) -> Tensor:
    """Of Σ back ⊗ input over the places in dimension 1, without forming it."""
    if inputs.shape[1] == 1:
        return _squared_norms(inputs[:, 0]) * _squared_norms(back[:, 0])
    products = (inputs @ inputs.mT) * (back @ back.mT)
    # Terms may cancel, and a norm must never come out too small: allow for their rounding.
    slack = 4 * torch.finfo(products.dtype).eps * products.abs().sum(dim=(1, 2))
    return products.sum(dim=(1, 2)).clamp(min=0) + slack


def _squared_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).square()  # type: ignore[no-any-return]


def _over_places(values: Tensor) -> Tensor:
    return values.reshape(*values.shape[:2], -1).sum(dim=2)
