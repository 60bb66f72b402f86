"""File locations, atomic writes and content hashes."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from eegdrive_bids.core.errors import EegdriveError

if TYPE_CHECKING:
    import numpy as np


PathLike = str | os.PathLike[str]


def get_cache_directory() -> Path:
    """Return the directory of downloads and caches, which ``EEGDRIVE_HOME`` overrides."""
    return Path(os.environ.get("EEGDRIVE_HOME") or "~/.cache/eegdrive").expanduser()


def get_resource_path(relative_path: str) -> Path:
    """Locate ``bids_templates/...`` or ``benchmarks/suites/...`` in a wheel or a checkout."""
    package = Path(__file__).parents[1]
    wheel_resources = package / "_shipped"
    return (wheel_resources if wheel_resources.is_dir() else package.parent) / relative_path


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces ``path`` on success."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".tmp-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text with Unix line ends, atomically."""
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: PathLike, content: object) -> None:
    """Write indented JSON, atomically."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def hash_file(path: PathLike) -> str:
    """Return the SHA-256 of a file's bytes, in hexadecimal."""
    with Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_json(value: object) -> str:
    """Return the SHA-256 of a JSON-compatible value, in hexadecimal."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_arrays(*arrays: np.ndarray) -> str:
    """Return a digest of numeric arrays' shapes and values."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data if array.flags.c_contiguous else array.tobytes())
    return digest.hexdigest()


def check_free_space(directory: Path, byte_count: int) -> None:
    """Raise if the disk of ``directory`` has fewer than ``byte_count`` bytes free."""
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise EegdriveError(
            f"The output needs {byte_count / 1e9:,.1f} GB in {directory}, which has "
            f"{free_bytes / 1e9:,.1f} GB free. Choose fewer subjects or another disk "
            "(EEGDRIVE_HOME moves the cache)."
        )
