import numpy as np
import pytest

from sojourn.errors import InputError
from sojourn.simulation.placement import busiest, parse_positions


def test_units_go_to_the_busiest_places_in_turn_wherever_the_origin_is():
    spots = np.array([[212_900.0, -50], [215_000, -50], [218_000, -50]])
    assert (busiest(np.repeat(spots, [10, 50, 30], axis=0), 2, 300) == spots[1:]).all()


def test_positions_are_pairs():
    assert parse_positions(" 1,2; -3.5, 4 ;").tolist() == [[1, 2], [-3.5, 4]]


@pytest.mark.parametrize("text", ["1", "1,2,3", "a,b", "nan,1", ";"])
def test_other_positions_are_refused(text):
    with pytest.raises(InputError, match=r"roadside\.positions"):
        parse_positions(text)
