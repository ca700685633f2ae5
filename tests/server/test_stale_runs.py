"""Nothing old is taken for new, and nothing damaged for whole."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from sojourn import simulate
from sojourn.cli import app
from sojourn.config import plugins
from sojourn.errors import InputError
from sojourn.report import comparison_page
from tests import small_task
from tests.server.test_resume import break_off
from tests.stage import table

RULE = "from sojourn.strategies import AVFL\nclass Mine(AVFL):\n    pass\n"
AUGMENTED = """
import os
class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 50
    def __getitem__(self, row):
        return x[row] + 0.1 * torch.randn(4) + {noise}, y[row]
task = Task(model, [Noisy()] * 6, (x, y))
"""


def write_data(path, first=0.0):
    x = np.random.default_rng(0).normal(size=(600, 3))
    x[0, 0] = first
    np.savez(path, x=x, y=(x[:, 1] > 0).astype(int))


def write_trace(path, metres):
    rows = (f"{car},{t},{car + metres * t},0\n" for car in range(8) for t in range(99))
    path.write_text("id,time,x,y\n" + "".join(rows))


@pytest.fixture
def config(tmp_path):
    write_data(tmp_path / "data.npz")
    write_trace(tmp_path / "trace.csv", 1)
    (tmp_path / "rule.py").write_text("import part\n" + RULE)
    (tmp_path / "part.py").write_text("RATE = 1\n")
    return small_task.SETTINGS | {
        "task.name": tmp_path / "data.npz",
        "traffic.source": tmp_path / "trace.csv",
        "strategy.name": f"{tmp_path}/rule.py:Mine",
        "scheduler.predictor": "kinematic",
        "fleet.size": 8,
        "rounds": 3,
        "checkpoint-every-s": 0,
        "out": tmp_path / "out",
    }


@pytest.mark.parametrize(
    ("edit", "subject"),
    [
        (lambda folder: write_data(folder / "data.npz", first=1e-3), "data"),
        (lambda folder: write_trace(folder / "trace.csv", 2), "traffic"),
        (lambda folder: (folder / "part.py").write_text("RATE = 20\n"), "code"),
    ],
)
@pytest.mark.parametrize("finished", [False, True])
def test_a_run_does_not_resume_on_other_contents(config, tmp_path, edit, subject, finished):
    simulate(config) if finished else break_off(config, 3)
    edit(tmp_path)
    before = {path: path.read_bytes() for path in config["out"].iterdir()}
    with pytest.raises(InputError, match=f"The {subject} .*has changed"):
        simulate(config, resume=True)
    assert before == {path: path.read_bytes() for path in config["out"].iterdir()}


@pytest.mark.parametrize("noise", ["0", "os.urandom(1)[0] / 999"])
def test_random_augmentation_is_no_change(tmp_path, noise):
    values = small_task.write(tmp_path) | {"rounds": 3, "out": tmp_path / "out"}
    with (tmp_path / "small.py").open("a") as file:
        file.write(AUGMENTED.format(noise=noise))
    break_off(values | {"checkpoint-every-s": 0}, 3)
    assert simulate(values, resume=True).rounds == 3


def test_a_second_run_in_one_process_runs_the_edited_code(tmp_path):
    (tmp_path / "outer.py").write_text("from inner import VALUE")
    for value in (1, 222):
        (tmp_path / "inner.py").write_text(f"VALUE = {value}")
        assert plugins.load(f"{tmp_path}/outer.py:VALUE", "task.name") == value


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def test_damage_is_named_and_never_resumed_from(config, tmp_path):
    break_off(config, 3)
    whole = shutil.copytree(out := config["out"], tmp_path / "whole")
    size = (out / "checkpoint.safetensors").stat().st_size
    damages = [
        ("rounds.csv", lambda path: path.unlink()),
        ("attempts.csv", lambda path: path.write_text("round\n")),
        ("attempts.csv", lambda path: flip(path, 200)),
        ("inputs.json", lambda path: path.write_text("{")),
        ("summary.json", lambda path: path.write_text("{")),
        ("checkpoint.safetensors", lambda path: path.write_bytes(b"")),
        *(
            ("checkpoint.safetensors", lambda path, at=at: flip(path, at))
            for at in (3, 30, size // 2, size - 9)
        ),
    ]
    for name, damage in damages:
        shutil.rmtree(out)
        damage(shutil.copytree(whole, out) / name)
        with pytest.raises(InputError, match=name):
            simulate(config, resume=True)


def test_a_comparison_is_fair_and_runs_again_only_what_has_changed(tmp_path):
    (tmp_path / "rule.py").write_text(RULE)
    names = f"avfl,fedasync,flwr.serverapp.strategy:FedAvg,{tmp_path}/rule.py:Mine"
    values = small_task.write(tmp_path) | {
        "strategy.server-momentum": 0.3,
        "strategy.recipe": "paper",
    }
    arguments = ["compare", *(f"--set={key}={value}" for key, value in values.items())]
    arguments += [f"--vary=strategy.name={names}", "--seeds=1", f"--out={tmp_path}/out"]

    def compare():
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output, table(tmp_path / "out/results.csv")

    output, rows = compare()
    assert len({row["virtual_s"] for row in rows}) == 1
    assert 30 <= int(rows[0]["rounds"]) < 40  # the time of its 30, rounded up to a second
    assert int(rows[1]["rounds"]) > 100  # its rounds are single updates
    assert [row["strategy.server-momentum"] for row in rows] == ["0.3", "0.3", "0.0", "0.3"]
    for text in (output, (tmp_path / "out/report.html").read_text()):
        assert "strategy.server-momentum" in text

    (tmp_path / "rule.py").write_text(
        RULE.replace("pass", "change = lambda s, u: 0 * sum(each.delta for each in u)")
    )
    record = tmp_path / "out" / rows[2]["run"] / "inputs.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": "0.0.1"}))
    _, again = compare()
    assert [new == old for new, old in zip(again, rows, strict=True)] == [True, True, False, False]
    assert float(again[3]["loss"]) > 2 * float(rows[3]["loss"])
    assert len(list(tmp_path.glob("out/outdated/runs/*/model.safetensors"))) == 2


@pytest.mark.parametrize(
    ("line", "edited"),
    [("epsilon = 8.0", "epsilon = 1.0"), ("seeded = true", "seeded = false"), ('"avfl"', '"ruan"')],
)
def test_an_edited_configuration_does_not_resume(tmp_path, line, edited):
    values = small_task.write(tmp_path) | {"privacy.enabled": True, "privacy.seeded": True}
    break_off(values | {"checkpoint-every-s": 0, "rounds": 3, "out": tmp_path / "out"}, 2)
    stored = tmp_path / "out/config.toml"
    stored.write_text(stored.read_text().replace(line, edited))
    result = CliRunner().invoke(app, ["run", "--resume", "--out", str(stored.parent)])
    assert (result.exit_code, "was run with" in result.output) == (2, True)


def test_a_subclass_resumes_with_the_state_that_it_did_not_name(tmp_path):
    change = "def change(self, updates):\n        self.calls += 1\n"
    change += "        return super().change(updates) / self.calls\n    calls = 0"
    (tmp_path / "rule.py").write_text(RULE.replace("pass", change))
    values = small_task.write(tmp_path) | {"strategy.name": f"{tmp_path}/rule.py:Mine", "rounds": 4}
    whole = simulate(values | {"out": tmp_path / "whole"})
    break_off(values := values | {"checkpoint-every-s": 0, "out": tmp_path / "broken"}, 3)
    assert simulate(values, resume=True).loss == whole.loss


def test_a_run_twice_over_is_not_two_seeds(tmp_path):
    values = small_task.write(tmp_path) | {"rounds": 1}
    folders = [simulate(values | {"out": tmp_path / name}).folder for name in "ab"]
    header, row = comparison_page.write(folders, tmp_path / "report.html")
    assert row[header.index("Runs")] == "1"
