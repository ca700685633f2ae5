"""Which parts of a strategy's aggregation are its author's own, and so may need single updates.

Under masks a strategy gets one reply, the weighted mean. A median of that is the mean again, so
a rule runs there only if it says `needs_only_the_mean = True`.
"""

from collections.abc import Iterator

from flwr.serverapp import strategy as flower

from sojourn.errors import InputError
from sojourn.protocol.flower_internals import PRIVATE_AGGREGATION
from sojourn.storage.state import is_built_in

DECLARATION = "needs_only_the_mean"
# Every method of ours or of Flower's that sees replies or decides how much they count. The
# exception is `weighting`, whose answer the vehicles apply inside their masks.
AGGREGATION = (
    *("aggregate_train", "aggregate", "apply", "change", "combine_statistics"),
    *("full_weighting", "takes_unfinished", "collect", "next_replies", "receive", "read"),
    *("train_round", "start", *PRIVATE_AGGREGATION),
)
_FLOWERS_MEANS = (
    flower.FedAvg,
    flower.FedAvgM,
    flower.FedProx,
    flower.FedAdam,
    flower.FedYogi,
    flower.FedAdagrad,
)
_FLOWERS_METRICS = flower.FedAvg().train_metrics_aggr_fn
_UNMASK = "Set secure-aggregation.enabled=false, or leave out SecureAggregation."
_NEEDS = f"needs single updates, which masks hide. {_UNMASK}"
_MAY_NEED = (
    f"would get the updates' weighted mean, and no single update or metric. {_UNMASK} "
    f"If that mean is all it needs, give the strategy the attribute {DECLARATION} = True."
)


def check_maskable(strategy: flower.Strategy) -> None:
    """Raise InputError if masks could change what the strategy computes."""
    for owner, name in _undeclared(strategy):
        method = f"{owner.__name__}.{name}" if isinstance(owner, type) else f"its own {name}"
        raise InputError(
            f"{type(strategy).__name__} cannot run under masks: {method} "
            + (_NEEDS if is_built_in(owner) else _MAY_NEED)
        )


def takes_sums(strategy: flower.Strategy) -> bool:
    """Return whether the rule is all our own and needs only the mean, so it can take sums."""
    overridden = any(is_overridden(strategy, name) for name in AGGREGATION)
    has_own_metrics = getattr(strategy, "train_metrics_aggr_fn", None) is not _FLOWERS_METRICS
    return not (overridden or has_own_metrics or any(_undeclared(strategy)))


def is_overridden(strategy: flower.Strategy, method: str) -> bool:
    """Return whether a user has replaced this method, in a subclass, a mixin or the instance."""
    owner = next((kind for kind in type(strategy).__mro__ if method in vars(kind)), None)
    return method in vars(strategy) or not (owner is None or is_built_in(owner))


def is_undeclared(strategy: flower.Strategy, method: str) -> bool:
    """Return whether a user has overridden this method without saying that the mean will do."""
    return any(name == method and not is_built_in(by) for by, name in _undeclared(strategy))


def _undeclared(strategy: flower.Strategy) -> Iterator[tuple[object, str]]:
    """Yield the owner and name of each aggregating method that no declaration covers.

    A class's declaration covers its own methods and those it inherits, but not a subclass's.
    """
    own, kinds = vars(strategy), type(strategy).__mro__
    if own.get(DECLARATION):
        return
    if not getattr(strategy, DECLARATION, True):
        yield type(strategy), "aggregate_train"
    declaring = [kind for kind in kinds if vars(kind).get(DECLARATION) or kind in _FLOWERS_MEANS]
    yield from ((strategy, name) for name in AGGREGATION if name in own)
    for kind in kinds:
        if not any(issubclass(each, kind) for each in declaring):
            yield from ((kind, name) for name in AGGREGATION if name in vars(kind))
    aggregates_metrics = getattr(strategy, "train_metrics_aggr_fn", _FLOWERS_METRICS)
    if all(map(is_built_in, declaring)) and aggregates_metrics is not _FLOWERS_METRICS:
        yield strategy, "train_metrics_aggr_fn"
