"""The cells, and the channel gain in them: path loss, shadowing and fading (MR-VFL, Eq. 7).

Streets follow the urban micro street canyon of 3GPP TR 38.901 (Tables 7.4.1-1, 7.4.2-1), and the
highway follows TR 37.885 (Tables 6.2-1, 6.2.1-1).

A gain depends only on the seed, the place, the trip and the time, so every strategy meets the
same channel, whichever vehicles it schedules.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sojourn.numerics import Floats, Ints, stream

NOISE_W_PER_HZ = 10 ** ((-174 - 30) / 10)
UNIT_HEIGHT_M, VEHICLE_HEIGHT_M = 10.0, 1.5
MIN_DISTANCE_M = 10.0  # the model is not fitted for less
HIGHWAY_RISE_M = 5.0 - 1.6  # from a car's roof to a unit's antenna
SHADOW_SCALE_M, SIGHT_SCALE_M = 13.0, 50.0
RICE_FACTOR = 10 ** (9 / 10)
WAVES = 16

Flags = NDArray[np.bool_]
# From distances to the loss in dB, or to the losses with a clear and with a blocked line of sight.
PathLoss = Callable[[Floats], Floats | tuple[Floats, Floats]]


@dataclass(frozen=True)
class Cells:
    """Where the roadside units stand, and how far each reaches."""

    centres_m: Floats  # (units, 2)
    radius_m: float

    @classmethod
    def everywhere(cls) -> Self:
        return cls(np.zeros((1, 2)), math.inf)

    def distances_m(self, position_m: Floats) -> Floats:
        """Return the distance from each position (a row) to each unit (a column)."""
        offset = position_m[:, None] - self.centres_m
        return np.asarray(np.hypot(offset[..., 0], offset[..., 1]))

    def covers(self, position_m: Floats) -> Flags:
        return np.asarray((self.distances_m(position_m) <= self.radius_m).any(axis=1))


def watts(power_dbm: Floats | float) -> Floats:
    return np.asarray(10 ** ((power_dbm - 30) / 10))


def umi_path_loss_db(distance_m: Floats, carrier_ghz: float = 5.9) -> tuple[Floats, Floats]:
    """Return the loss with a clear line of sight, and the loss with a blocked one."""
    rise_m = UNIT_HEIGHT_M - VEHICLE_HEIGHT_M
    log_range = np.log10(np.hypot(np.maximum(distance_m, MIN_DISTANCE_M), rise_m))
    log_carrier = math.log10(carrier_ghz)
    breakpoint_m = 4 * (UNIT_HEIGHT_M - 1) * (VEHICLE_HEIGHT_M - 1) * carrier_ghz / 0.3
    # The two slopes cross at the breakpoint, so the larger loss is the one that applies.
    far = 40 * log_range - 9.5 * math.log10(breakpoint_m**2 + rise_m**2)
    clear = 32.4 + 20 * log_carrier + np.maximum(21 * log_range, far)
    return clear, np.maximum(clear, 22.4 + 35.3 * log_range + 21.3 * log_carrier)


def highway_path_loss_db(distance_m: Floats, carrier_ghz: float = 5.9) -> tuple[Floats, Floats]:
    """Return the loss with a clear line of sight, and the median loss with a vehicle in the way.

    The blockage is that of a link with one antenna above the blocker.
    """
    log_range = np.log10(np.hypot(distance_m, HIGHWAY_RISE_M))
    clear = 32.4 + 20 * log_range + 20 * math.log10(carrier_ghz)
    return clear, clear + 5 + np.maximum(0, 15 * log_range - 41)


def paper_path_loss_db(distance_m: Floats) -> Floats:
    """Return the loss of MR-VFL's Table I, which is 40 dB at one metre with an exponent of 4."""
    return np.asarray(40 + 40 * np.log10(distance_m))


def sight_probability(distance_m: Floats) -> Floats:
    near = 18 / np.maximum(distance_m, 18)
    return near + np.exp(-distance_m / 36) * (1 - near)


def highway_sight_probability(distance_m: Floats) -> Floats:
    near = 2.1013e-6 * distance_m**2 - 0.002 * distance_m + 1.0193
    return np.clip(np.where(distance_m <= 475, near, 0.54 - 0.001 * (distance_m - 475)), 0, 1)


@dataclass(frozen=True)
class Surroundings:
    """How often a line of sight is clear, and the standard deviations of the losses."""

    sight_probability: Callable[[Floats], Floats]
    clear_shadow_db: float
    blocked_shadow_db: float
    blockage_db: float = 0.0  # of what a vehicle in the way adds to the clear loss


STREETS = Surroundings(sight_probability, 4.0, 7.82)
HIGHWAY = Surroundings(highway_sight_probability, 3.0, 3.0, blockage_db=4.0)


def uniforms(seed: int, trips: Ints, tick: int, count: int) -> Floats:
    """Return `count` numbers in (0, 1) for each trip, by hashing the arguments with SplitMix64."""
    salt = np.uint64((seed * 0xD1342543DE82EF95 + tick * 0xA0761D6478BD642F) % 2**64)
    mixed = (trips.astype(np.uint64)[:, None] ^ salt) + np.arange(
        1, count + 1, dtype=np.uint64
    ) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(12)) + 0.5) / 2**52)


@dataclass(frozen=True)
class Channel:
    """The gain between vehicles and units. `radio.factory` makes one from the settings."""

    cells: Cells
    seed: int
    path_loss_db: PathLoss = umi_path_loss_db
    shadowing: bool = True
    fading: bool = True
    # A plug-in may bring these in place of ours. They get positions and uniform draws.
    shadowing_db: Callable[[Floats, Floats], Floats] | None = None
    fading_gain: Callable[[Floats], Floats] | None = None
    surroundings: Surroundings = STREETS

    def gains(self, position_m: Floats, trips: Ints, tick: int) -> Floats:
        """Return the power gain of each vehicle (a row) at each unit in one fading block."""
        gain, in_sight = self.mean_gains(position_m)
        if not self.fading:
            return gain
        draws = uniforms(self.seed, trips, tick, 2 * gain.shape[1])
        if self.fading_gain:
            return gain * self.fading_gain(draws[:, ::2])
        scatter = np.sqrt(-np.log(draws[:, ::2])) * np.exp(2j * np.pi * draws[:, 1::2])
        rice = RICE_FACTOR * in_sight
        return np.asarray(gain * np.abs(np.sqrt(rice) + scatter) ** 2 / (rice + 1))

    def mean_gains(self, position_m: Floats) -> tuple[Floats, Flags]:
        """Return the gains with fading averaged out, and whether each line of sight is clear."""
        distance_m = self.cells.distances_m(position_m)
        clear_db, loss_db = self._losses_db(distance_m)
        in_sight = np.zeros(distance_m.shape, bool)
        if self.shadowing and self.shadowing_db:
            loss_db = loss_db + self.shadowing_db(position_m, self.cells.centres_m)
        elif self.shadowing:
            around, (shadow, blockage, sight) = self.surroundings, self._terrain(position_m)
            in_sight = sight < around.sight_probability(distance_m)
            if around.blockage_db:
                loss_db = np.maximum(loss_db + around.blockage_db * blockage, clear_db)
            loss_db = np.where(
                in_sight,
                clear_db + around.clear_shadow_db * shadow,
                loss_db + around.blocked_shadow_db * shadow,
            )
        return 10 ** (-loss_db / 10), in_sight

    def planning_gain(self, distance_m: float) -> float:
        """Return the median gain at this distance with the line of sight blocked."""
        return float(10 ** (-self._losses_db(np.array([[distance_m]]))[1][0, 0] / 10))

    def _losses_db(self, distance_m: Floats) -> tuple[Floats, Floats]:
        loss_db = self.path_loss_db(np.maximum(distance_m, 1.0))  # a logarithm needs more than 0
        return loss_db if isinstance(loss_db, tuple) else (loss_db, loss_db)

    def _terrain(self, position_m: Floats) -> tuple[Floats, Floats, Floats]:
        """Return two normal random fields and a uniform one for each unit, as sums of waves."""
        wave_vectors, phases = self._waves
        angles = (position_m @ wave_vectors + phases).reshape(len(position_m), -1, 2, WAVES)
        shadow, blockage = (
            wave(angles[:, :, 0]).sum(axis=-1) * math.sqrt(2 / WAVES) for wave in (np.cos, np.sin)
        )
        sight = np.angle(np.exp(1j * angles[:, :, 1]).sum(axis=-1)) / (2 * np.pi) + 0.5
        return shadow, blockage, sight

    @cached_property
    def _waves(self) -> tuple[Floats, Floats]:
        random = stream(self.seed, "terrain")
        shape = (len(self.cells.centres_m), 2, WAVES)
        # Wave vectors of this spread make the correlation fall to 1/e at the scale.
        spread = math.sqrt(2) / np.array([[SHADOW_SCALE_M], [SIGHT_SCALE_M]])
        wave_vectors = random.normal(size=(2, *shape)) * spread
        return wave_vectors.reshape(2, -1), random.uniform(0, 2 * np.pi, shape).reshape(-1)
