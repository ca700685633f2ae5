"""A model's loss and metrics on a set of examples."""

from collections import defaultdict

import torch
from torch import nn

from sojourn.tasks.examples import Examples
from sojourn.tasks.task import Task

BATCH = 250  # small enough to stay in the processor's cache


def evaluate(
    task: Task, model: nn.Module, data: Examples, device: torch.device
) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    model.eval()
    with torch.no_grad():
        for inputs, targets in data.batches(BATCH, device):
            outputs = model(inputs)
            totals["loss"] += float(task.loss(outputs, targets)) * len(targets)
            totals["accuracy"] += int((outputs.argmax(dim=1) == targets).sum())
    return {name: total / len(data) for name, total in totals.items()}
