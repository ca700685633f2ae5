"""Preparing a task's model for DP-SGD, before the first round."""

import numpy as np
import torch

from sojourn.config.plugins import describe
from sojourn.errors import InputError, RefusedError
from sojourn.privacy.torch_models import convert, frozen_layers
from sojourn.tasks.prepared import PreparedTask


def make_private(task: PreparedTask) -> list[str]:
    """Convert the model in place, choose how it is clipped, and return what was replaced."""
    from sojourn.privacy import verification  # Opacus takes a second to import

    rows = np.linspace(0, len(task.test) - 1, verification.PUBLIC_ROWS).astype(np.int64)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # every process must choose alike
            task.start_training()
            converted = convert(task.model)
            task.frozen = frozen_layers(task.model)
            task.method = verification.choose_method(task.model, task.loss, *task.test.batch(rows))
    except Exception as error:
        cause = str(error) if isinstance(error, RefusedError) else describe(error)
        raise InputError(
            f"DP-SGD cannot train this task ({cause}). "
            "Change its model or its loss, or set privacy.enabled=false."
        ) from error
    return converted
