"""A short form of the demo, on real SuperLink and SuperNode processes. The tests run in order."""

import json
import shutil
import time

import pytest

from sojourn.deploy import certificates
from sojourn.deploy.beacons import SILENCE_S
from tests.deploy.engine import AVAILABLE
from tests.deploy.fleet import deploy, running

pytestmark = pytest.mark.skipif(not AVAILABLE, reason="needs root and the tools of `make test`")

VEHICLES = range(4)
SHORT = {"rounds": 2, "privacy.turns": 40, "train.epochs": 1, "round.deadline": 20}
SHORT |= {"traffic.speed-mps": 2, "roadside.radius-m": 600}
POST = """
import ssl, sys, httpx
trust = ssl.create_default_context(cafile="/box/ca.pem")
try:
    print(httpx.post(sys.argv[1], verify=trust, timeout=20).status_code)
except httpx.ConnectError:
    print("closed")
"""
ASK_TRAINER = """
import json, sys
from flwr.app import Context, Message, RecordDict
from sojourn.client.app import app
from sojourn.protocol.flower_internals import ensure_task_identity
ensure_task_identity()
own = {"trainer": "/run/sojourn/trainer.sock"}
context = Context(0, 0, own, RecordDict(), json.loads(sys.argv[1]))
print(app(Message(RecordDict(), 0, "train"), context).error.reason)
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with running(tmp_path_factory.mktemp("demo"), len(VEHICLES), SHORT) as fleet:
        yield fleet


@pytest.fixture
def faulty(fleet):
    """A long run. Whatever the test does to it, no finished round is lost and no step refunded."""
    fleet.start_run("long", rounds=1000)
    before = fleet.wait_for(lambda: fleet.table("rounds", "long"))
    spent = [fleet.spent(vehicle) for vehicle in VEHICLES]
    yield fleet
    after = fleet.table("rounds", "long")
    assert after[: len(before)] == before
    assert [int(row["round"]) for row in after] == list(range(1, len(after) + 1))
    assert all(fleet.spent(vehicle) >= spent[vehicle] for vehicle in VEHICLES)


def attempts(fleet, since=0):
    return [row for row in fleet.table("attempts", "long") if int(row["round"]) > since]


def wait_for_delivery(fleet, vehicle=None, rounds_from_now=1):
    since = len(fleet.table("rounds", "long")) + rounds_from_now - 1
    fleet.wait_for(
        lambda: any(
            row["outcome"] == "delivered" and vehicle in (None, int(row["vehicle"]))
            for row in attempts(fleet, since)
        )
    )


def wait_until_it_has_paid(fleet, vehicle):
    """Returns the round, in which the vehicle is now at work."""
    before = fleet.spent(vehicle)
    fleet.wait_for(lambda: fleet.spent(vehicle) > before)
    return len(fleet.table("rounds", "long")) + 1


def outcomes(fleet, number):
    rows = [row for row in attempts(fleet) if int(row["round"]) == number]
    return {int(row["vehicle"]): row["outcome"] == "delivered" for row in rows}


def test_the_demo_trains_and_leaves_a_run_folder(fleet):
    fleet.wait_for_end("run")
    folder = fleet.folder / "server/results/run"
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["rounds"], summary["seeded_noise"], summary["scheduler_fallbacks"]) == (
        2,
        False,
        [],
    )
    assert summary["accuracy"] > 0.3 and 0 < summary["epsilon"] < 8
    assert "The road" in (folder / "report.html").read_text()
    status = deploy("status", fleet.folder)
    assert "round 2" in status and status.count("online") == 6 and " of 8" in status
    assert all(
        map(
            fleet.engine.is_healthy,
            ("superlink", "desk", "proxy", "vehicle-0-trainer", "vehicle-0-supernode"),
        )
    )


def test_a_vehicle_can_neither_start_a_run_nor_register_a_node(fleet):
    def post(address):
        return fleet.engine.run("vehicle-0-supernode", "python", "-c", POST, address).stdout.strip()

    for route in ("control/start-run", "control/register-node", "fleet/register-node", "overview"):
        assert post(f"https://server:9443/v1/{route}") == "404"
    assert post("https://server:9091/v1/control/start-run") == "closed"
    assert post("https://server:9443/v1/beacon") == "403"
    on_the_server = fleet.engine.run(
        "desk", "python", "-c", POST, "https://127.0.0.1:9091/v1/control/start-run"
    )
    assert on_the_server.stdout.strip() not in ("404", "closed", "")


def test_an_unregistered_node_is_refused(fleet):
    key = fleet.folder / "vehicle-0/supernode/stranger.key"
    key.write_bytes(certificates.node_key()[0])
    command = fleet.engine.services["vehicle-0-supernode"]["command"]
    command = [part.replace("node.key", key.name) for part in command]
    refused = fleet.engine.run("vehicle-0-supernode", *command, "--port", "9095")
    assert refused.returncode and "Failed to initialize the connection" in refused.stderr


def test_the_servers_app_reaches_neither_data_nor_keys(fleet):
    (fleet.folder / "vehicle-0/data/secret.csv").write_text("home")
    shutil.chown(fleet.folder / "vehicle-0/data/secret.csv", 10001)
    search = [
        "find",
        "/",
        "(",
        "-path",
        "/usr",
        "-o",
        "-path",
        "/proc",
        "-o",
        "-name",
        "lib",
        ")",
        "-prune",
        "-o",
    ]
    search += ["(", "-name", "secret.csv", "-o", "-name", "*.vault", ")", "-print"]
    found = {
        name: fleet.engine.run(f"vehicle-0-{name}", *search).stdout.split()
        for name in ("supernode", "trainer")
    }
    assert (found["supernode"], sorted(found["trainer"])) == (
        [],
        ["/data/secret.csv", "/vault/node.vault"],
    )
    asked = json.dumps({"secure-aggregation.enabled": False})
    answer = fleet.engine.run("vehicle-0-supernode", "python", "-c", ASK_TRAINER, asked)
    assert "sends only masked updates" in answer.stdout


def struck_round(fleet, victim, strike):
    """Return the outcomes of a round in which `victim` is struck, and no other's trip has ended."""
    for _ in range(3):
        strike(number := wait_until_it_has_paid(fleet, victim))
        wait_for_delivery(fleet, victim)
        others = (r for r in attempts(fleet, number - 1) if int(r["vehicle"]) != victim)
        if not any(int(r["round"]) == number and r["outcome"] == "left-coverage" for r in others):
            break
    return outcomes(fleet, number)


def test_a_vehicle_that_is_cut_off_costs_only_its_update(faulty):
    def cut_off(number):
        for name in ("supernode", "trainer"):
            faulty.engine.set_link(f"vehicle-2-{name}", up=False)
        faulty.wait_for(lambda: outcomes(faulty, number))
        for name in ("supernode", "trainer"):
            faulty.engine.set_link(f"vehicle-2-{name}", up=True)

    assert struck_round(faulty, 2, cut_off) == {0: True, 1: True, 2: False, 3: True}


def test_a_killed_vehicle_and_a_killed_helper_come_back_by_themselves(faulty):
    def kill(number):
        for host in ("vehicle-3", "helper-0"):  # together: the SuperLink makes each wait a minute
            for name in ("supernode", "trainer"):
                faulty.engine.kill(f"{host}-{name}")

    assert struck_round(faulty, 3, kill) == {0: True, 1: True, 2: True, 3: False}


def test_the_run_survives_a_restart_of_the_superlink_and_of_the_scheduler(faulty):
    wait_until_it_has_paid(faulty, 0)
    faulty.engine.kill("superlink")
    faulty.engine.kill("scheduler")
    wait_for_delivery(faulty, rounds_from_now=2)
    assert faulty.engine.log("desk").count("Starting the run") == 2  # the short one, and this


def test_the_run_resumes_after_its_serverapp_dies(faulty):
    wait_until_it_has_paid(faulty, 0)
    faulty.engine.kill("superexec")
    wait_for_delivery(faulty)
    assert faulty.engine.log("desk").count("Starting the run") == 3


def test_a_revoked_vehicle_is_shut_out(faulty):
    deploy("revoke", faulty.folder, "vehicle-1")
    faulty.wait_for(lambda: faulty.engine.log("desk").count("Starting the run") == 4)
    since = len(faulty.table("rounds", "long"))
    wait_for_delivery(faulty)
    assert "1" not in {row["vehicle"] for row in attempts(faulty, since)}
    assert "403" in faulty.engine.log("vehicle-1-trainer")
    faulty.wait_for(lambda: "Failed to initialize" in faulty.engine.log("vehicle-1-supernode"))


def test_no_budget_is_spent_while_too_few_are_there_to_open_a_batch(faulty):
    faulty.engine.kill("vehicle-0-trainer", for_good=True)
    time.sleep(3 * SILENCE_S)  # for a round that has begun
    spent = faulty.spent(2)
    time.sleep(SHORT["round.deadline"] + SILENCE_S)
    assert faulty.spent(2) == spent
