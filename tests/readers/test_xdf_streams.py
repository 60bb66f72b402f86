import struct

import numpy as np
import pytest
import pyxdf

from eegdrive_bids.readers.xdf_streams import load_streams


def encode_chunk(tag, body):
    return struct.pack("<BIHI", 4, len(body) + 6, tag, 1) + body


def assert_equal_to_pyxdf(path):
    streams = pyxdf.load_xdf(path, dejitter_timestamps=False)[0]
    expected = [stream for stream in streams if len(stream["time_stamps"])]
    for actual, stream in zip(load_streams(path)[0], expected, strict=True):
        np.testing.assert_array_equal(actual["time_series"], stream["time_series"])
        np.testing.assert_allclose(actual["time_stamps"], stream["time_stamps"], 0, 1e-6)
        assert ("footer" in actual) == ("footer" in stream)


@pytest.mark.parametrize("seed", range(12))
def test_random_stream_matches_pyxdf(tmp_path, seed):
    random = np.random.default_rng(seed)
    name, dtype = [("int16", "<i2"), ("float32", "<f4"), ("double64", "<f8")][seed % 3]
    channel_count, stamped_fraction, time = random.integers(1, 5), random.choice([0, 0.3, 1]), 50.0
    header = (
        f"<info><name>a</name><type>EEG</type><channel_count>{channel_count}</channel_count>"
        f"<nominal_srate>100</nominal_srate><channel_format>{name}</channel_format></info>"
    )
    content = b"XDF:" + encode_chunk(2, header.encode())
    for count in random.integers(0, 200, 8):
        body = struct.pack("<BI", 4, count)
        for index in range(count):
            time += random.uniform(0.009, 0.011)
            is_stamped = index == 0 or random.random() < stamped_fraction
            body += struct.pack("<Bd", 8, time) if is_stamped else b"\0"
            body += random.normal(0, 99, channel_count).astype(dtype).tobytes()
        content += encode_chunk(3, body) + encode_chunk(4, struct.pack("<2d", time, time * 1e-5))
    content += encode_chunk(6, b"<info><sample_count>9999</sample_count></info>")
    (tmp_path / "a.xdf").write_bytes(content if seed < 9 else content[:-200])
    assert_equal_to_pyxdf(tmp_path / "a.xdf")


@pytest.mark.parametrize("name", ["minimal", "empty_streams", "clock_resets"])
def test_real_file_matches_pyxdf(test_data, name):
    assert_equal_to_pyxdf(test_data / "xdf" / f"{name}.xdf")
