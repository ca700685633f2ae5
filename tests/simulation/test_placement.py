import weakref

import numpy as np
import pytest

from sojourn.config import Config, settings
from sojourn.errors import InputError
from sojourn.simulation.placement import busiest, parse_positions, place
from sojourn.simulation.traffic.frames import Frame, Projection, Traffic


def test_the_surveyed_frames_come_again_in_order_and_are_then_freed():
    alive = weakref.WeakValueDictionary()

    def drive():
        for second in range(400):
            alive[second] = frame = Frame(np.arange(1), np.full((1, 2), second), np.ones((1, 2)))
            yield frame

    _, frames = place(Traffic(drive(), step_s=1.0), Config().roadside)
    assert len(alive) == 300
    assert [next(frames).position_m[0, 0] for _ in range(240)] == list(range(240))
    assert min(alive) >= 180  # they go in small blocks


def test_units_go_to_the_busiest_places_in_turn_wherever_the_origin_is():
    spots = np.array([[212_900.0, -50], [215_000, -50], [218_000, -50]])
    assert (busiest(np.repeat(spots, [10, 50, 30], axis=0), 2, 300) == spots[1:]).all()


def units_m(tmp_path, text, projection=None):
    (tmp_path / "units.csv").write_text(text)
    frame = Frame(np.arange(1), np.zeros((1, 2)), np.ones((1, 2)))
    traffic = Traffic(iter([frame]), 1.0, projection=lambda: projection)
    roadside = settings.load({"roadside.table": tmp_path / "units.csv"}).roadside
    return place(traffic, roadside)[0].centres_m


@pytest.mark.parametrize(
    ("text", "expected_m"),
    [
        ("x (ft),y (ft)\n1000,10", [304.8, 3.048]),
        ("x_km;y_km\n1,25;0", [1250, 0]),
        ("x,y\n1.250,10", [1.25, 10]),
        ("x,y\n100,20", [100, 20]),
        ("x,y\n11,45.001", [0, 111.13]),
    ],
)
def test_a_table_of_units_keeps_its_own_units(tmp_path, text, expected_m):
    found_m = units_m(tmp_path, text, Projection.around(11, 45))
    assert found_m[0] == pytest.approx(expected_m, abs=0.01)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x;y\n1.250;10", "1250 or 1.25"),
        ('x,y\n"1,250",10\n500,10', "1250 or 1.25"),
        ("x,y\n45.001,11", "latitude first"),
        ("x,y\n116.31,39.9\n116.32,39.9", "not at that place on Earth"),
    ],
)
def test_a_table_of_units_that_reads_two_ways_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        units_m(tmp_path, text, Projection.around(11, 45))


def test_positions_are_pairs():
    assert parse_positions(" 1,2; -3.5, 4 ;").tolist() == [[1, 2], [-3.5, 4]]


@pytest.mark.parametrize("text", ["1", "1,2,3", "a,b", "nan,1", ";"])
def test_other_positions_are_refused(text):
    with pytest.raises(InputError, match=r"roadside\.positions"):
        parse_positions(text)
