"""Soft actor-critic (Haarnoja et al., 2018), with a cell's value as the sum of its vehicles'.

A vehicle's critic sees the interference and the load that the others' choices give it. So the
actor, which climbs the sum, pays for what each choice does to the rest of the cell. Whether to
send has no gradient; it is learned by asking the critics about the opposite choice.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from sojourn.radio.edge import SLOT_S, Seen
from sojourn.tasks.radio.agent import FEATURES, Agent, Experience, Size, decode, dense, nuisance

BATCH_CELLS = 16
OPPOSITES = 3  # vehicles of each cell whose sending is flipped
TEMPERATURE, SENDING_TEMPERATURE = 0.005, 0.03
_EFFECTS = 10


class _Draw(NamedTuple):
    choice: Tensor
    surprise: Tensor  # -log π of power and lean, up to a constant
    logit: Tensor  # of sending


class SAC(Agent):
    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.actor = dense(FEATURES, size.width, 5)
        self.critics = dense(FEATURES + _EFFECTS, size.width, 2)  # twin heads

    def chooser(self, explore: bool) -> Callable[[Tensor], Tensor]:
        return lambda inputs: self._draw(inputs, explore).choice

    def loss(self, replay: Experience, inputs: Tensor, target: Self) -> Tensor:
        episode, slot = (torch.randint(n, (BATCH_CELLS,)) for n in replay.credit.shape[:2])
        seen, now = replay.seen[episode, slot], inputs[episode, slot]
        later, then = replay.seen[episode, slot + 1], inputs[episode, slot + 1]
        present, busy = seen[..., Seen.PRESENT] > 0, seen[..., Seen.TASKS] > 0
        with torch.no_grad():
            stays = (later[..., Seen.PRESENT] * (1 - later[..., Seen.NEW]))[present]
            future = target._values(later, then, self._draw(then, True).choice, present).amin(-1)
            wanted = replay.credit[episode, slot][present] + self.size.discount * stays * future
        errors = self._values(seen, now, replay.choice[episode, slot], present) - wanted[:, None]

        # Judged by the target critics, the actor's gain cannot move the critics.
        draw = self._draw(now, explore=True)
        gain = target._values(seen, now, draw.choice, busy).mean(dim=-1).sum()
        gain += TEMPERATURE * draw.surprise[busy].sum() + target._sending_gain(seen, now, draw)
        return (errors.square().sum() - gain) / present.sum().clamp(min=1)

    def _draw(self, inputs: Tensor, explore: bool) -> _Draw:
        busy = inputs[..., 0] > 0
        outputs = inputs.new_zeros(*busy.shape, 5).index_put((busy,), self.actor(inputs[busy]))
        means = outputs[..., :3] + self.offsets["choice"]
        log_deviation = 1.5 * outputs[..., 3:].tanh() - 1
        logit, noise, chance = 3 * means[..., 0], torch.zeros_like(log_deviation), 0.5
        if explore:
            noise, chance = torch.randn_like(noise), torch.rand_like(logit)  # type: ignore[assignment]
        sends = torch.where(logit.sigmoid() > chance, 1.0, -1.0)
        action = torch.tanh(means[..., 1:] + log_deviation.exp() * noise)
        surprise = noise.square() / 2 + log_deviation + torch.log1p(1e-5 - action.square())
        return _Draw(torch.cat([sends[..., None], action], dim=-1), surprise.sum(dim=-1), logit)

    def _sending_gain(self, seen: Tensor, inputs: Tensor, draw: _Draw) -> Tensor:
        """Estimate, from a few vehicles, what all gain by their chances of sending."""
        busy = seen[..., Seen.TASKS] > 0
        with torch.no_grad():
            flipped = (torch.rand(OPPOSITES, *busy.shape) * busy).argmax(dim=-1, keepdim=True)
            choices = draw.choice.repeat(OPPOSITES + 1, 1, 1, 1)  # the last stays as drawn
            was = choices[:-1, ..., 0].gather(-1, flipped)
            choices[:-1, ..., 0].scatter_(-1, flipped, -was)
            seen, inputs, rows = (x.expand(len(choices), *x.shape) for x in (seen, inputs, busy))
            values = self._values(seen, inputs, choices, rows).mean(dim=-1)
            totals = torch.zeros(rows.shape).index_put((rows,), values).sum(dim=-1)
        logit = draw.logit.expand(OPPOSITES, -1, -1).gather(-1, flipped)[..., 0]
        advantage, chance = (totals[-1] - totals[:-1]) * was[..., 0], logit.sigmoid()
        entropy = functional.softplus(logit) - logit * chance
        gain = (chance * advantage + SENDING_TEMPERATURE * entropy).mean(dim=0)
        return (gain * busy.sum(-1)).sum()

    def _values(self, seen: Tensor, inputs: Tensor, choice: Tensor, rows: Tensor) -> Tensor:
        return self.critics(torch.cat([inputs, _effects(seen, choice)], dim=-1)[rows])  # type: ignore[no-any-return]


def _effects(seen: Tensor, choice: Tensor) -> Tensor:
    """Describe what the cell's choices mean for each vehicle, as far as the RSU can tell."""
    forecast, busy = decode(seen, choice), seen[..., Seen.TASKS] > 0
    sends, needed_s = forecast.channel >= 0, torch.maximum(forecast.local_s, forecast.remote_s)
    speed = torch.log(seen[..., Seen.BITS].clamp(min=1) / needed_s.clamp(min=1e-4)) * busy
    mean_speed = speed.sum(dim=-1, keepdim=True) / busy.sum(dim=-1, keepdim=True).clamp(min=1)
    parts = [
        sends,
        forecast.power * sends,
        2 * forecast.offload - 1,
        forecast.offload * seen[..., Seen.CYCLES] / 1e8,
        nuisance(seen, forecast.channel, forecast.power) / 2,
        torch.log10(forecast.sinr + 0.01) * sends,
        (speed - mean_speed) * busy,
        *(torch.log1p(s / SLOT_S) for s in (forecast.remote_s, forecast.local_s, needed_s)),
    ]
    return 2 * torch.stack(parts, dim=-1).clamp(-4, 4)
