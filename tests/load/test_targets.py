import numpy as np
import pytest

from eegdrive_bids.bids.metadata import METADATA_FILE, DatasetMetadata
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.scales import Scale, get_standard_scales
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.preprocessing.settings import FeatureSettings
from tests.load.bids_datasets import (
    add_recording,
    build_event,
    generate_eeg,
    write_rated_dataset,
    write_tsv,
)


@pytest.fixture(scope="module")
def unrated_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("unrated")
    events = [
        build_event(0, 10, "rest", rt=0.4, level="10"),
        build_event(10, 10, "city", rt=0.8, level="9"),
        build_event(20, 10, "highway", rt=None, level=None),
        build_event(31, None, "brake", rt=None, level=None),
        build_event(35, 0, "horn", rt=None, level=None),
    ]
    add_recording(root, "sub-1_task-manual", events=events)
    add_recording(root, "sub-1_task-auto", generate_eeg(20))
    times = {"manual": "2020-01-01T09:00:00", "auto": "2020-01-01T10:00:00"}
    scans = [{"filename": f"eeg/sub-1_task-{t}_eeg.vhdr", "acq_time": times[t]} for t in times]
    write_tsv(root / "sub-1/sub-1_scans.tsv", scans)
    return root


@pytest.mark.parametrize(
    ("target", "onsets", "labels"),
    [
        ("trial_type=highway,rest", [0, 20], [1, 0]),
        ("trial_type = rest, city + highway", [0, 10, 20], [0, 1, 1]),
        ("rt>=0.8", [0, 10], [0, 1]),
        ("level", [0, 10], [1, 0]),
        ("task=manual,auto", [0, 10, 20, 30, 0, 10], [0, 0, 0, 0, 1, 1]),
        ("task", [0, 10, 20, 30, 0, 10], [1, 1, 1, 1, 0, 0]),
    ],
)
def test_classes_from_column_or_task(unrated_root, target, onsets, labels):
    dataset = open_windowed_dataset(unrated_root, targets=[target])
    assert dataset.windows["onset"].tolist() == onsets
    assert dataset.get_labels(dataset.targets[0]).tolist() == labels
    assert dataset.windows["task"][0] == "manual"


def test_order_from_acquisition_times(unrated_root):
    dataset = open_windowed_dataset(unrated_root, require_targets=False)
    assert dataset.targets == ()
    assert dataset.ratings.empty
    assert dataset.windows["session_time"].tolist() == [0, 10, 20, 30, 40, 50]


def test_fixed_order_conditions(unrated_root):
    targets = ["task=auto,manual", "trial_type=rest,city", "trial_type=city,rest+highway"]
    assert open_windowed_dataset(unrated_root, targets=targets).fixed_order == tuple(targets[:2])


def test_task_named_like_event_is_unlabeled(tmp_path):
    add_recording(tmp_path, "sub-1_task-rest")
    add_recording(
        tmp_path, "sub-1_task-x", events=[build_event(0, 10, "rest"), build_event(10, 10, "city")]
    )
    assert (
        open_windowed_dataset(tmp_path, targets=["trial_type=rest,city"])
        .windows["task"]
        .eq("x")
        .all()
    )


def test_event_without_duration(unrated_root):
    target = ["trial_type=brake,horn"]
    with pytest.raises(EegdriveError, match="an event without a duration labels one window"):
        open_windowed_dataset(unrated_root, targets=target)
    dataset = open_windowed_dataset(
        unrated_root, targets=target, settings=FeatureSettings(window_seconds=2)
    )
    assert dataset.windows["onset"].tolist() == [31, 35]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (None, r"(?s)has no ratings.*trial_type: brake, city, .*task: auto, manual"),
        ("fatigue", "Unknown target 'fatigue'.*trial_type, rt, level, task"),
        ("trial_type", "does not have two values: it has brake, city"),
        ("trial_type=rest", "does not name two classes"),
        ("trial_type=rest,citty", "Did you mean 'city'"),
        ("trial_type=rest,city+rest", "in both classes"),
        ("rt>=fast", "needs an events column and a number"),
        ("trial_type>=1", "line 2: trial_type is 'rest'"),
    ],
)
def test_invalid_target(unrated_root, target, message):
    with pytest.raises(EegdriveError, match=message):
        open_windowed_dataset(unrated_root, targets=[target] if target else None)


def test_scale_with_custom_threshold(tmp_path):
    write_rated_dataset(tmp_path)
    dataset = open_windowed_dataset(tmp_path, targets=["valence", "valence>=5"])
    np.testing.assert_equal(dataset.get_labels("valence>=5"), [0, 0, np.nan, np.nan])


def test_classes_from_session(tmp_path):
    for seed, session in enumerate("abcd"):
        add_recording(tmp_path, f"sub-1_ses-{session}_task-x", generate_eeg(10, seed=seed))
    dataset = open_windowed_dataset(tmp_path, targets="session=b,a+c")
    assert dataset.windows["scenario"].tolist() == ["a", "b", "c"]
    assert dataset.get_labels("session=b,a+c").tolist() == [1, 0, 1]


def test_numeric_column_is_continuous(tmp_path):
    events = [
        build_event(10 * n, 10, "trial", rt=rt) for n, rt in enumerate([0.4, 1.25, "NA", 0.7])
    ]
    add_recording(tmp_path, "sub-1_task-x", events=events)
    dataset = open_windowed_dataset(tmp_path, targets="rt")
    assert dataset.scales["rt"].continuous
    assert dataset.windows["rt"].tolist() == [0.4, 1.25, 0.7]


def test_measured_windows_beside_ratings(tmp_path):
    extra = [build_event(10 * n, 10, "measured_window", lane=n / 4) for n in range(4)]
    write_rated_dataset(tmp_path, extra=extra)
    scales = get_standard_scales() | {"lane": Scale(continuous=True, min=0, unit="m")}
    (tmp_path / METADATA_FILE).write_text(DatasetMetadata(scales=scales).model_dump_json())
    dataset = open_windowed_dataset(tmp_path, targets="lane")
    assert dataset.windows["lane"].tolist() == [0, 0.25, 0.5, 0.75]
    assert dataset.scales["lane"].unit == "m"
    assert dataset.ratings["fatigue"].tolist() == [1, 3]
