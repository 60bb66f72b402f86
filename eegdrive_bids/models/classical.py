"""The built-in models that need no network, as scikit-learn estimators."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from scipy.linalg import cholesky, inv, solve
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline

from eegdrive_bids.preprocessing.covariance import (
    compute_riemannian_whitener,
    map_eigenvalues,
    vectorize_symmetric,
)
from eegdrive_bids.preprocessing.descriptors import CHANNEL_DESCRIPTOR_COUNT


def build_logistic(C: float = 0.1) -> LogisticRegression:
    """Return class-balanced logistic regression with the inverse penalty ``C``."""
    return LogisticRegression(alpha=1 / C, class_weight="balanced", max_iter=1000)


def build_baseline(C: float = 1.0) -> LogisticRegression:
    """Return the classifier of the baselines that have a predictor variable."""
    return build_logistic(C)


def build_median() -> DummyRegressor:
    """Return the regressor that predicts the training median."""
    return DummyRegressor(strategy="median")


def build_riemann(C: float = 1.0) -> Pipeline:
    """Return logistic regression in the tangent space, with the inverse penalty ``C``."""
    return make_pipeline(TangentSpace(), LogisticRegression(alpha=1 / C, max_iter=1000))


class MajorityClassifier(ClassifierMixin, BaseEstimator):
    """Predicts the most frequent training class."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        """Find the most frequent class."""
        self.classes_, counts = np.unique(y, return_counts=True)
        self.majority_class_ = self.classes_[counts.argmax()]
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return that class for every row."""
        return np.full(len(X), self.majority_class_)


class TangentSpace(TransformerMixin, BaseEstimator):
    """Maps covariances (n, channels, channels) to vectors, at their Riemannian mean."""

    def fit(self, X: np.ndarray, y: object = None) -> Self:
        """Find the mean."""
        self.whitener_ = compute_riemannian_whitener(X)
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return shape (n, channels * (channels + 1) / 2)."""
        return vectorize_symmetric(map_eigenvalues(np.log, self.whitener_ @ X @ self.whitener_))


class _RidgeEnsemble(ClassifierMixin, BaseEstimator):
    """A weighted sum of ridge discriminants, calibrated on held-out training subjects.

    A subclass defines the views, which are the discriminants' features, and their weights.
    """

    shrinkage: float
    folds: int

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> Self:
        """Train on classes ``y`` (n,), which are ordered, from the subjects ``groups`` (n,)."""
        self.classes_, classes = np.unique(y, return_inverse=True)
        self.levels_ = np.linspace(-1, 1, len(self.classes_))
        targets, subjects = self.levels_[classes], np.unique(groups, return_inverse=True)[1]
        counts = self._count_peers(classes, subjects)
        if subjects.max() < 2:  # Too few subjects for grouped folds.
            subjects = np.arange(len(y)) % self.folds
        self._fit_views(X)
        # Shrinkage keeps the systems well conditioned, so float32 is sufficient.
        views = [np.ascontiguousarray(view, np.float32) for view in self._compute_views(X)]
        fold_indices, held_out = subjects % self.folds, np.empty((len(y), len(views)))
        for fold in np.unique(fold_indices):
            is_test = fold_indices == fold
            fitted = self._fit_discriminants(views, targets, counts, ~is_test)
            for index, (view, coefficients) in enumerate(zip(views, fitted, strict=True)):
                held_out[is_test, index] = _predict_ridge(view[is_test], coefficients)
        self.coefficients_ = self._fit_discriminants(views, targets, counts, slice(None))

        weights = _compute_class_weights(targets, counts)
        scales = np.sqrt(weights @ held_out**2) + 1e-12
        margins = np.tanh(2 * held_out / scales) * (weights * targets)[:, None]
        self.view_weights_ = self._weight_views(margins, subjects) / scales
        # The held-out scores calibrate the output: one Gaussian per class, of equal variance.
        scores = held_out @ self.view_weights_
        self.slope_ = max(weights @ (scores * targets) / (weights @ targets**2), 0.01)
        self.variance_ = weights @ (scores - self.slope_ * targets) ** 2 + 0.01
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return the probability of each class if all were equally common, shape (n, classes)."""
        # In float32, rounding would depend on the other windows of the batch.
        views = self._compute_views(np.asarray(X, np.float64))
        view_scores = map(_predict_ridge, views, self.coefficients_, strict=True)
        scores = self.view_weights_ @ np.stack(list(view_scores))
        distances = (scores[:, None] - self.slope_ * self.levels_) ** 2
        return softmax(-distances / (2 * self.variance_), axis=1)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the most probable class, shape (n,)."""
        return self.classes_[self.predict_proba(X).argmax(1)]

    def _fit_discriminants(
        self, views: list[np.ndarray], targets: np.ndarray, counts: np.ndarray, rows: Any
    ) -> list[np.ndarray]:
        weights = _compute_class_weights(targets[rows], counts[rows])
        return [
            _fit_ridge(view[rows], targets[rows], weights, shrinkage)
            for view, shrinkage in zip(views, self._get_shrinkages(), strict=True)
        ]

    @abstractmethod
    def _fit_views(self, X: np.ndarray) -> None:
        """Set the attributes that `_compute_views` needs."""

    @abstractmethod
    def _compute_views(self, X: np.ndarray) -> list[np.ndarray]:
        """Return each discriminant's features, shape (n, features)."""

    @abstractmethod
    def _get_shrinkages(self) -> list[float]:
        """Return each discriminant's penalty."""

    @abstractmethod
    def _count_peers(self, classes: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        """Return the number of windows with which each window shares one unit of weight."""

    @abstractmethod
    def _weight_views(self, margins: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        """Return the discriminants' weights, given their held-out ``margins`` (n, views)."""


class KernelEnsemble(_RidgeEnsemble):
    """Linear and RBF ridge discriminants on channel and on pair descriptors, weighted equally.

    The input is z-scored `compute_descriptors`, (n, channels, descriptors). Within a class, every
    subject has the same weight. The Nyström method keeps the cost linear in ``n``.

    Parameters
    ----------
    shrinkage
        The linear models' penalty, as a fraction of a view's total variance. The RBF models have
        a sixth of it.
    folds
        The number of inner folds, which serve only for scaling and calibration.
    landmarks
        The maximum number of training windows on which the kernels are evaluated.
    """

    def __init__(self, shrinkage: float = 0.01, folds: int = 4, landmarks: int = 800) -> None:
        self.shrinkage = shrinkage
        self.folds = folds
        self.landmarks = landmarks

    def _fit_views(self, X: np.ndarray) -> None:
        rows = np.random.default_rng(0).permutation(len(X))[: self.landmarks]
        self.landmarks_ = _split_descriptors(X[rows])
        self.whiteners_ = []
        for kernel in self._compute_kernels(X[rows]):
            loaded = kernel + 1e-4 * np.eye(len(rows))
            self.whiteners_.append(inv(cholesky(loaded), assume_a="upper triangular").astype("f4"))

    def _compute_views(self, X: np.ndarray) -> list[np.ndarray]:
        return list(map(np.matmul, self._compute_kernels(X), self.whiteners_, strict=True))

    def _compute_kernels(self, X: np.ndarray) -> Iterator[np.ndarray]:
        for features, landmarks in zip(_split_descriptors(X), self.landmarks_, strict=True):
            norms = np.vecdot(landmarks, landmarks)
            variance = norms.mean() + 1e-12
            yield (linear := features @ landmarks.T / variance)
            yield np.exp(linear - (np.vecdot(features, features)[:, None] + norms) / (2 * variance))

    def _get_shrinkages(self) -> list[float]:
        return [self.shrinkage, self.shrinkage / 6] * 2

    def _count_peers(self, classes: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        cells = subjects * len(self.classes_) + classes
        return np.bincount(cells)[cells]

    def _weight_views(self, margins: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        return np.full(margins.shape[1], 1 / margins.shape[1])


class ViewEnsemble(_RidgeEnsemble):
    """Ridge discriminants on several views of band covariances, weighted by how well they transfer.

    The input is the matrix logarithm of each band's covariance, (n, bands, channels, channels).
    The views are the whole matrices, their diagonals (log power), and each band's distance from
    the training mean. Cross-validation over the training subjects weights them: a view that is one
    standard error worse than the best has 1/e of its weight.

    Parameters
    ----------
    shrinkage
        The ridge penalty, as a fraction of a view's total variance.
    folds
        The number of inner folds.
    """

    def __init__(self, shrinkage: float = 0.03, folds: int = 6) -> None:
        self.shrinkage = shrinkage
        self.folds = folds

    def _fit_views(self, X: np.ndarray) -> None:
        vectors = vectorize_symmetric(X)
        # Bundles store the fitted attributes by name.
        self.centre_, self.spread_ = vectors.mean(0), vectors.std(0) + 1e-6

    def _compute_views(self, X: np.ndarray) -> list[np.ndarray]:
        vectors = vectorize_symmetric(X)
        log_power = np.diagonal(X, axis1=2, axis2=3).reshape(len(X), -1)
        distances = np.log(np.square((vectors - self.centre_) / self.spread_).mean(2) + 1e-6)
        return [vectors.reshape(len(X), -1), log_power, distances]

    def _get_shrinkages(self) -> list[float]:
        return [self.shrinkage] * 3

    def _count_peers(self, classes: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        return np.ones(len(classes))

    def _weight_views(self, margins: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        subject_margins = np.stack([np.bincount(subjects, margin) for margin in margins.T])
        error = subject_margins.std(1, ddof=1).mean() / np.sqrt(subject_margins.shape[1]) + 1e-12
        return softmax(subject_margins.mean(1) / error)


def _split_descriptors(X: np.ndarray) -> list[np.ndarray]:
    """Return the channel and the pair descriptors, flattened, with z-scores clipped at 3."""
    parts = np.split(X, [CHANNEL_DESCRIPTOR_COUNT], axis=2)
    return [np.clip(part, -3, 3).reshape(len(X), -1) for part in parts]


def _compute_class_weights(targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1, equally per class, and within it as ``1 / counts``."""
    levels, classes = np.unique(targets, return_inverse=True)
    return 1 / (len(levels) * counts * np.bincount(classes, 1 / counts)[classes])


def _fit_ridge(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray, shrinkage: float
) -> np.ndarray:
    """Fit ridge regression with class-balanced ``weights``; the intercept comes last.

    The features keep their scale: they have the same unit, and scaling each would amplify noise.
    """
    weights = weights.astype(features.dtype)
    mean = weights @ features
    rows = features - mean
    rows *= np.sqrt(weights)[:, None]
    weighted_targets = (targets * np.sqrt(weights)).astype(features.dtype)
    use_dual = len(rows) < rows.shape[1]
    gram = rows @ rows.T if use_dual else rows.T @ rows
    gram[np.diag_indices_from(gram)] += shrinkage * np.trace(gram) + 1e-12
    solution = solve(
        gram, weighted_targets if use_dual else rows.T @ weighted_targets, assume_a="pos"
    )
    slopes = rows.T @ solution if use_dual else solution
    return np.append(slopes, -mean @ slopes)


def _predict_ridge(features: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return features @ coefficients[:-1] + coefficients[-1]
