"""The commands of `sojourn scheduler`, which train, evaluate and serve schedulers."""

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sojourn.cli.terminal import (
    ConfigFile,
    Host,
    Pairs,
    configuration,
    plain_errors,
    progress,
    quieten_flower,
)

if TYPE_CHECKING:
    from sojourn.config import Config
    from sojourn.lab.evaluation import Figures

app = typer.Typer(help="Train, compare and serve schedulers.", no_args_is_help=True)

COLUMNS = {
    "round_s": ("Round, s", ".1f"),
    "delivery": ("Delivered", ".1%"),
    "useful_steps": ("Useful steps", ".0f"),
    "wasted_j": ("Wasted, J", ".1f"),
    "jain": ("Jain", ".3f"),
    "reward": ("Reward", ".2f"),
    "decision_ms": ("Decision, ms", ".2f"),
}


class Encoder(StrEnum):
    MAMBA = "mamba"
    LSTM = "lstm"
    TRANSFORMER = "transformer"


@app.command()
def train(
    out: Annotated[Path, typer.Option(help="Write the weights and the learning curves here.")],
    file: ConfigFile = None,
    pairs: Pairs = None,
    encoder: Annotated[
        Encoder, typer.Option(help="The policy reads the vehicles with this kind of network.")
    ] = Encoder.MAMBA,
    paper: Annotated[
        bool,
        typer.Option(
            help="Use the MR-VFL paper's sizes: 4×256 for the actor, 3×128 for the critic."
        ),
    ] = False,
    episodes: Annotated[
        int, typer.Option(min=2, help="Learn from this many simulated runs.")
    ] = 120,
    predictor: Annotated[
        bool, typer.Option(help="First train a predictor of sojourn times.")
    ] = False,
) -> None:
    """Train a scheduling policy on `traffic.source`, or else on a mix of generated roads."""
    with plain_errors():
        config = _on_long_rounds(configuration(file, pairs))
        quieten_flower()
        from sojourn.lab import training

        with progress("Episode", episodes) as advance:
            for row in training.train(config, out, encoder.value, paper, episodes, predictor):
                advance(
                    row["episode"],
                    f"{row['phase']}, loss {row['loss']:.3f}, Jain {row['jain']:.2f}",
                )
    typer.echo(
        f"Use it with: --set scheduler.name=mamba --set scheduler.policy={out / training.POLICY}"
    )


@app.command()
def evaluate(
    file: ConfigFile = None,
    pairs: Pairs = None,
    schedulers: Annotated[
        str, typer.Option(help="Compare these schedulers, as names or URLs with commas.")
    ] = ("mamba,greedy,random,filter,oort,feddate,planner,clairvoyant"),
    seeds: Annotated[int, typer.Option(min=1, help="Average over this many seeds.")] = 5,
    adaptability: Annotated[
        bool, typer.Option(help="Also run the MR-VFL paper's stress test.")
    ] = True,
) -> None:
    """Compare schedulers on identical traffic. No model is trained, so this is quick."""
    with plain_errors():
        config = _on_long_rounds(configuration(file, pairs))
        quieten_flower()
        from sojourn.lab import evaluation

        names = [name.strip() for name in schedulers.split(",")]
        cases = list(evaluation.worlds(config, seeds))
        _header("Scheduler", *(title for title, _ in COLUMNS.values()))
        results = {}
        for name, runs in evaluation.compare(cases, names):
            results[name] = evaluation.mean_of(runs)
            _row(name, *_cells(results[name]))
        if "mape" in (first := results[names[0]]):
            typer.echo(
                f"\nSojourn MAPE {first['mape']:.1%}, kinematic {first['kinematic_mape']:.1%}. "
                f"The safe figure was too long {first['overestimated']:.1%} of the time."
            )
        if adaptability:
            typer.echo("\nUseful steps a second under stress, as a share of those without:\n")
            tested = [name for name in names if name not in evaluation.YARDSTICKS][:2]
            _header("Scheduler", "Stress", *(f"{shift:.0%}" for shift in evaluation.SHIFTS))
            for name in tested:
                for stress, kept in evaluation.adaptability(cases, name, results[name]):
                    _row(name, stress, *(f"{share:.0%}" for share in kept))


@app.command()
def serve(
    file: ConfigFile = None,
    pairs: Pairs = None,
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Listen on this port.")] = 8470,
) -> None:
    """Serve the scheduler that `scheduler.name` names, over HTTP.

    On any address but loopback, it needs a token in SOJOURN_SCHEDULER_TOKEN.
    """
    with plain_errors():
        config = configuration(file, pairs)
        from sojourn.scheduler import factory
        from sojourn.scheduler.service import remote, server

        token = os.environ.get(remote.TOKEN_VARIABLE, "")
        server.serve(lambda: factory.build_scheduler(config), host, port, token)


def _on_long_rounds(config: "Config") -> "Config":
    """Default to the paper's recipe, whose rounds are so long that vehicles leave in them."""
    from sojourn.config import settings

    return settings.load(config, {"strategy.recipe": config.strategy.recipe or "paper"})


def _cells(figures: "Figures") -> list[str]:
    return [format(figures[k], form) if k in figures else "" for k, (_, form) in COLUMNS.items()]


def _header(*titles: str) -> None:
    _row(*titles)
    _row(*["-" * 12] * len(titles))


def _row(*cells: str) -> None:
    typer.echo("| " + " | ".join(f"{cell:12}" for cell in cells) + " |")
