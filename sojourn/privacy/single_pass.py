"""Per-sample gradients of a whole batch, from one backward pass and a formula for each layer."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sojourn.privacy import nested, sample_gradients, unfused
from sojourn.privacy.losses import Loss, record_loss
from sojourn.privacy.nested import Nested
from sojourn.privacy.sample_gradients import Terms, Traced, Use


def trace(model: nn.Module, loss: Loss, inputs: Nested, targets: Nested) -> Traced | None:
    """Return None if the model shares weights, or has a layer with no per-sample formula."""
    trained = {
        layer: own
        for layer in model.modules()
        if (own := [p for p in layer.parameters(recurse=False) if p.requires_grad])
    }
    parameters = [parameter for own in trained.values() for parameter in own]
    shares_weights = len(set(parameters)) < len(parameters)
    attending = [layer for layer in model.modules() if type(layer) is nn.MultiheadAttention]
    hooked = [layer for layer in trained if not any(layer in each.modules() for each in attending)]
    if shares_weights or not all(map(sample_gradients.has_formula, hooked)):
        return None
    calls: list[tuple[nn.Module, Any, GradientEdge]] = []

    def record(layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        calls.append((layer, [each.detach() for each in inputs], get_gradient_edge(output)))
        return _unviewed(output)

    samples, projections = len(nested.tensors(inputs)[0]), _Projections(set(parameters))
    with contextlib.ExitStack() as hooks:
        for layer in hooked:
            hooks.enter_context(layer.register_forward_hook(record))
        if attending:
            hooks.enter_context(projections)
        outputs = model(inputs)
    total, shares = _batch_loss(loss, outputs, targets, samples)
    if len({layer for layer, _, _ in calls}) < len(calls):
        return None
    # Asked for the outputs' gradients alone, autograd skips those of the weights.
    edges = [edge for _, _, edge in (*calls, *projections.calls)]
    backs = torch.autograd.grad(total, edges, allow_unused=True)
    found, terms = [], Terms()
    with torch.no_grad():
        for (layer, given, _), back in zip(calls, backs, strict=False):
            if back is not None:
                found += sample_gradients.of_layer(layer, given, _in_rows(back, samples))
        for (use, given, _), back in zip(projections.calls, backs[len(calls) :], strict=True):
            if back is not None:  # within attention, time comes first
                terms.add(use, given.transpose(0, 1), _in_rows(back.transpose(0, 1), samples))
    return found + terms.gradients(), shares


class _Projections(TorchFunctionMode):
    """A mode that records the linear maps inside attention, which are no layers with hooks."""

    def __init__(self, trained: set[Tensor]) -> None:
        super().__init__()
        self._trained = trained
        self.calls: list[tuple[Use, Tensor, GradientEdge]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.multi_head_attention_forward:
            return unfused.attend(self._linear, *args, **kwargs)
        return func(*args, **kwargs or {})

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs = functional.linear(inputs, weight, bias)
        if outputs.requires_grad:
            use = Use(*(each if each in self._trained else None for each in (weight, bias)))
            self.calls.append((use, inputs.detach(), get_gradient_edge(outputs)))
        return _unviewed(outputs)


def _unviewed(output: Tensor) -> Tensor:
    """An in-place operation on a view would route the gradient around the recorded edge."""
    return output.clone() if output._is_view() else output


def _in_rows(back: Tensor, samples: int) -> Tensor:
    if len(back) != samples:
        raise ValueError("every layer must be called with one row per sample")
    return back


def _batch_loss(
    loss: Loss, outputs: Nested, targets: Nested, samples: int
) -> tuple[Tensor, Tensor | float]:
    """Return the sum of the records' own losses, and each record's share of the clip."""
    if nested.row_count(outputs) != samples:
        raise ValueError("the model's output must have one row per sample")
    if loss is functional.cross_entropy and targets.ndim == 1:
        return functional.cross_entropy(outputs, targets, reduction="sum"), 1.0
    pair = outputs, targets
    values, shares = torch.vmap(lambda *parts: record_loss(loss, *nested.refilled(pair, parts)))(
        *(tensor[:, None] for tensor in nested.tensors(pair))
    )
    return values.sum(), shares
