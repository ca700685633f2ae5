"""Flexible device participation (Ruan et al., 2021): w += Σ (S/s)·p·Δ.

The shares p are of everyone scheduled, so a lost update makes the step smaller.
"""

from collections.abc import Iterator

from sojourn.strategies.averaging import Averaging
from sojourn.strategies.updates import Update, WeightedSum
from sojourn.weights import Vector


class Ruan(Averaging):
    def change(self, updates: Iterator[Update]) -> Vector:
        total, arrived = WeightedSum(self.layout.parameter_count), set()
        for update in updates:
            update.attempt.alpha = update.beta
            total.add(update.delta, update.examples, gain=update.beta)
            arrived.add(update.attempt.vehicle)
        # Nodes without beacons declare no size, so the missing are taken to be like the others.
        typical = total.weight / len(arrived)
        missing = [
            a.examples or typical for a in self.dispatcher.enlisted if a.vehicle not in arrived
        ]
        return total.total / (total.weight + sum(missing))
