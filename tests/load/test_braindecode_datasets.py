import sys
from importlib import import_module

import pytest

from eegdrive_bids.core.errors import EegdriveError


def test_import_error_suggests_reinstalling_torchaudio(tmp_path, monkeypatch):
    (tmp_path / "braindecode.py").write_text("raise OSError('libtorchaudio.so: undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    module_name = "eegdrive_bids.load.braindecode_datasets"
    for name in ("braindecode", "braindecode.datasets", module_name):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(EegdriveError, match="pip install --force-reinstall torch torchaudio"):
        import_module(module_name)
