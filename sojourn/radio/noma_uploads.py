"""A fleet's model uploads over NOMA, in the band that the downloads leave."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sojourn.numerics import Floats
from sojourn.radio import edge, noma, ofdma
from sojourn.radio.edge import Seen
from sojourn.radio.episodes import Policy

# An upload is shown to a policy as an ordinary task that the vehicle could hardly do itself.
_AS_A_TASK = {
    Seen.PRESENT: 1,
    Seen.TASKS: 1,
    Seen.BITS: edge.USUAL_BITS,
    Seen.CYCLES: edge.USUAL_BITS * edge.CYCLES_PER_BIT[1],
    Seen.CPU_HZ: edge.CPUS_HZ[0],
    Seen.BATTERY: 1,
    Seen.UNIT_HZ: 20e9,
    Seen.WIDTH_HZ: edge.World.width_hz,
}


@dataclass(frozen=True)
class NomaUploads:
    max_channels: int
    new_policy: Callable[[], Policy]  # it sets the powers, and those set the groups
    receiver: noma.Receiver

    def carry(
        self, links: ofdma.Links, bandwidth_hz: Floats, rates_bps: Floats, band_hz: float
    ) -> None:
        """Replace, in place, the uplinks' OFDMA bandwidths and rates."""
        up = links.broadcast == ofdma.UPLINK
        stray_w = ofdma.uplink_interference_w(links)
        for cell in set(links.cell[up].tolist()):
            rows = np.flatnonzero(up & (links.cell == cell))
            rates_bps[rows], bandwidth_hz[rows] = self._in_cell(
                links.power_w[rows] * links.gain[rows, cell],
                links.demand_hz[rows],
                float(bandwidth_hz[rows].sum()),
                self.receiver.modem.noise_w_per_hz + stray_w[cell] / band_hz,
            )

    def _in_cell(
        self, full_w: Floats, radio_hz: Floats, band_hz: float, noise_w_per_hz: float
    ) -> tuple[Floats, Floats]:
        """Return rates and bandwidths. An upload for which its group has no room waits."""
        channels = min(len(full_w), self.max_channels)
        width_hz, modem = band_hz / channels, self.receiver.modem
        seen = np.zeros((len(full_w), len(Seen)), np.float32)
        seen[:, list(_AS_A_TASK)] = list(_AS_A_TASK.values())
        seen[:, Seen.SNR] = full_w / (modem.noise_w_per_hz * width_hz)
        seen[:, Seen.NOISE_RISE] = noise_w_per_hz / modem.noise_w_per_hz
        seen[:, Seen.CHANNELS] = channels
        received_w = full_w * self.new_policy()(seen[None]).power[0]
        channel = noma.deal(received_w, np.ones(len(full_w), bool), channels)
        heard = noma.groups(channel, received_w, channels, self.receiver.group_size)
        group_hz = np.full(channels, width_hz)  # no wider than the group's narrowest radio
        np.minimum.at(group_hz, heard.group, radio_hz[heard.seat])
        bandwidth_hz = np.zeros(len(full_w))
        bandwidth_hz[heard.seat] = group_hz[heard.group]
        noise_w = noise_w_per_hz * group_hz
        rates_bps = noma.group_rates_bps(heard, received_w, noise_w, bandwidth_hz, self.receiver)
        return rates_bps, bandwidth_hz
