import numpy as np
import pytest
from scipy import signal

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.preprocessing.covariance import compute_covariances
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.preprocessing.spectra import Welch

WINDOWS = (np.random.default_rng(0).normal(size=(3, 4, 1000)) + 3).astype(np.float32)


@pytest.mark.parametrize(
    ("sfreq", "seconds", "overlap", "bands"),
    [
        (100, 2, 0.5, [(1, 4), (31, 75)]),
        (100, 2, 0.5, [(0, 1), (0.5, 3)]),
        (125, 1, 0.25, [(0.5, 4), (40, 70)]),
        (1000, 2, 0.5, [(1, 4), (8, 12)]),
    ],
)
def test_power_and_cross_spectra_match_scipy(sfreq, seconds, overlap, bands):
    settings = FeatureSettings(segment_seconds=seconds, segment_overlap=overlap)
    size = min(sfreq * seconds, 1000)
    exact = WINDOWS.astype(float)
    frequencies, cross = signal.csd(
        exact[:, :, None], exact[:, None], sfreq, nperseg=size, noverlap=int(size * overlap)
    )
    inside = [(frequencies >= low) & (frequencies < min(high, sfreq / 2)) for low, high in bands]
    expected = np.stack([cross.real[..., bins].sum(-1) * frequencies[1] for bins in inside], 1)

    welch = Welch(sfreq, 1000, settings)
    np.testing.assert_allclose(welch.get_covariances(WINDOWS, bands), expected, atol=1e-6)
    np.testing.assert_allclose(
        welch.get_band_power(WINDOWS, bands), np.einsum("wbcc->wcb", expected), rtol=1e-4
    )


def test_covariance_matches_numpy():
    expected = [[np.cov(window, bias=True)] for window in WINDOWS]
    np.testing.assert_allclose(compute_covariances(WINDOWS), expected, atol=1e-12)


@pytest.mark.parametrize("band", [(60, 75), (1.1, 1.4)])
def test_band_without_bins_is_rejected(band):
    with pytest.raises(EegdriveError, match="holds no frequency"):
        Welch(100, 1000, FeatureSettings()).check_band(band)
