"""Lab Streaming Layer recordings: the EEG stream and all marker streams of an .xdf file."""

import re
from collections.abc import Callable
from datetime import datetime
from itertools import pairwise, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eegdrive_bids.core.annotations import Annotation
from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.core.logging import logger
from eegdrive_bids.readers.base import (
    VOLTAGE_TYPES,
    ReadOptions,
    Signal,
    check_file_size,
    check_value_count,
    get_volts_per_unit,
    report_truncation,
)
from eegdrive_bids.readers.timestamps import Floats, align_samples
from eegdrive_bids.readers.xdf_streams import Stream, load_streams

if TYPE_CHECKING:
    import pandas as pd

_MARKER_TYPES = {"marker", "markers", "event", "events", "trigger", "triggers", "stim"}
#: ANT Neuro's eego software appends the sample number to each trigger code.
_SAMPLE_SUFFIX = re.compile(r"^(\d+)@[\d.]+$")
_CHANNEL_TYPES = {"": "eeg"} | {name: name for name in VOLTAGE_TYPES}
_CHANNEL_TYPES |= dict.fromkeys(["trg", *_MARKER_TYPES], "stim") | {"exg": "eeg", "ref": "eeg"}


def read_xdf(path: Path, options: ReadOptions) -> Signal:
    """Read the only EEG stream of an XDF file, or the one named ``options.stream``."""
    streams, header = load_streams(path)
    eeg = _select_eeg_stream(path, streams, options.stream)
    if "footer" not in eeg:
        report_truncation(path, "its EEG stream has no footer", options.incomplete)
    signal, convert_times = _read_eeg_stream(path, eeg)
    if start_time := _get_child(header["info"], "datetime"):
        signal.start_time = datetime.fromisoformat(start_time).timestamp()
    for stream in filter(_is_marker_stream, streams):
        onsets, rows = convert_times(stream["time_stamps"]), stream["time_series"]
        if _is_sampled_trigger(stream):
            is_onset = rows.any(axis=1) & np.diff(rows, axis=0, prepend=0).any(axis=1)
            onsets, rows = onsets[is_onset], rows[is_onset]
        for onset, values in zip(onsets.tolist(), rows, strict=True):
            texts = (value if isinstance(value, str) else f"{value:.10g}" for value in values)
            description = _SAMPLE_SUFFIX.sub(r"\1", " ".join(texts).strip())
            signal.annotations.append(Annotation(onset, 0.0, description))
    others = [stream for stream in streams if stream is not eeg and not _is_marker_stream(stream)]
    if unused := ", ".join(_get_field(stream, "name") for stream in others):
        message = "%s: the recording omits the streams %s, which only [measures] can use."
        logger.warning(message, path, unused)
    return signal


def read_xdf_stream(path: Path, stream: str, eeg_stream: str | None = None) -> pd.DataFrame:
    """Read another stream of an XDF file on the time axis of its EEG.

    Parameters
    ----------
    stream
        The name of the stream, such as a simulator's.
    eeg_stream
        The name of the EEG stream, for a file that has several.

    Returns
    -------
    DataFrame
        A column per channel, named by its label or else ``Ch1``, ``Ch2``, ..., with the values as
        stored. The index is seconds since the first sample of the EEG, whose gaps are filled.
    """
    import pandas as pd

    check_file_size(path, path.stat().st_size)
    streams, _ = load_streams(path)
    _, convert_times = _read_eeg_stream(path, _select_eeg_stream(path, streams, eeg_stream))
    # A simulator that restarts opens a new stream of the same name.
    tables = [
        pd.DataFrame(
            part["time_series"], convert_times(part["time_stamps"]), _read_channels(part)[0]
        )
        for part in _select_streams(path, streams, stream)
    ]
    return pd.concat(tables).rename_axis("time").sort_index(kind="stable")


def _read_eeg_stream(path: Path, stream: Stream) -> tuple[Signal, Callable[[Floats], Floats]]:
    """Return the signal with its gaps filled, and a function from LSL time to its seconds."""
    check_value_count(path, stream["time_series"].shape[1], len(stream["time_stamps"]))
    names, types, scales = _read_channels(stream)
    signal = Signal(
        np.multiply(stream["time_series"].T, np.array(scales)[:, None], order="C"),
        names,
        types,
        float(_get_field(stream, "nominal_srate")),
        volts_per_unit=scales[types.index("eeg")] if "eeg" in types else 1e-6,
    )
    indices, times = align_samples(path, signal, stream["time_stamps"])
    times = np.maximum.accumulate(times)

    def convert_times(stamps: Floats) -> Floats:
        # Interpolated between samples, because timestamps drift from the nominal rate.
        clipped = np.clip(stamps, times[0], times[-1])
        return np.interp(clipped, times, indices) / signal.sfreq + stamps - clipped

    return signal, convert_times


def _get_child(element: Any, key: str) -> Any:
    return ((element or {}).get(key) or [None])[0]


def _get_field(stream: Stream, key: str) -> str:
    return str(_get_child(stream["info"], key) or "")


def _is_marker_stream(stream: Stream) -> bool:
    if _get_field(stream, "channel_format") == "string":
        return True
    if _get_field(stream, "type").casefold() in _MARKER_TYPES:
        return True
    is_irregular = float(_get_field(stream, "nominal_srate")) == 0
    values = stream["time_series"]
    return is_irregular and values.shape[1] == 1 and bool((values == np.rint(values)).all())


def _is_sampled_trigger(stream: Stream) -> bool:
    """Return whether a marker stream repeats its code at its rate, as a trigger channel does."""
    times, sfreq = stream["time_stamps"], float(_get_field(stream, "nominal_srate"))
    is_dense = sfreq > 0 and len(times) > max(np.ptp(times) * sfreq / 2, 10)
    return is_dense and _get_field(stream, "channel_format") != "string"


def _select_streams(path: Path, streams: list[Stream], name: str | None) -> list[Stream]:
    names = [_get_field(stream, "name") for stream in streams]
    if name is not None and name not in names:
        raise EegdriveError(f"{path}: {build_name_error('stream', name, names)}")
    return [stream for stream in streams if name in (None, _get_field(stream, "name"))]


def _is_continuation(first: Stream, second: Stream) -> bool:
    """Return whether ``second`` is the stream that a device opened after ``first`` ended."""
    keys = ("name", "nominal_srate", "channel_count")
    return (
        all(_get_field(first, key) == _get_field(second, key) for key in keys)
        and _read_channels(first) == _read_channels(second)
        and first["time_stamps"][-1] < second["time_stamps"][0]
    )


def _select_eeg_stream(path: Path, streams: list[Stream], name: str | None) -> Stream:
    streams = [stream for stream in streams if not _is_marker_stream(stream)]
    names = [_get_field(stream, "name") for stream in streams]
    named = _select_streams(path, streams, name)
    typed = [stream for stream in named if _get_field(stream, "type").casefold() == "eeg"]
    candidates = typed or (named if name else [])
    candidates.sort(key=lambda stream: stream["time_stamps"][0])
    if len(candidates) > 1 and all(starmap(_is_continuation, pairwise(candidates))):
        keys = ("time_stamps", "time_series")
        return candidates[-1] | {key: np.concatenate([s[key] for s in candidates]) for key in keys}
    if len(candidates) != 1:
        raise EegdriveError(
            f"{path} has {len(candidates)} EEG streams with samples; its signal streams are "
            f'{names}. Choose one with stream = "NAME" in study.toml, or, if their names are '
            "equal, export one of them to a separate file."
        )
    return candidates[0]


def _read_channels(stream: Stream) -> tuple[list[str], list[str], list[float]]:
    """Return each channel's name, type and scale. LSL's default unit for EEG is µV."""
    count = int(_get_field(stream, "channel_count"))
    channels = (_get_child(_get_child(stream["info"], "desc"), "channels") or {}).get("channel", [])
    names, types, scales = [], [], []
    for number, channel in enumerate(channels if len(channels) == count else [None] * count, 1):
        names.append(_get_child(channel, "label") or f"Ch{number}")
        types.append(_CHANNEL_TYPES.get((_get_child(channel, "type") or "").casefold(), "misc"))
        volts_per_unit = get_volts_per_unit(_get_child(channel, "unit") or "") or 1e-6
        scales.append(volts_per_unit if types[-1] in VOLTAGE_TYPES else 1.0)
    return names, types, scales
