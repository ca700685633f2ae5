"""The supervisor registers the fleet's members with the SuperLink, and keeps the run going."""

import logging
import math
import os
import subprocess
import tempfile
import time
from pathlib import Path

import tomli_w
from filelock import lock_descriptor

from sojourn.config import flower_app, settings
from sojourn.deploy import certificates
from sojourn.deploy.compose import SCHEDULER_PORT, SUPERLINK_PORT
from sojourn.deploy.documents import SETTINGS, STATUS
from sojourn.deploy.registry import Registry
from sojourn.deploy.terms import check_roster
from sojourn.errors import InputError
from sojourn.privacy.keys import Roster
from sojourn.protocol.flower_internals import Control
from sojourn.protocol.masked_round import A_RUN_MAY_SET
from sojourn.server.folder import ALIVE
from sojourn.server.summary import Summary
from sojourn.storage.files import write_atomically

PERIOD_S = 2.0
START_S = 45.0  # a ServerApp has this long to start before another is tried

log = logging.getLogger("flwr.sojourn")


class Supervisor:
    def __init__(self, registry: Registry, public: Path, results: Path) -> None:
        self._registry, self._public, self._results = registry, public, results
        connection = {
            "address": f"127.0.0.1:{SUPERLINK_PORT}",
            "root-certificates": str(public / "ca.pem"),
        }
        self._control = Control(connection["address"], connection["root-certificates"])
        # In the usual place, so that `flwr` works for whoever opens a shell in this container.
        flower = tomli_w.dumps({"superlink": {"default": "fleet", "fleet": connection}})
        flower_app.write(
            Path(os.environ.get("FLWR_HOME", Path.home() / ".flwr")), {"config.toml": flower}
        )
        self._started_s, self._roster = -math.inf, registry.roster

    def run_forever(self) -> None:
        while True:
            try:
                self._registry.reload()
                self._register_members()
                self._registry.run_state = self._tend_run()
            except Exception as error:  # the SuperLink may be restarting, or a file half copied
                self._registry.run_state = f"waiting: {str(error).partition(chr(10))[0]}"
            write_atomically(
                self._results / STATUS, self._registry.overview().model_dump_json().encode()
            )
            time.sleep(PERIOD_S)

    def _register_members(self) -> None:
        members = (member for member in self._registry.members.values() if not member.revoked)
        names = {certificates.as_registered(member.node_key): member.name for member in members}
        nodes = self._control.nodes()
        for key in nodes.keys() - names:
            self._control.unregister(nodes.pop(key)[0])
        for key in names.keys() - nodes:
            nodes[key] = self._control.register(key), False
        self._registry.flower_nodes = {names[key]: node for key, node in nodes.items()}

    def _tend_run(self) -> str:
        """Start the run if it should be running and is not. Return its state, in words."""
        config = settings.load(self._public / SETTINGS)
        self._registry.run_folder = Path(config.out).name or "run"
        folder = self._results / self._registry.run_folder
        if summary := Summary.of_finished(folder):
            self._started_s = -math.inf
            return f"ended: {summary.stop_reason}"
        try:
            check_roster(Roster.from_json(self._registry.roster), config)
        except InputError as error:
            self._control.stop_runs()
            return f"waiting: {error}"
        with (self._results / ALIVE).open("a") as file:  # a ServerApp holds its lock until it dies
            alive = not lock_descriptor(file.fileno(), blocking=False)
        if alive and self._roster == self._registry.roster:
            self._started_s = min(self._started_s, time.monotonic() - START_S + 5 * PERIOD_S)
            return "running"
        if time.monotonic() - self._started_s > START_S:
            self._control.stop_runs()  # one that has died, or that has an old roster
            changes = {"out": str(folder), "scheduler.name": f"http://127.0.0.1:{SCHEDULER_PORT}"}
            # Spelled out, since a node would fill in the defaults of its own strategy.
            for_nodes = {key: settings.dump(config)[key] for key in A_RUN_MAY_SET}
            self._start(settings.given(config) | for_nodes | changes)
        failure = self._control.last_failure()
        return f"starting again after: {failure}" if failure else "starting"

    def _start(self, values: dict[str, settings.Scalar]) -> None:
        log.warning("Starting the run, from its checkpoint if it has one.")
        with tempfile.TemporaryDirectory() as scratch:
            flower_app.write(
                app := Path(scratch, "app"), flower_app.flower_app("sojourn-app", values)
            )
            subprocess.run(["flwr", "run", app], check=True, timeout=START_S)
        self._started_s, self._roster = time.monotonic(), self._registry.roster
