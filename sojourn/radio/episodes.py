"""Playing a policy in FedHeRM's world, and scoring it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sojourn.numerics import Floats
from sojourn.radio.edge import SLOT_S, Coverage, EdgeNetwork, Observation, Service, World
from sojourn.radio.noma import Allocation

EPISODE_SLOTS = 25
TEST_WORLDS = 16
METRICS = ("reward", "throughput_mbps", "latency_ms", "energy_mj", "fairness", "missed")

Policy = Callable[[Observation], Allocation]  # it may remember; make a new one for each episode


class Played(NamedTuple):
    """Episodes, as (worlds, units, slots, ...). One more slot is seen than is acted in."""

    seen: Observation
    allocation: Allocation
    service: Service

    def metrics(self) -> dict[str, float]:
        service, (worlds, _, slots) = self.service, self.service.reward.shape
        finished, missed = service.finished.sum(), service.missed.sum()
        fairness = service.fairness[np.isfinite(service.fairness)]
        values = (
            service.reward.mean(),
            service.done_bits.sum() / (worlds * slots * SLOT_S) / 1e6,
            1e3 * service.latency_s.sum() / max(finished + missed, 1),
            1e3 * (service.vehicle_j + service.unit_j).sum() / max(finished, 1),
            fairness.mean() if len(fairness) else 1.0,
            missed / max(finished + missed, 1),
        )
        return dict(zip(METRICS, map(float, values), strict=True))


@dataclass(frozen=True)
class Scenario:
    """One road: traffic to train on, and later traffic to decide and to test on."""

    world: World
    train: Coverage
    validation: Coverage
    test: Coverage

    @property
    def units(self) -> int:
        return len(self.world.unit_hz)

    def play(
        self, policy: Policy, coverage: Coverage, worlds: int, random: np.random.Generator
    ) -> Played:
        network = EdgeNetwork(self.world, coverage, worlds, EPISODE_SLOTS, random)
        seen, allocations, services = [network.observe()], [], []
        for _ in range(EPISODE_SLOTS):
            allocations.append(policy(seen[-1]))
            services.append(network.step(allocations[-1]))
            seen.append(network.observe())
        allocation, service = (
            [np.stack(part, axis=2) for part in zip(*each, strict=True)]
            for each in (allocations, services)
        )
        return Played(np.stack(seen, axis=2), Allocation(*allocation), Service(*service))

    def score(self, policy: Policy, coverage: Coverage) -> dict[str, float]:
        """Return a policy's metrics. Every policy meets the very same episodes."""
        return self.play(policy, coverage, TEST_WORLDS, np.random.default_rng(0)).metrics()


def columns_of(seen: Observation) -> Floats:
    """Return the observation with its columns first, so that `Seen` indexes them."""
    return np.moveaxis(seen, -1, 0).astype(np.float64)
