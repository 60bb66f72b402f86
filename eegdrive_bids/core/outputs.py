"""The output rule: a command replaces only its own unmodified output for the same dataset."""

import glob
import hashlib
import json
import os
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike, hash_file, write_atomically, write_text

_FINGERPRINT_BLOCK_BYTES = 2**16
_SAMPLE_SUFFIXES = (".eeg", ".edf", ".bdf", ".set", ".fdt")
_FORMAT_VERSION = 1


def fingerprint_file(path: Path) -> str:
    """Identify a recording by its size and three blocks of its content, in constant time."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as stream:
        for quarter in (1, 2, 3):
            stream.seek(size * quarter // 4)
            digest.update(stream.read(_FINGERPRINT_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def fingerprint_dataset(bids_root: Path) -> set[str]:
    """Return the fingerprint of each EEG data file of a BIDS dataset."""
    patterns = ("sub-*/eeg/*_eeg.*", "sub-*/ses-*/eeg/*_eeg.*")
    paths = (path for pattern in patterns for path in bids_root.glob(pattern))
    return {fingerprint_file(p) for p in paths if p.suffix in _SAMPLE_SUFFIXES and p.is_file()}


def is_same_source(first: Collection[str], second: Collection[str]) -> bool:
    """Return whether two sets of fingerprints belong to one dataset.

    A dataset keeps its identity when it is moved, renamed, rated again, extended or reduced, so
    the criterion is that at least half of the smaller set is shared.
    """
    return 2 * len(set(first) & set(second)) >= min(len(first), len(second))


def build_output_error(path: Path, reason: str) -> EegdriveError:
    """Build the error for an output ``path`` that the output rule protects."""
    return EegdriveError(
        f"{path} {reason}, so it is not replaced. Choose another output path, or pass "
        "--overwrite (overwrite=True in Python) to replace it."
    )


class OutputGuard:
    """Checks a command's output paths before its work starts, and records what it writes.

    The record is a hidden JSON Lines file in ``directory``. A header line holds the command and
    the source's fingerprints, and each further line a file's SHA-256. A line is appended before
    its file is moved into place, so an interrupted command can be rerun.

    Parameters
    ----------
    directory
        The output directory. It is created if necessary.
    patterns
        Glob patterns, relative to ``directory``, that cover every file that may be written.
    command
        The name of the command that owns the files.
    overwrite
        Replace files that the rule protects.
    unrecorded
        SHA-256 by relative path of the command's own files that have no record, because release
        0.1.0 wrote them. Used only if ``directory`` has no record.
    record_name
        The record's file name. By default it is derived from ``command``.

    Attributes
    ----------
    recorded_source
        The fingerprints of the dataset for which the existing files were written.

    Raises
    ------
    EegdriveError
        If a file that matches ``patterns`` is not an unmodified output of ``command``.
    """

    def __init__(
        self,
        directory: PathLike,
        patterns: Iterable[str],
        command: str,
        *,
        overwrite: bool = False,
        unrecorded: Mapping[str, str] | None = None,
        record_name: str | None = None,
    ) -> None:
        self.directory = Path(directory).expanduser()
        self._command, self._overwrite = command, overwrite
        self._record_path = self.directory / (record_name or f".eegdrive-{command}.jsonl")
        self._source: Collection[str] = ()
        self._written: dict[str, str] = {}
        self._lock = threading.Lock()
        self._unrecorded = {} if self._record_path.exists() else dict(unrecorded or {})
        self._read_record()
        matches = {path for pattern in patterns for path in self.directory.glob(pattern)}
        self._existing = sorted(matches)
        for path in self._existing:
            self._check_replaceable(path)
        _check_writable(self.directory)

    @classmethod
    def for_file(
        cls, path: PathLike, command: str, *suffixes: str, overwrite: bool = False
    ) -> Self:
        """Guard a file that has the first of ``suffixes``, and its siblings with the others."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise EegdriveError(f"The output {path} is a directory. Give the path of a file.")
        if suffixes and path.suffix.casefold() != suffixes[0]:
            raise EegdriveError(f"The name of the output {path} must end in {suffixes[0]}.")
        names = [path.name, *(path.with_suffix(suffix).name for suffix in suffixes[1:])]
        record_name = f".{path.name}.eegdrive.jsonl"
        patterns = map(glob.escape, names)
        return cls(path.parent, patterns, command, overwrite=overwrite, record_name=record_name)

    def check_source(self, fingerprints: Collection[str]) -> None:
        """Set the input's fingerprints, and refuse existing output of another dataset."""
        self._source = fingerprints
        is_same = is_same_source(fingerprints, self.recorded_source)
        if self._existing and not is_same and not self._overwrite:
            raise build_output_error(self._existing[0], "was written for another dataset")

    @contextmanager
    def write_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path that atomically replaces ``directory / name``. Thread-safe."""
        path = self.directory / name
        with write_atomically(path) as temporary:
            yield temporary
            digest = hash_file(temporary)
            with self._lock:
                if not self._written:  # Another process may have written since the first check.
                    self._read_record()
                    self._append_record(self._get_header(), *self._unrecorded.items())
                self._append_record((name, digest))
                self._digests.setdefault(name, set()).add(digest)
                self._written[name] = digest
            self._check_replaceable(path)

    def remove_stale_files(self) -> None:
        """Delete the unmodified files of earlier runs that this run has not written."""
        for name in self._digests.keys() - self._written.keys():
            if self._is_unmodified(name):
                (self.directory / name).unlink()
        lines = [self._get_header(), *sorted(self._written.items())]
        write_text(self._record_path, "".join(json.dumps(line) + "\n" for line in lines))

    def _get_header(self) -> dict[str, object]:
        source = sorted(self._source)
        return {"format_version": _FORMAT_VERSION, "command": self._command, "source": source}

    def _append_record(self, *lines: object) -> None:
        with self._record_path.open("a", encoding="utf-8") as stream:
            stream.write("".join("\n" + json.dumps(line) for line in lines))

    def _read_record(self) -> None:
        self._digests = {name: {digest} for name, digest in self._unrecorded.items()}
        self.recorded_source: Collection[str] = ()
        command = None
        lines = self._record_path.read_bytes().splitlines() if self._record_path.is_file() else []
        for line in lines:
            with suppress(ValueError):  # An interrupted write leaves a partial line.
                match json.loads(line):
                    case {"command": command, "source": list(source)} if command == self._command:
                        self.recorded_source = source
                    case [str(name), str(digest)] if command == self._command:
                        self._digests.setdefault(name, set()).add(digest)

    def _is_unmodified(self, name: str) -> bool:
        path = self.directory / name
        is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        return is_inside and path.is_file() and hash_file(path) in self._digests[name]

    def _check_replaceable(self, path: Path) -> None:
        if path.is_dir():
            raise EegdriveError(f"The output {path} is a directory. Move it, or choose another.")
        if self._overwrite or not os.path.lexists(path):
            return
        name = path.relative_to(self.directory).as_posix()
        if name not in self._digests:
            raise build_output_error(
                path, f"exists and was not written by `eegdrive {self._command}`"
            )
        if not self._is_unmodified(name):
            raise build_output_error(
                path, f"was modified after `eegdrive {self._command}` wrote it"
            )


def _check_writable(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise EegdriveError(
            f"Cannot write in {directory} ({error.strerror}). Choose another output directory."
        ) from error
