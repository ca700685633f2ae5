"""What the owner of a box sees before agreeing to a fleet's new helpers."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from sojourn.deploy import terms
from sojourn.deploy.boxes import VAULT
from sojourn.deploy.documents import ROSTER, TRAINER, TrainerSettings
from sojourn.errors import InputError, RefusedError
from sojourn.privacy import keys
from sojourn.privacy.vault import FileVault


class Proposal:
    """The helpers that a box would pin, of the newest roster that it has heard of."""

    def __init__(self, folder: Path, trusted: Sequence[str]) -> None:
        TrainerSettings.read(folder / "trainer" / TRAINER)  # raises unless it is a box's folder
        self._vault = FileVault(folder / "vault" / VAULT)
        if (copied := folder / "trainer" / ROSTER).exists():
            with contextlib.suppress(RefusedError):  # an older one changes nothing
                keys.note_roster(self._vault, keys.Roster.from_json(copied.read_text()))
        if (roster := keys.newest_roster(self._vault)) is None:
            raise InputError(
                f"The box has heard of no roster. Start it, or copy the fleet's to {copied}."
            )
        self._roster, self._floor = roster, keys.floor_of(self._vault)
        self._before = [bytes.fromhex(key) for key in self._floor.pinned]
        self._after = terms.choose_helpers(roster, trusted)

    @property
    def changes_pins(self) -> bool:
        return set(self._before) != set(self._after)

    def describe(self) -> list[str]:
        before, after, roster = self._before, self._after, self._roster
        lines = [
            f"Roster {roster.serial} has a minimum cohort of {roster.min_cohort}, and the helpers:",
            *terms.describe_helpers(roster, before),
        ]
        for key in (key for key in before if key not in after):
            gone = "" if key in roster.helpers else ", which has left the roster"
            lines.append(f"Agreeing unpins {keys.fingerprint(key)}{gone}.")
        lines += [f"Agreeing pins {keys.fingerprint(key)}." for key in after if key not in before]
        lines += terms.describe_shortfall(self._floor, roster)
        return [*lines, terms.describe_protection(roster)]

    def agree(self) -> None:
        keys.pin_helpers(self._vault, self._after)
