"""A user's code on a simulated vehicle: its mods, its trainer and its codec.

Under differential privacy only a codec is allowed. It is handed nothing but the noised change, so
whatever it sends is post-processing. A mod or a trainer can read the vehicle's data and write it
into the reply, and no guard could tell. Masks carry one sum of models, and nothing else.
"""

import copy
import inspect
import random
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client.mods.privacy import VAULT_RECORD
from sojourn.client.training import UPDATE_COUNT, Trainer, is_repeated, update_number
from sojourn.config import Config, registry
from sojourn.config.plugins import describe
from sojourn.config.recipes import RADIO_TASK
from sojourn.errors import InputError
from sojourn.numerics import stream
from sojourn.protocol import records
from sojourn.protocol.codec import Codec, CompressionMod, decode, to_record
from sojourn.protocol.flower_internals import Mod
from sojourn.protocol.weights import Layout
from sojourn.tasks.prepared import to_arrays

MODS, TRAINER, CODEC = "client.mods", "client.trainer", "compression.name"
_UNMASK = "set secure-aggregation.enabled=false"
_OUR_METRICS = {
    *(records.EXAMPLES, records.LOSS, records.STEPS, records.FULL_STEPS),
    *(records.DHM_SCORE, records.LABEL_COUNTS, records.PERFORMANCE),
}
_BEFORE = "sojourn.before/"  # begins the names of the state's records from before the last update


@dataclass(frozen=True)
class Plugins:
    """The loaded code. It is part of the workload, and reaches the workers with that."""

    config: Config
    mods: tuple[Mod, ...]
    trainer: type[Trainer]
    codec: type[Codec] | None

    @classmethod
    def load(cls, config: Config) -> Self | None:
        """Return None if the settings name no such code. Raise InputError if it cannot run."""
        if not (names := named_in(config)):
            return None
        _check_protection(config, names)
        mods = tuple(map(_load_mod, registry.names_in(MODS, config.client.mods)))
        trainer = _load_trainer(config) if TRAINER in names else Trainer
        return cls(config, mods, trainer, _load_codec(names[CODEC]) if CODEC in names else None)

    def inner_mods(self) -> list[Mod]:
        """Return the mods around the local update, outermost first."""
        if self.config.secure_aggregation.enabled:
            return [_rewind_mod, _maskable_mod, self._seed_mod, *self.mods]
        return [self._seed_mod, *self.mods]

    def outer_mods(self, model: torch.nn.Module) -> list[Mod]:
        """Return the mods around the privacy guard, which see only what it lets out."""
        return [CompressionMod(self.codec(), _buffers_of(model))] if self.codec else []

    def upload_share(self, model: torch.nn.Module) -> float:
        """Try the codec on a made-up change, and return an upload's size as a share of a model."""
        if self.codec is None:
            return 1.0
        layout = Layout(to_arrays(model), _buffers_of(model))
        size = layout.parameter_count
        change = stream(self.config.seed, "codec trial").normal(0, 0.01, size).astype(np.float32)
        try:
            encoded = to_record(self.codec().encode(change, {}))
            decode(self.codec(), encoded, size)
        except Exception as error:
            raise InputError(
                f"{CODEC}: {self.config.compression.name} fails on a trial change of {size} values "
                f"({describe(error)}). `encode` must return a dict of arrays for `decode`."
            ) from error
        statistics_bytes = change.itemsize * layout.statistic_count
        return (encoded.count_bytes() + statistics_bytes) / (change.nbytes + statistics_bytes)

    def _seed_mod(
        self, message: Message, context: Context, call_next: ClientAppCallable
    ) -> Message:
        """Seed the global generators, so that a user's draws do not depend on the worker."""
        keys = context.node_id, update_number(message, context)
        seed = int(stream(self.config.seed, "plug-ins", *keys).integers(2**32))
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        return call_next(message, context)


def named_in(config: Config) -> dict[str, str]:
    """Return those of the three settings that name a user's code, by their keys."""
    codec = "" if config.compression.name == "none" else config.compression.name
    names = {MODS: config.client.mods, TRAINER: config.client.trainer, CODEC: codec}
    return {key: name for key, name in names.items() if name and registry.names_in(key, name)}


def _check_protection(config: Config, keys: Collection[str]) -> None:
    for key in (MODS, TRAINER):
        if key in keys and config.privacy.enabled:
            raise InputError(
                f"{key} cannot run under differential privacy: its code can read a vehicle's data "
                "and send it without noise. Set privacy.enabled=false, or leave it out."
            )
    if CODEC in keys and config.secure_aggregation.enabled:
        raise InputError(
            f"{CODEC} cannot run under masks: the server would have to decode each upload, and it "
            f"sees only their sum. Leave it out, or {_UNMASK}."
        )


def _load_mod(name: str) -> Mod:
    mod = registry.resolve(MODS, name)
    if isinstance(mod, type) or not _takes(mod, 3):
        raise InputError(
            f"{MODS}: {name} is not a Flower mod. Name a function or an object, not a class, that "
            "is called with (message, context, call_next)."
        )
    return partial(_call_mod, name, mod)


def _call_mod(name: str, mod: Mod, *arguments: Any) -> Message:
    if not isinstance(reply := mod(*arguments), Message):
        raise InputError(f"{MODS}: {name} must return a Message, not a {type(reply).__name__}.")
    return reply


def _load_trainer(config: Config) -> type[Trainer]:
    if config.task.name == RADIO_TASK:
        raise InputError(f"{TRAINER} needs a task with batches, unlike `radio`. Use {MODS}.")
    kind = registry.resolve(TRAINER, name := config.client.trainer)
    if not (isinstance(kind, type) and issubclass(kind, Trainer)):
        raise InputError(f"{TRAINER}: {name} is not a subclass of sojourn.client.Trainer.")
    if not _takes(kind, 4, vehicle=0, received=None, state=None, told=None):
        raise InputError(
            f"{TRAINER}: the constructor of {name} must take (*args, **kwargs) and pass them on. "
            "Keep your own settings in class attributes."
        )
    return kind


def _load_codec(name: str) -> type[Codec]:
    kind = registry.resolve(CODEC, name)
    if not (isinstance(kind, type) and issubclass(kind, Codec) and _takes(kind, 0)):
        raise InputError(
            f"{CODEC}: {name} is not a codec. Name a class that is made with no arguments, and has "
            "the methods encode(change, state) and decode(arrays, size)."
        )
    return kind


def _takes(function: Any, count: int, **named: Any) -> bool:
    """Whether it can be called with this many positional arguments, and these named ones."""
    try:
        inspect.signature(function).bind(*[None] * count, **named)
    except (TypeError, ValueError):
        return False
    return True


def _buffers_of(model: torch.nn.Module) -> list[str]:
    return [name for name, _ in model.named_buffers(remove_duplicate=False)]


def _maskable_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """End the run if a reply holds something that its mask would drop."""
    reply = call_next(message, context)
    if reply.has_error():
        return reply
    model, metrics = records.arrays_of(reply), records.metrics_of(reply)
    parts = reply.content.items()
    lost = [f"record {name!r}" for name, it in parts if it is not model and it is not metrics]
    lost += [f"metric {name!r}" for name in metrics if name not in _OUR_METRICS]
    if lost:
        raise InputError(
            f"A vehicle's reply holds the {lost[0]}, but masks carry only the sum of the models. "
            f"Take it out of your mod or trainer, or {_UNMASK}."
        )
    return reply


def _rewind_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Let an update that a masked round asks for again start from the same state as before."""
    state = context.state
    saved = [name for name in state if name.startswith(_BEFORE)]
    current = [name for name in state if name not in (VAULT_RECORD, UPDATE_COUNT, *saved)]
    if is_repeated(message, context):
        stale, copies = current, {name.removeprefix(_BEFORE): state[name] for name in saved}
    else:
        stale, copies = saved, {_BEFORE + name: state[name] for name in current}
    for name in stale:
        del state[name]
    state.update(copy.deepcopy(copies))
    return call_next(message, context)
