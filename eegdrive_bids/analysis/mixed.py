"""A linear mixed model whose tests treat the subject as the unit.

statsmodels estimates a random intercept per subject, which sets the weights of the observations.
Its own Wald tests assume that all subjects share one effect, and that there are many of them. The
tests here use the bias-reduced cluster-robust covariance (CR2) with Satterthwaite's degrees of
freedom instead. In a balanced design they equal the paired t-test, and the repeated-measures ANOVA
with the Greenhouse-Geisser correction.
"""

import warnings

import numpy as np
import pandas as pd
from scipy import stats

from eegdrive_bids.analysis.groups import compute_min_p_value
from eegdrive_bids.evaluation.statistics import ALPHA

#: Relative to an outcome with unit variance, a smaller variance is rounding error.
_MIN_VARIANCE = 1e-14
_MAX_RATIO = 1e12


class MixedModel:
    """The fit of one outcome.

    Parameters
    ----------
    values
        The outcome, shape (observations,). It must vary.
    design
        The fixed effects with an intercept, of full rank, shape (observations, columns).
    subjects
        The label of each observation's subject.

    Attributes
    ----------
    coefficients
        Shape (columns,).
    std
        The square root of the sum of the subject variance and the residual variance.
    converged
        If False, the observations have equal weights. The tests do not depend on the weights for
        their validity.
    """

    def __init__(self, values: np.ndarray, design: np.ndarray, subjects: np.ndarray) -> None:
        codes, self._scale = pd.factorize(subjects)[0], values.std()
        values, counts = values / self._scale, np.bincount(codes)
        self.subject_count = len(counts)
        ratio, self.converged = _estimate_variance_ratio(values, design, codes)
        # Generalized least squares is ordinary least squares after this partial centering.
        membership = np.equal.outer(np.arange(len(counts)), codes)
        columns = np.column_stack([design, values])
        fractions = (1 - (1 + ratio * counts) ** -0.5) / counts
        columns -= (fractions[:, None] * (membership @ columns))[codes]
        basis, triangle = np.linalg.qr(columns[:, :-1])
        self._to_coefficients = np.linalg.inv(triangle)
        self._coordinates = basis.T @ columns[:, -1]
        residuals = columns[:, -1] - basis @ self._coordinates
        self.coefficients = self._scale * self._to_coefficients @ self._coordinates
        variance = (1 + ratio) * residuals @ residuals / max(1, len(values) - design.shape[1])
        self.std = self._scale * np.sqrt(variance) if variance > _MIN_VARIANCE else np.nan

        # Per subject, in the orthonormal basis: the leverage, its CR2 adjustment, and the score.
        self._leverages = np.stack([basis[rows].T @ basis[rows] for rows in membership])
        eigenvalues, vectors = np.linalg.eigh(self._leverages)
        factors = np.where(eigenvalues < 1 - 1e-9, 1 - eigenvalues, np.inf) ** -0.5
        self._adjustments = (vectors * factors[:, None]) @ vectors.mT
        self._scores = np.matvec(self._adjustments, membership @ (basis * residuals[:, None]))

    def estimate_contrast(self, contrast: np.ndarray) -> tuple[float, float, float]:
        """Return ``contrast @ coefficients`` and the bounds of its 95% confidence interval."""
        weights = contrast @ self._to_coefficients
        error = self._scale * np.linalg.norm(self._scores @ weights)
        margin = error * stats.t.ppf(1 - ALPHA / 2, self._compute_df(weights[:, None]))
        estimate = float(contrast @ self.coefficients)
        return estimate, estimate - margin, estimate + margin

    def test_hypothesis(self, contrasts: np.ndarray) -> tuple[float, float, float, float]:
        """Test that all of ``contrasts``, shape (contrasts, columns), are 0.

        Returns
        -------
        tuple
            F, its numerator and denominator degrees of freedom, and the p-value.
        """
        weights = np.linalg.qr((contrasts @ self._to_coefficients).T).Q
        scores, sum_of_squares = self._scores @ weights, np.sum((self._coordinates @ weights) ** 2)
        covariance = scores.T @ scores
        if (trace := covariance.trace()) < _MIN_VARIANCE:  # All subjects have the same effect.
            has_effect = sum_of_squares > _MIN_VARIANCE
            p = compute_min_p_value(self.subject_count) if has_effect else 1.0
            return np.nan, np.nan, np.nan, p
        numerator_df = trace**2 / np.sum(covariance**2)
        denominator_df = self._compute_df(weights) * numerator_df / len(contrasts)
        statistic = sum_of_squares / trace
        p = stats.f.sf(statistic, numerator_df, denominator_df)
        return statistic, numerator_df, denominator_df, p

    def _compute_df(self, weights: np.ndarray) -> float:
        """Return Satterthwaite's degrees of freedom for the summed variance of ``weights``."""
        adjusted = self._adjustments @ weights
        projected = self._leverages @ adjusted
        # The covariance of the subjects' scores, (subjects, contrasts, subjects, contrasts).
        covariance = -np.tensordot(projected, projected, (1, 1))
        indices = np.arange(self.subject_count)
        covariance[indices, :, indices, :] += adjusted.mT @ projected
        return np.einsum("iaia", covariance) ** 2 / max(np.sum(covariance**2), 1e-300)


def _estimate_variance_ratio(
    values: np.ndarray, design: np.ndarray, codes: np.ndarray
) -> tuple[float, bool]:
    """Return the REML ratio of subject variance to residual variance, and whether it converged."""
    from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams

    if len(values) == codes.max() + 1:  # One observation per subject needs no random effect.
        return 0.0, True
    # Starting at the moment estimate halves the number of iterations.
    residuals = values - design @ np.linalg.lstsq(design, values)[0]
    between = (np.bincount(codes, residuals) / np.bincount(codes))[codes]
    if np.var(values - (np.bincount(codes, values) / np.bincount(codes))[codes]) < _MIN_VARIANCE:
        return _MAX_RATIO, True  # The outcome is constant within subjects.
    ratio = np.clip(between.var() / max((residuals - between).var(), 1e-6), 0.01, _MAX_RATIO)
    start = MixedLMParams.from_components(np.zeros(design.shape[1]), np.array([[ratio]]))
    # statsmodels also warns of a variance of 0, which is a valid estimate.
    with warnings.catch_warnings(action="ignore"):
        try:
            fit = MixedLM(values, design, codes).fit(start, method=["bfgs", "powell"], gtol=1e-3)
        except np.linalg.LinAlgError:
            return 0.0, False
    ratio = fit.cov_re_unscaled[0, 0]
    return (ratio, True) if fit.converged and np.isfinite(fit.llf) else (0.0, False)
