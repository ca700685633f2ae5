"""The built-in models, for any size of input and number of classes."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from sojourn.errors import InputError
from sojourn.tasks.hog import GradientHistograms

Shape = tuple[int, ...]  # of one input; for images: channels, height, width
MIN_IMAGE_SIDE = 12


def lenet(shape: Shape, classes: int) -> nn.Sequential:
    channels, height, width = shape
    features = 16 * ((height // 2 - 4) // 2) * ((width // 2 - 4) // 2)
    return nn.Sequential(
        *_stage(nn.Conv2d(channels, 6, 5, padding=2)),
        *_stage(nn.Conv2d(6, 16, 5)),
        *_head(features, 120, 84, classes),
    )


def cnn(shape: Shape, classes: int) -> nn.Sequential:
    """The two-layer CNN of McMahan et al., which MR-VFL trains: 1.66M weights on 28 × 28."""
    channels, height, width = shape
    return nn.Sequential(
        *_stage(nn.Conv2d(channels, 32, 5, padding=2)),
        *_stage(nn.Conv2d(32, 64, 5, padding=2)),
        *_head(64 * (height // 4) * (width // 4), 512, classes),
    )


def resnet18(shape: Shape, classes: int) -> nn.Sequential:
    """ResNet-18, with the 3 × 3 stem that small images need."""
    layers: list[nn.Module] = [*_normalised(shape[0], 64, 3, 1), nn.ReLU()]
    for before, after in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [_Residual(before, after), _Residual(after, after)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *_head(512, classes))


def linear(shape: Shape, outputs: int) -> nn.Sequential:
    return nn.Sequential(*_head(math.prod(shape), outputs))


def gabor(shape: Shape, classes: int) -> nn.Sequential:
    """A linear classifier on fixed edge filters, for training under noise.

    Noise grows with the weights that are trained, so features that need no training beat
    learned ones at small budgets (Tramèr and Boneh, 2021).
    """
    return _linear_on(_EdgeEnergy(shape[0]), shape, classes)


def hog(shape: Shape, classes: int) -> nn.Sequential:
    """A linear classifier on histograms of gradients, for objects that fill the image."""
    return _linear_on(GradientHistograms(), shape, classes)


def mlp(shape: Shape, outputs: int) -> nn.Sequential:
    return nn.Sequential(*_head(math.prod(shape), 128, 64, outputs))


MODELS: dict[str, Callable[[Shape, int], nn.Sequential]] = {
    "lenet": lenet,
    "cnn": cnn,
    "resnet18": resnet18,
    "mlp": mlp,
    "linear": linear,
    "gabor": gabor,
    "hog": hog,
}


def is_image(shape: Shape) -> bool:
    return len(shape) == 3 and min(shape[1:]) >= MIN_IMAGE_SIDE


def default_for(shape: Shape, private: bool) -> str:
    if not is_image(shape):
        return "mlp"
    return "gabor" if private else "lenet"


def build(name: str, shape: Shape, classes: int, even_light: bool = False) -> nn.Sequential:
    """With `even_light`, the model standardises each image, unless its features do so anyway."""
    if name in ("sac", "drqn"):
        raise InputError(f"task.model {name} is an agent, and needs task.name=radio.")
    if name not in MODELS:
        raise InputError(f"task.model cannot be {name!r}: it should be {', '.join(MODELS)}.")
    if name not in ("mlp", "linear") and not is_image(shape):
        raise InputError(f"task.model {name} needs images, but the inputs have the shape {shape}.")
    model = MODELS[name](shape, classes)
    if even_light and name not in ("gabor", "hog"):
        model.insert(0, nn.GroupNorm(1, shape[0], affine=False))
    return model


def with_outputs_of(shape: Shape, make: Callable[[], nn.Module]) -> nn.Module:
    """Arrange a model's flat outputs like targets that have several axes, such as a path."""
    return nn.Sequential(*make().children(), nn.Unflatten(1, shape))


class _EdgeEnergy(nn.Module):
    """The local strength of edges in each direction, and the local brightness."""

    DIRECTIONS = 6
    RADIUS, WIDTH = 2, 1.2  # of a filter and of its Gaussian window, in pixels
    FREQUENCY = 1.5  # radians a pixel
    SCALE = 2.0  # suits the default learning rate and clip

    def __init__(self, channels: int) -> None:
        super().__init__()
        offsets = torch.arange(-self.RADIUS, self.RADIUS + 1.0)
        y, x = torch.meshgrid(offsets, offsets, indexing="ij")
        window = torch.exp(-(x**2 + y**2) / (2 * self.WIDTH**2))
        angles = torch.arange(self.DIRECTIONS)[:, None, None] * math.pi / self.DIRECTIONS
        phase = self.FREQUENCY * (x * angles.cos() + y * angles.sin())
        waves = torch.cat([phase.cos(), phase.sin()])
        # Their mean is taken off, so that a flat patch gives nothing.
        waves = waves - (waves * window).sum(dim=(1, 2), keepdim=True) / window.sum()
        filters = (waves * window)[:, None].repeat(1, channels, 1, 1) / channels
        self.filters = nn.Buffer(filters, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        even, odd = functional.conv2d(images, self.filters, None, 2, self.RADIUS).chunk(2, dim=1)
        edges = functional.avg_pool2d((even * even + odd * odd).sqrt(), 2)
        brightness = functional.adaptive_avg_pool2d(images, (edges.shape[2], edges.shape[3]))
        return self.SCALE * functional.instance_norm(torch.cat([edges, brightness], dim=1))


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


def _linear_on(features: nn.Module, shape: Shape, classes: int) -> nn.Sequential:
    classifier = nn.Linear(features(torch.zeros(1, *shape)).numel(), classes)
    for parameter in classifier.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(features, nn.Flatten(), classifier)


def _stage(convolution: nn.Conv2d) -> list[nn.Module]:
    return [convolution, nn.MaxPool2d(2), nn.ReLU()]  # the same as ReLU first, for less work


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
