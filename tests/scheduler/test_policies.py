import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sojourn.fleet import VehicleStatus
from sojourn.radio.cells import Cells
from sojourn.scheduler import Greedy, Offer, Random
from sojourn.scheduler.kinematic import kinematic_sojourn_s


def offer(step_s, sojourn_s, steps_left=99, **changes):
    """A 40-step task. Downloads are instant; an upload takes 1 s on 30 of the 50 MHz."""
    count = len(step_s)
    vehicles = replace(
        VehicleStatus.alike(range(count)),
        step_s=np.array(step_s, float),
        full_steps=np.full(count, 40),
        steps_left=np.full(count, steps_left),
        bandwidth_hz=np.full(count, 30e6),
        upload_bps=np.full(count, 1e6),
    )
    zeros = np.zeros(count, int)
    plain = Offer(
        1,
        0.0,
        100.0,
        count,
        vehicles,
        np.array(sojourn_s, float),
        zeros,
        zeros,
        [],
        1e6,
        50e6,
        0.0,
        True,
        margin=0.0,
    )
    return replace(plain, **changes)


def steps(choices):
    return {choice.row: choice.assignment.steps for choice in choices}


def test_a_vehicle_gets_the_steps_that_fit_its_sojourn_less_the_margin():
    (choice,) = Greedy().schedule(offer([1], [22], margin=1.0))
    assert (choice.assignment.steps, choice.assignment.alpha_cap) == (10, 2)  # 22/2 − 1; √(40/10)


def test_steps_are_capped_by_the_task_the_deadline_and_the_budget():
    assert steps(Greedy().schedule(offer([1], [999]))) == {0: 40}
    assert steps(Greedy().schedule(offer([1], [999], deadline_s=8.5))) == {0: 7}
    assert steps(Greedy().schedule(offer([1], [999], steps_left=3))) == {0: 3}


def test_a_vehicle_below_the_least_steps_is_not_scheduled():
    assert steps(Greedy().schedule(offer([1, 1], [5, 6], least_steps=5))) == {1: 5}


def test_greedy_takes_the_fastest_until_it_is_too_far_ahead():
    race = offer([2, 1], [999, 999], places=1)
    assert steps(Greedy(3).schedule(replace(race, turns=np.array([0, 3])))) == {1: 40}
    assert steps(Greedy(3).schedule(replace(race, turns=np.array([0, 4])))) == {0: 40}


def test_a_full_band_delays_the_second_upload_or_cuts_its_steps():
    roomy = Greedy().schedule(offer([1, 1], [999, 999]))
    assert [choice.assignment.slot_s for choice in roomy] == [40, 41]
    assert steps(Greedy().schedule(offer([1, 1], [11, 11]))) == {0: 10, 1: 9}


def test_where_work_is_all_or_nothing_only_random_ignores_mobility():
    leaving = offer([1], [5], keeps_partial_work=False)
    assert (steps(Random(0).schedule(leaving)), Greedy().schedule(leaving)) == ({0: 40}, [])


@given(st.lists(st.tuples(st.floats(0.01, 3), st.floats(0, 200)), min_size=1, max_size=25))
def test_planned_uploads_never_overlap_past_the_band_or_end_late(vehicles):
    shown = offer(*zip(*vehicles, strict=True), band_hz=60e6)
    for policy in (Greedy(), Random(0)):
        choices = policy.schedule(shown)
        for choice in choices:
            start_s = choice.assignment.slot_s
            assert sum(c.assignment.slot_s <= start_s < c.upload_end_s for c in choices) <= 2
            assert choice.upload_end_s <= min(100, vehicles[choice.row][1]) + 1e-6


@pytest.mark.parametrize(
    ("centres", "position", "velocity", "seconds"),
    [
        ([[0, 0]], [-100, 0], [20, 0], 20),
        ([[0, 0]], [0, 180], [0, -30], 16),
        ([[0, 0]], [0, 180], [10, 0], 24),
        ([[500, 0], [0, 0], [1200, 0]], [0, 0], [10, 0], 80),  # handed over once, then a gap
        ([[0, 0]], [180, 0], [0, 0], 48),
    ],
)
def test_kinematic_sojourn(centres, position, velocity, seconds):
    cells = Cells(np.array(centres, float), 300)
    predicted = kinematic_sojourn_s(np.array([position], float), np.array([velocity], float), cells)
    assert predicted == pytest.approx([seconds])


def test_parked_vehicles_stay_for_ever():
    assert kinematic_sojourn_s(np.zeros((1, 2)), np.zeros((1, 2)), Cells.everywhere()) == math.inf
