"""Load the streams of an XDF file with pyxdf, but decode their numeric samples in bulk.

pyxdf decodes sample by sample, which takes most of its time. So it gets a copy of the file with
few numeric samples, from which it parses the headers and markers and synchronizes the clocks.
"""

import io
import logging
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from defusedxml import ElementTree
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

type Stream = dict[str, Any]

_HEADER_TAG, _SAMPLES_TAG, _FOOTER_TAG = 2, 3, 6
_DTYPES = {"int8": "i1", "int16": "<i2", "int32": "<i4", "int64": "<i8"}
_DTYPES |= {"float32": "<f4", "double64": "<f8"}
#: pyxdf gets every n-th sample. The clock offset between them is interpolated.
_DECIMATION = 256


class _Format(NamedTuple):
    """The data type of a whole sample, and the nominal seconds between samples."""

    dtype: np.dtype
    period: float


class _Samples(NamedTuple):
    """A stream's samples, and the indices of those that pyxdf gets."""

    times: NDArray[np.float64]
    values: np.ndarray
    kept: NDArray[np.int64]


def load_streams(path: Path) -> tuple[list[Stream], Stream]:
    """Return the streams that have samples, and the file header, as `pyxdf.load_xdf` does."""
    import pyxdf

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    content = path.read_bytes()
    try:
        content, extracted = _extract_samples(content)
    except ValueError, TypeError, IndexError, SyntaxError, struct.error:
        extracted = {}  # pyxdf recovers the intact chunks of a truncated or corrupt file.
    pyxdf_logger = logging.getLogger("pyxdf.pyxdf")
    pyxdf_logger.addFilter(reject_record)
    try:
        # Dejittering would distribute a gap of under a second over the whole recording.
        streams, header = pyxdf.load_xdf(io.BytesIO(content), dejitter_timestamps=False)
    finally:
        pyxdf_logger.removeFilter(reject_record)
    for stream in streams:
        if samples := extracted.get(stream["info"]["stream_id"]):
            kept = samples.kept[: len(stream["time_stamps"])]
            times, stream["time_series"] = (array[: kept[-1] + 1] for array in samples[:2])
            offsets = stream["time_stamps"] - times[kept]
            stream["time_stamps"] = times + np.interp(np.arange(len(times)), kept, offsets)
    return [stream for stream in streams if len(stream["time_stamps"])], header


def _read_length(content: bytes, position: int) -> tuple[int, int]:
    """Return a variable-length integer, and the position after it."""
    if (size := content[position]) not in (1, 4, 8):
        raise ValueError(f"invalid length size {size}")
    end = position + 1 + size
    return int.from_bytes(content[position + 1 : end], "little"), end


def _extract_samples(content: bytes) -> tuple[bytes, dict[int, _Samples]]:
    """Return the file with its numeric samples decimated, and all of those by stream id."""
    formats: dict[int, _Format] = {}
    offsets: dict[int, list[NDArray[np.int64]]] = defaultdict(list)
    stated_counts: dict[int, int] = {}
    chunks, end = [content[:4]], 4
    while (start := end) < len(content):
        length, body = _read_length(content, start)
        tag, stream_id = struct.unpack_from("<HI", content, body)
        if not body + 6 <= (end := body + length) <= len(content):
            raise ValueError("invalid chunk length")
        if tag == _SAMPLES_TAG and stream_id in formats:
            width = formats[stream_id].dtype.itemsize
            offsets[stream_id].append(_locate_samples(content, body + 6, end, width))
            continue
        if tag in (_HEADER_TAG, _FOOTER_TAG):
            info = ElementTree.fromstring(content[body + 6 : end].decode(errors="replace"))
            if tag == _FOOTER_TAG and stream_id in offsets:
                stated_counts[stream_id] = int(info.findtext("sample_count") or 0) or len(content)
                continue
            if dtype := _DTYPES.get(info.findtext("channel_format")):
                shape = (int(info.findtext("channel_count")),)
                sfreq = float(info.findtext("nominal_srate"))
                formats[stream_id] = _Format(np.dtype((dtype, shape)), sfreq and 1 / sfreq)
        chunks.append(content[start:end])
    extracted = {
        stream_id: _decode_samples(content, np.concatenate(parts), formats[stream_id])
        for stream_id, parts in offsets.items()
        if any(map(len, parts))
    }
    for stream_id, (times, values, kept) in extracted.items():
        rows = b"".join(struct.pack("<Bd", 8, times[i]) + values[i].tobytes() for i in kept)
        chunks.append(
            _encode_chunk(_SAMPLES_TAG, stream_id, struct.pack("<BI", 4, len(kept)) + rows)
        )
        if (stated_count := stated_counts.get(stream_id)) is not None:
            # pyxdf drops a last sample beyond this count if its clock offset is corrupt.
            footer = b"<info><sample_count>%d</sample_count></info>" % (kept < stated_count).sum()
            chunks.append(_encode_chunk(_FOOTER_TAG, stream_id, footer))
    return b"".join(chunks), extracted


def _encode_chunk(tag: int, stream_id: int, body: bytes) -> bytes:
    return struct.pack("<BQHI", 8, len(body) + 6, tag, stream_id) + body


def _locate_samples(content: bytes, start: int, end: int, width: int) -> NDArray[np.int64]:
    """Return the position of each sample: a flag, a timestamp if it is set, and the values."""
    count, position = _read_length(content, start)
    if end - position == count * (9 + width):
        return np.arange(position, end, 9 + width)
    positions = []
    while position < end:
        positions.append(position)
        position += 9 + width if content[position] else 1 + width
    if (position, len(positions)) != (end, count):
        raise ValueError("invalid sample count")
    return np.array(positions, dtype=np.int64)


def _decode_samples(content: bytes, positions: NDArray[np.int64], layout: _Format) -> _Samples:
    buffer, indices = np.frombuffer(content, "u1"), np.arange(len(positions))
    has_time = buffer[positions] != 0
    rows = sliding_window_view(buffer, layout.dtype.itemsize)[positions + 1 + 8 * has_time]
    times = sliding_window_view(buffer, 8)[positions[has_time] + 1].view("<f8").ravel()
    if not has_time.all():  # An omitted timestamp is one period after the previous one.
        latest = np.cumsum(has_time)
        elapsed = (indices - np.r_[-1, indices[has_time]][latest]) * layout.period
        times = np.r_[0, times][latest] + elapsed
    jumps = np.flatnonzero(np.abs(np.diff(times)) > 1)  # The clock offset may change there.
    kept = np.unique(np.r_[indices[::_DECIMATION], jumps, jumps + 1, indices[-2:]])
    return _Samples(times, rows.view(layout.dtype.base), kept)
