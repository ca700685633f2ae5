# A channel with two-ray path loss and Nakagami fading. It keeps the built-in shadowing.
#
#   sojourn run --set radio.channel=examples/extending/channel.py:TwoRay

import numpy as np
from scipy.special import gammaincinv

UNIT_HEIGHT_M, VEHICLE_HEIGHT_M = 5.0, 1.5
NAKAGAMI_M = 2  # 1 is Rayleigh fading, and more is milder


class TwoRay:
    def __init__(self, carrier_ghz: float) -> None:
        self.wavelength_m = 0.3 / carrier_ghz

    def path_loss_db(self, distance_m: np.ndarray) -> np.ndarray:
        """Return the loss of free space, or that of the ground's reflection where it is larger."""
        free_space_db = 20 * np.log10(4 * np.pi * distance_m / self.wavelength_m)
        reflection_db = 20 * np.log10(distance_m**2 / (UNIT_HEIGHT_M * VEHICLE_HEIGHT_M))
        return np.maximum(free_space_db, reflection_db)

    def fading_gain(self, uniform: np.ndarray) -> np.ndarray:
        """Turn uniform draws into power gains with a mean of 1. This method is optional."""
        return gammaincinv(NAKAGAMI_M, uniform) / NAKAGAMI_M
