"""The mod that lets one worker stand in for many simulated vehicles."""

from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client import gpus
from sojourn.client.node import is_real
from sojourn.protocol import bundle
from sojourn.protocol.flower_internals import ensure_task_identity

_SIMULATED = "sojourn-simulated"


def is_simulated(context: Context) -> bool:
    return _SIMULATED in context.node_config and not is_real(context)


def multiplex_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    # A real node takes no state from the server, or the server could hand it a fresh ledger.
    if bundle.KEY not in message.content or is_real(context):
        return call_next(message, context)
    ensure_task_identity()
    parcels, run_config = bundle.unpack(message.content)
    if run_config.pop(gpus.KEY, False):
        gpus.reveal()
    answers = []
    for parcel in parcels:
        node = parcel.node_id
        vehicle = Context(
            context.run_id, node, {"partition-id": node, _SIMULATED: True}, parcel.state, run_config
        )
        content, reason = RecordDict(), ""
        try:
            reply = call_next(Message(parcel.content, node, parcel.message_type), vehicle)
            if reply.has_error():
                reason = str(reply.error.reason)
            else:
                content = reply.content
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        answers.append(bundle.Parcel(node, parcel.message_type, content, vehicle.state, reason))
    return Message(bundle.pack(answers, {}), reply_to=message)
