import numpy as np
import pytest
from pyriemann.tangentspace import TangentSpace as ReferenceTangentSpace
from scipy.linalg import expm
from sklearn.covariance import empirical_covariance, oas
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel

from eegdrive_bids.models.classical import (
    KernelEnsemble,
    TangentSpace,
    ViewEnsemble,
    _fit_ridge,
    _predict_ridge,
)
from eegdrive_bids.preprocessing.covariance import apply_oas_shrinkage, map_eigenvalues
from eegdrive_bids.preprocessing.descriptors import CHANNEL_DESCRIPTOR_COUNT


def simulate_covariances(count, channels=6, samples=40, seed=0):
    generator = np.random.default_rng(seed)
    signals = generator.normal(size=(count, samples, channels))
    signals *= np.exp(generator.normal(size=(count, 1, channels)))
    return signals, np.stack([empirical_covariance(window) for window in signals])


@pytest.mark.parametrize("samples", [4, 40, 4000])
def test_shrinkage_matches_scikit_learn(samples):
    signals, empirical = simulate_covariances(5, samples=samples)
    np.testing.assert_allclose(
        apply_oas_shrinkage(empirical, samples), [oas(window)[0] for window in signals]
    )


def test_matrix_logarithm_inverts_scipy_expm():
    matrices = simulate_covariances(3)[1]
    np.testing.assert_allclose(expm(map_eigenvalues(np.log, matrices)), matrices, atol=1e-9)


def test_tangent_space_matches_pyriemann():
    training, test = simulate_covariances(60)[1], simulate_covariances(9, seed=1)[1]
    expected = ReferenceTangentSpace().fit(training).transform(test)
    np.testing.assert_allclose(TangentSpace().fit(training).transform(test), expected, atol=1e-4)


@pytest.mark.parametrize("row_count", [12, 80])
def test_ridge_matches_scikit_learn(row_count):
    features = np.random.default_rng(0).normal(3, 2, (row_count, 20))
    targets = np.where(np.arange(row_count) % 4 == 0, 1.0, -1.0)
    weights = np.where(targets > 0, 2, 2 / 3) / row_count
    variance = np.trace(np.cov(features.T, aweights=weights, bias=True))
    expected = Ridge(0.03 * variance).fit(features, targets, weights).predict(features)
    np.testing.assert_allclose(
        _predict_ridge(features, _fit_ridge(features, targets, weights, 0.03)), expected
    )


@pytest.mark.parametrize("subject_count", [1, 2, 8])
def test_ensemble_weights_the_informative_view(subject_count):
    generator = np.random.default_rng(0)
    labels = (generator.random(480) < 0.25).astype(int)
    matrices = generator.normal(size=(480, 3, 4, 4))
    matrices[:, 1, 0, 3] += 5 * labels
    matrices += matrices.mT
    model = ViewEnsemble().fit(matrices[:320], labels[:320], np.arange(320) % subject_count)
    assert model.view_weights_.argmax() == 0
    assert np.mean(model.predict(matrices[320:]) == labels[320:]) > 0.9


def simulate_descriptors(count, seed=0):
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    X = generator.normal(size=(count, 2, CHANNEL_DESCRIPTOR_COUNT + 4)).astype(np.float32)
    X[:, 0, [0, -1]] += 1.5 * labels[:, None] - 0.75
    return X, labels, np.arange(count) // 2 % 8


def test_kernel_views_reproduce_scikit_learn_kernels():
    X, labels, subjects = simulate_descriptors(64)
    views = KernelEnsemble().fit(X, labels, subjects)._compute_views(X)
    features = np.clip(X[..., :CHANNEL_DESCRIPTOR_COUNT], -3, 3).reshape(64, -1)
    variance = np.square(features).sum(1).mean()
    kernels = linear_kernel(features) / variance, rbf_kernel(features, gamma=0.5 / variance)
    for view, expected in zip(views[:2], kernels, strict=True):
        np.testing.assert_allclose(view @ view.T, expected, atol=1e-3)


def test_kernel_ensemble_is_calibrated_on_new_windows():
    model = KernelEnsemble(landmarks=150).fit(*simulate_descriptors(800))
    X, labels, _ = simulate_descriptors(4000, seed=1)
    probabilities = model.predict_proba(X)[:, 1]
    accuracy = np.mean((probabilities > 0.5) == labels)
    assert accuracy > 0.8
    assert np.maximum(probabilities, 1 - probabilities).mean() == pytest.approx(accuracy, abs=0.03)
