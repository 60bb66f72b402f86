"""The labeled intervals and bad annotations in a recording's events, and the windows that fit."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.bids.layout import BidsRecording
from eegdrive_bids.bids.metadata import MEASURED_WINDOW, RATED_INTERVAL
from eegdrive_bids.bids.tsv import TsvTable
from eegdrive_bids.core.annotations import Annotation, is_bad
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger
from eegdrive_bids.load.targets import Target

#: An event of up to this length, such as a trigger pulse or a stimulus, marks a point in time.
_MAX_POINT_EVENT_SECONDS = 1.0
#: Labeled time outside every window is reported from this fraction on.
_MAX_UNUSED_FRACTION = 0.05


class Interval(NamedTuple):
    """A labeled time span in seconds, with a value or NaN per target. Infinity means to the end.

    ``parent_onset`` is that of the rated interval from which a measured window was cut.
    """

    onset: float
    duration: float
    values: tuple[float, ...]
    parent_onset: float | None = None


def read_intervals(
    recording: BidsRecording,
    targets: Sequence[Target],
    has_ratings: bool,
    window_seconds: float | None,
) -> list[Interval]:
    """List the intervals that the targets label, by onset.

    Parameters
    ----------
    has_ratings
        Whether the dataset has rated intervals. If not, a recording that no event labels is one
        interval, provided that there is no target or that its task or session is a class.
    window_seconds
        If the user chose a length, an event of at most a second labels one window from its onset.
    """
    events = recording.events
    event_targets = [target for target in targets if not target.is_per_recording]
    task_values = {target.name: target.get_recording_value(recording) for target in targets}
    # A rated interval counts even if its ratings are missing, unless no target is a rating.
    uses_task = not targets or not all(map(math.isnan, task_values.values()))
    uses_ratings = not all(t.classes or t.column in recording.measured_columns for t in targets)
    rated_lines = set(recording.rated_lines if uses_task or uses_ratings else ())
    uses_measures = any(target.column in recording.measured_columns for target in targets)
    uses_measures |= uses_task and not recording.rated_lines
    intervals, measured = list[Interval](), list[Interval]()
    for line, row in events.rows.items():
        values = {target.name: target.get_event_value(events, line) for target in event_targets}
        is_measured = uses_measures and row.get("trial_type") == MEASURED_WINDOW
        if is_measured or line in rated_lines or not all(map(math.isnan, values.values())):
            onset, duration = _read_timing(events, line)
            # A rating at minute 0 has a duration of 0, and describes none of the following EEG.
            is_rated_span = row.get("trial_type") in (RATED_INTERVAL, MEASURED_WINDOW)
            if duration <= _MAX_POINT_EVENT_SECONDS and not (is_rated_span and "duration" in row):
                duration = max(duration, window_seconds or 0.0)
            interval = Interval(onset, duration, tuple((task_values | values).values()))
            # A longer window keeps its rating. The duration is rounded to a sample.
            is_split = is_measured and duration > (window_seconds or 0) - 0.02
            (measured if is_split else intervals).append(interval)
    intervals = _split_at_measured_windows(intervals, measured)
    if uses_task and not has_ratings and not intervals:
        return [Interval(0.0, math.inf, tuple(task_values.values()))]
    return sorted(intervals, key=lambda interval: interval.onset)


def _split_at_measured_windows(
    intervals: list[Interval], measured: list[Interval]
) -> list[Interval]:
    """Replace each interval by the measured windows in it, which take its values as well."""
    onsets = np.array([interval.onset for interval in intervals])
    ends = onsets + [interval.duration for interval in intervals]
    windows, replaced = [], set()
    for onset, duration, values, _ in measured:
        enclosing = np.flatnonzero((onsets < onset + 1e-6) & (ends > onset + duration - 1e-6))
        rows = np.array([values, *(intervals[index].values for index in enclosing)])
        low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
        if len(enclosing) or not np.isnan(high).all():
            merged = np.where(low == high, high, np.nan)
            parent_onset = min(onsets[enclosing].tolist(), default=None)
            windows.append(Interval(onset, duration, tuple(merged.tolist()), parent_onset))
        replaced.update(enclosing.tolist())
    return windows + [interval for i, interval in enumerate(intervals) if i not in replaced]


def number_intervals(intervals: Sequence[Interval]) -> NDArray[np.int64]:
    """Return each interval's index. The parts of one rated interval share that of the first."""
    first_parts: dict[float, int] = {}
    numbers = [
        index if parent_onset is None else first_parts.setdefault(parent_onset, index)
        for index, (*_, parent_onset) in enumerate(intervals)
    ]
    return np.array(numbers, np.int64)


def read_bad_annotations(events: TsvTable, class_names: Sequence[str]) -> list[Annotation]:
    """Return the bad segments and boundaries in ``events``, except for any of ``class_names``."""
    return [
        Annotation(*_read_timing(events, line), row[column])
        for line, row in events.rows.items()
        for column in ("trial_type", "value", "type", "event_type")
        if is_bad(row.get(column, "")) and row[column] not in class_names
    ]


def _read_timing(events: TsvTable, line: int) -> tuple[float, float]:
    """Return a row's onset and duration in seconds. A missing duration is 0."""
    onset, duration = events.get_number(line, "onset"), events.get_number(line, "duration")
    if not abs(onset) < 1e9:
        raise events.build_error(line, "onset", "Give the seconds since the recording's start.")
    if duration < 0 or duration > 1e9:
        raise events.build_error(line, "duration", "Give the event's length in seconds.")
    return onset, 0.0 if math.isnan(duration) else duration


def locate_windows(
    intervals: Sequence[Interval], sfreq: float, length: int, sample_count: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Tile each interval from its onset with windows of ``length`` samples.

    Where intervals overlap, no sample is in two windows of one target, and a window that another
    interval labels differently is omitted. ``sample_count`` is the recording's length.

    Returns
    -------
    starts, interval_indices : ndarray of int, shape (windows,)
        The first sample of each window, ascending, and the index of its interval.
    """
    starts, _ = _tile_intervals(intervals, sfreq, length, sample_count)
    interval_indices = np.repeat(np.arange(len(starts)), list(map(len, starts)))
    all_starts = np.concatenate(starts)
    order = np.argsort(all_starts, kind="stable")
    return all_starts[order], interval_indices[order]


def report_unused_time(
    recordings: Iterable[tuple[Sequence[Interval], float]], sfreq: float, length: int
) -> None:
    """Warn of labeled time that no window covers, given each recording's intervals and seconds.

    It is an error if the overlap of different labels leaves no window.
    """
    labeled_count = used_count = conflict_count = 0
    for intervals, seconds in recordings:
        sample_count = round(seconds * sfreq)
        starts, conflicts = _tile_intervals(intervals, sfreq, length, sample_count)
        spans = _get_spans(intervals, sfreq, length, sample_count)
        labeled_count += _measure_union(spans)
        used_count += _measure_union((start, start + length) for start in np.concatenate(starts))
        conflict_count += conflicts
    overlap = f"{conflict_count} windows of {length / sfreq:g} s overlap an event of another class"
    if conflict_count and not used_count:
        raise EegdriveError(f"All {overlap}. Reduce window_seconds (--window).")
    if conflict_count:
        logger.warning("%s, and are omitted.", overlap)
    unused_count = labeled_count - used_count
    if used_count and unused_count > max(_MAX_UNUSED_FRACTION * labeled_count, length - 1):
        message = (
            "%.1f of %.1f s of labeled time are in no window of %g s. A shorter one uses more."
        )
        logger.warning(message, unused_count / sfreq, labeled_count / sfreq, length / sfreq)


def _measure_union(spans: Iterable[tuple[int, int]]) -> int:
    total = end = 0
    for start, stop in sorted(spans):
        total, end = total + max(stop - max(start, end), 0), max(end, stop)
    return total


def _get_spans(
    intervals: Sequence[Interval], sfreq: float, length: int, sample_count: int
) -> list[tuple[int, int]]:
    """Return the ``[start, stop)`` samples of each interval."""
    onsets = {round(interval.onset * sfreq) for interval in intervals}
    spans = []
    for onset, duration, *_ in intervals:
        start = round(onset * sfreq)
        stop = start + round(min(duration * sfreq, sample_count - start))
        # A duration that is measured to the last sample, or resampled, is one sample short.
        if (stop + 1 - start) % length == 0 and stop < sample_count and stop not in onsets:
            stop += 1
        spans.append((start if start >= 0 else start % length, stop))
    return spans


def _tile_intervals(
    intervals: Sequence[Interval], sfreq: float, length: int, sample_count: int
) -> tuple[list[NDArray[np.int64]], int]:
    """Return the window starts of each interval, and the count of those with another label too."""
    spans, conflict_count = _get_spans(intervals, sfreq, length, sample_count), 0
    starts = [np.arange(start, stop - length + 1, length) for start, stop in spans]

    def remove_overlap(index: int, start: int, stop: int) -> int:
        count = len(starts[index])
        starts[index] = starts[index][(starts[index] + length <= start) | (starts[index] >= stop)]
        return count - len(starts[index])

    for first, (_, stop) in enumerate(spans):
        for second in range(first + 1, len(spans)):
            # Rounding to samples can make adjacent intervals overlap by one sample.
            if spans[second][0] >= stop - 1:
                break
            differences = np.subtract(intervals[first].values, intervals[second].values)
            has_common_target = not (len(differences) and np.isnan(differences).all())
            if (np.abs(differences) > 0).any():
                conflict_count += remove_overlap(first, *spans[second])
                conflict_count += remove_overlap(second, *spans[first])
            elif has_common_target and len(starts[first]):
                remove_overlap(second, starts[first][0], starts[first][-1] + length)
    return starts, conflict_count
