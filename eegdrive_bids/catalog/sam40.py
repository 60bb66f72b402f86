"""sam40: EEG while relaxing and in three stressful tasks, with ratings (Ghosh et al. 2022)."""

import re
from functools import partial
from pathlib import Path

from eegdrive_bids.bids.metadata import DatasetMetadata
from eegdrive_bids.catalog.base import CatalogEntry, build_eeg_raw, find_files, report_unreadable
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.scales import Scale

_FILE_PATTERN = re.compile(
    r"raw_data/(?P<task>Relax|Stroop|Mirror|Arithmetic)(?:_image)?"
    r"_sub_(?P<subject>\d+)_trial(?P<trial>[123])\.mat"
)
_TASKS = {
    "relax": "Relax.",
    "stroop": "The Stroop color-word test.",
    "mirror": "Recognize symmetric mirror images.",
    "arithmetic": "Solve arithmetic problems.",
}
#: The columns of scales.xls for each of the three trials.
_TASKS_BY_HEADING = {"Maths": "arithmetic", "Symmetry": "mirror", "Stroop": "stroop"}
_LOAD_BY_TASK = {"relax": 0, "arithmetic": 1}
_SFREQ, _SECONDS = 128, 25
_SCALES = {
    "cognitive_load": Scale(
        min=0,
        max=1,
        high_from=1,
        description="The experimental condition, not a self-report.",
        levels={0: "Relaxation", 1: "Arithmetic"},
    ),
    "stress": Scale(min=1, max=10, high_from=6, description="Self-reported stress in the task"),
}


def _read_recording(path: Path, names: list[str], labels: dict[str, int | None]) -> RatedRecording:
    from scipy.io import loadmat

    with report_unreadable(path):
        microvolts = loadmat(path, variable_names=["Data"])["Data"]
    if microvolts.shape != (len(names), _SECONDS * _SFREQ):
        raise EegdriveError(
            f"{path} has Data of shape {microvolts.shape}, not the {len(names)} channels of "
            f"Coordinates.locs by {_SECONDS * _SFREQ} samples. Unpack it again from the download."
        )
    raw = build_eeg_raw(microvolts, names, _SFREQ, path)
    return RatedRecording(raw, [RatedInterval(0, _SECONDS, labels)])


def _read_stress(path: Path) -> dict[tuple[int, str, int], int]:
    """Return the ratings by subject, task and trial."""
    import xlrd

    with report_unreadable(path):
        sheet = xlrd.open_workbook(path).sheet_by_index(0)
        _, header, *rows = map(sheet.row_values, range(sheet.nrows))
    if header[1:] != [*_TASKS_BY_HEADING] * 3:
        raise EegdriveError(
            f"{path}, row 2: got {header[1:]!s:.200}, not {', '.join(_TASKS_BY_HEADING)} for each "
            "of three trials. Copy it again from the download."
        )
    ratings, subjects = {}, set()
    for number, (subject, *values) in enumerate(rows, 3):
        if subject == "" and not any(values):
            continue
        is_valid = all(value in ("", *_SCALES["stress"].ratings) for value in values)
        if not is_valid or subject not in range(1, ENTRY.subject_count + 1) or subject in subjects:
            raise EegdriveError(
                f"{path}, row {number}: got {[subject, *values]!s:.200}. Give each subject's "
                "number once, followed by ratings from 1 to 10."
            )
        subjects.add(subject)
        for index, (heading, value) in enumerate(zip(header[1:], values, strict=True)):
            if value:
                ratings[int(subject), _TASKS_BY_HEADING[heading], index // 3 + 1] = int(value)
    return ratings


def _build_plan(source: Path) -> Plan:
    files = find_files(source, _FILE_PATTERN, "raw_data/Relax_sub_1_trial1.mat")
    directory = next(iter(files)).parents[1]
    with report_unreadable(locations := directory / "Coordinates.locs"):
        names = [line.split()[-1] for line in locations.read_text("utf-8").strip().splitlines()]
    stress, recordings = _read_stress(directory / "scales.xls"), []
    for path, match in files.items():
        subject, task, trial = key = (
            int(match["subject"]),
            match["task"].lower(),
            int(match["trial"]),
        )
        labels = {"cognitive_load": _LOAD_BY_TASK.get(task), "stress": stress.get(key)}
        recordings.append(
            PlannedRecording(
                subject=f"{subject:02}",
                task=task,
                run=trial,
                sources=(path,),
                read=partial(_read_recording, path, names, labels),
            )
        )
    return Plan(
        name=ENTRY.title,
        line_frequency=50,
        recordings=recordings,
        metadata=DatasetMetadata(scales=_SCALES),
        authors=("Ghosh et al.",),
        doi="10.6084/m9.figshare.14562090.v1",
        description=f"Each run is one trial of {_SECONDS} s. Relaxation has no stress rating.",
        tasks=_TASKS,
    )


ENTRY = CatalogEntry(
    name="sam40",
    title="SAM 40: EEG during induced stress",
    license="CC-BY-4.0 (unconfirmed: see the dataset's page)",
    citation="Ghosh et al. 2022, doi:10.6084/m9.figshare.14562090.v1",
    size="40 subjects, 12 recordings of 25 s, 32 channels",
    targets=tuple(_SCALES),
    access="Download and unpack it from https://doi.org/10.6084/m9.figshare.14562090.v1.",
    subject_count=40,
    build_plan=_build_plan,
)
