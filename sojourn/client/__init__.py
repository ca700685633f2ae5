"""What runs on a vehicle. Of the names here, only `Trainer` loads torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sojourn.client.local_steps import LocalSteps
from sojourn.client.mods.dhm import dhm_mod
from sojourn.client.mods.masking import SecureAggregationMod, secure_aggregation_mod
from sojourn.client.mods.privacy import UpdateDP, privacy_guard_mod
from sojourn.protocol.codec import Codec, CompressionMod

if TYPE_CHECKING:
    from sojourn.client.training import Trainer

__all__ = [
    "Codec",
    "CompressionMod",
    "LocalSteps",
    "SecureAggregationMod",
    "Trainer",
    "UpdateDP",
    "dhm_mod",
    "privacy_guard_mod",
    "secure_aggregation_mod",
]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module 'sojourn.client' has no attribute {name!r}")
    return import_module("sojourn.client.training").Trainer
