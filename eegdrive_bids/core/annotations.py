"""Which annotations mark bad data or a boundary between joined segments."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mne.io import BaseRaw

#: Annotations for lost samples, a discontinuity of unknown length, and flat or non-finite samples.
BAD_LOST, BAD_TIME_JUMP, BAD_SIGNAL = "BAD_lost", "BAD_time_jump", "BAD_signal"

#: MNE's and BrainVision's conventions, without matching a marker such as "bad weather".
_BAD_PATTERN = re.compile(r"(Comment/)?(BAD\b|(?i:bad)(_|$))|Bad Interval(/|$)")
#: A boundary of EEGLAB, MNE or BrainVision, whose markers have the form TYPE/DESCRIPTION.
_BOUNDARY_PATTERN = re.compile(r"(\w*/)?(edge |bad )?boundary/?|new segment(/.*)?", re.IGNORECASE)


class Annotation(NamedTuple):
    """A trigger, marker or bad segment. Times are in seconds from the first sample."""

    onset: float
    duration: float
    description: str


def is_boundary(description: str) -> bool:
    """Return whether an annotation marks the point at which two segments were joined."""
    return bool(_BOUNDARY_PATTERN.fullmatch(description.strip()))


def is_bad(description: str) -> bool:
    """Return whether no window may overlap an annotation: bad data, or a boundary."""
    return bool(_BAD_PATTERN.match(description.strip())) or is_boundary(description)


def select_bad_annotations(annotations: Iterable[Annotation]) -> list[Annotation]:
    """Return the bad segments, and the boundaries with a duration of 0.

    A boundary's own duration is that of the removed data, which the file does not hold.
    """
    return [
        Annotation(onset, 0.0 if is_boundary(description) else duration, description)
        for onset, duration, description in annotations
        if is_bad(description)
    ]


def list_annotations(raw: BaseRaw) -> list[Annotation]:
    """Return the annotations of ``raw``, with onsets relative to its first sample."""
    annotations = raw.annotations
    onsets, durations = (annotations.onset - raw.first_time).tolist(), annotations.duration.tolist()
    return list(map(Annotation, onsets, durations, annotations.description.tolist(), strict=True))
