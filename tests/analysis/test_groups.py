import numpy as np
import pandas as pd
from scipy import stats

from eegdrive_bids.analysis.groups import compute_paired_tests, sort_labels


def test_sort_labels_uses_paper_order_then_natural_order():
    labels = ["level10", "high", "level2", "low", "high"]
    assert sort_labels(labels) == ["low", "high", "level2", "level10"]


def test_paired_tests_with_missing_values():
    generator = np.random.default_rng(0)
    first, second = (pd.DataFrame(generator.normal(size=(count, 30))) for count in (12, 10))
    first = first.mask(generator.random(first.shape) < 0.1)
    differences = first - second
    expected = 2 * stats.t.sf(abs(differences.mean() / differences.sem()), differences.count() - 1)
    np.testing.assert_allclose(compute_paired_tests(first, second[::-1])["p"], expected)


def test_paired_tests_with_zero_variance_or_one_subject():
    first = pd.DataFrame({"equal": [1, 1], "shifted": [2, 2], "single": [2, np.nan]})
    tests = compute_paired_tests(first, pd.DataFrame(1, first.index, first.columns))
    np.testing.assert_array_equal(tests["p"], [1, 0, np.nan])
