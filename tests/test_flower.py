"""Real `flwr run`: a SuperLink, and nodes on Ray."""

import json
import re
import shutil
from difflib import SequenceMatcher
from pathlib import Path

import pytest

from sojourn import simulate
from sojourn.config import flower_app
from tests import small_task
from tests.processes import simulating_superlink

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def flwr_run(tmp_path_factory):
    with simulating_superlink(tmp_path_factory.mktemp("flower")) as run:
        yield run


def test_flower_gives_the_same_run_as_the_local_pool(flwr_run, tmp_path):
    config = {"rounds": 3, "traffic.source": "highway"}
    simulate(config | {"out": tmp_path / "local"})
    nodes = ["--federation-config", "num-supernodes=3"]
    status, output = flwr_run(ROOT / "app", config | {"out": str(tmp_path / "ray")}, *nodes)
    assert status == "finished:completed", output
    assert str(tmp_path / "ray") in output
    for name in ("attempts.csv", "model.safetensors"):
        assert (tmp_path / "ray" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


def test_flower_runs_a_users_mod_trainer_and_codec(flwr_run, tmp_path):
    folder = ROOT / "examples/extending"
    config = small_task.write(tmp_path) | {
        "rounds": 2,
        "strategy.name": f"{folder}/scaffold.py:Scaffold",
        "client.trainer": f"{folder}/scaffold.py:ScaffoldTrainer",
        "client.mods": f"{folder}/poisoning.py:poison",
        "compression.name": f"{folder}/top_k.py:TopK",
    }
    assert simulate(config | {"out": tmp_path / "local"}).delivered == 12
    status, output = flwr_run(ROOT / "app", config | {"out": str(tmp_path / "ray")})
    assert status == "finished:completed", output
    for name in ("attempts.csv", "model.safetensors"):
        assert (tmp_path / "ray" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


def test_a_new_app_runs_as_it_is(flwr_run, tmp_path):
    flower_app.new_app(tmp_path / "mine")
    status, output = flwr_run(tmp_path / "mine")
    assert status == "finished:completed", output
    assert float(re.search(r"Accuracy +([\d.]+)%", output)[1]) > 50


@pytest.mark.parametrize("name", ["plain", "avfl", "road"])
def test_the_examples_learn(flwr_run, name):
    status, output = flwr_run(ROOT / "examples" / name)
    assert status == "finished:completed", output
    assert (accuracy := float(re.search(r"Final accuracy: ([\d.]+)", output)[1])) > 0.9
    if name == "road":
        folder = Path(re.search(r"Wrote the run to (\S+)", output)[1])
        summary = json.loads((folder / "summary.json").read_text())
        assert summary["accuracy"] == pytest.approx(accuracy, abs=0.001)
        assert "highway" in (folder / "report.html").read_text()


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
