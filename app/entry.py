"""What `flwr run` starts. The code lives in the installed sojourn package."""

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
