import mne
import numpy as np
import pytest

from eegdrive_bids import EegdriveError, FeatureSettings, open_dataset
from tests.load.bids_datasets import NAMES, build_raw_array, write_rated_dataset
from tests.preprocessing.test_quality import CLEAN, TIMES, preprocess


def write_function(directory, body):
    path = directory / "clean.py"
    path.write_text("import mne\ndef clean(raw):\n    " + body.replace("\n", "\n    "))
    return f"{path}:clean"


def test_ica_removes_blinks_and_keeps_alpha():
    eeg = CLEAN + np.outer(np.arange(8) / 7, 15e-6 * np.sin(2 * np.pi * 10 * TIMES))
    blinks = 200e-6 * np.exp(-(((TIMES % 2.3 - 1) / 0.08) ** 2))
    data = eeg + np.outer([1, 0.4, 0.4, 0.4, 0.1, 0.1, 0.1, 0], blinks)
    cleaned = preprocess(data, clean="ica")
    actual, expected = cleaned.get_band_power().mean(0), preprocess(eeg).get_band_power().mean(0)
    assert preprocess(data).get_band_power()[:, 0, 0].min() > 10 * expected[0, 0]
    assert actual[0, 0] < 1.5 * expected[0, 0]
    np.testing.assert_allclose(actual[5:, 2], expected[5:, 2], rtol=0.15)
    np.testing.assert_equal(preprocess(data, clean="ica").data, cleaned.data)


def test_function_gets_volts_without_labels(tmp_path):
    data = CLEAN * 1e6
    data[5] *= 100
    annotations = mne.Annotations([0, 31], [30, 1], ["high", "BAD_high"])
    raw = build_raw_array(data).set_meas_date(0).set_annotations(annotations)
    clean = write_function(tmp_path, f"raw.save({str(tmp_path / 'seen_raw.fif')!r}, fmt='double')")
    np.testing.assert_allclose(preprocess(raw, clean=clean).data, preprocess(raw).data, atol=1e-3)
    seen = mne.io.read_raw(tmp_path / "seen_raw.fif", verbose="error")
    assert seen.annotations.description.tolist() == ["BAD_segment"]
    assert (seen.info["bads"], seen.info["meas_date"]) == (["Cz"], None)
    np.testing.assert_allclose(seen.get_data(0), CLEAN[:1])


def test_function_marks_bad_data(tmp_path):
    body = "raw.info['bads'] = ['Fz']\nraw.annotations.append(12, 1, 'BAD_mine')"
    windows = preprocess(CLEAN, clean=write_function(tmp_path, body))
    assert (windows.bad_channels, windows.drop_log[1]) == (("Fz",), "BAD_mine")


def test_source_is_in_cache_key(tmp_path):
    write_rated_dataset(root := tmp_path / "bids")
    expected = open_dataset(root).get_arrays()[0]
    for factor in (2, 3):
        body = f"assert not any(raw.filenames)\nreturn raw.copy().rescale({factor})"
        actual = open_dataset(root, clean=write_function(tmp_path, body)).get_arrays()[0]
        np.testing.assert_allclose(actual, factor**2 * expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return raw.crop(1)", "channels, rate and length"),
        ("return raw.get_data()", "must return None, or a Raw"),
        ("raise SystemExit(0)", "failed with SystemExit"),
        ("1 / 0", "failed with ZeroDivisionError"),
    ],
)
def test_invalid_function(tmp_path, body, message):
    with pytest.raises(EegdriveError, match=message):
        preprocess(CLEAN, clean=write_function(tmp_path, body))


def test_invalid_settings(tmp_path):
    with pytest.raises(EegdriveError, match="not causal"):
        preprocess(CLEAN, clean="ica", causal=True)
    with pytest.raises(EegdriveError, match="needs 8 scalp channels"):
        preprocess(build_raw_array(CLEAN[:4], names=NAMES[:4]), NAMES[:4], clean="ica")
    with pytest.raises(EegdriveError, match="does not exist"):
        preprocess(CLEAN, clean="missing.py:clean")
    with pytest.raises(EegdriveError, match="defines no function 'cleaner'"):
        preprocess(CLEAN, clean=write_function(tmp_path, "pass") + "er")
    with pytest.raises(EegdriveError, match="must be 'ica' or"):
        open_dataset(tmp_path, clean="asr")


def test_stored_settings_omit_directory():
    assert '"clean":"a.py:f"' in FeatureSettings(clean="/home/name/a.py:f").model_dump_json()
