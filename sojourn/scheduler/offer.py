"""What a scheduler is shown and what it answers, with the limits that bind every policy."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from sojourn.fleet import UNLIMITED_STEPS, Assignment, VehicleStatus
from sojourn.radio.cells import Floats, Ints
from sojourn.scheduler.calendar import Calendar


def affordable_steps(window_s: Floats, transfer_s: Floats, step_s: Floats, cap: Ints) -> Ints:
    """Local steps that fit in a vehicle's time window (MR-VFL, Eq. 21, counted in steps)."""
    steps = np.floor((window_s - transfer_s) / np.maximum(step_s, 1e-30))
    return np.asarray(np.clip(steps, 0, cap), np.int64)


@dataclass(frozen=True)
class Choice:
    row: int  # of the offer that it answers
    assignment: Assignment
    cell: int
    upload_end_s: float


@dataclass(frozen=True)
class Offer:
    """The vehicles that are free now, and the places to fill. Nothing here is from the future."""

    server_round: int
    now_s: float
    deadline_s: float
    places: int
    vehicles: VehicleStatus
    sojourn_s: Floats  # predicted
    turns: Ints  # times scheduled so far
    cell: Ints
    in_flight: Sequence[Choice]
    model_bits: float
    band_hz: float
    overhead_s: float
    keeps_partial_work: bool
    least_steps: int = 1
    margin: float = 0.1  # ξ of Eq. 9

    @cached_property
    def air_s(self) -> Floats:
        return self.model_bits / self.vehicles.upload_bps

    @cached_property
    def transfer_s(self) -> Floats:
        """All of a turn but its steps."""
        download_s = self.model_bits / self.vehicles.download_bps
        return 2 * self.overhead_s + download_s + self.vehicles.prepare_s + self.air_s

    @cached_property
    def required_steps(self) -> Ints:
        """The fewest steps that are of use to the strategy."""
        full = self.vehicles.full_steps
        least = np.minimum(self.least_steps, full)
        return least if self.keeps_partial_work else np.where(full < UNLIMITED_STEPS, full, least)

    def window_s(self, mind_sojourn: bool = True) -> Floats:
        stay_s = self.sojourn_s if mind_sojourn else np.full(len(self.vehicles), math.inf)
        return np.minimum(stay_s, self.deadline_s - self.now_s) / (1 + self.margin)

    def steps_within(self, window_s: Floats) -> Ints:
        """The steps that each vehicle can give, or 0 where they are too few."""
        cap = np.minimum(self.vehicles.full_steps, self.vehicles.steps_left)
        steps = affordable_steps(window_s, self.transfer_s, self.vehicles.step_s, cap)
        return np.where(steps >= self.required_steps, steps, 0)

    def fill(self, rows: Iterable[int], window_s: Floats) -> list[Choice]:
        """Give these vehicles, in order, the steps that fit and the earliest free upload slot."""
        calendars: dict[int, Calendar] = defaultdict(lambda: Calendar(self.band_hz))
        for booked in self.in_flight:
            _book(calendars[booked.cell], booked)
        affordable = self.steps_within(window_s)
        choices: list[Choice] = []
        for row in rows:
            if len(choices) >= self.places:
                break
            calendar = calendars[int(self.cell[row])]
            if choice := self._fit(int(row), int(affordable[row]), float(window_s[row]), calendar):
                _book(calendar, choice)
                choices.append(choice)
        return choices

    def _fit(self, row: int, steps: int, window_s: float, calendar: Calendar) -> Choice | None:
        step_s, air_s = float(self.vehicles.step_s[row]), float(self.air_s[row])
        bandwidth_hz = min(float(self.vehicles.bandwidth_hz[row]), self.band_hz)
        full_steps = int(self.vehicles.full_steps[row])
        idle_ready_s = self.now_s + float(self.transfer_s[row]) - air_s
        while steps >= self.required_steps[row]:
            slot_s = calendar.earliest_s(idle_ready_s + steps * step_s, air_s, bandwidth_hz)
            late_s = slot_s + air_s - self.now_s - window_s
            if late_s > 1e-9:
                # No slot is free that late, so stop training early enough for an earlier one.
                steps -= math.ceil(min(late_s, air_s) / max(step_s, 1e-30))
                continue
            known = full_steps < UNLIMITED_STEPS
            assignment = Assignment(
                steps=steps if known or self.keeps_partial_work else UNLIMITED_STEPS,
                full_steps=full_steps,
                alpha_cap=math.sqrt(full_steps / steps) if known else 1.0,
                slot_s=slot_s if known else 0.0,  # work of unknown length may well end sooner
                bandwidth_hz=bandwidth_hz,
            )
            return Choice(row, assignment, int(self.cell[row]), assignment.slot_s + air_s)
        return None


def _book(calendar: Calendar, choice: Choice) -> None:
    calendar.book(choice.assignment.slot_s, choice.upload_end_s, choice.assignment.bandwidth_hz)


class Scheduler(Protocol):
    """Asked at the start of a round, and again whenever a place is open and vehicles are free."""

    over_selects: bool  # whether to be offered extra places, to make up for observed losses

    def schedule(self, offer: Offer) -> list[Choice]: ...
