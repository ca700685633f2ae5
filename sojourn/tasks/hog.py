"""Histograms of oriented gradients (Dalal and Triggs, 2005), as a layer with nothing to train."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

DIRECTIONS = 12  # around the whole circle, so that dark on light differs from light on dark
OUTLINE_CELLS, SYMBOL_CELLS = 6, 8  # along a side of the image, and of its middle half
SYMBOL_WEIGHT, COLOUR_WEIGHT = 1.8, 0.3  # beside the outline's 1
MIN_CONTRAST = 0.05  # of a block, in the image's deviations a pixel; flatter ones fade out
NORM = 16.0  # suits the default learning rates and clip


class GradientHistograms(nn.Module):
    """Describes an object that fills the image by its outline, its middle and its colours.

    Most signs share their outline with others, and differ in the symbol. So the middle gets finer
    cells and most of the features' norm, which is what DP's noise is measured against. No constant
    here is a statistic of any data.
    """

    def forward(self, images: Tensor) -> Tensor:
        images = functional.group_norm(images, 1)
        grey = images.mean(dim=1, keepdim=True)
        parts = [
            _histograms(grey, OUTLINE_CELLS, margin=0),
            SYMBOL_WEIGHT * _histograms(_blurred(grey), SYMBOL_CELLS, margin=1 / 4),
        ]
        if images.shape[1] == 3:
            parts.append(COLOUR_WEIGHT * _colours(images))
        return NORM * functional.normalize(torch.cat(parts, dim=1))


def _histograms(grey: Tensor, cells: int, margin: float) -> Tensor:
    padded = functional.pad(grey, (1, 1, 1, 1), mode="replicate")
    dx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    dy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    strength, angle = torch.hypot(dx, dy), torch.atan2(dy, dx) * (DIRECTIONS / math.tau)
    # Each pixel votes for the two nearest directions.
    lower = angle.floor()
    bins = torch.cat([lower, lower + 1], dim=1).long() % DIRECTIONS
    shares = torch.cat([lower + 1 - angle, angle - lower], dim=1)
    votes = grey.new_zeros(len(grey), DIRECTIONS, *grey.shape[2:])
    histograms = _pooled(votes.scatter_add(1, bins, strength * shares), cells, margin)
    energy = histograms.square().sum(dim=1, keepdim=True)
    block_energy = functional.avg_pool2d(energy, 3, 1, 1, count_include_pad=False)
    levelled = (histograms / (block_energy + MIN_CONTRAST**2).sqrt()).sqrt()
    # What all directions share is in every image, and would use up the clip for nothing.
    return functional.normalize((levelled - levelled.mean(dim=1, keepdim=True)).flatten(1))


def _colours(images: Tensor) -> Tensor:
    red, green, blue = _pooled(images, OUTLINE_CELLS, margin=0).unbind(dim=1)
    opponents = torch.stack([red - green, blue - (red + green) / 2], dim=1)
    centred = opponents - opponents.mean(dim=(2, 3), keepdim=True)
    return functional.normalize(centred.flatten(1), eps=1e-3)  # a grey image has only rounding


def _blurred(grey: Tensor) -> Tensor:
    padded = functional.pad(grey, (1, 1, 1, 1), mode="replicate")
    return functional.avg_pool2d(functional.avg_pool2d(padded, 2, 1), 2, 1)


def _pooled(maps: Tensor, cells: int, margin: float) -> Tensor:
    """Average over a grid of cells inside the margin. A pixel counts for its nearest cells."""

    def weights(pixels: int) -> Tensor:
        places = (torch.arange(pixels).to(maps) + 0.5) / pixels
        in_cells = (places - margin) / (1 - 2 * margin) * cells - 0.5
        nearness = (1 - (in_cells - torch.arange(cells).to(maps)[:, None]).abs()).clamp(min=0)
        return functional.normalize(nearness, p=1)

    return weights(maps.shape[2]) @ (maps @ weights(maps.shape[3]).T)
