"""Repeat a benchmark from its provenance, and report the differences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.evaluation.config import Experiment, Suite, label_models
from eegdrive_bids.evaluation.metrics import CELL_COLUMNS, TASK_TYPES
from eegdrive_bids.evaluation.protocols import FEW_SHOT, get_shot_count
from eegdrive_bids.evaluation.results import Provenance, Results
from eegdrive_bids.models.registry import BRAINDECODE_PREFIX, BUILTINS, split_params
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.workflows.benchmarking import benchmark, check_output_directory
from eegdrive_bids.workflows.leaderboard import find_cached_dataset

#: The absolute difference up to which two scores or predictions are equal.
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Rerun:
    """What `rerun_benchmark` returns.

    Attributes
    ----------
    has_same_scores
        Whether every subject's scores equal the stored ones, within 1e-6.
    differences
        A line per difference in the data digest, versions, models, scores and predictions.
    results
        The new results.
    """

    has_same_scores: bool
    differences: list[str]
    results: Results


def rerun_benchmark(
    results: PathLike,
    dataset: PathLike | None = None,
    *,
    out: PathLike | None = None,
    models: object = None,
    pretrained: PathLike | None = None,
    clean: str | None = None,
    train_on: PathLike | Sequence[PathLike] | None = None,
    device: str = "auto",
    overwrite: bool = False,
    jobs: int | None = None,
) -> Rerun:
    """Repeat every fit of a stored benchmark, and compare the outcome.

    Parameters
    ----------
    results
        The directory of a finished benchmark.
    dataset
        Its BIDS directory, name or URL. It can be omitted for a catalog dataset in the cache.
    out
        Another directory, for the new results and their report. No fit in it is reused.
    models
        The models that are not built in, because stored results never choose code to run. Each
        replaces the stored model of its label, or else the next one that is not built in.
    pretrained, clean, train_on
        The checkpoint, the ``FILE.py:FUNCTION`` and the training datasets, if the run had them.
    device, overwrite, jobs
        As for `benchmark`.

    Returns
    -------
    Rerun
        Whether the scores are the same, each difference, and the new results.

    Examples
    --------
    >>> rerun_benchmark("results", "bids").has_same_scores
    True
    """
    stored = Results.load(results)
    provenance, settings = stored.provenance, stored.provenance.settings
    if provenance.pretrained and pretrained is None:
        raise EegdriveError("The run used a checkpoint. Name it again with --pretrained.")
    if bool(provenance.training_datasets) != bool(train_on):
        names = [dataset["name"] for dataset in provenance.training_datasets]
        raise EegdriveError(f"The run's training datasets were {names}. Give those as --train-on.")
    directory = None if out is None else Path(out).expanduser()
    if directory:
        if directory.resolve() == Path(results).expanduser().resolve():
            raise EegdriveError(f"{out} holds the stored results. Choose another --out.")
        check_output_directory(directory, None, overwrite)
    suite = _build_suite(stored, clean)
    labels = [experiment.models[0] for experiment in suite.experiments]
    resolved_models = _match_models(labels, models)
    repeated = benchmark(
        _find_dataset(provenance.dataset) if dataset is None else dataset,
        resolved_models,
        suite=suite,
        pretrained=pretrained,
        subjects=settings.subjects,
        scenarios=settings.scenarios,
        channels=stored.study.channels,
        device=device,
        precision=provenance.precision if provenance.precision in ("float32", "bf16") else "auto",
        jobs=jobs,
        train_on=train_on,
        baseline_seconds=settings.baseline_seconds,
    )
    if directory:
        from eegdrive_bids.report.page import write_report

        repeated.save(directory, overwrite=overwrite)
        write_report(repeated, directory, overwrite=overwrite)
    before, after = _describe_inputs(provenance), _describe_inputs(repeated.provenance)
    differences = [
        f"{name}: {value} is now {after.get(name)}"
        for name, value in before.items()
        if after.get(name) != value
    ]
    differences += [f"{name} failed: {error}" for name, error in repeated.failures.items()]
    scores = list(_compare_tables("scores", stored.scores, repeated.scores))
    predictions = list(_compare_tables("predictions", stored.predictions, repeated.predictions))
    return Rerun(not scores, differences + scores + predictions, repeated)


def _build_suite(stored: Results, clean: str | None) -> Suite:
    """Return the suite of a stored run, with an experiment per model that has scores."""
    settings, study = stored.provenance.settings, stored.study
    values = settings.features.model_dump()
    if values["clean"] not in (None, "ica") and clean is None:
        raise EegdriveError(
            f"The run cleaned the data with {values['clean']}. Stored results never choose code "
            "to run, so name it again with --clean."
        )
    try:
        features = FeatureSettings.model_validate(values | ({"clean": clean} if clean else {}))
    except ValueError as error:
        raise EegdriveError(f"--clean must be ica or FILE.py:FUNCTION, not {clean!r}.") from error
    experiments, shots = [], set[int]()
    for label, names in settings.experiments.items():
        shots |= {count for name in names if (count := get_shot_count(name)) is not None}
        protocols = [name if get_shot_count(name) is None else FEW_SHOT for name in names]
        if label not in stored.failures:
            experiments.append(Experiment(models=[label], protocols=protocols))
    pool_sessions = settings.pool_sessions
    if pool_sessions is None:  # Version 1 does not record it.
        pool_sessions = bool(study.windows["scenario"].eq("").all())
    return Suite(
        experiments=experiments,
        # Only a run of the default targets omits some, and their windows are part of the data.
        targets=settings.targets if set(settings.targets) == set(study.scales) else None,
        adapt=settings.adapt,
        as_rated=settings.as_rated,
        pool_sessions=pool_sessions,
        shots=sorted(shots),
        epochs=settings.epochs,
        seeds=stored.provenance.seeds,
        features=features,
    )


def _match_models(labels: list[str], models: object) -> dict[str, Any]:
    """Return the model of each label: one of the user's ``models``, or else a built-in one."""
    given = label_models(models) if models else {}
    unmatched = [label for label in given if label not in labels]
    missing = [label for label in labels if label not in given and not _is_builtin(label)]
    if len(unmatched) < len(missing):
        raise EegdriveError(
            f"Stored results never choose code to run. Name these models again with --model, in "
            f"this order: {', '.join(missing)}."
        )
    if len(unmatched) > len(missing) or (isinstance(models, Mapping) and unmatched):
        raise EegdriveError(f"The run has the models {labels}, and not {unmatched}.")
    given |= {label: given[other] for label, other in zip(missing, unmatched, strict=True)}
    return {label: given.get(label, label) for label in labels}


def _is_builtin(label: str) -> bool:
    """Return whether ``label`` names a model that loads neither user code nor remote weights."""
    try:
        name, params = split_params(label)
    except EegdriveError:  # A dict key is free text.
        return False
    return name in BUILTINS or (name.startswith(BRAINDECODE_PREFIX) and not params)


def _find_dataset(title: str) -> Path:
    from eegdrive_bids.catalog.registry import BUILTIN_DATASETS

    for entry in BUILTIN_DATASETS.values():
        if entry.title == title:
            return find_cached_dataset(entry.name)
    raise EegdriveError(f"Results hold no path. Name the BIDS directory of {title!r} as DATASET.")


def _describe_inputs(provenance: Provenance) -> dict[str, Any]:
    """Return, by description, what a score depends on besides the settings."""
    return {
        "data digest": provenance.data_digest,
        "checkpoint digest": (provenance.pretrained or {}).get("digest"),
        "training data digests": [part["data_digest"] for part in provenance.training_datasets],
        "precision": provenance.precision,
        **{f"version of {name}": version for name, version in provenance.versions.items()},
        **{f"fingerprint of {k}": v.get("fingerprint") for k, v in provenance.models.items()},
    }


def _compare_tables(name: str, stored: pd.DataFrame, repeated: pd.DataFrame) -> Iterator[str]:
    """Describe the differing rows of each stored model. A baseline that is new is ignored."""
    candidates = {"n_windows", "onset", "y_true"}
    for task_type in TASK_TYPES.values():
        candidates |= {*task_type.metrics, task_type.prediction_column}
    columns = [column for column in stored if column in candidates]
    keys = [*CELL_COLUMNS, "subject", *(["seed"] if "seed" in stored else [])]
    before, after = (
        table.set_index([*keys, table.groupby(keys).cumcount()]).reindex(columns=columns)
        for table in (stored, repeated[repeated["model"].isin(stored["model"])])
    )
    before, after = before.astype(float).align(after.astype(float))
    is_equal = np.isclose(before, after, rtol=0, atol=_TOLERANCE, equal_nan=True).all(axis=1)
    for model, changes in (after - before).abs()[~is_equal].groupby(level="model"):
        details = [f"{key} by up to {x:.3g}" for key, x in changes.max().items() if x > _TOLERANCE]
        if unpaired_count := changes.isna().all(axis=1).sum():
            details.append(f"{unpaired_count} in only one run")
        row_count = len(before.loc[model])
        yield f"{name} of {model}: {len(changes)} of {row_count} rows differ ({', '.join(details)})"
