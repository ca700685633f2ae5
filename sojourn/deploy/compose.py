"""Write each host's compose file. A container is given only the folders that it needs."""

import os
from pathlib import Path
from typing import Any

import yaml

from sojourn.server.app import REGISTRY_VARIABLE
from sojourn.storage.files import write_atomically

SUPERLINK_PORT, REGISTRY_PORT, SCHEDULER_PORT, FEED_PORT = 9091, 8460, 8470, 8480
SOCKET = "/run/sojourn/trainer.sock"
IMAGE_USER = 10001
SERVER_IMAGE, VEHICLE_IMAGE = (
    "${SOJOURN_IMAGE:-sojourn}",
    "${SOJOURN_VEHICLE_IMAGE:-sojourn-vehicle}",
)
PROXY_IMAGE = "nginx:1.28-alpine"
NODE_ROUTES = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages"),
    *("get-run", "get-fab", "push-object", "pull-object", "confirm-message-received"),
)
_ENVIRONMENT = {
    "HOME": "/tmp",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",
}

Services = dict[str, dict[str, Any]]


def owner() -> tuple[int, int]:
    """Return the user and group that containers run as: their files' owner, but never root."""
    return (os.getuid(), os.getgid()) if os.getuid() else (IMAGE_USER, IMAGE_USER)


def server(port: int, folder: str = ".", feed: bool = False) -> Services:
    """Return the server's services. They share a network, where only the proxy is public."""
    tls, public = f"{folder}/tls:/tls:ro", f"{folder}/public:/box:ro"
    results, link = f"{folder}/results:/results", f"127.0.0.1:{SUPERLINK_PORT}"
    superlink = [
        *("flower-superlink", "--host", "127.0.0.1", "--port", str(SUPERLINK_PORT)),
        *("--ssl-ca-certfile", "/box/ca.pem", "--ssl-certfile", "/tls/server.pem"),
        *("--ssl-keyfile", "/tls/server.key", "--enable-supernode-auth"),
        *("--database", "/state/superlink.db", "--isolation", "process"),
    ]
    superexec = [
        "flower-superexec",
        "--runtime-api-address",
        link,
        "--root-certificates",
        "/box/ca.pem",
    ]
    services = {
        "superlink": _service(superlink, SUPERLINK_PORT, tls, public, f"{folder}/state:/state"),
        "superexec": _service(
            superexec, SUPERLINK_PORT, public, results, f"{folder}/data:/data:ro"
        ),
        "scheduler": _service(
            ["sojourn", "scheduler", "serve", "/box/settings.toml"], SCHEDULER_PORT, public
        ),
        "desk": _service(["sojourn", "deploy", "desk"], REGISTRY_PORT, public, results),
        "proxy": _service(["nginx", "-e", "stderr", "-c", "/box/nginx.conf"], None, tls, public),
    }
    if feed:
        services["feed"] = _service(
            ["sojourn", "deploy", "feed", "/box/settings.toml"], FEED_PORT, public
        )
    services["superexec"]["environment"][REGISTRY_VARIABLE] = f"http://127.0.0.1:{REGISTRY_PORT}"
    services["proxy"]["image"] = PROXY_IMAGE
    services["proxy"]["healthcheck"] = {"test": ["CMD", "test", "-s", "/tmp/nginx.pid"]}
    for service in services.values():
        service["network_mode"] = "service:server"
    return {
        "server": _service(["sleep", "infinity"], None) | {"ports": [f"{port}:{port}"]}
    } | services


def node(address: str, folder: str = ".", prefix: str = "") -> Services:
    """Return the two services of a vehicle or a helper: Flower's SuperNode, and the trainer."""
    socket = f"{prefix}socket:{Path(SOCKET).parent}"
    supernode = [
        *("flower-supernode", "--superlink", address, "--root-certificates", "/box/ca.pem"),
        *("--auth-supernode-private-key", "/box/node.key", "--node-config", f"trainer='{SOCKET}'"),
    ]
    mounts = (f"{folder}/trainer:/box:ro", f"{folder}/vault:/vault", f"{folder}/data:/data:ro")
    trainer = _service(["sojourn", "deploy", "trainer"], SOCKET, *mounts, socket)
    trainer["extra_hosts"] = ["host.docker.internal:host-gateway"]  # for the host's own gpsd
    # Read-only, so that the server's app can call the trainer but not take its place.
    relay = _service(supernode, 9094, f"{folder}/supernode:/box:ro", f"{socket}:ro")
    return {
        f"{prefix}{name}": service | {"image": VEHICLE_IMAGE}
        for name, service in (("supernode", relay), ("trainer", trainer))
    }


def write(path: Path, services: Services) -> None:
    mounts = (mount for service in services.values() for mount in service["volumes"])
    named = {mount.partition(":")[0]: None for mount in mounts if not mount.startswith(".")}
    text = yaml.safe_dump({"services": services, "volumes": named}, sort_keys=False)
    write_atomically(path, text.encode())


def proxy_configuration(port: int) -> str:
    """Return an nginx.conf that passes only nodes' routes, as the control API has no login."""
    scratch = "".join(
        f"  {kind}_temp_path /tmp/{kind};\n"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    return f"""\
daemon off;
pid /tmp/nginx.pid;
events {{ worker_connections 4096; }}
http {{
{scratch}  access_log off;
  server_tokens off;
  server {{
    listen {port} ssl;
    ssl_certificate /tls/server.pem;
    ssl_certificate_key /tls/server.key;
    ssl_protocols TLSv1.3;
    proxy_http_version 1.1;
    location ~ ^/v1/fleet/({"|".join(NODE_ROUTES)})$ {{
      client_max_body_size 64m;
      client_body_buffer_size 8m;
      proxy_pass https://127.0.0.1:{SUPERLINK_PORT}/v1/fleet/$1;
    }}
    location = /v1/beacon {{
      client_max_body_size 4k;
      proxy_pass http://127.0.0.1:{REGISTRY_PORT}/v1/beacon;
    }}
    location ~ ^/v1/feed/([0-9]+)$ {{ proxy_pass http://127.0.0.1:{FEED_PORT}/v1/feed/$1; }}
    location / {{ return 404; }}
  }}
}}
"""


def _service(command: list[str], listens_on: int | str | None, *volumes: str) -> dict[str, Any]:
    service = {
        "image": SERVER_IMAGE,
        "command": command,
        "user": "${{SOJOURN_USER:-{}:{}}}".format(*owner()),
        "environment": dict(_ENVIRONMENT),
        "volumes": list(volumes),
        "restart": "unless-stopped",
        "init": True,
        "read_only": True,
        "tmpfs": ["/tmp:exec,mode=1777"],
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
    }
    if listens_on:
        probe = ["CMD", "python", "-m", "sojourn.deploy.probe", str(listens_on)]
        service["healthcheck"] = {"test": probe, "interval": "30s", "start_period": "60s"}
    return service
