import struct
import sys
from datetime import UTC, datetime

import edfio
import mne
import numpy as np
import pytest

from eegdrive_bids import EegdriveError
from eegdrive_bids.readers.base import detect_line_frequency
from eegdrive_bids.readers.registry import is_recording, list_recording_files, read_recording
from tests.readers.vendor_files import NAMES, export_recording, list_sample_annotations

SUFFIXES = [".edf", ".bdf", ".vhdr", ".set", ".fif"]


def set_edf_unit(path, unit):
    content = bytearray(path.read_bytes())
    start = 256 + 96 * int(content[252:256])
    content[start : start + 8 * len(NAMES)] = unit.ljust(8) * len(NAMES)
    path.write_bytes(content)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_formats_round_trip(tmp_path, suffix):
    path = tmp_path / f"a_eeg{suffix}"
    trigger = "Stimulus/S  5" if suffix == ".vhdr" else "5"
    volts = export_recording(path, ["EEG FP1", "T3-REF", "cz", "EKG", "speed"], [(1.0, 0, trigger)])
    raw = read_recording(path)
    assert raw.ch_names == ["Fp1", "T7", "Cz", "EKG", "speed"]
    assert raw.get_channel_types() == ["eeg", "eeg", "eeg", "ecg", "misc"]
    np.testing.assert_allclose(raw.get_data(), volts, rtol=0, atol=5e-9)
    assert [(onset, text) for onset, _, text in list_sample_annotations(raw)] == [(500, "5")]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated_files(tmp_path, suffix):
    path = tmp_path / f"a_eeg{suffix}"
    export_recording(path)
    data = max(list_recording_files(path), key=lambda file: file.stat().st_size)
    data.write_bytes(data.read_bytes()[: data.stat().st_size // 2 + 1])
    with pytest.raises(EegdriveError, match=r"a_eeg.*truncated"):
        read_recording(path)


def test_edf_in_nanovolts(tmp_path):
    volts = export_recording(tmp_path / "a.edf", scale=1000)
    set_edf_unit(tmp_path / "a.edf", b"nV")
    np.testing.assert_allclose(read_recording(tmp_path / "a.edf").get_data(), volts, atol=5e-9)


def test_edf_without_unit(tmp_path):
    path = tmp_path / "a.edf"
    volts = export_recording(path)
    set_edf_unit(path, b"")
    for wrong_unit in (None, "mV", "nV"):
        with pytest.raises(EegdriveError, match='unit = "uV"'):
            read_recording(path, unit=wrong_unit)
    np.testing.assert_allclose(read_recording(path, unit="µV").get_data(), volts, atol=5e-9)


def test_discontinuous_edf(tmp_path):
    path = tmp_path / "a.edf"
    volts = export_recording(path, annotations=[(3.5, 0, "go")])
    content = path.read_bytes().replace(b"EDF+C", b"EDF+D").replace(b"+3.5\x15", b"+8.5\x15")
    path.write_bytes(content.replace(b"+3\x14\x14", b"+8\x14\x14"))
    raw = read_recording(path)
    assert list_sample_annotations(raw) == [(1500, 2500, "BAD_lost"), (4250, 0, "go")]
    np.testing.assert_allclose(raw.get_data()[:, 4000:], volts[:, 1500:], atol=5e-9)


def test_edf_with_faster_channel(tmp_path, caplog):
    microvolts = np.random.default_rng(0).normal(0, 20, 2000)
    signals = [
        edfio.EdfSignal(microvolts, 500, label="Sound"),
        edfio.EdfSignal(microvolts[:1000], 250, label="Cz", physical_dimension="uV"),
        edfio.EdfSignal(microvolts[:1000], 250, label="Speed", physical_dimension="km/h"),
    ]
    edfio.Edf(signals).write(tmp_path / "a.edf")
    raw = read_recording(tmp_path / "a.edf")
    np.testing.assert_allclose(raw.get_data() * [[1e6], [1]], [microvolts[:1000]] * 2, atol=0.005)
    assert "faster than the EEG: Sound" in caplog.text


def test_real_edf(test_data):
    raw = read_recording(test_data / "eegmat" / "Subject00_2.edf")
    assert raw.get_channel_types() == ["eeg"] * 19 + ["misc", "ecg"]
    assert detect_line_frequency(raw) != 60


def rename_files(directory, old, new):
    for path in list(directory.glob(f"{old}.*")):
        path.rename(path.with_stem(new))


def test_renamed_brainvision_in_ansi_code_page(tmp_path, caplog):
    volts = export_recording(tmp_path / "Müller.vhdr", annotations=[(1.0, 0, "müde")])
    for path in tmp_path.glob("*.v*"):
        path.write_bytes(path.read_text("utf-8").replace("UTF-8", "ANSI").encode("cp1252"))
    rename_files(tmp_path, "Müller", "P01")
    raw = read_recording(tmp_path / "P01.vhdr")
    np.testing.assert_allclose(raw.get_data(), volts, atol=5e-9)
    assert list(raw.annotations.description) == ["Comment/müde"]
    assert "was renamed: using P01.eeg" in caplog.text
    assert {path.stem for path in list_recording_files(tmp_path / "P01.vhdr")} == {"P01"}


def test_exchanged_brainvision_names(tmp_path):
    export_recording(tmp_path / "P01.vhdr")
    export_recording(tmp_path / "P02.vhdr")
    for old, new in [("P01", "spare"), ("P02", "P01"), ("spare", "P02")]:
        rename_files(tmp_path, old, new)
    for _ in range(2):
        with pytest.raises(EegdriveError, match=r"P01\.vhdr has DataFile=P02\.eeg"):
            read_recording(tmp_path / "P01.vhdr")
        (tmp_path / "P01.eeg").unlink(missing_ok=True)


def test_missing_brainvision_markers(tmp_path):
    export_recording(tmp_path / "a.vhdr")
    (tmp_path / "a.vmrk").unlink()
    with pytest.raises(EegdriveError, match=r"a\.vmrk, which is missing.*triggers"):
        read_recording(tmp_path / "a.vhdr")
    assert read_recording(tmp_path / "a.vhdr", incomplete=True).n_times == 2000


MICROVOLTS = np.random.default_rng(0).normal(0, 20, (4, 1000)).astype("<f4")


def write_ant(path):
    pyeep = pytest.importorskip("antio.libeep").pyeep
    channels = pyeep.create_channel_info()
    for name in NAMES:
        pyeep.add_channel(channels, name, "ref", "uV")
    handle = pyeep.write_cnt(str(path), 250, channels, 0)
    pyeep.add_samples(handle, MICROVOLTS.T.ravel().tolist(), len(NAMES))
    pyeep.close(handle)


def write_neuroscan(path):
    header, samples = bytearray(900), np.rint(MICROVOLTS.T * 200).astype("<i2").tobytes()
    struct.pack_into("<10s12s", header, 225, b"01/02/20", b"10:00:00")
    struct.pack_into("<H4xH", header, 370, len(NAMES), 250)
    struct.pack_into("<i", header, 864, 1000)
    struct.pack_into("<i4xi", header, 886, 900 + 75 * len(NAMES) + len(samples), 1)
    for index, name in enumerate(NAMES):
        header += struct.pack("<10s9x2f32xf8xf", name.encode(), index, index**2, 204.8, 1 / 200)
    path.write_bytes(header + samples + struct.pack("<Bii", 2, 0, 0))


def write_egi(path):
    header = struct.pack(">i6hi5hih", 4, 2020, 1, 2, 10, 0, 0, 0, 250, 4, 1, 0, 0, 1000, 0)
    path.write_bytes(header + MICROVOLTS.T.astype(">f4").tobytes())


def write_mff(path):
    mffpy = pytest.importorskip("mffpy")
    writer, samples = mffpy.Writer(str(path)), mffpy.bin_writer.BinWriter(250)
    samples.add_block(np.resize(MICROVOLTS, (33, 1000)))
    writer.addxml("fileInfo", recordTime=datetime(2020, 1, 2, tzinfo=UTC))
    writer.add_coordinates_and_sensor_layout("HydroCel GSN 32 1.0")
    writer.addbin(samples)
    writer.write()


def write_curry(path):
    pytest.importorskip("curryreader")
    path.write_bytes(MICROVOLTS.T.tobytes())
    lists = {"LABELS": NAMES, "SENSORS": ["0 0 90"] * 4, "IMPEDANCE_VALUES": ["1 1 1 1"]}
    header = "NumSamples = 1000\nNumChannels = 4\nNumTrials = 1\nSampleFreqHz = 250\n"
    header += "SampleTimeUsec = 4000\nDataByteOrder = INTEL\nAmplifierInfo = \nStartYear = 2020\n"
    units = ["Month", "Day", "Hour", "Min", "Sec", "Millisec"]
    header += "".join(f"Start{unit} = 1\n" for unit in units)
    header += (
        "DEVICE_PARAMETERS START\nDataUnit = uV\nNumChanThisGroup = 4\nDEVICE_PARAMETERS END\n"
    )
    for key, rows in lists.items():
        parts = ["START", "END", "\n".join(["START_LIST", *rows]), "END_LIST"]
        header += "".join(f"\n{key} {part}" for part in parts) + "\n"
    path.with_suffix(".cdt.dpa").write_text(header)


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".cnt", write_ant),
        (".cnt", write_neuroscan),
        (".raw", write_egi),
        (".mff", write_mff),
        (".cdt", write_curry),
    ],
)
def test_vendor_formats(tmp_path, suffix, write):
    write(path := tmp_path / f"a{suffix}")
    raw = read_recording(path)
    assert (is_recording(path), raw.info["sfreq"]) == (True, 250)
    assert all(file.is_file() for file in list_recording_files(path))
    np.testing.assert_allclose(raw.get_data("eeg")[:4] * 1e6, MICROVOLTS, atol=0.01)


def test_valid_files_that_are_not_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "antio", None)
    (tmp_path / "a.cnt").write_bytes(b"RIFF\0\0\0\0CNT ")
    (tmp_path / "a.dat").write_bytes(b"BCI2000V= 1.1 HeaderLen= 99")
    with mne.use_log_level("error"):
        epochs = mne.EpochsArray([MICROVOLTS * 1e-6] * 2, mne.create_info(NAMES, 250, "eeg"))
        epochs.export(tmp_path / "a.set")
    hints = {"cnt": r"antio.*\[formats\]", "dat": "BCI2000Export", "set": "holds epochs"}
    for suffix, hint in hints.items():
        with pytest.raises(EegdriveError, match=hint):
            read_recording(tmp_path / f"a.{suffix}")
