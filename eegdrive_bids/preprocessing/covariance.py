"""Covariance estimation and Riemannian geometry. Matrices have shape (..., channels, channels).

The tests compare these functions with pyRiemann's. That package imports torch, which takes longer
in each worker than the whole benchmark of a small study.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.preprocessing.spectra import Floats

_MEAN_TOLERANCE = 1e-4
_MEAN_ITERATIONS = 50


def map_eigenvalues(
    function: Callable[[np.ndarray], np.ndarray], matrices: np.ndarray
) -> np.ndarray:
    """Apply a scalar function to symmetric matrices: ``np.log`` gives the matrix logarithm."""
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * function(values)[..., None, :]) @ vectors.mT


def apply_oas_shrinkage(covariances: np.ndarray, samples: float | np.ndarray) -> np.ndarray:
    """Apply oracle approximating shrinkage (OAS) to empirical covariances, as scikit-learn does."""
    channels = covariances.shape[-1]
    variance = np.trace(covariances, axis1=-2, axis2=-1) / channels
    square = np.square(covariances).mean((-2, -1))
    numerator = square + variance**2
    shrinkage = numerator / np.maximum((samples + 1) * (square - variance**2 / channels), numerator)
    identity = (shrinkage * variance)[..., None, None] * np.eye(channels)
    return (1 - shrinkage)[..., None, None] * covariances + identity


def compute_whitener(logarithm: np.ndarray) -> np.ndarray:
    """Return the inverse square root of the matrices that have this logarithm."""
    return map_eigenvalues(lambda values: np.exp(-values / 2), logarithm)


def compute_riemannian_whitener(covariances: np.ndarray) -> np.ndarray:
    """Return the inverse square root of the affine-invariant mean over the first axis."""
    whitener = map_eigenvalues(lambda values: values**-0.5, covariances.mean(0))
    step, previous_norm = 1.0, np.inf
    for _ in range(_MEAN_ITERATIONS):
        gradient = map_eigenvalues(np.log, whitener @ covariances @ whitener.mT).mean(0)
        gradient_norm = np.linalg.norm(gradient, axis=(-2, -1)).max()
        step, previous_norm = step if gradient_norm < previous_norm else step / 2, gradient_norm
        whitener = compute_whitener(step * gradient) @ whitener
        if gradient_norm < _MEAN_TOLERANCE:
            break
    return map_eigenvalues(np.sqrt, whitener.mT @ whitener)


def vectorize_symmetric(matrices: np.ndarray) -> np.ndarray:
    """Flatten symmetric matrices to vectors of the same norm."""
    rows, columns = np.triu_indices(matrices.shape[-1])
    flat = matrices.reshape(*matrices.shape[:-2], -1)
    vectors = flat.take(rows * matrices.shape[-1] + columns, -1)
    vectors *= np.where(rows == columns, 1, np.sqrt(2))
    return vectors


def compute_covariances(windows: Floats) -> NDArray[np.float64]:
    """Return each window's empirical covariance: (windows, 1, channels, channels) in µV²."""
    count, channels, length = windows.shape
    matrices = np.empty((count, 1, channels, channels))
    for index, window in enumerate(windows):
        centered = window - window.mean(axis=1, keepdims=True, dtype=np.float64)
        matrices[index, 0] = centered @ centered.T / length
    return matrices
