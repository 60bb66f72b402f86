"""sadt: a sustained-attention driving task, labeled by reaction time (Cao et al. 2019)."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from eegdrive_bids.bids.metadata import DRIVE_TASK
from eegdrive_bids.catalog import reactions
from eegdrive_bids.catalog.base import CatalogEntry, RemoteFile, find_files, read_file_list
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedRecording
from eegdrive_bids.core.logging import logger

_FILE_PATTERN = re.compile(r"s(?P<subject>\d\d)_\d{6}(?:_\d)?[mn]\.set")
_EVENTS_BY_TRIGGER = dict(zip(("251", "252", "253", "254"), reactions.EVENT_NAMES, strict=True))
#: The only drive of subject 04 has the size and all 1,083 events of s05_051120m.set.
_DUPLICATE_NAME = "s04_051130m.set"
#: For a dataset that was converted with that drive, which a later conversion retains.
_EXCLUSIONS = {"04": "has a copy of a drive of subject 05"}


def _list_files() -> list[RemoteFile]:
    """Number the sessions over the whole dataset, so that a partial copy has the same numbers."""
    files = read_file_list("sadt", _FILE_PATTERN)
    return [
        replace(
            file, session=str(sum(f.subject == file.subject and f.name <= file.name for f in files))
        )
        for file in files
    ]


def _read_recording(path: Path) -> RatedRecording:
    from eegdrive_bids.readers.registry import read_recording

    raw = read_recording(path)
    triggers = _EVENTS_BY_TRIGGER.keys() & set(raw.annotations.description)
    raw.annotations.rename({trigger: _EVENTS_BY_TRIGGER[trigger] for trigger in triggers})
    return reactions.label_recording(raw, path, "251 or 252, then 253")


def _build_plan(source: Path) -> Plan:
    sessions = {file.name: str(file.session) for file in ENTRY.remote_files}
    recordings, errors = [], []
    for path, match in find_files(source, _FILE_PATTERN, min(sessions)).items():
        if (name := path.name.lower()) == _DUPLICATE_NAME:
            logger.warning("Skipping %s, which is a copy of a drive of subject 05.", path)
        elif name not in sessions:
            errors.append(f"{path} is not a recording of sadt. Move it out of {source}.")
        else:
            recordings.append(
                PlannedRecording(
                    subject=match["subject"],
                    session=sessions[name],
                    task=DRIVE_TASK,
                    sources=(path, *filter(Path.is_file, [path.with_suffix(".fdt")])),
                    read=partial(_read_recording, path),
                    order=1,
                    session_order=int(sessions[name]),
                )
            )
    plan = reactions.build_plan(ENTRY.title, recordings)
    return replace(
        plan,
        metadata=plan.metadata.model_copy(update={"exclusions": _EXCLUSIONS}),
        authors=("Z. Cao", "C.-H. Chuang", "J.-K. King", "C.-T. Lin"),
        doi="10.1038/s41597-019-0027-4",
        errors=errors,
    )


ENTRY = CatalogEntry(
    name="sadt",
    title="Multi-channel EEG recordings during a sustained-attention driving task",
    license="CC-BY-4.0",
    citation="Cao et al. 2019, Scientific Data, doi:10.1038/s41597-019-0027-4",
    size="26 subjects, 61 drives, 30 channels, 19.3 GB",
    targets=tuple(reactions.SCALES),
    access="Open: `eegdrive fetch sadt` downloads it.",
    subject_count=26,
    build_plan=_build_plan,
    remote_files=_list_files(),
)
