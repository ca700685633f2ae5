# SCAFFOLD (Karimireddy et al., 2020): control variates cancel each vehicle's drift.
#
#   sojourn run --set strategy.name=examples/extending/scaffold.py:Scaffold \
#     --set client.trainer=examples/extending/scaffold.py:ScaffoldTrainer \
#     --set train.momentum=0 --set strategy.server-momentum=0 \
#     --set privacy.enabled=false --set secure-aggregation.enabled=false

import numpy as np
import torch
from flwr.app import ArrayRecord
from sojourn.client import Trainer
from sojourn.strategies import Rule


class Scaffold(Rule):
    """Sends the fleet's control variate c beside the model, and keeps it the mean of all c_i."""

    def extra_records(self):
        zeros = np.zeros(1, np.float32)  # stands for a whole vector of them
        return {"control": ArrayRecord([self.memory.setdefault("control", zeros)])}

    def change(self, updates):
        moved = sum(update.reply.content["control"].to_numpy_ndarrays()[0] for update in updates)
        self.memory["control"] = self.memory["control"] + moved / self.dispatcher.fleet.size
        return np.mean([update.delta for update in updates], axis=0)


class ScaffoldTrainer(Trainer):
    """Adds c - c_i to each gradient, then renews c_i by the paper's option II, for plain SGD."""

    def train(self):
        before = self.flat_parameters()
        fleet = before.new_tensor(self.received["control"].to_numpy_ndarrays()[0])
        own = before.new_tensor(self.state.get("control", 0.0)).expand_as(before)
        self.corrections = (fleet - own).split([p.numel() for p in self.parameters])

        super().train()

        after = self.flat_parameters()
        moved = (before - after) / (self.steps * self.config.train.learning_rate) - fleet
        self.state["control"] = own + moved
        self.reply["control"] = ArrayRecord([moved.cpu().numpy()])

    def correct_gradients(self):
        for parameter, correction in zip(self.parameters, self.corrections, strict=True):
            if parameter.grad is not None:
                parameter.grad += correction.view(parameter.shape)

    def flat_parameters(self):
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])
