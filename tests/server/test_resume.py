import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sojourn import simulate
from sojourn.config import settings
from sojourn.errors import InputError, RunFailedError
from sojourn.storage.state import Decoder
from tests.stage import QUICK, table

BASE = QUICK | {
    "rounds": 6,
    "traffic.source": "highway",
    "task.model": "linear",
    "train.epochs": 30,
}
BASE |= {"checkpoint-every-s": 0, "evaluate-every": 2, "fleet.sample-ms": 99}
PRIVATE = {
    "privacy.enabled": True,
    "secure-aggregation.enabled": True,
    "train.epochs": 9,
    "round.vehicles": 12,
}
KINDS = {
    "synchronous": {"strategy.server-momentum": 0.5, "scheduler.name": "random"},
    "asynchronous": {"strategy.name": "fadas"},
    "private": PRIVATE | {"scheduler.name": "mamba"},
    "private and asynchronous": PRIVATE | {"strategy.name": "fedbuff"},
    "stock": {"strategy.name": "flwr.serverapp.strategy:FedAdam"},
}


class PowerCutError(Exception):
    pass


def results(folder):
    rounds = [row | {"wall_s": None} for row in table(folder / "rounds.csv")]
    names = ("model.safetensors", "attempts.csv", "departures.csv", "scene.json")
    summary = json.loads((folder / "summary.json").read_text()) | {"wall_s": None}
    return rounds, summary, [(folder / name).read_bytes() for name in names]


def break_off(config, after_round):
    def cut(row):
        if row["round"] == after_round:  # its rows are written, and its checkpoint is not
            raise PowerCutError

    with pytest.raises(PowerCutError):
        simulate(config, cut, resume=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_equals_one_left_alone(tmp_path, kind):
    simulate(BASE | KINDS[kind] | {"out": tmp_path / "alone"})
    config = BASE | KINDS[kind] | {"out": tmp_path / "resumed"}
    for number in (1, 3, 6):
        break_off(config, number)
    rounds = []
    simulate(config | {"workers": 1}, lambda row: rounds.append(row["round"]), resume=True)
    assert rounds == [6]
    assert results(tmp_path / "resumed") == results(tmp_path / "alone")
    assert simulate(config, pytest.fail, resume=True).rounds == 6


def test_other_settings_cannot_resume_a_run(tmp_path):
    break_off(BASE | {"out": tmp_path}, 2)
    with pytest.raises(InputError, match="seed=0, and not 1"):
        simulate(BASE | {"out": tmp_path, "seed": 1}, resume=True)


def test_a_full_disk_is_named_and_the_last_checkpoint_still_opens(tmp_path, monkeypatch):
    def fill_disk(row):
        if row["round"] == 3:
            monkeypatch.setattr(os, "replace", no_room)

    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(RunFailedError, match=r"No space left.*--resume"):
        simulate(BASE | {"out": tmp_path}, fill_disk)
    monkeypatch.undo()
    rounds = []
    simulate(BASE | {"out": tmp_path}, lambda row: rounds.append(row["round"]), resume=True)
    assert rounds == [3, 4, 5, 6]


def test_a_checkpoint_cannot_name_foreign_code():
    for name in ("os:system", "sojourn.simulation.local:simulate"):
        with pytest.raises(ValueError, match="no known kind"):
            Decoder(b"").decode(["record", name, {}])


def processes_in(folder):
    """Those whose temporary folder it is: the run, its workers and its SUMO."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            found += [pid] * (
                f"TMPDIR={folder}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes()
            )
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_a_run_that_goes_on(tmp_path, ending):
    pairs = [f"--set={key}={value}" for key, value in (BASE | {"rounds": 14}).items()]
    command = [sys.executable, "-m", "sojourn", "run", "--out", str(tmp_path / "out")]
    env = os.environ | {"TMPDIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    options = {"env": env, "text": True, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(
        [*command, *pairs],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        next(line for line in process.stderr if line.startswith("Round 2/"))
        assert len(processes_in(tmp_path)) >= 3
        (os.killpg if ending == signal.SIGINT else os.kill)(process.pid, ending)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == (130 if ending == signal.SIGINT else -9)
    for _ in range(100):
        time.sleep(0.1 * bool(processes_in(tmp_path)))
    assert not processes_in(tmp_path)
    subprocess.run([*command, "--resume"], check=True, **options)
    assert [int(row["round"]) for row in table(tmp_path / "out/rounds.csv")] == list(range(1, 15))


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name
)
def test_what_a_release_stored_still_resumes(stored, tmp_path):
    """Each folder is a run that was broken off after round 3. Add one for each new format."""
    folder, rounds = shutil.copytree(stored, tmp_path / "run"), []
    config = settings.load(folder / "config.toml", {"out": folder})
    summary = simulate(config, lambda row: rounds.append(row["round"]), resume=True)
    assert rounds == [3, 4]
    assert summary.scheduled == len(table(folder / "attempts.csv"))
    assert "failed" not in summary.outcomes
