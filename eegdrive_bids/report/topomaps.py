"""Band power over the scalp: Figures 9 to 11, and the differences per band.

All maps of a figure are one image in one axes. ``mne.viz.plot_topomap`` is over ten times slower.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.path import Path
from scipy.interpolate import RBFInterpolator
from scipy.spatial import ConvexHull

from eegdrive_bids.analysis.band_power import SEGMENT_COLUMNS
from eegdrive_bids.analysis.contrasts import Contrast
from eegdrive_bids.analysis.groups import NotApplicableError
from eegdrive_bids.core.channels import (
    PAPER_CHANNELS,
    get_standard_montage,
    list_positioned_channels,
)
from eegdrive_bids.core.errors import build_name_error
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.evaluation.statistics import ALPHA
from eegdrive_bids.report import style
from eegdrive_bids.report.formatting import format_term
from eegdrive_bids.report.style import escape_label

#: With more complexities than this, all of them are drawn in one figure.
_MAX_FIGURES = 3
# Lengths are in units of the distance from Cz to T7.
_HEAD_RADIUS = 1.2
_CELL_WIDTH = 2.9
#: A map covers the convex hull of the electrodes, padded by this distance.
_HULL_PADDING = 0.6
_CELL_PIXELS = 48
_KEY_INCHES, _MAX_KEY_CHANNELS = 1.3, 32
_ANGLES = np.linspace(0, 2 * np.pi, 65)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_NOSE = np.array([(-0.13, 0.99), (0, 1.13), (0.13, 0.99)])


def group_complexities(power: pd.DataFrame) -> list[list[str]]:
    """Return the complexities of each figure of `summarize_band_power`."""
    levels = list(power["complexity"].unique())
    return [levels[::-1]] if len(levels) > _MAX_FIGURES else [[level] for level in levels]


def plot_topomaps(study: StudySummary, power: pd.DataFrame, complexities: list[str]) -> Figure:
    """Draw ``complexities`` from `summarize_band_power`, on the color scale of the whole table.

    One complexity has a column per time segment. Several have a column each.
    """
    channels = list_positioned_channels(study.channels)
    if not channels:
        raise NotApplicableError("The channels have no standard positions.")
    table = power[power["complexity"].isin(complexities)]
    if table.empty:
        raise build_name_error("complexity", complexities[0], power["complexity"].unique())
    maps = list(table["map"].unique())
    segments = sorted(set(table[SEGMENT_COLUMNS].itertuples(False, None)))
    index = pd.MultiIndex.from_product(
        [maps, [start for start, _ in segments], complexities, channels]
    )
    grid = table.set_index(["map", "from_minute", "complexity", "channel"]).reindex(index)
    times = [f"{start}–{end}" for start, end in segments]
    if len(complexities) == 1:
        title = f"Band power at {complexities[0]} complexity" if complexities[0] else "Band power"
        x_label, columns = "Time in the drive (min)", times
        rows = _label_with_counts(table, "map", maps)
    else:
        title, x_label = "Band power by complexity", "Complexity"
        columns = _label_with_counts(table, "complexity", complexities)
        rows = [f"{escape_label(name, 12)}\n{time} min".strip() for name in maps for time in times]

    values, p_values = grid[["z", "p_fdr"]].to_numpy().T.reshape(2, len(rows), len(columns), -1)
    ring_label = f"Scenarios differ (FDR ≤ {ALPHA})" if table["p"].notna().any() else ""
    limit = power["z"].abs().max()
    labels = rows, columns, "Log band power (z)", ring_label
    figure = _plot_map_grid(study, title, channels, values, p_values <= ALPHA, limit, *labels)
    figure.axes[0].set_xlabel(x_label)
    return figure


def plot_band_maps(study: StudySummary, maps: pd.DataFrame, contrasts: list[Contrast]) -> Figure:
    """Draw `compute_band_maps`, with a row per contrast and a column per band."""
    counts = maps.groupby("term")["n_subjects"].first()
    rows = [
        f"{escape_label(format_term(c.term), 20)}\n{escape_label(str(c), 20)}\n"
        f"(n = {counts[c.term]})"
        for c in contrasts
        if c.term in counts
    ]
    columns = [
        f"{escape_label(name, 12)}\n{low:g}–{min(high, study.sfreq / 2):g} Hz"
        for name, (low, high) in study.settings.bands.items()
    ]
    channels, limit = list(maps["channel"].unique()), maps["difference_db"].abs().max()
    values, p_values = (
        maps[["difference_db", "p_adjusted"]].to_numpy().T.reshape(2, len(rows), len(columns), -1)
    )
    labels = rows, columns, "Difference (dB)", f"In a cluster with corrected p ≤ {ALPHA}"
    title = "Differences in band power"
    return _plot_map_grid(study, title, channels, values, p_values <= ALPHA, limit, *labels)


def _plot_map_grid(
    study: StudySummary,
    title: str,
    channels: list[str],
    values: np.ndarray,
    mask: np.ndarray,
    limit: float,
    rows: list[str],
    columns: list[str],
    unit: str,
    ring_label: str,
) -> Figure:
    """Draw `draw_maps` above a key to the channels and a colorbar."""
    width = style.DOUBLE_COLUMN if len(columns) > 3 else style.MEDIUM_COLUMN
    grid_height = len(rows) * min(1.2, (width - 1.8) / len(columns))
    figure = style.create_figure(title, study.synthetic, width, 1.3 + grid_height + _KEY_INCHES)
    grid = figure.add_gridspec(2, height_ratios=[grid_height, _KEY_INCHES])
    axes, key_axes = figure.add_subplot(grid[0]), figure.add_subplot(grid[1])
    style.set_font_sizes(axes)
    image = draw_maps(axes, channels, values, mask, limit or 1)
    axes.set_yticks(
        range(len(rows)),
        [f"{style.format_panel_letter(index)} {row}" for index, row in enumerate(rows)],
    )
    axes.set_xticks(range(len(columns)), columns)
    _draw_key(key_axes, channels)
    colorbar_axes = key_axes.inset_axes((0.5, 0.55, 0.45, 0.08))
    style.add_colorbar(figure, image, unit, cax=colorbar_axes, orientation="horizontal")
    entries = [(Line2D([], [], ls="", marker=".", color="black", markersize=3), "Electrode")]
    ring = Line2D([], [], ls="", marker="o", color="white", mec="black", markersize=4)
    style.add_legend(figure, entries + [(ring, ring_label)] * bool(ring_label))
    return figure


def _draw_key(axes: Axes, channels: list[str]) -> None:
    """Draw one head with the channel names. A dense montage shows the 10-20 names only."""
    for line in (_CIRCLE, _NOSE):
        axes.plot(*(_HEAD_RADIUS * line).T, color="#bbbbbb", linewidth=0.6)
    for name, (x, y) in zip(channels, _fit_positions(channels), strict=True):
        if len(channels) <= _MAX_KEY_CHANNELS or name in PAPER_CHANNELS:
            axes.text(x, y, name, size=5.5, ha="center", va="center", in_layout=False)
    axes.set(xlim=(-2, 6), ylim=(-1.25, 1.4), aspect="equal")
    axes.set_axis_off()


def _fit_positions(channels: Sequence[str]) -> np.ndarray:
    """Scale the positions so that those below the circumference, such as TP9, are on the head."""
    positions = project_positions(channels)
    return positions * min(1, 0.95 * _HEAD_RADIUS / max(np.hypot(*positions.T).max(), 1))


def project_positions(channels: Sequence[str]) -> np.ndarray:
    """Project template positions to shape (channels, 2): Cz near 0, nose up, T8 near (1, 0)."""
    template = get_standard_montage().get_positions()["ch_pos"]
    center = np.mean([template[name] for name in ("T7", "T8", "Fpz", "Oz")], axis=0)
    basis = [(template["T8"] - template["T7"]) / 2, (template["Fpz"] - template["Oz"]) / 2]
    offsets = np.array([template[name] for name in channels]) - center
    x, y, z = np.linalg.solve(np.transpose([*basis, template["Cz"] - center]), offsets.T)
    radius, angle = np.arctan2(np.hypot(x, y), z) / (np.pi / 2), np.arctan2(y, x)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])


def draw_maps(
    axes: Axes, channels: Sequence[str], values: np.ndarray, mask: np.ndarray, limit: float
) -> AxesImage:
    """Draw a grid of maps, each centered at (column, row).

    Parameters
    ----------
    values, mask
        Shape (rows, columns, channels). A map of NaN is empty. Masked electrodes get a ring.
    limit
        The color scale runs from ``-limit`` to ``limit``.
    """
    row_count, column_count, _ = values.shape
    positions = _fit_positions(channels)
    steps = ((np.arange(_CELL_PIXELS) + 0.5) / _CELL_PIXELS - 0.5) * _CELL_WIDTH
    pixels = np.stack(np.meshgrid(steps, -steps), axis=-1).reshape(-1, 2)
    # Unlike a thin-plate spline, this kernel also fits one electrode or collinear electrodes.
    spline = RBFInterpolator(positions, np.eye(len(positions)), kernel="multiquadric", epsilon=6)
    maps = (values @ spline(pixels).T).reshape(row_count, column_count, _CELL_PIXELS, -1)
    image = axes.imshow(
        maps.swapaxes(1, 2).reshape(row_count * _CELL_PIXELS, -1),
        cmap="RdBu_r",
        clim=(-limit, limit),
        extent=(-0.5, column_count - 0.5, row_count - 0.5, -0.5),
        interpolation="bilinear",
        interpolation_stage="data",
    )
    scale = np.array([1, -1]) / _CELL_WIDTH
    centers = np.stack(np.meshgrid(range(column_count), range(row_count)), -1).reshape(-1, 1, 2)
    hulls = centers + scale * _compute_padded_hull(positions)
    image.set_clip_path(Path.make_compound_path_from_polys(hulls), axes.transData)
    for line in (_CIRCLE, _NOSE):
        outlines = list(centers + scale * _HEAD_RADIUS * line)
        axes.add_collection(LineCollection(outlines, colors="k", linewidths=0.8), autolim=False)
    electrodes = (centers + scale * positions).reshape(*values.shape, 2)
    marker_scale = min(1, (20 / len(channels)) ** 0.5)
    axes.plot(*electrodes[np.isfinite(values) & ~mask].T, "k.", markersize=2 * marker_scale)
    axes.plot(*electrodes[mask].T, "wo", markersize=4 * marker_scale, mec="black", mew=0.7)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return image


def _compute_padded_hull(positions: np.ndarray) -> np.ndarray:
    """Return the vertices, shape (n, 2), of the region of the head that a map covers."""
    points = (positions[:, None] + _HULL_PADDING * _CIRCLE).reshape(-1, 2)
    points /= np.maximum(np.hypot(*points.T) / _HEAD_RADIUS, 1)[:, None]
    return points[ConvexHull(points).vertices]


def _label_with_counts(table: pd.DataFrame, column: str, names: list[str]) -> list[str]:
    counts = table.groupby(column)["n_subjects"].max()
    return [f"{escape_label(name or 'all subjects', 12)}\n(n = {counts[name]})" for name in names]
