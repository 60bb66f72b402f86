"""OpenNeuro's identifiers and EEG files, and the recipes of two of its driving datasets."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from eegdrive_bids.bids.metadata import DRIVE_TASK, DatasetMetadata
from eegdrive_bids.bids.tsv import read_table
from eegdrive_bids.catalog import reactions
from eegdrive_bids.catalog.base import (
    CatalogEntry,
    RemoteFile,
    build_eeg_raw,
    find_files,
    report_unreadable,
)
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.core.annotations import list_annotations, select_bad_annotations
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.scales import Scale

if TYPE_CHECKING:
    from mne.io import BaseRaw

IDENTIFIER = re.compile(r"ds\d{6}", re.IGNORECASE)
#: The files at the top level, of a subject, of a session, and in ``eeg/``, unless they are hidden.
_EEG_PATH = re.compile(
    r"(?:sub-(?P<subject>[A-Za-z0-9+]+)/(?:ses-(?P<session>[A-Za-z0-9+]+)/)?(?:eeg/)?)?[^/.][^/]*"
)
_SFREQ = 1024
#: At 8,192 Hz, this many channels of a drive take 0.5 GB.
_CHANNELS_PER_READ = 8

_AUTOMATION_PATTERN = re.compile(r"sub-(?P<subject>\d+)_ses-(?P<session>\w+)_task-Drive_eeg\.set")
#: From the dataset's README: manual, full or speed autonomy of good or bad quality, and practice.
_CONDITIONS = {"SCMM": 0, "SCFG": 1, "SCFB": 1, "SCSG": 1, "SCSB": 1, "SCPB": None}
_AUTOMATION = Scale(
    min=0,
    max=1,
    high_from=1,
    description="Whether a driving assistant was available. The driver could disengage it.",
    levels={0: "Manual", 1: "Automated"},
)

_CUEING_PATTERN = re.compile(
    r"sub-(?P<subject>\d+)_ses-(?P<session>\d+)_task-DriveRandomSound_run-(?P<run>\d+)_eeg\.set"
)
#: From the dataset's events.json. A tone precedes 1131 and 1141.
_EVENTS_BY_CODE = {
    **dict.fromkeys(["1111", "1131"], "drift_left"),
    **dict.fromkeys(["1121", "1141"], "drift_right"),
    "4311": "response_start",
    "4312": "response_end",
}


def list_eeg_files(identifier: str) -> list[RemoteFile]:
    """List the files that an OpenNeuro dataset's EEG needs, with their subjects and sessions."""
    from eegdrive_bids.catalog.hosts import list_openneuro_objects

    objects = list_openneuro_objects(identifier)
    files = [
        replace(file, subject=match["subject"], session=match["session"])
        for file in objects
        if (match := _EEG_PATH.fullmatch(file.name))
    ]
    recorded = {(file.subject, file.session) for file in files if "/eeg/" in file.name}
    if not recorded:
        reason = "has no EEG in sub-*/" if objects else "is not a public dataset"
        raise EegdriveError(f"{identifier} {reason} on OpenNeuro. Check the identifier.")
    recorded |= {(None, None), *((subject, None) for subject, _ in recorded)}
    return [file for file in files if (file.subject, file.session) in recorded]


def _read_scalp_eeg(path: Path) -> BaseRaw:
    """Read the scalp channels of an EEGLAB file, downsampled to `_SFREQ` if they are faster."""
    import mne
    import numpy as np
    from scipy.signal import resample_poly

    from eegdrive_bids.core.channels import is_scalp_channel, normalize_channel_name
    from eegdrive_bids.readers.base import check_value_count

    with report_unreadable(path):
        source = mne.io.read_raw_eeglab(path)
        names = [name for name in source.ch_names if is_scalp_channel(normalize_channel_name(name))]
        factor, remainder = divmod(source.info["sfreq"], _SFREQ)
        if remainder or not names:
            raise EegdriveError(
                f"{path} has {len(names)} scalp channels at {source.info['sfreq']:g} Hz, but this "
                f"recipe needs some at a multiple of {_SFREQ} Hz. Download it again."
            )
        check_value_count(path, len(names), source.n_times // factor)
        microvolts = np.empty((len(names), -(-source.n_times // int(factor))))
        for start in range(0, len(names), _CHANNELS_PER_READ):
            rows = slice(start, start + _CHANNELS_PER_READ)
            samples = source.get_data(names[rows])
            microvolts[rows] = resample_poly(samples, 1, int(factor), axis=1, padtype="edge") * 1e6
    bad_annotations = select_bad_annotations(list_annotations(source))
    del source
    raw = build_eeg_raw(microvolts, names, _SFREQ, path)
    for annotation in bad_annotations:
        raw.annotations.append(*annotation)
    return raw


def _list_sources(path: Path) -> tuple[Path, ...]:
    return (path, *filter(Path.is_file, [path.with_suffix(".fdt"), _get_events_path(path)]))


def _get_events_path(path: Path) -> Path:
    return path.with_name(path.name.replace("_eeg.set", "_events.tsv"))


def _read_condition(path: Path, condition: str) -> RatedRecording:
    if condition not in _CONDITIONS:
        raise EegdriveError(f"{path} is not in one of the sessions {', '.join(_CONDITIONS)}.")
    raw, value = _read_scalp_eeg(path), _CONDITIONS[condition]
    interval = RatedInterval(0, raw.n_times / _SFREQ, {"automation": value})
    return RatedRecording(raw, [] if value is None else [interval])


def _plan_automation(source: Path) -> Plan:
    files = find_files(source, _AUTOMATION_PATTERN, "sub-001_ses-SCMM_task-Drive_eeg.set")
    recordings = [
        PlannedRecording(
            subject=match["subject"],
            session=match["session"],
            task=DRIVE_TASK,
            sources=_list_sources(path),
            read=partial(_read_condition, path, match["session"]),
        )
        for path, match in files.items()
    ]
    return Plan(
        name=DS004657.title,
        line_frequency=60,
        recordings=recordings,
        metadata=DatasetMetadata(scales={"automation": _AUTOMATION}),
        authors=(
            *("Jason Metcalfe", "Amar Marathe", "Tony Johnson"),
            *("Stephen Gordon", "Jon Touryan", "Kevin King"),
        ),
        description=(
            "Each session is a condition: SCMM is manual, SCFG and SCFB have good and bad full "
            "autonomy, SCSG and SCSB have good and bad speed autonomy, and SCPB is practice. "
            f"Only the scalp channels are kept, at {_SFREQ} Hz."
        ),
        tasks={
            DRIVE_TASK: "Keep the lane and the distance to a lead vehicle, and avoid collisions."
        },
    )


def _read_perturbations(path: Path) -> RatedRecording:
    with report_unreadable(_get_events_path(path)):
        table = read_table(_get_events_path(path), "value")
    raw = _read_scalp_eeg(path)
    for line, row in table.rows.items():
        if name := _EVENTS_BY_CODE.get(row.get("value", "")):
            if not (onset := table.get_number(line, "onset")) >= 0:
                raise table.build_error(line, "onset", "Download the file again.")
            raw.annotations.append(onset, 0, name)
    return reactions.label_recording(raw, path, "1111, 1121, 1131 or 1141, then 4311")


def _plan_cueing(source: Path) -> Plan:
    example = "sub-01_ses-01_task-DriveRandomSound_run-1_eeg.set"
    recordings = [
        PlannedRecording(
            subject=match["subject"],
            session=match["session"],
            task=DRIVE_TASK,
            run=int(match["run"]),
            sources=_list_sources(path),
            read=partial(_read_perturbations, path),
        )
        for path, match in find_files(source, _CUEING_PATTERN, example).items()
    ]
    return reactions.build_plan(DS004105.title, recordings)


DS004657 = CatalogEntry(
    name="ds004657",
    title="Driving with Autonomous Aids",
    license="CC0-1.0",
    citation="Metcalfe et al., OpenNeuro ds004657",
    size="24 subjects, 119 drives, 64 channels, 46 GB",
    targets=("automation",),
    access="Open: `eegdrive fetch ds004657` downloads it.",
    subject_count=24,
    build_plan=_plan_automation,
    list_remote_files=partial(list_eeg_files, "ds004657"),
)
DS004105 = CatalogEntry(
    name="ds004105",
    title="BCIT Auditory Cueing",
    license="CC0-1.0",
    citation="BCIT Auditory Cueing, OpenNeuro ds004105",
    size="17 subjects, 34 drives, 64 channels, 22 GB",
    targets=tuple(reactions.SCALES),
    access="Open: `eegdrive fetch ds004105` downloads it.",
    subject_count=17,
    build_plan=_plan_cueing,
    list_remote_files=partial(list_eeg_files, "ds004105"),
)
