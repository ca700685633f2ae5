"""The baselines of the federated radio policy.

They are learners that share nothing or everything, and exhaustive search in a tiny cell.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from sojourn.client.radio import RadioUnits
from sojourn.numerics import stream
from sojourn.radio import edge
from sojourn.radio.edge import Observation, Vehicles, World
from sojourn.radio.episodes import Policy
from sojourn.radio.noma import SILENT, Allocation
from sojourn.tasks.radio.agent import Agent, Experience

MAX_COMBINATIONS = 2_000_000


def independent(units: RadioUnits) -> Iterator[Callable[[], Policy]]:
    """Let each unit learn alone, and yield the maker of their joint policy after each round."""
    cells = [slice(unit, unit + 1) for unit in range(units.scenario.units)]
    for agents in _learners(units, cells):
        yield lambda agents=agents: _side_by_side([agent.policy() for agent in agents])  # type: ignore[misc]


def centralised(units: RadioUnits) -> Iterator[Callable[[], Policy]]:
    """Let one learner have all the cells' experience, and take all their gradient steps."""
    for (agent,) in _learners(units, [slice(None)]):
        yield agent.policy


def _learners(units: RadioUnits, cells: Sequence[slice]) -> Iterator[list[Agent]]:
    agents = [copy.deepcopy(units.agent) for _ in cells]
    replays: list[Experience | None] = [None] * len(cells)
    random = stream(units.config.seed, "rival")
    for number in range(1, units.config.rounds + 1):
        for index, (agent, own) in enumerate(zip(agents, cells, strict=True)):
            torch.default_generator.manual_seed(int(random.integers(2**32)))
            replays[index], _ = units.practise(agent, own, replays[index], number, random)
        yield agents


def _side_by_side(policies: Sequence[Policy]) -> Policy:
    def act(seen: Observation) -> Allocation:
        parts = [policy(seen[:, unit]) for unit, policy in enumerate(policies)]
        return Allocation(*(np.stack(part, axis=1) for part in zip(*parts, strict=True)))

    return act


def best_reward(
    world: World, vehicles: Vehicles, powers: Sequence[float], ratios: Sequence[float]
) -> float:
    """Return the best reward of one slot in a lone cell, over every allocation on a grid."""
    options = np.array([(SILENT, 0, 0), *itertools.product(range(world.channels), powers, ratios)])
    busy = np.flatnonzero(vehicles.queue[0, 0])
    if len(options) ** len(busy) > MAX_COMBINATIONS:
        raise ValueError(f"{len(busy)} vehicles have too many allocations to try them all")
    picks = np.indices([len(options)] * len(busy)).reshape(len(busy), len(options) ** len(busy))
    wanted = np.zeros((picks.shape[1], *vehicles.queue.shape[1:], 3))
    wanted[:, 0, busy] = options[picks.T]
    copies = {name: np.repeat(part, len(wanted), axis=0) for name, part in vars(vehicles).items()}
    allocation = Allocation(*np.moveaxis(wanted, -1, 0))
    return float(edge.serve(world, replace(vehicles, **copies), allocation).reward.max())
