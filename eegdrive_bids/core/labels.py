"""Convert typed text to BIDS labels and column names, and match it to subjects."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from eegdrive_bids.core.errors import EegdriveError, build_name_error

_NUMBERED_LABEL = re.compile(r"(?:participant|subject|sub)?([a-z]*)0*(\d+)")


def as_list(values: Any) -> Any:
    """Return one value or a sequence of values as a list. None stays None."""
    if values is None:
        return None
    is_sequence = isinstance(values, Sequence) and not isinstance(values, str)
    return list(values) if is_sequence else [values]


def make_bids_label(text: str) -> str:
    """Keep the letters and digits of ``text``, without their accents."""
    return re.sub(r"[^A-Za-z0-9]", "", unicodedata.normalize("NFKD", text))


def normalize_label(text: str) -> str:
    """Return the comparison key of a subject, scenario or complexity. ``1.0`` equals ``1``."""
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", text.strip())
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def normalize_heading(heading: str) -> str:
    """Convert a heading such as ``Cognitive Load (1-5)`` to ``cognitive_load``."""
    words = re.split(r"[\s_.-]+", re.split(r"[(\[]", heading)[0])
    return "_".join(filter(None, map(make_bids_label, words))).lower()


def split_subject_label(text: str) -> tuple[str, str]:
    """Split ``P01`` into its prefix and its number without zeros. Other text has no number."""
    match = _NUMBERED_LABEL.fullmatch(normalize_label(text))
    return (match[1], match[2]) if match else (normalize_label(text), "")


def find_subject(text: str, labels: Mapping[str, str]) -> str | None:
    """Return the subject label that ``text`` denotes, or None.

    ``labels`` maps `normalize_label` keys to labels. ``p1`` and ``1`` denote ``P01`` if no other
    label matches.
    """
    if exact_match := labels.get(normalize_label(text)):
        return exact_match
    prefix, number = split_subject_label(text)
    parts = {label: split_subject_label(label) for label in labels.values()}
    full_matches = [label for label in parts if prefix and parts[label] == (prefix, number)]
    number_matches = [
        label
        for label, (label_prefix, label_number) in parts.items()
        if number and label_number == number and "" in (label_prefix, prefix)
    ]
    matches = full_matches or number_matches
    if len(matches) > 1:
        raise EegdriveError(f"subject {text!r} could be {' or '.join(matches)}. Write it in full.")
    return matches[0] if matches else None


def select_subjects(requested: str | Sequence[str], labels: Collection[str]) -> list[str]:
    """Resolve subjects as users type them (``sub-07``, ``7``, ``p01``) to sorted ``labels``."""
    labels_by_key = {normalize_label(label): label for label in labels}
    selected = set()
    for value in as_list(requested):
        text = str(value).strip().removeprefix("sub-")
        label = text if text in labels else find_subject(text, labels_by_key)
        if label is None:
            raise build_name_error("subject", text, sorted(labels))
        selected.add(label)
    if not selected:
        raise EegdriveError("The list of subjects is empty. Omit it to select every subject.")
    return sorted(selected)
