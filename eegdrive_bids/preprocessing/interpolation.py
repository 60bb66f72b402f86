"""Estimate bad channels from the good ones."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.core.channels import get_standard_montage, has_positions
from eegdrive_bids.core.logging import silence_mne
from eegdrive_bids.preprocessing.spectra import Floats

#: A window with a larger fraction of bad channels is dropped, with the reason `BAD_CHANNELS`.
MAX_BAD_FRACTION = 1 / 3
BAD_CHANNELS = "BAD_channels"
#: The center of MNE's default head sphere, in meters. A few electrodes cannot determine a sphere.
_HEAD_ORIGIN = (0.0, 0.0, 0.04)


def interpolate_window(window: Floats, channels: tuple[str, ...], bad_mask: np.ndarray) -> None:
    """Replace the bad rows of ``window`` (channels, samples), and keep its rank.

    A linear combination of the other channels would make the covariance singular, which models
    detect. So each estimate also gets the residual of a neighbor, the part that the other good
    channels do not predict. Reversed in time, it keeps its spectrum and is uncorrelated with them.
    """
    weights = compute_interpolation_weights(channels, tuple(bad_mask))[:, ~bad_mask]
    good = window[~bad_mask].astype(float)
    precision = np.linalg.pinv(good @ good.T, hermitian=True)
    donors: list[int] = []
    for row in weights:
        ranking = np.argsort(-row, kind="stable")
        donors.append(next((index for index in ranking if index not in donors), ranking[0]))
    residuals = precision[donors] / precision[donors, donors][:, None] @ good
    window[bad_mask] = weights @ good + residuals[:, ::-1]


@cache
def compute_interpolation_weights(
    channels: tuple[str, ...], bad_mask: tuple[bool, ...]
) -> NDArray[np.float64]:
    """Return the weights, shape (bad channels, channels), that interpolate the bad channels.

    These are spherical splines on template positions. Without positions, the good channels get
    equal weights.
    """
    is_bad = np.array(bad_mask)
    if not has_positions(channels):
        return np.tile(~is_bad / (~is_bad).sum(), (is_bad.sum(), 1))
    import mne

    with silence_mne():
        info = mne.create_info(list(channels), 1.0, "eeg")
        impulses = mne.io.RawArray(np.eye(len(channels)), info)
        impulses.set_montage(get_standard_montage())
        impulses.info["bads"] = np.array(channels)[is_bad].tolist()
        impulses.interpolate_bads(origin=_HEAD_ORIGIN)
    return impulses.get_data()[is_bad]
