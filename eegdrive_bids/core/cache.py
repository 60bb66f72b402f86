"""The cache under ``EEGDRIVE_HOME``. Writes are atomic, and corrupt entries are recomputed."""

import json
import os
import time
import weakref
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids import __version__
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import get_cache_directory, hash_json, write_atomically

#: Increment this when the same inputs would give different entries.
_ENTRY_VERSION = 1

_DEFAULT_LIMIT_GB = 20
#: An entry that was used this recently may be in use by another process, and is not evicted.
_MIN_IDLE_SECONDS = 600
#: The number of live objects in this process that read each entry lazily.
_reader_counts: Counter[Path] = Counter()

Arrays = dict[str, NDArray[Any]]


def get_entry_path(category: str, key: object, suffix: str) -> Path:
    """Return the path of an entry. ``key`` is everything that it depends on, as JSON values."""
    return get_cache_directory().joinpath(
        "cache", category, hash_json([__version__, _ENTRY_VERSION, key]) + suffix
    )


@contextmanager
def _write_entry(path: Path) -> Iterator[Path]:
    try:
        with write_atomically(path) as temporary:
            yield temporary
    except OSError as error:
        raise EegdriveError(
            f"Cannot write to the cache in {path.parent} ({error.strerror or error}). Set "
            "EEGDRIVE_HOME to a writable directory with free space."
        ) from error


def load_arrays(path: Path) -> Arrays | None:
    """Read an entry of arrays, or None if it is missing or fails its checksum."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            mark_used(path)
            return dict(archive)
    except OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile:
        return None


def store_arrays(path: Path, arrays: Arrays) -> Arrays:
    """Write an entry of arrays, and return them."""
    with _write_entry(path) as temporary:
        np.savez(temporary, allow_pickle=False, **arrays)
    return arrays


def get_file_signatures(files: Sequence[Path]) -> dict[str, list[int]]:
    """Return the size and change times of each file. Any write changes them."""
    stats = {str(file): file.stat() for file in files}
    return {name: [s.st_size, s.st_mtime_ns, s.st_ctime_ns] for name, s in stats.items()}


def store_metadata(path: Path, signatures: dict[str, list[int]], metadata: dict[str, Any]) -> None:
    """Store ``metadata`` for ``path``, valid while the files keep their ``signatures``."""
    content = {"signatures": signatures, "metadata": metadata, "checksum": hash_json(metadata)}
    with _write_entry(_get_metadata_path(path)) as temporary:
        temporary.write_text(json.dumps(content), encoding="utf-8")


def load_metadata(path: Path) -> dict[str, Any] | None:
    """Return what `store_metadata` stored, or None if it is missing or outdated."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        content = json.loads(_get_metadata_path(path).read_bytes())
        is_unchanged = (
            get_file_signatures([Path(name) for name in content["signatures"]])
            == content["signatures"]
        )
        if is_unchanged and content["checksum"] == hash_json(content["metadata"]):
            mark_used(_get_metadata_path(path))
            return content["metadata"]
    return None


def _get_metadata_path(path: Path) -> Path:
    return get_entry_path("files", str(path.absolute()), ".json")


def store_file(path: Path, write: Callable[[Path], object]) -> Path:
    """Write an entry that is too large to checksum on every use, and return its path."""
    with _write_entry(path) as temporary:
        write(temporary)
    store_metadata(path, {}, _get_write_signature(path))
    return path


def find_valid_file(path: Path) -> Path | None:
    """Return ``path`` if `store_file` wrote it and it is unmodified."""
    if not path.is_file() or load_metadata(path) != _get_write_signature(path):
        return None
    mark_used(path)
    return path


def _get_write_signature(path: Path) -> dict[str, int]:
    # Without the status change time, which `mark_used` updates.
    return {"size": path.stat().st_size, "mtime_ns": path.stat().st_mtime_ns}


def mark_used(path: Path) -> None:
    """Set an entry's access time, which orders eviction. A read-only cache is left unchanged."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def pin_entry(path: Path, reader: object) -> None:
    """Protect an entry from eviction by this process for the lifetime of ``reader``."""
    _reader_counts[path] += 1
    weakref.finalize(reader, _reader_counts.subtract, [path])


def get_size_limit() -> float:
    """Return the limit of the derived entries' total size in bytes."""
    text = os.environ.get("EEGDRIVE_CACHE_GB") or str(_DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise EegdriveError(f"EEGDRIVE_CACHE_GB is {text!r}. Set it to a number of GB, such as 50.")


def stat_files(directory: Path) -> dict[Path, os.stat_result]:
    """Return the status of each file under ``directory``, which other processes may change."""
    statuses = {}
    for parent, _, names in directory.walk():
        for name in names:
            with suppress(FileNotFoundError):
                statuses[parent / name] = (parent / name).lstat()
    return statuses


def evict_entries() -> None:
    """Delete the least recently used entries until the cache is within its size limit."""
    statuses = stat_files(get_cache_directory() / "cache")
    excess = sum(status.st_size for status in statuses.values()) - get_size_limit()
    last_use = {path: max(status.st_atime, status.st_mtime) for path, status in statuses.items()}
    for path in sorted(last_use, key=last_use.__getitem__):
        if excess <= 0 or time.time() - last_use[path] < _MIN_IDLE_SECONDS:
            break
        if not _reader_counts[path]:
            with suppress(OSError):
                path.unlink()
                excess -= statuses[path].st_size
