"""The trained scheduler (MR-VFL, Algorithm 2)."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from sojourn.errors import InputError
from sojourn.numerics import Ints
from sojourn.scheduler import SHIPPED
from sojourn.scheduler.offer import Offer, Plan
from sojourn.scheduler.policies import action as actions
from sojourn.scheduler.policies.action import Action
from sojourn.scheduler.policies.features import features
from sojourn.scheduler.policies.networks import Network, Shape, one_thread
from sojourn.storage import weight_files


def save_actor(actor: Network, path: Path) -> None:
    weight_files.save(path, "policy", actor, asdict(actor.shape))


def load_actor(path: Path | None = None) -> Network:
    path = path or SHIPPED / "policy.safetensors"
    tensors, shape = weight_files.load(path, "policy")
    try:
        with torch.device("meta"):
            actor = Network(Shape(**shape))
        actor.load_state_dict(tensors, assign=True)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{path} does not fit its own label: {str(error)[:200]}") from None
    return actor.eval()


class Learned:
    """A round's first offer is scanned whole. Later ones continue from the state that it left."""

    over_selection: float | None = 1.0

    def __init__(self, actor: Network | None = None) -> None:
        self._actor = actor or load_actor()
        self._opening: tuple[int, Any] | None = None

    def schedule(self, offer: Offer) -> Plan:
        return actions.planned(offer, self.act)

    def act(self, offer: Offer, rows: Ints) -> Action:
        opening = (
            self._opening if self._opening and self._opening[0] == offer.server_round else None
        )
        inputs = torch.tensor(features(offer, rows)).to(next(self._actor.parameters()).device)
        with torch.inference_mode(), one_thread():
            votes, wishes, state = self._actor(inputs[None], opening and opening[1])
        self._opening = opening or (offer.server_round, state)
        return Action(float(votes.mean()), wishes[0].double().numpy(force=True))
