"""Match a sheet's headings to column names, and suggest a ``[columns]`` table for the others."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from eegdrive_bids.core.labels import normalize_heading, normalize_label

#: From outermost to innermost.
DRIVE_COLUMNS = ("subject", "scenario", "complexity", "run")
#: The columns that can give the time of a prompt, in order of precedence.
TIME_COLUMNS = ("minute", "second", "prompt")
KEY_COLUMNS = (*DRIVE_COLUMNS, *TIME_COLUMNS, "order")
PARTICIPANT_COLUMNS = ("age", "sex", "handedness")
PLACEHOLDER_PATTERN = re.compile(rf"\{{({'|'.join(DRIVE_COLUMNS[1:] + TIME_COLUMNS)})\}}")
#: PsychoPy appends these to the name of a slider, a keyboard and a rating scale.
RESPONSE_PATTERN = re.compile(r"\.(response|keys|rating)$")
_SYNONYMS = {
    **dict.fromkeys(["participant", "participant_id", "subject_id", "sub"], "subject"),
    **dict.fromkeys(["minutes", "min"], "minute"),
    **dict.fromkeys(["hand", "handed"], "handedness"),
    "seconds": "second",
}
#: Words in a longer heading that suggest a column. A scale is suggested by its name.
_KEYWORDS = {
    "subject": r"(participant|subject|subj|driver|pid)(?= (id|code|number|no|nr|label)\b| ?$)",
    "minute": r"min|mins|minutes?",
    "second": r"time (in )?(s|sec|seconds)",
    "prompt": r"prompt|repeat instance|this n",
    "sex": r"sex|gender",
    "handedness": r"handedness|hand|handed",
}
_UNRELATED_PATTERN = re.compile(r"(?i)\.(rt|started|stopped|duration|history)$|_complete$")
_NUMBER = r"[0-9]{1,5}(?:[.,:][0-9]{1,3})?"

#: The ``[columns]`` table: the alternative headings of each column.
type ColumnTable = Mapping[str, Sequence[str]]
#: A column's heading and, in a Qualtrics export, its question text.
type Heading = tuple[str, ...]


@dataclass(frozen=True, order=True)
class Column:
    """A column of a sheet. In a wide sheet, ``fields`` has the values of its placeholders."""

    index: int
    name: str
    fields: tuple[tuple[str, str], ...] = ()


def match_columns(
    headings: Sequence[Heading], names: Collection[str], table: ColumnTable
) -> list[Column]:
    """Name each column by ``table``, or else by its heading, preferring one of ``names``."""
    mapped: dict[int, Column] = {}
    for name, alternatives in table.items():
        matches = (_match_template(name, template, headings) for template in alternatives)
        mapped |= {column.index: column for column in next(filter(None, matches), [])}
    taken = {column.name for column in mapped.values()}
    by_key = {normalize_label(name): name for name in names}
    columns: dict[int, Column] = {}
    # A whole heading takes precedence over a part of another one.
    for is_partial in (False, True):
        for index, heading in enumerate(headings):
            keys = _list_partial_keys(heading) if is_partial else [_get_key(heading[0])]
            matched = [by_key.get(normalize_label(key)) for key in keys]
            if found := [name for name in matched if name and name not in taken]:
                columns.setdefault(index, Column(index, found[0]))
        taken |= {column.name for column in columns.values()}
    # Survey tools number their responses as ID, so any other candidate takes precedence.
    if "subject" not in taken and not _find_candidates("subject", headings):
        for index, heading in enumerate(headings):
            if _get_key(heading[0]) in ("id", "record_id"):
                columns[index] = Column(index, "subject")
    for index, heading in enumerate(headings):
        if key := _get_key(heading[0]) or heading[0]:
            columns.setdefault(index, Column(index, f"{key} (replaced)" if key in taken else key))
    return sorted((columns | mapped).values())


def _get_key(text: str) -> str:
    key = normalize_heading(text[:200])
    return _SYNONYMS.get(key, key)


def _list_partial_keys(heading: Heading) -> list[str]:
    """List the question text, the row of a grid question, and the name of a PsychoPy component."""
    text = heading[-1]
    rows = re.findall(r"\[([^\[\]]+)\]$", text) or text.split(" - ")[1:][-1:]
    return [_get_key(part) for part in (*rows, RESPONSE_PATTERN.sub("", text))]


def _match_template(name: str, template: str, headings: Sequence[Heading]) -> list[Column]:
    literal, *rest = PLACEHOLDER_PATTERN.split(" ".join(template.split()))
    expression = re.escape(literal)
    for field, literal in zip(rest[::2], rest[1::2], strict=True):
        value = r"[^_]{1,40}?" if field in DRIVE_COLUMNS else _NUMBER
        expression += f"(?P<{field}>{value}){re.escape(literal)}"
    pattern = re.compile(expression, re.IGNORECASE)
    return [
        Column(index, name, tuple(sorted(match.groupdict().items())))
        for index, heading in enumerate(headings)
        if (match := next(filter(None, map(pattern.fullmatch, heading)), None))
    ]


def _find_candidates(name: str, headings: Sequence[Heading]) -> list[tuple[str, str]]:
    """Return each heading that mentions the column ``name``, with the text that mentions it."""
    pattern = re.compile(rf"\b({_KEYWORDS.get(name, name.replace('_', ' ?'))})\b", re.IGNORECASE)
    return [
        (heading[0], text)
        for heading in headings
        for text in heading[-1:]
        if pattern.search(re.sub(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])", " ", text))
        and not _UNRELATED_PATTERN.search(text)
    ]


def suggest_columns(
    headings: Sequence[Heading], names: Collection[str], conditions: Mapping[str, Collection[str]]
) -> dict[str, str]:
    """Suggest a heading for each of ``names`` that no single column has, if there is one candidate.

    Several headings that differ only in a number or in ``conditions``, which has the labels of
    each field, become the template of a wide sheet.
    """
    columns = match_columns(headings, names, {})
    counts = Counter(column.name for column in columns)
    matched = [column for column in columns if column.name in names and counts[column.name] == 1]
    found, indices = {column.name for column in matched}, {column.index for column in matched}
    unused = [heading for index, heading in enumerate(headings) if index not in indices]
    suggestions: dict[str, str] = {}
    for name in sorted(set(names) - found, key=lambda name: (name in KEY_COLUMNS, name)):
        has_time = any(
            c in found or f"{{{c}}}" in "".join(suggestions.values()) for c in TIME_COLUMNS
        )
        candidates = _find_candidates(name, unused)
        if len(candidates) == 1 and not (name in TIME_COLUMNS and has_time):
            suggestions[name] = candidates[0][0]
        elif name not in KEY_COLUMNS and (template := _infer_template(candidates, conditions)):
            suggestions[name] = template
        if name in suggestions:
            found.add(name)
            unused = [h for h in unused if h[0] not in dict(candidates)]
    return suggestions


def _infer_template(
    candidates: list[tuple[str, str]], conditions: Mapping[str, Collection[str]]
) -> str | None:
    templates = defaultdict(list)
    for _, text in candidates:
        for field, labels in conditions.items():
            for label in labels:
                text = re.sub(rf"(?i)(?<![^\W_]){label}(?![^\W_])", f"{{{field}}}", text, count=1)
        templates[re.sub(_NUMBER, "0", text)].append(re.split(f"({_NUMBER})", text))
    if len(templates) != 1:
        return None
    template = ""
    for values in zip(*templates.popitem()[1], strict=True):
        # 1, 2, 3 may count prompts. Minutes that are taken for prompts overrun the recording.
        is_count = set(values) == {str(n + 1) for n in range(len(set(values)))}
        is_count &= not _find_candidates("minute", [candidates[0]])
        template += values[0] if len(set(values)) == 1 else "{prompt}" if is_count else "{minute}"
    fields = PLACEHOLDER_PATTERN.findall(template)
    return template if 0 < len(fields) == len(set(fields)) else None
