"""Measure the false-alarm rate and power of candidate tests for ``--against``.

Two linear discriminants are scored by leaving one subject out. Each has its own simulated features,
in which every subject has their own offset and effect size. With equal effects, the models are
exchangeable, so a significant difference is a false alarm.
"""

import argparse

import numpy as np
from scipy.stats import ttest_1samp, wilcoxon
from threadpoolctl import threadpool_limits

from eegdrive_bids.evaluation.statistics import ALPHA, compute_one_sided_p

WINDOW_COUNT, FEATURE_COUNT = 24, 10
#: The subject count, and the mean effect size of the first and of the second model's features.
DESIGNS = [(12, 0, 0), (36, 0, 0), (12, 1, 1), (36, 1, 1), (12, 1.7, 1), (36, 1.7, 1)]
TESTS = {
    "corrected_t": compute_one_sided_p,
    "plain_t": lambda differences: ttest_1samp(differences, 0, alternative="greater").pvalue,
    "wilcoxon": lambda differences: (
        wilcoxon(differences, alternative="greater", method="approx").pvalue
    ),
}


def simulate_scores(
    generator: np.random.Generator, subject_count: int, effect: float
) -> np.ndarray:
    """Return each held-out subject's accuracy on balanced classes."""
    y = np.resize([-1.0, 1.0], WINDOW_COUNT)
    X = generator.normal(size=(subject_count, WINDOW_COUNT, FEATURE_COUNT))
    X += generator.normal(0, 0.7, (subject_count, 1, FEATURE_COUNT))
    differences = generator.normal(0, 0.7, (subject_count, 1, FEATURE_COUNT))
    differences[..., 0] += effect
    X += differences * y[:, None] / 2
    grams, moments = X.mT @ X, X.mT @ y[:, None]
    weights = np.linalg.solve(grams.sum(0) - grams, moments.sum(0) - moments)
    return (np.sign(X @ weights)[..., 0] == y).mean(1)


def main() -> None:
    """Print each design's mean gain, and the fraction of studies that each test rejects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    study_count, generator = parser.parse_args().studies, np.random.default_rng(0)
    print("subjects,first_effect,second_effect,mean_gain", *TESTS, sep=",")
    for subject_count, *effects in DESIGNS:
        first, second = (
            np.array(
                [simulate_scores(generator, subject_count, effect) for _ in range(study_count)]
            )
            for effect in effects
        )
        rates = [np.mean([test(row) <= ALPHA for row in first - second]) for test in TESTS.values()]
        print(subject_count, *effects, *np.round([np.mean(first - second), *rates], 3), sep=",")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
