"""A batch's loss as one term for each record, which is what DP-SGD clips."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sojourn.privacy.precision import widened

Loss = Callable[[Tensor, Tensor], Tensor]


class PublicMean(TorchFunctionMode):
    """Makes cross-entropy divide by a public number, wherever in a loss it is called.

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
        if legacy or reduction == "none" or targets.is_floating_point():
            return func(*args, **kwargs)
        usual_weight: Tensor | float = 1.0
        if weight is not None:
            wide = widened(weight.detach())
            usual_weight = (wide > 0).sum() / torch.where(wide > 0, 1 / wide, 0).sum()
            if targets.numel() == 1:  # among several targets, clipping keeps the proportions
                own = wide.gather(0, targets.reshape(1).long().clamp(0, len(wide) - 1))[0]
                self.shares.append(torch.where(own > 0, own / wide.max(), 1))
        terms = widened(func(outputs, targets, **kwargs | {"reduction": "none"}))
        return terms.sum() if reduction == "sum" else terms.mean() / usual_weight


def of_record(loss: Loss, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss of a batch of one record, and the share of the clip that it may use."""
    with PublicMean() as mode:
        value = loss(outputs, targets)
    if not mode.shares:
        return value, torch.ones((), device=outputs.device)
    return value, torch.stack(mode.shares).amax().clamp(0, 1)


def of_records(loss: Loss, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | float]:
    """Return the sum of the records' own losses, and each record's share of the clip."""
    if outputs.shape[:1] != targets.shape[:1]:
        raise ValueError("the model's output must have one row per sample")
    if loss is functional.cross_entropy and targets.ndim == 1:
        return functional.cross_entropy(outputs, targets, reduction="sum"), 1.0
    values, shares = torch.vmap(lambda *record: of_record(loss, *record))(
        outputs[:, None], targets[:, None]
    )
    return values.sum(), shares
