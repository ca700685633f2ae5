"""What a mod needs to know of a training turn."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
from flwr.app import Message, MessageType

from sojourn.protocol.records import arrays_of
from sojourn.protocol.weights import Layout, Weights


def is_training(message: Message) -> bool:
    return message.metadata.message_type.split(".")[0] == MessageType.TRAIN


@dataclass(frozen=True)
class Received:
    """The model as it arrived. Take it before the app runs, since an app may change it."""

    layout: Layout
    weights: Weights

    @classmethod
    def of(cls, message: Message, buffers: Collection[str] = ()) -> Self:
        layout = Layout(arrays_of(message), buffers)
        return cls(layout, layout.flatten(arrays_of(message)))

    def change_in(self, reply: Message) -> Weights:
        trained = self.layout.flatten(arrays_of(reply))
        np.subtract(trained.parameters, self.weights.parameters, out=trained.parameters)
        return Weights(trained.parameters, trained.statistics - self.weights.statistics)
