"""Data that vehicles collect as they drive: the hook, the road partition and the motion task."""

import csv
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Subset, TensorDataset

from sojourn import Task, simulate
from sojourn.config import settings
from sojourn.config.recipes import noise_is_secret
from sojourn.errors import InputError, RunFailedError
from sojourn.simulation.drives import Past
from sojourn.tasks.collection import Collection
from sojourn.tasks.drives import History
from sojourn.tasks.motion import windows
from sojourn.tasks.streets import CELL_M, DISTRICTS, Streets
from sojourn.tasks.task import as_examples
from sojourn.tasks.tracker import Tracker

QUICK = {"task.history-s": 60, "fleet.size": 20, "round.vehicles": 6, "workers": 1, "report": False}
OPEN = {"privacy.enabled": False, "secure-aggregation.enabled": False}
HOOK = """
import numpy as np
from torch import nn
from sojourn import Task

def collect(drive):
    speed = np.linalg.norm(drive.velocity_mps[drive.first_new :], axis=1, keepdims=True) / 10
    return speed, 2 * speed + drive.random().normal(0, 0.01, speed.shape)

task = Task(lambda: nn.Linear(1, 1), collect=collect)
"""


def driven(places_m, cuts=(), vehicle=0, began_s=0, trip=7):
    """Return the drives of one trip, which is cut after each of these seconds."""
    places_m, tracker, drives = np.array(places_m, float), Tracker(1.0, 0), []
    moves = np.diff(places_m, axis=0, prepend=2 * places_m[:1] - places_m[1:2])
    for second, (place, move) in enumerate(zip(places_m, moves, strict=True)):
        tracker.see(
            began_s + second, np.array([trip]), place[None], move[None], np.array([vehicle])
        )
        drives += tracker.cut() if second in cuts else []
    return drives + tracker.cut()


def east(seconds, **options):
    return driven([(10 * second, 0) for second in range(seconds)], **options)


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def history():
    return Past(settings.load(QUICK | {"task.history-s": 600}))()


def test_a_record_of_motion_is_seen_from_the_car():
    north = [(5, second**2) for second in range(7)]  # at second 3 it has just moved 5 m
    (inputs,), (target,) = windows.records(*driven(north))
    named = dict(zip(windows.COLUMN_NAMES, inputs, strict=True))
    assert [named[name] for name in ("x_m", "y_m", "speed_mps", "heading_sin")] == [5, 9, 5, 1]
    assert [named[f"past_x_mps_{second}"] for second in (-3, -2, -1)] == [-4, -2, 0]
    assert target == pytest.approx(np.array([[7 - 5, 0], [16 - 10, 0], [27 - 15, 0]]), abs=1e-6)


def test_a_record_of_motion_knows_the_car_ahead_and_not_the_oncoming_one():
    tracker, velocity = Tracker(1.0, 0), np.array([[10.0, 0], [8, 0], [-9, 0]])
    for second in range(7):
        places = np.array([[0, 0], [30, 0], [70, 1]]) + second * velocity
        tracker.see(second, np.arange(3), places, velocity)
    named = dict(zip(windows.COLUMN_NAMES, windows.records(tracker.cut()[0])[0][0], strict=True))
    assert (named["ahead_gap_m_1"], named["ahead_x_mps_1"], named["ahead_gap_m_2"]) == (24, 8, 100)
    assert named["oncoming_count"] == pytest.approx(np.exp(-np.hypot(13, 1) / 25))


@given(st.integers(0, 2**32), st.sets(st.integers(0, 39)))
def test_however_a_trip_is_cut_it_gives_the_same_records_once(seed, cuts):
    places_m = np.random.default_rng(seed).normal(3, 2, (40, 2)).cumsum(axis=0)
    whole = windows.records(*driven(places_m))
    pieces = zip(*map(windows.records, driven(places_m, cuts)), strict=True)
    assert len(whole[0]) == 40 - 6
    assert all(np.array_equal(np.concatenate(a), b) for a, b in zip(pieces, whole, strict=True))


def test_no_input_of_motion_depends_on_the_future():
    places_m = np.random.default_rng(0).normal(3, 2, (7, 2)).cumsum(axis=0)
    swerving = places_m + np.array([0, 0, 0, 0, 1, 2, 3])[:, None]
    (a, a_future), (b, b_future) = (windows.records(*driven(p)) for p in (places_m, swerving))
    assert np.array_equal(a, b) and not np.allclose(a_future, b_future)


def test_a_gap_ends_a_drive_and_a_late_owner_gets_the_way_there():
    tracker, one = Tracker(1.0, 0), np.ones((1, 2))
    for second, owner in ((0, -2), (1, -2), (2, 4), (5, 6)):
        tracker.see(second, np.array([9]), one, one, np.array([owner]))
        if second == 1:
            assert [drive.vehicle for drive in tracker.cut()] == [-1]
    found = [(d.vehicle, d.time_s[d.first_new :].tolist()) for d in tracker.cut()]
    assert found == [(4, [0, 1, 2]), (6, [5])]


def test_the_history_ends_where_the_run_begins_and_holds_out_whole_trips():
    past = Past(settings.load(QUICK))
    found, first = past(), next(iter(past.rest.frames))
    trips = [{drive.trip for drive in part} for part in (found.fleet, found.test, found.validation)]
    assert all(trips) and sum(map(len, trips)) == len(set.union(*trips))
    assert sum(len(drive.time_s) for drive in found.fleet) == pytest.approx(20 * 60, rel=0.15)
    last = max(found.fleet, key=lambda drive: (drive.time_s[-1], abs(drive.velocity_mps[-1]).sum()))
    step_m = first.position_m[first.trips == last.trip][0] - last.position_m[-1]
    assert last.time_s[-1] == -1 and step_m == pytest.approx(last.velocity_mps[-1], abs=3)


def laid_out(history, count=2000):
    """Each label lies in one district."""
    random = np.random.default_rng(0)
    labels, proportions = np.arange(count) % DISTRICTS, np.eye(DISTRICTS)
    records = as_examples((np.arange(count)[:, None], labels))
    return Streets(records, labels, random.random(count), proportions, history), labels


def test_a_vehicle_holds_only_what_it_has_passed_and_no_record_has_two_holders(history):
    (streets, _), taken = laid_out(history), Counter()
    for drive in history.fleet:
        rows = streets(replace(drive, vehicle=0)).rows
        taken.update(rows.tolist())
        away_m = np.linalg.norm(streets.place_m[rows, None] - drive.position_m, axis=2)
        assert (away_m.min(axis=1) < 2 * CELL_M).all()
        assert (streets.appears_s[rows] <= drive.time_s[-1]).all()
    assert set(taken.values()) == {1} and 600 < len(taken) < 2000 * 2 / 3
    assert streets.on_map()[:, 2].sum() == len(taken)


def test_a_label_lies_in_its_district_and_no_record_moves_another(history):
    streets, labels = laid_out(history)
    areas = [np.ptp(streets.place_m[labels == label], axis=0).prod() for label in range(DISTRICTS)]
    assert sum(areas) <= np.ptp(streets.place_m, axis=0).prod()
    fewer, _ = laid_out(history, 1999)
    assert np.array_equal(fewer.place_m, streets.place_m[:-1])


def collection_of(collect, **changes):
    config = settings.load({"fleet.size": 2} | changes)
    task = Task(lambda: nn.Linear(1, 1), test=(np.ones((2, 1)), np.arange(2.0)), collect=collect)
    return Collection(task, config, History([*east(3, trip=1), *east(3, trip=2)], [], []))


class Augmented(TensorDataset):
    def __getitem__(self, row):
        inputs, target = super().__getitem__(row)
        return inputs + torch.rand(1), target


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("as_dataset", [True, False])
def test_under_dp_a_record_that_two_vehicles_pass_has_one_holder(private, as_dataset):
    signs = Augmented(torch.arange(9.0)[:, None], torch.arange(9.0))

    def collect(drive):
        rows = (drive.position_m[drive.first_new :, 0] // 10).astype(int).tolist()
        return Subset(signs, rows) if as_dataset else tuple(t[rows] for t in signs.tensors)

    collection = collection_of(collect, **{"privacy.enabled": private})
    collection.add(*east(5, vehicle=1, trip=3))
    assert [len(data) for data in collection.task.vehicles] == ([3, 0] if private else [3, 3])
    added = collection.unpack(collection.pack(1, collection.driven_s[1])["records"])
    assert added.all_targets().tolist() == ([3, 4] if private else [0, 1, 2, 3, 4])
    assert collection.repeats == (6 if private else 0)
    assert any(source is signs for source in added.sources()) == as_dataset  # it was not copied


def test_many_equal_records_must_be_declared_the_same_or_distinct():
    def sizes(equal_records, **changes):
        def coin(drive):
            return np.ones((len(drive.time_s), 1)), np.ones(len(drive.time_s))

        task = Task(lambda: nn.Linear(1, 1), collect=coin, equal_records=equal_records)
        history = History([*east(3, trip=1), *east(3, trip=2)], east(4, trip=3), [])
        collection = Collection(task, settings.load({"fleet.size": 2} | changes), history)
        return [len(data) for data in collection.task.vehicles]

    with pytest.raises(InputError, match="75% of the task's public records equal"):
        sizes(None)
    assert sizes("distinct") == sizes(None, **OPEN) == [3, 3]
    assert sizes("same") == sizes("same", **OPEN) == [1, 0]


def test_a_vehicle_keeps_the_records_of_its_latest_driving():
    collection = collection_of(
        lambda d: (d.time_s[d.first_new :, None], d.time_s[d.first_new :]), **OPEN
    )
    collection.retention_s = 20
    for drive in east(100, cuts=range(9, 100, 10), trip=3):
        collection.add(drive)
    assert collection.added(0, 99).all_targets().tolist() == list(range(80, 100))
    assert collection.added(0, 89).all_targets().tolist() == list(range(70, 90))
    assert collection.counts.tolist() == [20, 0]


@pytest.fixture
def hook(tmp_path):
    (tmp_path / "hook.py").write_text(HOOK)
    return QUICK | {"task.name": f"{tmp_path}/hook.py:task", "out": tmp_path / "out"}


def test_steps_and_time_follow_the_data_that_a_users_hook_collects(hook):
    slow = {"rounds": 40, "radio.overhead-s": 1, "train.epochs": 1, "train.batch-size": 8}
    summary = simulate(hook | OPEN | slow | {"scheduler.name": "random"})
    rows = [r for r in table(summary.folder / "attempts.csv") if r["outcome"] == "delivered"]
    vehicle, _ = Counter(row["vehicle"] for row in rows).most_common(1)[0]
    first, *_, last = (row for row in rows if row["vehicle"] == vehicle)
    took_s = [float(row["trained_s"]) - float(row["downloaded_s"]) for row in (first, last)]
    assert int(last["steps"]) > 1.4 * int(first["steps"]) and took_s[1] > 1.4 * took_s[0]
    assert summary.loss < 1e-3


def test_under_dp_growing_data_changes_neither_the_steps_nor_the_budget(hook):
    summary = simulate(hook | {"rounds": 12, "radio.overhead-s": 2, "train.batch-size": 16})
    steps = {row["steps"] for row in table(summary.folder / "attempts.csv")}
    assert max(map(int, steps)) == 5 / summary.budget["sample_rate"] and summary.epsilon <= 8
    assert json.loads((summary.folder / "collected.json").read_text())["unit"] == "fixes"


@pytest.mark.parametrize(
    ("line", "error", "cause"),
    [
        ("speed[0] = np.nan", InputError, "Check the data for NaN"),
        (
            "assert drive.time_s[-1] < 0",
            RunFailedError,
            r"failed on the drive.*\(hook.py, line 8\)",
        ),
    ],
)
def test_a_hook_that_goes_wrong_is_named(hook, tmp_path, line, error, cause):
    (tmp_path / "hook.py").write_text(HOOK.replace("    return", f"    {line}\n    return"))
    with pytest.raises(error, match=cause):
        simulate(hook | OPEN)


@pytest.mark.parametrize("strategy", ["avfl", "fedbuff"])
def test_a_resumed_run_collects_the_same_on_any_workers(hook, tmp_path, strategy):
    config = hook | OPEN | {"rounds": 8, "radio.overhead-s": 2, "strategy.name": strategy}
    config |= {"checkpoint-every-s": 0}

    def break_off(row):
        if row["round"] == 6:
            raise KeyboardInterrupt

    simulate(config | {"out": tmp_path / "alone", "workers": 2})
    with pytest.raises(KeyboardInterrupt):
        simulate(config, break_off)
    simulate(config, resume=True)
    for name in ("model.safetensors", "attempts.csv", "collected.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()


def test_motion_beats_constant_velocity_and_the_report_shows_where_it_learned(tmp_path):
    summary = simulate(
        QUICK
        | {"task.name": "motion", "rounds": 8, "out": tmp_path, "report": True}
        | {"task.history-s": 300}
    )
    assert summary.metrics["ade_m"] < summary.metrics["fde_m"]
    assert summary.metrics["fde_m"] < 0.85 * summary.metrics["constant_velocity_fde_m"]
    assert "Where the data was collected" in (tmp_path / "report.html").read_text()


def test_motion_on_a_users_trace_has_secret_noise():
    assert not noise_is_secret(settings.load({"task.name": "motion"}))
    assert noise_is_secret(settings.load({"task.name": "motion", "traffic.source": "taxis.csv"}))


def test_a_data_set_on_the_road_is_learned(tmp_path):
    road = {"task.partition": "road", "task.model": "linear", "task.history-s": 300, "rounds": 8}
    assert simulate(QUICK | OPEN | road | {"out": tmp_path}).accuracy > 0.5
    places = np.array(json.loads((tmp_path / "collected.json").read_text())["places"])
    assert len(set(places[:, 3])) == DISTRICTS


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task.name": "motion", "traffic.source": "parked"}, "traffic that moves"),
        ({"task.name": "motion", "task.partition": "iid"}, "no effect"),
        ({"task.name": "motion", "fleet.size": 100_000}, "Lower task.history-s"),
        ({"task.partition": "iid"}, "task.history-s=60.0 would have no effect"),
    ],
)
def test_what_cannot_be_collected_is_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        simulate(QUICK | changes | {"out": tmp_path})
