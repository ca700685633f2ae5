"""Varied worlds to train in, so that a policy does not fit one task or one road."""

import math

import numpy as np

from sojourn.config import Config, settings
from sojourn.lab.dry_run import TaskCost
from sojourn.protocol.fleet import UNLIMITED_STEPS
from sojourn.server.factory import LONGEST_S

TRAFFIC_SEEDS = 1000 + np.arange(3)  # few, so that the traffic is cached; none is ever reported


def vary_road(base: Config, random: np.random.Generator) -> dict[str, settings.Scalar]:
    """Vary the given traffic, or else draw a grid or a highway that is not sparse."""
    changes: dict[str, settings.Scalar] = {"seed": int(random.choice(TRAFFIC_SEEDS))}
    if not base.is_given("traffic.source"):
        roads = [("grid", 3.0), ("grid", 7.0), ("grid", 11.0), ("highway", 10.0), ("highway", 20.0)]
        changes["traffic.source"], changes["traffic.density"] = roads[random.integers(len(roads))]
    changes["roadside.radius-m"] = base.roadside.radius_m * random.uniform(0.6, 1.3)
    return changes | {"traffic.tempo": base.traffic.tempo * float(random.choice([1, 1, 1.25]))}


def slowed(base: Config, factor: float) -> dict[str, settings.Scalar]:
    """Return the settings under which every step takes this many times as long."""
    fleet = base.fleet
    return {"fleet.sample-ms": factor * fleet.sample_ms, "fleet.step-ms": factor * fleet.step_ms}


def draw(base: Config, random: np.random.Generator) -> tuple[Config, TaskCost]:
    def around(value: float, factor: float) -> float:
        return value * math.exp(random.uniform(-1, 1) * math.log(factor))

    cohort = max(1, round(around(base.round.vehicles, 1.6)))
    changes = vary_road(base, random) | {
        "round.vehicles": cohort,
        "round.first-vehicles": settings.AUTO,
        "round.deadline": around(base.round.deadline or LONGEST_S, 1.5),
    }
    changes |= slowed(base, around(1, 2))
    config = settings.load(base, changes)
    count, train = config.fleet.size, config.train
    sizes = np.ceil(around(250, 3) * random.gamma(shape := around(3, 3), 1 / shape, count) + 10)
    private = random.random() < 0.3  # then all take as many steps, and budgets run out
    epoch_steps = np.ceil((np.full(count, sizes.mean()) if private else sizes) / train.batch_size)
    full_steps = (train.epochs * epoch_steps).astype(np.int64)
    relative_cost = around(2, 10) * (0.4 if private else 1)  # from a fifth of LeNet to a CNN
    fixed_samples = config.fleet.step_ms / config.fleet.sample_ms
    updates = math.ceil(1.1 * config.rounds * cohort / count)
    return config, TaskCost(
        examples=sizes.astype(np.int64),
        step_samples=sizes / epoch_steps * relative_cost + fixed_samples,
        full_steps=full_steps,
        quality=random.beta(5, 2, count),
        model_bytes=round(around(200_000, 8)),
        lifetime_steps=updates * int(full_steps[0]) if private else UNLIMITED_STEPS,
    )
