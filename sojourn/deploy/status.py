"""Describe the state of a deployment, from the files on its server."""

import csv
import time
from pathlib import Path

from sojourn.deploy.beacons import SILENCE_S, Node, Overview
from sojourn.deploy.documents import STATUS
from sojourn.deploy.terms import describe_helpers, describe_protection
from sojourn.errors import InputError
from sojourn.privacy.budget import rounded_up
from sojourn.privacy.keys import Roster

HEADER = ["Node", "State", "Position, m", "Step, ms", "Steps left", "ε spent, per record", "At δ"]


def describe(folder: Path) -> tuple[str, list[list[str]], list[str]]:
    """Return a line about the run, a table of the nodes, and lines about the roster.

    `folder` is the server's folder, or the one that holds it.
    """
    paths = (folder / results / STATUS for results in ("server/results", "results"))
    if (path := next(filter(Path.is_file, paths), None)) is None:
        raise InputError(f"{folder} is not the folder of a server that has been started.")
    overview = Overview.model_validate_json(path.read_bytes())
    line = f"Run: {overview.run_state}"
    if (age_s := time.time() - overview.time_s) > 6 * SILENCE_S:
        line = f"The registry has been silent for {age_s:.0f} s. At that time: {line}"
    if (rounds := path.parent / overview.run_folder / "rounds.csv").is_file():
        for last in list(csv.DictReader(rounds.read_text().splitlines()))[-1:]:
            line += f", round {last['round']}, delivered {last['delivered']} of {last['scheduled']}"
            line += f", accuracy {float(last['accuracy']):.1%}" if last["accuracy"] else ""
    roster = Roster.from_json(overview.roster)
    about_roster = [
        f"The minimum cohort is {roster.min_cohort}, and the helpers are:",
        *describe_helpers(roster),
        describe_protection(roster),
    ]
    return line, [HEADER, *(_row(overview, node) for node in overview.nodes)], about_roster


def _row(overview: Overview, node: Node) -> list[str]:
    state = "online" if node.online else "no SuperNode"
    state = "refuses the roster" if node.refuses_roster else state
    state = "revoked" if node.revoked else state if overview.hears(node) else "silent"
    if (status := node.status) is None:
        return [node.name, state, "", "", "", "", ""]
    return [
        node.name,
        state,
        "{:.0f}, {:.0f}".format(*status.fix.position) if status.fix else "unknown",
        f"{1e3 * status.step_s:.1f}",
        f"{status.steps_left} of {status.lifetime_steps}",
        f"{rounded_up(status.epsilon_spent)} of {rounded_up(status.epsilon)}",
        str(status.delta or "not reported"),
    ]
