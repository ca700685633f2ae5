"""The factory that makes a Task from `task.name`, and shares its data out among the vehicles."""

import inspect
from functools import partial
from pathlib import Path

import numpy as np

from sojourn.config import Config, plugins, recipes, registry
from sojourn.errors import InputError
from sojourn.numerics import Ints, stream
from sojourn.tasks import datasets, models, partition, user_files
from sojourn.tasks.drives import History, ReadHistory, no_history
from sojourn.tasks.prepared import blamed
from sojourn.tasks.streets import DISTRICTS, Streets
from sojourn.tasks.task import BuiltInTask, Rows, Task

MOTION_TASK = "motion"


def load(config: Config, history: ReadHistory = no_history) -> Task:
    name = config.task.name
    if name == MOTION_TASK:
        return registry.resolve("task.name", name)(config, history())  # type: ignore[no-any-return]
    if name in recipes.DATA_SETS:
        return federate(registry.resolve("task.name", name)(config.task), config, history)
    if plugins.is_reference(name):
        return _users_task(config, history)
    if Path(name).exists():
        splits = user_files.load(config.task, recipes.noise_is_secret(config))
        return federate(splits, config, history)
    raise InputError(
        f"task.name is not {', '.join(recipes.DATA_SETS)} or module:attribute, "
        f"and there is no file or folder {name}."
    )


def federate(splits: datasets.Splits, config: Config, history: ReadHistory = no_history) -> Task:
    train, validation = splits.train, splits.validation
    if validation is None:
        order = stream(config.seed, "validation").permutation(len(train))
        held = round(config.task.validation * len(order))
        validation, train = train.subset(order[:held]), train.subset(order[held:])
    if (vehicles := config.fleet.size) > len(train):
        raise InputError(f"fleet.size is {vehicles}, but there are {len(train)} examples to share.")
    is_private = splits.validation is not None
    shares, streets = list[Ints](), None
    if config.task.partition == "road":
        streets = _streets(train, splits, config, history())
    else:
        shares = _private_shares(splits, config) if is_private else _shares(train, config)
    shape = tuple(train.inputs.shape[1:])
    model = config.task.model or models.default_for(shape, config.privacy.enabled)
    return BuiltInTask(
        model=partial(models.build, model, shape, splits.outputs),
        vehicles=[train.subset(rows) for rows in shares],
        test=splits.test,
        validation=validation or None,
        collect=streets,
        notices=splits.notices,
    )


def _shares(train: Rows, config: Config) -> list[Ints]:
    random, vehicles = stream(config.seed, "partition"), config.fleet.size
    if config.task.partition == "iid":
        return partition.iid(len(train), vehicles, random)
    targets = train.all_targets().numpy()
    groups = partition.groups_of(targets, targets)
    return partition.dirichlet(groups, vehicles, config.task.dirichlet_alpha, random)


def _private_shares(splits: datasets.Splits, config: Config) -> list[Ints]:
    train, vehicles = splits.train, config.fleet.size
    targets, count = train.all_targets().numpy(), max(splits.outputs, partition.DECILES)
    proportions = np.full((count, vehicles), 1 / vehicles)
    if config.task.partition == "dirichlet":
        alphas = np.full(vehicles, config.task.dirichlet_alpha)
        proportions = stream(config.seed, "partition").dirichlet(alphas, count)
    groups = partition.groups_of(targets, splits.test.all_targets().numpy())
    draws = partition.uniforms((train.inputs.numpy()[train.rows], targets), f"holder {config.seed}")
    return partition.by_record(groups, draws, proportions)


def _streets(train: Rows, splits: datasets.Splits, config: Config, history: History) -> Streets:
    random, targets = stream(config.seed, "partition"), train.all_targets().numpy()
    alphas = np.full(DISTRICTS, config.task.dirichlet_alpha)
    proportions = random.dirichlet(alphas, max(splits.outputs, partition.DECILES))
    groups = partition.groups_of(targets, splits.test.all_targets().numpy())
    draws = partition.uniforms((train.inputs.numpy()[train.rows], targets), f"place {config.seed}")
    return Streets(train, groups, draws, proportions, history)


def _users_task(config: Config, history: ReadHistory) -> Task:
    name = config.task.name
    if config.task.model:
        raise InputError(f"task.model does not apply to {name}, which brings its own model.")
    task = registry.resolve("task.name", name)
    if callable(task):
        with blamed(f"task.name: {name} failed"):
            wanted = inspect.signature(task).parameters.keys()
            extra = {"public_drives": history().public} if "public_drives" in wanted else {}
            task = task(config, **extra) if wanted - extra.keys() else task(**extra)
    if not isinstance(task, Task):
        raise InputError(f"task.name: {name} gives a {type(task).__name__}, not a sojourn.Task.")
    return task
