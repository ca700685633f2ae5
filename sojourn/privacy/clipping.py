"""The sum of a batch's clipped per-sample gradients, in a single backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sojourn.privacy import layer_gradients
from sojourn.privacy.layer_gradients import SampleGradients

Loss = Callable[[Tensor, Tensor], Tensor]


def clipped_sum(
    model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor, clip: float
) -> dict[Tensor, Tensor]:
    """No record moves the result by more than `clip`. One that is not finite is left out."""
    while len(inputs):
        found = _single_pass(model, loss, inputs, targets)
        found = _by_opacus(model, loss, inputs, targets) if found is None else found
        found = [gradients for gradients in found if gradients.parameter.requires_grad]
        norms = torch.stack([gradients.squared_norms for gradients in found]).sum(dim=0).sqrt()
        if (finite := norms.isfinite()).all():
            weights = (clip / (norms + 1e-6)).clamp(max=1)
            return {gradients.parameter: gradients.weighted_sum(weights) for gradients in found}
        inputs, targets = inputs[finite], targets[finite]  # a weight of zero would not undo a NaN
    return {}


def _summed(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    """Taken sample by sample: a batch's mean may couple them, as class weights do."""
    if loss is nn.functional.cross_entropy and targets.ndim == 1:
        return nn.functional.cross_entropy(outputs, targets, reduction="sum")
    return torch.vmap(loss)(outputs[:, None], targets[:, None]).sum()


def _single_pass(
    model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor
) -> list[SampleGradients] | None:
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
        total = _summed(loss, model(inputs), targets)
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
    return found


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


def _by_opacus(
    model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor
) -> list[SampleGradients]:
    wrapped = GradSampleModule(model, loss_reduction="sum", strict=False)
    hooks = [  # Opacus misreads channels-last strides
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(),))
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    ]
    try:
        _summed(loss, wrapped(inputs), targets).backward()
        samples = {p: getattr(p, "grad_sample", None) for p in model.parameters()}
        if any(each is not None and len(each) != len(inputs) for each in samples.values()):
            raise ValueError("every layer must be called with one row per sample")
        return [layer_gradients.stored(p, each) for p, each in samples.items() if each is not None]
    finally:
        for hook in hooks:
            hook.remove()
        model.zero_grad()
        wrapped.to_standard_module()
