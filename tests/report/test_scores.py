import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.report.scores import (
    count_confusions,
    plot_confusion,
    plot_scores,
    plot_timeline,
    summarize_transfer_gaps,
)
from tests.report.designs import build_results

PROTOCOLS = ("loso", "cross-scenario")


def test_transfer_gap_with_and_without_effect(effect_study, null_study):
    gaps = summarize_transfer_gaps(build_results(effect_study, protocols=PROTOCOLS))
    assert len(gaps) == 8 and set(gaps["model"]) == {"lda"}
    assert (gaps["gap"] > 0).all() and (gaps["p_holm"] < 0.05).sum() >= 6
    null_results = build_results(null_study, protocols=PROTOCOLS)
    assert (summarize_transfer_gaps(null_results)["p_holm"] > 0.05).all()
    assert not null_results.summary["beats_baselines"].any()


def test_transfer_gap_uses_same_test_scenario(small_study):
    results = build_results(small_study, protocols=PROTOCOLS)
    tested = results.summary.query("model == 'lda' and test_scenario == 'active'")
    within, across = (tested.set_index("protocol")["balanced_accuracy"][name] for name in PROTOCOLS)
    gap = summarize_transfer_gaps(results).query("test_scenario == 'active'")["gap"].item()
    assert gap == pytest.approx(within - across)


def test_confusion_matrices_match_scikit_learn(small_study):
    results = build_results(small_study)
    cell = "model == 'lda' and test_scenario == 'active'"
    windows = results.predictions.query(cell)
    pair = windows["y_true"], windows["probability"] > 0.5
    counts = count_confusions(results)
    assert list(counts.query(cell).iloc[0, -4:]) == list(confusion_matrix(*pair).ravel())
    axes = plot_confusion(results, counts).axes[0]
    expected = 100 * confusion_matrix(*pair, normalize="true").ravel()
    assert [text.get_text() for text in axes.texts[:4]] == [
        f"{percentage:.0f}" for percentage in expected
    ]
    assert list(axes.images[0].get_array()[0:4:2, 0:4:2].ravel()) == pytest.approx(expected)


def test_plot_scores_draws_each_subject(small_study):
    results = build_results(small_study)
    dots = plot_scores(results).axes[0].lines[0].get_xdata()
    scores = results.scores.query("test_scenario == 'active'")["balanced_accuracy"]
    assert list(dots) == pytest.approx(list(100 * scores), nan_ok=True)
    with pytest.raises(EegdriveError, match="Choose from: loso"):
        plot_scores(results, "cross-scenario")


def plot_windows(onsets, **options):
    table = pd.DataFrame({"onset": onsets, "duration": 60.0})
    table["probability"] = table["onset"] / 600
    return plot_timeline(table, **{"title": "Fatigue", "synthetic": False} | options)


def test_missing_windows_are_gaps():
    (axes,) = plot_windows([60, 120.002, 300]).axes
    minutes, probabilities = axes.lines[0].get_data()
    np.testing.assert_allclose(minutes, [np.nan, 1, 2, 2, 3, np.nan, 5, 6], atol=1e-4)
    np.testing.assert_allclose(probabilities[-2:], 0.5)
    shaded = [path.get_extents().intervalx for path in axes.collections[0].get_paths()]
    np.testing.assert_allclose(shaded, [(0, 1), (3, 5)], atol=1e-4)
