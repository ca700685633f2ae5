"""What runs on a vehicle. The mods and aids named here load no torch."""

from sojourn.client.dhm import dhm_mod
from sojourn.client.guard import privacy_guard_mod
from sojourn.client.local_steps import LocalSteps
from sojourn.client.masking import SecureAggregationMod, secure_aggregation_mod
from sojourn.client.update_dp import UpdateDP

__all__ = [
    "LocalSteps",
    "SecureAggregationMod",
    "UpdateDP",
    "dhm_mod",
    "privacy_guard_mod",
    "secure_aggregation_mod",
]
