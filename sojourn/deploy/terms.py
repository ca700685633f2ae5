"""Check the terms on which a node takes part, and describe them to its owner."""

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Self

from sojourn.config import Config, settings
from sojourn.config.plugins import is_reference
from sojourn.config.recipes import RADIO_TASK
from sojourn.deploy.beacons import Role
from sojourn.deploy.documents import Invitation
from sojourn.errors import InputError, RefusedError
from sojourn.privacy import keys
from sojourn.privacy.budget import describe_guarantee
from sojourn.privacy.keys import Roster

MIN_COHORT, HELPERS = "secure-aggregation.min-cohort", "secure-aggregation.helpers"
# These are always written to a node, so that no later default changes what its owner was shown.
_SHOWN = ("privacy.epsilon", "privacy.delta", "secure-aggregation.enabled", MIN_COHORT, HELPERS)
_INVITED_KEYS = (
    *_SHOWN,
    *("seed", "rounds", "round.vehicles", "fleet.size", "fleet.declared-examples"),
    *("privacy.enabled", "privacy.clip", "privacy.turns"),
)
_PATH_KEYS = ("task.name", "task.path")
_MAKERS: dict[keys.Maker, str] = {
    "operator": "the operator made its keys",
    "owner": "the operator says that its owner made its keys",
    "unknown": "it is not recorded who made its keys",
}


def is_for_nodes(key: str) -> bool:
    """Say whether an invitation may hold this setting."""
    return key in _INVITED_KEYS or key.startswith(("task.", "train."))


def check_private(config: Config) -> None:
    """Raise for settings under which no real node trains, whoever agrees to them."""
    if (task := config.task.name) == RADIO_TASK:
        raise InputError("The radio task plays a simulated road, so it cannot be deployed.")
    # A file of data would be split, and its validation part would then be public.
    if task not in settings.NAMED_TASKS and not is_reference(task):
        raise InputError(
            "On real nodes, task.name is module:attribute, with public test and validation data."
        )
    check_no_plugins(config)
    if not config.privacy.enabled:
        raise InputError("A real node always trains with DP: leave privacy.enabled on.")
    if config.privacy.seeded:
        raise InputError("A real node always draws secret noise: set privacy.seeded=false.")


def check_no_plugins(config: Config) -> None:
    if config.client.mods or config.client.trainer or config.compression.name not in (None, "none"):
        raise InputError(
            "client.mods, client.trainer and compression.name work only in a simulation, since a "
            "real node sends nothing but its noised update. Leave them out."
        )


@dataclass(frozen=True)
class Terms:
    """A checked invitation. The node is given exactly the terms that its owner is shown."""

    invitation: Invitation
    values: dict[str, Any]  # by dotted key, each with its setting's type
    config: Config
    roster: Roster | None

    @classmethod
    def of(cls, invitation: Invitation) -> Self:
        values, config = check_invited(invitation.settings)
        roster = None
        if invitation.roster:
            try:
                roster = Roster.from_json(invitation.roster)
                roster.check(bytes.fromhex(invitation.authority))
            except RefusedError as error:
                raise InputError(f"The invitation cannot be used: {error}.") from None
        return cls(invitation, values, config, roster)

    def weaknesses(self, role: Role) -> list[str]:
        """List the terms that protect less than the defaults. A helper has no data to protect."""
        config, usual, found = self.config, Config(), []
        masks, usual_cohort = config.secure_aggregation, usual.secure_aggregation.min_cohort
        if masks.min_cohort < usual_cohort:
            found.append(f"the minimum cohort is {masks.min_cohort}, below {usual_cohort}")
        if role == "helper":
            return found
        if not masks.enabled:
            found.append("masks are off")
        if config.privacy.epsilon > usual.privacy.epsilon:
            found.append(f"ε is {config.privacy.epsilon}, above {usual.privacy.epsilon}")
        if config.privacy.delta > usual.privacy.delta:
            found.append(f"δ is {config.privacy.delta}, above {usual.privacy.delta}")
        if self._module and not self._module.endswith(".py"):
            found.append(f"the task runs the installed module {self._module}")
        return found

    def describe(self, role: Role, pinned: Collection[bytes]) -> list[str]:
        privacy, masks = self.config.privacy, self.config.secure_aggregation
        lines = [f"Server: {self.invitation.server}"]
        if role == "vehicle":
            guarantee = describe_guarantee(privacy.epsilon, privacy.delta)
            lines += [
                f"Task: {self._describe_task()}",
                f"Declared size: {self.config.fleet.declared_examples} records, which is public",
                f"Privacy: {guarantee}, over this vehicle's life",
                "Masks: on" if masks.enabled else "Masks: off, so the server sees each update",
            ]
        lines.append(f"Minimum cohort: {masks.min_cohort}")
        lines.append(f"Helpers: at least {masks.helpers}")
        if self.roster is None:
            return [
                *lines,
                "The invitation names no helpers, so the node will pin the first it hears of. "
                "Until you have checked them, expect no protection from the operator by masks.",
            ]
        lines += describe_helpers(self.roster, pinned)
        lines += describe_shortfall(keys.Floor(masks.min_cohort, masks.helpers), self.roster)
        return [*lines, describe_protection(self.roster)] if masks.enabled else lines

    @property
    def _module(self) -> str:
        return _module_of(self.values)

    def _describe_task(self) -> str:
        name = self.values.get("task.name", self.config.task.name)
        if not self._module:
            path = self.values.get("task.path")
            reads = f". It reads {path}, and takes a part of that to be public" if path else ""
            return f"{name}, whose code is Sojourn's own{reads}"
        if self._module.endswith(".py"):
            file = re.sub("^/box/", "trainer/", self._module).removeprefix("/")
            source = f"the file that you put at {file} in the node's folder"
        else:
            source = f"the module {self._module} in the node's image"
        return f"{name}. Its code is {source}. It runs with your data and keys, so read it first"


def check_invited(invited: Mapping[str, Any]) -> tuple[dict[str, Any], Config]:
    """Return an invitation's settings as a node stores them, and as it will read them."""
    values = settings.flatten(invited)
    for key, value in values.items():
        if not is_for_nodes(key):
            raise InputError(f"An invitation may not set {key!r}. Ask the operator for another.")
        if not str(value).isprintable():
            raise InputError(f"The invitation's setting {key!r} cannot be {value!r}.")
    values = {key: value for key, value in values.items() if value not in (settings.AUTO, None)}
    config = settings.load(values)
    check_private(config)
    if not config.fleet.declared_examples:
        raise InputError("The invitation lacks fleet.declared-examples. Ask the operator for it.")
    module = _module_of(values)
    if module.endswith(".py"):
        _check_mounted("task.name", module)
    elif module and module.partition(".")[0] in sys.stdlib_module_names:
        raise InputError(f"task.name names {module}, which is part of Python and holds no task.")
    if path := values.get("task.path"):
        _check_mounted("task.path", path)
    # Loading has made paths absolute on this machine, so those stay as they were written.
    typed = settings.dump(config) | {key: values[key] for key in _PATH_KEYS if key in values}
    return {key: typed[key] for key in (*values, *_SHOWN)}, config


def check_roster(roster: Roster, config: Config) -> None:
    """Raise if the server's settings promise more than the roster, which alone binds nodes."""
    masks = config.secure_aggregation
    if masks.enabled and masks.min_cohort > roster.min_cohort:
        raise InputError(
            f"{MIN_COHORT} is {masks.min_cohort}, but the roster was signed with "
            f"{roster.min_cohort}. Run `sojourn deploy sign`, and copy its files to the server."
        )
    if masks.enabled and masks.helpers > len(roster.helpers):
        raise InputError(
            f"{HELPERS} is {masks.helpers}, but the fleet was set up with {len(roster.helpers)}. "
            "Set it back, or make a new fleet."
        )


def choose_helpers(roster: Roster | None, fingerprints: Sequence[str]) -> tuple[bytes, ...]:
    """Return the helpers to pin: those that the owner names by fingerprint, or the usual ones."""
    if not fingerprints:
        return keys.helpers_to_pin(roster) if roster else ()
    known = {keys.fingerprint(key): key for key in (roster.helpers if roster else ())}
    for text in fingerprints:
        if text.lower() not in known:
            raise InputError(
                f"No helper of this fleet has the fingerprint {text!r}. "
                f"Its helpers are: {', '.join(known) or 'not named'}."
            )
    return tuple(known[text.lower()] for text in fingerprints)


def describe_helpers(roster: Roster, pinned: Collection[bytes] = ()) -> list[str]:
    lines = [
        f"  {keys.fingerprint(key)}: {_MAKERS[maker]}{' (pinned)' if key in pinned else ''}"
        for key, maker in roster.made_by.items()
    ]
    if pinned:
        lines.append("One pinned helper must stay on the roster, or the node stops training.")
    return lines


def describe_shortfall(floor: keys.Floor, roster: Roster) -> list[str]:
    try:
        floor.check_sizes(roster)
    except RefusedError as error:
        return [f"The node takes no part while {error}. That floor is set in its trainer.toml."]
    return []


def describe_protection(roster: Roster) -> str:
    if not roster.independent_helpers:
        return (
            "The operator made all helpers' keys, so masks give no protection from the operator, "
            "who can read each vehicle's noised update."
        )
    return (
        "Masks hide an update from the operator only if someone else alone holds a helper's keys. "
        "Sojourn cannot verify that: check the helper's fingerprint with its owner."
    )


def _module_of(values: Mapping[str, Any]) -> str:
    """Return the file or module that holds the task's code, or "" for a built-in task."""
    return str(values.get("task.name", "")).rpartition(":")[0]


def _check_mounted(key: str, text: str) -> None:
    parts = PurePosixPath(text).parts
    if parts[:2] not in (("/", "box"), ("/", "data")) or ".." in parts:
        raise InputError(f"{key} names {text}, but a node has files only under /box and /data.")
