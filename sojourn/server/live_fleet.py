"""Real vehicles as a Fleet: a SuperLink carries the messages, and the desk says who is where."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable

import httpx
import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from sojourn import records
from sojourn.beacons import SILENCE_S, Node, Overview, Status
from sojourn.config import Config
from sojourn.fleet import Assignment, Beacons, Ending, Outcome, VehicleStatus, amend
from sojourn.flower_internals import LocalGrid, set_message_id, set_sender
from sojourn.radio.cells import Cells, Floats
from sojourn.radio.channel import Channel
from sojourn.simulation.hardware import Hardware
from sojourn.simulation.owners import bits
from sojourn.simulation.placement import parse_positions
from sojourn.simulation.timeline import Job
from sojourn.strategies.dispatcher import log
from sojourn.strategies.plain_fleet import PlainFleet, without_stalls

BEACON_S = 1.0
POLL_S = 0.2


class Members:
    """The SuperLink's Grid, with nodes known by their numbers and not by Flower's random ids."""

    def __init__(self, grid: Grid, desk_url: str, message_life_s: float) -> None:
        self._grid, self._life_s = without_stalls(grid), message_life_s
        self._desk = httpx.Client(base_url=desk_url, timeout=5, trust_env=False)
        self._sent: dict[str, int] = {}
        self.overview, self._asked_s = self._fetch(), time.monotonic()

    def nodes(self) -> dict[int, Node]:
        """Those that can be reached. While the desk is down, that is soon nobody."""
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
        """Leaves out those that could not be sent, as Flower does."""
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
            self._desk.get("/v1/overview").raise_for_status().content
        )


class LiveFleet(PlainFleet, LocalGrid):
    SAVED = ("_earlier_s", "known")

    poll_s = POLL_S

    def __init__(self, members: Members, config: Config) -> None:
        PlainFleet.__init__(self, members)
        LocalGrid.__init__(self)
        self.lossy = True
        self._members, self._config, self._earlier_s = members, config, 0.0
        if (centres_m := parse_positions(config.roadside.positions)) is not None:
            self.cells = Cells(centres_m, config.roadside.radius_m)
        radio = config.radio
        self.band_hz, self.overhead_s = radio.bandwidth_mhz * 1e6, radio.overhead_s
        channel = Channel(self.cells, config.seed, radio.channel, radio.carrier_ghz)
        self._edge_gain = channel.planning_gain(config.roadside.radius_m)
        self.known: dict[int, tuple[int, float]] = {}  # each vehicle's steps left, and ε spent
        self.ended_jobs: dict[str, Job] | None = None
        self._jobs: dict[str, Job] = {}  # of the vehicles at work
        self._listeners: list[Callable[[Beacons], None]] = []
        self._announced_s = -math.inf

    def now(self) -> float:
        return self._earlier_s + super().now()

    def pause_clock(self) -> None:
        """So that a checkpoint holds the time, and a resumed run goes on from it."""
        self._earlier_s, self._began_s = self.now(), time.monotonic()

    @property
    def size(self) -> int:
        return len(self._members.vehicles())

    def get_node_ids(self) -> list[int]:
        return list(self._present().node_id.tolist())

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.ask(list(messages), timeout or math.inf)

    def streets(self) -> Iterable[Floats]:
        return ()

    def stationary(self) -> list[int]:
        return [number for number, node in self._members.nodes().items() if node.role == "helper"]

    def listen(self, hear: Callable[[Beacons], None]) -> None:
        self._listeners.append(hear)

    def statuses(self) -> VehicleStatus:
        present = self._present()
        return present.take(~np.isin(present.node_id, np.array([*self._busy.values()], np.uint64)))

    def wait_for_vehicles(self, count: int) -> None:
        if len(self._present()) < count:
            log.info("Waiting for %d vehicles in coverage.", count)
        while len(self._present()) < count:
            self.wait_until(math.inf)

    def wait_until(self, time_s: float) -> None:
        super().wait_until(time_s)
        present = self._present()
        for message_id, job in list(self._jobs.items()):
            if message_id in self._busy and job.trip not in present.node_id:
                heard = job.trip in self._members.nodes()
                outcome = Outcome.LEFT_COVERAGE if heard else Outcome.LINK_LOST
                self._endings.append(Ending(message_id, outcome, self.now()))
                self.recall([message_id])
        if self.now() - self._announced_s >= BEACON_S:
            self._announced_s = self.now()
            for hear in self._listeners:
                hear(Beacons(self.now(), present.node_id, present.position_m, present.velocity_mps))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages, nodes = list(messages), self._members.nodes()
        turns = [m.metadata.dst_node_id not in self._aside and Assignment.of(m) for m in messages]
        for message, turn in zip(messages, turns, strict=True):
            if turn and turn != Assignment():
                # A turn's plan counts the way down, and a slot the start of the way up.
                times = {
                    records.STOP_AT: time.time() + turn.train_s + self.overhead_s,
                    records.UPLOAD_AT: time.time() + turn.slot_s - self.now() - self.overhead_s,
                }
                amend(message, times)
        ids = super().push_messages(messages)
        for message_id, message, turn in zip(ids, messages, turns, strict=True):
            node = nodes.get(message.metadata.dst_node_id)
            if turn and node and node.status:
                self._jobs[message_id] = Job(
                    *(message_id, node.number, bits(message.content)),
                    compute_s=min(turn.steps, node.status.full_steps) * node.status.step_s,
                    upload_bits=0,
                    radio_hz=0,
                    power_w=0,
                    broadcast=0,
                    downloaded_s=self.now() + self.overhead_s,  # as planned; nobody reports it
                )
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = super().pull_messages(message_ids)
        for reply in replies:
            size = 0 if reply.has_error() else bits(reply.content)
            self._end(reply.metadata.reply_to_message_id, size)
        return replies

    def recall(self, message_ids: Iterable[str]) -> None:
        super().recall(message_ids := list(message_ids))
        for message_id in message_ids:
            self._end(message_id, 0)

    def _end(self, message_id: str, upload_bits: float) -> None:
        if (job := self._jobs.pop(message_id, None)) and self.ended_jobs is not None:
            job.upload_bits, job.end_s = upload_bits, self.now()
            job.downloaded_s = min(job.downloaded_s or 0.0, job.end_s)
            job.upload_began_s = job.trained_s if upload_bits else None
            self.ended_jobs[message_id] = job

    def _present(self) -> VehicleStatus:
        """A vehicle's rates are those that the radio settings plan on; they are not measured."""
        told: dict[int, Status] = {
            n: node.status for n, node in self._members.nodes().items() if node.status
        }
        self.known |= {n: (status.steps_left, status.epsilon_spent) for n, status in told.items()}
        anywhere = self.cells.radius_m == math.inf
        told = {n: status for n, status in sorted(told.items()) if status.fix or anywhere}
        fixes = [
            (s.fix.position, s.fix.velocity_mps) if s.fix else np.zeros((2, 2))
            for s in told.values()
        ]
        position_m, velocity_mps = np.array(fixes, float).reshape(-1, 2, 2).swapaxes(0, 1)
        radios = Hardware.draw(self._config, 1 + max(told, default=0), self._edge_gain)
        columns = {
            name: np.array([getattr(status, name) for status in told.values()], kind)
            for kind, names in (
                (float, ("step_s", "quality")),
                (int, ("examples", "full_steps", "steps_left")),
            )
            for name in names
        }
        columns |= {
            name: getattr(radios, name)[list(told)]
            for name in ("bandwidth_hz", "download_bps", "upload_bps")
        }
        table = dataclasses.replace(
            VehicleStatus.alike(told), position_m=position_m, velocity_mps=velocity_mps, **columns
        )
        return table.take(self.cells.covers(position_m))
