"""Read simulator logs and XDF streams, align them with a drive, and summarize them by window."""

import gzip
import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from mne.io import BaseRaw
from numpy.typing import NDArray

from eegdrive_bids.bids.metadata import MEASURED_WINDOW
from eegdrive_bids.bids.tsv import MISSING
from eegdrive_bids.convert.columns import Heading
from eegdrive_bids.convert.config import MeasureConfig, StudyConfig
from eegdrive_bids.convert.discovery import Drive, compile_pattern, list_files
from eegdrive_bids.convert.manifest import format_json
from eegdrive_bids.convert.plan import RatedRecording
from eegdrive_bids.convert.spreadsheets import find_header, read_text
from eegdrive_bids.core.annotations import BAD_TIME_JUMP, list_annotations
from eegdrive_bids.core.cache import get_file_signatures
from eegdrive_bids.core.errors import EegdriveError, build_name_error, format_names
from eegdrive_bids.core.labels import find_subject, make_bids_label, normalize_label
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.core.spreadsheets import MISSING_VALUES
from eegdrive_bids.readers.base import SECONDS_PER_UNIT
from eegdrive_bids.readers.xdf import read_xdf_stream

MAX_LOG_BYTES = 256 * 2**20
#: The events column of a measure that is not sampled continuously, such as a reaction time.
VALUE_COLUMN = "measured_value"
#: Values with a larger median spacing in seconds are events, and others are a sampled signal.
_MAX_SAMPLE_PERIOD = 1.05
#: A step of more than this many periods is a gap.
_MAX_STEP_PERIODS = 3
#: The fraction of a window that a sampled signal must cover.
_MIN_COVERAGE = 0.8

type _Floats = NDArray[np.float64]

_STATISTICS: dict[str, Callable[[_Floats], Any]] = {
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "std": lambda values: np.std(values, ddof=1) if len(values) > 1 else math.nan,
    "rms": lambda values: np.sqrt(np.mean(values**2)),
    "mean_abs": lambda values: np.mean(np.abs(values)),
}


@dataclass(frozen=True)
class MeasureSource:
    """The log or XDF file of one measure in one drive.

    ``signature`` identifies the file's version, so that a changed log is converted again.
    """

    name: str
    config: MeasureConfig
    scale: Scale
    path: Path
    signature: object
    eeg_stream: str | None


def find_measure_sources(
    directory: Path, config: StudyConfig, drives: Sequence[Drive], labels: Mapping[str, str]
) -> tuple[dict[Drive, list[MeasureSource]], list[str]]:
    """Return the sources of each drive's measures, and the errors."""
    sources, errors = defaultdict(list), []
    for name, measure in config.measures.items():
        try:
            paths = _match_logs(directory, name, config, drives, labels)
        except EegdriveError as error:
            errors.append(str(error))
            continue
        if missing := [drive.name for drive in drives if drive not in paths]:
            logger.warning("[measures.%s] has no log for %s.", name, format_names(missing, 20))
        scale = config.get_measure_scale(name)
        for drive, path in paths.items():
            signature = list(get_file_signatures([path]).values())
            sources[drive].append(
                MeasureSource(name, measure, scale, path, signature, config.stream)
            )
    return sources, errors


def _match_logs(
    directory: Path,
    name: str,
    config: StudyConfig,
    drives: Sequence[Drive],
    labels: Mapping[str, str],
) -> dict[Drive, Path]:
    measure, key = config.measures[name], f"[measures.{name}] files"
    if measure.files is None:
        return {drive: drive.path for drive in drives}
    pattern, paths, unused = compile_pattern(measure.files, key), dict[Drive, Path](), []
    for file in list_files(directory):
        if not (match := pattern.fullmatch(unicodedata.normalize("NFC", file))):
            continue
        fields = {f: normalize_label(config.map_condition(v)) for f, v in match.groupdict().items()}
        expected: dict[str, object] = {**fields, "subject": find_subject(match["subject"], labels)}
        expected |= {"run": int(match["run"])} if "run" in fields else {}
        matches = [d for d in drives if all(getattr(d, f) == v for f, v in expected.items())]
        # Only a clock that the drives share can locate several of them in one log.
        clock_counts = {"unix": 1, "recording": len({drive.path for drive in matches})}
        if clock_counts.get(measure.time_origin, len(matches)) > 1:
            raise EegdriveError(
                f"{key}: {file} matches {format_names([drive.name for drive in matches])}. Add "
                "the field that distinguishes them, or set time_origin."
            )
        for drive in matches:
            if (other := paths.setdefault(drive, directory / file)) != directory / file:
                raise EegdriveError(
                    f"{key}: {other.name} and {file} both match {drive.name}. Move one away."
                )
        unused += [] if matches else [file]
    if not paths:
        raise EegdriveError(f"{key} = {measure.files!r} matches no file of a drive in {directory}.")
    if unused:
        logger.warning("%s: these logs have no recording: %s.", key, format_names(unused, 20))
    return paths


def read_log(path: Path, time_column: str, value_column: str) -> tuple[_Floats, _Floats]:
    """Return the ascending times and the values of a delimited log. A missing value is NaN."""
    if path.stat().st_size > MAX_LOG_BYTES:
        raise EegdriveError(f"{path} exceeds the limit of 256 MiB for a log.")
    text, names = read_text(path), [time_column, value_column]
    headings: list[str] = []

    def is_header(row: list[Heading]) -> bool:
        cells = [heading[0].removeprefix("#").strip() for heading in row]
        is_match = all(name.casefold() in map(str.casefold, cells) for name in names)
        if is_match or len(cells) > len(headings):
            headings[:] = cells
        return is_match

    separator, start = find_header(text, is_header)
    keys = [heading.casefold() for heading in headings]
    for name in names:
        if keys.count(name.casefold()) > 1:
            raise EegdriveError(f"{path}: two columns are {name!r}. Rename one.")
        if name.casefold() not in keys:
            raise EegdriveError(f"{path}: {build_name_error('column', name, headings[:60])}")
    body = "".join(text.split("\n", start + 1)[start + 1 :])
    try:
        # The additional column takes a trailing separator, and reveals rows with surplus cells.
        table = pl.read_csv(
            f"{separator * len(keys)}\n{body}".encode(),
            separator=separator,
            has_header=False,
            infer_schema=False,
            columns=sorted({*(keys.index(name.casefold()) for name in names), len(keys)}),
            truncate_ragged_lines=True,
        )[1:]
    except pl.exceptions.PolarsError as error:
        raise EegdriveError(
            f"{path} is not valid CSV ({error!s:.80}). Check its quotes."
        ) from error

    def check_rows(is_invalid: NDArray[np.bool_], cells: pl.Series, name: str, hint: str) -> None:
        for index in np.flatnonzero(is_invalid)[:1].tolist():
            raise EegdriveError(
                f"{path}, row {start + index + 2}: {name} is {cells[index]!r:.60}, {hint}"
            )

    indices = sorted({keys.index(name.casefold()) for name in names})
    *selected, surplus = (series.fill_null("").str.strip_chars(' \t\xa0"') for series in table)
    time_cells, value_cells = (selected[indices.index(keys.index(n.casefold()))] for n in names)
    check_rows((surplus != "").to_numpy(), surplus, "a cell", "but has no heading. Add one.")
    (times, is_time_text), (values, is_value_text) = map(_parse_numbers, (time_cells, value_cells))
    if is_time_text[:1].any() and np.isnan(values[0]):  # The first row may state the units.
        is_time_text[0] = is_value_text[0] = False
    check_rows(is_value_text, value_cells, value_column, "but must be a number, or empty.")
    is_invalid = is_time_text | (np.isnan(times) & ~np.isnan(values))
    check_rows(is_invalid, time_cells, time_column, "but must be a number.")
    is_early = times < np.fmax.accumulate(times)
    check_rows(
        is_early, time_cells, time_column, "which precedes an earlier row. Sort or split the log."
    )
    if np.isnan(values).all():
        raise EegdriveError(f"{path} has no value in the column {value_column!r}.")
    return times[~np.isnan(times)], values[~np.isnan(times)]


def _parse_numbers(cells: pl.Series) -> tuple[_Floats, NDArray[np.bool_]]:
    """Return the finite numbers or NaN, and a mask of the cells that are other text."""
    numbers = cells.str.replace(",", ".").str.replace("−", "-").cast(pl.Float64, strict=False)
    is_text = numbers.is_null() & ~cells.str.to_lowercase().is_in([*MISSING_VALUES, "none"])
    values = numbers.to_numpy()
    return np.where(np.isfinite(values), values, np.nan), is_text.to_numpy().copy()


def _read_source(source: MeasureSource, raw: BaseRaw, origin: float) -> tuple[_Floats, _Floats]:
    """Return a measure's valid samples, with times in seconds from the first sample of ``raw``."""
    measure, duration = source.config, raw.n_times / raw.info["sfreq"]
    if measure.stream is not None:
        times, values = _read_stream(source)
    else:
        times, values = read_log(source.path, measure.time or "", measure.column)
        times = times * SECONDS_PER_UNIT[measure.time_unit]
        date = raw.info["meas_date"]
        offsets = {"drive": origin, "recording": 0, "first_row": origin - times[0]}
        times = times + offsets.get(measure.time_origin, -date.timestamp() if date else math.inf)
        is_inside = (times >= 0) & (times <= duration)
        # With a shared clock, a log may span many recordings.
        if is_inside.mean() <= (0 if measure.time_origin == "unix" else 0.5):
            raise EegdriveError(
                f"{source.path}: its times are {times[0]:.6g} to {times[-1]:.6g} s of a recording "
                f"that lasts {duration:g} s{'' if date else ' and has no date'}. Set time_unit or "
                f"time_origin under [measures.{source.name}] in study.toml."
            )
    return times[np.isfinite(values)], values[np.isfinite(values)]


def _read_stream(source: MeasureSource) -> tuple[_Floats, _Floats]:
    measure = source.config
    if source.path.suffix.lower() != ".xdf":
        raise EegdriveError(f"{source.path} is not XDF, so [measures.{source.name}] needs files.")
    table = read_xdf_stream(source.path, measure.stream or "", source.eeg_stream)
    if measure.column not in table:
        error = build_name_error("channel", measure.column, table.columns)
        raise EegdriveError(f"{source.path}, stream {measure.stream!r}: {error}")
    cells = pl.Series(list(map(str, table[measure.column])))
    values, is_text = _parse_numbers(cells)
    if is_text.any():
        raise EegdriveError(
            f"{source.path}, stream {measure.stream!r}: {measure.column} has the value "
            f"{cells[int(is_text.argmax())]!r:.60}, but a measure must be numeric."
        )
    return table.index.to_numpy(), values


def add_measures(
    recording: RatedRecording,
    sources: Sequence[MeasureSource],
    file_raw: BaseRaw,
    start: float,
    window_seconds: float,
) -> RatedRecording:
    """Add each measure's samples and its value in each window to a drive.

    The drive's samples begin ``start`` seconds into ``file_raw``.
    """
    sfreq = recording.raw.info["sfreq"]
    duration, origin = recording.raw.n_times / sfreq, recording.offset
    bounds = _tile_windows(recording, origin - start, window_seconds) / sfreq
    windows: list[dict[str, Any]] = [
        {"onset": onset, "duration": end - onset, "trial_type": MEASURED_WINDOW}
        for onset, end in bounds.tolist()
    ]
    events, attachments, messages = [], dict[str, str | bytes](), list(recording.messages)
    jumps = [a.onset for a in list_annotations(file_raw) if a.description == BAD_TIME_JUMP]
    for source in sources:
        name, measure = source.name, source.config
        times, values = _read_source(source, file_raw, origin)
        period = _estimate_period(times)
        # A log's clock keeps running while the recording is interrupted for an unknown time.
        anchor = origin if measure.time_origin in ("drive", "first_row") else 0
        end = min([start + duration, *(t for t in jumps if t > anchor and measure.files)]) - start
        times = np.round(times - start, 9)
        times, values = (array[(times >= 0) & (times < end)] for array in (times, values))
        if period is None:
            events += [
                {
                    "onset": time,
                    "duration": 0,
                    "trial_type": f"measured_{name}",
                    VALUE_COLUMN: value,
                }
                for time, value in zip(times.tolist(), values.tolist(), strict=True)
            ]
        elif len(times):
            attachments |= _format_physio(source, times, values, period)
        for window, (first, last) in zip(windows, np.searchsorted(times, bounds), strict=True):
            window[name] = _summarize_window(
                source, window, times[first:last], values[first:last], period
            )
        is_interrupted = end < duration - 1e-6
        missing_count = sum(window[name] is None for window in windows)
        if missing_count and (period or missing_count == len(windows) or is_interrupted):
            cause = " The recording's clock is interrupted." if is_interrupted else ""
            messages.append(
                f"{source.path}: {name} has no value in {missing_count} of {len(windows)} windows."
                + cause
            )
    return replace(recording, events=windows + events, attachments=attachments, messages=messages)


def _tile_windows(recording: RatedRecording, origin: float, seconds: float) -> NDArray[np.int64]:
    """Return the first and the stop sample of each window, shape (windows, 2).

    The loader tiles a rated interval from its onset, so each onset and end restarts the tiling.
    """
    sfreq = recording.raw.info["sfreq"]
    times = [origin, *(t for i in recording.intervals for t in (i.onset, i.onset + i.duration))]
    edges = np.unique([*(round(time * sfreq) for time in times), recording.raw.n_times])
    length = max(round(seconds * sfreq), 1)
    starts = [np.arange(a, b - length + 1, length) for a, b in pairwise(edges)]
    return np.concatenate([edges[:0], *starts])[:, None] + np.array([0, length])


def _estimate_period(times: _Floats) -> float | None:
    """Return the mean sampling period in seconds without gaps, or None for sparse events."""
    steps = np.diff(np.unique(times))
    if len(steps) < 10 or (median := np.median(steps)) > _MAX_SAMPLE_PERIOD:
        return None
    regular_steps = steps[steps <= _MAX_STEP_PERIODS * median]
    # Bursts of events, which are mostly gaps, are not a signal either.
    return float(regular_steps.mean()) if regular_steps.sum() > 0.1 * steps.sum() else None


def _summarize_window(
    source: MeasureSource,
    window: Mapping[str, Any],
    times: _Floats,
    values: _Floats,
    period: float | None,
) -> float | None:
    if not len(values):
        return None
    if period is not None:
        steps = np.diff(times)
        covered = period + np.where(steps > _MAX_STEP_PERIODS * period, period, steps).sum()
        if covered < _MIN_COVERAGE * window["duration"]:
            return None
    value = float(_STATISTICS[source.config.statistic](values))
    if math.isfinite(value) and not source.scale.contains(value):
        raise EegdriveError(
            f"{source.path}: {source.name} is {value:g} at {window['onset']:g} s, which is outside "
            f"[scales.{source.name}]. Correct the log or the scale."
        )
    return value if math.isfinite(value) else None


def _format_physio(
    source: MeasureSource, times: _Floats, values: _Floats, period: float
) -> dict[str, str | bytes]:
    """Format a BIDS continuous recording, which has a fixed rate, from the nearest samples."""
    count = round((times[-1] - times[0]) / period)
    rate = round(count / (times[-1] - times[0]) if count else 1 / period, 6)
    grid = times[0] + np.arange(count + 1) / rate
    nearest = np.searchsorted((times[1:] + times[:-1]) / 2, grid)
    # A grid point in a gap is missing, unless a sample is within half a period.
    steps = np.diff(times, append=times[-1])[(np.searchsorted(times, grid, "right") - 1)]
    is_gap = (steps > _MAX_STEP_PERIODS * period) & (abs(times[nearest] - grid) > period / 2)
    table = pl.Series(np.where(is_gap, np.nan, values[nearest]), nan_to_null=True).to_frame()
    text = table.write_csv(include_header=False, null_value=MISSING)
    column = {"Description": f"The samples from which {source.name} in events.tsv is computed"}
    sidecar = {"SamplingFrequency": rate, "StartTime": float(times[0]), "Columns": [source.name]}
    sidecar |= {
        "PhysioType": "generic",
        source.name: column | {"Units": source.scale.unit or MISSING},
    }
    prefix = f"recording-{make_bids_label(source.name)}_physio"
    return {
        f"{prefix}.tsv.gz": gzip.compress(text.encode(), compresslevel=6, mtime=0),
        f"{prefix}.json": format_json(sidecar),
    }
