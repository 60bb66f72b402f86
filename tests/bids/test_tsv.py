import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eegdrive_bids.bids.layout import read_json
from eegdrive_bids.bids.tsv import MAX_TEXT_BYTES, read_table
from eegdrive_bids.core.errors import EegdriveError


def test_read_table_with_bom_and_crlf(tmp_path):
    (tmp_path / "t.tsv").write_bytes(b'\xef\xbb\xbfonset\tx \r\n\r\n1\t"a"\t\r\n\t\r\n2\tn/a\r\n')
    rows = read_table(tmp_path / "t.tsv", "onset").rows
    assert rows == {3: {"onset": "1", "x": "a"}, 5: {"onset": "2"}}


@given(st.text('onset\t\n\r"1,\0é ').map(str.encode) | st.binary())
def test_read_table_with_fuzzed_bytes(tmp_path_factory, body):
    path = tmp_path_factory.getbasetemp() / "fuzzed.tsv"
    path.write_bytes(b"onset\tx\n" + body)
    try:
        rows = read_table(path, "onset").rows
    except EegdriveError as error:
        assert str(path) in str(error)
    else:
        assert all(set(row) <= {"onset", "x"} for row in rows.values())


@pytest.mark.parametrize("read", [read_json, lambda path: read_table(path, "onset")])
def test_oversized_file_is_refused(read, tmp_path):
    (path := tmp_path / "large").touch()
    os.truncate(path, MAX_TEXT_BYTES + 1)
    with pytest.raises(EegdriveError, match="limit of 64 MiB"):
        read(path)
