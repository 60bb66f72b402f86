"""Delimited text: the exports of headset programs, and any table that a `TableLayout` describes."""

import csv
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.core.annotations import BAD_LOST, Annotation
from eegdrive_bids.core.bad_data import find_true_spans
from eegdrive_bids.core.channels import is_scalp_channel, normalize_channel_name
from eegdrive_bids.core.errors import EegdriveError, build_name_error, format_names
from eegdrive_bids.core.spreadsheets import is_missing, parse_number
from eegdrive_bids.readers.base import (
    MAX_VALUES,
    SECONDS_PER_UNIT,
    ReadOptions,
    Signal,
    TableLayout,
    annotate_spans,
    check_value_count,
    get_volts_per_unit,
    report_truncation,
)
from eegdrive_bids.readers.timestamps import align_samples

if TYPE_CHECKING:
    import polars as pl

_HEAD_BYTES, _HEAD_LINES = 2**16, 100
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
_MIN_SFREQ, _MAX_SFREQ = 20, 100_000
_UNITS = {"", "-", "s", "ms", "V", "mV", "uV", "µV", "μV", "nV"}
_UNIT_SUFFIX = re.compile(r"(.+?)[ _]*[(\[_](\w?V)[)\]]?")
#: By a BrainFlow file's column count: its first EEG column, EEG channel count and counter column.
_BRAINFLOW_BOARDS = {8: (1, 4, 0), 15: (1, 4, 0), 19: (0, 8, 15), 24: (1, 8, 0), 32: (1, 16, 0)}
_BRAINFLOW_BOARDS |= {25: (1, 4, 0), 35: (1, 32, 0)}


class _Head(NamedTuple):
    """The start of a table. Without a header row, the columns are named by number, from 1."""

    file_name: str
    preamble: str
    columns: list[str]
    first_row: list[str]
    skip_lines: int
    separator: str
    decimal_comma: bool
    encoding: str
    newline: str

    def find_columns(self, pattern: str) -> list[int]:
        return [i for i, name in enumerate(self.columns) if re.fullmatch(pattern, name, re.I)]

    def find_column(self, pattern: str) -> int | None:
        return next(iter(self.find_columns(pattern)), None)

    def search_preamble(self, pattern: str) -> str:
        return match[1].strip() if (match := re.search(pattern, self.preamble, re.I)) else ""


class _Export(NamedTuple):
    """The meaning of a table's columns, by index.

    Attributes
    ----------
    eeg, auxiliary
        The channel names. Only ``eeg`` holds voltages.
    seconds_per_unit
        The unit of the time column. None means Unix time in seconds or milliseconds.
    lost
        A flag column, and whether a nonzero value, rather than zero, marks a lost sample.
    hint
        The remedy for an implausible sampling rate.
    """

    eeg: Mapping[int, str]
    auxiliary: Mapping[int, str] = {}
    time: int | None = None
    seconds_per_unit: float | None = None
    sfreq: float = 0.0
    markers: Sequence[int] = ()
    counter: int | None = None
    lost: tuple[int | None, bool] = (None, False)
    metadata: Mapping[str, str] = {}
    hint: str = "Export the raw EEG again, and do not save it from a spreadsheet."


def _read_head(path: Path) -> _Head | None:
    """Find the separator, the header row and the first row of numbers, if there is one."""
    from charset_normalizer import from_bytes

    with path.open("rb") as stream:
        content = stream.read(_HEAD_BYTES)
    if (decoded := from_bytes(content, cp_isolation=_ENCODINGS).best()) is None:
        return None
    text = str(decoded).removeprefix("\ufeff")
    newline = "\n" if "\n" in text else "\r"
    lines = [line.replace("\r", "") for line in text.split(newline, _HEAD_LINES)[:_HEAD_LINES]]
    sample = "".join(lines[len(lines) // 2 :])
    separator = next((mark for mark in "\t;,|" if mark in sample), " ")
    rows = [
        [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]
        for line in lines
    ]
    for index, row in enumerate(rows):
        cells = list(filter(None, row))
        if 2 * sum(parse_number(cell) is not None for cell in cells) < max(len(cells), 3):
            continue
        # One heading may be empty, as that of a data frame's index is.
        headers = [i for i in range(index) if sum(map(bool, rows[i])) >= max(len(cells) - 1, 2)]
        named = [i for i in headers if len(set(rows[i]) - _UNITS) > 1]  # Not a row of units.
        columns = rows[named[-1]] if named else []
        row = row if columns or row[-1] else row[:-1]
        start = headers[-1] + 1 if headers else index
        columns += [str(number + 1) for number in range(len(columns), len(row))]
        values = "\n".join(chain.from_iterable(rows[index:]))
        has_comma = "," in values and bool(re.search(r"(?mi)^-?\d+,\d+(e.*)?$", values))
        preamble = "\n".join(lines[:start])
        return _Head(
            path.name,
            preamble,
            columns,
            row,
            start,
            separator,
            has_comma,
            decoded.encoding,
            newline,
        )
    return None


def _number_channels(indices: Sequence[int]) -> dict[int, str]:
    return {index: f"Ch{number}" for number, index in enumerate(indices, 1)}


def _name_columns(head: _Head, pattern: str, prefix: str = "") -> dict[int, str]:
    return {
        i: head.columns[i][len(prefix) :] for i in head.find_columns(re.escape(prefix) + pattern)
    }


def _match_openbci(head: _Head) -> _Export | None:
    eeg, time = head.find_columns(r"EXG Channel \d+"), head.find_column("Timestamp")
    if not eeg and "%OpenBCI Raw" in head.preamble:  # Before GUI 5, there is no header row.
        width = len(head.first_row)
        count = head.search_preamble(r"Number of channels = (\d+)")
        count = count or str(max((n for n in (4, 8, 16) if n < width), default=0))
        eeg = list(range(1, min(int(count) + 1, width)))
        time = width - 1 if "Last Column = Timestamp" in head.preamble else None
    board = head.search_preamble(r"Board = OpenBCI_GUI\$Board(Cyton|Ganglion)")
    return _Export(
        _number_channels(eeg),
        _name_columns(head, r"(Accel|Analog|Digital) Channel.*"),
        time,
        sfreq=float(head.search_preamble(r"Sample Rate = (\d+(\.\d+)?)") or 0),
        markers=head.find_columns("Marker( Channel)?"),
        counter=head.find_column("%?Sample Index|1"),
        metadata={"Manufacturer": "OpenBCI", "ManufacturersModelName": board},
    )


def _match_muse_lsl(head: _Head) -> _Export | None:
    return _Export(
        _name_columns(head, "(TP9|AF7|AF8|TP10)") if len(head.columns) < 12 else {},
        _name_columns(head, "(Right|Left) AUX"),
        head.find_column("timestamps"),
        seconds_per_unit=1.0,
        markers=head.find_columns(r"Marker\d*"),
        metadata={"Manufacturer": "InteraXon", "ManufacturersModelName": "Muse"},
    )


def _match_mind_monitor(head: _Head) -> _Export | None:
    return _Export(
        _name_columns(head, "(TP9|AF7|AF8|TP10)", "RAW_"),
        _name_columns(head, "(Accelerometer|Gyro)_[XYZ]|AUX.*"),
        head.find_column("TimeStamp"),
        markers=head.find_columns("Elements|Marker"),
        metadata={"Manufacturer": "InteraXon", "ManufacturersModelName": "Muse"},
        hint="In Mind Monitor's settings, set Recording Interval to Constant, and record again.",
    )


def _match_emotiv(head: _Head) -> _Export | None:
    names = _name_columns(head, ".+", "EEG.")
    return _Export(
        {i: name for i, name in names.items() if is_scalp_channel(normalize_channel_name(name))},
        time=head.find_column("Timestamp"),
        sfreq=float(head.search_preamble(r"sampling rate: *(?:eeg_)?(\d+)") or 0),
        markers=head.find_columns(r"MarkerValueInt|EEG\.MarkerHardware"),
        lost=(head.find_column(r"EEG\.Interpolated"), True),
        metadata={
            "Manufacturer": "Emotiv",
            "ManufacturersModelName": head.search_preamble(r"headset type:(\w+)"),
        },
    )


def _match_unicorn(head: _Head) -> _Export | None:
    """Match a table with a counter, or with the name that Unicorn Recorder gives its files."""
    is_named = "UnicornRecorder" in head.file_name
    if is_named and head.columns[0] == "1" and len(head.columns) in (8, 9):
        head = head._replace(
            columns=[*(f"EEG {n}" for n in range(1, 9)), "Trig"][: len(head.columns)]
        )
    eeg, counter = head.find_columns(r"EEG \d+"), head.find_column("Counter|CNT")
    return _Export(
        _number_channels(eeg) if len(eeg) <= 8 and (is_named or counter is not None) else {},
        _name_columns(head, "(Accelerometer|Gyroscope|ACC|GYR) [XYZ]"),
        sfreq=250.0,
        markers=head.find_columns("Trig(ger)?|Status"),
        counter=counter,
        lost=(head.find_column("Validation Indicator|Valid"), False),
        metadata={"Manufacturer": "g.tec", "ManufacturersModelName": "Unicorn"},
    )


def _match_brainflow(head: _Head) -> _Export | None:
    """Match a table without a header whose last two columns are the Unix time and the marker."""
    width = len(head.first_row)
    if head.columns[0] != "1" or not 1e9 < (parse_number(head.first_row[-2]) or 0) < 2**32:
        return None
    first, count, counter = _BRAINFLOW_BOARDS.get(width, (0, 0, 0))
    eeg = _number_channels(range(first, first + count))
    return _Export(eeg, time=width - 2, markers=[width - 1], counter=counter)


_MATCHERS = (
    _match_openbci,
    _match_mind_monitor,
    _match_emotiv,
    _match_unicorn,
    _match_muse_lsl,
    _match_brainflow,
)


def _match_export(head: _Head | None) -> _Export | None:
    exports = filter(None, (match(head) for match in _MATCHERS) if head else ())
    return next((e for e in exports if e.eeg and (e.sfreq or e.time is not None)), None)


def _apply_layout(path: Path, head: _Head, layout: TableLayout) -> _Export:
    def find_column(name: str) -> int:
        if (index := head.find_column(re.escape(name.strip()))) is None:
            raise EegdriveError(f"{path}: {build_name_error('column', name, head.columns)}")
        return index

    time = find_column(layout.time) if layout.time else None
    markers = [find_column(layout.marker)] if layout.marker else []
    channels = list(map(find_column, layout.channels)) or [
        index
        for index, cell in enumerate(head.first_row)
        if index not in (time, *markers)
        and head.columns[index]
        and (is_missing(cell) or parse_number(cell) is not None)
    ]
    return _Export(
        {i: re.sub(r"^(?=\d+$)", "Ch", head.columns[i]) for i in channels},
        time=time,
        seconds_per_unit=SECONDS_PER_UNIT[layout.time_unit],
        sfreq=layout.sfreq or 0.0,
        markers=markers,
        hint="Check time and time_unit under [table] in study.toml.",
    )


def is_text_export(path: Path) -> bool:
    """Return whether a text file is the EEG export of a known program."""
    return _match_export(_read_head(path)) is not None


def read_text_metadata(path: Path) -> dict[str, str]:
    """Return the sidecar keys that a known program's export implies."""
    return dict(export.metadata) if (export := _match_export(_read_head(path))) else {}


def read_text(path: Path, options: ReadOptions) -> Signal:
    """Read a known program's export, or the table that ``options.table`` describes."""
    if (head := _read_head(path)) is None:
        raise EegdriveError(f"{path} has no row of numbers in its first {_HEAD_LINES} lines.")
    export = _apply_layout(path, head, options.table) if options.table else _match_export(head)
    if export is None:
        raise EegdriveError(
            f"{path} is not a known EEG export of OpenBCI GUI, muse-lsl, Mind Monitor, BrainFlow, "
            f"EmotivPRO or Unicorn. Its columns are {format_names(head.columns, 12)}. Describe "
            "them under [table] in study.toml (channels, and time or sfreq), or export EDF or BDF."
        )
    table = _read_table(path, head, export, options.incomplete)
    channels = {**export.eeg, **export.auxiliary}
    # A row without EEG is blank or holds only a marker. Without a clock, it is a lost sample.
    is_sample = np.full(table.height, export.time is None and export.counter is None)
    for index in export.eeg:
        if not is_sample.all():
            is_sample |= table[str(index)].is_not_null().to_numpy()
    rows = slice(None) if is_sample.all() else np.flatnonzero(is_sample)
    check_value_count(path, len(channels), is_sample.sum())

    def get_values(index: int) -> NDArray[np.float64]:
        return table[str(index)].to_numpy()[rows]

    data, names, scales = np.empty((len(channels), is_sample.sum())), [], []
    for row, (index, name) in zip(data, channels.items(), strict=True):
        match = _UNIT_SUFFIX.fullmatch(name)
        names.append(match[1] if match else name)
        scales.append(get_volts_per_unit(match[2] if match else "") or 1e-6)
        np.multiply(get_values(index), scales[-1] if index in export.eeg else 1.0, out=row)
    types = ["eeg"] * len(export.eeg) + ["misc"] * len(export.auxiliary)
    signal = Signal(data, names, types, export.sfreq, volts_per_unit=scales[0])
    times = None
    if export.time is not None:
        times = _parse_times(path, head, export, table[str(export.time)], is_sample)
        signal.start_time = times[0]
    counter = None if export.counter is None else get_values(export.counter)
    indices, _ = align_samples(path, signal, times, counter)
    if not _MIN_SFREQ <= signal.sfreq <= _MAX_SFREQ:
        raise EegdriveError(
            f"{path} has {signal.sfreq:g} rows per second, which is not raw EEG. {export.hint}"
        )
    if (lost_column := export.lost[0]) is not None:
        spans = find_true_spans((get_values(lost_column) > 0) == export.lost[1])
        spans = np.column_stack([indices[spans[:, 0]], indices[spans[:, 1] - 1] + 1])
        signal.annotations += annotate_spans(spans, signal.sfreq, BAD_LOST)
    if export.markers:
        # A row without EEG takes the time of the next sample.
        positions = np.minimum(np.cumsum(is_sample) - is_sample, len(indices) - 1)
        onsets = indices[positions] / signal.sfreq
        for index in export.markers:
            signal.annotations += _annotate_markers(table[str(index)], onsets, signal.sfreq)
    return signal


def _read_table(path: Path, head: _Head, export: _Export, incomplete: bool) -> pl.DataFrame:
    """Parse the columns that ``export`` uses, named by their index."""
    import polars as pl

    used = {*export.eeg, *export.auxiliary, export.counter, export.lost[0]}
    if export.time is not None and parse_number(head.first_row[export.time]) is not None:
        used.add(export.time)
    numeric = [str(index) for index in used if index is not None]
    columns = sorted(index for index in {*used, *export.markers, export.time} if index is not None)
    source: Path | bytes = path  # polars memory-maps a path.
    if head.encoding not in ("ascii", "utf_8"):
        source = path.read_bytes().decode(head.encoding, "replace").encode()
    # Empty rows are padded to full width, so stop at more cells than there are bytes.
    max_rows = min(2 * path.stat().st_size, MAX_VALUES) // len(columns) + 1

    def parse_rows(source: Path | bytes, skip_lines: int, dtype: type[pl.DataType]) -> pl.DataFrame:
        names = map(str, range(len(head.columns)))
        frame = pl.scan_csv(
            source,
            has_header=False,
            separator=head.separator,
            eol_char=head.newline,
            skip_lines=skip_lines,
            schema={name: dtype if name in numeric else pl.String for name in names},
            decimal_comma=head.decimal_comma,
            encoding="utf8-lossy",
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
            n_rows=max_rows,
            glob=False,
        )
        return frame.select(map(str, columns)).collect()

    try:
        table = parse_rows(source, head.skip_lines, pl.Float64)
    except pl.exceptions.ComputeError:
        table = parse_rows(source, head.skip_lines, pl.String)
        table = table.with_columns(_parse_numbers(path, head, table[name]) for name in numeric)
    if table.height == max_rows:
        check_value_count(path, len(columns), max_rows)
        raise EegdriveError(f"{path} is mostly empty rows. Export it again.")
    content = source if isinstance(source, bytes) else np.memmap(path, mode="r")
    newline = head.newline.encode()
    is_empty = table.select(pl.all_horizontal(pl.all().is_null())).to_series()
    if export.time is None and is_empty.any():  # Only the text tells a blank line from `,,,`.
        lines = bytes(content).split(newline)[head.skip_lines :][: table.height]
        is_text = pl.Series([bool(line.strip()) for line in lines])
        table = table.filter(is_text & (~is_empty).cum_sum(reverse=True).gt(0))
    previous, last = (newline + bytes(content[-_HEAD_BYTES:])).split(newline)[-2:]
    cell_count, separator = len(head.first_row), head.separator.encode()
    if last.strip() and last.count(separator) < min(previous.count(separator), cell_count - 1):
        report_truncation(path, "it ends in the middle of a row", incomplete)
        table = table.head(-1)
    return table


def _parse_numbers(path: Path, head: _Head, cells: pl.Series) -> pl.Series:
    """Convert a column that has padding or markers for missing values, or locate its error."""
    cells = cells.str.strip_chars().str.replace("−", "-")
    numbers = (cells.str.replace(",", ".") if head.decimal_comma else cells).cast(
        float, strict=False
    )
    is_invalid = numbers.is_null() & cells.is_not_null()
    for cell in cells.filter(is_invalid).unique(maintain_order=True):
        if not is_missing(cell):
            raise _build_cell_error(path, head, cells, (cells == cell).arg_max() or 0, "a number")
    return numbers


def _build_cell_error(
    path: Path, head: _Head, cells: pl.Series, row: int, expected: str
) -> EegdriveError:
    return EegdriveError(
        f"{path}, line {head.skip_lines + row + 1}: column {head.columns[int(cells.name)]!r} is "
        f"{cells[row] or ''!r:.40}, but must be {expected}. Correct or delete that line."
    )


def _parse_times(
    path: Path, head: _Head, export: _Export, cells: pl.Series, is_sample: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return the seconds of each sample, from numbers, ISO dates or times of day."""
    import polars as pl

    if cells.dtype == pl.Float64:
        times = cells.to_numpy()
        times = times * (export.seconds_per_unit or (1e-3 if cells.median() > 1e11 else 1.0))  # type: ignore[operator]
    elif re.match(r"\d{4}-", head.first_row[int(cells.name)]):
        texts = cells.str.strip_chars()
        dates = texts.str.to_datetime(time_unit="us", time_zone="UTC", strict=False, cache=False)
        times = dates.dt.epoch("us").to_numpy() / 1e6
    else:
        clock = cells.str.strip_chars().str.to_time("%H:%M:%S%.f", strict=False, cache=False)
        times = clock.to_physical().to_numpy() / 1e9
        times += 86400 * np.cumsum(np.diff(times, prepend=0) < -43200)  # Midnight.
    if (is_invalid := is_sample & ~np.isfinite(times)).any():
        expected = "a number, or a time such as 2024-05-31 14:16:09.099"
        raise _build_cell_error(path, head, cells, int(is_invalid.argmax()), expected)
    return times[is_sample]


def _annotate_markers(
    cells: pl.Series, onsets: NDArray[np.float64], sfreq: float
) -> list[Annotation]:
    """Annotate each run of a marker. One that is held for a second or more gets a duration."""
    runs = cells.rle().struct.unnest()
    annotations, stop = [], 0
    for length, cell in runs.iter_rows():
        start, stop, text = stop, stop + length, (cell or "").strip().removeprefix("/Marker/")
        if (number := parse_number(text)) != 0 and not is_missing(text):
            duration = onsets[stop - 1] - onsets[start] + 1 / sfreq
            description = text if number is None else f"{number:.10g}"
            annotations.append(Annotation(onsets[start], duration * (duration >= 1), description))
    return annotations
