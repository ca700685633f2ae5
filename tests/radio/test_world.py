"""The presets' rates against the standards' tables, and all who use them against each other."""

import math
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import ConfigRecord
from hypothesis import given
from hypothesis import strategies as st

from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.radio.channel import watts
from sojourn.radio.factory import build_channel
from sojourn.radio.hardware import Hardware
from sojourn.radio.modem import build_modem
from sojourn.scheduler import Greedy, Plan
from sojourn.simulation import MobileGrid
from sojourn.strategies import AVFL
from tests.scheduler.offers import offer
from tests.stage import Nodes, adds, arrays, stands, traffic

EARLIER = {
    "radio.channel": "umi",
    "radio.bandwidth-mhz": 50,
    "radio.unit-dbm": 30,
    "radio.vehicle-min-mhz": 10,
    "radio.vehicle-max-mhz": 30,
    "radio.vehicle-min-dbm": 23,
    "radio.vehicle-max-dbm": 30,
    "radio.unit-dbi": 0,
    "radio.vehicle-dbi": 0,
    "radio.noise-figure-db": 0,
    "radio.rate": "shannon",
}


def modem_of(preset="nr-v2x", **changes):
    return build_modem(settings.load({"radio": {"preset": preset} | changes}).radio)


def linear(*db):
    return 10 ** (np.array(db) / 10)


def test_the_default_rates_are_those_of_tr_36_942s_table_a_2():
    found = modem_of().bits_per_hz(linear(-11, -10, 0, 10, 20, 22, 23, 60))
    assert found == pytest.approx([0, 0.08, 0.60, 2.08, 3.99, 4.39, 4.40, 4.40], abs=0.005)


def test_the_cellular_rate_stops_rising_at_the_22_db_of_tr_38_921():
    found = modem_of("cellular").bits_per_hz(linear(-11, 0, 22, 30))
    assert found == pytest.approx([0, 0.4, *[0.4 * math.log2(1 + 10**2.2)] * 2], abs=0.005)


def test_802_11p_has_each_of_its_rates_from_the_standards_input_level_on():
    levels_dbm = np.array([-85, -84, -82, -80, -77, -73, -69, -68])
    modem, mbps = modem_of("802.11p", unit_dbi=0, vehicle_dbi=0), [3, 4.5, 6, 9, 12, 18, 24, 27]
    assert modem.rate_bps(10e6, watts(levels_dbm + 0.01)) / 1e6 == pytest.approx(mbps)
    assert modem.rate_bps(10e6, watts(levels_dbm - 0.01)) / 1e6 == pytest.approx([0, *mbps[:-1]])


@given(st.sampled_from(["nr-v2x", "cellular", "ideal"]), st.floats(-9.9, 60), st.floats(0.001, 1))
def test_a_narrowed_rate_is_the_rate_of_the_same_power_on_less_bandwidth(preset, snr_db, share):
    modem = modem_of(preset)
    received_w = linear(snr_db) * modem.noise_w_per_hz * 20e6
    narrowed_bps = modem.narrowed_rate_bps(modem.rate_bps(20e6, received_w), 20e6, share)
    assert narrowed_bps == pytest.approx(modem.rate_bps(share * 20e6, received_w))


@pytest.mark.parametrize(
    ("changes", "mbps"),
    [
        # 23 + 3 + 3 dBm less 126.27 dB, over −91.99 dBm of noise, is −5.28 dB.
        ({}, 0.6 * 20 * math.log2(1 + 10**-0.528)),
        ({"traffic.source": "highway"}, 0.6 * 20 * math.log2(1 + 10**1.863)),  # less 102.36 dB
        ({"radio.preset": "802.11p", "traffic.source": "highway"}, 12),  # −73.4 dBm
        ({"radio.preset": "802.11p"}, 3),  # no link at the edge, so the lowest rate
    ],
)
def test_the_rate_that_is_planned_for_the_edge(changes, mbps):
    config = settings.load(changes | {"radio.packet-loss": 0})
    hardware = Hardware.draw(config, 1, build_channel(config))
    assert [*hardware.upload_bps, *hardware.download_bps] == pytest.approx([1e6 * mbps] * 2, 2e-3)


def lone_attempt(distance_m, **radio):
    """Return the rate that a scheduler sees, and an upload of 8 Mbit that may use all the band."""

    class Watches(Greedy):
        def schedule(self, offer):
            self.rate_bps = offer.rate_bps[0]
            return super().schedule(offer)

    radio |= {"shadowing": False, "fading": False}
    config = {"roadside.positions": "0,0", "radio": radio}
    strategy = AVFL(cohort=1, min_available_nodes=1, scheduler=Watches(), deadline_s=90)
    with MobileGrid(Nodes(adds()), config, traffic=traffic(stands(distance_m))) as grid:
        strategy.train_round(1, arrays(w=np.zeros(125_000)), ConfigRecord(), grid)
    return strategy.selector.scheduler.rate_bps, strategy.dispatcher.finished[0]


@pytest.mark.parametrize(
    ("radio", "distance_m", "mbps"),
    [
        ({}, 10, 88),
        ({}, 200, 0.6 * 20 * math.log2(1 + 10**0.093)),  # 29 dBm less 120.06 dB, over −91.99 dBm
        ({"access": "noma"}, 200, 0.6 * 20 * math.log2(1 + 10**0.093)),
        ({"preset": "802.11p"}, 80, 9),  # 29 dBm less 106.08 dB
        ({"preset": "cellular"}, 10, 293),
    ],
)
def test_an_upload_has_the_rate_that_its_scheduler_saw(radio, distance_m, mbps):
    seen_bps, attempt = lone_attempt(distance_m, **radio)
    assert seen_bps == pytest.approx(0.99e6 * mbps, 0.002)
    assert attempt.end_s - attempt.timing.upload_s == pytest.approx(8e6 / seen_bps, 0.002)


def weak_offer(snr_db, **changes):
    """Each is planned at 0 dB on 20 MHz, where an upload takes 1 s."""
    modem, snr_db = modem_of(), np.array(snr_db, float)
    plain = offer([0.01] * len(snr_db), [99] * len(snr_db), band_hz=20e6, model_bits=12e6)
    rates = {"upload_bps": 12e6, "download_bps": 12e6, "bandwidth_hz": 20e6}
    vehicles = replace(plain.vehicles, **{k: np.full(len(snr_db), v) for k, v in rates.items()})
    uplinks = snr_db, np.maximum(20e6 * modem.bits_per_hz(linear(*snr_db)), 1e-9)
    return replace(plain, vehicles=vehicles, modem=modem, measure=lambda: uplinks, **changes)


def test_a_vehicle_is_planned_on_its_present_link_and_not_at_all_without_one():
    shown = weak_offer([-20, -6, 5 - 10 * math.log10(2), 5, 50]).on_present_links()
    mbps = [0, 0, 12 * math.log2(1.5), 12, 12 * (88 / 12) ** (1 / 3)]
    assert shown.vehicles.upload_bps / 1e6 == pytest.approx(mbps, abs=0.01)
    assert [c.row for c in shown.fill(Plan(np.arange(5), shown.window_s()))] == [2, 3, 4]


@pytest.mark.parametrize(
    ("slots", "window_s", "mhz"), [(10, 9, 20 / 10**0.5), (2, 9, 10), (1, 9, 20), (10, 2.2, 20)]
)
def test_a_weak_uplink_is_narrowed_if_others_need_the_band_and_it_has_the_time(
    slots, window_s, mhz
):
    (choice,) = weak_offer([0], slots=slots).fill(Plan([0], [window_s]))
    assert choice.assignment.bandwidth_hz == pytest.approx(1e6 * mhz)
    air_s = 12 / (0.6 * mhz * math.log2(1 + 20 / mhz))
    assert choice.upload_end_s - choice.assignment.slot_s == pytest.approx(air_s)


@pytest.mark.parametrize(
    ("changes", "channel"),
    [
        ({}, "highway"),
        ({"radio.preset": "802.11p"}, "highway"),
        ({"radio.preset": "cellular"}, "umi"),
        ({"task.name": "radio"}, "umi"),
        ({"traffic.source": "grid"}, "umi"),
    ],
)
def test_the_highway_has_its_own_channel(changes, channel):
    assert settings.load({"traffic.source": "highway"} | changes).radio.channel == channel


@pytest.mark.parametrize("stored_format", [1, 2, 3])
def test_an_earlier_format_keeps_its_world(tmp_path, stored_format):
    (tmp_path / "a.toml").write_text(f'format = {stored_format}\ntraffic.source = "highway"')
    values = settings.dump(settings.load(tmp_path / "a.toml"))
    earlier = EARLIER | {"fleet.sample-ms": 7, "fleet.step-ms": 0}
    assert {key: values[key] for key in earlier} == earlier


def test_a_key_overrides_its_preset_and_a_range_follows_the_end_that_was_set():
    radio = settings.load({"radio.preset": "802.11p", "radio.vehicle-min-dbm": 30}).radio
    assert (radio.bandwidth_mhz, radio.vehicle_min_dbm, radio.vehicle_max_dbm) == (10, 30, 30)
    assert settings.load({"radio.vehicle-max-mhz": 5}).radio.vehicle_min_mhz == 5


def test_another_preset_replaces_the_one_that_a_stored_run_spells_out(tmp_path):
    own = {"traffic.source": "highway", "radio.unit-dbm": 33}
    (tmp_path / "a.toml").write_text(settings.to_toml(settings.load(own)))
    cellular = {"radio.preset": "cellular"}
    assert settings.load(tmp_path / "a.toml", cellular) == settings.load(own | cellular)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"radio.vehicle-min-mhz": 9, "radio.vehicle-max-mhz": 8}, "above radio.vehicle-max-mhz"),
        ({"radio.preset": "802.11p", "radio.access": "noma"}, "take turns"),
        ({"radio.preset": "ideal", "radio.min-snr-db": 0}, "min-snr-db=0.0 would have no effect"),
        ({"radio.preset": "cellular", "task.name": "radio"}, "Leave radio.preset out"),
    ],
)
def test_radio_keys_that_disagree_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        settings.load(changes)
