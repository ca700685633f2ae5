"""Each vehicle's computer and radio, drawn once from the seed, and the link that it gets."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sojourn.config import Config
from sojourn.numerics import Floats, Ints, stream
from sojourn.radio.channel import NOISE_W_PER_HZ, Channel, watts
from sojourn.radio.ofdma import rate_bps

MIN_GAIN, MIN_RATE_BPS = 1e-30, 1e-9  # so that logarithms and times stay finite


@dataclass(frozen=True)
class Hardware:
    """A table with a row for each vehicle."""

    sample_s: Floats  # to train LeNet on one sample (MR-VFL, Eq. 4)
    bandwidth_hz: Floats
    power_w: Floats
    edge_gain: float  # plans assume it, since a vehicle may be anywhere by the time it uploads
    download_bps: Floats  # at that gain
    upload_bps: Floats
    packet_loss: float

    @classmethod
    def draw(cls, config: Config, count: int, channel: Channel, edge_m: float = 0.0) -> Self:
        """Draw `count` vehicles. A cell's edge lies at `edge_m`, or else at `roadside.radius-m`."""
        fleet, radio, seed = config.fleet, config.radio, config.seed
        slowness = stream(seed, "compute").lognormal(0, fleet.sample_sigma, count)
        mhz = stream(seed, "radio").uniform(radio.vehicle_min_mhz, radio.vehicle_max_mhz, count)
        dbm = stream(seed, "power").uniform(radio.vehicle_min_dbm, radio.vehicle_max_dbm, count)
        bandwidth_hz = np.minimum(mhz, radio.bandwidth_mhz) * 1e6
        unit_w = watts(radio.unit_dbm) * bandwidth_hz / (radio.bandwidth_mhz * 1e6)
        edge_gain = channel.planning_gain(edge_m or config.roadside.radius_m)
        return cls(
            sample_s=slowness * fleet.sample_ms / 1000,
            bandwidth_hz=bandwidth_hz,
            power_w=watts(dbm),
            edge_gain=edge_gain,
            download_bps=_goodput_bps(bandwidth_hz, unit_w * edge_gain, radio.packet_loss),
            upload_bps=_goodput_bps(bandwidth_hz, watts(dbm) * edge_gain, radio.packet_loss),
            packet_loss=radio.packet_loss,
        )

    def uplinks(
        self, rows: Ints, position_m: Floats, channel: Channel | None
    ) -> tuple[Floats, Floats]:
        """Return the SNR in dB and the rate that these vehicles have at their nearest units.

        Each sends alone, at full power on all its bandwidth. Without a channel, they are taken
        to be at the edge of a cell.
        """
        gain = np.full(len(rows), self.edge_gain)
        if channel:
            nearest = channel.cells.distances_m(position_m).argmin(axis=1)
            gain = channel.mean_gains(position_m)[0][np.arange(len(rows)), nearest]
        bandwidth_hz = self.bandwidth_hz[rows]
        received_w = self.power_w[rows] * np.maximum(gain, MIN_GAIN)
        snr_db = 10 * np.log10(received_w / (NOISE_W_PER_HZ * bandwidth_hz))
        return snr_db, _goodput_bps(bandwidth_hz, received_w, self.packet_loss)


def _goodput_bps(bandwidth_hz: Floats, received_w: Floats, packet_loss: float) -> Floats:
    return (1 - packet_loss) * np.maximum(rate_bps(bandwidth_hz, received_w), MIN_RATE_BPS)
