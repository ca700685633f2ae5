"""What a vehicle's labels say about its data."""

import numpy as np

from sojourn.numerics import Floats, Ints


def evenness(counts: Floats | Ints) -> Floats:
    """Each row's entropy as a share of the largest: 0 for one label, 1 for all alike."""
    shares = np.maximum(counts, 1e-12)
    shares = shares / shares.sum(axis=-1, keepdims=True)
    return np.asarray(-(shares * np.log(shares)).sum(axis=-1) / np.log(max(counts.shape[-1], 2)))


def log_prior(counts: Floats | Ints) -> Floats:
    """Smoothed, so that a label that a vehicle lacks is rare and not impossible."""
    smoothed = counts + 1.0
    return np.asarray(np.log(smoothed / smoothed.sum()))
