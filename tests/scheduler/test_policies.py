import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sojourn.radio.channel import Cells
from sojourn.scheduler import FedDate, Filter, Greedy, Oort, Plan, Random
from sojourn.scheduler.policies.clairvoyant import shortest_round_s
from sojourn.scheduler.policies.planner import Planner
from sojourn.scheduler.prediction.predictor import kinematic_sojourn_s
from tests.scheduler.offers import offer


def decide(policy, shown):
    return shown.fill(policy.schedule(shown))


def steps(choices):
    return {choice.row: choice.assignment.steps for choice in choices}


def test_a_vehicle_gets_the_steps_that_fit_its_sojourn_less_the_margin():
    (choice,) = decide(Greedy(), offer([1], [22], margin=1.0))
    assert choice.assignment.steps == 10  # 22/2 − 1


def test_a_plan_sets_amplification_and_bandwidth():
    (choice,) = offer([1], [99]).fill(Plan(np.array([0]), np.array([11.6]), 1 / 3, 0.5))
    assert choice.upload_end_s - choice.assignment.slot_s == pytest.approx(1.5)  # the SNR triples
    assert (choice.assignment.steps, choice.assignment.alpha_cap) == (10, 2)  # √(40/10)


def test_filter_takes_only_finishers_and_shares_the_band_equally():
    choices = decide(Filter(0), offer([1, 1, 3, 1], [99, 30, 99, 99], slots=4))
    assert steps(choices) == {0: 40, 3: 40}
    assert choices[0].assignment.bandwidth_hz == pytest.approx(12.5e6)


def test_oort_prefers_high_loss_unless_it_comes_slowly():
    known = {"attempts": 1, "deliveries": 1, "loss": [1.0, 2.0, 3.0], "slots": 1}
    assert list(steps(decide(Oort(0), offer([1, 1, 2], [99] * 3, **known)))) == [1]


def test_feddate_takes_a_surplus_only_of_the_unreliable():
    def taken(deliveries):
        return len(
            decide(FedDate(), offer([1] * 9, [99] * 9, attempts=9, deliveries=deliveries, slots=5))
        )

    assert (taken(9), taken(7)) == (4, 5)


def test_the_planner_does_not_hold_a_round_open_for_a_straggler():
    choices = decide(Planner(), offer([0.1] * 4 + [2], [99] * 5, model_bits=3e5))
    assert [choice.assignment.steps for choice in choices[:4]] == [40] * 4
    assert max(choice.upload_end_s for choice in choices) < 6


def test_the_clairvoyant_bound_by_hand():
    # The first two give 10 steps each in 10 s. The third is fast, but comes at 20 s.
    fleet = np.array([0.0, 0, 20]), np.full(3, 99.0), np.array([1, 1, 0.1]), np.full(3, 40)
    assert shortest_round_s(*fleet, updates=2, steps=20) == pytest.approx(10, rel=0.021)
    assert shortest_round_s(*fleet, updates=2, steps=64) == pytest.approx(24, rel=0.021)


@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.floats(), st.floats(), st.floats()), min_size=4, max_size=4
    )
)
def test_no_plan_can_break_the_band_the_deadline_or_a_budget(entries):
    rows, *numbers = map(np.array, zip(*entries, strict=True))
    choices = offer([3, 1, 2, 3], [9] * 4, steps_left=35, slots=3).fill(Plan(rows, *numbers))
    assert len({choice.row for choice in choices}) == len(choices) <= 3
    for choice in choices:
        slot_s, given = choice.assignment.slot_s, choice.assignment
        assert (
            sum(
                c.assignment.bandwidth_hz
                for c in choices
                if c.assignment.slot_s <= slot_s < c.upload_end_s
            )
            <= 50e6
        )
        assert choice.upload_end_s <= 100 + 1e-6
        assert 1 <= given.steps <= 35
        assert 1 <= given.alpha_cap <= 40 / given.steps


def test_a_plan_that_asks_for_too_much_gets_what_the_limits_allow():
    greedy = Plan([0, 0, 1, 2, 3], [math.inf] * 4, bandwidth_share=9, alpha_exponent=9)
    choices = offer([3, 1, 1, 1], [9] * 4, steps_left=35, slots=3).fill(greedy)
    assert steps(choices) == {0: 33, 1: 35, 2: 35}  # by the deadline, and by the budget
    assert [choice.assignment.slot_s for choice in choices] == [99, 35, 36]
    assert [choice.assignment.alpha_cap for choice in choices] == [40 / 33, 40 / 35, 40 / 35]


def test_steps_are_capped_by_the_task_the_deadline_and_the_budget():
    assert steps(decide(Greedy(), offer([1], [999]))) == {0: 40}
    assert steps(decide(Greedy(), offer([1], [999], deadline_s=8.5))) == {0: 7}
    assert steps(decide(Greedy(), offer([1], [999], steps_left=3))) == {0: 3}


def test_a_vehicle_below_the_least_steps_is_not_scheduled():
    assert steps(decide(Greedy(), offer([1, 1], [5, 6], least_steps=5))) == {1: 5}


def test_greedy_takes_the_fastest_until_it_is_too_far_ahead():
    assert steps(decide(Greedy(3), offer([2, 1], [999, 999], attempts=[0, 3], slots=1))) == {1: 40}
    assert steps(decide(Greedy(3), offer([2, 1], [999, 999], attempts=[0, 4], slots=1))) == {0: 40}


def test_a_full_band_delays_the_second_upload_or_cuts_its_steps():
    roomy = decide(Greedy(), offer([1, 1], [999, 999]))
    assert [choice.assignment.slot_s for choice in roomy] == [40, 41]
    assert steps(decide(Greedy(), offer([1, 1], [11, 11]))) == {0: 10, 1: 9}


def test_where_work_is_all_or_nothing_only_random_ignores_mobility():
    leaving = offer([1], [5], keeps_partial_work=False)
    assert (steps(decide(Random(0), leaving)), decide(Greedy(), leaving)) == ({0: 40}, [])


@given(st.lists(st.tuples(st.floats(0.01, 3), st.floats(0, 200)), min_size=1, max_size=25))
def test_planned_uploads_never_overlap_past_the_band_or_end_late(vehicles):
    shown = offer(*zip(*vehicles, strict=True), band_hz=60e6)
    for policy in (Greedy(), Random(0), FedDate(), Oort(0)):
        choices = decide(policy, shown)
        assert choices or all(sojourn_s < 1.001 + step_s for step_s, sojourn_s in vehicles)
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
