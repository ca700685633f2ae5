"""The names of the records and metrics that are exchanged, and how to find them in a message."""

from typing import TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict

from sojourn.errors import BadReplyError

Record = TypeVar("Record")

ARRAYS, CONFIG, METRICS = "arrays", "config", "metrics"

SERVER_ROUND = "server-round"
PROXIMAL_MU = "proximal-mu"
REPEATED = "repeated"  # the vehicle has done this very update before, and is asked for it again
LEARNING_RATES = ("lr", "learning-rate", "learning_rate")  # as Flower apps name it in a config
STOP_AT, UPLOAD_AT = "stop-at", "upload-at"  # for a real node, on the server's Unix clock

EXAMPLES = "num-examples"
LOSS = "train_loss"
STEPS = "num-steps"
FULL_STEPS = "full-steps"

DHM_SCORE = "dhm-score"
LABEL_COUNTS = "label-counts"
PERFORMANCE = "performance"


def is_training(message: Message) -> bool:
    return message.metadata.message_type.split(".")[0] == MessageType.TRAIN


def of_kind(content: RecordDict, kind: type[Record]) -> dict[str, Record]:
    """Return the records of one kind, several times as fast as `content.array_records` does."""
    return {name: record for name, record in content.items() if isinstance(record, kind)}


def arrays_of(message: Message) -> ArrayRecord:
    """Return the model: the record named `arrays`, or else the first ArrayRecord."""
    return _main_record(message, ArrayRecord, ARRAYS)


def metrics_of(message: Message) -> MetricRecord:
    """Return the record named `metrics`, or else the first MetricRecord."""
    return _main_record(message, MetricRecord, METRICS)


def _main_record(message: Message, kind: type[Record], usual_name: str) -> Record:
    if not (found := of_kind(message.content, kind)):
        raise BadReplyError(f"it holds 0 {kind.__name__}s")
    return found[usual_name if usual_name in found else next(iter(found))]


def bits(content: RecordDict) -> int:
    """Return the size of all of a message's records."""
    return 8 * sum(map(_bytes, content.values()))


def _bytes(record: ArrayRecord | MetricRecord | ConfigRecord) -> int:
    try:
        return record.count_bytes()
    except ValueError:  # Flower cannot count a ConfigRecord that holds an empty text
        return sum(len(key) + len(str(value)) for key, value in record.items())
