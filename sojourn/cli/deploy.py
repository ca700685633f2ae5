"""The commands of `sojourn deploy`, and the services that its compose files start."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sojourn.cli.terminal import (
    ConfigFile,
    Host,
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

app = typer.Typer(help="Run a fleet on real hosts, with docker compose.", no_args_is_help=True)

NewFolder = Annotated[Path, typer.Argument(metavar="DIR", help="Write to this new folder.")]
FleetFolder = Annotated[
    Path, typer.Argument(metavar="DIR", help="This is the folder that `init` made.")
]
NodeFolder = Annotated[Path, typer.Argument(metavar="DIR", help="This is the node's own folder.")]
RequestFile = Annotated[
    Path | None,
    typer.Option(
        "--request",
        help="Admit the node whose `join` wrote this request. Or else its keys are made here.",
    ),
]
Position = Annotated[
    str,
    typer.Option(
        help="A vehicle's position is parked, or comes from gpsd://HOST:PORT or from a feed's URL."
    ),
]
Trusted = Annotated[
    list[str] | None,
    typer.Option(
        "--trust",
        metavar="FINGERPRINT",
        help="Pin only this helper, whose fingerprint you have checked with its owner.",
    ),
]
VAULT = Path("/vault/node.vault")
GPSD = "gpsd://host.docker.internal:2947"
MOUNT, SERVICES = Path("/box"), "Services, which the compose files start"


@app.command()
def init(
    folder: NewFolder,
    vehicles: Annotated[
        int, typer.Option(min=0, max=10_000, help="Make the folders of this many vehicles.")
    ],
    file: ConfigFile = None,
    pairs: Pairs = None,
    server: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The nodes reach the server at this address.")
    ] = "",
    position: Position = GPSD,
    origin: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LON LAT", help="roadside.positions are metres from this point."),
    ] = None,
    helpers: Annotated[
        list[Path] | None,
        typer.Option(
            "--helper",
            help="Admit the helper that wrote this request. If all helpers are made here, masks "
            "hide nothing from you.",
        ),
    ] = None,
) -> None:
    """Write keys, certificates and a folder for each host.

    Without --server, it all runs on this machine, and SUMO moves the vehicles.
    """
    with plain_errors():
        config = configuration(file, pairs)
        quieten_flower()
        from sojourn.deploy import authority, terms

        roster = authority.set_up(folder, config, vehicles, server, position, origin, helpers or [])
    where = (
        f"Copy each folder of {folder} but `authority` to its host, and there"
        if server
        else f"In {folder}"
    )
    typer.echo(f"{where} run: docker compose up -d")
    typer.echo(terms.describe_protection(roster))


@app.command()
def join(
    invitation: Annotated[Path, typer.Argument(help="This is the operator's invitation.json.")],
    folder: NewFolder,
    helper: Annotated[
        bool, typer.Option("--helper", help="Join as a helper, and not as a vehicle.")
    ] = False,
    share: Annotated[
        int, typer.Option(min=0, help="Train on the data of the task's vehicle with this index.")
    ] = 0,
    position: Position = GPSD,
    trusted: Trusted = None,
    accept_weaker: Annotated[
        bool,
        typer.Option("--accept-weaker", help="Join on terms that protect less than the defaults."),
    ] = False,
) -> None:
    """Show an invitation's terms, and make a node's folder with keys of its own."""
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
    folder: NodeFolder = Path(),
    trusted: Trusted = None,
    yes: Annotated[bool, typer.Option("--yes", help="Agree without being asked.")] = False,
) -> None:
    """Show a node's owner how the fleet's helpers have changed, and ask for consent."""
    with plain_errors():
        from sojourn.deploy.hosts import Proposal

        proposal = Proposal(folder, trusted or [])
        _echo(proposal.describe())
        if not proposal.changes_pins:
            typer.echo("The node pins these helpers already.")
        elif yes or typer.confirm("Do you agree?", abort=True):
            proposal.agree()
            typer.echo("The node now pins these helpers.")


@app.command()
def fingerprint(folder: NodeFolder = Path()) -> None:
    """Show a helper's fingerprint, which the owners of vehicles can then check."""
    with plain_errors():
        from sojourn.deploy import documents

        request = documents.Request.read(folder / documents.REQUEST)
        if request.role != "helper":
            raise InputError(
                f"{folder} is a vehicle's folder, and only helpers have a fingerprint."
            )
    typer.echo(request.fingerprint)


@app.command()
def add(folder: FleetFolder, request: RequestFile = None, position: Position = GPSD) -> None:
    """Add a vehicle to the fleet."""
    with _changing(folder) as deployment:
        typer.echo(f"Added {deployment.add('vehicle', request, position)}.")


@app.command()
def revoke(
    folder: FleetFolder,
    vehicle: Annotated[str, typer.Argument(help="Name the vehicle, as vehicle-2.")],
) -> None:
    """Shut a vehicle, such as vehicle-2, out of the fleet for good."""
    with _changing(folder) as deployment:
        deployment.revoke(vehicle, "vehicle")


@app.command()
def replace_helper(
    folder: FleetFolder,
    helper: Annotated[str, typer.Argument(help="Name the helper, as helper-1.")],
    request: RequestFile = None,
) -> None:
    """Revoke a helper, such as helper-1, and put a new one in its place."""
    with _changing(folder) as deployment:
        deployment.revoke(helper, "helper")
        typer.echo(f"Added {deployment.add('helper', request)}.")
    typer.echo("A vehicle that has no pinned helper left waits for `sojourn deploy agree`.")


@app.command()
def sign(folder: FleetFolder) -> None:
    """Sign a new roster, after a change to the minimum cohort in the server's settings.toml."""
    with _changing(folder) as deployment:
        deployment.check_settings()


@app.command()
def status(folder: FleetFolder = Path()) -> None:
    """Show the current round, the nodes and their privacy budgets."""
    with plain_errors():
        from sojourn.deploy.status import describe

        line, table, about_roster = describe(folder)
    typer.echo(line)
    print_table(table)
    _echo(about_roster)


@app.command(rich_help_panel=SERVICES)
def trainer(
    folder: Annotated[Path, typer.Option(help="Read trainer.toml from this folder.")] = MOUNT,
    vault: Annotated[Path, typer.Option(help="This file holds the keys and the ledger.")] = VAULT,
) -> None:
    """Run a node's trainer, which alone holds its data, its privacy ledger and its keys."""
    with plain_errors():
        quieten_flower()
        from sojourn.deploy import compose
        from sojourn.deploy.trainer import serve

        serve(folder, vault, Path(compose.SOCKET))


@app.command(rich_help_panel=SERVICES)
def desk(
    public: Annotated[Path, typer.Option(help="Read members, roster and settings here.")] = MOUNT,
    results: Annotated[Path, typer.Option(help="Keep the run folders here.")] = Path("/results"),
) -> None:
    """Run the registry, which receives beacons, and the supervisor, which keeps the run going."""
    with plain_errors():
        quieten_flower()
        from sojourn.deploy import compose
        from sojourn.deploy.registry import Registry, create_app
        from sojourn.deploy.supervisor import Supervisor

        supervisor = Supervisor(registry := Registry(public), public, results)
        threading.Thread(target=supervisor.run_forever, daemon=True).start()
        _serve(create_app(registry), "127.0.0.1", compose.REGISTRY_PORT)


@app.command(rich_help_panel=SERVICES)
def feed(file: ConfigFile = None, pairs: Pairs = None, host: Host = "127.0.0.1") -> None:
    """Play traffic.source in real time, and serve the positions at /v1/feed/VEHICLE."""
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
