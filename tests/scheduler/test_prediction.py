import numpy as np
import pytest

from sojourn.protocol.fleet import Beacons
from sojourn.radio.channel import Cells
from sojourn.scheduler.prediction.predictor import Tracks
from sojourn.scheduler.prediction.wdr import LearnedPredictor

CELL = Cells(np.zeros((1, 2)), 300.0)


def beacons(time_s, **places):
    """Vehicles by name, each with its x and its speed along x."""
    x, speed = np.array(list(places.values()), float).reshape(-1, 2).T
    ids = np.array([ord(name) for name in places], np.uint64)
    return Beacons(time_s, ids, np.column_stack([x, 0 * x]), np.column_stack([speed, 0 * x]))


def test_tracks_remember_headings_stops_and_departures():
    tracks = Tracks()
    for heard in (beacons(0, a=(0, -9), b=(0, 5)), beacons(1, a=(-4, 0), b=(5, 5))):
        tracks.hear(heard)
    tracks.hear(beacons(2, a=(-4, 0), b=(-290, 5)))  # b's owner is on another trip
    assert tracks.latest.heading[0].tolist() == [-1, 0]
    assert (tracks.latest.stopped_s[0], tracks.latest.entered_s.tolist()) == (2, [0, 2])
    assert (tracks.ended, tracks.arrivals_per_s) == ([1], 0.5)


def test_the_predictor_learns_a_towns_habit_and_stays_calibrated():
    """Here everybody leaves the road near the centre, which geometry cannot know."""
    tracks, predictor, random = Tracks(), LearnedPredictor(), np.random.default_rng(0)
    exits = random.uniform(-20, 20, 2000)
    for t in range(1500):
        on_road = {chr(n): (10 * (t - n) - 295, 10) for n in range(max(0, t - 40), t + 1)}
        tracks.hear(beacons(t, **{n: p for n, p in on_road.items() if p[0] < exits[ord(n)]}))
        predictor.learn(tracks, CELL)
    row = np.abs(tracks.latest.position_m[:, 0] + 205).argmin()
    safe, typical = (figure[row] for figure in predictor.predict(tracks.latest, CELL))
    assert safe < typical == pytest.approx(20.5, rel=0.15)  # kinematic: 50.5
    assert predictor.learned_error < 0.25 * predictor.kinematic_error
    assert predictor.overestimates / predictor.samples == pytest.approx(0.05, abs=0.035)
