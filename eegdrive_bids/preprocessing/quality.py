"""Find a wrong unit, noisy channels and corrupt windows in filtered EEG."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.core.bad_data import is_plausible_amplitude
from eegdrive_bids.preprocessing.spectra import Floats

#: The reason for dropping a window whose amplitude is out of range.
BAD_AMPLITUDE = "BAD_amplitude"
#: The range of a window in µV. Blinks, the largest physiological signal, stay under half of it.
_MAX_PEAK_TO_PEAK, _MIN_RMS, _MAX_RMS = 2000.0, 0.2, 400.0
#: A channel is noisy above both this RMS in µV and this multiple of the median channel's RMS.
_NOISY_RMS, _NOISY_RATIO = 100.0, 3.0
#: A unit is corrected if that gives an RMS in this range, in µV. The lower bound keeps artifacts
#: of a few mV from being taken for a unit error.
_MIN_CORRECTED_RMS, _MAX_CORRECTED_RMS = 3.0, 200.0
#: A causal decision on a channel uses this many windows, up to the current one.
_CAUSAL_WINDOW_COUNT = 6


class AmplitudeCheck(NamedTuple):
    """The result of `check_amplitudes`.

    Attributes
    ----------
    unit_factor
        The power of 1000 that corrects the unit, or 1. The masks refer to the corrected data.
    bad_mask : ndarray of bool, shape (windows, channels)
        The channels that are noisy or out of range in at least half of the windows.
    corrupt_mask : ndarray of bool, shape (windows, channels)
        Where the amplitude is out of range.
    """

    unit_factor: float
    bad_mask: NDArray[np.bool_]
    corrupt_mask: NDArray[np.bool_]


def check_amplitudes(windows: Floats, known_mask: np.ndarray, causal: bool) -> AmplitudeCheck:
    """Check ``windows`` (windows, channels, samples) in µV.

    ``known_mask`` (windows, channels) has the channels that are already bad. If ``causal``, no
    decision uses a later window, so the unit is not corrected.
    """
    rms = _compute_rms(windows)
    factor = 1.0 if causal or known_mask.all() else _estimate_unit_factor(rms[~known_mask])
    rms, peak_to_peak = rms * factor, np.ptp(windows, axis=2) * factor
    corrupt = ~((peak_to_peak <= _MAX_PEAK_TO_PEAK) & (rms >= _MIN_RMS) & (rms <= _MAX_RMS))
    median_rms = np.median(rms, axis=1, keepdims=True)
    flagged = ~known_mask & (corrupt | (rms > np.maximum(_NOISY_RMS, _NOISY_RATIO * median_rms)))
    if causal:
        counts = np.minimum(np.arange(len(rms)) + 1, _CAUSAL_WINDOW_COUNT)
        totals = np.pad(flagged.cumsum(axis=0), ((_CAUSAL_WINDOW_COUNT, 0), (0, 0)))
        fractions = (totals[_CAUSAL_WINDOW_COUNT:] - totals[: len(rms)]) / counts[:, None]
    else:
        fractions = flagged.sum(axis=0) / max(1, len(rms))
    return AmplitudeCheck(factor, known_mask | (fractions >= 0.5), corrupt)


def has_large_amplitude(windows: Floats) -> bool:
    """Return whether any channel of ``windows`` could be noisy, depending on the other channels."""
    return bool((_compute_rms(windows) > _NOISY_RMS).any())


def _compute_rms(windows: Floats) -> NDArray[np.float64]:
    power = np.einsum("wcs,wcs->wc", windows, windows) / windows.shape[2]
    return np.sqrt(np.where(np.isnan(power), np.inf, power), dtype=float)


def _estimate_unit_factor(rms: NDArray[np.float64]) -> float:
    median = float(np.median(rms))
    if is_plausible_amplitude(median * 1e-6):
        return 1.0
    factors = (1000.0**exponent for exponent in range(-4, 5))
    return next((f for f in factors if _MIN_CORRECTED_RMS <= median * f <= _MAX_CORRECTED_RMS), 1.0)
