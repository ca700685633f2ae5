"""A deployment's files and services, in one process."""

import contextlib
import functools
import operator
import shutil
import subprocess
import sys
import time

import pytest
import torch
from fastapi.testclient import TestClient
from flwr.app import ConfigRecord, RecordDict
from sumolib.miscutils import getFreeSocketPort

from sojourn.config import flower_app, settings
from sojourn.deploy import positions, registry
from sojourn.deploy.beacons import SIGNED_AS, Beacon, Fix
from sojourn.deploy.positions import Gpsd
from sojourn.deploy.trainer import Trainer
from sojourn.privacy import keys
from sojourn.privacy.encoding import Encoding
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.report import Header
from sojourn.privacy.vault import FileVault
from sojourn.protocol import masked_round
from sojourn.protocol.masked_round import MaskedRound
from sojourn.protocol.weighting import Weighting
from sojourn.protocol.weights import Layout
from sojourn.tasks.prepared import to_arrays
from tests.deploy import engine
from tests.deploy.fleet import deploy
from tests.processes import serving

SETTINGS = ["--set=secure-aggregation.min-cohort=3", "--set=train.epochs=1", "--set=fleet.size=100"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made") / "fleet"
    deploy("init", folder, "--vehicles=3", "--server=fleet.test", "--position=parked", *SETTINGS)
    return folder


@pytest.fixture
def fleet(made, tmp_path):
    threads = torch.get_num_threads()
    yield shutil.copytree(made, tmp_path / "fleet")
    torch.set_num_threads(threads)


def trainer_of(host, public):
    """With its beacons going straight to a registry, which has heard one."""
    trainer = Trainer(host / "trainer", host / "vault/node.vault")
    trainer._client = TestClient(registry.create_app(registry.Registry(public)))
    trainer.send_beacon()
    return trainer


def local_update(fleet, trainer, asked=None, **config):
    """Returns the round's context and the trainer's answer."""
    roster = keys.Roster.from_json((fleet / "server/public/roster.json").read_text())
    arrays = to_arrays(trainer._vehicle._workload.model.apply(zero))
    encoding = Encoding(masked_round.vector_size(Layout(arrays)), 16, 100.0, 1000.0)
    terms = MaskedRound("run", 1, roster, encoding, Weighting())
    content = RecordDict({"arrays": arrays, "config": ConfigRecord(terms.to_config() | config)})
    return terms, arrays, trainer.answer({"type": "train", "settings": asked or {}}, content)


def zero(layer):
    for parameter in layer.parameters(recurse=False):
        parameter.detach().zero_()


def spent(host):
    return Ledger(FileVault(host / "vault/node.vault")).account().spent


@pytest.mark.skipif(not engine.TOOLS["docker-compose"], reason="needs docker-compose")
@pytest.mark.parametrize("host", ["server", "helper-0", "vehicle-0"])
def test_a_node_is_valid_secure_and_mounts_only_its_own_folder(made, host):
    services = engine.resolved(made / host / "compose.yaml")
    for service in services.values():
        assert not any("insecure" in part for part in service["command"])
        assert service["restart"] == "unless-stopped" and not service["user"].startswith("0:")
        sources = [m["source"] for m in service.get("volumes", ()) if m["type"] == "bind"]
        assert all(source.startswith(f"{made / host}/") for source in sources)
    published = [port["target"] for each in services.values() for port in each.get("ports", ())]
    assert published == ([9443] if host == "server" else [])


def test_each_secret_lies_in_one_host_and_only_its_owner_reads_it(made):
    secrets = [path for path in made.rglob("*") if path.suffix in (".key", ".vault")]
    assert len({path.read_bytes() for path in secrets}) == len(secrets) == 2 + 2 * 5
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    others = (path for path in made.rglob("*") if path.is_file() and path not in secrets)
    assert not any(b"PRIVATE KEY" in path.read_bytes() for path in others)


def test_a_node_with_its_own_keys_joins_by_its_public_ones(fleet, tmp_path):
    host = tmp_path / "mine"
    deploy("join", fleet / "invitation.json", host, "--position=parked", "--accept-weaker")
    with pytest.raises(Exception, match="403 Forbidden"):
        trainer_of(host, fleet / "server/public")
    assert "vehicle-3" in deploy("add", fleet, "--request", host / "request.json")
    assert "another node's key" in deploy(
        "add", fleet, "--request", host / "request.json", status=2
    )
    terms, _, (_, report) = local_update(fleet, trainer_of(host, fleet / "server/public"))
    header = Header.parse(report[masked_round.FIELDS]["header"], 2)
    assert terms.roster.admits(header.vehicle, header.certificate)


@pytest.mark.parametrize("change", [("revoke", "vehicle-2"), ("replace-helper", "helper-1")])
def test_a_helper_honours_a_revocation_that_the_server_hides(fleet, change):
    public = fleet / "server/public"
    updates = [local_update(fleet, trainer_of(fleet / f"vehicle-{n}", public)) for n in range(3)]
    (terms, arrays, _), helper = updates[0], trainer_of(fleet / "helper-0", public)

    def ask(roster):
        headers = [report[masked_round.FIELDS]["header"] for *_, (_, report) in updates]
        fields = {"request": "open", "roster": roster, "context": terms.context(arrays)}
        request = masked_round.content(fields | {"headers": headers, "slots": terms.encoding.slots})
        _, answer = helper.answer({"type": "train", "settings": {}}, request)
        return answer[masked_round.FIELDS].get("refused")

    assert ask(terms.roster.to_json()) is None
    deploy(change[0], fleet, change[1])
    assert "older than a revocation" in ask(terms.roster.to_json())
    if change[0] == "revoke":
        assert "revoked" in ask((public / "roster.json").read_text())


def test_nodes_are_summed_only_if_the_run_gave_them_the_same_settings(fleet):
    def sealed(host, asked, **config):
        _, _, (_, report) = local_update(fleet, host, asked, **{"assigned-steps": 1}, **config)
        with host._vault.transaction() as entries:
            entries["last-report"] = b""  # or it would send the same bytes again
        return Header.parse(report[masked_round.FIELDS]["header"], 2).training.settings

    first, second = (trainer_of(fleet / f"vehicle-{n}", fleet / "server/public") for n in (0, 1))
    second._vehicle._floor = settings.load(second._vehicle._floor, {"device": "cpu"})
    usual = sealed(first, {})
    assert sealed(second, {}, **{"upload-at": 1.0}) == usual
    assert sealed(second, {"privacy.clip": 1e-30}) != usual


def test_a_run_can_change_neither_the_floor_nor_the_task(fleet):
    trainer = trainer_of(host := fleet / "vehicle-0", fleet / "server/public")
    for asked in ({"privacy.enabled": False}, {"privacy.epsilon": 9}, {"privacy.delta": 0.1}):
        assert "less privacy" in local_update(fleet, trainer, asked)[2][0]["error"]
    assert "too late" in local_update(fleet, trainer, **{"stop-at": time.time()})[2][0]["error"]
    assert spent(host) == 0
    upload_at = time.time() + 1.5
    asked = {"task.name": "os:abort", "train.epochs": 50}
    assert local_update(fleet, trainer, asked, **{"upload-at": upload_at})[2][0] == {}
    assert time.time() > upload_at - 0.5
    assert spent(host) == 2  # one epoch of 114 examples


def test_the_registry_takes_no_forged_or_replayed_beacon(fleet):
    vault, server = (
        FileVault(fleet / "helper-0/vault/node.vault"),
        registry.Registry(fleet / "server/public"),
    )
    key, sign = keys.vehicle_key(vault).hex(), keys.signer(vault)

    def heard_s(time_s):
        body = Beacon(time_s=time_s).model_dump_json().encode()
        server.hear(key, sign(SIGNED_AS + body).hex(), body)
        return server.overview().nodes[0].heard_s

    now_s = time.time()
    assert [heard_s(now_s + by_s) for by_s in (-60, 60, 1, 0.5)] == [
        None,
        None,
        now_s + 1,
        now_s + 1,
    ]
    with pytest.raises(ValueError, match="signature"):
        server.hear(key, sign(b"other").hex(), Beacon(time_s=now_s + 2).model_dump_json().encode())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--server=a;b"], "should be like"),
        (["--server=a", "--set=privacy.enabled=false"], "always trains with DP"),
        (["--server=a", "--set=privacy.seeded=true"], "secret noise"),
        (["--server=a", "--set=roadside.positions=0,0"], "--origin"),
        (["--server=a", "--set=task.name=mine:task"], "declared-examples"),
        (["--server=a", "--position=gpsd://car:abc"], "position is"),
        (["--server=a", "--set=task.name=private.npz"], "module:attribute"),
        (["--server=a", "--set=strategy.name=fedasync"], "needs single updates"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, arguments, message):
    assert message in deploy("init", tmp_path / "fleet", "--vehicles=5", *arguments, status=2)
    assert not (tmp_path / "fleet").exists()


def test_an_app_is_deployed_with_its_task_and_a_real_overhead(tmp_path):
    flower_app.new_app(tmp_path / "app")
    size = "--set=fleet.declared-examples=100"
    deploy(
        "init", fleet := tmp_path / "fleet", tmp_path / "app", "--vehicles=5", "--server=a", size
    )
    config = settings.load(fleet / "server/public/settings.toml")
    assert (config.task.name, config.radio.overhead_s) == ("/box/task.py:build", 2.0)
    assert all(
        (fleet / host / "task.py").is_file() for host in ("server/public", "vehicle-4/trainer")
    )
    assert not any(
        str(tmp_path).encode() in f.read_bytes() for f in fleet.rglob("*.*") if f.is_file()
    )


def test_keys_are_never_overwritten(made):
    assert "in use" in deploy("init", made, "--vehicles=5", "--server=a", status=2)


def test_a_trace_is_replayed_as_positions(tmp_path):
    rows = [f"car,{second},{10 * second},5" for second in range(600)]
    (tmp_path / "trace.csv").write_text("\n".join(["id,time,x,y", *rows]))
    config = settings.load({"traffic.source": tmp_path / "trace.csv", "roadside.positions": "0,0"})
    with contextlib.ExitStack() as resources:
        client = TestClient(positions.create_feed(config, resources))
        fix = Fix(**client.get("/v1/feed/0").json())
        assert (fix.position[1], fix.velocity_mps) == (5, (10, 0))
        assert client.get("/v1/feed/1").status_code == 404


@pytest.mark.skipif(not shutil.which("gpsfake"), reason="needs gpsd and gpsfake")
def test_positions_come_from_a_real_gpsd(tmp_path):
    def sentence(text):
        return f"${text}*{functools.reduce(operator.xor, text.encode()):02X}\r\n"

    east_at_20_knots = "GPRMC,1200{:02}.00,A,4430.000,N,01120.400,E,20.0,90.0,020127,,,A"
    (tmp_path / "drive.nmea").write_text(
        "".join(sentence(east_at_20_knots.format(s)) for s in range(60))
    )
    gpsd = Gpsd("127.0.0.1", port := getFreeSocketPort())
    assert gpsd.latest() is None
    command = [
        "/usr/bin/python3",
        shutil.which("gpsfake"),
        "-q",
        "-t",
        "-c",
        "0.1",
        "-P",
        str(port),
        "drive.nmea",
    ]
    with serving(command, {"PATH": "/usr/sbin:/usr/bin"}, tmp_path, port):
        give_up_s = time.monotonic() + 60
        while not (fix := gpsd.latest()) and time.monotonic() < give_up_s:
            time.sleep(0.1)
    assert fix.position == pytest.approx((11.34, 44.5))
    assert fix.velocity_mps == pytest.approx((10.289, 0), abs=0.01)


def test_a_node_needs_neither_sumo_nor_ray_and_its_bundle_no_torch(fleet):
    code = """
import pathlib, sys
for name in sys.argv[2:]:
    sys.modules[name] = None
import sojourn.client.app, sojourn.server.app
assert "torch" not in sys.modules
import sojourn.cli, sojourn.deploy.compose
from sojourn.deploy.trainer import Trainer
host = pathlib.Path(sys.argv[1])
Trainer(host / "trainer", host / "vault/node.vault")
"""
    absent = "sumo sumolib traci ray duckdb pyarrow pyproj matplotlib numba pettingzoo gymnasium"
    subprocess.run([sys.executable, "-c", code, fleet / "vehicle-0", *absent.split()], check=True)
