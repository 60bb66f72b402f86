import numpy as np
import pytest
from scipy.signal import welch

from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.simulate.signals import synthesize_signal

FP1, PZ = PAPER_CHANNELS.index("Fp1"), PAPER_CHANNELS.index("Pz")


@pytest.fixture(scope="module")
def microvolts():
    gains = np.zeros((2, 20, 5))
    gains[1, PZ, 3] = np.log(3)
    return synthesize_signal(gains, 4, np.random.default_rng(0)) / 1000


def test_gain_scales_one_band_channel_and_interval(microvolts):
    frequencies, density = welch(microvolts.reshape(20, 2, -1), 500, nperseg=1000)
    for low, high, factor in [(4, 8, 1), (13, 30, 3), (32, 55, 1)]:
        power = density[..., (frequencies >= low) & (frequencies < high)].sum(-1)
        assert power[PZ, 1] / power[PZ, 0] == pytest.approx(factor, rel=0.15)
        assert power[PZ + 1, 1] / power[PZ + 1, 0] == pytest.approx(1, rel=0.15)


def test_spectrum_offsets_and_blinks(microvolts):
    frequencies, density = welch(microvolts[:, :60_000], 500, nperseg=500)
    fitted = slice(15, 50)
    slope = np.polyfit(np.log(frequencies[fitted]), np.log(density[PZ, fitted]), 1)[0]
    assert slope == pytest.approx(-1.3, abs=0.15)
    assert density[PZ, 20] == pytest.approx(30 / 20**1.3, rel=0.25)
    assert density[PZ, 10] > 2 * density[PZ, 7]
    assert (density[:, 60] > 20 * density[:, 55]).all()
    assert 10_000 < np.abs(microvolts.mean(axis=1)).max() < 174_000
    peaks = microvolts.max(axis=1) - microvolts.mean(axis=1)
    assert peaks[FP1] > 1.5 * peaks[PZ]
