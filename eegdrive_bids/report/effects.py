"""Figures of the group statistics: effect sizes, each subject's differences, and spectra."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from eegdrive_bids.analysis.contrasts import Contrast
from eegdrive_bids.analysis.groups import MIN_SUBJECTS, NotApplicableError
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.evaluation.statistics import ALPHA
from eegdrive_bids.report import style
from eegdrive_bids.report.formatting import format_outcome, format_term
from eegdrive_bids.report.style import COLORS, GRAY, SUBJECT_DOT, SUBJECT_LINE, escape_label

FAMILY_NAMES = {"rating": "Ratings and measures", "eeg": "EEG", "artifact": "Artifact measures"}
#: Larger effect sizes have the same color.
_MAX_EFFECT_SIZE = 2


def plot_effect_sizes(study: StudySummary, effects: pd.DataFrame) -> Figure:
    """Draw a heatmap per family of outcomes, with a column per term."""
    families = effects.groupby("family", sort=False)
    counts, terms = families["outcome"].nunique(), list(effects["term"].unique())
    width = style.DOUBLE_COLUMN if len(terms) > 4 else style.MEDIUM_COLUMN
    height = 1.2 + 0.3 * len(counts) + 0.14 * counts.sum()
    figure = style.create_figure("Standardized effects", study.synthetic, width, height)
    grid = style.add_panels(figure, len(counts), 1, sharex=True, height_ratios=list(counts))
    for index, (family, rows) in enumerate(families):
        axes, (y_values, outcomes) = grid[index, 0], pd.factorize(rows["outcome"])
        x_values = rows["term"].map(terms.index)
        sizes = np.full((len(outcomes), len(terms)), np.nan)
        sizes[y_values, x_values] = rows["effect_size"]
        limits = -_MAX_EFFECT_SIZE, _MAX_EFFECT_SIZE
        image = axes.imshow(sizes, "RdBu_r", clim=limits, aspect="auto", interpolation="none")
        for x, y, row in zip(x_values, y_values, rows.itertuples(), strict=True):
            if row.p_adjusted <= ALPHA and not math.isnan(row.effect_size):
                color = "white" if abs(row.effect_size) > 0.6 * _MAX_EFFECT_SIZE else "black"
                text = f"{row.effect_size:+.2f}"
                axes.text(x, y, text, c=color, size=6.5, ha="center", va="center", in_layout=False)
        axes.set_yticks(
            range(len(outcomes)), [escape_label(format_outcome(o), 40) for o in outcomes]
        )
        style.set_panel_title(axes, index, FAMILY_NAMES[family])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    axes.set_xticks(
        range(len(terms)), [escape_label(format_term(t).replace("_", " "), 11) for t in terms]
    )
    label = f"Effect size (SD), as a number where corrected p ≤ {ALPHA}"
    style.add_colorbar(figure, image, label, ax=grid, aspect=40, pad=0.02, extend="both")
    return figure


def plot_markers(
    study: StudySummary, markers: pd.DataFrame, contrasts: list[Contrast], effects: pd.DataFrame
) -> Figure:
    """Draw each subject's difference in ``markers``, a row per window, and the model's estimate."""
    contrasts = [contrast for contrast in contrasts if contrast.term in set(effects["term"])]
    if markers.empty or not contrasts:
        raise NotApplicableError("The study lacks two conditions, or the bands of the indices.")
    column_count = min(3, len(contrasts))
    row_count = math.ceil(len(contrasts) / column_count)
    width = style.DOUBLE_COLUMN if column_count > 1 else style.MEDIUM_COLUMN
    height = 1 + row_count * (0.7 + 0.24 * markers.shape[1])
    figure = style.create_figure("EEG indices with 95% CI", study.synthetic, width, height)
    grid = list(style.add_panels(figure, row_count, column_count, sharey=True).flat)
    rng, y_values = np.random.default_rng(0), np.arange(markers.shape[1])
    for index, (axes, contrast) in enumerate(zip(grid, contrasts, strict=False)):
        low, high = contrast.average_subjects(markers.to_numpy())
        heights = y_values + rng.uniform(-0.25, 0.25, low.shape)
        axes.plot((high - low).ravel(), heights.ravel(), **SUBJECT_DOT)
        rows = effects[effects["term"] == contrast.term].set_index("outcome").reindex(list(markers))
        axes.hlines(y_values, rows["ci_low"], rows["ci_high"], color=COLORS[0], zorder=3)
        entries = [(Line2D([], [], **SUBJECT_DOT), "One subject")]
        for mask, face, label in (
            (rows["p_adjusted"] <= ALPHA, COLORS[0], f"Corrected p ≤ {ALPHA}"),
            (rows["p_adjusted"] > ALPHA, "white", "Not significant"),
        ):
            points = rows["estimate"][mask], y_values[mask]
            (line,) = axes.plot(*points, "D", c=COLORS[0], mfc=face, ms=4, zorder=4)
            entries.append((line, label))
        axes.axvline(0, color=GRAY, linestyle="--", linewidth=0.8, zorder=0)
        axes.set_yticks(y_values, list(map(format_outcome, markers)))
        axes.set(xlabel="Difference (dB)", ylim=(len(y_values) - 0.5, -0.5))
        style.set_panel_title(axes, index, f"{format_term(contrast.term)}\n{contrast}", 30)
    for unused in grid[len(contrasts) :]:
        unused.remove()
    style.add_legend(figure, entries)
    return figure


def plot_spectra(study: StudySummary, spectra: pd.DataFrame, contrasts: list[Contrast]) -> Figure:
    """Draw each contrast's spectra and their difference. ``spectra`` is in dB, a row per window."""
    pairs = [(contrast, contrast.average_subjects(spectra.to_numpy())) for contrast in contrasts]
    pairs = [(contrast, means) for contrast, means in pairs if means.shape[1] >= MIN_SUBJECTS]
    if not pairs:
        raise NotApplicableError(f"No two conditions have {MIN_SUBJECTS} subjects in common.")
    title, frequencies = "Spectra by condition (mean ± standard error)", spectra.columns.to_numpy()
    figure = style.create_figure(
        title, study.synthetic, style.DOUBLE_COLUMN, 1.1 + 1.4 * len(pairs)
    )
    grid = style.add_panels(figure, len(pairs), 2, sharex=True)
    for index, ((left, right), (contrast, (low, high))) in enumerate(zip(grid, pairs, strict=True)):
        right.plot(frequencies, (high - low).T, color=GRAY, **SUBJECT_LINE)
        right.axhline(0, color=GRAY, linestyle="--", linewidth=0.8)
        series = (left, low, COLORS[0], "-"), (left, high, COLORS[1], "--")
        for axes, values, color, line in (*series, (right, high - low, "black", "-")):
            mean, error = values.mean(axis=0), values.std(axis=0, ddof=1) / len(values) ** 0.5
            axes.plot(frequencies, mean, line, color=color, linewidth=1.1, zorder=3)
            axes.fill_between(frequencies, mean - error, mean + error, color=color, alpha=0.2, lw=0)
        names = [escape_label(name) for name in contrast.names]
        left.legend(
            list(left.lines), names, frameon=False, fontsize=style.FONT_SIZE - 1, loc="upper right"
        )
        left.set_ylabel("Power\n(dB re 1 µV²/Hz)")
        right.set_ylabel("Difference (dB)")
        style.set_panel_title(left, 2 * index, f"{format_term(contrast.term)} (n = {len(low)})")
        style.set_panel_title(right, 2 * index + 1, str(contrast))
    for axes in grid[-1]:
        axes.set(xlabel="Frequency (Hz)", xlim=(0, frequencies[-1]))
    style.add_legend(figure, [(Line2D([], [], color=GRAY, **SUBJECT_LINE), "One subject")])
    return figure
