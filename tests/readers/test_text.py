import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eegdrive_bids import EegdriveError
from eegdrive_bids.readers import base, text
from eegdrive_bids.readers.base import TableLayout
from eegdrive_bids.readers.registry import is_recording, read_device_metadata, read_recording
from tests.readers.vendor_files import NAMES, list_sample_annotations

INDEX = np.arange(1000)
TIMES = 1_700_000_000 + INDEX / 250
MICROVOLTS = np.random.default_rng(0).normal(0, 20, (8, 1000)).round(3)
MARKERS = np.where(INDEX == 700, 7, 0)
DATES = pd.to_datetime(TIMES.round(3), unit="s").round("ms").strftime("%Y-%m-%d %H:%M:%S.%f")
MUSE = ["TP9", "AF7", "AF8", "TP10"]
NUMBERED = [f"Ch{number}" for number in range(1, 9)]


def name_channels(template, names):
    return {template.format(name): row for name, row in zip(names, MICROVOLTS, strict=False)}


CYTON = {
    "Sample Index": INDEX % 256,
    **name_channels(" EXG Channel {}", range(8)),
    **{f" Other{number}": 0 for number in range(13)},
    " Timestamp": TIMES[INDEX // 10 * 10 + 9],
    " Marker Channel": MARKERS,
}
EXPORTS = {
    "openbci": ("%OpenBCI Raw EXG Data\n%Sample Rate = 250 Hz\n", CYTON, NUMBERED, "OpenBCI"),
    "brainflow": ("", CYTON, NUMBERED, None),
    "muselsl": (
        "",
        {"timestamps": TIMES, **name_channels("{}", MUSE), "Right AUX": 1.5, "Marker0": MARKERS},
        MUSE,
        "InteraXon",
    ),
    "mindmonitor": (
        "",
        {"TimeStamp": DATES, "Alpha_TP9": 0.5, **name_channels("RAW_{}", MUSE), "Battery": 80}
        | {"Elements": np.where(MARKERS, "/Marker/7", "")},
        MUSE,
        "InteraXon",
    ),
    "emotiv": (
        "title:Rosalind, headset type:EPOCX, headset serial:E502, sampling rate:eeg_250;mot_64\n",
        {"Timestamp": TIMES, "EEG.Counter": INDEX % 250, **name_channels("EEG.{}", NAMES)}
        | {"EEG.Battery": 4, "MarkerValueInt": np.where(MARKERS, "7", ""), "CQ.P7": 4},
        NAMES,
        "Emotiv",
    ),
    "unicorn": (
        "",
        name_channels("EEG {}", range(1, 9))
        | {"Gyroscope X": 0.1, "Counter": INDEX + 5000, "Validation Indicator": 1, "Trig": MARKERS},
        NUMBERED,
        "g.tec",
    ),
}


def write_table(path, columns, preamble="", dropped=(), encoding="utf-8", **options):
    table = pd.DataFrame(columns).drop(list(dropped))
    path.write_bytes((preamble + table.to_csv(index=False, **options)).encode(encoding))
    return path


@pytest.mark.parametrize("program", EXPORTS)
def test_export_with_loss_and_marker(tmp_path, program):
    preamble, columns, names, manufacturer = EXPORTS[program]
    options = {"sep": "\t", "header": False} if program == "brainflow" else {}
    path = write_table(tmp_path / "a.csv", columns, preamble, range(300, 320), **options)
    raw = read_recording(path)
    assert (raw.info["sfreq"], raw.copy().pick("eeg").ch_names) == (250, names)
    assert list_sample_annotations(raw) == [(300, 20, "BAD_lost"), (700, 0, "7")]
    np.testing.assert_allclose(raw.get_data("eeg", 320) * 1e6, MICROVOLTS[: len(names), 320:])
    metadata = read_device_metadata(path)
    assert (is_recording(path), metadata.get("Manufacturer")) == (True, manufacturer)
    assert "Rosalind" not in str(metadata)
    assert "E502" not in str(metadata)


@pytest.mark.parametrize(
    ("name", "shape", "channel_count", "sfreq", "marker_count"),
    [
        ("openbci-gui-6.txt", (3000, 19), 8, 250, 0),
        ("brainflow.csv", (1000, 16), 16, 250, 0),
        ("muse-lsl.csv", (7680, 5), 4, 256, 49),
    ],
)
def test_real_export(test_data, name, shape, channel_count, sfreq, marker_count):
    path = test_data / "headsets" / name
    raw = read_recording(path)
    assert (raw.get_data().T.shape, raw.info["sfreq"]) == (shape, sfreq)
    assert len(raw.annotations) == marker_count
    options = {"sep": "\t", "header": None} if name == "brainflow.csv" else {"comment": "%"}
    expected = pd.read_csv(path, **options).iloc[:, 1 : 1 + channel_count]
    np.testing.assert_allclose(raw.get_data("eeg").T * 1e6, expected)


def test_openbci_without_header_row(tmp_path):
    preamble = "%OpenBCI Raw EEG Data\n%Sample Rate = 250.0 Hz\n%Last Column = Timestamp\n"
    columns = {"index": INDEX % 256, **name_channels("{}", range(8)), "x": 0, "y": 0, "z": 1}
    columns["time"] = DATES.str[11:23]
    raw = read_recording(write_table(tmp_path / "a.txt", columns, preamble, header=False))
    np.testing.assert_allclose(raw.get_data() * 1e6, MICROVOLTS)


def test_mind_monitor_marker_row_and_interval(tmp_path):
    path = write_table(tmp_path / "a.csv", EXPORTS["mindmonitor"][1])
    header, *rows = path.read_text().splitlines()
    rows = [row.removesuffix(",") for row in rows]
    blink = f"{DATES[0]},,,,,,,/muse/elements/blink"
    path.write_text("\n".join([header, blink, *rows]))
    raw = read_recording(path)
    assert raw.n_times == 1000
    assert list_sample_annotations(raw) == [(0, 0, "/muse/elements/blink"), (700, 0, "7")]
    path.write_text("\n".join([header, *rows[::250]]))
    with pytest.raises(EegdriveError, match="Recording Interval to Constant"):
        read_recording(path)


def test_interpolated_samples_are_lost(tmp_path):
    preamble, columns, *_ = EXPORTS["emotiv"]
    columns = columns | {"EEG.Interpolated": (INDEX // 10 == 5).astype(int)}
    raw = read_recording(write_table(tmp_path / "a.csv", columns, preamble))
    assert list_sample_annotations(raw)[0] == (50, 10, "BAD_lost")


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ","), (",", ",")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "Drive 1\n\n"]),
    st.permutations([*NAMES, "t", "state"]),
)
def test_described_table(tmp_path_factory, marks, encoding, newline, title, order):
    columns = name_channels("{}", NAMES) | {
        "t": INDEX * 4,
        "state": np.where(INDEX < 500, "a", "b"),
    }
    options = {"sep": marks[0], "decimal": marks[1], "lineterminator": newline}
    path = tmp_path_factory.getbasetemp() / "table.csv"
    columns = {name: columns[name] for name in order}
    write_table(path, columns, title.replace("\n", newline), encoding=encoding, **options)
    raw = read_recording(path, table=TableLayout(time="t", time_unit="ms", marker="state"))
    assert (raw.info["sfreq"], sorted(raw.ch_names)) == (250, sorted(NAMES))
    np.testing.assert_allclose(raw.get_data(NAMES) * 1e6, MICROVOLTS[:4])
    assert list_sample_annotations(raw) == [(0, 500, "a"), (500, 500, "b")]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(EXPORTS)), st.integers(0, 3000), st.integers(0, 40), st.binary(max_size=9)
)
def test_corrupt_export_is_read_or_rejected(tmp_path_factory, program, start, length, patch):
    preamble, columns, *_ = EXPORTS[program]
    path = write_table(tmp_path_factory.getbasetemp() / "a.csv", columns, preamble, INDEX[60:])
    content = path.read_bytes()
    path.write_bytes(content[:start] + patch + content[start + length :])
    try:
        assert np.isfinite(read_recording(path).get_data()).all()
    except EegdriveError as error:
        assert str(path) in str(error)


def test_table_without_clock_keeps_empty_samples(tmp_path):
    path = write_table(tmp_path / "a.csv", name_channels("{} (mV)", NAMES[:2]))
    lines = path.read_text().splitlines()
    lines[101], lines[201] = ",", "\n" + lines[201]
    path.write_text("\n".join([*lines, ",", ""]).replace("(mV)", "(uV)"))
    raw = read_recording(path, table=TableLayout(sfreq=250))
    assert (raw.ch_names, raw.n_times) == (NAMES[:2], 1000)
    assert list_sample_annotations(raw) == [(100, 1, "BAD_signal")]


def test_invalid_tables(tmp_path):
    path = write_table(tmp_path / "a.csv", {"t": INDEX * 4, **name_channels("{}", NAMES)})
    assert not is_recording(path)
    with pytest.raises(EegdriveError, match=r"columns are t, P7.*\[table\]"):
        read_recording(path)
    with pytest.raises(EegdriveError, match="Unknown column 'time'"):
        read_recording(path, table=TableLayout(time="time"))
    with pytest.raises(EegdriveError, match=r"0\.25 rows per second.*time_unit"):
        read_recording(path, table=TableLayout(time="t"))
    layout, content = TableLayout(time="t", time_unit="ms"), path.read_text()
    path.write_text(content.replace("\n8,", "\n8,x"))
    with pytest.raises(EegdriveError, match="line 4: column 'P7' is 'x"):
        read_recording(path, table=layout)
    path.write_text(content[:-20])
    with pytest.raises(EegdriveError, match="ends in the middle of a row"):
        read_recording(path, table=layout)
    assert read_recording(path, table=layout, incomplete=True).n_times == 999


def test_size_limit(tmp_path, monkeypatch):
    for module in (base, text):
        monkeypatch.setattr(module, "MAX_VALUES", 1000)
    with pytest.raises(EegdriveError, match="limit of 1,000 values"):
        read_recording(write_table(tmp_path / "a.csv", EXPORTS["muselsl"][1]))
