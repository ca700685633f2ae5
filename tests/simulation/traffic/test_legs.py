"""Legs give the frames that sampling each second would, and are counted like those frames."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sojourn.radio.channel import Cells
from sojourn.simulation.traffic import census, legs
from sojourn.simulation.traffic.traces import cleaning
from tests.simulation.traffic.test_traces import facts, write

RULES = cleaning.Rules(start_s=0, step_s=1, max_gap_s=120, max_speed_mps=70)
CELLS = Cells(np.array([[0.0, 0.0], [450.0, 0.0]]), 300)
HOP = st.tuples(st.floats(0.01, 200) | st.sampled_from([0.5, 1, 2]), st.floats(-400, 400))
DRIVES = st.lists(st.lists(HOP, min_size=2, max_size=12), min_size=1, max_size=4)


def converted(drives):
    """Return the legs in small batches, and for each trip its fixes and which hops are broken."""
    found, fixes = [], []
    for trip, hops in enumerate(drives):
        time_s, x = np.cumsum(hops, axis=0).T
        position_m = np.column_stack([x, x / 10])
        broken = cleaning.breaks(time_s, position_m, RULES)
        found.append(cleaning.legs_between(time_s, position_m, broken, RULES))
        found[-1]["trip"] = trip
        fixes.append((time_s.round(4), x, broken))
    ordered = np.sort(np.concatenate(found), order=["frame", "trip"])
    return [ordered[start : start + 3] for start in range(0, len(ordered), 3)], fixes


@given(DRIVES)
def test_frames_interpolate_the_fixes_and_never_cross_a_gap_or_a_jump(drives):
    batches, fixes = converted(drives)
    expected = {}
    for trip, (time_s, x, broken) in enumerate(fixes):
        for stretch_s in np.split(time_s, np.flatnonzero(broken) + 1):
            seconds = np.arange(np.ceil(stretch_s[0]), np.floor(stretch_s[-1]) + 1)
            here = np.interp(seconds, time_s, x)
            moves = np.diff(here).tolist() or [0]
            expected |= {
                (t, trip): row for t, *row in zip(seconds, here, moves[:1] + moves, strict=False)
            }
    found = {
        (t, trip): [frame.position_m[row, 0], frame.velocity_mps[row, 0]]
        for t, frame in enumerate(legs.to_frames(batches, 0, 1.0))
        for row, trip in enumerate(frame.trips)
    }
    assert list(found) == sorted(expected)
    assert np.allclose(list(found.values()), [expected[key] for key in found])
    assert all(abs(speed_mps) <= 71 for _, speed_mps in found.values())


@given(DRIVES.filter(lambda drives: converted(drives)[0]))
def test_the_census_of_legs_is_that_of_their_frames(drives):
    batches, _ = converted(drives)
    frames, counted = list(legs.to_frames(batches, 0, 1.0)), census.Census(CELLS)
    for batch in batches:
        counted.add(batch)
    inside = [set(frame.trips[CELLS.covers(frame.position_m)]) for frame in frames]
    stays = [
        len(list(run))
        for trip in range(len(drives))
        for state, run in itertools.groupby([*(trip in each for each in inside), None])
        if state
    ]
    found = counted.figures(range(len(frames) + 1), 1.0)
    assert found["vehicle_rows"] == sum(len(frame.trips) for frame in frames)
    assert found["peak_concurrent"] == max(len(frame.trips) for frame in frames)
    assert found["vehicles_covered"] == len(set().union(*inside))
    assert found["mean_in_coverage"] == round(sum(stays) / (len(frames) + 1), 2)
    assert found["sojourn_median_s"] == (np.median(stays) if stays else None)


@pytest.mark.parametrize(("duration", "rows"), [(None, 604_801), (90_000.5, 90_001)])
def test_surveying_a_week_makes_only_the_frames_that_it_needs(tmp_path, duration, rows):
    fixes = (f"1,{600 * n},{5000 * n},0" for n in range(1009))
    with mock.patch.object(legs, "Frame", wraps=legs.Frame) as made:
        found = facts(write(tmp_path / "a.csv", "id,time,x,y", *fixes), duration=duration)
    assert (found["vehicle_rows"], found["duration_s"]) == (rows, rows - 1)
    assert made.call_count < 1000


def test_each_vehicle_keeps_to_its_own_usual_interval(tmp_path):
    often = [f"often,{t},{10 * t},0" for t in (*range(0, 301, 10), 450, 460)]
    rarely = [f"rarely,{t},{10 * t},5" for t in (0, 150, 300)]
    found = facts(write(tmp_path / "a.csv", "id,time,x,y", *often, *rarely))
    assert (found["vehicle_rows"], found["gaps"]) == (301 + 11 + 301, 1)

    slow = [f"{car},{t},{t},{car}" for car in range(9) for t in range(0, 1001, 200)]
    found = facts(write(tmp_path / "b.csv", "id,time,x,y", *slow, *often))
    assert (found["vehicle_rows"], found["gaps"]) == (9 * 1001 + 301 + 11, 1)
