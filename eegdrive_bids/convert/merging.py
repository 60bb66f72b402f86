"""Three-way merge of newly generated files with a user's edits of a dataset."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eegdrive_bids.bids.metadata import METADATA_FILE
from eegdrive_bids.bids.tsv import MISSING, format_tsv, parse_tsv
from eegdrive_bids.convert.manifest import (
    Manifest,
    format_json,
    get_recording_stems,
    get_stem,
    list_local_files,
    read_local_text,
)
from eegdrive_bids.convert.plan import HEADER_SUFFIX

_ABSENT = object()
#: Keys and columns whose generated values changed after format version 1. A user who had filled
#: them in does not conflict with the study.
_NEW_KEYS = (
    *("Manufacturer", "ManufacturersModelName", "SoftwareVersions", "SoftwareFilters"),
    *("HardwareFilters", "EEGReference", "BIDSVersion", "low_cutoff", "high_cutoff"),
)


@dataclass
class ChangeSet:
    """The difference between a dataset and its next state. Keys are relative to the BIDS root.

    Attributes
    ----------
    manifest, metadata_text
        The next manifest, and the next text of ``code/eegdrive.json``.
    texts, removed
        The texts to write, and the files to delete.
    edited, conflicts
        The files that the user edited, and the reason why each unmergeable one is kept.
    """

    manifest: Manifest = field(default_factory=Manifest)
    metadata_text: str = ""
    texts: dict[str, str] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    edited: set[str] = field(default_factory=set)
    conflicts: dict[str, str] = field(default_factory=dict)


def compute_changes(
    bids_root: Path,
    texts: Mapping[str, str],
    previous: Manifest,
    retained: Collection[str],
    replaced: Collection[str],
    overwrite: bool,
) -> ChangeSet:
    """Compare the generated ``texts`` with the dataset, and merge the user's edits into them.

    The files of the ``retained`` stems are not changed. The ``replaced`` paths are not merged.
    """
    changes = ChangeSet()
    for name, incoming in sorted(texts.items()):
        changes.manifest.files[name] = text = incoming
        # BIDS allows only one README, and the user may have renamed it.
        if get_stem(name) in retained or (name == "README" and any(bids_root.glob("README.*"))):
            continue
        local = read_local_text(bids_root, name)
        if name == "CHANGES" and local is not None:  # Its first entry is all that is generated.
            continue
        # The metadata file is written before the first manifest.
        is_replaced = name in replaced or (name == METADATA_FILE and name not in previous.files)
        if not (is_replaced or previous.is_generated(name, local)):
            changes.edited.add(name)
            new_keys = _NEW_KEYS if previous.format_version == 1 else ()
            merged, base, conflict = _merge_file(
                name, previous.files.get(name), local or "", incoming, new_keys
            )
            if not (conflict and overwrite):
                text = merged
                if conflict:
                    changes.conflicts[name] = conflict
                if base is None:
                    del changes.manifest.files[name]
                else:
                    changes.manifest.files[name] = base
        if text != local:
            changes.texts[name] = text
        if name == METADATA_FILE:
            changes.metadata_text = text

    stems, recorded = get_recording_stems(texts), {*previous.files, *previous.unfinished}
    obsolete = {
        name
        for name in recorded
        if name not in texts and (get_stem(name) not in stems or "_physio." in name)
    }
    for stem in get_recording_stems(recorded) - stems:
        obsolete.update(list_local_files(bids_root, stem))
    for name in sorted(obsolete):
        if overwrite or not previous.is_edited(bids_root, name):
            changes.removed.append(name)
        else:
            changes.conflicts[name] = "it was edited, and the study no longer has it"
            if name in previous.files and not name.endswith(HEADER_SUFFIX):
                changes.manifest.files[name] = previous.files[name]
    return changes


def _merge_file(
    name: str, base: str | None, local: str, incoming: str, new_keys: Collection[str]
) -> tuple[str, str | None, str | None]:
    """Return the merged text, the base of the next merge, and a description of any conflict.

    JSON merges by key and tables by cell. In a conflict, the text keeps the local value and the
    next base keeps the previous one, so that the conflict is reported until it is resolved.
    """
    if local == incoming:
        return local, incoming, None
    if base is None:
        return local, None, "it was not written by `eegdrive convert`"
    if name.endswith((".vhdr", ".vmrk")):
        return local, base, "it was edited, and cannot be merged"
    if not name.endswith((".json", ".tsv")):
        return local, base, None if incoming == base else "both you and the study changed it"
    conflicts: list[str] = []
    try:
        local.encode()  # Raises for bytes that were not UTF-8.
        if name.endswith(".json"):
            values = json.loads(base), json.loads(local), json.loads(incoming)
            text, next_base = map(format_json, _merge_values(*values, "", conflicts, new_keys))
        else:
            text, next_base = _merge_tables(name, (base, local, incoming), conflicts, new_keys)
    except (ValueError, KeyError, RecursionError) as error:
        return local, base, f"it was edited and no longer parses ({error!s:.80})"
    if conflicts:
        return text, next_base, "; ".join(conflicts[:5])
    return local if incoming == base else text, incoming, None


def _merge_tables(
    name: str, texts: tuple[str, str, str], conflicts: list[str], new_keys: Collection[str]
) -> tuple[str, str]:
    base, local, incoming = (text.lstrip("\n").partition("\n")[0].split("\t") for text in texts)
    deleted = set(base) - set(local)
    # An event's key is its onset, duration and type; any other row's is its first cell.
    is_events = name.endswith("_events.tsv")
    key_columns = incoming[: 3 if is_events else 1]
    base_rows, local_rows, incoming_rows = (_parse_table(t, key_columns, deleted) for t in texts)
    merged, next_base = _merge_values(base_rows, local_rows, incoming_rows, "", conflicts, new_keys)
    rows = list(merged.values())
    if is_events:
        rows.sort(key=lambda row: float(row.get("onset", "inf")))
    columns = [c for c in incoming if c not in deleted] + [c for c in local if c not in base]
    return format_tsv(rows, columns), format_tsv(next_base.values(), incoming)


def _parse_table(text: str, key_columns: list[str], deleted: set[str]) -> dict[str, dict[str, str]]:
    """Index the rows by key and occurrence, without missing cells and the ``deleted`` columns."""
    header, *lines = [line.split("\t") for line in text.split("\n") if line.strip()] or [[]]
    if len(set(header)) < len(header) or any(len(line) > len(header) for line in lines):
        raise ValueError("a column name is repeated, or a row has more cells than the header")
    rows, counts = {}, Counter[str]()
    for row in parse_tsv(text):
        key = " ".join(row[column] for column in key_columns)
        counts[key] += 1
        cells = {
            c: cell for c, cell in row.items() if c not in deleted and cell not in ("", MISSING)
        }
        rows[key if counts[key] == 1 else f"{key}\t#{counts[key]}"] = cells
    return rows


def _merge_values(
    base: Any,
    local: Any,
    incoming: Any,
    location: str,
    conflicts: list[str],
    new_keys: Collection[str],
) -> tuple[Any, Any]:
    """Return the merged value and the next base, and append to ``conflicts``."""
    if local == base:
        return incoming, incoming
    if incoming in (base, local) or any(location.endswith(f"[{key}]") for key in new_keys):
        return local, incoming
    if isinstance(local, dict) and isinstance(incoming, dict):
        base = base if isinstance(base, dict) else {}
        merged, next_base = {}, {}
        for key in incoming | local | base:
            values = base.get(key, _ABSENT), local.get(key, _ABSENT), incoming.get(key, _ABSENT)
            merged[key], next_base[key] = _merge_values(
                *values, f"{location}[{key}]", conflicts, new_keys
            )
        return _drop_absent(merged), _drop_absent(next_base)
    edited, generated = ("absent" if v is _ABSENT else f"{v!r:.60}" for v in (local, incoming))
    conflicts.append(f"{location} is {edited} in your edit and {generated} in the study")
    return local, base


def _drop_absent(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not _ABSENT}
