"""How figures look, and how they become part of a page or a file."""

import io
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from sojourn.storage.files import write_atomically

Draw = Callable[[Axes], None]

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#555555", "#b8a800"]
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


def render(draw: Draw, kind: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, file = Figure(figsize=(4.6, 3)), io.BytesIO()
        draw(figure.add_axes((0.14, 0.15, 0.83, 0.8)))
        figure.savefig(
            file, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None}
        )
    return file.getvalue()


def write_page(
    path: Path,
    template: str,
    figures: Mapping[str, tuple[str, Draw]],
    exports: Iterable[str],
    **values: Any,
) -> None:
    """`figures` maps a file's stem to a title and the function that draws it."""
    inline = []
    for stem, (title, draw) in figures.items():
        svg = render(draw, "svg").decode()
        inline.append((title, Markup(svg[svg.index("<svg") :])))  # Matplotlib has escaped its text
        for kind in exports:
            (path.parent / "figures").mkdir(exist_ok=True)
            write_atomically(path.parent / "figures" / f"{stem}.{kind}", render(draw, kind))
    write_atomically(path, _PAGES.get_template(template).render(figures=inline, **values).encode())
