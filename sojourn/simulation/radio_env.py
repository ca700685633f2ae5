"""FedHeRM's world as a PettingZoo environment, with an agent for each roadside unit."""

from typing import Any, ClassVar, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pettingzoo import ParallelEnv

from sojourn.config import settings
from sojourn.config.recipes import RADIO_TASK
from sojourn.radio.edge import EdgeNetwork, Observation, Seen
from sojourn.radio.episodes import EPISODE_SLOTS
from sojourn.radio.noma import SILENT, Allocation
from sojourn.simulation.radio_scenario import load_scenario

Infos = dict[str, dict[str, Any]]


class RadioEnv(ParallelEnv):  # type: ignore[misc]
    """Each RSU allocates sub-channels, power and offloading among the vehicles in its cell.

    A cell has a fixed number of seats, each of which is empty or holds a vehicle. An observation
    has a row for each seat, and the columns of `Seen`. An action has a row for each seat too: its
    sub-channel (rounded down; below 0 is none), its share of full power, and the share of its
    task to offload. An infeasible action is projected onto a feasible one.
    """

    metadata: ClassVar[dict[str, Any]] = {"name": "sojourn_radio_v0", "render_modes": []}
    render_mode = None

    def __init__(
        self,
        config: settings.Settings = None,
        traffic: Literal["train", "validation", "test"] = "train",
    ) -> None:
        self.scenario = load_scenario(settings.load(config, {"task.name": RADIO_TASK}))
        self._coverage, self._random = getattr(self.scenario, traffic), np.random.default_rng()
        self.possible_agents = [f"unit_{index}" for index in range(self.scenario.units)]
        self.agents: list[str] = []
        seats = self._coverage.origin.shape[-1]
        limits = [[SILENT, 0, 0], [self.scenario.world.channels, 1, 1]]
        low, high = (np.tile(np.array(limit, np.float32), (seats, 1)) for limit in limits)
        self.action_spaces = {agent: spaces.Box(low, high) for agent in self.possible_agents}
        self.observation_spaces = {
            agent: spaces.Box(0, np.inf, (seats, len(Seen))) for agent in self.possible_agents
        }

    def action_space(self, agent: str) -> spaces.Box:
        return self.action_spaces[agent]

    def observation_space(self, agent: str) -> spaces.Box:
        return self.observation_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Observation], Infos]:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        world = self.scenario.world
        self.network = EdgeNetwork(world, self._coverage, 1, EPISODE_SLOTS, self._random)
        self.agents, self._slots_left = list(self.possible_agents), EPISODE_SLOTS
        return self._by_agent(self.network.observe()[0]), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, NDArray[Any]]) -> tuple[dict[str, Any], ...]:
        if not self.agents:
            raise RuntimeError("The episode is over, or has not begun: call reset().")
        wanted = np.array([[actions[agent] for agent in self.agents]], float)
        service = self.network.step(Allocation(*np.moveaxis(wanted, -1, 0)))
        self._slots_left -= 1
        infos = self._by_agent([{"credit": credit} for credit in service.credit[0]])
        if over := not self._slots_left:
            self.agents = []
        return (
            self._by_agent(self.network.observe()[0]),
            self._by_agent(service.reward[0].tolist()),
            dict.fromkeys(infos, False),
            dict.fromkeys(infos, over),
            infos,
        )

    def _by_agent(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.possible_agents, values, strict=True))
