"""`task.name=signs`: the German Traffic Sign Recognition Benchmark (GTSRB).

J. Stallkamp, M. Schlipsing, J. Salmen and C. Igel made it at the Institut für Neuroinformatik in
Bochum (IJCNN 2011). A car's camera filmed each sign as it came nearer, in a track of 30 frames.
"""

from pathlib import Path

import numpy as np
import torch

from sojourn.config.keys import TaskSettings
from sojourn.tasks.datasets import OTHER_PIXELS, Splits
from sojourn.tasks.signs import files
from sojourn.tasks.signs.names import NAMES
from sojourn.tasks.task import Rows


def gtsrb(settings: TaskSettings) -> Splits:
    train, test = files.annotations(Path(settings.path) if settings.path else files.download())
    _, tracks = np.unique([frame.track for frame in train], return_inverse=True, axis=0)
    return Splits(
        train=_rows(train, settings.image_size),
        test=_rows(test, settings.image_size),
        outputs=len(NAMES),
        classes=NAMES,
        tracks=tracks.reshape(-1),
        model="hog",
        light_varies=True,
    )


def _rows(frames: list[files.Frame], size: int) -> Rows:
    images = torch.from_numpy(files.images(frames, size))
    labels = torch.tensor([frame.label for frame in frames])
    return Rows(images, labels, np.arange(len(frames)), OTHER_PIXELS)
