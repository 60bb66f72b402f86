"""Scenarios and complexities as groups: their order, and the paired test between two of them."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import ttest_rel

from eegdrive_bids.core.errors import EegdriveError

_PAPER_ORDER = ("active", "autonomous", "low", "medium", "high")
#: A smaller mean difference is rounding error.
_MIN_DIFFERENCE = 1e-12
#: A level of a factor needs this many subjects to be modeled.
MIN_SUBJECTS = 2


class NotApplicableError(EegdriveError):
    """The study or the results lack the data that a figure or table requires."""


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Sort the distinct labels: those of the paper in its order, then others in natural order."""
    distinct = set(labels)
    return [label for label in _PAPER_ORDER if label in distinct] + sorted(
        distinct.difference(_PAPER_ORDER),
        key=lambda label: (re.sub(r"\d+", lambda digits: digits[0].zfill(6), label), label),
    )


def list_levels(table: pd.DataFrame, factor: str) -> list[str]:
    """Return the named levels of ``factor`` that have enough subjects, the reference first.

    The reference is the lowest complexity, or the last scenario: "active minus autonomous".
    """
    counts = table.groupby(factor)["subject"].nunique().drop("", errors="ignore")
    return sort_labels(counts.index[counts >= MIN_SUBJECTS])[:: -1 if factor == "scenario" else 1]


def compute_min_p_value(subject_count: Any) -> Any:
    """Return the two-sided p-value of a sign test in which all subjects agree."""
    return 0.5 ** (subject_count - 1.0)


def compute_paired_tests(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Run a two-sided paired t-test on each column of two tables, shape (subjects, tests).

    Returns
    -------
    DataFrame
        A row per column: the ``n_subjects`` with both values, the mean ``difference`` (first minus
        second), and ``p``, which is NaN for fewer than two subjects.
    """
    first, second = first.align(second)
    differences = first - second
    tests = pd.DataFrame({"n_subjects": differences.count(), "difference": differences.mean()})
    p_values = np.full(len(tests), np.nan)
    # One call per set of subjects, because nan_policy="omit" tests one column at a time.
    masks, mask_indices = np.unique(differences.notna().T, axis=0, return_inverse=True)
    for index in np.flatnonzero(masks.sum(axis=1) > 1):
        columns = mask_indices == index
        samples = (table.to_numpy()[masks[index]][:, columns] for table in (first, second))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # zero variance
            p_values[columns] = ttest_rel(*samples).pvalue
    p_values[(tests["n_subjects"] > 1) & (tests["difference"].abs() < _MIN_DIFFERENCE)] = 1
    return tests.assign(p=p_values)
