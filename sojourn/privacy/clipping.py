"""The sum of a batch's clipped per-sample gradients, in a single backward pass.

The loss is split into one term for each record. Each layer's per-sample gradients then follow from
its input and from `back`, the gradient of its output. Where it is cheaper, only their norms and one
weighted sum are computed ("ghost clipping").
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.nn.grad import conv2d_weight
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from sojourn.privacy.torch_models import is_fixed_norm, preserved, widened

FEW_CHANNELS = 4  # below this, copying the input's patches beats a grouped convolution
SIMD_WIDTH = 16  # narrower groups are faster channels-last, and wider ones channels-first
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

Loss = Callable[[Tensor, Tensor], Tensor]
Sums = dict[Tensor, Tensor]  # by parameter, in at least single precision
ClassShares = tuple[float, ...]  # of the clip, for each class; empty if none were measured


@dataclass(frozen=True)
class SampleGradients:
    """One parameter's per-sample gradients, as far as clipping needs them."""

    parameter: Tensor
    squared_norms: Tensor
    weighted_sum: Callable[[Tensor], Tensor]


_Traced = tuple[list[SampleGradients], Tensor | float]  # with each sample's share of the clip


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


def _shares(found: Tensor | float, measured: ClassShares, targets: Tensor) -> Tensor | float:
    """Return each record's share of the clip, which is at most 1 and depends on no other record."""
    if not measured:
        return found
    labels = class_labels(targets, len(measured))
    by_class = torch.tensor(measured, device=targets.device).clamp(0, 1)
    return torch.where(labels >= 0, by_class[labels], found)


def record_loss(loss: Loss, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss of a batch of one record, and the share of the clip that it may use."""
    with PublicMean() as mode:
        value = loss(outputs, targets)
    if not mode.shares:
        return value, torch.ones((), device=outputs.device)
    return value, torch.stack(mode.shares).amax().clamp(0, 1)


def _batch_loss(loss: Loss, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | float]:
    """Return the sum of the records' own losses, and each record's share of the clip."""
    if outputs.shape[:1] != targets.shape[:1]:
        raise ValueError("the model's output must have one row per sample")
    if loss is functional.cross_entropy and targets.ndim == 1:
        return functional.cross_entropy(outputs, targets, reduction="sum"), 1.0
    values, shares = torch.vmap(lambda *record: record_loss(loss, *record))(
        outputs[:, None], targets[:, None]
    )
    return values.sum(), shares


def clipped_sum(
    model: nn.Module,
    loss: Loss,
    inputs: Tensor,
    targets: Tensor,
    clip: float,
    class_shares: ClassShares = (),
) -> Sums:
    """Sum the records' gradients, each clipped to `clip`, and leave out any that is not finite.

    No record moves the sum by more than `clip`, if `choose_method` lets the model run in batches.
    """
    with preserved(model, loss):
        traced = _single_pass(model, loss, inputs.clone(), targets.clone())
    if traced is None:
        with preserved(model, loss):
            traced = _by_opacus(model, loss, inputs.clone(), targets.clone())
    found, shares = traced
    found = [gradients for gradients in found if gradients.parameter.requires_grad]
    norms = torch.stack([gradients.squared_norms for gradients in found]).sum(dim=0).sqrt()
    if (finite := norms.isfinite()).all():
        weights = _clip_factors(norms, clip * _shares(shares, class_shares, targets))
        return {gradients.parameter: gradients.weighted_sum(weights) for gradients in found}
    # A weight of zero would not undo a NaN. The suspects go alone, in case one spoilt the others.
    sums = clipped_sum_one_by_one(
        model, loss, inputs[~finite], targets[~finite], clip, class_shares
    )
    if finite.any():
        add(sums, clipped_sum(model, loss, inputs[finite], targets[finite], clip, class_shares))
    return sums


def clipped_sum_one_by_one(
    model: nn.Module,
    loss: Loss,
    inputs: Tensor,
    targets: Tensor,
    clip: float,
    class_shares: ClassShares = (),
) -> Sums:
    """Compute that sum by plain autograd. No pass sees two records, so any model is bounded."""
    sums: Sums = {}
    for record in zip(inputs[:, None], targets[:, None], strict=True):
        try:
            gradients, share = _record_gradients(model, loss, *record, copies=1)
        except Exception:  # a `squeeze()` in the model may drop the dimension of a batch of one
            gradients, share = _record_gradients(model, loss, *record, copies=2)
        norms = [torch.linalg.vector_norm(gradient) for gradient in gradients.values()]
        if norms and (norm := torch.stack(norms).norm()).isfinite():
            weight = _clip_factors(norm, clip * _shares(share, class_shares, record[1])).squeeze()
            add(sums, {parameter: weight * part for parameter, part in gradients.items()})
    return sums


def add(sums: Sums, more: Sums) -> None:
    for parameter, part in more.items():
        sums[parameter] = sums[parameter].add_(part) if parameter in sums else part


def _clip_factors(norms: Tensor, clip: Tensor | float) -> Tensor:
    return (clip / (norms + 1e-6)).clamp(max=1)


def _record_gradients(
    model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor, copies: int
) -> tuple[Sums, Tensor]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with preserved(model, loss):
        outputs = model(torch.cat([inputs] * copies))
        if len(outputs) != copies:
            raise ValueError("the model's output must have one row per sample")
        value, share = record_loss(loss, outputs[:1], targets.clone())
        gradients = torch.autograd.grad(value, trained, allow_unused=True)
    pairs = zip(trained, gradients, strict=True)
    return {p: widened(each.to_dense()) for p, each in pairs if each is not None}, share


def _single_pass(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> _Traced | None:
    """Return None if the model shares weights, or has a layer with no per-sample formula."""
    trained = {
        layer: own
        for layer in model.modules()
        if (own := [p for p in layer.parameters(recurse=False) if p.requires_grad])
    }
    parameters = [parameter for own in trained.values() for parameter in own]
    unsupported = set(map(type, trained)) - {*GradSampleModule.GRAD_SAMPLERS, *BATCH_NORMS}
    if unsupported or len(set(parameters)) < len(parameters):
        return None
    calls: list[tuple[nn.Module, Any, GradientEdge]] = []

    def record(layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        calls.append((layer, [each.detach() for each in inputs], get_gradient_edge(output)))
        # An in-place operation on a view would route the gradient around the edge.
        return output.clone() if output._is_view() else output

    with contextlib.ExitStack() as hooks:
        for layer in trained:
            hooks.enter_context(layer.register_forward_hook(record))
        total, shares = _batch_loss(loss, model(inputs), targets)
    if len({layer for layer, _, _ in calls}) < len(calls):
        return None
    # Asked for the outputs' gradients alone, autograd skips those of the weights.
    backs = torch.autograd.grad(total, [edge for _, _, edge in calls], allow_unused=True)
    found = []
    with torch.no_grad():
        for (layer, layer_inputs, _), back in zip(calls, backs, strict=True):
            if back is None:
                continue
            if len(back) != len(inputs):
                raise ValueError(f"{layer} must be called with one row per sample")
            found += _layer_gradients(layer, layer_inputs, back)
    return found, shares


def _by_opacus(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> _Traced:
    wrapped = GradSampleModule(model, loss_reduction="sum", strict=False)
    hooks = [layer.register_forward_pre_hook(_prepare_for_opacus) for layer in model.modules()]
    try:
        total, shares = _batch_loss(loss, wrapped(inputs), targets)
        total.backward()
        samples = {p: getattr(p, "grad_sample", None) for p in model.parameters()}
        if any(each is not None and len(each) != len(inputs) for each in samples.values()):
            raise ValueError("every layer must be called with one row per sample")
        found = [_explicit(p, each) for p, each in samples.items() if each is not None]
        return found, shares
    finally:
        for hook in hooks:
            hook.remove()
        model.zero_grad()
        wrapped.to_standard_module()


def _prepare_for_opacus(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Tensor] | None:
    if any(isinstance(each, PackedSequence) for each in inputs):
        raise ValueError("packing reorders the samples, so their gradients cannot be told apart")
    # Opacus misreads channels-last strides.
    return (inputs[0].contiguous(),) if isinstance(layer, nn.Conv2d) else None


def _explicit(parameter: Tensor, gradients: Tensor) -> SampleGradients:
    rows = widened(gradients).reshape(len(gradients), -1)
    return SampleGradients(
        parameter,
        _squared_norms(rows),
        lambda weights: (weights.to(rows) @ rows).view(parameter.shape),
    )


def _layer_gradients(layer: nn.Module, inputs: list[Tensor], back: Tensor) -> list[SampleGradients]:
    inputs, back = [widened(each) for each in inputs], widened(back)
    if type(layer) is nn.Linear:
        return _linear(layer, inputs[0], back)
    if type(layer) is nn.Conv2d and _is_plain(layer):
        return _convolution(layer, inputs[0], back)
    if type(layer) is nn.GroupNorm:
        normalised = functional.group_norm(inputs[0], layer.num_groups, eps=layer.eps)
        return _scale_and_shift(layer, normalised, back)
    if is_fixed_norm(layer):
        return _fixed_norm(layer, inputs[0], back)
    inputs = [each.contiguous() for each in inputs]  # Opacus misreads channels-last strides
    by_opacus = GradSampleModule.GRAD_SAMPLERS[type(layer)](layer, inputs, back)
    return [_explicit(parameter, gradients) for parameter, gradients in by_opacus.items()]


def _linear(layer: nn.Linear, inputs: Tensor, back: Tensor) -> list[SampleGradients]:
    inputs, back = (part.reshape(len(part), -1, part.shape[-1]) for part in (inputs, back))

    def weighted_sum(weights: Tensor) -> Tensor:
        return (back * weights.to(back)[:, None, None]).flatten(0, 1).T @ inputs.flatten(0, 1)

    if _norms_are_cheaper(back.shape[1], layer.weight):
        weight = SampleGradients(layer.weight, _outer_squared_norms(inputs, back), weighted_sum)
    else:
        weight = _explicit(layer.weight, back.mT @ inputs)
    return [weight] if layer.bias is None else [weight, _explicit(layer.bias, back.sum(dim=1))]


def _convolution(layer: nn.Conv2d, inputs: Tensor, back: Tensor) -> list[SampleGradients]:
    samples, shape = len(inputs), layer.weight.shape
    geometry = (layer.stride, layer.padding)

    def weighted_sum(weights: Tensor) -> Tensor:
        scaled = back * weights.to(back)[:, None, None, None]
        return conv2d_weight(inputs, shape, scaled, *geometry)  # type: ignore[no-any-return]

    if _norms_are_cheaper(math.prod(back.shape[2:]), layer.weight):
        norms = _outer_squared_norms(_patches(layer, inputs).mT, back.flatten(2).mT)
        weight = SampleGradients(layer.weight, norms, weighted_sum)
    elif layer.in_channels < FEW_CHANNELS:
        weight = _explicit(layer.weight, back.flatten(2) @ _patches(layer, inputs).mT)
    else:
        # The samples become the groups of one convolution.
        narrow = layer.in_channels < SIMD_WIDTH
        inputs, grouped = (_side_by_side(part, narrow) for part in (inputs, back))
        stacked = (samples * shape[0], *shape[1:])
        gradients = conv2d_weight(inputs, stacked, grouped, *geometry, groups=samples)
        weight = _explicit(layer.weight, gradients.reshape(samples, *shape))
    return [weight] if layer.bias is None else [weight, _explicit(layer.bias, _spatial_sum(back))]


def _fixed_norm(layer: Any, inputs: Tensor, back: Tensor) -> list[SampleGradients]:
    mean, variance = layer.running_mean.to(inputs), layer.running_var.to(inputs)
    normalised = functional.batch_norm(inputs, mean, variance, eps=layer.eps)
    return _scale_and_shift(layer, normalised, back)


def _scale_and_shift(layer: Any, normalised: Tensor, back: Tensor) -> list[SampleGradients]:
    scale = _explicit(layer.weight, _spatial_sum(normalised.mul_(back)))
    return [scale] if layer.bias is None else [scale, _explicit(layer.bias, _spatial_sum(back))]


def _side_by_side(images: Tensor, channels_last: bool) -> Tensor:
    """Arrange all samples' channels as those of a single image."""
    if not channels_last:
        return images.reshape(1, -1, *images.shape[2:])
    return images.permute(2, 3, 0, 1).reshape(1, *images.shape[2:], -1).permute(0, 3, 1, 2)


def _is_plain(layer: nn.Conv2d) -> bool:
    padded_with_zeros = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return padded_with_zeros and layer.groups == 1 and layer.dilation == (1, 1)


def _patches(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    """Return (samples, channels × kernel, positions) as `unfold` does, but in a single copy."""
    rows, columns = (int(padding) for padding in layer.padding)
    padded = functional.pad(inputs, (columns, columns, rows, rows)).contiguous()
    for axis in (0, 1):
        padded = padded.unfold(2 + axis, layer.kernel_size[axis], layer.stride[axis])
    return padded.permute(0, 1, 4, 5, 2, 3).flatten(1, 3).flatten(2)


def _norms_are_cheaper(positions: int, weight: Tensor) -> bool:
    """Tell whether Gram matrices, which grow as positions², cost less than the gradients."""
    outputs, inputs = len(weight), weight[0].numel()
    return positions == 1 or 2 * positions * (inputs + outputs) < inputs * outputs


def _outer_squared_norms(inputs: Tensor, back: Tensor) -> Tensor:
    """Return each sample's ‖Σ back ⊗ input‖², summed over dimension 1, without forming the sum."""
    if inputs.shape[1] == 1:
        return _squared_norms(inputs[:, 0]) * _squared_norms(back[:, 0])
    products = (inputs @ inputs.mT) * (back @ back.mT)
    # Terms may cancel, and a norm must never come out too small: allow for their rounding.
    slack = 4 * torch.finfo(products.dtype).eps * products.abs().sum(dim=(1, 2))
    return products.sum(dim=(1, 2)).clamp(min=0) + slack


def _squared_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).square()  # type: ignore[no-any-return]


def _spatial_sum(values: Tensor) -> Tensor:
    return values.reshape(*values.shape[:2], -1).sum(dim=2)
