"""Write the small Flower app that points `flwr run` at the installed package."""

import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

import tomli_w

from sojourn.config import settings
from sojourn.errors import InputError

_ENTRY = '''"""What `flwr run` starts. The code lives in the installed sojourn package."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from sojourn.client.app import app
from sojourn.server.app import main

client_app = app  # Flower looks for plain assignments
server_app = ServerApp()


@server_app.main()
def run(grid: Grid, context: Context) -> None:
    main(grid, context, Path(__file__).parent)
'''
_HEADER = """\
# Flower accepts only the keys that are declared here, so all of them are.
# With no dependencies, Flower uses the installed packages and starts offline.

"""


def flower_app(name: str, changes: Mapping[str, settings.Scalar]) -> dict[str, str]:
    """Return the text of the app's files, by their names."""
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


def new_app(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Name a new or an empty folder.")
    name = re.sub(r"^[^a-z]+|-+$", "", re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()))
    files = flower_app(name[:32] or "app", {"task.name": "task:build", "rounds": 10})
    example = resources.files("sojourn.tasks").joinpath("example_task.py").read_text("utf-8")
    try:
        write(folder, files | {"task.py": example})
    except OSError as error:
        raise InputError(f"Cannot write to {error.filename}: {error.strerror}.") from None


def is_app(folder: Path) -> bool:
    project = folder / "pyproject.toml"
    return project.is_file() and b"[tool.flwr.app.config.traffic]" in project.read_bytes()


def write(folder: Path, files: Mapping[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
