"""Ratings by time, complexity and scenario. Each subject counts once in every mean and test."""

import math
from itertools import combinations

import numpy as np
import pandas as pd

from eegdrive_bids.analysis.groups import (
    NotApplicableError,
    compute_min_p_value,
    compute_paired_tests,
    sort_labels,
)
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.evaluation.statistics import adjust_p_values_holm

#: Consecutive prompts are pooled so that a series has at most this many points.
_MAX_TIME_POINTS = 60
#: A prompt may be late by this fraction of the interval between prompts.
_PROMPT_TOLERANCE = 0.1


def get_graded_scales(study: StudySummary) -> dict[str, Scale]:
    """Return the ratings and measures, except screening scales and two-class conditions."""
    scales = {
        name: scale
        for name, scale in study.scales.items()
        if name in study.ratings
        and study.ratings[name].notna().any()
        and scale.exclude_from is None
        and len(scale.ratings) != 2
    }
    if not scales:
        raise NotApplicableError("No target is a graded rating.")
    return scales


def summarize_ratings_over_time(study: StudySummary) -> pd.DataFrame:
    """Return ``n_subjects``, ``mean`` and ``se`` per scale, scenario and time.

    The time is ``session_minute``, or ``drive_minute`` if the order of any drive is unknown.
    Times with fewer than half of a scenario's subjects are omitted, since their means are biased.
    """
    scales = list(get_graded_scales(study))
    ratings = study.ratings.rename(columns={"minute": "drive_minute"})
    column = "session_minute" if ratings["session_minute"].notna().all() else "drive_minute"
    minutes = ratings["drive_minute"]
    if column == "session_minute":
        # Each drive starts at its median start, so a short or missing one shifts no later rating.
        starts = (ratings[column] - minutes).groupby([ratings["scenario"], ratings["drive_order"]])
        minutes = minutes + starts.transform("median")
    # A truncated interval counts at the time of its prompt.
    drives = ratings.groupby(["subject", "scenario", "drive_order"], dropna=False)["drive_minute"]
    step = drives.diff().loc[lambda interval: interval > 0].median()
    step = step if step > 0 else ratings["drive_minute"].median()
    step *= math.ceil(minutes.max() / step / _MAX_TIME_POINTS)
    ratings[column] = (np.ceil(minutes / step - _PROMPT_TOLERANCE) * step).round(3)
    table = _average_subjects(ratings, scales, column)
    max_count = table.groupby(["scale", "scenario"])["n_subjects"].transform("max")
    min_count = np.maximum(max_count / 2, max_count.clip(upper=2))
    return table[table["n_subjects"] >= min_count].reset_index(drop=True)


def summarize_ratings_by_complexity(study: StudySummary) -> pd.DataFrame:
    """Return ``n_subjects``, ``mean`` and ``se`` per scale, scenario and complexity."""
    ratings = _select_ratings_with_complexity(study)
    return _average_subjects(ratings, list(get_graded_scales(study)), "complexity")


def compare_complexities(study: StudySummary) -> pd.DataFrame:
    """Test ``complexity`` minus ``against`` within subjects, per scale and scenario."""
    scales, ratings = list(get_graded_scales(study)), _select_ratings_with_complexity(study)
    means = ratings.groupby(["scenario", "complexity", "subject"])[scales].mean()
    higher_means, lower_means = {}, {}
    for scale in scales:
        for scenario in sort_labels(ratings["scenario"]):
            by_level = means.loc[scenario, scale].unstack("complexity")
            for lower, higher in combinations(sort_labels(by_level.columns), 2):
                key = scale, scenario, higher, lower
                higher_means[key], lower_means[key] = by_level[higher], by_level[lower]
    if not higher_means:
        raise NotApplicableError("No scenario has ratings at two complexities.")
    tests = compute_paired_tests(pd.DataFrame(higher_means), pd.DataFrame(lower_means))
    # Tied ratings can have zero variance, so p is bounded below by that of the sign test.
    tests["p"] = np.maximum(tests["p"], compute_min_p_value(tests["n_subjects"]))
    tests = tests.rename_axis(["scale", "scenario", "complexity", "against"]).reset_index()
    return tests.assign(p_holm=adjust_p_values_holm(tests["p"]))


def summarize_affect(study: StudySummary) -> pd.DataFrame:
    """Return each subject's mean ``valence`` and ``arousal`` per scenario."""
    affect = ["valence", "arousal"]
    scales = get_graded_scales(study)
    if not all(
        name in scales and math.isfinite(scales[name].max - scales[name].min) for name in affect
    ):
        raise NotApplicableError("Valence and arousal are not both among the targets.")
    return study.ratings.groupby(["scenario", "subject"], as_index=False)[affect].mean().dropna()


def _select_ratings_with_complexity(study: StudySummary) -> pd.DataFrame:
    ratings = study.ratings[study.ratings["complexity"] != ""]
    if ratings["complexity"].nunique() < 2:
        raise NotApplicableError("The study has fewer than two complexities.")
    return ratings


def _average_subjects(ratings: pd.DataFrame, scales: list[str], column: str) -> pd.DataFrame:
    keys = ["scenario", column]
    means = ratings.groupby([*keys, "subject"])[scales].mean().groupby(keys)
    tables = {name: means[name].agg(n_subjects="count", mean="mean", se="sem") for name in scales}
    return pd.concat(tables, names=["scale"]).query("n_subjects > 0").reset_index()
