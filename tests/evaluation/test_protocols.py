import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from eegdrive_bids.core.scales import get_standard_scales
from eegdrive_bids.evaluation.fitting import fit_estimators
from eegdrive_bids.evaluation.metrics import BINARY
from eegdrive_bids.evaluation.protocols import CROSS_SESSION_PROTOCOLS, PROTOCOLS
from eegdrive_bids.evaluation.tasks import PredictionTask
from eegdrive_bids.models.adapters import EstimatorAdapter
from eegdrive_bids.preprocessing.normalization import ADAPTATIONS, prepare_inputs

WINDOW = st.tuples(
    st.sampled_from("ABCDE"), st.sampled_from(["x", "y", "z"]), st.sampled_from([1, 4, np.nan])
)
DESIGNS = st.lists(WINDOW, min_size=1, max_size=40).map(
    lambda rows: pd.DataFrame(rows, columns=["subject", "scenario", "fatigue"])
)


def create_task(windows, max_shots=0):
    return PredictionTask("fatigue", get_standard_scales()["fatigue"], BINARY, windows, max_shots)


def describe_fold(windows, fold):
    """Return the training scenario, test scenario and test subject, each of which is unique."""
    train, test = windows.iloc[fold.train_indices], windows.iloc[fold.test_indices]
    columns = train["scenario"], test["scenario"], test["subject"]
    return tuple(column.drop_duplicates().item() for column in columns)


@given(DESIGNS, st.sampled_from(list(CROSS_SESSION_PROTOCOLS)))
def test_folds_never_train_on_a_predicted_window(windows, protocol):
    task = create_task(windows)
    windows = task.windows
    for fold, _ in task.get_folds(protocol):
        source, scenario, subject = describe_fold(windows, fold)
        is_test = (windows["subject"] == subject) & (windows["scenario"] == scenario)
        np.testing.assert_array_equal(fold.test_indices, np.flatnonzero(is_test))
        assert set(fold.test_indices) <= set(task.get_predict_indices(fold))
        assert set(fold.fit_indices).isdisjoint(task.get_predict_indices(fold))
        assert (source == scenario) == (protocol == "loso")
        held_out = set() if protocol == "cross-scenario-shared" else {subject}
        expected = set(windows["subject"][windows["scenario"] == source]) - held_out
        assert set(windows["subject"].iloc[fold.train_indices]) == expected


@given(DESIGNS)
def test_each_subject_with_a_training_set_is_tested_once(windows):
    subjects = windows.groupby("scenario")["subject"].agg(set)
    expected = sorted(
        (source, scenario, subject)
        for source in subjects.index
        for scenario in subjects.index
        for subject in subjects[scenario]
        if subjects[source] - {subject}
    )
    folds = [*PROTOCOLS["loso"](windows), *PROTOCOLS["cross-scenario"](windows)]
    assert sorted(describe_fold(windows, fold) for fold in folds) == expected


@given(DESIGNS)
def test_cross_scenario_adds_only_fits_on_a_whole_scenario(windows):
    loso, cross, shared = (
        {digest for _, digest in create_task(windows).get_folds(name)}
        for name in ("loso", "cross-scenario", "cross-scenario-shared")
    )
    assert cross - loso <= shared
    assert len(shared) <= windows["scenario"].nunique()


class Recorder:
    def fit(self, X, y, groups):
        self.arguments = X, y, groups


@given(DESIGNS, st.sampled_from(["loso", "cross-scenario"]), st.sampled_from(ADAPTATIONS))
def test_training_and_normalizer_are_independent_of_the_test_subject(windows, protocol, adapt):
    values = np.random.default_rng(0).normal(size=(len(windows), 2, 3))
    sessions = windows.groupby(["subject", "scenario"]).ngroup().to_numpy()

    def record_fit(table, data, fold):
        inputs = prepare_inputs("band_power", data, adapt, sessions)
        request = create_task(table).build_request(fold, 0)
        adapter = EstimatorAdapter(Recorder, use_groups=True)
        ((fitted, normalizer),) = fit_estimators(adapter, inputs, [request])
        return fitted.estimator_.arguments, fitted.random_state, normalizer.reference

    task = create_task(windows)
    for fold, _ in task.get_folds(protocol)[:3]:
        is_test = (windows["subject"] == describe_fold(task.windows, fold)[2]).to_numpy()
        ratings = np.where(is_test, 5 - windows["fatigue"], windows["fatigue"])
        changed = windows.assign(fatigue=ratings), values + 9 * is_test[:, None, None]
        np.testing.assert_equal(record_fit(*changed, fold), record_fit(windows, values, fold))


INTERVAL = st.tuples(st.sampled_from("AB"), st.sampled_from([1, 4, 4, np.nan]), st.integers(1, 3))
RATED_DESIGNS = st.lists(INTERVAL, min_size=15, max_size=40).map(
    lambda rows: pd.DataFrame(
        [(subject, "", rating, k) for k, (subject, rating, n) in enumerate(rows) for _ in range(n)],
        columns=["subject", "scenario", "fatigue", "interval"],
    )
)


@given(RATED_DESIGNS, st.sampled_from(["within-subject", "few-shot-0", "few-shot-1", "few-shot-2"]))
def test_no_interval_is_on_both_sides_of_a_split(windows, protocol):
    task = create_task(windows, max_shots=2)
    for fold, _ in task.get_folds(protocol):
        request = task.build_request(fold, 0)
        train, test = (
            windows["interval"][k] for k in (request.train_indices, request.predict_indices)
        )
        assert set(train).isdisjoint(test)


@given(RATED_DESIGNS)
def test_within_subject_tests_each_window_once_in_time_order(windows):
    task = create_task(windows)
    windows, folds = task.windows, [fold for fold, _ in task.get_folds("within-subject")]
    has_folds = windows.groupby("subject")["interval"].transform("nunique") >= 5
    expected = windows[has_folds].sort_values("subject", kind="stable").index
    assert [k for fold in folds for k in windows.index[fold.test_indices]] == list(expected)
    for fold in folds:
        assert windows["subject"].iloc[[*fold.fit_indices, *fold.test_indices]].nunique() == 1


@given(RATED_DESIGNS)
def test_few_shot_trains_on_the_first_intervals_and_tests_on_the_same_others(windows):
    task = create_task(windows, max_shots=2)
    windows = task.windows
    for folds in zip(*(task.get_folds(f"few-shot-{k}") for k in range(3)), strict=True):
        for shots, (fold, _) in enumerate(folds):
            (subject,) = set(windows["subject"].iloc[fold.test_indices])
            intervals = windows[windows["subject"] == subject].drop_duplicates("interval")
            by_class, fitted = (
                intervals.groupby("fatigue")["interval"],
                windows.iloc[fold.fit_indices],
            )
            assert set(fitted["interval"][fitted["subject"] == subject]) == set(
                by_class.head(shots)
            )
            assert set(windows["interval"].iloc[fold.test_indices]) == set(by_class.tail(-2))
