"""Parse the participants sheet into the values that BIDS allows."""

import re
from collections.abc import Mapping
from pathlib import Path

from eegdrive_bids.convert.columns import PARTICIPANT_COLUMNS
from eegdrive_bids.convert.config import StudyConfig
from eegdrive_bids.convert.spreadsheets import SheetRow, collect_errors, read_sheet
from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.core.labels import find_subject, normalize_heading, normalize_label
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.spreadsheets import is_missing, parse_number

#: BIDS caps ages at this value, because older participants are identifiable.
_MAX_AGE_YEARS = 89
#: The patterns of each code's answers, after `normalize_label`. The first word is for messages.
_CATEGORY_PATTERNS = {
    "sex": {
        "F": "female|f|w|woman|cis(gender)?(female|woman)",
        "M": "male|m|man|cis(gender)?(male|man)",
        "O": "other|o|d|x|other.+|another.*|intersex|diverse?|nonbinary.*|thirdgender|agender|"
        "gender(queer|fluid|diverse|nonconforming)|trans.*|twospirit|.*selfdescribe.*",
    },
    "handedness": {
        "L": "left|(l|left)(h|hand|handed|hander)?",
        "R": "right|(r|right)(h|hand|handed|hander)?",
        "A": "ambidextrous|a|ambi|either|nopreference|(both|mixed)(hands|handed)?",
    },
}
_DECLINED_PATTERN = re.compile(
    r".*(prefer|rather|choose|wish|want)(not)?to(not)?(say|answer|disclose|respond|state|specify)|"
    r".*rathernot.*|declined?.*|refused|unknown|undisclosed|unspecified|unsure|none|noanswer|"
    r"(i)?(dont|donot)know|not(specified|reported|stated|disclosed|given|known|sure|applicable)"
)
_AGE_PATTERN = re.compile(r"(?i) ?(y|yo|yrs?|years?)( old)?\.?$|(?<=89)\+$|(?<=90)\+$")
_AGE_GROUP_PATTERN = re.compile(
    r"(?i)\d+ ?([-–]|to) ?\d+|\d+ ?(\+|(or|and) \w+)|(<|>|under|over) ?\d+"
)
#: An Edinburgh laterality quotient beyond this magnitude is left or right.
_LATERALITY_THRESHOLD = 40


def read_participants(
    path: Path, config: StudyConfig, labels: Mapping[str, str]
) -> tuple[dict[str, dict[str, object]], list[str]]:
    """Return each subject's age, sex, handedness and ``participant_columns``, and the errors."""
    extras = [key for key in map(normalize_heading, config.participant_columns) if key != "subject"]
    names = [*dict.fromkeys([*PARTICIPANT_COLUMNS, *extras])]
    rows = read_sheet(path, ("subject",), names, config.columns)
    present = [*dict.fromkeys(column for row in rows for column in row.cells)]
    errors = [
        f"{path}: {build_name_error('column', config.columns.get(name, [name])[0], present)}"
        for name in names
        if name not in present and (name in extras or config.columns.get(name))
    ]
    selected = [name for name in names if name in present]
    if private := [column for column in present if column not in ("subject", *selected)]:
        logger.info("%s: omitted, as not in participant_columns: %s.", path, ", ".join(private))
    # Small integers are the codes of a survey's choices, whose meaning the sheet does not state.
    scores = {n for row in rows if (n := parse_number(row.cells.get("handedness", ""))) is not None}
    has_scores = _LATERALITY_THRESHOLD < max(map(abs, scores), default=0) <= 100
    has_scores &= scores.isdisjoint((1, 2, 3))

    participants: dict[str, dict[str, object]] = {}
    for row in rows:
        # Exports repeat a subject in the rows of other forms, with these columns empty.
        if not (columns := [name for name in selected if row.cells.get(name)]):
            continue
        with collect_errors(errors, row.location):
            subject = find_subject(row.cells["subject"], labels)
            if subject is None:
                logger.warning("%s: %r has no recording.", row.location, row.cells["subject"])
                continue
            values = participants.setdefault(subject, dict.fromkeys(selected))
            for column in columns:
                with collect_errors(errors, row.location):
                    value = _parse_value(row, column, has_scores)
                    if value is not None and values[column] not in (None, value):
                        raise EegdriveError(
                            f"{subject} is in the sheet twice, with another {column}. Delete or "
                            "correct one row."
                        )
                    values[column] = values[column] if value is None else value
    return participants, errors


def _parse_value(row: SheetRow, column: str, has_laterality_scores: bool) -> object:
    text = row.cells[column]
    number, key = parse_number(text), normalize_label(text[:200])
    if is_missing(text) or (column in PARTICIPANT_COLUMNS and _DECLINED_PATTERN.fullmatch(key)):
        return None
    if column == "age":
        return _parse_age(text, row.location)
    if column not in _CATEGORY_PATTERNS:
        # Leading zeros belong to a code, not to a number.
        return text if number is None or (text[0] == "0" and text[1:2].isdigit()) else number
    if column == "handedness" and number is not None and has_laterality_scores:
        return "A" if abs(number) <= _LATERALITY_THRESHOLD else "R" if number > 0 else "L"
    for code, pattern in _CATEGORY_PATTERNS[column].items():
        if re.fullmatch(rf"\d?({pattern})", key):
            return code
    options = ", ".join(p.partition("|")[0] for p in _CATEGORY_PATTERNS[column].values())
    hint = "" if number is None else " Export the labels of the choices, not their codes."
    raise EegdriveError(f"{column} is {text!r:.60}, but must be one of {options}, or empty.{hint}")


def _parse_age(text: str, location: str) -> int | None:
    years = _AGE_PATTERN.sub("", text[:200])
    if _AGE_GROUP_PATTERN.fullmatch(years):
        logger.warning("%s: the age %r is a range, so it is written as n/a.", location, text)
        return None
    number = parse_number(years)
    if number is None or not 0 < number < 130:
        raise EegdriveError(f"age is {text!r:.60}, but must be a number of years, or empty.")
    return min(int(number), _MAX_AGE_YEARS)  # A fraction of a year can reveal the birth date.
