"""A BIDS dataset as a table of usable windows, with their labels and features."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from eegdrive_bids.bids.layout import BidsRecording
from eegdrive_bids.core import cache
from eegdrive_bids.core.bad_data import is_plausible_amplitude
from eegdrive_bids.core.errors import EegdriveError, build_name_error, format_names
from eegdrive_bids.core.files import hash_json
from eegdrive_bids.core.labels import as_list
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.parallel import resolve_worker_count
from eegdrive_bids.load.index import DatasetIndex, Selection
from eegdrive_bids.load.intervals import (
    Interval,
    number_intervals,
    read_intervals,
    report_unused_time,
)
from eegdrive_bids.load.recordings import (
    RecordingFeatures,
    build_pipeline,
    compute_entries,
    load_data_files,
    load_or_compute,
)
from eegdrive_bids.load.targets import RECORDING_COLUMNS, Target, parse_targets, suggest_targets
from eegdrive_bids.preprocessing.duplicates import find_matching_pairs
from eegdrive_bids.preprocessing.interpolation import MAX_BAD_FRACTION
from eegdrive_bids.preprocessing.pipeline import Pipeline, explain_no_windows
from eegdrive_bids.preprocessing.settings import Band, FeatureSettings
from eegdrive_bids.preprocessing.spectra import Floats

#: About 1 GB: a value is held as read, in float64, and as filtered, in float32.
_MAX_CONCURRENT_VALUES = 80_000_000


class WindowedDataset:
    """The result of `open_windowed_dataset`. The rows of its arrays are those of ``windows``.

    Attributes
    ----------
    windows : DataFrame
        A row per usable window, in time order within each subject and scenario: ``subject``,
        ``scenario``, ``task``, ``complexity``, ``run``, ``recording``, ``onset`` (s in the
        recording), ``interval`` (an id), ``drive_time`` (s since the drive's start),
        ``drive_order`` (from 1, or NaN), ``session_time`` (s driven so far, or NaN), then each
        target as rated, NaN where missing.
    candidates : DataFrame
        The same for the dropped windows too, with the ``reason`` for dropping each, or "".
    recording_features : list of RecordingFeatures
        The recordings that have labels.
    targets, channels : tuple of str
    class_targets : tuple of str
        The targets that have a low and a high class.
    scales : dict
        The `Scale` of each target.
    sfreq, line_frequency : float
        In Hz. The line frequency is None if the dataset gives none or several.
    settings : FeatureSettings
        With the window length resolved.
    name : str
    synthetic : bool
    fixed_order : tuple of str
        The targets whose conditions always occur in the same order.
    exclusions : dict
        The reason for which each selected but excluded subject is excluded.
    """

    def __init__(
        self,
        index: DatasetIndex,
        selected: Sequence[BidsRecording],
        targets: Sequence[Target],
        features: Sequence[RecordingFeatures],
        pipeline: Pipeline,
        jobs: int | None,
        require_windows: bool,
    ) -> None:
        self.index, self._pipeline, self.recording_features = index, pipeline, features
        self._included = [rec for rec in selected if rec.subject not in index.exclusions]
        self.name, self.synthetic = index.name, index.metadata.synthetic
        self.channels, self.sfreq = pipeline.channels, pipeline.sfreq
        self.line_frequency, self.settings = pipeline.line_frequency, pipeline.settings
        self.scales = {target.name: target.scale for target in targets}
        self.targets, self.exclusions = tuple(self.scales), _get_exclusions(index, selected)
        self.class_targets = tuple(n for n, s in self.scales.items() if s.high_from is not None)
        self._jobs = resolve_worker_count(jobs)
        if jobs is None:
            max_values = max(f.header.sample_count * len(f.header.channels) for f in features)
            self._jobs = min(self._jobs, max(1, _MAX_CONCURRENT_VALUES // max(1, max_values)))

        # The sidecars predict most bad channels, so few recordings are processed twice.
        self._share_bad_channels({f: f.marked_channels for f in features})
        self._load_features(features)
        usable = {f: f.arrays["bad_channels"].tolist() for f in features if f.window_count}
        self._load_features(self._share_bad_channels(usable))
        self._features = [recording for recording in features if recording.window_count]
        if require_windows and not self._features:
            raise self._build_no_windows_error()
        self.candidates = self._tabulate_candidates()
        usable_rows = self.candidates[self.candidates["reason"] == ""]
        self.windows = usable_rows.drop(columns="reason").reset_index(drop=True)
        self.fixed_order = tuple(
            target.name
            for target in targets
            if target.column in index.metadata.fixed_order
            or (target.classes and self._has_fixed_order(target.name))
        )
        _log_quality_warnings(features)

    @cached_property
    def ratings(self) -> pd.DataFrame:
        """A row per rated interval, whether or not its EEG is usable.

        The columns are ``subject``, ``scenario``, ``complexity``, ``drive_order``, ``minute`` (the
        interval's end, from the drive's start), ``session_minute``, then every scale.
        """
        return self.index.tabulate_ratings(self._included)

    @cached_property
    def quality(self) -> pd.DataFrame:
        """A row per recording: its minutes, its usable and dropped windows, its bad channels."""
        features_by_recording = {
            features.recording: features for features in self.recording_features
        }
        rows = []
        for recording in self._included:
            if features := features_by_recording.get(recording):
                seconds, bad_channels = features.header.duration, features.arrays["bad_channels"]
                counts = features.window_count, len(features.starts) - features.window_count
            else:  # A recording without labels is not opened.
                seconds, counts = recording.get_sidecar_number("RecordingDuration"), (0, 0)
                bad_channels = np.array(recording.list_channels("status", "bad"))
            keys = (recording.subject, recording.scenario, recording.task, recording.run)
            rows.append((*keys, seconds / 60, *counts, ", ".join(bad_channels)))
        measures = ["minutes", "windows", "windows_left_out", "bad_channels"]
        return pd.DataFrame(rows, columns=["subject", "scenario", "task", "run", *measures])

    @cached_property
    def digest(self) -> str:
        """A digest that changes with the samples, the labels, the selection and the settings."""
        rows = pd.util.hash_pandas_object(self.windows, index=False).to_numpy()
        scales = [(name, scale.model_dump_json()) for name, scale in self.scales.items()]
        keys = [features.key for features in self._features]
        return hash_json([keys, hashlib.sha256(rows).hexdigest(), scales, self.fixed_order])

    @cached_property
    def subject_digests(self) -> dict[str, frozenset[str]]:
        """For each subject with windows, the digests of all their recordings, selected or not."""
        digests = {features.recording.subject: frozenset[str]() for features in self._features}
        recordings = [rec for rec in self.index.recordings if rec.subject in digests]
        for recording, file in load_data_files(recordings, self._jobs).items():
            digests[recording.subject] |= {file.digests[0]}
        return digests

    def get_labels(self, target: str) -> NDArray[np.float64]:
        """Return each window's class: 0 for low, 1 for high, NaN if the rating is missing."""
        if target not in self.scales:
            raise build_name_error("target", target, self.targets)
        values = self.windows[target].to_numpy()
        return np.where(np.isnan(values), np.nan, self.scales[target].is_high(values))

    def get_classes(self, target: str) -> pd.Series:
        """Return ``low``, ``high`` or ``missing`` for each row of ``candidates``."""
        values = self.candidates[target]
        classes = self.scales[target].is_high(values).map({False: "low", True: "high"})
        return classes.where(values.notna(), "missing")

    def get_y(self, target: Selection, binary: bool) -> tuple[np.ndarray, NDArray[np.bool_]]:
        """Return the ``y`` of each window, and a mask of the windows that have every label.

        ``target`` is the request with which the dataset was opened. ``y`` is -1 for None, and has
        a column per target for a list. It holds int64 classes, or else float32 ratings.
        """
        if not target:
            return np.full(len(self.windows), -1), np.ones(len(self.windows), dtype=bool)
        values = np.column_stack(
            [self.get_labels(name) if binary else self.windows[name] for name in self.targets]
        )
        missing, names = np.isnan(values).any(axis=1), " or ".join(self.targets)
        if missing.all():
            raise EegdriveError(f"Every usable window of this selection lacks a label for {names}.")
        if missing.any():
            logger.warning("Omitted %d windows that lack a label for %s.", missing.sum(), names)
        y = np.nan_to_num(values).astype(np.int64 if binary else np.float32)
        return y[:, 0] if isinstance(target, str) else y, ~missing

    def get_band_power(self) -> Floats:
        """Return absolute Welch power in µV², float32 of shape (windows, channels, bands)."""
        return np.concatenate([features.arrays["power"] for features in self._features])

    def get_artifacts(self) -> Floats:
        """Return `ARTIFACT_MEASURES`, float32 of shape (windows, measures)."""
        return np.concatenate([features.arrays["artifacts"] for features in self._features])

    def find_duplicates(self) -> list[tuple[str, str]]:
        """Return the ``recording`` names of each pair with the same data and different subjects.

        One may be rescaled, offset or cropped, as long as they share about 10 s at the same rate.
        """
        recordings = [features.recording for features in self._features]
        pairs = find_matching_pairs([features.arrays["landmarks"] for features in self._features])
        return [
            (recordings[first].name, recordings[second].name)
            for first, second in pairs
            if recordings[first].subject != recordings[second].subject
        ]

    def get_covariances(self, bands: Sequence[Band] | None = None) -> NDArray[np.float64]:
        """Return covariances in µV², shape (windows, bands or 1, channels, channels).

        Without ``bands``, each is a window's empirical covariance. With them, it is the real part
        of the Welch cross-spectrum summed over a band, so its diagonal is the band power.
        An average reference makes them singular.
        """
        edges = [(float(low), float(high)) for low, high in bands or ()]

        def compute_covariances(features: RecordingFeatures) -> cache.Arrays:
            return {"covariances": features.recompute_windows().get_covariances(edges)}

        entries = self._load_arrays(self._features, "covariances", edges, compute_covariances)
        return np.concatenate([arrays["covariances"] for arrays in entries])

    def get_descriptors(self) -> Floats:
        """Return `compute_descriptors`, float32 of shape (windows, channels, descriptors)."""

        def compute_descriptors(features: RecordingFeatures) -> cache.Arrays:
            return {"descriptors": features.recompute_windows().get_descriptors()}

        entries = self._load_arrays(self._features, "descriptors", None, compute_descriptors)
        return np.concatenate([arrays["descriptors"] for arrays in entries])

    def get_signals(self, sfreq: float | None = None) -> np.memmap:
        """Map filtered EEG in µV from the cache: read-only float32 (windows, channels, samples)."""
        sfreq = float(self.sfreq if sfreq is None else sfreq)
        shape = (len(self.windows), len(self.channels), self._pipeline.get_window_samples(sfreq))
        first_rows = np.cumsum([0, *(features.window_count for features in self._features)])

        def write_signals(path: Path) -> None:
            def write_recording(index: int) -> None:
                signals = self._features[index].recompute_windows().get_signals(sfreq)
                with path.open("r+b") as stream:
                    stream.seek(first_rows[index] * signals[0].nbytes)
                    stream.write(signals.data)

            path.touch()
            indices = range(len(self._features))
            compute_entries(write_recording, indices, "Storing windows", self._jobs)

        keys = [features.key for features in self._features]
        path = cache.get_entry_path("signals", [keys, sfreq], ".f32")
        path = cache.find_valid_file(path) or cache.store_file(path, write_signals)
        cache.pin_entry(path, self)
        return np.memmap(path, np.float32, "r", shape=shape)

    def get_signal_files(self, sfreq: float | None = None) -> dict[str, tuple[Path, int]]:
        """Cache the filtered EEG as a file per recording, which any selection can reuse.

        Returns
        -------
        dict
            By ``recording``, its file of float32 in µV and the number of samples in a window.
        """
        sfreq = float(self.sfreq if sfreq is None else sfreq)
        length = self._pipeline.get_window_samples(sfreq)
        paths = {f: cache.get_entry_path("signals", [f.key, sfreq], ".f32") for f in self._features}
        load_or_compute(
            self._features,
            lambda f: cache.find_valid_file(paths[f]),
            lambda f: cache.store_file(paths[f], f.recompute_windows().get_signals(sfreq).tofile),
            "Storing windows",
            self._jobs,
        )
        return {features.recording.name: (path, length) for features, path in paths.items()}

    def open_whole_recordings(self, recordings: Sequence[BidsRecording]) -> WindowedDataset:
        """Return the consecutive windows of ``recordings`` without labels, by the same pipeline."""
        features = [
            RecordingFeatures(recording, file, [Interval(0.0, np.inf, ())], [], self._pipeline)
            for recording, file in load_data_files(recordings, self._jobs).items()
        ]
        return WindowedDataset(
            self.index, recordings, [], features, self._pipeline, self._jobs, True
        )

    def _share_bad_channels(
        self, bad_channels: dict[RecordingFeatures, list[str]]
    ) -> list[RecordingFeatures]:
        """Interpolate the same channels in all recordings of a subject. Return the changed ones.

        Otherwise a model could tell the recordings, and so their classes, apart by the channels.
        """
        if self.settings.causal or not self.settings.quality_checks:
            return []
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for features, names in bad_channels.items():
            counts[features.recording.subject].update(n for n in names if n in self.channels)
        limit, changed = max(1, int(MAX_BAD_FRACTION * len(self.channels))), []
        for features, names in bad_channels.items():
            ranking = counts[features.recording.subject].most_common(limit)
            shared = sorted({name for name, _ in ranking} - {*names})
            if shared != list(features.shared_bad_channels):
                features.shared_bad_channels = shared
                changed.append(features)
        return changed

    def _load_features(self, features: Sequence[RecordingFeatures]) -> None:
        entries = self._load_arrays(features, "features", None, RecordingFeatures.compute_features)
        for recording, arrays in zip(features, entries, strict=True):
            recording.arrays = arrays

    def _load_arrays(
        self,
        features: Sequence[RecordingFeatures],
        name: str,
        parameters: object,
        compute: Callable[[RecordingFeatures], cache.Arrays],
    ) -> list[cache.Arrays]:
        paths = {f: cache.get_entry_path(name, [f.key, parameters], ".npz") for f in features}
        return load_or_compute(
            features,
            lambda f: cache.load_arrays(paths[f]),
            lambda f: cache.store_arrays(paths[f], compute(f)),
            f"Computing {name}",
            self._jobs,
        )

    def _tabulate_candidates(self) -> pd.DataFrame:
        rows: list[tuple[object, ...]] = []
        row_indices, intervals, starts = [], [], []
        for features in self.recording_features:
            recording, timing = features.recording, self.index.timings[features.recording]
            row_indices.append(len(rows) + features.interval_indices)
            numbers = number_intervals(features.intervals)
            intervals.append(len(rows) + numbers[features.interval_indices])
            starts.append(features.starts)
            keys = (recording.subject, recording.scenario, recording.task)
            labels = (self.index.get_complexity(recording), recording.run, recording.name)
            # Rounded to a sample, like the onsets, so that a drive's first window is at 0.
            times = (round(timing.onset * self.sfreq) / self.sfreq, timing.order, timing.elapsed)
            rows += [(*keys, *labels, *times, *map(float, i.values)) for i in features.intervals]
        # The two time columns hold each drive's offsets until the windows' onsets are applied.
        columns = [*RECORDING_COLUMNS, "drive_time", "drive_order", "session_time", *self.targets]
        table = pd.DataFrame(rows, columns=columns).take(np.concatenate(row_indices))
        table = table.reset_index(drop=True)
        table.insert(len(RECORDING_COLUMNS), "onset", np.concatenate(starts) / self.sfreq)
        table.insert(len(RECORDING_COLUMNS) + 1, "interval", np.concatenate(intervals))
        table["drive_time"] = (table["onset"] - table["drive_time"]).round(6)
        table["session_time"] += table["drive_time"]
        drop_log = np.concatenate([f.arrays["drop_log"] for f in self.recording_features])
        return table.assign(reason=drop_log)

    def _has_fixed_order(self, target: str) -> bool:
        """Return whether the same class wholly precedes the other in every session with both."""
        labeled = self.windows.dropna(subset=[target, "session_time"])
        changes = labeled.groupby(["subject", "scenario"])[target].diff()
        return changes[changes.abs() > 0].nunique() == 1

    def _build_no_windows_error(self) -> EegdriveError:
        drop_log = np.concatenate(
            [features.arrays["drop_log"] for features in self.recording_features]
        )
        names = (name for f in self.recording_features for name in f.arrays["bad_channels"])
        reason = explain_no_windows(drop_log, dict.fromkeys(names), self._pipeline)
        if not len(drop_log):
            reason += (
                " Reduce window_seconds. If you set it, an event without a duration labels one "
                "window from its onset."
            )
        return EegdriveError(f"{self.index.bids_root} has no usable labeled window: {reason}")


def open_windowed_dataset(
    bids_root: Path,
    *,
    targets: Selection = None,
    subject: Selection = None,
    scenario: Selection = None,
    complexity: Selection = None,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    require_targets: bool = True,
    require_windows: bool = True,
    jobs: int | None = None,
) -> WindowedDataset:
    """Find the usable windows of a BIDS dataset, and filter the recordings that are not cached.

    Parameters
    ----------
    targets
        Scales, or classes in the syntax of `eegdrive_bids.load.targets`. None means every rated
        scale without ``exclude_from``.
    subject, scenario, complexity
        One label or several. None means all.
    channels
        The channels, in order. None means the scalp channels that all recordings share.
    require_targets
        If False, the dataset needs no target: the windows are then those of its rated intervals
        if it has any, or else of whole recordings.
    require_windows
        If False, it is no error that every window is dropped.
    jobs
        The number of threads. None means every core, or fewer for long recordings.
    """
    selection = targets, subject, scenario, complexity, channels
    plan = plan_dataset(bids_root, *selection, settings, require_targets, require_windows, jobs)
    return plan.open_dataset(plan.pipeline)


class DatasetPlan(NamedTuple):
    """A dataset's own pipeline, and the function that filters it with that or another one."""

    pipeline: Pipeline
    open_dataset: Callable[[Pipeline], WindowedDataset]


def plan_dataset(
    bids_root: Path,
    targets: Selection = None,
    subject: Selection = None,
    scenario: Selection = None,
    complexity: Selection = None,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    require_targets: bool = True,
    require_windows: bool = True,
    jobs: int | None = None,
) -> DatasetPlan:
    """Do the part of `open_windowed_dataset` that filters no recording."""
    index, settings = DatasetIndex(Path(bids_root)), settings or FeatureSettings()
    names = [str(name) for name in as_list(targets or ())]
    names = names or index.default_targets
    if require_targets and not names:
        raise EegdriveError(suggest_targets(index.recordings))
    parsed_targets = parse_targets(names, index.recordings, index.scales)
    selected = index.select_recordings(subject, scenario, complexity)
    for label, reason in _get_exclusions(index, selected).items():
        logger.warning("Excluding subject %s, who %s.", label, reason)

    intervals = {
        rec: read_intervals(rec, parsed_targets, index.has_ratings, settings.window_seconds)
        for rec in index.recordings
        if rec.subject not in index.exclusions
    }
    files = load_data_files([rec for rec in selected if intervals.get(rec)], jobs)
    if not files:
        raise EegdriveError(
            f"{bids_root} has no usable window in this selection: its recordings have no labels, "
            "or belong to excluded subjects."
        )
    for recording, file in files.items():
        for conflict in recording.find_conflicts(file.header, exact_duration=index.has_metadata):
            raise EegdriveError(
                f"{recording.path} {conflict}. Restore or reconvert it, or select other subjects."
            )
    pipeline = build_pipeline(
        [recording for recording in intervals if intervals[recording]],
        files,
        None if channels is None else [str(name) for name in as_list(channels)],
        settings.with_default_window(index.metadata.window_seconds),
    )
    if require_windows and (parsed_targets or index.has_ratings):
        labeled = ((intervals[rec], file.header.duration) for rec, file in files.items())
        report_unused_time(labeled, pipeline.sfreq, pipeline.get_window_samples())

    def open_dataset(pipeline: Pipeline) -> WindowedDataset:
        features = [
            RecordingFeatures(recording, file, intervals[recording], parsed_targets, pipeline)
            for recording, file in files.items()
        ]
        return WindowedDataset(
            index, selected, parsed_targets, features, pipeline, jobs, require_windows
        )

    return DatasetPlan(pipeline, open_dataset)


def _get_exclusions(index: DatasetIndex, selected: Sequence[BidsRecording]) -> dict[str, str]:
    subjects = {recording.subject for recording in selected}
    return {label: reason for label, reason in index.exclusions.items() if label in subjects}


def _log_quality_warnings(all_features: Sequence[RecordingFeatures]) -> None:
    """Warn of dropped windows, interpolated channels, labels past the data and wrong units."""
    valid_mask = np.concatenate([features.valid_mask for features in all_features])
    interpolated_count, too_short, implausible = 0, [], []
    rescaled = defaultdict(list)
    for features in all_features:
        ends = (interval.onset + interval.duration for interval in features.intervals)
        if any(features.header.duration + 1 < end < np.inf for end in ends):
            too_short.append(features.recording.name)
        if features.window_count:
            interpolated_count += len(features.arrays["bad_channels"]) > 0
            rms_volts = np.sqrt(np.median(features.arrays["power"].sum(axis=-1))) * 1e-6
            if not is_plausible_amplitude(rms_volts):
                implausible.append(features.recording.name)
        if (factor := float(features.arrays["unit_factor"])) != 1:
            rescaled[factor].append(features.recording.name)
    for factor, names in rescaled.items():
        message = "Corrected the implausible unit of %s by a factor of %g."
        logger.warning(message, format_names(names), factor)
    if not valid_mask.all():
        message = "Dropped %d of %d windows with bad data. `eegdrive info` lists them."
        logger.warning(message, (~valid_mask).sum(), len(valid_mask))
    if interpolated_count:
        message = "Interpolated bad channels in %d of %d recordings. `eegdrive info` lists them."
        logger.warning(message, interpolated_count, len(all_features))
    if too_short:
        message = "Labels run past the end of %s. Check whether the data is truncated."
        logger.warning(message, format_names(too_short))
    if implausible:
        message = "The amplitude of %s is implausible for EEG in µV. Check the unit in its header."
        logger.warning(message, format_names(implausible))
