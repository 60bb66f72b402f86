"""The store of finished fits, from which a run resumes."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from eegdrive_bids.core.cache import get_entry_path, load_arrays, mark_used
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import hash_file, hash_json, write_atomically, write_text
from eegdrive_bids.core.logging import logger
from eegdrive_bids.evaluation.fitting import FitResult
from eegdrive_bids.evaluation.results import get_library_versions
from eegdrive_bids.models.fingerprint import UNTRACKED, read_states

_ARRAYS = ("predictions", "attention", "ratio_predictions", "hyperparameters")


class FitStore:
    """Fit results by key: in memory, and each in a file under ``results_directory`` if given.

    A file holds only the digest of its fit's dependencies. Their paths are private, and are
    stored in the cache directory. ``broadcast`` is `Executor.broadcast`.
    """

    def __init__(self, results_directory: Path | None, broadcast: Callable[..., list[Any]]) -> None:
        self._directory = results_directory and results_directory / "fits"
        self._broadcast = broadcast
        self._results: dict[str, FitResult] = {}
        self._is_unchanged = {hash_json({}): True}
        self._has_warned = False

    def __contains__(self, key: str) -> bool:
        """Look up a result. It is absent if its checksum fails or a dependency has changed."""
        if key not in self._results and self._directory:
            arrays = load_arrays(self._directory / f"{key}.npz")
            if arrays and self._check_dependencies(str(arrays.get("dependencies"))):
                present: dict[str, Any] = {name: arrays.get(name) for name in _ARRAYS}
                self._results[key] = FitResult(**present)
        return key in self._results

    def __getitem__(self, key: str) -> FitResult:
        return self._results[key]

    def __setitem__(self, key: str, result: FitResult) -> None:
        """Store a result, and write it atomically unless it has an untracked dependency."""
        self._results[key] = result
        if not self._directory:
            return
        if event := result.dependencies.get(UNTRACKED):
            if not self._has_warned:
                logger.warning("A plug-in's inputs cannot be tracked (%s); reruns refit it.", event)
            self._has_warned = True
            return
        digest = hash_json(result.dependencies)
        arrays = {name: array for name in _ARRAYS if (array := getattr(result, name)) is not None}
        arrays["dependencies"] = np.array(digest)
        try:
            if result.dependencies:
                write_text(_get_dependencies_path(digest), json.dumps(list(result.dependencies)))
            with write_atomically(self._directory / f"{key}.npz") as temporary:
                np.savez(temporary, allow_pickle=False, **arrays)
        except OSError as error:
            raise EegdriveError(
                f"Cannot store a fit in {self._directory}: {error}. Correct that and run the same "
                "command again: it reuses the stored fits."
            ) from error

    def _check_dependencies(self, digest: str) -> bool:
        if digest not in self._is_unchanged:
            try:
                keys = json.loads(_get_dependencies_path(digest).read_bytes())
            except OSError, ValueError:
                return False
            mark_used(_get_dependencies_path(digest))
            digests = set(map(hash_json, self._broadcast(read_states, keys)))
            self._is_unchanged[digest] = digests == {digest}
        return self._is_unchanged[digest]


def _get_dependencies_path(digest: str) -> Path:
    return get_entry_path("fit-dependencies", digest, ".json")


@cache
def hash_package_source() -> str:
    """Return a digest of this package's source files and of the libraries' versions."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hash_json([[hash_file(file) for file in files], get_library_versions()])
