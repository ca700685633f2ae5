"""Each page's shell commands, in order, on stand-ins for the reader's files and cut short."""

import contextlib
import re
import shlex
import shutil

import pytest
from sumolib.miscutils import getFreeSocketPort
from typer.testing import CliRunner

from sojourn.cli import app
from sojourn.simulation.traffic import generated
from tests.processes import environment, serving
from tests.test_docs import PAGES, ROOT

# These need a SuperLink, Docker or a fresh machine.
RUN_ELSEWHERE = {
    "make run": "a fresh clone; its command is `sojourn run`",
    "make test": ".ci/run",
    "make demo": "tests/deploy/test_demo.py, but for Docker itself",
    "sojourn deploy status docker/demo": "tests/deploy/test_demo.py",
    "flwr run app --stream": "tests/test_flower.py",
    "flwr run my-app --stream": "tests/test_flower.py",
    """flwr run app --stream --run-config 'rounds=10 traffic.source="highway"'""": "likewise",
}
SMALL = "--set rounds=1 --set train.epochs=1 --set report=false --set evaluate-every=0"
CUT_SHORT = {
    "run --resume": "",
    "run --set task.name=radio": f"{SMALL} --set traffic.duration=20 --set edge.updates=1",
    "run": SMALL,
    "compare experiments": f"{SMALL} --seeds 1 --set task.name=fashion-mnist-sample",
    "compare": f"{SMALL} --seeds 1 --set privacy.enabled=false --set workers=1",
    "scheduler evaluate": "--set rounds=2 --seeds 1 --no-adaptability --schedulers greedy",
    "scheduler train": "--set rounds=1 --episodes 2 --set traffic.source=highway",
}
STAND_INS = {"=fashion-mnist ": "=fashion-mnist-sample ", "SOURCE": "highway"}
COMMANDS = {
    page.name: commands
    for page in PAGES
    if (
        commands := [
            command
            for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
            for line in block.replace("\\\n", "").splitlines()
            if (command := line.partition("#")[0].strip())
        ]
    )
}


def lay_out(folder):
    for name in ("examples", "experiments"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "my.toml").write_text("seed = 1\n")
    (folder / "cabs").mkdir()
    (folder / "cabs/1.txt").write_text("".join(f"44.5 {11 + t / 1e4} 0 {t}\n" for t in range(60)))
    generated.highway(folder, seed=0)
    inputs = '<net-file value="road.net.xml"/><route-files value="cars.rou.xml"/>'
    (folder / "my-town.sumocfg").write_text(f"<configuration>{inputs}</configuration>")
    nodes = "".join(f'<node id="{n + 1}" lat="44.5" lon="{11 + n / 200}"/>' for n in range(4))
    street = '<tag k="highway" v="primary"/><tag k="lanes" v="6"/>'
    ways = "".join(
        f'<way id="{n}"><nd ref="{n}"/><nd ref="{n + 1}"/>{street}</way>' for n in (1, 2, 3)
    )
    (folder / "city.osm").write_text(f'<osm version="0.6">{nodes}{ways}</osm>')


@pytest.mark.parametrize("page", COMMANDS)
def test_a_pages_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out(tmp_path)
    port = getFreeSocketPort()
    with contextlib.ExitStack() as servers:
        for command in (each for each in COMMANDS[page] if each not in RUN_ELSEWHERE):
            program, _, rest = f"{command} ".partition(" ")
            assert program == "sojourn"
            for real, stand_in in (STAND_INS | {":8470": f":{port}"}).items():
                rest = rest.replace(real, stand_in)
            rest += next((more for start, more in CUT_SHORT.items() if rest.startswith(start)), "")
            if rest.startswith("scheduler serve"):
                serve = ["sojourn", *shlex.split(rest), f"--port={port}"]
                servers.enter_context(serving(serve, environment(), tmp_path, port))
                continue
            if rest.startswith("run --resume"):
                CliRunner().invoke(app, f"run --out runs/first {SMALL}")
            result = CliRunner().invoke(app, rest)
            assert result.exit_code == 0, f"{command}\n{result.output}"
