"""Traffic, radio and compute on a virtual clock."""

from sojourn.simulation.grid import MobileGrid

__all__ = ["MobileGrid"]
