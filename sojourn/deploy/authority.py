"""The operator's folder, which says who belongs to the fleet. Its signing key is on no host."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm

from sojourn.config import Config, registry, settings
from sojourn.config.plugins import is_reference
from sojourn.config.recipes import MOTION_TASK
from sojourn.deploy import certificates, compose, hosts, terms
from sojourn.deploy.beacons import Role
from sojourn.deploy.documents import (
    INVITATION,
    MEMBERS,
    ROSTER,
    SETTINGS,
    Invitation,
    Member,
    Members,
    Request,
)
from sojourn.deploy.drives import HISTORY, write_history
from sojourn.deploy.positions import check_source
from sojourn.errors import InputError, RefusedError
from sojourn.privacy import keys
from sojourn.privacy.budget import fair_updates
from sojourn.privacy.vault import FileVault
from sojourn.server import factory
from sojourn.simulation.drives import Past
from sojourn.simulation.placement import parse_positions, place
from sojourn.simulation.traffic.frames import Projection
from sojourn.simulation.traffic.sources import identify, open_traffic
from sojourn.storage.files import write_atomically
from sojourn.tasks.collection import Collection
from sojourn.tasks.drives import History
from sojourn.tasks.factory import load as load_task

DEFAULT_PORT, FIRST_HELPER = 9443, 1_000_000
DEMO_HOST = "server"
OVERHEAD_S = 2.0  # what Flower adds to a message, since a SuperNode polls every 3 s


class Deployment:
    """An operator's folder, opened for changes. `save` writes the new members and roster."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._public = folder, folder / "server" / "public"
        self._invitation = Invitation.read(folder / INVITATION)
        self._list = Members.read(self._public / MEMBERS)
        self._authority = keys.Authority(FileVault(folder / "authority" / hosts.VAULT))
        for index, member in enumerate(members := self._list.members):
            if member.made_by == "unknown" and (folder / member.name / "vault").is_dir():
                members[index] = member.model_copy(update={"made_by": "operator"})
        self._roster = self._read_roster()

    @property
    def is_demo(self) -> bool:
        return self._invitation.server == f"{DEMO_HOST}:{DEFAULT_PORT}"

    def add(self, role: Role, request_file: Path | None = None, position: str = "parked") -> str:
        """Admit a node by the public keys in its request, or make one here. Return its name."""
        request = Request.read(request_file) if request_file else None
        members = self._list.members
        count = sum(member.role == role for member in members)
        name = f"{role}-{count}"
        if request is None:
            share = count % self._invitation.settings.get("fleet.size", 1)
            if self.is_demo:
                position = f"https://{self._invitation.server}/v1/feed/{share}"
            if role == "vehicle":
                self._sign()  # so that it pins today's helpers
            offered = terms.Terms.of(self._invitation)
            request = hosts.make_node(self.folder / name, offered, role, share, position)
            code = str(self._invitation.settings.get("task.name")).rpartition(":")[0]
            for source in (self._public / Path(code).name, self._public / HISTORY):
                if role == "vehicle" and source.is_file():
                    shutil.copyfile(source, self.folder / name / "trainer" / source.name)
        _check(request, role, members)
        signing_key = bytes.fromhex(request.signing_key)
        members.append(
            Member(
                **request.model_dump(),
                name=name,
                number=count + (FIRST_HELPER if role == "helper" else 0),
                certificate=self._authority.certify(signing_key).hex() if role == "vehicle" else "",
                made_by="owner" if request_file else "operator",
            )
        )
        return name

    def revoke(self, name: str, role: Role) -> None:
        members = self._list.members
        active = {m.name: i for i, m in enumerate(members) if m.role == role and not m.revoked}
        if name not in active:
            raise InputError(f"There is no {role} {name!r}, but: {', '.join(active) or 'none'}.")
        members[active[name]] = members[active[name]].model_copy(update={"revoked": True})

    def check_settings(self) -> None:
        """Raise if no run could follow the server's settings, even under a new roster."""
        config = settings.load(self._public / SETTINGS)
        masks = config.secure_aggregation
        if masks.enabled and config.round.vehicles < masks.min_cohort:
            raise InputError(
                f"{self._public / SETTINGS}: round.vehicles is {config.round.vehicles}, so no "
                f"batch would reach {terms.MIN_COHORT}={masks.min_cohort}. Raise it as well."
            )
        terms.check_roster(self._sign(), config)

    def save(self) -> keys.Roster:
        """Write the members, the roster, and the invitation that carries it."""
        members, roster = self._list.members, self._sign()
        self._list.write(self._public / MEMBERS)
        self._invitation.write(self.folder / INVITATION)
        helpers = (self.folder / m.name / "trainer" for m in members if m.role == "helper")
        for folder in (self._public, *filter(Path.is_dir, helpers)):
            write_atomically(folder / ROSTER, roster.to_json().encode())
        if self.is_demo:
            self._write_demo()
        return roster

    def _read_roster(self) -> keys.Roster | None:
        """Return the roster in use, or None if it is missing or another authority signed it."""
        try:
            roster = keys.Roster.from_json((self._public / ROSTER).read_text())
            roster.check(self._authority.public_key)
        except (FileNotFoundError, RefusedError):
            return None
        return roster

    def _sign(self) -> keys.Roster:
        """Sign a new roster only if it would differ, since a new one restarts the run."""
        members, roster = self._list.members, self._roster
        active = [member for member in members if member.role == "helper" and not member.revoked]
        helpers = tuple(bytes.fromhex(member.helper_key) for member in active)
        makers = tuple(member.made_by for member in active)
        revoked = tuple(bytes.fromhex(member.signing_key) for member in members if member.revoked)
        min_cohort = settings.load(self._public / SETTINGS).secure_aggregation.min_cohort
        content = helpers, min_cohort, revoked, makers
        if not roster or content != (
            roster.helpers,
            roster.min_cohort,
            roster.revoked,
            roster.makers,
        ):
            after = roster.serial if roster else 0
            roster = self._roster = self._authority.sign_roster(*content, after=after)
        invited = self._invitation.settings | {terms.MIN_COHORT: min_cohort}
        self._invitation = self._invitation.model_copy(
            update={"roster": roster.to_json(), "settings": invited}
        )
        return roster

    def _write_demo(self) -> None:
        """Write one compose file for all hosts, with a feed of simulated positions."""
        address = self._invitation.server
        services = compose.server(_host_and_port(address)[1], "./server", feed=True)
        del services["server"]["ports"]  # nobody joins from outside
        for member in self._list.members:
            if not member.revoked and (self.folder / member.name).is_dir():
                services |= compose.node(address, f"./{member.name}", f"{member.name}-")
        compose.write(self.folder / "compose.yaml", services)


def set_up(
    folder: Path,
    config: Config,
    vehicles: int,
    server: str,
    position: str,
    origin: tuple[float, float] | None,
    helper_requests: Sequence[Path],
) -> keys.Roster:
    """Check all input, and then write a new deployment. Without `server`, it is the demo."""
    (host, port), values = _host_and_port(server or DEMO_HOST), _deployable(config, vehicles)
    history, projection = _history(settings.load(values))
    if config.task.name in settings.NAMED_TASKS and not config.fleet.declared_examples:
        values["fleet.declared-examples"] = _mean_examples(settings.load(values), history)
    if not server:  # the feed and the server must agree on where the RSUs stand
        values["roadside.positions"] = _rsu_positions(settings.load(values))
    elif parse_positions(config.roadside.positions) is not None and not origin:
        raise InputError("roadside.positions are metres from a point: give it as --origin LON LAT.")
    if origin and not (abs(origin[0]) <= 180 and abs(origin[1]) <= 90):
        raise InputError(f"--origin is a longitude and then a latitude, and not {origin}.")
    if len(helper_requests) > (helpers := config.secure_aggregation.helpers):
        raise InputError(f"There are more requests than secure-aggregation.helpers={helpers}.")
    check_source(position)
    values, files = _in_containers(values)
    invited = {key: value for key, value in values.items() if terms.is_for_nodes(key)}
    terms.check_invited(invited)
    earlier: list[Request] = []
    for request in map(Request.read, helper_requests):
        _check(request, "helper", earlier)
        earlier.append(request)
    hosts.check_unused(folder)

    certificate = hosts.make_server(folder / "server", host, port, values)
    for path in files.values():
        shutil.copyfile(path, folder / "server" / "public" / path.name)
    if history.test:
        write_history(folder / "server" / "public" / HISTORY, history, projection)
    (folder / "authority").mkdir(0o700)
    authority = keys.Authority(FileVault.create(folder / "authority" / hosts.VAULT))
    Members(members=[], origin=origin).write(folder / "server" / "public" / MEMBERS)
    Invitation(
        server=f"{host}:{port}",
        certificate_authority=certificate,
        authority=authority.public_key.hex(),
        settings=invited,
    ).write(folder / INVITATION)
    deployment = Deployment(folder)
    for _, request_file in itertools.zip_longest(range(helpers), helper_requests):
        deployment.add("helper", request_file)
    for _ in range(vehicles):
        deployment.add("vehicle", position=position)
    return deployment.save()


def _rsu_positions(config: Config) -> str:
    with contextlib.ExitStack() as resources:
        cells, _ = place(open_traffic(config, resources), config.roadside)
    return "; ".join(f"{x_m:.0f},{y_m:.0f}" for x_m, y_m in cells.centres_m)


def _history(config: Config) -> tuple[History, Projection | None]:
    """Return the drives that hosts need for a task that collects, since they have no SUMO."""
    task = config.task
    if not (
        task.name == MOTION_TASK or task.partition == "road" or config.is_given("task.history-s")
    ):
        return History([], [], []), None
    with contextlib.closing(Past(config)) as past:
        history = past()
        projection = past.rest.projection() if past.rest else None
    if identify(config.traffic.source)[0] not in ("table", "gpx"):
        return history, projection
    if task.partition == "road":
        raise InputError("On real hosts, task.partition=road needs traffic that SUMO simulates.")
    return replace(history, fleet=[]), projection  # real drivers' trips go to no other's host


def _mean_examples(config: Config, history: History) -> int:
    task = load_task(config, lambda: history)
    if task.collect and not history.fleet:
        return round(config.task.history_s)  # motion makes a record each second
    shares = Collection(task, config, history).task.vehicles if task.collect else task.vehicles
    return max(1, sum(map(len, shares)) // len(shares))  # type: ignore[arg-type]


def _deployable(config: Config, vehicles: int) -> dict[str, Any]:
    """Return the settings for a real fleet of this size, or raise if there can be none."""
    terms.check_private(config)
    cohort = max(min(vehicles, config.round.vehicles), config.secure_aggregation.min_cohort)
    values: dict[str, Any] = {
        "radio.preset": "cellular",  # how real vehicles reach a server
        "radio.overhead-s": OVERHEAD_S,
        "round.vehicles": cohort,
        "privacy.turns": fair_updates(config.rounds, cohort, max(vehicles, cohort)),
    }
    # An app spells out every default, which would undo those above.
    usual = settings.defaults()
    given = {key: value for key, value in settings.given(config).items() if value != usual[key]}
    if config.task.name in settings.NAMED_TASKS:  # public data, shared out for a trial
        values["fleet.size"] = max(vehicles, cohort)
        values |= {} if config.task.name == MOTION_TASK else {"task.partition": "iid"}
    # A host's own files cannot be counted here.
    is_on_hosts = config.task.name not in settings.NAMED_TASKS or config.task.path.startswith(
        "/data"
    )
    if is_on_hosts and not config.fleet.declared_examples:
        raise InputError(
            "Say how much data a vehicle makes known: --set fleet.declared-examples=N."
        )
    if config.roadside.table or config.roadside.units > 1:
        raise InputError("Real roadside units are placed with roadside.positions.")
    values |= given
    # Spelled out, so that every host has the same, whatever its version's defaults.
    full = settings.dump(settings.load(values))
    values |= {key: full[key] for key in ("rounds", "train.epochs", "train.batch-size")}
    factory.check(settings.load(values, {"fleet.size": cohort}))
    return values


def _in_containers(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Path]]:
    """Return the settings with each local file named as a container sees it, and those files."""
    moved, files = dict(values), {}
    for key in dict.fromkeys([*settings.PATH_KEYS, *dict(registry.users_code(values))]):
        text = str(values.get(key, ""))
        path = Path(text.rpartition(":")[0] if is_reference(text) else text)
        if key == "out" or not path.is_absolute() or path.parts[1:2] in (("box",), ("data",)):
            continue
        if not path.is_file() or path.name == "__init__.py" or path.suffix == ".sumocfg":
            raise InputError(
                f"{key} names {path}, which is not one file. Put it in each host's folder `data`, "
                "and name it here as /data/NAME."
            )
        moved[key], files[key] = text.replace(str(path), f"/box/{path.name}"), path
    return moved, files


def _host_and_port(server: str) -> tuple[str, int]:
    found = re.fullmatch(r"([a-z0-9][a-z0-9.-]*)(?::([0-9]{4,5}))?", server.strip().lower())
    if not found or not 1024 <= (port := int(found[2] or DEFAULT_PORT)) < 2**16:
        raise InputError(f"--server is {server!r}, but should be like fleet.example.org:9443.")
    if port in (
        compose.SUPERLINK_PORT,
        compose.REGISTRY_PORT,
        compose.SCHEDULER_PORT,
        compose.FEED_PORT,
    ):
        raise InputError(f"Port {port} is taken on the server's host. Choose another.")
    return found[1], port


def _check(request: Request, role: Role, members: Sequence[Request]) -> None:
    if request.role != role or bool(request.helper_key) != (role == "helper"):
        raise InputError(f"That is not a {role}'s request.")
    try:
        certificates.as_registered(request.node_key)
    except (ValueError, UnsupportedAlgorithm) as error:
        raise InputError(f"The request's node key cannot be used: {error}.") from None
    own = {request.node_key, request.signing_key, request.helper_key} - {""}
    for member in members:
        if own & {member.node_key, member.signing_key, member.helper_key}:
            raise InputError("That request has another node's key. Each node needs new ones.")
