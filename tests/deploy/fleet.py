"""The demo, made by the real command and started from its compose file."""

import contextlib
import csv
import time
from dataclasses import dataclass
from pathlib import Path

from typer.testing import CliRunner

from sojourn.cli import app
from sojourn.config import settings
from sojourn.deploy.beacons import Overview
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.vault import FileVault
from tests.deploy.engine import Engine

DEMO = Path(__file__).parents[2] / "docker/demo.toml"


def deploy(*arguments, status=0):
    result = CliRunner().invoke(app, ["deploy", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result.output


@dataclass
class Fleet:
    folder: Path
    engine: Engine

    def table(self, name, run):
        path = self.folder / "server/results" / run / f"{name}.csv"
        return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []

    def overview(self):
        path = self.folder / "server/results/status.json"
        return Overview.model_validate_json(path.read_bytes())

    def spent(self, vehicle):
        return (
            Ledger(FileVault(self.folder / f"vehicle-{vehicle}/vault/node.vault")).account().spent
        )

    def start_run(self, name, **changes):
        path = self.folder / "server/public/settings.toml"
        path.write_text(
            settings.to_toml(settings.load(path, {"out": f"/results/{name}", **changes}))
        )

    def wait_for(self, condition, timeout_s=240):
        give_up_s = time.monotonic() + timeout_s
        while not (found := condition()):
            if time.monotonic() > give_up_s:
                logs = (self.engine.log(name)[-2000:] for name in ("desk", "superexec"))
                raise TimeoutError("\n".join([deploy("status", self.folder), *logs]))
            time.sleep(0.05)
        return found

    def wait_for_end(self, run):
        self.wait_for((self.folder / "server/results" / run / "summary.json").exists, 380)


@contextlib.contextmanager
def running(scratch, vehicles, changes):
    pairs = (f"--set={key}={value}" for key, value in changes.items())
    deploy("init", scratch / "fleet", DEMO, "--vehicles", vehicles, *pairs)
    with Engine(scratch / "fleet/compose.yaml", scratch) as engine:
        engine.start()
        yield Fleet(scratch / "fleet", engine)
