"""What a loss does with the records of a batch, found by trying it out."""

import contextlib
import math

import torch
from torch import Tensor, nn

from sojourn.errors import RefusedError
from sojourn.privacy import nested
from sojourn.privacy.losses import ClassShares, Loss, class_labels, record_loss
from sojourn.privacy.nested import Nested
from sojourn.privacy.torch_models import preserved, widened

MAX_TRIAL_CLASSES = 64
MAX_WEIGHED_CLASSES = 1000
CONFIDENCES = (0.2, 0.5, 0.8)  # made-up outputs for a record's own class
EQUAL_WEIGHTS = 1e-2  # classes' weights that differ by less count as the same


def is_averaged(loss: Loss, outputs: Nested, targets: Nested) -> bool:
    """Tell a mean of the records' own losses from their sum, and refuse any other loss.

    Outputs and targets must have a row for each record.
    """
    count = len(nested.tensors(targets)[0])
    if isinstance(outputs, Tensor) and outputs.ndim == 2 and _are_labels(targets):
        # Every class takes part, since each may have a weight of its own.
        classes = torch.arange(min(outputs.shape[1], MAX_TRIAL_CLASSES)).to(targets)
        targets, count = torch.cat([targets, classes]), count + len(classes)
        outputs = outputs[torch.arange(count) % len(outputs)]
    together = _slope(loss, outputs, targets)[0]
    apart = [_slope(loss, outputs, targets, slice(row, row + 1))[0] for row in range(count)]
    tolerance = max(1e-3, 4 * nested.precision(outputs))
    return is_mean_of(together, torch.stack(apart), tolerance, nested.take(targets, slice(1)))


def is_mean_of(together: Tensor, apart: Tensor, tolerance: float, target: Nested) -> bool:
    """Tell that from a batch's gradient, its records' own in rows, and one record's target."""
    finite = together.isfinite() & apart.isfinite().all(dim=0)
    together, apart = together[finite], apart[:, finite]
    total = apart.sum(dim=0)
    for averaged, factor in ((True, len(apart)), (False, 1)):
        if (factor * together - total).norm() <= tolerance * total.norm():
            return averaged
    if _has_many_terms(target):  # a mean over unmasked terms weighs records by their number
        gram, products = (apart @ apart.T).double(), (apart @ together).double()
        weights = (torch.linalg.pinv(gram, rtol=1e-6) @ products).to(apart)
        fits = (weights @ apart - together).norm() <= tolerance * together.norm()
        if fits and abs(weights.sum() - 1) <= tolerance:
            return True
    raise RefusedError(
        "its loss of a batch is neither the mean nor the sum of each record's own loss, so it "
        "cannot be clipped record by record; take any root or ratio within each record"
    )


def _are_labels(targets: Nested) -> bool:
    return isinstance(targets, Tensor) and targets.ndim == 1 and not targets.is_floating_point()


def _has_many_terms(target: Nested) -> bool:
    """A single label has not, even if one-hot: a weighted mean of those is of class weights."""
    if (
        isinstance(target, Tensor)
        and target.ndim == 2
        and class_labels(target, target.numel())[0] >= 0
    ):
        return False
    return any(tensor.numel() > 1 for tensor in nested.tensors(target))


def _slope(
    loss: Loss, outputs: Nested, targets: Nested, rows: slice = slice(None)
) -> tuple[Tensor, Tensor]:
    """Return some rows' gradient in all the outputs, flat, and the share of the clip they state."""
    leaves = nested.mapped(lambda t: t.detach().requires_grad_(t.is_floating_point()), outputs)
    floats = [leaf for leaf in nested.tensors(leaves) if leaf.requires_grad]
    with preserved(loss):
        value, share = record_loss(loss, *nested.cloned(nested.take((leaves, targets), rows)))
        slopes = torch.autograd.grad(value, floats, materialize_grads=True)
    return torch.cat([widened(slope).flatten() for slope in slopes]), share


def class_shares(loss: Loss, outputs: Tensor, targets: Tensor) -> ClassShares:
    """Measure the loss's weight for each class, over the largest, on made-up outputs.

    A weight is a factor by which one class's gradient exceeds another's whenever the outputs
    are equally right for both. The result is empty if the targets are no class labels, if there
    are no such factors, or if they add nothing to the weights that `PublicMean` finds.
    """
    width, target_width = outputs[0].numel(), math.prod(targets.shape[1:])
    classes = max(width, 2)
    if loss is nn.functional.cross_entropy or classes > MAX_WEIGHED_CLASSES:
        return ()
    if target_width not in (1, width) or (class_labels(targets, classes) < 0).any():
        return ()
    own = torch.eye(classes)
    labels = torch.arange(classes) if target_width == 1 else own
    labels = labels.to(targets).reshape(classes, 1, *targets.shape[1:])
    right = torch.tensor(CONFIDENCES)[:, None, None]
    if width > 1:  # these serve as logits and as probabilities
        candidates = [own * right + (1 - own) * (1 - right) / (classes - 1)]
    else:  # a single output is a logit, or else a probability
        candidates = [torch.cat([wrong, right], dim=1) for wrong in (-right, 1 - right)]
    rounding = max(1e-3, 4 * torch.finfo(outputs.dtype).eps)
    for candidate in candidates:
        made_up = candidate.to(outputs).reshape(len(right), classes, 1, *outputs.shape[1:])
        with contextlib.suppress(Exception):  # not every loss can take such outputs
            shares, stated = _relative_slopes(loss, made_up, labels)
            if torch.allclose(shares, shares[0], rtol=rounding):
                measured = torch.where(shares[0] > 0, shares[0], 1)
                is_known = torch.allclose(measured, stated, rtol=max(EQUAL_WEIGHTS, rounding))
                return () if is_known else tuple(measured.tolist())
    return ()


def _relative_slopes(loss: Loss, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's slope over the steepest, by set of outputs, and its stated share."""
    found = [_slope(loss, *record) for each in outputs for record in zip(each, labels, strict=True)]
    norms = torch.stack([slope.norm().float() for slope, _ in found]).view(len(outputs), -1)
    stated = torch.stack([share.float() for _, share in found[: len(labels)]])
    return norms / norms.amax(dim=1, keepdim=True), stated
