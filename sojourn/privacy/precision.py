"""What training with 16-bit weights needs."""

import torch
from torch import Tensor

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
