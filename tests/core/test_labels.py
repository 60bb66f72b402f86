import pytest

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.labels import select_subjects


@pytest.mark.parametrize(
    ("requested", "labels", "expected"),
    [
        ("p01", ["P01", "P02"], ["P01"]),
        (["sub-P2", 1], ["P01", "P02"], ["P01", "P02"]),
        (["0", "7", "07"], ["00", "07"], ["00", "07"]),
        ("a1", ["A1", "a1"], ["a1"]),
    ],
)
def test_select_subjects(requested, labels, expected):
    assert select_subjects(requested, labels) == expected


@pytest.mark.parametrize(
    ("requested", "message"), [("1", "could be C01 or P01"), ("P3", "Unknown"), ([], "empty")]
)
def test_select_subjects_without_unique_match(requested, message):
    with pytest.raises(EegdriveError, match=message):
        select_subjects(requested, ["C01", "P01"])
