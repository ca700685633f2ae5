"""Choosing a sound way to clip a model's gradients, on data that is public or made up."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from sojourn.errors import RefusedError
from sojourn.privacy import clipping, loss_trials, mixing, nested, torch_models
from sojourn.privacy.clipping import Method, Sums
from sojourn.privacy.losses import ClassShares, Loss, PublicMean
from sojourn.privacy.mixing import mixes_samples
from sojourn.privacy.nested import Batch, Batches, Nested
from sojourn.privacy.torch_models import device_of, frozen_layers, preserved, seeded, start_training

__all__ = ["PUBLIC_ROWS", "Method", "choose_method", "mixes_samples"]

TRIAL_CLIP = 1e-4  # so small that every record is clipped, and a wrong norm shows
TOLERANCE = 1e-2  # of a parameter's gradient; rounding can tip a ReLU over
DUMMY_ROWS = 4
OUTLIER_SCALE = 1e4
PUBLIC_ROWS = 256  # enough to tell class labels from the targets of a regression

aten = torch.ops.aten


@dataclass(frozen=True)
class _Records:
    """A few records of one shape, as a batch and each as a batch of its own."""

    together: Batch
    alone: list[Batch]
    again: Batch | None = None  # if they are collated: a second load, which chance may change

    @classmethod
    def in_rows(cls, batch: Batch) -> "_Records":
        return cls(batch, [nested.take(batch, slice(row, row + 1)) for row in range(DUMMY_ROWS)])


class _WithoutNoise(TorchDispatchMode):
    """A mode in which dropout keeps everything and Gaussian noise is constant."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = func.overloadpacket, kwargs or {}
        if kind is aten.native_dropout:
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        if kind in (aten.bernoulli_, aten.normal_):
            return args[0].fill_(1)
        if kind in (aten.bernoulli, aten.randn_like):
            return torch.ones_like(args[0])
        return func(*args, **kwargs)


def choose_method(
    model: nn.Module,
    loss: Loss,
    inputs: Nested = None,
    targets: Nested = None,
    *,
    batches: Batches | None = None,
    records: int = 0,
) -> Method:
    """Find the fastest clipped sum that agrees with autograd on one record at a time.

    inputs, targets: a few public records, with a row for each in every tensor, or an empty batch
        that gives only their shapes and types.
    batches: in their place, loads public records by row, of which there are `records`. Give it if
        batches are collated: padded, time-major or packed. DP-SGD then loads each record alone.

    The trials run at random weights. The model is put in train mode, and is otherwise left as it
    was. Raises RefusedError if the model or the loss mixes the records of a batch.
    """
    start_training(model, frozen_layers(model))
    torch_models.check(model)
    with preserved(model, loss), seeded(device_of(model)):
        _randomise(model)
        if batches:
            first, targets = _collated(batches, records)
            trials = [_trial(model, loss, first)]
        else:
            first = _Records.in_rows(_spread_over((inputs, targets)))
            trials = [_trial(model, loss, first)]
            try:
                trials.append(_trial(model, loss, _Records.in_rows(_padded_like(first.together))))
            except RefusedError:
                raise
            except Exception:  # not every model can take such records
                pass
        doubled = any(method.doubled for method, _ in trials)
        class_shares = _class_shares(model, loss, first.alone[0][0], targets, doubled)
    methods = [method for method, has_gradient in trials if has_gradient]
    return Method(
        batched=bool(methods) and all(method.batched for method in methods),
        averaged=all(method.averaged for method in methods),
        class_shares=class_shares,
        single_pass=all(method.single_pass for method in methods),
        doubled=doubled,
        collated=bool(batches),
    )


def _trial(model: nn.Module, loss: Loss, records: _Records) -> tuple[Method, bool]:
    """Return the method that suits these records, and whether they have a finite gradient."""
    (inputs, targets), alone = records.together, [each for each, _ in records.alone]
    with _WithoutNoise():
        with seeded(device_of(model)) as has_drawn:
            outputs = _outputs(model, inputs)
            doubled = _squeezes(model, alone[0], outputs)
            plain = Method(batched=False, single_pass=False, doubled=doubled)
            expected = clipping.clipped_sum_of_records(
                model, loss, records.alone, TRIAL_CLIP, plain
            )
            is_steady = not has_drawn()  # chance may take a branch that no trial sees
        counts = nested.row_count(outputs), nested.row_count(_outputs(model, alone[0], doubled))
        if has_rows := records.again is None and counts == (DUMMY_ROWS, 1):
            if mixes_samples(model, inputs):
                raise mixing.refusal(model, inputs, alone)
            averaged = loss_trials.is_averaged(loss, outputs, targets)
        else:
            averaged = _is_averaged_in_any_layout(model, loss, records, doubled, is_steady)
        plain = replace(plain, averaged=averaged)
        has_gradient = any(gradient.any() for gradient in expected.values())
        if not (has_gradient and is_steady):
            return plain, has_gradient
        fastest = replace(plain, batched=True, single_pass=True)
        clipper = clipping.Clipper(model, loss, TRIAL_CLIP, fastest)
        if (
            has_rows
            and _agrees(clipper.in_single_pass, records, expected, TOLERANCE)
            and not mixes_samples(model, inputs, OUTLIER_SCALE)
        ):
            return fastest, True
        batched = replace(plain, batched=True)
        clipper = replace(clipper, method=batched)
        # Side by side, privacy does not rest on this comparison, so it may allow for 16 bits.
        agrees = _agrees(clipper.side_by_side, records, expected, _loose_tolerance(model))
        return (batched if agrees else plain), True


def _is_averaged_in_any_layout(
    model: nn.Module, loss: Loss, records: _Records, doubled: bool, is_steady: bool
) -> bool:
    """Compare a batch's outputs and gradient with its records', wherever their rows may lie."""

    def gradient(batch: Batch, doubled: bool) -> Tensor:
        inputs, targets = nested.cloned(batch)
        with preserved(model, loss), PublicMean():  # the model may compute its loss itself
            value = loss(clipping.outputs_of(model, inputs, doubled), targets)
            found = clipping.gradients_of(model, value)
        trained = (p for p in model.parameters() if p.requires_grad)
        return torch.cat([found.get(p, p.new_zeros(p.shape)).flatten() for p in trained])

    inputs, alone = records.together[0], [each for each, _ in records.alone]
    outputs, together = _outputs(model, inputs), gradient(records.together, False)
    apart = torch.stack([gradient(record, doubled) for record in records.alone])
    if is_steady and records.again:
        repeated = _outputs(model, records.again[0]), records.again[1]
        is_steady = not mixing.differs_from_parts((outputs, records.together[1]), [repeated])
    if not is_steady:  # only the gradients' sizes can be compared
        return bool(together.norm() * math.sqrt(len(apart)) < apart.sum(dim=0).norm())
    if mixing.differs_from_parts(outputs, [_outputs(model, x, doubled) for x in alone], TOLERANCE):
        raise mixing.refusal(model, inputs, alone)
    return loss_trials.is_mean_of(together, apart, _loose_tolerance(model), records.alone[0][1])


def _outputs(model: nn.Module, inputs: Nested, doubled: bool = False) -> Nested:
    with preserved(model), torch.no_grad():
        return nested.cloned(clipping.outputs_of(model, nested.cloned(inputs), doubled))


def _squeezes(model: nn.Module, one_record: Nested, batch_outputs: Nested) -> bool:
    """Tell whether a batch of one loses its dimension, or fails where a larger one does not."""
    if nested.row_count(batch_outputs) != DUMMY_ROWS:
        return False  # a doubled record's outputs could not be told apart
    try:
        pairs = zip(*map(nested.tensors, (_outputs(model, one_record), batch_outputs)), strict=True)
        return any(alone.ndim < together.ndim for alone, together in pairs)
    except Exception:
        return True


def _loose_tolerance(model: nn.Module) -> float:
    return max(2 * TOLERANCE, 16 * nested.precision([*model.parameters()]))


def _agrees(
    sum_of: Callable[[Batch], Sums | None], records: _Records, expected: Sums, tolerance: float
) -> bool:
    found = None
    with contextlib.suppress(Exception):
        found = sum_of(nested.stacked(records.alone))
    if found is None:
        return False
    # The floor is for gradients that are zero but for rounding, such as a bias before a norm.
    floor = tolerance * TRIAL_CLIP
    expected = {parameter: torch.zeros_like(part) for parameter, part in found.items()} | expected
    return all(
        (part - found.get(parameter, 0)).norm() <= tolerance * (part.norm() + floor)
        for parameter, part in expected.items()
    )


def _class_shares(
    model: nn.Module, loss: Loss, one_record: Nested, targets: Nested, doubled: bool
) -> ClassShares:
    outputs = _outputs(model, one_record, doubled)
    if isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.shape[:1] == (1,):
        return loss_trials.class_shares(loss, outputs, targets)
    return ()


def _randomise(model: nn.Module) -> None:
    """Perturb the weights, since zeros, as in a new head, would hide all layers before them."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and (parameter.requires_grad or not parameter.any()):
            fan_in = parameter.shape[1:].numel() if parameter.ndim > 1 else 16
            parameter.data.add_(torch.randn_like(parameter), alpha=0.5 / max(fan_in, 1) ** 0.5)


def _collated(batches: Batches, count: int) -> tuple[_Records, Tensor | None]:
    """Return records that need no padding to be together, and all targets if they form a table."""
    if count < 1:
        raise ValueError("choose_method needs the number of records that `batches` can load")
    rows = np.unique(np.linspace(0, count - 1, PUBLIC_ROWS).astype(np.int64))
    loaded = {row: batches(np.array([row])) for row in rows}
    by_layout = defaultdict[Hashable, list[int]](list)
    for row, record in loaded.items():
        by_layout[nested.layout(record)].append(row)
    alike = max(by_layout.values(), key=len)
    chosen = np.array(alike)[_spread(len(alike))]
    targets = [target for _, target in loaded.values()]
    are_alike = len(set(map(nested.layout, targets))) == 1
    is_table = are_alike and isinstance(targets[0], Tensor) and targets[0].shape[:1] == (1,)
    found = _Records(batches(chosen), [loaded[row] for row in chosen], again=batches(chosen))
    return found, torch.cat(targets) if is_table else None


def _spread_over(batch: Batch) -> Batch:
    """Return a few records from all over a batch, or made-up ones if it is empty."""
    if (count := nested.row_count(batch)) is None:
        raise RefusedError(
            "its inputs and targets are not tensors with a row for each record; "
            "load them through `batches`"
        )
    return nested.take(batch, _spread(count)) if count else _made_up_like(batch)


def _spread(count: int) -> list[int]:
    return torch.linspace(0, count - 1, DUMMY_ROWS).long().tolist()


def _made_up_like(batch: Batch) -> Batch:
    return nested.mapped(_made_up, batch[0]), nested.mapped(_made_up_targets, batch[1])


def _padded_like(batch: Batch) -> Batch:
    inputs, targets = _made_up_like(batch)
    return nested.mapped(_padded, inputs), targets


def _made_up(inputs: Tensor) -> Tensor:
    """Return a small batch of this shape and type, with nothing of the data in it."""
    shape = (DUMMY_ROWS, *inputs.shape[1:])
    return torch.arange(math.prod(shape)).sin().abs().mul(1.9).reshape(shape).to(inputs)


def _made_up_targets(targets: Tensor) -> Tensor:
    made_up = _made_up(targets)
    return made_up / 2 if targets.is_floating_point() else made_up


def _padded(inputs: Tensor) -> Tensor:
    """Return sequences that end in zeros, in no order of length."""
    inputs = inputs if inputs.is_floating_point() else torch.ones_like(inputs)
    if inputs.ndim > 1:
        for row, share in zip(inputs, (0.5, 0.25, 1, 0.75), strict=True):
            row[max(1, int(share * len(row))) :] = 0
    return inputs
