import contextlib
import shutil
import zipfile

import mne
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier

from eegdrive_bids import EegdriveError, FeatureSettings, benchmark, predict, read_raw_easy, train

CHANNELS = ["T7", "T8", "F7", "Fpz"]
OPTIONS = {"channels": CHANNELS, "epochs": 1, "device": "cpu", "jobs": 1}
TRAINING_SELECTION = {"subjects": ["P02", "P03", "P04"], "scenario": "active"}
RENAME = {"EXT": "Fpz"}
PLUGINS = """
import pathlib
import torch
from sklearn.linear_model import LogisticRegression

pathlib.Path(__file__).with_name("was-run").touch()

class Linear(LogisticRegression):
    pass

def build_network(n_features):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(n_features, 1))
"""


@pytest.fixture(scope="module")
def drives(study_folder):
    """P01's active drives, in time order."""
    return sorted(study_folder.glob("eeg/*_P01_active_*.easy"))


@pytest.fixture(scope="module")
def bundle(study_bids, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundle") / "logistic.zip"
    return train(study_bids, "logistic", "valence", out, **OPTIONS, **TRAINING_SELECTION)


@pytest.mark.parametrize(
    ("model", "adapt"),
    [
        ("logistic", "none"),
        ("riemann", "session"),
        ("recommended", "causal"),
        ("transformer", "none"),
        ("transformer(layers=1, heads=2)", "none"),
        ("braindecode:EEGNet(sfreq=32, F1=4)", "session"),
        (RandomForestClassifier(10), "none"),
    ],
    ids=str,
)
def test_bundle_matches_benchmark(study_bids, drives, tmp_path, model, adapt):
    results = benchmark(study_bids, [model], "valence", adapt=adapt, **OPTIONS)
    expected = results.predictions.query("subject == 'P01' and test_scenario == 'active'")[:72]
    path = train(
        study_bids,
        model,
        "valence",
        tmp_path / "b.zip",
        adapt=adapt,
        **OPTIONS,
        **TRAINING_SELECTION,
    )
    actual = predict(path, drives, rename=RENAME)
    np.testing.assert_array_equal(actual["onset"], expected["onset"])
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=2e-3)


def test_other_rate_and_channel_order(bundle, drives):
    raw = read_raw_easy(drives[0]).rename_channels(RENAME).pick(CHANNELS[::-1])
    resampled = raw.copy().resample(1000, verbose="error")
    expected = predict(bundle, drives[0], rename=RENAME)["probability"]
    assert expected.std() > 0.02
    np.testing.assert_allclose(predict(bundle, resampled)["probability"], expected, atol=0.01)


def test_recording_with_another_line_frequency(bundle, drives):
    raw = read_raw_easy(drives[0]).rename_channels(RENAME).pick(CHANNELS)
    clean = mne.filter.notch_filter(raw.get_data(), 500, 60, method="iir", verbose="error")
    line_noise = 40e-6 * np.sin(2 * np.pi * 50 * raw.times)
    raw_50_hz = mne.io.RawArray(clean + line_noise, raw.info, verbose="error")
    difference = predict(bundle, raw_50_hz)["probability"] - predict(bundle, raw)["probability"]
    assert difference.abs().median() < 0.1


def test_missing_channels(bundle, drives):
    with pytest.raises(EegdriveError, match="lacks the channels Fpz"):
        predict(bundle, drives[0])


@pytest.mark.parametrize("name", ["Linear", "build_network"])
def test_bundle_runs_only_code_that_the_caller_names(study_bids, drives, tmp_path, name):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    model = f"{tmp_path / 'plugins.py'}:{name}"
    path = train(study_bids, model, "valence", tmp_path / "bundle.zip", **OPTIONS)
    (tmp_path / "was-run").unlink()
    with pytest.raises(EegdriveError, match="never chooses code"):
        predict(path, drives[0], rename=RENAME)
    assert not (tmp_path / "was-run").exists()
    assert len(predict(path, drives[0], rename=RENAME, model=model)) == 24


@pytest.mark.parametrize("corruption", ["empty", "truncated", "flipped", "other zip"])
def test_corrupt_bundle(bundle, drives, tmp_path, corruption):
    content, path = bundle.read_bytes(), tmp_path / "corrupt.zip"
    middle = len(content) // 2
    flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    path.write_bytes({"truncated": content[:-40], "flipped": flipped}.get(corruption, b""))
    if corruption == "other zip":
        zipfile.ZipFile(path, "w").close()
    with pytest.raises(EegdriveError, match="corrupt"):
        predict(path, drives[0], rename=RENAME)


def test_train_and_predict_commands_on_real_eeg(eegdrive, eegmat_bids, test_data, tmp_path):
    bundle, out = tmp_path / "mödel one.zip", tmp_path / "scores.csv"
    subjects = [f"--subject={number:02}" for number in range(1, 18)]
    options = ["--model", "recommended", "--target", "cognitive_load", "--out", bundle]
    assert eegdrive("train", eegmat_bids, *options, *subjects).returncode == 0
    process = eegdrive("predict", bundle, test_data / "eegmat" / "Subject00_2.edf", "--out", out)
    assert (process.returncode, process.stderr) == (0, "")
    benchmarked = benchmark(eegmat_bids, "recommended").predictions
    expected = benchmarked.query("model == 'recommended' and subject == '00' and y_true == 1")
    np.testing.assert_allclose(pd.read_csv(out)["probability"], expected["probability"], atol=1e-3)
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_unit_applies_to_a_raw_object(bundle, drives):
    raw = read_raw_easy(drives[0]).rename_channels(RENAME).pick(CHANNELS)
    microvolts = mne.io.RawArray(raw.get_data() * 1e6, raw.info, verbose="error")
    actual = predict(bundle, microvolts, unit="uV")["probability"]
    np.testing.assert_allclose(actual, predict(bundle, raw)["probability"], atol=1e-5)
    np.testing.assert_array_equal(microvolts.get_data(), raw.get_data() * 1e6)
    with pytest.raises(EegdriveError, match="Unknown unit 'kg'"):
        predict(bundle, raw, unit="kg")


def test_windows_far_outside_the_training_range_are_flagged(bundle, drives, caplog):
    raw = read_raw_easy(drives[0]).rename_channels(RENAME).pick(CHANNELS)
    assert not predict(bundle, raw)["out_of_range"].any()
    attenuated = mne.io.RawArray(
        raw.get_data() * np.where(raw.times < 120, 1, 0.15), raw.info, verbose="error"
    )
    table = predict(bundle, attenuated)
    assert table["out_of_range"].tolist() == (table["onset"] >= 120).tolist()
    assert f"{table['out_of_range'].sum()} of {len(table)} windows" in caplog.text


def test_cleaning_travels_in_the_bundle_and_runs_only_if_named(study_bids, drives, tmp_path):
    (tmp_path / "cleaning.py").write_text(
        "import pathlib\n"
        "pathlib.Path(__file__).with_name('was-run').touch()\n"
        "def halve(raw):\n    return raw.apply_function(lambda x: x / 2)\n"
    )
    clean = f"{tmp_path / 'cleaning.py'}:halve"
    options = OPTIONS | {"settings": FeatureSettings(clean=clean, reference="average")}
    results = benchmark(study_bids, "logistic", "valence", **options)
    assert str(tmp_path) not in results.provenance.model_dump_json()
    path = train(
        study_bids, "logistic", "valence", tmp_path / "b.zip", **options, **TRAINING_SELECTION
    )
    assert str(tmp_path).encode() not in path.read_bytes()
    (tmp_path / "was-run").unlink()
    with contextlib.chdir(tmp_path), pytest.raises(EegdriveError, match="never chooses code"):
        predict(path, drives, rename=RENAME)
    assert not (tmp_path / "was-run").exists()
    expected = results.predictions.query("subject == 'P01' and test_scenario == 'active'")[:72]
    actual = predict(path, drives, rename=RENAME, clean=clean)
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=2e-3)


def test_session_reference_includes_unlabeled_windows(study_bids, drives, tmp_path):
    bids_root = shutil.copytree(study_bids, tmp_path / "bids")
    for path in bids_root.glob("sub-P01/ses-active/eeg/*_events.tsv"):
        events = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)
        events.drop(events.index[events["trial_type"] == "rated_interval"][-1]).to_csv(
            path, sep="\t", index=False
        )
    options = OPTIONS | {"adapt": "session"}
    predictions = benchmark(bids_root, "logistic", "fatigue", **options).predictions
    expected = predictions.query("model == 'logistic' and subject == 'P01' and session == 'active'")
    path = train(
        bids_root, "logistic", "fatigue", tmp_path / "b.zip", **options, **TRAINING_SELECTION
    )
    actual = predict(path, drives, rename=RENAME).query("onset < 120")
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=2e-3)
