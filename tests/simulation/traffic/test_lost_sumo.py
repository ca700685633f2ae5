"""A SUMO that goes away is a failure, and not the end of the traffic."""

import contextlib
import io
import itertools
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import traci
from flwr.serverapp.strategy import FedAvg
from sumolib.miscutils import getFreeSocketPort
from typer.testing import CliRunner

from sojourn import simulate
from sojourn.cli import app
from sojourn.config import settings
from sojourn.errors import InputError, RunFailedError
from sojourn.simulation import MobileGrid
from sojourn.simulation.traffic import cache, programs, sumo_frames
from sojourn.simulation.traffic.sources import open_traffic
from tests.stage import QUICK, Nodes, adds, arrays

ROAD = {"traffic.source": "highway", "roadside.positions": "500,0"}


@pytest.fixture(autouse=True)
def sumos(monkeypatch, tmp_path):
    """The programs that were started, the latest last. The cache is empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    started = []

    class Watched(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            started.extend([self] if "sumo" in command[0] else [])

    monkeypatch.setattr(subprocess, "Popen", Watched)
    return started


@pytest.fixture
def street(tmp_path):
    """A folder with a scenario of 2,000 s, which is more than a pipe holds."""
    line = ["--grid", "--grid.x-number", "2", "--grid.y-number", "1", "--grid.length", "900"]
    programs.run("netgenerate", [*line, "-o", "a.net.xml"], "a street", tmp_path)
    (tmp_path / "a.rou.xml").write_text(
        '<routes><flow id="f" from="A0B0" to="A0B0" period="3"/></routes>'
    )
    (tmp_path / "a.sumocfg").write_text(
        '<configuration><n v="a.net.xml"/><r v="a.rou.xml"/><end v="2000"/></configuration>'
    )
    return tmp_path


@contextlib.contextmanager
def opened(source, **more):
    with contextlib.ExitStack() as resources:
        yield open_traffic(settings.load({"traffic": {"source": source, **more}}), resources).frames


@pytest.mark.parametrize(
    ("ending", "live"),  # under TraCI, SUMO drives on after the gentler signals
    [
        (signal.SIGKILL, True),
        *((each, False) for each in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)),
    ],
)
def test_a_signal_to_sumo_is_a_failure_and_shortens_no_later_run(street, sumos, ending, live):
    with opened(street / "a.sumocfg", live=live) as frames:
        next(frames)
        sumos[-1].send_signal(ending)
        with pytest.raises(RunFailedError, match=r"SUMO was lost .*a\.sumocfg.*signal"):
            list(frames)
    with opened(street / "a.sumocfg") as frames:
        assert len(list(frames)) == 2000


def test_a_step_that_sumo_left_half_written_is_not_cached(street, sumos, monkeypatch):
    def until_the_chunks_last_step(pipe, classes):
        lines = [pipe.readline()]
        while not lines[-1].startswith(b"%d.00;" % (cache.CHUNK_FRAMES - 1)):
            lines.append(pipe.readline())
        sumos[-1].kill()
        return parse(io.BytesIO(b"".join(lines)), classes)

    parse = sumo_frames._parse
    monkeypatch.setattr(sumo_frames, "_parse", until_the_chunks_last_step)
    with pytest.raises(RunFailedError), opened(street / "a.sumocfg") as frames:
        list(frames)
    monkeypatch.setattr(sumo_frames, "_parse", parse)
    found = []
    for live in (False, True):
        with opened(street / "a.sumocfg", live=live, duration=cache.CHUNK_FRAMES) as frames:
            found.append(list(frames)[-1].trips)
    assert np.array_equal(*found)


@pytest.mark.parametrize("live", [False, True])
def test_a_run_that_lost_sumo_resumes_to_the_same_model(tmp_path, sumos, live):
    def kill_sumo(row):
        if row["round"] == 2:
            sumos[-1].kill()

    config = QUICK | ROAD | {"traffic.live": live, "task.model": "linear", "workers": 1}
    config |= {"rounds": 5, "checkpoint-every-s": 0, "round.vehicles": 2, "round.deadline": 10}
    if not live:  # the run must outlast what is read ahead
        config |= {
            "traffic.tempo": 3,
            "radio.overhead-s": 1,
            "rounds": 12,
            "traffic.length-m": 2000,
        }
    out = tmp_path / "lost"
    with pytest.raises(RunFailedError, match=f"SUMO was lost.*--resume --out {out}"):
        simulate(config | {"out": out}, kill_sumo)
    assert not (out / "summary.json").exists()
    rounds = []
    simulate(config | {"out": out}, lambda row: rounds.append(row["round"]), resume=True)
    assert rounds[0] > 2
    alone = simulate(config | {"out": tmp_path / "alone"}).folder
    for name in ("model.safetensors", "attempts.csv"):
        assert (out / name).read_bytes() == (alone / name).read_bytes()


def test_a_cut_connection_fails_a_users_own_app(monkeypatch):
    def remembered(*arguments, **options):
        connections.append(connect(*arguments, **options))
        return connections[-1]

    connections, connect = [], traci.connect
    monkeypatch.setattr(traci, "connect", remembered)
    with MobileGrid(Nodes(*[adds(examples=500)] * 3), ROAD | {"traffic.live": True}) as grid:
        connections[-1]._socket.shutdown(socket.SHUT_RDWR)
        with pytest.raises(RunFailedError, match="SUMO was lost") as caught:
            FedAvg(fraction_evaluate=0).start(grid, arrays(0.0))
    assert "resume" not in str(caught.value)


def test_losing_an_attached_sumo_exits_with_1_and_promises_no_resume(street, monkeypatch):
    def step_or_die(connection, time_s):
        if time_s > 40:
            sumo.kill()
            sumo.wait()
        return step(connection, time_s)

    port, step = getFreeSocketPort(), traci.connection.Connection.simulationStep
    monkeypatch.setattr(traci.connection.Connection, "simulationStep", step_or_die)
    config = QUICK | ROAD | {"traffic.source": f"traci://127.0.0.1:{port}", "rounds": 99}
    pairs = [f"--set={key}={value}" for key, value in (config | {"task.model": "linear"}).items()]
    command = [programs.program("sumo"), "-c", "a.sumocfg", "--remote-port", str(port)]
    sumo = subprocess.Popen(command, cwd=street, stdout=subprocess.DEVNULL)
    try:
        result = CliRunner().invoke(app, ["run", "--out", str(street / "out"), *pairs])
    finally:
        sumo.kill()
        sumo.wait()
    assert result.exit_code == 1
    assert "cannot be resumed" in " ".join(result.output.split())
    assert not (street / "out/summary.json").exists()


WINDOW = """#!{python}
import os, signal, subprocess, sys
sumo = subprocess.Popen([{sumo!r}, *sys.argv[1:]], stderr=subprocess.DEVNULL)
signal.signal(signal.SIGUSR1, lambda *_: sumo.kill())
sumo.wait()
{ending}
"""


@pytest.mark.parametrize("crashes", [False, True])
def test_a_closed_window_ends_the_traffic_and_a_crashed_one_fails(
    street, sumos, monkeypatch, crashes
):
    """The stand-in needs no display, and exits with 0 when it is closed, as sumo-gui does."""
    window, program = street / "sumo-gui", programs.program
    ending = "os.kill(os.getpid(), 9)" if crashes else ""
    window.write_text(WINDOW.format(python=sys.executable, sumo=program("sumo"), ending=ending))
    window.chmod(0o755)
    monkeypatch.setattr(programs, "program", lambda n: str(window) if "gui" in n else program(n))
    with opened(street / "a.sumocfg", gui=True) as frames:
        next(frames)
        sumos[-1].send_signal(signal.SIGUSR1)
        with pytest.raises(RunFailedError) if crashes else contextlib.nullcontext():
            assert len(list(frames)) < 1999


@pytest.mark.parametrize("live", [False, True])
def test_an_error_in_the_scenario_that_shows_late_is_named(street, live):
    (street / "a.rou.xml").write_text(
        '<routes><vehicle id="early" depart="0"><route edges="A0B0"/></vehicle><vehicle id="late" '
        'depart="5" departLane="7"><route edges="A0B0"/></vehicle></routes>'
    )
    with (
        pytest.raises(InputError, match="'late'"),
        opened(street / "a.sumocfg", live=live) as found,
    ):
        list(itertools.islice(found, 20))
