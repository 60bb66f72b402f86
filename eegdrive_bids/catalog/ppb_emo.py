"""ppb-emo: 30 s of simulated driving after each of seven induced emotions (Li et al. 2022).

Public loaders do not confirm the column names or the unit, so both are derived from the files.
"""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from eegdrive_bids.bids.metadata import DatasetMetadata
from eegdrive_bids.catalog.base import CatalogEntry, build_eeg_raw, find_files, report_unreadable
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.convert.spreadsheets import read_sheet
from eegdrive_bids.core.errors import EegdriveError, format_names
from eegdrive_bids.core.labels import normalize_heading
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.core.spreadsheets import is_missing, parse_number

if TYPE_CHECKING:
    from numpy import ndarray

_EMOTIONS = {
    **{"AD": "anger", "SAD": "sadness", "FD": "fear", "DD": "disgust"},
    **{"SD": "surprise", "HD": "happiness", "ND": "neutral"},
}
_FILE_PATTERN = re.compile(
    rf"PPB_Emo_dataset@EEG-30s-(?P<subject>P\d\d)-(?P<emotion>{'|'.join(_EMOTIONS)})\.csv"
)
_SHEET_PATTERN = re.compile(r"Emotion[_ ]label\.xlsx")
_KEY_COLUMN = normalize_heading("PPB_Emo_dataset@Physiological_data")
_SFREQ, _SECONDS, _CHANNEL_COUNT = 250, 30, 32
#: The typical RMS of EEG. At most one of the units nV, µV, mV and V gives such a value.
_MIN_MICROVOLTS, _MAX_MICROVOLTS = 2, 200
_MICROVOLTS_PER_UNIT = (1e-3, 1.0, 1e3, 1e6)
_SCALES = {
    name: Scale(min=1, max=9, high_from=5, description=f"Self-reported {name} of the drive")
    for name in ("valence", "arousal")
}


def _read_signals(path: Path) -> tuple[ndarray, list[str]]:
    """Return the unscaled EEG, shape (channels, samples), and the channel names."""
    import pandas as pd

    from eegdrive_bids.core.channels import has_positions, normalize_channel_name
    from eegdrive_bids.readers.base import check_file_size

    check_file_size(path, path.stat().st_size)
    with report_unreadable(path):
        table = pd.read_csv(path, index_col=False)
        # The columns NEBAND_<band>-sensor-<number> are derived from the EEG.
        columns = [name for name in table if not name.startswith("NEBAND")][-_CHANNEL_COUNT:]
        numbers, prefix = range(1, _CHANNEL_COUNT + 1), columns[0].removesuffix("1")
        is_numbered = columns == [f"{prefix}{number}" for number in numbers]
        is_named = has_positions(map(normalize_channel_name, columns))
        if len(columns) < _CHANNEL_COUNT or not (is_numbered or is_named):
            raise EegdriveError(
                f"{path} must end with {_CHANNEL_COUNT} EEG columns that are numbered from 1 or "
                f"named by position, but has {format_names(columns, _CHANNEL_COUNT)}."
            )
        if abs(len(table) - _SECONDS * _SFREQ) > _SFREQ:
            raise EegdriveError(f"{path} has {len(table)} rows, not {_SECONDS} s at {_SFREQ} Hz.")
        return table[columns].to_numpy(float).T, columns if is_named else [
            f"Ch{n}" for n in numbers
        ]


def _infer_unit(path: Path) -> float:
    """Return the microvolts per unit that give the file the amplitude of EEG."""
    import mne
    import numpy as np

    from eegdrive_bids.readers.base import estimate_amplitude

    values, names = _read_signals(path)
    info = mne.create_info(names, _SFREQ, "eeg")
    amplitude = (
        estimate_amplitude(mne.io.RawArray(np.nan_to_num(values), info, verbose="error")) or 0
    )
    for factor in _MICROVOLTS_PER_UNIT:
        if _MIN_MICROVOLTS <= amplitude * factor <= _MAX_MICROVOLTS:
            return factor
    raise EegdriveError(
        f"{path} has an amplitude of {amplitude:.3g}, which is not that of EEG in nV, µV, mV or V. "
        "The first file determines the unit; if it is only noisy, remove it."
    )


def _read_recording(path: Path, factor: float, ratings: dict[str, float | None]) -> RatedRecording:
    values, names = _read_signals(path)
    raw = build_eeg_raw(values * factor, names, _SFREQ, path)
    messages = [] if ratings else [f"{path} has no row in the sheet of labels."]
    return RatedRecording(raw, [RatedInterval(0, raw.n_times / _SFREQ, ratings)], messages=messages)


def _read_ratings(path: Path, errors: list[str]) -> dict[str, dict[str, float | None]]:
    """Return the ratings by the stem of the EEG file, and append each invalid row to ``errors``."""
    ratings: dict[str, dict[str, float | None]] = {}
    for row in read_sheet(path, (_KEY_COLUMN, *_SCALES)):
        if is_missing(key := row.cells[_KEY_COLUMN]):
            continue
        if key in ratings:
            errors.append(f"{row.location}: {key!r:.60} is listed twice. Remove one row.")
        ratings[key] = {name: parse_number(row.cells[name]) for name in _SCALES}
        for name, value in ratings[key].items():
            if not (is_missing(text := row.cells[name]) or _SCALES[name].contains(value or 0)):
                errors.append(f"{row.location}: {name} is {text!r:.60}. Give 1 to 9, or nothing.")
                ratings[key][name] = None
    return ratings


def _build_plan(source: Path) -> Plan:
    errors: list[str] = []
    files = find_files(source, _FILE_PATTERN, "PPB_Emo_dataset@EEG-30s-P02-AD.csv")
    sheet = next(iter(find_files(source, _SHEET_PATTERN, "Emotion_label.xlsx")))
    ratings, factor = _read_ratings(sheet, errors), _infer_unit(next(iter(files)))
    recordings = [
        PlannedRecording(
            subject=match["subject"],
            task=_EMOTIONS[match["emotion"].upper()],
            sources=(path,),
            read=partial(_read_recording, path, factor, ratings.get(path.stem, {})),
        )
        for path, match in files.items()
    ]
    return Plan(
        name=ENTRY.title,
        line_frequency=50,
        recordings=recordings,
        metadata=DatasetMetadata(scales=_SCALES),
        authors=("Li et al.",),
        doi="10.1038/s41597-022-01557-2",
        description=(
            f"Each recording is {_SECONDS} s of a drive. The source files state no unit; their "
            f"values were read as {factor:g} µV, the only unit that gives the amplitude of EEG."
        ),
        tasks={name: f"Drive after a clip of the class '{name}'." for name in _EMOTIONS.values()},
        errors=errors,
    )


ENTRY = CatalogEntry(
    name="ppb-emo",
    title="PPB-Emo: emotions in driving tasks",
    license="Unconfirmed: see the dataset's page",
    citation="Li et al. 2022, Scientific Data, doi:10.1038/s41597-022-01557-2",
    size="40 subjects, up to 7 recordings of 30 s, 32 channels",
    targets=tuple(_SCALES),
    access="Download and unpack the EEG and the labels from figshare's collection 5744171.",
    subject_count=40,
    build_plan=_build_plan,
)
