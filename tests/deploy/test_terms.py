"""What a node's owner agrees to, and how it binds the operator and the server."""

import json
import shutil
import subprocess
import sys
import threading
import time
import tomllib
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import tomli_w
import torch
from typer.testing import CliRunner

from sojourn.cli import app
from sojourn.config import settings
from sojourn.deploy import registry, supervisor, vehicle
from sojourn.errors import InputError, RefusedError
from sojourn.privacy import keys
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.vault import FileVault
from sojourn.protocol import records
from tests.deploy.fleet import deploy
from tests.deploy.test_hosts import local_update, spent, trainer_of

STORED = Path(__file__).parent / "stored/format-1"
NO_PROTECTION = "no protection from the operator"
TASK = """
import pathlib, time, torch, sojourn

class Slow(torch.utils.data.Dataset):
    def __init__(self, size, record_s):
        self.size, self.record_s = size, record_s
    def __len__(self):
        return self.size
    def __getitem__(self, row):
        if self.record_s:
            time.sleep(self.record_s)
        return torch.ones(2), row % 2

def build():
    file = pathlib.Path(__file__).with_name("data.txt")
    size, record_s = map(int, file.read_text().split()) if file.exists() else (20, 0)
    return sojourn.Task(
        model=lambda: torch.nn.Linear(2, 2), vehicles=[Slow(size, record_s)], test=Slow(8, record_s)
    )
"""


class Fleet:
    """An operator's folder, with the nodes of other owners beside it."""

    def __init__(self, root):
        self.root, self.folder = root, root / "fleet"
        self.public, self.invitation = (
            self.folder / "server/public",
            self.folder / "invitation.json",
        )

    @property
    def roster(self):
        return keys.Roster.from_json((self.public / "roster.json").read_text())

    def join(self, name, *options, status=0):
        arguments = self.invitation, self.root / name, "--position=parked", *options
        return deploy("join", *arguments, status=status)

    def admit(self, name, *options):
        self.join(name, *options)
        deploy("add", self.folder, "--request", self.root / name / "request.json")
        shutil.copy(self.public / "task.py", self.root / name / "trainer")
        change(self.root / name / "trainer/trainer.toml", {"task.name": "task.py:build"})
        return self.root / name

    def hand_over(self, helper):
        """Replace a helper by one whose owner makes its keys, and return that host."""
        self.join((host := self.root / f"after-{helper}").name, "--helper")
        deploy("replace-helper", self.folder, helper, "--request", host / "request.json")
        return host

    def invite(self, changes):
        invitation = json.loads(self.invitation.read_text())
        invitation["settings"] |= changes
        self.invitation.write_text(json.dumps(invitation))

    def refusal(self, trainer, asked=None):
        return local_update(self.folder, trainer, asked)[2][0].get("error")

    def status(self, trainer):
        """What the operator sees after this node's next beacon."""
        trainer.send_beacon()
        trainer.send_beacon()
        overview = trainer._client.get("/v1/overview").text
        (self.folder / "server/results/status.json").write_text(overview)
        return deploy("status", self.folder)


def change(path, changes):
    content = tomllib.loads(path.read_text())
    if "role" in content:
        content["settings"] = settings.nest(settings.flatten(content["settings"]) | changes)
    else:
        content = settings.nest(settings.flatten(content) | changes)
    path.write_text(tomli_w.dumps(content))


def fingerprint_of(host):
    return deploy("fingerprint", host).strip()


def vault_of(host):
    return FileVault(host / "vault/node.vault")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("terms")
    (root / "task.py").write_text(TASK)
    values = {"task.name": f"{root}/task.py:build", "fleet.declared-examples": 20}
    values |= {"train.epochs": 4, "privacy.turns": 5}
    pairs = (f"--set={key}={value}" for key, value in values.items())
    return root, deploy("init", root / "fleet", "--vehicles=0", "--server=fleet.test", *pairs)


@pytest.fixture
def fleet(made, tmp_path):
    threads = torch.get_num_threads()
    yield Fleet(shutil.copytree(made[0], tmp_path / "root"))
    torch.set_num_threads(threads)


@pytest.fixture
def clock(monkeypatch):
    """Sleeping moves it at once, and each reading by a microsecond."""
    now_s = time.monotonic()

    def advance(seconds=1e-6):
        nonlocal now_s
        now_s += seconds
        return now_s

    def for_this_thread(real, *seconds):  # an earlier test may have left threads that sleep
        is_ours = threading.current_thread() is threading.main_thread()
        return (advance if is_ours else real)(*seconds)

    for name in ("monotonic", "perf_counter", "sleep"):
        monkeypatch.setattr(time, name, partial(for_this_thread, getattr(time, name)))


@pytest.mark.parametrize("floor", [{"min-cohort": 20}, {"helpers": 4}])
def test_a_vehicle_keeps_the_floor_in_its_own_settings(fleet, floor):
    host = fleet.admit("car")
    change(host / "trainer/trainer.toml", settings.flatten({"secure-aggregation": floor}))
    trainer = trainer_of(host, fleet.public)
    assert "the node asks for at least" in (fleet.refusal(trainer) or "")
    assert spent(host) == 0
    assert "refuses the roster" in fleet.status(trainer)


def test_a_helper_keeps_the_floor_in_its_own_settings(fleet):
    host = fleet.folder / "helper-0"
    change(host / "trainer/trainer.toml", {"secure-aggregation.min-cohort": 6})
    trainer_of(host, fleet.public)
    with pytest.raises(RefusedError, match="at least 6"):
        keys.accept(vault_of(host), fleet.roster)


def test_a_run_waits_until_a_raised_minimum_is_signed(fleet, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(fleet.root / "flwr"))
    monkeypatch.setattr(supervisor, "Control", Mock())
    monkeypatch.setattr(supervisor.Supervisor, "_start", start := Mock())
    state = registry.Registry(fleet.public)
    runs = supervisor.Supervisor(state, fleet.public, fleet.folder / "server/results")
    change(fleet.public / "settings.toml", {"secure-aggregation.min-cohort": 8})
    assert "sojourn deploy sign" in runs._tend_run() and not start.called
    assert "round.vehicles is 5" in deploy("sign", fleet.folder, status=2)
    change(fleet.public / "settings.toml", {"round.vehicles": 8})
    deploy("sign", fleet.folder)
    state.reload()
    runs._tend_run()
    assert start.called and fleet.roster.min_cohort == 8


def test_the_run_is_started_again_once_its_serverapp_has_died(fleet, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(fleet.root / "flwr"))
    monkeypatch.setattr(supervisor, "Control", Mock())
    monkeypatch.setattr(supervisor.Supervisor, "_start", start := Mock())
    results = fleet.folder / "server/results"
    runs = supervisor.Supervisor(registry.Registry(fleet.public), fleet.public, results)
    code = "import filelock, sys\nwith filelock.FileLock(sys.argv[1]): input('locked\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, results / ".alive"], **pipes) as serverapp:
        serverapp.stdout.readline()
        assert runs._tend_run() == "running" and not start.called
        serverapp.kill()
    assert runs._tend_run() != "running" and start.called


def test_a_node_takes_no_roster_older_than_its_invitation(fleet):
    change(fleet.public / "settings.toml", {"secure-aggregation.min-cohort": 8})
    deploy("add", fleet.folder)
    old = fleet.roster
    change(fleet.public / "settings.toml", {"secure-aggregation.min-cohort": 5})
    deploy("add", fleet.folder)
    fleet.join("car")
    with pytest.raises(RefusedError, match="older"):
        keys.accept(vault_of(fleet.root / "car"), old)


def test_adding_a_vehicle_leaves_the_roster_and_so_the_run_alone(fleet):
    before = fleet.roster
    deploy("add", fleet.folder)
    assert fleet.roster == before


def test_the_serial_rises_though_the_authority_was_restored_from_a_backup(fleet):
    backup = (vault := fleet.folder / "authority/node.vault").read_bytes()
    deploy("replace-helper", fleet.folder, "helper-0")
    vault.write_bytes(backup)
    deploy("replace-helper", fleet.folder, "helper-1")
    assert fleet.roster.serial == 3


def test_two_replacements_do_not_hand_the_operator_all_helpers(fleet):
    theirs = [fleet.hand_over(f"helper-{n}") for n in range(2)]
    host = fleet.admit("car")
    deploy("replace-helper", fleet.folder, "helper-2")
    trainer = trainer_of(host, fleet.public)
    assert fleet.refusal(trainer) is None
    told = deploy("replace-helper", fleet.folder, "helper-3")
    trainer._client = trainer_of(fleet.folder / "helper-4", fleet.public)._client
    before = spent(host)
    assert "keeps no helper" in (fleet.refusal(trainer) or "") and spent(host) == before
    assert "refuses the roster" in fleet.status(trainer) and NO_PROTECTION in told

    declined = CliRunner().invoke(app, ["deploy", "agree", str(host)], input="n\n")
    assert declined.exit_code == 1 and NO_PROTECTION in declined.output
    assert all(
        f"unpins {fingerprint_of(each)}, which has left" in declined.output for each in theirs
    )
    assert "keeps no helper" in fleet.refusal(trainer)
    deploy("agree", host, "--yes")
    assert "refuses the roster" not in fleet.status(trainer)
    assert fleet.refusal(trainer) is None


@pytest.mark.parametrize("disguised", [False, True])
def test_it_is_not_enough_that_the_operators_own_helper_stays(fleet, disguised):
    checked = fleet.hand_over("helper-0")
    if disguised:  # the operator can make a request too, so the owner pins what was checked
        fleet.hand_over("helper-1")
    fleet.join("car", *([f"--trust={fingerprint_of(checked)}"] if disguised else []))
    keys.accept(vault := vault_of(fleet.root / "car"), fleet.roster)
    deploy("replace-helper", fleet.folder, "helper-2")
    with pytest.raises(RefusedError, match="keeps no helper"):
        keys.accept(vault, fleet.roster)


def test_each_command_says_when_the_operator_made_all_helpers(made, fleet):
    outputs = [made[1], fleet.join("car"), deploy("add", fleet.folder)]
    outputs.append(deploy("replace-helper", fleet.folder, "helper-1"))
    outputs.append(fleet.status(trainer_of(fleet.folder / "helper-0", fleet.public)))
    assert [NO_PROTECTION in output for output in outputs] == [True] * 5
    fingerprint, shown = fingerprint_of(fleet.hand_over("helper-0")), fleet.join("van")
    assert f"{fingerprint}: the operator says" in shown and "cannot verify" in shown
    assert fingerprint_of(fleet.root / "after-helper-0") != fingerprint_of(
        fleet.folder / "helper-2"
    )


def test_join_shows_the_terms_that_the_node_gets(fleet):
    fleet.invite({"Privacy": {"EPSILON": "2.001"}})
    shown = fleet.join("car")
    for term in ("ε ≤ 2.01 per record at δ = 1e-05", "Masks: on", "Minimum cohort: 5"):
        assert term in shown
    for term in ("Helpers: at least 2", "20 records", "trainer/task.py", "operator made its keys"):
        assert term in shown
    own = tomllib.loads((fleet.root / "car/trainer/trainer.toml").read_text())["settings"]
    assert own["privacy"] == {"epsilon": 2.001, "delta": 1e-5, "turns": 5}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"privacy.epsilon": 1000}, "ε is 1000"),
        ({"privacy.epsilon": 1, " PRIVACY": {"Epsilon": "8.001"}}, "ε is 8.001"),
        ({"privacy.delta": 0.5}, "δ is 0.5"),
        ({"secure_aggregation": {"enabled": "no"}}, "masks are off"),
        ({"secure_aggregation.min_cohort": 3}, "minimum cohort is 3"),
        ({"task.name": "torch.hub:load"}, "installed module torch.hub"),
    ],
)
def test_join_refuses_weaker_terms_unless_told(fleet, changes, named):
    fleet.invite(changes)
    assert named in fleet.join("car", status=2).partition("Error:")[2]
    assert not (fleet.root / "car").exists()
    fleet.join("car", "--accept-weaker")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"privacy.seeded": True}, "may not set 'privacy.seeded'"),
        ({"Privacy": {"SEEDED ": "yes"}}, "may not set 'privacy.seeded'"),
        ({"privacy.enabled": "off"}, "always trains with DP"),
        ({"strategy.name": "os:abort"}, "may not set"),
        ({"fleet.declared-examples": None}, "lacks fleet.declared-examples"),
        ({"task.name": "os:abort"}, "part of Python"),
        ({"task.name": "/box/../tmp/task.py:build"}, "only under /box and /data"),
        ({"task.name": "/box/\x1b[2J.py:build"}, "cannot be"),
        ({"task.name": "/data/mine.npz"}, "module:attribute"),
        ({"task.path": "/vault"}, "only under /box and /data"),
    ],
)
def test_no_option_lets_an_invitation_smuggle_in_a_setting(fleet, changes, named):
    fleet.invite(changes)
    assert named in fleet.join("car", "--accept-weaker", status=2)
    assert not (fleet.root / "car").exists()


def test_join_refuses_a_forged_roster_and_an_unknown_fingerprint(fleet):
    assert "No helper of this fleet" in fleet.join("car", "--trust=0123", status=2)
    fleet.invitation.write_text(fleet.invitation.read_text().replace("operator", "owner"))
    assert "not signed" in fleet.join("car", status=2)
    assert not (fleet.root / "car").exists()


def test_neither_a_run_nor_the_nodes_file_gets_seeded_noise_or_a_looser_budget(fleet):
    host = fleet.admit("car")
    trainer_of(host, fleet.public)  # its ledger is now fixed at ε = 8
    change(host / "trainer/trainer.toml", {"privacy.epsilon": 7})
    trainer = trainer_of(host, fleet.public)
    assert "less privacy" in (fleet.refusal(trainer, {"privacy.epsilon": 8}) or "")
    assert fleet.refusal(trainer, {"privacy.seeded": True}) is None
    assert trainer._vehicle._workload.config.privacy.seeded is False
    change(host / "trainer/trainer.toml", {"privacy.seeded": True})
    with pytest.raises(InputError, match="secret noise"):
        trainer_of(host, fleet.public)


def test_the_true_size_shows_in_no_beacon_step_count_or_reply_time(fleet, clock):
    def observe(size):
        host = fleet.admit(f"car-{size}")
        (host / "trainer/data.txt").write_text(f"{size} 1")  # each record takes a second to read
        trainer = trainer_of(host, fleet.public)
        began_s = time.monotonic()
        *_, (_, reply) = local_update(fleet.folder, trainer, **{"stop-at": time.time() + 95})
        took_s = time.monotonic() - began_s
        status = trainer._vehicle.status(None).model_dump(exclude={"fix", "quality"})  # noised
        return status, reply[records.METRICS][records.STEPS], took_s

    (status, steps, took_s), as_declared, far_above = map(observe, (2, 20, 200))
    for other in (as_declared, far_above):
        assert (other[0], other[1]) == (pytest.approx(status, rel=1e-3), steps)
    assert status["step_s"] == pytest.approx(1.25 * 20, rel=0.1) and steps == 3
    planned_s = 0.25 + 3 * status["step_s"]
    assert [took_s, as_declared[2]] == pytest.approx([planned_s] * 2, rel=1e-3)
    assert far_above[2] == pytest.approx(8 * planned_s, rel=1e-3)


def test_a_late_update_lasts_a_power_of_two_times_its_plan():
    assert [vehicle.padded_s(took_s, 3) for took_s in (0, 3, 3.1, 6, 7)] == [3, 3, 6, 6, 12]


def test_status_rounds_epsilon_up_and_names_delta_and_the_unit(fleet):
    fleet.status(trainer_of(fleet.admit("car"), fleet.public))
    overview = json.loads((path := fleet.folder / "server/results/status.json").read_text())
    overview["nodes"][-1]["status"] |= {"epsilon_spent": 7.9644, "epsilon": 7.9999991}
    path.write_text(json.dumps(overview))
    shown = deploy("status", fleet.folder)
    assert "7.97 of 8.00" in shown and "per record" in shown and "1e-05" in shown


def test_a_stored_deployment_of_format_1_goes_on(fleet):
    shutil.rmtree(fleet.folder)
    shutil.copytree(STORED, fleet.folder)
    assert "vehicle-0" in deploy("status", fleet.folder)
    assert "names no helpers" in fleet.join("car", "--accept-weaker")
    old, host = fleet.roster, fleet.folder / "vehicle-0"
    assert old.to_json() == (fleet.public / "roster.json").read_text()
    budget = Ledger(vault_of(host)).account().budget
    assert fleet.refusal(trainer_of(host, fleet.public)) is None
    assert (spent(host), Ledger(vault_of(host)).account().budget) == (2, budget)

    deploy("add", fleet.folder)
    assert (fleet.roster.serial, fleet.roster.makers) == (1, ("operator", "unknown"))
    trainer_of(fleet.folder / "helper-0", fleet.public)
    for vault in map(vault_of, (host, fleet.folder / "helper-0", fleet.root / "car")):
        keys.accept(vault, fleet.roster)
        with pytest.raises(RefusedError, match="older"):
            keys.accept(vault, old)
