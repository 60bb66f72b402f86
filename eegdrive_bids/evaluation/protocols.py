"""Protocols: splitters from window metadata to folds.

``windows`` is a table with the columns ``subject``, ``scenario`` and ``interval``, in time order
within each subject and scenario. Indices are its positions.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pandas as pd

NO_INDICES = np.empty(0, np.intp)
#: The protocol that a run expands to ``few-shot-K`` for each number of shots ``K``.
FEW_SHOT = "few-shot"
#: The protocol of a run with training datasets, and the column that marks their windows.
TRAIN_ON, IS_TRAINING = "train-on", "is training"
_WITHIN_SUBJECT_FOLD_COUNT = 5
#: The total weight of the calibration windows, relative to that of the other subjects' windows.
_CALIBRATION_WEIGHT = 0.25


class Fold(NamedTuple):
    """The windows to train on, and the test subject's to calibrate and test.

    Calibration windows are repeated, which weights them for any model.
    """

    train_indices: np.ndarray
    calibration_indices: np.ndarray
    test_indices: np.ndarray

    @property
    def fit_indices(self) -> np.ndarray:
        """The windows whose labels the model gets."""
        return np.concatenate([self.train_indices, self.calibration_indices])


def split_loso(windows: pd.DataFrame) -> Iterator[Fold]:
    """Leave one subject out within each scenario."""
    pairs = [(scenario, scenario) for scenario in _list_scenarios(windows)]
    return _split_subjects(windows, pairs, hold_out=True)


def split_cross_scenario(windows: pd.DataFrame) -> Iterator[Fold]:
    """Train on one scenario without the test subject, and test in another."""
    return _split_subjects(windows, permutations(_list_scenarios(windows), 2), hold_out=True)


def split_cross_scenario_shared(windows: pd.DataFrame) -> Iterator[Fold]:
    """Train on every subject of one scenario, and test in another."""
    return _split_subjects(windows, permutations(_list_scenarios(windows), 2), hold_out=False)


def split_train_on(windows: pd.DataFrame) -> Iterator[Fold]:
    """Train on the training datasets, and test each subject and scenario of the test dataset."""
    if len(train := np.flatnonzero(windows.get(IS_TRAINING, []))):
        for positions in windows.groupby(["scenario", "subject"]).indices.values():
            if not windows[IS_TRAINING].iloc[positions[0]]:
                yield Fold(train, NO_INDICES, np.asarray(positions))


def split_within_subject(windows: pd.DataFrame) -> Iterator[Fold]:
    """Hold out each block of consecutive intervals, within each subject and scenario."""
    for positions in windows.groupby(["scenario", "subject"]).indices.values():
        indices = np.asarray(positions)
        numbers, intervals = pd.factorize(windows["interval"].iloc[indices])
        if len(intervals) >= _WITHIN_SUBJECT_FOLD_COUNT:
            blocks = numbers * _WITHIN_SUBJECT_FOLD_COUNT // len(intervals)
            for block in np.unique(blocks):
                yield Fold(indices[blocks != block], NO_INDICES, indices[blocks == block])


def split_few_shot(
    windows: pd.DataFrame, classes: np.ndarray, shots: int, max_shots: int
) -> Iterator[Fold]:
    """Add the test subject's first ``shots`` intervals of each class to each ``loso`` fold.

    The intervals after the first ``max_shots`` of each class are tested, if both classes have any.
    """
    for train, _, own in split_loso(windows):
        ranks = windows["interval"].iloc[own].groupby(classes[own]).rank("dense").to_numpy()
        calibration, test = own[ranks <= shots], own[ranks > max_shots]
        if len(np.unique(classes[test])) == 2:
            repeat_count = np.ceil(_CALIBRATION_WEIGHT * len(train) / max(1, len(calibration)))
            yield Fold(train, np.tile(calibration, int(repeat_count)), test)


def get_shot_count(protocol: str) -> int | None:
    """Return the ``K`` of ``few-shot-K``, or None for another protocol."""
    name, _, count = protocol.rpartition("-")
    return int(count) if name == FEW_SHOT else None


#: The protocols that train on no window of the test session.
CROSS_SESSION_PROTOCOLS: dict[str, Callable[[pd.DataFrame], Iterator[Fold]]] = {
    "loso": split_loso,
    "cross-scenario": split_cross_scenario,
    "cross-scenario-shared": split_cross_scenario_shared,
    TRAIN_ON: split_train_on,
}
PROTOCOLS = CROSS_SESSION_PROTOCOLS | {"within-subject": split_within_subject}


def describe_requirement(protocol: str) -> str:
    """Return what a dataset needs for ``protocol`` to have a fold."""
    if protocol == TRAIN_ON:
        return "a training dataset (--train-on) with labels"
    if protocol in CROSS_SESSION_PROTOCOLS:
        scenarios = "in one scenario" if protocol == "loso" else "and two scenarios"
        return f"at least two subjects {scenarios}, with labels"
    requirement = (
        "a binary target, two subjects, and more rated intervals of each class than --shots"
    )
    if protocol == "within-subject":
        requirement = f"at least {_WITHIN_SUBJECT_FOLD_COUNT} rated intervals"
    return f"{requirement} in a subject's scenario, and conditions that are not in a fixed order"


def _list_scenarios(windows: pd.DataFrame) -> list[str]:
    return sorted(windows["scenario"].unique())


def _split_subjects(
    windows: pd.DataFrame, scenario_pairs: Iterable[tuple[str, str]], hold_out: bool
) -> Iterator[Fold]:
    """Yield a fold per pair of scenarios and test subject, unless its training set is empty."""
    subjects = pd.factorize(windows["subject"], sort=True)[0]
    for pair in scenario_pairs:
        train, test = (np.flatnonzero(windows["scenario"] == scenario) for scenario in pair)
        for subject in np.unique(subjects[test]):
            train_indices = train[subjects[train] != subject] if hold_out else train
            if len(train_indices):
                yield Fold(train_indices, NO_INDICES, test[subjects[test] == subject])
