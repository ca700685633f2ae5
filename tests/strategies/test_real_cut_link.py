"""A real SuperLink and two SuperNodes, one of whose links goes silent in mid-upload."""

import contextlib
import json
import select
import socket
import socketserver
import threading
import time
from pathlib import Path

from tests.desk import desk
from tests.processes import superlink, supernode

CUT_AFTER_BYTES = 100_000  # of a reply of 800,000


@contextlib.contextmanager
def relay(port, folder):
    """Renames the file `armed` to `silent` in mid-upload, and passes nothing while that exists."""
    armed, silent, ended = folder / "armed", folder / "silent", threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            node, uploaded = self.request, 0
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
                while not ended.is_set():
                    for source in select.select([node, far], [], [], 0.1)[0]:
                        if not (data := source.recv(1 << 14)):
                            return
                        uploaded = uploaded + len(data) if source is node else 0
                        if uploaded > CUT_AFTER_BYTES and armed.exists():
                            armed.rename(silent)
                        while silent.exists() and not ended.is_set():
                            time.sleep(0.05)
                        (far if source is node else node).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server.server_address[1]
        finally:
            ended.set()
            server.shutdown()


def test_a_link_that_goes_silent_in_mid_upload_stalls_no_round(tmp_path):
    (home := tmp_path / "flower").mkdir()
    with (
        superlink(home) as (port, flwr_run),
        relay(port, tmp_path) as relayed_port,
        supernode(tmp_path / "near", port, "relayed=false"),
        supernode(tmp_path / "far", relayed_port, "relayed=true"),
        desk(lambda: json.loads((tmp_path / "nodes.json").read_text())) as desk_url,
    ):
        config = {"folder": str(tmp_path), "desk": desk_url}
        status, output = flwr_run(Path(__file__).parent / "cut_link", config)
        ended_s = time.time()
    assert status == "finished:completed", output
    rounds = json.loads((tmp_path / "rounds.json").read_text())
    # The near node adds 1 and the far one 3. True says that the link was silent at the close.
    assert [row[:3] for row in rounds] == [
        ["stock: closes on the other reply", 1, True],
        ["stock: closes at its deadline", None, True],
        ["stock: the link is back", 2, False],
        ["deployed: closes on the other reply", 1, True],
        ["deployed: closes at its deadline", None, True],
    ]
    assert all(took_s < (20 if "deadline" in name else 120) for name, *_, took_s in rounds)
    assert ended_s - (tmp_path / "rounds.json").stat().st_mtime < 60  # with the link still silent
