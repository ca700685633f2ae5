"""What `flwr run` starts. The code lives in the installed sojourn package."""

from flwr.serverapp import ServerApp

from sojourn.client.app import app as client_app
from sojourn.server.app import main

server_app = ServerApp()
server_app.main()(main)

__all__ = ["client_app", "server_app"]
