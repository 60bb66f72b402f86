"""The formats that MNE reads (EDF, BrainVision, EEGLAB, CNT, Curry, ...), with further checks."""

import re
import struct
import zlib
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING

import mne
import numpy as np

from eegdrive_bids.core.annotations import Annotation, is_boundary
from eegdrive_bids.core.channels import is_scalp_channel, normalize_channel_name
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger
from eegdrive_bids.readers.base import (
    ReadOptions,
    Signal,
    check_file_size,
    check_length,
    check_value_count,
    fill_gaps,
    get_volts_per_unit,
    measure_gzip_size,
    read_stim_channel,
    report_truncation,
    set_annotations,
)

if TYPE_CHECKING:
    from mne.io import BaseRaw

EDF_SUFFIXES = (".edf", ".bdf")
_EDF_ANNOTATION_LABELS = ("EDF Annotations", "BDF Annotations")
#: The EDF units that MNE converts. It takes any other for volts.
_MNE_EDF_UNITS = dict.fromkeys(["uV", "µV", "\x83\xcaV"], 1e-6) | {"mV": 1e-3}
_BRAINVISION_SAMPLE_BYTES = {"short": 2, "int": 4, "single": 4}
_BRAINVISION_ENTRY = re.compile(r"(?m)^(Data(?:File|Format|Points)|MarkerFile)=(.*?)\s*$")
_BRAINVISION_POSITION = re.compile(r"(?m)^Mk\d+=[^,]*,[^,]*,(\d+)")
#: Far more than any BrainVision header or marker file has.
_MAX_TEXT_CHARACTERS = 2**24
_BCI2000_MAGIC, _ANT_MAGIC = (b"BCI2000V", b"HeaderLen"), (b"RIFF", b"RF64")
#: The header, label and event files of Curry 7, and then of Curry 8 and later.
_CURRY_SUFFIXES = (".dap", ".rs3", ".cef", ".ceo", ".cdt.dpa", ".cdt.dpo", ".cdt.cef", ".cdt.ceo")
_MAT_HEADER_BYTES, _MAT_COMPRESSED_TYPE = 128, 15


class EdfFile:
    """An EDF or BDF file, with the header fields that MNE does not expose.

    ``units`` are by normalized channel name, and apply where the header states no unit.

    Attributes
    ----------
    raw : mne.io.Raw
        Not preloaded, and at the rate of the EEG. Its units and gaps are not yet corrected.
    omitted_channels : list of str
        The channels with a higher rate than the EEG, to which MNE would resample the EEG.
    max_sfreq : float
        The highest rate of any channel in Hz.
    """

    def __init__(self, path: Path, units: Mapping[str, str] | None = None) -> None:
        self.path = path
        with path.open("rb") as stream:
            header = stream.read(256)
            count = _parse_integer(header[252:])
            fields = stream.read(256 * count)

        def split_field(offset: int, width: int) -> list[bytes]:
            starts = range(offset * count, (offset + width) * count, width)
            return [fields[start : start + width].strip() for start in starts]

        labels = [label.decode("latin1") for label in split_field(0, 16)]
        lengths = np.array([_parse_integer(length) for length in split_field(216, 8)])
        is_signal = ~np.isin(labels, _EDF_ANNOTATION_LABELS)
        is_scalp = [is_scalp_channel(normalize_channel_name(label)) for label in labels]
        is_faster = is_signal & (lengths > max(lengths[is_scalp], default=np.inf))
        self.omitted_channels = [labels[index] for index in np.flatnonzero(is_faster)]
        # Latin-1 decodes any annotation, whereas one that is not UTF-8 would reject the file.
        self.raw = mne.io.read_raw(path, encoding="latin1", exclude=self.omitted_channels)
        is_read = is_signal & ~np.isin(labels, self.omitted_channels)
        self.max_sfreq = self.raw.info["sfreq"] * lengths[is_signal].max() / lengths[is_read].max()

        stated = [unit.decode("latin1") for unit in split_field(96, 8)]
        self._scales = [
            _get_edf_scales(stated[i], (units or {}).get(normalize_channel_name(labels[i]), ""))
            for i in np.flatnonzero(is_read)
        ]
        self._is_discontinuous = header[195:197] == b"+D"
        self._header_bytes = 256 * (count + 1)
        sizes = lengths * (3 if path.suffix.lower() == ".bdf" else 2)
        self._record_bytes, self._annotation_offset = sizes.sum(), sizes[: is_signal.argmin()].sum()
        self.record_count = int((path.stat().st_size - self._header_bytes) // self._record_bytes)
        self.expected_record_count = _parse_integer(header[236:244])

    def open_raw(self) -> BaseRaw:
        """Return the samples of `read_signal`, which are preloaded only if they need correction."""
        raw = self.raw
        if self._is_discontinuous or any(a not in (None, applied) for a, applied in self._scales):
            signal = self.read_signal()
            info = mne.create_info(signal.names, signal.sfreq, signal.types)
            raw = set_annotations(mne.io.RawArray(signal.data, info), signal.annotations, self.path)
        if self.path.suffix == ".bdf" and "Status" in raw.ch_names:
            events = read_stim_channel(raw.get_data("Status")[0], "Status", raw.info["sfreq"])
            for pause in events or ():
                if is_boundary(pause.description):
                    raw.annotations.append(*pause)
        return raw

    def read_signal(self) -> Signal:
        """Read the samples, apply the units that MNE takes for volts, and fill the gaps."""
        signal, scales = _read_signal(self.path, self.raw), []
        for index, (actual, applied) in enumerate(self._scales):
            if signal.types[index] == "stim":
                continue
            if actual is None:
                signal.types[index] = "misc"
                continue
            if actual != applied:
                signal.data[index] *= actual / applied
            scales.append(actual)
        signal.volts_per_unit = mode(scales or [1.0])
        if self._is_discontinuous:
            self._fill_gaps(signal)
        signal.annotations = [
            Annotation(onset, duration, description.encode("latin1").decode(errors="replace"))
            for onset, duration, description in signal.annotations
        ]
        return signal

    def _fill_gaps(self, signal: Signal) -> None:
        """Use the first annotation of each data record, which is the record's start time."""
        shape = (self.record_count, self._record_bytes)
        records = np.memmap(self.path, "u1", "r", self._header_bytes, shape)
        texts = map(bytes, records[:, self._annotation_offset :])
        starts = np.array([float(text.partition(b"\x14")[0]) for text in texts])
        offsets = np.arange(signal.data.shape[1] // len(starts)) / signal.sfreq
        signal.annotations = []
        fill_gaps(self.path, signal, (starts[:, None] + offsets).ravel(), jitter=0)
        # A Raw drops the annotations beyond its unfilled length, so they are read again.
        stored = mne.read_annotations(self.path, encoding="latin1")
        columns = (stored.onset, stored.duration, stored.description.tolist())
        signal.annotations += map(Annotation, *columns, strict=True)


def _parse_integer(field: bytes) -> int:
    return int(field.partition(b"\0")[0])


def _get_edf_scales(unit: str, default_unit: str) -> tuple[float | None, float]:
    """Return the volts per ``unit``, or None if it is not a voltage, and MNE's factor for it."""
    applied = _MNE_EDF_UNITS.get(unit, 1.0)
    if unit.strip(" \0") in ("", "n/a"):
        return get_volts_per_unit(default_unit) or applied, applied
    return get_volts_per_unit(unit.strip("\0")) or _MNE_EDF_UNITS.get(unit), applied


def read_edf(path: Path, options: ReadOptions) -> Signal:
    """Read an EDF or BDF file at the rate of its EEG."""
    edf = EdfFile(path)
    if edf.omitted_channels:
        names = ", ".join(edf.omitted_channels)
        logger.warning("%s: omitting channels that are faster than the EEG: %s.", path, names)
    if (expected := edf.expected_record_count) != -1:
        check_length(path, edf.record_count, expected, "data records", options.incomplete)
    return edf.read_signal()


def read_brainvision(path: Path, options: ReadOptions) -> Signal:
    """Read the BrainVision recording whose header is ``path``."""
    raw = open_brainvision(path, incomplete=options.incomplete)
    signal = _read_signal(path, raw)
    if reason := detect_brainvision_truncation(path, raw):
        report_truncation(path, reason, options.incomplete)
    signal.volts_per_unit = 1e-6
    return signal


def open_brainvision(path: Path, *, incomplete: bool) -> BaseRaw:
    """Open a BrainVision triplet that may be renamed. ``incomplete`` allows missing markers."""
    files = _locate_brainvision_files(path)
    for key, (named, actual) in files.items():
        is_other = named.exists() and not named.samefile(actual)
        is_shared = named.stem != path.stem and named.with_suffix(path.suffix).exists()
        if is_other or (is_shared and named == actual and named.exists()):
            raise EegdriveError(
                f"{path} has {key}={named.name}, which may be another recording's file: the files "
                "were renamed, but their header was not edited. Set DataFile and MarkerFile in "
                "the header to the files of this recording."
            )
        if not actual.is_file():
            message = f"{path} needs {named.name}, which is missing. Copy it next to the header."
            if key == "DataFile":
                raise EegdriveError(message)
            message += " It holds the triggers and pauses."
            if not incomplete:
                raise EegdriveError(
                    f'{message} To go without them, add incomplete = ["{path.name}"] to study.toml.'
                )
            logger.warning("%s", message)
        elif named != actual and key == "DataFile":
            logger.warning("%s was renamed: using %s for %s.", path, actual.name, named.name)
    # MNE would read the marker file in the locale's encoding, and not in its own code page.
    overrides: dict[str, object] = {"marker_fname": False}
    if "DataFile" in files:
        overrides["data_fname"] = str(files["DataFile"][1].absolute())
    raw = mne.io.read_raw_brainvision(path, overrides=overrides)
    if "MarkerFile" in files and (markers := files["MarkerFile"][1]).is_file():
        annotations = mne.read_annotations(markers, raw.info["sfreq"])
        raw.set_meas_date(annotations.orig_time).set_annotations(annotations)
    return raw


def _locate_brainvision_files(path: Path) -> dict[str, tuple[Path, Path]]:
    """Return, by header key, the named file and the one to use, which has the header's stem."""
    files = {}
    for key, name in _BRAINVISION_ENTRY.findall(_read_text(path)):
        if key.endswith("File") and name:
            named = path.parent / name.replace("$b", path.stem).replace("\\", "/")
            sibling = path.with_suffix(named.suffix)
            files[key] = named, sibling if sibling.exists(follow_symlinks=False) else named
    return files


def list_brainvision_files(path: Path) -> list[Path]:
    """List the data file and the marker file that are read with the header ``path``."""
    return [actual for _, actual in _locate_brainvision_files(path).values()]


def detect_brainvision_truncation(path: Path, raw: BaseRaw) -> str | None:
    """Return the evidence that the data file of the header ``path`` is truncated, or None."""
    entries = dict(_BRAINVISION_ENTRY.findall(_read_text(path)))
    frame_bytes = len(raw.ch_names) * _BRAINVISION_SAMPLE_BYTES[raw.orig_format]
    if entries.get("DataFormat") == "BINARY" and raw.filenames[0].stat().st_size % frame_bytes:
        return "its data file ends in the middle of a sample"
    if int(entries.get("DataPoints") or raw.n_times) != raw.n_times:
        return f"it holds {raw.n_times} samples, but its header says {entries['DataPoints']}"
    _, markers = _locate_brainvision_files(path).get("MarkerFile", (path, path.parent))
    positions = _BRAINVISION_POSITION.findall(_read_text(markers)) if markers.is_file() else []
    if (last_position := max(map(int, positions), default=0)) > raw.n_times + 1:
        return f"it holds {raw.n_times} samples, but has a marker at sample {last_position}"
    return None


def _read_text(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as stream:
        return stream.read(_MAX_TEXT_CHARACTERS)


def read_eeglab(path: Path, options: ReadOptions) -> Signal:
    """Read an EEGLAB .set file, whose values are in µV."""
    check_file_size(path, _measure_matlab_size(path))
    signal = _read_signal(path, open_eeglab(path))
    signal.volts_per_unit = 1e-6
    return signal


def open_eeglab(path: Path) -> BaseRaw:
    """Open a continuous EEGLAB .set file."""
    try:
        return mne.io.read_raw_eeglab(path)
    except TypeError as error:
        if "number of trials" not in str(error):
            raise
        raise EegdriveError(
            f"{path} holds epochs, whose times in the drive are lost. Save the continuous dataset "
            "from EEGLAB, before extracting epochs."
        ) from error


def read_cnt(path: Path, options: ReadOptions) -> Signal:
    """Read a .cnt file of Neuroscan or of ANT Neuro, which share only the suffix."""
    if not _read_magic(path).startswith(_ANT_MAGIC):
        return _read_signal(path, mne.io.read_raw_cnt(path))
    _require_package(path, "antio", "ANT Neuro")
    # MNE's reader also asks for the patient's birthday, which crashes antio if there is none.
    from antio import parser, read_cnt

    file = read_cnt(path)
    check_value_count(path, file.get_channel_count(), file.get_sample_count())
    (names, units, *_), sfreq = parser.read_info(file), float(file.get_sample_frequency())
    scales, start_time = list(map(get_volts_per_unit, units)), parser.read_meas_date(file)
    onsets, durations, descriptions, _, disconnections = parser.read_triggers(file)
    # The amplifier does not record while it measures impedances or is disconnected.
    texts = [re.sub(r"^(\d+)/.*", r"\1", text) for text in descriptions]
    annotations = [
        Annotation(onset / sfreq, duration / sfreq, "boundary" if text == "impedance" else text)
        for onset, duration, text in zip(onsets, durations, texts, strict=True)
    ]
    annotations += [Annotation(onset / sfreq, 0.0, "boundary") for onset in disconnections["start"]]
    return Signal(
        np.multiply(parser.read_data(file), [[scale or 1.0] for scale in scales], order="C"),
        names,
        ["eeg" if scale else "misc" for scale in scales],
        sfreq,
        annotations,
        start_time.timestamp() if start_time else None,
        volts_per_unit=1e-6,
    )


def read_curry(path: Path, options: ReadOptions) -> Signal:
    """Read a Curry .cdt or .dat file."""
    if _read_magic(path).startswith(_BCI2000_MAGIC):  # MNE's reader ignores the channels' gains.
        raise EegdriveError(
            f"{path} is a BCI2000 file, which is not supported. Convert it to BrainVision with "
            "BCI2000Export."
        )
    if not any(map(Path.is_file, list_curry_files(path))):
        raise EegdriveError(
            f"{path} has no Curry header (.dap, .cdt.dpa or .cdt.dpo) next to it. Copy that file, "
            "or, for BrainVision data, use the .vhdr file."
        )
    _require_package(path, "curryreader", "Curry")
    return _read_signal(path, mne.io.read_raw_curry(path))


def list_curry_files(path: Path) -> list[Path]:
    """List the header, label and event files that a Curry data file may have."""
    return [path.with_suffix(suffix) for suffix in _CURRY_SUFFIXES]


def is_dat_recording(path: Path) -> bool:
    """Return whether a .dat or .cdt file is a recording, and not another program's data."""
    has_header = path.suffix.lower() == ".cdt" or path.with_suffix(".dap").is_file()
    return has_header or _read_magic(path).startswith(_BCI2000_MAGIC)


def read_egi(path: Path, options: ReadOptions) -> Signal:
    """Read an EGI .mff directory, or a simple binary .raw file."""
    if path.suffix.lower() == ".mff":
        _require_package(path, "mffpy", "EGI")
    return _read_signal(path, mne.io.read_raw_egi(path))


def is_egi(path: Path) -> bool:
    """Return whether ``path`` is a .mff directory, or starts with a simple binary's version."""
    return path.is_dir() or 2 <= int.from_bytes(_read_magic(path)[:4]) <= 7


def _read_magic(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(16)


def _require_package(path: Path, package: str, vendor: str) -> None:
    if find_spec(package) is None:
        raise EegdriveError(
            f"{path} is in the format of {vendor}, which needs the package {package}. "
            'Run: pip install "eegdrive-bids[formats]"'
        )


def read_with_mne(path: Path, options: ReadOptions) -> Signal:
    """Read a file with `mne.io.read_raw`, after checking its decompressed size."""
    if path.suffix.lower() == ".gz":
        check_file_size(path, measure_gzip_size(path))
    elif path.suffix.lower() == ".mat":
        check_file_size(path, _measure_matlab_size(path))
    return _read_signal(path, mne.io.read_raw(path))


def _read_signal(path: Path, raw: BaseRaw) -> Signal:
    check_value_count(path, len(raw.ch_names), raw.n_times)
    return Signal.from_raw(raw)


def _measure_matlab_size(path: Path) -> int:
    """Return the decompressed size of a MATLAB 5 file from its tags, or 0 for another version."""
    size = 0
    with path.open("rb") as stream:
        is_version_5 = stream.read(_MAT_HEADER_BYTES).endswith(b"\1IM")
        while is_version_5 and len(tag := stream.read(8)) == 8:
            data_type, length = struct.unpack("<2I", tag)
            end = stream.tell() + length
            if data_type == _MAT_COMPRESSED_TYPE:  # Its content starts with the variable's tag.
                tag = zlib.decompressobj().decompress(stream.read(1024), 8)
            size += struct.unpack("<2I", tag)[1]
            stream.seek(end)
    return size
