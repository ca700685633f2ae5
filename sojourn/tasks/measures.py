"""The default loss and metric, and the scores of a model on a whole data set."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from sojourn.errors import InputError
from sojourn.numerics import Ints
from sojourn.privacy.torch_models import widened
from sojourn.tasks.batches import Batch, Nest
from sojourn.tasks.task import Examples, Measure

IGNORE_INDEX = -100  # torch's default for a record that has no label
MAX_MEMORY_SHARE = 0.5  # for the outputs, since a measure needs room to work in
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_PLAIN_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCEWithLogitsLoss)


def logits_of(outputs: Nest) -> Any:
    """Return the `logits` of outputs that name some, as Hugging Face's do, or else the outputs."""
    if isinstance(outputs, Mapping):
        return outputs.get("logits", outputs)
    return getattr(outputs, "logits", outputs)


class OnLogits(nn.Module):
    """A loss of plain tensors, for a model whose outputs name their `logits`."""

    def __init__(self, loss: Measure) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, outputs: Nest, targets: Tensor) -> Any:
        return self.loss(logits_of(outputs), targets)


@dataclass(frozen=True)
class Accuracy:
    """The share of right answers among the records that have a label."""

    classes: int
    ignored: int = IGNORE_INDEX

    def __call__(self, outputs: Nest, targets: Tensor) -> float:
        logits, labels = logits_of(outputs), targets.flatten()
        said = logits.flatten() > 0 if logits.numel() == len(labels) else logits.argmax(dim=1)
        counted = self.counts(labels)
        return int(((said == labels) & counted).sum()) / (int(counted.sum()) or math.nan)

    def counts(self, labels: Any) -> Any:
        return (labels >= 0) & (labels < self.classes) & (labels != self.ignored)


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    outputs = _beside(outputs, targets)
    common = torch.promote_types(outputs.dtype, targets.dtype)
    return functional.mse_loss(outputs.to(common), targets.to(common))


def logistic_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of two classes, from a single logit."""
    logits = _beside(outputs, targets)
    return functional.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype))


def _beside(outputs: Tensor, targets: Tensor) -> Tensor:
    """Pair outputs of (n, 1) with targets of (n,), which torch would broadcast to (n, n)."""
    if outputs.squeeze().shape != targets.squeeze().shape:
        raise ValueError(
            f"its outputs have the shape {tuple(outputs.shape)}, and the targets "
            f"{tuple(targets.shape)}. Make them alike, or give the task a `loss`"
        )
    return outputs.reshape(targets.shape)


_DEFAULT_LOSSES = (squared_error, logistic_loss, functional.cross_entropy)


def choose_loss(own: Measure | None, outputs: Nest, targets: Nest) -> Any:
    """Return the task's own loss, or the default for such outputs and targets."""
    logits, loss = logits_of(outputs), own
    if loss is None:
        if not (isinstance(logits, Tensor) and isinstance(targets, Tensor)):
            raise InputError(
                "The task's outputs or targets have several parts, so there is no default loss. "
                "Give it `loss`, a function of the outputs and the targets."
            )
        if targets.is_floating_point():
            loss = squared_error
        else:
            is_single = logits.numel() == targets.numel() == len(targets)
            loss = logistic_loss if is_single else functional.cross_entropy
        if loss is functional.cross_entropy and logits.ndim > 2 and logits is not outputs:
            raise InputError(
                "The model gives logits for each position of a sequence. Give the task a `loss`, "
                "which says how they pair with the targets."
            )
    return OnLogits(loss) if logits is not outputs and _is_torchs(loss) else loss


def count_classes(loss: Measure, outputs: Nest, targets: Nest, records: int) -> int | None:
    """Return the number of classes, if each of these records has one class label."""
    logits = logits_of(outputs)
    if _bare(loss) is logistic_loss:
        return 2
    if not (isinstance(logits, Tensor) and isinstance(targets, Tensor)):
        return None
    if targets.is_floating_point() or targets.shape != (records,) or logits.ndim != 2:
        return None
    return int(logits.shape[1]) if logits.shape[1] > 1 else None


def ignore_index_of(loss: Measure) -> int:
    loss = _bare(loss)
    options = loss.keywords if isinstance(loss, partial) else getattr(loss, "__dict__", {})
    return int(options.get("ignore_index", IGNORE_INDEX))


def is_default(measure: Measure) -> bool:
    return isinstance(measure, Accuracy) or _bare(measure) in _DEFAULT_LOSSES


def _bare(measure: Any) -> Any:
    return measure.loss if isinstance(measure, OnLogits) else measure


def _is_torchs(measure: Any) -> bool:
    inner = measure.func if isinstance(measure, partial) else measure
    return is_default(inner) or getattr(inner, "__module__", "").startswith("torch.nn.")


def on_device(measure: Any, device: torch.device) -> Any:
    """Return the measure with its tensors, such as class weights, on the device."""
    if isinstance(measure, OnLogits):
        measure.loss = on_device(measure.loss, device)
    if isinstance(measure, nn.Module):
        return measure.to(device)
    if type(measure) is partial:
        args, keywords = tree_map_only(
            Tensor, lambda tensor: tensor.to(device), (measure.args, measure.keywords)
        )
        return partial(on_device(measure.func, device), *args, **keywords)
    return measure


def scores(
    model: Callable[[Nest], Nest],
    measures: Mapping[str, Measure],
    data: Examples,
    batches: list[Ints],
    device: torch.device,
) -> dict[str, float]:
    """Return each measure as it is for all of these batches' records at once."""

    def value(measure: Measure, outputs: Nest, targets: Nest) -> float:
        if is_default(measure):  # bfloat16 would hold a mean to two digits
            outputs = widened(logits_of(outputs))
        return float(measure(outputs, targets))

    if not all(map(_is_mean, measures.values())):
        outputs, targets = _all_outputs(model, data, batches, device)
        return {name: value(measure, outputs, targets) for name, measure in measures.items()}
    sums, weights = dict.fromkeys(measures, 0.0), dict.fromkeys(measures, 0.0)
    for rows in batches:
        inputs, targets = data.batch(rows, device)
        outputs = model(inputs)
        for name, measure in measures.items():
            if weight := _denominator(_bare(measure), targets):
                sums[name] += value(measure, outputs, targets) * weight
                weights[name] += weight
    return {name: sums[name] / (weights[name] or math.nan) for name in measures}


def _is_mean(measure: Any) -> bool:
    """Tell whether a measure is known to be a mean, which needs no outputs to be kept."""
    if type(measure := _bare(measure)) in _CLASS_LOSSES + _PLAIN_LOSSES:
        return bool(measure.reduction == "mean")
    return is_default(measure) or measure is functional.mse_loss


def _denominator(measure: Any, targets: Tensor) -> float:
    """Return what a mean over these targets divides by."""
    if isinstance(measure, Accuracy):
        return int(measure.counts(targets).sum())
    by_class = measure is functional.cross_entropy or type(measure) in _CLASS_LOSSES
    if not by_class or targets.is_floating_point():
        return targets.numel()
    counted = targets != ignore_index_of(measure)
    if (weight := getattr(measure, "weight", None)) is None:
        return int(counted.sum())
    return float(weight[targets[counted].long()].float().sum())


def _all_outputs(
    model: Callable[[Nest], Nest], data: Examples, batches: list[Ints], device: torch.device
) -> Batch:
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
        slices = [
            whole.unflatten(0, (count, -1))[rows[0] : rows[-1] + 1].flatten(0, 1)
            for whole in wholes
        ]
        if [piece.shape for piece in slices] != [getattr(part, "shape", None) for part in parts]:
            # Such outputs cannot be joined, so the model has to take all examples at once.
            return _all_outputs(model, data, [np.concatenate(batches)], device)
        for piece, part in zip(slices, parts, strict=True):
            piece.copy_(part)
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
