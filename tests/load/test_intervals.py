import math

import mne
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eegdrive_bids import EegdriveError, FeatureSettings
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.load.intervals import Interval, locate_windows, report_unused_time
from tests.load.bids_datasets import (
    add_recording,
    build_event,
    build_raw_array,
    generate_eeg,
    write_metadata,
)


def test_rounded_duration():
    starts, _ = locate_windows([Interval(0.0011, 119.99999, (1,))], 500, 5000, 10**6)
    assert starts.tolist() == list(range(1, 60_000, 5000))


def test_overlapping_intervals_of_different_targets():
    intervals = [Interval(0, 2, (1, math.nan)), Interval(0, 2, (math.nan, 0))]
    assert locate_windows(intervals, 100, 100, 1000)[1].tolist() == [0, 1, 0, 1]


def test_overlapping_intervals_of_one_class():
    intervals = [Interval(onset, 2, (1,)) for onset in range(6)]
    assert locate_windows(intervals, 100, 200, 1000)[0].tolist() == [0, 200, 400]


@given(st.lists(st.tuples(st.integers(-9, 60), st.integers(0, 30), st.booleans()), min_size=1))
def test_windows_of_random_intervals(rows):
    intervals = sorted(Interval(onset, duration, (float(high),)) for onset, duration, high in rows)
    starts, interval_indices = locate_windows(intervals, 10, 40, 500)
    assert (np.diff(starts) >= 40).all()
    for start, position in zip(starts / 10, interval_indices, strict=True):
        onset, duration, label, _ = intervals[position]
        assert max(onset, 0) <= start <= min(onset + duration, 50) - 4
        assert (start - onset) % 4 == 0
        for other in intervals:
            shared = min(start + 4, other.onset + other.duration) - max(start, other.onset)
            assert shared <= 0 or other.values == label


@pytest.mark.parametrize("window_seconds", [None, 10])
def test_rating_at_minute_zero_labels_no_window(tmp_path, window_seconds):
    write_metadata(tmp_path)
    events = [build_event(0, 0, fatigue=1), build_event(0, 40, fatigue=4)]
    add_recording(tmp_path, "sub-1_task-drive", events=events)
    dataset = open_windowed_dataset(
        tmp_path, settings=FeatureSettings(window_seconds=window_seconds)
    )
    assert dataset.windows["onset"].tolist() == [0, 10, 20, 30]
    assert dataset.windows["fatigue"].tolist() == [4] * 4
    assert dataset.ratings["fatigue"].tolist() == [1, 4]


@pytest.mark.parametrize("name", ["bad", "bad_weather"])
def test_class_name_is_not_bad_annotation(tmp_path, name):
    events = [build_event(0, 10, "good"), build_event(10, 30, name), build_event(31, 1, "BAD")]
    directory = add_recording(tmp_path, "sub-1_task-x", events=events, file_format="edf")
    raw = build_raw_array(generate_eeg()).set_annotations(mne.Annotations([10], [30], [name]))
    raw.export(directory / "sub-1_task-x_eeg.edf", overwrite=True, verbose="error")
    dataset = open_windowed_dataset(tmp_path, targets=[f"trial_type=good,{name}"])
    assert dataset.windows["onset"].tolist() == [0, 10, 20]
    assert dataset.get_labels(dataset.targets[0]).tolist() == [0, 1, 1]
    assert open_windowed_dataset(tmp_path, require_targets=False).windows["onset"].tolist() == [0]


def test_interval_one_sample_short():
    intervals = [Interval(0, 19.996, (0,)), Interval(20, 19.996, (1,))]
    assert locate_windows(intervals, 250, 2500, 10_000)[0].tolist() == [0, 2500, 5000, 7500]
    assert locate_windows(intervals, 250, 2500, 9999)[0].tolist() == [0, 2500, 5000]


def test_short_events_label_one_window(tmp_path):
    events = [build_event(1, 0.004, "a"), build_event(5, 0.5, "b"), build_event(9, 1.5, "b")]
    add_recording(tmp_path, "sub-1_task-x", events=events)
    settings = FeatureSettings(window_seconds=2)
    dataset = open_windowed_dataset(tmp_path, targets="trial_type=a,b", settings=settings)
    assert dataset.windows["onset"].tolist() == [1, 5]


def test_report_unused_time(caplog):
    alternating = [Interval(1.5 * number, 2, (number % 2,)) for number in range(4)]
    with pytest.raises(EegdriveError, match="All 4 windows of 2 s overlap an event of another"):
        report_unused_time([(alternating, 60)], 100, 200)
    report_unused_time([([Interval(0, 60, (0,))], 60)], 100, 200)
    assert not caplog.text
    report_unused_time([([*alternating, Interval(10, 5, (0,))], 60)], 100, 200)
    assert "4 windows of 2 s overlap" in caplog.text
    assert "7.5 of 11.5 s of labeled time" in caplog.text
