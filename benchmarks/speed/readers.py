"""Time `read_recording` on each format against `polars.read_csv` on the same text, in CPU seconds.

A binary format is compared with its samples as a CSV file. Each time is the best of three.
Run: python benchmarks/speed/readers.py [MINUTES ...]
"""

import struct
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import mne
import numpy as np
import polars as pl

from eegdrive_bids.readers.base import TableLayout
from eegdrive_bids.readers.registry import read_recording

SFREQ, START_TIME, XDF_CHUNK_SAMPLES = 250, 1_700_000_000, 125
NAMES = ["Fz", "C3", "Cz", "C4", "Pz", "PO7", "Oz", "PO8"]
MUSE_NAMES = ["TP9", "AF7", "AF8", "TP10"]

#: The format, its file, the arguments of `read_recording`, and the baseline.
type Case = tuple[str, Path, dict[str, object], Callable[[], object]]


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the least CPU time of three calls, summed over threads."""
    times = []
    for _ in range(3):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def write_xdf(path: Path, times: np.ndarray, microvolts: np.ndarray) -> None:
    """Write one stream in chunks of half a second, as LabRecorder does."""

    def encode_chunk(tag: int, body: bytes) -> bytes:
        key = struct.pack("<I", 1) if tag > 1 else b""
        return struct.pack("<BIH", 4, len(key + body) + 2, tag) + key + body

    header = (
        "<info><name>amp</name><type>EEG</type><channel_count>8</channel_count>"
        f"<nominal_srate>{SFREQ}</nominal_srate><channel_format>float32</channel_format></info>"
    )
    rows = np.empty(len(times), [("size", "u1"), ("time", "<f8"), ("values", "<f4", 8)])
    rows["size"], rows["time"], rows["values"] = 8, times, microvolts.T
    chunks = [encode_chunk(1, b"<info><version>1.0</version></info>")]
    chunks.append(encode_chunk(2, header.encode()))
    for block in rows.reshape(-1, XDF_CHUNK_SAMPLES):
        chunks.append(encode_chunk(3, struct.pack("<BI", 4, len(block)) + block.tobytes()))
    path.write_bytes(b"".join([b"XDF:", *chunks, encode_chunk(6, b"<info><n>0</n></info>")]))


def write_cases(directory: Path, minutes: int) -> Iterator[Case]:
    """Write a file of each format in turn, with the columns that its program writes."""
    random, count = np.random.default_rng(0), minutes * 60 * SFREQ
    eeg, index = random.normal(0, 20, (8, count)), np.arange(count)
    times = START_TIME + index / SFREQ
    noise, zero = random.normal(size=count), np.zeros(count, int)
    dates = pl.Series((times * 1000).astype("datetime64[ms]")).dt.strftime("%F %T%.3f")

    def write_text(name: str, columns: dict, preamble: str = "", **options: object) -> Case:
        path = directory / name
        with path.open("wb") as stream:
            stream.write(preamble.encode())
            stream.flush()
            pl.DataFrame(columns).write_csv(stream, float_precision=4, **options)
        baseline = partial(
            pl.read_csv,
            path,
            skip_lines=preamble.count("\n"),
            separator=options.get("separator", ","),
            has_header=options.get("include_header", True),
        )
        return name, path, {}, baseline

    def name_channels(template: str, names: object = NAMES) -> dict:
        return {template.format(name): row for name, row in zip(names, eeg, strict=False)}

    def fill_columns(template: str, names: object, values: np.ndarray = noise) -> dict:
        return {template.format(name): values for name in names}

    headerless = {"separator": "\t", "include_header": False}
    columns = {name: (row * 1000).astype(int) for name, row in name_channels("{}").items()}
    columns |= {"marker": zero, "time": START_TIME * 1000 + 4 * index}
    name, path, _, baseline = write_text("enobio.easy", columns, **headerless)
    yield name, path, {"channel_names": NAMES}, baseline
    columns = {"Sample Index": index % 256} | name_channels("EXG Channel {}", range(8))
    columns |= fill_columns("Accel Channel {}", range(3)) | fill_columns("Other{}", range(7), zero)
    columns |= fill_columns("Analog Channel {}", range(3), zero) | {"Timestamp": times}
    columns |= {"Marker Channel": zero}
    yield write_text("brainflow.csv", columns, **headerless)
    columns["Timestamp (Formatted)"] = dates
    yield write_text("openbci.txt", columns, "%OpenBCI Raw EXG Data\n%Sample Rate = 250 Hz\n")
    columns = {"timestamps": times} | name_channels("{}", MUSE_NAMES)
    yield write_text("muse-lsl.csv", columns | {"Right AUX": noise, "Marker0": zero})
    columns = {"TimeStamp": dates} | fill_columns("Band_{}", range(20))
    columns |= name_channels("RAW_{}", MUSE_NAMES) | fill_columns("Accelerometer_{}", "XYZ")
    yield write_text("mind-monitor.csv", columns | fill_columns("Gyro_{}", "XYZ"))
    columns = {"Timestamp": times, "EEG.Counter": index % SFREQ, "EEG.Interpolated": zero}
    columns |= name_channels("EEG.{}") | {"MarkerValueInt": zero}
    columns |= fill_columns("CQ.{}", NAMES, zero)
    yield write_text("emotiv.csv", columns, "title:a, sampling rate:eeg_250\n")
    columns = name_channels("EEG {}", range(1, 9)) | fill_columns("Accelerometer {}", "XYZ")
    columns |= fill_columns("Gyroscope {}", "XYZ") | {"Battery Level": noise, "Counter": index}
    yield write_text("unicorn.csv", columns | {"Validation Indicator": zero + 1})
    name, path, _, baseline = write_text("table.csv", {"t": times} | name_channels("{}"))
    yield name, path, {"table": TableLayout(time="t")}, baseline

    write_xdf(directory / "lsl.xdf", times, eeg)
    yield "lsl.xdf", directory / "lsl.xdf", {}, baseline
    raw = mne.io.RawArray(eeg * 1e-6, mne.create_info(NAMES, SFREQ, "eeg"))
    for name in ("a.edf", "a.bdf", "a.vhdr", "a.set", "a_eeg.fif"):
        (raw.save if name.endswith(".fif") else raw.export)(directory / name)
        yield name, directory / name, {}, baseline


def main() -> None:
    """Print a row per format and length."""
    mne.set_log_level("error")
    print(f"{'file':18}{'minutes':>8}{'polars s':>10}{'reader s':>10}{'ratio':>7}")
    for minutes in map(int, sys.argv[1:] or (1, 60)):
        with TemporaryDirectory() as directory:
            for name, path, options, baseline in write_cases(Path(directory), minutes):
                seconds = measure_cpu_seconds(partial(read_recording, path, **options))
                reference = measure_cpu_seconds(baseline)
                ratio = seconds / reference
                print(f"{name:18}{minutes:8}{reference:10.3f}{seconds:10.3f}{ratio:7.1f}")


if __name__ == "__main__":
    main()
