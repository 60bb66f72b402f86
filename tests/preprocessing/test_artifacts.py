import mne
import numpy as np
import pytest

from eegdrive_bids.preprocessing.artifacts import ARTIFACT_MEASURES
from tests.load.bids_datasets import NAMES, build_raw_array
from tests.preprocessing.test_quality import CLEAN, TIMES, preprocess


def measure(data, **settings):
    means = preprocess(data, **settings).get_artifacts().mean(axis=0)
    return dict(zip(ARTIFACT_MEASURES, means, strict=True))


def generate_sine(frequency):
    return 30e-6 * np.sin(2 * np.pi * frequency * TIMES)


@pytest.mark.parametrize(
    ("rows", "waveform", "expected"),
    [
        (slice(None), generate_sine(6), set()),
        (slice(None), generate_sine(10), set()),
        (slice(None), generate_sine(20), set()),
        (0, generate_sine(40), {"muscle"}),
        (slice(1, None), generate_sine(1.5), {"motion"}),
        (0, 150e-6 * np.exp(-(((TIMES % 2.5 - 1) / 0.08) ** 2)), {"blink", "blink_rate"}),
    ],
    ids=["theta", "alpha", "beta", "muscle", "motion", "blink"],
)
def test_measures_respond_to_their_artifact_only(rows, waveform, expected):
    data = CLEAN.copy()
    data[rows] += waveform
    before, after = measure(CLEAN), measure(data)
    assert {name for name in before if abs(after[name] - before[name]) > 0.05} == expected
    assert after["blink_rate"] == (24 if "blink" in expected else 0)


def test_motion_uses_accelerometer():
    axes = np.stack([2 * np.sin(2 * np.pi * TIMES), 0 * TIMES, 0 * TIMES + 9.81])
    info = mne.create_info([*NAMES, "AccX", "AccY", "AccZ"], 250, ["eeg"] * 8 + ["misc"] * 3)
    raw = mne.io.RawArray(np.vstack([CLEAN, axes]), info, verbose="error")
    assert measure(raw)["motion"] == pytest.approx(np.log(2))


def test_bad_channel_count_and_short_windows():
    raw = build_raw_array(CLEAN)
    raw.info["bads"] = ["Cz", "Pz"]
    measures = measure(raw, window_seconds=0.3, bands={"beta": (12, 30)})
    assert measures["bad_channels"] == 2
    assert np.isfinite(list(measures.values())).all()
