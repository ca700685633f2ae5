"""FedHeRM's world in plain loops, one vehicle at a time, to check the arrays against."""

import math
from dataclasses import dataclass

from sojourn.radio import edge
from sojourn.radio.channel import NOISE_W_PER_HZ


@dataclass
class Car:
    unit: int
    seat: int
    gains: list
    ages: list  # of its tasks in slots, the oldest first
    bits: float
    cycles_per_bit: float
    cpu_hz: float
    battery: float
    channel: int | None = None
    sent_w: float = 0.0
    offload: float = 0.0
    rate_bps: float = 0.0
    speed_bps: float = 0.0

    @property
    def received_w(self):
        return self.sent_w * self.gains[self.unit]


class Reference:
    """Draws the same random numbers as an EdgeNetwork of one world."""

    def __init__(self, world, coverage, slots, random):
        self.world, self.coverage, self.random = world, coverage, random
        self.slot = int(random.integers(len(coverage) - slots, size=1)[0])
        self.units, self.seats = coverage.origin.shape[1:]
        self.cars, self.noise_rise = [], [1.0] * self.units
        self._arrive()

    def observe(self):
        world, seen = self.world, {}
        for car in self.cars:
            snr = car.gains[car.unit] * edge.VEHICLE_W / (NOISE_W_PER_HZ * world.width_hz)
            seen[car.unit, car.seat] = [
                *(1, car.is_new, len(car.ages), max(car.ages, default=0) * edge.SLOT_S),
                *(car.bits, car.bits * car.cycles_per_bit, _pace_hz(car), car.battery, snr),
                *(
                    self.noise_rise[car.unit],
                    world.unit_hz[car.unit],
                    world.width_hz,
                    world.channels,
                    car.leak * edge.VEHICLE_W / (NOISE_W_PER_HZ * world.width_hz),
                ),
            ]
        return seen

    def step(self, actions):
        """`actions[unit][seat]` is a sub-channel, a power and a ratio. Returns the rewards."""
        for car in self.cars:
            channel, power, offload = actions[car.unit][car.seat]
            car.channel, car.sent_w, car.offload, car.rate_bps = None, 0.0, 0.0, 0.0
            if car.ages and channel >= 0 and power > 0 and offload > 0:
                car.channel = min(int(channel), self.world.channels - 1)
                car.sent_w, car.offload = min(power, 1) * edge.VEHICLE_W, min(offload, 1)
        groups = {
            (unit, channel): self._group(unit, channel)
            for unit in range(self.units)
            for channel in range(self.world.channels)
        }
        self.noise_rise = [0.0] * self.units
        for (unit, channel), group in groups.items():
            self._decode(unit, channel, group)
        rewards = [self._serve([c for c in self.cars if c.unit == u], u) for u in range(self.units)]
        self.slot += 1
        self._arrive()
        return rewards

    def _group(self, unit, channel):
        group = [car for car in self.cars if car.unit == unit and car.channel == channel]
        group.sort(key=lambda car: -car.received_w)
        for car in group[self.world.receiver.group_size :]:
            car.channel, car.sent_w, car.offload = None, 0.0, 0.0
        return group[: self.world.receiver.group_size]

    def _decode(self, unit, channel, group):
        world, thermal_w = self.world, NOISE_W_PER_HZ * self.world.width_hz
        noise_w = thermal_w
        for car in self.cars:
            if car.channel == channel and car.unit != unit:
                noise_w += car.sent_w * car.gains[unit]
        self.noise_rise[unit] += noise_w / thermal_w / world.channels
        for rank, car in enumerate(group):
            sinr = car.received_w / (noise_w + sum(c.received_w for c in group[rank + 1 :]))
            decoded = sinr >= world.receiver.min_sinr
            car.rate_bps = world.width_hz * math.log2(1 + sinr) if decoded else 0.0
            noise_w += car.received_w * (world.receiver.residual if decoded else 1)

    def _serve(self, cars, unit):
        weights, slot_s, total, speeds = self.world.weights, edge.SLOT_S, 0.0, []
        cycles = sum(c.offload * c.bits * c.cycles_per_bit for c in cars if c.rate_bps)
        for car in cars:
            vehicle_j = 0.0
            if car.ages:
                sent, kept = car.offload * car.bits, (1 - car.offload) * car.bits
                local_s = kept * car.cycles_per_bit / _pace_hz(car)
                upload_s = sent / max(car.rate_bps, 1e-3)
                remote_s = upload_s + cycles / self.world.unit_hz[unit] if sent else 0.0
                kept *= slot_s / max(local_s, slot_s)
                sent *= slot_s / max(remote_s, slot_s)
                worked_s = min(max(local_s, remote_s), slot_s)
                vehicle_j = (
                    edge.VEHICLE_CAPACITANCE * _pace_hz(car) ** 2 * kept * car.cycles_per_bit
                )
                vehicle_j += car.sent_w * min(upload_s, slot_s)
                unit_j = edge.UNIT_J_PER_CYCLE * sent * car.cycles_per_bit
                waited = worked_s / slot_s + len(car.ages) - 1
                car.bits -= kept + sent
                if max(local_s, remote_s) <= slot_s:
                    car.ages, car.bits = car.ages[1:], 0.0
                elif car.ages[0] == edge.DEADLINE_SLOTS - 1:
                    car.ages, car.bits = car.ages[1:], 0.0
                    waited += edge.DEADLINE_SLOTS
                total += (
                    weights.throughput * (kept + sent) / edge.USUAL_BITS - weights.latency * waited
                )
                total -= weights.energy * (vehicle_j + unit_j) / edge.USUAL_J
                speeds.append((kept + sent) / worked_s)
            car.ages = [age + 1 for age in car.ages]
            car.battery += (edge.RECHARGE_W * slot_s - vehicle_j) / edge.BATTERY_J
            car.battery = min(max(car.battery, 0), 1)
        jain = sum(speeds) ** 2 / max(len(speeds) * sum(speed**2 for speed in speeds), 1)
        return total / max(len(cars), 1) + weights.fairness * jain

    def _arrive(self):
        world, shape = self.world, (self.units, self.seats)
        draws = self.random.random((5, *shape)).tolist()
        fading = self.random.standard_exponential((*shape, self.units)).tolist()
        before = {car.unit * self.seats + car.seat: car for car in self.cars}
        self.cars = []
        for unit in range(self.units):
            for seat in range(self.seats):
                gains = self.coverage.gain[self.slot, unit, seat].tolist()
                if not gains[0]:
                    continue
                chance, size, dense, cpu, charge = (draw[unit][seat] for draw in draws)
                origin = int(self.coverage.origin[self.slot, unit, seat])
                car = before.get(origin) or Car(
                    0, 0, [], [], 0, 0, _within(edge.CPUS_HZ, cpu), charge
                )
                car.is_new = origin not in before or origin != unit * self.seats + seat
                car.unit, car.seat = unit, seat
                car.gains = [
                    g * c * f
                    for g, c, f in zip(gains, world.clutter, fading[unit][seat], strict=True)
                ]
                car.leak = sum(gains[u] * world.clutter[u] for u in range(self.units) if u != unit)
                if chance < world.arrival[unit]:
                    car.ages.append(0)
                if car.ages and not car.bits:
                    car.bits = world.task_bits[unit] * _within(edge.SIZES, size)
                    car.cycles_per_bit = _within(edge.CYCLES_PER_BIT, dense)
                self.cars.append(car)


def _pace_hz(car):
    return car.cpu_hz if car.battery > 0 else edge.EMPTY_PACE * car.cpu_hz


def _within(limits, share):
    return limits[0] + (limits[1] - limits[0]) * share
