"""The sum of a batch's clipped per-sample gradients, in a single backward pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.utils.rnn import PackedSequence

from sojourn.privacy import layer_gradients, losses
from sojourn.privacy.layer_gradients import SampleGradients
from sojourn.privacy.losses import Loss
from sojourn.privacy.precision import widened
from sojourn.privacy.snapshot import preserved

Sums = dict[Tensor, Tensor]  # by parameter, in at least single precision
_Found = tuple[list[SampleGradients], Tensor | float]  # with each sample's share of the clip


def clipped_sum(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor, clip: float) -> Sums:
    """No record moves the result by more than `clip`. One that is not finite is left out.

    That holds for a model that `verification.choose_method` lets run in batches.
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
        weights = _shrinkage(norms, clip * shares)
        return {gradients.parameter: gradients.weighted_sum(weights) for gradients in found}
    # A weight of zero would not undo a NaN. The suspects go alone, in case one spoilt the others.
    sums = clipped_sum_one_by_one(model, loss, inputs[~finite], targets[~finite], clip)
    if finite.any():
        add(sums, clipped_sum(model, loss, inputs[finite], targets[finite], clip))
    return sums


def clipped_sum_one_by_one(
    model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor, clip: float
) -> Sums:
    """The same by plain autograd. No pass sees two records, so the bound holds for any model."""
    sums: Sums = {}
    for record in zip(inputs[:, None], targets[:, None], strict=True):
        try:
            gradients, share = _of_record(model, loss, *record, copies=1)
        except Exception:  # a `squeeze()` in the model may drop the dimension of a batch of one
            gradients, share = _of_record(model, loss, *record, copies=2)
        norms = [torch.linalg.vector_norm(gradient) for gradient in gradients.values()]
        if norms and (norm := torch.stack(norms).norm()).isfinite():
            weight = _shrinkage(norm, clip * share)
            add(sums, {parameter: weight * part for parameter, part in gradients.items()})
    return sums


def add(sums: Sums, more: Sums) -> None:
    for parameter, part in more.items():
        sums[parameter] = sums[parameter].add_(part) if parameter in sums else part


def _shrinkage(norms: Tensor, clip: Tensor | float) -> Tensor:
    return (clip / (norms + 1e-6)).clamp(max=1)


def _of_record(
    model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor, copies: int
) -> tuple[Sums, Tensor]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with preserved(model, loss):
        outputs = model(torch.cat([inputs] * copies))
        if len(outputs) != copies:
            raise ValueError("the model's output must have one row per sample")
        value, share = losses.of_record(loss, outputs[:1], targets.clone())
        gradients = torch.autograd.grad(value, trained, allow_unused=True)
    pairs = zip(trained, gradients, strict=True)
    return {p: widened(each.to_dense()) for p, each in pairs if each is not None}, share


def _single_pass(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> _Found | None:
    """None for a model with shared weights, or with layers that have no rule of their own."""
    trained = {
        layer: own
        for layer in model.modules()
        if (own := [p for p in layer.parameters(recurse=False) if p.requires_grad])
    }
    parameters = [parameter for own in trained.values() for parameter in own]
    if len(set(parameters)) < len(parameters) or not all(
        map(layer_gradients.is_supported, trained)
    ):
        return None
    with _recorded(list(trained)) as calls:
        total, shares = losses.of_records(loss, model(inputs), targets)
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
            found += layer_gradients.of_layer(layer, layer_inputs, back)
    return found, shares


@contextlib.contextmanager
def _recorded(layers: list[nn.Module]) -> Iterator[list[tuple[nn.Module, Any, GradientEdge]]]:
    calls: list[tuple[nn.Module, Any, GradientEdge]] = []

    def record(layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        calls.append((layer, [each.detach() for each in inputs], get_gradient_edge(output)))
        # An in-place operation on a view would route the gradient around the edge.
        return output.clone() if output._is_view() else output

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record))
        yield calls


def _by_opacus(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> _Found:
    wrapped = GradSampleModule(model, loss_reduction="sum", strict=False)
    hooks = [  # Opacus misreads channels-last strides
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(),))
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    ]
    hooks += [layer.register_forward_pre_hook(_refuse_packed) for layer in model.modules()]
    try:
        total, shares = losses.of_records(loss, wrapped(inputs), targets)
        total.backward()
        samples = {p: getattr(p, "grad_sample", None) for p in model.parameters()}
        if any(each is not None and len(each) != len(inputs) for each in samples.values()):
            raise ValueError("every layer must be called with one row per sample")
        found = [layer_gradients.stored(p, each) for p, each in samples.items() if each is not None]
        return found, shares
    finally:
        for hook in hooks:
            hook.remove()
        model.zero_grad()
        wrapped.to_standard_module()


def _refuse_packed(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    if any(isinstance(each, PackedSequence) for each in inputs):
        raise ValueError("packing reorders the samples, so their gradients cannot be told apart")
