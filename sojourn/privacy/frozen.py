"""The layers that a user has frozen, which `model.train()` would switch back on."""

from collections.abc import Iterable, Iterator

from torch import nn
from torch.nn.modules.batchnorm import _NormBase


def frozen_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that stay in eval mode during training, judged by the present modes.

    A BatchNorm or InstanceNorm stays if its parameters are frozen, or if it is in eval mode while
    the model is not. Any other layer, such as dropout, stays if it is in eval mode and its part
    of the model has nothing to train. So a model that merely arrives in eval mode trains as usual.
    """

    def within(layer: nn.Module, in_frozen_part: bool, set_apart: bool) -> Iterator[nn.Module]:
        trains = [parameter.requires_grad for parameter in layer.parameters()]
        frozen = not any(trains) if trains else in_frozen_part
        if isinstance(layer, _NormBase):
            stays = frozen or (model.training and not layer.training)
        else:
            stays = not layer.training and (frozen or (set_apart and not trains))
        if stays:
            yield layer
        for child in layer.children():
            yield from within(child, frozen, set_apart=stays or layer.training)

    return list(within(model, in_frozen_part=False, set_apart=False))


def start_training(model: nn.Module, frozen: Iterable[nn.Module]) -> None:
    model.train()
    for layer in frozen:
        layer.training = False
