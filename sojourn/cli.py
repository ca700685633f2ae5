"""The `sojourn` command. Heavy imports wait until a command needs them."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from sojourn.errors import InputError, RunFailedError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigFile = Annotated[Path | None, typer.Argument(metavar="[CONFIG.toml]", show_default=False)]
Pairs = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one setting.")
]


@app.callback()
def main() -> None:
    """Federated learning for vehicles that drive out of range."""


@app.command()
def run(
    file: ConfigFile = None,
    pairs: Pairs = None,
    out: Annotated[Path | None, typer.Option(help="The run folder.")] = None,
) -> None:
    """Simulate a fleet on this machine's cores.

    Settings come from a TOML file, or from an app's folder: by default this one, if it is one.
    """
    with _plain_errors():
        from sojourn import scaffold, settings

        file = file or (Path() if scaffold.is_app(Path()) else None)
        config = settings.load(
            file, settings.parse_pairs(pairs or []) | ({"out": str(out)} if out else {})
        )
        from sojourn.server.local import simulate

        logging.getLogger("flwr").setLevel(logging.WARNING)
        with _progress(config.rounds) as on_round:
            summary = simulate(config, on_round)
    typer.echo(summary.describe())


@app.command()
def new(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a Flower app with an example task to start from."""
    with _plain_errors():
        from sojourn import scaffold

        scaffold.new_app(folder)
    typer.echo(
        f"Edit {folder / 'task.py'}, then: sojourn run {folder}, or: flwr run {folder} --stream"
    )


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, RunFailedError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


@contextlib.contextmanager
def _progress(rounds: int) -> Iterator[Any]:
    from rich import console, progress

    stderr = console.Console(stderr=True)
    # Drawn by hand after each round: a drawing thread would be alive when workers are forked.
    bar = progress.Progress(
        progress.TextColumn("Round"),
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}"),
        console=stderr,
        auto_refresh=False,
        transient=True,
        disable=not stderr.is_terminal,
    )
    task = bar.add_task("starting", total=rounds)

    def on_round(row: Mapping[str, Any]) -> None:
        text = f"{row['virtual_s']:.0f} s, delivered {row['delivered']}/{row['scheduled']}"
        if "accuracy" in row:
            text += f", accuracy {row['accuracy']:.1%}"
        bar.update(task, completed=row["round"], description=text, refresh=True)
        if bar.disable:
            typer.echo(f"Round {row['round']}/{rounds}: {text}", err=True)

    with contextlib.nullcontext() if bar.disable else bar:
        yield on_round
