"""`sojourn deploy`: the operator's commands, and the services that the compose files start."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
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
from sojourn.errors import InputError

if TYPE_CHECKING:
    from sojourn.deploy.authority import Deployment
    from sojourn.deploy.beacons import Role

app = typer.Typer(help="Run on real boxes, with docker compose.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="DIR")]
RequestFile = Annotated[
    Path | None, typer.Option("--request", help="From a box that made its own keys with `join`.")
]
Position = Annotated[str, typer.Option(help="parked, gpsd://HOST:PORT or a feed's URL.")]
Trusted = Annotated[
    list[str] | None,
    typer.Option(
        "--trust",
        metavar="FINGERPRINT",
        help="Pin only this helper, whose fingerprint you have checked with its owner.",
    ),
]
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
        typer.Option(
            "--helper",
            help="A helper's request. If all are made here, masks hide nothing from you.",
        ),
    ] = None,
) -> None:
    """Write keys, certificates and a folder for each box.

    Without --server, all boxes run on this machine from one compose file, moved by SUMO.
    """
    with plain_errors():
        config = configuration(file, pairs)
        quieten_flower()
        from sojourn.deploy import authority, terms

        roster = authority.set_up(folder, config, vehicles, server, position, origin, helpers or [])
    where = (
        f"Copy each folder of {folder} but `authority` to its box, and there"
        if server
        else f"In {folder}"
    )
    typer.echo(f"{where} run: docker compose up -d")
    typer.echo(terms.describe_protection(roster))


@app.command()
def join(
    invitation: Annotated[Path, typer.Argument(help="The operator's invitation.json.")],
    folder: Folder,
    helper: Annotated[bool, typer.Option("--helper")] = False,
    share: Annotated[int, typer.Option(min=0, help="Which of the task's vehicles it is.")] = 0,
    position: Position = GPSD,
    trusted: Trusted = None,
    accept_weaker: Annotated[
        bool,
        typer.Option("--accept-weaker", help="Join on terms that protect less than the defaults."),
    ] = False,
) -> None:
    """Show an invitation's terms, and make a box with keys of its own."""
    with plain_errors():
        from sojourn.deploy import documents, hosts, terms

        role: Role = "helper" if helper else "vehicle"
        offered = terms.Terms.of(documents.Invitation.read(invitation))
        _echo(offered.describe(role, terms.choose_helpers(offered.roster, trusted or [])))
        if (weaknesses := offered.weaknesses(role)) and not accept_weaker:
            raise InputError(
                f"These terms protect less than Sojourn's defaults: {'; '.join(weaknesses)}. "
                "Nothing was written. To join all the same, add --accept-weaker."
            )
        request = hosts.make_node(folder, offered, role, share, position, trusted or [])
    typer.echo(f"Send {folder / documents.REQUEST} to the operator. It holds only public keys.")
    if helper:
        typer.echo(f"Give vehicles' owners this helper's fingerprint: {request.fingerprint}")


@app.command()
def agree(
    folder: Folder = Path(),
    trusted: Trusted = None,
    yes: Annotated[bool, typer.Option("--yes", help="Agree without being asked.")] = False,
) -> None:
    """On a box: show how the fleet's helpers have changed, and agree to them."""
    with plain_errors():
        from sojourn.deploy.hosts import Proposal

        proposal = Proposal(folder, trusted or [])
        _echo(proposal.describe())
        if not proposal.changes_pins:
            typer.echo("The box pins these helpers already.")
        elif yes or typer.confirm("Do you agree?", abort=True):
            proposal.agree()
            typer.echo("The box now pins these helpers.")


@app.command()
def fingerprint(folder: Folder = Path()) -> None:
    """On a helper's box: show its fingerprint, for vehicles' owners to check."""
    with plain_errors():
        from sojourn.deploy import documents

        request = documents.Request.read(folder / documents.REQUEST)
        if request.role != "helper":
            raise InputError(f"{folder} is a vehicle's box, and only helpers have a fingerprint.")
    typer.echo(request.fingerprint)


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
    typer.echo("A vehicle that has no pinned helper left waits for `sojourn deploy agree`.")


@app.command()
def sign(folder: Folder) -> None:
    """Sign a new roster, after a change to the minimum cohort in the server's settings.toml."""
    with _changing(folder) as deployment:
        deployment.check_settings()


@app.command()
def status(folder: Folder = Path()) -> None:
    """Show the round, the nodes and their budgets."""
    with plain_errors():
        from sojourn.deploy.status import describe

        line, table, about_roster = describe(folder)
    typer.echo(line)
    print_table(table)
    _echo(about_roster)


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
        from sojourn.deploy.registry import Registry, create_app
        from sojourn.deploy.supervisor import Supervisor

        conductor = Supervisor(state := Registry(public), public, results)
        threading.Thread(target=conductor.run_forever, daemon=True).start()
        _serve(create_app(state), "127.0.0.1", compose.REGISTRY_PORT)


@app.command(rich_help_panel=SERVICES)
def feed(file: ConfigFile = None, pairs: Pairs = None, host: str = "127.0.0.1") -> None:
    """Play traffic.source in real time, as positions at /v1/feed/VEHICLE."""
    with plain_errors(), contextlib.ExitStack() as resources:
        config = configuration(file, pairs)
        from sojourn.deploy import compose
        from sojourn.deploy.positions import create_feed

        _serve(create_feed(config, resources), host, compose.FEED_PORT)


@contextlib.contextmanager
def _changing(folder: Path) -> Iterator["Deployment"]:
    with plain_errors():
        from sojourn.deploy import authority, terms

        yield (deployment := authority.Deployment(folder))
        roster = deployment.save()
    typer.echo(f"Roster {roster.serial} has a minimum cohort of {roster.min_cohort}.")
    typer.echo(terms.describe_protection(roster))
    typer.echo(f"If the server is elsewhere, copy {folder / 'server/public/*.json'} to it.")


def _echo(lines: Iterable[str]) -> None:
    typer.echo("\n".join(lines))


def _serve(service: Any, host: str, port: int) -> None:
    import uvicorn

    uvicorn.run(service, host=host, port=port, access_log=False)
