"""The inputs that models get, before normalization, from a dataset or from one recording."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from eegdrive_bids.core.errors import build_name_error
from eegdrive_bids.preprocessing.covariance import apply_oas_shrinkage
from eegdrive_bids.preprocessing.settings import Band, FeatureSettings
from eegdrive_bids.preprocessing.spectra import MIN_POWER

INPUT_TYPES = (
    "band_power",
    "log_band_power",
    "covariances",
    "log_covariances",
    "descriptors",
    "raw",
)


class FeatureSource(Protocol):
    """The methods that a `WindowedDataset` and the `Windows` of one recording share."""

    def get_band_power(self) -> np.ndarray:
        """Return shape (windows, channels, bands)."""

    def get_artifacts(self) -> np.ndarray:
        """Return shape (windows, measures)."""

    def get_descriptors(self) -> np.ndarray:
        """Return shape (windows, channels, descriptors)."""

    def get_covariances(self, bands: Sequence[Band] | None = None) -> np.ndarray:
        """Return shape (windows, bands or 1, channels, channels)."""

    def get_signals(self, sfreq: float | None = None) -> np.ndarray:
        """Return shape (windows, channels, samples)."""


def compute_input(
    input_type: str,
    source: FeatureSource,
    settings: FeatureSettings,
    sfreq: float,
    raw_sfreq: float | None,
) -> np.ndarray:
    """Return one of `INPUT_TYPES`, or ``artifacts``, before normalization, shape (windows, ...).

    ``sfreq`` is the rate of ``source`` in Hz. ``raw_sfreq`` is the rate to which the input ``raw``
    is resampled, or None to keep ``sfreq``.
    """
    seconds = float(settings.window_seconds or 0)
    match input_type:
        case "band_power":
            return source.get_band_power()
        case "log_band_power":
            return np.log(np.maximum(source.get_band_power(), MIN_POWER))
        case "covariances":
            return apply_oas_shrinkage(source.get_covariances()[:, 0], round(seconds * sfreq))
        case "log_covariances":
            bands = [band for band in settings.bands.values() if band[0] < sfreq / 2]
            # A band has two independent samples per second and per Hz of its width.
            sample_counts = np.array([2 * (high - low) * seconds for low, high in bands])
            return apply_oas_shrinkage(source.get_covariances(bands), sample_counts)
        case "artifacts":
            return source.get_artifacts()
        case "descriptors":
            return source.get_descriptors()
        case "raw":
            return source.get_signals(raw_sfreq)
    raise build_name_error("input", input_type, INPUT_TYPES)
