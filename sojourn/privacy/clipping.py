"""The sum of records' clipped gradients, in one of three ways. From the fastest:

- in a single pass over the batch, which is sound if the model keeps its records apart;
- side by side under `vmap`, where no record can reach another;
- one record at a time, by plain autograd.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from sojourn.privacy import nested, side_by_side, single_pass
from sojourn.privacy.losses import ClassShares, Loss, clip_shares, record_loss
from sojourn.privacy.nested import Batch, Nested
from sojourn.privacy.sample_gradients import Traced
from sojourn.privacy.torch_models import preserved, widened

MAX_GRADIENT_NUMBERS = 2**28  # that records side by side may hold at once: 1 GB
MIN_SIDE_BY_SIDE = 6  # fewer collated records of one shape are faster one at a time

Sums = dict[Tensor, Tensor]  # by parameter, in at least single precision


@dataclass(frozen=True)
class Method:
    """How DP-SGD trains one model with one loss."""

    batched: bool  # or else each record takes a pass of its own
    averaged: bool = True  # the loss is the records' mean, and not their sum
    class_shares: ClassShares = ()
    single_pass: bool = True  # or else a batch's records run side by side
    doubled: bool = False  # a record goes in twice, since the model would squeeze a batch of one
    collated: bool = False  # a record is loaded alone, since others could pad it


IN_BATCHES = Method(batched=True)


def clipped_sum(
    model: nn.Module,
    loss: Loss,
    inputs: Nested,
    targets: Nested,
    clip: float,
    method: Method = IN_BATCHES,
) -> Sums:
    """Sum the records' gradients, each clipped to `clip`, and leave out any that is not finite.

    Each tensor has a row for each record. No record moves the sum by more than `clip`, if the
    method is the one that `choose_method` gave.
    """
    if nested.row_count((inputs, targets)) is None:
        raise ValueError("inputs and targets must have one row per record")
    records = nested.take((inputs, targets), (slice(None), None))
    return Clipper(model, loss, clip, method).together(records)


def clipped_sum_of_records(
    model: nn.Module, loss: Loss, records: Iterable[Batch], clip: float, method: Method
) -> Sums:
    """Compute that sum from batches of one record. Only those of equal shapes run together."""
    clipper, groups = Clipper(model, loss, clip, method), defaultdict[Hashable, list[Batch]](list)
    for record in records:
        groups[nested.layout(record)].append(record)
    sums: Sums = {}
    for alike in groups.values():
        if method.batched and len(alike) >= MIN_SIDE_BY_SIDE:
            add(sums, clipper.together(nested.stacked(alike)))
        else:
            add(sums, clipper.one_by_one(alike))
    return sums


def add(sums: Sums, more: Sums) -> None:
    for parameter, part in more.items():
        sums[parameter] = sums[parameter].add_(part) if parameter in sums else part


def outputs_of(model: nn.Module, inputs: Nested, doubled: bool) -> Nested:
    """Return the model's outputs for a batch of one record."""
    if not doubled:
        return model(inputs)
    outputs = model(nested.mapped(lambda tensor: torch.cat([tensor, tensor]), inputs))
    if nested.row_count(outputs) != 2:
        raise ValueError("the model's output must have one row per sample")
    return nested.take(outputs, slice(1))


def gradients_of(model: nn.Module, value: Tensor) -> Sums:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    pairs = zip(trained, torch.autograd.grad(value, trained, allow_unused=True), strict=True)
    return {p: widened(each.to_dense()) for p, each in pairs if each is not None}


def norm_of(sums: Sums) -> Tensor:
    norms = [torch.linalg.vector_norm(part) for part in sums.values()]
    return torch.stack(norms).norm() if norms else torch.zeros(())


@dataclass(frozen=True)
class Clipper:
    """Sums clipped gradients. Its `records` are batches of one, stacked along a new dimension."""

    model: nn.Module
    loss: Loss
    clip: float
    method: Method

    def together(self, records: Batch) -> Sums:
        if not self.method.batched:
            return self.one_by_one(_unstacked(records))
        sums = self.in_single_pass(records) if self.method.single_pass else None
        return self.side_by_side(records) if sums is None else sums

    def in_single_pass(self, records: Batch) -> Sums | None:
        with preserved(self.model, self.loss):
            batch = nested.mapped(lambda tensor: tensor[:, 0].clone(), records)
            traced = single_pass.trace(self.model, self.loss, *batch)
        return self._weighed(traced, records) if traced else None

    def one_by_one(self, alone: Iterable[Batch]) -> Sums:
        sums: Sums = {}
        for record in alone:
            try:
                gradients, share = self._gradients(record, self.method.doubled)
            except Exception as error:
                try:  # a model that was never tried out may squeeze, too
                    gradients, share = self._gradients(record, doubled=True)
                except Exception:
                    raise error from None
            if (norm := norm_of(gradients)).isfinite():
                weight = self._factors(norm, share, record).squeeze()
                add(sums, {parameter: weight * part for parameter, part in gradients.items()})
        return sums

    def side_by_side(self, records: Batch) -> Sums:
        count = len(nested.tensors(records)[0])
        weights = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        if (chunks := min(count, math.ceil(count * weights / MAX_GRADIENT_NUMBERS))) > 1:
            return self._in_parts(records, torch.arange(count).tensor_split(chunks))
        loss_of = partial(self._loss_of, doubled=self.method.doubled)
        try:
            with preserved(self.model, self.loss):
                traced = side_by_side.trace(self.model, loss_of, nested.cloned(records))
        except side_by_side.Branching as branch:
            taken = branch.taken
        else:
            return self._weighed(traced, records)
        return self._in_parts(records, [taken, ~taken])

    def _in_parts(self, records: Batch, parts: Iterable[Tensor]) -> Sums:
        sums: Sums = {}
        for rows in parts:
            add(sums, self.side_by_side(nested.take(records, rows)))
        return sums

    def _weighed(self, traced: Traced, records: Batch) -> Sums:
        found = [gradients for gradients in traced[0] if gradients.parameter.requires_grad]
        norms = torch.stack([gradients.squared_norms for gradients in found]).sum(dim=0).sqrt()
        if (finite := norms.isfinite()).all():
            weights = self._factors(norms, traced[1], records)
            return {gradients.parameter: gradients.weighted_sum(weights) for gradients in found}
        # A weight of zero would not undo a NaN. The suspects go alone, in case one spoilt the rest.
        sums = self.one_by_one(_unstacked(nested.take(records, ~finite)))
        if finite.any():
            add(sums, self.together(nested.take(records, finite)))
        return sums

    def _factors(self, norms: Tensor, shares: Tensor | float, records: Batch) -> Tensor:
        clips = self.clip * clip_shares(shares, self.method.class_shares, records[1])
        return (clips / (norms + 1e-6)).clamp(max=1)

    def _gradients(self, record: Batch, doubled: bool) -> tuple[Sums, Tensor]:
        with preserved(self.model, self.loss):
            value, share = self._loss_of(nested.cloned(record), doubled)
            return gradients_of(self.model, value), share

    def _loss_of(self, record: Batch, doubled: bool) -> tuple[Tensor, Tensor]:
        return record_loss(self.loss, outputs_of(self.model, record[0], doubled), record[1])


def _unstacked(records: Batch) -> list[Batch]:
    return [nested.take(records, row) for row in range(len(nested.tensors(records)[0]))]
