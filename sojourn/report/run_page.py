"""The report of one run."""

import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator

from sojourn.privacy.budget import Budget, rounded_up
from sojourn.report.drawing import AXIS_TITLES, COLOURS, label_score, score_figures, write_page
from sojourn.report.records import RunRecords
from sojourn.scheduler.objective import jain_index

MAX_POINTS, MAX_TIMELINE_ROWS, EPSILON_POINTS = 1500, 40_000, 6
MAX_PLACES = 4000
MOTION_LABELS = {
    "constant_velocity_fde_m": "constant velocity, at 3 s",
    "fde_m": "the model, at 3 s (FDE)",
    "ade_m": "the model, over 1 to 3 s (ADE)",
}
_TIMELINE = ("round", "vehicle", "start_s", "downloaded_s", "trained_s", "upload_s", "end_s")


def write(folder: Path, summary: dict[str, Any] | None = None, exports: Iterable[str] = ()) -> Path:
    run = RunRecords(folder, summary) if summary else RunRecords.read(folder)
    figures = score_figures(partial(_curve, run), run.score, run.is_radio)
    if not run.is_radio:
        figures |= {
            "outcomes": ("What became of the updates", partial(_outcomes, run)),
            "sojourn": ("Predicted against true sojourn", partial(_sojourn, run)),
            "fairness": ("Fairness", partial(_fairness, run)),
            "bytes": ("Bytes on the air", partial(_spent, run, "bytes", 1e6, "MB")),
            "energy": ("Energy of the vehicles", partial(_spent, run, "energy_j", 1e3, "kJ")),
        }
    if run.is_wrapped and not np.isfinite(run.attempts["predicted_sojourn_s"]).any():
        del figures["sojourn"]  # Flower's strategies predict none
    if "constant_velocity_fde_m" in run.summary["metrics"]:
        figures["motion"] = ("Error of the predicted position", partial(_motion, run))
    if run.collected and run.collected["places"]:
        figures["collected"] = ("Where the data was collected", partial(_collected, run))
    if run.summary["budget"]:
        figures["privacy"] = ("Privacy spent", partial(_privacy, run))
    path = folder / "report.html"
    values = {
        "name": folder.name,
        "summary": run.summary,
        "config": run.config,
        "on_road": not run.is_radio,
        "epsilon": rounded_up(math.inf if (spent := run.summary["epsilon"]) is None else spent),
    }
    write_page(
        path, "run.html", figures, exports, data=_timeline(run) | {"scene": run.scene}, **values
    )
    return path


def _thinned(count: int) -> Any:
    return np.unique(np.linspace(0, count - 1, min(count, MAX_POINTS)).astype(int))


def _curve(run: RunRecords, score: str, against: str, axes: Axes) -> None:
    x, y = run.curve(against, score)
    axes.plot(x[rows := _thinned(len(x))], y[rows], marker="o" if len(x) < 10 else None)
    label_score(axes, score, against)


def _motion(run: RunRecords, axes: Axes) -> None:
    for name, label in MOTION_LABELS.items():
        x, y = run.curve("virtual_s", name) if name in run.rounds else (np.empty(0),) * 2
        axes.plot(x[rows := _thinned(len(x))], y[rows], label=label)
    axes.set(xlabel=AXIS_TITLES["virtual_s"], ylabel="Test error, m", ylim=(0, None))
    axes.legend(loc="lower left")


def _collected(run: RunRecords, axes: Axes) -> None:
    """Draw each place as a dot whose area follows its amount, in the colour of its district."""
    assert run.collected
    places = np.array(run.collected["places"])
    total, districts = places[:, 2].sum(), len(set(places[:, 3]))
    x_m, y_m, amounts, numbers = places[np.argsort(-places[:, 2])[:MAX_PLACES]].T
    areas = 1 + 14 * np.minimum(amounts / np.quantile(amounts, 0.95), 2)
    colours = [COLOURS[int(number) % len(COLOURS)] for number in numbers]
    axes.scatter(x_m, y_m, areas, colours, linewidths=0, alpha=0.7)
    for centre_m in run.scene["units_m"] if run.scene["radius_m"] else ():
        axes.add_patch(Circle(centre_m, run.scene["radius_m"], fill=False, lw=0.6, ls="--"))
    where = ", coloured by district" if districts > 1 else ""
    axes.set_title(f"{total:,.0f} {run.collected['unit']}{where}; dashes show coverage", size=8)
    axes.set(xlabel="East, m", ylabel="North, m", position=(0.16, 0.15, 0.81, 0.76))
    axes.set_aspect("equal", "datalim")


def _outcomes(run: RunRecords, axes: Axes) -> None:
    counts = dict(sorted(run.summary["outcomes"].items(), key=lambda item: item[1]))
    colours = [COLOURS[2 if name == "delivered" else 3] for name in counts]
    axes.bar_label(axes.barh(list(counts), list(counts.values()), color=colours), padding=2)
    axes.set(xlabel="Updates", position=(0.23, 0.15, 0.68, 0.8))


def _sojourn(run: RunRecords, axes: Axes) -> None:
    true_s, predicted_s = run.true_sojourn_s(), run.attempts["predicted_sojourn_s"]
    known = np.flatnonzero(np.isfinite(true_s + predicted_s))
    known, lost = known[_thinned(len(known))], run.attempts["outcome"] == "left-coverage"
    for rows, label, colour in (
        (known[~lost[known]], "stayed", 0),
        (known[lost[known]], "left too soon", 3),
    ):
        axes.plot(true_s[rows], predicted_s[rows], ".", ms=3, color=COLOURS[colour], label=label)
    axes.axline((0, 0), slope=1, color="grey", linewidth=0.7)
    axes.set(xlabel="True sojourn, s", ylabel="Predicted, on the safe side, s")
    axes.legend(loc="lower right", frameon=True)


def _fairness(run: RunRecords, axes: Axes) -> None:
    delivered = run.attempts["vehicle"][run.attempts["outcome"] == "delivered"].astype(int)
    counts = np.bincount(delivered, minlength=int(run.config["fleet.size"]))
    edges = np.linspace(-0.5, counts.max() + 0.5, min(counts.max() + 2, 40))
    axes.hist(counts, edges.tolist(), rwidth=0.85, label=f"Jain's index {jain_index(counts):.2f}")
    axes.set(xlabel="Updates delivered", ylabel="Vehicles")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(handlelength=0)


def _spent(run: RunRecords, column: str, per_unit: float, unit: str, axes: Axes) -> None:
    order = np.argsort(run.attempts["end_s"])
    amounts, rows = np.nan_to_num(run.attempts[column][order]) / per_unit, _thinned(len(order))
    useful = run.attempts["outcome"][order] == "delivered"
    layers = [(amounts * share).cumsum()[rows] for share in (useful, ~useful)]
    axes.stackplot(
        run.attempts["end_s"][order][rows],
        layers,
        labels=["delivered", "lost"],
        colors=COLOURS[2:4],
    )
    axes.set(xlabel=AXIS_TITLES["virtual_s"], ylabel=f"So far, {unit}")
    axes.legend(loc="upper left")


def _privacy(run: RunRecords, axes: Axes) -> None:
    budget, rounds = Budget(**run.summary["budget"]), run.rounds
    rows = np.unique(np.linspace(0, len(rounds["round"]) - 1, EPSILON_POINTS).astype(int))
    spent = [budget.epsilon_after(int(steps)) for steps in rounds["private_steps"][rows]]
    axes.plot(rounds["virtual_s"][rows], spent, marker="o", label="largest of any vehicle")
    axes.axhline(budget.epsilon, color="grey", linewidth=0.7, label="budget")
    axes.set(xlabel=AXIS_TITLES["virtual_s"], ylabel=f"ε at δ = {budget.delta:g}", ylim=(0, None))
    axes.legend(loc="lower right")


def _timeline(run: RunRecords) -> dict[str, Any]:
    """Return the attempts for the page's script. A long run keeps only every n-th round."""
    attempts = run.attempts
    stride = 1 + len(attempts["round"]) // MAX_TIMELINE_ROWS
    rows = np.flatnonzero((attempts["round"] - 1) % stride == 0)[: 2 * MAX_TIMELINE_ROWS]
    outcomes, codes = np.unique(attempts["outcome"][rows], return_inverse=True)
    table = np.column_stack([*(attempts[name][rows] for name in _TIMELINE), codes]).round(2)
    cells = [[None if np.isnan(cell) else cell for cell in row] for row in table.tolist()]
    return {"attempts": cells, "outcomes": outcomes.tolist(), "stride": stride}
