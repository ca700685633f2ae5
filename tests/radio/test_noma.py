import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sojourn.radio import noma, ofdma
from sojourn.radio.channel import NOISE_W_PER_HZ
from sojourn.radio.noma import Allocation, Receiver
from sojourn.radio.noma_uploads import NomaUploads


def rates(received_w, channel, receiver, channels=1):
    received_w, channel = np.array([received_w], float), np.array([channel])
    heard = noma.groups(channel, received_w, channels, receiver.group_size)
    return noma.group_rates_bps(heard, received_w, np.ones((1, channels)), 1.0, receiver)[0]


@given(st.lists(st.floats(1e-6, 1e9), min_size=1, max_size=8))
def test_perfect_cancellation_reaches_the_channels_capacity(received_w):
    perfect = Receiver(group_size=8, residual=0, min_sinr=0)
    total = rates(received_w, [0] * len(received_w), perfect).sum()
    assert total == pytest.approx(np.log2(1 + sum(received_w)))


def test_a_decoded_signal_leaves_a_residual():
    found = rates([3, 28], [0, 0], Receiver(residual=1 / 14))
    assert found.tolist() == pytest.approx([1, 3])  # 3 / (1 + 2), and 28 / (1 + 3)


def test_a_signal_that_is_not_decoded_drowns_the_next():
    assert rates([10, 9], [0, 0], Receiver(min_sinr=1.5)).tolist() == [0, 0]
    assert rates([10, 9], [0, 1], Receiver(min_sinr=1.5), channels=2).all()


def test_a_full_group_keeps_its_strongest():
    assert (rates([1e2, 1e6, 1e4], [0] * 3, Receiver(2, 0)) > 0).tolist() == [False, True, True]


def test_dealing_pairs_the_strong_with_the_weak():
    sending = np.array([True, True, True, True, False])
    assert noma.deal(np.array([9.0, 1, 8, 2, 99]), sending, 2).tolist() == [0, 1, 1, 0, -1]


def test_an_infeasible_action_is_projected():
    wanted = Allocation(
        *np.array([[9, 7, 2], [np.nan, 1, 1], [0, np.nan, 1], [0.9, np.inf, 0.5]]).T
    )
    channel, power, offload = noma.project(wanted, np.ones(4, bool), 3)
    assert (channel.tolist(), power.tolist()) == ([2, -1, -1, 0], [1, 0, 0, 1])
    assert offload.tolist() == [1, 0, 0, 0.5]


def test_uploads_share_their_part_of_the_band_at_the_powers_of_the_policy():
    def policy(seen):
        return Allocation(None, np.array([[0.5, 1]]), None)

    gain = NOISE_W_PER_HZ * 2e6 * np.array([[6.0], [28], [9]])  # the SNRs on 2 MHz
    broadcast = np.array([ofdma.UPLINK, ofdma.UPLINK, 7])
    links = ofdma.Links(gain, np.zeros(3, int), np.full(3, 9e6), np.ones(3), broadcast)
    bandwidth_hz, rates_bps = np.full(3, 1e6), np.full(3, 5.0)
    NomaUploads(1, lambda: policy, Receiver(residual=0)).carry(links, bandwidth_hz, rates_bps, 3e6)
    assert bandwidth_hz.tolist() == [2e6, 2e6, 1e6]
    assert rates_bps.tolist() == pytest.approx([4e6, 6e6, 5])  # SINRs of 3 / 1 and 28 / (1 + 3)
