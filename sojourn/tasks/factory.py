"""The factory that makes a Task from `task.name`, and shares its data out among the vehicles."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from sojourn.config import Config, plugins, recipes, registry
from sojourn.errors import InputError
from sojourn.numerics import Ints, stream
from sojourn.tasks import census, datasets, models, partition, pretrained, scaling, user_files
from sojourn.tasks.drives import History, ReadHistory, no_history
from sojourn.tasks.measures import squared_error
from sojourn.tasks.prepared import blamed
from sojourn.tasks.streets import DISTRICTS, Streets
from sojourn.tasks.task import BuiltInTask, Rows, Task


def load(config: Config, history: ReadHistory = no_history) -> Task:
    name = config.task.name
    if name == recipes.MOTION_TASK:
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
    tracks = splits.tracks
    if validation is None:
        held, kept = _validation_rows(splits, config)
        validation, train = train.subset(held), train.subset(kept)
        tracks = None if tracks is None else tracks[kept]
    count, unit = (len(train), "examples") if tracks is None else (len(set(tracks)), "tracks")
    if (vehicles := config.fleet.size) > count:
        raise InputError(f"fleet.size is {vehicles}, but there are {count} {unit} to share.")
    shares, streets = list[Ints](), None
    if config.task.partition == "road":
        streets = _streets(train, tracks, splits, config, history())
    elif splits.is_private:
        shares = _private_shares(splits, config)
    else:
        shares = _shares(train, config) if tracks is None else _track_shares(train, tracks, config)
    seen = None if recipes.noise_is_secret(config) else train
    return BuiltInTask(
        **_learner(splits, [rows for rows in (validation, splits.test) if rows], config),
        vehicles=[train.subset(rows) for rows in shares],
        test=splits.test,
        validation=validation or None,
        collect=streets,
        notices=(census.describe(splits.classes, seen, validation, splits.test), *splits.notices),
        metadata=census.metadata(splits.classes, None if splits.in_raw_units else train.pixels),
    )


def _learner(splits: datasets.Splits, public: list[Rows], config: Config) -> dict[str, Any]:
    """Return the task's model, and its losses where those are not the default."""
    shape, is_raw = tuple(splits.train.inputs.shape[1:]), splits.in_raw_units
    name = config.task.model or splits.model or models.default_for(shape, config.privacy.enabled)
    model: Callable[[], nn.Module]
    if pretrained.is_pretrained(name):
        pixels = scaling.pixel_scale(public) if is_raw else splits.train.pixels
        model = pretrained.maker(config.task, shape, splits.outputs, pixels)
    else:
        model = partial(models.build, name, shape, splits.outputs, splits.light_varies)
        if is_raw:
            model = partial(scaling.on_raw_inputs, model, scaling.input_statistics(public))
    if len(target_shape := tuple(splits.test.targets.shape[1:])) > 1:
        model = partial(models.with_outputs_of, target_shape, model)
    if splits.classes or not is_raw:
        return {"model": model}
    statistics = scaling.target_statistics(public)
    return {
        "model": partial(scaling.in_units, model, statistics),
        "loss": scaling.StandardisedError(statistics),
        "reported_loss": squared_error,
    }


def _validation_rows(splits: datasets.Splits, config: Config) -> tuple[Ints, Ints]:
    """Return the training rows that become validation data, and the others."""
    random, share = stream(config.seed, "validation"), config.task.validation
    if splits.tracks is None:
        order = random.permutation(len(splits.train))
        held = round(share * len(order))
        return order[:held], order[held:]
    # So few tracks would miss many classes by chance, and logit adjustment would aim at that.
    names, firsts = np.unique(splits.tracks, return_index=True)
    order = partition.stratified_order(splits.train.all_targets().numpy()[firsts], random)
    is_held = np.isin(splits.tracks, names[order[: round(share * len(order))]])
    return np.flatnonzero(is_held), np.flatnonzero(~is_held)


def _shares(train: Rows, config: Config, minimum: int = partition.MIN_EXAMPLES) -> list[Ints]:
    random, vehicles = stream(config.seed, "partition"), config.fleet.size
    if config.task.partition == "iid":
        return partition.iid(len(train), vehicles, random)
    targets = train.all_targets().numpy()
    groups = partition.groups_of(targets, targets)
    return partition.dirichlet(groups, vehicles, config.task.dirichlet_alpha, random, minimum)


def _track_shares(train: Rows, tracks: Ints, config: Config) -> list[Ints]:
    """Share the tracks out as if each were one example."""
    names, firsts = np.unique(tracks, return_index=True)
    shares = _shares(train.subset(firsts), config, minimum=1)
    return [np.flatnonzero(np.isin(tracks, names[share])) for share in shares]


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


def _streets(
    train: Rows, tracks: Ints | None, splits: datasets.Splits, config: Config, history: History
) -> Streets:
    random, targets = stream(config.seed, "partition"), train.all_targets().numpy()
    alphas = np.full(DISTRICTS, config.task.dirichlet_alpha)
    proportions = random.dirichlet(alphas, max(splits.outputs, partition.DECILES))
    groups = partition.groups_of(targets, splits.test.all_targets().numpy())
    if tracks is None:
        pair = train.inputs.numpy()[train.rows], targets
        draws = partition.uniforms(pair, f"place {config.seed}")
    else:
        draws = random.random(tracks.max() + 1)[tracks]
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
