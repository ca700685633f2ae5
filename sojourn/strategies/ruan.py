"""Flexible device participation (Ruan et al., 2021): w += Σ (S/s)·p·Δ.

The shares p are of everyone scheduled, so a lost update makes the step smaller.
"""

from collections.abc import Iterator

from sojourn.fleet import Outcome
from sojourn.strategies.averaging import Averaging
from sojourn.strategies.updates import Update, WeightedSum
from sojourn.weighting import Weighting, beta
from sojourn.weights import Vector


class Ruan(Averaging):
    needs_only_the_mean = True

    def weighting(self) -> Weighting:
        return Weighting(amplification="full")

    def change(self, updates: Iterator[Update]) -> Vector:
        total, arrived, reports = WeightedSum(self.layout.parameter_count), set(), 0
        for update in updates:
            attempt = update.attempt
            attempt.alpha = beta(update.steps, update.full_steps)
            total.add(update.delta, update.examples, gain=attempt.alpha)
            arrived.add(attempt)
            reports += attempt.reports
        # Nodes without beacons declare no size, so the missing are taken to be like the others.
        missing = sum(
            attempt.examples or total.weight / reports
            for attempt in self.dispatcher.enlisted
            if attempt not in arrived and attempt.outcome is not Outcome.DELIVERED
        )
        return total.total / (total.weight + missing)
