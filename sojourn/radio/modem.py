"""From a received power to a rate. Transfers, plans and schedulers all ask the same modem."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from sojourn.numerics import Floats
from sojourn.radio.channel import NOISE_W_PER_HZ

if TYPE_CHECKING:  # the strategies install without pydantic
    from sojourn.config.keys import RadioSettings

# An uplink that is short of power is narrowed until it has this SNR, which is 5 dB.
TARGET_SNR = 10**0.5
# IEEE 802.11's OFDM rates on 10 MHz, each with its least input level.
WAVE_MBPS = np.array([3, 4.5, 6, 9, 12, 18, 24, 27])
WAVE_SENSITIVITY_DBM = np.array([-85, -84, -82, -80, -77, -73, -69, -68])
WAVE_MHZ, WAVE_NOISE_DBM = 10, -94  # those levels assume a noise figure of 10 dB


@dataclass(frozen=True)
class Modem(ABC):
    # The antennas raise signal and interference alike, so their gain is taken off the noise.
    noise_w_per_hz: float = NOISE_W_PER_HZ
    min_snr: float = 0.0  # below it, nothing gets through

    # If true, a share of the band is a share of its time, which does nothing for the SNR.
    takes_turns: ClassVar[bool] = False

    @abstractmethod
    def bits_per_hz(self, snr: Floats) -> Floats:
        """Return the spectral efficiency, in bit/s/Hz."""

    @abstractmethod
    def narrowed_rate_bps(
        self, rate_bps: Floats, bandwidth_hz: Floats, share: Floats | float
    ) -> Floats:
        """Return what becomes of an uplink's rate on a share of its bandwidth."""

    def useful_share(self, rate_bps: Floats, bandwidth_hz: Floats) -> Floats | float:
        """Return the share of its bandwidth that an uplink of this rate has the power to fill."""
        return 1.0

    def snr(
        self, bandwidth_hz: Floats, received_w: Floats, interference_w_per_hz: Floats | float = 0.0
    ) -> Floats:
        return received_w / ((self.noise_w_per_hz + interference_w_per_hz) * bandwidth_hz)

    def rate_bps(
        self, bandwidth_hz: Floats, received_w: Floats, interference_w_per_hz: Floats | float = 0.0
    ) -> Floats:
        snr = self.snr(bandwidth_hz, received_w, interference_w_per_hz)
        return bandwidth_hz * self.bits_per_hz(snr)

    def mean_power_w(self, power_w: Floats, bandwidth_hz: Floats, band_hz: float) -> Floats:
        """Return the power that a vehicle puts into its part of the band."""
        return power_w * bandwidth_hz / band_hz if self.takes_turns else power_w


@dataclass(frozen=True)
class Shannon(Modem):
    """The capacity, which may be attenuated and truncated as in 3GPP TR 36.942, Annex A.1."""

    attenuation: float = 1.0
    max_bits_per_hz: float = math.inf

    def bits_per_hz(self, snr: Floats) -> Floats:
        bounded = np.minimum(self.attenuation * np.log2(1 + snr), self.max_bits_per_hz)
        return np.asarray(bounded * (snr >= self.min_snr))

    def narrowed_rate_bps(
        self, rate_bps: Floats, bandwidth_hz: Floats, share: Floats | float
    ) -> Floats:
        """The same power on less bandwidth gives a better SNR."""
        if not np.isfinite(rate_bps).all():
            return rate_bps
        snr, narrow_hz = self._snr_of(rate_bps, bandwidth_hz), share * bandwidth_hz
        capacity_bps = narrow_hz * np.log1p(snr / share) / np.log(2)
        most_bps = self.max_bits_per_hz * narrow_hz
        return np.asarray(np.minimum(self.attenuation * capacity_bps, most_bps))

    def useful_share(self, rate_bps: Floats, bandwidth_hz: Floats) -> Floats | float:
        if not self.min_snr:  # the papers' ideal radio, whose shares are the scheduler's alone
            return 1.0
        return self._snr_of(rate_bps, bandwidth_hz) / TARGET_SNR

    def _snr_of(self, rate_bps: Floats, bandwidth_hz: Floats) -> Floats:
        bits_per_hz = np.minimum(rate_bps / bandwidth_hz / self.attenuation, 500)
        return np.asarray(np.expm1(np.log(2) * bits_per_hz))


_WAVE_SNRS = 10 ** ((WAVE_SENSITIVITY_DBM - WAVE_NOISE_DBM) / 10)
_WAVE_BITS_PER_HZ = np.append(0, WAVE_MBPS / WAVE_MHZ)


@dataclass(frozen=True)
class Wave(Modem):
    """IEEE 802.11p sends at the fastest of its eight rates that the SNR allows."""

    min_snr: float = float(_WAVE_SNRS[0])
    takes_turns: ClassVar[bool] = True

    def bits_per_hz(self, snr: Floats) -> Floats:
        return np.asarray(_WAVE_BITS_PER_HZ[np.searchsorted(_WAVE_SNRS, snr, side="right")])

    def narrowed_rate_bps(
        self, rate_bps: Floats, bandwidth_hz: Floats, share: Floats | float
    ) -> Floats:
        return rate_bps * share


IDEAL = Shannon()


def build_modem(radio: "RadioSettings") -> Modem:
    net_db = radio.noise_figure_db - radio.unit_dbi - radio.vehicle_dbi
    noise_w_per_hz = NOISE_W_PER_HZ * 10 ** (net_db / 10)
    if radio.rate == "802.11p":
        return Wave(noise_w_per_hz)
    if radio.rate == "shannon":
        return Shannon(noise_w_per_hz)
    min_snr = 10 ** (radio.min_snr_db / 10)
    return Shannon(noise_w_per_hz, min_snr, radio.attenuation, radio.max_bits_per_hz)
