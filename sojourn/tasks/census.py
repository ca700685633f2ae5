"""What a run says about the data that it found, and what it stores of that with the model."""

import json
from collections.abc import Sequence

import numpy as np
import torch

from sojourn.tasks.task import Rows

MAX_LISTED = 62  # classes, which is all that a built-in data set has


def describe(classes: Sequence[str], train: Rows | None, validation: Rows, test: Rows) -> str:
    """Give the sizes, and each class's count. `train` is None where its counts are secret."""
    parts = {"training": train, "validation": validation, "test": test}
    sizes = [f"{len(rows):,} {use}" for use, rows in parts.items() if rows]
    shape = " × ".join(map(str, test.inputs.shape[1:]))
    found = f"Found {_listed(sizes)} examples, each with {shape} values."
    if train is None:
        found += " The vehicles' counts are private."
    counted = [validation, test] if train is None else [train]
    targets = torch.cat([rows.all_targets() for rows in counted]).numpy()
    which = "public" if train is None else "training"
    if not classes:
        width = targets[0].size
        return (
            f"{found} The task is to predict {f'{width} numbers' if width > 1 else 'a number'}, "
            f"from {targets.min():.4g} to {targets.max():.4g} in the {which} examples."
        )
    counts = np.bincount(targets, minlength=len(classes))
    named = [f"{name} ({count:,})" for name, count in zip(classes, counts, strict=True)]
    if len(named) > MAX_LISTED + 1:
        named[MAX_LISTED:] = [f"{len(named) - MAX_LISTED:,} more"]
    return f"{found} The {len(classes):,} classes, with their {which} examples: {_listed(named)}."


def metadata(classes: Sequence[str], pixels: tuple[float, float] | None) -> dict[str, str]:
    """Return what the model's outputs mean, and what its images were normalised by."""
    stored = {"classes": json.dumps(list(classes))} if classes else {}
    if pixels:
        stored["pixels"] = json.dumps({"mean": pixels[0], "deviation": pixels[1]})
    return stored


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
