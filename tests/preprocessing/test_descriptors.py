import numpy as np
import pytest
from scipy import signal, stats
from scipy.linalg import funm

from eegdrive_bids import FeatureSettings
from eegdrive_bids.preprocessing.descriptors import CHANNEL_DESCRIPTOR_COUNT, compute_descriptors


def simulate_windows(sfreq, channel_count=4):
    generator = np.random.default_rng(0)
    sources = generator.gamma(2, 5, (2, channel_count, 10 * sfreq))
    return (generator.normal(size=(channel_count,) * 2) @ sources).astype(np.float32)


@pytest.mark.parametrize("channel_count", [1, 4, 5])
def test_descriptors_match_scipy(channel_count):
    windows = simulate_windows(200, channel_count)
    actual, window = compute_descriptors(windows, 200, FeatureSettings())[1], windows[1]
    spectra = signal.spectrogram(window, 200, "hann", 200, 100, mode="complex")[2]
    spectra *= np.sqrt(200 * 75)  # Undoes the density scaling: the rate times the taper's energy.
    log_power = np.log(np.square(np.abs(spectra[:, 9:11])).mean(1))
    np.testing.assert_allclose(actual[:, 4], log_power.mean(1), rtol=1e-4)
    np.testing.assert_allclose(actual[:, 17], actual[:, 4] - actual[:, :13].mean(1), atol=1e-4)
    np.testing.assert_allclose(actual[:, 30], log_power.std(1), rtol=1e-3)
    slopes = np.diff(window)
    waveform = [
        np.log(stats.kurtosis(window, 1, fisher=False)),
        stats.skew(window, 1),
        np.log(slopes.std(1) / window.std(1)),
        np.log(np.abs(slopes).mean(1)),
    ]
    np.testing.assert_allclose(actual[:, 39:43].T, waveform, atol=1e-4)

    alpha = spectra[:, 8:12]
    power = np.square(np.abs(alpha)).sum((0, 1))
    covariance = np.einsum("ifs,jfs,s->ij", alpha, alpha.conj(), stats.gmean(power) / power).real
    loaded = covariance + 1e-3 * np.diag(covariance).mean() * np.eye(channel_count)
    expected = funm(loaded, np.log)
    pairs = actual[:, CHANNEL_DESCRIPTOR_COUNT:].reshape(channel_count, 5, -1)[:, 2]
    for row, entries in enumerate(pairs):
        np.testing.assert_allclose(entries, np.roll(expected[row], -row)[: len(entries)], atol=1e-3)


def test_frequencies_outside_the_feature_bands_are_not_described():
    settings = FeatureSettings(bands={"theta": (4, 8), "alpha": (8, 12)})
    windows = simulate_windows(128)
    tone = (50 * np.sin(2 * np.pi * 40 * np.arange(1280) / 128)).astype(np.float32)
    clean, noisy = (compute_descriptors(X, 128, settings) for X in (windows, windows + tone))
    np.testing.assert_allclose(noisy[..., :39], clean[..., :39], atol=1e-3)


@pytest.mark.parametrize("sample_count", [64, 1280])
def test_flat_and_duplicate_channels_give_finite_descriptors(sample_count):
    windows = simulate_windows(128)[..., :sample_count]
    windows[0], windows[1, 1] = 0, windows[1, 0]
    assert np.isfinite(compute_descriptors(windows, 128, FeatureSettings())).all()
