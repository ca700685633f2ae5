"""A convolution and the max pooling after it as one operation, in a model that stays as written.

The layer returns a placeholder. If the model pools it next, with or without a ReLU between, the
fused operation runs. Any other use computes the plain convolution first.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from sojourn.tasks.fusion import kernels

_RELUS = (functional.relu, torch.relu, Tensor.relu)
_POOLS = (functional.max_pool2d, torch.max_pool2d)
_NOTHING = torch.empty(0)


def is_fusable(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


class Deferral:
    """A stand-in for a layer's `forward`, which puts the convolution off until its use is known."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self.layer, self.was_fused = layer, False

    def __call__(self, images: Tensor) -> Tensor:
        usual = images.dtype == torch.float32 and images.ndim == 4 and images.is_cpu
        if type(images) is not Tensor or not usual or torch.is_autocast_enabled("cpu"):
            return self.plain(images)
        return _Pending.of(self, images, rectified=False)

    def plain(self, images: Tensor) -> Tensor:
        return nn.Conv2d.forward(self.layer, images)

    def pooled(self, images: Tensor) -> Tensor:
        layer, self.was_fused = self.layer, True
        return _PooledConvolution.apply(images, layer.weight, layer.bias, layer.padding)  # type: ignore[no-any-return]


class _Pending(Tensor):
    deferral: Deferral
    images: Tensor
    rectified: bool
    with_gradient: bool
    computed: Tensor | None

    @classmethod
    def of(cls, deferral: Deferral, images: Tensor, rectified: bool) -> "_Pending":
        pending = _NOTHING.as_subclass(cls)
        vars(pending).update(deferral=deferral, images=images, rectified=rectified, computed=None)
        pending.with_gradient = torch.is_grad_enabled()
        return pending

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first: Any = args[0] if args else None
        kwargs = kwargs or {}
        is_open = isinstance(first, cls) and first.computed is None
        if is_open and first.with_gradient == torch.is_grad_enabled():
            if func in _RELUS and kwargs.get("inplace"):
                first.rectified = True
                return first
            if func in _RELUS:
                return cls.of(first.deferral, first.images, rectified=True)
            if func in _POOLS and _halves(*args[1:], **kwargs):
                pooled = first.deferral.pooled(first.images)
                return pooled.relu() if first.rectified else pooled  # the two commute
        args, kwargs = tree_map_only(cls, cls.compute, (args, kwargs))
        return func(*args, **kwargs)

    def compute(self) -> Tensor:
        if self.computed is None:
            with torch.set_grad_enabled(self.with_gradient):  # as where the layer was called
                outputs = self.deferral.plain(self.images)
                self.computed = outputs.relu() if self.rectified else outputs
        return self.computed


def _halves(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> bool:
    halves = kernel_size in (2, (2, 2)) and stride in (None, 2, (2, 2))
    return halves and (padding, dilation, ceil_mode, return_indices) == (0, 1, False, False)


class _PooledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]
    ) -> Tensor:
        outputs, channels, rows, columns = weight.shape
        shape, (above, beside) = kernels.Shape(channels, outputs, rows, columns), padding
        samples, _, height, width = images.shape
        padded = _zeros_with_room((samples, height + 2 * above, width + 2 * beside, channels))
        inner = np.s_[:, above : above + height, beside : beside + width]
        torch.from_numpy(padded[inner]).copy_(images.permute(0, 2, 3, 1))
        taps = weight.detach().numpy().transpose(0, 2, 3, 1).reshape(outputs, rows, shape.run)

        wide = -(-outputs // shape.simd_width) * shape.simd_width
        filters, offsets = np.zeros((wide, taps[0].size), np.float32), np.zeros(wide, np.float32)
        filters[:outputs] = taps.reshape(outputs, -1)
        offsets[:outputs] = 0 if bias is None else bias.detach().numpy()
        blocks = filters.reshape(-1, shape.simd_width, taps[0].size).transpose(0, 2, 1).copy()
        size = ((padded.shape[1] - rows + 1) // 2, (padded.shape[2] - columns + 1) // 2)
        maxima = np.empty((samples, outputs, *size), np.float32)
        corners = np.empty(maxima.shape, np.uint8)
        kernels.forward(shape)(padded, blocks, offsets, maxima, corners)
        ctx.kept = shape, padded, inner, taps, corners
        return torch.from_numpy(maxima)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, back: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None, None]:
        shape, padded, inner, taps, corners = ctx.kept
        to_images, _, to_bias, _ = ctx.needs_input_grad
        filters, of_filters = np.zeros((2, *taps.shape[:2], shape.padded_run), np.float32)
        filters[..., : shape.run] = taps
        of_images = _zeros_with_room(padded.shape) if to_images else padded
        kernels.backward(shape, to_images)(
            back.contiguous().numpy(), corners, padded, filters, of_images, of_filters
        )
        of_weight = of_filters[..., : shape.run].reshape(*taps.shape[:2], -1, shape.channels)
        of_inputs = torch.from_numpy(of_images[inner]).permute(0, 3, 1, 2)
        return (
            of_inputs.contiguous() if to_images else None,
            torch.from_numpy(of_weight).permute(0, 3, 1, 2),
            back.sum((0, 2, 3)) if to_bias else None,
            None,
        )


def _zeros_with_room(shape: tuple[int, ...]) -> kernels.Singles:
    return np.zeros(math.prod(shape) + kernels.SPARE, np.float32)[: -kernels.SPARE].reshape(shape)
