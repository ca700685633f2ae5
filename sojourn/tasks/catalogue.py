"""From `task.name` to a Task."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.seeds import stream
from sojourn.tasks import datasets, models, partition
from sojourn.tasks.task import Task

DATASETS: dict[str, Callable[[Path | None], datasets.Splits]] = {
    "fashion-mnist-sample": datasets.fashion_mnist_sample,
    "fashion-mnist": datasets.fashion_mnist,
}


def load(config: Config) -> Task:
    name, path = config.task.name, config.task.path
    if name.lower() not in DATASETS:
        raise InputError(
            f"task.name cannot be {name!r}: it should be one of {', '.join(DATASETS)}."
        )
    return _federate(DATASETS[name.lower()](Path(path) if path else None), config)


def _federate(splits: datasets.Splits, config: Config) -> Task:
    settings, vehicles = config.task, config.fleet.size
    order = stream(config.seed, "validation").permutation(len(splits.train))
    held = round(settings.validation * len(order))
    validation, train = splits.train.subset(order[:held]), splits.train.subset(order[held:])
    if vehicles > len(train):
        raise InputError(f"fleet.size is {vehicles}, but there are {len(train)} examples to share.")

    random = stream(config.seed, "partition")
    if settings.partition == "iid":
        shares = partition.iid(len(train), vehicles, random)
    else:
        labels = train.all_targets().numpy()
        shares = partition.dirichlet(labels, vehicles, settings.dirichlet_alpha, random)
    classes = int(max(splits.train.targets.max(), splits.test.targets.max())) + 1
    channels, height, width = train.inputs.shape[1:]
    return Task(
        model=partial(models.build, settings.model or "lenet", (channels, height, width), classes),
        vehicles=[train.subset(rows) for rows in shares],
        test=splits.test,
        validation=validation if held else None,
        classes=classes,
    )
