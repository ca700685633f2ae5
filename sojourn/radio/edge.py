"""FedHeRM's world: vehicles with tasks, which they share with roadside units over NOMA.

Many copies of the world are stepped at once, so arrays are (worlds, units, seats). A vehicle
keeps its seat while it stays in a cell, and takes its queue and battery along when it moves on.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sojourn.numerics import Floats, Ints
from sojourn.radio import noma
from sojourn.radio.channel import NOISE_W_PER_HZ, Flags
from sojourn.radio.noma import Allocation

SLOT_S = 0.1  # between decisions, and between reports of the channel
DEADLINE_SLOTS = 3
VEHICLE_W = 0.2
VEHICLE_CAPACITANCE = 1e-27  # κ of κ·f²·cycles
UNIT_J_PER_CYCLE = 2e-10
BATTERY_J, RECHARGE_W = 5.0, 0.3  # the budget for this work, not the traction battery
EMPTY_PACE = 0.5  # of its processor, while the battery is empty
# What counts as 1 in the reward; also the usual task's size.
USUAL_BITS, USUAL_J = 3e5, 0.1
SIZES, CYCLES_PER_BIT, CPUS_HZ = (0.3, 1.7), (150.0, 450.0), (0.6e9, 1.6e9)

# At most one task arrives in a slot, so a queue is a set of ages: bit i means i slots old.
_QUEUES = range(2**DEADLINE_SLOTS)
_LENGTH = np.array([queue.bit_count() for queue in _QUEUES])
_OLDEST = np.array([max(queue.bit_length() - 1, 0) for queue in _QUEUES])


class Seen(IntEnum):
    """The columns of an observation. A unit sees its own cell, and nothing of the others."""

    PRESENT = 0
    NEW = 1  # in this seat
    TASKS = 2
    AGE_S = 3  # of its oldest task, which is the one that is worked on
    BITS = 4  # left of that task
    CYCLES = 5
    CPU_HZ = 6
    BATTERY = 7
    SNR = 8  # at full power on one sub-channel
    NOISE_RISE = 9  # noise and interference over noise, as last measured
    UNIT_HZ = 10
    WIDTH_HZ = 11
    CHANNELS = 12
    LEAK = 13  # the SNR at all other units together, as a vehicle reports it for handover


Observation = NDArray[np.float32]  # ends in (seats, Seen); an empty seat is all zeros


@dataclass(frozen=True)
class Coverage:
    """A stretch of traffic as the units see it, slot by slot."""

    gain: NDArray[np.float32]  # (slots, units, seats, units), before fading; 0 for an empty seat
    origin: Ints  # (slots, units, seats): unit × seats + seat a slot before, or -1 if it is new

    def __len__(self) -> int:
        return len(self.gain)

    def between(self, start: int, stop: int) -> "Coverage":
        return Coverage(self.gain[start:stop], self.origin[start:stop])


class Weights(NamedTuple):
    throughput: float = 1.0
    latency: float = 1.0
    energy: float = 1.0
    fairness: float = 0.5


@dataclass(frozen=True)
class World:
    """The constants of the world. Those that differ between cells have an entry for each unit."""

    unit_hz: Floats
    arrival: Floats  # a vehicle's chance of a new task in a slot
    task_bits: Floats
    clutter: Floats  # multiplies the gain
    channels: int = 5
    width_hz: float = 2e6
    weights: Weights = field(default_factory=Weights)
    receiver: noma.Receiver = field(default_factory=noma.Receiver)

    @staticmethod
    def draw_cells(
        units: int, spread: float, random: np.random.Generator
    ) -> tuple[Floats, Floats, Floats, Floats]:
        """Draw the first four fields. Each spans e^−spread to e^spread times its usual value."""
        levels = np.linspace(-spread, spread, units) if units > 1 else np.zeros(1)
        cpu, arrival, size, clutter = (np.exp(random.permutation(levels)) for _ in range(4))
        return 20e9 * cpu, np.minimum(0.5 * arrival, 1), USUAL_BITS * size**0.5, clutter**3


@dataclass
class Vehicles:
    gain: Floats  # (worlds, units, seats, units)
    present: Flags
    queue: Ints
    bits: Floats
    cycles_per_bit: Floats
    cpu_hz: Floats
    battery: Floats  # from 0 to 1

    @property
    def own_gain(self) -> Floats:
        return np.einsum("wusu->wus", self.gain)  # type: ignore[no-any-return]

    @property
    def pace_hz(self) -> Floats:
        return np.where(self.battery > 0, self.cpu_hz, EMPTY_PACE * self.cpu_hz)


class Service(NamedTuple):
    """What one slot did, for each seat."""

    rate_bps: Floats
    done_bits: Floats
    vehicle_j: Floats
    unit_j: Floats
    finished: Flags
    missed: Flags
    latency_s: Floats  # of a task that has ended; a missed one counts as its deadline
    credit: Floats  # the vehicle's part in its cell's reward, times the vehicles there
    reward: Floats  # this and the rest are per unit
    fairness: Floats  # NaN where nobody has a task
    noise_rise: Floats


def serve(world: World, vehicles: Vehicles, wanted: Allocation) -> Service:
    """Return one slot's work on each vehicle's oldest task, without changing the vehicles."""
    busy, bits, weights = vehicles.queue > 0, vehicles.bits, world.weights
    channel, power, offload = noma.project(wanted, busy, world.channels)
    sent_w = power * VEHICLE_W
    received_w = sent_w * vehicles.own_gain
    heard = noma.groups(channel, received_w, world.channels, world.receiver.group_size)
    noise_w = noma.noise_and_interference_w(
        heard, sent_w, vehicles.gain, world.channels, world.width_hz
    )
    rate_bps = noma.group_rates_bps(heard, received_w, noise_w, world.width_hz, world.receiver)
    admitted = np.zeros(bits.shape)
    admitted.ravel()[heard.seat] = 1  # one too many for its group computes locally
    sent_bits = offload * admitted * bits
    kept_bits, pace_hz, density = bits - sent_bits, vehicles.pace_hz, vehicles.cycles_per_bit

    local_s = kept_bits * density / pace_hz
    upload_s = sent_bits / np.maximum(rate_bps, 1e-3)
    # The unit's processor is shared in proportion to what it is given.
    edge_s = (sent_bits * density * (rate_bps > 0)).sum(axis=-1) / world.unit_hz
    remote_s = upload_s + edge_s[..., None] * admitted
    needed_s = np.maximum(local_s, remote_s)
    local_bits = kept_bits * (SLOT_S / np.maximum(local_s, SLOT_S))
    remote_bits = sent_bits * (SLOT_S / np.maximum(remote_s, SLOT_S))
    done_bits, worked_s = local_bits + remote_bits, np.minimum(needed_s, SLOT_S)
    vehicle_j = VEHICLE_CAPACITANCE * pace_hz**2 * local_bits * density
    vehicle_j += sent_w * np.minimum(upload_s, SLOT_S)
    unit_j = UNIT_J_PER_CYCLE * remote_bits * density

    age = _OLDEST[vehicles.queue]
    finished = busy & (needed_s <= SLOT_S)
    missed = busy & ~finished & (age == DEADLINE_SLOTS - 1)
    # Little's law: latency is paid as it passes. A missed task pays its deadline once more.
    waited_slots = worked_s / SLOT_S + _LENGTH[vehicles.queue] - busy + DEADLINE_SLOTS * missed
    credit = (
        weights.throughput / USUAL_BITS * done_bits
        - weights.latency * waited_slots
        - weights.energy / USUAL_J * (vehicle_j + unit_j)
    )
    fairness, without_each = _jain(done_bits / np.maximum(worked_s, 1e-12), busy)
    count, anyone = np.maximum(vehicles.present.sum(axis=-1), 1), busy.any(axis=-1)
    reward = credit.sum(axis=-1) / count + weights.fairness * fairness
    credit += weights.fairness * busy * count[..., None] * (fairness[..., None] - without_each)
    return Service(
        *(rate_bps, done_bits, vehicle_j, unit_j, finished, missed),
        latency_s=(finished | missed) * (age * SLOT_S + worked_s),
        credit=credit,
        reward=reward,
        fairness=np.where(anyone, fairness, np.nan),
        noise_rise=noise_w.mean(axis=-1) / (NOISE_W_PER_HZ * world.width_hz),
    )


def _jain(speed_bps: Floats, busy: Flags) -> tuple[Floats, Floats]:
    """Return Jain's index over the busy vehicles, and as it would be without each of them."""
    squares = speed_bps**2
    total, norm, count = (x.sum(axis=-1, keepdims=True) for x in (speed_bps, squares, busy))
    whole = total**2 / np.maximum(count * norm, 1)
    others = (total - speed_bps) ** 2 / np.maximum((count - 1) * (norm - squares), 1)
    return whole[..., 0], np.where(count > 1, np.minimum(others, 1), 1.0)


class EdgeNetwork:
    """An episode in each of several worlds, which start at random times of the traffic."""

    def __init__(
        self, world: World, coverage: Coverage, worlds: int, slots: int, random: np.random.Generator
    ) -> None:
        self.world, self._coverage, self._random = world, coverage, random
        self._slot = random.integers(len(coverage) - slots, size=worlds)
        shape = (worlds, *coverage.origin.shape[1:])
        self._noise_rise = np.ones(shape[:2])
        self._seats = np.arange(np.prod(shape[1:])).reshape(shape[1:])
        self._arrive(np.full(shape, -1), np.zeros((5, *shape)))

    def observe(self) -> Observation:
        world, vehicles = self.world, self.vehicles
        per_noise = VEHICLE_W / (NOISE_W_PER_HZ * world.width_hz)
        columns = (
            *(1, self._new, _LENGTH[vehicles.queue], _OLDEST[vehicles.queue] * SLOT_S),
            *(vehicles.bits, vehicles.bits * vehicles.cycles_per_bit),
            *(vehicles.pace_hz, vehicles.battery, vehicles.own_gain * per_noise),
            *(self._noise_rise[..., None], world.unit_hz[:, None], world.width_hz, world.channels),
            (self._mean_gain.sum(axis=-1) - np.einsum("wusu->wus", self._mean_gain)) * per_noise,
        )
        seen = np.empty((len(Seen), *vehicles.bits.shape), np.float32)
        for column, values in zip(seen, columns, strict=True):
            column[...] = values
        seen *= vehicles.present
        return np.moveaxis(seen, 0, -1)

    def step(self, allocation: Allocation) -> Service:
        vehicles = self.vehicles
        service = serve(self.world, vehicles, allocation)
        ended = service.finished | service.missed
        queue = 2 * (vehicles.queue - ended * (1 << _OLDEST[vehicles.queue]))
        bits = (vehicles.bits - service.done_bits) * ~ended
        battery = vehicles.battery + (RECHARGE_W * SLOT_S - service.vehicle_j) / BATTERY_J
        self._slot, self._noise_rise = self._slot + 1, service.noise_rise
        carried = [queue, bits, vehicles.cycles_per_bit, vehicles.cpu_hz, battery.clip(0, 1)]
        self._arrive(self._coverage.origin[self._slot], np.array(carried))
        return service

    def _arrive(self, origin: Ints, carried: Floats) -> None:
        """Move vehicles to their seats in this slot, and draw the channel and the new tasks."""
        world, known = self.world, origin >= 0
        rows = origin + self._seats.size * np.arange(len(origin))[:, None, None]
        queue, bits, density, cpu_hz, battery = carried.reshape(5, -1)[:, rows] * known
        gain = self._mean_gain = self._coverage.gain[self._slot] * world.clutter
        present = gain[..., 0] > 0
        chance, size, dense, cpu, charge = self._random.random((5, *origin.shape))
        queue = queue.astype(np.int64) + (present & (chance < world.arrival[:, None]))
        begins = (queue > 0) & (bits == 0)  # a task's size is drawn when work on it begins
        self._new = origin != self._seats
        self.vehicles = Vehicles(
            gain=gain * self._random.standard_exponential(gain.shape),  # Rayleigh
            present=present,
            queue=queue,
            bits=np.where(begins, world.task_bits[:, None] * _within(SIZES, size), bits),
            cycles_per_bit=np.where(begins, _within(CYCLES_PER_BIT, dense), density),
            cpu_hz=np.where(known, cpu_hz, _within(CPUS_HZ, cpu)),
            battery=np.where(known, battery, charge),
        )


def _within(limits: tuple[float, float], share: Floats) -> Floats:
    return limits[0] + (limits[1] - limits[0]) * share
