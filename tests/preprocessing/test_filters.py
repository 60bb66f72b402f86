import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from eegdrive_bids.preprocessing.filters import (
    ZeroPhaseFilter,
    design_filter,
    get_resampling_ratio,
    resample,
)
from eegdrive_bids.preprocessing.settings import FeatureSettings


@given(
    samples=st.integers(64, 3000) | st.just(150_001),
    sfreq=st.sampled_from([100, 128, 150, 200, 256, 500, 2048]),
    line_frequency=st.sampled_from([50, 60, None]),
    order=st.integers(1, 4),
    highpass=st.sampled_from([0.1, 1.0]),
)
def test_block_filter_matches_sosfiltfilt(samples, sfreq, line_frequency, order, highpass):
    random = np.random.default_rng(samples)
    microvolts = 174_000 + random.normal(size=samples).cumsum() + 10 * random.normal(size=samples)
    sos = design_filter(
        sfreq, line_frequency, FeatureSettings(filter_order=order, highpass=highpass)
    )
    expected = signal.sosfiltfilt(sos, microvolts)
    np.testing.assert_allclose(ZeroPhaseFilter(sos)(microvolts), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("sfreq", "sections"), [(500, 3), (150, 2), (120, 1), (100, 1)])
def test_edges_at_or_past_nyquist_are_omitted(sfreq, sections):
    assert len(design_filter(sfreq, 60, FeatureSettings())) == sections


def test_resample_with_offset_has_no_ripple():
    wave = 174_000 + 10 * np.sin(2 * np.pi * 10 * np.arange(5000) / 500)
    expected = 10 * np.sin(2 * np.pi * 10 * np.arange(2000) / 200)
    np.testing.assert_allclose(resample(wave, get_resampling_ratio(500, 200)), expected, atol=0.05)
