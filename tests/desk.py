"""A stand-in for a deployment's desk, which always hears the nodes that it is told of."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from sojourn.deploy.beacons import Node, Overview, Status

STATUS = Status(
    fix=None,
    step_s=0.01,
    examples=1,
    full_steps=1,
    steps_left=99,
    lifetime_steps=99,
    quality=1,
    epsilon_spent=0,
    epsilon=1,
)
HEARD = {"role": "vehicle", "revoked": False, "online": True, "heard_s": 0, "status": STATUS}


@contextlib.contextmanager
def desk(flower_ids):
    """Yields its address. `flower_ids()` gives the vehicles, which are numbered from 0."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            nodes = [
                Node(name=str(number), number=number, flower_id=flower_id, **HEARD)
                for number, flower_id in enumerate(flower_ids())
            ]
            overview = Overview(time_s=0, roster="", nodes=nodes, run_folder="", run_state="")
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + overview.model_dump_json().encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
