import numpy as np
import pytest
from scipy.io import savemat

from eegdrive_bids import EegdriveError, convert_study, load_features, pack_dataset
from eegdrive_bids.catalog.fetch import get_cached_root
from eegdrive_bids.catalog.registry import plan_recipe

LABELS = [1, 0, -1, -1, 0, 1, -1, 0, 1, 1, 0, -1, 0, 1, -1]


def write_session(path, clips, channels=62):
    """Clip N has N times the amplitude of the first, and the keys are in alphabetical order."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).normal(0, 5, (channels, 2001))
    savemat(path, dict(sorted((f"zqx_eeg{n}", noise * n) for n in range(1, clips + 1))))


@pytest.fixture
def seed(tmp_path):
    directory = tmp_path / "SEED" / "SEED_EEG" / "Preprocessed_EEG"
    write_session(directory / "2_20140404.mat", 15)
    savemat(directory / "label.mat", {"label": np.array([LABELS], np.int16)})
    return directory


def test_seed_clips_keep_their_order_and_labels(
    seed, convert_with_recipe, read_files, tmp_path, caplog
):
    root = convert_with_recipe(seed.parents[1], "seed")
    features = load_features(root, target="valence", binary=False)
    assert features.get_metadata()["target"].tolist() == LABELS
    power = np.array([features[index][0].sum() for index in range(15)])
    np.testing.assert_allclose(np.sqrt(power / power[0]), range(1, 16), rtol=1e-3)
    assert features[0][0].shape == (60, 5)  # CB1 and CB2 have no template position.
    # White noise of 25 µV² reaches to 100 Hz, and alpha is 4 Hz wide.
    assert features[0][0][:, 2].mean() == pytest.approx(1, rel=0.1)
    text = b"".join(data for name, data in read_files(root).items() if not name.endswith(".eeg"))
    assert b"zqx" not in text
    assert b"20140404" not in text
    pack_dataset(root, tmp_path / "site")
    assert "no redistribution: do not upload it" in caplog.text


def test_seed_sessions_are_in_date_order(seed):
    for name in ["2_20131030.mat", "10_20150101.mat"]:
        (seed / name).touch()
    planned = plan_recipe("seed", seed).recordings
    assert {
        (recording.subject, recording.session, recording.sources[0].stem) for recording in planned
    } == {
        ("02", "1", "2_20131030"),
        ("02", "2", "2_20140404"),
        ("10", "1", "10_20150101"),
    }


def test_seed_iv_loads_by_name_once_converted_into_the_cache(tmp_path, convert_with_recipe, caplog):
    write_session(tmp_path / "SEED_IV" / "eeg_raw_data" / "2" / "1_20161125.mat", 24)
    get_cached_root("seed-iv").parent.mkdir(parents=True)
    convert_with_recipe(tmp_path / "SEED_IV", "seed-iv").rename(get_cached_root("seed-iv"))
    windows = load_features("seed-iv", target="valence").get_metadata()
    assert windows["task"].tolist()[:5] == ["fear", "sad", "happy", "neutral", "neutral"]
    assert windows["target"].tolist()[:5] == [0, 0, 1, 1, 1]
    assert windows["task"].value_counts().tolist() == [6, 6, 6, 6]
    assert "only 1 of 15 subjects" in caplog.text


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(b""), "mat cannot be read"),
        (lambda path: write_session(path, 14), "must hold the 15 arrays"),
        (lambda path: write_session(path, 15, channels=3), r"shape \(3, 2001\)"),
        (lambda path: path.with_name("label.mat").unlink(), "label.mat is missing"),
        (lambda path: savemat(path.with_name("label.mat"), {"label": [2]}), r"but has \[2\]"),
    ],
)
def test_corrupt_file_error_message(seed, tmp_path, corrupt, message):
    corrupt(seed / "2_20140404.mat")
    with pytest.raises(EegdriveError, match=message):
        convert_study(seed, tmp_path / "bids", recipe="seed")
