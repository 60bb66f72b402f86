import numpy as np
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

from eegdrive_bids.report.projection import NEIGHBOR_COUNT, compute_umap


def test_umap_preserves_neighborhoods_of_digits():
    digits = load_digits().data.astype(np.float32)
    # umap-learn's compiled optimizer scores 0.99, and the PCA initialization 0.83.
    assert trustworthiness(digits, compute_umap(digits), n_neighbors=15) > 0.98


def test_umap_of_few_identical_vectors_is_finite_and_reproducible():
    vectors = np.ones((NEIGHBOR_COUNT + 1, 64), np.float32)
    points = compute_umap(vectors)
    assert points.shape == (len(vectors), 2) and np.isfinite(points).all()
    np.testing.assert_array_equal(points, compute_umap(vectors))
