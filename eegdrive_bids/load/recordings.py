"""The windows and features of single recordings, their cache entries, and their common pipeline."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from eegdrive_bids.bids.layout import SFREQ_TOLERANCE, BidsRecording, DataHeader
from eegdrive_bids.core import cache
from eegdrive_bids.core.annotations import is_bad
from eegdrive_bids.core.channels import (
    check_common_labels,
    list_positioned_channels,
    map_scalp_channels,
    normalize_channel_name,
    sort_channels,
)
from eegdrive_bids.core.errors import EegdriveError, build_name_error, format_names
from eegdrive_bids.core.files import hash_file, hash_json
from eegdrive_bids.core.logging import logger, silence_mne
from eegdrive_bids.core.parallel import map_in_threads
from eegdrive_bids.load.intervals import Interval, locate_windows, read_bad_annotations
from eegdrive_bids.load.targets import TASK, Target
from eegdrive_bids.preprocessing.filters import get_resampling_ratio
from eegdrive_bids.preprocessing.pipeline import Pipeline, Windows
from eegdrive_bids.preprocessing.settings import FeatureSettings

if TYPE_CHECKING:
    from mne.io import BaseRaw

#: Increase this when a cached header or an entry of arrays changes its content.
_ENTRY_VERSION = 3
_LINE_PROBE_CHANNELS = 5

type ScalpChannels = Mapping[BidsRecording, Mapping[str, str]]


class DataFile(NamedTuple):
    """What is cached about an EEG file.

    Attributes
    ----------
    digests
        The SHA-256 of the file with the samples, which renaming does not change, and then of each
        other file that is read with it.
    line_frequency
        The frequency in Hz of the line noise at the start of the recording, if it is clear.
    raw
        The file without its samples, if it was just opened. It is not cached.
    """

    header: DataHeader
    digests: list[str]
    line_frequency: int | None
    raw: BaseRaw | None = None


class RecordingFeatures:
    """The candidate windows of one recording, and the computation of their features.

    Attributes
    ----------
    starts, interval_indices : ndarray of int, shape (candidates,)
        The first sample of each window that fits the intervals, and the index of its interval.
    shared_bad_channels : list of str
        The channels to interpolate only because they are bad in the subject's other recordings.
    arrays : dict
        The result of `compute_features`, once the dataset has loaded it.
    """

    arrays: cache.Arrays
    shared_bad_channels: Sequence[str] = ()

    def __init__(
        self,
        recording: BidsRecording,
        file: DataFile,
        intervals: list[Interval],
        targets: Sequence[Target],
        pipeline: Pipeline,
    ) -> None:
        self.recording, self.header, self.intervals = recording, file.header, intervals
        self._pipeline, self._raw = pipeline, file.raw
        ratio = get_resampling_ratio(self.header.sfreq, pipeline.sfreq)
        length, sample_count = pipeline.get_window_samples(), int(self.header.sample_count * ratio)
        self.starts, self.interval_indices = locate_windows(
            intervals, pipeline.sfreq, length, sample_count
        )
        self._scalp_channels = _get_scalp_channels(recording, file)
        if missing := _format_missing_channels(
            pipeline.channels, {recording: self._scalp_channels}
        ):
            raise EegdriveError(f"Omit these channels, or the subjects without them:\n  {missing}")
        self._bad_channels = recording.list_channels("status", "bad")
        # A class such as "bad_weather" is a condition, although its name is a bad annotation's.
        classes = {name for target in targets if target.column != TASK for name in target.classes}
        self._class_names = sorted(filter(is_bad, classes))
        self._annotations = read_bad_annotations(recording.events, self._class_names)
        inputs = [self._scalp_channels, self._bad_channels, self._annotations, self._class_names]
        inputs.append(recording.channel_units)
        self._digest = hash_json(
            [_ENTRY_VERSION, file.digests, inputs, self.starts.tolist(), pipeline.digest]
        )

    @property
    def key(self) -> str:
        """A digest of everything that the windows depend on, which excludes the labels."""
        return "-".join([self._digest, *self.shared_bad_channels])

    @property
    def marked_channels(self) -> list[str]:
        """The normalized names of the scalp channels that ``channels.tsv`` marks bad."""
        return [new for new, old in self._scalp_channels.items() if old in self._bad_channels]

    @property
    def valid_mask(self) -> np.ndarray:
        """Whether each candidate window is usable, shape (candidates,)."""
        return self.arrays["drop_log"] == ""

    @property
    def window_count(self) -> int:
        """The number of usable windows."""
        return len(self.arrays["power"])

    def compute_windows(self) -> Windows:
        """Read and filter the recording."""
        with _report_unreadable(self.recording.path, Exception):
            raw = self.recording.open_raw()[0] if self._raw is None else self._raw
        self._raw = None
        if self._class_names:
            descriptions = raw.annotations.description.tolist()
            raw.annotations.delete([name in self._class_names for name in descriptions])
        with _report_unreadable(self.recording.path, OSError, RuntimeError):
            return self._pipeline.run(
                raw,
                self._scalp_channels,
                self.starts,
                self._bad_channels,
                self._annotations,
                self.shared_bad_channels,
            )

    def read_segments(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Return the output channels as recorded, in volts: shape (starts, channels, length)."""
        with _report_unreadable(self.recording.path, Exception):
            raw, _ = self.recording.open_raw()
            picks = [raw.ch_names.index(self._scalp_channels[n]) for n in self._pipeline.channels]
            return np.stack([raw.get_data(np.array(picks), at, at + length) for at in starts])

    def recompute_windows(self) -> Windows:
        """Read and filter the recording, and check that its windows are those of ``arrays``."""
        windows = self.compute_windows()
        if not np.array_equal(windows.valid_mask, self.valid_mask):
            raise EegdriveError(
                f"{self.recording.path} gave other windows when it was processed again. Seed the "
                "random numbers of the clean function, and run `eegdrive cache --clear`."
            )
        return windows

    def compute_features(self) -> cache.Arrays:
        """Return band ``power``, ``artifacts``, and the small attributes of `Windows`."""
        windows = self.compute_windows()
        return {
            "drop_log": windows.drop_log,
            "bad_channels": np.array(windows.bad_channels, dtype=str),
            "unit_factor": np.array(windows.unit_factor),
            "landmarks": windows.landmarks,
            "power": windows.get_band_power(),
            "artifacts": windows.get_artifacts(),
        }


@contextmanager
def _report_unreadable(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except EegdriveError:
        raise
    except error_types as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise EegdriveError(
            f"{path} cannot be read ({cause:.200}). Restore the file, or select other subjects."
        ) from error


def load_or_compute[Key, Result](
    keys: Sequence[Key],
    load: Callable[[Key], Result | None],
    compute: Callable[[Key], Result],
    description: str,
    jobs: int | None,
) -> list[Result]:
    """Load each result from the cache, and compute the missing ones in threads."""
    results = list(map(load, keys))
    missing = [key for key, result in zip(keys, results, strict=True) if result is None]
    computed = iter(compute_entries(compute, missing, description, jobs) if missing else ())
    return [next(computed) if result is None else result for result in results]


def compute_entries[Key, Result](
    compute: Callable[[Key], Result], keys: Sequence[Key], description: str, jobs: int | None
) -> list[Result]:
    """Run `map_in_threads` with a function that fills the cache, and then limit the cache."""
    import mne
    import scipy.signal  # noqa: F401  (concurrent first imports can see a partial module)

    with mne.use_log_level("error"):  # The level is global, so it is set once for all threads.
        results = map_in_threads(compute, keys, description, jobs)
    cache.evict_entries()
    return results


def load_data_files(
    recordings: Sequence[BidsRecording], jobs: int | None
) -> dict[BidsRecording, DataFile]:
    """Return the header and digests of each recording, cached while its files are unchanged."""
    files = load_or_compute(recordings, _load_data_file, _read_data_file, "Checking files", jobs)
    return dict(zip(recordings, files, strict=True))


def _load_data_file(recording: BidsRecording) -> DataFile | None:
    entry = cache.load_metadata(recording.path) or {}
    if entry.get("version") != _ENTRY_VERSION:
        return None
    return DataFile(DataHeader(*entry["header"]), entry["digests"], entry["line_frequency"])


def _read_data_file(recording: BidsRecording) -> DataFile:
    path = recording.path
    with _report_unreadable(path, Exception):  # MNE raises any exception type for a corrupt file.
        raw, header = recording.open_raw()
        candidates = (Path(raw.filenames[0] or path), path, path.with_suffix(".vmrk"))
        files = list(dict.fromkeys(file.absolute() for file in candidates if file.is_file()))
        signatures = cache.get_file_signatures(files)
        digests = list(map(hash_file, files))
        line_frequency = _probe_line_frequency(raw, header)
    entry = {"header": header, "digests": digests, "line_frequency": line_frequency}
    cache.store_metadata(path, signatures, {"version": _ENTRY_VERSION, **entry})
    return DataFile(header, digests, line_frequency, None if raw.preload else raw)


def _probe_line_frequency(raw: BaseRaw, header: DataHeader) -> int | None:
    import mne

    from eegdrive_bids.readers.base import LINE_PROBE_SECONDS, detect_line_frequency

    if not (names := header.eeg_channels[:: 1 + len(header.eeg_channels) // _LINE_PROBE_CHANNELS]):
        return None
    picks = np.array(list(map(raw.ch_names.index, names)))
    samples = raw.get_data(picks, stop=round(LINE_PROBE_SECONDS * header.sfreq))
    info = mne.create_info(len(names), header.sfreq, "eeg")
    with silence_mne(), np.errstate(all="ignore"):  # The samples may be corrupt.
        return detect_line_frequency(mne.io.RawArray(samples, info))


def _get_scalp_channels(recording: BidsRecording, file: DataFile | None) -> dict[str, str]:
    """Map the normalized names of scalp channels to the file's. ``channels.tsv`` has priority."""
    names = recording.list_channels("type", "eeg")
    if file and not any("type" in row for row in recording.channels.rows.values()):
        names = file.header.eeg_channels
    omitted = file.header.omitted_channels if file else ()
    try:
        return map_scalp_channels(tuple(name for name in names if name not in omitted))
    except EegdriveError as error:
        raise EegdriveError(f"{recording.path}: {error}") from error


def build_pipeline(
    recordings: Sequence[BidsRecording],
    files: Mapping[BidsRecording, DataFile],
    channels: Sequence[str] | None,
    settings: FeatureSettings,
) -> Pipeline:
    """Choose one channel set, rate and notch for ``recordings``, of which ``files`` are selected.

    All recordings count, so that a subject's features do not depend on the selection.
    """
    scalp = {rec: _get_scalp_channels(rec, files.get(rec)) for rec in recordings}
    check_common_labels({recording.name: scalp[recording] for recording in files})
    # The channel numbers of an unselected cap of another layout are not shared positions.
    layouts = {bool(list_positioned_channels(scalp[recording])) for recording in files}
    scalp = {r: n for r, n in scalp.items() if bool(list_positioned_channels(n)) in layouts}
    if channels is None:
        names = _find_common_channels({rec: names for rec, names in scalp.items() if names})
    else:
        names = _resolve_channels(channels, {recording: scalp[recording] for recording in files})
    if without_eeg := [recording.name for recording in files if not scalp[recording]]:
        raise EegdriveError(
            f"No channel has the type EEG in {format_names(without_eeg)}. See channels.tsv."
        )
    sfreq = _find_lowest_sfreq(recordings, files)
    if settings.lowpass >= sfreq / 2:
        message = "At %g Hz, the %g Hz low-pass is omitted, and bands end at %g Hz."
        logger.warning(message, sfreq, settings.lowpass, sfreq / 2)
    return Pipeline(names, sfreq, _choose_line_frequency(recordings, files, settings), settings)


def _choose_line_frequency(
    recordings: Sequence[BidsRecording],
    files: Mapping[BidsRecording, DataFile],
    settings: FeatureSettings,
) -> float | None:
    """Return the sidecars' frequency unless the line noise contradicts it. None means both."""
    stated = [recording.get_sidecar_number("PowerLineFrequency") for recording in recordings]
    if not all(frequency == stated[0] for frequency in stated):  # Also if it is NaN.
        if settings.notch_quality:
            logger.warning("PowerLineFrequency is missing or differs: removing both 50 and 60 Hz.")
        return None
    detected = [file.line_frequency for file in files.values() if file.line_frequency]
    if not settings.quality_checks or (stated[0] in (50, 60) and {*detected} <= {stated[0]}):
        return stated[0]
    is_clear = len({*detected}) == 1 and 2 * len(detected) >= len(files)
    logger.warning(
        "PowerLineFrequency is %g Hz, which the recordings do not support: removing %s Hz.",
        stated[0],
        detected[0] if is_clear else "both 50 and 60",
    )
    return float(detected[0]) if is_clear else None


def _find_common_channels(scalp: ScalpChannels) -> tuple[str, ...]:
    union = sort_channels(set().union(*scalp.values()))
    common = tuple(name for name in union if all(name in names for names in scalp.values()))
    missing = _format_missing_channels(union, scalp)
    if 2 * len(common) < len(union):
        raise EegdriveError(
            f"The recordings share only {len(common)} of {len(union)} channels "
            f"({', '.join(common)}). Choose channels, and subjects who have them.\n  {missing}"
        )
    if missing:
        logger.warning(
            "Using the %d channels that all recordings share.\n  %s", len(common), missing
        )
    return common


def _resolve_channels(requested: Sequence[str], scalp: ScalpChannels) -> tuple[str, ...]:
    union = sort_channels(set().union(*scalp.values()))
    names = dict.fromkeys(
        name if name in union else normalize_channel_name(name) for name in requested
    )
    for name in names or ("",):
        if name not in union:
            raise build_name_error("channel", name, union)
    if missing := _format_missing_channels(tuple(names), scalp):
        raise EegdriveError(f"Omit these channels, or the subjects without them:\n  {missing}")
    return tuple(names)


def _format_missing_channels(names: Sequence[str], scalp: ScalpChannels) -> str:
    """List which recordings lack which of the channels ``names``."""
    groups = defaultdict(list)
    for recording, present in scalp.items():
        if missing := [name for name in names if name not in present]:
            groups[", ".join(missing)].append(recording.name)
    return "\n  ".join(f"{key}: not in {format_names(group)}" for key, group in groups.items())


def _find_lowest_sfreq(
    recordings: Sequence[BidsRecording], files: Mapping[BidsRecording, DataFile]
) -> float:
    # A sidecar may round the rate, so it is used only for the recordings that were not opened.
    rates = {file.header.sfreq for file in files.values()}
    for recording in recordings:
        rate = math.nan if recording in files else recording.get_sidecar_number("SamplingFrequency")
        if all(abs(rate / known - 1) > SFREQ_TOLERANCE for known in rates):  # False for NaN.
            rates.add(rate)
    if len(rates) > 1:
        listing = ", ".join(f"{rate:g}" for rate in sorted(rates))
        logger.warning("The dataset mixes rates (%s Hz): all is resampled to the lowest.", listing)
    return min(rates)
