"""Settings that would have no effect on a run. To set one is an error."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from sojourn import strategies
from sojourn.client.supervised import Supervised
from sojourn.client.workload import Workload
from sojourn.config import Config, settings
from sojourn.config.plugins import is_reference
from sojourn.errors import InputError
from sojourn.rounds.round import Rule
from sojourn.scheduler.factory import arguments_of
from sojourn.strategies.flower_adapter import FlowerAdapter


@dataclass(frozen=True)
class Changes:
    """The keys that were changed on top of a base configuration, such as a file.

    A change may switch off settings of the base, as `privacy.enabled=false` does. The base is
    then not at fault, since it serves other runs too.
    """

    overridden: Collection[str] = ()
    varied: Collection[str] = ()

    def excuse(self, key: str, switch: str) -> bool:
        return switch in self.varied or (switch in self.overridden and key not in self.overridden)


NO_CHANGES = Changes()
DP = "privacy.enabled"


def find(config: Config, workload: Workload, strategy: Rule) -> dict[str, tuple[str, str]]:
    """Map each key that has no effect to the key that switches it off, and to the reason."""
    found: dict[str, tuple[str, str]] = {}
    for switch, reason, names in _rules(config, workload, strategy):
        keys = (key for key in settings.FIELDS if key.startswith(tuple(names.split())))
        found |= {key: (switch, reason) for key in keys if key not in (switch, *found)}
    # A user's task may put any setting to use. Our own loaders also look at some that they ignore.
    prefix = "" if is_reference(config.task.name) else "task."
    used = {key for key in workload.settings_read if key.startswith(prefix)}
    return {key: why for key, why in found.items() if key not in used}


def check(config: Config, unused: dict[str, tuple[str, str]], changes: Changes) -> Config:
    """Raise for an unused key that was set. Return the configuration without the excused ones."""
    values, defaults = settings.dump(config), settings.defaults_for(config)
    wasted = {key: why for key, why in unused.items() if values[key] != defaults[key]}
    # A stored run spells out the defaults of its recipe, which differ with and without DP.
    other = settings.defaults_for(settings.load(config, {DP: not config.privacy.enabled}))
    for key, (switch, reason) in wasted.items():
        was_default = values[key] == other[key] and changes.excuse(key, DP)
        if not (was_default or changes.excuse(key, switch)):
            raise InputError(f"{key}={values[key]} would have no effect: {reason}. Leave it out.")
    return settings.load(config, dict.fromkeys(wasted, settings.AUTO))


def _rules(config: Config, workload: Workload, strategy: Rule) -> Iterator[tuple[str, str, str]]:
    """Yield each switch with its reason, and the prefixes of the keys that it switches off."""
    yield "", "it times another app's nodes on a MobileGrid", "fleet.assumed-examples"
    if isinstance(workload, Supervised):
        yield from _task_rules(config, workload, strategy)
    else:
        keys = "train.batch-size train.momentum train.count-seen train.logit strategy.recipe"
        keys += " train.search train.decay"
        yield "task.name", "the radio task learns as the `edge` settings say", keys
        keys = "task.path task.split task.image-size task.partition task.dirichlet task.validation"
        yield "task.name", "the radio task has no data set", keys

    if not isinstance(strategy, strategies.AVFL):
        yield "strategy.name", "only `avfl` takes it", "strategy.amplification strategy.max-alpha"
    elif strategy.amplification == "none":
        yield "strategy.amplification", "strategy.amplification is none", "strategy.max-alpha"
    if isinstance(strategy, FlowerAdapter):
        keys = "strategy.server-momentum strategy.momentum-"
        yield "strategy.name", f"{strategy.name} runs as it is written", keys
    elif not config.strategy.server_momentum:
        yield "strategy.server-momentum", "there is no server momentum", "strategy.momentum-"

    taken = arguments_of(config)
    if not taken & {"policy_file", "config"}:
        yield "scheduler.name", "this scheduler takes no policy file", "scheduler.policy"
    if not taken & {"timeout_s", "config"}:
        yield "scheduler.name", "the scheduler is no service", "scheduler.timeout-s"
    if not taken & {"fairness_limit", "config"}:
        yield "scheduler.name", "this scheduler does not take it", "scheduler.fairness-limit"
    if config.scheduler.predictor != "learned":
        yield "scheduler.predictor", "the predictor is kinematic", "scheduler.predictor-weights"

    if config.privacy.enabled:
        yield "privacy.enabled", "under DP an update has its declared weight", "train.count-seen"
    else:
        keys = "privacy. fleet.private-slowdown fleet.declared-examples"
        yield "privacy.enabled", "privacy.enabled is false", keys
    if not config.secure_aggregation.enabled:
        switch = "secure-aggregation.enabled"
        yield switch, f"{switch} is false", "secure-aggregation."
    if (growth := config.round.growth) != "sigmoid":
        keys = "round.growth-" + (" round.first-vehicles" if growth == "constant" else "")
        yield "round.growth", f"round.growth is {growth}", keys
    if not config.early_stopping.patience:
        yield "early-stopping.patience", "early-stopping.patience is 0", "early-stopping."


def _task_rules(
    config: Config, workload: Supervised, strategy: Rule
) -> Iterator[tuple[str, str, str]]:
    if config.task.partition == "iid":
        yield "task.partition", "task.partition is iid", "task.dirichlet-alpha"
    yield "task.name", "this task does not read it", "task."
    yield "task.name", "it belongs to the radio task", "edge."
    if config.radio.access != "noma":
        yield "radio.access", "only NOMA has sub-channels", "radio.sub-channels"
    if config.traffic.source == "parked":
        keys = "round.deadline roadside. scheduler.predictor scheduler.margin traffic.tempo"
        yield "traffic.source", "parked vehicles are always in reach, and have no deadline", keys
    if workload.task.optimizer and not config.client.trainer:
        # FedNova is told the momentum, so that it can weigh the steps.
        momentum = "" if isinstance(strategy, strategies.FedNova) else " train.momentum"
        keys = f"train.learning-rate train.search train.decay{momentum}"
        yield "task.name", "the task makes its own optimizer", keys
    elif config.train.search:
        yield "train.search", "train.search chooses the rate", "train.learning-rate"
    if not workload.can_adjust_logits:
        yield "task.name", "it needs class labels and the default loss", "train.logit-adjustment"
