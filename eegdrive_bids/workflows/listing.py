"""List the named datasets, models and suites, and the cache's content."""

import pandas as pd

from eegdrive_bids.catalog.registry import find_entry, list_dataset_names
from eegdrive_bids.core.cache import stat_files
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import get_cache_directory
from eegdrive_bids.core.logging import logger
from eegdrive_bids.evaluation.config import list_included_suites, read_suite
from eegdrive_bids.models.registry import BUILTINS, list_registered_models


def list_available() -> dict[str, pd.DataFrame]:
    """List the datasets, models and suites that can be given by name.

    Returns
    -------
    dict of pandas.DataFrame
        The tables ``datasets``, ``models`` and ``suites``, each with the columns ``name`` and
        ``description``. ``datasets`` also has ``targets``, ``size``, ``license``, ``access`` and
        ``citation``.

    Examples
    --------
    >>> list_available()["datasets"][["name", "license"]]
    """
    datasets = []
    for name in list_dataset_names():
        try:
            if entry := find_entry(name):
                details = entry.size, entry.license, entry.access, entry.citation
                datasets.append((name, entry.title, ", ".join(entry.targets), *details))
        except EegdriveError as error:
            logger.warning("%s", error)
    models = [
        *((name, model.description) for name, model in BUILTINS.items()),
        ("braindecode:NAME", "Any braindecode model on raw EEG, such as braindecode:EEGNet"),
        *(
            (name, f"Registered as {point.value}")
            for name, point in list_registered_models().items()
        ),
    ]
    suites = [(name, read_suite(name).description) for name in list_included_suites()]
    columns = ["name", "description"]
    return {
        "datasets": pd.DataFrame(
            datasets, columns=[*columns, "targets", "size", "license", "access", "citation"]
        ),
        "models": pd.DataFrame(models, columns=columns),
        "suites": pd.DataFrame(suites, columns=columns),
    }


def describe_cache() -> pd.DataFrame:
    """List what is stored under ``EEGDRIVE_HOME``.

    Returns
    -------
    pandas.DataFrame
        A row per directory: its ``category`` (``derived``, ``downloads`` or ``datasets``),
        ``name``, number of ``files``, ``size_mb`` and ``path``.

    Examples
    --------
    >>> describe_cache().groupby("category")["size_mb"].sum()
    """
    categories = {"cache": "derived", "downloads": "downloads", "datasets": "datasets"}
    rows = [
        (category, path.name, len(sizes), round(sum(sizes) / 1e6, 1), str(path))
        for directory, category in categories.items()
        for path in sorted((get_cache_directory() / directory).glob("*/"))
        if (sizes := [status.st_size for status in stat_files(path).values()])
    ]
    return pd.DataFrame(rows, columns=["category", "name", "files", "size_mb", "path"])


def clear_cache() -> int:
    """Delete the derived cache entries. Downloads and fetched datasets are kept.

    Returns
    -------
    int
        The size of the deleted files in bytes.

    Examples
    --------
    >>> freed_bytes = clear_cache()
    """
    statuses = stat_files(get_cache_directory() / "cache")
    for path in statuses:
        path.unlink(missing_ok=True)
    return sum(status.st_size for status in statuses.values())
