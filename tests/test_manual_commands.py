"""Each page's shell commands do what the page says.

They run in order, cut short, on stand-ins for the reader's files.
"""

import contextlib
import csv
import json
import math
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import httpx
import pytest
import yaml
from sumolib.miscutils import getFreeSocketPort
from typer.testing import CliRunner

from sojourn import simulate
from sojourn.cli import app
from sojourn.config import settings
from sojourn.privacy.keys import Roster
from sojourn.scheduler.factory import build_predictor, build_scheduler
from sojourn.simulation.traffic import generated
from tests.processes import environment, serving
from tests.tasks import test_pretrained, test_signs
from tests.test_docs import PAGES, ROOT

# These need a SuperLink, Docker or a fresh machine.
RUN_ELSEWHERE = {
    "make run": "a fresh clone; its command is `sojourn run`",
    "make test": ".ci/run",
    "pip install --group strategies": "scripts/test-oldest",
    "pip install --no-deps .": "scripts/test-oldest",
    'pip install ".[timm]"': "scripts/set-up",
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
    "run --set task.name=signs": f"{SMALL} --set task.path=. --set fleet.size=6",
    "run": SMALL,
    "compare experiments": f"{SMALL} --seeds 1 --set task.name=fashion-mnist-sample",
    "compare": f"{SMALL} --seeds 1 --set privacy.enabled=false --set workers=1",
    "scheduler evaluate": "--set rounds=2 --seeds 1 --no-adaptability --schedulers greedy",
    "scheduler train": "--set rounds=1 --episodes 2 --set traffic.source=highway",
}
RUN_FILES = {"config.toml", "inputs.json", "summary.json", "rounds.csv", "model.safetensors"}
WEIGHTS = {"policy": "policy", "predictor-weights": "predictor"}
STAND_INS = {"=fashion-mnist ": "=fashion-mnist-sample ", "SOURCE": "highway"}
STAND_INS["timm/resnet18.a1_in1k"] = "local-dir:models--timm--test_resnet.r160_in1k/snapshots/abc"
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


class Call:
    """One command: its words, and the lines that it printed."""

    def __init__(self, text):
        self.words = shlex.split(text)
        result = CliRunner().invoke(app, self.words)
        assert result.exit_code == 0, f"{text}\n{result.output}"
        self.output, self.lines = result.output, result.output.splitlines()

    def values(self, option):
        return [self.words[at + 1] for at, word in enumerate(self.words) if word == option]

    @property
    def settings(self):
        """The settings that its file and its options ask for."""
        file = None if self.words[1].startswith("--") else self.words[1]
        return settings.given(settings.load(file, settings.parse_pairs(self.values("--set"))))


def read_json(*path):
    return json.loads(Path(*path).read_text())


def read_csv(*path):
    return list(csv.DictReader(Path(*path).read_text().splitlines()))


def names_in(*path):
    return {each.name for each in Path(*path).iterdir()}


def check_run(call):
    folder = Path(re.search(r"^Results +(.*)", call.output, re.MULTILINE)[1])
    if out := call.values("--out"):
        assert folder == Path(out[0]).resolve()
    else:
        assert folder.parent == Path("runs").resolve()
    assert names_in(folder) >= RUN_FILES and "checkpoint.safetensors" not in names_in(folder)
    stored = settings.dump(settings.load(folder / "config.toml"))
    assert stored.items() >= call.settings.items()

    summary, rounds = read_json(folder, "summary.json"), read_csv(folder, "rounds.csv")
    outcomes = [row["outcome"] for row in read_csv(folder, "attempts.csv")]
    assert (summary["stop_reason"], summary["scheduler_fallbacks"]) == ("completed", [])
    assert rounds[-1]["round"] == str(stored["rounds"]) and "failed" not in outcomes
    assert f"Stopped after {stored['rounds']} round" in call.output
    assert f"Delivered  {outcomes.count('delivered')} of {len(outcomes)}" in call.output
    assert ("per " in call.output and "ε ≤" in call.output) == stored["privacy.enabled"]
    if stored["task.name"] == "radio":
        assert (folder / "policy.safetensors").is_file()
        assert all(rounds[-1][name] for name in ("reward", "throughput_mbps", "latency_ms"))
    else:
        assert summary["loss"] != summary["first_scores"]["loss"]
    if stored["scheduler.name"].startswith("http"):
        metrics = httpx.get(f"{stored['scheduler.name']}/metrics", trust_env=False).text
        assert float(re.search(r"_seconds_count (\S+)", metrics)[1]) > 0


def check_resume(call):
    check_run(call)
    assert [line[:9] for line in call.lines if line.startswith("Round")] == ["Round 2/2"]
    assert [row["round"] for row in read_csv("runs/first/rounds.csv")][-2:] == ["1", "2"]


def check_compare(call):
    (out,), pairs = call.values("--out"), settings.parse_pairs(call.values("--vary"))
    varied = {key: text.split(",") for key, text in pairs.items()}
    varied = varied or settings.read_comparison(Path(call.words[1]))
    results = read_csv(out, "results.csv")
    summaries = list(Path(out).glob("runs/*/summary.json"))
    assert len(results) == len(summaries) == math.prod(map(len, varied.values()))
    page = Path(out, "report.html").read_text()
    for key, values in varied.items():
        assert {row[key] for row in results} == set(values)
        assert all(value in call.output and f"<td>{value}</td>" in page for value in values)
    assert names_in(out, "figures") >= {"score-by-time.svg", "score-by-time.pdf"}


def check_new(call):
    assert names_in(folder := call.words[1]) == {"pyproject.toml", "entry.py", "task.py"}
    assert settings.load(folder).task.name == f"{Path(folder, 'task.py').resolve()}:build"


def check_traffic(call):
    """The stand-in is one cab that drives 59 ten-thousandths of a degree east at 44.5° north."""
    facts = dict(line.split(maxsplit=1) for line in call.lines)
    assert (facts["vehicles"], facts["duration_s"], facts["vehicles_covered"]) == ("1", "59.0", "1")
    assert float(facts["width_m"]) == pytest.approx(59 * 7.95, rel=0.01)


def check_evaluate(call):
    header, _, greedy = ([cell.strip() for cell in row.split("|")] for row in call.lines[:3])
    figures = dict(zip(header, greedy, strict=True))
    assert figures["Scheduler"] == "greedy" and 0 < float(figures["Round, s"]) <= 30
    assert float(figures["Useful steps"]) > 0 and 0 < float(figures["Jain"]) <= 1


def check_train(call):
    (out,) = call.values("--out")
    assert [row["episode"] for row in read_csv(out, "curves.csv")] == ["1", "2"]
    assert f"scheduler.policy={out}/policy.safetensors" in call.lines[-1]
    weights = {f"scheduler.{key}": f"{out}/{name}.safetensors" for key, name in WEIGHTS.items()}
    config = settings.load(weights)
    assert build_scheduler(config) and build_predictor(config)


def members_of(call):
    return {m["name"]: m for m in read_json(call.words[2], "server/public/members.json")["members"]}


def check_roster(call):
    """The server and the invitation have the roster of today's members, and the command says so."""
    stored = Path(call.words[2], "server/public/roster.json").read_text()
    assert read_json(call.words[2], "invitation.json")["roster"] == stored
    roster, members = Roster.from_json(stored), members_of(call).values()
    helpers = [m for m in members if m["role"] == "helper" and not m["revoked"]]
    revoked = [m["signing_key"] for m in members if m["revoked"]]
    assert [key.hex() for key in roster.helpers] == [m["helper_key"] for m in helpers]
    assert [key.hex() for key in roster.revoked] == revoked and len(helpers) == 2
    warns = "no protection from the operator" in call.output
    assert warns == all(m["made_by"] == "operator" for m in helpers)


def check_init(call):
    folder, (count,), (server,) = call.words[2], call.values("--vehicles"), call.values("--server")
    nodes = {"helper-0", "helper-1", *(f"vehicle-{n}" for n in range(int(count)))}
    assert names_in(folder) == {"authority", "server", "invitation.json", *nodes}
    assert members_of(call).keys() == nodes and "docker compose up -d" in call.output
    services = yaml.safe_load(Path(folder, "server/compose.yaml").read_text())["services"]
    assert services.keys() >= {"proxy", "superlink", "superexec", "scheduler", "desk"}
    for node in nodes:
        services = yaml.safe_load(Path(folder, node, "compose.yaml").read_text())["services"]
        assert services.keys() == {"supernode", "trainer"}
        assert f"{server.removesuffix(':9443')}:9443" in services["supernode"]["command"]
    check_roster(call)


def check_join(call):
    folder, role = call.words[3], "helper" if "--helper" in call.words else "vehicle"
    assert names_in(folder) >= {"compose.yaml", "request.json", "supernode", "trainer", "vault"}
    own = tomllib.loads(Path(folder, "trainer/trainer.toml").read_text())
    assert own["role"] == read_json(folder, "request.json")["role"] == role
    terms = ["Minimum cohort: 5", "made its keys", f"Send {folder}/request.json"]
    terms += ["Task:", "Declared size:", "per record at δ", "Masks: on"] * (role == "vehicle")
    assert [term for term in terms if term not in call.output] == []


def check_add(call):
    name, newest = members_of(call).popitem()
    assert f"Added {name}." in call.lines and not newest["revoked"]
    assert newest["role"] == ("vehicle" if call.words[1] == "add" else "helper")
    (request,) = call.values("--request") or [f"{call.words[2]}/{name}/request.json"]
    assert newest["signing_key"] == read_json(request)["signing_key"]
    check_roster(call)


def check_revoke(call):
    assert members_of(call)[call.words[3]]["revoked"]
    check_roster(call)


def check_sign(call):
    assert "has a minimum cohort of 6." in call.output
    assert Roster.from_json(Path("fleet/server/public/roster.json").read_text()).min_cohort == 6
    check_roster(call)


def break_off_a_run():
    def fail_in_round_2(row):
        if row["round"] == 2:
            raise KeyboardInterrupt

    config = settings.parse_pairs(SMALL.split()[1::2]) | {"rounds": 2, "checkpoint-every-s": 0}
    with pytest.raises(KeyboardInterrupt):
        simulate(config | {"out": "runs/first", "privacy.enabled": False}, fail_in_round_2)


def raise_the_minimum_cohort():
    path = Path("fleet/server/public/settings.toml")
    changes = {"secure-aggregation.min-cohort": 6, "round.vehicles": 6}
    path.write_text(settings.to_toml(settings.load(path, changes)))


BEFORE = {"run --resume": break_off_a_run, "deploy sign": raise_the_minimum_cohort}
CHECKS = {
    "run": [check_run],
    "run --resume": [check_resume],
    "compare": [check_compare],
    "new": [check_new],
    "traffic cabs": [check_traffic],
    "scheduler evaluate": [check_evaluate],
    "scheduler train": [check_train],
    "deploy init": [check_init],
    "deploy join": [check_join],
    "deploy add": [check_add],
    "deploy revoke": [check_revoke],
    "deploy replace-helper": [check_revoke, check_add],
    "deploy sign": [check_sign],
}


def entry_for(command, table, default=None):
    """Return the entry under the longest beginning of the command."""
    return table.get(max(filter(command.startswith, table), key=len, default=None), default)


@pytest.mark.parametrize("page", COMMANDS)
def test_a_pages_commands_do_what_it_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out(tmp_path)
    for named, make in (("=signs", test_signs.official), ("=timm", test_pretrained.save_model)):
        if named in " ".join(COMMANDS[page]):
            make(tmp_path)
    port = getFreeSocketPort()
    with contextlib.ExitStack() as servers:
        for command in (each for each in COMMANDS[page] if each not in RUN_ELSEWHERE):
            program, _, rest = f"{command} ".partition(" ")
            assert program == "sojourn"
            for real, stand_in in (STAND_INS | {":8470": f":{port}"}).items():
                rest = rest.replace(real, stand_in)
            rest += entry_for(rest, CUT_SHORT, "")
            if rest.startswith("scheduler serve"):  # the run that uses it checks its counters
                serve = ["sojourn", *shlex.split(rest), f"--port={port}"]
                servers.enter_context(serving(serve, environment(), tmp_path, port))
                continue
            checks = entry_for(rest, CHECKS)
            assert checks, f"Say in CHECKS what this command must do: {command}"
            entry_for(rest, BEFORE, lambda: None)()
            call = Call(rest)
            for check in checks:
                check(call)
