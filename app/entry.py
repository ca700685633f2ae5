"""What `flwr run` starts. The code lives in the installed sojourn package."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from sojourn.client.app import app as client_app  # noqa: F401
from sojourn.server.app import main

server_app = ServerApp()


@server_app.main()
def run(grid: Grid, context: Context) -> None:
    main(grid, context, Path(__file__).parent)
