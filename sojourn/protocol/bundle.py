"""Many simulated vehicles' messages in one, each with its vehicle's state.

A message on Ray waits for a 100 ms poll, so a worker gets its whole share at once.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, RecordDict

KEY = "sojourn.protocol.bundle"


@dataclass(frozen=True)
class Parcel:
    node_id: int
    message_type: str
    content: RecordDict
    state: RecordDict
    error: str = ""


def pack(parcels: Sequence[Parcel], run_config: Mapping[str, Any]) -> RecordDict:
    labels = [(parcel.node_id, parcel.message_type, parcel.error) for parcel in parcels]
    bundle = RecordDict({KEY: ConfigRecord({"index": json.dumps([labels, run_config])})})
    for index, parcel in enumerate(parcels):
        for part, records in enumerate((parcel.content, parcel.state)):
            for name, record in records.items():
                bundle[f"{index}/{part}/{name}"] = record
    return bundle


def unpack(bundle: RecordDict) -> tuple[list[Parcel], dict[str, Any]]:
    labels, run_config = json.loads(str(bundle[KEY]["index"]))
    parcels = [
        Parcel(node, kind, RecordDict(), RecordDict(), error) for node, kind, error in labels
    ]
    for key, record in bundle.items():
        if key != KEY:
            index, part, name = key.split("/", 2)
            parcel = parcels[int(index)]
            (parcel.content, parcel.state)[int(part)][name] = record
    return parcels, run_config
