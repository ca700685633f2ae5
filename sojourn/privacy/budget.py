"""A lifetime privacy budget, whose ε is worked out by Opacus's PRV accountant."""

import math
import warnings
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal
from functools import lru_cache

from sojourn.errors import InputError

MIN_EPSILON, MAX_EPSILON = 0.05, 1000.0  # the accountant cannot resolve a budget outside these
MIN_NOISE, MAX_NOISE = 0.4, 1e4  # with less noise, the accountant's grid outgrows memory
HISTOGRAM_SHARE = 0.2  # the label histogram is released as if it alone had this share of ε
UPDATE_SLACK = 1.1  # allows for lost updates, and for vehicles that are seldom in range


def fair_updates(rounds: int, cohort: int, vehicles: int) -> int:
    """Return how many local updates a budget must cover if all vehicles take part equally."""
    return min(rounds, math.ceil(UPDATE_SLACK * (rounds * cohort / vehicles)))


def histogram_noise(epsilon: float, delta: float) -> float:
    """Return the σ with which a vehicle releases its label counts, once in its life."""
    return max(1.0, _classical_noise(epsilon, delta) / HISTOGRAM_SHARE)


def _classical_noise(epsilon: float, delta: float) -> float:
    return math.sqrt(2 * math.log(1.25 / delta)) / epsilon


def rounded_up(epsilon: float) -> str:
    """Write ε with two decimals, and never as less than it is."""
    if not math.isfinite(epsilon):
        return "∞"
    return str(Decimal(str(epsilon)).quantize(Decimal("0.01"), ROUND_CEILING))


def describe_guarantee(epsilon: float, delta: float, unit: str = "record") -> str:
    """State a guarantee in full, since an ε means nothing without its δ and its unit."""
    return f"ε ≤ {rounded_up(epsilon)} per {unit} at δ = {delta}"


@dataclass(frozen=True)
class Budget:
    """The terms are fixed for life, so counting steps is sound however they were scheduled."""

    epsilon: float
    delta: float
    sample_rate: float  # q
    noise: float  # σ, in units of the clipping norm
    steps: int
    histogram_noise: float | None = None  # σ of one release of the label counts, if reserved

    @classmethod
    def calibrate(
        cls, epsilon: float, delta: float, sample_rate: float, steps: int, histogram: bool = False
    ) -> "Budget":
        """Find the least noise, to within 1%, with which `steps` steps cost at most ε."""
        if not (MIN_EPSILON <= epsilon <= MAX_EPSILON and 1e-12 <= delta < 1 and steps >= 1):
            raise InputError(
                f"privacy.epsilon must lie in [{MIN_EPSILON}, {MAX_EPSILON:g}], "
                "and privacy.delta in [1e-12, 1), for at least one step."
            )
        counts_noise = histogram_noise(epsilon, delta) if histogram else None

        def terms(noise: float) -> Budget:
            return cls(epsilon, delta, sample_rate, noise, steps, counts_noise)

        low, high = 0.0, max(1.0, _classical_noise(epsilon, delta) * sample_rate * math.sqrt(steps))
        while terms(high).epsilon_after(steps) > epsilon:
            low, high = high, 2 * high
            if high > MAX_NOISE:
                raise InputError(f"No noise keeps {steps} steps within privacy.epsilon={epsilon}.")
        while high - low > 0.01 * high and high > MIN_NOISE:
            middle = (max(low, high / 2) + high) / 2
            within = terms(middle).epsilon_after(steps) <= epsilon
            low, high = (low, middle) if within else (middle, high)
        return terms(high)

    def epsilon_after(self, steps: int) -> float:
        history = [(self.noise, self.sample_rate, steps)] if steps else []
        history += [(self.histogram_noise, 1.0, 1)] if self.histogram_noise else []
        return _epsilon(tuple(history), self.delta) if history else 0.0


@lru_cache(maxsize=1024)
def _epsilon(history: tuple[tuple[float, float, int], ...], delta: float) -> float:
    from opacus.accountants import PRVAccountant  # this loads torch

    accountant = PRVAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns about a bound that only sizes its grid
        try:
            return float(accountant.get_epsilon(delta))
        except RuntimeError:  # ε is too large to resolve
            return math.inf
