"""What runs on a vehicle. The mods and aids named here load no torch."""

from sojourn.client.dhm import dhm_mod
from sojourn.client.local_steps import LocalSteps

__all__ = ["LocalSteps", "dhm_mod"]
