"""The weights and buffers that training never changes, and that therefore never travel."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from sojourn.errors import InputError, RefusedError
from sojourn.numerics import stream
from sojourn.privacy.torch_models import preserved, seeded
from sojourn.tasks.task import CPU, digest_tensors

DIGEST, SKETCH = "frozen-digest", "frozen-sketch"  # in the config of a training message
SMALL_TENSOR = 4096  # values; each update compares such a tensor, and not just its count of writes
SKETCH_SIZE, SKETCH_TOLERANCE = 4, 1e-4  # the tolerance is a share of one buffer's norm


class Frozen:
    """Takes these entries out of `model.state_dict()`, which then holds just what travels."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self._model, self.names, self.hidden = model, frozenset(names), True
        if names:
            model.register_state_dict_post_hook(self)

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for name in self.names if self.hidden else ():
            del state[prefix + name]

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Let `state_dict` give the whole model for a block."""
        hidden, self.hidden = self.hidden, False
        try:
            yield
        finally:
            self.hidden = hidden

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Raise if a block changes a frozen entry, which the next vehicle would then inherit."""
        digests, before = self._digests, _marks(self._tensors(), SMALL_TENSOR)
        yield
        tensors = self._tensors()
        touched = _changed(before, _marks(tensors, SMALL_TENSOR))
        if changed := [
            name for name in touched if digest_tensors([tensors[name]]) != digests[name]
        ]:
            raise InputError(
                f"The model's {min(changed)!r} changed in training, though not in the trial before "
                "round 1, so it does not travel. Write to it in every training pass, for instance "
                "with torch.where, or register it with persistent=False."
            )

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """What the server sends in place of the frozen entries.

        Machines round a computed buffer, such as a table of sines, differently. So floating-point
        buffers are compared by random projections, and all else bit by bit.
        """
        if not (tensors := self._tensors()):
            return {}
        exact, sketch = hashlib.sha256(), np.zeros(SKETCH_SIZE)
        for name, tensor in sorted(tensors.items()):
            exact.update(f"{name} {tuple(tensor.shape)}".encode())
            if isinstance(tensor, nn.Parameter) or not _is_inexact(tensor):
                exact.update(self._digests[name])
                continue
            values = as_real(tensor.detach().to_dense()).double().flatten().numpy(force=True)
            exact.update(np.isfinite(values).tobytes())
            sketch += _projections(values[np.isfinite(values)], name)
        return {DIGEST: exact.hexdigest()[:32], SKETCH: sketch.tolist()}

    def check(self, told: Mapping[str, Any]) -> None:
        """Raise RefusedError unless the server's config holds this very fingerprint."""
        own = self.fingerprint
        if told.get(DIGEST) != own.get(DIGEST) or not np.allclose(
            told.get(SKETCH, 0), own.get(SKETCH, 0), rtol=0, atol=SKETCH_TOLERANCE
        ):
            raise RefusedError(
                "its model's frozen weights differ from the server's. Give both the same "
                "pretrained weights and the same seed"
            )

    @cached_property
    def _digests(self) -> dict[str, bytes]:
        return {name: digest_tensors([tensor]) for name, tensor in self._tensors().items()}

    def _tensors(self) -> dict[str, Tensor]:
        if not self.names:
            return {}
        with self.shown():
            state = self._model.state_dict(keep_vars=True)
        return {name: state[name] for name in self.names}


def untrained(model: nn.Module) -> set[str]:
    """Return the entries of the model's state that no optimizer moves."""
    state = model.state_dict(keep_vars=True)
    return {
        name for name, t in state.items() if not (isinstance(t, nn.Parameter) and t.requires_grad)
    }


def written(model: nn.Module, passes: Callable[[], None], all_buffers: bool = False) -> set[str]:
    """Return those of them that training can change. The model is in the mode that it trains in.

    passes: runs the model as training would. What it writes is undone.
    all_buffers: other code than the model's may write to any buffer outside a frozen norm.
    """
    if not (names := untrained(model)):
        return set()

    def tensors() -> dict[str, Tensor]:
        return {n: t for n, t in model.state_dict(keep_vars=True).items() if n in names}

    with preserved(model), seeded(CPU):
        before = _marks(tensors())
        passes()
        found = _changed(before, _marks(tensors()))
    writers = {name.rpartition(".")[0] for name in found}
    layers = dict(model.named_modules(remove_duplicate=False))
    for name, tensor in tensors().items():
        path, can_travel = name.rpartition(".")[0], bool(tensor.to_dense().isfinite().all())
        if name in found and not can_travel:
            raise InputError(
                f"The model's {name!r} changes in training, and holds NaN or infinity, which "
                "cannot be averaged. Start it from finite values."
            )
        if isinstance(tensor, nn.Parameter) or not can_travel:
            continue
        # A layer that counts its passes may write to its other buffers only now and then.
        may_change = all_buffers or (path in writers and tensor.numel() <= SMALL_TENSOR)
        if layers[path].training if isinstance(layers.get(path), _NormBase) else may_change:
            found.add(name)
    return found


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _projections(values: Any, name: str) -> Any:
    """Return a few numbers that follow the values' direction and their norm, each to scale."""
    if not (largest := np.abs(values).max(initial=0)):
        return 0.0
    norm, random = np.linalg.norm(values := values / largest), stream(0, f"sketch of {name}")
    directions = np.array([(random.random(len(values)) - 0.5) @ values for _ in range(SKETCH_SIZE)])
    return directions / norm + (np.log(norm) + np.log(largest)) * random.random(SKETCH_SIZE)


def _marks(tensors: Mapping[str, Tensor], max_values: float = math.inf) -> dict[str, Any]:
    """Note enough to see a later write. One through `.data` shows only in the values."""
    return {
        name: (
            tensor,
            0 if tensor.is_inference() else tensor._version,
            digest_tensors([tensor] if tensor.numel() <= max_values else []),
        )
        for name, tensor in tensors.items()
    }


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> set[str]:
    return {
        n for n, mark in after.items() if mark[0] is not before[n][0] or mark[1:] != before[n][1:]
    }
