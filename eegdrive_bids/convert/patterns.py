"""Infer the ``recordings`` patterns of study.toml from file paths."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from eegdrive_bids.convert.discovery import (
    DATE_PATTERN,
    MAX_ASTERISKS,
    compile_pattern,
    strip_format_suffix,
)

_SUBJECT_WORD_PATTERN = re.compile(
    r"(sub-)?(p|s|pp|vp|id|sub|subj|sbj|subject|participant|proband|driver|user|patient)[ -]?\d*"
)
_SUBJECT_PATTERN = re.compile(
    r"(?!run|ses|day|visit|trial|level|block|task|cond|scenario|take|rec|old|site|group|study|exp|"
    r"week|lap|route|phase)(sub-)?([a-z]+[ -]?)?\d{1,5}"
)
_RUN_PATTERN = re.compile(r"(run|r)-?\d{1,3}")
CONDITION_TERMS = {
    "scenario": {"active", "autonomous", "manual", "automated", "automatic", "auto", "passive"},
    "complexity": {"low", "medium", "high", "easy", "moderate", "hard", "difficult", "med", "mid"},
}
#: Words of conditions within a subject. Any other text may be a group, or the true subject.
_WITHIN_SUBJECT_PATTERN = re.compile(
    r"(ses|session|day|week|visit|task|cond|condition|scenario|drive|level|block|trial|route|lap|"
    r"phase)[ -]?(\d+|[a-z]|(?<=-)\w+)|(pre|post|rest|baseline|practice|city|urban|rural|highway|"
    r"motorway|traffic|day|night|morning|evening|rain|fog|\d-?back)+"
)
#: A date with separators and an optional time, whose numbers are not subjects.
_TIMESTAMP_PATTERN = re.compile(
    r"(?<![^\W_])(?:(?:19|20)\d\d([-._])[01]\d\1[0-3]\d|[0-3]\d([-._])[0-3]\d\2(?:19|20)\d\d)"
    r"(?:(?:T|--?|[_ ])\d\d[-._h]?\d\d[-._]?\d\d(?:\.\d{3,6})?(?:Z|[+-]\d\d\.?\d\d)?)?(?!\d)"
)
#: Tried in order until one separates the subject from the rest of a path.
_SEPARATOR_PATTERNS = (r"([_/])", r"([_/ .-])")
_ENTITY_PREFIXES = {"subject": "sub-", "scenario": "ses-", "complexity": "task-"}

#: The values of one path segment in all files.
type _Column = Sequence[str]


def infer_patterns(names: Sequence[str]) -> list[str]:
    """Return a ``recordings`` pattern per path layout that has a subject, most frequent first.

    A segment that varies without distinguishing drives, such as a timestamp or an operator's
    name, becomes ``*``. So does one that may distinguish subjects, because `find_drives` reports
    the files that then collide, whereas a wrong field would merge subjects silently.
    """
    for separator_pattern in _SEPARATOR_PATTERNS:
        layouts: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
        for name in names:
            stem = strip_format_suffix(name)
            parts = re.split(separator_pattern, _TIMESTAMP_PATTERN.sub("*", stem))
            layouts[(*parts[1::2], name[len(stem) :].lower())][name] = parts[::2]
        counts: Counter[str] = Counter()
        for separators, paths in layouts.items():
            if pattern := _infer_pattern(paths, separators):
                counts[pattern] += len(paths)
        if patterns := [pattern for pattern, _ in counts.most_common()]:
            fields = {p: set(re.findall(r"\{(scenario|complexity)\}", p)) for p in patterns}
            return [pattern for pattern in patterns if fields[pattern] == fields[patterns[0]]]
    return []


def _infer_pattern(paths: dict[str, list[str]], separators: Sequence[str]) -> str | None:
    """Return the pattern of the paths that have the same separators, from their segments."""
    segments = list(zip(*paths.values(), strict=True))
    columns: list[_Column] = [tuple(value.casefold() for value in column) for column in segments]
    fields = _assign_fields(columns)
    if "subject" not in fields:
        return None
    tokens = {}
    for field, column in fields.items():
        prefix = _ENTITY_PREFIXES.get(field, "")
        tokens[column] = prefix * all(v.startswith(prefix) for v in column) + f"{{{field}}}"
    pattern = ""
    for values, column, separator in zip(segments, columns, separators, strict=True):
        is_literal = len(set(values)) == 1 and not re.search(r"\d{4}|[{}*?]", values[0])
        pattern += tokens.get(column, values[0] if is_literal else "*") + separator
    if pattern.count("*") > MAX_ASTERISKS:
        pattern = re.sub(r"\*([_ .-]\*)+", "*", pattern)
    if pattern.count("*") > MAX_ASTERISKS:
        return None
    # A wildcard also matches separators, which can move {subject} to another segment.
    matches = map(compile_pattern(pattern).fullmatch, paths)
    is_faithful = all(
        match is None or match["subject"].casefold() in (value, value.removeprefix("sub-"))
        for match, value in zip(matches, fields["subject"], strict=True)
    )
    return pattern if is_faithful else None


def _assign_fields(columns: list[_Column]) -> dict[str, _Column]:
    fields: dict[str, _Column] = {}

    def list_matching(predicate: Callable[[str], object], min_fraction: float) -> list[_Column]:
        unused = [column for column in columns if column not in fields.values()]
        return [c for c in unused if sum(map(bool, map(predicate, c))) >= min_fraction * len(c)]

    def rank_subject(column: _Column) -> tuple[bool, ...]:
        """Prefer a label such as P01 or Subject_01, and one that is not a recorder's default."""
        index, is_number = columns.index(column), column[0].isdigit()
        word = columns[index - 1][0] if is_number and index else column[0]
        is_named = bool(_SUBJECT_WORD_PATTERN.fullmatch(word)) and (word.isalpha() or not is_number)
        return is_named and len(set(column)) > 1, is_named, len(set(column)) > 1, not is_number

    for field, terms in CONDITION_TERMS.items():
        if matches := list_matching(terms.__contains__, 0.5):
            fields[field] = max(matches, key=lambda column: len(set(column)))
    if matches := list_matching(_RUN_PATTERN.fullmatch, 1):
        fields["run"] = matches[0]
    if not (matches := list_matching(_SUBJECT_PATTERN.fullmatch, 0.75)):
        return fields
    subject = max(matches, key=rank_subject)
    if len(set(subject)) == 1:
        # In anna/Patient01.edf, the label is a default, and the directory is the subject.
        preceding = columns[: columns.index(subject)]
        unknown = list_matching(lambda v: not (_is_date(v) or _is_within_subject(v)), 1)
        subject = next((c for c in unknown if c in preceding and len(set(c)) > 1), subject)
    fields["subject"] = subject
    # A digit after the condition, as in P01_low_2, is the run.
    is_digit = all(re.fullmatch(r"\d", value) for value in columns[-1])
    if is_digit and "complexity" in fields and columns[-1] not in fields.values():
        fields.setdefault("run", columns[-1])
    _assign_conditions(columns, fields)
    return fields


def _is_date(value: str) -> bool:
    return "*" in value or bool(DATE_PATTERN.search(value))


def _is_within_subject(value: str) -> bool:
    return bool(_WITHIN_SUBJECT_PATTERN.fullmatch(value))


def _assign_conditions(columns: list[_Column], fields: dict[str, _Column]) -> None:
    """Add to ``fields`` the segments that are common to subjects and distinguish their files."""

    def count_drives(*extra_columns: _Column) -> int:
        return len(set(zip(*fields.values(), *extra_columns, strict=True)))

    subject_count, subject_index = len(set(fields["subject"])), columns.index(fields["subject"])
    for index, column in enumerate(columns):
        unassigned = [field for field in CONDITION_TERMS if field not in fields]
        is_shared = len(set(column)) * min(subject_count, 2) <= count_drives(column)
        is_condition = is_shared and count_drives(column) > count_drives()
        # In young/P01 and old/P01, each group has its own numbering.
        may_be_subject = index < subject_index or subject_count == 1
        is_condition &= not may_be_subject or all(map(_is_within_subject, column))
        is_condition &= not all(_SUBJECT_WORD_PATTERN.fullmatch(v) and len(v) > 3 for v in column)
        if unassigned and is_condition and not any(map(_is_date, column)):
            fields[unassigned[0]] = column
    # A single unrecognized condition is a complexity, so that its drives are in one session.
    scenarios = fields.get("scenario", ())
    is_known = any(v in CONDITION_TERMS["scenario"] or v.startswith("ses-") for v in scenarios)
    if scenarios and not is_known and "complexity" not in fields:
        fields["complexity"] = fields.pop("scenario")
