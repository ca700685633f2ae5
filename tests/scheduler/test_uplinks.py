"""The SNR and the rate that a scheduler sees, on each kind of fleet."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord

from sojourn.config import settings
from sojourn.deploy.beacons import Fix
from sojourn.deploy.live_fleet import LiveFleet
from sojourn.radio.channel import Channel
from sojourn.radio.hardware import Hardware
from sojourn.scheduler import Greedy
from sojourn.strategies import AVFL
from tests.desk import STATUS
from tests.stage import CALM, Nodes, adds, arrays, drives, road, stands

# 23 dBm, less 40 + 40·log(distance) dB, over the −104 dBm of noise on 10 MHz
SNR_AT_100_M_DB, SNR_AT_10_M_DB = 7, 47


class Watches(Greedy):
    def schedule(self, offer):
        self.offer = offer
        return super().schedule(offer)


def first_offer(grid):
    scheduler = Watches()
    strategy = AVFL(cohort=2, min_available_nodes=1, scheduler=scheduler)
    strategy.configure_train(1, arrays(0), ConfigRecord(), grid)
    return scheduler.offer


def test_an_offer_has_each_vehicles_snr_rate_cell_motion_and_sojourn():
    paths = drives(100, 20), stands(2010)
    two_cells = {"roadside__positions": "0,0; 2000,0", "radio__packet_loss": 0.5}
    with road(Nodes(adds(), adds()), *paths, **two_cells) as grid:
        offer = first_offer(grid)
        grid.sleep(5)  # an offer that is read late still tells of its own time
    assert offer.snr_db == pytest.approx([SNR_AT_100_M_DB, SNR_AT_10_M_DB])
    assert offer.rate_bps == pytest.approx(0.5 * 10e6 * np.log2([1 + 10**0.7, 1 + 10**4.7]))
    assert (offer.cell.tolist(), offer.speed_mps.tolist()) == ([0, 1], [20, 0])
    assert offer.sojourn_s[0] == pytest.approx(10)


def test_the_snr_has_the_shadowing_that_an_upload_meets():
    strategy = AVFL(cohort=1, min_available_nodes=1, scheduler=Watches(), deadline_s=90)
    with road(Nodes(adds()), stands(100), radio__shadowing=True) as grid:
        strategy.train_round(1, arrays(w=np.zeros(125_000)), ConfigRecord(), grid)
    offer, (attempt,) = strategy.selector.scheduler.offer, strategy.dispatcher.finished
    assert abs(offer.snr_db[0] - SNR_AT_100_M_DB) > 1
    assert attempt.end_s - attempt.timing.upload_s == pytest.approx(8e6 / offer.rate_bps[0], 0.01)


def test_the_snr_knows_neither_the_fading_nor_the_next_position():
    def swerves(t):
        return (100, 0) if t < 1 else (10, 0)

    with road(Nodes(adds()), swerves, radio__fading=True) as grid:
        grid.sleep(0.9)
        assert first_offer(grid).snr_db == pytest.approx([SNR_AT_100_M_DB])


def test_the_channel_is_asked_only_when_a_scheduler_reads_it_and_then_once(monkeypatch):
    calls, mean_gains = [], Channel.mean_gains
    monkeypatch.setattr(Channel, "mean_gains", lambda *given: calls.append(1) or mean_gains(*given))
    with road(Nodes(adds()), stands(100)) as grid:
        offer = first_offer(grid)
    assert calls == []
    assert (len(offer.snr_db), len(offer.rate_bps), calls) == (1, 1, [1])


def test_a_plain_grid_has_no_radio():
    offer = first_offer(Nodes(adds(), adds()))
    assert offer.snr_db.tolist() == offer.rate_bps.tolist() == [math.inf] * 2


def live_fleet(places_m, changes):
    def nodes():
        fixes = {n: {"fix": Fix(position=(x_m, 0))} for n, x_m in places_m.items()}
        return {n: SimpleNamespace(status=STATUS.model_copy(update=f)) for n, f in fixes.items()}

    return LiveFleet(SimpleNamespace(nodes=nodes), settings.load(CALM | changes))


def test_a_real_vehicles_snr_follows_from_its_reported_position():
    fleet = live_fleet({0: 100, 5: 10}, {"radio.shadowing": True})
    assert fleet.uplinks(fleet.statuses())[0] == pytest.approx([SNR_AT_100_M_DB, SNR_AT_10_M_DB])
    unplaced = live_fleet({0: 10}, {"roadside.positions": "", "roadside.radius-m": 100})
    assert unplaced.uplinks(unplaced.statuses())[0] == pytest.approx([SNR_AT_100_M_DB])


def test_real_vehicles_keep_their_radios_which_are_drawn_only_for_a_newcomer(monkeypatch):
    places_m, draws, draw = {0: 100, 1: 100}, [], Hardware.draw
    fleet = live_fleet(places_m, {"radio.vehicle-max-mhz": 30})
    monkeypatch.setattr(Hardware, "draw", lambda *given: draws.append(given[1]) or draw(*given))
    before = [fleet.statuses().upload_bps.tolist() for _ in range(3)][-1]
    places_m[7] = 100
    assert (fleet.statuses().upload_bps.tolist()[:2], draws) == (before, [2, 8])
