"""stew: EEG at rest and during multitasking, with workload ratings (Lim, Sourina and Wang 2018)."""

import re
from functools import partial
from pathlib import Path

from eegdrive_bids.bids.metadata import DatasetMetadata
from eegdrive_bids.catalog.base import (
    CatalogEntry,
    build_condition_scale,
    build_eeg_raw,
    find_files,
)
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.convert.spreadsheets import MAX_SHEET_BYTES
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.core.spreadsheets import is_missing, parse_number

_FILE_PATTERN = re.compile(r"sub(?P<subject>\d\d)_(?P<condition>lo|hi)\.txt")
#: The task of each file name suffix, in the order of recording and of the columns of ratings.txt.
_TASKS = {"lo": "rest", "hi": "multitasking"}
_CHANNELS = "AF3 F7 F3 FC5 T7 P7 O1 O2 P8 T8 FC6 F4 F8 AF4".split()  # noqa: SIM905
_SFREQ = 128
_UNRATED_SUBJECTS = {5, 24, 42}
_SCALES = {
    "cognitive_load": build_condition_scale("Multitasking"),
    "workload_rating": Scale(
        min=1, max=9, high_from=5, description="Self-reported mental workload of the recording"
    ),
}


def _read_recording(path: Path, ratings: dict[str, int | None]) -> RatedRecording:
    import numpy as np

    from eegdrive_bids.readers.base import check_file_size

    check_file_size(path, path.stat().st_size)
    try:
        microvolts = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
        if microvolts.shape[1] != len(_CHANNELS):
            raise ValueError(f"it has {microvolts.shape[1]} columns")
    except ValueError as error:
        raise EegdriveError(
            f"{path} must hold {len(_CHANNELS)} columns of numbers, separated by spaces "
            f"({error!s:.200}). Unpack it again from the download."
        ) from error
    raw = build_eeg_raw(microvolts.T, _CHANNELS, _SFREQ, path)
    return RatedRecording(raw, [RatedInterval(0, len(microvolts) / _SFREQ, ratings)])


def _read_ratings(path: Path) -> dict[int, list[int | None]]:
    """Return the ratings at rest and in multitasking by subject number. The file has no header."""
    if not path.is_file() or path.stat().st_size > MAX_SHEET_BYTES:
        raise EegdriveError(f"{path} is missing or over 20 MiB. Copy it from the STEW download.")
    ratings: dict[int, list[int | None]] = {}
    for line_number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        cells = re.split(r" *[,;\t] *| +", line.replace('"', "").strip(" "))
        if not any(cells[3:]):  # Trailing separators.
            del cells[3:]
        if not any(cells):
            continue
        subject, *values = map(parse_number, cells)
        is_valid = len(values) == len(_TASKS) and all(
            value in range(1, 10) or is_missing(cell)
            for value, cell in zip(values, cells[1:], strict=True)
        )
        if not is_valid or subject is None or subject % 1 or subject in ratings:
            raise EegdriveError(
                f"{path}, line {line_number}: got {line!r:.60}. Give each subject's number once, "
                "followed by the ratings at rest and in the task, from 1 to 9."
            )
        ratings[int(subject)] = [None if value is None else int(value) for value in values]
    if not ratings:
        raise EegdriveError(f"{path} is empty. Copy it again from the STEW download.")
    return ratings


def _build_plan(source: Path) -> Plan:
    files = find_files(source, _FILE_PATTERN, "sub01_lo.txt")
    ratings_path = next(source.rglob("ratings.txt", case_sensitive=False), source / "ratings.txt")
    ratings = _read_ratings(ratings_path)
    subjects = {int(match["subject"]) for match in files.values()}
    if missing := sorted(subjects - ratings.keys() - _UNRATED_SUBJECTS):
        logger.warning("%s has no row for the subjects %s.", ratings_path, missing)
    recordings = []
    for path, match in files.items():
        condition = match["condition"].lower()
        load = list(_TASKS).index(condition)
        rating = ratings.get(int(match["subject"]), [None, None])[load]
        labels = {"cognitive_load": load, "workload_rating": rating}
        recordings.append(
            PlannedRecording(
                subject=match["subject"],
                task=_TASKS[condition],
                sources=(path,),
                read=partial(_read_recording, path, labels),
                order=load + 1,
            )
        )
    return Plan(
        name=ENTRY.title,
        line_frequency=50,
        recordings=recordings,
        metadata=DatasetMetadata(scales=_SCALES, fixed_order=("cognitive_load",)),
        authors=("Wei Lun Lim", "Olga Sourina", "Lipo Wang"),
        doi="10.21227/44r8-ya50",
        description=(
            "Each subject was recorded for 150 s at rest, then for 150 s in the SIMKAP "
            "multitasking test, and rated the workload of each. Subjects 5, 24 and 42 have no "
            "ratings."
        ),
        sidecar={"Manufacturer": "Emotiv", "ManufacturersModelName": "EPOC"},
        tasks={"rest": "Rest before the test.", "multitasking": "The SIMKAP multitasking test."},
    )


ENTRY = CatalogEntry(
    name="stew",
    title="STEW: simultaneous task EEG workload",
    license="CC-BY-4.0 (unconfirmed: see the dataset's page)",
    citation="Lim, Sourina and Wang 2018, IEEE DataPort, doi:10.21227/44r8-ya50",
    size="48 subjects, 2 recordings of 150 s, 14 channels",
    targets=tuple(_SCALES),
    access="Download and unpack it from https://doi.org/10.21227/44r8-ya50.",
    subject_count=48,
    build_plan=_build_plan,
)
