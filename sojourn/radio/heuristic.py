"""The allocations that learn nothing: FedHeRM's heuristic, made strong, and chance."""

from dataclasses import dataclass, field

import numpy as np

from sojourn.numerics import Floats
from sojourn.radio import edge, noma
from sojourn.radio.channel import Flags
from sojourn.radio.edge import SLOT_S, Observation, Seen
from sojourn.radio.episodes import Policy, columns_of
from sojourn.radio.noma import Allocation

RESPONSES = 4


@dataclass(frozen=True)
class Heuristic:
    """Channel-sorted groups, fractional power control, and best-response offloading.

    The defaults are the best that `experiments/radio.py tune` found.
    """

    target_db: float = 12.2  # a vehicle with this SNR or less sends at full power
    compensation: float = 0.59  # the share of each further dB that it gives back
    toll: float = 0.31  # what offloading must save a vehicle, since it costs the others
    caution: float = 0.64  # rates are expected to be this share of the estimate
    crowding: float = 1.77  # at most this many vehicles a sub-channel, on average
    leak_toll: float = 0.53  # added for each tenfold of interference that it would cause elsewhere
    weights: edge.Weights = field(default_factory=edge.Weights)

    def __call__(self, observation: Observation) -> Allocation:
        seen = columns_of(observation)
        snr, busy = np.maximum(seen[Seen.SNR], 1e-12), seen[Seen.TASKS] > 0
        power = np.minimum((10 ** (self.target_db / 10) / snr) ** self.compensation, 1)
        received = snr * power / np.maximum(seen[Seen.NOISE_RISE], 1)
        channels = max(int(seen[Seen.CHANNELS].max()), 1)
        # Everyone starts out offloading. In each response, some of those who gain least drop out.
        sending, offload = busy, 0.5 * busy
        cap = np.minimum(busy.sum(axis=-1, keepdims=True), round(self.crowding * channels))
        for left in reversed(range(RESPONSES)):
            offload, saving = self._respond(seen, received, power, sending, offload, channels)
            saving -= self.leak_toll * np.log10(1 + seen[Seen.LEAK] * power)
            rank = np.argsort(np.argsort(np.where(sending, -saving, np.inf), axis=-1), axis=-1)
            count = sending.sum(axis=-1, keepdims=True)
            gaining = np.minimum((sending & (saving > self.toll)).sum(axis=-1, keepdims=True), cap)
            sending = sending & (rank < gaining + (count - gaining) * left // (left + 1))
        offload, _ = self._respond(seen, received, power, sending, offload, channels)
        return Allocation(noma.deal(received, sending, channels), power, offload * sending)

    def _respond(
        self,
        seen: Floats,
        received: Floats,
        power: Floats,
        sending: Flags,
        offload: Floats,
        channels: int,
    ) -> tuple[Floats, Floats]:
        """Return each vehicle's best ratio while the others keep theirs, and its saving."""
        bits, cycles, cpu_hz = seen[Seen.BITS], seen[Seen.CYCLES], np.maximum(seen[Seen.CPU_HZ], 1)
        receiver = noma.Receiver(group_size=4, min_sinr=0)
        heard = noma.groups(noma.deal(received, sending, channels), received, channels, 4)
        noise = np.ones((*bits.shape[:-1], channels))
        rate_bps = noma.group_rates_bps(heard, received, noise, seen[Seen.WIDTH_HZ], receiver)
        unit_hz, given = np.maximum(seen[Seen.UNIT_HZ], 1), offload * sending * cycles
        others_s = (given.sum(axis=-1, keepdims=True) - given) / unit_hz
        upload_s = bits / np.maximum(self.caution * rate_bps, 1)
        local_s, remote_s = cycles / cpu_hz, upload_s + cycles / unit_hz
        # The cost is piecewise linear, so its least lies where both parts end together,
        # where the sent part just fits the slot, or at an end.
        together = (local_s - others_s) / np.maximum(local_s + remote_s, 1e-12)
        fitting = (SLOT_S - others_s) / np.maximum(remote_s, 1e-12)
        ratio = np.clip([0 * bits, together, fitting, 0 * bits + 1], 0, 1)
        needed_s = np.maximum((1 - ratio) * local_s, (ratio > 0) * (others_s + ratio * remote_s))
        energy_j = (1 - ratio) * edge.VEHICLE_CAPACITANCE * cpu_hz**2 * cycles + ratio * (
            power * edge.VEHICLE_W * upload_s + edge.UNIT_J_PER_CYCLE * cycles
        )
        cost = (
            self.weights.latency * needed_s / SLOT_S + self.weights.energy * energy_j / edge.USUAL_J
        )
        best = np.take_along_axis(ratio, cost.argmin(axis=0)[None], axis=0)[0]
        return best, cost[0] - cost.min(axis=0)


def at_random(random: np.random.Generator) -> Policy:
    def policy(seen: Observation) -> Allocation:
        channel, power, offload = random.random((3, *seen.shape[:-1]))
        return Allocation((channel * seen[..., Seen.CHANNELS]).astype(np.int64), power, offload)

    return policy
