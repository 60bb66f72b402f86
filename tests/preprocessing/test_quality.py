"""Quality checks, interpolation and causality, through `preprocess_raw`."""

import numpy as np
import pytest
from scipy import signal

from eegdrive_bids import EegdriveError, FeatureSettings
from eegdrive_bids.preprocessing.pipeline import preprocess_raw
from eegdrive_bids.readers.registry import prepare_raw
from tests.load.bids_datasets import NAMES, build_raw_array, cut_windows, generate_eeg

TIMES = np.arange(60 * 250) / 250
CLEAN = generate_eeg(60)


def preprocess(data, channels=NAMES, **settings):
    raw = build_raw_array(data) if isinstance(data, np.ndarray) else data
    settings = FeatureSettings(**settings)
    return preprocess_raw(raw, channels=channels, sfreq=250, line_frequency=50, settings=settings)


def test_clean_data_with_blinks_is_unchanged():
    data = CLEAN.copy()
    data[0] += 400e-6 * np.exp(-(((TIMES % 3 - 1) / 0.08) ** 2))
    np.testing.assert_equal(preprocess(data).data, preprocess(data, quality_checks=False).data)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda x, rng: x + rng.normal(0, 400e-6, len(x)),
        lambda x, rng: x + 1.5e-3 * np.sin(2 * np.pi * 2 * TIMES),
        lambda x, rng: x * 1e6,
        lambda x, rng: x * 1e-6,
        lambda x, rng: 10 ** rng.uniform(-30, 30, len(x)),
    ],
    ids=["noise", "swings", "too large", "too small", "random bits"],
)
def test_noisy_channel_is_interpolated(corrupt, causal):
    data = CLEAN.copy()
    data[2] = corrupt(data[2], np.random.default_rng(1))
    windows, expected = preprocess(data, causal=causal), preprocess(CLEAN, causal=causal)
    assert windows.bad_channels == ("Fz",)
    np.testing.assert_equal(np.delete(windows.data, 2, 1), np.delete(expected.data, 2, 1))
    np.testing.assert_allclose(windows.data[:, 2].std(), expected.data[:, 2].std(), rtol=0.2)
    np.testing.assert_equal(preprocess(data, ["Fz"], causal=causal).data, windows.data[:, [2]])


def test_interpolation_keeps_covariance_rank():
    data = CLEAN.copy()
    data[2:4] = 0
    expected, actual, singular = (
        np.linalg.eigvalsh(windows.get_covariances()).min()
        for windows in (preprocess(CLEAN), preprocess(data), preprocess(data, quality_checks=False))
    )
    assert singular < 1e-6 * expected < 0.3 * expected < actual


def test_windows_with_swings_are_dropped():
    swings = 1.5e-3 * np.sin(2 * np.pi * 2 * TIMES)
    windows = preprocess(CLEAN + swings * (np.abs(TIMES - 25) < 3))
    assert windows.drop_log.tolist() == ["", "", "BAD_amplitude", "", "", ""]
    for factor in (1, 2):
        with pytest.raises(EegdriveError, match="all 6 have an amplitude that EEG cannot have"):
            preprocess(CLEAN + factor * swings)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("rows", "volts"), [(3, 1.0), (slice(None), 1e6), (0, -1e32)])
def test_corrupt_samples_drop_only_their_windows(rows, volts, causal):
    data = CLEAN.copy()
    data[rows, [1250, 7400, 11250]] = volts
    windows = preprocess(data, causal=causal)
    assert windows.drop_log.tolist() == ["BAD_amplitude", ""] * 3
    assert not windows.bad_channels
    expected = preprocess(CLEAN, causal=causal).get_band_power()[1::2]
    np.testing.assert_allclose(windows.get_band_power(), expected, rtol=0.03)


@pytest.mark.parametrize("factor", [1e-6, 1e-3, 1e3, 1e6])
def test_wrong_unit_is_corrected_or_refused(factor, caplog):
    np.testing.assert_allclose(preprocess(CLEAN * factor).data, preprocess(CLEAN).data, atol=1e-3)
    assert f"factor of {1 / factor:g}" in caplog.text
    with pytest.raises(EegdriveError, match="Check the file's unit"):
        preprocess(CLEAN * factor, causal=True)


def test_average_reference_uses_output_channels():
    plain = preprocess(CLEAN).data[:, :3]
    actual = preprocess(CLEAN, NAMES[:3], reference="average").data
    np.testing.assert_allclose(actual, plain - plain.mean(axis=1, keepdims=True), atol=1e-4)
    with pytest.raises(EegdriveError, match="at least 2 channels"):
        preprocess(CLEAN, ["Fz"], reference="average")


def test_causal_filter_matches_scipy():
    band_pass = signal.butter(2, [1, 75], "bandpass", fs=250, output="sos")
    sos = np.vstack([band_pass, signal.tf2sos(*signal.iirnotch(50, 30, fs=250))])
    filtered = [signal.sosfilt(sos, x, zi=signal.sosfilt_zi(sos) * x[0])[0] for x in CLEAN * 1e6]
    expected = cut_windows(np.array(filtered), range(0, 60, 10))
    np.testing.assert_allclose(preprocess(CLEAN, causal=True).data, expected, atol=1e-3)


def test_causal_resampling_keeps_band_power():
    raw = build_raw_array(generate_eeg(60, 512), 512)
    actual, expected = (preprocess(raw, causal=c).get_band_power().mean(0) for c in (True, False))
    np.testing.assert_allclose(actual[:, 1:4], expected[:, 1:4], rtol=0.05)


@pytest.mark.parametrize("sfreq", [250, 512, 200])
@pytest.mark.parametrize(
    ("rows", "change"),
    [
        (slice(None), lambda x: x[:, ::-1] * 3),
        (slice(None), lambda x: x * 1e6),
        (2, lambda x: 0.1),
        (1, lambda x: np.nan),
        (5, lambda x: np.random.default_rng(1).normal(0, 1e-3, len(x))),
        (slice(4), lambda x: 0.0),
    ],
    ids=["other data", "unit", "flat", "nan", "noise", "half of the channels"],
)
def test_causal_windows_ignore_later_samples(sfreq, rows, change):
    data = generate_eeg(90, sfreq)
    data[2, 12 * sfreq : 13 * sfreq], data[1, 20 * sfreq : 30 * sfreq] = 0.1, np.nan
    changed = data.copy()
    changed[rows, 40 * sfreq :] = change(data[rows, 40 * sfreq :])
    # `prepare_raw` marks bad data from the whole recording, as reading a file does.
    prepare = (lambda raw: raw) if rows == slice(None) else prepare_raw
    before, after = (
        preprocess(prepare(build_raw_array(x, sfreq)), causal=True) for x in (data, changed)
    )
    assert before.drop_log[:4].tolist() == after.drop_log[:4].tolist() == ["", "BAD_signal", "", ""]
    np.testing.assert_equal(after.data[:3], before.data[:3])
    np.testing.assert_equal(after.get_artifacts()[:3], before.get_artifacts()[:3])
    assert before.bad_counts[:3].tolist() == [0, 1, 0]
    assert not np.array_equal(after.data, before.data)
