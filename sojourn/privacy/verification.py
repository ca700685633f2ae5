"""Choosing a sound way to clip a model's gradients, on data that is public or made up."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from sojourn.errors import RefusedError
from sojourn.privacy import clipping, torch_models
from sojourn.privacy.clipping import ClassShares, Loss, Sums, clipped_sum, clipped_sum_one_by_one
from sojourn.privacy.torch_models import frozen_layers, preserved, seeded, start_training, widened

TRIAL_CLIP = 1e-4  # so small that every record is clipped, and a wrong norm shows
TOLERANCE = 1e-2  # of a parameter's gradient; rounding can tip a ReLU over
DUMMY_ROWS = 4
OUTLIER_SCALE = 1e4
MAX_TRIAL_CLASSES = 64
PUBLIC_ROWS = 256  # enough to tell class labels from the targets of a regression
MAX_WEIGHED_CLASSES = 1000
CONFIDENCES = (0.2, 0.5, 0.8)  # made-up outputs for a record's own class

aten = torch.ops.aten


@dataclass(frozen=True)
class Method:
    """How DP-SGD trains one model with one loss."""

    batched: bool  # or else each record takes a pass of its own, which is always sound
    averaged: bool = True  # the loss is the records' mean, and not their sum
    class_shares: ClassShares = ()


class _WithoutNoise(TorchDispatchMode):
    """A mode in which dropout keeps everything and Gaussian noise is constant."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = func.overloadpacket, kwargs or {}
        if kind is aten.native_dropout:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if kind in (aten.bernoulli_, aten.normal_):
            return args[0].fill_(1)
        if kind in (aten.bernoulli, aten.randn_like):
            return torch.ones_like(args[0])
        return func(*args, **kwargs)


def choose_method(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> Method:
    """Compare the batched clipped sum with autograd on one record at a time, at random weights.

    The model is put in train mode, and is otherwise left as it was. `inputs` and `targets` are a
    few public records, or an empty batch that gives only their shapes and types.
    Raises RefusedError if the model or the loss mixes the records of a batch.
    """
    start_training(model, frozen_layers(model))
    torch_models.check(model)
    public_targets = targets
    if not len(inputs):
        inputs, targets = _made_up(inputs), _made_up_targets(targets)
    rows = torch.linspace(0, len(inputs) - 1, DUMMY_ROWS).long()
    inputs, targets = inputs[rows], targets[rows]
    padded = _padded(_made_up(inputs)), _made_up_targets(targets)
    with preserved(model, loss), seeded(inputs.device):
        _randomise(model)
        trials = [_trial(model, loss, inputs, targets)]
        try:
            trials.append(_trial(model, loss, *padded))
        except RefusedError:
            raise
        except Exception:  # not every model can take such records
            pass
        with torch.no_grad():
            outputs = model(inputs.clone())
        class_shares = _class_shares(loss, outputs, public_targets)
    methods = [method for method in trials if method]
    return Method(
        batched=bool(methods) and all(method.batched for method in methods),
        averaged=all(method.averaged for method in methods),
        class_shares=class_shares,
    )


def _trial(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> Method | None:
    """Return the method that suits these records, or None if they have no finite gradient."""
    with _WithoutNoise():
        with preserved(model), torch.no_grad():
            outputs = model(inputs.clone())
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != inputs.shape[:1]:
            raise RefusedError("its model's output is not one tensor with a row for each sample")
        with seeded(inputs.device) as has_drawn:
            expected = clipped_sum_one_by_one(model, loss, inputs, targets, TRIAL_CLIP)
            batched = not has_drawn()  # chance may take a branch that no trial sees
        if mixes_samples(model, inputs):
            raise RefusedError("in its model, one sample's output depends on the others")
        averaged = _is_averaged(loss, outputs, targets)
        if not any(gradient.any() for gradient in expected.values()):
            return None
        try:
            if batched:
                batched = _agree(clipped_sum(model, loss, inputs, targets, TRIAL_CLIP), expected)
        except Exception:
            batched = False
        batched = batched and not mixes_samples(model, inputs, OUTLIER_SCALE)
    return Method(batched, averaged)


def _agree(found: Sums, expected: Sums) -> bool:
    # The floor is for gradients that are zero but for rounding, such as a bias before a norm.
    floor = TOLERANCE * TRIAL_CLIP
    expected = {parameter: torch.zeros_like(part) for parameter, part in found.items()} | expected
    return all(
        (part - found.get(parameter, 0)).norm() <= TOLERANCE * (part.norm() + floor)
        for parameter, part in expected.items()
    )


def mixes_samples(model: nn.Module, inputs: Tensor, scale: float = 3.0) -> bool:
    """Tell whether one sample's output depends on the others, which clipping cannot bound.

    The others are replaced by copies of it, and by themselves times `scale` and `-scale`.
    """
    row = 1  # not the first, which a running sum over the batch leaves alone

    def output(others: Tensor) -> Tensor:
        batch = torch.cat([others[:row], inputs[row, None], others[row + 1 :]])
        with preserved(model), seeded(inputs.device), torch.no_grad():
            return model(batch)[row].clone()  # type: ignore[no-any-return]

    usual = output(inputs)
    precision = torch.finfo(usual.dtype).eps
    usual = widened(usual).nan_to_num(0, 0, 0)
    changes = [inputs[row].expand_as(inputs)]
    changes += [inputs * scale, inputs * -scale] if inputs.is_floating_point() else [inputs * 0]
    for others in changes:
        try:
            difference = widened(output(others)).nan_to_num(0, 0, 0) - usual
        except Exception:  # not every model can take such records
            continue
        if difference.norm() > max(1e-4, 4 * precision) * usual.norm() + 1e-6:
            return True
    return False


def _is_averaged(loss: Loss, outputs: Tensor, targets: Tensor) -> bool:
    """Tell a mean of the records' own losses from their sum, and refuse any other loss."""
    if outputs.ndim == 2 and targets.ndim == 1 and not targets.is_floating_point():
        # Every class takes part, since each may have a weight of its own.
        classes = torch.arange(min(outputs.shape[1], MAX_TRIAL_CLASSES)).to(targets)
        targets = torch.cat([targets, classes])
        outputs = outputs[torch.arange(len(targets)) % len(outputs)]

    def slope(rows: slice) -> Tensor:
        return _slope(loss, outputs[rows], targets[rows])[0]

    apart = torch.cat([slope(slice(row, row + 1)) for row in range(len(targets))])
    together = slope(slice(None))
    finite = apart.isfinite() & together.isfinite()
    apart, together = apart[finite], together[finite]
    allowed = max(1e-3, 4 * torch.finfo(outputs.dtype).eps) * apart.norm()
    for averaged, factor in ((True, len(targets)), (False, 1)):
        if (factor * together - apart).norm() <= allowed:
            return averaged
    raise RefusedError(
        "its loss of a batch is neither the mean nor the sum of each record's own loss, "
        "so it cannot be clipped record by record"
    )


def _slope(loss: Loss, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss's gradient in the outputs, and the share of the clip that it states."""
    leaf = outputs.detach().requires_grad_()
    with preserved(loss):
        value, share = clipping.record_loss(loss, leaf.clone(), targets.clone())
        return widened(torch.autograd.grad(value, leaf, materialize_grads=True)[0]), share


def _class_shares(loss: Loss, outputs: Tensor, targets: Tensor) -> ClassShares:
    """Measure the loss's weight for each class, over the largest, on made-up outputs.

    A weight is a factor by which one class's gradient exceeds another's whenever the outputs
    are equally right for both. The result is empty if the targets are no class labels, if there
    are no such factors, or if they add nothing to the weights that `PublicMean` finds.
    """
    width, target_width = outputs[0].numel(), math.prod(targets.shape[1:])
    classes = max(width, 2)
    if loss is nn.functional.cross_entropy or classes > MAX_WEIGHED_CLASSES:
        return ()
    if target_width not in (1, width) or (clipping.class_labels(targets, classes) < 0).any():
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
                is_known = torch.allclose(measured, stated, rtol=max(TOLERANCE, rounding))
                return () if is_known else tuple(measured.tolist())
    return ()


def _relative_slopes(loss: Loss, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's slope over the steepest, by set of outputs, and its stated share."""
    found = [_slope(loss, *record) for each in outputs for record in zip(each, labels, strict=True)]
    norms = torch.stack([slope.norm().float() for slope, _ in found]).view(len(outputs), -1)
    stated = torch.stack([share.float() for _, share in found[: len(labels)]])
    return norms / norms.amax(dim=1, keepdim=True), stated


def _randomise(model: nn.Module) -> None:
    """Perturb the weights, since zeros, as in a new head, would hide all layers before them."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and (parameter.requires_grad or not parameter.any()):
            fan_in = parameter.shape[1:].numel() if parameter.ndim > 1 else 16
            parameter.data.add_(torch.randn_like(parameter), alpha=0.5 / max(fan_in, 1) ** 0.5)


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
