"""Figures of scores and predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from eegdrive_bids.analysis.groups import NotApplicableError
from eegdrive_bids.core.errors import build_name_error
from eegdrive_bids.evaluation import statistics
from eegdrive_bids.evaluation.metrics import CELL_COLUMNS, THRESHOLD
from eegdrive_bids.evaluation.results import Results
from eegdrive_bids.evaluation.statistics import ALPHA
from eegdrive_bids.models.registry import BASELINES
from eegdrive_bids.report import formatting, style
from eegdrive_bids.report.style import (
    COLORS,
    GRAY,
    add_legend,
    add_panels,
    create_figure,
    escape_label,
)

_SCENARIO_COLUMNS = ["train_scenario", "test_scenario"]
_COUNT_COLUMNS = ["low_called_low", "low_called_high", "high_called_low", "high_called_high"]
_TEST_SET_COLUMNS = ["model", "target", "test_scenario", "adapt", "subject"]
_MEAN_STYLES: dict[str, dict[str, Any]] = {
    "significant": {"color": style.COLORS[0], "marker": "D"},
    "other": {"color": style.COLORS[0], "marker": "D", "mfc": "white"},
    "baseline": {"color": "black", "marker": "s", "mfc": "white"},
}


def plot_scores(results: Results, protocol: str | None = None) -> Figure:
    """Draw each subject's score, and the mean with its interval, for one protocol."""
    metric = results.metrics[0]
    cells = _select_protocol(results.summary, protocol)
    figure = _create_figure(results, "Scores with 95% CI", cells, *_compute_dot_plot_size(cells))
    labels = {"significant": "Beats baselines", "other": "Not significant", "baseline": "Baseline"}
    factor, chance = formatting.get_unit_factor(metric), 0.0 if metric == "spearman" else 0.5
    cells = cells.assign(significant=cells["beats_baselines"])
    _draw_dot_plot(figure, cells, results.scores, metric, factor, labels)
    minimum = np.nanmin([chance - 0.2, *results.scores[metric], *cells[f"{metric}_ci_low"]])
    for axes in figure.axes:
        axes.set_xlim(factor * (minimum - 0.03), factor * 1.03)
    _label_x_axes(figure, formatting.METRIC_NAMES[metric], factor * chance)
    return figure


def compute_transfer_gaps(results: Results) -> pd.DataFrame:
    """Return each subject's ``gap`` in the primary metric: within minus across scenarios.

    Both scores come from the same test windows. The cell is the cross-scenario one.
    """
    metric = results.metrics[0]
    scores = results.scores[~results.scores["model"].isin(BASELINES)]
    within = scores.loc[scores["protocol"] == "loso", [*_TEST_SET_COLUMNS, metric]]
    across = scores[scores["train_scenario"] != scores["test_scenario"]]
    pairs = across.merge(within, on=_TEST_SET_COLUMNS, suffixes=("", "_within"))
    gaps = pairs.assign(gap=pairs[f"{metric}_within"] - pairs[metric]).dropna(subset="gap")
    if gaps.empty:
        raise NotApplicableError("No model was scored both within and across scenarios.")
    return gaps[[*CELL_COLUMNS, "subject", "gap"]]


def summarize_transfer_gaps(results: Results) -> pd.DataFrame:
    """Return per cell: ``n_subjects``, the mean ``gap``, its interval, and a one-sided test."""
    rows = []
    for cell, group in compute_transfer_gaps(results).groupby(CELL_COLUMNS, sort=False):
        gaps = group["gap"].to_numpy()
        interval = statistics.compute_mean_interval(gaps)
        rows.append((*cell, len(gaps), *interval, statistics.compute_one_sided_p(gaps)))
    columns = [*CELL_COLUMNS, "n_subjects", "gap", "gap_ci_low", "gap_ci_high", "p"]
    table = pd.DataFrame(rows, columns=columns)
    return table.assign(p_holm=statistics.adjust_p_values_holm(table["p"]))


def plot_transfer_gap(results: Results, protocol: str | None = None) -> Figure:
    """Draw the decrease of each subject's score under a cross-scenario protocol."""
    metric = results.metrics[0]
    cells = _select_protocol(summarize_transfer_gaps(results), protocol)
    size = _compute_dot_plot_size(cells)
    figure = _create_figure(results, "Transfer gap with 95% CI", cells, *size)
    labels = {"significant": f"Loss (Holm p ≤ {ALPHA})", "other": "Not significant"}
    gaps, factor = compute_transfer_gaps(results), formatting.get_unit_factor(metric)
    cells = cells.assign(significant=cells["p_holm"] <= ALPHA)
    _draw_dot_plot(figure, cells, gaps, "gap", factor, labels)
    quantity = "correlation" if metric == "spearman" else "balanced\naccuracy (points)"
    _label_x_axes(figure, f"Loss of {quantity}", 0)
    return figure


def count_confusions(results: Results) -> pd.DataFrame:
    """Count per cell the windows of each true and predicted class, over all subjects and seeds."""
    predictions = results.predictions
    if "probability" not in predictions:
        raise NotApplicableError("The ratings were scored as given, so there are no classes.")
    outcome = 2 * predictions["y_true"].astype(int) + (predictions["probability"] > THRESHOLD)
    flags = pd.DataFrame(outcome.to_numpy()[:, None] == np.arange(4), outcome.index, _COUNT_COLUMNS)
    return flags.groupby([predictions[key] for key in CELL_COLUMNS], sort=False).sum().reset_index()


def plot_confusion(results: Results, counts: pd.DataFrame, protocol: str | None = None) -> Figure:
    """Draw one protocol of `count_confusions`: a row of matrices per model, all in one axes."""
    cells = _select_protocol(counts, protocol)
    rows, models = pd.factorize(cells["model"])
    columns, settings = pd.MultiIndex.from_frame(cells[["target", *_SCENARIO_COLUMNS]]).factorize()
    matrices = cells[_COUNT_COLUMNS].to_numpy().reshape(-1, 2, 2)
    totals = matrices.sum(axis=2, keepdims=True)
    percentages = 100 * matrices / np.where(totals, totals, np.nan)

    widths = style.SINGLE_COLUMN, style.MEDIUM_COLUMN, style.DOUBLE_COLUMN
    width = widths[min(2, len(settings) // 2)]
    size = max(width, 2.4 + 0.6 * len(settings)), 1.5 + 0.5 * len(models)
    figure = _create_figure(results, "Confusion matrices", cells, *size)
    axes = figure.subplots()
    # Each matrix is 4 x 4 pixels, followed by one pixel of padding.
    pixels = np.full((len(models), 5, len(settings), 5), np.nan)
    pixels[rows, :4, columns, :4] = percentages.repeat(2, axis=1).repeat(2, axis=2)
    pixels = pixels.reshape(5 * len(models), -1)[:-1, :-1]
    image = axes.imshow(pixels, cmap="Blues", vmin=0, vmax=100, aspect="auto", interpolation="none")
    for (cell, true, predicted), percentage in np.ndenumerate(percentages):
        position = 5 * columns[cell] + 2 * predicted + 0.5, 5 * rows[cell] + 2 * true + 0.5
        text = "–" if np.isnan(percentage) else f"{percentage:.0f}"
        color = "white" if percentage > 60 else "black"
        axes.text(*position, text, color=color, size=7, ha="center", va="center", in_layout=False)
    names = [
        _format_panel_title(*setting, width=max(10, 50 // len(settings))) for setting in settings
    ]
    _label_matrices(axes, [escape_label(model) for model in models], names)
    style.add_colorbar(figure, image, "Fraction of the true class (%)", ax=axes, pad=0.02)
    return figure


def _label_matrices(axes: Axes, models: list[str], settings: list[str]) -> None:
    for axis, names, class_axis, label in (
        (axes.xaxis, settings, axes.secondary_xaxis("bottom").xaxis, "Predicted class"),
        (axes.yaxis, models, axes.secondary_yaxis("right").yaxis, "True class"),
    ):
        centers = 5 * np.arange(len(names)) + 1.5
        axis.set_ticks(centers, names, fontsize=7)
        class_axis.set_ticks((centers[:, None] + [-1, 1]).ravel(), ["low", "high"] * len(names))
        class_axis.set_tick_params(labelsize=6)
        class_axis.set_label_text(label, fontsize=style.FONT_SIZE)
    axes.xaxis.tick_top()
    for child in (axes, *axes.child_axes):
        child.spines[:].set_visible(False)
        child.tick_params(length=0)


def _format_panel_title(target: str, train: str, test: str, *, width: int) -> str:
    names = formatting.format_target(target), formatting.format_scenarios(train, test)
    return "\n".join(escape_label(name, width) for name in names if name)


def _select_protocol(cells: pd.DataFrame, protocol: str | None) -> pd.DataFrame:
    protocols = list(cells["protocol"].unique())
    if protocol is not None and protocol not in protocols:
        raise build_name_error("protocol", protocol, protocols)
    return cells[cells["protocol"] == (protocol or protocols[0])]


def _create_figure(results: Results, heading: str, cells: pd.DataFrame, *size: float) -> Figure:
    title = f"{heading} ({cells['protocol'].iloc[0]}, adapt: {cells['adapt'].iloc[0]})"
    return style.create_figure(title, results.study.synthetic, *size)


def _compute_dot_plot_size(cells: pd.DataFrame) -> tuple[float, float]:
    row_count = len(cells[_SCENARIO_COLUMNS].drop_duplicates())
    target_count = cells["target"].nunique()
    width = (
        max(style.DOUBLE_COLUMN, 1.4 * target_count) if target_count > 1 else style.MEDIUM_COLUMN
    )
    return width, 1.2 + row_count * (0.5 + 0.24 * cells["model"].nunique())


def _draw_dot_plot(
    figure: Figure,
    cells: pd.DataFrame,
    scores: pd.DataFrame,
    column: str,
    factor: int,
    labels: dict[str, str],
) -> None:
    """Draw ``column`` of ``scores`` as dots, and of ``cells`` as means, by ``significant``."""
    y_positions = {model: y for y, model in enumerate(cells["model"].unique())}
    categories = np.where(cells["significant"], "significant", "other")
    cells = cells.assign(category=np.where(cells["model"].isin(BASELINES), "baseline", categories))
    generator = np.random.default_rng(0)
    for axes, panel_cells in _iterate_panels(figure, cells):
        dots = scores.merge(panel_cells[CELL_COLUMNS])
        heights = dots["model"].map(y_positions) + generator.uniform(-0.25, 0.25, len(dots))
        axes.plot(factor * dots[column], heights, **style.SUBJECT_DOT)
        for category, means in panel_cells.groupby("category"):
            heights = means["model"].map(y_positions)
            low, high = (factor * means[f"{column}_ci_{end}"] for end in ("low", "high"))
            axes.hlines(heights, low, high, color=_MEAN_STYLES[category]["color"], zorder=3)
            axes.plot(
                factor * means[column], heights, ls="", ms=5, zorder=4, **_MEAN_STYLES[category]
            )
        axes.set_yticks(range(len(y_positions)), [escape_label(name, 36) for name in y_positions])
        axes.set_ylim(len(y_positions) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    entries = [(Line2D([], [], **_MEAN_STYLES[name]), label) for name, label in labels.items()]
    style.add_legend(figure, [(Line2D([], [], **style.SUBJECT_DOT), "One subject"), *entries])


def _label_x_axes(figure: Figure, label: str, reference: float) -> None:
    for axes in figure.axes:
        axes.axvline(reference, color=GRAY, linestyle="--", linewidth=0.8, zorder=0)
        axes.set_xlabel(label)
        axes.label_outer()


def _iterate_panels(figure: Figure, cells: pd.DataFrame) -> Iterator[tuple[Axes, pd.DataFrame]]:
    """Yield a panel and its cells: a column per target, a row per pair of scenarios."""
    columns, targets = pd.factorize(cells["target"])
    rows, settings = pd.MultiIndex.from_frame(cells[_SCENARIO_COLUMNS]).factorize()
    grid = style.add_panels(figure, len(settings), len(targets), sharex=True, sharey=True)
    for (row, column), axes in np.ndenumerate(grid):
        names = (
            formatting.format_target(targets[column]),
            formatting.format_scenarios(*settings[row]),
        )
        style.set_panel_title(
            axes, row * len(targets) + column, "\n".join(names), 76 // max(2, min(4, len(targets)))
        )
        yield axes, cells[(rows == row) & (columns == column)]


#: Onsets are rounded to a sample, so a gap below this fraction of a window is ignored.
_MIN_GAP_FRACTION = 0.5


def plot_timeline(table: pd.DataFrame, *, title: str, synthetic: bool) -> Figure:
    """Plot the probability of the high class over time.

    Parameters
    ----------
    table
        A row per window: ``onset`` and ``duration`` in seconds, and ``probability``. Time that no
        window covers is shaded.
    title
        The title of the figure.
    synthetic
        Whether the title marks the data as synthetic.

    Returns
    -------
    Figure
        A step plot with time in minutes.

    Examples
    --------
    >>> figure = figures.plot_timeline(predictions, title="Fatigue", synthetic=False)
    """
    ordered = table.sort_values("onset")
    starts = ordered["onset"].to_numpy(float) / 60
    durations = ordered["duration"].to_numpy(float) / 60
    ends = starts + durations
    previous_ends = np.append(0, ends)[:-1]
    gaps = np.flatnonzero(starts - previous_ends > _MIN_GAP_FRACTION * durations)
    minutes = np.insert(np.column_stack([starts, ends]).ravel(), 2 * gaps, np.nan)
    steps = np.insert(ordered["probability"].to_numpy(float).repeat(2), 2 * gaps, np.nan)

    figure = create_figure(title, synthetic, style.DOUBLE_COLUMN, 2.8)
    axes = add_panels(figure, 1, 1).item()
    entries = [
        (axes.plot(minutes, steps, color=COLORS[0])[0], "Each window"),
        (axes.axhline(THRESHOLD, color=GRAY, linestyle="--", linewidth=1), "Threshold"),
    ]
    if len(gaps):
        spans = [(previous_ends[gap], starts[gap] - previous_ends[gap]) for gap in gaps]
        entries.append((axes.broken_barh(spans, (0, 1), color="#dddddd"), "No usable signal"))
    axes.set(xlabel="Time in the recording (min)", ylabel="Probability of the high class")
    axes.set(xlim=(0, ends.max(initial=0) or 1), ylim=(-0.02, 1.02))
    add_legend(figure, entries)
    return figure
