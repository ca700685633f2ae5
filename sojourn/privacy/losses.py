"""A loss as each record's own, and the share of the clip that its class's weight gives it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sojourn.privacy.nested import Nested
from sojourn.privacy.torch_models import widened

Loss = Callable[[Any, Any], Tensor]
ClassShares = tuple[float, ...]  # of the clip, for each class; empty if none were measured


class PublicMean(TorchFunctionMode):
    """A mode in which cross-entropy divides by a public number, wherever in a loss it is called.

    torch divides by the total weight of the targets that are not ignored. That couples the
    records of a batch, and on a single record it cancels the class weight. We divide by the number
    of targets times the harmonic mean of the weights. That is the total's expected value when the
    weights are inverse to the classes' frequencies, as they usually are.

    Clipping would level the classes again, so a record may only use the share of the clip that its
    class's weight has of the largest. `shares` collects these.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shares: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in (functional.cross_entropy, functional.nll_loss):
            return func(*args, **kwargs)
        (outputs, targets), weight, reduction = args, kwargs["weight"], kwargs["reduction"]
        legacy = kwargs["size_average"] is not None or kwargs["reduce"] is not None
        if legacy or reduction == "none":
            return func(*args, **kwargs)
        if targets.is_floating_point():  # of probabilities, torch's own mean is public already
            if weight is not None and targets.numel() == len(weight):
                wide = widened(weight.detach())
                self._add_share((targets.flatten() * wide).sum(), wide)
            return func(*args, **kwargs)
        usual_weight: Tensor | float = 1.0
        if weight is not None:
            wide = widened(weight.detach())
            usual_weight = (wide > 0).sum() / torch.where(wide > 0, 1 / wide, 0).sum()
            if targets.numel() == 1:  # among several targets, clipping keeps the proportions
                own = wide.gather(0, targets.reshape(1).long().clamp(0, len(wide) - 1))[0]
                self._add_share(own, wide)
        terms = widened(func(outputs, targets, **kwargs | {"reduction": "none"}))
        return terms.sum() if reduction == "sum" else terms.mean() / usual_weight

    def _add_share(self, own: Tensor, weights: Tensor) -> None:
        self.shares.append(torch.where(own > 0, own / weights.max(), 1))


def class_labels(targets: Tensor, classes: int) -> Tensor:
    """Return each record's class, or -1 if its target is neither a class's number nor one-hot."""
    rows = widened(targets).reshape(len(targets), math.prod(targets.shape[1:]))
    if rows.shape[1] == 1:
        labels = rows[:, 0].long()
        is_label = labels == rows[:, 0]
    else:
        labels = (rows == 1).long().argmax(dim=1)
        is_label = (rows == functional.one_hot(labels, rows.shape[1])).all(dim=1)
    return torch.where(is_label & (labels >= 0) & (labels < classes), labels, -1)


def clip_shares(found: Tensor | float, measured: ClassShares, targets: Nested) -> Tensor | float:
    """Return each record's share of the clip, which is at most 1 and depends on no other record."""
    if not measured:
        return found
    labels = class_labels(targets, len(measured))
    by_class = torch.tensor(measured, device=targets.device).clamp(0, 1)
    return torch.where(labels >= 0, by_class[labels], found)


def record_loss(loss: Loss, outputs: Nested, targets: Nested) -> tuple[Tensor, Tensor]:
    """Return the loss of a batch of one record, and the share of the clip that it may use."""
    with PublicMean() as mode:
        value = loss(outputs, targets)
    if not mode.shares:
        return value, torch.ones((), device=value.device)
    return value, torch.stack(mode.shares).amax().clamp(0, 1)
