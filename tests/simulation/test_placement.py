import weakref

import numpy as np
import pytest

from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.simulation.placement import busiest, parse_positions, place
from sojourn.simulation.traffic.frames import Frame, Traffic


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


def test_positions_are_pairs():
    assert parse_positions(" 1,2; -3.5, 4 ;").tolist() == [[1, 2], [-3.5, 4]]


@pytest.mark.parametrize("text", ["1", "1,2,3", "a,b", "nan,1", ";"])
def test_other_positions_are_refused(text):
    with pytest.raises(InputError, match=r"roadside\.positions"):
        parse_positions(text)
