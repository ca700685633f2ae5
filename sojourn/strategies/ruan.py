"""Flexible device participation (Ruan et al., 2021): w += Σ (S/s)·p·Δ.

The shares p are of everyone scheduled, so a lost update makes the step smaller.
"""

from collections.abc import Sequence

from sojourn.protocol.fleet import Outcome
from sojourn.protocol.weighting import Weighting
from sojourn.protocol.weights import Vector
from sojourn.rounds.round import Rule
from sojourn.rounds.updates import Update, total_of


class Ruan(Rule):
    needs_only_the_mean = True

    def weighting(self) -> Weighting:
        return Weighting(amplification="full")

    def change(self, updates: Sequence[Update]) -> Vector:
        weight = sum(update.weight for update in updates)
        # Nodes without beacons declare no size, so the missing are taken to be like the others.
        usual = weight / sum(update.reports for update in updates)
        lost = (each for each in self.dispatcher.selected if each.outcome is not Outcome.DELIVERED)
        return total_of(updates) / (weight + sum(attempt.examples or usual for attempt in lost))
