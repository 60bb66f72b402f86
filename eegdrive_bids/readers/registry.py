"""The readers by file suffix, and reading any supported recording into a uniform Raw."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mne
from mne.io.constants import FIFF

from eegdrive_bids.core.bad_data import is_plausible_amplitude
from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.logging import logger
from eegdrive_bids.readers import enobio, mne_formats, text, xdf
from eegdrive_bids.readers.base import (
    Reader,
    ReadOptions,
    Signal,
    TableLayout,
    build_raw,
    check_file_size,
    estimate_amplitude,
    get_volts_per_unit,
)

if TYPE_CHECKING:
    from mne.io import BaseRaw


def _load_plugin_readers() -> Iterator[Reader]:
    for entry_point in entry_points(group="eegdrive_bids.readers"):
        try:
            reader = entry_point.load()
            if not isinstance(reader, Reader):
                raise TypeError(f"expected a Reader, got {type(reader).__name__}")
        except Exception as error:  # A broken plug-in must not disable the other formats.
            logger.warning("Skipping the reader %s: %r", entry_point.value, error)
        else:
            yield reader


#: In order of preference, for a recorder that saves several formats.
_READERS = (
    Reader(
        (".easy", ".easy.gz"),
        enobio.read_easy,
        enobio.list_info_files,
        read_metadata=enobio.read_easy_metadata,
    ),
    Reader((".nedf",), enobio.read_nedf, read_metadata=enobio.read_nedf_metadata),
    Reader((".xdf",), xdf.read_xdf),
    Reader((".vhdr",), mne_formats.read_brainvision, mne_formats.list_brainvision_files),
    Reader((".bdf", ".edf"), mne_formats.read_edf),
    Reader((".set",), mne_formats.read_eeglab, lambda path: [path.with_suffix(".fdt")]),
    Reader((".fif", ".fif.gz", ".gdf"), mne_formats.read_with_mne),
    Reader((".cnt",), mne_formats.read_cnt, lambda path: [path.with_suffix(".evt")]),
    Reader(
        (".cdt", ".dat"),
        mne_formats.read_curry,
        mne_formats.list_curry_files,
        mne_formats.is_dat_recording,
    ),
    Reader(
        (".mff", ".raw"),
        mne_formats.read_egi,
        lambda path: sorted(path.glob("*")),
        mne_formats.is_egi,
    ),
    Reader(
        (".csv", ".tsv", ".txt"),
        text.read_text,
        matches=text.is_text_export,
        read_metadata=text.read_text_metadata,
    ),
    *_load_plugin_readers(),
)
_DEFAULT_READER = Reader((), mne_formats.read_with_mne)
#: The suffixes of recordings, in order of preference. `is_recording` also checks the content.
SUFFIXES = tuple(suffix for reader in _READERS for suffix in reader.suffixes)


def get_reader(path: Path) -> Reader:
    """Return the first reader with the suffix of ``path``, or else `mne.io.read_raw`'s."""
    name = path.name.lower()
    readers = [reader for reader in _READERS if name.endswith(reader.suffixes)]
    if len(readers) > 1:  # A plug-in may read other content with the same suffix.
        readers = [reader for reader in readers if reader.matches(path)] or readers
    return readers[0] if readers else _DEFAULT_READER


def is_recording(path: Path) -> bool:
    """Return whether ``path`` is a recording that needs no `TableLayout`. A sheet is not.

    An EGI recording is a directory.
    """
    reader = get_reader(path)
    return reader is not _DEFAULT_READER and reader.matches(path)


def read_device_metadata(path: Path) -> dict[str, Any]:
    """Return the BIDS sidecar keys that a recording states, never a serial number or address.

    They are among ``Manufacturer``, ``ManufacturersModelName``, ``SoftwareVersions`` and
    ``SoftwareFilters``. `readers.base.get_filter_cutoffs` gives the cutoffs for channels.tsv.
    """
    with _report_unreadable(path):
        return {key: value for key, value in get_reader(path).read_metadata(path).items() if value}


def list_recording_files(path: Path) -> tuple[Path, ...]:
    """List ``path`` and the existing headers, marker files and data files that are read with it.

    A recording that is a directory gives only its files.
    """
    companions = tuple(filter(Path.is_file, get_reader(path).list_companions(path)))
    return companions if path.is_dir() else (path, *companions)


def read_recording(
    path: PathLike,
    *,
    unit: str | None = None,
    channel_names: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    stream: str | None = None,
    incomplete: bool = False,
    channel_types: Mapping[str, str] | None = None,
    table: TableLayout | None = None,
) -> BaseRaw:
    """Read an Enobio, XDF or text file, a plug-in's format, or any format of `mne.io.read_raw`.

    Parameters
    ----------
    path
        The recording.
    unit
        ``nV``, ``uV``, ``mV`` or ``V``: the unit of the values in the file. It replaces the unit
        that the file states, unless only the stated unit gives a plausible amplitude.
    channel_names
        The EEG channels in column order, for a .easy file that has no .info file.
    rename
        New channel names, by old name.
    stream
        The name of the EEG stream, for an XDF file that has several.
    incomplete
        Read the existing samples of a truncated file instead of rejecting it.
    channel_types
        ``eeg``, ``eog``, ``ecg``, ``emg``, ``misc`` or ``stim``, by a channel's old or new name.
    table
        The columns of a .csv, .tsv or .txt file that is not a known program's export.

    Returns
    -------
    mne.io.Raw
        Preloaded, in volts, with normalized channel names. Only scalp electrodes have the type
        ``eeg``. Triggers are annotations with their code as description, gaps are filled and
        annotated ``BAD_``, and flat or saturated channels are in ``info["bads"]``.
    """
    path = Path(path)
    if not path.exists():
        raise EegdriveError(f"There is no recording at {path}.")
    with mne.use_log_level("error"):  # The lock of `silence_mne` would serialize reading threads.
        with _report_unreadable(path):
            for file in list_recording_files(path):
                check_file_size(file, file.stat().st_size)
            options = ReadOptions(channel_names, stream, incomplete, table)
            signal = get_reader(path).read(path, options)
        raw = build_raw(signal, path, rename, channel_types)
        volts_per_unit = signal.volts_per_unit if unit is None else get_volts_per_unit(unit)
        if volts_per_unit is None:
            raise build_name_error("unit", str(unit), ["nV", "uV", "mV", "V"])
        return _rescale_voltages(raw, path, volts_per_unit / signal.volts_per_unit)


def prepare_raw(raw: BaseRaw, source: object = "The recording") -> BaseRaw:
    """Process a Raw in volts as `read_recording` does a file. ``source`` names it in messages."""
    with mne.use_log_level("error"):
        return _rescale_voltages(build_raw(Signal.from_raw(raw), source), source, 1.0)


@contextmanager
def _report_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except EegdriveError:
        raise
    except Exception as error:  # These libraries raise any exception type for a corrupt file.
        raise EegdriveError(
            f"{path} cannot be read ({type(error).__name__}: {str(error)[:200]}). If the program "
            "that recorded it opens it, export it from there as EDF, BDF or BrainVision. If not, "
            "it is truncated or corrupt: copy it again."
        ) from error


def _rescale_voltages(raw: BaseRaw, source: object, factor: float) -> BaseRaw:
    """Apply ``factor`` if the result is plausible, and reject an implausible amplitude."""
    amplitude = estimate_amplitude(raw)
    if amplitude is None:
        return raw
    if factor != 1 and is_plausible_amplitude(amplitude * factor):
        picks = [ch["ch_name"] for ch in raw.info["chs"] if ch["unit"] == FIFF.FIFF_UNIT_V]
        raw.apply_function(lambda channel: channel * factor, picks=picks)
    elif not is_plausible_amplitude(amplitude):
        raise EegdriveError(
            f"{source}: its EEG would have an amplitude of {amplitude * factor * 1e6:.3g} µV, but "
            "scalp EEG has 2 to 200 µV, so the unit is missing or wrong. Give the unit of the "
            'values in the file: unit = "uV" (or "nV", "mV", "V") in study.toml.'
        )
    return raw
