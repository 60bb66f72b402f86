from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.formula.api import ols
from statsmodels.regression.mixed_linear_model import MixedLM

from benchmarks.results.group_statistics import PLANTED_EFFECT, evaluate_study
from eegdrive_bids.analysis.contrasts import compute_band_maps, list_contrasts
from eegdrive_bids.analysis.effects import correlate_with_ratings, estimate_effects
from eegdrive_bids.analysis.outcomes import compute_outcomes, group_channels
from eegdrive_bids.core.channels import PAPER_CHANNELS, REGIONS
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.simulate import effects as truth
from tests.report.designs import transform_study

DECIBELS_PER_LOG = 10 / np.log(10)


def estimate(study, names=("occipital_alpha",), artifact_names=()):
    outcomes, _ = compute_outcomes(study)
    effects, notes = estimate_effects(study, outcomes[list(names)], outcomes[list(artifact_names)])
    return effects.set_index(["outcome", "term"]), " ".join(notes)


def test_simulated_effects_are_recovered(effect_study):
    study = replace(effect_study, scales={"fatigue": effect_study.scales["fatigue"]})
    effects, notes = estimate(study, ["occipital_alpha", "occipital_delta"], ["parietal_alpha"])
    for key, expected in {
        ("occipital_delta", "scenario"): -truth.AUTONOMOUS_GAIN * DECIBELS_PER_LOG,
        ("fatigue", "time"): (2.85 - 1.3) / 28,
        ("fatigue", "complexity"): -0.4,
    }.items():
        row = effects.loc[key]
        assert row["estimate"] == pytest.approx(expected, rel=0.2) and row["p_adjusted"] < 0.001
    assert effects["p_adjusted"]["occipital_alpha", "fatigue"] < 0.001 and not notes
    assert effects["p_adjusted"]["occipital_delta"].drop("scenario").min() > 0.05
    assert effects["artifacts"]["occipital_alpha", "fatigue"] == "parietal_alpha"


def test_null_studies_stay_at_the_stated_level():
    rates = pd.DataFrame(evaluate_study("6 subjects", seed) for seed in range(24)).mean()
    terms = ["scenario", "complexity", "scenario:complexity", "time", "classes", "correlation"]
    assert 0.01 < rates[terms].mean() < 0.07 and rates["any_adjusted"] <= 0.1
    assert rates["planted_estimate"] == pytest.approx(PLANTED_EFFECT, abs=0.2)


def test_scenario_matches_paired_t_test_and_classes_are_adjusted_for_it(small_study):
    windows = small_study.windows
    values = compute_outcomes(small_study)[0]["frontal_delta"]
    means = values.groupby([windows["subject"], windows["scenario"]]).mean().unstack()
    expected = stats.ttest_rel(means["active"], means["autonomous"])
    is_active = (windows["scenario"] == "active") ^ (np.arange(len(windows)) % 6 == 0)
    study = replace(small_study, windows=windows.assign(fatigue=1.0 + 4 * is_active))
    effects = estimate(study, ["frontal_delta"])[0].loc["frontal_delta"]
    assert effects["estimate"]["scenario"] == pytest.approx(
        (means.active - means.autonomous).mean()
    )
    assert effects["p"]["scenario"] == pytest.approx(expected.pvalue, rel=0.01)
    assert abs(effects["estimate"]["fatigue"]) < 0.2 * effects["estimate"]["scenario"]


def test_fixed_order_uses_time_in_the_drive(small_study):
    def label_by_order(table):
        levels = "level" + table["drive_order"].astype(str)
        return table.assign(complexity=levels, fatigue=table["drive_order"] + table["minute"] / 4)

    effects, notes = estimate(transform_study(small_study, label_by_order))
    assert "fixed order" in notes and "confounded" in notes
    expected = {"complexity": 2, "time": 0.25}
    assert dict(effects.loc["fatigue"]["estimate"][list(expected)]) == pytest.approx(expected)


def test_empty_cell_omits_only_the_interaction(small_study):
    study = transform_study(small_study, lambda t: t[(t.scenario + t.complexity) != "activelow"])
    effects, notes = estimate(study)
    assert list(effects.loc["fatigue"].index) == ["scenario", "complexity", "time"]
    assert "No effect of scenario:complexity" in notes


def test_continuous_measure_has_no_classes(small_study):
    study = replace(small_study, scales={"fatigue": Scale(continuous=True, unit="m")})
    effects, _ = estimate(study)
    assert set(effects.loc["fatigue", "unit"]) == {"m"}
    assert "fatigue" not in effects.index.unique("term")


def test_failed_fit_is_reported(small_study, monkeypatch):
    fit = MixedLM.fit
    monkeypatch.setattr(MixedLM, "fit", lambda self, *_, **__: fit(self, method="nm", maxiter=1))
    effects, notes = estimate(small_study)
    assert "did not converge for fatigue, occipital_alpha" in notes
    assert effects["p"].notna().all() and not effects["converged"].any()


def test_correlation_matches_analysis_of_covariance(small_study):
    outcomes = compute_outcomes(small_study)[0][["occipital_alpha"]]
    table = small_study.windows.join(outcomes).groupby(["subject", "scenario", "interval"])
    table = table[["fatigue", "occipital_alpha"]].mean().reset_index()
    fit = ols("occipital_alpha ~ subject * scenario + fatigue", table).fit()
    t = fit.tvalues["fatigue"]
    row = correlate_with_ratings(small_study, outcomes).iloc[0]
    assert row["r"] == pytest.approx(t / np.sqrt(t**2 + fit.df_resid))
    assert 0 < row["ci_low"] < row["r"] < row["ci_high"]


def test_cluster_is_in_the_affected_band_and_channels(small_study):
    maps = compute_band_maps(small_study, list_contrasts(small_study)[-1:])
    significant = maps[maps["p_adjusted"] <= 0.05]
    assert set(significant["band"]) == {"alpha"} and significant["p"].min() == 2**-7
    assert set(significant["channel"]) >= set(truth.EFFECTS["fatigue"].shared)


def test_regions_extend_those_of_the_paper():
    regions = group_channels(PAPER_CHANNELS)
    actual = {name: {PAPER_CHANNELS[i] for i in indices} for name, indices in regions.items()}
    assert actual == {name: set(channels) for name, channels in REGIONS.items()}
    assert group_channels(["AF7", "TP9", "TP10"]) == {"prefrontal": [0], "temporal": [1, 2]}
    assert group_channels(["E1", "E2"]) == {"all": [0, 1]}


def test_indices_follow_their_definitions(small_study):
    power = np.ones_like(small_study.band_power) * [1, 2, 3, 50, 1]
    power[:, PAPER_CHANNELS.index("F4")] *= 10
    outcomes, definitions = compute_outcomes(replace(small_study, band_power=power))
    assert list(outcomes[list(definitions)].iloc[0]) == pytest.approx([10, 10, -10, -13.9794])
