"""Local SGD, counted in steps."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from sojourn.client.workload import Workload
from sojourn.radio.cells import Ints


def even_batches(examples: int, epoch_steps: int, random: np.random.Generator) -> Iterator[Ints]:
    """Shuffled epochs without end. Even batches make every step take the same time."""
    while True:
        yield from np.array_split(random.permutation(examples), epoch_steps)


def make_optimizer(workload: Workload, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    if workload.task.optimizer:
        return workload.task.optimizer(parameters)
    settings = workload.config.train
    return torch.optim.SGD(parameters, settings.learning_rate, settings.momentum, fused=True)


def train(
    workload: Workload, vehicle: int, steps: int, random: np.random.Generator, proximal_mu: float
) -> float:
    """Train the workload's model in place, and return the mean loss."""
    model, data = workload.model, workload.data[vehicle]
    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    anchors = [parameter.detach().clone() for parameter in parameters] if proximal_mu else []
    optimizer = make_optimizer(workload, parameters)
    batches = even_batches(len(data), int(workload.epoch_steps[vehicle]), random)
    total_loss = torch.zeros((), device=workload.device)
    for rows in itertools.islice(batches, steps):
        inputs, targets = data.batch(rows, workload.device)
        for parameter in parameters:
            parameter.grad = None
        loss = workload.task.loss(model(inputs), targets)
        loss.backward()
        for parameter, anchor in zip(parameters, anchors, strict=False):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - anchor, alpha=proximal_mu)
        optimizer.step()
        total_loss += loss.detach()
    return total_loss.item() / steps
