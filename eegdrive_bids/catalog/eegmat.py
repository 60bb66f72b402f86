"""eegmat: EEG at rest and during mental arithmetic (Zyma et al. 2019)."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from eegdrive_bids.bids.metadata import DatasetMetadata
from eegdrive_bids.catalog.base import (
    CatalogEntry,
    build_condition_scale,
    find_files,
    read_file_list,
)
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.core.errors import EegdriveError

_FILE_PATTERN = re.compile(r"Subject(?P<subject>\d\d)_(?P<part>[12])\.edf")
_TASKS_BY_PART = {1: "rest", 2: "arithmetic"}
#: Each file ends with padding.
_PADDING_SECONDS = 2
#: PhysioNet's bucket, which is much faster than its web server.
_MIRROR_URL = "https://physionet-open.s3.amazonaws.com/eegmat/1.0.0"
_SCALES = {"cognitive_load": build_condition_scale("Mental arithmetic")}


def _read_recording(path: Path, load: int) -> RatedRecording:
    from eegdrive_bids.readers.registry import read_recording

    raw = read_recording(path)
    seconds = raw.n_times / raw.info["sfreq"] - _PADDING_SECONDS
    if seconds <= 0:
        raise EegdriveError(f"{path} is too short to be from eegmat. Download it again.")
    return RatedRecording(raw, [RatedInterval(0, seconds, {"cognitive_load": load})])


def _build_plan(source: Path) -> Plan:
    recordings = [
        PlannedRecording(
            subject=match["subject"],
            task=_TASKS_BY_PART[part],
            sources=(path,),
            read=partial(_read_recording, path, part - 1),
            order=part,
        )
        for path, match in find_files(source, _FILE_PATTERN, "Subject00_1.edf").items()
        for part in [int(match["part"])]
    ]
    return Plan(
        name=ENTRY.title,
        line_frequency=50,
        recordings=recordings,
        metadata=DatasetMetadata(scales=_SCALES, fixed_order=tuple(_SCALES)),
        authors=("Igor Zyma", "Sergii Tukaev", "Ivan Seleznov"),
        doi="10.13026/C2JQ1P",
        description=(
            "Each subject was recorded at rest, then while performing serial subtraction. "
            "The authors removed artifacts with ICA. The last 2 s of each recording are padding, "
            "and have no label."
        ),
        sidecar={
            "Manufacturer": "XAI-MEDICA",
            "ManufacturersModelName": "Neurocom EEG",
            "EEGReference": "linked ears",
            "EEGPlacementScheme": "10-20",
        },
        tasks={"rest": "Rest before the arithmetic.", "arithmetic": "Serial subtraction."},
    )


ENTRY = CatalogEntry(
    name="eegmat",
    title="EEG during mental arithmetic tasks",
    license="ODC-By-1.0",
    citation="Zyma et al. 2019, PhysioNet, doi:10.13026/C2JQ1P",
    size="36 subjects, 19 channels, 0.2 GB",
    targets=("cognitive_load",),
    access="Open: `eegdrive fetch eegmat` downloads it.",
    subject_count=36,
    build_plan=_build_plan,
    remote_files=[
        replace(file.relocate(_MIRROR_URL), mirrors=(file.url,))
        for file in read_file_list("eegmat", _FILE_PATTERN)
    ],
)
