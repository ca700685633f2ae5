"""Pretrained image models from timm, with a new head and, if asked for, low-rank adapters."""

import difflib
import importlib
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sojourn.config.keys import TaskSettings
from sojourn.config.plugins import describe
from sojourn.errors import InputError
from sojourn.tasks.models import Shape, is_image

FOLDER, HUB, OWNER = "local-dir:", "hf-hub:", "timm/"  # as timm and its hub spell them
FILES = ("config.json", "model.safetensors")
MIN_SIDE = 64  # most backbones shrink an image 32-fold, and need some of it left
FEATURE_NORM = 16.0  # suits the default learning rates and clip, whatever the backbone
# At the head's learning rate, a backbone or its adapters would forget what they know.
ADAPTER_GAIN, BACKBONE_PACE = 0.01, 0.01

Pixels = tuple[float, float] | None  # mean and deviation, on a scale from 0 to 1


def is_pretrained(name: str) -> bool:
    """Tell a name with an owner, a tag or a source from the plain names of our own models."""
    return any(mark in name for mark in "/.:")


def maker(
    settings: TaskSettings, shape: Shape, outputs: int, pixels: Pixels
) -> Callable[[], nn.Module]:
    """Find the weights, and return a function that builds the model on them.

    pixels: what the inputs were normalised by, or None if they are to be taken as they are.
    """
    name, finetune = str(settings.model), settings.finetune
    rank = settings.lora_rank if finetune == "lora" else None
    if not is_image(shape) or shape[0] not in (1, 3):
        raise InputError(
            f"task.model {name} needs grey or RGB images, but the inputs have the shape {shape}."
        )
    _require("timm", *(["peft"] if rank else []))
    return partial(_build, _folder_of(name), shape, outputs, pixels, finetune == "all", rank)


def _require(*packages: str) -> None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise InputError(
                f"A pretrained task.model needs the extra timm ({error}). "
                'In Sojourn\'s folder, run: pip install ".[timm]"'
            ) from error
        except RuntimeError as error:
            raise InputError(
                f"{package} cannot be imported ({error}). Usually torchvision was built for "
                f"another torch than {torch.__version__}: install both from the same index."
            ) from error


def _folder_of(name: str) -> Path:
    """Return the folder that holds a model. The hub is asked only for what its cache lacks."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if name.startswith(FOLDER):
        return Path(name.removeprefix(FOLDER)).expanduser()
    repository = name.removeprefix(HUB) if name.startswith(HUB) else _repository_of(name)
    try:
        cached = [try_to_load_from_cache(repository, file) for file in FILES]
        if isinstance(cached[0], str) and isinstance(cached[1], str):
            return Path(cached[0]).parent
        paths = [hf_hub_download(repository, file) for file in FILES]
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        cause = "the Hugging Face Hub is out of reach, or refuses" if offline else describe(error)
        raise InputError(
            f"task.model {name} could not be downloaded ({cause}). Put its {' and '.join(FILES)} "
            f"in a folder, and set task.model={FOLDER}FOLDER."
        ) from error
    return Path(paths[0]).parent


def _repository_of(name: str) -> str:
    import timm

    known, bare = timm.list_pretrained(), name.removeprefix(OWNER)
    if bare in known or timm.is_model_pretrained(bare):
        return str(timm.get_pretrained_cfg(bare).hf_hub_id)
    alike = difflib.get_close_matches(bare, known, n=1)
    raise InputError(
        f"task.model: timm has no pretrained model {bare}. "
        + (f"Did you mean {OWNER}{alike[0]}? " if alike else "")
        + f"Name a folder as {FOLDER}FOLDER, and another owner's model as {HUB}OWNER/NAME."
    )


def _build(
    folder: Path, shape: Shape, outputs: int, pixels: Pixels, train_all: bool, rank: int | None
) -> nn.Module:
    import timm

    try:
        backbone: Any = timm.create_model(f"{FOLDER}{folder}", pretrained=True, num_classes=0)
    except Exception as error:
        raise InputError(
            f"task.model: {folder} holds no model that timm can load ({describe(error)}). "
            f"It needs {' and '.join(FILES)}."
        ) from error
    backbone.eval().requires_grad_(train_all)
    if rank:
        _add_adapters(backbone, rank)
    front = nn.Sequential(
        OrderedDict(
            images=_AsInPretraining(backbone.pretrained_cfg, shape, pixels),
            backbone=backbone,
            scale=_ToFixedNorm(BACKBONE_PACE if train_all else 1.0),
        )
    ).eval()
    with torch.no_grad():
        head = nn.Linear(front(torch.zeros(1, *shape)).shape[1], outputs)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)  # random weights would send noise into a backbone that trains
    return nn.Sequential(OrderedDict(features=front.train(train_all), head=head))


def _add_adapters(backbone: Any, rank: int) -> None:
    """Add LoRA (Hu et al., 2021) to each layer that has more weights than its adapter would."""
    import peft

    # A subclass may pad or scale in its own way, which the adapter beside it would not.
    layers = [
        name
        for name, layer in backbone.named_modules()
        if type(layer) in (nn.Linear, nn.Conv2d)
        and getattr(layer, "groups", 1) == 1
        and rank * (len(layer.weight) + layer.weight[0].numel()) < layer.weight.numel()
    ]
    if not layers:
        raise InputError(
            f"task.model has no plain linear or convolution layer that is wide enough for "
            f"task.lora-rank={rank}. Lower that, or set task.finetune to head or all."
        )
    # peft would take a list of names as endings, and so match other layers too.
    exactly = "|".join(layers).replace(".", r"\.")
    config = peft.LoraConfig(r=rank, lora_alpha=ADAPTER_GAIN * rank, target_modules=exactly)
    peft.inject_adapter_in_model(config, backbone)


class _AsInPretraining(nn.Module):
    """Gives images the channels, the normalisation and a size that the backbone knows."""

    def __init__(self, config: dict[str, Any], shape: Shape, pixels: Pixels) -> None:
        super().__init__()
        self.channels, *own_size = config["input_size"]
        side = min(shape[1:])
        wanted = min(max(side, MIN_SIDE), min(own_size))
        scaled = [round(length * wanted / side) for length in shape[1:]]
        self.size = tuple(own_size if config.get("fixed_input_size") else scaled)
        mean, deviation = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
        given_mean, given_deviation = pixels or (mean, deviation)
        self.gain = nn.Buffer(given_deviation / deviation, persistent=False)
        self.offset = nn.Buffer((given_mean - mean) / deviation, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.channels == 1:
            images = images.mean(dim=1, keepdim=True)
        if images.shape[2:] != self.size:
            shrinks = images.shape[2] > self.size[0]
            images = functional.interpolate(images, self.size, mode="bilinear", antialias=shrinks)
        return images * self.gain + self.offset


class _ToFixedNorm(nn.Module):
    """Centres each image's features and fixes their norm, so one rate suits every backbone.

    pace: the share of the gradient that passes back through.
    """

    def __init__(self, pace: float) -> None:
        super().__init__()
        self.pace = pace

    def forward(self, features: Tensor) -> Tensor:
        features = features.detach().lerp(features, self.pace)
        return FEATURE_NORM * functional.normalize(features - features.mean(dim=1, keepdim=True))
