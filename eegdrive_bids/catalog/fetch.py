"""Fetch the subjects of a catalog entry, a packed dataset or an OpenNeuro dataset."""

import json
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from eegdrive_bids.catalog.archive import (
    DESCRIPTION_FILE,
    MAX_REGISTRY_BYTES,
    REGISTRY_NAME,
    SHARED_ARCHIVE,
    Archive,
    compute_checksum,
    get_archive_name,
    is_portable,
    list_members,
    parse_registry,
    split_group,
)
from eegdrive_bids.catalog.base import CatalogEntry, RemoteFile, is_url
from eegdrive_bids.catalog.manifest import (
    CacheState,
    FetchManifest,
    install_files,
    read_fetch_manifest,
    unpack_archives,
    withdraw_dataset,
)
from eegdrive_bids.catalog.openneuro import list_eeg_files
from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.core.files import (
    get_cache_directory,
    hash_file,
    hash_json,
    write_atomically,
    write_text,
)
from eegdrive_bids.core.labels import as_list, select_subjects
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import build_output_error, is_same_source
from eegdrive_bids.core.parallel import resolve_worker_count

if TYPE_CHECKING:
    from eegdrive_bids.catalog.download import Downloader

#: The timeout of the check for a newer registry, when a cached version exists.
UPDATE_CHECK_TIMEOUT_SECONDS = 3.0
#: Converting a file takes about five times its size in memory.
_MAX_CONCURRENT_SOURCE_BYTES = 10**9
#: Files of these types can be identical in unrelated studies.
_METADATA_SUFFIXES = (".json", ".tsv", ".vhdr", ".vmrk")
_PIN = re.compile(r"#sha256[=:](.*)$", re.IGNORECASE)


def get_cached_root(name: str) -> Path:
    """Return the BIDS root of the dataset ``name`` in the cache."""
    return get_cache_directory() / "datasets" / name


class _Listing(BaseModel):
    """The files that a host listed at the first fetch, which pin the dataset's version."""

    format_version: Literal[1] = 1
    files: Sequence[RemoteFile]


class RemoteDataset(ABC):
    """A dataset that can be downloaded.

    Attributes
    ----------
    files
        All of its files.
    download_directory, cached_root
        The cache directories of those files, and of the BIDS dataset that is built from them.
    offline_hint
        Explains how to fetch from a local copy. It ends the error of a failed download.
    """

    files: Sequence[RemoteFile]
    download_directory: Path
    cached_root: Path
    offline_hint: str

    @property
    def subjects(self) -> list[str]:
        """The labels of all subjects."""
        return sorted({file.subject for file in self.files if file.subject})

    @property
    def sessions(self) -> list[str]:
        """The labels of the sessions that can be downloaded separately."""
        return sorted({file.session for file in self.files if file.session})

    @cached_property
    def _downloader(self) -> Downloader:
        from eegdrive_bids.catalog.download import Downloader

        return Downloader()

    def fetch(
        self,
        out: Path | None,
        subjects: Sequence[str] | None,
        sessions: Sequence[str] | None,
        jobs: int | None,
        overwrite: bool,
    ) -> Path:
        """Add ``sessions`` of ``subjects`` (None: all) to ``out`` (None: the cache); return it."""
        labels = self._select_sessions(subjects, sessions)
        bids_root = self.cached_root if out is None else out
        if bids_root.resolve() == self.cached_root.resolve():
            modified = self._fetch_into_cache(labels, jobs, overwrite)
        else:
            modified = self._fetch_into_directory(bids_root, labels, jobs, overwrite)
        if modified:
            logger.warning(
                "Keeping the modified files in %s. `eegdrive fetch --overwrite` restores the "
                "published ones:\n  %s",
                *(bids_root, "\n  ".join(sorted(modified))),
            )
        return bids_root

    def _select_sessions(
        self, subjects: Sequence[str] | None, sessions: Sequence[str] | None
    ) -> list[str]:
        """Set the sessions to fetch by subject, and return the selected subjects that have any."""
        labels = self.subjects if subjects is None else select_subjects(subjects, self.subjects)
        self._sessions: dict[str | None, set[str]] = defaultdict(set)
        for file in self.files:
            if file.session and file.subject in labels:
                self._sessions[file.subject].add(file.session)
        if sessions is None:
            return labels
        requested = {str(label).removeprefix("ses-") for label in as_list(sessions)}
        if unknown := (requested or {""}).difference(self.sessions):
            raise build_name_error("session", min(unknown), self.sessions)
        for label in labels:
            if subjects is not None and not self._sessions[label] & requested:
                raise build_name_error(
                    f"session of subject {label}", min(requested), sorted(self._sessions[label])
                )
            self._sessions[label] &= requested
        return [label for label in labels if self._sessions[label]]

    def _read_cache_state(self, labels: list[str]) -> CacheState:
        """Read the state, in which a subject that lacks a requested session is not complete."""
        state = CacheState(self.cached_root)
        state.complete -= {n for n in labels if self._sessions[n] - {*state.sessions.get(n, ())}}
        return state

    def _fetch_into_cache(
        self, labels: list[str], jobs: int | None, overwrite: bool
    ) -> Collection[str]:
        state = self._read_cache_state(labels)
        # A complete cache is only read, so it may be shared and read-only.
        if not overwrite and state.complete.issuperset(labels):
            return state.modified
        with self._get_lock():
            state = self._read_cache_state(labels)  # Another process may have fetched meanwhile.
            if overwrite or not state.complete.issuperset(labels):
                self._update_cache(state, set(labels), resolve_worker_count(jobs), overwrite)
        return CacheState(self.cached_root).modified

    def _update_cache(
        self, state: CacheState, labels: set[str], workers: int, overwrite: bool
    ) -> None:
        if state.complete:
            self.offline_hint += (
                f" The cache holds {len(state.complete)} of the {len(self.subjects)} subjects; "
                f"to use only those, give the directory {self.cached_root}."
            )
        # Incomplete subjects are always restored, because the shared tables list them.
        subjects = (labels | state.incomplete) - state.complete
        for label in subjects | labels:
            unrecorded = () if label in labels else self.sessions
            self._sessions[label].update(state.sessions.get(label, unrecorded))
            state.sessions[label] = sorted(self._sessions[label])
        if overwrite:
            if unrequested := sorted(subjects - labels):  # Their edits are kept.
                self._install(self.cached_root, unrequested, workers, overwrite=False)
            subjects, restored = labels, _list_archive_names(labels)
            for name in [n for n in state.modified if get_archive_name(n) in restored]:
                del state.modified[name]
        state.write_record(*self._install(self.cached_root, sorted(subjects), workers, overwrite))

    def _fetch_into_directory(
        self, bids_root: Path, labels: list[str], jobs: int | None, overwrite: bool
    ) -> Collection[str]:
        if bids_root.is_file():
            raise EegdriveError(f"{bids_root} is a file. Give a directory for the dataset.")
        if bids_root.resolve().parent == self.cached_root.resolve().parent:
            raise EegdriveError(f"{bids_root} is reserved for the cache. Choose another directory.")
        workers = resolve_worker_count(jobs)
        with self._get_lock():
            # An interrupted first conversion can leave only code/eegdrive*.json.
            paths = {*bids_root.glob("[!.]*"), *bids_root.glob("code/[!.]*")}
            paths -= {bids_root / "code", *bids_root.glob("code/eegdrive*.json")}
            if paths and not self._is_source_of(bids_root):
                if not overwrite:
                    reason = "is not empty and does not hold this dataset"
                    raise build_output_error(bids_root, reason)
                self._download(labels, workers)  # If this fails, `bids_root` is unchanged.
                withdraw_dataset(bids_root)
            return self._install(bids_root, labels, workers, overwrite)[1]

    @abstractmethod
    def _is_source_of(self, bids_root: Path) -> bool:
        """Return whether the non-empty directory ``bids_root`` holds a version of this dataset."""

    @abstractmethod
    def _install(
        self, bids_root: Path, subjects: list[str], workers: int, overwrite: bool
    ) -> tuple[Collection[str], Collection[str]]:
        """Write ``subjects``, and return the relative paths of the fetched and modified files."""

    def _select_files(self, subjects: Collection[str]) -> list[RemoteFile]:
        keys = {
            (label, session) for label in subjects for session in (None, *self._sessions[label])
        }
        return [f for f in self.files if f.subject is None or (f.subject, f.session) in keys]

    def _read_listing(self, name: str, list_files: Callable[[], Sequence[RemoteFile]]) -> None:
        """Set the files and directories from the cached listing, or else from the host's."""
        path = get_cached_root(f"{name}.files.json")
        try:
            listing = _Listing.model_validate_json(path.read_bytes())
        except FileNotFoundError, ValidationError:
            try:
                listing = _Listing(files=list_files())
            except EegdriveError as error:
                raise EegdriveError(f"{error}\n{self.offline_hint}") from error
            write_text(path, listing.model_dump_json())
        for file in listing.files:
            if not is_portable(file.name):
                raise EegdriveError(f"{name} has a file with the invalid name {file.name!r:.100}.")
        # Each version has separate directories, so that versions are never mixed.
        version = hash_json([(file.name, file.checksum, file.etag) for file in listing.files])
        name += f"-{version[:8]}"
        self.files, self.cached_root = listing.files, get_cached_root(name)
        self.download_directory = get_cache_directory() / "downloads" / name
        self.offline_hint += f" If the dataset has a new version, delete {path}."

    def _download(self, subjects: Collection[str], workers: int) -> list[RemoteFile]:
        """Download and verify the files of ``subjects`` and the shared files."""
        files = self._select_files(subjects)
        self._downloader.download_files(files, self.download_directory, self.offline_hint, workers)
        return files

    def _get_lock(self) -> FileLock:
        """Return the lock on the downloads and the cached dataset, and log if it is held."""
        self.download_directory.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{self.download_directory}.lock")
        try:
            lock.acquire(blocking=False)
            lock.release()
        except Timeout:
            logger.warning("Waiting for another process that writes %s.", self.download_directory)
        return lock


def _list_archive_names(subjects: Collection[str]) -> set[str]:
    return {SHARED_ARCHIVE, *(f"sub-{label}.zip" for label in subjects)}


class CatalogDataset(RemoteDataset):
    """A catalog entry with remote files. The converter writes it, and keeps the user's edits."""

    def __init__(self, entry: CatalogEntry, mirror: str | None) -> None:
        self._entry = entry
        if entry.list_remote_files:
            self.offline_hint = (
                "With a local copy of the files, run "
                f"`eegdrive convert DIRECTORY BIDS --recipe {entry.name}`."
            )
            self._read_listing(entry.name, entry.list_remote_files)
        else:
            # The variable applies only here, where pinned checksums verify the mirror's files.
            mirror = mirror or os.environ.get("EEGDRIVE_MIRROR")
            self.files, self.cached_root = entry.remote_files, get_cached_root(entry.name)
            self.download_directory = get_cache_directory() / "downloads" / entry.name
            self.offline_hint = (
                "With a local copy of the files, run "
                f"`eegdrive fetch {entry.name} --mirror DIRECTORY`."
            )
        self.files = [file.relocate(mirror) if mirror else file for file in self.files]

    def _is_source_of(self, bids_root: Path) -> bool:
        from eegdrive_bids.convert.manifest import read_manifest

        manifest = read_manifest(bids_root)
        unfinished = manifest.unfinished.get(DESCRIPTION_FILE, [])
        texts = [manifest.files.get(DESCRIPTION_FILE), *unfinished]
        return any(json.loads(text).get("Name") == self._entry.title for text in texts if text)

    def _install(
        self, bids_root: Path, subjects: list[str], workers: int, overwrite: bool
    ) -> tuple[Collection[str], Collection[str]]:
        from eegdrive_bids.convert.manifest import get_stem, read_manifest
        from eegdrive_bids.convert.writer import write_plan

        files = self._download(subjects, workers)
        # The download directory may hold other files, which were not just verified.
        unverified = {self.download_directory.absolute() / f.name for f in {*self.files} - {*files}}
        plan = self._entry.plan_conversion(self.download_directory)
        recordings = [
            r for r in plan.recordings if r.subject in subjects and unverified.isdisjoint(r.sources)
        ]
        plan, stems = replace(plan, recordings=recordings), {r.stem for r in recordings}
        # The converter merges text edits even with overwrite, and skips an edited recording.
        selected = _list_archive_names(subjects)
        for name, text in read_manifest(bids_root).files.items():
            is_missing = name.startswith("sub-") and not os.path.lexists(bids_root / name)
            is_planned = "/eeg/" not in name or get_stem(name) in stems
            if get_archive_name(name) in selected and is_planned and (overwrite or is_missing):
                write_text(bids_root / name, text)
        largest_size = max(file.size for file in files)
        workers = min(workers, max(1, _MAX_CONCURRENT_SOURCE_BYTES // largest_size))
        write_plan(plan, bids_root, workers, overwrite=overwrite)
        texts = read_manifest(bids_root).files
        data_files = [name.removesuffix("vhdr") + "eeg" for name in texts if name.endswith(".vhdr")]
        modified = [
            name
            for name, text in texts.items()
            if (bids_root / name).is_file() and (bids_root / name).read_bytes() != text.encode()
        ]
        return [*texts, *data_files], modified


class OpenNeuroDataset(RemoteDataset):
    """The EEG of an OpenNeuro dataset that has no catalog entry. Its files are copied unchanged."""

    def __init__(self, identifier: str, mirror: str | None) -> None:
        self._identifier = identifier
        self.offline_hint = "With a local copy of the dataset, give its directory instead."
        self._read_listing(identifier, lambda: list_eeg_files(identifier))
        self.files = [file.relocate(mirror) if mirror else file for file in self.files]

    def _is_source_of(self, bids_root: Path) -> bool:
        manifest = read_fetch_manifest(bids_root)
        return manifest is not None and manifest.origin == self._identifier

    def _install(
        self, bids_root: Path, subjects: list[str], workers: int, overwrite: bool
    ) -> tuple[Collection[str], Collection[str]]:
        manifest = read_fetch_manifest(bids_root) or FetchManifest(origin=self._identifier)
        directory, digests = self.download_directory, {self._identifier: self.cached_root.name}
        if manifest.archives != digests:  # Everything in the directory is updated.
            for file in self.files:
                if file.subject and file.name in manifest.files:
                    subjects = subjects if file.subject in subjects else [*subjects, file.subject]
                    self._sessions[file.subject].update([file.session] if file.session else ())

        def copy_files(names: list[str], staging: Path) -> None:
            for name in names:
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(directory / name, staging / name)

        names = [file.name for file in self._download(subjects, workers)]
        published = {name: value for name in names if (value := compute_checksum(directory / name))}
        obsolete = manifest.files.keys() - {file.name for file in self.files}
        modified = install_files(
            bids_root, manifest, published, digests, obsolete, copy_files, overwrite
        )
        return manifest.files, modified


class PackedDataset(RemoteDataset):
    """One version of the output of `pack`, at a URL, DOI or directory with an optional pin."""

    def __init__(self, location: str, mirror: str | None) -> None:
        base_url, pin = _parse_location(location)
        self._origin = f"published-{hash_json(base_url)[:16]}"
        self.download_directory = get_cache_directory() / "downloads" / self._origin
        self.offline_hint = (
            f"With a local copy of {REGISTRY_NAME} and the archives, "
            "run `eegdrive fetch DIRECTORY --out BIDS`."
        )
        self._host = host = mirror or base_url
        registry = RemoteFile(REGISTRY_NAME, pin, MAX_REGISTRY_BYTES, "").relocate(host)
        self._archives = self._read_pinned(registry) if pin else self._read_latest(registry)
        self.files = list(map(self._locate_archive, self._archives))
        # Each version has a separate directory, so that versions are never mixed.
        version = hash_json([base_url, [file.checksum for file in self.files]])[:16]
        self.cached_root = get_cached_root(f"published-{version}")

    def _locate_archive(self, archive: Archive) -> RemoteFile:
        file = RemoteFile(
            archive.name, f"sha256:{archive.sha256}", archive.size, "", archive.subject
        )
        return file.relocate(self._host)

    def _download(self, subjects: Collection[str], workers: int) -> list[RemoteFile]:
        """Download the subjects' archives, or the groups that hold those that are missing."""
        directory, files = self.download_directory, self._select_files(subjects)
        archives = {archive.name: archive for archive in self._archives}
        hosted = dict.fromkeys(
            archive.group or archive
            for archive in (archives[file.name] for file in files)
            if not archive.group or not _has_digest(directory / archive.name, archive.sha256)
        )
        downloads = list(map(self._locate_archive, hosted))
        self._downloader.download_files(downloads, directory, self.offline_hint, workers)
        for group in (archive for archive in hosted if archive.name not in archives):
            split_group(directory / group.name, [a for a in self._archives if a.group == group])
        return files

    def _read_pinned(self, registry: RemoteFile) -> list[Archive]:
        """Read a registry by checksum. The cache holds all but the latest under ``registries/``."""
        digest = str(registry.checksum).removeprefix("sha256:")
        latest = self.download_directory / REGISTRY_NAME
        pinned = self.download_directory / "registries" / digest / REGISTRY_NAME
        for path in (latest, pinned):
            if _has_digest(path, digest):
                return parse_registry(path.read_bytes(), registry.url)
        archives = self._download_registry(registry, pinned)
        if not latest.exists():
            _write_bytes(latest, pinned.read_bytes())
        return archives

    def _read_latest(self, registry: RemoteFile) -> list[Archive]:
        """Read the host's registry, or the cached registry if the host does not respond."""
        latest = self.download_directory / REGISTRY_NAME
        try:
            cached_content = latest.read_bytes()
            cached_archives = parse_registry(cached_content, registry.url)
        except FileNotFoundError, EegdriveError:
            return self._download_registry(registry, latest)
        date = datetime.fromtimestamp(latest.stat().st_mtime, UTC).date()
        try:
            content = self._downloader.read_file(registry, UPDATE_CHECK_TIMEOUT_SECONDS)
            archives = parse_registry(content, registry.url)
            if content != cached_content:
                previous = self.download_directory / "registries" / hash_file(latest)
                _write_bytes(previous / REGISTRY_NAME, cached_content)
                _write_bytes(latest, content)
                logger.warning("%s has changed since %s; using the new one.", registry.url, date)
        except (EegdriveError, OSError) as error:  # OSError: the cache is read-only.
            logger.warning("%s\nUsing the version that was cached on %s.", error, date)
            return cached_archives
        return archives

    def _download_registry(self, registry: RemoteFile, path: Path) -> list[Archive]:
        with self._get_lock():
            try:  # Another process may have downloaded it meanwhile.
                parse_registry(path.read_bytes(), registry.url)
            except FileNotFoundError, EegdriveError:
                path.unlink(missing_ok=True)
            self._downloader.download_files([registry], path.parent, self.offline_hint)
            return parse_registry(path.read_bytes(), registry.url)

    def _is_source_of(self, bids_root: Path) -> bool:
        from eegdrive_bids.convert.manifest import read_manifest

        if manifest := read_fetch_manifest(bids_root):
            local = [digest for name, digest in manifest.archives.items() if name != SHARED_ARCHIVE]
            incoming = [archive.sha256 for archive in self._archives if archive.subject]
            is_same_url = manifest.origin == self._origin
            return is_same_url or (bool(local) and is_same_source(local, incoming))
        # Only release 0.1.0 fetched without a manifest, and its conversions recorded no origin.
        labels = [label for label in self.subjects if (bids_root / f"sub-{label}").is_dir()]
        if not labels or read_manifest(bids_root).origin is not None:
            return False
        if not self._infer_manifest(bids_root).files:
            self._download(labels[:1], 1)
        matches = [
            compute_checksum(bids_root / name) == checksum
            for name, checksum in self._infer_manifest(bids_root).files.items()
            if name.startswith("sub-") and not name.endswith(_METADATA_SUFFIXES)
        ]
        return 2 * sum(matches) >= len(matches) > 0

    def _infer_manifest(self, bids_root: Path) -> FetchManifest:
        """Describe a directory without a manifest by the last downloads of its subjects."""
        manifest = FetchManifest(origin=self._origin)
        paths = [self.download_directory / f"{path.name}.zip" for path in bids_root.glob("sub-*/")]
        if any(path.is_file() for path in paths):
            for path in [*paths, self.download_directory / SHARED_ARCHIVE]:
                with suppress(FileNotFoundError, EegdriveError):  # It is downloaded again.
                    manifest.files |= list_members(path)
        return manifest

    def _install(
        self, bids_root: Path, subjects: list[str], workers: int, overwrite: bool
    ) -> tuple[Collection[str], Collection[str]]:
        manifest = read_fetch_manifest(bids_root) or self._infer_manifest(bids_root)
        manifest.origin = self._origin
        local_subjects = {path.name.removeprefix("sub-") for path in bids_root.glob("sub-*/")}
        # Every subject in the directory is updated, so that versions are never mixed.
        outdated = [
            str(a.subject)
            for a in self._archives
            if a.subject in local_subjects and manifest.archives.get(a.name) != a.sha256
        ]
        names = {file.name for file in self._download({*subjects, *outdated}, workers)}
        withdrawn = set(map(get_archive_name, manifest.files)) - {a.name for a in self._archives}
        modified = unpack_archives(
            [archive for archive in self._archives if archive.name in names],
            self.download_directory,
            bids_root,
            manifest,
            workers,
            withdrawn=withdrawn,
            overwrite=overwrite,
        )
        unpublished = sorted(local_subjects.difference(self.subjects))
        if unpublished := [label for label in unpublished if f"sub-{label}.zip" not in withdrawn]:
            logger.warning(
                "%s holds subjects that are not in the published version: %s. Move them out of "
                "it unless you added them.",
                *(bids_root, ", ".join(unpublished)),
            )
        return manifest.files, modified


def _parse_location(location: str) -> tuple[str, str | None]:
    """Return the URL or directory that holds the registry, and the pinned checksum, if any."""
    pin = _PIN.search(location)
    if pin and not re.fullmatch(r"[0-9a-fA-F]{64}", pin[1]):
        raise EegdriveError(f"The pin {pin[1]!r} is not the 64 hexadecimal digits of a SHA-256.")
    base = location[: pin.start()] if pin else location
    if is_url(base) and re.search("[#?]", base):
        raise EegdriveError(
            f"{base} has a query or a fragment. Give the URL of the directory that holds "
            f"{REGISTRY_NAME}, optionally followed by #sha256=CHECKSUM."
        )
    base = re.sub(r"(?i)^(https?://(dx\.)?doi\.org/|doi:/*)", "doi:", base)
    if base.startswith("doi:") and not re.fullmatch(r"doi:10\.[^/]+/.+", base):
        raise EegdriveError(f"{location} is not a DOI such as doi:10.5281/zenodo.1234567.")
    base = base.removesuffix(REGISTRY_NAME)
    base = base.rstrip("/") if is_url(base) else str(Path(base).expanduser().resolve())
    return base, f"sha256:{pin[1].lower()}" if pin else None


def _has_digest(path: Path, sha256: str) -> bool:
    return path.is_file() and hash_file(path) == sha256


def _write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary:
        temporary.write_bytes(content)
