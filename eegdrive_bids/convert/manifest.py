"""The record of what conversions wrote, and the comparison of a dataset's files with it."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, StringConstraints, ValidationError

from eegdrive_bids.bids.metadata import METADATA_FILE
from eegdrive_bids.convert.plan import COMPRESSED_SUFFIX, DATA_SUFFIX, HEADER_SUFFIX
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import hash_file

MANIFEST_FILE = "code/eegdrive-written.json"
#: A relative path that cannot leave the BIDS root.
BidsPath = Annotated[str, StringConstraints(pattern=r"^([A-Za-z0-9-]+/)*[\w-]+(\.[a-z]+){0,2}$")]


class Manifest(BaseModel):
    """The files as last generated, against which a user's edits are detected.

    Attributes
    ----------
    origin
        The type of plan that wrote the dataset. None in format version 1.
    sources, samples
        The fingerprint of each recording's source and the SHA-256 of its data file, by stem.
    files
        The content of each text file, by its path relative to the BIDS root.
    unfinished
        Texts and data file digests that an interrupted conversion was writing or deleting.
    """

    format_version: Literal[1, 2] = 2
    origin: Literal["study", "recipe"] | None = None
    sources: dict[BidsPath, str] = {}
    samples: dict[BidsPath, str] = {}
    files: dict[BidsPath, str] = {}
    unfinished: dict[BidsPath, list[str]] = {}

    def is_generated(self, name: str, content: str | None) -> bool:
        """Return whether a text or a data file's digest is None or was written by a conversion."""
        is_data = name.endswith(DATA_SUFFIX)
        recorded = self.samples.get(get_stem(name)) if is_data else self.files.get(name)
        return content in (None, recorded, *self.unfinished.get(name, []))

    def is_edited(self, bids_root: Path, name: str) -> bool:
        """Return whether the user edited or added the file ``name``."""
        if name.endswith(DATA_SUFFIX):
            return not self.is_generated(name, hash_data_file(bids_root / name))
        if name in self.files or name in self.unfinished:
            return not self.is_generated(name, read_local_text(bids_root, name))
        return os.path.lexists(bids_root / name)


def read_manifest(bids_root: Path) -> Manifest:
    """Read a dataset's manifest, or return an empty one if it has none."""
    path = bids_root / MANIFEST_FILE
    try:
        return Manifest.model_validate_json(path.read_bytes()) if path.is_file() else Manifest()
    except ValidationError as error:
        raise EegdriveError(
            f"{path} is corrupt or from a later release. Restore it, or convert into a new "
            "directory."
        ) from error


def get_stem(name: str) -> str:
    """Strip the suffix, extension and ``recording`` entity from the path of a recording's file."""
    return name.rpartition("_")[0].partition("_recording-")[0]


def get_recording_stems(names: Iterable[str]) -> set[str]:
    """Return the `PlannedRecording.stem` of each recording whose header is among ``names``."""
    return {get_stem(name) for name in names if name.endswith(HEADER_SUFFIX)}


def list_local_files(bids_root: Path, stem: str) -> list[str]:
    """List the existing files of a recording, including those that the user added."""
    names = (path.relative_to(bids_root).as_posix() for path in bids_root.glob(f"{stem}_*"))
    return sorted(name for name in names if not name.startswith(f"{stem}_run-"))


def hash_data_file(path: Path) -> str | None:
    """Return a data file's SHA-256, None if it is absent, or "" if it is not a regular file."""
    if path.is_file():
        return hash_file(path)
    return "" if os.path.lexists(path) else None


def read_local_text(bids_root: Path, name: str) -> str | None:
    """Read a text file of the dataset. Invalid UTF-8 is escaped, and a dangling link is empty."""
    path = bids_root / name
    if name.endswith(COMPRESSED_SUFFIX):
        return hash_data_file(path)
    if not path.is_file():
        return "" if os.path.lexists(path) else None
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    with suppress(ValueError, TypeError):
        return set_complete_flag(text, True) if name == METADATA_FILE else text
    return text


def set_complete_flag(metadata_text: str, is_complete: bool) -> str:
    """Return the text of ``code/eegdrive.json`` with ``complete`` set."""
    return format_json(json.loads(metadata_text) | {"complete": is_complete})


def format_json(content: object) -> str:
    """Format JSON as the dataset's files store it."""
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"
