"""Settings of a process that make its training fast and repeatable."""

import ctypes
import platform
from functools import cache

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def prepare(device: torch.device, seed: int) -> None:
    torch.set_num_threads(1)  # more would make the result depend on the machine
    keep_freed_memory()
    # torch.manual_seed would also queue a call for every other kind of device, at 1 ms a time.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
        torch.backends.cudnn.deterministic = True


@cache
def keep_freed_memory() -> None:
    """glibc returns each step's activations to the system, and faults them in again on the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
