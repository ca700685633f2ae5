"""The top-level commands."""

import json
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from sojourn.cli import deploy, scheduler
from sojourn.cli.terminal import (
    ConfigFile,
    Pairs,
    configuration,
    keys_of,
    plain_errors,
    print_table,
    progress,
    quieten_flower,
)
from sojourn.errors import InputError, RunFailedError

app = typer.Typer(
    help="Sojourn does federated learning with vehicles that drive out of range.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(scheduler.app, name="scheduler")
app.add_typer(deploy.app, name="deploy")

Target = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="Report the time taken to reach this accuracy, as 0.75."),
]


class Format(StrEnum):
    SVG = "svg"
    PDF = "pdf"


@app.command()
def run(
    file: ConfigFile = None,
    pairs: Pairs = None,
    out: Annotated[Path | None, typer.Option(help="Write the results to this run folder.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out from its checkpoint.")
    ] = False,
) -> None:
    """Simulate a fleet on this machine's cores.

    The settings come from a TOML file or from an app's folder. If you name neither and the working
    folder is an app, its settings are used.
    """
    with plain_errors():
        if resume and out and not file and (out / "config.toml").is_file():
            file = out / "config.toml"
        config = configuration(file, pairs, {"out": out} if out else None)
        quieten_flower()
        from sojourn.server.unused_settings import Changes
        from sojourn.simulation.local import simulate_changed

        changes = Changes(overridden=keys_of(pairs))
        with progress("Round", None if config.until_s else config.rounds) as advance:
            summary = simulate_changed(
                config, changes, lambda row: advance(row["round"], _progress_text(row)), resume
            )
    typer.echo(summary.describe())
    if summary.stop_reason == "interrupted":
        raise typer.Exit(130)


@app.command()
def compare(
    out: Annotated[Path, typer.Option(help="Write the runs, results.csv and the report here.")],
    file: ConfigFile = None,
    pairs: Pairs = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,C", help="Try each of these values for one setting."),
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, help="Run each combination with this many seeds.")
    ] = 3,
    target: Target = None,
) -> None:
    """Run every combination of the varied settings, and compare the results.

    All runs end at the same virtual time, which is `until-s`, or else the time that the first
    combination needs for its rounds. Set `rounds` to compare after equal rounds instead. A finished
    run is repeated only if its data, traffic or code has changed. The file may also list the
    values to vary, in a table `compare`.
    """
    with plain_errors():
        quieten_flower()
        from sojourn.config import settings
        from sojourn.lab import comparison
        from sojourn.report import comparison_page

        base, listed = configuration(file, pairs), settings.read_comparison(file) if file else {}
        given = settings.parse_pairs(vary or [])
        varied = {key: [value.strip() for value in text.split(",")] for key, text in given.items()}
        cases = comparison.plan(base, listed | varied, seeds, out)
        overridden = keys_of(pairs)
        by_rounds = "rounds" in {*overridden, *cases[0].varied, *settings.chosen_keys(file)}
        with progress("Run", len(cases)) as advance:
            failures = comparison.run_all(cases, overridden, base.workers, by_rounds, advance)
        for name, error in failures:
            if isinstance(error, InputError):
                raise InputError(f"{name}: {error}")
        if not (ended := comparison.ended_runs(cases)):
            raise failures[0][1]
        comparison.write_results(cases, out)
        print_table(comparison_page.write(ended, out / "report.html", target, ("svg", "pdf")))
        typer.echo(f"Results in {out / 'results.csv'}, {out / 'report.html'} and {out / 'figures'}")
        if failures:
            name, error = failures[0]
            raise RunFailedError(f"{len(failures)} of {len(cases)} runs failed. {name}: {error}")


@app.command()
def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Report on these run or comparison folders."),
    ],
    export: Annotated[
        list[Format] | None, typer.Option(help="Also save each figure as a file of this format.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write the report of several runs to this folder.")
    ] = None,
    target: Target = None,
) -> None:
    """Write a run's report again, or one that compares several runs."""
    with plain_errors():
        from sojourn.report import comparison_page, run_page

        kinds = [kind.value for kind in export or []]
        runs = [
            run.parent
            for f in folders
            for run in sorted(f.glob("runs/*/summary.json")) or [f / "run"]
        ]
        if runs == folders[:1]:
            path = run_page.write(runs[0], exports=kinds)
        else:
            path = (
                out or (folders[0] if len(folders) == 1 else Path("comparison"))
            ) / "report.html"
            path.parent.mkdir(parents=True, exist_ok=True)
            print_table(comparison_page.write(runs, path, target, kinds))
    typer.echo(path)


@app.command()
def traffic(
    source: Annotated[str, typer.Argument(help="The source is grid, highway, a file or a folder.")],
    pairs: Pairs = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Show a traffic source's vehicles, extent, coverage and sojourn times.

    SOURCE is grid, highway, a file or a folder.
    """
    with plain_errors():
        config = configuration(None, pairs, {"traffic.source": source})
        from sojourn.simulation.placement import survey

        facts = survey(config)
    lines = (f"{name:32} {value}" for name, value in facts.items())
    typer.echo(json.dumps(facts, indent=2) if as_json else "\n".join(lines))


@app.command()
def hardware(file: ConfigFile = None, pairs: Pairs = None) -> None:
    """Time a task's steps on this machine, and print the fleet settings that simulate it.

    It takes the settings of `run`, and spends no privacy budget. The output is TOML.
    """
    with plain_errors():
        config = configuration(file, pairs)
        quieten_flower()
        from sojourn.lab.hardware import measure

        found = measure(config)
    typer.echo(f"# A step {'with' if config.privacy.enabled else 'without'} DP, on this machine:")
    for size, *times_ms in zip(
        found.batch_sizes, found.measured_ms, found.simulated_ms, strict=True
    ):
        typer.echo("# batch of {}: {:.2f} ms, simulated as {:.2f}".format(size, *times_ms))
    if abs(found.simulated_ms / found.measured_ms - 1).max() > 0.2:
        typer.echo("# These times are far from a line. If the machine was busy, measure again.")
    typer.echo("[fleet]")
    for key, value in found.fleet.items():
        typer.echo(f"{key.removeprefix('fleet.')} = {value}")
    typer.echo("# Or: " + " ".join(f"--set {key}={value}" for key, value in found.fleet.items()))


@app.command()
def new(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="Write the app to this new or empty folder.")
    ],
) -> None:
    """Write a Flower app with an example task to start from."""
    with plain_errors():
        from sojourn.config import flower_app

        flower_app.new_app(folder)
    typer.echo(
        f"Edit {folder / 'task.py'}. Then: sojourn run {folder}, or: flwr run {folder} --stream"
    )


def _progress_text(row: Mapping[str, Any]) -> str:
    text = f"{row['virtual_s']:.0f} s, delivered {row['delivered']}/{row['scheduled']}"
    text += f", reward {row['reward']:.3f}" if "reward" in row else ""
    return text + (f", accuracy {row['accuracy']:.1%}" if "accuracy" in row else "")
