import struct
import zipfile

import pytest

from eegdrive_bids.catalog.archive import Archive
from eegdrive_bids.catalog.manifest import FetchManifest, unpack_archives
from eegdrive_bids.core.errors import EegdriveError


@pytest.fixture
def assert_rejected(tmp_path, read_files):
    """Unpack an archive of one file, expecting an error and no file written anywhere."""

    def assert_unpack_fails(
        message, name="sub-01/a", size=9, method=zipfile.ZIP_DEFLATED, edit=bytes
    ):
        path = tmp_path / "sub-01.zip"
        with zipfile.ZipFile(path, "w", method) as archive:
            archive.writestr(name, bytes(size))
        path.write_bytes(edit(path.read_bytes()))
        with pytest.raises(EegdriveError, match=message):
            unpack_archives(
                [Archive(path.name, "", 0, 1000)],
                tmp_path,
                tmp_path / "a" / "root",
                FetchManifest(origin=""),
                1,
            )
        assert list(read_files(tmp_path)) == [path.name]

    return assert_unpack_fails


@pytest.mark.parametrize(
    "name", ["../x", "sub-01/../../x", "sub-01/..\\x", "sub-02/x", "README", "sub-01/.git/config"]
)
def test_member_outside_subject_directory_is_rejected(assert_rejected, name):
    assert_rejected("does not belong", name)


def test_absolute_member_path_is_rejected(assert_rejected, tmp_path):
    assert_rejected("does not belong", (tmp_path / "x").as_posix())


def test_symlink_in_output_directory_is_not_followed(assert_rejected, tmp_path):
    (tmp_path / "a" / "root").mkdir(parents=True)
    (tmp_path / "outside").mkdir()
    (tmp_path / "a" / "root" / "sub-01").symlink_to(tmp_path / "outside")
    assert_rejected("links outside")


def test_content_over_declared_size_is_rejected(assert_rejected):
    def understate_size(data):
        return data.replace(struct.pack("<I", 5_000_000), struct.pack("<I", 10))

    assert_rejected("more than the 1,000 bytes", size=5_000_000)
    assert_rejected("not a valid archive", size=5_000_000, edit=understate_size)
    assert_rejected("neither stored nor deflated", method=zipfile.ZIP_BZIP2)


def test_truncated_archive_is_rejected(assert_rejected):
    assert_rejected("sub-01.zip is not a valid archive", edit=lambda data: data[:-10])
