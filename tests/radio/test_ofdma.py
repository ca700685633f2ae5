import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sojourn.radio.channel import NOISE_W_PER_HZ
from sojourn.radio.modem import IDEAL, Wave
from sojourn.radio.ofdma import UPLINK, Links, allocate, fair_shares, link_rates_bps


def links(gain, cell, demand, broadcast):
    gain = np.array(gain, float)
    return Links(
        gain, np.array(cell), np.array(demand, float), np.ones(len(cell)), np.array(broadcast)
    )


def test_an_snr_of_three_gives_two_bits_per_hertz():
    assert IDEAL.rate_bps(np.array(1e6), np.array(3e6 * NOISE_W_PER_HZ)) == pytest.approx(2e6)


def test_small_demands_are_met_and_the_rest_split_evenly():
    assert fair_shares(np.array([30.0, 10, 30]), 50).tolist() == [20, 10, 20]


def test_a_broadcast_claims_the_band_once():
    listeners = links([[1]] * 4, [0] * 4, [30, 30, 10, 30], [7, 7, 7, UPLINK])
    assert allocate(listeners, 50).tolist() == [25, 25, 10, 25]


def test_an_upload_in_another_cell_interferes():
    noise = NOISE_W_PER_HZ * 1e6
    pair = links([[6 * noise, 0], [noise, 3 * noise]], [0, 1], [1e6, 1e6], [UPLINK] * 2)
    # The first has an SINR of 6 / (1 + 1), and the second of 3 / 1.
    assert link_rates_bps(pair, pair.demand_hz, 1e6, 1.0, IDEAL) == pytest.approx([2e6, 2e6])


def test_vehicles_that_take_turns_gain_no_snr_from_their_shares():
    pair = links([[10**1.5 * NOISE_W_PER_HZ * 10e6]] * 2, [0, 0], [10e6] * 2, [UPLINK] * 2)
    # At 15 dB each sends 9 Mbit/s for half of the time. At 18 dB it would be 12.
    assert link_rates_bps(pair, allocate(pair, 10e6), 10e6, 1.0, Wave()).tolist() == [4.5e6] * 2


@given(st.lists(st.floats(0.1, 100), min_size=1, max_size=30), st.floats(1, 200))
def test_shares_fill_the_band_and_never_exceed_it(demands, band):
    shares = fair_shares(np.array(demands), band)
    assert shares.sum() == pytest.approx(min(band, sum(demands)))
    assert (shares <= demands).all()
