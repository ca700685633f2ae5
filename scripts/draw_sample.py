"""Draw the embedded sample from Debian's dataset-fashion-mnist: equally many of each class."""

import numpy as np

from sojourn.tasks import datasets
from sojourn.tasks.datasets import DEBIAN_FOLDER, SAMPLE_FOLDER

for split, per_class in (("train", 1000), ("t10k", 200)):
    names = f"{split}-images-idx3-ubyte", f"{split}-labels-idx1-ubyte"
    images, labels = (datasets.read_idx(DEBIAN_FOLDER, name) for name in names)
    rows = np.sort(np.concatenate([np.flatnonzero(labels == k)[:per_class] for k in range(10)]))
    for name, values in zip(names, (images, labels), strict=True):
        datasets.write_idx(SAMPLE_FOLDER / f"{name}.gz", values[rows])
