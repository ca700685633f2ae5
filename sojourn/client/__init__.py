"""What runs on a vehicle. The mods and aids named here load no torch."""

from sojourn.client.local_steps import LocalSteps
from sojourn.client.mods.dhm import dhm_mod
from sojourn.client.mods.guard import privacy_guard_mod
from sojourn.client.mods.masking import SecureAggregationMod, secure_aggregation_mod
from sojourn.client.mods.update_dp import UpdateDP

__all__ = [
    "LocalSteps",
    "SecureAggregationMod",
    "UpdateDP",
    "dhm_mod",
    "privacy_guard_mod",
    "secure_aggregation_mod",
]
