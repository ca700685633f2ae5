"""The event queue: each job's download, compute and upload, along its vehicle's path.

Transfers are fluid. Their rates hold from one event to the next: a transfer that starts or
ends, a new fading block, a new frame of traffic. It knows nothing of Flower or of learning.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sojourn.config.keys import RadioSettings
from sojourn.numerics import Floats, Ints
from sojourn.protocol.fleet import Outcome, Timing
from sojourn.radio import ofdma
from sojourn.radio.channel import Channel, uniforms, watts
from sojourn.radio.heuristic import Heuristic
from sojourn.radio.modem import Modem, build_modem
from sojourn.radio.noma import Receiver
from sojourn.radio.noma_uploads import NomaUploads
from sojourn.simulation.road import Road
from sojourn.storage.state import State

TICK_S = 0.1  # a fading block
# As in a 3GPP radio link failure, a link is given up after a second of very poor signal.
OUTAGE_BITS_PER_HZ_S, OUTAGE_S = 0.05, 1.0


@dataclass
class Job:
    id: str
    trip: int
    download_bits: float
    compute_s: float
    upload_bits: float
    radio_hz: float
    power_w: float
    broadcast: int  # jobs with one number listen to one download
    slot_s: float = 0.0
    assigned_hz: float = math.inf

    resume_s: float = 0.0  # it is off the air until then
    bits_left: float = 0.0
    downloaded_s: float | None = None
    upload_began_s: float | None = None
    sent_s: float = 0.0  # time on the air with its upload
    cell: int | None = None
    outage_s: float = 0.0
    outcome: Outcome | None = None
    end_s: float = math.inf

    def timing(self) -> Timing:
        """Return how far the job has got by its end."""
        whole_bits = self.download_bits + (0 if self.downloaded_s is None else self.upload_bits)
        return Timing(
            downloaded_s=self.downloaded_s,
            trained_s=self.downloaded_s and min(self.downloaded_s + self.compute_s, self.end_s),
            upload_s=self.upload_began_s,
            bits=whole_bits - max(self.bits_left, 0),
            radio_j=self.power_w * self.sent_s,
        )


@dataclass(frozen=True)
class _Air:
    """The channel of one fading block, for the jobs' trips and then the passing ones."""

    tick: int
    rows: dict[int, int]
    gain: Floats
    cell: Ints
    covered: list[bool]
    passing_rows: list[int]


def _noma_uploads(radio: RadioSettings, modem: Modem) -> NomaUploads:
    min_sinr = max(2**OUTAGE_BITS_PER_HZ_S - 1, modem.min_snr)  # the same outage limit as OFDMA
    receiver = Receiver(min_sinr=min_sinr, modem=modem)
    if not radio.policy:
        return NomaUploads(radio.sub_channels, Heuristic, receiver)
    from sojourn.tasks.radio import files  # loads torch

    return NomaUploads(radio.sub_channels, files.load(Path(radio.policy)).policy, receiver)


class Timeline:
    def __init__(self, road: Road, radio: RadioSettings, channel: Channel) -> None:
        self.road, self.radio, self.channel = road, radio, channel
        self.band_hz, self.unit_w = radio.bandwidth_mhz * 1e6, float(watts(radio.unit_dbm))
        self.now_s = 0.0
        self.jobs: dict[str, Job] = {}
        self._passing_hz = (radio.vehicle_min_mhz + radio.vehicle_max_mhz) / 2 * 1e6
        self._passing_w = float(watts((radio.vehicle_min_dbm + radio.vehicle_max_dbm) / 2))
        self._modem = build_modem(radio)
        self._noma = _noma_uploads(radio, self._modem) if radio.access == "noma" else None
        self._air: _Air | None = None
        self._ended: list[Job] = []

    def state_dict(self) -> State:
        return {"now_s": self.now_s, "jobs": {name: vars(job) for name, job in self.jobs.items()}}

    def load_state_dict(self, state: State) -> None:
        self.now_s = state["now_s"]
        self.jobs = {name: Job(**job) for name, job in state["jobs"].items()}

    def start(self, job: Job) -> None:
        job.resume_s, job.bits_left = self.now_s + self.radio.overhead_s, job.download_bits
        self.jobs[job.id] = job

    def shorten(self, job: Job, compute_s: float, upload_bits: float) -> None:
        """Let a job that is still computing upload as soon as it has computed this long."""
        job.compute_s, job.slot_s, job.upload_bits = compute_s, 0.0, upload_bits
        if job.downloaded_s is not None:
            job.bits_left = upload_bits
            job.resume_s = job.downloaded_s + compute_s + self.radio.overhead_s

    def advance(self, until_s: float) -> list[Job]:
        """Run until then, or until a job ends or a vehicle arrives. Return the ended jobs."""
        arrival = False
        while self.now_s < until_s and not (self._ended or arrival or self.road.ended):
            stop_s, active = min(until_s, self.road.next_frame_s), []
            for job in self.jobs.values():
                if job.resume_s <= self.now_s:
                    active.append(job)
                elif job.resume_s < stop_s:
                    stop_s = job.resume_s
            if active:
                self._transmit(active, stop_s)
            else:
                self.now_s = stop_s
            if self.now_s >= self.road.next_frame_s:
                arrival = self._next_frame()
        ended, self._ended = self._ended, []
        return ended

    def _transmit(self, active: list[Job], stop_s: float) -> None:
        air = self._air_for(active)
        if self._follow_coverage(active, air):
            return
        links = self._links(active, air)
        bandwidth_hz = ofdma.allocate(links, self.band_hz)
        raw_bps = ofdma.link_rates_bps(links, bandwidth_hz, self.band_hz, self.unit_w, self._modem)
        if self._noma:
            self._noma.carry(links, bandwidth_hz, raw_bps, self.band_hz)
        poor = (raw_bps < OUTAGE_BITS_PER_HZ_S * bandwidth_hz).tolist()
        rates_bps = (np.maximum(raw_bps, 1e-9) * (1 - self.radio.packet_loss)).tolist()
        done_s = [
            self.now_s + job.bits_left / rate for job, rate in zip(active, rates_bps, strict=False)
        ]
        stop_s = min(stop_s, (air.tick + 1) * TICK_S, *done_s)
        elapsed_s, self.now_s = stop_s - self.now_s, stop_s
        for row, job in enumerate(active):
            job.bits_left -= rates_bps[row] * elapsed_s
            if job.downloaded_s is not None:
                job.upload_began_s = job.upload_began_s or stop_s - elapsed_s
                job.sent_s += elapsed_s
            job.outage_s = job.outage_s + elapsed_s if poor[row] else 0.0
            if done_s[row] <= stop_s:
                self._complete_transfer(job)
            elif job.outage_s >= OUTAGE_S - 1e-9:
                self._end(job, Outcome.LINK_LOST)

    def _follow_coverage(self, active: list[Job], air: _Air) -> bool:
        """Drop or hand over the jobs that need it, and say whether there were any."""
        changed = False
        for job in active:
            row = air.rows[job.trip]
            if not air.covered[row]:
                self._end(job, Outcome.LEFT_COVERAGE)
                changed = True
            elif job.cell not in (None, air.cell[row]):
                job.resume_s = self.now_s + self.radio.handover_s
                changed = True
            job.cell = int(air.cell[row])
        return changed

    def _links(self, active: list[Job], air: _Air) -> ofdma.Links:
        rows = [air.rows[job.trip] for job in active] + air.passing_rows
        passing = len(air.passing_rows)
        demand_hz, broadcast = [], []
        for job in active:
            uploading = job.downloaded_s is not None
            demand_hz.append(min(job.radio_hz, job.assigned_hz) if uploading else job.radio_hz)
            broadcast.append(ofdma.UPLINK if uploading else job.broadcast)
        return ofdma.Links(
            gain=air.gain[rows],
            cell=air.cell[rows],
            demand_hz=np.array(demand_hz + [self._passing_hz] * passing),
            power_w=np.array([job.power_w for job in active] + [self._passing_w] * passing),
            broadcast=np.array(broadcast + [ofdma.UPLINK] * passing),
        )

    def _complete_transfer(self, job: Job) -> None:
        if job.downloaded_s is None:
            job.downloaded_s, job.bits_left = self.now_s, job.upload_bits
            job.resume_s = max(self.now_s + job.compute_s + self.radio.overhead_s, job.slot_s)
            job.cell, job.outage_s = None, 0.0
            return
        position_m = self.road.true_position_m(np.array([job.trip]), self.now_s)
        in_reach = self.road.cells.covers(position_m)[0]
        self._end(job, Outcome.DELIVERED if in_reach else Outcome.LEFT_COVERAGE)

    def _air_for(self, active: list[Job]) -> _Air:
        tick, air, road = int(self.now_s / TICK_S + 1e-6), self._air, self.road
        if air and air.tick == tick and all(job.trip in air.rows for job in active):
            return air
        passing = road.passing_trips
        if len(passing):  # Eq. 10: thinning many passers-by gives a Poisson count
            draws = uniforms(self.channel.seed, passing, -1 - road.index, 1)[:, 0]
            passing = passing[draws < self.radio.passing_activity]
        own = [job.trip for job in self.jobs.values() if job.resume_s < (tick + 2) * TICK_S]
        trips = np.concatenate([np.array(own, np.int64), passing])
        position_m = road.true_position_m(trips, tick * TICK_S)
        distance_m = road.cells.distances_m(position_m)
        self._air = _Air(
            tick=tick,
            rows={trip: row for row, trip in enumerate(own)},
            gain=self.channel.gains(position_m, trips, tick),
            cell=distance_m.argmin(axis=1),
            covered=(distance_m.min(axis=1) <= road.cells.radius_m).tolist(),
            passing_rows=list(range(len(own), len(trips))),
        )
        return self._air

    def _next_frame(self) -> bool:
        arrival, self._air = self.road.advance(), None
        jobs = list(self.jobs.values())
        trips = np.array([job.trip for job in jobs], np.int64)
        for job, covered in zip(jobs, self.road.in_coverage(trips), strict=True):
            if not covered:
                self._end(job, Outcome.DEADLINE if self.road.ended else Outcome.LEFT_COVERAGE)
        return arrival

    def _end(self, job: Job, outcome: Outcome) -> None:
        job.outcome, job.end_s = outcome, self.now_s
        self._ended.append(self.jobs.pop(job.id))
