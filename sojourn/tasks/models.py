"""The built-in models, for any size of input and number of classes.

Pooling comes before the ReLU, which gives the same function for a quarter of the ReLU's work,
and weights are stored channels-last, which CPUs convolve and pool faster.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sojourn.errors import InputError

Shape = tuple[int, ...]  # of one input; for images: channels, height, width
LEAST_IMAGE_SIDE = 12


def lenet(shape: Shape, classes: int) -> nn.Module:
    channels, height, width = shape
    features = 16 * ((height // 2 - 4) // 2) * ((width // 2 - 4) // 2)
    return nn.Sequential(
        *_stage(nn.Conv2d(channels, 6, 5, padding=2)),
        *_stage(nn.Conv2d(6, 16, 5)),
        *_head(features, 120, 84, classes),
    )


def cnn(shape: Shape, classes: int) -> nn.Module:
    """The two-layer CNN of McMahan et al., which MR-VFL trains: 1.66M weights on 28 × 28."""
    channels, height, width = shape
    return nn.Sequential(
        *_stage(nn.Conv2d(channels, 32, 5, padding=2)),
        *_stage(nn.Conv2d(32, 64, 5, padding=2)),
        *_head(64 * (height // 4) * (width // 4), 512, classes),
    )


def resnet18(shape: Shape, classes: int) -> nn.Module:
    """With the 3 × 3 stem that small images need."""
    layers: list[nn.Module] = [*_normalised(shape[0], 64, 3, 1), nn.ReLU()]
    for before, after in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [_Residual(before, after), _Residual(after, after)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *_head(512, classes))


def mlp(shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(*_head(math.prod(shape), 128, 64, outputs))


MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "lenet": lenet,
    "cnn": cnn,
    "resnet18": resnet18,
    "mlp": mlp,
}


def is_image(shape: Shape) -> bool:
    return len(shape) == 3 and min(shape[1:]) >= LEAST_IMAGE_SIDE


def default_for(shape: Shape) -> str:
    return "lenet" if is_image(shape) else "mlp"


def build(name: str, shape: Shape, classes: int) -> nn.Module:
    if name != "mlp" and not is_image(shape):
        raise InputError(f"task.model {name} needs images, but the inputs have the shape {shape}.")
    model = MODELS[name](shape, classes)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.path = nn.Sequential(
            *_normalised(before, after, 3, stride), nn.ReLU(), *_normalised(after, after, 3, 1)
        )
        self.shortcut = nn.Sequential(
            *(_normalised(before, after, 1, stride) if stride > 1 else [])
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.relu(self.path(inputs) + self.shortcut(inputs))


def _stage(convolution: nn.Conv2d) -> list[nn.Module]:
    return [convolution, nn.MaxPool2d(2), nn.ReLU()]


def _normalised(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(after),
    ]


def _head(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return layers[:-1]
