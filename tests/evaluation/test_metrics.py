import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from eegdrive_bids.evaluation.metrics import compute_binary_metrics, compute_ordinal_metrics

WINDOWS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([0, 0.2, 0.5, 0.7, 1])), min_size=1)


@pytest.mark.filterwarnings("ignore:A single label was found")
@given(WINDOWS)
def test_binary_metrics_match_scikit_learn(windows):
    y_true, probability = map(np.array, zip(*windows, strict=True))
    y_predicted, has_both_classes = probability > 0.5, len(set(y_true)) == 2
    expected = (
        metrics.balanced_accuracy_score(y_true, y_predicted) if has_both_classes else np.nan,
        metrics.roc_auc_score(y_true, probability) if has_both_classes else np.nan,
        metrics.accuracy_score(y_true, y_predicted),
        metrics.f1_score(y_true, y_predicted, average="macro"),
    )
    np.testing.assert_allclose(compute_binary_metrics(y_true, probability), expected)


def test_ordinal_metrics_match_scipy():
    y_true, predicted = np.array([1, 2, 2, 5, 3]), np.array([1.5, 3, 1, 4, 3])
    expected = stats.spearmanr(y_true, predicted).statistic, 0.7
    assert compute_ordinal_metrics(y_true, predicted) == pytest.approx(expected)
    assert compute_ordinal_metrics(y_true, np.full(5, 2.0)) == (0, 1)
    assert np.isnan(compute_ordinal_metrics(np.full(5, 2), predicted)[0])
