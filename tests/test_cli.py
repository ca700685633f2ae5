import json
import re
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from sojourn.cli import app
from tests.stage import QUICK

SETTINGS = [f"--set={key}={value}" for key, value in QUICK.items()]


def sojourn(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "round=3"], "Did you mean 'rounds'"),
        (["--set", "rounds"], "KEY=VALUE"),
        (["absent.toml"], "No such file"),
        (["--set", "traffic.source=absent.sumocfg"], "absent.sumocfg"),
        (["--set", "task.name=mnist"], "task.name is not"),
        (["--set", "task.name=absent:task"], "No module named 'absent'"),
        (["--set", "strategy.name=avlf"], "it should be avfl"),
        (["--set", "strategy.options=speed=1"], "unexpected keyword argument 'speed'"),
        (["--set", "device=cuda:99"], "GPUs"),
        (["--set", "fleet.size=99999"], "examples to share"),
    ],
)
def test_bad_input_exits_2_with_one_message(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    result = sojourn("run", *arguments)
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert cause in result.output
    assert not list(tmp_path.iterdir())


def test_every_command_and_option_has_a_sentence_of_help():
    def parts(command):
        yield command
        yield from (each for each in command.params if each.param_type_name == "option")
        for each in getattr(command, "commands", {}).values():
            yield from parts(each)

    texts = [(part.name, part.help or "") for part in parts(get_command(app))]
    assert len(texts) > 60
    assert [name for name, text in texts if not re.fullmatch(r"(?s).+ .+\.\s*", text)] == []


def test_a_run_opens_no_network_connection(tmp_path):
    code = (
        "import os, sys\n"
        "outbound = ('socket.connect', 'socket.getaddrinfo', 'socket.sendto')\n"
        "sys.addaudithook(lambda event, _: event in outbound and os._exit(9))\n"
        "from sojourn.cli import app; app()"
    )
    command = [sys.executable, "-c", code, "run", *SETTINGS]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    (folder,) = (tmp_path / "runs").iterdir()
    assert str(folder) in output
    assert "failed" not in json.loads((folder / "summary.json").read_text())["outcomes"]


def test_a_new_app_runs_from_inside_its_folder(tmp_path, monkeypatch):
    assert sojourn("new", tmp_path / "My App").exit_code == 0
    assert sojourn("new", tmp_path / "My App").exit_code == 2
    monkeypatch.chdir(tmp_path / "My App")
    assert sojourn("run", "--out", "out").exit_code == 0
    assert "task.py:build" in (tmp_path / "My App/out/config.toml").read_text()
    assert json.loads((tmp_path / "My App/out/summary.json").read_text())["accuracy"] > 0.5
