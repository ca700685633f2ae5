"""Each data owner's computer and radio, drawn once from the seed."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sojourn.config import Config
from sojourn.numerics import Floats, stream
from sojourn.radio.channel import watts
from sojourn.radio.ofdma import rate_bps


@dataclass(frozen=True)
class Hardware:
    sample_s: Floats  # to train LeNet on one sample (MR-VFL, Eq. 4)
    bandwidth_hz: Floats
    power_w: Floats
    download_bps: Floats  # as each expects at the edge of the cell
    upload_bps: Floats

    @classmethod
    def draw(cls, config: Config, owners: int, edge_gain: float) -> Self:
        fleet, radio, seed = config.fleet, config.radio, config.seed
        slowness = stream(seed, "compute").lognormal(0, fleet.sample_sigma, owners)
        mhz = stream(seed, "radio").uniform(radio.vehicle_min_mhz, radio.vehicle_max_mhz, owners)
        dbm = stream(seed, "power").uniform(radio.vehicle_min_dbm, radio.vehicle_max_dbm, owners)
        bandwidth_hz = np.minimum(mhz, radio.bandwidth_mhz) * 1e6
        unit_w = watts(radio.unit_dbm) * bandwidth_hz / (radio.bandwidth_mhz * 1e6)
        kept = 1 - radio.packet_loss
        return cls(
            sample_s=slowness * fleet.sample_ms / 1000,
            bandwidth_hz=bandwidth_hz,
            power_w=watts(dbm),
            download_bps=kept * np.maximum(rate_bps(bandwidth_hz, unit_w * edge_gain), 1e-9),
            upload_bps=kept * np.maximum(rate_bps(bandwidth_hz, watts(dbm) * edge_gain), 1e-9),
        )
