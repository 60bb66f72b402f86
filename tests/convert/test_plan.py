"""Plans that do not come from a study.toml."""

import json
from functools import partial

import pytest

from eegdrive_bids import EegdriveError
from eegdrive_bids.bids.metadata import DatasetMetadata
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.convert.writer import write_plan
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.readers.registry import read_recording


def read_rated_recording(path, value):
    return RatedRecording(read_recording(path), [RatedInterval(0, 2, {"delay": value})])


def test_continuous_scale(empty_lab):
    lab, path = empty_lab, empty_lab.record("P01")
    metadata = DatasetMetadata(scales={"delay": Scale(continuous=True, min=0, unit="s")})

    def write_value(value):
        planned = PlannedRecording("1", "a", (path,), partial(read_rated_recording, path, value))
        write_plan(Plan("Study", 60, [planned], metadata), lab.bids)

    write_value(0.625)
    assert lab.read_rows("*_events.tsv") == ["0 2 rated_interval 0.625"]
    columns = json.loads((lab.bids / "events.json").read_text())
    assert columns["delay"] == {"Description": "Delay", "Units": "s"}
    with pytest.raises(EegdriveError, match=r"delay is -0\.5 at 0 s"):
        write_value(-0.5)
