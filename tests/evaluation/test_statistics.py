import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

from benchmarks.results.false_alarms import count_false_alarms
from eegdrive_bids.evaluation.metrics import BINARY, CELL_COLUMNS, score_subjects
from eegdrive_bids.evaluation.statistics import (
    adjust_p_values_holm,
    assess_added_value,
    compare_models,
    compute_mean_interval,
    compute_one_sided_p,
    summarize_scores,
)


def test_interval_and_p_value_match_corrected_t_test():
    values = np.random.default_rng(0).normal(0.05, 0.1, 20)
    uncorrected = stats.ttest_1samp(values, 0)
    correction = np.sqrt(1 + 20 / 19)
    mean, low, high = compute_mean_interval(values)
    assert high - low == pytest.approx(np.ptp(uncorrected.confidence_interval()) * correction)
    assert mean == pytest.approx((low + high) / 2)
    assert compute_one_sided_p(values) == pytest.approx(
        stats.t.sf(uncorrected.statistic / correction, 19)
    )


def test_p_value_with_zero_variance():
    assert compute_one_sided_p(np.full(3, 0.5)) == 1 / 8


def test_holm_adjustment():
    actual = adjust_p_values_holm(pd.Series([0.04, 0.01, np.nan, 0.03, 0.005]))
    np.testing.assert_allclose(actual, [0.06, 0.03, np.nan, 0.06, 0.02])


def test_verdict_requires_beating_every_baseline():
    generator = np.random.default_rng(0)
    means = {"good": 0.85, "time-like": 0.7, "majority": 0.5, "time-on-task": 0.7}
    rows = [
        (model, "fatigue", "loso", "", "", "none", subject, 9, *[score] * 4)
        for model, mean in means.items()
        for subject, score in enumerate([*generator.normal(mean, 0.03, 15), np.nan])
    ]
    names = ["subject", "n_windows", "balanced_accuracy", "auc", "accuracy", "f1_macro"]
    scores = pd.DataFrame(rows, columns=[*CELL_COLUMNS, *names])
    comparisons = compare_models(scores, BINARY)
    summary = summarize_scores(scores, comparisons, BINARY)
    assert summary["beats_baselines"].tolist() == [True, False, False, False]
    assert (summary["n_one_class"] == 1).all()
    pairs = comparisons.set_index(["model", "other"])["p_holm"]
    assert len(pairs) == 5
    assert max(pairs["time-like", "majority"], pairs["good", "time-like"]) < 0.001


def test_false_alarm_rate_and_power():
    assert count_false_alarms(range(40), subject_count=10, target="valence")["every baseline"] <= 2
    assert (
        count_false_alarms(range(2), subject_count=20, target="valence", null=False)[
            "every baseline"
        ]
        == 2
    )


def test_three_questions_have_separate_answers():
    generator = np.random.default_rng(0)
    y_true = np.tile([0, 1], 20 * 100)
    level, brain, noise = generator.normal(size=(3, len(y_true)))
    level, brain = level + 2 * y_true - 1, brain + 2 * y_true - 1
    logits = {"redundant": level, "independent": brain, "null": noise}
    logits |= {
        "complexity": level,
        "artifacts": noise[::-1] / 2,
        "majority": np.full(len(level), -9),
    }
    cell = dict(zip(CELL_COLUMNS[1:], ["load", "loso", "", "", "none"], strict=True))
    windows = pd.DataFrame(cell | {"subject": np.arange(4000) // 200, "seed": 0, "y_true": y_true})
    predictions = pd.concat(
        windows.assign(model=k, probability=expit(v)) for k, v in logits.items()
    )
    scores = score_subjects(predictions, BINARY)
    summary = summarize_scores(scores, compare_models(scores, BINARY), BINARY)
    summary = assess_added_value(summary, predictions, BINARY).set_index("model")
    assert summary["above_chance"].tolist() == [True, True, False, False, False, False]
    assert not summary["beats_baselines"].any()
    assert summary.index[summary["adds_to_baselines"]].tolist() == ["independent"]
    combined = expit([brain, level, logits["artifacts"]]).mean(0) > 0.5
    expected = np.mean(combined == y_true) - np.mean((level > 0) == y_true)
    assert summary.loc["independent", "added_value"] == pytest.approx(expected)


def test_model_at_chance_does_not_beat_baselines_below_chance():
    rows = [
        (model, "fatigue", "within-subject", "", "", "none", subject, 9, *[mean + noise] * 4)
        for model, mean in {"null": 0.5, "majority": 0.3}.items()
        for subject, noise in enumerate(np.linspace(-0.05, 0.05, 20))
    ]
    scores = pd.DataFrame(rows, columns=[*CELL_COLUMNS, "subject", "n_windows", *BINARY.metrics])
    comparisons = compare_models(scores, BINARY)
    assert comparisons["p"].item() < 0.001
    assert not summarize_scores(scores, comparisons, BINARY)["beats_baselines"].any()
