import pickle

import mne
import numpy as np
import pandas as pd
import pytest

from eegdrive_bids import (
    EegdriveError,
    FeatureSettings,
    convert_study,
    describe_dataset,
    load_features,
    load_windows,
    open_dataset,
    write_features,
)
from eegdrive_bids.preprocessing.pipeline import preprocess_raw
from eegdrive_bids.readers.registry import read_recording
from tests.load.bids_datasets import (
    add_recording,
    build_event,
    build_raw_array,
    compute_band_power,
    cut_windows,
    filter_eeg,
    generate_eeg,
    write_metadata,
    write_rated_dataset,
)

# braindecode's own use of pandas, which Python hides outside tests.
pytestmark = pytest.mark.filterwarnings("ignore:The .* keyword in:DeprecationWarning")

WINDOWS = cut_windows(filter_eeg(generate_eeg()), [0, 10, 20, 30])


@pytest.fixture(scope="module")
def bids_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("loading") / "étude one"
    write_rated_dataset(root)
    data = generate_eeg(seed=1)
    data[0], data[:, 100] = 0, np.nan
    add_recording(root, "sub-02_task-drive", data, [build_event(0, 40, fatigue=5, valence=1)])
    add_recording(root, "sub-03_task-drive", events=[build_event(0, 40, fatigue=5, nausea=3)])
    write_metadata(root, synthetic=True)
    return root


def stack_windows(dataset):
    return np.stack([window for window, _, _ in dataset])


@pytest.mark.parametrize(
    ("load", "expected"), [(load_windows, WINDOWS), (load_features, compute_band_power(WINDOWS))]
)
def test_braindecode_datasets_match_scipy(bids_root, load, expected):
    from torch.utils.data import DataLoader

    dataset = load(str(bids_root), "fatigue")
    from braindecode.datasets import BaseConcatDataset

    assert type(dataset) is BaseConcatDataset
    assert dataset.get_metadata()["target"].tolist() == [0, 0, 1, 1, 1, 1, 1]
    first = dataset.split("subject")["01"]
    first[0][0][:] = 0  # a caller's edit must not reach the store
    x, y, _ = next(iter(DataLoader(first, batch_size=4)))
    assert (str(x.dtype), str(y.dtype)) == ("torch.float32", "torch.int64")
    np.testing.assert_allclose(x.numpy(), expected, rtol=1e-4, atol=1e-4)
    # The same through MNE, which serves the windows once their Raw has been asked for.
    assert first.datasets[0].raw.info["sfreq"] == expected.shape[2] / 10
    np.testing.assert_equal(stack_windows(first), x.numpy())


def test_pickled_dataset_excludes_samples(bids_root):
    dataset = load_windows(bids_root, sfreq=100)
    sent = pickle.dumps(dataset)
    assert len(sent) < dataset[0][0].nbytes
    assert stack_windows(pickle.loads(sent)).shape == (7, 8, 1000)


@pytest.mark.filterwarnings("ignore:Applying preprocessors")
def test_braindecode_preprocessing(bids_root):
    dataset = load_windows(bids_root, subject="sub-01")
    from braindecode.preprocessing import Preprocessor, preprocess

    with mne.use_log_level("error"):
        steps = [Preprocessor("pick", picks=["Cz"], apply_on_array=False), Preprocessor(np.abs)]
        preprocess(dataset, steps)
    np.testing.assert_allclose(stack_windows(dataset), np.abs(WINDOWS[:, [5]]), atol=1e-4)


@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")  # in braindecode's reader
def test_braindecode_save_load_and_fit(bids_root, tmp_path):
    dataset = load_windows(bids_root, "fatigue", sfreq=64)
    from braindecode import EEGClassifier
    from braindecode.datautil import load_concat_dataset

    classifier = EEGClassifier("ShallowFBCSPNet", train_split=None, batch_size=4, classes=[0, 1])
    assert classifier.fit(dataset, y=None, epochs=1).predict_proba(dataset).shape == (7, 2)
    with mne.use_log_level("error"):
        dataset.save(tmp_path)
        np.testing.assert_equal(
            stack_windows(load_concat_dataset(tmp_path, True)), stack_windows(dataset)
        )


def test_target_shapes_and_types(bids_root, caplog):
    def load_targets(*arguments, **options):
        return np.array([y for _, y, _ in load_features(bids_root, *arguments, **options)])

    assert load_targets().tolist() == [-1] * 7
    assert load_targets("valence").tolist() == [1, 1, 0, 0, 0]
    assert "Omitted 2 windows that lack a label for valence" in caplog.text
    rated = load_targets(["valence", "fatigue"], binary=False)
    assert rated.tolist() == [[4, 1]] * 2 + [[1, 5]] * 3
    assert rated.dtype == load_targets("fatigue", binary=False).dtype == np.float32


def test_window_after_missing_label(tmp_path):
    write_metadata(tmp_path)
    events = [build_event(0, 30, fatigue=None), build_event(30, 10, fatigue=4)]
    add_recording(tmp_path, "sub-01_task-drive", events=events)
    np.testing.assert_allclose(
        stack_windows(load_windows(tmp_path, "fatigue")), WINDOWS[3:], atol=1e-4
    )


def test_features_command(bids_root, tmp_path, eegdrive):
    out = tmp_path / "new directory" / "features.csv"
    result = eegdrive("features", bids_root, "--out", out, "--subject", "01")
    assert (result.returncode, result.stderr) == (0, "")
    assert "4 windows of synthetic data" in result.stdout
    lines = out.read_text().splitlines()
    assert lines[0].startswith("subject,scenario,task,onset,fatigue,valence,synthetic,Fp1_delta,")
    assert lines[3].startswith("01,,drive,20.0,3,,True,")
    power = pd.read_csv(out).loc[:, "Fp1_delta":]
    np.testing.assert_allclose(power, compute_band_power(WINDOWS).reshape(4, -1), rtol=1e-4)


@pytest.mark.parametrize("out", ["", "data.eeg", "file/features.csv"])
def test_invalid_output_is_rejected_before_loading(tmp_path, out):
    (tmp_path / "file").touch()
    with pytest.raises(EegdriveError, match=r"is a directory|must end in \.csv|Cannot write"):
        write_features(tmp_path / "no dataset", tmp_path / out)


def test_describe_dataset_counts(bids_root, eegdrive):
    description = describe_dataset(bids_root)
    assert description.people.round(2).values.tolist() == [
        ["01", 1, 0.67, 4, 0, ""],
        ["02", 1, 0.5, 3, 1, "Fp1"],
    ]
    assert description.classes.iloc[1].tolist() == ["01", "", "valence", 0, 2, 2]
    printed = eegdrive("info", bids_root).stdout
    assert printed == f"{description}\n"
    for expected in ("(synthetic data)", "2 included, 1 excluded", "reported nausea 3", "0/3"):
        assert expected in printed


def test_describe_dataset_without_ratings(tmp_path):
    add_recording(
        tmp_path, "sub-1_task-x", events=[build_event(0, 10, "rest"), build_event(10, 10, "drive")]
    )
    assert "trial_type: drive, rest" in str(describe_dataset(tmp_path))


def test_simulated_study(study_bids):
    dataset = load_features(study_bids, "fatigue", scenario="active", complexity="low")
    assert dataset[0][0].shape == (20, 5)
    assert set(dataset.description["task"]) == {"drivelow"}
    assert dataset.get_metadata().groupby("subject").size().max() == 24
    assert dataset.get_metadata()["session_time"].notna().all()


def test_real_eeg_matches_scipy(eegmat_bids, test_data):
    dataset = load_features(eegmat_bids, "cognitive_load")
    metadata = dataset.get_metadata()
    assert (len(dataset), metadata["target"].sum()) == (430, 108)

    first = dataset.datasets[0]
    raw = mne.io.read_raw(test_data / "eegmat/Subject00_1.edf", verbose="error")
    # The file ends in 2 s of padding, which is outside the filtered segment.
    data = raw.get_data(["EEG Fp1", "EEG T3"])[:, :-1000]
    expected = compute_band_power(
        cut_windows(filter_eeg(data, 500), first.metadata["onset"], 500), 500
    )
    picks = [first.raw.ch_names.index(name) for name in ("Fp1", "T7")]
    np.testing.assert_allclose(stack_windows(first)[:-1, picks], expected[:-1], rtol=1e-4)


def test_layout_is_pybids(bids_root):
    from bids import BIDSLayout

    dataset = open_dataset(bids_root, subject=1)
    assert "layout" not in vars(dataset)
    assert isinstance(dataset.layout, BIDSLayout)
    assert dataset.layout.get_subjects() == ["01", "02", "03"]


def test_get_arrays_omits_unlabeled_windows(bids_root):
    x, y, metadata = open_dataset(bids_root).get_arrays(target="valence", input="log_band_power")
    assert (y.tolist(), y.dtype) == ([1, 1, 0, 0, 0], np.int64)
    assert metadata["subject"].tolist() == ["01", "01", "02", "02", "02"]
    assert metadata["onset"].tolist() == [0, 10, 10, 20, 30]
    np.testing.assert_allclose(x[:2], np.log(compute_band_power(WINDOWS[:2])), atol=1e-4)


@pytest.mark.parametrize(
    ("input_type", "shape"),
    [
        ("band_power", (8, 5)),
        ("covariances", (8, 8)),
        ("log_covariances", (5, 8, 8)),
        ("raw", (8, 1000)),
    ],
)
def test_get_arrays_input_shapes(bids_root, input_type, shape):
    dataset = open_dataset(bids_root, subject="01")
    x, y, _ = dataset.get_arrays(["valence", "fatigue"], input_type, binary=False, sfreq=100)
    assert (x.shape, y.tolist()) == ((2, *shape), [[4, 1]] * 2)


def test_get_arrays_with_unknown_input(bids_root):
    with pytest.raises(EegdriveError, match="Did you mean 'band_power'"):
        open_dataset(bids_root).get_arrays("fatigue", "bandpower")


def test_repr_and_channel_positions_before_raw_access(bids_root):
    recording = load_windows(bids_root).datasets[0]
    assert "250" in repr(recording)
    positions = recording.ch_pos
    np.testing.assert_allclose(positions, [ch["loc"][:3] for ch in recording.raw.info["chs"]])


def test_prediction_windows_match_converted_windows(tmp_path):
    data = generate_eeg(80)
    data[2], data[:, 3000:3100] = 0.01, np.nan
    descriptions = ["BAD", "BAD blink", "BAD_muscle", "bad weather"]
    raw = build_raw_array(data).set_annotations(mne.Annotations([31, 42, 53, 64], 1, descriptions))
    path = tmp_path / "study" / "P01_active_eeg.fif"
    path.parent.mkdir()
    raw.save(path, verbose="error")
    (path.parent / "ratings.csv").write_text("subject,scenario,minute,fatigue\nP01,active,1:20,4\n")
    (path.parent / "study.toml").write_text(
        'name = "Study"\nauthors = ["Lab"]\nline_frequency = 50\nrating_interval = 80\n'
        'recordings = "{subject}_{scenario}_eeg.fif"\nratings = "ratings.csv"\n'
    )
    convert_study(path.parent, tmp_path / "bids")
    x, _, metadata = open_dataset(tmp_path / "bids").get_arrays("fatigue", "raw")
    windows = preprocess_raw(
        read_recording(path),
        channels=raw.ch_names,
        sfreq=250,
        line_frequency=50,
        settings=FeatureSettings(),
    )
    assert metadata["onset"].tolist() == windows.onsets.tolist() == [0, 20, 60, 70]
    assert windows.bad_channels == ("Fz",)
    np.testing.assert_allclose(x, windows.data, atol=0.01)
