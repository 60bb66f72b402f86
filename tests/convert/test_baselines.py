import pytest

from eegdrive_bids import EegdriveError
from eegdrive_bids.load.index import DatasetIndex
from tests.convert.lab import HIGH, LOW, P02, Lab


def test_baselines_are_converted_unrated_and_ordered_by_start_time(tmp_path):
    lab = Lab(tmp_path).fill()
    lab.configure(baselines="eeg/*_{subject}_{scenario}_rest{run}.easy")
    for run, minute in enumerate((5, 15, 25), 1):
        lab.record(f"P01_active_rest{run}", minute)
    lab.convert()
    index = DatasetIndex(lab.bids)
    preceding = {
        drive.name: [recording.task for recording in baselines]
        for drive, baselines in index.find_preceding_baselines().items()
        if drive.rated_lines
    }
    assert preceding == {HIGH: ["baseline"], LOW: ["baseline", "baselinerun2"], P02: []}
    assert [index.timings[r].order for r in index.recordings if r.rated_lines] == [1, 2, 1]
    assert set(lab.convert().values()) == {"keep"}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("eeg/*_{subject}_rest.easy", "in both baselines and recordings"),
        ("eeg/*_{subject}_{scenario}_rest.easy", "No recording"),
        ("eeg/*_{subject}_{scenario}_{complexity}.easy", "Every recording"),
    ],
)
def test_invalid_baselines_pattern_is_refused(tmp_path, pattern, message):
    lab = Lab(tmp_path).fill()
    lab.configure(baselines=pattern)
    with pytest.raises(EegdriveError, match=message):
        lab.convert()
