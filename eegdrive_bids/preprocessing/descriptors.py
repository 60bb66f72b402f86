"""The input of the `recommended` model: statistics of each window's short-time spectra."""

from itertools import pairwise

import numpy as np

from eegdrive_bids.preprocessing.covariance import map_eigenvalues
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.preprocessing.spectra import Floats, Welch

_NARROW_BANDS = tuple(pairwise([1, 3, 5, 7, 9, 11, 13, 16, 20, 25, 32, 45, 60, 75]))
#: The number of leading descriptors, which describe one channel. The others describe pairs.
CHANNEL_DESCRIPTOR_COUNT = 3 * len(_NARROW_BANDS) + 4
#: Added to a covariance's diagonal, as a fraction of its mean, since the rank may be deficient.
_DIAGONAL_LOADING = 1e-3
_EPSILON = 1e-12


def compute_descriptors(windows: Floats, sfreq: float, settings: FeatureSettings) -> Floats:
    """Map (windows, channels, samples) in µV to (windows, channels, descriptors).

    The descriptors of a channel are, in order:

    1. For each narrow band, the mean log power over 1 s segments; that mean relative to the
       channel's other bands; and the standard deviation over the segments. They are 0 for a band
       that is outside ``settings.bands`` or ends above the Nyquist frequency.
    2. Log kurtosis, skewness, log mobility and log line length.
    3. For each of ``settings.bands``, the entries of the covariance's matrix logarithm from this
       channel to itself and to the next ``channels // 2`` in cyclic order, which cover all pairs.
    """
    short_segments = settings.model_copy(update={"segment_seconds": 1, "segment_overlap": 0.5})
    welch, bands = Welch(sfreq, windows.shape[2], short_segments), list(settings.bands.values())
    frequencies = welch.frequencies[: max(welch.get_bins(band).stop for band in bands)]
    is_selected = np.any([(frequencies >= low) & (frequencies < high) for low, high in bands], 0)
    membership = np.array(
        [
            is_selected & (frequencies >= low) & (frequencies < high) & (high <= sfreq / 2)
            for low, high in _NARROW_BANDS
        ]
    )
    chunks = []
    for rows, spectra in welch.iterate_spectra(windows, bands):
        power = np.square(spectra[..., ::2]) + np.square(spectra[..., 1::2])
        parts = [
            _describe_power(power, membership),
            _describe_waveform(windows[rows]),
            *(_describe_covariance(spectra[..., welch.get_columns(band)]) for band in bands),
        ]
        chunks.append(np.concatenate(parts, axis=-1, dtype=np.float32))
    return np.concatenate(chunks)


def _describe_power(power: Floats, membership: np.ndarray) -> np.ndarray:
    """Summarize power (windows, channels, segments, bins) by ``membership`` (bands, bins)."""
    is_present = membership.any(axis=1)
    weights = membership / np.maximum(membership.sum(axis=1, keepdims=True), 1)
    log_power = np.log(power @ weights.T.astype(np.float32) + _EPSILON) * is_present
    mean = log_power.mean(axis=2)
    relative = (mean - mean.sum(axis=-1, keepdims=True) / max(is_present.sum(), 1)) * is_present
    return np.concatenate([mean, relative, log_power.std(axis=2)], axis=-1)


def _describe_waveform(windows: Floats) -> np.ndarray:
    count = windows.shape[-1]
    values, slopes = windows - windows.mean(axis=-1, keepdims=True), np.diff(windows)
    std = np.sqrt(np.vecdot(values, values) / count) + _EPSILON
    values /= std[..., None]
    squares = np.square(values)
    kurtosis, skewness = np.vecdot(squares, squares) / count, np.vecdot(squares, values) / count
    mobility = np.sqrt(np.vecdot(slopes, slopes) / (count - 1)) / std
    positive = np.stack([kurtosis, mobility, np.abs(slopes, out=slopes).mean(axis=-1)], -1)
    return np.insert(np.log(positive + _EPSILON), 1, skewness, axis=-1)


def _describe_covariance(spectra: Floats) -> np.ndarray:
    """Describe one band's spectra (windows, channels, segments, real and imaginary parts).

    Each segment is scaled to the geometric mean power, so that no transient dominates.
    """
    count, channel_count = spectra.shape[:2]
    scaled = spectra.astype(np.float64)
    log_power = np.log(np.einsum("wcsf,wcsf->ws", scaled, scaled) + _EPSILON)
    gains = np.exp((log_power.mean(axis=1, keepdims=True) - log_power) / 2)
    flat = scaled.reshape(count, channel_count, -1)
    flat *= gains.repeat(spectra.shape[3], axis=1)[:, None]
    logarithms = map_eigenvalues(
        lambda values: np.log(values + _DIAGONAL_LOADING * values.mean(-1)[:, None] + _EPSILON),
        flat @ flat.mT,
    )
    rows = np.arange(channel_count)[:, None]
    return logarithms[:, rows, (rows + np.arange(channel_count // 2 + 1)) % channel_count]
