"""Training the scheduler (MR-VFL, Algorithm 2).

First the actor imitates the planner, on the offers that its own decisions lead to (DAgger).
Then it improves by advantage-weighted regression, an off-policy actor-critic loss that suits
replay. Lagrange multipliers put a price on lost work and on unfairness.
"""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sojourn.config import Config
from sojourn.lab import evaluation, worlds
from sojourn.lab.dry_run import RoundRecord
from sojourn.lab.environment import SchedulingEnv
from sojourn.lab.replay import Decision, Replay, outputs
from sojourn.numerics import stream
from sojourn.scheduler.objective import round_worth
from sojourn.scheduler.policies.learned import Action, Learned
from sojourn.scheduler.policies.networks import Network, Shape
from sojourn.scheduler.policies.planner import Planner


@dataclass(frozen=True)
class Recipe:
    actor: Shape
    critic: Shape
    imitation_episodes: int = 70
    practice_episodes: int = 50
    updates: int = 25  # after each episode
    batch: int = 32
    actor_rate: float = 2e-3  # while imitating; practice takes a tenth
    critic_rate: float = 1e-3
    discount: float = 0.92  # per round
    horizon_noise: float = 0.25  # of exploration, in the horizon's logarithm
    vehicle_noise: float = 0.1
    max_lost: float = 0.03  # the share of the scheduled vehicles that may fail to deliver
    min_jain: float = 0.93  # of Jain's index at the end of a run
    dual_rate: float = 0.5
    trial_worlds: int = 6  # on which checkpoints are compared
    trial_every: int = 10  # episodes


class Trainer:
    def __init__(self, base: Config, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self._random = recipe, stream(base.seed, "policy training")
        torch.manual_seed(base.seed)
        self.actor = Network(recipe.actor).to(device)
        self.best, self._best_score = copy.deepcopy(self.actor), -np.inf
        self._critic = Network(recipe.critic, per_vehicle=0).to(device)
        self._actor_optimizer = torch.optim.Adam(self.actor.parameters(), fused=True)
        self._critic_optimizer = torch.optim.Adam(
            self._critic.parameters(), recipe.critic_rate, fused=True
        )
        self._prices = np.array([2.0, 0.05])  # of the lost share, and of unfairness
        self._lessons, self._replay = Replay(self._random), Replay(self._random)
        self._env = SchedulingEnv(partial(worlds.draw, base))
        self._trials = [worlds.draw(base, self._random) for _ in range(recipe.trial_worlds)]

    def episodes(self) -> Iterator[dict[str, Any]]:
        """Train, and yield a row of the learning curve after each episode."""
        recipe = self.recipe
        total = recipe.imitation_episodes + recipe.practice_episodes
        for episode in range(1, total + 1):
            imitating = episode <= recipe.imitation_episodes
            left = 1 - episode / recipe.imitation_episodes if imitating else 0.0
            figures = self._play(imitating, planner_share=left**2)
            self._actor_optimizer.param_groups[0]["lr"] = recipe.actor_rate * max(left, 0.1)
            update = self._imitate if imitating else self._improve
            loss = float(np.mean([update() for _ in range(recipe.updates)]))
            if not imitating:
                excess = [figures["lost"] - recipe.max_lost, recipe.min_jain - figures["jain"]]
                self._prices = np.maximum(self._prices + recipe.dual_rate * np.array(excess), 0)
            practised = episode - recipe.imitation_episodes
            due = episode >= recipe.imitation_episodes and (
                episode == total or practised % recipe.trial_every == 0
            )
            yield {
                "episode": episode,
                "phase": "imitation" if imitating else "practice",
                **figures,
                "loss": loss,
                "lost_price": self._prices[0],
                "fairness_price": self._prices[1],
                "trial": self._trial() if due else None,
            }
        self._env.close()

    def _play(self, imitating: bool, planner_share: float) -> dict[str, float]:
        env, random, recipe = self._env, self._random, self.recipe
        observation, _ = env.reset(seed=int(random.integers(2**31)))
        policy, planner = Learned(self.actor), Planner(random=random)
        counts, openings = np.zeros(env.config.fleet.size), dict[int, Tensor]()
        decisions: list[Decision] = []
        rounds: list[RoundRecord] = []
        done = False
        while not done:
            own = torch.from_numpy(observation)
            opening = openings.setdefault(env.offer.server_round, own)
            tokens = own if opening is own else torch.cat([opening, own])
            action = policy.act(env.offer, env.rows)
            if imitating:
                advice = planner.act(env.offer, env.rows)
                self._lessons.decisions.append(Decision(tokens, advice))
                action = advice if random.random() < planner_share else action
            else:
                noised = random.normal(action.vehicles, recipe.vehicle_noise)
                action = Action(random.normal(action.horizon, recipe.horizon_noise), noised)
            decisions.append(decision := Decision(tokens, action))
            observation, _, done, _, info = env.step(vars(action))
            for record in info["rounds"]:
                ahead = counts[record.delivered].mean() - counts.mean() if record.delivered else 0
                lost = 1 - len(record.delivered) / max(record.scheduled, 1)
                worth = round_worth(record.effective_steps, record.round_s)
                decision.outcome += np.array([worth, lost, ahead])
                decision.rounds += 1
                counts[record.delivered] += 1
            rounds += info["rounds"]

        figures = evaluation.summarise(rounds, len(counts))
        for decision, following in itertools.zip_longest(decisions, decisions[1:]):
            # Less the episode's mean, which follows the world's scale and not the decisions.
            decision.outcome[0] -= decision.rounds * figures["reward"]
            decision.following = following
        self._replay.decisions += decisions
        return {"lost": 1 - figures["delivery"], **figures}

    def _imitate(self) -> float:
        lessons = self._lessons.draw(self.recipe.batch)
        return self._descend(self._actor_optimizer, self._distance(lessons).mean())

    def _improve(self) -> float:
        decisions = self._replay.draw(self.recipe.batch)
        rewards = np.array([d.outcome @ [1, *-self._prices] for d in decisions])
        carried = [self.recipe.discount**d.rounds * (d.following is not None) for d in decisions]
        value = outputs(self._critic, decisions)[0]
        with torch.no_grad():
            next_value = outputs(self._critic, [d.following or d for d in decisions])[0]
        advantage = value.new_tensor(rewards) + value.new_tensor(carried) * next_value - value
        self._descend(self._critic_optimizer, advantage.square().mean())
        weights = torch.softmax((advantage / (advantage.std() + 1e-6)).detach().clamp(-2, 2), dim=0)
        return self._descend(self._actor_optimizer, weights @ self._distance(decisions))

    def _distance(self, decisions: list[Decision]) -> Tensor:
        """Return the squared distance of the actor's answers from the stored actions."""
        horizon, answers, whose = outputs(self.actor, decisions)
        wanted = answers.new_tensor(np.vstack([decision.action.vehicles for decision in decisions]))
        misses = (answers - wanted).square().sum(dim=1)
        per_offer = torch.zeros_like(horizon).index_add(0, whose, misses) / torch.bincount(whose)
        return (
            per_offer + (horizon - horizon.new_tensor([d.action.horizon for d in decisions])) ** 2
        )

    def _descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        return loss.item()

    def _trial(self) -> float:
        """Return the reward on fixed worlds, less a steep price on broken constraints."""
        found = [evaluation.measure(*world, Learned(self.actor)) for world in self._trials]
        reward, delivery, jain = (
            np.mean([f[k] for f in found]) for k in ("reward", "delivery", "jain")
        )
        broken = max(0, 1 - delivery - self.recipe.max_lost) + max(0, self.recipe.min_jain - jain)
        if (score := float(reward - 3 * broken)) > self._best_score:
            self.best, self._best_score = copy.deepcopy(self.actor), score
        return score
