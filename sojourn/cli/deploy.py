"""`sojourn deploy`: the operator's commands, and the services that the compose files start."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sojourn.cli.terminal import (
    ConfigFile,
    Pairs,
    configuration,
    plain_errors,
    print_table,
    quieten_flower,
)

if TYPE_CHECKING:
    from sojourn.deploy.authority import Deployment

app = typer.Typer(help="Run on real boxes, with docker compose.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="DIR")]
RequestFile = Annotated[
    Path | None, typer.Option("--request", help="From a box that made its own keys with `join`.")
]
Position = Annotated[str, typer.Option(help="parked, gpsd://HOST:PORT or a feed's URL.")]
GPSD = "gpsd://host.docker.internal:2947"
BOX, SERVICES = Path("/box"), "Services, which the compose files start"


@app.command()
def init(
    folder: Folder,
    vehicles: Annotated[int, typer.Option(min=0, max=10_000, help="Boxes to make here.")],
    file: ConfigFile = None,
    pairs: Pairs = None,
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="As nodes reach it.")] = "",
    position: Position = GPSD,
    origin: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LON LAT", help="The point that roadside.positions count from."),
    ] = None,
    helpers: Annotated[
        list[Path] | None,
        typer.Option("--helper", help="A helper's request; else they are made here."),
    ] = None,
) -> None:
    """Write keys, certificates and a folder for each box.

    Without --server, all boxes run on this machine from one compose file, moved by SUMO.
    """
    with plain_errors():
        config = configuration(file, pairs)
        quieten_flower()
        from sojourn.deploy import authority

        authority.set_up(folder, config, vehicles, server, position, origin, helpers or [])
    where = (
        f"Copy each folder of {folder} but `authority` to its box, and there"
        if server
        else f"In {folder}"
    )
    typer.echo(f"{where} run: docker compose up -d")


@app.command()
def join(
    invitation: Annotated[Path, typer.Argument(help="The operator's invitation.json.")],
    folder: Folder,
    helper: Annotated[bool, typer.Option("--helper")] = False,
    share: Annotated[int, typer.Option(min=0, help="Which of the task's vehicles it is.")] = 0,
    position: Position = GPSD,
) -> None:
    """Make a box with keys of its own."""
    with plain_errors():
        from sojourn.deploy import boxes, documents

        role = "helper" if helper else "vehicle"
        boxes.make_node(folder, documents.Invitation.read(invitation), role, share, position)  # type: ignore[arg-type]
    typer.echo(f"Send {folder / documents.REQUEST} to the operator. It holds only public keys.")


@app.command()
def add(folder: Folder, request: RequestFile = None, position: Position = GPSD) -> None:
    """Add a vehicle."""
    with _changing(folder) as deployment:
        typer.echo(f"Added {deployment.add('vehicle', request, position)}.")


@app.command()
def revoke(folder: Folder, vehicle: str) -> None:
    """Shut a vehicle out for good."""
    with _changing(folder) as deployment:
        deployment.revoke(vehicle, "vehicle")


@app.command()
def replace_helper(folder: Folder, helper: str, request: RequestFile = None) -> None:
    """Revoke a helper, and put a new one in its place."""
    with _changing(folder) as deployment:
        deployment.revoke(helper, "helper")
        typer.echo(f"Added {deployment.add('helper', request)}.")


@app.command()
def status(folder: Folder = Path()) -> None:
    """Show the round, the nodes and their budgets."""
    with plain_errors():
        from sojourn.deploy.status import describe

        line, table = describe(folder)
    typer.echo(line)
    print_table(table)


@app.command(rich_help_panel=SERVICES)
def trainer(folder: Path = BOX, vault: Path = Path("/vault/node.vault")) -> None:
    """Hold a node's data, ledger and keys."""
    with plain_errors():
        quieten_flower()
        from sojourn.deploy import compose
        from sojourn.deploy.trainer import serve

        serve(folder, vault, Path(compose.SOCKET))


@app.command(rich_help_panel=SERVICES)
def desk(public: Path = BOX, results: Path = Path("/results")) -> None:
    """Hear beacons, register members, and keep the run going."""
    with plain_errors():
        quieten_flower()
        from sojourn.deploy import compose
        from sojourn.deploy.conductor import Conductor
        from sojourn.deploy.desk import Desk, create_app

        conductor = Conductor(state := Desk(public), public, results)
        threading.Thread(target=conductor.run_forever, daemon=True).start()
        _serve(create_app(state), "127.0.0.1", compose.DESK_PORT)


@app.command(rich_help_panel=SERVICES)
def feed(file: ConfigFile = None, pairs: Pairs = None, host: str = "127.0.0.1") -> None:
    """Play traffic.source in real time, as positions at /v1/feed/VEHICLE."""
    with plain_errors(), contextlib.ExitStack() as resources:
        config = configuration(file, pairs)
        from sojourn.deploy import compose
        from sojourn.deploy.feed import create_app

        _serve(create_app(config, resources), host, compose.FEED_PORT)


@contextlib.contextmanager
def _changing(folder: Path) -> Iterator["Deployment"]:
    with plain_errors():
        from sojourn.deploy.authority import Deployment

        yield (deployment := Deployment(folder))
        deployment.save()
    typer.echo(f"If the server is elsewhere, copy {folder / 'server/public/*.json'} to it.")


def _serve(service: Any, host: str, port: int) -> None:
    import uvicorn

    uvicorn.run(service, host=host, port=port, access_log=False)
