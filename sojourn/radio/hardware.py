"""Each vehicle's computer and radio, drawn once from the seed, and the link that it gets."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sojourn.config import Config
from sojourn.numerics import Floats, Ints, stream
from sojourn.radio.channel import Channel, watts
from sojourn.radio.modem import Modem, build_modem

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
    modem: Modem
    band_hz: float

    @classmethod
    def draw(cls, config: Config, count: int, channel: Channel, edge_m: float = 0.0) -> Self:
        """Draw `count` vehicles. A cell's edge lies at `edge_m`, or else at `roadside.radius-m`."""
        fleet, radio, seed = config.fleet, config.radio, config.seed
        slowness = stream(seed, "compute").lognormal(0, fleet.sample_sigma, count)
        mhz = stream(seed, "radio").uniform(radio.vehicle_min_mhz, radio.vehicle_max_mhz, count)
        dbm = stream(seed, "power").uniform(radio.vehicle_min_dbm, radio.vehicle_max_dbm, count)
        bandwidth_hz = np.minimum(mhz, radio.bandwidth_mhz) * 1e6
        modem, band_hz = build_modem(radio), radio.bandwidth_mhz * 1e6
        edge_gain = channel.planning_gain(edge_m or config.roadside.radius_m)

        def planned_bps(sent_w: Floats) -> Floats:
            # Where the edge is out of reach, a link that is up still has the lowest rate.
            snr = np.maximum(modem.snr(bandwidth_hz, sent_w * edge_gain), modem.min_snr)
            return _goodput_bps(bandwidth_hz * modem.bits_per_hz(snr), radio.packet_loss)

        return cls(
            sample_s=slowness * fleet.sample_ms / 1000,
            bandwidth_hz=bandwidth_hz,
            power_w=watts(dbm),
            edge_gain=edge_gain,
            download_bps=planned_bps(watts(radio.unit_dbm) * bandwidth_hz / band_hz),
            upload_bps=planned_bps(modem.mean_power_w(watts(dbm), bandwidth_hz, band_hz)),
            packet_loss=radio.packet_loss,
            modem=modem,
            band_hz=band_hz,
        )

    def band_time_s(self, bits: float) -> float:
        """Return how much of the whole band's time the median upload takes, among many."""
        share = np.minimum(self.modem.useful_share(self.upload_bps, self.bandwidth_hz), 1)
        air_s = bits / self.modem.narrowed_rate_bps(self.upload_bps, self.bandwidth_hz, share)
        return float(np.median(air_s * share * self.bandwidth_hz / self.band_hz))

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
        bandwidth_hz, modem = self.bandwidth_hz[rows], self.modem
        sent_w = modem.mean_power_w(self.power_w[rows], bandwidth_hz, self.band_hz)
        snr = modem.snr(bandwidth_hz, sent_w * np.maximum(gain, MIN_GAIN))
        rate_bps = bandwidth_hz * modem.bits_per_hz(snr)
        return 10 * np.log10(snr), _goodput_bps(rate_bps, self.packet_loss)


def _goodput_bps(rate_bps: Floats, packet_loss: float) -> Floats:
    return (1 - packet_loss) * np.maximum(rate_bps, MIN_RATE_BPS)
