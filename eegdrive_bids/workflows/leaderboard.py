"""Benchmark several datasets, and rank the models beside the shipped reference scores."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import combine_pvalues

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike, get_resource_path, hash_json
from eegdrive_bids.core.labels import as_list
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import OutputGuard
from eegdrive_bids.core.spreadsheets import write_csv
from eegdrive_bids.evaluation.config import Suite, read_suite
from eegdrive_bids.evaluation.metrics import BINARY
from eegdrive_bids.evaluation.results import Results, has_shared_recording
from eegdrive_bids.evaluation.statistics import adjust_p_values_holm, compute_one_sided_p
from eegdrive_bids.models.registry import BASELINES, needs_checkpoint
from eegdrive_bids.workflows.benchmarking import benchmark
from eegdrive_bids.workflows.datasets import fetch_dataset

LEADERBOARD_FILE = "leaderboard.csv"
REFERENCE_TARGET = "cognitive_load"
_GROUP_COLUMNS = ["target", "protocol", "metric"]
_KEY_COLUMNS = [*_GROUP_COLUMNS, "model", "source"]
_JOINED_TABLES = ("summary", "scores", "predictions")
_OUTPUT_FILES = (LEADERBOARD_FILE, *(f"{name}.csv" for name in _JOINED_TABLES))
_RESERVED_NAMES = (*_KEY_COLUMNS, "mean", "p_baselines", *_OUTPUT_FILES)
#: Above the rounding differences between machines, and below the effect of one changed channel.
_LOG_POWER_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Leaderboard:
    """What `benchmark_datasets` returns.

    Attributes
    ----------
    table
        The table of `build_leaderboard`.
    results
        Each dataset's `Results`, by the name of its column and its subdirectory.
    notes
        How to get the suite's missing datasets, and the primary comparison over all datasets.
    """

    table: pd.DataFrame
    results: dict[str, Results]
    notes: list[str]


def benchmark_datasets(
    datasets: PathLike | Sequence[PathLike] | None = None,
    models: object = None,
    targets: str | Sequence[str] | None = None,
    *,
    out: PathLike | None = None,
    suite: PathLike | Suite | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Leaderboard:
    """Run `benchmark` on each dataset, and combine the results in one leaderboard.

    Parameters
    ----------
    datasets
        BIDS directories, catalog names or URLs. By default, those of the suite's datasets that
        are in the cache, so that nothing is downloaded.
    out
        A directory for ``leaderboard.csv``, the joined ``summary.csv``, ``scores.csv`` and
        ``predictions.csv``, and each dataset's results in a subdirectory.
    suite
        ``standard``, another included suite, or a TOML file.
    models, targets, overwrite, **options
        As for `benchmark`. They apply to every dataset.

    Returns
    -------
    Leaderboard
        The table, each dataset's results, and notes.

    Examples
    --------
    >>> leaderboard = benchmark_datasets(["eegmat", "bids"], "logistic", suite="standard")
    >>> leaderboard.table[["model", "source", "mean", "p_baselines"]]
    """
    notes: list[str] = []
    sources = as_list(datasets) or _find_suite_datasets(suite, notes)
    guard = None
    if out is not None:
        record_name = ".eegdrive-leaderboard.jsonl"
        guard = OutputGuard(
            out, _OUTPUT_FILES, "benchmark", overwrite=overwrite, record_name=record_name
        )
    results: dict[str, Results] = {}
    for name, dataset in _name_datasets(sources).items():
        logger.info("Benchmarking %s.", name)
        directory = guard.directory / name if guard else None
        try:
            results[name] = benchmark(
                dataset, models, targets, out=directory, suite=suite, overwrite=overwrite, **options
            )
        except EegdriveError as error:
            raise EegdriveError(f"{name}: {error}") from error
    table = build_leaderboard(results)
    tests = [result.provenance.primary_comparison or {} for result in results.values()]
    if len(tests) > 1 and all(test.get("p") is not None for test in tests):
        notes.append(
            f"Primary comparison over {len(tests)} datasets: {tests[0]['model']} against "
            f"{tests[0]['other']}, one-sided p = {_combine_p_values([t['p'] for t in tests]):.2g}."
        )
    if guard:
        guard.check_source(set().union(*(result.fingerprints for result in results.values())))
        joined = [
            pd.concat(
                getattr(result, kind).assign(dataset=name) for name, result in results.items()
            )
            for kind in _JOINED_TABLES
        ]
        for file_name, content in zip(_OUTPUT_FILES, [table, *joined], strict=True):
            with guard.write_file(file_name) as temporary:
                write_csv(temporary, content)
    return Leaderboard(table, results, notes)


def build_leaderboard(results: Results | Mapping[str, Results]) -> pd.DataFrame:
    """Rank the models of finished benchmarks, beside the reference scores that match them.

    Parameters
    ----------
    results
        One dataset's results, whose column is ``score``, or several by column name.

    Returns
    -------
    pandas.DataFrame
        A row per ``target``, ``protocol``, ``metric`` and ``model``, whose ``source`` is ``run``
        or ``reference``. A column per dataset and their ``mean`` follow. ``p_baselines`` combines
        the datasets' tests against chance and the baselines by Stouffer's method, and is adjusted
        over the rows by Holm's. Both are missing unless the row has every dataset of its target
        and protocol.

    Examples
    --------
    >>> build_leaderboard(Results.load("results"))[["model", "source", "score"]]
    """
    results = {"score": results} if isinstance(results, Results) else results
    if not results or results.keys() & set(_RESERVED_NAMES):
        raise EegdriveError(f"Give one or more results, with names other than {_RESERVED_NAMES}.")
    for (name, first), (other, second) in combinations(results.items(), 2):
        if first.fingerprints & second.fingerprints or has_shared_recording(
            first.study, second.study
        ):
            raise EegdriveError(
                f"{name} and {other} share recordings, so their tests are not independent and "
                "cannot be combined. Omit one of them."
            )
    rows = pd.DataFrame(
        [
            (name, *row)
            for name, result in results.items()
            for row in (*_score_models(result), *_find_reference_rows(result))
        ],
        columns=["dataset", *_KEY_COLUMNS, "score", "p"],
    )
    if rows.empty:
        raise EegdriveError("No model was scored, so there is no leaderboard.")
    counts = rows.groupby(_GROUP_COLUMNS)["dataset"].transform("nunique")
    is_complete = rows.groupby(_KEY_COLUMNS)["score"].transform("count") == counts
    complete = rows[is_complete].groupby(_KEY_COLUMNS)
    table = rows.pivot(index=_KEY_COLUMNS, columns="dataset", values="score")
    table = table.reindex(columns=list(results)).rename_axis(columns=None)
    table["mean"] = complete["score"].mean()
    table["p_baselines"] = adjust_p_values_holm(complete["p"].agg(_combine_p_values))
    ascending = [True] * len(_GROUP_COLUMNS) + [False]
    table = table.reset_index()
    return table.sort_values([*_GROUP_COLUMNS, "mean"], ascending=ascending, ignore_index=True)


def compute_signature(results: Results) -> dict[str, Any]:
    """Identify the windows, labels, settings and signals behind scores of `REFERENCE_TARGET`.

    ``Provenance.data_digest`` cannot, because it covers cache versions and header files, which
    change between releases. The ``digest`` here has no computed float. ``log_power``, each
    recording's mean log band power, is compared with a tolerance, and reflects the samples and
    the effect of the quality checks.
    """
    study, provenance = results.study, results.provenance
    is_labeled = study.windows[REFERENCE_TARGET].notna().to_numpy()
    windows = study.windows[is_labeled]
    # The windows reflect the selections. A setting that is added later counts unless excluded.
    excluded: dict[str, Any] = dict.fromkeys(("experiments", "suite", "overrides", "epochs"), True)
    excluded |= dict.fromkeys(("subjects", "scenarios", "pool_sessions"), True)
    excluded |= dict.fromkeys(("targets", "task_types", "as_rated"), True)
    excluded["features"] = {"quality_checks"}
    content = [
        provenance.settings.model_dump(mode="json", exclude=excluded, exclude_defaults=True),
        provenance.seeds,
        list(study.channels),
        windows[["recording", "scenario"]].to_numpy().tolist(),
        [round(1000 * onset) for onset in windows["onset"]],
        study.scales[REFERENCE_TARGET].is_high(windows[REFERENCE_TARGET]).tolist(),
    ]
    log_power = np.log(study.band_power[is_labeled].astype(float) + 1e-12).mean(axis=(1, 2))
    means = pd.Series(log_power).groupby(windows["recording"].to_numpy()).mean()
    return {"digest": hash_json(content), "log_power": means.round(6).tolist()}


def find_cached_dataset(name: str) -> Path:
    """Return the BIDS root of a catalog dataset without a download, or explain how to get it."""
    from eegdrive_bids.catalog.fetch import get_cached_root
    from eegdrive_bids.catalog.registry import find_entry

    entry = find_entry(name)
    if entry is None:
        raise EegdriveError(f"{name!r} is not a dataset of `eegdrive list`.")
    if not (entry.remote_files or entry.list_remote_files):
        return fetch_dataset(name)
    bids_root = get_cached_root(entry.name)
    if not any(bids_root.glob("sub-*/")):
        raise EegdriveError(
            f"{name} is not in the cache. Name it as a dataset to download it ({entry.size})."
        )
    return bids_root


def _find_suite_datasets(suite: PathLike | Suite | None, notes: list[str]) -> list[Path]:
    """Return the suite's cached datasets, and add to ``notes`` how to get the others."""
    names = [] if suite is None else read_suite(suite).datasets
    if not names:
        raise EegdriveError("Name a dataset, or use --suite standard.")
    bids_roots = []
    for name in names:
        try:
            bids_roots.append(find_cached_dataset(name))
        except EegdriveError as error:
            notes.append(f"Skipped: {error}")
    if not bids_roots:
        message = "None of the suite's datasets is in the cache. Name them or their directories."
        raise EegdriveError("\n".join([message, *notes]))
    return bids_roots


def _name_datasets(datasets: Sequence[PathLike]) -> dict[str, PathLike]:
    """Name each dataset by its last path component. Equal names are numbered."""
    named: dict[str, PathLike] = {}
    for dataset in datasets:
        path = Path(str(dataset).partition("#sha256")[0]).expanduser()
        component = path.resolve().name if path.name in ("", "..") else path.name
        name = stem = re.sub(r"[^\w.-]+", "-", component).strip(".-") or "dataset"
        number = 1
        while name.casefold() in {*map(str.casefold, named), *_RESERVED_NAMES}:
            number += 1
            name = f"{stem}-{number}"
        named[name] = dataset
    return named


def _score_models(results: Results) -> Iterator[tuple[Any, ...]]:
    """Yield the `_KEY_COLUMNS`, score and unadjusted p-value of each model.

    Each subject's scores are averaged over scenarios. The p-value is the largest of those against
    chance and each baseline, as in the dataset's summary.
    """
    for (target, protocol), scores in results.scores.groupby(["target", "protocol"]):
        task_type = results.provenance.settings.get_task_type(target)
        metric = task_type.primary_metric
        by_model = scores.groupby(["subject", "model"])[metric].mean().unstack()
        references = [task_type.chance, *(by_model[name] for name in BASELINES if name in by_model)]
        for model, values in by_model.items():
            tests = [
                compute_one_sided_p((values - x).dropna().to_numpy(), protocol) for x in references
            ]
            p = np.nan if model in BASELINES else np.max(tests)
            yield target, protocol, metric, model, "run", values.mean(), p


def _find_reference_rows(results: Results) -> Iterator[tuple[Any, ...]]:
    """Yield, as `_score_models` does, the matching reference scores of models that did not run."""
    settings = results.provenance.settings
    scores = results.scores.query("target == @REFERENCE_TARGET and protocol == 'loso'")
    if scores.empty or settings.get_task_type(REFERENCE_TARGET) is not BINARY:
        return
    signature, metric = compute_signature(results), BINARY.primary_metric
    excluded_models = {*scores["model"], *BASELINES}
    for stem in ["real_data", "real_data_networks"] if settings.epochs is None else ["real_data"]:
        path = get_resource_path(f"benchmarks/results/{stem}.json")
        for dataset, reference in json.loads(path.read_bytes()).items():
            if signature["digest"] != reference["digest"] or not np.allclose(
                signature["log_power"], reference["log_power"], rtol=0, atol=_LOG_POWER_TOLERANCE
            ):
                continue
            table = pd.read_csv(path.with_suffix(".csv"))
            for model, score in table.loc[table["dataset"] == dataset, ["model", metric]].values:
                # The score of a pretrained model depends on a checkpoint that is not shipped.
                if model not in excluded_models and not needs_checkpoint(model):
                    yield REFERENCE_TARGET, "loso", metric, model, "reference", score, np.nan


def _combine_p_values(p_values: Any) -> float:
    """Combine independent one-sided p-values with equal weights. NaN if any is missing."""
    return float(combine_pvalues(np.asarray(p_values, float), method="stouffer").pvalue)
