import mne
import numpy as np
import pandas as pd
import pytest

from eegdrive_bids import EegdriveError, convert_study, load_features

NUMBERED = [f"EEG-sensor-{number}" for number in range(1, 33)]
BANDS = [f"NEBAND_alpha-sensor-{number}" for number in range(1, 33)]
PREFIX = "PPB_Emo_dataset@EEG-30s-P02-"
MICROVOLTS = np.random.default_rng(0).normal(0, 30, (7500, 32)).round()


def write_source(source, values=MICROVOLTS, columns=NUMBERED, valence=2, emotions=("AD",)):
    (source / "Physiological_data/P02").mkdir(parents=True)
    table = pd.DataFrame({"time": range(len(values))}).join(pd.DataFrame(values, columns=columns))
    for emotion in emotions:
        path = source / f"Physiological_data/P02/{PREFIX}{emotion}.csv"
        table.assign(**{"NEBAND_beta-sensor-1": 0}).to_csv(path, index=False)
    labels = {"PPB_Emo_dataset@Physiological_data": [f"{PREFIX}SAD", None, f"{PREFIX}AD"]}
    labels |= {"valence": [5, 3, valence], "arousal": [None, 3, 8]}
    pd.DataFrame(labels).to_excel(source / "Emotion_label.xlsx", index=False)
    return source


def test_labels_are_matched_by_file_name(tmp_path, convert_with_recipe, caplog):
    source = write_source(tmp_path / "source", emotions=["AD", "SAD", "SD"])
    root = convert_with_recipe(source, "ppb-emo")
    assert "P02-SD.csv has no row" in caplog.text
    for target, expected in [
        ("valence", {("anger", 0), ("sadness", 1)}),
        ("arousal", {("anger", 1)}),
    ]:
        windows = load_features(root, target).get_metadata()
        assert set(zip(windows["task"], windows["target"], strict=True)) == expected


def test_unit_and_positions_come_from_the_file(tmp_path):
    names = mne.channels.make_standard_montage("biosemi32").ch_names
    convert_study(
        write_source(tmp_path, MICROVOLTS * 1000, names), tmp_path / "b", recipe="ppb-emo"
    )
    raw = mne.io.read_raw(next(tmp_path.rglob("*.vhdr")))
    assert raw.ch_names == names
    np.testing.assert_allclose(raw.get_data().T, MICROVOLTS * 1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": BANDS}, "must end with 32 EEG columns .* but has time"),
        ({"values": MICROVOLTS[:3840]}, "3840 rows, not 30 s at 250 Hz"),
        ({"values": MICROVOLTS * 40}, "not that of EEG in nV, µV, mV or V"),
        ({"valence": 0}, "row 4: valence is '0"),
    ],
)
def test_unconfirmed_layout_is_reported(tmp_path, options, message):
    with pytest.raises(EegdriveError, match=message):
        convert_study(write_source(tmp_path, **options), tmp_path / "bids", recipe="ppb-emo")
