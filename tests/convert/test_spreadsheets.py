"""Input over a size limit is rejected, under a memory limit that could not hold it."""

import gzip
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest

from tests.readers.vendor_files import export_recording

PROGRAM = """
import resource, sys
from pathlib import Path
import polars
from eegdrive_bids.convert.config import read_config
from eegdrive_bids.convert.spreadsheets import read_sheet
from eegdrive_bids.readers.registry import EegdriveError, read_recording

resource.setrlimit(resource.RLIMIT_DATA, (700 * 2**20,) * 2)
for path in map(Path, sys.argv[1:]):
    try:
        if path.suffix in (".csv", ".xlsx"):
            read_sheet(path, ["subject"])
        else:
            read_config(path) if path.suffix == ".toml" else read_recording(path)
    except EegdriveError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Uses Linux memory limits and sparse files.")
def test_oversized_input_is_refused(tmp_path):
    def create_sparse_file(name, size=3 * 2**30):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size)

    for name in ("big.easy", "big.xdf", "big.edf", "big.csv", "big.toml", "header.info"):
        create_sparse_file(name)
    row = b"-100000000\t" * 20 + b"0\t1774874219000\n"
    (tmp_path / "header.easy").write_bytes(row * 9)
    (tmp_path / "bomb.easy.gz").write_bytes(gzip.compress(row * 2**15) * 400)
    (tmp_path / "lines.easy").write_bytes(row + b"\n" * 10**7)
    (tmp_path / "cells.csv").write_bytes(b"subject,minute\n" + b"," * 10**7)
    matrix = zlib.compress(struct.pack("<2I", 14, 3 * 2**30))
    header = b"MATLAB 5.0".ljust(124) + b"\0\1IM" + struct.pack("<2I", 15, len(matrix))
    (tmp_path / "bomb.set").write_bytes(header + matrix)
    export_recording(tmp_path / "long.vhdr")
    create_sparse_file("long.eeg")
    with zipfile.ZipFile(
        tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as workbook:
        workbook.writestr("xl/sharedStrings.xml", bytes(33 * 2**20))

    paths = [path for path in tmp_path.iterdir() if path.suffix not in (".info", ".eeg", ".vmrk")]
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, *paths],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"},
    )
    assert result.stderr == ""
    assert [
        "the limit of" in line or "empty rows" in line for line in result.stdout.splitlines()
    ] == [True] * 12
