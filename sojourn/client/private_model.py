"""Preparing a task's model for DP-SGD, before the first round."""

import copy

import numpy as np
import torch

from sojourn.errors import InputError
from sojourn.plugins import describe
from sojourn.tasks.prepared import PreparedTask


def make_private(task: PreparedTask) -> list[str]:
    """Convert the model in place, and return the layers that were replaced."""
    from sojourn.privacy import clipping, conversion  # Opacus takes a second to import

    inputs, targets = task.test.batch(np.arange(3) % len(task.test))
    try:
        with torch.random.fork_rng(devices=[]):
            converted = conversion.convert(task.model)
            conversion.check(task.model)
            trial = copy.deepcopy(task.model)
            if conversion.mixes_samples(trial, inputs):
                raise ValueError("one sample's output depends on the others in its batch")
            clipping.clipped_sum(trial, task.loss, inputs, targets, 1.0)
    except Exception as error:
        raise InputError(
            f"DP-SGD cannot train this task ({describe(error)}). "
            "Change its model, or set privacy.enabled=false."
        ) from error
    return converted
