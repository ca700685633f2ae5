"""The records and metrics that strategies and nodes exchange: their names, and finding them."""

from typing import TypeVar

from flwr.app import RecordDict

Record = TypeVar("Record")

ARRAYS, CONFIG, METRICS = "arrays", "config", "metrics"

SERVER_ROUND = "server-round"
PROXIMAL_MU = "proximal-mu"
REPEATED = "repeated"  # the vehicle has done this very update before, and is asked for it again
STOP_AT, UPLOAD_AT = "stop-at", "upload-at"  # for a real node, on the server's Unix clock

EXAMPLES = "num-examples"
LOSS = "train_loss"
STEPS = "num-steps"
FULL_STEPS = "full-steps"

DHM_SCORE = "dhm-score"
LABEL_COUNTS = "label-counts"
PERFORMANCE = "performance"


def of_kind(content: RecordDict, kind: type[Record]) -> dict[str, Record]:
    """As `content.array_records` and its siblings, which cost more than a small turn can spare."""
    return {name: record for name, record in content.items() if isinstance(record, kind)}
