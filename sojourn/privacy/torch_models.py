"""What DP-SGD needs of a torch model. Plain training shares some of it, and loads no Opacus."""

import contextlib
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from sojourn.errors import RefusedError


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


def convert(model: nn.Module) -> list[str]:
    """Make fit, in place, the layers that DP-SGD cannot train as they are, and name the changes.

    The model must be in the mode that it trains in.
    """
    replaced = []
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if not _is_unfit(layer):
                continue
            if _is_pretrained_norm(layer):
                layer.training = False
                replaced.append(f"{type(layer).__name__} by one that keeps its statistics fixed")
            elif (stand_in := _stand_in(layer)) is not None:
                setattr(parent, name, stand_in)
                replaced.append(f"{type(layer).__name__} by {type(stand_in).__name__}")
    return replaced


def check(model: nn.Module) -> None:
    for layer in model.modules():
        if _is_unfit(layer):
            raise RefusedError(f"its model has a {type(layer).__name__} that DP-SGD cannot train")


def is_fixed_norm(layer: nn.Module) -> bool:
    """Whether it normalises by stored statistics, and so is an affine map of each sample."""
    if not isinstance(layer, _NormBase) or layer.training or layer.running_mean is None:
        return False
    return isinstance(layer, _BatchNorm) or layer.track_running_stats


def _is_pretrained_norm(layer: nn.Module) -> bool:
    if not isinstance(layer, _NormBase) or layer.running_mean is None or layer.running_var is None:
        return False
    return bool(layer.running_mean.any() or (layer.running_var != 1).any())


def _is_unfit(layer: nn.Module) -> bool:
    from opacus.validators import ModuleValidator  # takes a second, which plain training saves

    if is_fixed_norm(layer):
        return False
    # Opacus's validator looks only at layers with trainable weights, so it lets a plain
    # BatchNorm through. An embedding with max_norm rewrites the rows that the data names.
    validate = ModuleValidator.VALIDATORS.get(type(layer))
    rewrites_rows = getattr(layer, "max_norm", None) is not None
    return isinstance(layer, _BatchNorm) or rewrites_rows or bool(validate and validate(layer))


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
    stand_in.train(layer.training)
    return stand_in.requires_grad_(any(p.requires_grad for p in layer.parameters()))


HALVES = (torch.float16, torch.bfloat16)


def widened(values: Tensor) -> Tensor:
    """Return the values in at least single precision. Integers stay as they are."""
    return values.float() if values.dtype in HALVES else values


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
    """Seed the global generators for a while. Yields a test of whether any has been drawn from."""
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


_SCALARS = {bool, int, float, str, type(None)}
_OFTEN_EMPTY = {dict, OrderedDict, set}  # every module has a dozen, for its hooks


@contextlib.contextmanager
def preserved(*roots: object) -> Iterator[None]:
    """On leaving, put back every parameter, buffer and attribute of the given modules.

    It follows submodules, built-in containers, namespaces and dataclasses. It cannot see global
    variables, closures, or the inside of other objects.
    """
    snapshot = _Snapshot(roots)
    try:
        yield
    finally:
        snapshot.restore()


class _Snapshot:
    def __init__(self, roots: tuple[object, ...]) -> None:
        self._tensors: list[tuple[Tensor, Tensor, Tensor]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        pending: list[Any] = list(roots)
        seen = set()
        while pending:
            kind = type(value := pending.pop())
            if kind in _OFTEN_EMPTY and not value:
                self._empty.append(value)
            elif kind not in _SCALARS and id(value) not in seen:
                seen.add(id(value))
                pending += self._remember(value)

    def _remember(self, value: Any) -> Any:
        """Return the objects that `value` holds."""
        if isinstance(value, dict):
            self._containers.append((value, dict(value)))
            return value.values()
        if isinstance(value, (list, set, deque)):
            self._containers.append((value, list(value)))
            return value
        if isinstance(value, Tensor):
            if not value.is_inference():  # those cannot be written to
                self._tensors.append((value, value.data, _unexpanded(value.data).clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._arrays.append((value, value.copy()))
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, (nn.Module, SimpleNamespace)) or is_dataclass(type(value)):
            return [getattr(value, "__dict__", None)]
        return ()

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, contents in self._containers:
            container.clear()
            refill = container.update if isinstance(container, (dict, set)) else container.extend
            refill(contents)
        for array, values in self._arrays:
            array[...] = values
        # Always, since a write through `.data` leaves no trace in a tensor's version.
        for tensor, memory, values in self._tensors:
            _unexpanded(memory).copy_(values)
            tensor.data = memory


def _unexpanded(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to, so take each of its numbers once."""
    if tensor.layout != torch.strided or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
