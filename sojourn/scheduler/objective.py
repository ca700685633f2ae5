"""The worth of a round (MR-VFL, Eq. 34), which both the planner and training maximise."""

import numpy as np

from sojourn.numerics import Floats, Ints

# A round that is 1% shorter is worth this many percent of its useful steps.
TIME_WEIGHT = 0.26
# The stand-in for accuracy where nothing is learned: steps, less a penalty for an α far from
# the best. Both numbers are fitted to real runs by experiments/amplification.py.
BEST_ALPHA_EXPONENT, ALPHA_PENALTY = 0.1, 0.39


def round_worth(useful_steps: Floats | float, round_s: Floats | float) -> Floats:
    """Return the worth in logarithms, so that one policy serves tasks and roads of any scale."""
    return np.asarray(np.log1p(useful_steps) - TIME_WEIGHT * np.log(np.maximum(round_s, 1e-3)))


def alpha_efficiency(exponent: Floats) -> Floats:
    return 1 - ALPHA_PENALTY * (exponent - BEST_ALPHA_EXPONENT) ** 2


def jain_index(counts: Ints) -> float:
    """Return 1 if all made equally many local updates, and 1/n if one vehicle made them all."""
    return float(counts.sum() ** 2 / (len(counts) * (counts**2).sum())) if counts.any() else 1.0
