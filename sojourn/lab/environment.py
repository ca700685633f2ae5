"""Scheduling as a Gymnasium environment, on the simulator's own round loop and timing."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from greenlet import GreenletExit, getcurrent, greenlet
from gymnasium import spaces
from numpy.typing import NDArray

from sojourn.config import Config
from sojourn.errors import RunFailedError
from sojourn.lab.dry_run import DryRun, RoundRecord, TaskCost
from sojourn.scheduler import Offer, Plan
from sojourn.scheduler.objective import round_worth
from sojourn.scheduler.policies import learned
from sojourn.scheduler.policies.networks import FEATURES, PER_VEHICLE

Observation = NDArray[np.float32]
World = Callable[[np.random.Generator], tuple[Config, TaskCost]]


class SchedulingEnv(gymnasium.Env[Observation, dict[str, Any]]):
    """A step answers one offer, and an episode is a run. A round's reward comes when it closes.

    The observation has a row per candidate. The action has the `horizon` and a row of `vehicles`
    for each, as in `Action`; missing rows count as zeros. `info["rounds"]` lists the rounds that
    closed in the step.

    The round loop calls its scheduler, where Gymnasium wants to be the caller. So the loop runs
    in a greenlet, which is suspended at each offer.
    """

    def __init__(self, world: World) -> None:
        self.observation_space = spaces.Sequence(spaces.Box(-9, 9, (FEATURES,)), stack=True)  # type: ignore[assignment]
        row = spaces.Box(np.array([-9, 0, 0, 0], np.float32), np.array([9, 1, 1, 1], np.float32))
        self.action_space = spaces.Dict(
            horizon=spaces.Box(-4, 4, ()), vehicles=spaces.Sequence(row, stack=True)
        )
        self._world = world
        self._loop: greenlet | None = None
        self._closed: list[RoundRecord] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.close()
        self.config, cost = self._world(self.np_random)
        run = DryRun(self.config, cost, self)

        def play() -> None:
            for record in run.rounds():
                self._closed.append(record)

        self._loop = greenlet(play)
        observation = self._resume()
        if self._loop.dead:
            raise RunFailedError("No vehicle in this traffic could ever be scheduled.")
        return observation, {}

    def step(self, action: dict[str, Any]) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        given = action["vehicles"][: len(self.rows)]
        outputs = np.zeros((len(self.rows), PER_VEHICLE))
        outputs[: len(given)] = given
        plan = learned.to_plan(
            self.offer, self.rows, learned.Action(float(action["horizon"]), outputs)
        )
        observation, closed = self._resume(plan), self._closed
        reward = sum(float(round_worth(r.effective_steps, r.round_s)) for r in closed)
        return observation, reward, not self._loop, False, {"rounds": closed}

    def close(self) -> None:
        if self._loop:
            self._loop.parent = getcurrent()
            self._loop.throw(GreenletExit)

    def schedule(self, offer: Offer) -> Plan:
        """Suspend the round loop, which calls this, until `step` brings an action."""
        rows = learned.candidates(offer)
        if not len(rows):
            return Plan(rows, offer.window_s())
        self.offer, self.rows = offer, rows
        plan: Plan = getcurrent().parent.switch()
        return plan

    def _resume(self, *plan: Plan) -> Observation:
        assert self._loop is not None, "call reset first"
        self._closed, self._loop.parent = [], getcurrent()
        self._loop.switch(*plan)
        return (
            learned.features(self.offer, self.rows)
            if self._loop
            else np.zeros((1, FEATURES), np.float32)
        )
