"""Draft a study's configuration, convert the study to BIDS, and validate the result."""

from pathlib import Path
from typing import TYPE_CHECKING

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.logging import logger

if TYPE_CHECKING:
    from eegdrive_bids.bids.validation import ValidationReport
    from eegdrive_bids.convert.writer import ConversionResult


def init_study(folder: PathLike, *, overwrite: bool = False, jobs: int | None = None) -> Path:
    """Draft study.toml, and an empty ratings sheet if there is none, from a study's files.

    An unmodified draft is replaced. A sheet that contains ratings never is.

    Parameters
    ----------
    folder
        The directory that contains the recordings, at any depth.
    overwrite
        Also replace an edited study.toml, and an edited ratings.csv that contains no ratings.
    jobs
        The number of recordings to read in parallel. Default: one per core.

    Returns
    -------
    pathlib.Path
        The new study.toml.

    Examples
    --------
    >>> init_study("my-study").name
    'study.toml'
    """
    from eegdrive_bids.convert.scaffold import draft_study

    return draft_study(_require_directory(folder), jobs, overwrite)


def convert_study(
    source: PathLike,
    bids: PathLike,
    *,
    recipe: str | None = None,
    dry_run: bool = False,
    prune: bool = False,
    overwrite: bool = False,
    jobs: int | None = None,
) -> "list[ConversionResult]":  # noqa: UP037
    """Convert a study directory or a public dataset to BIDS, or update its BIDS dataset.

    Parameters
    ----------
    source
        A directory with a study.toml or, with ``recipe``, the unpacked dataset. It is only read.
    bids
        A new or empty directory, or the result of a previous conversion.
    recipe
        The name of a dataset in the catalog.
    dry_run
        Read and check everything, but write nothing.
    prune
        Remove the recordings whose source is missing, unless they were edited.
    overwrite
        Replace another dataset and edits that cannot be merged, and prune edited recordings.
    jobs
        The number of recordings to convert in parallel. Default: one per core.

    Returns
    -------
    list of ConversionResult
        A named tuple per recording: ``recording``, ``action`` (write, keep or remove), ``source``
        (None if it is missing), ``minutes`` and ``intervals``.

    Raises
    ------
    EegdriveError
        With every error in the input, before anything is written.

    Examples
    --------
    >>> results = convert_study("my-study", "my-bids")
    >>> results[0].action
    'write'
    """
    from eegdrive_bids.convert.discovery import list_files
    from eegdrive_bids.convert.manifest import read_manifest
    from eegdrive_bids.convert.writer import write_plan

    directory, bids_root = _require_directory(source), Path(bids).expanduser()
    if recipe is None:
        from eegdrive_bids.convert.study import plan_study

        plan = plan_study(directory, None if prune else read_manifest(bids_root).files)
    else:
        from eegdrive_bids.catalog.registry import plan_recipe

        list_files(directory)  # Raises for an unreadable directory or a dangling link.
        plan = plan_recipe(recipe, directory)
    results = write_plan(plan, bids_root, jobs, dry_run=dry_run, prune=prune, overwrite=overwrite)
    missing = [r.recording for r in results if r.source is None and r.action == "keep"]
    if missing and not prune:
        logger.warning(
            "These recordings have no source in %s, and stay in the dataset with their ratings. "
            "Pass --prune (prune=True in Python) to remove them:\n  %s",
            *(directory, "\n  ".join(missing)),
        )
    return results


def validate_dataset(bids: PathLike) -> "ValidationReport":  # noqa: UP037
    """Run the official BIDS validator offline, and check the data against its sidecars.

    Parameters
    ----------
    bids
        The root directory of a BIDS dataset.

    Returns
    -------
    ValidationReport
        ``errors`` and ``warnings`` are lists of messages. The dataset is valid if it has no errors.

    Examples
    --------
    >>> validate_dataset("my-bids").errors
    []
    """
    from eegdrive_bids.bids.validation import validate_bids
    from eegdrive_bids.convert.manifest import read_manifest

    bids_root = _require_directory(bids)
    try:
        expected_files, manifest_errors = list(read_manifest(bids_root).files), []
    except EegdriveError as error:
        expected_files, manifest_errors = [], [str(error)]
    report = validate_bids(bids_root, expected_files)
    report.errors.extend(manifest_errors)
    return report


def _require_directory(directory: PathLike) -> Path:
    path = Path(directory).expanduser()
    if not path.is_dir():
        raise EegdriveError(
            f"{path} {'is not a directory' if path.exists() else 'does not exist'}."
        )
    return path
