"""What a model's training costs, which scales its virtual compute time."""

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sojourn.tasks.task import Examples

LENET_FLOPS = 833_040  # forward, on one 28 × 28 image


def relative_to_lenet(model: nn.Module, data: Examples) -> float:
    """Return the model's FLOPs over LeNet's, which scales its virtual compute time."""
    inputs, _ = data.batch(np.zeros(1, np.int64))
    model.eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(inputs)
    # The counter misses some layers, such as fused LSTMs; each weight is used at least once.
    min_flops = 2 * sum(parameter.numel() for parameter in model.parameters())
    return float(max(counter.get_total_flops(), min_flops) / LENET_FLOPS)
