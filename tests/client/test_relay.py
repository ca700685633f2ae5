import socket
import threading

import pytest
from flwr.app import Context, Message, RecordDict

from sojourn.client import relay
from sojourn.client.app import app
from tests.stage import arrays, values


@pytest.mark.parametrize("answers", [True, False])
def test_a_message_goes_to_the_trainer_and_back(tmp_path, monkeypatch, answers):
    def serve():
        end, _ = server.accept()
        with end, relay.accepted(end, timeout_s=60) as link:
            label, content = relay.read(link)
            heard.append(label)
            if answers:
                relay.write(link, {}, content)

    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    heard, context = [], Context(0, 0, {"trainer": "socket"}, RecordDict(), {"seed": 7})
    with socket.create_server("socket", family=socket.AF_UNIX) as server:
        threading.Thread(target=serve, daemon=True).start()
        reply = app(Message(RecordDict({"arrays": arrays(1.0, 2.0)}), 0, "train"), context)
    assert heard == [{"type": "train", "settings": {"seed": 7}}]
    if answers:
        assert values(reply.content["arrays"]) == [1, 2]
    else:
        assert reply.error.reason == "its trainer does not answer"


@pytest.mark.parametrize("sent", [b"", (relay.MAX_LABEL_BYTES + 1).to_bytes(4)])
def test_the_trainer_gives_up_on_a_stalled_or_oversized_message(sent):
    ours, theirs = socket.socketpair()
    with ours, theirs, relay.accepted(ours, timeout_s=1) as link:
        theirs.sendall(sent)
        with pytest.raises(OSError, match="bad message length" if sent else "unavailable"):
            relay.read(link)
