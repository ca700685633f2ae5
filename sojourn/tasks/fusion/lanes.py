"""Short vectors for Numba, which on its own keeps no row of sums in a register."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        super().__init__(f"Lanes({count})")
        self.vector = ir.VectorType(ir.FloatType(), count)


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, kind.vector)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, at: Any, count: Any) -> Any:
    """array[at:at + count], unchecked. The count is a constant."""
    lanes = Lanes(count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, values, lanes), align=4)

    return lanes(array, types.int64, count), generate


@intrinsic
def store(_: Any, array: Any, at: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, values, lanes), align=4)

    return types.void(array, types.int64, lanes), generate


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, part: Any) -> Any:
    """total + factor * part, for a single factor."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        index = ir.IntType(32)
        first = builder.insert_element(total.vector(None), values[1], index(0))
        spread = ir.VectorType(index, total.vector.count)(None)
        factors = builder.shuffle_vector(first, first, spread)
        scaled = builder.fmul(factors, values[2], flags=["contract"])
        return builder.fadd(values[0], scaled, flags=["contract"])

    return total(total, types.float32, part), generate


def _address(context: Any, builder: Any, array: Any, values: Any, lanes: Lanes) -> Any:
    data = context.make_array(array)(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), lanes.vector.as_pointer())
