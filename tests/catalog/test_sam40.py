import struct

import numpy as np
import pytest
from scipy.io import savemat

from eegdrive_bids import EegdriveError, convert_study, load_features

HEADER = [["Subject No.", "Trial_1"], ["", *["Maths", "Symmetry", "Stroop"] * 3]]


def write_xls(path, rows):
    """A BIFF2 worksheet: the records BOF, CODEPAGE, LABEL or NUMBER for each cell, and EOF."""
    records = [(0x09, struct.pack("<2H", 2, 0x10)), (0x42, struct.pack("<H", 1252))]
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            is_text = isinstance(cell, str)
            value = bytes([len(cell), *cell.encode()]) if is_text else struct.pack("<d", cell)
            records.append((4 if is_text else 3, struct.pack("<2H3x", row, column) + value))
    records.append((0x0A, b""))
    path.write_bytes(b"".join(struct.pack("<2H", code, len(data)) + data for code, data in records))


@pytest.fixture
def source(tmp_path):
    source, rng = tmp_path / "Data", np.random.default_rng(0)
    for directory in ("raw_data", "filtered_data"):
        (source / directory).mkdir(parents=True)
        for task, trial in [("Relax", 1), ("Arithmetic", 1), ("Mirror_image", 2), ("Stroop", 3)]:
            path = source / directory / f"{task}_sub_12_trial{trial}.mat"
            savemat(path, {"Data": rng.normal(0, 20, (2, 3200))})
    (source / "Coordinates.locs").write_text("1\t0\t0\t  Cz\n2\t0\t0.25\t  Fz\n\n")
    write_xls(source / "scales.xls", [*HEADER, [1, *[10] * 8, ""], [12, *range(1, 10)]])
    return source


def test_published_layout_loads(source, convert_with_recipe):
    root = convert_with_recipe(source, "sam40")
    for target, expected in [
        ("cognitive_load", {"relax": 0, "arithmetic": 1}),
        ("stress", {"arithmetic": 1, "mirror": 5, "stroop": 9}),
    ]:
        windows = load_features(root, target, binary=False).get_metadata()
        assert dict(zip(windows["task"], windows["target"], strict=True)) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([HEADER[0], HEADER[1][::-1]], "row 2: got"),
        ([*HEADER, [12, *range(3, 12)]], "row 3: got .*11"),
        ([*HEADER, *[[12, *range(1, 10)]] * 2], "row 4: got"),
        ([], "scales.xls cannot be read"),
    ],
)
def test_invalid_ratings_are_reported(source, tmp_path, rows, message):
    write_xls(source / "scales.xls", rows)
    with pytest.raises(EegdriveError, match=message):
        convert_study(source, tmp_path / "bids", recipe="sam40")


def test_channel_count_must_match_the_positions(source, tmp_path):
    (source / "Coordinates.locs").write_text("1 0 0 Cz\n")
    with pytest.raises(EegdriveError, match=r"shape \(2, 3200\), not the 1 channels"):
        convert_study(source, tmp_path / "bids", recipe="sam40")
