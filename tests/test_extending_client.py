"""The examples of a trainer, a codec and a mod."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from sojourn import simulate
from sojourn.config import settings
from tests import small_task
from tests.stage import table

EXAMPLES = Path(__file__).parent.parent / "examples/extending"
PUBLIC = {"sojourn", "sojourn.client", "sojourn.strategies"}
# One weight w, from 0. The two vehicles' gradients are w - 1 and 4w + 8, which cancel at w = -1.4.
DRIFT = """
import torch
from sojourn import Task

def model():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    return layer

def loss(outputs, targets):
    return (outputs - targets).square().mean() / 2

data = [(torch.tensor([[x]]), torch.tensor([[y]])) for x, y in [(1.0, 1.0), (2.0, -4.0)]]
task = Task(model, data, (torch.ones(4, 1), torch.full((4, 1), -1.4)), loss=loss)
"""
WIDE = "model = lambda: nn.Sequential(nn.Linear(4, 1000), nn.ReLU(), nn.Linear(1000, 3))"
WIDE_WEIGHTS = 8003


def command_of(name):
    """The settings of the command at the top of an example."""
    pairs = settings.parse_pairs(re.findall(r"--set (\S+)", (EXAMPLES / name).read_text()))
    return settings.anchor_code(pairs, EXAMPLES.parent.parent)


def attempt_bytes(summary, server_round):
    rows = table(summary.folder / "attempts.csv")
    return np.mean([float(row["bytes"]) for row in rows if row["round"] == str(server_round)])


@pytest.mark.parametrize("name", ["scaffold.py", "top_k.py", "poisoning.py"])
def test_an_example_is_short_and_imports_only_public_names(name):
    source = (EXAMPLES / name).read_text()
    modules = {node.module for node in ast.walk(ast.parse(source)) if hasattr(node, "module")}
    assert len(source.splitlines()) <= 60
    assert {module for module in modules if module.startswith("sojourn")} <= PUBLIC


def drifted(folder, changes):
    (folder / "drift.py").write_text(DRIFT)
    own = {"task.name": f"{folder}/drift.py:task", "round.vehicles": 2, "train.momentum": 0}
    own |= {"train.epochs": 2, "train.learning-rate": 0.125, "evaluate-every": 0}
    own |= {"strategy.recipe": "paper"}
    out = folder / f"run {len(list(folder.iterdir()))}"
    simulate(small_task.SETTINGS | changes | own | {"out": out})
    return load_file(out / "model.safetensors")["weight"].item()


def test_scaffold_takes_the_steps_that_were_worked_by_hand(tmp_path):
    # Round 1 ends at 15/64 and -3/2, so w = -81/128, c_i = -15/16 and 6, and c = 81/32.
    # Round 2 corrects by ±111/32. Two steps at a slope of a move by (2 - a/8)/8 first gradients.
    w = -81 / 128
    moves = 15 / 64 * (w - 1 + 111 / 32), 3 / 16 * (4 * w + 8 - 111 / 32)
    found = drifted(tmp_path, command_of("scaffold.py") | {"rounds": 2})
    assert found == pytest.approx(w - sum(moves) / 2, abs=1e-6)


def test_scaffold_finds_the_optimum_that_fedavg_drifts_from(tmp_path):
    scaffold = drifted(tmp_path, command_of("scaffold.py") | {"rounds": 20})
    fedavg = drifted(tmp_path, {"strategy.name": "fedavg", "rounds": 20})
    assert scaffold == pytest.approx(-1.4, abs=1e-3)
    assert fedavg == pytest.approx(-9 / 7, abs=1e-3)  # where 15(w - 1) + 12(4w + 8) = 0


def test_scaffold_doubles_the_bytes(tmp_path):
    config = small_task.write(tmp_path, WIDE) | {"rounds": 2}
    plain = simulate(config | {"out": tmp_path / "plain"})
    scaffold = simulate(config | command_of("scaffold.py") | {"out": tmp_path / "scaffold"})
    assert attempt_bytes(scaffold, 2) / attempt_bytes(plain, 2) == pytest.approx(2, abs=0.03)


def test_top_k_sends_a_tenth_of_the_bytes_and_still_learns(tmp_path):
    config = small_task.write(tmp_path, WIDE) | {"rounds": 5, "train.learning-rate": 0.01}
    plain = simulate(config | {"out": tmp_path / "plain"})
    sparse = simulate(config | command_of("top_k.py") | {"out": tmp_path / "sparse"})
    # 401 values go with their indices. Two arrays fewer also save their headers of 128 bytes.
    saved = 4 * WIDE_WEIGHTS - 8 * 401 + 2 * 128
    assert attempt_bytes(plain, 5) - attempt_bytes(sparse, 5) == pytest.approx(saved, abs=80)
    assert sparse.first_scores["accuracy"] < 0.7 < 0.9 < sparse.accuracy


def test_poison_ruins_the_mean_and_not_the_median(tmp_path):
    config = small_task.write(tmp_path) | command_of("poisoning.py") | {"rounds": 6}
    config |= {"strategy.recipe": "paper"}
    median = simulate(config | {"out": tmp_path / "median"})
    mean = simulate(config | {"out": tmp_path / "mean", "strategy.name": "fedavg", "rounds": 2})
    assert median.accuracy > 0.9
    assert mean.accuracy < 0.2
