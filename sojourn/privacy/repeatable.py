"""Making a model's passes comparable in train mode, although it draws random numbers."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class WithoutNoise(TorchDispatchMode):
    """Makes dropout keep everything and Gaussian noise constant, in a batch of any size."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = func.overloadpacket, kwargs or {}
        if kind is aten.native_dropout:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if kind in (aten.bernoulli_, aten.normal_):
            return args[0].fill_(1)
        if kind in (aten.bernoulli, aten.randn_like):
            return torch.ones_like(args[0])
        return func(*args, **kwargs)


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
