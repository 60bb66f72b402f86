import mne
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eegdrive_bids.core.bad_data import find_bad_data


def generate_eeg(channels=5, samples=5000):
    return np.random.default_rng(0).normal(size=(channels, samples)) + 100


@pytest.mark.parametrize("value", [0.0, -0.4, np.nan, np.inf])
def test_constant_channel_is_bad_without_bad_segments(value):
    data = generate_eeg()
    data[0] = value
    data[3, 1000:] = value
    bad_data = find_bad_data(data, 500)
    assert bad_data.bad_channels.tolist() == [True, False, False, True, False]
    assert bad_data.bad_segments.tolist() == []


@given(st.integers(0, 4000), st.integers(100, 900), st.integers(0, 4))
def test_saturated_segment_bounds(start, length, channel):
    data = generate_eeg()
    data[channel, start : start + length] = -400
    bad_data = find_bad_data(data, 500)
    assert bad_data.bad_segments.tolist() == [[start, start + length]]
    assert not bad_data.bad_channels.any()


@pytest.mark.parametrize(("value", "length"), [(np.nan, 1), (0, 1), (0, 50), (7, 10), (0, 3000)])
def test_gap_in_all_channels(value, length):
    data = generate_eeg()
    data[:, 700 : 700 + length] = value
    bad_data = find_bad_data(data, 500)
    assert bad_data.bad_segments.tolist() == [[700, 700 + length]]
    assert not bad_data.bad_channels.any()


def test_single_nan():
    data = generate_eeg()
    data[2, 4999] = np.nan
    assert find_bad_data(data, 500).bad_segments.tolist() == [[4999, 5000]]


def test_coarsely_quantized_eeg():
    bad_data = find_bad_data(np.round(generate_eeg(8, 50_000) * 2), 250)
    assert (bad_data.bad_channels.any(), len(bad_data.bad_segments)) == (False, 0)


def test_real_eeg_with_padding(test_data):
    for path in sorted((test_data / "eegmat").glob("Subject0*.edf")):
        data = mne.io.read_raw(path, verbose="error").get_data()[:19]
        bad_data = find_bad_data(data, 500)
        assert not bad_data.bad_channels.any()
        assert bad_data.bad_segments.min() >= data.shape[1] - 1000
