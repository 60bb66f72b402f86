import numpy as np
import pytest
from scipy.io import savemat

from eegdrive_bids import EegdriveError, convert_study, load_features

PERCLOS = [0.1, 0.35, 0.69, 0.7]


def write_drive(source, name, perclos=PERCLOS):
    data = np.random.default_rng(list(name.encode())).normal(0, 20, (4 * 1600, 3))
    eeg = {"data": data, "chn": np.array(["FT7", "POZ", "O2"], object), "sample_rate": 200}
    for directory, content in [
        ("Raw_Data", {"EEG": eeg}),
        ("perclos_labels", {"perclos": np.c_[perclos]}),
    ]:
        (source / directory).mkdir(parents=True, exist_ok=True)
        savemat(source / directory / f"{name}.mat", content)


def test_published_layout_loads(tmp_path, convert_with_recipe, read_files):
    for name in ["5_20151012_night", "5_20141108_noon", "1_20151124_noon_2"]:
        write_drive(tmp_path / "source", name, PERCLOS[::-1] if "night" in name else PERCLOS)
    root = convert_with_recipe(tmp_path / "source", "seed-vig")
    windows = load_features(root, "perclos", subject="05", binary=False).get_metadata()
    assert windows["target"].tolist() == pytest.approx(PERCLOS + PERCLOS[::-1])
    assert windows["onset"].tolist() == [0, 8, 16, 24] * 2
    for binary, expected in [(True, [0, 1, 1, 1]), (False, [0, 1, 1, 2])]:
        features = load_features(root, "fatigue", subject="01", binary=binary)
        assert features.get_metadata()["target"].tolist() == expected
    assert not any(b"20151124" in content for content in read_files(root).values())


def test_invalid_files_are_reported_together(tmp_path):
    write_drive(tmp_path, "1_20151124_noon", PERCLOS[:3])
    write_drive(tmp_path, "2_20151124_noon", [0, 0, 35, 0])
    write_drive(tmp_path, "3_20151124_noon")
    write_drive(tmp_path, "4_20151124_noon")
    (tmp_path / "perclos_labels/3_20151124_noon.mat").unlink()
    savemat(tmp_path / "Raw_Data/4_20151124_noon.mat", {"de_LDS": np.ones(3)})
    with pytest.raises(EegdriveError) as failure:
        convert_study(tmp_path, tmp_path / "bids", recipe="seed-vig")
    for text in ["shape (6400, 3)", "perclos of 35", "3_20151124_noon.mat is missing", "'EEG'"]:
        assert text in str(failure.value)
