"""All commands share these: their settings, their progress bar, and errors as one message."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sojourn.errors import InputError, RefusedError, RunFailedError

if TYPE_CHECKING:
    from sojourn.config import Config

ConfigFile = Annotated[
    Path | None,
    typer.Argument(
        metavar="[CONFIG.toml]",
        show_default=False,
        help="Read the settings from this TOML file or app folder.",
    ),
]
Pairs = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change one setting. It may be given many times."
    ),
]
Host = Annotated[str, typer.Option(help="Listen on this address.")]


def configuration(
    file: Path | None, pairs: list[str] | None, more: Mapping[str, Any] | None = None
) -> "Config":
    from sojourn.config import flower_app, settings

    file = file or (Path() if flower_app.is_app(Path()) else None)
    return settings.load(file, settings.parse_pairs(pairs or []) | dict(more or {}))


def keys_of(pairs: list[str] | None) -> set[str]:
    from sojourn.config import settings

    return set(settings.flatten(settings.parse_pairs(pairs or [])))


def quieten_flower() -> None:
    import flwr  # noqa: F401  (it sets its logger's level as it is imported)

    logging.getLogger("flwr").setLevel(logging.WARNING)
    logging.root.addHandler(logging.NullHandler())  # or Opacus adds one that repeats each line


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, RefusedError, RunFailedError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


@contextlib.contextmanager
def progress(unit: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Show a progress bar on a terminal, and elsewhere print a line for each step."""
    from rich import console
    from rich import progress as bars

    stderr = console.Console(stderr=True)
    if not stderr.is_terminal:
        of_total = f"/{total}" if total else ""
        yield lambda done, text: typer.echo(f"{unit} {done}{of_total}: {text}", err=True)
        return
    columns = (bars.MofNCompleteColumn(), bars.BarColumn(), bars.TimeRemainingColumn())
    text_column = bars.TextColumn("{task.description}", markup=False)
    # Drawn after each step, and not by a thread, which would be alive when workers are forked.
    with bars.Progress(
        unit, *columns, text_column, console=stderr, auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("starting", total=total)
        yield lambda done, text: bar.update(task, completed=done, description=text, refresh=True)


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)))
