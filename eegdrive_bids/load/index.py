"""The index of a dataset: its recordings, ratings, exclusions and the order of its drives."""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from eegdrive_bids.bids.layout import BidsRecording, Layout, read_json
from eegdrive_bids.bids.metadata import (
    BASELINE_TASK,
    DRIVE_TASK,
    METADATA_FILE,
    DatasetMetadata,
    read_dataset_metadata,
)
from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.core.labels import as_list, select_subjects
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.scales import get_standard_scales
from eegdrive_bids.load.intervals import read_intervals
from eegdrive_bids.load.targets import parse_targets

#: One label, several, or None for all.
type Selection = str | Sequence[str] | None


class DriveTiming(NamedTuple):
    """A recording's position in its session.

    Attributes
    ----------
    order
        The position of its drive in the session, from 1, or NaN.
    onset
        The start of the drive, in seconds from the start of the recording.
    elapsed
        The seconds driven in the session before it, or NaN.
    """

    order: float
    onset: float
    elapsed: float


class DatasetIndex:
    """The metadata of a whole dataset. No EEG file is opened.

    Attributes
    ----------
    recordings : list of BidsRecording
        By subject and scenario, then in order of acquisition.
    timings : dict
        The `DriveTiming` of each recording.
    scales : dict
        The scales that have at least one rating or measured value.
    has_metadata, has_ratings : bool
        Whether this package wrote the dataset, and whether it has rated or measured intervals.
    exclusions : dict
        The reason for which each excluded subject is excluded.
    """

    def __init__(self, bids_root: Path) -> None:
        metadata = read_dataset_metadata(bids_root)
        self.bids_root, self.has_metadata = bids_root, metadata is not None
        self.metadata = metadata or DatasetMetadata(scales=get_standard_scales())
        if not self.metadata.complete:
            raise EegdriveError(
                f"{bids_root} is incomplete: its conversion is running or was interrupted. Run the "
                "same `eegdrive convert` or `eegdrive fetch` again to finish it."
            )
        layout = Layout(bids_root)
        recordings, self._missing_files = layout.recordings, layout.missing_files
        if not recordings:
            raise EegdriveError(
                f"{bids_root} holds no BIDS EEG recording (sub-*/[ses-*/]eeg/*_eeg.vhdr, .edf, "
                ".bdf or .set). Give the root of a BIDS dataset, or run `eegdrive convert`."
            )
        description = bids_root / "dataset_description.json"
        title = read_json(description).get("Name") if description.is_file() else None
        self.name = str(title or bids_root.resolve().name)

        columns = {
            column
            for recording in recordings
            for line in recording.rated_lines
            for column in recording.events.rows[line]
        }
        self._rated_scales = [name for name in self.metadata.scales if name in columns]
        columns.update(*(recording.measured_columns for recording in recordings))
        self.has_ratings = bool(columns)
        self.scales = {
            name: scale for name, scale in self.metadata.scales.items() if name in columns
        }
        if self.scales and not self.has_metadata:
            logger.warning("%s is missing: assuming the paper's rating scales.", METADATA_FILE)
        targets = parse_targets(self._rated_scales, recordings, self.scales)
        self._ratings = {
            recording: read_intervals(recording, targets, True, None) for recording in recordings
        }
        self.timings: dict[BidsRecording, DriveTiming] = {}
        for _, session in groupby(recordings, attrgetter("subject", "scenario")):
            self._add_timings(list(session))
        self.recordings = list(self.timings)
        self.exclusions = self._find_exclusions()

    @property
    def default_targets(self) -> list[str]:
        """The scales that do not screen subjects."""
        return [name for name, scale in self.scales.items() if scale.exclude_from is None]

    def get_complexity(self, recording: BidsRecording) -> str:
        """Return the complexity in a rated drive's task label, or ""."""
        is_drive = self.has_ratings and recording.task.startswith(DRIVE_TASK)
        return recording.task.removeprefix(DRIVE_TASK) if is_drive else ""

    def select_recordings(
        self, subject: Selection, scenario: Selection, complexity: Selection
    ) -> list[BidsRecording]:
        """Return the matching recordings, including those of excluded subjects."""
        subjects = {*map(attrgetter("subject"), self.recordings), *self._missing_files}
        if subject is not None:
            subjects = set(select_subjects(subject, subjects))
        if incomplete := subjects & self._missing_files.keys():
            raise EegdriveError(
                f"{self._missing_files[min(incomplete)]} is listed in scans.tsv but missing. "
                "Restore it, or remove its row."
            )
        selected = [recording for recording in self.recordings if recording.subject in subjects]
        for name, selection, prefix, get_label in (
            ("scenario", scenario, "ses-", attrgetter("scenario")),
            ("complexity", complexity, "", self.get_complexity),
        ):
            if selection is not None:
                labels = set(map(get_label, self.recordings))
                requested = {str(label).removeprefix(prefix) for label in as_list(selection)}
                if unknown := requested - labels:
                    raise build_name_error(name, min(unknown), sorted(labels - {""}))
                selected = [
                    recording for recording in selected if get_label(recording) in requested
                ]
        if not selected:
            raise EegdriveError(
                f"{self.bids_root} has no recording with that subject, scenario and complexity."
            )
        return selected

    def find_preceding_baselines(self) -> dict[BidsRecording, list[BidsRecording]]:
        """Return the unrated rest recordings known to precede each recording in its session."""
        preceding = {}
        for _, group in groupby(self.recordings, attrgetter("subject", "scenario")):
            orders = _infer_orders(list(group))
            baselines = [
                r for r in orders if r.task.startswith(BASELINE_TASK) and not self._is_drive(r)
            ]
            for recording, order in orders.items():
                preceding[recording] = [other for other in baselines if orders[other] < order]
        return preceding

    def tabulate_ratings(self, recordings: Sequence[BidsRecording]) -> pd.DataFrame:
        """Return a row per rated interval of ``recordings``."""
        rows = []
        for recording in recordings:
            timing, complexity = self.timings[recording], self.get_complexity(recording)
            keys = (recording.subject, recording.scenario, complexity, timing.order)
            for onset, duration, values, _ in self._ratings[recording]:
                end = onset + duration - timing.onset
                minutes = (round(end / 60, 6), round((timing.elapsed + end) / 60, 6))
                rows.append((*keys, *minutes, *values))
        columns = ["subject", "scenario", "complexity", "drive_order", "minute", "session_minute"]
        return pd.DataFrame(rows, columns=[*columns, *self._rated_scales])

    def _add_timings(self, session: list[BidsRecording]) -> None:
        """Order one session's recordings, and accumulate the time driven before each."""
        drives = list(filter(self._is_drive, session))
        orders = _infer_orders(drives)
        # A baseline between two drives has an order in scans.tsv, but does not count as a drive.
        baselines = [recording for recording in session if recording not in drives]
        skipped = {*_read_orders(baselines).values()} - {*orders.values()}
        orders = {drive: n - sum(other < n for other in skipped) for drive, n in orders.items()}
        elapsed = 0.0 if len(orders) == len(drives) else math.nan
        for recording in sorted(session, key=lambda r: (orders.get(r, math.inf), r.task, r.run)):
            if ratings := self._ratings[recording]:
                onset, end = ratings[0].onset, ratings[-1].onset + ratings[-1].duration
            else:
                onset, end = 0.0, recording.get_sidecar_number("RecordingDuration")
            if recording in drives:
                self.timings[recording] = DriveTiming(
                    orders.get(recording, math.nan), onset, elapsed
                )
                elapsed += end - onset
            else:
                self.timings[recording] = DriveTiming(math.nan, onset, math.nan)

    def _is_drive(self, recording: BidsRecording) -> bool:
        """Return False for a recording such as the unrated baseline of a rated study."""
        is_rated = bool(self._ratings[recording])
        return is_rated or not self.has_ratings or recording.task.startswith(DRIVE_TASK)

    def _find_exclusions(self) -> dict[str, str]:
        exclusions = dict(self.metadata.exclusions)
        for index, name in enumerate(self._rated_scales):
            if (limit := self.scales[name].exclude_from) is None:
                continue
            for recording in self.recordings:
                for interval in self._ratings[recording]:
                    if (value := interval.values[index]) >= limit:
                        reason = f"reported {name} {value:g} ({limit} or more excludes)"
                        exclusions.setdefault(recording.subject, reason)
        return exclusions


def _read_orders(recordings: list[BidsRecording]) -> dict[BidsRecording, float]:
    texts = {recording: recording.scan.get("order", "") for recording in recordings}
    return {recording: float(text) for recording, text in texts.items() if text.isdecimal()}


def _infer_orders(drives: list[BidsRecording]) -> dict[BidsRecording, float]:
    """Return the position of each drive in its session, as far as ``scans.tsv`` determines it."""
    orders = _read_orders(drives)
    if len(orders) == len(drives):
        return orders
    times = sorted({drive.scan.get("acq_time", "") for drive in drives})
    if len(times) == len(drives) and all(times):
        return {drive: times.index(drive.scan["acq_time"]) + 1.0 for drive in drives}
    if len({drive.task for drive in drives}) == 1:
        return orders or dict.fromkeys(drives, 1.0)
    return orders
