"""The packed format: a ZIP archive per subject, a shared archive, and a registry file.

The registry is a pooch registry. Its comments hold the format version, and the size in bytes of
each archive and of its content:

    # eegdrive-pack 1
    # size dataset.zip 5120 4711
    dataset.zip sha256:9f2c...

Format version 2 is for more than `_MAX_SUBJECT_FILES` subjects. Their archives are the members
of ``group-N.zip`` files, and follow their group in the registry, entirely as comments.
"""

import math
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path, PurePosixPath

from eegdrive_bids.bids.metadata import METADATA_FILE, read_dataset_metadata
from eegdrive_bids.bids.tsv import read_table
from eegdrive_bids.catalog.base import NO_REDISTRIBUTION
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import check_free_space, hash_file, write_atomically
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import OutputGuard, fingerprint_dataset
from eegdrive_bids.core.parallel import map_in_threads

REGISTRY_NAME = "registry.txt"
DESCRIPTION_FILE = "dataset_description.json"
#: The archive of the files outside the subject directories.
SHARED_ARCHIVE = "dataset.zip"
#: Enough for about 50,000 subjects.
MAX_REGISTRY_BYTES = 10_000_000
_MAX_MEMBER_COUNT = 100_000
_MAX_PATH_DEPTH = 32
_CHUNK_BYTES = 1 << 20
#: A Zenodo record takes 100 files, including the registry and the shared archive.
_MAX_SUBJECT_FILES = 98
_HEADERS = ("# eegdrive-pack 1", "# eegdrive-pack 2")
_SUBJECT_DIRECTORY = re.compile(r"sub-([A-Za-z0-9+]+)")
_ARCHIVE_NAME = r"dataset\.zip|sub-[A-Za-z0-9+]+\.zip|group-\d+\.zip"
_REGISTRY_ENTRY = re.compile(
    rf"# size (?P<name>{_ARCHIVE_NAME}) (?P<size>\d{{1,18}}) (?P<unpacked>\d{{1,18}})\n"
    r"(?P<comment># )?(?P=name) sha256:(?P<sha256>[0-9a-f]{64})"
)
# Windows drops a trailing dot or space, and treats the reserved names as devices.
_UNSAFE_COMPONENT = re.compile(
    r'^$|[. ]$|[\x00-\x1f\\:*?"<>|]|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE
)
#: BIDS allows any content in these top-level directories, and none of it is loaded.
_UNPUBLISHED_DIRECTORIES = ("sourcedata", "derivatives", "docs", "logs")

#: A file's size in bytes and its CRC-32, as a ZIP archive lists them.
type Checksum = tuple[int, int]


@dataclass(frozen=True)
class Archive:
    """One archive of a packed dataset. Sizes are in bytes. ``group`` is the one that holds it."""

    name: str
    sha256: str
    size: int
    unpacked_size: int
    group: Archive | None = None

    @property
    def subject(self) -> str | None:
        """The subject's label, or None for the shared archive."""
        match = _SUBJECT_DIRECTORY.match(self.name)
        return match[1] if match else None


def get_archive_name(path: str) -> str:
    """Return the name of the archive for a POSIX path that is relative to the BIDS root."""
    directory, _, rest = path.partition("/")
    is_subject_file = rest and _SUBJECT_DIRECTORY.fullmatch(directory)
    return f"{directory}.zip" if is_subject_file else SHARED_ARCHIVE


def is_portable(path: str) -> bool:
    """Return whether a POSIX path is valid, and stays inside its root, on every system."""
    components = path.split("/")
    return len(components) <= _MAX_PATH_DEPTH and not any(map(_UNSAFE_COMPONENT.search, components))


def format_registry(archives: Sequence[Archive]) -> str:
    """Return the registry's text. The last line makes truncation detectable."""
    entries = "".join(
        f"# size {entry.name} {entry.size} {entry.unpacked_size}\n"
        f"{'# ' if entry.group else ''}{entry.name} sha256:{entry.sha256}\n"
        for entry in dict.fromkeys(entry for a in archives for entry in (a.group, a) if entry)
    )
    return f"{_HEADERS[any(archive.group for archive in archives)]}\n{entries}# end\n"


def parse_registry(content: bytes, source: str) -> list[Archive]:
    """Return the shared and the subjects' archives. ``source`` names the registry in errors."""
    header, *lines = content.decode("utf-8", "replace").strip().splitlines() or [""]
    if header not in _HEADERS:
        if re.fullmatch(r"# eegdrive-pack \d+", header):
            raise EegdriveError(f"{source} has a newer format. Upgrade eegdrive-bids to read it.")
        raise EegdriveError(
            f"{source} is not a registry written by `eegdrive pack`: it starts with {header!r:.60}."
        )
    if lines[-1:] != ["# end"]:
        raise EegdriveError(f"{source} is truncated. Its publisher should pack and upload again.")
    archives: dict[str, Archive] = {}
    group = None
    for index in range(0, len(lines) - 1, 2):
        entry = _REGISTRY_ENTRY.fullmatch("\n".join(lines[index : index + 2]))
        if (
            entry is None
            or entry["name"].casefold() in archives
            or (entry["comment"] and not group)
        ):
            raise EegdriveError(
                f"{source} is invalid at line {index + 2} or the next: {lines[index]!r:.80}. "
                "Its publisher should pack and upload again."
            )
        archive = Archive(
            entry["name"], entry["sha256"], int(entry["size"]), int(entry["unpacked"])
        )
        if archive.name.startswith("group-"):
            group = archive
        else:
            archives[archive.name.casefold()] = replace(
                archive, group=group if entry["comment"] else None
            )
    if SHARED_ARCHIVE not in archives or len(archives) < 2:
        raise EegdriveError(f"{source} must list {SHARED_ARCHIVE} and at least one subject.")
    return list(archives.values())


def write_archives(bids_root: Path, directory: Path, workers: int, overwrite: bool) -> Path:
    """Pack ``bids_root`` into ``directory``, and return the registry's path."""
    _check_dataset(bids_root)
    if directory.resolve().is_relative_to(bids_root.resolve()):
        raise EegdriveError(f"{directory} is inside the dataset. Choose one outside {bids_root}.")
    members = _group_files_by_archive(bids_root)
    patterns = (REGISTRY_NAME, SHARED_ARCHIVE, "sub-*.zip", "group-*.zip")
    digests = _read_registered_digests(directory)
    guard = OutputGuard(directory, patterns, "pack", overwrite=overwrite, unrecorded=digests)
    guard.check_source(fingerprint_dataset(bids_root))
    previous = [path for path in directory.iterdir() if re.fullmatch(_ARCHIVE_NAME, path.name)]
    size = sum((bids_root / name).stat().st_size for names in members.values() for name in names)
    check_free_space(directory, size - sum(path.stat().st_size for path in previous))
    # A registry without its last line cannot be fetched while the archives are incomplete.
    with guard.write_file(REGISTRY_NAME) as temporary:
        temporary.write_bytes(f"{_HEADERS[0]}\n".encode())
    for path in [*previous, *directory.glob(".tmp-*.zip")]:
        path.unlink()
    for path in directory.glob(".tmp-*/"):
        shutil.rmtree(path)
    names = sorted(members.keys() - {SHARED_ARCHIVE})
    files: dict[str, Sequence[str]] = {name: [name] for name in names}
    if len(names) > _MAX_SUBJECT_FILES:
        groups = batched(names, math.ceil(len(names) / _MAX_SUBJECT_FILES), strict=False)
        files = {f"group-{number:02}.zip": group for number, group in enumerate(groups, 1)}
    files = {SHARED_ARCHIVE: [SHARED_ARCHIVE]} | files

    def write_file(name: str) -> list[Archive]:
        with guard.write_file(name) as path:
            if name in members:
                return [_write_archive(path, name, bids_root, members[name])]
            return _write_group(path, name, bids_root, {n: members[n] for n in files[name]})

    archives = [
        a for group in map_in_threads(write_file, [*files], "Packing", workers) for a in group
    ]
    with guard.write_file(REGISTRY_NAME) as temporary:
        temporary.write_bytes(format_registry(archives).encode())
    guard.remove_stale_files()
    return directory / REGISTRY_NAME


def _check_dataset(bids_root: Path) -> None:
    if not (bids_root / DESCRIPTION_FILE).is_file():
        raise EegdriveError(
            f"{bids_root} is not a BIDS dataset: it has no {DESCRIPTION_FILE}. "
            "`eegdrive convert` creates one from a study directory."
        )
    metadata = read_dataset_metadata(bids_root)
    if metadata is not None and not metadata.complete:
        raise EegdriveError(f"The conversion of {bids_root} did not finish. Rerun it, then pack.")
    if NO_REDISTRIBUTION.encode() in (bids_root / DESCRIPTION_FILE).read_bytes():
        logger.warning("%s is licensed for %s: do not upload it.", bids_root, NO_REDISTRIBUTION)


def _group_files_by_archive(bids_root: Path) -> dict[str, list[str]]:
    """Return the relative POSIX paths to publish, by archive name, and log the other paths."""
    members = defaultdict(list)
    published, excluded = _select_published_files(bids_root)
    for name in published:
        path = bids_root / name
        if not path.is_file():
            raise EegdriveError(f"{path} is a link to a missing file. Restore or remove it.")
        if not is_portable(name):
            raise EegdriveError(f"{path} has a name that is invalid on some systems. Rename it.")
        members[get_archive_name(name)].append(name)
    if set(members) == {SHARED_ARCHIVE}:
        raise EegdriveError(f"{bids_root} has no subject to pack: sub-* contains no BIDS file.")
    if excluded:
        logger.warning(
            "Excluded from the archives, which hold only the files that BIDS defines and %s:\n  %s",
            *(METADATA_FILE, "\n  ".join(excluded)),
        )
    return members


def _select_published_files(bids_root: Path) -> tuple[list[str], list[str]]:
    """Return the files to publish, and the files and directories to exclude."""

    def raise_error(error: OSError) -> None:
        raise error

    names, excluded = [], []
    for directory, children, files in os.walk(bids_root, onerror=raise_error, followlinks=True):
        parent = Path(directory).relative_to(bids_root)
        for child in children.copy():
            if child[0] == "." or str(parent / child) in _UNPUBLISHED_DIRECTORIES:
                children.remove(child)
                excluded.append(f"{(parent / child).as_posix()}/")
        names += [(parent / name).as_posix() for name in files]
    published = {name for name in names if _is_publishable(bids_root, name)}
    if stimuli := {name for name in names if name.startswith("stimuli/") and "/." not in name}:
        tables = [bids_root / n for n in published if n.endswith(("events.tsv", "_beh.tsv"))]
        references = (cell for table in tables for cell in _read_column(table, "stim_file"))
        published |= stimuli & {f"stimuli/{reference}" for reference in references}
    return sorted(published), sorted({*names, *excluded} - published)


def _is_publishable(bids_root: Path, name: str) -> bool:
    """Return whether the BIDS schema defines the file ``name``, and not only its directory."""
    from bids_validator import BIDSValidator

    path = PurePosixPath(name)
    if path.parts[0] in ("code", "stimuli", *_UNPUBLISHED_DIRECTORIES) or path.name[0] == ".":
        return name == METADATA_FILE
    if not BIDSValidator.is_bids(f"/{name}"):
        return False
    if path.parts[0] == "phenotype":
        # Any file name is valid here. An instrument is a table of subjects with a data dictionary.
        table, dictionary = (bids_root / path.with_suffix(suffix) for suffix in (".tsv", ".json"))
        return dictionary.is_file() and bool(_read_column(table, "participant_id"))
    return True


def _read_column(table: Path, column: str) -> list[str]:
    """Return a column's values. A missing or invalid table has none."""
    try:
        return [row[column] for row in read_table(table, column).rows.values() if column in row]
    except FileNotFoundError, EegdriveError:
        return []


def _read_registered_digests(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of the registry in ``directory`` and of the archives that it lists."""
    registry = directory / REGISTRY_NAME
    try:
        archives = parse_registry(registry.read_bytes(), REGISTRY_NAME)
    except OSError, EegdriveError:
        return {}
    files = [archive.group or archive for archive in archives]
    return {REGISTRY_NAME: hash_file(registry)} | {file.name: file.sha256 for file in files}


def _write_archive(path: Path, name: str, root: Path, members: Iterable[str]) -> Archive:
    """Write an archive whose bytes depend only on the members' names and contents.

    Members are uncompressed, because the output of deflate differs between zlib builds.
    """
    with zipfile.ZipFile(path, "w") as archive:
        for member in map(zipfile.ZipInfo, members):  # Dated 1980.
            member.create_system = 3  # Unix, on every system.
            member.external_attr = 0o100644 << 16
            member.file_size = (root / member.filename).stat().st_size
            with (root / member.filename).open("rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target, _CHUNK_BYTES)
        unpacked_size = sum(member.file_size for member in archive.infolist())
    return Archive(name, hash_file(path), path.stat().st_size, unpacked_size)


def _write_group(
    path: Path, name: str, bids_root: Path, members: Mapping[str, list[str]]
) -> list[Archive]:
    """Write an archive of subjects' archives, which are the same as those of a smaller pack."""
    with tempfile.TemporaryDirectory(prefix=".tmp-", dir=path.parent) as directory:
        archives = [_write_archive(Path(directory, n), n, bids_root, members[n]) for n in members]
        group = _write_archive(path, name, Path(directory), members)
    return [replace(archive, group=group) for archive in archives]


def split_group(path: Path, archives: Iterable[Archive]) -> None:
    """Replace the downloaded group ``path`` by the subjects' ``archives`` that it holds."""
    with _open_archive(path) as group:
        sizes = {m.filename: m.file_size for m in group.infolist() if not m.compress_type}
        for archive in archives:
            check_free_space(path.parent, archive.size)
            with write_atomically(path.with_name(archive.name)) as temporary:
                if sizes.get(archive.name) == archive.size:
                    with group.open(archive.name) as source, temporary.open("wb") as target:
                        shutil.copyfileobj(source, target, _CHUNK_BYTES)
                if not temporary.exists() or hash_file(temporary) != archive.sha256:
                    raise EegdriveError(
                        f"{path.name} does not hold the {archive.name} that {REGISTRY_NAME} lists. "
                        "Contact its publisher."
                    )
    path.unlink()


def list_members(path: Path, max_bytes: float = float("inf")) -> dict[str, Checksum]:
    """Return each member's checksum by name, after checking that it is safe to extract."""

    def build_error(reason: str) -> EegdriveError:
        return EegdriveError(f"{path.name} was not unpacked: {reason}. Contact its publisher.")

    with _open_archive(path) as archive:
        members = archive.infolist()
    if len(members) > _MAX_MEMBER_COUNT:
        raise build_error(f"it contains more than {_MAX_MEMBER_COUNT:,} files")
    # zipfile never returns more of a member than its `file_size`.
    if sum(member.file_size for member in members) > max_bytes:
        raise build_error(f"it contains more than the {max_bytes:,} bytes that are declared")
    for member in members:
        name = member.filename
        is_hidden = name != ".bidsignore" and "/." in f"/{name}"
        if is_hidden or not is_portable(name) or get_archive_name(name) != path.name:
            raise build_error(f"{name!r:.100} does not belong in it")
        # The other methods decompress a block of unlimited size in memory.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise build_error(f"{name!r:.100} is neither stored nor deflated")
    return {member.filename: (member.file_size, member.CRC) for member in members}


def extract_members(path: Path, names: Iterable[str], directory: Path) -> None:
    """Extract those of ``names`` that belong in the archive ``path`` into ``directory``."""
    with _open_archive(path) as archive:
        for name in (name for name in names if get_archive_name(name) == path.name):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with archive.open(name) as source, (directory / name).open("xb") as target:
                shutil.copyfileobj(source, target, _CHUNK_BYTES)


def compute_checksum(path: Path) -> Checksum | None:
    """Return the size and CRC-32 of ``path``, or None if it is not a file."""
    if not path.is_file():
        return None
    crc = 0
    with path.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return path.stat().st_size, crc


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    # zipfile raises RuntimeError for encryption and other unsupported features.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, FileExistsError) as error:
        raise EegdriveError(
            f"{path.name} is not a valid archive ({error}). Contact its publisher."
        ) from error
