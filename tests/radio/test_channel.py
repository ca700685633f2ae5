import numpy as np
import pytest

from sojourn.config import settings
from sojourn.radio.channel import (
    Cells,
    Channel,
    highway_path_loss_db,
    highway_sight_probability,
    sight_probability,
    umi_path_loss_db,
    uniforms,
)
from sojourn.radio.factory import build_channel

ORIGIN = Cells(np.zeros((1, 2)), 300.0)


def test_umi_path_loss_at_100_m():
    clear, blocked = umi_path_loss_db(np.array([100.0]), 5.9)
    assert clear == pytest.approx(89.85, abs=0.01)  # 32.4 + 21·log(100.36) + 20·log(5.9)
    assert blocked == pytest.approx(109.47, abs=0.01)  # 22.4 + 35.3·log(100.36) + 21.3·log(5.9)


def test_umi_path_loss_is_that_of_ns_3s_test_vectors():
    clear, blocked = umi_path_loss_db(np.array([10.0, 100, 1000, 5000]), 5.0)
    assert clear == pytest.approx([69.8591, 88.4122, 119.3114, 147.2696], abs=1e-3)
    assert blocked == pytest.approx([76.7563, 107.9432, 143.1886, 167.8617], abs=1e-3)


def test_highway_path_loss_is_that_of_ns_3s_test_vectors():
    # Its antennas are level, and ours are 3.4 m apart in height.
    clear, blocked = highway_path_loss_db(np.sqrt(np.array([10, 100, 1000]) ** 2 - 3.4**2), 5.0)
    assert clear == pytest.approx([66.3794, 86.3794, 106.3794], abs=1e-3)
    assert blocked - clear == pytest.approx([5, 5, 9])  # 5 + max(0, 15·log(d) − 41)


def test_a_highways_line_of_sight_probability():
    found = highway_sight_probability(np.array([5.0, 100, 475, 575, 2000]))
    assert found == pytest.approx([1, 0.840313, 0.543406, 0.44, 0], abs=1e-6)


def test_vehicles_block_a_highways_links_as_often_and_as_much_as_the_standard_says():
    angles = np.linspace(0, 2 * np.pi, 400)
    ring_m = 300 * np.column_stack([np.cos(angles), np.sin(angles)])
    configs = (settings.load({"traffic.source": "highway", "seed": seed}) for seed in range(30))
    gain, in_sight = np.hstack([build_channel(c, ORIGIN).mean_gains(ring_m) for c in configs])
    excess_db, in_sight = -10 * np.log10(gain) - 97.36, in_sight > 0
    assert in_sight.mean() == pytest.approx(0.608, abs=0.04)
    clear_db, blocked_db = excess_db[in_sight], excess_db[~in_sight]
    assert (clear_db.mean(), clear_db.std()) == pytest.approx((0, 3), abs=0.25)
    # max(0, N(5, 4²)) has a mean of 5.2 and a deviation of 3.64, to which shadowing adds its 3.
    assert (blocked_db.mean(), blocked_db.std()) == pytest.approx((5.2, 4.72), abs=0.3)


def test_clear_path_loss_falls_with_the_fourth_power_past_the_breakpoint():
    clear, _ = umi_path_loss_db(np.array([1000.0, 2000.0]), 5.9)
    assert clear[1] - clear[0] == pytest.approx(12.04, abs=0.01)


def test_line_of_sight_probability():
    assert sight_probability(np.array([5.0, 36.0])) == pytest.approx([1, 0.5 + 0.5 / np.e])


def test_fading_keeps_the_mean_gain_and_is_rayleigh_when_blocked():
    channel = Channel(ORIGIN, seed=1, shadowing=False)
    gains = channel.gains(np.full((20000, 2), [100.0, 0.0]), np.arange(20000), tick=3)
    relative = gains / channel.planning_gain(100)
    assert relative.mean() == pytest.approx(1, abs=0.03)
    assert (relative < 1).mean() == pytest.approx(1 - 1 / np.e, abs=0.01)


def test_shadowing_has_the_standard_deviation_of_the_standard():
    angles = np.linspace(0, 2 * np.pi, 4000)
    ring_m = 2000 * np.column_stack([np.cos(angles), np.sin(angles)])
    channel = Channel(ORIGIN, seed=1, fading=False)
    offset_db = 10 * np.log10(
        channel.gains(ring_m, np.arange(4000), 0) / channel.planning_gain(2000)
    )
    assert offset_db.std() == pytest.approx(7.82, rel=0.1)


def test_a_trip_draws_the_same_numbers_whoever_else_draws():
    assert (uniforms(1, np.array([5, -9, 7]), 2, 3)[1] == uniforms(1, np.array([-9]), 2, 3)).all()
    keys = [(1, 5, 2), (2, 5, 2), (1, 6, 2), (1, 5, 3)]
    draws = [uniforms(seed, np.array([trip]), tick, 3) for seed, trip, tick in keys]
    assert len(np.unique(draws)) == 12
