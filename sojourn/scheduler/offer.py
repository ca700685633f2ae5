"""What a scheduler is shown and what it answers, with the limits that bind every policy."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from sojourn.errors import RunFailedError
from sojourn.numerics import Floats, Ints
from sojourn.protocol.fleet import UNLIMITED_STEPS, Assignment, VehicleStatus
from sojourn.radio.modem import IDEAL, Modem
from sojourn.scheduler.objective import BEST_ALPHA_EXPONENT

MIN_SHARE = 1e-3
MAX_OVER_SELECTION = 10
LINK_MARGIN_DB = 5.0  # for fast fading, and for the shadow that a vehicle may drive into
GOOD_LINK_EXPONENT = 1 / 3  # with more, large uploads miss their deadlines
MIN_BITS_PER_HZ = 1e-16  # so that times stay finite


def affordable_steps(window_s: Floats, transfer_s: Floats, step_s: Floats, cap: Ints) -> Ints:
    """Return the local steps that fit in each vehicle's time window (MR-VFL, Eq. 21)."""
    steps = np.floor((window_s - transfer_s) / np.maximum(step_s, 1e-30))
    return np.asarray(np.clip(steps, 0, cap), np.int64)


@dataclass(frozen=True)
class Plan:
    """A scheduler proposes a plan (Eq. 33), and `Offer.fill` enforces the limits."""

    rows: Ints  # the vehicles to take, the most wanted first
    window_s: Floats  # for each vehicle of the offer: by when its upload should have ended
    bandwidth_share: Floats | float = 1.0  # of what its radio can use
    alpha_exponent: Floats | float = BEST_ALPHA_EXPONENT  # its cap on α is β to this power

    def __post_init__(self) -> None:
        # A scheduler may give lists, and an empty one would become an array of floats.
        rows = np.asarray(self.rows)
        object.__setattr__(self, "rows", rows if rows.size else rows.astype(np.int64))
        object.__setattr__(self, "window_s", np.asarray(self.window_s, float))


@dataclass(frozen=True)
class Choice:
    """One vehicle that was selected, with its orders and its booked upload."""

    row: int  # of the offer that it answers
    assignment: Assignment
    cell: int
    upload_end_s: float


@dataclass(frozen=True)
class Experience:
    """What the server has seen of each vehicle's earlier local updates."""

    attempts: Ints
    deliveries: Ints
    last_round: Ints
    loss: Floats  # as last reported; 0 if never


class Calendar:
    """The planned use of one cell's band over time."""

    def __init__(self, band_hz: float) -> None:
        self._band_hz = band_hz
        self._times_s = [-math.inf]
        self._used_hz = [0.0]  # from each time until the next

    def earliest_s(self, ready_s: float, air_s: float, bandwidth_hz: float) -> float:
        """Return the first start from `ready_s` on with this much bandwidth free throughout."""
        start_s = ready_s
        for index in range(bisect.bisect_right(self._times_s, ready_s) - 1, len(self._times_s) - 1):
            if self._times_s[index] >= start_s + air_s:
                break
            if self._used_hz[index] + bandwidth_hz > self._band_hz:
                start_s = self._times_s[index + 1]
        return start_s

    def book(self, choice: Choice) -> None:
        for index in range(self._split(choice.assignment.slot_s), self._split(choice.upload_end_s)):
            self._used_hz[index] += choice.assignment.bandwidth_hz

    def _split(self, time_s: float) -> int:
        index = bisect.bisect_left(self._times_s, time_s)
        if index == len(self._times_s) or self._times_s[index] != time_s:
            self._times_s.insert(index, time_s)
            self._used_hz.insert(index, self._used_hz[index - 1])
        return index


@dataclass(frozen=True)
class Offer:
    """The vehicles that are free now, with a row for each. Nothing here is from the future."""

    server_round: int
    now_s: float
    deadline_s: float
    slots: int  # how many vehicles are wanted
    vehicles: VehicleStatus
    sojourn_s: Floats  # predicted, on the safe side
    typical_sojourn_s: Floats
    past: Experience
    cell: Ints
    in_flight: Sequence[Choice]
    model_bits: float
    band_hz: float
    overhead_s: float
    keeps_partial_work: bool
    least_steps: int = 1
    margin: float = 0.1  # ξ of Eq. 9
    elapsed_s: float = 0.0  # of this round
    round_steps: float = 0.0  # assigned in this round, and not known to be lost
    mean_attempts: float = 0.0  # over the whole fleet
    arrivals_per_s: float = 0.0
    # Gives `snr_db` and `rate_bps`. It is called only if a scheduler reads one of them.
    measure: Callable[[], tuple[Floats, Floats]] | None = None
    modem: Modem = IDEAL  # says what a share of the bandwidth does to a rate

    @property
    def snr_db(self) -> Floats:
        """Each uplink's present SNR, with shadowing. It is infinite where no radio is known."""
        return self._uplinks[0]

    @property
    def rate_bps(self) -> Floats:
        """The rate at which each vehicle could upload at that SNR, alone on its bandwidth."""
        return self._uplinks[1]

    @property
    def speed_mps(self) -> Floats:
        return np.asarray(np.hypot(*self.vehicles.velocity_mps.T))

    @cached_property
    def transfer_s(self) -> Floats:
        """The seconds that a local update takes apart from its steps."""
        return self._lead_s + self.model_bits / self.vehicles.upload_bps

    @cached_property
    def required_steps(self) -> Ints:
        """The fewest steps that are of use to the strategy."""
        full = self.vehicles.full_steps
        least = np.minimum(self.least_steps, full)
        return least if self.keeps_partial_work else np.where(full < UNLIMITED_STEPS, full, least)

    @property
    def deadline_window_s(self) -> float:
        return (self.deadline_s - self.now_s) / (1 + self.margin)

    def window_s(self, boldness: Floats | float = 0.0) -> Floats:
        """Return the seconds that each vehicle has until it leaves or the deadline comes.

        A boldness of 0 plans on the safe sojourn, and a boldness of 1 on the typical one.
        """
        sojourn_s = self.sojourn_s ** (1 - boldness) * self.typical_sojourn_s**boldness
        return np.asarray(np.minimum(sojourn_s / (1 + self.margin), self.deadline_window_s))

    def steps_within(self, window_s: Floats) -> Ints:
        """Return the steps that each vehicle can make in its window, or 0 if they are too few."""
        cap = np.minimum(self.vehicles.full_steps, self.vehicles.steps_left)
        steps = affordable_steps(window_s, self.transfer_s, self.vehicles.step_s, cap)
        return np.where(steps >= self.required_steps, steps, 0)

    def fill(self, plan: Plan) -> list[Choice]:
        """Give the planned vehicles the steps that fit, and the earliest free time to upload.

        Whatever the plan says, the band, the deadline, the budgets and the number of slots hold.
        """
        vehicles = self.vehicles
        window_s = np.minimum(np.nan_to_num(plan.window_s, posinf=math.inf), self.deadline_window_s)
        share = np.clip(np.nan_to_num(plan.bandwidth_share, nan=1), MIN_SHARE, 1)
        exponent = np.clip(np.nan_to_num(plan.alpha_exponent) + np.zeros(len(vehicles)), 0, 1)
        options = [self._uploads(each) for each in self._shares_to_try(share)]
        affordable = self.steps_within(window_s)

        calendars: dict[int, Calendar] = defaultdict(lambda: Calendar(self.band_hz))
        for booked in self.in_flight:
            calendars[booked.cell].book(booked)
        choices: list[Choice] = []
        for row in dict.fromkeys(plan.rows.tolist()):
            if len(choices) >= self.slots:
                break
            cell, most = int(self.cell[row]), int(affordable[row])
            for air_s, bandwidth_hz in options:
                upload = float(air_s[row]), float(bandwidth_hz[row])
                if fitted := self._fit(row, most, window_s[row], *upload, calendars[cell]):
                    break
            else:
                continue
            (steps, slot_s), full_steps = fitted, int(vehicles.full_steps[row])
            known = full_steps < UNLIMITED_STEPS
            assignment = Assignment(
                steps=steps if known or self.keeps_partial_work else UNLIMITED_STEPS,
                full_steps=full_steps,
                alpha_cap=float((full_steps / steps) ** exponent[row]) if known else 1.0,
                slot_s=slot_s if known else 0.0,  # work of unknown length may well end sooner
                bandwidth_hz=upload[1],
            )
            choices.append(Choice(row, assignment, cell, assignment.slot_s + upload[0]))
            calendars[cell].book(choices[-1])
        return choices

    def on_present_links(self) -> "Offer":
        """Return the offer with its rates moved from the cell's edge towards the present links'.

        A worse link counts in full, so a vehicle without one has time for no step. A better one
        counts only in part, since it may not last. The ideal radio is planned as the papers do.
        """
        if not self.modem.min_snr:
            return self
        vehicles, uplinks = self.vehicles, self._uplinks
        now, faded = (
            np.maximum(self.modem.bits_per_hz(10 ** (snr_db / 10)), MIN_BITS_PER_HZ)
            for snr_db in (self.snr_db, self.snr_db - LINK_MARGIN_DB)
        )
        factor = self.rate_bps * faded / now / vehicles.upload_bps
        upload_bps = vehicles.upload_bps * np.minimum(factor, factor**GOOD_LINK_EXPONENT)
        download_bps = np.maximum(vehicles.download_bps * np.minimum(factor, 1), upload_bps)
        vehicles = replace(vehicles, download_bps=download_bps, upload_bps=upload_bps)
        return replace(self, vehicles=vehicles, measure=lambda: uplinks)

    def _shares_to_try(self, planned: Floats | float) -> list[Floats | float]:
        """A weak uplink first tries a narrow share, which costs it little and frees the band."""
        vehicles = self.vehicles
        useful = self.modem.useful_share(vehicles.upload_bps, vehicles.bandwidth_hz)
        if np.all(useful >= planned):
            return [planned]
        equal = self.band_hz / max(self.slots + len(self.in_flight), 1) / vehicles.bandwidth_hz
        return [np.minimum(planned, np.maximum(useful, equal)), planned]

    def _uploads(self, share: Floats | float) -> tuple[Floats, Floats]:
        """Return each upload's time on the air, and its bandwidth."""
        vehicles = self.vehicles
        rate_bps = self.modem.narrowed_rate_bps(vehicles.upload_bps, vehicles.bandwidth_hz, share)
        return self.model_bits / rate_bps, np.minimum(vehicles.bandwidth_hz, self.band_hz) * share

    @cached_property
    def _uplinks(self) -> tuple[Floats, Floats]:
        if self.measure:
            return self.measure()
        return np.full(len(self.vehicles), math.inf), np.full(len(self.vehicles), math.inf)

    @cached_property
    def _lead_s(self) -> Floats:
        download_s = self.model_bits / self.vehicles.download_bps
        return 2 * self.overhead_s + download_s + self.vehicles.prepare_s

    def _fit(
        self, row: int, steps: int, window_s: float, air_s: float, hz: float, calendar: Calendar
    ) -> tuple[int, float] | None:
        step_s, idle_s = float(self.vehicles.step_s[row]), self.now_s + float(self._lead_s[row])
        required = self.required_steps[row]
        while steps >= required:
            slot_s = calendar.earliest_s(idle_s + steps * step_s, air_s, hz)
            if (late_s := slot_s + air_s - self.now_s - window_s) <= 1e-9:
                return steps, slot_s
            # The band is taken that late, so stop training in time for an earlier upload.
            steps -= math.ceil(min(late_s, air_s) / max(step_s, 1e-30))
        return None


class Scheduler(Protocol):
    """A scheduler is asked whenever a round has an open slot and vehicles are free.

    It may also have the attribute `over_selection`, and `needs_loss = True` if it is of no use
    in a run that hides the vehicles' losses.
    """

    def schedule(self, offer: Offer) -> Plan: ...


def over_selection_of(scheduler: Scheduler) -> float | None:
    """Return the slots to offer for each update that is needed. None follows the loss rate."""
    return getattr(scheduler, "over_selection", 1.0)


def ask(scheduler: Scheduler, offer: Offer) -> Plan:
    """Return the scheduler's plan, or raise RunFailedError if it does not fit the offer."""
    plan = scheduler.schedule(offer)
    if fault := _fault_of(plan, len(offer.vehicles)):
        raise RunFailedError(f"{type(scheduler).__name__}.schedule returned {fault}.")
    return plan


def _fault_of(plan: Any, count: int) -> str:
    if not isinstance(plan, Plan):
        return f"a {type(plan).__name__}, and not a Plan. Return Plan(rows, offer.window_s())"
    rows = plan.rows
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= count)).any():
        return (
            f"the rows {np.array2string(rows, threshold=8)}. They should be a list of the offer's "
            f"row numbers, from 0 to {count - 1}, and neither node ids nor a mask"
        )
    for name in ("window_s", "bandwidth_share", "alpha_exponent"):
        shape = np.shape(getattr(plan, name))
        if shape != (count,) and (shape or name == "window_s"):
            return f"a {name} of shape {shape}. Give one entry for each of the {count} vehicles"
    return ""
