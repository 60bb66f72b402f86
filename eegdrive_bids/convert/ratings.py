"""Parse and validate the ratings sheet."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

from eegdrive_bids.convert.columns import (
    DRIVE_COLUMNS,
    KEY_COLUMNS,
    RESPONSE_PATTERN,
    TIME_COLUMNS,
    suggest_columns,
)
from eegdrive_bids.convert.config import StudyConfig
from eegdrive_bids.convert.discovery import Drive
from eegdrive_bids.convert.spreadsheets import (
    SheetRow,
    collect_errors,
    format_columns,
    read_sheet,
)
from eegdrive_bids.core.errors import EegdriveError, format_names, suggest_name
from eegdrive_bids.core.labels import find_subject, normalize_label
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.core.spreadsheets import is_missing, parse_number

_CONDITION_COLUMNS = ("scenario", "complexity")
_TIME_PATTERN = re.compile(r"(?:([0-9]{1,2}):)?([0-9]{1,4}):([0-5][0-9](?:[.,][0-9]+)?)")
#: PsychoPy's loop counters start at 0.
_ZERO_BASED_PATTERN = re.compile(r"\bthis(Rep|Trial)?N$")
#: ``1 - Very Low`` and ``Very Low (1)``.
_LABELED_RATING_PATTERNS = (
    re.compile(r"(?P<number>[+-]?[0-9]+) ?[-–—=:.,)( ] ?(?P<label>[^\W\d]\D*)"),
    re.compile(r"(?P<label>[^\W\d]\D*)\((?P<number>[+-]?[0-9]+)\)"),
)
#: ``(1-9)`` or ``from 1 to 9``, and ``1 = low``, in a heading.
_RANGE_PATTERN = re.compile(
    r"(?i)(?:[(\[]|\b(?:from|scale|of) )([+-]?\d{1,4}) ?(?:[-–—…]|to|\.{2,3}) ?([+-]?\d{1,4})"
    r"(?![\d.]\d|\d| ?(?:min|s\b|sec))"
)
_ANCHOR_PATTERN = re.compile(r"(?<![\w.])([+-]?\d{1,4}) ?= ?([^\d,;)\]]*)")
_UNITS = {"s", "ms", "min", "m", "cm", "ft", "m/s", "km/h", "mph", "deg", "rad"}
#: A scale with more steps and no levels is a slider, whose answers may be fractional.
_MAX_CATEGORY_STEPS = 20
#: More ratings than this outside a scale are reported as one error about the scale.
_MAX_RANGE_ERRORS = 3


@dataclass(frozen=True)
class Prompt:
    """The ratings that were given ``seconds`` after the start of a drive.

    ``time_text`` is the time as the sheet states it, such as ``minute 2:00``.
    """

    location: str
    time_text: str
    seconds: float
    ratings: dict[str, float | None]

    @property
    def is_rated(self) -> bool:
        """Whether any scale was answered."""
        return any(rating is not None for rating in self.ratings.values())


@dataclass
class RatingSheet:
    """A validated ratings sheet. ``orders`` is by subject, scenario and complexity."""

    scales: dict[str, Scale] = field(default_factory=dict)
    prompts: dict[Drive, dict[float, Prompt]] = field(default_factory=lambda: defaultdict(dict))
    orders: dict[tuple[str | None, ...], int] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


def read_ratings(
    directory: Path, config: StudyConfig, drives: Sequence[Drive], labels: Mapping[str, str]
) -> RatingSheet:
    """Read the sheets that ``config.ratings`` names. ``labels`` is as for `find_subject`."""
    pattern, scales = config.ratings or "", config.all_scales
    path = directory / pattern
    paths = sorted(directory.glob(pattern)) if "*" in pattern and pattern[0] != "/" else []
    rows = [
        row
        for file in [file for file in paths if not file.name.startswith((".", "~$"))] or [path]
        for row in read_sheet(file, ("subject", "minute"), [*KEY_COLUMNS, *scales], config.columns)
    ]
    sheet = RatingSheet()
    sheet.errors += _check_columns(path, rows, config)
    sheet.errors += _check_unused_conditions(path, rows, drives[0])
    scales = {name: _check_scale(path, rows, name, scales[name], sheet.errors) for name in scales}
    by_subject = defaultdict(list)
    for candidate in drives:
        by_subject[candidate.subject].append(candidate)
    time_divisor = _detect_time_divisor(rows, config.rating_interval)

    for row in _forward_fill(rows):
        ratings: dict[str, float | None] = dict.fromkeys(scales)
        error_count = len(sheet.errors)
        for name in filter(row.cells.__contains__, scales):
            with collect_errors(sheet.errors, row.location):
                ratings[name] = _parse_rating(row, name, scales[name])
        # A drafted row that has no rating is ignored if it matches no recording.
        is_blank = {*ratings.values()} == {None} and len(sheet.errors) == error_count
        errors = [] if is_blank else sheet.errors
        drive: Drive | None = None
        seconds, column = None, next(name for name in TIME_COLUMNS if name in row.cells)
        time_text = f"{column} {row.cells[column]}"
        with collect_errors(errors, row.location):
            drive = _find_drive(row.cells, by_subject, labels, config)
        with collect_errors(errors, row.location):
            seconds = _parse_time(row, column, time_divisor, config.rating_interval)
        if drive is not None:
            with collect_errors(sheet.errors, row.location):
                _add_order(sheet, drive, row.cells.get("order", ""))
                if seconds is not None:
                    _add_prompt(sheet, drive, Prompt(row.location, time_text, seconds, ratings))

    prompts = [prompt for drive in sheet.prompts.values() for prompt in drive.values()]
    used = {name for p in prompts for name, rating in p.ratings.items() if rating is not None}
    sheet.scales = {name: scale for name, scale in scales.items() if name in used}
    return sheet


def _check_columns(path: Path, rows: list[SheetRow], config: StudyConfig) -> list[str]:
    """Report the filled columns that are ignored, and scales whose heading does not exist."""
    scales, present = config.all_scales, {column for row in rows for column in row.cells}
    absent = [name for name in (*scales, *KEY_COLUMNS) if name not in present]
    ignored = {
        column: row.headings[column]
        for row in rows
        for column, text in row.cells.items()
        if text and column not in scales and column not in KEY_COLUMNS
    }
    errors = [
        f"{path} has no heading {heading!r}, which [columns] gives for {name}."
        f"{suggest_name(heading, ignored.values())}"
        for name in absent
        if rows and name in scales
        for heading in config.columns.get(name, [])[:1]
    ]
    errors += [
        f"{path}: the column {column!r} is unknown. Did you mean {matches[0]!r}? If it is a custom "
        f"scale, define [scales.{column}] in study.toml."
        for column in ignored
        if (matches := get_close_matches(column, {*absent} - {*TIME_COLUMNS}, n=1, cutoff=0.8))
    ]
    if ignored and not errors:
        suggestions = suggest_columns([(h,) for h in ignored.values()], scales.keys() - present, {})
        example = format_columns(suggestions)
        message = (
            f"{path}: these columns are ignored: {format_names([*map(repr, ignored)], 40)}. If one "
            f"holds ratings, define a scale such as [scales.{[*ignored][-1]}] in study.toml, or "
            f"give its heading under [columns]{example and ': '}{example}."
        )
        if present.isdisjoint(scales) and "order" not in present:
            return [f"{message} No column is a scale."]
        logger.warning("%s", message)
    return errors


def _check_scale(
    path: Path, rows: list[SheetRow], name: str, scale: Scale, errors: list[str]
) -> Scale:
    """Check a scale against its headings and its column, and return the scale to parse with."""
    rows = [row for row in rows if not is_missing(row.cells.get(name, ""))]
    numbers = [n for row in rows if (n := parse_number(row.cells[name])) is not None]
    if not scale.levels and len(scale.ratings) > _MAX_CATEGORY_STEPS + 1:
        scale = scale.model_copy(update={"continuous": any(number % 1 for number in numbers)})
    # Beside 850, 1,250 may have a thousands separator, unless another cell shows a decimal mark.
    marked = [row for row in rows if re.search(r"[.,]", row.cells[name])]
    is_grouped = all(re.fullmatch(r"[1-9]\d?[.,]\d{3}", row.cells[name]) for row in marked)
    if marked and is_grouped and max(numbers) >= 100:
        errors.append(
            f"{marked[0].location}: {name} is {marked[0].cells[name]!r}, which may have a "
            "thousands separator. Remove the separators, or give another number of decimals."
        )
    conflicts = [
        f"the heading {heading!r:.100} contradicts"
        for heading in dict.fromkeys(row.headings[name] for row in rows)
        if _contradicts_scale(heading, scale)
    ]
    if (count := sum(not scale.min <= n <= scale.max for n in numbers)) > _MAX_RANGE_ERRORS:
        conflicts.append(f"{count} ratings ({min(numbers):g} to {max(numbers):g}) are outside")
    if conflicts:
        errors.append(
            f"{path}: {conflicts[0]} the scale {name}{_describe_scale(scale)}. Define the "
            f"scale that was used under [scales.{name}] in study.toml, or correct the sheet."
        )
        return Scale(continuous=True, levels=scale.levels)  # Its cells are not reported again.
    return scale


def _describe_scale(scale: Scale) -> str:
    levels = f" ({', '.join(scale.levels.values())})" if scale.levels else ""
    is_bounded = math.isfinite(scale.min) or math.isfinite(scale.max)
    limits = f" from {scale.min:g} to {scale.max:g}" if is_bounded else ""
    return limits + (f" in {scale.unit}" if scale.unit else "") + levels


def _contradicts_scale(heading: str, scale: Scale) -> bool:
    """Return whether a heading states another range, another meaning of a rating, or a unit."""
    heading = heading.replace("−", "-")
    anchors = {int(number): label for number, label in _ANCHOR_PATTERN.findall(heading)}
    ranges = [sorted(map(int, pair)) for pair in _RANGE_PATTERN.findall(heading)]
    ranges += [[min(anchors), max(anchors)]] if len(anchors) > 1 else []
    units = _UNITS.intersection(re.findall(r"[(\[](?:in )?([a-z/]+)[)\]]", heading))
    return (
        any(limits != [scale.min, scale.max] for limits in ranges if scale.max < math.inf)
        or any(_find_level(label, scale) not in (None, n) for n, label in anchors.items())
        or (scale.unit in _UNITS and bool(units - {scale.unit}))
    )


def _find_level(label: str, scale: Scale) -> int | None:
    key = normalize_label(label)
    return next((n for n, text in scale.levels.items() if normalize_label(text) == key), None)


def _check_unused_conditions(path: Path, rows: list[SheetRow], drive: Drive) -> list[str]:
    return [
        f"{path}: the column {column!r} distinguishes drives, but the recordings' pattern in "
        f"study.toml has no {{{column}}}. Add it there or use [drive_markers], or drop the column."
        for column in _CONDITION_COLUMNS
        if getattr(drive, column) is None
        and len({normalize_label(row.cells.get(column, "")) for row in rows} - {"", "na"}) > 1
    ]


def _forward_fill(rows: list[SheetRow]) -> Iterator[SheetRow]:
    """Fill the blanks under merged cells, while the outer columns are equal."""
    previous: dict[str, str] = {}
    for row in rows:
        cells = dict(row.cells)
        for column in DRIVE_COLUMNS:
            if column not in cells or row.is_response:
                continue
            cells[column] = cells[column] or previous.get(column, "")
            if normalize_label(cells[column]) != normalize_label(previous.get(column, "")):
                previous = {}
        previous = cells
        yield replace(row, cells=cells)


def _parse_rating(row: SheetRow, name: str, scale: Scale) -> float | None:
    text = row.cells[name]
    number = parse_number(text)
    # PsychoPy writes None for no response, even if the scale has a level of that name.
    if number is None and not (text == "None" and RESPONSE_PATTERN.search(row.headings[name])):
        number = _find_level(text, scale) if normalize_label(text) else None
    if is_missing(text) or (number is None and text == "None"):
        return None
    for pattern in _LABELED_RATING_PATTERNS if number is None else ():
        match = pattern.fullmatch(text[:200])
        # In "5 ms", the text may be another unit.
        if match and not scale.unit:
            is_consistent = _find_level(match["label"], scale) in (None, int(match["number"]))
            number = int(match["number"]) if is_consistent else None
    if number is not None and scale.contains(number):
        return number
    if text.startswith("="):
        raise EegdriveError(
            f"{name} is the formula {text!r:.60}, whose result is not stored. Open the workbook in "
            "a spreadsheet program, and save it."
        )
    option = " with continuous = true" if number and number % 1 and not scale.continuous else ""
    raise EegdriveError(
        f"{name} is {text!r:.60}, but must be {'a number' if scale.continuous else 'an integer'}"
        f"{_describe_scale(scale)}. Correct it, leave it empty, or define [scales.{name}]"
        f"{option} in study.toml."
    )


def _detect_time_divisor(rows: list[SheetRow], interval: float) -> int:
    """Return 60 if a spreadsheet interpreted ``2:00`` as two hours, and otherwise 1.

    Then every time has three parts and no seconds, and even the first is an hour or more.
    """
    texts = (row.cells.get("minute", "") for row in rows)
    matches = [match for match in map(_TIME_PATTERN.fullmatch, texts) if match and match[1]]
    minutes = [int(match[1]) * 60 + int(match[2]) for match in matches if match[3] == "00"]
    first = min(filter(None, minutes), default=0)
    return 60 if len(minutes) == len(matches) and first >= max(interval, 60) else 1


def _parse_time(row: SheetRow, column: str, time_divisor: int, interval: float) -> float:
    """Return the seconds from the drive's start. Prompts are ``interval`` seconds apart."""
    if column == "minute":
        return _parse_minute(row.cells[column], time_divisor)
    number = parse_number(row.cells[column])
    if number is None or number < 0:
        raise EegdriveError(f"{column} is {row.cells[column]!r:.60}, but must be a number.")
    is_zero_based = bool(_ZERO_BASED_PATTERN.search(row.headings.get(column, "")))
    return round(number if column == "second" else (number + is_zero_based) * interval, 6)


def _parse_minute(minute: str, time_divisor: int) -> float:
    if match := _TIME_PATTERN.fullmatch(minute):
        seconds = int(match[1] or 0) * 3600 + int(match[2]) * 60 + (parse_number(match[3]) or 0)
        return seconds / time_divisor if match[1] else seconds
    number = parse_number(re.sub(r"(?i) ?min(s|utes?)?\.?$", "", minute))
    if number is None or number < 0:
        raise EegdriveError(
            f"minute is {minute!r:.60}, but must be the time from the drive's start, as 2 or 2:00."
        )
    return round(number * 60, 6)


def _parse_integer(text: str, column: str) -> int | None:
    if is_missing(text):
        return None
    number = parse_number(re.sub(r"(?i)^run[ -]?", "", text))
    if number is None or not number.is_integer() or number < 0:
        raise EegdriveError(f"{column} is {text!r:.60}, but must be an integer such as 1.")
    return int(number)


def _find_drive(
    cells: Mapping[str, str],
    by_subject: Mapping[str, list[Drive]],
    labels: Mapping[str, str],
    config: StudyConfig,
) -> Drive:
    subject_text = cells["subject"]
    subject = find_subject(subject_text, labels)
    if subject is None:
        raise EegdriveError(
            f"subject {subject_text!r:.60} has no recording."
            f"{suggest_name(subject_text[:60], by_subject)} Correct the row, or add the file."
        )
    candidates = by_subject[subject]
    for column in _CONDITION_COLUMNS:
        text = cells.get(column, "")
        options = sorted({getattr(drive, column) or "" for drive in candidates})
        if text and options != [""]:
            key = normalize_label(config.map_condition(text))
            candidates = [drive for drive in candidates if getattr(drive, column) == key]
        if not candidates or (not text and len(options) > 1):
            raise EegdriveError(
                f"{subject} has no recording whose {column} is {text!r:.60}, only "
                f"{', '.join(options)}. Correct the row, or add the file."
            )
    run, runs = _parse_integer(cells.get("run", ""), "run"), [drive.run for drive in candidates]
    if run is None and len(candidates) > 1 and "run" not in cells:
        raise EegdriveError(f"this drive of {subject} has the runs {runs}. Add a run column.")
    if run is not None and run not in runs:
        raise EegdriveError(f"this drive of {subject} has no recording of run {run}, only {runs}.")
    return candidates[0 if run is None else runs.index(run)]


def _add_order(sheet: RatingSheet, drive: Drive, text: str) -> None:
    if (order := _parse_integer(text, "order")) is not None:
        previous = sheet.orders.setdefault((drive.subject, drive.scenario, drive.complexity), order)
        if previous != order:
            raise EegdriveError(f"order is {order}, but another row of this drive has {previous}.")


def _add_prompt(sheet: RatingSheet, drive: Drive, prompt: Prompt) -> None:
    """Add a prompt, or merge it with one that has the same time and other scales."""
    previous = sheet.prompts[drive].setdefault(prompt.seconds, prompt)
    ratings = {name: rating for name, rating in prompt.ratings.items() if rating is not None}
    if previous is not prompt and any(previous.ratings[name] is not None for name in ratings):
        file, _, row = previous.location.rpartition(", ")
        raise EegdriveError(
            f"{prompt.time_text} of this drive of {drive.subject} is a duplicate of "
            f"{row if prompt.location.startswith(file) else previous.location}. Delete or correct "
            "one of them."
        )
    previous.ratings.update(ratings)
