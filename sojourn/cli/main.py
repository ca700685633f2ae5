"""The top-level commands."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from sojourn.cli import scheduler
from sojourn.cli.terminal import (
    ConfigFile,
    Pairs,
    configuration,
    plain_errors,
    progress,
    quieten_flower,
)

app = typer.Typer(
    help="Federated learning for vehicles that drive out of range.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(scheduler.app, name="scheduler")


@app.command()
def run(
    file: ConfigFile = None,
    pairs: Pairs = None,
    out: Annotated[Path | None, typer.Option(help="The run folder.")] = None,
) -> None:
    """Simulate a fleet on this machine's cores.

    Settings come from a TOML file, or from an app's folder: by default this one, if it is one.
    """
    with plain_errors():
        config = configuration(file, pairs, {"out": out} if out else None)
        quieten_flower()
        from sojourn.server.local import simulate

        with progress("Round", config.rounds) as advance:
            summary = simulate(config, lambda row: advance(row["round"], _state(row)))
    typer.echo(summary.describe())


@app.command()
def new(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a Flower app with an example task to start from."""
    with plain_errors():
        from sojourn import scaffold

        scaffold.new_app(folder)
    typer.echo(
        f"Edit {folder / 'task.py'}. Then: sojourn run {folder}, or: flwr run {folder} --stream"
    )


def _state(row: Mapping[str, Any]) -> str:
    text = f"{row['virtual_s']:.0f} s, delivered {row['delivered']}/{row['scheduled']}"
    return text + (f", accuracy {row['accuracy']:.1%}" if "accuracy" in row else "")
