"""The style and the figures that all reports share, and how they become a page or a file."""

import io
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sojourn.storage.files import write_atomically

Draw = Callable[[Axes], None]
Figures = dict[str, tuple[str, Draw]]  # by file name: a title, and the function that draws it

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#555555", "#b8a800"]
AXIS_TITLES = {"virtual_s": "Virtual time, s", "round": "Round"}
RADIO_TITLES = {
    "throughput_mbps": "Throughput, Mbit/s",
    "latency_ms": "Latency of a task, ms",
    "energy_mj": "Energy of a task, mJ",
    "fairness": "Jain's fairness",
}
_STYLE: Any = {
    "text.parse_math": False,  # names from users' files stay text
    "svg.fonttype": "none",
    "svg.hashsalt": "sojourn",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "axes.prop_cycle": cycler(color=COLOURS),
}
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("sojourn.report"), autoescape=True, undefined=jinja2.StrictUndefined
)


def score_figures(plot: Callable[[str, str, Axes], None], score: str, is_radio: bool) -> Figures:
    """Return the figures that both pages have. `plot` draws one column against another."""
    title = score.capitalize()
    figures: Figures = {
        "score-by-time": (f"{title} against virtual time", partial(plot, score, "virtual_s")),
        "score-by-round": (f"{title} against rounds", partial(plot, score, "round")),
    }
    for name, title in RADIO_TITLES.items() if is_radio else ():
        figures[name] = (title, partial(plot, name, "round"))
    return figures


def label_score(axes: Axes, score: str, against: str) -> None:
    axes.set(xlabel=AXIS_TITLES[against], ylabel=RADIO_TITLES.get(score, f"Test {score}"))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if score == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def render(draw: Draw, kind: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, file = Figure(figsize=(4.6, 3)), io.BytesIO()
        draw(figure.add_axes((0.14, 0.15, 0.83, 0.8)))
        figure.savefig(
            file, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None}
        )
    return file.getvalue()


def write_page(
    path: Path, template: str, figures: Figures, exports: Iterable[str], **values: Any
) -> None:
    """Write a page with its figures inline, and also as files in each format of `exports`."""
    inline = []
    for stem, (title, draw) in figures.items():
        svg = render(draw, "svg").decode()
        inline.append((title, Markup(svg[svg.index("<svg") :])))  # Matplotlib has escaped its text
        for kind in exports:
            (path.parent / "figures").mkdir(exist_ok=True)
            write_atomically(path.parent / "figures" / f"{stem}.{kind}", render(draw, kind))
    write_atomically(path, _PAGES.get_template(template).render(figures=inline, **values).encode())
