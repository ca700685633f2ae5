"""From `task.name` to a Task."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sojourn import plugins
from sojourn.config import Config, TaskSettings
from sojourn.errors import InputError
from sojourn.seeds import stream
from sojourn.tasks import datasets, models, partition, user_files
from sojourn.tasks.task import Task

DATASETS: dict[str, Callable[[TaskSettings], datasets.Splits]] = {
    "fashion-mnist-sample": datasets.fashion_mnist_sample,
    "fashion-mnist": datasets.fashion_mnist,
    "emnist": datasets.emnist,
    "cifar10": datasets.cifar10,
}


def load(config: Config) -> Task:
    name = config.task.name
    if name in DATASETS:
        return federate(DATASETS[name](config.task), config)
    if plugins.is_reference(name):
        return _users_task(config)
    if Path(name).is_dir():
        return federate(user_files.image_folder(Path(name), config.task.image_size), config)
    if Path(name).is_file():
        return federate(user_files.npz(Path(name)), config)
    raise InputError(
        f"task.name is not {', '.join(DATASETS)} or module:attribute, "
        f"and there is no file or folder {name}."
    )


def federate(splits: datasets.Splits, config: Config) -> Task:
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
        groups = partition.groups_of(train.all_targets().numpy())
        shares = partition.dirichlet(groups, vehicles, settings.dirichlet_alpha, random)
    shape = tuple(train.inputs.shape[1:])
    model = settings.model or models.default_for(shape, config.privacy.enabled)
    return Task(
        model=partial(models.build, model, shape, splits.outputs),
        vehicles=[train.subset(rows) for rows in shares],
        test=splits.test,
        validation=validation if held else None,
    )


def _users_task(config: Config) -> Task:
    name = config.task.name
    if config.task.model:
        raise InputError(f"task.model does not apply to {name}, which brings its own model.")
    task = plugins.load(name, "task.name")
    try:
        if callable(task):
            task = task(config) if inspect.signature(task).parameters else task()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"task.name: {name} failed: {plugins.describe(error)}") from error
    if not isinstance(task, Task):
        raise InputError(f"task.name: {name} gives a {type(task).__name__}, not a sojourn.Task.")
    return task
