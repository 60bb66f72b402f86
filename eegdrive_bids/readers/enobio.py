"""Neuroelectrics Enobio recordings: .easy text with its .info header, and binary .nedf."""

import gzip
import io
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import mne
import numpy as np
from defusedxml import ElementTree
from numpy.typing import NDArray

from eegdrive_bids.core.annotations import BAD_LOST, Annotation
from eegdrive_bids.core.bad_data import find_true_spans
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.logging import logger
from eegdrive_bids.readers.base import (
    ACCELEROMETER_CHANNELS,
    MAX_VALUES,
    ReadOptions,
    Signal,
    annotate_spans,
    annotate_triggers,
    build_raw,
    check_file_size,
    check_length,
    check_value_count,
    fill_gaps,
    get_volts_per_unit,
    measure_gzip_size,
    report_truncation,
)

if TYPE_CHECKING:
    import polars as pl

#: The recorder writes this marker for samples that it did not receive.
_LOST_MARKER = 255
#: The names of the columns between the EEG and the marker, by their count.
_AUXILIARY_COLUMNS = {
    0: [],
    1: ["Sensor"],
    3: [*ACCELEROMETER_CHANNELS],
    4: [*ACCELEROMETER_CHANNELS, "Sensor"],
}
_MAX_INFO_BYTES, _MAX_ROW_BYTES = 2**20, 8192
#: Decompressed text beyond this size is measured before more of it is held in memory.
_UNCHECKED_GZIP_BYTES = 128 * 2**20
_NUMBER = rb"-?\d{1,18}(?:\.\d+)?"
_CELL = rb"(?:(?:%b|nan)?\t)" % _NUMBER
_FIRST_ROW = re.compile(rb"((?:\xef\xbb\xbf)?[\r\n]*)(%b{2,255})\d" % _CELL, re.IGNORECASE)

_NEDF_HEADER_BYTES = 10240
#: A block is one accelerometer reading, if it is enabled, and then this many EEG samples.
_NEDF_BLOCK_SAMPLES = 5
_NEDF_VOLTS_PER_STEP = 2.4 / 6 / (2**23 - 1)


class EasyHeader(NamedTuple):
    """The content of a .info file of NIC 1 or NIC 2. None means that it is not stated."""

    names: list[str]
    sfreq: float | None = None
    volts_per_unit: float = 1e-9
    sample_count: int | None = None
    lost_packet_count: int = 0
    has_accelerometer: bool | None = None
    has_sensor: bool | None = None


def read_raw_easy(
    path: PathLike, *, channel_names: Sequence[str] | None = None, incomplete: bool = False
) -> "mne.io.BaseRaw":  # noqa: UP037
    """Read an Enobio recording.

    Parameters
    ----------
    path
        A .easy or .easy.gz file, with its .info file in the same directory.
    channel_names
        The EEG channels in column order, for a file that has no .info file.
    incomplete
        Read the existing samples of a truncated file instead of rejecting it.

    Returns
    -------
    mne.io.Raw
        EEG in volts, and the accelerometer (``AccX``, ``AccY``, ``AccZ``) in m/s². Triggers are
        annotations, with their code as description. Lost samples are filled and annotated
        ``BAD_``, and flat or saturated channels are in ``info["bads"]``.

    Examples
    --------
    >>> raw = read_raw_easy("P01_active_low.easy")
    >>> volts = raw.get_data("eeg")
    """
    return build_raw(read_easy(Path(path), ReadOptions(channel_names, incomplete=incomplete)), path)


def read_easy(path: Path, options: ReadOptions) -> Signal:
    """Read a .easy file, check it against its header, and fill the gaps in its timestamps."""
    table = _read_table(path, options.incomplete)
    if info_files := list_info_files(path):
        header = read_info_file(info_files[0])
    elif options.channel_names:
        header = EasyHeader(list(options.channel_names))
    else:
        raise EegdriveError(
            f"{path} has no .info file, so its channels have no names. Restore that file, or list "
            'them in column order as channel_names = ["P7", "P4", ...] (in study.toml).'
        )
    auxiliary = _get_auxiliary_names(path, header, table.width)
    times = table[:, -1].to_numpy().astype(np.float64)
    start_time, times = times[0] / 1000, (times - times[0]) / 1000
    sfreq = _resolve_sfreq(path, header, times)

    scales = [header.volts_per_unit] * len(header.names)
    scales += [1e-3 if name in ACCELEROMETER_CHANNELS else 1.0 for name in auxiliary]
    data = np.empty((len(scales), table.height))
    for row, column, scale in zip(data, table.iter_columns(), scales, strict=False):
        np.multiply(column.to_numpy(), scale, out=row)
    types = ["eeg"] * len(header.names) + ["misc"] * len(auxiliary)
    annotations = _annotate_markers(table[:, -2].to_numpy().astype(np.int64), sfreq)
    signal = Signal(
        data, header.names + auxiliary, types, sfreq, annotations, start_time, header.volts_per_unit
    )
    fill_gaps(path, signal, times, jitter=0)
    # The header's count may or may not include the lost samples.
    if header.sample_count not in (None, signal.data.shape[1]):
        check_length(path, table.height, header.sample_count or 0, "samples", options.incomplete)
    if header.lost_packet_count and all(a.description != BAD_LOST for a in signal.annotations):
        message = "%s: its header counts %d lost packets, but no marker or timestamp locates them."
        logger.warning(message, path, header.lost_packet_count)
    return signal


def list_info_files(path: Path) -> list[Path]:
    """Return the .info file of a .easy or .easy.gz file, or an empty list."""
    easy_path = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    return list(filter(Path.is_file, map(easy_path.with_suffix, (".info", ".INFO"))))[:1]


def _read_info_fields(path: Path) -> dict[str, str]:
    if path.stat().st_size > _MAX_INFO_BYTES:
        raise EegdriveError(f"{path} exceeds the limit of 1 MiB, so it is not NIC's .info file.")
    fields: dict[str, str] = {}
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        key, _, value = line.partition(":")
        fields.setdefault(" ".join(key.casefold().split()), value.strip())
    return fields


def read_easy_metadata(path: Path) -> dict[str, Any]:
    """Return the device, software version and filters in the .info file of a .easy file."""
    fields = next(map(_read_info_fields, list_info_files(path)), {})
    filters = {
        name: {"Status": fields[key]}
        for name in ("Line", "FIR", "EOG correction", "Reference")
        if fields.get(key := f"{name.casefold()} filter status", "OFF").upper() != "OFF"
    }
    return {
        "Manufacturer": "Neuroelectrics",
        "ManufacturersModelName": fields.get("device class"),
        "SoftwareVersions": fields.get("software's version") or fields.get("nic version"),
        "SoftwareFilters": filters,
    }


def read_nedf_metadata(path: Path) -> dict[str, Any]:
    """Return the device and software version in the header of a .nedf file."""
    with path.open("rb") as stream:
        header = _parse_nedf_header(stream.read(_NEDF_HEADER_BYTES))
    return {
        "Manufacturer": "Neuroelectrics",
        "ManufacturersModelName": header.findtext(".//DeviceClass"),
        "SoftwareVersions": header.findtext(".//SoftwareVersion"),
    }


def _parse_nedf_header(content: bytes) -> Any:
    text = content[:_NEDF_HEADER_BYTES].partition(b"\0")[0].decode(errors="replace")
    # The root tag is the recording's name, which need not be a valid XML name.
    body = re.sub(r"(?s)^\s*(<\?.*?\?>\s*)?<[^>]*>|</[^>]*>\s*$", "", text)
    return ElementTree.fromstring(f"<nedf>{body}</nedf>" if body != text else text)


def read_info_file(path: Path) -> EasyHeader:
    """Parse a .info file. Notes, device addresses and trigger descriptions are never returned."""
    fields = _read_info_fields(path)

    def get_number(key: str) -> float | None:
        if key not in fields:
            return None
        if not (match := re.match(r"\d{1,12}(\.\d+)?", fields[key])):
            raise EegdriveError(f"{path}: {key!r} is {fields[key]!r:.40}. It must be a number.")
        return float(match[0])

    unit = fields.get("eeg units", "nV")
    if (volts_per_unit := get_volts_per_unit(unit)) is None:
        raise EegdriveError(f"{path}: the EEG unit is {unit!r:.40}. It must be nV, uV, mV or V.")
    sample_count = get_number("number of records of eeg")
    switch = fields.get("accelerometer data", "").upper()
    sensor = fields.get("additional channel status") or fields.get("additional channel")
    return EasyHeader(
        names=_get_channel_names(path, fields, get_number("number of eeg channels")),
        sfreq=get_number("eeg sampling rate"),
        volts_per_unit=volts_per_unit,
        sample_count=None if sample_count is None else int(sample_count),
        lost_packet_count=int(get_number("number of packets lost") or 0),
        # NIC 1 has no such field, and omits the accelerometer's section when it is disabled.
        has_accelerometer=(
            switch == "ON" if switch else bool(get_number("number of channels of accelerometer"))
        ),
        has_sensor=sensor.upper() not in {"OFF", "NONE"} if sensor else None,
    )


def _get_channel_names(path: Path, fields: dict[str, str], stated_count: float | None) -> list[str]:
    matches = filter(None, (re.fullmatch(r"channel (\d{1,4})", key) for key in fields))
    names = {int(match[1]): fields[match[0]] for match in matches}
    count = int(stated_count or len(names))
    if not names or len(names) != count or not all(map(names.get, range(1, count + 1))):
        raise EegdriveError(
            f"{path} must name each of its {count or 'EEG'} channels on a 'Channel N: name' line, "
            f"but has {len(names)} such lines. Copy it again, or delete it and list the names as "
            "channel_names in study.toml."
        )
    return [names[number] for number in range(1, count + 1)]


def _get_auxiliary_names(path: Path, header: EasyHeader, column_count: int) -> list[str]:
    names = _AUXILIARY_COLUMNS.get(column_count - len(header.names) - 2)
    if (
        names is None
        or header.has_accelerometer not in (None, "AccX" in names)
        or header.has_sensor not in (None, "Sensor" in names)
    ):
        expected = f"{len(header.names)} EEG channels"
        expected += ", 3 accelerometer axes" if header.has_accelerometer else ""
        expected += ", a sensor" if header.has_sensor else ""
        raise EegdriveError(
            f"{path} has {column_count} columns, but its header (.info or channel_names) describes "
            f"{expected}, a marker and a timestamp. Check that the header belongs to this file."
        )
    return names


def _resolve_sfreq(path: Path, header: EasyHeader, times: NDArray[np.float64]) -> float:
    # A lag of a few samples averages out rounding and jitter, and rarely includes a gap.
    lag = min(8, len(times) - 1)
    period = float(np.quantile((times[lag:] - times[:-lag])[:20_000], 0.25)) / lag
    if not 1e-5 < period <= 1:
        raise EegdriveError(f"{path}: its last column is not an increasing time in milliseconds.")
    if header.sfreq is None:
        return float(round(1 / period))
    if not 0.7 < header.sfreq * period < 1.4:
        raise EegdriveError(
            f"{path}: its timestamps give {1 / period:.0f} Hz, but its header says "
            f"{header.sfreq:g} Hz. Check that the .info file belongs to this file."
        )
    return header.sfreq


def _annotate_markers(markers: NDArray[np.integer], sfreq: float) -> list[Annotation]:
    """Return the triggers and the lost segments of a marker column."""
    lost_mask = markers == _LOST_MARKER
    triggers = annotate_triggers(np.where(lost_mask, 0, markers), sfreq)
    return triggers + annotate_spans(find_true_spans(lost_mask), sfreq, BAD_LOST)


def _read_table(path: Path, incomplete: bool) -> pl.DataFrame:
    """Return the numbers of every row. The last two columns, marker and timestamp, are finite."""
    check_file_size(path, path.stat().st_size)
    # polars memory-maps a path, so the text is read here only if it must be changed.
    source: Path | bytes = _decompress_gzip(path) if path.suffix.lower() == ".gz" else path
    with _open_source(source) as stream:
        if (first_row := _FIRST_ROW.match(stream.read(_MAX_ROW_BYTES))) is None:
            raise EegdriveError(
                f"{path} is empty or not a .easy file, whose rows are tab-separated numbers: the "
                "channels, a marker and a timestamp. Export it again from NIC."
            )
        prefix, size = first_row[1], stream.seek(0, io.SEEK_END)
        stream.seek(max(size - _MAX_ROW_BYTES, 0))
        if partial_row := _find_partial_row(stream.read()):
            report_truncation(path, "it ends in the middle of a row", incomplete)
        if partial_row or prefix:
            stream.seek(len(prefix))
            source = stream.read(size - len(prefix) - len(partial_row))
    column_count = first_row[2].count(b"\t") + 1
    # Empty rows are padded to full width, so stop at more cells than there are bytes.
    table = _parse_rows(source, column_count, min(size, MAX_VALUES) // column_count + 1)
    if table is None:
        raise _build_row_error(path, source, column_count, 1 + prefix.count(b"\n"))
    check_value_count(path, column_count, table.height)
    return table


def _open_source(source: Path | bytes) -> BinaryIO:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def _decompress_gzip(path: Path) -> bytes:
    try:
        with gzip.open(path) as stream:
            text = stream.read(_UNCHECKED_GZIP_BYTES)
            if len(text) < _UNCHECKED_GZIP_BYTES:
                return text
            check_file_size(path, measure_gzip_size(path))
            return text + stream.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise EegdriveError(f"{path} is truncated or not gzip ({error}). Copy it again.") from error


def _find_partial_row(tail: bytes) -> bytes:
    """Return the last row if it has fewer columns or a shorter timestamp than the previous one."""
    *rows, last_row = tail.split(b"\n")
    previous, cells = rows[-1].split() if rows else [], last_row.split()
    if previous and cells and (len(cells), len(cells[-1])) < (len(previous), len(previous[-1])):
        return last_row
    return b""


def _parse_rows(source: Path | bytes, column_count: int, max_rows: int) -> pl.DataFrame | None:
    """Return the rows that are not empty, or None if any is not ``column_count`` numbers."""
    import polars as pl

    # Integers parse fastest. Only a file with NaN or decimals needs the second pass.
    for value_type, time_type in ((pl.Int32, pl.Int64), (pl.Float64, pl.Float64)):
        dtypes = [value_type] * (column_count - 1) + [time_type]
        try:
            table = pl.read_csv(
                source,
                has_header=False,
                separator="\t",
                quote_char=None,
                schema={f"column_{number}": dtype for number, dtype in enumerate(dtypes, 1)},
                n_rows=max_rows,
                glob=False,
            )
        except pl.exceptions.PolarsError:
            continue
        if table[:, -1].has_nulls() and table.height < max_rows:
            table = table.filter(~pl.all_horizontal(pl.all().is_null()))
        if all((np.abs(table[:, column].to_numpy()) < 1e18).all() for column in (-2, -1)):
            return table
    return None


def _build_row_error(
    path: Path, source: Path | bytes, column_count: int, first_line: int
) -> EegdriveError:
    pattern = re.compile(rb"(?i)%b{%d}%b\t%b|" % (_CELL, column_count - 2, _NUMBER, _NUMBER))
    with _open_source(source) as stream:
        for line, row in enumerate(iter(lambda: stream.readline(_MAX_ROW_BYTES), b""), first_line):
            if not pattern.fullmatch(row.rstrip(b"\r\n")):
                actual = " ".join(row[:300].decode(errors="replace").split())
                return EegdriveError(
                    f"{path}, row {line}: expected {column_count} tab-separated numbers, as in the "
                    f"first row, but got {actual!r}. Copy the file again, or delete that row."
                )
            if line > 1000 and stream.tell() < line * column_count:
                break
    return EegdriveError(f"{path} is mostly empty rows. Export it again from NIC.")


def read_nedf(path: Path, options: ReadOptions) -> Signal:
    """Read the EEG, accelerometer and triggers of a .nedf file of version 1.3 or 1.4.

    MNE's reader drops the accelerometer, fails without one, and reads the minimum as positive.
    """
    content = path.read_bytes()
    header = _parse_nedf_header(content)
    if (
        header.findtext("NEDFversion") not in ("1.3", "1.4")
        or header.findtext("AdditionalChannelStatus", "OFF") != "OFF"
        or header.find("STIMSettings") is not None
    ):
        raise EegdriveError(
            f"{path} is older than NEDF 1.3, or has an additional sensor or stimulation, and that "
            "layout is not published. Use the .easy file that NIC exports from it."
        )
    names = [channel.text.strip() for channel in header.find("EEGSettings/EEGMontage")]
    if len(names) != int(header.findtext("EEGSettings/TotalNumberOfChannels")):
        raise EegdriveError(f"{path}: its header's montage and channel count disagree.")
    sfreq = float(header.findtext("EEGSettings/EEGSamplingRate"))
    expected_count = int(header.findtext("EEGSettings/NumberOfRecordsOfEEG"))
    axis_count = int(header.findtext("NumberOfChannelsOfAccelerometer") or 0)
    axis_count *= header.findtext("AccelerometerData") != "OFF"

    sample = np.dtype([("eeg", "u1", (len(names), 3)), ("marker", ">i4")])
    block = np.dtype([("axes", ">i2", (axis_count,)), ("samples", sample, (_NEDF_BLOCK_SAMPLES,))])
    block_count, remainder = divmod(max(len(content) - _NEDF_HEADER_BYTES, 0), block.itemsize)
    count = (
        block_count * _NEDF_BLOCK_SAMPLES + max(remainder - 2 * axis_count, 0) // sample.itemsize
    )
    if 0 <= count - expected_count < _NEDF_BLOCK_SAMPLES:  # The last block may be padded.
        count = expected_count
    check_value_count(path, len(names), count)
    check_length(path, count, expected_count, "samples", options.incomplete)
    content += bytes(block.itemsize - remainder)
    blocks = np.frombuffer(content, block, offset=_NEDF_HEADER_BYTES)
    samples = blocks["samples"].reshape(-1)[:count]

    data = np.empty((len(names) + axis_count, count))
    for index in range(len(names)):
        high, middle, low = samples["eeg"][:, index].T
        data[index] = (high.view(np.int8) * 65536.0 + middle * 256.0 + low) * _NEDF_VOLTS_PER_STEP
    data[len(names) :] = np.repeat(blocks["axes"].T, _NEDF_BLOCK_SAMPLES, axis=1)[:, :count] * 1e-3
    start_time = header.findtext("StepDetails/StartDate_firstEEGTimestamp")
    return Signal(
        data,
        names=[*names, *ACCELEROMETER_CHANNELS[:axis_count]],
        types=["eeg"] * len(names) + ["misc"] * axis_count,
        sfreq=sfreq,
        annotations=_annotate_markers(samples["marker"].astype(np.int64), sfreq),
        start_time=int(start_time) / 1000 if start_time else None,
        volts_per_unit=1e-9,
    )
