import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats
from statsmodels.regression.mixed_linear_model import MixedLM
from statsmodels.stats.anova import AnovaRM

from eegdrive_bids.analysis.mixed import MixedModel


def simulate_levels(subject_count, level_count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(subject_count, level_count)) * np.arange(1, level_count + 1)
    values += rng.normal(0, 3, (subject_count, 1)) + np.arange(level_count)
    subjects, levels = np.indices(values.shape).reshape(2, -1)
    design = np.column_stack([np.ones(values.size), np.eye(level_count)[levels, 1:]])
    return values, design, subjects, levels


def test_two_levels_match_paired_t_test():
    values, design, subjects, _ = simulate_levels(7, 2)
    model, expected = MixedModel(values.ravel(), design, subjects), stats.ttest_rel(*values.T[::-1])
    actual = model.test_hypothesis(np.eye(2)[1:])
    assert actual == pytest.approx([expected.statistic**2, 1, 6, expected.pvalue])
    assert model.estimate_contrast(np.eye(2)[1])[1:] == pytest.approx(
        expected.confidence_interval()
    )


def test_omnibus_test_matches_corrected_anova():
    values, design, subjects, levels = simulate_levels(6, 9)
    table = pd.DataFrame({"value": values.ravel(), "subject": subjects, "level": levels})
    statistic = AnovaRM(table, "value", "subject", ["level"]).fit().anova_table["F Value"].item()
    eigenvalues = np.linalg.eigvalsh(np.cov(linalg.helmert(9) @ values.T))
    df = eigenvalues.sum() ** 2 / (eigenvalues**2).sum()
    actual = MixedModel(values.ravel(), design, subjects).test_hypothesis(np.eye(9)[1:])
    assert actual == pytest.approx([statistic, df, 5 * df, stats.f.sf(statistic, df, 5 * df)])


def test_missing_cells_match_statsmodels_estimates():
    values, design, subjects, _ = simulate_levels(12, 3)
    mask = np.random.default_rng(1).random(values.size) > 0.25
    arguments = values.ravel()[mask], design[mask], subjects[mask]
    model, expected = MixedModel(*arguments), MixedLM(*arguments).fit()
    assert model.converged and model.coefficients == pytest.approx(expected.fe_params, abs=1e-3)
    assert model.std**2 == pytest.approx(expected.scale + expected.cov_re[0, 0], rel=1e-2)


def test_one_observation_per_subject_matches_two_sample_t_test():
    values, groups = np.random.default_rng(0).normal(size=12), np.arange(12) % 2
    model = MixedModel(values, np.column_stack([np.ones(12), groups]), np.arange(12))
    expected = stats.ttest_ind(values[::2], values[1::2]).pvalue
    assert model.test_hypothesis(np.eye(2)[1:])[-1] == pytest.approx(expected)


@pytest.mark.parametrize(("effect", "expected"), [(1, 0.125), (0, 1)])
def test_identical_effects_give_sign_test_p_value(effect, expected):
    _, design, subjects, levels = simulate_levels(4, 2)
    model = MixedModel(subjects + float(effect) * levels, design, subjects)
    assert model.test_hypothesis(np.eye(2)[1:])[-1] == expected
