"""seed-vig: eye closure during two hours of monotonous simulated driving (Zheng and Lu 2017)."""

import re
from bisect import bisect_right
from functools import partial
from pathlib import Path

from eegdrive_bids.bids.metadata import DRIVE_TASK, DatasetMetadata
from eegdrive_bids.catalog import seed
from eegdrive_bids.catalog.base import CatalogEntry, build_eeg_raw, find_files, report_unreadable
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.scales import Scale

_FILE_PATTERN = re.compile(r"Raw_Data/(?P<subject>\d+)_\d{8}_(?:noon|night)(?:_\d)?\.mat")
_LABEL_SECONDS = 8
#: The lowest eye closure of the classes tired and drowsy.
_THRESHOLDS = (0.35, 0.7)
_SCALES = {
    "fatigue": Scale(
        min=0,
        max=2,
        high_from=1,
        description="The class of perclos: tired from {}, and drowsy from {}.".format(*_THRESHOLDS),
        levels={0: "Awake", 1: "Tired", 2: "Drowsy"},
    ),
    "perclos": Scale(
        min=0,
        max=1,
        continuous=True,
        description="The fraction of time with closed eyes, measured by eye tracking.",
    ),
}


def _read_recording(path: Path, label_path: Path) -> RatedRecording:
    from scipy.io import loadmat

    with report_unreadable(label_path):
        perclos = loadmat(label_path)["perclos"].astype(float).ravel().tolist()
    if invalid := [value for value in perclos if not _SCALES["perclos"].contains(value)]:
        raise EegdriveError(f"{label_path} has a perclos of {invalid[0]}, not from 0 to 1.")
    with report_unreadable(path):
        eeg = loadmat(path, variable_names=["EEG"], simplify_cells=True)["EEG"]
        names, sfreq, shape = (
            list(map(str, eeg["chn"])),
            float(eeg["sample_rate"]),
            eeg["data"].shape,
        )
    if shape != (len(perclos) * _LABEL_SECONDS * sfreq, len(names)):
        raise EegdriveError(
            f"{path} has data of shape {shape}, {len(names)} channel names and a rate of {sfreq:g} "
            f"Hz, which does not match {len(perclos)} labels of {_LABEL_SECONDS} s in {label_path}."
        )
    intervals = [
        RatedInterval(
            index * _LABEL_SECONDS,
            _LABEL_SECONDS,
            {"fatigue": bisect_right(_THRESHOLDS, value), "perclos": value},
        )
        for index, value in enumerate(perclos)
    ]
    return RatedRecording(build_eeg_raw(eeg["data"].T, names, sfreq, path), intervals)


def _build_plan(source: Path) -> Plan:
    files = find_files(source, _FILE_PATTERN, "Raw_Data/1_20151124_noon_2.mat")
    recordings, errors = [], []
    for path, match in files.items():
        label_path = path.parent.with_name("perclos_labels") / path.name
        if not label_path.is_file():
            errors.append(f"{label_path} is missing. Copy it there from the SEED-VIG download.")
            continue
        # A subject's names start with different dates, so they are in the order of the sessions.
        session = [p for p, m in files.items() if m["subject"] == match["subject"]].index(path) + 1
        recordings.append(
            PlannedRecording(
                subject=f"{int(match['subject']):02}",
                session=str(session),
                task=DRIVE_TASK,
                sources=(path, label_path),
                read=partial(_read_recording, path, label_path),
                order=1,
                session_order=session,
            )
        )
    return Plan(
        name=ENTRY.title,
        line_frequency=50,
        recordings=recordings,
        metadata=DatasetMetadata(scales=_SCALES, window_seconds=_LABEL_SECONDS),
        authors=("Wei-Long Zheng", "Bao-Liang Lu"),
        description=f"Eye closure (PERCLOS) was measured for every {_LABEL_SECONDS} s of a drive.",
        errors=errors,
    )


ENTRY = CatalogEntry(
    name="seed-vig",
    title="SEED-VIG: vigilance during simulated driving",
    license=seed.SEED.license,
    citation="Zheng and Lu 2017, Journal of Neural Engineering 14, 026017",
    size="21 subjects, 23 drives of 2 hours, 17 channels",
    targets=tuple(_SCALES),
    access=seed.SEED.access,
    subject_count=21,
    build_plan=_build_plan,
)
