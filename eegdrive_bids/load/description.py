"""A printable summary of a dataset's subjects, recordings, signal quality and classes."""

from dataclasses import dataclass

import pandas as pd

from eegdrive_bids.core.scales import Scale
from eegdrive_bids.load.dataset import WindowedDataset
from eegdrive_bids.load.targets import suggest_targets


@dataclass(frozen=True)
class Description:
    """Subjects, recordings, signal quality and classes. ``print`` shows all of it.

    Attributes
    ----------
    summary
        A few lines on the whole dataset.
    people
        A row per subject: drives, usable minutes, usable and dropped windows, bad channels.
    classes
        A row per subject, scenario and target: the windows that are ``low``, ``high`` and
        ``missing``.
    recordings
        A row per recording, as in `WindowedDataset.quality`.
    drops
        A row per subject, reason and target: the dropped ``windows``, and how many of them are
        ``low`` and ``high``.
    exclusions
        The reason for which each excluded subject is excluded.
    """

    summary: str
    people: pd.DataFrame
    classes: pd.DataFrame
    recordings: pd.DataFrame
    drops: pd.DataFrame
    exclusions: dict[str, str]

    def __str__(self) -> str:
        counts = self.classes["low"].astype(str) + "/" + self.classes["high"].astype(str)
        class_table = self.classes.assign(counts=counts).pivot(
            index=["subject", "scenario"], columns="target", values="counts"
        )[self.classes["target"].unique()]
        quality = self.recordings
        has_bad_data = (quality["windows_left_out"] > 0) | (quality["bad_channels"] != "")
        flagged = quality[has_bad_data | (quality["windows"] == 0)]
        sections = {
            "Subjects": self.people,
            "Windows per class (low/high)": class_table.reset_index(),
            "Recordings with dropped windows, bad channels or no labeled window": flagged,
            "Dropped windows by reason and class": self.drops,
            "Excluded": pd.DataFrame(self.exclusions.items(), columns=["subject", "reason"]),
        }
        texts = (f"{title}\n{_format_table(rows)}" for title, rows in sections.items() if len(rows))
        return "\n\n".join([self.summary, *texts])


def build_description(dataset: WindowedDataset) -> Description:
    """Count the subjects, windows and classes of ``dataset``."""
    quality, by_subject = dataset.quality, dataset.quality.groupby("subject")
    drives = quality.drop_duplicates(["subject", "scenario", "task"])
    subjects = pd.DataFrame(
        {
            "drives": drives.groupby("subject").size(),
            "usable_minutes": by_subject["windows"].sum() * dataset.settings.window_seconds / 60,
            "windows": by_subject["windows"].sum(),
            "windows_left_out": by_subject["windows_left_out"].sum(),
            "bad_channels": by_subject["bad_channels"].agg(_merge_lists),
        }
    ).reset_index()
    summary = _format_summary(dataset, subjects)
    classes, drops = _count_classes(dataset), count_drops(dataset)
    return Description(summary, subjects, classes, quality, drops, dataset.exclusions)


def count_drops(dataset: WindowedDataset) -> pd.DataFrame:
    """Return `Description.drops`."""
    candidates, rows = dataset.candidates, []
    classes = {target: dataset.get_classes(target) for target in dataset.class_targets}
    for keys, group in candidates[candidates["reason"] != ""].groupby(["subject", "reason"]):
        for target, values in (classes or {"": candidates["reason"]}).items():
            counts = ((values[group.index] == name).sum() for name in ("low", "high"))
            rows.append((*keys, len(group), target, *counts))
    return pd.DataFrame(rows, columns=["subject", "reason", "windows", "target", "low", "high"])


def _format_summary(dataset: WindowedDataset, subjects: pd.DataFrame) -> str:
    quality = dataset.quality
    line_frequency = f"{dataset.line_frequency:g} Hz" if dataset.line_frequency else "unknown"
    fields = {
        "Subjects": f"{len(subjects)} included, {len(dataset.exclusions)} excluded",
        "Recordings": f"{len(quality)} at {dataset.sfreq:g} Hz, line frequency {line_frequency}",
        "Scenarios": _merge_lists(quality["scenario"]),
        "Tasks": _merge_lists(quality["task"]),
        "Channels": f"{len(dataset.channels)} ({' '.join(dataset.channels)})",
        "Windows": f"{len(dataset.windows)} of {dataset.settings.window_seconds:g} s "
        f"({subjects['usable_minutes'].sum():.1f} minutes), "
        f"{quality['windows_left_out'].sum()} dropped",
        "Targets": ", ".join(_format_scale(*item) for item in dataset.scales.items()),
        "Fixed order": ", ".join(dataset.fixed_order),
    }
    lines = [dataset.name + (" (synthetic data)" if dataset.synthetic else "")]
    lines += [f"{label + ':':13}{text}" for label, text in fields.items() if text]
    if not dataset.targets:
        lines.append(suggest_targets(dataset.index.recordings))
    return "\n".join(lines)


def _format_scale(name: str, scale: Scale) -> str:
    values = f"continuous {scale.unit}".strip() if scale.continuous else f"{scale.min}-{scale.max}"
    threshold = "" if scale.high_from is None else f", high from {scale.high_from}"
    return f"{name} ({values}{threshold})"


def _count_classes(dataset: WindowedDataset) -> pd.DataFrame:
    rows = []
    labels = {target: dataset.get_labels(target) for target in dataset.class_targets}
    for keys, indices in dataset.windows.groupby(["subject", "scenario"]).indices.items():
        for target, values in labels.items():
            low, high = (int((values[indices] == label).sum()) for label in (0, 1))
            rows.append((*keys, target, low, high, len(indices) - low - high))
    return pd.DataFrame(rows, columns=["subject", "scenario", "target", "low", "high", "missing"])


def _merge_lists(lists: pd.Series) -> str:
    """Return the union of comma-separated lists."""
    return ", ".join(dict.fromkeys(name for text in lists for name in text.split(", ") if name))


def _format_table(table: pd.DataFrame) -> str:
    non_empty = table.loc[:, (table != "").any()]
    return non_empty.to_string(index=False, na_rep="-", float_format="{:.1f}".format)
