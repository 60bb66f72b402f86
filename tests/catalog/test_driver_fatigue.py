import hashlib
import struct
import zipfile

import mne
import numpy as np
import pytest

from eegdrive_bids import EegdriveError, convert_study, fetch_dataset, load_features
from eegdrive_bids.catalog import hosts

CHANNELS = """
    HEOL HEOR FP1 FP2 VEOU VEOL F7 F3 FZ F4 F8 FT7 FC3 FCZ FC4 FT8 T3 C3 CZ C4 T4 TP7 CP3 CPZ CP4
    TP8 A1 T5 P3 PZ P4 T6 A2 O1 OZ O2 FT9 FT10 PO1 PO2
""".split()  # noqa: SIM905


def generate_counts(seed):
    """Samples in steps of 0.01 µV, shape (samples, channels). The last four channels are flat."""
    counts = np.random.default_rng(seed).normal(0, 5000, (10_300, 40)).astype("<i4")
    counts[:, -4:] = 0
    return counts


def encode_cnt(counts, sfreq=1000):
    """A Neuroscan file of int32 samples, with a wrong sample count as in the published files."""
    header = bytearray(900 + 75 * len(CHANNELS))
    struct.pack_into("<H4xH", header, 370, len(CHANNELS), sfreq)
    struct.pack_into("<i", header, 864, 536870426)
    struct.pack_into("<i", header, 886, len(header) + counts.nbytes)
    for index, name in enumerate(CHANNELS):
        position = np.cos(index) * (index + 1), np.sin(index) * (index + 1)
        values = name.encode(), *position, 204.8, 0.01
        struct.pack_into("<10s9x2f32xf8xf", header, 900 + 75 * index, *values)
    return header + counts.tobytes() + struct.pack("<Bll", 2, 0, 0)


def test_fetch_from_figshare(tmp_path, serve_directory, monkeypatch):
    with zipfile.ZipFile(tmp_path / "10.zip", "w") as archive:
        for seed, state in enumerate(["Normal", "Fatigue"]):
            archive.writestr(f"10/{state} state.cnt", encode_cnt(generate_counts(seed)))
    server, content = serve_directory(tmp_path), (tmp_path / "10.zip").read_bytes()
    details = {"size": len(content), "computed_md5": hashlib.md5(content).hexdigest()}
    files = [
        {"name": f"{n}.zip", "download_url": f"{server.url}/{n}.zip"} | details
        for n in range(1, 13)
    ]
    server.route = lambda handler: {"/5202739/versions/1": (200, {"files": files})}.get(
        handler.path
    )
    monkeypatch.setattr(hosts, "FIGSHARE_API_URL", server.url)
    server.faults["1"] = [(200, {"files": files[:2]})]
    with pytest.raises(EegdriveError, match=r"has the files \['1.zip', '2.zip'\]"):
        fetch_dataset("driver-fatigue")

    features = load_features("driver-fatigue", "fatigue", subject="10")
    windows = features.get_metadata()
    assert list(zip(windows["task"], windows["target"], strict=True)) == [
        ("normal", 0),
        ("fatigue", 1),
    ]
    assert features[0][0].shape == (30, 5)
    fetch_dataset("driver-fatigue", subjects=["10"])
    assert server.requests == ["1", "1", "10.zip"]


def test_unpacked_file_keeps_its_samples(tmp_path, convert_with_recipe):
    path, counts = tmp_path / "source/3/3/Fatigue state.cnt", generate_counts(0)
    path.parent.mkdir(parents=True)
    content = encode_cnt(counts)
    for invalid, message in [
        (encode_cnt(counts, 500), "at 500 Hz"),
        (content[:9000], "cannot be read"),
    ]:
        path.write_bytes(invalid)
        with pytest.raises(EegdriveError, match=message):
            convert_study(tmp_path / "source", tmp_path / "bids", recipe="driver-fatigue")
    path.write_bytes(content)
    root = convert_with_recipe(tmp_path / "source", "driver-fatigue")
    raw = mne.io.read_raw(root / "sub-03/eeg/sub-03_task-fatigue_eeg.vhdr")
    np.testing.assert_allclose(
        raw.get_data("T7")[0], counts[:, CHANNELS.index("T3")] * 1e-8, rtol=1e-5
    )
