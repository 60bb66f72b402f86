"""Read planned recordings into staged data files and cached summaries."""

import gzip
import hashlib
import json
import tempfile
import warnings
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import joblib
import mne
import numpy as np
from mne.io import BaseRaw
from mne.io.constants import FIFF
from mne_bids import BIDSPath, write_raw_bids
from numpy.typing import NDArray
from pydantic import BaseModel, TypeAdapter, ValidationError

from eegdrive_bids import __version__
from eegdrive_bids.bids.tsv import escape_text, format_tsv, parse_tsv
from eegdrive_bids.convert.manifest import hash_data_file
from eegdrive_bids.convert.plan import (
    COMPRESSED_SUFFIX,
    DATA_SUFFIX,
    PlannedRecording,
    RatedInterval,
    RatedRecording,
)
from eegdrive_bids.core.annotations import Annotation, list_annotations
from eegdrive_bids.core.cache import get_file_signatures
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import get_cache_directory, hash_json, write_text
from eegdrive_bids.core.outputs import fingerprint_file
from eegdrive_bids.core.parallel import map_in_threads
from eegdrive_bids.readers.base import (
    ACCELEROMETER_CHANNELS,
    detect_line_frequency,
    get_filter_cutoffs,
    list_channels_without_position,
)

#: New files are written to this directory of the BIDS root, so that a rename installs them.
STAGING_DIRECTORY = ".eegdrive-staging"
#: The headers that mne-bids writes state a resolution of 0.1 µV, or 0.1 of any other unit.
_STEPS_PER_VOLT, _STEPS_PER_UNIT = 1e7, 10.0
#: The samples that are interleaved at a time, which fit in the processor's cache.
_CHUNK_SAMPLES = 2048
_EASY_PREFIX_BYTES = 2**16
_PLACEHOLDER_NAME = "sub-x_task-x"


class RecordingSummary(BaseModel):
    """Everything about a recording that the dataset's text files depend on.

    Attributes
    ----------
    data_digest
        The SHA-256 of the data file.
    headers
        The text of the .vhdr, the .vmrk, channels.tsv and each attachment, by file name ending.
    sidecar
        The measured keys of ``_eeg.json``.
    line_frequency
        The frequency of the line noise in Hz, if the spectrum has a clear peak.
    """

    data_digest: str
    headers: dict[str, str]
    sidecar: dict[str, Any]
    annotations: list[Annotation]
    intervals: list[RatedInterval]
    start_time: float | None
    offset: float
    line_frequency: int | None
    bad_channels: list[str]
    channels_without_position: list[str]
    messages: list[str]
    events: list[dict[str, Any]]
    device: dict[str, Any]


type ConvertedRecordings = Sequence[tuple[PlannedRecording, RecordingSummary]]


class _CacheEntry(BaseModel):
    """A recording that was read. ``summary`` is None if its source does not contain it.

    ``data_signature`` is that of the dataset's data file, if its content is known to be current.
    """

    input_digest: str
    source_fingerprint: str
    summary: RecordingSummary | None = None
    data_signature: list[int] | None = None


_CACHE_ADAPTER = TypeAdapter(dict[str, _CacheEntry])


def get_cache_path(bids_root: Path) -> Path:
    """Locate a dataset's summaries. They hold dates and marker text, so they are outside it."""
    name = hash_json(str(bids_root.resolve()))[:32]
    return get_cache_directory() / "conversions" / f"{name}.json"


class StagingArea:
    """Reads the recordings whose inputs or data file changed since the last conversion.

    Attributes
    ----------
    sources
        The fingerprint of each recording's source, by stem. It is available before reading.
    data_files
        The staged path of each data file that differs from the dataset's, by stem.
    local_digests
        The `hash_data_file` result for the existing data file of each recording that was read.
    """

    def __init__(
        self, recordings: Sequence[PlannedRecording], bids_root: Path, dry_run: bool
    ) -> None:
        self._recordings, self._bids_root, self._dry_run = recordings, bids_root, dry_run
        self._cache: dict[str, _CacheEntry] = {}
        with suppress(OSError, ValidationError):  # The cache only saves time.
            self._cache = _CACHE_ADAPTER.validate_json(get_cache_path(bids_root).read_bytes())
        for planned in recordings:
            signatures = list(get_file_signatures(planned.sources).values())
            digest = joblib.hash((__version__, signatures, planned.read, planned.shared))
            if planned.stem not in self._cache or self._cache[planned.stem].input_digest != digest:
                self._cache[planned.stem] = _CacheEntry(
                    input_digest=digest, source_fingerprint=_fingerprint_source(planned)
                )
        self.sources = {p.stem: self._cache[p.stem].source_fingerprint for p in recordings}
        self.data_files: dict[str, Path] = {}
        self.local_digests: dict[str, str | None] = {}

    def read_recordings(self, jobs: int | None) -> tuple[ConvertedRecordings, list[str]]:
        """Return each readable recording with its summary, and the errors of the others."""
        groups = defaultdict(list)
        for planned in self._recordings:
            groups[planned.sources if planned.shared else planned.stem].append(planned)
        # Both settings are global, so they are set once for all threads.
        with mne.use_log_level("error"), warnings.catch_warnings(action="ignore"):
            errors = map_in_threads(
                self._read_group, [*groups.values()], "Reading recordings", jobs
            )
        converted = [(p, s) for p in self._recordings if (s := self._cache[p.stem].summary)]
        return converted, [error for group_errors in errors for error in group_errors]

    def write_cache(self) -> None:
        """Store the summaries, after `data_files` were moved into the dataset."""
        for stem in self.data_files:
            self._cache[stem].data_signature = self._get_data_signature(stem)
        write_text(get_cache_path(self._bids_root), _CACHE_ADAPTER.dump_json(self._cache).decode())

    def _get_data_signature(self, stem: str) -> list[int]:
        path = self._bids_root / f"{stem}{DATA_SUFFIX}"
        return get_file_signatures([path])[str(path)] if path.is_file() else []

    def _read_group(self, recordings: Sequence[PlannedRecording]) -> list[str]:
        """Read the outdated recordings of one source, and return their errors."""
        errors: list[str] = []
        shared_arguments: list[object] = []
        for planned in recordings:
            entry, signature = self._cache[planned.stem], self._get_data_signature(planned.stem)
            if entry.data_signature == signature and self._has_attachments(planned.stem):
                continue
            entry.summary = None
            try:
                if planned.shared and not shared_arguments:
                    shared_arguments.append(planned.shared())
                recording = planned.read(*shared_arguments)
            except EegdriveError as error:
                errors += str(error).splitlines()
                if shared_arguments:
                    continue
                break  # The source itself is unreadable.
            if recording:
                data_digest = self._stage_samples(planned, recording.raw)
                entry.summary = _summarize_recording(planned.name, recording, data_digest)
                entry.summary.headers |= self._stage_attachments(planned, recording)
            entry.data_signature = None if planned.stem in self.data_files else signature
        return errors

    def _has_attachments(self, stem: str) -> bool:
        """Return whether the dataset has a recording's compressed files, which are not cached."""
        summary = self._cache[stem].summary
        return all(
            hash_data_file(self._bids_root / f"{stem}_{suffix}") == digest
            for suffix, digest in (summary.headers if summary else {}).items()
            if suffix.endswith(COMPRESSED_SUFFIX)
        )

    def _stage_attachments(
        self, planned: PlannedRecording, recording: RatedRecording
    ) -> dict[str, str]:
        """Stage the compressed attachments, and return their digests and the others' texts."""
        texts = {}
        for suffix, content in recording.attachments.items():
            texts[suffix] = (
                content if isinstance(content, str) else hashlib.sha256(content).hexdigest()
            )
            if isinstance(content, bytes) and not self._dry_run:
                (self._bids_root / STAGING_DIRECTORY / f"{planned.name}_{suffix}").write_bytes(
                    content
                )
        return texts

    def _stage_samples(self, planned: PlannedRecording, raw: BaseRaw) -> str:
        """Stage a data file unless the dataset has an identical one, and return its SHA-256."""
        local_digest = hash_data_file(self._bids_root / f"{planned.stem}{DATA_SUFFIX}")
        self.local_digests[planned.stem] = local_digest
        if local_digest and local_digest == _encode_samples(raw, None):
            return local_digest
        path = self.data_files[planned.stem] = self._bids_root / STAGING_DIRECTORY / planned.name
        return _encode_samples(raw, None if self._dry_run else path)


def _fingerprint_source(planned: PlannedRecording) -> str:
    """Fingerprint a recording's largest source file. Headers can be equal across studies."""
    main_path = planned.sources[0]
    path = max(planned.sources, key=lambda p: (p.is_file(), p.stat().st_size))
    try:
        if not main_path.name.lower().endswith((".easy", ".easy.gz")):
            return fingerprint_file(path)
        # A .easy file may be compressed later, and its first rows hold samples and timestamps.
        with (gzip.open if main_path.suffix.lower() == ".gz" else open)(main_path, "rb") as stream:
            return hashlib.sha256(stream.read(_EASY_PREFIX_BYTES)).hexdigest()[:16]
    except gzip.BadGzipFile, EOFError, zlib.error:
        return fingerprint_file(path)  # The reader reports the corruption.
    except OSError as error:
        raise EegdriveError(f"Cannot read {error.filename or path} ({error.strerror}).") from error


def _encode_samples(raw: BaseRaw, path: Path | None) -> str:
    """Return the SHA-256 of the BrainVision data file, and write it to ``path`` unless None.

    `write_raw_bids` writes the same multiplexed float32, after copying the recording four times.
    """
    steps = np.where(_get_voltage_mask(raw), _STEPS_PER_VOLT, _STEPS_PER_UNIT)[:, None]
    digest = hashlib.sha256()
    with path.open("wb") if path else nullcontext() as stream:
        for start in range(0, raw.n_times, _CHUNK_SAMPLES):
            samples, _ = raw[:, start : start + _CHUNK_SAMPLES]
            chunk = np.empty(samples.shape[::-1], "<f4")
            np.multiply(samples, steps, out=chunk.T, casting="same_kind")
            digest.update(chunk.data)
            if stream:
                stream.write(chunk.data)
    return digest.hexdigest()


def _get_voltage_mask(raw: BaseRaw) -> tuple[bool, ...]:
    return tuple(channel["unit"] == FIFF.FIFF_UNIT_V for channel in raw.info["chs"])


def _summarize_recording(name: str, recording: RatedRecording, digest: str) -> RecordingSummary:
    raw, sfreq = recording.raw, recording.raw.info["sfreq"]

    def round_times(event: Annotation | RatedInterval) -> dict[str, Any]:
        start = round(event.onset * sfreq)
        stop = min(round((event.onset + event.duration) * sfreq), int(raw.n_times))
        return {"onset": start / sfreq, "duration": max(stop - start, 0) / sfreq}

    # BIDS requires equal names in the header and in channels.tsv, so both are escaped.
    channel_names = tuple(str(escape_text(channel)) for channel in raw.ch_names)
    voltage_mask = _get_voltage_mask(raw)
    files = _generate_headers(channel_names, tuple(raw.get_channel_types()), voltage_mask, sfreq)
    headers = {suffix: text.replace(_PLACEHOLDER_NAME, name) for suffix, text in files.items()}
    sidecar = json.loads(headers.pop("eeg.json"))
    sidecar["MISCChannelCount"] = sidecar.pop("MiscChannelCount", 0)
    counts = {key: value for key, value in sidecar.items() if key.endswith("ChannelCount")}
    rows: list[dict[str, Any]] = parse_tsv(headers["channels.tsv"])
    for row, channel, is_voltage in zip(rows, raw.ch_names, voltage_mask, strict=True):
        row["units"] = (
            "µV" if is_voltage else "m/s^2" if channel in ACCELEROMETER_CHANNELS else None
        )
        row["low_cutoff"], row["high_cutoff"] = get_filter_cutoffs(raw)
        if channel in raw.info["bads"]:
            row["status"] = "bad"
            row["status_description"] = "flat, railed or missing, or marked as bad in the source"
    return RecordingSummary(
        data_digest=digest,
        headers=headers | {"channels.tsv": format_tsv(rows)},
        sidecar={"SamplingFrequency": sfreq, "RecordingDuration": raw.n_times / sfreq} | counts,
        annotations=[event._replace(**round_times(event)) for event in list_annotations(raw)],
        intervals=[replace(interval, **round_times(interval)) for interval in recording.intervals],
        start_time=recording.start_time,
        offset=recording.offset,
        line_frequency=detect_line_frequency(raw),
        bad_channels=raw.info["bads"],
        channels_without_position=list_channels_without_position(raw),
        messages=list(recording.messages),
        events=list(map(dict, recording.events)),
        device=dict(recording.device),
    )


class _PlaceholderRaw(mne.io.RawArray):
    """Overrides the public ``times`` property, whose base version makes MNE import numba."""

    @property
    def times(self) -> NDArray[np.float64]:
        return np.arange(self.n_times) / self.info["sfreq"]


@lru_cache(maxsize=16)
def _generate_headers(
    names: tuple[str, ...], types: tuple[str, ...], voltage_mask: tuple[bool, ...], sfreq: float
) -> dict[str, str]:
    """Have mne-bids describe an empty recording, whose new Info has no personal data."""
    info = mne.create_info(list(names), sfreq, list(types))
    for channel, is_voltage in zip(info["chs"], voltage_mask, strict=True):
        channel["unit"] = FIFF.FIFF_UNIT_V if is_voltage else FIFF.FIFF_UNIT_NONE
    raw = _PlaceholderRaw(np.zeros((len(names), 2)), info)
    with tempfile.TemporaryDirectory() as directory:
        bids_path = BIDSPath("x", task="x", datatype="eeg", root=directory)
        write_raw_bids(raw, bids_path, format="BrainVision", allow_preload=True, readme=False)
        return {
            suffix: (bids_path.directory / f"{_PLACEHOLDER_NAME}_{suffix}").read_text("utf-8-sig")
            for suffix in ("eeg.vhdr", "eeg.vmrk", "eeg.json", "channels.tsv")
        }
