"""Which models DP-SGD can train, and how others are made trainable."""

import math

import torch
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sojourn.errors import RefusedError

DUMMY_ROWS = 3


def convert(model: nn.Module) -> list[str]:
    """Replace, in place, the layers that Opacus has a stand-in for. Returns what was replaced."""
    replaced = []
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if _is_unfit(layer) and (stand_in := _stand_in(layer)) is not None:
                setattr(parent, name, stand_in)
                replaced.append(f"{type(layer).__name__} by {type(stand_in).__name__}")
    return replaced


def check(model: nn.Module) -> None:
    for layer in model.modules():
        if _is_unfit(layer):
            raise RefusedError(f"its model has a {type(layer).__name__} that DP-SGD cannot train")


def dummy(inputs: Tensor) -> Tensor:
    """A small batch of this shape and type, with nothing of the data in it."""
    shape = (DUMMY_ROWS, *inputs.shape[1:])
    return torch.arange(math.prod(shape)).sin().abs().mul(1.9).reshape(shape).to(inputs)


def mixes_samples(model: nn.Module, inputs: Tensor) -> bool:
    """Whether the first sample's output depends on the others, which clipping cannot bound."""
    outputs = []
    model.train()
    for others in (inputs[1:], inputs[1:].flip(-1).roll(1, 0) * 2 * inputs.is_floating_point()):
        with (
            torch.random.fork_rng([inputs.device] if inputs.is_cuda else []),
            torch.no_grad(),
        ):  # the same dropout both times
            outputs.append(model(torch.cat([inputs[:1], others.to(inputs)]))[0])
    return not torch.allclose(outputs[0], outputs[1], rtol=1e-4, atol=1e-5, equal_nan=True)


def _is_unfit(layer: nn.Module) -> bool:
    # Opacus's validator looks only at layers with trainable weights, so it lets a frozen or
    # plain BatchNorm through. An embedding with max_norm rewrites the rows that the data names.
    validate = ModuleValidator.VALIDATORS.get(type(layer))
    rewrites_rows = getattr(layer, "max_norm", None) is not None
    return isinstance(layer, _BatchNorm) or rewrites_rows or bool(validate and validate(layer))


def _stand_in(layer: nn.Module) -> nn.Module | None:
    if (fix := ModuleValidator.FIXERS.get(type(layer))) is None:
        return None
    # Opacus would give 32 features 32 groups, and a group of one number is normalised to zero.
    options = {"num_groups": 1} if isinstance(layer, nn.BatchNorm1d) else {}
    stand_in: nn.Module = fix(layer, **options)
    return stand_in.requires_grad_(any(p.requires_grad for p in layer.parameters()))
