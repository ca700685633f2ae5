"""Scoring a model on a whole data set: forward in batches, and measure once."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from sojourn.errors import InputError
from sojourn.tasks.examples import Examples
from sojourn.tasks.task import Measure

BATCH = 250  # small enough to stay in the processor's cache
MAX_MEMORY_SHARE = 0.5  # for the outputs, since a measure needs room to work in
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_PLAIN_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCEWithLogitsLoss)


def accuracy(outputs: Tensor, targets: Tensor) -> float:
    return int((outputs.argmax(dim=1) == targets).sum()) / targets.numel()


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    # Reshaped, or outputs of (n, 1) and targets of (n,) would be broadcast to (n, n).
    return functional.mse_loss(outputs.reshape(targets.shape), targets)


def is_mean(measure: Any) -> bool:
    """Whether it is known to be a mean, which can be taken without keeping any outputs."""
    if type(measure) in _CLASS_LOSSES + _PLAIN_LOSSES:
        return bool(measure.reduction == "mean")
    return measure in (accuracy, squared_error, functional.cross_entropy, functional.mse_loss)


def moved(measure: Any, device: torch.device) -> Any:
    """Return the measure with its tensors, such as class weights, on the device."""
    if isinstance(measure, nn.Module):
        return measure.to(device)
    if type(measure) is partial:
        args, keywords = tree_map_only(
            Tensor, lambda tensor: tensor.to(device), (measure.args, measure.keywords)
        )
        return partial(moved(measure.func, device), *args, **keywords)
    return measure


@torch.no_grad()
def scores(
    model: nn.Module,
    measures: Mapping[str, Measure],
    data: Examples,
    device: torch.device,
    most: float = math.inf,
) -> dict[str, float]:
    """Measure the model on the data, or on its first `most` examples."""
    count = int(min(len(data), most))
    batches = np.split(np.arange(count), range(BATCH, count, BATCH))
    if all(map(is_mean, measures.values())):
        return _means(model, measures, data, batches, device)
    outputs, targets = _gathered(model, data, batches, device)
    return {name: float(measure(outputs, targets)) for name, measure in measures.items()}


def _means(
    model: nn.Module,
    measures: Mapping[str, Measure],
    data: Examples,
    batches: list[Any],
    device: torch.device,
) -> dict[str, float]:
    totals, weights = defaultdict[str, float](float), defaultdict[str, float](float)
    for rows in batches:
        inputs, targets = data.batch(rows, device)
        outputs = model(inputs)
        for name, measure in measures.items():
            if weight := _denominator(measure, targets):
                totals[name] += float(measure(outputs, targets)) * weight
                weights[name] += weight
    return {name: totals[name] / weights[name] if weights[name] else math.nan for name in measures}


def _denominator(measure: Any, targets: Tensor) -> float:
    """Return what a mean over these targets divides by."""
    by_class = measure is functional.cross_entropy or type(measure) in _CLASS_LOSSES
    if not by_class or targets.is_floating_point():
        return targets.numel()
    counted = targets != getattr(measure, "ignore_index", -100)
    if (weight := getattr(measure, "weight", None)) is None:
        return int(counted.sum())
    return float(weight[targets[counted].long()].float().sum())


def _gathered(
    model: nn.Module, data: Examples, batches: list[Any], device: torch.device
) -> tuple[Any, Tensor]:
    """Return the outputs and targets of all batches, as if they had been one."""
    count, wholes = sum(map(len, batches)), list[Tensor]()
    for rows in batches:
        inputs, targets = data.batch(rows, device)
        parts, structure = tree_flatten((model(inputs), targets))
        if len(batches) == 1:
            wholes = parts
            break
        if not wholes and all(_has_rows(part, len(rows)) for part in parts):
            wholes = _room_for(parts, len(rows), count)
        places = [
            whole.unflatten(0, (count, -1))[rows[0] : rows[-1] + 1].flatten(0, 1)
            for whole in wholes
        ]
        if [place.shape for place in places] != [getattr(part, "shape", None) for part in parts]:
            # Such outputs cannot be joined, so the model has to take all examples at once.
            return _gathered(model, data, [np.arange(count)], device)
        for place, part in zip(places, parts, strict=True):
            place.copy_(part)
    return tree_unflatten(wholes, structure)  # type: ignore[no-any-return]


def _has_rows(part: Any, examples: int) -> bool:
    return isinstance(part, Tensor) and part.ndim > 0 and len(part) % examples == 0


def _room_for(parts: list[Tensor], examples: int, count: int) -> list[Tensor]:
    size_gb = sum(part.nbytes for part in parts) / examples * count / 1e9
    if size_gb > MAX_MEMORY_SHARE * _memory_gb(parts[0].device):
        raise InputError(
            f"The task's own loss and metrics need the model's outputs for all {count} examples "
            f"at once, and those take {size_gb:.1f} GB. Give it fewer test or validation examples."
        )
    return [part.new_empty(len(part) // examples * count, *part.shape[1:]) for part in parts]


def _memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory / 1e9)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
