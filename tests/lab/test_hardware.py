import subprocess
import sys
import tomllib
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

from sojourn.cli import app
from sojourn.client.supervised import Supervised
from sojourn.client.training import Trainer
from sojourn.config import settings
from sojourn.lab import hardware
from sojourn.radio.factory import build_channel
from sojourn.radio.hardware import Hardware
from sojourn.tasks.task import Rows
from tests import small_task


@pytest.fixture
def machine(monkeypatch):
    """A clock on which a batch takes 20 ms and 1 ms a sample, or under DP 50 and 3 ms."""
    now_s, cost_ms, batch = [0.0], [], Rows.batch

    def costing(method, *ms):
        def train(*given):
            cost_ms[:] = ms
            return method(*given)

        return train

    def timed_batch(data, rows, *given, **named):
        now_s[0] += (cost_ms[0] + cost_ms[1] * len(rows)) / 1000 if cost_ms else 0
        return batch(data, rows, *given, **named)

    monkeypatch.setattr(Trainer, "train", costing(Trainer.train, 20, 1))
    monkeypatch.setattr(Trainer, "train_privately", costing(Trainer.train_privately, 50, 3))
    monkeypatch.setattr(Rows, "batch", timed_batch)
    return lambda: now_s[0]


@pytest.mark.parametrize(
    ("private", "batch_size", "step_ms"), [(False, 25, 45), (False, 1, 21), (True, 50, 200)]
)
def test_the_simulated_step_is_the_measured_one(tmp_path, machine, private, batch_size, step_ms):
    changes = {"privacy.enabled": private, "train.batch-size": batch_size}
    config = settings.load(small_task.write(tmp_path) | changes)
    fleet = hardware.measure(config, machine).fleet
    assert fleet["fleet.step-ms"] == (50 if private else 20)
    assert fleet.get("fleet.private-slowdown") == (3 if private else None)
    config = settings.load(config, fleet | {"privacy.seeded": True})  # each holds 100 examples
    sample_s = Hardware.draw(config, 6, build_channel(config)).sample_s
    assert 1000 * Supervised(config).step_cost * sample_s == pytest.approx([step_ms] * 6, 1e-3)


@pytest.mark.parametrize("times_ms", [[5, 4, 3, 2], [1, 4, 16, 64], [7, 7, 7, 7]])
def test_times_off_a_line_still_give_valid_settings_that_fit_the_runs_batch(times_ms):
    step_ms, sample_ms = hardware._line(np.array([2, 4, 8, 16]), np.array(times_ms, float), 16)
    assert (step_ms >= 0, sample_ms > 0) == (True, True)
    assert step_ms + 16 * sample_ms == pytest.approx(times_ms[-1])


def test_the_output_can_be_pasted_or_passed(tmp_path, machine, monkeypatch):
    monkeypatch.setattr(hardware, "measure", partial(hardware.measure, clock=machine))
    pairs = [f"--set={key}={value}" for key, value in small_task.write(tmp_path).items()]
    output = CliRunner().invoke(app, ["hardware", *pairs]).stdout
    pasted = settings.load(tomllib.loads(output))
    passed = settings.load(settings.parse_pairs(output.splitlines()[-1].split("--set ")[1:]))
    assert (pasted, pasted.fleet.step_ms) == (passed, 20)


def test_it_needs_neither_sumo_nor_ray():
    program = """
import sys
sys.modules |= dict.fromkeys(["ray", "sumo", "sumolib", "traci", "libsumo"])
from sojourn.cli import app
from sojourn.lab import hardware
hardware.TRIAL_S = 1e-3
app("hardware --set task.partition=road --set privacy.enabled=false".split())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert tomllib.loads(done.stdout)["fleet"]["sample-ms"] > 0
