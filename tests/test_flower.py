"""Real `flwr run`: a SuperLink, and nodes on Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from difflib import SequenceMatcher
from pathlib import Path

import httpx
import pytest
from sumolib.miscutils import getFreeSocketPort

from sojourn import scaffold, simulate

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def flwr_run(tmp_path_factory):
    """Starts the SuperLink that `flwr run` would leave running, so that we can end it."""
    home, port = tmp_path_factory.mktemp("flower"), getFreeSocketPort()
    env = os.environ | {"FLWR_HOME": str(home), "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port)}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--control-api-address", f"127.0.0.1:{getFreeSocketPort()}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    superlink = subprocess.Popen(command, env=env, cwd=home, start_new_session=True, **quiet)

    def flwr(*arguments):
        return subprocess.check_output(["flwr", *arguments], env=env, text=True, timeout=400)

    def run(app, config=None, *more):
        pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in (config or {}).items())
        output = flwr("run", str(app), "--stream", *(["-c", pairs] if pairs else []), *more)
        run_id = re.search(r"started run (\d+)", output)[1]
        (found,) = json.loads(flwr("ls", "--run-id", run_id, "--format", "json"))["runs"]
        return found["status"], output  # `flwr run` exits 0 even when the run failed

    try:
        while superlink.poll() is None:
            try:
                httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                break
            except httpx.TransportError:
                time.sleep(0.2)
        yield run
    finally:
        os.killpg(superlink.pid, signal.SIGKILL)
        superlink.wait()


def test_flower_gives_the_same_run_as_the_local_pool(flwr_run, tmp_path):
    config = {"rounds": 3, "traffic.source": "highway"}
    simulate(config | {"out": tmp_path / "local"})
    nodes = ["--federation-config", "num-supernodes=3"]
    status, output = flwr_run(ROOT / "app", config | {"out": str(tmp_path / "ray")}, *nodes)
    assert status == "finished:completed", output
    assert str(tmp_path / "ray") in output
    for name in ("attempts.csv", "model.safetensors"):
        assert (tmp_path / "ray" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


def test_a_new_app_runs_as_it_is(flwr_run, tmp_path):
    scaffold.new_app(tmp_path / "mine")
    status, output = flwr_run(tmp_path / "mine")
    assert status == "finished:completed", output
    assert float(re.search(r"Accuracy +([\d.]+)%", output)[1]) > 50


@pytest.mark.parametrize("name", ["plain", "avfl", "road"])
def test_the_examples_learn(flwr_run, name):
    status, output = flwr_run(ROOT / "examples" / name)
    assert status == "finished:completed", output
    assert float(re.search(r"Final accuracy: ([\d.]+)", output)[1]) > 0.9


@pytest.mark.parametrize("name", ["avfl", "road"])
def test_a_variant_differs_from_the_plain_app_by_five_lines_at_most(name):
    def lines(example):
        folder = ROOT / "examples" / example
        return "".join(
            (folder / n).read_text() for n in ("pyproject.toml", "blobs.py")
        ).splitlines()

    edits = SequenceMatcher(None, lines("plain"), lines(name)).get_opcodes()
    assert 0 < sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal") <= 5


def test_a_plain_app_is_masked_by_a_wrapper_and_a_mod(flwr_run, tmp_path):
    app = shutil.copytree(ROOT / "examples/plain", tmp_path / "masked")
    code = (app / "blobs.py").read_text()
    for plain, masked in [
        ("ClientApp()", "ClientApp(mods=[SecureAggregationMod(relayed_keys=True)])"),
        ("strategy.start", "SecureAggregation(strategy, relayed_keys=True).start"),
        ("import torch\n", "import torch\nfrom sojourn.client import SecureAggregationMod\n"),
        ("import torch\n", "import torch\nfrom sojourn.strategies import SecureAggregation\n"),
    ]:
        code = code.replace(plain, masked)
    (app / "blobs.py").write_text(code)
    status, output = flwr_run(app, None, "--federation-config", "num-supernodes=5")
    assert status == "finished:completed", output
    assert "25 delivered" in output
    assert float(re.search(r"Final accuracy: ([\d.]+)", output)[1]) > 0.9
