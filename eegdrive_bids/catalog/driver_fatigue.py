"""driver-fatigue: five minutes of normal and of fatigued driving (Min, Wang and Hu 2017)."""

import re
import tempfile
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from eegdrive_bids.bids.metadata import DatasetMetadata
from eegdrive_bids.catalog.base import (
    CatalogEntry,
    RemoteFile,
    build_eeg_raw,
    find_files,
    report_unreadable,
)
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.scales import Scale

_DOI = "10.6084/m9.figshare.5202739.v1"
_FILE_PATTERN = re.compile(r"(?P<subject>\d\d?)(?:\.zip|/(?P<state>Normal|Fatigue) state\.cnt)")
_TASKS = {
    "normal": "The last 5 minutes of 20 minutes of simulated driving.",
    "fatigue": "The last 5 minutes of driving on until the subject reported fatigue.",
}
_SFREQ = 1000
#: The other ten channels are EOG, the references, and four that are flat.
_CHANNELS = """
    FP1 FP2 F7 F3 FZ F4 F8 FT7 FC3 FCZ FC4 FT8 T3 C3 CZ C4 T4 TP7 CP3 CPZ CP4 TP8 T5 P3 PZ P4 T6
    O1 OZ O2
""".split()  # noqa: SIM905
_FATIGUE = Scale(
    min=0,
    max=1,
    high_from=1,
    description="The state of the whole recording. The normal state always came first.",
    levels={0: "Normal", 1: "Fatigued"},
)


def _list_archives() -> list[RemoteFile]:
    from eegdrive_bids.catalog.hosts import list_doi_files

    files = list_doi_files(_DOI)
    subjects = {f"{number}.zip": f"{number:02}" for number in range(1, ENTRY.subject_count + 1)}
    if (names := {file.name for file in files}) != subjects.keys():
        raise EegdriveError(f"doi:{_DOI} has the files {sorted(names)}, not 1.zip to 12.zip.")
    return [replace(file, subject=subjects[file.name]) for file in files]


def _extract_recording(path: Path, task: str, directory: str) -> Path:
    from eegdrive_bids.readers.base import check_file_size

    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        matches = [name for name in names if Path(name).name.lower() == f"{task} state.cnt"]
        if len(matches) != 1:
            raise EegdriveError(
                f"{path} must hold one '{task.title()} state.cnt', but has {names}."
            )
        check_file_size(path, archive.getinfo(matches[0]).file_size)
        return Path(archive.extract(matches[0], directory))


def _read_recording(path: Path, task: str) -> RatedRecording:
    import mne

    with report_unreadable(path), tempfile.TemporaryDirectory() as directory:
        is_archive = path.suffix.lower() == ".zip"
        file = _extract_recording(path, task, directory) if is_archive else path
        # The header's sample count is wrong, so it cannot determine the sample format either.
        source = mne.io.read_raw_cnt(file, data_format="int32", recompute_n_samples=True)
        if source.info["sfreq"] != _SFREQ or not set(_CHANNELS) <= set(source.ch_names):
            raise EegdriveError(
                f"{path} has the channels {' '.join(source.ch_names)} at {source.info['sfreq']:g} "
                f"Hz, but this recipe needs {' '.join(_CHANNELS)} at {_SFREQ} Hz."
            )
        microvolts = source.get_data(_CHANNELS) * 1e6
    interval = RatedInterval(0, source.n_times / _SFREQ, {"fatigue": list(_TASKS).index(task)})
    return RatedRecording(build_eeg_raw(microvolts, _CHANNELS, _SFREQ, path), [interval])


def _build_plan(source: Path) -> Plan:
    # A subject's archive may be beside its unpacked files.
    paths = {
        (f"{int(match['subject']):02}", task.lower()): path
        for path, match in find_files(source, _FILE_PATTERN, "1/Normal state.cnt").items()
        for task in ([match["state"]] if match["state"] else _TASKS)
    }
    recordings = [
        PlannedRecording(
            subject=subject,
            task=task,
            sources=(path,),
            read=partial(_read_recording, path, task),
            order=list(_TASKS).index(task) + 1,
        )
        for (subject, task), path in paths.items()
    ]
    return Plan(
        name=ENTRY.title,
        line_frequency=50,
        recordings=recordings,
        metadata=DatasetMetadata(scales={"fatigue": _FATIGUE}, fixed_order=("fatigue",)),
        authors=("Jianliang Min", "Ping Wang", "Jianfeng Hu"),
        doi=_DOI,
        description=f"Only the {len(_CHANNELS)} scalp channels that have a signal are kept.",
        tasks=_TASKS,
    )


ENTRY = CatalogEntry(
    name="driver-fatigue",
    title="The original EEG data for driver fatigue detection",
    license="CC-BY-4.0",
    citation=f"Min, Wang and Hu 2017, doi:{_DOI}",
    size="12 subjects, 2 recordings of 5 minutes, 30 channels, 0.6 GB",
    targets=("fatigue",),
    access="Open: `eegdrive fetch driver-fatigue` downloads it.",
    subject_count=12,
    build_plan=_build_plan,
    list_remote_files=_list_archives,
)
