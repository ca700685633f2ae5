"""Per-sample gradients from a layer's input and from `back`, the gradient of its output.

Where it is cheaper, only their norms and one weighted sum are computed ("ghost clipping").
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from sojourn.privacy.torch_models import is_fixed_norm, widened

FEW_CHANNELS = 4  # below this, copying the input's patches beats a grouped convolution
SIMD_WIDTH = 16  # narrower groups are faster channels-last, and wider ones channels-first
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True)
class SampleGradients:
    """One parameter's per-sample gradients, as far as clipping needs them."""

    parameter: Tensor
    squared_norms: Tensor
    weighted_sum: Callable[[Tensor], Tensor]


Traced = tuple[list[SampleGradients], Tensor | float]  # with each sample's share of the clip


@dataclass(frozen=True)
class Use:
    """The trained parameters in one call of a linear map, or of an embedding."""

    matrix: Tensor | None = None
    bias: Tensor | None = None
    table: Tensor | None = None


class Terms:
    """Gathers per-sample gradients from calls, any number of which may share a parameter."""

    def __init__(self) -> None:
        self._products = defaultdict[Tensor, list[tuple[Tensor, Tensor]]](list)
        self._lookups = defaultdict[Tensor, list[tuple[Tensor, Tensor]]](list)
        self._whole: dict[Tensor, Tensor] = {}

    def add(self, use: Use, inputs: Tensor, back: Tensor) -> None:
        back = _by_position(widened(back))
        if use.matrix is not None:
            self._products[use.matrix].append((_by_position(widened(inputs)), back))
        if use.bias is not None:
            self.add_whole(use.bias, back.sum(dim=1))
        if use.table is not None:
            self._lookups[use.table].append((inputs.reshape(len(inputs), -1).long(), back))

    def add_whole(self, parameter: Tensor, gradients: Tensor) -> None:
        earlier = self._whole.get(parameter)
        self._whole[parameter] = widened(gradients) if earlier is None else earlier + gradients

    def gradients(self) -> list[SampleGradients]:
        return [self._of(p) for p in self._products | self._lookups | self._whole]

    def _of(self, parameter: Tensor) -> SampleGradients:
        product, lookup = (_joined(uses[parameter]) for uses in (self._products, self._lookups))
        if parameter not in self._whole and not (product and lookup):
            return _product(parameter, *product) if product else _lookup(parameter, *lookup)
        if product:
            inputs, back = product
            self.add_whole(parameter, back.mT @ inputs)
        total = self._whole[parameter]
        if lookup:
            ids, back = lookup
            total = total.scatter_add(1, ids[..., None].expand_as(back), back)
        return _explicit(parameter, total)


def _joined(calls: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, ...]:
    """Several calls are like a single one at more positions."""
    if len(calls) == 1:
        return calls[0]
    return tuple(torch.cat(parts, dim=1) for parts in zip(*calls, strict=True))


def has_formula(layer: nn.Module) -> bool:
    return type(layer) in (*GradSampleModule.GRAD_SAMPLERS, *BATCH_NORMS)


def _explicit(parameter: Tensor, gradients: Tensor) -> SampleGradients:
    rows = widened(gradients).reshape(len(gradients), -1)
    return SampleGradients(
        parameter,
        _squared_norms(rows),
        lambda weights: (weights.to(rows) @ rows).view(parameter.shape),
    )


def of_layer(layer: nn.Module, inputs: list[Tensor], back: Tensor) -> list[SampleGradients]:
    inputs, back = [widened(each) for each in inputs], widened(back)
    if type(layer) is nn.Linear:
        return _linear(layer, inputs[0], back)
    if type(layer) is nn.Conv2d and _is_plain(layer):
        return _convolution(layer, inputs[0], back)
    if type(layer) is nn.GroupNorm:
        normalised = functional.group_norm(inputs[0], layer.num_groups, eps=layer.eps)
        return _scale_and_shift(layer, normalised, back)
    if is_fixed_norm(layer):
        return _fixed_norm(layer, inputs[0], back)
    inputs = [each.contiguous() for each in inputs]  # Opacus misreads channels-last strides
    by_opacus = GradSampleModule.GRAD_SAMPLERS[type(layer)](layer, inputs, back)
    return [_explicit(parameter, gradients) for parameter, gradients in by_opacus.items()]


def _product(weight: Tensor, inputs: Tensor, back: Tensor) -> SampleGradients:
    """Return those of a linear map's matrix, from two tensors of (samples, positions, features)."""

    def weighted_sum(weights: Tensor) -> Tensor:
        return (back * weights.to(back)[:, None, None]).flatten(0, 1).T @ inputs.flatten(0, 1)

    if _norms_are_cheaper(back.shape[1], weight):
        return SampleGradients(weight, _outer_squared_norms(inputs, back), weighted_sum)
    return _explicit(weight, back.mT @ inputs)


def _lookup(table: Tensor, ids: Tensor, back: Tensor) -> SampleGradients:
    """Return those of an embedding's table, holding only the rows that each sample names."""
    samples = torch.arange(len(ids), device=ids.device)[:, None]
    named, places = (samples * len(table) + ids).unique(return_inverse=True)
    owners, rows = named // len(table), named % len(table)
    parts = _summed_into(len(named), places.flatten(), back.flatten(0, 1))
    return SampleGradients(
        table,
        _summed_into(len(ids), owners, _squared_norms(parts)),
        lambda weights: _summed_into(len(table), rows, parts * weights.to(parts)[owners, None]),
    )


def _by_position(values: Tensor) -> Tensor:
    """Return the values as (samples, positions, features)."""
    return values.reshape(len(values), -1, values.shape[-1])


def _summed_into(count: int, places: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, places, values)


def _linear(layer: nn.Linear, inputs: Tensor, back: Tensor) -> list[SampleGradients]:
    inputs, back = _by_position(inputs), _by_position(back)
    found = [_product(layer.weight, inputs, back)]
    return found if layer.bias is None else [*found, _explicit(layer.bias, back.sum(dim=1))]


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
        weight = _explicit(layer.weight, back.flatten(2) @ _patches(layer, inputs).mT)
    else:
        # The samples become the groups of one convolution.
        narrow = layer.in_channels < SIMD_WIDTH
        inputs, grouped = (_side_by_side(part, narrow) for part in (inputs, back))
        stacked = (samples * shape[0], *shape[1:])
        gradients = conv2d_weight(inputs, stacked, grouped, *geometry, groups=samples)
        weight = _explicit(layer.weight, gradients.reshape(samples, *shape))
    return [weight] if layer.bias is None else [weight, _explicit(layer.bias, _spatial_sum(back))]


def _fixed_norm(layer: Any, inputs: Tensor, back: Tensor) -> list[SampleGradients]:
    mean, variance = layer.running_mean.to(inputs), layer.running_var.to(inputs)
    normalised = functional.batch_norm(inputs, mean, variance, eps=layer.eps)
    return _scale_and_shift(layer, normalised, back)


def _scale_and_shift(layer: Any, normalised: Tensor, back: Tensor) -> list[SampleGradients]:
    scale = _explicit(layer.weight, _spatial_sum(normalised.mul_(back)))
    return [scale] if layer.bias is None else [scale, _explicit(layer.bias, _spatial_sum(back))]


def _side_by_side(images: Tensor, channels_last: bool) -> Tensor:
    """Arrange all samples' channels as those of a single image."""
    if not channels_last:
        return images.reshape(1, -1, *images.shape[2:])
    return images.permute(2, 3, 0, 1).reshape(1, *images.shape[2:], -1).permute(0, 3, 1, 2)


def _is_plain(layer: nn.Conv2d) -> bool:
    padded_with_zeros = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return padded_with_zeros and layer.groups == 1 and layer.dilation == (1, 1)


def _patches(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    """Return (samples, channels × kernel, positions) as `unfold` does, but in a single copy."""
    rows, columns = (int(padding) for padding in layer.padding)
    padded = functional.pad(inputs, (columns, columns, rows, rows)).contiguous()
    for axis in (0, 1):
        padded = padded.unfold(2 + axis, layer.kernel_size[axis], layer.stride[axis])
    return padded.permute(0, 1, 4, 5, 2, 3).flatten(1, 3).flatten(2)


def _norms_are_cheaper(positions: int, weight: Tensor) -> bool:
    """Tell whether Gram matrices, which grow as positions², cost less than the gradients."""
    outputs, inputs = len(weight), weight[0].numel()
    return positions == 1 or 2 * positions * (inputs + outputs) < inputs * outputs


def _outer_squared_norms(inputs: Tensor, back: Tensor) -> Tensor:
    """Return each sample's ‖Σ back ⊗ input‖², summed over dimension 1, without forming the sum."""
    if inputs.shape[1] == 1:
        return _squared_norms(inputs[:, 0]) * _squared_norms(back[:, 0])
    products = (inputs @ inputs.mT) * (back @ back.mT)
    # Terms may cancel, and a norm must never come out too small: allow for their rounding.
    slack = 4 * torch.finfo(products.dtype).eps * products.abs().sum(dim=(1, 2))
    return products.sum(dim=(1, 2)).clamp(min=0) + slack


def _squared_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).square()  # type: ignore[no-any-return]


def _spatial_sum(values: Tensor) -> Tensor:
    return values.reshape(*values.shape[:2], -1).sum(dim=2)
