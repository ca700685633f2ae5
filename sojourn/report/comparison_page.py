"""The report of many runs, grouped by the settings in which they differ."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray
from scipy import stats

from sojourn.config import recipes, settings
from sojourn.errors import InputError
from sojourn.report.drawing import label_score, score_figures, write_page
from sojourn.report.records import RunRecords, differing_settings

POINTS = 200
TARGET_SHARE = 0.95  # by default, the target is this much of the best final accuracy
_FOLLOWERS = {*recipes.TUNED, *recipes.TUNED_PRIVATE}  # these often differ because of another key

Groups = dict[str, list[RunRecords]]
Differing = dict[Path, dict[str, settings.Scalar]]


def write(
    folders: Iterable[Path], path: Path, target: float | None = None, exports: Iterable[str] = ()
) -> list[list[str]]:
    """Write the page that compares these runs, and return its table with the header."""
    runs = [RunRecords.read(folder) for folder in folders]
    if len({run.score for run in runs}) != 1:
        raise InputError("These runs cannot be compared: they need one kind of score between them.")
    # A setting that a method does not take can give it the same run twice, which is no new seed.
    differing = differing_settings(runs)
    runs = list({_identity(run, differing): run for run in runs}.values())
    groups, score = _grouped(runs, differing), runs[0].score
    figures = score_figures(partial(_bands, groups), score, all(run.is_radio for run in runs))
    table = _table(groups, differing, score, target)
    write_page(path, "comparison.html", figures, exports, name=path.parent.name, table=table)
    return table


def interval(samples: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the mean over the first axis, and the half-width of its 95% Student's t interval."""
    mean = samples.mean(axis=0)
    if (count := len(samples)) < 2:
        return mean, np.full_like(mean, math.nan)
    return mean, stats.t.ppf(0.975, count - 1) * samples.std(axis=0, ddof=1) / math.sqrt(count)


def time_to_s(run: RunRecords, target: float) -> float:
    times_s, accuracies = run.curve("virtual_s")
    return float(times_s[accuracies >= target].min(initial=math.inf))


def _identity(run: RunRecords, differing: Differing) -> tuple[Any, ...]:
    return *differing[run.folder].values(), run.config["seed"], run.summary[run.score]


def _grouped(runs: list[RunRecords], differing: Differing) -> Groups:
    """Group the runs, and name each group by the few settings that tell it from the others."""
    keys: list[str] = []
    for key in sorted(differing[runs[0].folder], key=lambda key: key in _FOLLOWERS):
        kinds = [
            {tuple(own[k] for k in some) for own in differing.values()}
            for some in (keys, [*keys, key])
        ]
        keys += [key] * (len(kinds[1]) > len(kinds[0]))
    groups: Groups = defaultdict(list)
    for run in runs:
        own = differing[run.folder]
        names = (f"{key}={own[key]}" if len(keys) > 1 else str(own[key]) for key in keys)
        groups[", ".join(names) or "all runs"].append(run)
    return groups


def _bands(groups: Groups, score: str, against: str, axes: Axes) -> None:
    lines = []
    for runs in groups.values():
        curves = [curve for run in runs if len((curve := run.curve(against, score))[0])]
        # Only where every seed has been tested, so that a band is always over all of them.
        start, stop = (
            max((x[0] for x, _ in curves), default=0),
            min((x[-1] for x, _ in curves), default=0),
        )
        grid = np.linspace(start, max(start, stop), POINTS if stop > start else 1)
        mean, half = interval(
            np.array([np.interp(grid, x, y) for x, y in curves] or [grid * math.nan])
        )
        lines += axes.plot(grid, mean, marker=None if stop > start else "o")
        limits = (0, 1) if score == "accuracy" else (-math.inf, math.inf)
        low, high = np.clip([mean - half, mean + half], *limits)
        axes.fill_between(grid, low, high, color=lines[-1].get_color(), alpha=0.18, linewidth=0)
    label_score(axes, score, against)
    axes.legend(lines, [name if len(name) < 48 else f"…{name[-46:]}" for name in groups])


def _table(
    groups: Groups, differing: Differing, score: str, target: float | None
) -> list[list[str]]:
    finals = {
        name: np.array([run.summary[score] for run in runs], float) for name, runs in groups.items()
    }
    if score == "accuracy" and target is None:
        target = (
            math.floor(100 * TARGET_SHARE * max(final.mean() for final in finals.values())) / 100
        )
    header = [
        *(next(iter(differing.values())) or ["Setting"]),
        "Runs",
        "Ended at, virtual s",
        f"Final {score}" + (", %" if score == "accuracy" else ""),
        "Delivered, %",
    ]
    table = [header + ([f"Virtual s to {target:.0%}"] if score == "accuracy" else [])]
    for name, runs in groups.items():
        shares = np.array(
            [run.summary["delivered"] / max(run.summary["scheduled"], 1) for run in runs]
        )
        final = (
            _spread(100 * finals[name], ".1f")
            if score == "accuracy"
            else _spread(finals[name], ".4g")
        )
        if diverged := sum(run.summary["stop_reason"] == "diverged" for run in runs):
            final = f"diverged in {diverged} of {len(runs)}"
        values = [str(value) for value in differing[runs[0].folder].values()] or [name]
        table.append([*values, str(len(runs)), _ends(runs), final, _spread(100 * shares, ".1f")])
        if score == "accuracy":
            times_s = np.array([time_to_s(run, target or 0) for run in runs])
            reached = int(np.isfinite(times_s).sum())
            # A mean over the seeds that got there would flatter a method that often does not.
            table[-1].append(
                _spread(times_s, ".0f")
                if reached == len(runs)
                else f"reached by {reached} of {len(runs)}"
            )
    return table


def _ends(runs: list[RunRecords]) -> str:
    """Say when the runs ended, and also why if they stopped early."""
    times_s = sorted({round(run.summary["virtual_s"]) for run in runs})
    span = f"{times_s[0]} to {times_s[-1]}" if len(times_s) > 1 else str(times_s[0])
    early = {run.summary["stop_reason"] for run in runs} - {"completed", "time-limit"}
    return f"{span} ({', '.join(sorted(early))})" if early else span


def _spread(samples: NDArray[Any], form: str) -> str:
    mean, half = interval(samples)
    return f"{mean:{form}}" + ("" if np.isnan(half) else f" ± {half:{form}}")
