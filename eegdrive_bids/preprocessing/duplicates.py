"""Find recordings that hold the same samples, whatever their scale, offset and first sample.

A landmark is the largest step between two samples within a short radius. The distances between
consecutive landmarks survive rescaling and cropping, and runs of them are hashed.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

_RADIUS_SECONDS = 0.25
#: The distances in a hash, and how many of them must differ, which excludes periodic signals.
_RUN_LENGTH, _MIN_DISTINCT = 8, 6
#: Duplicates share this many hashes, which takes about 10 s of common data.
_MIN_SHARED_HASHES = 10
_MULTIPLIERS = np.random.default_rng(0).integers(2**63, size=_RUN_LENGTH)


def hash_landmarks(channel: NDArray[np.floating], sfreq: float) -> NDArray[np.int64]:
    """Return the distinct hashes of one unfiltered channel, about two per second."""
    from scipy.ndimage import maximum_filter1d

    steps = np.abs(np.diff(channel))
    steps[~np.isfinite(steps)] = 0.0
    maxima = maximum_filter1d(steps, 2 * round(_RADIUS_SECONDS * sfreq) + 1)
    # The tolerance keeps the ties of quantized samples, which rescaling would break at random.
    distances = np.diff(np.flatnonzero(steps > 0.9999 * maxima))
    if len(distances) < _RUN_LENGTH:
        return np.empty(0, np.int64)
    runs = np.lib.stride_tricks.sliding_window_view(distances, _RUN_LENGTH)
    distinct_counts = 1 + np.count_nonzero(np.diff(np.sort(runs)), axis=1)
    is_sparse = runs.sum(axis=1) > _RUN_LENGTH * _RADIUS_SECONDS * sfreq
    return np.unique(runs[(distinct_counts >= _MIN_DISTINCT) & is_sparse] @ _MULTIPLIERS)


def find_matching_pairs(hashes: Sequence[NDArray[np.int64]]) -> list[tuple[int, int]]:
    """Return the sorted pairs of indices whose `hash_landmarks` show common data."""
    owners = defaultdict(list)
    for index, values in enumerate(hashes):
        for value in values.tolist():
            owners[value].append(index)
    counts = Counter(pair for indices in owners.values() for pair in combinations(indices, 2))
    return sorted(pair for pair, count in counts.items() if count >= _MIN_SHARED_HASHES)
