"""Real vehicles as a Fleet: a SuperLink carries the messages, and beacons say who is where."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import httpx
import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from sojourn.config import Config
from sojourn.deploy.beacons import BEACON_S, SILENCE_S, Node, Overview, Status
from sojourn.numerics import Floats, Ints
from sojourn.protocol import records
from sojourn.protocol.fleet import (
    UNLIMITED_STEPS,
    Assignment,
    Beacons,
    Ending,
    Outcome,
    Timing,
    VehicleStatus,
    amend,
)
from sojourn.protocol.flower_internals import set_message_id, set_sender
from sojourn.radio.channel import Cells
from sojourn.radio.factory import build_channel
from sojourn.radio.hardware import Hardware
from sojourn.rounds.dispatch import log
from sojourn.rounds.grid_fleet import GridFleet, without_stalls
from sojourn.simulation.placement import parse_positions
from sojourn.storage.state import State

POLL_S = 0.2


class Members:
    """The SuperLink's Grid, with nodes known by their numbers and not by Flower's random ids."""

    def __init__(self, grid: Grid, registry_url: str, message_life_s: float) -> None:
        self._grid, self._life_s = without_stalls(grid), message_life_s
        self._registry = httpx.Client(base_url=registry_url, timeout=5, trust_env=False)
        self._sent: dict[str, int] = {}
        self.overview, self._asked_s = self._fetch(), time.monotonic()

    def nodes(self) -> dict[int, Node]:
        """Return the nodes that can be reached. While the registry is down, that is soon none."""
        if (age_s := time.monotonic() - self._asked_s) > BEACON_S / 2:
            with contextlib.suppress(httpx.HTTPError):
                self.overview, self._asked_s, age_s = self._fetch(), time.monotonic(), 0
        heard = filter(self.overview.hears, self.overview.nodes) if age_s < SILENCE_S else ()
        return {node.number: node for node in heard if node.online}

    def vehicles(self) -> list[int]:
        return [n.number for n in self.overview.nodes if n.role == "vehicle" and not n.revoked]

    def get_node_ids(self) -> list[int]:
        return list(self.nodes())

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Return the ids of the messages that could be sent, as Flower does."""
        ids = {node.number: node.flower_id for node in self.overview.nodes}
        pairs = [
            (message, Message(message.content, to, message.metadata.message_type, ttl=self._life_s))
            for message in messages
            if (to := ids.get(message.metadata.dst_node_id))
        ]
        taken = set(self._grid.push_messages([sent for _, sent in pairs])) - {"", None}
        for message, sent in pairs:
            set_message_id(message, sent.metadata.message_id)
            self._sent[sent.metadata.message_id] = message.metadata.dst_node_id
        return [sent.metadata.message_id for _, sent in pairs if sent.metadata.message_id in taken]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = []
        for reply in self._grid.pull_messages(message_ids):
            if (number := self._sent.pop(reply.metadata.reply_to_message_id, None)) is not None:
                set_sender(reply, number)
                replies.append(reply)
        return replies

    def _fetch(self) -> Overview:
        return Overview.model_validate_json(
            self._registry.get("/v1/overview").raise_for_status().content
        )


class _Plan(NamedTuple):
    """A local update as it was planned, since no vehicle reports how its time was really spent."""

    download_bits: int
    downloaded_s: float
    trained_s: float


class LiveFleet(GridFleet):
    poll_s = POLL_S

    def __init__(self, members: Members, config: Config) -> None:
        super().__init__(members)
        self.lossy = True
        self._members, self._config = members, config
        if (centres_m := parse_positions(config.roadside.positions)) is not None:
            self.cells = Cells(centres_m, config.roadside.radius_m)
        radio = config.radio
        self.band_hz, self.overhead_s = radio.bandwidth_mhz * 1e6, radio.overhead_s
        channel = build_channel(config, None if centres_m is None else self.cells)
        # Real streets are not those of our random shadowing, so only a plug-in's own is kept.
        shadowing = channel.shadowing and channel.shadowing_db is not None
        self._channel = dataclasses.replace(channel, shadowing=shadowing)
        self._radios = Hardware.draw(config, 0, channel)
        self.budgets: dict[int, tuple[int, float]] = {}  # each vehicle's steps left, and ε spent
        self._plans: dict[str, _Plan] = {}  # of the vehicles at work
        self._listeners: list[Callable[[Beacons], None]] = []
        self._announced_s = -math.inf

    def state_dict(self) -> State:
        return super().state_dict() | {"budgets": self.budgets}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.budgets = state["budgets"]

    @property
    def size(self) -> int:
        return len(self._members.vehicles())

    def steps_left(self) -> Ints:
        """Count a vehicle that has not been heard as having any number of steps left."""
        vehicles, unknown = self._members.vehicles(), (UNLIMITED_STEPS, 0.0)
        return np.array([self.budgets.get(number, unknown)[0] for number in vehicles], np.int64)

    def stationary(self) -> list[int]:
        return [number for number, node in self._members.nodes().items() if node.role == "helper"]

    def listen(self, hear: Callable[[Beacons], None]) -> None:
        self._listeners.append(hear)
        hear(self._beacons())

    def _beacons(self) -> Beacons:
        present = self._present()
        return Beacons(self.now(), present.node_id, present.position_m, present.velocity_mps)

    def statuses(self) -> VehicleStatus:
        present = self._present()
        return present.take(~np.isin(present.node_id, np.array([*self._busy.values()], np.uint64)))

    def uplinks(self, vehicles: VehicleStatus) -> tuple[Floats, Floats]:
        """These follow from the reported positions and the radio settings, and are not measured."""
        channel = self._channel if self.cells.radius_m < math.inf else None
        return self._radios.uplinks(vehicles.node_id.astype(np.int64), vehicles.position_m, channel)

    def wait_for_vehicles(self, count: int) -> None:
        if len(self._present()) < count:
            log.info("Waiting for %d vehicles in coverage.", count)
        while len(self._present()) < count:
            self.wait_until(math.inf)

    def wait_until(self, time_s: float) -> None:
        super().wait_until(time_s)
        present = self._present()
        for message_id in list(self._plans):
            if (vehicle := self._busy[message_id]) not in present.node_id:
                heard = vehicle in self._members.nodes()
                outcome = Outcome.LEFT_COVERAGE if heard else Outcome.LINK_LOST
                timing = self.cancel([message_id]).get(message_id)
                self._endings.append(Ending(message_id, outcome, self.now(), timing))
        if self.now() - self._announced_s >= BEACON_S:
            self._announced_s = self.now()
            for hear in self._listeners:
                hear(self._beacons())

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages, nodes = list(messages), self._members.nodes()
        assignments = [
            m.metadata.dst_node_id not in self._aside and Assignment.of(m) for m in messages
        ]
        for message, assigned in zip(messages, assignments, strict=True):
            if assigned and assigned != Assignment():
                # The planned time includes the download, and a slot marks the upload's start.
                times = {
                    records.STOP_AT: time.time() + assigned.train_s + self.overhead_s,
                    records.UPLOAD_AT: time.time() + assigned.slot_s - self.now() - self.overhead_s,
                }
                amend(message, times)
        ids = super().push_messages(messages)
        for message_id, message, assigned in zip(ids, messages, assignments, strict=True):
            node = nodes.get(message.metadata.dst_node_id)
            if assigned and node and node.status and message_id in self._busy:
                downloaded_s = self.now() + self.overhead_s
                compute_s = min(assigned.steps, node.status.full_steps) * node.status.step_s
                size = records.bits(message.content)
                self._plans[message_id] = _Plan(size, downloaded_s, downloaded_s + compute_s)
        return ids

    def _timing(self, message_id: str) -> Timing | None:
        if (plan := self._plans.pop(message_id, None)) is None:
            return None
        reply = self._replies.get(message_id)
        upload_bits = records.bits(reply.content) if reply and not reply.has_error() else 0
        downloaded_s, trained_s = (min(time_s, self.now()) for time_s in plan[1:])
        upload_s = trained_s if upload_bits else None
        return Timing(downloaded_s, trained_s, upload_s, plan.download_bits + upload_bits, 0.0)

    def _present(self) -> VehicleStatus:
        """A vehicle's rates are those that the radio settings plan on; they are not measured."""
        told: dict[int, Status] = {
            n: node.status for n, node in self._members.nodes().items() if node.status
        }
        self.budgets |= {n: (status.steps_left, status.epsilon_spent) for n, status in told.items()}
        anywhere = self.cells.radius_m == math.inf
        told = {n: status for n, status in sorted(told.items()) if status.fix or anywhere}
        fixes = [
            (s.fix.position, s.fix.velocity_mps) if s.fix else np.zeros((2, 2))
            for s in told.values()
        ]
        position_m, velocity_mps = np.array(fixes, float).reshape(-1, 2, 2).swapaxes(0, 1)
        if (count := 1 + max(told, default=0)) > len(self._radios.power_w):  # others keep theirs
            self._radios = Hardware.draw(self._config, count, self._channel)
        columns = {
            name: np.array([getattr(status, name) for status in told.values()], kind)
            for kind, names in (
                (float, ("step_s", "quality")),
                (int, ("examples", "full_steps", "steps_left")),
            )
            for name in names
        }
        columns |= {
            name: getattr(self._radios, name)[list(told)]
            for name in ("bandwidth_hz", "download_bps", "upload_bps")
        }
        table = dataclasses.replace(
            VehicleStatus.alike(told), position_m=position_m, velocity_mps=velocity_mps, **columns
        )
        return table.take(self.cells.covers(position_m))
