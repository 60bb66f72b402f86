"""The signal quality page: the worst recordings, and artifacts by class and scenario."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.lines import Line2D

from eegdrive_bids.analysis.groups import (
    NotApplicableError,
    compute_min_p_value,
    compute_paired_tests,
)
from eegdrive_bids.core.outputs import OutputGuard
from eegdrive_bids.core.spreadsheets import write_csv
from eegdrive_bids.evaluation.statistics import ALPHA
from eegdrive_bids.load.dataset import WindowedDataset
from eegdrive_bids.load.description import count_drops
from eegdrive_bids.load.quality import SEGMENT_COUNT, SEGMENT_SECONDS, SignalQuality
from eegdrive_bids.report import style
from eegdrive_bids.report.formatting import format_count
from eegdrive_bids.report.layout import ReportFigure, ReportPart, ReportTable, write_page

OUTPUT_PATTERNS = ("quality.html", "quality.csv", "figures/quality-*", "tables/quality-*")
_CHANNEL_MEASURES = {
    "amplitude_uv": "Amplitude (µV)",
    "line_noise_uv": "Line noise (µV)",
    "muscle_uv2": "Muscle power (µV²)",
}
#: The numbers of recordings in the channel maps and in the spectra.
_MAX_MAP_ROWS, _MAX_SPECTRA = 30, 6
_MIN_SUBJECTS = 3
_DECIBELS_PER_LOG = 10 / np.log(10)
_METHODS = [
    "Amplitude (1-45 Hz), line noise (within 1 Hz of 50 or 60 Hz) and muscle power (35-75 Hz, "
    f"without line noise) come from the mean spectrum of up to {SEGMENT_COUNT} segments of "
    f"{SEGMENT_SECONDS:g} s of each channel as recorded, without the quarter that has the most "
    "power. Blink rate and motion are means over the "
    "usable windows, after any cleaning. Motion is the RMS of the accelerometer if there is one, "
    "or else of the EEG from 1 to 2 Hz away from the eyes, in µV.",
    "Recordings are ordered by the fraction of their data that is in dropped windows or bad "
    "channels, then by their largest amplitude.",
    "Each difference is the mean, over the subjects who have both groups, of the difference "
    "between their means. The p-values of the paired t-tests are adjusted together for the false "
    "discovery rate (Benjamini-Hochberg).",
]


def write_quality_page(
    guard: OutputGuard, dataset: WindowedDataset, quality: SignalQuality
) -> pd.DataFrame:
    """Write ``quality.html`` and ``quality.csv``, and return the table with its ``findings``."""
    table = quality.channels.assign(synthetic=dataset.synthetic)
    with guard.write_file("quality.csv") as temporary:
        write_csv(temporary, table)
    differences, duplicates = compare_groups(dataset, quality), dataset.find_duplicates()
    headline = _build_headline(dataset, table, differences)
    sections = {
        "Differences by class and scenario": lambda: _build_differences(differences),
        "Channels": lambda: [_plot_channels(dataset, table)],
        "Spectra": lambda: [_plot_spectra(dataset, quality)],
        "Dropped windows": lambda: _build_drops(dataset),
        "Recordings": lambda: [_tabulate_recordings(table)],
    }
    variables: dict[str, Any] = {
        "headline": headline,
        "duplicates": duplicates,
        "methods": _METHODS,
    }
    write_page(guard, "quality.html", "quality.html", sections, study=dataset, **variables)
    table.attrs["findings"] = headline + [f"{a} and {b} hold the same data." for a, b in duplicates]
    return table


def compare_groups(dataset: WindowedDataset, quality: SignalQuality) -> pd.DataFrame:
    """Test each measure between the classes of each target, and between scenarios."""
    from scipy import stats

    candidates, artifacts = dataset.candidates, quality.windows
    recordings = quality.channels.assign(is_bad=quality.channels["status"] == "bad")
    by_recording = recordings.groupby("recording")
    medians = by_recording[["amplitude_uv", "line_noise_uv"]].median().loc[candidates["recording"]]
    decibels = 20 * np.log10(medians.where(medians > 0).to_numpy())
    measures = pd.DataFrame(
        {
            "dropped windows (%)": 100.0 * (candidates["reason"] != ""),
            "bad channels": candidates["recording"].map(by_recording["is_bad"].sum()),
            "amplitude (dB)": decibels[:, 0],
            "line noise (dB)": decibels[:, 1],
            "blink rate (per minute)": artifacts["blink_rate"],
            "muscle power (dB)": _DECIBELS_PER_LOG * artifacts["muscle"],
            "motion (dB)": _DECIBELS_PER_LOG * artifacts["motion"],
        }
    )
    contrasts = [(name, dataset.get_classes(name), "low", "high") for name in dataset.class_targets]
    pairs = combinations(sorted(candidates["scenario"].unique()), 2)
    contrasts += [("scenario", candidates["scenario"], *pair) for pair in pairs]
    rows = []
    for factor, groups, first, second in contrasts:
        lower, upper = (
            measures[groups == level].groupby(candidates["subject"]).mean()
            for level in (first, second)
        )
        tests = compute_paired_tests(upper, lower).query(f"n_subjects >= {_MIN_SUBJECTS}")
        # Equal differences have no variance, so the sign test bounds p.
        tests["p"] = tests["p"].mask(tests["p"] == 0, compute_min_p_value(tests["n_subjects"]))
        rows += [(factor, f"{second} minus {first}", *row) for row in tests.itertuples()]
    table = pd.DataFrame(
        rows, columns=["factor", "contrast", "measure", "subjects", "difference", "p"]
    )
    return table.assign(p_fdr=stats.false_discovery_control(table["p"]) if rows else np.nan)


def _build_headline(
    dataset: WindowedDataset, table: pd.DataFrame, differences: pd.DataFrame
) -> list[str]:
    dropped = dataset.candidates["reason"] != ""
    bad_count = table.loc[table["status"] == "bad", "recording"].nunique()
    sentences = [
        f"Dropped: {dropped.sum():,} of {format_count(len(dropped), 'window')}. Bad channels: in "
        f"{bad_count} of {format_count(table['recording'].nunique(), 'recording')}."
    ]
    significant = differences[differences["p_fdr"] <= ALPHA]
    for (factor, contrast), rows in significant.groupby(["factor", "contrast"], sort=False):
        changes = map("{} {:+.1f}".format, rows["measure"], rows["difference"], strict=True)
        sentences.append(f"Differs by {factor}, {contrast}: {', '.join(changes)}.")
    if len(significant):
        sentences.append("A model can score on such differences instead of on brain activity.")
    elif len(differences):
        sentences.append("No measure differs significantly by class or scenario.")
    return sentences


def _build_differences(differences: pd.DataFrame) -> Iterator[ReportPart]:
    if differences.empty:
        raise NotApplicableError(f"Fewer than {_MIN_SUBJECTS} subjects have two groups to compare.")
    bold = [(int(row), "p_fdr") for row in np.flatnonzero(differences["p_fdr"] <= ALPHA)]
    caption = "Differences within subjects. Significant p-values are bold."
    yield ReportTable("quality-differences", caption, differences, bold_cells=bold)


def _build_drops(dataset: WindowedDataset) -> Iterator[ReportPart]:
    if (drops := count_drops(dataset)).empty:
        raise NotApplicableError("No window was dropped.")
    yield ReportTable("quality-drops", "Dropped windows by subject, reason and class.", drops)


def _tabulate_recordings(table: pd.DataFrame) -> ReportTable:
    groups = table.groupby("recording", sort=False)
    bad_names = table[table["status"] == "bad"].groupby("recording")["channel"].agg(" ".join)
    cells = groups[["windows", "windows_left_out", "blinks_per_minute", "motion"]].first()
    cells.insert(2, "bad_channels", bad_names.reindex(cells.index, fill_value=""))
    cells = cells.join(groups[list(_CHANNEL_MEASURES)].median()).reset_index()
    caption = "Worst first, with the median of their channels. quality.csv has every channel."
    return ReportTable("quality-recordings", caption, cells)


def _plot_channels(dataset: WindowedDataset, table: pd.DataFrame) -> ReportFigure:
    names, channels = table["recording"].unique()[:_MAX_MAP_ROWS], list(dataset.channels)
    maps = table.pivot(index="recording", columns="channel").loc[names]
    figure = style.create_figure(
        "Channels of the worst recordings", dataset.synthetic, 11, 2.2 + 0.17 * len(names)
    )
    panels = style.add_panels(figure, 1, len(_CHANNEL_MEASURES), sharey=True)[0]
    bad_rows, bad_columns = np.nonzero(maps["status"][channels].to_numpy() == "bad")
    step = -(-len(channels) // 22)
    for axes, (measure, label) in zip(panels, _CHANNEL_MEASURES.items(), strict=True):
        values = maps[measure][channels].to_numpy(float).clip(0.1)
        norm = LogNorm(np.nanmin(values, initial=1), np.nanmax(values, initial=10))
        image = axes.imshow(values, norm=norm, aspect="auto", cmap="YlOrBr")
        style.add_colorbar(figure, image, label, ax=axes, location="top", format="%g")
        axes.plot(bad_columns, bad_rows, "x", color=style.COLORS[4], markeredgewidth=2)
        labels = map(style.escape_label, channels[::step])
        axes.set_xticks(range(0, len(channels), step), list(labels), rotation=90, fontsize=7)
    panels[0].set_yticks(range(len(names)), [style.escape_label(n, 60) for n in names], fontsize=7)
    caption = "Each channel as recorded, worst recording first. A cross marks a bad channel."
    return ReportFigure("quality-channels", caption, figure)


def _plot_spectra(dataset: WindowedDataset, quality: SignalQuality) -> ReportFigure:
    table, spectra = quality.channels, quality.spectra.clip(lower=1e-4)
    names = table["recording"].unique()[:_MAX_SPECTRA]
    row_count = -(-len(names) // 3)
    figure = style.create_figure(
        "Spectra of the worst recordings", dataset.synthetic, 11, 1 + 2.4 * row_count
    )
    panels = style.add_panels(figure, row_count, min(3, len(names)), sharex=True, sharey=True)
    colors = {"Good channel": style.COLORS[4], "Bad channel": style.COLORS[5], "Median": "black"}
    for axes, name in zip(panels.flat, names, strict=False):
        for row in table.index[table["recording"] == name]:
            label = "Bad channel" if table["status"][row] == "bad" else "Good channel"
            axes.semilogy(spectra.columns, spectra.loc[row], color=colors[label], linewidth=0.6)
        axes.semilogy(spectra.columns, spectra.median(), color=colors["Median"], linewidth=1)
        axes.set_title(style.escape_label(name, 45), fontsize=8)
        axes.set(xlabel="Frequency (Hz)", ylabel="Density (µV²/Hz)")
        axes.label_outer()
    for axes in panels.flat[len(names) :]:
        axes.set_visible(False)
    style.add_legend(figure, [(Line2D([], [], color=c), label) for label, c in colors.items()])
    caption = "Each channel as recorded, and the median of all channels of all recordings."
    return ReportFigure("quality-spectra", caption, figure)
