"""The thin Flower app around the installed package."""

from collections.abc import Mapping
from pathlib import Path

import tomli_w

from sojourn import settings

_ENTRY = '''"""What `flwr run` starts. The code lives in the installed sojourn package."""

from flwr.serverapp import ServerApp

from sojourn.client.app import app as client_app
from sojourn.server.app import main

server_app = ServerApp()
server_app.main()(main)

__all__ = ["client_app", "server_app"]
'''
_HEADER = """\
# Flower accepts only the keys that are declared here, so all of them are.
# With no dependencies, Flower uses the installed packages and starts offline.

"""


def flower_app(name: str, changes: Mapping[str, settings.Scalar]) -> dict[str, str]:
    """The app's files, by name."""
    project = {
        "project": {"name": name, "version": "1.0.0", "dependencies": []},
        "tool": {
            "flwr": {
                "app": {
                    "publisher": "sojourn",
                    "components": {
                        "serverapp": "entry:server_app",
                        "clientapp": "entry:client_app",
                    },
                    "config": settings.nest(settings.defaults() | dict(changes)),
                }
            }
        },
    }
    return {"pyproject.toml": _HEADER + tomli_w.dumps(project), "entry.py": _ENTRY}


def write(folder: Path, files: Mapping[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
