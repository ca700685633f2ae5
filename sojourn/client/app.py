"""The ClientApp. On a real node it is started for each message, so it loads no torch."""

from functools import partial

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client.dhm import dhm_mod
from sojourn.client.masking import SecureAggregationMod
from sojourn.client.multiplex import is_simulated, multiplex_mod
from sojourn.client.node import UNMASKED_SETTING
from sojourn.client.relay import relay_mod


def protection_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """A simulated vehicle is protected as the run says, and a real one as it says itself."""
    from sojourn.client.turn import privacy_mod

    simulated = is_simulated(context)
    if not simulated or context.run_config["privacy.enabled"]:
        call_next = partial(privacy_mod, call_next=call_next)
    must_mask = not (simulated or context.node_config.get(UNMASKED_SETTING))
    if must_mask or context.run_config["secure-aggregation.enabled"]:
        call_next = partial(SecureAggregationMod(simulated=simulated), call_next=call_next)
    return call_next(message, context)


app = ClientApp(mods=[relay_mod, multiplex_mod, protection_mod, dhm_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    from sojourn.client import turn

    return turn.train(message, context)
