"""Invalid manifests."""

import pytest

from eegdrive_bids import EegdriveError, validate_dataset
from eegdrive_bids.convert.manifest import MANIFEST_FILE, read_manifest


@pytest.mark.parametrize("text", ["{", '{"format_version": 99}', '{"files": {"../notes.txt": ""}}'])
def test_invalid_manifest_is_rejected(tmp_path, text):
    (tmp_path / "code").mkdir()
    (tmp_path / MANIFEST_FILE).write_text(text)
    with pytest.raises(EegdriveError, match="is corrupt or from a later release"):
        read_manifest(tmp_path)


def test_corrupt_manifest_is_a_validation_error(lab):
    lab.convert()
    (lab.bids / MANIFEST_FILE).write_text("{")
    (error,) = validate_dataset(lab.bids).errors
    assert "eegdrive-written.json is corrupt" in error
