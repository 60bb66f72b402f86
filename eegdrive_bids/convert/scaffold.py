"""Draft study.toml and an empty ratings sheet from the files in a directory."""

import json
import os
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from string import Template
from typing import NamedTuple

import mne
import pandas as pd

from eegdrive_bids.bids.metadata import DRAFT_NAME
from eegdrive_bids.convert.columns import (
    PARTICIPANT_COLUMNS,
    PLACEHOLDER_PATTERN,
    TIME_COLUMNS,
    match_columns,
    suggest_columns,
)
from eegdrive_bids.convert.config import STUDY_FILE, StudyConfig
from eegdrive_bids.convert.discovery import (
    FIELDS,
    TEXT_SUFFIXES,
    Drive,
    drop_motion_files,
    find_drives,
    list_files,
    strip_format_suffix,
)
from eegdrive_bids.convert.patterns import CONDITION_TERMS, infer_patterns
from eegdrive_bids.convert.ratings import read_ratings
from eegdrive_bids.convert.sidecars import read_template
from eegdrive_bids.convert.spreadsheets import SHEET_SUFFIXES, read_headings, read_sheet
from eegdrive_bids.convert.study import index_subject_labels
from eegdrive_bids.core.errors import EegdriveError, format_names
from eegdrive_bids.core.files import write_text
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import OutputGuard
from eegdrive_bids.core.parallel import map_in_threads
from eegdrive_bids.core.scales import get_standard_scales
from eegdrive_bids.core.spreadsheets import is_missing, write_csv
from eegdrive_bids.readers.base import detect_line_frequency, list_channels_without_position
from eegdrive_bids.readers.registry import SUFFIXES, is_recording, read_recording

_INTERVAL_SECONDS = 120
_RATINGS_FILE = "ratings.csv"
#: LabRecorder renames an existing recording to this when it would overwrite it.
_BACKUP_PATTERN = re.compile(r"_old\d+$")
_EXAMPLE_COLUMNS = """\
# subject = "record_id"
# fatigue = "How tired are you?"
# arousal = "arousal_{minute}\""""


class _RecordingInfo(NamedTuple):
    """The defaults describe an unreadable file, with the duration of the paper's drives."""

    seconds: float = 600
    line_frequency: int | None = None
    channels_without_position: Sequence[str] = ()


def draft_study(directory: Path, jobs: int | None, overwrite: bool = False) -> Path:
    """Write study.toml, and a ratings sheet unless the directory has one with ratings."""
    guard = OutputGuard(directory, [STUDY_FILE], "init", overwrite=overwrite)
    can_write_sheet = not os.path.lexists(directory / _RATINGS_FILE)
    with suppress(EegdriveError):  # An unreadable or user-written sheet is not replaced.
        if not can_write_sheet and _is_blank_sheet(directory / _RATINGS_FILE):
            guard = OutputGuard(directory, [STUDY_FILE, _RATINGS_FILE], "init", overwrite=overwrite)
            can_write_sheet = True
    names = list_files(directory)
    recordings = _select_recordings(directory, names)
    if not recordings:
        raise EegdriveError(f"{directory} contains no recording ({', '.join(SUFFIXES)}).")
    drives: list[Drive] = []
    patterns = infer_patterns(recordings)
    suffix = recordings[0].removeprefix(strip_format_suffix(recordings[0]))
    config = StudyConfig(
        name=DRAFT_NAME, line_frequency=50, recordings=patterns or ["**/*_{subject}_*" + suffix]
    )
    if patterns:
        drives, errors = find_drives(directory, config)
    else:
        errors = [f"No subject label was detected in paths like {recordings[0]}. Edit recordings."]
    for error in errors:
        logger.warning("%s", error)

    paths = [drive.path for drive in drives] or [directory / recordings[0]]
    with mne.use_log_level("error"):  # The level is global, so it is set once for all threads.
        infos = map_in_threads(_read_info, paths, "Reading recordings", jobs)
    excluded = {*recordings, *[_RATINGS_FILE] * can_write_sheet}
    _add_sheets(config, directory, [name for name in names if name not in excluded], drives)
    if config.ratings and drives:
        _add_rating_interval(config, directory, drives)
    if config.ratings is None and can_write_sheet:
        with guard.write_file(_RATINGS_FILE) as path:
            write_csv(path, _build_blank_sheet(drives, infos))
    with guard.write_file(STUDY_FILE) as path:
        write_text(path, _format_config(config, infos))
    return directory / STUDY_FILE


def _select_recordings(directory: Path, names: list[str]) -> list[str]:
    """Return the preferred export of each recording, without backups and motion files."""
    known = [name for name in drop_motion_files(names) if is_recording(directory / name)]
    # Otherwise, numbered text files may be recordings that need [table].
    names = known or [n for n in names if n.lower().endswith(TEXT_SUFFIXES) and re.search(r"\d", n)]
    # SUFFIXES is in order of preference, so the preferred export of a recording is added last.
    exports = {
        strip_format_suffix(n): n for s in SUFFIXES[::-1] for n in names if n.lower().endswith(s)
    }
    backups = {s for s in exports if s != (kept := _BACKUP_PATTERN.sub("", s)) and kept in exports}
    return sorted(name for stem, name in exports.items() if stem not in backups)


def _is_blank_sheet(path: Path) -> bool:
    """Return whether a sheet contains only the drives and minutes of its prompts."""
    cells = (cell for row in read_sheet(path, ("subject", "minute")) for cell in row.cells.items())
    return all(column in (*FIELDS, "minute") or is_missing(text) for column, text in cells)


def _read_info(path: Path) -> _RecordingInfo:
    try:
        raw = read_recording(path)
    except EegdriveError as error:
        logger.warning("%s", error)
        return _RecordingInfo()
    seconds = raw.n_times / raw.info["sfreq"]
    return _RecordingInfo(seconds, detect_line_frequency(raw), list_channels_without_position(raw))


def _add_sheets(
    config: StudyConfig, directory: Path, names: list[str], drives: list[Drive]
) -> None:
    """Set ``ratings``, ``participants`` and ``columns`` from the headings of the files."""
    scales = set(get_standard_scales())
    labels = {f: {getattr(drive, f) for drive in drives} - {None} for f in CONDITION_TERMS}
    keys = ["subject", *TIME_COLUMNS, *(field for field in labels if labels[field])]
    columns = [*keys, *scales, *PARTICIPANT_COLUMNS]
    ratings: dict[str, dict[str, str]] = {}
    for name in filter(lambda name: name.lower().endswith(SHEET_SUFFIXES), names):
        with suppress(EegdriveError):
            for headings in read_headings(directory / name, columns):
                table = suggest_columns(headings, columns, labels)
                matched = {column.name for column in match_columns(headings, columns, {})}
                found = {*table, *matched, *PLACEHOLDER_PATTERN.findall("".join(table.values()))}
                if "subject" not in found:
                    continue
                if found & {*scales, "minute"}:
                    ratings.setdefault(
                        name, {k: v for k, v in table.items() if k not in PARTICIPANT_COLUMNS}
                    )
                if found & {*PARTICIPANT_COLUMNS} and config.participants is None:
                    config.participants = name
                    for key in table.keys() & {"subject", *PARTICIPANT_COLUMNS}:
                        config.columns[key] = [table[key]]
    if ratings:
        first = config.ratings = next(iter(ratings))
        for key, heading in ratings[first].items():
            config.columns[key] = [*dict.fromkeys([heading, *config.columns.get(key, [])])]
        # PsychoPy writes a file per subject, into a directory of their own.
        pattern = Path(first).with_name(f"*{Path(first).suffix}")
        siblings = [name for name in names if Path(name).full_match(pattern)]
        if len(siblings) > 1 and pattern.parent.name and all(n in ratings for n in siblings):
            config.ratings = pattern.as_posix()
        elif len(ratings) > 1:
            logger.warning("Of the sheets %s, only the first is drafted.", format_names([*ratings]))


def _add_rating_interval(config: StudyConfig, directory: Path, drives: list[Drive]) -> None:
    """Set ``rating_interval`` to the most common time between a drive's prompts."""
    try:
        sheet = read_ratings(directory, config, drives, index_subject_labels(drives, config))
    except EegdriveError as error:
        logger.warning("%s", error)
        return
    if sheet.errors:
        logger.warning("%s", sheet.errors[0])
    if "prompt" in config.columns or "{prompt}" in str(config.columns):
        logger.warning("The sheet numbers its prompts, so check rating_interval in study.toml.")
    steps = [
        round(b - a, 3) for times in sheet.prompts.values() for a, b in pairwise(sorted(times))
    ]
    if any(steps):
        config.rating_interval = statistics.mode(filter(None, steps))


def _build_blank_sheet(drives: list[Drive], infos: list[_RecordingInfo]) -> pd.DataFrame:
    columns = ["subject", *(c for c in CONDITION_TERMS if any(getattr(d, c) for d in drives))]
    columns += ["run"] * any(drive.run != 1 for drive in drives)
    rows = [
        [*(getattr(drive, column) for column in columns), prompt * _INTERVAL_SECONDS // 60]
        for drive, info in zip(drives, infos, strict=False)
        for prompt in range(1, max(int(info.seconds / _INTERVAL_SECONDS + 0.25), 1) + 1)
    ]
    sheet = pd.DataFrame(rows, columns=[*columns, "minute"])
    return sheet.assign(**dict.fromkeys(get_standard_scales(), ""))


def _format_value(value: str | list[str]) -> str:
    """Format TOML text, or a list of it. A list of one is written as its element."""
    return json.dumps(
        value[0] if isinstance(value, list) and len(value) == 1 else value, ensure_ascii=False
    )


def _format_config(config: StudyConfig, infos: list[_RecordingInfo]) -> str:
    if counts := Counter(info.line_frequency for info in infos if info.line_frequency):
        frequency_line = f"line_frequency = {counts.most_common(1)[0][0]}  # from the line noise"
    else:
        frequency_line = "# line_frequency = 60"
        logger.warning("No line noise was detected, so set line_frequency in study.toml.")
    channels = [*dict.fromkeys(name for info in infos for name in info.channels_without_position)]
    if channels:
        logger.warning("Under [channels], give the positions of: %s.", format_names(channels, 12))
    participants_line = f"participants = {_format_value(config.participants or 'participants.csv')}"
    columns = [f"{key} = {_format_value(value)}" for key, value in sorted(config.columns.items())]
    return Template(read_template(STUDY_FILE)).substitute(
        name=_format_value(config.name),
        line_frequency=frequency_line,
        recordings=_format_value(config.recordings),
        ratings=_format_value(config.ratings or _RATINGS_FILE),
        rating_interval=f"{config.rating_interval:g}",
        columns="\n".join(columns) or _EXAMPLE_COLUMNS,
        participants=participants_line if config.participants else f"# {participants_line}",
        channels="\n".join(
            f'# {name if name.isalnum() else _format_value(name)} = "Fpz"'
            for name in channels or ["EXT"]
        ),
    )
