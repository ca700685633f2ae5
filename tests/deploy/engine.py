"""Runs a compose file without Docker: each service's own command, environment, user and mounts.

A service gets a sandbox that holds this Python in place of its image, and a network namespace on
a bridge that leads nowhere else. It needs root, iproute2, bubblewrap and docker-compose.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import sojourn

SEARCHED = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
TOOLS = {
    name: shutil.which(name, path=f"{SEARCHED}:{os.environ['PATH']}")
    for name in ("docker-compose", "bwrap", "nginx", "ip")
}
AVAILABLE = os.geteuid() == 0 and all(TOOLS.values())
IMAGE = {"/usr", "/etc", sys.prefix, sys.base_prefix, str(Path(sojourn.__file__).parent)}


def resolved(file):
    command = [TOOLS["docker-compose"], "-f", file, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command))["services"]


class Engine(contextlib.AbstractContextManager):
    def __init__(self, file, scratch):
        self.services, self.scratch = resolved(file), Path(scratch)
        self._processes, self._stopped, self._lock = {}, set(), threading.RLock()
        self._hub, self._networks = _namespace(), {}
        _ip(self._hub, "link add bridge type bridge", "link set bridge up")
        hosts = ["127.0.0.1 localhost"]
        for name, service in self.services.items():
            if "network_mode" not in service:
                number, network = len(self._networks) + 2, _namespace()
                self._networks[name] = network
                pair = f"link add v{number} type veth peer eth0 netns {network.pid}"
                _ip(self._hub, pair, f"link set v{number} master bridge up")
                _ip(
                    network,
                    f"addr add 10.99.0.{number}/24 dev eth0",
                    "link set eth0 up",
                    "link set lo up",
                )
                hosts.append(f"10.99.0.{number} {name}")
        (self.scratch / "hosts").write_text("\n".join(hosts) + "\n")
        threading.Thread(target=self._restart_the_dead, daemon=True).start()

    def start(self, *names):
        with self._lock:
            for name in names or self.services:
                self._stopped.discard(name)
                with (self.scratch / f"{name}.log").open("ab") as log:
                    command = self.inside(name, self.services[name]["command"])
                    self._processes[name] = subprocess.Popen(command, stdout=log, stderr=log)

    def kill(self, name, for_good=False):
        """Unless it is for good, its restart policy starts it again."""
        with self._lock:
            self._stopped |= {name} if for_good else set()
            self._processes[name].send_signal(signal.SIGKILL)
            self._processes[name].wait()

    def stop(self, name):
        """As `docker compose stop`: the service itself is asked to end."""
        with self._lock:
            self._stopped.add(name)
        pid = self._processes[name].pid
        for _ in range(2):  # past the sandbox and its init
            pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
        os.kill(pid, signal.SIGTERM)
        self._processes[name].wait()

    def set_link(self, name, up):
        _ip(self._networks[name], f"link set eth0 {'up' if up else 'down'}")

    def run(self, name, *command, timeout_s=120):
        """As `docker compose run`, but on the service's own network."""
        return subprocess.run(
            self.inside(name, command), capture_output=True, text=True, timeout=timeout_s
        )

    def is_healthy(self, name):
        check = self.services[name].get("healthcheck", {"test": ["CMD", "true"]})
        return self.run(name, *check["test"][1:]).returncode == 0

    def log(self, name):
        return (self.scratch / f"{name}.log").read_text(errors="replace")

    def inside(self, name, command):
        service = self.services[name]
        network = self._networks[service.get("network_mode", name).removeprefix("service:")]
        sandbox = [
            TOOLS["bwrap"],
            "--unshare-pid",
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--clearenv",
        ]
        scratch = {"type": "volume", "source": f"{name}-tmp", "target": "/tmp"}
        for mount in (scratch, *service.get("volumes", ())):
            source = Path(mount["source"])
            if mount["type"] == "volume":
                (source := self.scratch / source).mkdir(exist_ok=True)
                source.chmod(0o1777)
            kind = "--ro-bind" if mount.get("read_only") else "--bind"
            sandbox += [*_parents(mount["target"]), kind, source, mount["target"]]
        # After the volumes, since the checkout may lie in /tmp.
        for path in IMAGE | {"/bin", "/sbin", "/lib", "/lib64"}:
            sandbox += [*_parents(path), "--ro-bind-try", path, path]
        sandbox += ["--ro-bind", self.scratch / "hosts", "/etc/hosts"]
        image = {
            "PATH": SEARCHED,
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": str(Path(sojourn.__file__).parent.parent),
        }
        for pair in (image | service["environment"]).items():
            sandbox += ["--setenv", *pair]
        user, group = service["user"].split(":")
        return [
            *("nsenter", f"--net=/proc/{network.pid}/ns/net", *sandbox, "--chdir", "/tmp"),
            *("--die-with-parent", "--remount-ro", "/", "--cap-add", "ALL"),
            *("setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", *command),
        ]

    def __exit__(self, *_):
        with self._lock:
            for name in self._processes:
                self.kill(name, for_good=True)
            for holder in (self._hub, *self._networks.values()):
                holder.kill()
                holder.wait()

    def _restart_the_dead(self):
        while self._hub.poll() is None:
            with self._lock:
                for name, process in list(self._processes.items()):
                    wanted = name not in self._stopped and self.services[name].get("restart")
                    if wanted and process.poll() is not None:
                        self.start(name)
            time.sleep(4)


def _parents(path):
    return [part for folder in list(Path(path).parents)[-2::-1] for part in ("--dir", folder)]


def _namespace():
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    holder.stdout.readline()
    return holder


def _ip(holder, *commands):
    inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net", TOOLS["ip"], "-batch", "-"]
    subprocess.run(inside, input="\n".join(commands), text=True, check=True)
