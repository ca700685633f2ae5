"""Real servers, each in a process group that its test ends."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from sumolib.miscutils import getFreeSocketPort


def environment(**more):
    return (
        os.environ
        | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        | more
    )


@contextlib.contextmanager
def serving(command, env, folder, port=None):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=env, cwd=folder, start_new_session=True, **quiet)
    try:
        while port and process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def simulating_superlink(home, **more):
    """Starts the SuperLink that `flwr run` would leave running, so that we can end it."""
    port = getFreeSocketPort()
    env = environment(FLWR_HOME=str(home), FLWR_LOCAL_SUPERLINK_HTTP_API_PORT=str(port), **more)
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--control-api-address", f"127.0.0.1:{getFreeSocketPort()}"]
    with serving(command, env, home, port):
        yield _flwr_run(env)


@contextlib.contextmanager
def superlink(home):
    """Yields the port for SuperNodes, and a function that runs an app on them."""
    port = getFreeSocketPort()
    env = environment(FLWR_HOME=str(home))
    connection = f'address = "127.0.0.1:{port}"\ninsecure = true\n'
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "own"\n[superlink.own]\n{connection}'
    )
    command = ["flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--control-api-address", f"127.0.0.1:{getFreeSocketPort()}"]
    command += ["--fleet-api-address", f"127.0.0.1:{getFreeSocketPort()}"]
    with serving(command, env, home, port):
        yield port, _flwr_run(env)


def supernode(home, port, config):
    command = ["flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{port}"]
    command += ["--port", str(getFreeSocketPort()), "--node-config", config]
    home.mkdir()
    return serving(command, environment(FLWR_HOME=str(home)), home)


def _flwr_run(env):
    def flwr(*arguments):
        return subprocess.check_output(["flwr", *arguments], env=env, text=True, timeout=400)

    def run(app, config=None, *more):
        pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in (config or {}).items())
        output = flwr("run", str(app), "--stream", *(["-c", pairs] if pairs else []), *more)
        run_id = re.search(r"started run (\d+)", output)[1]
        (found,) = json.loads(flwr("ls", "--run-id", run_id, "--format", "json"))["runs"]
        return found["status"], output  # `flwr run` exits 0 even when the run failed

    return run
