"""The error rates of `analyze` on simulated studies.

Run from the repository's root: ``python -m benchmarks.results.group_statistics [DESIGN]...``.

The band power is that of the simulator's null study. Each subject also gets their own effect of
scenario, complexity, time and rating, with a mean of 0 over subjects, and slowly drifting noise.
These make the Wald tests of a random-intercept model too liberal.
"""

import sys
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from statsmodels.formula.api import mixedlm

from eegdrive_bids.analysis.contrasts import compute_band_maps, list_contrasts
from eegdrive_bids.analysis.effects import correlate_with_ratings, estimate_effects
from eegdrive_bids.analysis.outcomes import compute_outcomes
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.evaluation.statistics import ALPHA
from tests.report.designs import build_study, transform_study

#: The number of subjects, the fraction of missing drives, complexities, and the number of studies.
DESIGNS = {
    "6 subjects": (6, 0.0, 3, 400),
    "9 subjects and 9 levels": (9, 0.1, 9, 150),
    "12 subjects with missing drives": (12, 0.25, 3, 300),
    "33 subjects": (33, 0.0, 3, 150),
}
#: The planted effect of the active scenario, and the SD of each subject's own effects, in dB.
PLANTED_EFFECT, SUBJECT_STD = 1.5, 0.5
#: The cluster test is too slow to simulate with more subjects.
MAX_CLUSTER_SUBJECTS = 9


def simulate_study(design: str, seed: int) -> tuple[StudySummary, pd.DataFrame]:
    """Return a study, and per window three null outcomes and the outcome ``planted``."""
    subject_count, missing_fraction, level_count, _ = DESIGNS[design]
    rng = np.random.default_rng([seed, 1])
    study = build_study(subject_count, 10, True, 1, ("fatigue",), seed)
    drives = study.windows.groupby(["subject", "scenario", "complexity"]).ngroup()
    is_present = (rng.random(drives.max() + 1) >= missing_fraction)[drives]
    study = transform_study(study, lambda table: table[is_present])
    if level_count == 9:  # In a fixed order, as in CL-Drive.
        study = transform_study(study, _split_drives)
    windows = study.windows
    subjects = pd.factorize(windows["subject"])[0]
    predictors = pd.get_dummies(windows[["scenario", "complexity"]], dtype=float)
    predictors = predictors.assign(time=windows["session_minute"] / 15 - 1)
    predictors = predictors.assign(rating=windows["fatigue"] - 2.5)
    outcomes = compute_outcomes(study)[0][["frontal_theta", "parietal_alpha", "central_beta"]]
    outcomes = outcomes.assign(planted=PLANTED_EFFECT * (windows["scenario"] == "active"))
    for name in outcomes:
        slopes = rng.normal(0, SUBJECT_STD, (subject_count, predictors.shape[1]))[subjects]
        drift = lfilter([0.3], [1, -0.9], rng.normal(size=len(windows)))
        outcomes[name] += (slopes * predictors).sum(axis=1) + drift
    # One outcome has ties and limits, as a rating does.
    outcomes["central_beta"] = (outcomes["central_beta"] / 2).round().clip(-2, 2)
    return replace(study, ratings=study.ratings.assign(fatigue=np.nan)), outcomes


def _split_drives(table: pd.DataFrame) -> pd.DataFrame:
    order = 3 * (table["drive_order"] - 1) + table["minute"] // 4 + 1
    return table.assign(drive_order=order, complexity="level" + order.astype(int).astype(str))


def evaluate_study(design: str, seed: int) -> dict[str, float]:
    """Return the fractions of false positives, and whether the planted effect was recovered."""
    study, outcomes = simulate_study(design, seed)
    effects, _ = estimate_effects(study, outcomes, outcomes[[]])
    null = effects[effects["outcome"] != "planted"]
    planted = effects.query("outcome == 'planted' and term == 'scenario'").squeeze()
    correlations = correlate_with_ratings(study, outcomes.drop(columns="planted"))
    return {
        **(null["p"] <= ALPHA).groupby(null["term"].replace("fatigue", "classes")).mean(),
        "correlation": (correlations["p"] <= ALPHA).mean(),
        "any_adjusted": (null["p_adjusted"] <= ALPHA).any(),
        "planted_estimate": planted["estimate"],
        "planted_covered": planted["ci_low"] <= PLANTED_EFFECT <= planted["ci_high"],
        "planted_found": planted["p_adjusted"] <= ALPHA,
    }


def evaluate_other_tests(design: str, seed: int) -> dict[str, float]:
    """Return whether the Wald test of scenario, and any cluster, is a false positive."""
    study, outcomes = simulate_study(design, seed)
    table = study.windows.join(outcomes)
    with warnings.catch_warnings(action="ignore"):
        fit = mixedlm("frontal_theta ~ scenario", table, groups="subject").fit()
    row = {"wald_scenario": fit.pvalues.iloc[1] <= ALPHA}
    if DESIGNS[design][0] <= MAX_CLUSTER_SUBJECTS:
        maps = compute_band_maps(study, list_contrasts(study)[:1])
        row["any_cluster"] = (maps["p_adjusted"] <= ALPHA).any()
    return row


if __name__ == "__main__":
    rows = {}
    for design in sys.argv[1:] or DESIGNS:
        seeds = range(DESIGNS[design][-1])
        studies = [evaluate_study(design, s) | evaluate_other_tests(design, s) for s in seeds]
        rows[design] = {"studies": len(seeds), **pd.DataFrame(studies).astype(float).mean()}
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("design")
    print(table.round(3).to_csv(), end="")
