"""Uplink NOMA: who shares a sub-channel, and the rates after interference cancellation.

Arrays end in (units, seats), and may have more axes in front. A seat holds a vehicle or nobody.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sojourn.numerics import Floats, Ints
from sojourn.radio.channel import NOISE_W_PER_HZ, Flags
from sojourn.radio.modem import IDEAL, Modem

SILENT = -1


class Allocation(NamedTuple):
    channel: Ints  # a sub-channel, or SILENT
    power: Floats  # as a share of the vehicle's full power
    offload: Floats  # the share of its task that the unit computes


@dataclass(frozen=True)
class Receiver:
    group_size: int = 3  # signals that it can tell apart on one sub-channel
    residual: float = 0.01  # of a decoded signal's power, left after cancelling it
    min_sinr: float = 0.25  # below it a signal is not decoded, and so not cancelled
    modem: Modem = IDEAL


def sinrs(falling_w: Floats, noise_w: Floats, receiver: Receiver) -> Floats:
    """Return the SINRs of one sub-channel's signals, or 0 for those that cannot be decoded.

    The signals lie on the last axis, the strongest first.
    """
    weaker_w = np.zeros_like(falling_w)
    weaker_w[..., :-1] = np.cumsum(falling_w[..., :0:-1], axis=-1)[..., ::-1]
    result = np.empty_like(falling_w)
    for rank in range(falling_w.shape[-1]):
        sinr = falling_w[..., rank] / (noise_w + weaker_w[..., rank])
        decoded = sinr >= receiver.min_sinr
        result[..., rank] = sinr * decoded
        noise_w = noise_w + falling_w[..., rank] * np.where(decoded, receiver.residual, 1.0)
    return result


def deal(received: Floats, sending: Flags, channels: Ints | int) -> Ints:
    """Deal out sub-channels by falling received power, so that a group's signals lie far apart."""
    order = np.argsort(-received * sending, axis=-1, kind="stable")
    return np.where(sending, np.argsort(order, axis=-1) % np.maximum(channels, 1), SILENT)


def project(allocation: Allocation, may_send: Flags, channels: int) -> Allocation:
    """Return the nearest allocation within the limits. `groups` limits the size of a group."""
    channel, power, offload = (
        np.fmax(part, low) for part, low in zip(allocation, (SILENT, 0, 0), strict=True)
    )
    sends = may_send & (channel >= 0) & (power > 0) & (offload > 0)
    channel = np.where(sends, np.minimum(channel, channels - 1), SILENT).astype(np.int64)
    return Allocation(channel, np.minimum(power, 1) * sends, np.minimum(offload, 1) * sends)


class Groups(NamedTuple):
    """The vehicles that are heard: the strongest on each sub-channel, up to a group's size."""

    seat: Ints  # in the flattened arrays
    group: Ints  # cell × channels + sub-channel
    rank: Ints


def groups(channel: Ints, received: Floats, channels: int, size: int) -> Groups:
    seat = np.flatnonzero(channel >= 0)
    group = seat // channel.shape[-1] * channels + channel.ravel()[seat]
    order = np.lexsort((-received.ravel()[seat], group))
    seat, group = seat[order], group[order]
    rank = np.arange(len(group)) - np.searchsorted(group, group)
    heard = rank < size
    return Groups(seat[heard], group[heard], rank[heard])


def group_rates_bps(
    heard: Groups, received_w: Floats, noise_w: Floats, width_hz: Floats | float, receiver: Receiver
) -> Floats:
    """Return each seat's rate. `noise_w` includes interference, and ends in (units, channels)."""
    falling_w = np.zeros((noise_w.size, receiver.group_size))
    falling_w[heard.group, heard.rank] = received_w.ravel()[heard.seat]
    efficiency = np.zeros(received_w.size)
    found = sinrs(falling_w, noise_w.ravel(), receiver)[heard.group, heard.rank]
    efficiency[heard.seat] = receiver.modem.bits_per_hz(found)
    return np.asarray(efficiency.reshape(received_w.shape) * width_hz)


def noise_and_interference_w(
    heard: Groups, sent_w: Floats, gain: Floats, channels: int, width_hz: float
) -> Floats:
    """Return the power at each unit on each sub-channel. `gain` ends in (units, seats, units)."""
    *_, units, seats, _ = gain.shape
    cell, sub_channel = np.divmod(heard.group, channels)
    stray_w = gain.reshape(-1, units)[heard.seat] * sent_w.ravel()[heard.seat, None]
    stray_w[np.arange(len(cell)), cell % units] = 0
    places = ((cell - cell % units)[:, None] + np.arange(units)) * channels + sub_channel[:, None]
    total_w = np.bincount(places.ravel(), stray_w.ravel(), sent_w.size // seats * channels)
    return np.asarray(total_w.reshape(*sent_w.shape[:-1], channels) + NOISE_W_PER_HZ * width_hz)
