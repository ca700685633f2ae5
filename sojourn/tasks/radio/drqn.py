"""A deep recurrent Q-network (Hausknecht and Stone, 2015), on a grid of each vehicle's choices."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from sojourn.radio.edge import Seen
from sojourn.tasks.radio.agent import FEATURES, Agent, Experience, Size, dense

BATCH_SEQUENCES = 24
EXPLORATION = 0.1
_SENDING = torch.cartesian_prod(
    torch.ones(1), torch.linspace(-0.9, 0.6, 4), torch.tensor([-0.1, 0.3])
)
GRID = torch.cat([torch.tensor([[-1.0, 0, 0]]), _SENDING])


class DRQN(Agent):
    SENDER_PRICE = 0.4

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.memory = nn.LSTM(FEATURES, size.memory, size.memory_layers, batch_first=True)
        self.head = dense(size.memory + FEATURES, size.width, 1 + len(GRID))

    def chooser(self, explore: bool) -> Callable[[Tensor], Tensor]:
        state = None

        def choose(inputs: Tensor) -> Tensor:
            nonlocal state
            values, state = self._values(inputs.reshape(-1, 1, FEATURES), state)
            best = values.argmax(dim=-1).view(inputs.shape[:-1])
            if explore:
                tries = torch.rand(best.shape) < EXPLORATION
                best = torch.where(tries, torch.randint_like(best, len(GRID)), best)
            return GRID[best]

        return choose

    def loss(self, replay: Experience, inputs: Tensor, target: Self) -> Tensor:
        """Return the double Q-learning loss on whole episodes of single seats."""
        taken = replay.seen[..., Seen.PRESENT].sum(dim=1).flatten() + 1e-6
        drawn, seats = torch.multinomial(taken, BATCH_SEQUENCES, True), replay.seen.shape[2]
        seen, choice, credit, inputs = (
            x[drawn // seats, :, drawn % seats] for x in (*replay, inputs)
        )
        values, _ = self._values(inputs, None)
        with torch.no_grad():
            future = target._values(inputs, None)[0].gather(-1, values.argmax(-1, keepdim=True))
            stays = seen[:, 1:, Seen.PRESENT] * (1 - seen[:, 1:, Seen.NEW])
            wanted = credit + self.size.discount * stays * future[:, 1:, 0]
        made = torch.cdist(choice, GRID).argmin(dim=-1, keepdim=True)
        errors = values[:, :-1].gather(-1, made)[..., 0] - wanted
        present = seen[:, :-1, Seen.PRESENT]
        return (errors.square() * present).sum() / present.sum().clamp(min=1)

    def _values(self, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        remembered, state = self.memory(inputs, state)
        outputs = self.head(torch.cat([remembered, inputs], dim=-1))
        advantages = outputs[..., 1:] + GRID @ self.offsets["choice"]
        busy = inputs[..., :1]  # an idle vehicle's choice changes nothing
        return outputs[..., :1] + busy * (advantages - advantages.mean(-1, keepdim=True)), state
