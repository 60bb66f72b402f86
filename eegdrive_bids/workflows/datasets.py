"""Resolve, fetch and pack datasets that are given by directory, name or URL.

The catalog is imported lazily, so that resolving a BIDS directory stays fast.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from eegdrive_bids.core.errors import EegdriveError, suggest_name
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.parallel import resolve_worker_count

if TYPE_CHECKING:
    from eegdrive_bids.catalog.base import CatalogEntry
    from eegdrive_bids.catalog.fetch import RemoteDataset


def resolve_dataset(
    dataset: PathLike,
    subjects: Sequence[str] | None = None,
    jobs: int | None = None,
    sessions: Sequence[str] | None = None,
) -> Path:
    """Return the BIDS root for a directory, catalog name, OpenNeuro identifier, URL or DOI.

    A remote dataset is fetched first: ``sessions`` of ``subjects``, or all if None. The returned
    directory may contain other subjects and sessions too.
    """
    path, name = Path(dataset).expanduser(), os.fspath(dataset)
    if (path / "dataset_description.json").is_file():
        return path
    from eegdrive_bids.catalog.registry import find_entry

    # A directory of source files that is named after its dataset does not shadow the name.
    if path.is_dir() and not find_entry(name) and not _is_packed(name):
        return path
    remote = _open_remote(name, "", None, subjects)
    if isinstance(remote, Path):
        return remote
    return remote.fetch(None, subjects, sessions if remote.sessions else None, jobs, False)


def fetch_dataset(
    dataset: PathLike,
    out: PathLike | None = None,
    *,
    subjects: Sequence[str] | None = None,
    sessions: Sequence[str] | None = None,
    mirror: PathLike | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
) -> Path:
    """Download a dataset, verify it, and return its BIDS root.

    No file is downloaded twice, and a later call adds its subjects to the existing ones.
    Missing files are restored. Files that you modified or added are kept.

    Parameters
    ----------
    dataset
        A catalog name, an OpenNeuro identifier such as ``ds004657``, or the URL, ``doi:`` or
        directory of the output of `pack_dataset`. To the latter, append ``#sha256=CHECKSUM`` to
        accept only the registry with that checksum; without it, the host is checked for a newer
        version.
    out
        The output directory. The default is in the cache, where loading by name finds it.
    subjects
        Subject labels, such as ``["00", "01"]``. The default is all subjects.
    sessions
        Session labels of an OpenNeuro dataset or of ``sadt``, such as ``["SCMM", "SCFG"]``. The
        default is all sessions.
    mirror
        A URL or directory with the same files, to use instead of their original URLs. For
        ``eegmat`` and ``sadt``, the default is the environment variable ``EEGDRIVE_MIRROR``.
    overwrite
        Restore the published content of modified files, and accept an ``out`` that holds
        another dataset.
    jobs
        The number of parallel workers. The default is one per core.

    Returns
    -------
    pathlib.Path
        The BIDS root.

    Examples
    --------
    >>> bids_root = fetch_dataset("eegmat", subjects=["00", "01"])
    """
    output_directory = None if out is None else Path(out).expanduser()
    remote = _open_remote(os.fspath(dataset), os.fspath(mirror or ""), output_directory, subjects)
    if isinstance(remote, Path):
        return remote
    if sessions is not None and not remote.sessions:
        raise EegdriveError(f"{dataset} can only be fetched by whole subjects. Omit the sessions.")
    return remote.fetch(output_directory, subjects, sessions, jobs, overwrite)


def pack_dataset(
    bids: PathLike, out: PathLike, *, overwrite: bool = False, jobs: int | None = None
) -> Path:
    """Pack a BIDS dataset into an archive per subject and a registry, for upload.

    The archives of more than 98 subjects are grouped, so that there are at most 100 files.
    The same files always give the same bytes. Only the files that BIDS defines and
    ``code/eegdrive.json`` are packed; the others are listed in a warning.

    Parameters
    ----------
    bids
        The BIDS root.
    out
        The output directory. Unmodified previous archives of the same dataset are replaced.
    overwrite
        Replace archives that were modified, or that belong to another dataset.
    jobs
        The number of parallel workers. The default is one per core.

    Returns
    -------
    pathlib.Path
        The registry file, whose SHA-256 pins the whole dataset.

    Examples
    --------
    >>> registry = pack_dataset("bids", "site")
    >>> bids_root = fetch_dataset(registry, "copy")
    """
    from eegdrive_bids.catalog.archive import write_archives

    bids_root = Path(bids).expanduser()
    if not bids_root.is_dir():
        raise _build_directory_error(bids_root)
    return write_archives(bids_root, Path(out).expanduser(), resolve_worker_count(jobs), overwrite)


def _open_remote(
    name: str, mirror: str, out: Path | None, subjects: Sequence[str] | None
) -> RemoteDataset | Path:
    """Return the dataset to fetch, or the BIDS root of one that users convert themselves."""
    from eegdrive_bids.catalog.fetch import CatalogDataset, OpenNeuroDataset, PackedDataset
    from eegdrive_bids.catalog.openneuro import IDENTIFIER
    from eegdrive_bids.catalog.registry import find_entry

    if entry := find_entry(name):
        if entry.remote_files or entry.list_remote_files:
            return CatalogDataset(entry, mirror)
        return _find_local_copy(entry, out, subjects)
    if _is_packed(name):
        return PackedDataset(name, mirror)
    if IDENTIFIER.fullmatch(name):
        return OpenNeuroDataset(name.lower(), mirror)
    raise _build_lookup_error(name)


def _is_packed(name: str) -> bool:
    """Return whether ``name`` is a URL, a DOI, a registry file or a directory that has one."""
    from eegdrive_bids.catalog.archive import REGISTRY_NAME
    from eegdrive_bids.catalog.base import is_url

    path = Path(name.partition("#sha256")[0]).expanduser()
    return is_url(name) or (path if path.name == REGISTRY_NAME else path / REGISTRY_NAME).is_file()


def _find_local_copy(entry: CatalogEntry, out: Path | None, subjects: Sequence[str] | None) -> Path:
    """Return the BIDS root of a dataset that users convert themselves, or explain how to."""
    from eegdrive_bids.catalog.fetch import get_cached_root

    bids_root = out or get_cached_root(entry.name)
    subject_count = len(list(bids_root.glob("sub-*/")))
    if out or not subject_count:
        raise EegdriveError(
            f"{entry.name} cannot be downloaded automatically. {entry.access}\nThen run: "
            f'eegdrive convert DIRECTORY "{bids_root}" --recipe {entry.name}'
        )
    if subjects is None and subject_count < entry.subject_count:
        logger.warning(
            "Your copy of %s has only %d of %d subjects.",
            *(entry.name, subject_count, entry.subject_count),
        )
    return bids_root


def _build_lookup_error(name: str) -> EegdriveError:
    from eegdrive_bids.catalog.registry import list_dataset_names

    path, dataset_names = Path(name).expanduser(), list_dataset_names()
    if "://" in name:
        return EegdriveError(f"Cannot fetch {name}: a URL starts with https://, http:// or doi:.")
    if path.is_dir():
        return EegdriveError(f"{path} was not written by `eegdrive pack`: it has no registry.txt.")
    if path.exists() or path.name != name:
        return _build_directory_error(path)
    hint = suggest_name(name, [*(sibling.name for sibling in Path().glob("*/")), *dataset_names])
    return EegdriveError(
        f"{name!r} is neither a directory nor a dataset name.{hint} "
        f"The names are: {', '.join(dataset_names)}, and any OpenNeuro identifier."
    )


def _build_directory_error(path: Path) -> EegdriveError:
    if path.exists():
        return EegdriveError(f"{path} is a file. Give the root directory of a BIDS dataset.")
    hint = suggest_name(path.name, [sibling.name for sibling in path.parent.glob("*/")])
    return EegdriveError(f"There is no directory {path}.{hint}")
