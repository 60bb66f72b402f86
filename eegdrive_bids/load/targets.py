"""Targets: a scale, or two classes from an events column, the task or the session.

=========================  ==============================================================
``fatigue``                a scale of the dataset, or a column of two values or of numbers
``trial_type=rest,drive``  the low class, then the high one; ``+`` joins values in a class
``task=rest,drive``        the same, for whole recordings
``session=pre,post``       the same, by session label
``reaction_time>=0.8``     high from this number on
=========================  ==============================================================
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from eegdrive_bids.bids.layout import BidsRecording
from eegdrive_bids.bids.tsv import TsvTable
from eegdrive_bids.core.errors import EegdriveError, build_name_error, format_names
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.core.spreadsheets import is_missing

TASK, SESSION = "task", "session"
#: The columns that identify a recording in the table of windows.
RECORDING_COLUMNS = ["subject", "scenario", TASK, "complexity", "run", "recording"]
#: The columns of a dataset's tables, which no target may overwrite.
_RESERVED_COLUMNS = {*RECORDING_COLUMNS, "onset", "interval", "target", "minute", "session_minute"}
_RESERVED_COLUMNS |= {"drive_time", "drive_order", "session_time"}
_SYNTAX_HINT = (
    "Name the classes, low first, as in COLUMN=low,high, or a threshold, as in 'COLUMN>=number'."
)


@dataclass(frozen=True)
class Target:
    """How to read one target: by ``classes``, by ``threshold``, or else as a rating."""

    name: str
    column: str
    scale: Scale
    classes: dict[str, int] = field(default_factory=dict)
    threshold: float | None = None
    is_per_recording: bool = False

    def get_recording_value(self, recording: BidsRecording) -> float:
        """Return the class of a whole recording by its task or session, or NaN."""
        label = recording.task if self.column == TASK else recording.scenario
        return self.classes.get(label, math.nan) if self.is_per_recording else math.nan

    def get_event_value(self, events: TsvTable, line: int) -> float:
        """Return the target's value in a row of events, or NaN."""
        if self.classes:
            return self.classes.get(events.rows[line].get(self.column, ""), math.nan)
        if self.threshold is None:
            return events.get_rating(line, self.column, self.scale)
        value = events.get_number(line, self.column)
        return value if math.isnan(value) else float(value >= self.threshold)


def parse_targets(
    texts: Sequence[str], recordings: Sequence[BidsRecording], scales: dict[str, Scale]
) -> list[Target]:
    """Parse the requested targets, and check them against the events of ``recordings``."""
    values = {} if set(texts) <= set(scales) else _collect_column_values(recordings)
    targets = [
        Target(text, text, scales[text]) if text in scales else _parse_target(text, values)
        for text in texts
    ]
    for index, target in enumerate(targets):
        if target.column in (TASK, SESSION) and target.classes:
            # An events column named "session" takes precedence.
            rows = (row for recording in recordings for row in recording.events.rows.values())
            is_per_recording = target.column == TASK or not any(SESSION in row for row in rows)
            targets[index] = replace(target, is_per_recording=is_per_recording)
        if target.name in _RESERVED_COLUMNS:
            raise EegdriveError(f"A scale cannot be called {target.name!r}. Rename it.")
    return list({target.name: target for target in targets}.values())


def suggest_targets(recordings: Sequence[BidsRecording]) -> str:
    """Return a message that lists the possible targets of a dataset without ratings."""
    lines = [
        f"{column}: {format_names(sorted(values), 12)}"
        for column, values in _collect_column_values(recordings).items()
        if len(values) > 1
    ]
    if not lines:
        return "This dataset has no ratings, and neither its events nor its tasks vary."
    hint = f"Choose a target from these columns. {_SYNTAX_HINT}"
    return "\n  ".join([f"This dataset has no ratings. {hint}", *lines])


def _collect_column_values(recordings: Sequence[BidsRecording]) -> dict[str, set[str]]:
    """Return the values of each events column that can be a target, the tasks and sessions."""
    values = defaultdict(set)
    for recording in recordings:
        for row in recording.events.rows.values():
            for column, cell in row.items():
                if column not in ("onset", "duration", "sample"):
                    values[column].add(cell)
    values.setdefault(SESSION, {recording.scenario for recording in recordings} - {""})
    return {**values, TASK: {recording.task for recording in recordings}}


def _parse_target(text: str, values: dict[str, set[str]]) -> Target:
    left, equals, right = (part.strip() for part in text.partition("="))
    column = left.removesuffix(">").strip() if equals else left
    if column not in values:
        raise build_name_error("target", column, [name for name in values if len(values[name]) > 1])
    if not equals:
        return _infer_classes(column, values[column])
    if left.endswith(">"):
        if column == TASK or not math.isfinite(threshold := _parse_float(right)):
            raise EegdriveError(
                f"Target {text!r} needs an events column and a number. {_SYNTAX_HINT}"
            )
        scale = _build_binary_scale(f"{column} < {right}", f"{column} >= {right}")
        return Target(text, column, scale, threshold=threshold)
    if right.count(",") != 1:
        raise EegdriveError(f"Target {text!r} does not name two classes. {_SYNTAX_HINT}")
    low, high = map(str.strip, right.split(","))
    classes: dict[str, int] = {}
    for label, name in enumerate((low, high)):
        for value in [name] if name in values[column] else map(str.strip, name.split("+")):
            if value not in values[column]:
                raise build_name_error(f"value of {column}", value, sorted(values[column])[:50])
            if classes.setdefault(value, label) != label:
                raise EegdriveError(f"Target {text!r} has {value!r} in both classes.")
    return Target(text, column, _build_binary_scale(low, high), classes)


def _infer_classes(column: str, values: set[str]) -> Target:
    """Return the target of a column with two values, the first in sorted order being low.

    A column of more numbers is a continuous target.
    """
    present = [value for value in values if not is_missing(value)]
    is_numeric = not any(math.isnan(_parse_float(value)) for value in present)
    values = set(present) if is_numeric else values
    if len(values) > 2 and is_numeric and column not in (TASK, SESSION):
        return Target(column, column, Scale(continuous=True))
    if len(values) != 2:
        listing = format_names(sorted(values), 12)
        raise EegdriveError(
            f"Target {column!r} does not have two values: it has {listing}. {_SYNTAX_HINT}"
        )
    low, high = sorted(values, key=_parse_float if is_numeric else str.casefold)
    explicit_name = f"{column}={low},{high}"
    if not is_numeric:
        logger.warning("Target %s is read as %s, the low class first.", column, explicit_name)
    name = explicit_name if column in _RESERVED_COLUMNS else column
    return Target(name, column, _build_binary_scale(low, high), {low: 0, high: 1})


def _build_binary_scale(low: str, high: str) -> Scale:
    return Scale(min=0, max=1, high_from=1, levels={0: low, 1: high})


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
