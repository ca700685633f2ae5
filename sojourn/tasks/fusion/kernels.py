"""Compiled loops for a convolution that is followed by 2 × 2 max pooling.

Forward, a window's four sums stay in registers. Backward, only each window's winner has a
gradient, and after a ReLU only half of those, so an eighth of the dense work is left.

Images are padded and channels-last, which makes each row of a filter's patch one run of
memory. Results and their gradients are channels-first. The loops are compiled for each layer's
shape, and cached on disk.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import types
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

Singles = NDArray[np.float32]
Corners = NDArray[np.uint8]  # of a window's winner: 2 × row + column

SPARE = 8  # runs are padded to a multiple of this, so images need as much room behind them
_HAS_WIDE_REGISTERS = get_host_cpu_features().get("avx512f", False)


class SimdVector(types.Type):  # type: ignore[misc]
    """A short vector type for Numba, which on its own keeps no row of sums in a register."""

    def __init__(self, count: int) -> None:
        super().__init__(f"SimdVector({count})")
        self.vector = ir.VectorType(ir.FloatType(), count)


@register_model(SimdVector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: SimdVector) -> None:
        super().__init__(manager, kind, kind.vector)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, at: Any, count: Any) -> Any:
    """Load array[at:at + count] with no bounds check. The count must be a constant."""
    simd = SimdVector(count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, values, simd), align=4)

    return simd(array, types.int64, count), generate


@intrinsic
def store(_: Any, array: Any, at: Any, simd: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, values, simd), align=4)

    return types.void(array, types.int64, simd), generate


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, part: Any) -> Any:
    """Return total + factor * part, where the factor is a scalar."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        index = ir.IntType(32)
        first = builder.insert_element(total.vector(None), values[1], index(0))
        spread = ir.VectorType(index, total.vector.count)(None)
        factors = builder.shuffle_vector(first, first, spread)
        scaled = builder.fmul(factors, values[2], flags=["contract"])
        return builder.fadd(values[0], scaled, flags=["contract"])

    return total(total, types.float32, part), generate


def _address(context: Any, builder: Any, array: Any, values: Any, simd: SimdVector) -> Any:
    data = context.make_array(array)(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), simd.vector.as_pointer())


class Shape(NamedTuple):
    channels: int
    outputs: int
    rows: int
    columns: int

    @property
    def simd_width(self) -> int:
        """The number of outputs that are summed side by side."""
        return 16 if self.outputs > 8 and _HAS_WIDE_REGISTERS else 8

    @property
    def run(self) -> int:
        return self.columns * self.channels

    @property
    def padded_run(self) -> int:
        return -(-self.run // SPARE) * SPARE


@cache
def forward(shape: Shape) -> Callable[[Singles, Singles, Singles, Singles, Corners], None]:
    """Compile the forward pass. Filters are (blocks, rows × run, SIMD width)."""
    channels, outputs, rows, _ = shape
    run, simd_width = shape.run, shape.simd_width

    @numba.njit(cache=True, nogil=True)
    def convolve(
        images: Singles, filters: Singles, bias: Singles, maxima: Singles, corners: Corners
    ) -> None:
        samples, _, height, width = maxima.shape
        flat, line, windows = images.ravel(), images.shape[2] * channels, height * width
        origins = np.empty(windows + 1, np.int64)
        for window in range(windows + 1):  # one to spare, since they are taken in pairs
            y, x = divmod(window % windows, width)
            origins[window] = 2 * (y * line + x * channels)
        span = (windows + 1) * simd_width
        sums = np.empty((4, span), np.float32)
        best, corner = np.empty(span, np.float32), np.empty(span, np.uint8)
        for block in range(len(filters)):
            weights, first = filters[block], block * simd_width
            start = load(bias, first, simd_width)
            for sample in range(samples):
                image = flat[sample * images.shape[1] * line :]
                for window in range(0, windows, 2):  # eight sums hide a multiplication's latency
                    one = other = (start, start, start, start)
                    for row in range(rows):
                        here, there = origins[window] + row * line, origins[window + 1] + row * line
                        for at in range(run):
                            tap = load(weights, (row * run + at) * simd_width, simd_width)
                            one = _add_tap(one, image, here + at, channels, line, tap)
                            other = _add_tap(other, image, there + at, channels, line, tap)
                    for index in range(4):
                        store(sums, index * span + window * simd_width, one[index])
                        store(sums, index * span + (window + 1) * simd_width, other[index])
                _pool(sums, best, corner)
                planes, winners = maxima[sample].ravel(), corners[sample].ravel()
                for lane in range(min(simd_width, outputs - first)):
                    for window in range(windows):
                        to = np.uint64((first + lane) * windows + window)
                        source = np.uint64(window * simd_width + lane)
                        planes[to], winners[to] = best[source], corner[source]

    return convolve


@numba.njit(cache=True, inline="always")
def _add_tap(sums: Any, image: Singles, at: int, right: int, down: int, tap: Any) -> Any:
    """Add one tap to a window's four sums. Unsigned indices skip Numba's check of the sign."""
    return (
        add_scaled(sums[0], image[np.uint64(at)], tap),
        add_scaled(sums[1], image[np.uint64(at + right)], tap),
        add_scaled(sums[2], image[np.uint64(at + down)], tap),
        add_scaled(sums[3], image[np.uint64(at + down + right)], tap),
    )


@numba.njit(cache=True, inline="always")
def _pool(sums: Singles, best: Singles, corner: Corners) -> None:
    """As in torch, the first of equal sums wins, and a NaN is passed on."""
    for at in range(len(best)):
        a, b, c, d = sums[0, at], sums[1, at], sums[2, at], sums[3, at]
        top, bottom = np.maximum(a, b), np.maximum(c, d)
        best[at] = np.maximum(top, bottom)
        corner[at] = 2 + (d > c) if bottom > top else np.int64(b > a)


@cache
def backward(
    shape: Shape, to_images: bool
) -> Callable[[Singles, Corners, Singles, Singles, Singles, Singles], None]:
    """Compile the pass that adds to the gradients. Filters are (outputs, rows, padded run)."""
    channels, rows, run = shape.channels, shape.rows, shape.padded_run

    @numba.njit(cache=True, nogil=True)
    def propagate(
        back: Singles,
        corners: Corners,
        images: Singles,
        filters: Singles,
        of_images: Singles,
        of_filters: Singles,
    ) -> None:
        samples, outputs, height, width = back.shape
        line = images.shape[2] * channels
        starts, factors = np.empty(height * width, np.int64), np.empty(height * width, np.float32)
        for sample in range(samples):
            for output in range(outputs):
                count = np.uint64(0)
                for y in range(height):
                    origin = (sample * images.shape[1] + 2 * y) * line
                    for x in range(width):  # with no branch, since none could be predicted
                        corner = np.int64(corners[sample, output, y, x])
                        right = (2 * x + (corner & 1)) * channels
                        starts[count] = origin + (corner >> 1) * line + right
                        factors[count] = back[sample, output, y, x]
                        count += np.uint64(back[sample, output, y, x] != 0)
                for winner in range(count):
                    start, factor = starts[winner], factors[winner]
                    for row in range(rows):
                        at, own = start + row * line, (output * rows + row) * run
                        patch, total = load(images, at, run), load(of_filters, own, run)
                        store(of_filters, own, add_scaled(total, factor, patch))
                        if to_images:
                            taps, total = load(filters, own, run), load(of_images, at, run)
                            store(of_images, at, add_scaled(total, factor, taps))

    return propagate
