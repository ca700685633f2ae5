"""The road as a Flower Grid."""

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Self

import numpy as np
from flwr.app import ArrayRecord, Message
from flwr.server import History
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from sojourn.config import settings
from sojourn.errors import RunFailedError
from sojourn.numerics import Floats, Ints
from sojourn.protocol import masked_round, records
from sojourn.protocol.fleet import (
    UNLIMITED_STEPS,
    Assignment,
    Beacons,
    Ending,
    Fleet,
    Outcome,
    Timing,
    VehicleStatus,
    split_off,
)
from sojourn.protocol.flower_internals import LocalGrid, set_message_id
from sojourn.protocol.records import bits
from sojourn.radio.channel import Cells
from sojourn.radio.factory import build_channel
from sojourn.radio.hardware import Hardware
from sojourn.server.summary import Summary
from sojourn.simulation import placement
from sojourn.simulation.backends.backend import ClientBackend, Work
from sojourn.simulation.backends.external import ExternalBackend
from sojourn.simulation.recorder import Recorder
from sojourn.simulation.road import Observer, Road
from sojourn.simulation.timeline import Job, Timeline
from sojourn.simulation.traffic.frames import CAR_PARK_M, Frame, Traffic
from sojourn.storage.state import State

TIMEOUT_S = 3600.0  # for enough vehicles, where the traffic never ends
FLOWER_SLEEP_S = 1.0
BACKHAUL_BPS = 1e9
HELPER_REPORT_S, HELPER_BPS = 1e-3, 8e9  # a helper's time: per report, and to expand its mask


class MobileGrid(LocalGrid, Fleet):
    """A Grid whose nodes are vehicles on a virtual clock.

    `get_node_ids` lists those in coverage. A message takes its download, compute and upload
    time, and a vehicle that drives off never answers. `grid` does the real work.

    config: a mapping of dotted keys, a Config or a TOML file; as `{"traffic.source": "highway"}`.
    min_vehicles: at the start and after each `send_and_receive`, time passes until this many
        are in coverage, since Flower's strategies cannot wait on a virtual clock.
    stationary: how many of the nodes stand beside the road, as helpers for SecureAggregation.
    backend: by default, each node of `grid` is one vehicle.
    """

    virtual = True

    def __init__(
        self,
        grid: Grid | None,
        config: settings.Settings = None,
        *,
        min_vehicles: int = 2,
        stationary: int = 0,
        backend: ClientBackend | None = None,
        traffic: Traffic | None = None,
    ) -> None:
        super().__init__(grid)
        config = settings.load(config)
        is_wrapped, has_own_traffic = backend is None, traffic is not None
        if backend is None:
            if grid is None:
                raise TypeError("MobileGrid needs a grid to do the work")
            backend = ExternalBackend(grid, config, stationary)
        self._backend = backend
        fleet = config.fleet.model_copy(update={"size": len(self._backend.node_ids)})
        config = config.model_copy(update={"fleet": fleet})
        self._index = {node: index for index, node in enumerate(self._backend.node_ids.tolist())}
        with contextlib.ExitStack() as resources:
            if traffic is None:
                from sojourn.simulation.traffic.sources import open_traffic  # loads SUMO

                traffic = open_traffic(config, resources)
            frames: Iterator[Frame] = traffic.frames
            if config.traffic.source == "parked":
                self.cells, edge_m = Cells.everywhere(), CAR_PARK_M * math.sqrt(2)
            else:
                self.cells, frames = placement.place(traffic, config.roadside)
                edge_m = self.cells.radius_m
            channel = build_channel(config, self.cells)
            self._road = Road(frames, traffic.step_s, self.cells, self.size)
            self.recorder: Recorder | None = None
            if is_wrapped:
                nodes = list(self._index)
                self.recorder = Recorder(config, nodes, self.cells, traffic, has_own_traffic)
                resources.callback(self.recorder.close)
                self.listen(self.recorder.hear)
            self.close = weakref.finalize(self, resources.pop_all().close)
        self._patience_s = TIMEOUT_S if traffic.endless else math.inf
        self._until_s = config.until_s or math.inf
        self._timeline = Timeline(self._road, config.radio, channel)
        self.hardware = Hardware.draw(config, self.size, channel, edge_m)
        self.band_hz, self.overhead_s = self._timeline.band_hz, config.radio.overhead_s
        self.beacon_s, self.modem = traffic.step_s, self.hardware.modem
        self._streets = traffic.streets
        self._serial = 0
        self._work: dict[str, Work] = {}  # of the messages under way
        self._answered: dict[str, None] = {}  # and not yet pulled
        self._endings: list[Ending] = []
        self._looks_s: list[float] = []  # real times of the looks since anything last happened
        self._min_vehicles = min(min_vehicles, self.size)
        self.wait_for_vehicles(self._min_vehicles)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def write_run(self, result: Result | History | None = None, name: str = "") -> Summary:
        """Write the run folder and its report, to `out` or else to `runs/<time>`.

        result: what `start` returned, or a LegacyContext's `history`, for the app's own scores.
        name: a comparison treats runs of one name and the same settings as repetitions.
        """
        if self.recorder is None:
            raise TypeError("A MobileGrid with a backend of its own records no run")
        return self.recorder.write(result, name)

    def now(self) -> float:
        return self._timeline.now_s

    def wait_until(self, time_s: float) -> None:
        if time_s == math.inf and not self._timeline.jobs:
            time_s = self.now() + self._patience_s
        for job in self._timeline.advance(min(time_s, self._until_s)):
            del self._work[job.id]
            if job.outcome is Outcome.DELIVERED:
                self._answered[job.id] = None
            else:
                self._backend.abandon(job.id, job.downloaded_s is not None)
            outcome = job.outcome or Outcome.FAILED
            self._endings.append(Ending(job.id, outcome, job.end_s, job.timing()))
        if self._road.ended:
            self.ended = "traffic-ended"
        elif self.now() >= self._until_s:
            self.ended = "time-limit"

    def steps_left(self) -> Ints:
        return self._backend.steps_left

    def streets(self) -> Iterable[Floats]:
        return self._streets()

    def state_dict(self) -> State:
        return {
            "timeline": self._timeline.state_dict(),
            "serial": self._serial,
            "work": {message_id: vars(work) for message_id, work in self._work.items()},
            "answered": list(self._answered),
            "endings": [ending.state_dict() for ending in self._endings],
        }

    def load_state_dict(self, state: State) -> None:
        self._timeline.load_state_dict(state["timeline"])
        self._serial, self._answered = state["serial"], dict.fromkeys(state["answered"])
        self._work = {message_id: Work(**work) for message_id, work in state["work"].items()}
        self._endings = list(map(Ending.from_state_dict, state["endings"]))
        # Traffic repeats, so it is never saved. It is played up to the clock, unheard.
        listeners, self._road.listeners = self._road.listeners, []
        while self._road.next_frame_s <= self.now():
            self._road.advance()
        self._road.listeners = listeners

    def listen(self, hear: Callable[[Beacons], None]) -> None:
        road, node_ids = self._road, self._backend.node_ids

        def announce() -> None:
            owners, _, position_m, velocity_mps = road.beacons(road.index * road.step_s)
            if not road.ended:  # or everyone would seem to have driven off
                hear(Beacons(road.index * road.step_s, node_ids[owners], position_m, velocity_mps))

        road.listeners.append(announce)
        announce()

    def show_road(self, observer: Observer) -> None:
        """Let an observer follow the true traffic, which no strategy may see."""
        self._road.show(observer)

    def wait_for_vehicles(self, count: int) -> None:
        give_up_s = self.now() + self._patience_s
        while not self.ended and len(self._road.beacons(self.now())[0]) < count:
            if self.now() >= give_up_s or count > self.size:
                self.ended = "too-few-vehicles"
            else:
                self.wait_until(give_up_s)

    @property
    def size(self) -> int:
        return len(self._index)

    def get_node_ids(self) -> list[int]:
        if self._is_polled() and (present := len(self._road.beacons(self.now())[0])) < self.size:
            self.wait_for_vehicles(present + 1)
            if self.ended:
                raise RunFailedError(f"The strategy waits for nodes in vain: {self.ended}.")
        return list(self._backend.node_ids[self._road.beacons(self.now())[0]].tolist())

    def _is_polled(self) -> bool:
        """Return whether Flower's sampling is waiting for more nodes.

        It then looks twice, and sleeps a second before each further look. Virtual time has to
        move meanwhile, or it would wait for ever.
        """
        looks_s = self._looks_s = [*self._looks_s[-2:], time.monotonic()]
        return len(looks_s) == 3 and looks_s[2] - looks_s[1] >= FLOWER_SLEEP_S

    def statuses(self) -> VehicleStatus:
        rows, _, position_m, velocity_mps = self._road.beacons(self.now())
        backend, hardware = self._backend, self.hardware
        # Another app's node has 0 examples until it says how many, and unknown steps until then.
        idle = (backend.examples[rows] == 0) & (backend.full_steps[rows] < UNLIMITED_STEPS)
        return VehicleStatus(
            node_id=backend.node_ids[rows],
            position_m=position_m,
            velocity_mps=velocity_mps,
            step_s=backend.step_samples[rows] * hardware.sample_s[rows],
            prepare_s=backend.prepare_samples * hardware.sample_s[rows],
            examples=backend.examples[rows],
            full_steps=backend.full_steps[rows],
            steps_left=np.where(idle, 0, backend.steps_left[rows]),
            quality=backend.quality[rows],
            bandwidth_hz=hardware.bandwidth_hz[rows],
            download_bps=hardware.download_bps[rows],
            upload_bps=hardware.upload_bps[rows],
        )

    def uplinks(self, vehicles: VehicleStatus) -> tuple[Floats, Floats]:
        rows = np.array([self._index[node] for node in vehicles.node_id.tolist()], np.int64)
        return self.hardware.uplinks(rows, vehicles.position_m, self._timeline.channel)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self._looks_s = []
        present, trips, *_ = self._road.beacons(self.now())
        ids, reached = [], []
        for message in messages:
            self._serial += 1
            ids.append(str(self._serial))
            set_message_id(message, ids[-1])
            owner = self._index.get(message.metadata.dst_node_id, -1)
            row = np.searchsorted(present, owner)
            if row < len(present) and present[row] == owner:
                reached.append((message, owner, int(trips[row])))
            else:
                self._endings.append(Ending(ids[-1], Outcome.LEFT_COVERAGE, self.now()))
        works = self._backend.begin([r[1] for r in reached], [r[0] for r in reached])
        broadcasts: dict[tuple[int, ...], int] = {}
        for (message, owner, trip), work in zip(reached, works, strict=True):
            # Messages that leave together with the very same arrays are one broadcast.
            arrays = tuple(map(id, records.of_kind(message.content, ArrayRecord).values()))
            message_id, assignment = message.metadata.message_id, Assignment.of(message)
            self._work[message_id] = work
            samples = work.samples + self._backend.prepare_samples
            self._timeline.start(
                Job(
                    id=message_id,
                    trip=trip,
                    download_bits=bits(message.content),
                    compute_s=samples * float(self.hardware.sample_s[owner]),
                    upload_bits=work.reply_bits,
                    radio_hz=float(self.hardware.bandwidth_hz[owner]),
                    power_w=float(self.hardware.power_w[owner]),
                    broadcast=broadcasts.setdefault(arrays, int(message_id)),
                    slot_s=assignment.slot_s,
                    assigned_hz=assignment.bandwidth_hz,
                )
            )
        return ids

    def endings(self) -> list[Ending]:
        endings, self._endings = self._endings, []
        return endings

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        ready = [message_id for message_id in message_ids if message_id in self._answered]
        for message_id in ready:
            del self._answered[message_id]
        return self._backend.replies(ready) if ready else []

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Return at the timeout, or once every vehicle has answered or gone."""
        messages, start_s = list(messages), self.now()
        ids = self.push_messages(messages)
        deadline_s = math.inf if timeout is None else self.now() + timeout
        while self.now() < deadline_s and not self.ended and any(i in self._work for i in ids):
            self.wait_until(deadline_s)
        replies, endings = self.pull_messages(ids), list(self._endings)
        timings = self.cancel(ids)
        if self.recorder:
            self.recorder.add_exchange(messages, replies, endings, timings, start_s, self.now())
            self.recorder.stop_reason = self.ended
        self.wait_for_vehicles(self._min_vehicles)
        return replies

    def cancel(self, message_ids: Iterable[str]) -> dict[str, Timing]:
        cancelled = dict.fromkeys(message_ids)
        timings = split_off(self._endings, cancelled)
        for message_id in cancelled:
            if self._work.pop(message_id, None):
                job = self._timeline.jobs.pop(message_id)
                job.end_s = self.now()
                timings[message_id] = job.timing()
                self._backend.abandon(message_id, job.downloaded_s is not None)
            elif message_id in self._answered:
                del self._answered[message_id]
                self._backend.abandon(message_id, began_training=True)
        return timings

    def stationary(self) -> list[int]:
        return self._backend.stationary

    def set_aside(self, node_ids: Iterable[int]) -> None:
        """Stationary nodes are never on the road."""

    def ask(self, messages: list[Message], timeout_s: float) -> list[Message]:
        replies = self._backend.ask(messages)
        sent = max((bits(message.content) for message in messages), default=0)
        received = max((bits(r.content) for r in replies if not r.has_error()), default=0)
        reports = len(masked_round.fields_of(messages[0]).get("headers", ())) if messages else 0
        work_s = reports * (HELPER_REPORT_S + received / HELPER_BPS)
        self.sleep(2 * self.overhead_s + (sent + received) / BACKHAUL_BPS + work_s)
        return replies

    def hurry(self, message_ids: Iterable[str]) -> None:
        for message_id in message_ids:
            job, work = self._timeline.jobs[message_id], self._work[message_id]
            if not work.steps or not job.compute_s:
                continue
            step_s = job.compute_s / work.steps
            heard_s = self.now() + self.overhead_s
            steps = max(1, math.ceil((heard_s - (job.downloaded_s or heard_s)) / step_s))
            if steps < work.steps:
                work = self._work[message_id] = self._backend.shorten(message_id, steps)
                self._timeline.shorten(job, steps * step_s, work.reply_bits)
