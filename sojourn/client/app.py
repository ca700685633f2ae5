"""The ClientApp. On a real node it is started for each message, so it loads no torch."""

from functools import partial

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client.mods.dhm import dhm_mod
from sojourn.client.mods.masking import SecureAggregationMod
from sojourn.client.multiplex import is_simulated, multiplex_mod
from sojourn.client.node import UNMASKED_SETTING
from sojourn.client.relay import relay_mod
from sojourn.client.trained import is_training
from sojourn.protocol import records
from sojourn.protocol.records import metrics_of


def protection_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """A simulated vehicle is protected as the run says, and a real one as it says itself."""
    from sojourn.client.turn import privacy_mod

    simulated = is_simulated(context)
    if not simulated or context.run_config["privacy.enabled"]:
        call_next = partial(privacy_mod, call_next=call_next)
    must_mask = not (simulated or context.node_config.get(UNMASKED_SETTING))
    if must_mask or context.run_config["secure-aggregation.enabled"]:
        call_next = partial(_full_steps_mod, call_next=call_next)
        call_next = partial(SecureAggregationMod(simulated=simulated), call_next=call_next)
    return call_next(message, context)


def _full_steps_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Tells the mask the vehicle's full steps, so that it need not take the server's word."""
    from sojourn.client.loaded import workload_of

    reply = call_next(message, context)
    if is_training(message) and not reply.has_error():
        node = int(context.node_config["partition-id"])
        full_steps = workload_of(context.run_config).full_steps[node]
        metrics_of(reply)[records.FULL_STEPS] = int(full_steps)
    return reply


app = ClientApp(mods=[relay_mod, multiplex_mod, protection_mod, dhm_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    from sojourn.client import turn

    return turn.train(message, context)
