"""The EEG recordings of a BIDS dataset: their inherited sidecars and the headers of their data.

Indexing does not use pybids, which takes about 28 times as long for 186 recordings with their
sidecars and tables (``benchmarks/speed/indexing.py``: best of three, no imports, no validation).
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from eegdrive_bids.bids.metadata import MEASURED_WINDOW, RATED_INTERVAL
from eegdrive_bids.bids.tsv import TsvTable, check_content_present, read_table, read_text
from eegdrive_bids.core.channels import infer_channel_types, normalize_channel_name
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger, silence_mne
from eegdrive_bids.core.spreadsheets import is_missing

if TYPE_CHECKING:
    from mne.io import BaseRaw

#: The file that opens a recording, in each of the four formats that BIDS allows for EEG.
_RECORDING_SUFFIXES = ("eeg.vhdr", "eeg.edf", "eeg.bdf", "eeg.set")
#: A sidecar may round the sampling rate by this fraction.
SFREQ_TOLERANCE = 1e-3


class DataHeader(NamedTuple):
    """The dimensions and channels of an EEG file, as `BidsRecording.open_raw` returns it.

    Attributes
    ----------
    eeg_channels
        The channels that are EEG according to the file and their names.
    omitted_channels, max_sfreq
        The channels of an EDF file that are faster than its EEG, and the file's highest rate.
    """

    sfreq: float
    sample_count: int
    channels: list[str]
    eeg_channels: list[str]
    omitted_channels: list[str]
    max_sfreq: float

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.sample_count / self.sfreq


@dataclass(frozen=True, eq=False)
class BidsRecording:
    """One EEG file. Its sidecars are read on first use.

    Attributes
    ----------
    name
        The file name without ``_eeg`` and the extension.
    scenario
        The session label, or "".
    scan
        The recording's row in ``scans.tsv``.
    inherited_files
        The files that apply to it, the most specific last, by suffix such as ``events.tsv``.
    """

    path: Path
    name: str
    subject: str
    scenario: str
    task: str
    run: int
    scan: dict[str, str]
    inherited_files: dict[str, list[Path]] = field(repr=False)

    @cached_property
    def sidecar(self) -> dict[str, Any]:
        """Every ``eeg.json`` that applies, merged."""
        contents = map(read_json, self.inherited_files.get("eeg.json", ()))
        return {key: value for content in contents for key, value in content.items()}

    @cached_property
    def channels(self) -> TsvTable:
        """The nearest ``channels.tsv``, or an empty table."""
        return self._read_nearest_table("channels.tsv", "name")

    @cached_property
    def events(self) -> TsvTable:
        """The nearest ``events.tsv`` without the events of unknown onset, or an empty table."""
        path, rows = self._read_nearest_table("events.tsv", "onset")
        timed = {line: row for line, row in rows.items() if not is_missing(row.get("onset", ""))}
        if len(timed) < len(rows):
            logger.warning("%s: ignoring %d events without an onset.", path, len(rows) - len(timed))
        return TsvTable(path, timed)

    @cached_property
    def rated_lines(self) -> list[int]:
        """The lines of `events` that are rated intervals."""
        rows = self.events.rows
        return [line for line, row in rows.items() if row.get("trial_type") == RATED_INTERVAL]

    @cached_property
    def measured_columns(self) -> set[str]:
        """The columns of `events` that have a value in a window of driving measures."""
        rows = self.events.rows.values()
        return {name for row in rows if row.get("trial_type") == MEASURED_WINDOW for name in row}

    def _read_nearest_table(self, suffix: str, required_column: str) -> TsvTable:
        paths = self.inherited_files.get(suffix)
        return read_table(paths[-1], required_column) if paths else TsvTable(self.path, {})

    def get_sidecar_number(self, key: str) -> float:
        """Return a positive number from the sidecar, or NaN if it has none."""
        text = self.sidecar.get(key, "nan")  # Its EegdriveError is a ValueError too.
        try:
            value = float(text)
        except TypeError, ValueError:
            return math.nan
        return value if 0 < value < math.inf else math.nan

    def list_channels(self, column: str, value: str) -> list[str]:
        """List the channels that have the lowercase ``value`` in a column of ``channels.tsv``."""
        rows = self.channels.rows.values()
        return [row.get("name", "") for row in rows if row.get(column, "").casefold() == value]

    @cached_property
    def channel_units(self) -> dict[str, str]:
        """The units in ``channels.tsv`` by normalized name, for an EDF header that has none."""
        rows = self.channels.rows.values() if self.path.suffix in (".edf", ".bdf") else ()
        return {normalize_channel_name(row.get("name", "")): row.get("units", "") for row in rows}

    def open_raw(self) -> tuple[BaseRaw, DataHeader]:
        """Open the EEG file with the units and rate that converting it would give.

        The Raw spells EEG channels as ``channels.tsv`` does, and ``header.channels`` as the file.
        """
        from eegdrive_bids.readers import mne_formats
        from eegdrive_bids.readers.base import check_value_count

        for suffix in (self.path.suffix, ".eeg", ".vmrk", ".fdt"):
            check_content_present(self.path.with_suffix(suffix))
        edf = None
        with silence_mne():
            if self.path.suffix == ".vhdr":
                raw = mne_formats.open_brainvision(self.path, incomplete=True)
            elif self.path.suffix == ".set":
                raw = mne_formats.open_eeglab(self.path)
            else:
                edf = mne_formats.EdfFile(self.path, self.channel_units)
                raw = edf.open_raw()
        names, sfreq = list(raw.ch_names), float(raw.info["sfreq"])
        check_value_count(self.path, len(names), raw.n_times, min_sample_count=0)
        types = infer_channel_types([*map(normalize_channel_name, names)], raw.get_channel_types())
        omitted, max_sfreq = (edf.omitted_channels, float(edf.max_sfreq)) if edf else ([], sfreq)
        spellings = self._match_channel_names(names)
        if renamed := {old: new for new, old in spellings.items() if old and old != new}:
            raw.rename_channels(renamed, verbose="error")
        eeg_names = [name for index, name in enumerate(raw.ch_names) if types[index] == "eeg"]
        return raw, DataHeader(sfreq, int(raw.n_times), names, eeg_names, omitted, max_sfreq)

    def _match_channel_names(self, names: list[str]) -> dict[str, str | None]:
        """Map each EEG channel of ``channels.tsv`` to its spelling among ``names``, or None."""
        listed = self.list_channels("type", "eeg")
        unlisted = {normalize_channel_name(n).casefold(): n for n in names if n not in listed}
        return {
            name: name
            if name in names
            else unlisted.pop(normalize_channel_name(name).casefold(), None)
            for name in listed
        }

    def find_conflicts(
        self, header: DataHeader, *, exact_duration: bool = True, strict: bool = False
    ) -> Iterator[str]:
        """Yield the ways in which the data contradicts its sidecars, as predicates of a sentence.

        Without ``exact_duration``, the sidecar may round the duration up to a second. ``strict``
        adds the conflicts that do not affect loading: longer data, and the order of channels.
        """
        sfreq = self.get_sidecar_number("SamplingFrequency")
        if all(
            abs(sfreq / rate - 1) > SFREQ_TOLERANCE for rate in (header.sfreq, header.max_sfreq)
        ):
            yield f"is sampled at {header.sfreq:g} Hz, but its sidecar says {sfreq:g} Hz"
        duration = self.get_sidecar_number("RecordingDuration")
        # Some writers measure to the start of the last sample, and some to its end.
        tolerance = 1.5 / header.sfreq if exact_duration else 1.0
        comparison = f"lasts {header.duration:g} s, but its sidecar says {duration:g} s"
        if duration - header.duration > tolerance:
            yield f"is truncated: it {comparison}"
        elif strict and header.duration - duration > tolerance:
            yield comparison
        spellings = self._match_channel_names([*header.channels, *header.omitted_channels])
        listed = [row.get("name", "") for row in self.channels.rows.values()]
        listed = [name for name in listed if name not in header.omitted_channels]
        if missing := [name for name, spelling in spellings.items() if spelling is None]:
            yield f"lacks {', '.join(missing)}, which {self.channels.path.name} lists"
        elif strict and listed and listed != header.channels:
            yield f"has other channels, or another order, than {self.channels.path.name} lists"


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EegdriveError(f"{path} is not valid JSON ({error}). Repair or restore it.") from error
    if not isinstance(content, dict):
        raise EegdriveError(f"{path} must hold a JSON object, in braces. Repair or restore it.")
    return content


class _BidsFile(NamedTuple):
    path: Path
    entities: dict[str, str]
    suffix: str  # With the extension, such as "events.tsv".


def _list_files(directory: Path) -> list[_BidsFile]:
    """List the files that are not hidden, the less specific first."""
    files = []
    for path in directory.iterdir() if directory.is_dir() else ():
        *pairs, suffix = path.name.split("_")
        if "." in suffix and not path.name.startswith("."):
            files.append(_BidsFile(path, dict(pair.partition("-")[::2] for pair in pairs), suffix))
    return sorted(files, key=lambda file: (len(file.entities), file.path.name))


class Layout:
    """The recordings in a dataset's ``sub-*`` directories, so no derivatives or source data.

    Attributes
    ----------
    recordings : list of BidsRecording
    missing_files : dict
        By subject, an EEG file that a ``scans.tsv`` lists but that does not exist.
    """

    def __init__(self, bids_root: Path) -> None:
        self._bids_root, self._list_files = bids_root, cache(_list_files)
        self.recordings: list[BidsRecording] = []
        self.missing_files: dict[str, Path] = {}
        for subject_directory in sorted(bids_root.glob("sub-*/")):
            for directory in (subject_directory, *sorted(subject_directory.glob("ses-*/"))):
                self._add_session(directory, subject_directory.name.removeprefix("sub-"))

    def _add_session(self, directory: Path, subject: str) -> None:
        scans = {
            row.get("filename", ""): row
            for file in self._list_files(directory)
            if file.suffix == "scans.tsv"
            for row in read_table(file.path, "filename").rows.values()
        }
        for file in self._list_files(directory / "eeg"):
            if file.suffix in _RECORDING_SUFFIXES:
                self._add_recording(file, subject, scans.pop(f"eeg/{file.path.name}", {}))
        for name in scans:
            if name.endswith(_RECORDING_SUFFIXES) and name.startswith("eeg/"):
                self.missing_files[subject] = directory / name

    def _add_recording(self, file: _BidsFile, subject: str, scan: dict[str, str]) -> None:
        path, entities, _ = file
        if not (run := entities.get("run", "1")).isdecimal() or entities.get("sub") != subject:
            raise EegdriveError(
                f"{path} is misnamed: it must start with sub-{subject}, like its directory, and "
                "a run must be a number."
            )
        inherited: dict[str, list[Path]] = {}
        for directory in reversed(path.parents[: len(path.parts) - len(self._bids_root.parts)]):
            for candidate in self._list_files(directory):
                if candidate.entities.items() <= entities.items():
                    inherited.setdefault(candidate.suffix, []).append(candidate.path)
        labels = (subject, entities.get("ses", ""), entities.get("task", ""), int(run))
        name = path.name.rpartition("_")[0]
        self.recordings.append(BidsRecording(path, name, *labels, scan, inherited))
