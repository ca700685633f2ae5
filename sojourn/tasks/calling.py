"""Makes `model(inputs)` the one way to call any model, whatever arguments its `forward` takes."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sojourn.tasks.batches import Nest, mapped, tensors_in


@dataclass(frozen=True)
class Call:
    """A hook that turns a batch's inputs into the model's arguments.

    columns: those of a dict that the model gets.
    dtype: the type to which floating-point inputs are converted, if any.
    """

    form: Literal["whole", "positional", "keywords", "column"] = "whole"
    columns: tuple[str, ...] = ()
    dtype: torch.dtype | None = None

    def __call__(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if kwargs or len(args) != 1 or (self.form != "whole" and isinstance(args[0], Tensor)):
            return None  # a user's own code calls the model as it is written
        inputs = mapped(self._converted, args[0]) if self.dtype else args[0]
        match self.form:
            case "positional":
                return tuple(inputs), {}
            case "keywords":
                return (), {name: inputs[name] for name in self.columns}
            case "column":
                return (inputs[self.columns[0]],), {}
        return (inputs,), {}

    def _converted(self, value: Any) -> Any:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(self.dtype) if is_float else value


def fit(model: nn.Module, inputs: Nest) -> tuple[Nest, list[str]]:
    """Give the model the first Call that works. Return its outputs, and the columns left out."""
    errors = []
    for call in _candidates(model, inputs):
        hook = None
        if call != Call():
            hook = model.register_forward_pre_hook(call, prepend=True, with_kwargs=True)
        try:
            outputs = model(inputs)
        except Exception as error:
            errors.append(error)
            if hook:
                hook.remove()
        else:
            return outputs, [
                name for name in inputs if name not in call.columns
            ] if call.columns else []
    if isinstance(inputs, dict | tuple | list):
        given = ", ".join(map(str, inputs)) if isinstance(inputs, dict) else f"{len(inputs)} parts"
        taken = ", ".join(inspect.signature(model.forward).parameters)
        raise ValueError(
            f"the inputs hold {given}, and `forward` takes {taken} ({errors[0]}). "
            "Task(collate=...) can return the inputs in any form"
        ) from errors[0]
    raise errors[0]


def _candidates(model: nn.Module, inputs: Nest) -> Iterator[Call]:
    calls = [Call()] if isinstance(inputs, Tensor) else list(_forms(model, inputs))
    yield from calls
    # Python and NumPy have no bfloat16, so such a model's data often comes in another type.
    own = {p.dtype for p in model.parameters() if p.is_floating_point()}
    if len(own) == 1 and {t.dtype for t in tensors_in(inputs) if t.is_floating_point()} - own:
        yield from (replace(call, dtype=next(iter(own))) for call in calls)


def _forms(model: nn.Module, inputs: Nest) -> Iterator[Call]:
    """Yield the calls that the signature allows, the likeliest first."""
    signature = inspect.signature(model.forward)

    def takes(*args: Any, **kwargs: Any) -> bool:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    if type(inputs) in (tuple, list) and takes(*inputs):
        yield Call("positional")
    if not isinstance(inputs, dict):
        yield Call()
        return
    named = tuple(name for name in inputs if name in signature.parameters)
    for columns in dict.fromkeys((tuple(inputs), named)):
        if columns and takes(**dict.fromkeys(columns)):
            yield Call("keywords", columns)
    # Beside an image or a vector, a single number of a row is its identifier or another label.
    arrays = [name for name, value in inputs.items() if getattr(value, "ndim", 2) > 1]
    if len(inputs) == 1:
        yield Call("column", tuple(inputs))
    yield Call()
    if len(arrays) == 1 < len(inputs):
        yield Call("column", tuple(arrays))
