"""Layout, colors, label escaping and file output for all figures."""

import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from eegdrive_bids.core.errors import build_name_error
from eegdrive_bids.core.files import PathLike, write_atomically

#: Okabe and Ito's palette, which is safe for the common color vision deficiencies.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
GRAY = "#666666"
DPI = 150
#: The widths of one, one and a half, and two journal columns, in inches.
SINGLE_COLUMN, MEDIUM_COLUMN, DOUBLE_COLUMN = 3.5, 5.5, 7.2
FONT_SIZE = 8
SYNTHETIC_LABEL = "SYNTHETIC DATA"
SUBJECT_DOT: dict[str, Any] = dict(ls="", marker="o", ms=3, color=GRAY, alpha=0.55, mew=0)
SUBJECT_LINE: dict[str, Any] = {"linewidth": 0.5, "alpha": 0.3}
_MARKERS = "os^Dv"
_PADDING: dict[str, Any] = {"w_pad": 0.06, "h_pad": 0.06}
# Omitting the date makes the files reproducible.
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"pil_kwargs": {"compress_level": 3}},
    ".svg": {"metadata": {"Date": None}},
    ".pdf": {"metadata": {"CreationDate": None}},
}


def escape_label(text: str, width: int = 28) -> str:
    """Wrap ``text`` to ``width`` characters, and escape it for matplotlib's mathtext parser."""
    printable = "".join(char if char.isprintable() else " " for char in text)
    return textwrap.fill(printable, width, max_lines=3, placeholder="…").replace("$", r"\$")


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and marker of the series at ``index``."""
    return {"color": COLORS[index % len(COLORS)], "marker": _MARKERS[index % len(_MARKERS)]}


def create_figure(title: str, synthetic: bool, width: float, height: float) -> Figure:
    """Create a figure without pyplot. ``width`` and ``height`` are in inches."""
    figure = Figure((width, height), layout=ConstrainedLayoutEngine(**_PADDING))
    heading = f"{SYNTHETIC_LABEL}: {title}" if synthetic else title
    figure.suptitle(escape_label(heading, int(width * 12)), fontsize=9, fontweight="bold")
    return figure


def add_panels(figure: Figure, row_count: int, column_count: int, **options: Any) -> np.ndarray:
    """Add a grid of axes without top and right spines, shape (rows, columns)."""
    grid = figure.subplots(row_count, column_count, squeeze=False, **options)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        set_font_sizes(axes)
    return grid


def set_font_sizes(axes: Axes) -> None:
    """Size the axis and tick labels for a figure that is printed at its own width."""
    axes.tick_params(labelsize=FONT_SIZE - 1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(FONT_SIZE)


def format_panel_letter(index: int) -> str:
    """Return ``(a)`` for the first panel. After ``(z)`` comes ``(aa)``."""
    return f"({ascii_lowercase[index % 26] * (1 + index // 26)})"


def set_panel_title(axes: Axes, index: int, title: str, width: int = 40) -> None:
    """Title the panel at ``index`` with its letter. Each line of ``title`` wraps at ``width``."""
    lines = f"{format_panel_letter(index)} {title}".splitlines()
    text = "\n".join(escape_label(line, width) for line in lines)
    axes.set_title(text, loc="left", fontsize=FONT_SIZE)


def add_colorbar(figure: Figure, image: ScalarMappable, label: str, **options: Any) -> None:
    """Add a colorbar. ``options`` are those of ``Figure.colorbar``."""
    set_font_sizes(figure.colorbar(image, label=label, **options).ax)


def add_legend(figure: Figure, entries: Sequence[tuple[Artist, str]]) -> None:
    """Add a legend below the axes. Labels are passed explicitly, so ``_name`` is not skipped."""
    labels = [escape_label(label, 40) for _, label in entries]
    entry_inches = 0.55 + 0.06 * max(map(len, labels))
    figure.legend(
        [handle for handle, _ in entries],
        labels,
        loc="outside lower center",
        ncols=max(1, round(figure.get_figwidth() / entry_inches - 0.3)),
        frameon=False,
        fontsize=FONT_SIZE,
    )


def save_figure(figure: Figure, path: PathLike) -> None:
    """Write a figure atomically.

    Parameters
    ----------
    figure
        Any matplotlib figure.
    path
        The output file. Its suffix selects PNG (150 dpi), SVG or PDF.

    Examples
    --------
    >>> figures.save_figure(figures.plot_scores("results"), "scores.pdf")
    """
    suffix = Path(path).suffix.lower()
    if suffix not in _SAVE_OPTIONS:
        raise build_name_error("figure format", suffix, _SAVE_OPTIONS)
    with (
        write_atomically(path) as temporary,
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "eegdrive"}),
        _ignore_missing_glyphs(),
    ):
        figure.savefig(temporary, dpi=DPI, **_SAVE_OPTIONS[suffix])


def freeze_layout(figure: Figure) -> None:
    """Compute the layout once, so that saving does not repeat it for each format."""
    figure.set_dpi(DPI)
    with _ignore_missing_glyphs():
        ConstrainedLayoutEngine(**_PADDING).execute(figure)
        figure.set_layout_engine(None)


@contextmanager
def _ignore_missing_glyphs() -> Iterator[None]:
    """Allow names in scripts that the bundled font lacks. An SVG keeps them as text."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield
