"""Inference over subjects' scores: means, confidence intervals and paired tests."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t as student

from eegdrive_bids.evaluation.metrics import (
    CELL_COLUMNS,
    TaskType,
    TaskTypes,
    get_task_type,
    score_subjects,
)
from eegdrive_bids.evaluation.protocols import TRAIN_ON
from eegdrive_bids.models.registry import BASELINES

#: The family-wise error rate of a run's claims that a model beats the baselines.
ALPHA = 0.05
_COMPARISON_COLUMNS = ["other", "metric", "n_subjects", "difference", "ci_low", "ci_high", "p"]
_ADDED_VALUE_COLUMNS = ["added_value", "added_value_ci_low", "added_value_ci_high", "p_added"]


def compute_standard_error(values: np.ndarray, protocol: object = None) -> float:
    """Return the standard error of a mean over held-out subjects, or NaN for fewer than two.

    Each subject is in the training data of all the others, so the scores are correlated and the
    usual formula is too small. This is Nadeau and Bengio's correction, which about doubles the
    variance when one subject is left out at a time. It does not apply to the ``protocol``
    ``train-on``, which trains on no test subject.
    """
    count = len(values)
    if count < 2:
        return np.nan
    return float(values.std(ddof=1) * np.sqrt(1 / count + (protocol != TRAIN_ON) / (count - 1)))


def compute_mean_interval(
    values: np.ndarray, protocol: object = None
) -> tuple[float, float, float]:
    """Return the mean of subjects' scores and the bounds of its 95% confidence interval."""
    mean = float(values.mean()) if len(values) else np.nan
    margin = student.ppf(1 - ALPHA / 2, len(values) - 1) * compute_standard_error(values, protocol)
    return mean, mean - margin, mean + margin


def compute_one_sided_p(differences: np.ndarray, protocol: object = None) -> float:
    """Return the one-sided p-value of paired differences, or NaN for fewer than two."""
    if len(differences) < 2:
        return np.nan
    statistic = differences.mean() / max(compute_standard_error(differences, protocol), 1e-12)
    # The sign test's bound: n differences are all positive by chance with probability 2**-n.
    return float(max(student.sf(statistic, len(differences) - 1), 0.5 ** len(differences)))


def adjust_p_values_holm(p_values: pd.Series) -> pd.Series:
    """Adjust p-values for multiplicity by Holm's method. Missing ones stay missing."""
    ordered = p_values.dropna().sort_values(kind="stable")
    adjusted = (ordered * np.arange(len(ordered), 0, -1)).cummax().clip(upper=1)
    return adjusted.reindex(p_values.index)


def compare_models(scores: pd.DataFrame, task_types: TaskTypes) -> pd.DataFrame:
    """Test each EEG model against each baseline (one-sided) and each other model (two-sided).

    Returns
    -------
    DataFrame
        A row per cell and ``other`` model: the mean paired ``difference`` in the primary
        ``metric``, its interval, ``p``, and ``p_holm``, adjusted within each of the two families.
    """
    rows = []
    for setting, group in scores.groupby(CELL_COLUMNS[1:], sort=False):
        metric, protocol = get_task_type(task_types, setting[0]).primary_metric, setting[1]
        by_model = group.pivot(index="subject", columns="model", values=metric)
        names = sorted(group["model"].unique(), key=lambda name: name in BASELINES)
        for model, other in combinations(names, 2):
            if model in BASELINES:
                break
            differences = (by_model[model] - by_model[other]).dropna().to_numpy()
            p = compute_one_sided_p(differences, protocol)
            if other not in BASELINES:
                p = np.minimum(1, 2 * min(p, compute_one_sided_p(-differences, protocol)))
            interval = compute_mean_interval(differences, protocol)
            rows.append((model, *setting, other, metric, len(differences), *interval, p))
    table = pd.DataFrame(rows, columns=[*CELL_COLUMNS, *_COMPARISON_COLUMNS]).astype({"p": float})
    return table.assign(
        p_holm=table.groupby(table["other"].isin(BASELINES))["p"].transform(adjust_p_values_holm)
    )


def compare_primary(scores: pd.DataFrame, model: str, other: str, metric: str) -> dict[str, Any]:
    """Test once that ``model`` beats ``other``, on each subject's mean over the shared cells."""
    by_model = scores.pivot(index=[*CELL_COLUMNS[1:], "subject"], columns="model", values=metric)
    paired = (by_model[model] - by_model[other]).dropna()
    differences = paired.groupby("subject").mean().to_numpy()
    protocol = scores["protocol"].iloc[0]  # A run with train-on has no other protocol.
    values = (
        other,
        metric,
        len(differences),
        *compute_mean_interval(differences, protocol),
        compute_one_sided_p(differences, protocol),
    )
    return {"model": model} | dict(zip(_COMPARISON_COLUMNS, values, strict=True))


def summarize_scores(
    scores: pd.DataFrame, comparisons: pd.DataFrame, task_types: TaskTypes
) -> pd.DataFrame:
    """Return a row per cell: means over subjects, their dispersion, and the verdict.

    A model beats the baselines only if it beats every one of them and chance, below which they can
    score within a subject. So ``p_baselines`` is the largest of those p-values. It and ``p_chance``
    are adjusted by Holm's method over all cells of the run.
    """
    rows, p_chance = [], []
    for cell, subjects in scores.groupby(CELL_COLUMNS, sort=False):
        task_type, means, dispersion = get_task_type(task_types, cell[1]), {}, {}
        margins = subjects[task_type.primary_metric].dropna().to_numpy() - task_type.chance
        p_chance.append(np.nan if cell[0] in BASELINES else compute_one_sided_p(margins, cell[2]))
        for metric, (minimum, maximum) in task_type.metrics.items():
            values = subjects[metric].dropna().to_numpy()
            means[metric], low, high = compute_mean_interval(values, cell[2])
            dispersion[f"{metric}_sd"] = subjects[metric].std()
            dispersion[f"{metric}_ci_low"] = np.maximum(low, minimum)
            dispersion[f"{metric}_ci_high"] = np.minimum(high, maximum)
        counts = {
            "n_one_class": len(subjects) - len(margins),
            "n_windows": subjects["n_windows"].sum(),
        }
        keys = dict(zip(CELL_COLUMNS, cell, strict=True))
        rows.append(keys | {"n_subjects": len(subjects)} | means | dispersion | counts)
    against_baselines = comparisons[comparisons["other"].isin(BASELINES)]
    summary = pd.DataFrame(rows)
    cells = pd.MultiIndex.from_frame(summary[CELL_COLUMNS])
    p_values = against_baselines.groupby(CELL_COLUMNS)["p"].max().reindex(cells).to_numpy()
    summary["p_baselines"] = adjust_p_values_holm(pd.Series(np.maximum(p_values, p_chance)))
    summary["beats_baselines"] = summary["p_baselines"] <= ALPHA
    summary["p_chance"] = adjust_p_values_holm(pd.Series(p_chance))
    return summary.assign(above_chance=summary["p_chance"] <= ALPHA)


def assess_added_value(
    summary: pd.DataFrame, predictions: pd.DataFrame, task_types: TaskTypes
) -> pd.DataFrame:
    """Return ``summary`` with what each EEG model adds to the baselines.

    Predictions are combined by their mean, which has no parameter and so uses no label. The mean
    of a model and the baselines is compared with the mean of the baselines, and with each baseline
    alone, since a weak one dilutes the others. The smallest gain and the largest p-value count.
    """
    rows = {
        (model, *setting): values
        for setting, group in predictions.groupby(CELL_COLUMNS[1:], sort=False)
        for model, values in _compute_gains(group, get_task_type(task_types, setting[0]))
    }
    cells = summary[CELL_COLUMNS].itertuples(index=False, name=None)
    values = [rows.get(cell, (np.nan,) * 4) for cell in cells]
    added = pd.DataFrame(values, summary.index, _ADDED_VALUE_COLUMNS)
    added["p_added"] = adjust_p_values_holm(added["p_added"])
    return summary.join(added).assign(adds_to_baselines=added["p_added"] <= ALPHA)


def _compute_gains(
    predictions: pd.DataFrame, task_type: TaskType
) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Yield each EEG model of one setting, with its `_ADDED_VALUE_COLUMNS` before adjustment."""
    column, protocol = task_type.prediction_column, predictions["protocol"].iloc[0]
    # Every model of a setting has the same windows in the same order.
    outputs = {str(name): rows.to_numpy() for name, rows in predictions.groupby("model")[column]}
    windows = predictions[predictions["model"] == next(iter(outputs))]

    def score_mean(names: list[str]) -> np.ndarray:
        table = windows.assign(**{column: np.mean([outputs[name] for name in names], 0)})
        return score_subjects(table, task_type)[task_type.primary_metric].dropna().to_numpy()

    baselines = [name for name in outputs if name in BASELINES]
    if not baselines:
        return
    informative = [name for name in baselines if name not in task_type.trivial_baselines]
    references = [score_mean([name]) for name in baselines]
    references += [score_mean(informative)] if len(informative) > 1 else []
    references += [np.full(len(references[0]), task_type.chance)]
    for model in outputs.keys() - baselines:
        gains = score_mean([model, *informative]) - np.stack(references)
        p = np.max([compute_one_sided_p(differences, protocol) for differences in gains])
        yield model, (*compute_mean_interval(gains[gains.sum(1).argmin()], protocol), p)
