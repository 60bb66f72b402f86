import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm, logm, sqrtm
from scipy.stats import zscore
from sklearn.covariance import oas
from sklearn.preprocessing import StandardScaler

from eegdrive_bids.evaluation.inputs import number_sessions
from eegdrive_bids.preprocessing.inputs import INPUT_TYPES
from eegdrive_bids.preprocessing.normalization import PRIOR_WINDOWS, prepare_inputs

SESSIONS = np.repeat([0, 1, 2], 8)
TRAINING, TEST = np.arange(16), np.arange(16, 24)


def simulate_values(input_type, seed=0):
    generator = np.random.default_rng(seed)
    signals = generator.normal(size=(24, 2, 4, 50)) * (1 + SESSIONS)[:, None, None, None]
    covariances = signals @ signals.mT / 50
    by_type = {"raw": signals[:, 0].astype("f4"), "covariances": covariances[:, 0]}
    return (by_type | {"log_covariances": covariances}).get(input_type, signals[:, 0, :, :5] ** 2)


def transform_test_windows(input_type, values, adapt):
    inputs = prepare_inputs(input_type, values, adapt, SESSIONS)
    return inputs.transform(TEST, inputs.fit_normalizer(TRAINING))[:]


def test_no_adaptation_matches_standard_scaler():
    values = simulate_values("band_power")
    flat = values.reshape(24, -1)
    expected = StandardScaler().fit(flat[TRAINING]).transform(flat[TEST])
    np.testing.assert_allclose(
        transform_test_windows("band_power", values, "none").reshape(8, -1), expected, 1e-5
    )


def test_session_adaptation_matches_scipy():
    power, covariances, signals = map(simulate_values, ("band_power", "covariances", "raw"))
    np.testing.assert_allclose(
        transform_test_windows("band_power", power, "session"), zscore(power[TEST]), 1e-5
    )

    def compute_whitener(matrices):
        return np.linalg.inv(sqrtm(expm(np.mean([logm(matrix) for matrix in matrices], 0))))

    whitener = compute_whitener(covariances[TEST])
    actual = transform_test_windows("covariances", covariances, "session")
    np.testing.assert_allclose(actual, whitener @ covariances[TEST] @ whitener, atol=1e-9)
    aligned = (
        compute_whitener([oas(window.T.astype(float))[0] for window in signals[TEST]])
        @ signals[TEST]
    )
    np.testing.assert_allclose(
        transform_test_windows("raw", signals, "session"), aligned, atol=1e-4
    )


def test_causal_adaptation_matches_weighted_average():
    values = simulate_values("band_power")
    actual = transform_test_windows("band_power", values, "causal")
    for index in range(8):
        history = np.concatenate([values[TRAINING], values[TEST[:index]]])
        weights = [3 / 16] * 16 + [1] * index
        mean = np.average(history, 0, weights)
        std = np.sqrt(np.average((history - mean) ** 2, 0, weights))
        np.testing.assert_allclose(actual[index], (values[TEST[index]] - mean) / std, 1e-5)


@pytest.mark.parametrize("input_type", INPUT_TYPES)
@pytest.mark.parametrize("adapt", ["none", "causal", "session"])
def test_windows_affected_by_one_changed_window(input_type, adapt):
    values = simulate_values(input_type)
    changed = values.copy()
    changed[20] = 5 * simulate_values(input_type, seed=1)[20]
    is_changed = transform_test_windows(input_type, values, adapt) != transform_test_windows(
        input_type, changed, adapt
    )
    expected = {"none": [4], "causal": [4, 5, 6, 7], "session": list(range(8))}[adapt]
    assert np.flatnonzero(is_changed.reshape(8, -1).any(1)).tolist() == expected


@pytest.mark.parametrize("adapt", ["none", "causal", "session"])
def test_constant_feature_becomes_zero(adapt):
    assert not transform_test_windows("band_power", np.full((24, 2, 5), 0.1, "f4"), adapt).any()


def test_causal_adaptation_separates_drives_of_unknown_order():
    windows = pd.DataFrame(
        {"subject": list("AABB"), "session": "", "task": list("xyxy")}
        | {"session_time": [0, 600, np.nan, np.nan]}
    )
    assert number_sessions(windows, "causal").tolist() == [0, 0, 1, 2]
    assert number_sessions(windows, "session").tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_causal_adaptation_equals_alternating_transform_and_partial_fit(input_type):
    values = simulate_values(input_type)
    normalizer = prepare_inputs(input_type, values, "causal", SESSIONS).create_normalizer()
    normalizer.fit(values[TEST]).fit(values[TRAINING]).weight = PRIOR_WINDOWS
    expected = transform_test_windows(input_type, values, "causal")
    for window, expected_window in zip(values[TEST, None], expected, strict=True):
        np.testing.assert_allclose(normalizer.transform(window)[0], expected_window, atol=1e-5)
        normalizer.partial_fit(window)


@pytest.mark.parametrize("input_type", ["band_power", "log_covariances", "raw"])
def test_class_ratio_equals_a_session_with_that_ratio(input_type):
    values, y = simulate_values(input_type), np.tile([0, 0, 0, 0, 0, 0, 1, 1], 3)
    inputs = prepare_inputs(input_type, values, "session", SESSIONS).assign_labels(np.arange(24), y)
    balanced = values[[*TEST, 22, 23, 22, 23]]
    expected = inputs.create_normalizer().fit(balanced).transform(values[TEST])
    actual = inputs.transform_at_ratio(TEST, inputs.create_normalizer(), 0.5)[:]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("input_type", ["band_power", "raw"])
def test_labels_affect_only_the_training_view_of_their_session(input_type):
    unlabeled = prepare_inputs(input_type, simulate_values(input_type), "session", SESSIONS)
    first, second = (
        unlabeled.assign_labels(np.arange(24), np.r_[TRAINING % 2, test_labels])
        for test_labels in (TEST > 20, np.zeros(8))
    )
    normalizer = unlabeled.create_normalizer()
    for method, indices in ("transform", TEST), ("transform_training", TRAINING):
        np.testing.assert_array_equal(
            *(getattr(x, method)(indices, normalizer)[:] for x in (first, second))
        )
    assert second.get_trainable_mask(np.arange(24)).tolist() == [True] * 16 + [False] * 8
