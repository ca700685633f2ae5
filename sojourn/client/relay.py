"""A real node's ClientApp only passes messages on, to the resident trainer beside it.

The server chooses what code runs in a SuperNode, so nothing there may hold data or keys.
"""

import json
import socket
from io import BufferedIOBase
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from sojourn.protocol.flower_internals import content_from_bytes, content_to_bytes, error_reply

SOCKET_SETTING = "trainer"  # of a SuperNode's own configuration
MAX_LABEL_BYTES, MAX_CONTENT_BYTES = 1 << 20, 1 << 30


def relay_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    if SOCKET_SETTING not in context.node_config:
        return call_next(message, context)
    label = {"type": message.metadata.message_type, "settings": context.run_config}
    try:
        with socket.socket(socket.AF_UNIX) as link, link.makefile("rwb") as file:
            link.connect(str(context.node_config[SOCKET_SETTING]))
            write(file, label, message.content)
            label, content = read(file)
    except (OSError, ValueError):
        return error_reply(message, "its trainer does not answer")
    if "error" in label:
        return error_reply(message, str(label["error"]))
    return Message(content, reply_to=message)


def write(file: BufferedIOBase, label: dict[str, Any], content: RecordDict) -> None:
    data = content_to_bytes(content)
    file.write(json.dumps(label | {"bytes": len(data)}).encode() + b"\n" + data)
    file.flush()


def read(file: BufferedIOBase) -> tuple[dict[str, Any], RecordDict]:
    label = json.loads(file.readline(MAX_LABEL_BYTES))
    if not 0 <= label["bytes"] <= MAX_CONTENT_BYTES:
        raise ValueError("the message is too large")
    return label, content_from_bytes(file.read(label["bytes"]))
