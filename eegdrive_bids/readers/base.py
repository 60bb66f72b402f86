"""What all readers share: their interface, size limits, gap filling and the conversion to a Raw."""

import gzip
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import mne
import numpy as np
from mne.io.constants import FIFF
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from eegdrive_bids.core.annotations import (
    BAD_LOST,
    BAD_SIGNAL,
    BAD_TIME_JUMP,
    Annotation,
    is_boundary,
    list_annotations,
)
from eegdrive_bids.core.bad_data import Spans, find_bad_data, find_true_spans
from eegdrive_bids.core.channels import (
    infer_channel_types,
    is_scalp_channel,
    normalize_channel_name,
)
from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.core.logging import logger

if TYPE_CHECKING:
    from mne.io import BaseRaw

#: The limits of a source file's decompressed size, and of any recording's channels x samples.
MAX_BYTES, MAX_VALUES = 2 * 2**30, 10**9
MAX_LOST_SECONDS = 3600
ACCELEROMETER_CHANNELS = ("AccX", "AccY", "AccZ")
VOLTAGE_TYPES = ("eeg", "eog", "ecg", "emg")
CHANNEL_TYPES = (*VOLTAGE_TYPES, "misc", "stim")
#: A causal pipeline may use the line frequency that is detected in these first seconds.
LINE_PROBE_SECONDS = 10.0
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
LINE_FREQUENCIES = (50, 60)

#: A length that differs from the header's by at most this fraction causes only a warning.
_LENGTH_TOLERANCE = 0.05
_VOLTS_PER_UNIT = {
    **dict.fromkeys(["v", "volt", "volts"], 1.0),
    **dict.fromkeys(["mv", "millivolt", "millivolts"], 1e-3),
    **dict.fromkeys(["uv", "μv", "microvolt", "microvolts"], 1e-6),
    **dict.fromkeys(["nv", "nanovolt", "nanovolts"], 1e-9),
}
_TYPE_HINT = 'Set a type under [channel_types] in study.toml, as in Ch9 = "eeg" or "misc".'
#: The status bit that BioSemi's recorder sets at the start and after each pause.
_BIOSEMI_EPOCH_BIT = 1 << 16
_TRIGGER_PATTERN = re.compile(r"(?:Stimulus/)?[Ss] *(\d+)|(\d+)\.0*")
#: A larger sample is corrupt: it exceeds any amplifier's range, and is near float32's maximum.
_MAX_SAMPLE_VALUE = 1e30
#: 2 January 1985. An anonymized EDF file is dated one day before, and other formats before that.
_MIN_START_TIME = 473_472_000
_SPECTRUM_SEGMENT_COUNT, _SPECTRUM_SEGMENT_SECONDS = 8, 2
#: Line noise is present above the first ratio to neighboring frequencies, absent below the second.
_PRESENT_PEAK_RATIO, _ABSENT_PEAK_RATIO = 10, 3


@dataclass
class Signal:
    """The content of a recording file, without any information on the subject.

    Attributes
    ----------
    data : ndarray of float64, shape (channels, samples)
        Voltages are in volts, according to the file's unit.
    names, types
        Channel names, and MNE's channel types. A ``misc`` channel is not a voltage.
    sfreq
        The sampling rate in Hz.
    annotations
        The description of a trigger is its code.
    start_time
        The Unix time of the first sample in seconds, if known.
    volts_per_unit
        The factor that was applied to the file's EEG values, so that another unit can replace it.
    bads
        The channels that the file marks as bad.
    passband
        The recorder's high-pass and low-pass cutoffs in Hz, if known.
    """

    data: NDArray[np.float64]
    names: list[str]
    types: list[str]
    sfreq: float
    annotations: list[Annotation] = field(default_factory=list)
    start_time: float | None = None
    volts_per_unit: float = 1.0
    bads: list[str] = field(default_factory=list)
    passband: tuple[float, float] | None = None

    @classmethod
    def from_raw(cls, raw: BaseRaw) -> Self:
        """Copy the samples and annotations of ``raw``."""
        info, known_types = raw.info, (*VOLTAGE_TYPES, "stim")
        return cls(
            raw.get_data(),
            list(raw.ch_names),
            [name if name in known_types else "misc" for name in raw.get_channel_types()],
            info["sfreq"],
            list_annotations(raw),
            info["meas_date"].timestamp() + raw.first_time if info["meas_date"] else None,
            bads=list(info["bads"]),
            passband=(info["highpass"], info["lowpass"]),
        )


class TableLayout(BaseModel):
    """The columns of a delimited text recording, as under ``[table]`` in study.toml.

    A column is named by its heading, or by its number from 1 if the file has no header row.

    Attributes
    ----------
    channels
        The signal columns. By default, all numeric columns other than ``time`` and ``marker``.
    time, time_unit
        The column of timestamps, and their unit if they are numbers.
    sfreq
        The sampling rate in Hz. It is required without ``time``.
    marker
        The column of trigger codes or marker text.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    channels: tuple[str, ...] = ()
    time: str | None = None
    time_unit: Literal["s", "ms", "us", "ns"] = "s"
    sfreq: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    marker: str | None = None

    @model_validator(mode="after")
    def _check_clock(self) -> Self:
        if not self.time and self.sfreq is None:
            raise ValueError("give time, the column of timestamps, or sfreq, the rate in Hz")
        return self


class ReadOptions(NamedTuple):
    """The arguments of `read_recording` that it passes to a `Reader`."""

    channel_names: Sequence[str] | None = None
    stream: str | None = None
    incomplete: bool = False
    table: TableLayout | None = None


class Reader(NamedTuple):
    """A file format. An entry point of the group ``eegdrive_bids.readers`` names one of these.

    Attributes
    ----------
    suffixes
        The lowercase endings of the format's file names, such as ``(".easy", ".easy.gz")``.
    read
        Returns the content of a file. `Signal.from_raw` converts an ``mne.io.Raw``.
    list_companions
        Returns the other files that ``read`` may open, such as a header.
    matches
        Returns whether a path with one of the suffixes is in this format, and not, say, a sheet.
    read_metadata
        Returns the BIDS sidecar keys that describe the device, without any identifier.
    """

    suffixes: tuple[str, ...]
    read: Callable[[Path, ReadOptions], Signal]
    list_companions: Callable[[Path], Iterable[Path]] = lambda path: ()
    matches: Callable[[Path], bool] = lambda path: True
    read_metadata: Callable[[Path], Mapping[str, Any]] = lambda path: {}


def get_filter_cutoffs(raw: BaseRaw) -> tuple[float | None, float | None]:
    """Return the high-pass and low-pass cutoffs in Hz. None means unknown, or no such filter."""
    highpass, lowpass = raw.info["highpass"], raw.info["lowpass"]
    return highpass if highpass > 0 else None, lowpass if lowpass < raw.info["sfreq"] / 2 else None


def get_volts_per_unit(unit: str) -> float | None:
    """Return the size of ``unit`` in volts, or None if it is not a unit of voltage."""
    return _VOLTS_PER_UNIT.get(unit.strip().casefold())


def measure_gzip_size(path: Path) -> int:
    """Return a gzip file's decompressed size, at most `MAX_BYTES` + 1, in constant memory."""
    with gzip.open(path) as stream:
        return stream.seek(MAX_BYTES + 1)


def check_file_size(path: Path, size: int) -> None:
    """Reject a file whose decompressed ``size`` exceeds `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise EegdriveError(
            f"{path} exceeds the limit of {MAX_BYTES // 2**30} GiB. Split it into drives."
        )


def check_value_count(
    path: Path, channel_count: int, sample_count: int, min_sample_count: int = 2
) -> None:
    """Reject a recording that exceeds `MAX_VALUES`, or is empty."""
    if int(channel_count) * int(sample_count) > MAX_VALUES:
        raise EegdriveError(
            f"{path} has {channel_count} channels of {sample_count:,} samples, more than the limit "
            f"of {MAX_VALUES:,} values. Split it into shorter recordings."
        )
    if sample_count < min_sample_count:
        raise EegdriveError(f"{path} holds no samples. Copy it again, or remove it.")


def report_truncation(path: Path, reason: str, incomplete: bool) -> None:
    """Reject a truncated file, or only warn if ``incomplete`` allows it."""
    if not incomplete:
        raise EegdriveError(
            f"{path} is truncated or corrupt: {reason}. Copy it again. To convert the existing "
            f'samples, add it to study.toml as incomplete = ["{path.name}"].'
        )
    logger.warning("%s may be truncated: %s. Using the existing samples.", path, reason)


def check_length(path: Path, actual: int, expected: int, unit: str, incomplete: bool) -> None:
    """Report a file whose number of samples or records differs from its header's."""
    if actual != expected:
        is_tolerated = abs(actual - expected) <= _LENGTH_TOLERANCE * expected
        reason = f"it holds {actual} {unit}, but its header says {expected}"
        report_truncation(path, reason, incomplete or is_tolerated)


def annotate_spans(spans: Spans, sfreq: float, description: str) -> list[Annotation]:
    """Convert ``[start, stop)`` samples, shape (spans, 2), to annotations."""
    return [
        Annotation(start / sfreq, (stop - start) / sfreq, description)
        for start, stop in spans.tolist()
    ]


def annotate_triggers(codes: NDArray[np.integer], sfreq: float) -> list[Annotation]:
    """Return an annotation for each change of a trigger channel to a code other than 0."""
    nonzero = np.flatnonzero(codes)
    onsets = nonzero[(nonzero == 0) | (codes[nonzero] != codes[nonzero - 1])]
    return [Annotation(onset / sfreq, 0.0, str(codes[onset])) for onset in onsets.tolist()]


def fill_gaps(
    path: Path, signal: Signal, times: NDArray[np.float64], jitter: float
) -> NDArray[np.int64]:
    """Insert the samples that the timestamps show to be lost, so that later ones keep their time.

    Parameters
    ----------
    path
        The file, for messages.
    signal
        Modified: each gap repeats the last value and is annotated, and later annotations shift.
    times : ndarray, shape (samples,)
        The timestamp of each sample in seconds.
    jitter
        The largest deviation of a timestamp step that is not a gap, in seconds.

    Returns
    -------
    ndarray of int, shape (samples,)
        The new index of each recorded sample.
    """
    sfreq, count = signal.sfreq, len(times)
    delays = (times - times[0]) * sfreq - np.arange(count)
    tolerance = max(jitter * sfreq, 0.75)
    if np.abs(np.diff(delays)).max() <= tolerance:
        return np.arange(count)
    from scipy.ndimage import median_filter

    # The median keeps lasting steps of the delay, and removes single late or early timestamps.
    steps = np.diff(median_filter(delays, size=51, mode="nearest"), prepend=delays[0])
    missing = np.where(steps > tolerance, np.rint(steps), 0)
    return insert_gaps(path, signal, missing, steps < -tolerance)


def insert_gaps(
    path: Path, signal: Signal, missing: NDArray[np.float64], is_reset: NDArray[np.bool_]
) -> NDArray[np.int64]:
    """Insert ``missing[i]`` samples before sample ``i``, mark resets, and return new indices."""
    sfreq, count = signal.sfreq, len(missing)
    if missing.sum() > MAX_LOST_SECONDS * sfreq:
        raise EegdriveError(
            f"{path}: its timestamps skip {missing.sum() / sfreq:,.0f} s, most of it at sample "
            f"{missing.argmax() + 1}, and the limit is {MAX_LOST_SECONDS} s. Split the file there."
        )
    indices = (np.arange(count) + np.cumsum(missing)).astype(np.int64)
    check_value_count(path, len(signal.data), indices[-1] + 1)
    if indices[-1] >= count:
        signal.data = np.repeat(signal.data, np.diff(indices, append=indices[-1] + 1), axis=1)

    def shift_annotation(onset: float, duration: float, description: str) -> Annotation:
        first = min(max(round(onset * sfreq), 0), count - 1)
        last = min(max(round((onset + duration) * sfreq) - 1, first), count - 1)
        onset_shift, end_shift = (indices[first] - first) / sfreq, (indices[last] - last) / sfreq
        return Annotation(onset + onset_shift, duration + end_shift - onset_shift, description)

    after_gap, resets = np.flatnonzero(missing), indices[is_reset]
    gaps = np.column_stack([indices[after_gap - 1] + 1, indices[after_gap]])
    signal.annotations = [
        *(shift_annotation(*annotation) for annotation in signal.annotations),
        *annotate_spans(gaps, sfreq, BAD_LOST),
        *annotate_spans(np.column_stack([resets, resets + 1]), sfreq, BAD_TIME_JUMP),
    ]
    return indices


def build_raw(
    signal: Signal,
    source: object,
    rename: Mapping[str, str] | None = None,
    channel_types: Mapping[str, str] | None = None,
) -> BaseRaw:
    """Build a Raw on the samples of ``signal``, with a new Info. ``source`` names it in messages.

    Trigger channels become annotations. Non-finite samples repeat the last value and, like other
    bad segments, are annotated ``BAD_``. Flat and saturated channels are in ``info["bads"]``.
    """
    annotations = [_normalize_annotation(annotation, signal) for annotation in signal.annotations]
    names = _rename_channels(signal.names, source, rename or {})
    types = _assign_channel_types(signal, names, channel_types or {}, source)
    stim_rows = np.flatnonzero(np.equal(types, "stim")).tolist()
    for row in stim_rows:
        triggers = read_stim_channel(signal.data[row], names[row], signal.sfreq, len(stim_rows))
        if triggers is None:
            message = "%s: channel %s is analog and holds no trigger codes. It is kept as misc."
            logger.warning(message, source, names[row])
            types[row] = "misc"
        annotated = {(round(onset * signal.sfreq), text) for onset, _, text in annotations}
        annotations += [
            _normalize_annotation(trigger, signal)
            for trigger in triggers or ()
            if (round(trigger.onset * signal.sfreq), trigger.description) not in annotated
        ]
    picks = np.flatnonzero(np.not_equal(types, "stim"))
    data = signal.data if len(picks) == len(signal.data) else signal.data[picks]
    names, types = [names[index] for index in picks], [types[index] for index in picks]
    eeg = np.flatnonzero(np.equal(types, "eeg"))
    if not len(eeg):
        raise EegdriveError(f"{source} has no EEG channel among {', '.join(names)}. {_TYPE_HINT}")
    is_contiguous = eeg[-1] - eeg[0] + 1 == len(eeg)  # A slice avoids a copy.
    bad_data = find_bad_data(
        data[eeg[0] : eeg[-1] + 1] if is_contiguous else data[eeg], signal.sfreq
    )
    annotations += _annotate_bad_segments(bad_data.bad_segments, annotations, signal)
    for channel in data:
        _forward_fill_invalid(channel)

    with mne.use_log_level("error"):
        info = mne.create_info(names, signal.sfreq, types)
        bad_rows = eeg[bad_data.bad_channels]
        for row, (index, channel) in enumerate(zip(picks, info["chs"], strict=True)):
            if signal.types[index] in VOLTAGE_TYPES:
                channel["unit"] = FIFF.FIFF_UNIT_V
            if row in bad_rows or signal.names[index] in signal.bads:
                info["bads"].append(names[row])
        if signal.passband:  # The cutoffs of an existing Info are read-only.
            info = mne.Info(info, highpass=signal.passband[0], lowpass=signal.passband[1])
        raw = mne.io.RawArray(data, info)
        if signal.start_time and _MIN_START_TIME < signal.start_time < 2**32:
            raw.set_meas_date(signal.start_time)
        return set_annotations(raw, annotations, source)


def set_annotations(raw: BaseRaw, annotations: list[Annotation], source: object) -> BaseRaw:
    """Give ``raw`` the distinct annotations that have a description and start within its data."""
    seconds = raw.n_times / raw.info["sfreq"]
    distinct = [annotation for annotation in dict.fromkeys(annotations) if annotation.description]
    rows = [
        (max(onset, 0), min(duration, seconds - onset), description)
        for onset, duration, description in distinct
        if -1e-6 <= onset < seconds
    ]
    if outside_count := len(distinct) - len(rows):
        logger.warning("%s: dropped %d markers that lie outside the EEG.", source, outside_count)
    return raw.set_annotations(mne.Annotations(*zip(*rows, strict=True)) if rows else None)


def _normalize_annotation(annotation: Annotation, signal: Signal) -> Annotation:
    onset, duration, description = annotation
    if is_boundary(description):
        # A boundary at either end joins nothing. `set_annotations` drops an empty description.
        is_inside = 1 < onset * signal.sfreq < signal.data.shape[1] - 1
        return Annotation(onset, 1 / signal.sfreq, BAD_TIME_JUMP if is_inside else "")
    if trigger := _TRIGGER_PATTERN.fullmatch(description.strip()):
        description = str(int(trigger[1] or trigger[2]))
    return Annotation(onset, duration, description.strip())


def read_stim_channel(
    channel: NDArray[np.float64], name: str, sfreq: float, stim_count: int = 1
) -> list[Annotation] | None:
    """Return the triggers and pauses in a trigger channel, or None if it is an analog signal.

    One of ``stim_count`` > 1 channels that is only on or off gives its ``name`` to its triggers.
    """
    channel = np.nan_to_num(channel, posinf=0, neginf=0)
    starts = np.flatnonzero(np.diff(channel, prepend=np.inf))
    values, lengths = channel[starts], np.diff(starts, append=len(channel))
    if np.abs(values).max() < 0.1:  # The file gives the codes the unit µV.
        values = values * 1e6
    codes = np.rint(values.clip(-(2**62), 2**62)).astype(np.int64)
    if len(starts) > max(len(channel) / 4, 10) or np.abs(values - codes).max() > 0.25:
        return None if len(starts) > 1 else []
    pauses = []
    if name.casefold() == "status":
        is_resumed = np.diff(codes & _BIOSEMI_EPOCH_BIT) > 0
        pauses = [Annotation(start / sfreq, 0.0, "boundary") for start in starts[1:][is_resumed]]
    codes &= 0xFFFF  # BioSemi stores the amplifier's status above the 16 trigger bits.
    # Unconnected inputs stay high. Between short pulses, the port is at its idle code.
    constant_bits, idle_code = np.bitwise_and.reduce(codes), np.bincount(codes, lengths).argmax()
    pulse_lengths = lengths[codes != idle_code]
    if not len(pulse_lengths) or np.median(pulse_lengths) < sfreq:
        codes = np.where(codes == idle_code, 0, codes & ~constant_bits)
    elif constant_bits >> 8 == 0xFF:
        codes &= 0xFF
    # The bits of a port can switch one sample apart, which gives a code that was never sent.
    is_partial = (lengths[:-1] == 1) & (lengths[1:] > 2) & (codes[:-1] & ~codes[1:] == 0)
    is_partial &= codes[:-1] != 0
    codes[:-1][is_partial] = codes[1:][is_partial]
    is_trailing = (lengths[1:] == 1) & (lengths[:-1] > 2) & (codes[1:] & ~codes[:-1] == 0)
    is_onset = (codes != 0) & (np.diff(codes, prepend=0) != 0) & ~np.r_[False, is_trailing]
    is_named = stim_count > 1 and codes.max() == 1
    return pauses + [
        Annotation(start / sfreq, 0.0, name if is_named else str(code))
        for start, code in zip(starts[is_onset].tolist(), codes[is_onset].tolist(), strict=True)
    ]


def _assign_channel_types(
    signal: Signal, names: list[str], overrides: Mapping[str, str], source: object
) -> list[str]:
    """Infer the types from names and content. ``overrides`` are by old or new name."""
    types = infer_channel_types(names, signal.types)
    if rows := _find_auxiliary_rows(signal, names, types):
        types = ["misc" if row in rows else name for row, name in enumerate(types)]
    by_name = {normalize_channel_name(name).casefold(): value for name, value in overrides.items()}
    for row, pair in enumerate(zip(names, signal.names, strict=True)):
        keys = (normalize_channel_name(name).casefold() for name in pair)
        if (override := next(filter(None, map(by_name.get, keys)), None)) is None:
            continue
        if (channel_type := override.casefold().replace("trig", "stim")) not in CHANNEL_TYPES:
            raise build_name_error("channel type", override, CHANNEL_TYPES)
        if channel_type in VOLTAGE_TYPES and signal.types[row] not in VOLTAGE_TYPES:
            signal.data[row] *= signal.volts_per_unit
            signal.types[row] = channel_type
        types[row] = channel_type
        rows.discard(row)
    if rows:
        listing = ", ".join(names[row] for row in sorted(rows))
        message = "%s: %s look like counters or sensors, and are kept as misc. %s"
        logger.warning(message, source, listing, _TYPE_HINT)
    return types


def _find_auxiliary_rows(signal: Signal, names: list[str], types: list[str]) -> set[int]:
    """Find counters, and the slow sensors beside them, among channels that are only numbered."""
    is_eeg = np.equal(types, "eeg")
    is_numbered = is_eeg & [bool(re.fullmatch(r"Ch\d+", name)) for name in names]
    if not is_numbered.any():
        return set()
    start = max(signal.data.shape[1] // 2 - 1000, 0)
    steps = np.diff(np.nan_to_num(signal.data[:, start : start + 2000]))
    medians = np.median(steps, axis=1, keepdims=True)
    is_counter = (medians[:, 0] > 0) & (np.isclose(steps, medians, 0.3, 0).mean(axis=1) > 0.9)
    is_counter &= is_numbered
    # A slow channel may be a flat electrode, unless the file is known to hold more than EEG.
    is_placed = is_eeg & ~is_numbered & [bool(re.fullmatch(r"Ch\d+", n)) for n in signal.names]
    if not (is_counter.any() or is_placed.any()) or is_counter[is_eeg].all():
        return set()
    activity = np.median(np.abs(steps), axis=1)
    is_slow = activity < np.quantile(activity[is_eeg & ~is_counter], 0.75) / 10
    return set(np.flatnonzero(is_counter | (is_numbered & is_slow)).tolist())


def _rename_channels(old_names: list[str], source: object, rename: Mapping[str, str]) -> list[str]:
    new_names = {normalize_channel_name(old).casefold(): new for old, new in rename.items()}
    names = [normalize_channel_name(" ".join(name.split())) for name in old_names]
    names = [normalize_channel_name(new_names.get(name.casefold(), name)) for name in names]
    names = [name or f"Ch{number}" for number, name in enumerate(names, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            duplicates = [old for old, new in zip(old_names, names, strict=True) if new == name]
            raise EegdriveError(
                f"{source}: the channels {duplicates} would all be {name!r}. Give each position "
                "one channel, in the file's header or under [channels] in study.toml."
            )
    return names


def _annotate_bad_segments(
    spans: Spans, existing: list[Annotation], signal: Signal
) -> list[Annotation]:
    """Annotate the samples of ``spans`` that no reader has annotated, as it does a filled gap."""
    if not len(spans):
        return []
    bad_mask = np.zeros(signal.data.shape[1], dtype=bool)
    for start, stop in spans:
        bad_mask[start:stop] = True
    for onset, duration, description in existing:
        if description in (BAD_LOST, BAD_SIGNAL, BAD_TIME_JUMP):
            # Include the preceding sample, whose value a gap repeats.
            start = max(round(onset * signal.sfreq) - 1, 0)
            bad_mask[start : max(round((onset + duration) * signal.sfreq), 0)] = False
    return annotate_spans(find_true_spans(bad_mask), signal.sfreq, BAD_SIGNAL)


def _forward_fill_invalid(channel: NDArray[np.float64]) -> None:
    if np.einsum("i,i", channel, channel) < _MAX_SAMPLE_VALUE**2:  # One pass; False for NaN.
        return
    valid = np.flatnonzero(np.abs(channel) < _MAX_SAMPLE_VALUE)
    latest = np.searchsorted(valid, np.arange(len(channel)), side="right") - 1
    channel[:] = channel[valid[np.maximum(latest, 0)]] if len(valid) else 0


def list_channels_without_position(raw: BaseRaw) -> list[str]:
    """List the EEG channels, such as ``EXT`` or ``Ch1``, whose names give no position."""
    names = (raw.ch_names[index] for index in mne.pick_types(raw.info, eeg=True, exclude=()))
    return [name for name in names if not is_scalp_channel(name)]


def _estimate_spectrum(raw: BaseRaw) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return frequencies and the median density (V²/Hz) of good EEG in evenly spaced segments."""
    sfreq, picks = raw.info["sfreq"], mne.pick_types(raw.info, eeg=True)
    length = min(round(_SPECTRUM_SEGMENT_SECONDS * sfreq), raw.n_times)
    starts = np.unique(np.linspace(0, raw.n_times - length, _SPECTRUM_SEGMENT_COUNT, dtype=int))
    if not len(picks) or length < 16:
        return np.empty(0), np.empty(0)
    segments = np.concatenate([raw.get_data(picks, start, start + length) for start in starts])
    segments = segments[np.ptp(segments, axis=1) > 0]
    if not len(segments):
        return np.empty(0), np.empty(0)
    window = np.hanning(length)
    power = np.abs(np.fft.rfft((segments - segments.mean(axis=1, keepdims=True)) * window)) ** 2
    density = np.median(power, axis=0) * 2 / (sfreq * np.sum(window**2))
    return np.fft.rfftfreq(length, 1 / sfreq), density


def estimate_amplitude(raw: BaseRaw) -> float | None:
    """Return the typical RMS of the good EEG channels from 2 to 40 Hz in volts, if there is any."""
    frequencies, density = _estimate_spectrum(raw)
    in_band = density[(frequencies >= 2) & (frequencies <= 40)]
    return float(np.sqrt(in_band.sum() * frequencies[1])) if len(in_band) else None


def detect_line_frequency(raw: BaseRaw) -> int | None:
    """Return 50 or 60 if the spectrum has clear line noise at that frequency only."""
    frequencies, density = _estimate_spectrum(raw)
    if len(frequencies) < 2 or frequencies[-1] < 62 or frequencies[1] > 1:
        return None
    present, absent = [], []
    for frequency in LINE_FREQUENCIES:
        distance = np.abs(frequencies - frequency)
        peak, floor = density[distance <= 0.5].max(), np.median(density[abs(distance - 3) <= 1])
        is_rounding_noise = peak <= 1e-6 * density.max()
        present.append(bool(not is_rounding_noise and peak > _PRESENT_PEAK_RATIO * floor))
        absent.append(is_rounding_noise or peak < _ABSENT_PEAK_RATIO * floor)
    return LINE_FREQUENCIES[present.index(True)] if any(present) and any(absent) else None
