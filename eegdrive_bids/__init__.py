"""Driver-state EEG: convert to BIDS, load as braindecode datasets, benchmark any model.

Public names load on first use, so importing the package costs nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_MODULE_OF = {
    "EegdriveError": "core.errors",
    "FeatureSettings": "load.settings",
    "ModelSpec": "models.spec",
    "Results": "harness.results",
    "benchmark": "workflows.benchmarking",
    "check_model": "workflows.checking",
    "clear_cache": "workflows.caching",
    "convert_study": "workflows.converting",
    "describe_cache": "workflows.caching",
    "describe_dataset": "workflows.loading",
    "fetch_dataset": "workflows.datasets",
    "init_study": "workflows.converting",
    "list_available": "workflows.listing",
    "load_features": "workflows.loading",
    "load_windows": "workflows.loading",
    "pack_dataset": "workflows.datasets",
    "predict": "workflows.predicting",
    "pretrain": "workflows.pretraining",
    "read_raw_easy": "readers.easy",
    "run_demo": "workflows.demo",
    "simulate_study": "simulate.study",
    "train": "workflows.training",
    "validate_dataset": "workflows.converting",
    "write_features": "workflows.loading",
    "write_report": "report.page",
}

__all__ = [*_MODULE_OF, "figures"]


def __getattr__(name: str) -> Any:
    if name == "figures":
        return import_module(f"{__name__}.workflows.figures")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
