"""cl-drive: cognitive load at nine driving levels, with a Muse headband (Angkan et al. 2024)."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from eegdrive_bids.bids.metadata import BASELINE_TASK, DRIVE_TASK, DatasetMetadata
from eegdrive_bids.catalog.base import CatalogEntry, find_files
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.convert.spreadsheets import read_sheet
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import hash_json
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.core.spreadsheets import is_missing, parse_number

if TYPE_CHECKING:
    from mne.io import BaseRaw

_FILE_PATTERN = re.compile(
    r"EEG/(?P<subject>[a-z0-9]+)/eeg_(?P<condition>data|baseline)_level_(?P<level>\d)\.csv"
)
_CHANNELS = ["TP9", "AF7", "AF8", "TP10"]
_SFREQ = 256
#: The headband sends 12 samples at a time, so a lost packet is a step of 47 ms.
_MAX_JITTER_SECONDS = 0.03
_RATING_SECONDS = 10
_SCALE = Scale(min=1, max=9, high_from=5, description="Self-reported cognitive load")

#: Two published label files are identical. Their digest identifies one of them in a partial copy.
_PUBLISHED_DUPLICATES = dict.fromkeys(
    ("1323", "1716"), "598aa6bb7eed6d97926a3f4ba4c82c8117f1fe80a9427ab15afe1beef2b30817"
)
#: The ratings of a drive, by the time of their prompt in seconds.
type _Ratings = dict[float, int]


def _read_signal(path: Path) -> BaseRaw:
    import numpy as np
    import pandas as pd

    from eegdrive_bids.readers.base import (
        Signal,
        build_raw,
        check_file_size,
        check_value_count,
        fill_gaps,
    )
    from eegdrive_bids.readers.registry import prepare_raw

    check_file_size(path, path.stat().st_size)
    columns = ["Timestamp", *_CHANNELS]
    try:
        table = pd.read_csv(path, usecols=columns, dtype=float, index_col=False)
    except ValueError as error:
        raise EegdriveError(
            f"{path} is not a table of numbers, separated by commas, with the header "
            f"{','.join(columns)} ({error!s:.200}). Unpack it again from the download."
        ) from error
    table = table[np.isfinite(table["Timestamp"])]
    check_value_count(path, len(_CHANNELS), len(table))
    timestamps = table["Timestamp"].to_numpy()
    volts = np.ascontiguousarray(table[_CHANNELS].to_numpy().T * 1e-6)
    signal = Signal(volts, _CHANNELS, ["eeg"] * len(_CHANNELS), _SFREQ)
    fill_gaps(path, signal, timestamps, _MAX_JITTER_SECONDS)
    timestamp_seconds, sample_seconds = (
        timestamps[-1] - timestamps[0],
        signal.data.shape[1] / _SFREQ,
    )
    if abs(timestamp_seconds - sample_seconds) > _RATING_SECONDS / 2:
        raise EegdriveError(
            f"{path}: its timestamps span {timestamp_seconds:.0f} s, but its rows "
            f"{sample_seconds:.0f} s at {_SFREQ} Hz, so its ratings cannot be aligned. Unpack it "
            "again, or remove it."
        )
    return prepare_raw(build_raw(signal, path), path)


def _read_recording(path: Path, ratings: _Ratings) -> RatedRecording:
    raw = _read_signal(path)
    seconds = raw.n_times / _SFREQ
    intervals = [
        RatedInterval(end - _RATING_SECONDS, _RATING_SECONDS, {"cognitive_load": rating})
        for end, rating in sorted(ratings.items())
        if end - _RATING_SECONDS < seconds
    ]
    unmatched_count = len(ratings) - len(intervals)
    message = f"{path} ends after {seconds:.0f} s, so {unmatched_count} ratings have no EEG."
    return RatedRecording(raw, intervals, messages=[message] if unmatched_count else [])


def _read_labels(path: Path, errors: list[str]) -> dict[str, _Ratings]:
    """Return a subject's ratings by level, and append each invalid row to ``errors``."""
    if not path.is_file():
        errors.append(f"{path} is missing. Unpack the Labels directory beside the EEG directory.")
        return {}
    levels: dict[str, _Ratings] = {}
    seen_times = set()
    for row in read_sheet(path, ("time",)):
        time = parse_number(row.cells["time"])
        if time is None or time <= 0 or time % _RATING_SECONDS or time in seen_times:
            errors.append(
                f"{row.location}: time is {row.cells['time']!r:.60}. Give each of 10, 20, ... once."
            )
            continue
        seen_times.add(time)
        for column, text in row.cells.items():
            level = re.fullmatch(r"lvl_?(\d)", column)
            if level is None or is_missing(text):
                continue
            rating = parse_number(text)
            if rating is not None and _SCALE.contains(rating):
                levels.setdefault(level[1], {})[time] = int(rating)
            else:
                errors.append(f"{row.location}: {column} is {text!r:.60}. Give 1 to 9, or nothing.")
    if not levels:
        errors.append(f"{path} has no rating under lvl_1 to lvl_9. Unpack it again.")
    return levels


def _find_duplicate_labels(labels: dict[str, dict[str, _Ratings]]) -> dict[str, str]:
    """Return the reason for exclusion of each subject whose ratings another subject also has."""
    digests = {subject: hash_json(ratings) for subject, ratings in labels.items() if ratings}
    known_digests = _PUBLISHED_DUPLICATES | digests
    return {
        subject: f"has the same label file as subject {', '.join(others)}"
        for subject, digest in digests.items()
        if (others := [s for s in known_digests if known_digests[s] == digest and s != subject])
    }


def _build_plan(source: Path) -> Plan:
    errors: list[str] = []
    files = find_files(source, _FILE_PATTERN, "EEG/1030/eeg_data_level_1.csv")
    label_paths = {
        match["subject"]: path.parents[2] / "Labels" / f"{match['subject']}.csv"
        for path, match in files.items()
    }
    labels = {subject: _read_labels(path, errors) for subject, path in label_paths.items()}
    exclusions = _find_duplicate_labels(labels)
    for subject, reason in exclusions.items():
        logger.warning(
            "%s: subject %s %s. The ratings cannot be attributed, so the EEG is converted "
            "without them.",
            *(label_paths[subject], subject, reason),
        )
        labels[subject] = {}
    recordings = []
    for path, match in files.items():
        subject, level = match["subject"], match["level"]
        is_drive = match["condition"].lower() == "data"
        if is_drive and labels[subject] and level not in labels[subject]:
            logger.warning("%s has no rating for lvl_%s.", label_paths[subject], level)
        recordings.append(
            PlannedRecording(
                subject=subject,
                task=f"{DRIVE_TASK if is_drive else BASELINE_TASK}level{level}",
                sources=(path,),
                read=partial(
                    _read_recording, path, labels[subject].get(level, {}) if is_drive else {}
                ),
                order=2 * int(level) - (not is_drive),
            )
        )
    return Plan(
        name=ENTRY.title,
        line_frequency=60,
        recordings=recordings,
        metadata=DatasetMetadata(scales={"cognitive_load": _SCALE}, exclusions=exclusions),
        authors=("Angkan et al.",),
        doi="10.5683/SP3/JJ2YZZ",
        description=(
            "Simulated driving at nine levels of complexity, 3 minutes each, with a rating every "
            "10 s. The levels were driven in order, each after a baseline without ratings."
            + "".join(
                f" The ratings of subject {subject}, who {reason}, are excluded."
                for subject, reason in exclusions.items()
            )
        ),
        sidecar={"ManufacturersModelName": "Muse S"},
        errors=errors,
    )


ENTRY = CatalogEntry(
    name="cl-drive",
    title="CL-Drive: cognitive load while driving",
    license="CC-BY-NC-4.0 (unconfirmed: see the dataset's page)",
    citation="Angkan et al. 2024, doi:10.5683/SP3/JJ2YZZ",
    size="21 subjects, 9 drives of 3 minutes, 4 channels",
    targets=("cognitive_load",),
    access="Download and unpack it from https://doi.org/10.5683/SP3/JJ2YZZ.",
    subject_count=21,
    build_plan=_build_plan,
)
