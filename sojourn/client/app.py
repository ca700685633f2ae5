"""The ClientApp, and the way of a message through a node's mods to its local update.

A real node starts the app anew for each message and only relays it, so this module imports
neither torch nor the settings until it has to train.
"""

import pkgutil
from functools import partial
from typing import TYPE_CHECKING, Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client import relay
from sojourn.client.mods.dhm import dhm_mod
from sojourn.client.mods.masking import SecureAggregationMod
from sojourn.client.mods.privacy import UNMASKED_SETTING, is_real, is_simulated
from sojourn.protocol import records
from sojourn.protocol.fleet import config_of
from sojourn.protocol.flower_internals import Mod, error_reply
from sojourn.protocol.weighting import HeterogeneityMeasure

if TYPE_CHECKING:
    from sojourn.client.workload import Workload

MESSAGE_BATCH = "sojourn.bundle"  # the record that marks many simulated vehicles' messages in one
# The simulation builds on this package, so its side of the app is named and not imported.
ANSWER_BATCH = "sojourn.simulation.backends.builtin:answer_batch"
PLUGIN_KEYS = ("client.mods", "client.trainer", "compression.name")

app = ClientApp()
_loaded: list[tuple[dict[str, Any], "Workload"]] = []  # the latest only; forked workers inherit it


@app.train()
def route(message: Message, context: Context) -> Message:
    if relay.SOCKET_SETTING in context.node_config:
        return relay.forward(message, context)
    # A real node takes no state from the server, or the server could hand it a fresh ledger.
    if MESSAGE_BATCH in message.content and not is_real(context):
        answer_batch = pkgutil.resolve_name(ANSWER_BATCH)
        return answer_batch(message, context, answer)  # type: ignore[no-any-return]
    return answer(message, context)


def answer(message: Message, context: Context) -> Message:
    """Answer for one node. The run says how a simulated one is protected; a real one decides."""
    simulated = is_simulated(context)
    if not simulated and any(":" in str(context.run_config.get(key)) for key in PLUGIN_KEYS):
        return error_reply(message, "a real node runs no mods, trainer or codec that a run names")
    must_mask = not (simulated or context.node_config.get(UNMASKED_SETTING))
    if must_mask or context.run_config["secure-aggregation.enabled"]:
        mask = SecureAggregationMod(simulated=simulated)
        return mask(message, context, _wrap(_full_steps_mod, _train))
    return _train(message, context)


def _train(message: Message, context: Context) -> Message:
    from sojourn.client.training import local_update

    workload, simulated = workload_of(context.run_config), is_simulated(context)
    plugins, mods = workload.plugins, list[Mod]()
    if plugins:
        mods += plugins.outer_mods(workload.model)
    if workload.config.privacy.enabled or not simulated:
        mods.append(workload.protect)
    if HeterogeneityMeasure.from_config(config_of(message)):
        mods.append(dhm_mod)
    if plugins:
        mods += plugins.inner_mods()
    call: ClientAppCallable = partial(local_update, workload)
    for mod in reversed(mods):
        call = _wrap(mod, call)
    return call(message, context)


def _wrap(mod: Mod, inner: ClientAppCallable) -> ClientAppCallable:
    return lambda message, context: mod(message, context, inner)


def _full_steps_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Tell the mask the vehicle's full steps, so that it need not take the server's word."""
    reply = call_next(message, context)
    if records.is_training(message) and not reply.has_error():
        full_steps = workload_of(context.run_config).full_steps_of(context)
        records.metrics_of(reply)[records.FULL_STEPS] = full_steps
    return reply


def workload_of(run_config: dict[str, Any]) -> "Workload":
    """Return this process's workload, which is loaded anew only when the settings change."""
    if not has_workload(run_config):
        from sojourn.client.supervised import Supervised
        from sojourn.config import settings

        keep_workload(Supervised(settings.load(run_config)), run_config)
    return _loaded[0][1]


def has_workload(run_config: dict[str, Any]) -> bool:
    return bool(_loaded) and _loaded[0][0] == run_config


def keep_workload(workload: "Workload", run_config: dict[str, Any] | None = None) -> None:
    """Use this workload for messages with these settings, which by default are its own."""
    from sojourn.config import settings

    _loaded[:] = [(run_config or settings.dump(workload.config), workload)]


forget_workload = _loaded.clear
