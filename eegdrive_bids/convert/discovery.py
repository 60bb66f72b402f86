"""Find a study's recordings, and derive the labels of their drives from their paths."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from eegdrive_bids.bids.metadata import BASELINE_TASK, DRIVE_TASK, METADATA_FILE
from eegdrive_bids.convert.config import StudyConfig
from eegdrive_bids.convert.plan import format_recording_name
from eegdrive_bids.core.errors import EegdriveError, build_name_error, format_names
from eegdrive_bids.core.labels import make_bids_label, normalize_label, split_subject_label
from eegdrive_bids.core.logging import logger
from eegdrive_bids.readers.registry import SUFFIXES, is_recording

FIELDS = ("subject", "scenario", "complexity", "run")
_CONDITION_FIELDS = ("scenario", "complexity")
_TOKEN_PATTERN = re.compile(r"(\*\*/|\*+|\?|\{\w*\})")
_WILDCARDS = {"**/": "(?:[^/]+/)*", "?": "[^/]"}
MAX_ASTERISKS = 6
#: Recordings share these suffixes with sheets and logs.
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
#: Words that number subjects or conditions, and are not personal names.
_GENERIC_WORD_PATTERN = re.compile(
    r"(?:sub|subj|sbj|subject|par|part|participant|person|proband|volunteer|patient|pat|user|"
    r"driver|pilot|ctrl|ctl|control|healthy|group|grp|case|test|exp|study|sim|eeg|young|old|"
    r"ses|sess|session|day|week|visit|run|trial|block|phase|stage|level|lvl|task|cond|"
    r"condition|scenario|scene|drive|lap|route|road|track|speed|kmh|mph|load|back|nback|min|"
    r"pre|post|rest|base|baseline|practice|low|medium|high|easy|hard|active|manual|auto|sae|"
    r"autonomous|city|urban|rural|highway|traffic|night)*[a-z]{0,2}"
)
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|"
    r"sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
#: Matches a date such as ``910412``, ``15.7.23`` or ``15Jul``.
DATE_PATTERN = re.compile(
    rf"\d{{6}}|\d+[-. ]\d+[-. ]\d+|(?:19|20)\d\d[-. ]\d|\d[-. ](?:19|20)\d\d"
    rf"|\d(?:st|nd|rd|th)?[-. ]?{_MONTH}(?![a-z])|(?<![a-z]){_MONTH}[-. ]?\d",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Drive:
    """One run of one drive, and the file that contains it, or the first of several candidates.

    With ``is_baseline``, it is an unrated rest recording instead.
    """

    path: Path
    subject: str
    scenario: str | None
    complexity: str | None
    run: int
    is_baseline: bool = False
    is_ambiguous: bool = False

    @property
    def task(self) -> str:
        """The BIDS task label."""
        if self.is_baseline:  # Runs of one task share an order, but each rest needs its own.
            return BASELINE_TASK + (self.complexity or "") + f"run{self.run}" * (self.run != 1)
        return DRIVE_TASK + (self.complexity or "")

    @property
    def name(self) -> str:
        """The recording's name in the dataset."""
        return format_recording_name(self.subject, self.scenario, self.task, self.run)


def list_files(directory: Path) -> list[str]:
    """List the files under ``directory`` as relative POSIX paths, except hidden and BIDS files."""

    def raise_unreadable(error: OSError) -> None:
        raise EegdriveError(
            f"Cannot read {error.filename} ({error.strerror}), so recordings may be missing. Mount "
            "its disk, correct its permissions or link, or move it out of the study."
        ) from error

    paths, visited = [], set()
    for root, subdirectories, names in os.walk(directory, True, raise_unreadable, followlinks=True):
        parent = Path(root)
        if parent.resolve() in visited or (parent / METADATA_FILE).exists():
            subdirectories.clear()
            continue
        visited.add(parent.resolve())
        subdirectories[:] = sorted(n for n in subdirectories if n[0] != "." and n != "lost+found")
        names += [name for name in subdirectories if name.lower().endswith(".mff")]  # EGI
        subdirectories[:] = [name for name in subdirectories if name not in names]
        paths += [parent / name for name in names if not name.startswith((".", "~$"))]
    try:
        for path in paths:
            path.stat()  # Fails for a dangling link.
    except OSError as error:
        raise_unreadable(error)
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def strip_format_suffix(name: str) -> str:
    """Strip the suffix of a recording's format, so that its exports compare equal."""
    return next((name[: -len(s)] for s in SUFFIXES if name.lower().endswith(s)), name)


def drop_motion_files(names: list[str]) -> list[str]:
    """Drop each NAME.md.edf beside a NAME.edf, in which EmotivPRO exports the motion sensors."""
    motion_files = {
        re.sub(r"(?i)(\.[eb]df)$", r".md\1", n) for n in names if n[-2:] in ("df", "DF")
    }
    return [name for name in names if not (name in motion_files and ".md." in name)]


def find_drives(directory: Path, config: StudyConfig) -> tuple[list[Drive], list[str]]:
    """Return the study's drives and rest recordings, and the errors in their paths."""
    matches = _match_recordings(directory, config)
    labels, errors = _assign_subject_labels({m["subject"] for m in matches.values()}, config)
    conditions = {m[key] for m in matches.values() for key in _CONDITION_FIELDS if key in m}
    errors += check_label_privacy(conditions, config.conditions, is_subject=False)
    drives_by_name = defaultdict(list)
    for name, fields in matches.items():
        path = directory / name
        scenario, complexity = (
            _make_condition_label(fields[key], path, config) if key in fields else None
            for key in _CONDITION_FIELDS
        )
        subject, run = labels[fields["subject"]], int(fields.get("run", 1))
        drive = Drive(path, subject, scenario, complexity, run, BASELINE_TASK in fields)
        drives_by_name[drive.name].append(drive)
    drives = [replace(g[0], is_ambiguous=len(g) > 1) for g in drives_by_name.values()]
    if groups := {name: group for name, group in drives_by_name.items() if len(group) > 1}:
        first, *others = groups
        paths = [drive.path.relative_to(directory).as_posix() for drive in groups[first]]
        errors.append(
            f"{format_names(paths, 2)} are the same drive, {first}."
            + f" Files also collide in {format_names(others, 2)}." * bool(others)
            + " In recordings, put {subject}, {scenario}, {complexity} or, for a restart, {run} "
            "where their paths differ, or move the surplus files away."
        )
    if markers := config.drive_markers:
        complexities = [_make_condition_label(name, "[drive_markers]", config) for name in markers]
        drives = [drive for drive in drives if drive.is_baseline] + [
            replace(d, complexity=name)
            for d in drives
            if not d.is_baseline
            for name in complexities
        ]
    drives.sort(key=lambda d: (d.subject, d.scenario or "", d.complexity or "", d.run))
    return drives, errors


def _match_recordings(directory: Path, config: StudyConfig) -> dict[str, dict[str, str]]:
    """Return the fields of each file that matches a pattern, by relative path.

    ``baselines`` has priority over ``recordings``, and its matches have the key `BASELINE_TASK`.
    """
    patterns = sorted(map(compile_pattern, config.recordings), key=lambda p: -p.groups)
    if len({frozenset(pattern.groupindex) - {"run"} for pattern in patterns}) > 1:
        raise EegdriveError("The patterns in recordings must have the same fields, except {run}.")
    if config.drive_markers and "complexity" in patterns[0].groupindex:
        raise EegdriveError("Use [drive_markers] or {complexity} in recordings, not both.")
    baselines = [compile_pattern(pattern, "baselines") for pattern in config.baselines]
    if len({"scenario" in pattern.groupindex for pattern in [*baselines, *patterns]}) > 1:
        raise EegdriveError("Put {scenario} in both baselines and recordings, or in neither.")
    patterns = [*sorted(baselines, key=lambda p: -p.groups), *patterns]
    matches, unmatched = {}, []
    for name in drop_motion_files(list_files(directory)):
        attempts = (pattern.fullmatch(unicodedata.normalize("NFC", name)) for pattern in patterns)
        if match := next(filter(None, attempts), None):
            matches[name] = match.groupdict() | (
                {BASELINE_TASK: ""} if match.re in baselines else {}
            )
        elif is_recording(directory / name):
            unmatched.append(name)
    # A pattern for text recordings may also match sheets, logs and marker tables.
    sheets = [sheet for sheet in (config.ratings, config.participants) if sheet]
    matches = {n: m for n, m in matches.items() if not any(map(Path(n).full_match, sheets))}
    other_texts = [
        name
        for name in matches
        if name.lower().endswith(TEXT_SUFFIXES)
        and not (config.table or is_recording(directory / name))
    ]
    if 0 < len(other_texts) < len(matches):  # If none is known, the reader's error explains why.
        logger.warning(
            "These files are not EEG exports, and are skipped: %s.", format_names(other_texts, 20)
        )
        matches = {name: fields for name, fields in matches.items() if name not in other_texts}
    is_baseline = [BASELINE_TASK in fields for fields in matches.values()]
    if matches and baselines and len(set(is_baseline)) < 2:
        raise EegdriveError(
            f"{'Every' if is_baseline[0] else 'No'} recording in {directory} matches baselines = "
            f"{config.baselines}. Give a pattern that matches only the rest recordings."
        )
    if not matches:
        content = f", for example, {unmatched[0]}" if unmatched else " no recording"
        raise EegdriveError(
            f"No file in {directory} matches recordings = {config.recordings}. It contains"
            f"{content}. Patterns are relative to that directory and stay inside it."
        )
    # NIC saves a .nedf or .edf beside each .easy, which is the same recording.
    stems = set(map(strip_format_suffix, matches))
    if skipped := [name for name in unmatched if strip_format_suffix(name) not in stems]:
        message = "These recordings match no pattern in study.toml, and are skipped:\n  %s"
        logger.warning(message, "\n  ".join(skipped))
    return matches


def compile_pattern(pattern: str, key: str = "recordings") -> re.Pattern[str]:
    """Compile the path pattern of the setting ``key``, with a group for each field."""
    setting = f"{key} = {pattern!r}"
    if pattern.count("*") > MAX_ASTERISKS:
        raise EegdriveError(f"{setting} has more than {MAX_ASTERISKS} asterisks.")
    normalized = unicodedata.normalize("NFC", pattern).replace("\\", "/").removeprefix("./")
    expression = ""
    for index, token in enumerate(_TOKEN_PATTERN.split(normalized)):
        field = token[1:-1]
        if index % 2 == 0:
            expression += re.escape(token)
        elif not token.startswith("{"):
            expression += _WILDCARDS.get(token, "[^/]*")
        elif field not in FIELDS:
            raise EegdriveError(f"{setting}: {build_name_error('field', field, FIELDS)}")
        elif f"(?P<{field}>" in expression:
            expression += f"(?P={field})"
        else:  # "run2" and "r2" are run 2.
            expression += r"[a-z-]*(?P<run>\d{1,4})" if field == "run" else f"(?P<{field}>[^_/]+?)"
    if "(?P<subject>" not in expression:
        raise EegdriveError(f"{setting} must contain {{subject}}.")
    # A recording may have been compressed since the pattern was written.
    gzip_suffix = r"(?:\.gz)?" if normalized.endswith(".easy") else ""
    return re.compile(expression + gzip_suffix, re.IGNORECASE)


def is_identifying(text: str, *, is_subject: bool) -> bool:
    """Return whether a label may be a name or a date, and so needs a mapping.

    Beside a number, only generic words and up to two letters pass. Without a number, a subject
    passes only as one letter, and a condition passes as any word.
    """
    label = make_bids_label(text).lower()
    if not label or DATE_PATTERN.search(text):
        return True
    if label.isalpha():
        return is_subject and len(label) > 1
    return not all(map(_GENERIC_WORD_PATTERN.fullmatch, re.findall(r"[a-z]+", label)))


def check_label_privacy(
    texts: Iterable[str], mapping: Mapping[str, str], *, is_subject: bool
) -> list[str]:
    """Return an error for each label that may be a name or a date and is not in ``mapping``."""
    mapped = {normalize_label(text) for text, label in mapping.items() if make_bids_label(label)}
    field, example = ("subject", "P01") if is_subject else ("condition", "day1")
    return [
        f"The {field} {text!r} in a file's path may be a name or a date. Give it a label under "
        f'[{field}s] in study.toml, such as "{text}" = "{example}". If it identifies nobody, map '
        f'it to itself: "{text}" = "{text}".'
        for text in sorted(texts)
        if normalize_label(text) not in mapped and is_identifying(text, is_subject=is_subject)
    ]


def _assign_subject_labels(
    texts: set[str], config: StudyConfig
) -> tuple[dict[str, str], list[str]]:
    """Return the label of each subject text in a path, ignoring letter case, and the errors."""
    mapping = {normalize_label(name): label for name, label in config.subjects.items()}
    labels, spellings = {}, dict[str, str]()
    for text in sorted(texts):
        label = make_bids_label(mapping.get(normalize_label(text), text))
        labels[text] = spellings.setdefault(label.casefold(), label)
    groups = defaultdict(list)
    for label in spellings.values():
        groups[split_subject_label(label)].append(label)
    return labels, check_label_privacy(texts, config.subjects, is_subject=True) + [
        f"The labels {' and '.join(group)} in the files' paths may be the same subject. Give them "
        "the same label, or clearly different ones, under [subjects] in study.toml."
        for group in groups.values()
        if len(group) > 1
    ]


def _make_condition_label(text: str, source: object, config: StudyConfig) -> str:
    if not (label := make_bids_label(config.map_condition(text)).lower()):
        raise EegdriveError(
            f"{source}: {text!r} cannot be a scenario or complexity, which needs Latin letters or "
            "digits. Map it under [conditions] in study.toml, or match it with * in recordings."
        )
    return label
