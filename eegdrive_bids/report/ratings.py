"""Figures 6 to 8: ratings over time, by complexity, and on the circumplex of affect."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from eegdrive_bids.analysis import ratings
from eegdrive_bids.analysis.groups import sort_labels
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.evaluation.statistics import ALPHA
from eegdrive_bids.report import style
from eegdrive_bids.report.formatting import format_target
from eegdrive_bids.report.style import GRAY, escape_label

#: With more complexities than this, Figure 7 marks differences between adjacent ones only.
_MAX_ALL_PAIRS_LEVELS = 4
_QUADRANTS = {(1, 1): "excited", (-1, 1): "tense", (-1, -1): "bored", (1, -1): "relaxed"}


def plot_ratings_over_time(study: StudySummary) -> Figure:
    """Draw Figure 6."""
    table = ratings.summarize_ratings_over_time(study)
    column = table.columns[2]
    span = "driven in the session" if column == "session_minute" else "in the drive"
    figure = _create_rating_figure(study, "Ratings over time (mean ± standard error)")
    for axes, index, rows in _iterate_series(figure, study, table):
        (line,) = axes.plot(
            rows[column], rows["mean"], ms=2.5, lw=1.2, **style.get_series_style(index)
        )
        low, high = rows["mean"] - rows["se"], rows["mean"] + rows["se"]
        axes.fill_between(rows[column], low, high, color=line.get_color(), alpha=0.2, lw=0)
        axes.set(xlabel=f"Time {span} (min)", xlim=(0, 1.03 * table[column].max()))
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    return figure


def plot_ratings_by_complexity(study: StudySummary) -> Figure:
    """Draw Figure 7."""
    table = ratings.summarize_ratings_by_complexity(study)
    tests = ratings.compare_complexities(study).query(f"p_holm <= {ALPHA}")
    levels = sort_labels(table["complexity"])
    tests = tests.assign(high=tests["complexity"].map(levels.index))
    tests = tests.assign(low=tests["against"].map(levels.index))
    if len(levels) > _MAX_ALL_PAIRS_LEVELS:
        tests = tests[tests["high"] - tests["low"] == 1]
    center_index = (study.ratings["scenario"].nunique() - 1) / 2
    title = "Ratings by complexity (mean ± standard error)"
    bar = Line2D([], [], color=GRAY, marker="|", linewidth=1), f"Differ (Holm p ≤ {ALPHA})"
    subject = Line2D([], [], color=GRAY, **style.SUBJECT_LINE), "One subject"
    figure = _create_rating_figure(study, title, subject, *([bar] if len(tests) else []))
    for axes, index, rows in _iterate_series(figure, study, table):
        ordered = rows.set_index("complexity").reindex(levels)
        options = style.get_series_style(index)
        positions = np.arange(len(levels)) + 0.08 * (index - center_index)
        scale, scenario = rows[["scale", "scenario"]].iloc[0]
        in_scenario = study.ratings[study.ratings["scenario"] == scenario]
        means = in_scenario.pivot_table(scale, "complexity", "subject").reindex(levels)
        # One line with gaps draws faster than a line per subject.
        x_values = np.tile([*positions, np.nan], means.shape[1])
        y_values = np.vstack([means, np.full(means.shape[1], np.nan)]).ravel("F")
        axes.plot(x_values, y_values, color=options["color"], **style.SUBJECT_LINE)
        axes.errorbar(
            positions, ordered["mean"], ordered["se"], capsize=2, ms=4, zorder=3, **options
        )
        labels = [escape_label(level, 12) for level in levels]
        axes.set_xticks(range(len(levels)), labels, rotation=45 * (len(levels) > 5))
        axes.set(xlabel="Complexity", xlim=(-0.4, len(levels) - 0.6))
        bars = tests[tests["scale"] == scale].reset_index()
        for test in bars[bars["scenario"] == scenario].itertuples():
            heights = [0.97 - 0.25 * test.Index / max(len(bars), 6)] * 2
            color, transform = options["color"], axes.get_xaxis_transform()
            axes.plot([test.high, test.low], heights, "|-", c=color, lw=1, transform=transform)
    return figure


def plot_circumplex(study: StudySummary) -> Figure:
    """Draw Figure 8."""
    table, scenarios = ratings.summarize_affect(study), sort_labels(study.ratings["scenario"])
    title = "Each subject's mean valence and arousal"
    width = style.DOUBLE_COLUMN if len(scenarios) > 1 else style.SINGLE_COLUMN
    figure = style.create_figure(title, study.synthetic, width, 0.9 + width / len(scenarios))
    for index, axes in enumerate(style.add_panels(figure, 1, len(scenarios)).flat):
        means = table.loc[table["scenario"] == scenarios[index], ["valence", "arousal"]]
        _draw_circumplex(axes, study.scales["valence"], study.scales["arousal"])
        axes.plot(*means.to_numpy().T, ls="", ms=4, alpha=0.6, **style.get_series_style(index))
        (cross,) = axes.plot(*means.mean(), "k+", markersize=14, markeredgewidth=1.8)
        style.set_panel_title(axes, index, f"{scenarios[index]} (n = {len(means)})".strip())
    dot = Line2D([], [], ls="", marker="o", color=GRAY)
    style.add_legend(figure, [(dot, "One subject"), (cross, "Mean over subjects")])
    return figure


def _create_rating_figure(study: StudySummary, title: str, *entries: tuple[Line2D, str]) -> Figure:
    """Create a figure with a panel per scale and a legend of the scenarios."""
    scales = ratings.get_graded_scales(study)
    column_count = min(2, len(scales))
    row_count = math.ceil(len(scales) / column_count)
    size = style.DOUBLE_COLUMN if column_count > 1 else style.MEDIUM_COLUMN, 1 + 2.1 * row_count
    figure = style.create_figure(title, study.synthetic, *size)
    grid = list(style.add_panels(figure, row_count, column_count).flat)
    for index, (axes, (name, scale)) in enumerate(zip(grid, scales.items(), strict=False)):
        style.set_panel_title(axes, index, format_target(name))
        if scale.continuous:
            axes.set_ylabel(escape_label(f"Value ({scale.unit or 'no unit'})"))
        else:
            axes.set(ylabel=f"Rating ({scale.min} to {scale.max})", ylim=_compute_limits(scale))
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    for unused in grid[len(scales) :]:
        unused.remove()
    has_rating = study.ratings[list(scales)].notna().any(axis=1)
    counts = study.ratings["subject"].where(has_rating).groupby(study.ratings["scenario"]).nunique()
    names = sort_labels(counts.index)
    lines = [Line2D([], [], **style.get_series_style(index)) for index in range(len(names))]
    labels = [f"{name or 'all subjects'} (n = {counts[name]})" for name in names]
    style.add_legend(figure, [*zip(lines, labels, strict=True), *entries])
    return figure


def _iterate_series(
    figure: Figure, study: StudySummary, table: pd.DataFrame
) -> Iterator[tuple[Axes, int, pd.DataFrame]]:
    """Yield the axes, scenario index and rows of each line."""
    axes_by_scale = dict(zip(ratings.get_graded_scales(study), figure.axes, strict=True))
    scenarios = sort_labels(study.ratings["scenario"])
    for (scale, scenario), rows in table.groupby(["scale", "scenario"]):
        yield axes_by_scale[scale], scenarios.index(scenario), rows


def _compute_limits(scale: Scale) -> tuple[float, float]:
    margin = 0.04 * (scale.max - scale.min)
    return scale.min - margin, scale.max + margin


def _draw_circumplex(axes: Axes, valence: Scale, arousal: Scale) -> None:
    center = (valence.min + valence.max) / 2, (arousal.min + arousal.max) / 2
    size = valence.max - valence.min, arousal.max - arousal.min
    axes.add_patch(Ellipse(center, *size, fill=False, color=GRAY, linewidth=0.8))
    axes.axvline(center[0], color=GRAY, linewidth=0.6)
    axes.axhline(center[1], color=GRAY, linewidth=0.6)
    for (x, y), label in _QUADRANTS.items():
        position = 0.5 + 0.41 * x, 0.5 + 0.45 * y
        axes.text(
            *position, label, transform=axes.transAxes, ha="center", va="center", color=GRAY, size=7
        )
    axes.set(xlim=_compute_limits(valence), ylim=_compute_limits(arousal))
    for axis, name, scale in ((axes.xaxis, "Valence", valence), (axes.yaxis, "Arousal", arousal)):
        axis.set_label_text(f"{name} ({scale.min} to {scale.max})")
        axis.set_major_locator(MaxNLocator(5, integer=True))
