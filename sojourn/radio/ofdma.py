"""Who gets how much of a cell's band, and the rate that follows (MR-VFL, Eq. 5, 8 and 16)."""

from dataclasses import dataclass, replace

import numpy as np

from sojourn.numerics import Floats, Ints
from sojourn.radio.modem import Modem

UPLINK = -1


def fair_shares(demand_hz: Floats, band_hz: float) -> Floats:
    """Share max-min fairly: small demands are met, and the others split the rest evenly."""
    if demand_hz.sum() <= band_hz:
        return demand_hz
    rising = np.sort(demand_hz)
    levels = (band_hz - (np.cumsum(rising) - rising)) / np.arange(len(rising), 0, -1)
    return np.asarray(np.minimum(demand_hz, levels.max()))


@dataclass(frozen=True)
class Links:
    """The transfers on the air at one instant, a row each."""

    gain: Floats  # (links, units)
    cell: Ints
    demand_hz: Floats
    power_w: Floats  # of the vehicle
    broadcast: Ints  # UPLINK, or a number that the listeners to one download share


def allocate(links: Links, band_hz: float) -> Floats:
    """Return each link's bandwidth. A broadcast claims the band once, however many listen."""
    rows = np.arange(len(links.cell))
    bandwidth_hz = np.empty(len(rows))
    for cell in set(links.cell.tolist()):
        here = rows[links.cell == cell]
        claims: dict[int, int] = {}
        claim = [
            claims.setdefault(-1 - row if group == UPLINK else group, len(claims))
            for row, group in enumerate(links.broadcast[here].tolist())
        ]
        claimed_hz = np.zeros(len(claims))
        np.maximum.at(claimed_hz, claim, links.demand_hz[here])
        granted_hz = fair_shares(claimed_hz, band_hz)[claim]
        bandwidth_hz[here] = np.minimum(granted_hz, links.demand_hz[here])
    return bandwidth_hz


def link_rates_bps(
    links: Links, bandwidth_hz: Floats, band_hz: float, unit_w: float, modem: Modem
) -> Floats:
    """Return each link's rate. Only other cells' links interfere, spread over the band."""
    links = replace(links, power_w=modem.mean_power_w(links.power_w, bandwidth_hz, band_hz))
    up = links.broadcast == UPLINK
    rows, units = np.arange(len(up)), links.gain.shape[1]
    sent_w = np.where(up, links.power_w, unit_w * bandwidth_hz / band_hz)
    interference_w = np.zeros(len(up))
    if units > 1:
        foreign_gain = _foreign_gain(links)
        at_units = uplink_interference_w(links)
        broadcasts: dict[tuple[int, int], float] = {}
        for row in rows[~up]:
            key = (links.cell[row], links.broadcast[row])
            broadcasts[key] = max(broadcasts.get(key, 0.0), sent_w[row])
        units_sent_w = np.zeros(units)
        for (cell, _), power_w in broadcasts.items():
            units_sent_w[cell] += power_w
        interference_w = np.where(up, at_units[links.cell], foreign_gain @ units_sent_w)
    received_w = sent_w * links.gain[rows, links.cell]
    return modem.rate_bps(bandwidth_hz, received_w, interference_w / band_hz)


def uplink_interference_w(links: Links) -> Floats:
    """Return the power that reaches each unit from the vehicles of other cells."""
    return np.asarray((links.power_w * (links.broadcast == UPLINK)) @ _foreign_gain(links))


def _foreign_gain(links: Links) -> Floats:
    return np.asarray(links.gain * (links.cell[:, None] != np.arange(links.gain.shape[1])))
