"""What a model's training costs, which scales its virtual compute time."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from sojourn.privacy.torch_models import preserved, seeded
from sojourn.tasks.batches import tensors_in
from sojourn.tasks.task import CPU, Examples

LENET_FLOPS = 833_040  # forward, on one 28 × 28 image
LENET_TRAINING_FLOPS = 2_263_920  # three times that, less the gradient of the image itself


def relative_to_lenet(model: nn.Module, data: Examples) -> float:
    """Return the FLOPs of the model's forward pass over LeNet's."""
    inputs, _ = data.batch(np.zeros(1, np.int64))
    model.eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(inputs)
    # The counter misses some layers, such as fused LSTMs; each weight is used at least once.
    min_flops = 2 * sum(parameter.numel() for parameter in model.parameters())
    return float(max(counter.get_total_flops(), min_flops) / LENET_FLOPS)


def training_relative_to_lenet(model: nn.Module, loss: Callable[[], Tensor], records: int) -> float:
    """Return the FLOPs that a record's forward and backward pass need, over LeNet's.

    `loss` runs the model on that many records. Autograd leaves out what frozen layers do not need.
    """
    with _counting(model) as counter:
        loss().backward()
    model.zero_grad()
    return float(max(counter.get_total_flops() / records, 1) / LENET_TRAINING_FLOPS)


def operations(model: nn.Module, inputs: Any) -> int:
    """Return a forward pass's FLOPs, and one more for each value that any kernel writes."""
    with _counting(model) as counter, _WrittenValues() as written, torch.no_grad():
        model(inputs)
    return int(counter.get_total_flops() + written.count)


class _WrittenValues(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **kwargs or {})
        self.count += 0 if func.is_view else sum(each.numel() for each in tensors_in(outputs))
        return outputs


@contextlib.contextmanager
def _counting(model: nn.Module) -> Iterator[FlopCounterMode]:
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    with (
        preserved(model),
        seeded(CPU),
        # The counter cannot see into the fused kernels for recurrent layers and attention.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        yield counter


def _convolution_backward_flops(
    outputs: torch.Size, inputs: torch.Size, weight: torch.Size, *options: Any, **_: Any
) -> int:
    """Each gradient costs what the forward pass does. torch's own formula ignores the groups."""
    *_others, transposed, _padding, _groups, wanted = options
    forward = 2 * math.prod(inputs if transposed else outputs) * math.prod(weight[1:])
    return forward * int(wanted[0] + wanted[1])
