"""Measures of blinks, muscle activity, motion and bad channels in each window.

None uses the power from 3 to 35 Hz, so theta, alpha and beta effects leave them unchanged.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.preprocessing.spectra import MIN_POWER, Floats, Welch

#: The columns of `compute_artifacts`. ``blink_rate`` is per minute, ``bad_channels`` is a count,
#: and the others are natural logarithms of a power.
ARTIFACT_MEASURES = ("blink", "blink_rate", "muscle", "motion", "bad_channels")
#: In Hz.
BLINK_BAND, MOTION_BAND, MUSCLE_BAND = (1.0, 3.0), (1.0, 2.0), (35.0, 75.0)

_ACCELEROMETER_PATTERN = re.compile(r"acc(el[a-z]*)?[ _-]?[xyz123]", re.IGNORECASE)
#: From the nearest to the eyes to the farthest.
_EYE_PATTERNS = (r"Fp.", r"AF\w+", r"F[\dz]+")
_RIM_PATTERN = r"Fp.|O.|[A-Z]+(7|8|9|10)"
#: A blink is a peak of this height in µV after a moving average, which cancels theta and alpha.
_MIN_BLINK_HEIGHT, _BLINK_SMOOTHING_SECONDS, _MIN_BLINK_INTERVAL_SECONDS = 25.0, 0.2, 0.5


def is_accelerometer(name: str) -> bool:
    """Return whether a channel's name is that of an accelerometer axis, such as ``AccX``."""
    return bool(_ACCELEROMETER_PATTERN.fullmatch(name))


def select_eye_channels(channels: Sequence[str]) -> list[int]:
    """Return the indices of the frontal channels that are nearest to the eyes, if there are any."""
    return next(filter(None, (_match_channels(p, channels) for p in _EYE_PATTERNS)), [])


def compute_artifacts(
    windows: Floats,
    spectra: Floats,
    welch: Welch,
    channels: Sequence[str],
    acceleration: NDArray[np.float64],
    bad_counts: np.ndarray,
) -> Floats:
    """Return `ARTIFACT_MEASURES`, shape (windows, measures).

    Parameters
    ----------
    windows, spectra
        Filtered EEG in µV, shape (windows, channels, samples), and ``welch.get_spectra`` of it.
    acceleration, bad_counts : ndarray, shape (windows,)
        The accelerometer's variance, or 0 without one, and the number of bad channels.
    """

    def get_power(band: tuple[float, float], rows: list[int]) -> np.ndarray:
        power = welch.sum_band(spectra, band)
        return (power[:, rows] if rows else power).mean(axis=1)

    eyes = select_eye_channels(channels)
    others = [row for row in range(len(channels)) if row not in eyes]
    powers = [
        get_power(BLINK_BAND, eyes),
        get_power(MUSCLE_BAND, _match_channels(_RIM_PATTERN, channels)),
        np.where(acceleration > 0, acceleration, get_power(MOTION_BAND, others)),
    ]
    blink, muscle, motion = np.log(np.maximum(powers, MIN_POWER))
    blink_rate = _compute_blink_rates(windows[:, eyes or slice(None)].mean(axis=1), welch.sfreq)
    return np.column_stack([blink, blink_rate, muscle, motion, bad_counts]).astype(np.float32)


def _match_channels(pattern: str, channels: Sequence[str]) -> list[int]:
    return [row for row, name in enumerate(channels) if re.fullmatch(pattern, name)]


def _compute_blink_rates(frontal: Floats, sfreq: float) -> NDArray[np.float64]:
    """Count the blinks per minute in each row of ``frontal`` (windows, samples), in µV."""
    from scipy.ndimage import uniform_filter1d
    from scipy.signal import find_peaks

    size = max(2, round(_BLINK_SMOOTHING_SECONDS * sfreq))
    heights = np.abs(uniform_filter1d(frontal, size)[:, size // 2 : -size // 2])
    distance = max(1, _MIN_BLINK_INTERVAL_SECONDS * sfreq)
    counts = [len(find_peaks(row, _MIN_BLINK_HEIGHT, distance=distance)[0]) for row in heights]
    return np.array(counts) * 60 * sfreq / frontal.shape[1]
