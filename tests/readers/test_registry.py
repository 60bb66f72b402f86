import subprocess
import sys

import numpy as np
import pytest

from eegdrive_bids import EegdriveError
from eegdrive_bids.readers.registry import read_device_metadata, read_recording
from tests.readers.vendor_files import generate_nanovolts, write_easy, write_nedf

SUFFIXES = [".edf", ".bdf", ".vhdr", ".set", ".fif"]


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".xdf", ".nedf", ".cnt", ".raw", ".docx"])
@pytest.mark.parametrize("content", [b"", b"subject,minute\n" * 99])
def test_invalid_content(tmp_path, suffix, content):
    path = tmp_path / f"a{suffix}"
    path.write_bytes(content)
    with pytest.raises(EegdriveError, match="cannot be read"):
        read_recording(path)


def test_implausible_unit_override_is_ignored(tmp_path):
    raw = read_recording(write_easy(tmp_path / "a.easy"), unit="uV")
    np.testing.assert_allclose(raw.get_data(), generate_nanovolts() * 1e-9)


PLUGIN = """
import numpy as np
from eegdrive_bids.readers.base import Reader, Signal

def read_array(path, options):
    names = path.with_suffix(".names").read_text().split()
    return Signal(np.load(path), names, ["eeg"] * len(names), 500)

READER = Reader((".npy",), read_array, lambda path: [path.with_suffix(".names")])
"""
PROGRAM = """
from pathlib import Path
from eegdrive_bids.readers.registry import SUFFIXES, list_recording_files, read_recording
print(SUFFIXES[-1], *list_recording_files(Path("a.npy")), *read_recording("a.npy").ch_names)
"""


def test_entry_point_reader(tmp_path):
    (tmp_path / "array_reader.py").write_text(PLUGIN)
    distribution = tmp_path / "array_reader-1.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: array-reader\nVersion: 1\n")
    (distribution / "entry_points.txt").write_text(
        "[eegdrive_bids.readers]\narray = array_reader:READER\nbroken = array_reader:read_array\n"
    )
    np.save(tmp_path / "a.npy", generate_nanovolts() * 1e-9)
    (tmp_path / "a.names").write_text("FP1 T3 Cz Oz")
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert result.stdout == ".npy a.npy a.names Fp1 T7 Cz Oz\n"
    assert "Skipping the reader array_reader:read_array" in result.stderr


def test_enobio_metadata_has_no_identifier(tmp_path):
    assert read_device_metadata(write_easy(tmp_path / "a.easy")) == {
        "Manufacturer": "Neuroelectrics",
        "ManufacturersModelName": "ENOBIO",
        "SoftwareVersions": "NIC v2.0.11.6",
    }


def test_nedf_named_like_no_xml_tag(tmp_path):
    steps = np.random.default_rng(0).integers(-400, 400, (4, 1000))
    path = write_nedf(tmp_path / "a.nedf", steps, [0] * 1000)
    expected = read_recording(path).get_data()
    path.write_bytes(path.read_bytes().replace(b"nedf>", b"1 ab>", 2))
    np.testing.assert_array_equal(read_recording(path).get_data(), expected)
