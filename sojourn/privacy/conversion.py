"""Which models DP-SGD can train, and how others are made trainable."""

import math

import torch
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from sojourn.errors import RefusedError
from sojourn.privacy.precision import widened
from sojourn.privacy.repeatable import seeded
from sojourn.privacy.snapshot import preserved

DUMMY_ROWS = 4


def convert(model: nn.Module) -> list[str]:
    """Make fit, in place, the layers that DP-SGD cannot train as they are, and name the changes.

    The model must be in the mode that it trains in.
    """
    replaced = []
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if not _is_unfit(layer):
                continue
            if _is_pretrained_norm(layer):
                layer.training = False
                replaced.append(f"{type(layer).__name__} by one that keeps its statistics fixed")
            elif (stand_in := _stand_in(layer)) is not None:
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


def mixes_samples(model: nn.Module, inputs: Tensor, scale: float = 3.0) -> bool:
    """Whether one sample's output depends on the others, which clipping cannot bound.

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


def is_fixed_norm(layer: nn.Module) -> bool:
    """Whether it normalises by stored statistics, and so is an affine map of each sample."""
    if not isinstance(layer, _NormBase) or layer.training or layer.running_mean is None:
        return False
    return isinstance(layer, _BatchNorm) or layer.track_running_stats


def _is_pretrained_norm(layer: nn.Module) -> bool:
    if not isinstance(layer, _NormBase) or layer.running_mean is None or layer.running_var is None:
        return False
    return bool(layer.running_mean.any() or (layer.running_var != 1).any())


def _is_unfit(layer: nn.Module) -> bool:
    if is_fixed_norm(layer):
        return False
    # Opacus's validator looks only at layers with trainable weights, so it lets a plain
    # BatchNorm through. An embedding with max_norm rewrites the rows that the data names.
    validate = ModuleValidator.VALIDATORS.get(type(layer))
    rewrites_rows = getattr(layer, "max_norm", None) is not None
    return isinstance(layer, _BatchNorm) or rewrites_rows or bool(validate and validate(layer))


def _stand_in(layer: nn.Module) -> nn.Module | None:
    if (fix := ModuleValidator.FIXERS.get(type(layer))) is None:
        return None
    # Opacus would give 32 features 32 groups, and a group of one number is normalised to zero.
    options = {"num_groups": 1} if isinstance(layer, nn.BatchNorm1d) else {}
    stand_in: nn.Module = fix(layer, **options)
    if (weight := next(layer.parameters(), None)) is not None:
        stand_in.to(weight.device, weight.dtype)
    if isinstance(layer, _BatchNorm):
        stand_in.load_state_dict(dict(layer.named_parameters()), strict=False)
    stand_in.train(layer.training)
    return stand_in.requires_grad_(any(p.requires_grad for p in layer.parameters()))
