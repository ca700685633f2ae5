"""What DP-SGD needs of a torch model: layers that keep samples apart, and passes with no trace.

Plain training shares the rules for frozen layers and 16-bit weights, so Opacus is imported lazily.
"""

import contextlib
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.optim import Optimizer

from sojourn.errors import InputError, RefusedError
from sojourn.privacy import opacus_names

HALVES = (torch.float16, torch.bfloat16)
_SCALARS = {bool, int, float, str, type(None)}
_OFTEN_EMPTY = {dict, OrderedDict, set}  # every module has a dozen, for its hooks

Model = TypeVar("Model", bound=nn.Module)


def frozen_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that stay in eval mode during training, judged by the present modes.

    A BatchNorm or InstanceNorm stays if its parameters are frozen, or if it is in eval mode while
    the model is not. Any other layer, such as dropout, stays if it is in eval mode and its part
    of the model has nothing to train. So a model that merely arrives in eval mode trains as usual.
    """

    def within(layer: nn.Module, in_frozen_part: bool, set_apart: bool) -> Iterator[nn.Module]:
        trains = [parameter.requires_grad for parameter in layer.parameters()]
        frozen = not any(trains) if trains else in_frozen_part
        if isinstance(layer, _NormBase):
            stays = frozen or (model.training and not layer.training)
        else:
            stays = not layer.training and (frozen or (set_apart and not trains))
        if stays:
            yield layer
        for child in layer.children():
            yield from within(child, frozen, set_apart=stays or layer.training)

    return list(within(model, in_frozen_part=False, set_apart=False))


def start_training(model: nn.Module, frozen: Iterable[nn.Module]) -> None:
    model.train()
    for layer in frozen:
        layer.training = False


def convert(model: nn.Module, opacus_layers: bool = False) -> list[str]:
    """Replace the layers that DP-SGD cannot train, in place, and describe the changes.

    The model must be in the mode that it trains in.
    opacus_layers: also replaces recurrent and attention layers, as release 0.3 did.
    """
    replaced = []
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if not (_is_unfit(layer) or (opacus_layers and type(layer) in opacus_names.RENAMED)):
                continue
            if _is_pretrained_norm(layer):
                layer.training = False
                replaced.append(f"{type(layer).__name__} by one that keeps its statistics fixed")
            elif (stand_in := _stand_in(layer)) is not None:
                setattr(parent, name, stand_in)
                replaced.append(f"{type(layer).__name__} by {type(stand_in).__name__}")
    return replaced


def original_state(model: nn.Module) -> dict[str, Tensor]:
    """Return a converted model's state under the names that its own class has."""
    stand_ins = [
        name
        for name, layer in model.named_modules(remove_duplicate=False)
        if getattr(layer, "stands_in_for", None) in opacus_names.RENAMED
    ]
    return opacus_names.to_torchs(model.state_dict(), stand_ins)


def load_private(model: Model, path: str | Path) -> Model:
    """Load a private run's model file into a new model of its class, and return it in eval mode.

    The layers that DP-SGD replaced in that run are replaced here too.
    """
    from safetensors.torch import load_file

    layers = dict(model.named_modules(remove_duplicate=False))
    renamed = [name for name, layer in layers.items() if type(layer) in opacus_names.RENAMED]
    state = opacus_names.to_torchs(load_file(path), renamed)
    model.load_state_dict(state, strict=False)  # a stand-in takes over its layer's weights
    kept = [
        layer
        for name, layer in layers.items()
        if isinstance(layer, _BatchNorm) and f"{name}.running_mean" in state
    ]
    start_training(model, [*frozen_layers(model), *kept])
    convert(model)
    if odd := sorted(model.state_dict().keys() ^ state.keys()):
        raise InputError(f"{path} is of another model: only one of the two has {odd[0]}.")
    return model.eval()


def check(model: nn.Module) -> None:
    for layer in model.modules():
        if _is_unfit(layer):
            remedy = (
                "use GroupNorm or LayerNorm, or freeze it with its statistics"
                if isinstance(layer, _NormBase)
                else "leave out its max_norm, which rewrites the rows that the data names"
            )
            raise RefusedError(f"DP-SGD cannot train {named(model, layer)}; {remedy}")


def named(model: nn.Module, layer: nn.Module) -> str:
    """Say which of a model's layers this is, in words that fit a refusal."""
    name = next(name for name, each in model.named_modules() if each is layer)
    kind = type(layer).__name__
    return f"its model's layer {name}, a {kind}" if name else f"its model, a {kind}"


def device_of(model: nn.Module) -> torch.device:
    return next((p.device for p in model.parameters()), torch.device("cpu"))


def is_fixed_norm(layer: nn.Module) -> bool:
    """Tell whether a layer normalises by stored statistics, and so is an affine map."""
    if not isinstance(layer, _NormBase) or layer.training or layer.running_mean is None:
        return False
    return isinstance(layer, _BatchNorm) or layer.track_running_stats


def _is_pretrained_norm(layer: nn.Module) -> bool:
    if not isinstance(layer, _NormBase) or layer.running_mean is None or layer.running_var is None:
        return False
    return bool(layer.running_mean.any() or (layer.running_var != 1).any())


def _is_unfit(layer: nn.Module) -> bool:
    if not isinstance(layer, _NormBase):
        return getattr(layer, "max_norm", None) is not None
    return not is_fixed_norm(layer) and (isinstance(layer, _BatchNorm) or layer.track_running_stats)


def _stand_in(layer: nn.Module) -> nn.Module | None:
    from opacus.validators import ModuleValidator

    if (fix := ModuleValidator.FIXERS.get(type(layer))) is None:
        return None
    # Opacus would give 32 features 32 groups, and a group of one number is normalised to zero.
    options = {"num_groups": 1} if isinstance(layer, nn.BatchNorm1d) else {}
    stand_in: nn.Module = fix(layer, **options)
    if (weight := next(layer.parameters(), None)) is not None:
        stand_in.to(weight.device, weight.dtype)
    if isinstance(layer, _BatchNorm):
        stand_in.load_state_dict(dict(layer.named_parameters()), strict=False)
    vars(stand_in)["stands_in_for"] = type(layer)
    stand_in.train(layer.training)
    return stand_in.requires_grad_(any(p.requires_grad for p in layer.parameters()))


def widened(values: Tensor) -> Tensor:
    """Return the values in at least single precision. Integers stay as they are."""
    return values.float() if values.dtype in HALVES else values


def with_master_weights(
    make: Callable[[list[nn.Parameter]], Optimizer], parameters: list[nn.Parameter]
) -> Optimizer:
    """Make an optimizer that steps on float32 copies of the 16-bit parameters.

    In float16, Adam's epsilon and its squared gradients round to zero, and it divides by them.
    """
    masters = {p: p.detach().float() for p in parameters if p.dtype in HALVES}
    if not masters:
        return make(parameters)

    @contextlib.contextmanager
    def in_float32() -> Iterator[None]:
        halves = [(p, p.data, p.grad) for p in masters]
        for p, half, gradient in halves:
            # A weight that the model has written to since the last step keeps its new value.
            p.data = torch.where(masters[p].to(half) == half, masters[p], half)
            p.grad = None if gradient is None else gradient.float()
        try:
            yield
        finally:
            for p, half, gradient in halves:
                masters[p] = p.data
                p.data = half.copy_(p.data)
                p.grad = gradient

    with in_float32():  # some optimizers make their state at once
        optimizer = make(parameters)
    optimizer.step = in_float32()(optimizer.step)  # type: ignore[method-assign]
    return optimizer


def can_fuse_sgd(parameter: Tensor) -> bool:
    """On a CPU, torch 2.13's fused SGD leaves most 16-bit weights where they were."""
    return parameter.dtype not in HALVES or not parameter.is_cpu


def unfuse_where_wrong(optimizer: object) -> None:
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            if group.get("fused") and not all(map(can_fuse_sgd, group["params"])):
                group["fused"] = False


@contextlib.contextmanager
def seeded(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Seed the global generators for a block, and yield a test of whether any was drawn from."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    legacy: Any = np.random  # a model may well draw from it

    def states() -> Any:
        of_torch = [generator.get_state().numpy().tobytes() for generator in generators]
        _, key, *position = legacy.get_state()
        return of_torch, random.getstate(), key.tobytes(), position

    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(legacy.set_state, legacy.get_state())
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(0)
        random.seed(0)
        legacy.seed(0)
        before = states()
        yield lambda: states() != before


@contextlib.contextmanager
def preserved(*roots: object) -> Iterator[None]:
    """Undo what a block writes into these modules, which would carry data out with no noise.

    It follows parameters, buffers, attributes, built-in containers, namespaces and dataclasses.
    It cannot see global variables, closures, or the inside of other objects.
    """
    tensors, arrays, containers, empty = (list[Any]() for _ in range(4))
    pending: list[Any] = list(roots)
    seen = set()
    while pending:
        kind = type(value := pending.pop())
        if kind in _OFTEN_EMPTY and not value:
            empty.append(value)
            continue
        if kind in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            containers.append((value, dict(value)))
            pending += value.values()
        elif isinstance(value, (list, set, deque)):
            containers.append((value, list(value)))
            pending += value
        elif isinstance(value, Tensor) and not value.is_inference():  # those are read-only
            tensors.append((value, value.data, _unexpanded(value.data).clone()))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            arrays.append((value, value.copy()))
        elif isinstance(value, tuple):
            pending += value
        elif isinstance(value, (nn.Module, SimpleNamespace)) or is_dataclass(kind):
            pending.append(getattr(value, "__dict__", None))
    try:
        yield
    finally:
        for container in filter(None, empty):
            container.clear()
        for container, contents in containers:
            container.clear()
            refill = container.update if isinstance(container, (dict, set)) else container.extend
            refill(contents)
        for array, values in arrays:
            array[...] = values
        # All are restored, since a write through `.data` leaves no trace in a tensor's version.
        for tensor, memory, values in tensors:
            _unexpanded(memory).copy_(values)
            tensor.data = memory


def _unexpanded(tensor: Tensor) -> Tensor:
    """Return a view that holds each number once, since an expanded tensor cannot be written to."""
    if tensor.layout != torch.strided or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
