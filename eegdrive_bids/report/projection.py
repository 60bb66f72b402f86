"""UMAP without numba's compilation, which takes 30 s or more in every process.

This file runs as a script with ``NUMBA_DISABLE_JIT``, which numba reads once per process.
umap-learn builds the neighbor graph. Its optimizer is too slow uncompiled, so NumPy replaces it.
"""

import os
import pickle
import subprocess
import sys

import numpy as np

NEIGHBOR_COUNT = 15
_EPOCH_COUNT = 200
_NEGATIVE_SAMPLE_COUNT = 5
_MAX_GRADIENT = 4


def compute_umap(vectors: np.ndarray) -> np.ndarray:
    """Return the seeded UMAP, shape (points, 2), of more than `NEIGHBOR_COUNT` vectors."""
    output = subprocess.check_output(
        [sys.executable, "-P", __file__],
        input=pickle.dumps(vectors),
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
    )
    return pickle.loads(output)


def _optimize_layout(vectors: np.ndarray) -> np.ndarray:
    """Minimize UMAP's cross-entropy (McInnes et al., 2018) with one update per epoch."""
    from sklearn.decomposition import PCA
    from sklearn.neighbors import NearestNeighbors
    from umap.umap_ import find_ab_params, fuzzy_simplicial_set

    distances, indices = (
        NearestNeighbors(n_neighbors=NEIGHBOR_COUNT).fit(vectors).kneighbors(vectors)
    )
    graph = fuzzy_simplicial_set(
        vectors, NEIGHBOR_COUNT, 0, "euclidean", knn_indices=indices, knn_dists=distances
    )[0].tocoo()
    a, b = find_ab_params(spread=1, min_dist=0.1)
    generator = np.random.default_rng(0)
    points = PCA(2, random_state=0).fit_transform(vectors).T
    points = 10 * points / (np.ptp(points) or 1) + generator.normal(0, 1e-4, points.shape)
    for learning_rate in np.linspace(1, 0, _EPOCH_COUNT, endpoint=False):
        is_sampled = generator.random(graph.nnz) < graph.data
        # Row 0 holds the sampled edges, and the other rows their negative samples.
        heads = np.tile(graph.row[is_sampled], (1 + _NEGATIVE_SAMPLE_COUNT, 1))
        tails = generator.integers(len(vectors), size=heads.shape)
        tails[0] = graph.col[is_sampled]
        offsets = points.take(heads, axis=1) - points.take(tails, axis=1)
        squared = (offsets**2).sum(axis=0) + 1e-3
        powered = a * squared**b
        coefficients = 2 * b / (squared * (1 + powered))
        coefficients[0] *= -powered[0]
        gradients = np.clip(coefficients * offsets, -_MAX_GRADIENT, _MAX_GRADIENT).sum(axis=1)
        points += learning_rate * np.array(
            [np.bincount(heads[0], row, len(vectors)) for row in gradients]
        )
    return points.T


if __name__ == "__main__":
    pickle.dump(_optimize_layout(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
