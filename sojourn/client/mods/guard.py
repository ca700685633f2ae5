"""The mod that lets nothing out of a private node but its update."""

from flwr.app import Context, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client.trained import is_training
from sojourn.errors import RefusedError
from sojourn.protocol import records
from sojourn.protocol.flower_internals import error_reply
from sojourn.protocol.records import arrays_of, metrics_of

PUBLIC_METRICS = (records.EXAMPLES, records.STEPS, records.DHM_SCORE)
HIDDEN_FAILURE = "it failed; under differential privacy it does not say why"


def privacy_guard_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Evaluate and query messages never reach the app. Errors lose their text.

    Of a training reply's metrics only `PUBLIC_METRICS` pass, so `num-examples` must be the
    declared size, and not the true one.
    """
    if not is_training(message):
        if not message.metadata.message_type.startswith(MessageType.EVALUATE):
            return error_reply(message, "a private node answers no query")
        blank = RecordDict({records.METRICS: MetricRecord({records.EXAMPLES: 1})})
        return Message(blank, reply_to=message)
    try:
        names = list(arrays_of(message))
        reply = call_next(message, context)
        arrays, metrics = arrays_of(reply), metrics_of(reply)
        if sorted(arrays) != sorted(names):
            raise RefusedError("its reply holds other arrays than the model's")
        public = MetricRecord({key: metrics[key] for key in PUBLIC_METRICS if key in metrics})
    except RefusedError as error:
        return error_reply(message, str(error))
    except Exception:
        return error_reply(message, HIDDEN_FAILURE)
    return Message(RecordDict({records.ARRAYS: arrays, records.METRICS: public}), reply_to=message)
