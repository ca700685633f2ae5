"""A real node's ClientApp only passes messages on, to the resident trainer beside it.

The server chooses what code runs in a SuperNode, so nothing there may hold data or keys. For the
same reason a message travels as JSON and protobuf, and never as a pickle.
"""

import json
import socket
import struct
from multiprocessing.connection import Client, Connection
from typing import Any

from flwr.app import Context, Message, RecordDict

from sojourn.protocol.flower_internals import content_from_bytes, content_to_bytes, error_reply

SOCKET_SETTING = "trainer"  # in a SuperNode's own configuration
MAX_LABEL_BYTES, MAX_CONTENT_BYTES = 1 << 20, 1 << 30


def forward(message: Message, context: Context) -> Message:
    """Send a message to the resident trainer, and return its reply."""
    label = {"type": message.metadata.message_type, "settings": context.run_config}
    try:
        with Client(str(context.node_config[SOCKET_SETTING]), "AF_UNIX") as link:
            write(link, label, message.content)
            label, content = read(link)
    except (OSError, EOFError, ValueError):
        return error_reply(message, "its trainer does not answer")
    if "error" in label:
        return error_reply(message, str(label["error"]))
    return Message(content, reply_to=message)


def accepted(end: socket.socket, timeout_s: int) -> Connection:
    """Return the trainer's end of a link, which gives up on a peer that stalls for this long."""
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # a Connection has no timeout itself
        end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", timeout_s, 0))
    return Connection(end.dup().detach())


def write(link: Connection, label: dict[str, Any], content: RecordDict) -> None:
    link.send_bytes(json.dumps(label).encode())
    link.send_bytes(content_to_bytes(content))


def read(link: Connection) -> tuple[dict[str, Any], RecordDict]:
    label = json.loads(link.recv_bytes(MAX_LABEL_BYTES))
    return label, content_from_bytes(link.recv_bytes(MAX_CONTENT_BYTES))
