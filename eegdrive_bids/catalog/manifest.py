"""Record which files `fetch` wrote, and update them without losing a user's edits."""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from eegdrive_bids.catalog.archive import (
    DESCRIPTION_FILE,
    Archive,
    Checksum,
    compute_checksum,
    extract_members,
    get_archive_name,
    list_members,
)
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import check_free_space, write_text
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.parallel import map_in_threads

_MANIFEST_FILE = ".eegdrive-fetch.json"
#: Archives of release 0.1.0 contain the converter's manifest of the publisher's directory.
_V1_CONVERSION_MANIFEST = "code/eegdrive-written.json"
#: Receives a user's files that are no longer part of the dataset.
_WITHDRAWN_DIRECTORY = "sourcedata/withdrawn"
_STAGING_PREFIX = ".unpacking-"
#: The recorded signature of a modified file. It matches no real file.
_MODIFIED_SIGNATURE = (-1, -1)


class FetchManifest(BaseModel):
    """The version of a packed or OpenNeuro dataset that a directory holds.

    Attributes
    ----------
    origin
        A digest of the dataset's URL, or its OpenNeuro identifier.
    archives
        The SHA-256 of each unpacked archive by name, or the listing's version by identifier.
    files
        The published checksum of each unpacked file, by relative path. A file with a different
        checksum was modified by the user.
    """

    format_version: Literal[1] = 1
    origin: str
    archives: dict[str, str] = {}
    files: dict[str, Checksum] = {}


def read_fetch_manifest(bids_root: Path) -> FetchManifest | None:
    """Read the manifest of ``bids_root``. A dataset that release 0.1.0 fetched has none."""
    path = bids_root / _MANIFEST_FILE
    try:
        return FetchManifest.model_validate_json(path.read_bytes()) if path.is_file() else None
    except ValidationError as error:
        raise EegdriveError(
            f"{path} is corrupt or from a later release. Delete it, or choose another directory."
        ) from error


class _CacheRecord(BaseModel):
    """The signatures of a cached dataset's files, by top-level name and then by relative path."""

    format_version: int = 1
    parts: dict[str, dict[str, tuple[int, int]]] = {}
    sessions: dict[str, list[str]] = {}


class CacheState:
    """The changes to a cached dataset since its last complete fetch. No file content is read.

    Attributes
    ----------
    complete, incomplete : set of str
        The fetched subjects, by whether all of their files exist. No subject is complete if a
        shared file or the record is missing.
    modified : dict
        The current signature of each modified file, by relative path.
    sessions : dict
        The fetched sessions of each subject, if the dataset's files have sessions.
    """

    def __init__(self, bids_root: Path) -> None:
        self._bids_root, self._record_path = bids_root, bids_root.with_suffix(".json")
        try:
            record = _CacheRecord.model_validate_json(self._record_path.read_bytes())
        except FileNotFoundError, ValidationError:
            record = _CacheRecord()
        parts, self.sessions = record.parts, record.sessions
        self.modified: dict[str, tuple[int, int]] = {}
        incomplete_parts = set()
        for part, signatures in parts.items():
            for name, expected in signatures.items():
                if (actual := self._get_signature(name)) is None:
                    incomplete_parts.add(part)
                elif actual != expected:
                    self.modified[name] = actual
        labels = {part: part.removeprefix("sub-") for part in parts if part.startswith("sub-")}
        self.incomplete = {labels[part] for part in incomplete_parts & labels.keys()}
        has_shared_files = incomplete_parts <= labels.keys()
        self.complete = set(labels.values()) - self.incomplete if has_shared_files else set()

    def write_record(self, names: Iterable[str], modified: Collection[str]) -> None:
        """Record the fetched files ``names``, of which ``modified`` contain a user's edits.

        A file in `self.modified` stays modified unless it has been rewritten since.
        """
        record = _CacheRecord(sessions=self.sessions)
        for name in names:
            if signature := self._get_signature(name):
                is_modified = name in modified or signature == self.modified.get(name)
                signatures = record.parts.setdefault(name.partition("/")[0], {})
                signatures[name] = _MODIFIED_SIGNATURE if is_modified else signature
        write_text(self._record_path, record.model_dump_json())

    def _get_signature(self, name: str) -> tuple[int, int] | None:
        # Without the status change time, so that making a shared cache read-only changes nothing.
        try:
            status = (self._bids_root / name).stat()
        except FileNotFoundError, NotADirectoryError:
            return None
        return status.st_size, status.st_mtime_ns


def unpack_archives(
    archives: Sequence[Archive],
    download_directory: Path,
    bids_root: Path,
    manifest: FetchManifest,
    workers: int,
    *,
    withdrawn: Collection[str] = (),
    overwrite: bool = False,
) -> list[str]:
    """Do `install_files` from verified ``archives``. ``withdrawn`` names unpublished archives."""
    published: dict[str, Checksum] = {}
    for archive in archives:
        published |= list_members(download_directory / archive.name, archive.unpacked_size)
    if not (bids_root / _V1_CONVERSION_MANIFEST).exists():
        published.pop(_V1_CONVERSION_MANIFEST, None)
    affected = {archive.name for archive in archives}.union(withdrawn)
    obsolete = {n for n in manifest.files if get_archive_name(n) in affected} - published.keys()

    def extract_files(names: list[str], staging: Path) -> None:
        paths = [download_directory / archive.name for archive in archives]
        map_in_threads(lambda p: extract_members(p, names, staging), paths, "Unpacking", workers)

    digests = {archive.name: archive.sha256 for archive in archives}
    return install_files(
        bids_root, manifest, published, digests, obsolete, extract_files, overwrite, withdrawn
    )


def install_files(
    bids_root: Path,
    manifest: FetchManifest,
    published: Mapping[str, Checksum],
    digests: Mapping[str, str],
    obsolete: Collection[str],
    stage_files: Callable[[list[str], Path], None],
    overwrite: bool,
    withdrawn: Collection[str] = (),
) -> list[str]:
    """Update ``bids_root`` and ``manifest`` to the ``published`` files; return the modified ones.

    A file is replaced, or deleted as ``obsolete``, only if it has the checksum in ``manifest``.
    ``overwrite`` also replaces modified files. ``stage_files`` writes the named files into a
    directory, and ``digests`` become `FetchManifest.archives`.
    """
    bids_root.mkdir(parents=True, exist_ok=True)
    for path in (bids_root / name for name in [*published, *obsolete]):
        if not path.resolve().is_relative_to(bids_root.resolve()):
            raise EegdriveError(f"{path} links outside {bids_root}. Choose another directory.")
    pending: list[str] = []
    modified: list[str] = []
    for name, expected in published.items():
        if (actual := compute_checksum(bids_root / name)) != expected:
            is_replaceable = actual and (overwrite or actual == manifest.files.get(name))
            is_pending = is_replaceable or not os.path.lexists(bids_root / name)
            (pending if is_pending else modified).append(name)
    outdated = [n for n in modified if manifest.files.get(n) not in (None, published[n])]
    check_free_space(bids_root, sum(published[name][0] for name in pending))
    for stale_directory in bids_root.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(stale_directory)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=bids_root) as staging:
        stage_files(pending, Path(staging))
        # An interrupted update resumes from this state.
        write_text(bids_root / _MANIFEST_FILE, manifest.model_dump_json() + "\n")
        _remove_obsolete_files(bids_root, obsolete, withdrawn, manifest)
        _merge_directory(Path(staging), bids_root)
    # An outdated file retains its previous checksum, so that each fetch reports it.
    manifest.files |= {name: value for name, value in published.items() if name not in outdated}
    manifest.archives |= digests
    write_text(bids_root / _MANIFEST_FILE, manifest.model_dump_json() + "\n")
    if outdated:
        logger.warning(
            "The publisher changed these files, but %s retains your edits of their previous "
            "version:\n  %s",
            *(bids_root, "\n  ".join(outdated)),
        )
    return modified


def withdraw_dataset(bids_root: Path) -> None:
    """Move the content of ``bids_root`` under ``sourcedata/``, before writing a new dataset."""
    _withdraw_paths(bids_root, sorted({p.name for p in bids_root.glob("[!.]*")} - {"sourcedata"}))
    (bids_root / _MANIFEST_FILE).unlink(missing_ok=True)


def _withdraw_paths(bids_root: Path, names: Iterable[str]) -> None:
    """Move those of ``names`` that exist into a new directory under `_WITHDRAWN_DIRECTORY`."""
    candidates = (bids_root / _WITHDRAWN_DIRECTORY / str(number) for number in count(1))
    destination = next(path for path in candidates if not path.exists())
    for name in names:
        if os.path.lexists(bids_root / name):
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            (bids_root / name).rename(destination / name)
            logger.warning("%s is not in the dataset; moved to %s.", name, destination / name)


def _remove_obsolete_files(
    bids_root: Path, names: Iterable[str], withdrawn: Collection[str], manifest: FetchManifest
) -> None:
    """Delete the unmodified files among ``names``, and move the others out of the dataset."""
    modified = []
    for name in sorted(names):
        if compute_checksum(bids_root / name) == manifest.files.pop(name):
            (bids_root / name).unlink()
            with suppress(OSError):  # Stops at the first directory that is not empty.
                for parent in Path(name).parents[:-1]:
                    (bids_root / parent).rmdir()
        elif get_archive_name(name) not in withdrawn:
            modified.append(name)
    if directories := sorted(Path(name).stem for name in withdrawn):
        logger.warning("The publisher withdrew %s from the dataset.", ", ".join(directories))
    _withdraw_paths(bids_root, [*modified, *directories])
    manifest.archives = {n: v for n, v in manifest.archives.items() if n not in withdrawn}


def _merge_directory(source: Path, target: Path) -> None:
    """Move new directories whole, so that a partial subject is never visible."""
    # The description moves last, so that an interrupted first fetch is not a dataset.
    for path in sorted(source.iterdir(), key=lambda path: path.name == DESCRIPTION_FILE):
        if (target / path.name).is_dir():
            _merge_directory(path, target / path.name)
        else:
            path.replace(target / path.name)
