"""Keeps Flower's server optimisers away from what is no trained weight.

Each of them averages the replies and then steps from its `current_arrays` towards that average.
A step that suits weights overshoots a variance and turns it negative. So as soon as the average
is known, the statistics in `current_arrays` are set to it, which leaves no step to take.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.serverapp import strategy as flower

from sojourn.protocol.flower_internals import FED_OPT
from sojourn.rounds.round import Aggregate

_OPTIMISERS = (FED_OPT, flower.FedAvgM)


@contextlib.contextmanager
def stepping_only_weights(
    strategy: Any, statistics: Collection[str], mend: Callable[[ArrayRecord], ArrayRecord]
) -> Iterator[None]:
    """Let the optimiser step only trained weights, and apply `mend` to the average first.

    Flower has no hook between the average and the step, so for the time being the strategy gets
    one more base class there. The average is thus the strategy's own: of the replies that a
    subclass has let through, or a mixin's median.
    """
    while isinstance(inner := getattr(strategy, "strategy", None), flower.Strategy):
        strategy = inner  # as in Flower's wrappers for differential privacy
    kind = type(strategy)
    if not isinstance(strategy, _OPTIMISERS):
        yield
        return
    last = max(index for index, each in enumerate(kind.__mro__) if each in _OPTIMISERS)
    averaging: Any = kind.__mro__[last + 1]

    class Hook(averaging):  # type: ignore[misc]
        def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
            average, metrics = super().aggregate_train(server_round, replies)
            if average is not None and self.current_arrays is not None:
                average = mend(average)
                _start_from(self, {name: average[name] for name in statistics})
            return average, metrics

    strategy.__class__ = type(kind.__name__, (kind, Hook), {})
    try:
        yield
    finally:
        strategy.__class__ = kind


def _start_from(optimiser: Any, arrays: dict[str, Any]) -> None:
    current = optimiser.current_arrays
    if isinstance(current, ArrayRecord):
        optimiser.current_arrays = ArrayRecord(dict(current.items()) | arrays)
    else:
        optimiser.current_arrays = current | {name: each.numpy() for name, each in arrays.items()}
