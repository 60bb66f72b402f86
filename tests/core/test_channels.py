import pytest

from eegdrive_bids.core.annotations import is_bad
from eegdrive_bids.core.channels import (
    PAPER_CHANNELS,
    check_common_labels,
    infer_channel_types,
    list_positioned_channels,
    map_scalp_channels,
)
from eegdrive_bids.core.errors import EegdriveError

BIOSEMI = [f"{bank}{number}" for bank in "ABCDEFGH" for number in range(1, 33)]
AUXILIARY = ["EXG1", "GSR1", "Erg1", "Resp", "Plet", "Temp", "COUNTER", "Battery Level", "GYROX"]
AUXILIARY += ["CQ_AF3", "ACC_X", "AccY", "Right AUX", "BIP1", "TIME_STAMP_s", "VREF"]


@pytest.mark.parametrize(
    "electrodes",
    [
        BIOSEMI,
        BIOSEMI[:128],
        ["1Z", "2Z", "1L", "2L", "1RB", "Cz"],
        [*map(str, range(1, 33)), "Fpz"],
        [f"E{number}" for number in range(1, 129)],
        list(PAPER_CHANNELS),
    ],
)
def test_cap_keeps_only_its_electrodes(electrodes):
    names = [*electrodes, *AUXILIARY]
    expected = ["eeg"] * len(electrodes) + ["misc"] * len(AUXILIARY)
    assert infer_channel_types(names, ["eeg"] * len(names)) == expected
    assert set(map_scalp_channels(tuple(names))) == set(electrodes)


def test_electrode_numbers_are_not_positions():
    assert list_positioned_channels(BIOSEMI) == []
    check_common_labels({"a": BIOSEMI, "b": BIOSEMI[:128]})
    with pytest.raises(EegdriveError, match=r"C3 is a 10-20 position in a, but .* in b"):
        check_common_labels({"a": PAPER_CHANNELS, "b": BIOSEMI})


@pytest.mark.parametrize(
    "description",
    [
        "New Segment/LostSamples: 12",
        "Comment/boundary",
        "Comment/BAD_blink",
        "Bad Interval/Userdefined",
    ],
)
def test_brainvision_bad_markers(description):
    assert is_bad(description)
    assert not is_bad("Comment/bad weather")
