"""The registry of named datasets: the built-in entries, and those of installed packages."""

from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from eegdrive_bids.catalog import (
    cl_drive,
    driver_fatigue,
    eegmat,
    openneuro,
    ppb_emo,
    sadt,
    sam40,
    seed,
    seed_vig,
    stew,
)
from eegdrive_bids.catalog.base import CatalogEntry
from eegdrive_bids.convert.plan import Plan
from eegdrive_bids.core.errors import EegdriveError, build_name_error

ENTRY_POINT_GROUP = "eegdrive_bids.datasets"
BUILTIN_DATASETS = {
    entry.name: entry
    for entry in (
        *(eegmat.ENTRY, sadt.ENTRY, driver_fatigue.ENTRY, openneuro.DS004657, openneuro.DS004105),
        *(cl_drive.ENTRY, ppb_emo.ENTRY, stew.ENTRY, sam40.ENTRY),
        *(seed_vig.ENTRY, seed.SEED, seed.SEED_IV),
    )
}


def list_dataset_names() -> list[str]:
    """Return the built-in names and then the registered names, without importing a plug-in."""
    return list(BUILTIN_DATASETS | _find_entry_points())


def find_entry(name: str) -> CatalogEntry | None:
    """Look up a dataset, ignoring case (``SEED_IV`` is seed-iv). Built-in names take precedence."""
    name = _normalize_name(name)
    if name in BUILTIN_DATASETS:
        return BUILTIN_DATASETS[name]
    if (entry_point := _find_entry_points().get(name)) is None:
        return None
    try:
        entry = entry_point.load()
        if not isinstance(entry, CatalogEntry):
            raise TypeError(f"expected a CatalogEntry, got {type(entry).__name__}")
    except (Exception, SystemExit) as error:
        raise EegdriveError(
            f"Cannot load the dataset {name!r} from the entry point {entry_point.value} "
            f"({error!r}). Repair or uninstall its package."
        ) from error
    return replace(entry, name=name)


def plan_recipe(name: str, source: Path) -> Plan:
    """Plan the conversion of the dataset ``name`` from its files in the directory ``source``."""
    entry = find_entry(name)
    if entry is None:
        raise build_name_error("recipe", name, list_dataset_names())
    return entry.plan_conversion(source)


def _normalize_name(name: str) -> str:
    return name.casefold().replace("_", "-")


def _find_entry_points() -> dict[str, EntryPoint]:
    return {_normalize_name(point.name): point for point in entry_points(group=ENTRY_POINT_GROUP)}
