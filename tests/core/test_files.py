import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eegdrive_bids.core.channels import is_scalp_channel, normalize_channel_name
from eegdrive_bids.core.files import write_atomically
from eegdrive_bids.core.spreadsheets import read_csv, write_csv


def test_failed_write_keeps_previous_file(tmp_path):
    target = tmp_path / "file.txt"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(target) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@given(st.lists(st.text("=+-@'\",01 aé\t\n") | st.sampled_from(["NA", "nan", "01"]), min_size=1))
def test_csv_round_trip_quotes_formulas(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(path, pd.DataFrame({"name": names, "score": -0.1}))
    as_opened = pd.read_csv(path, dtype=str, keep_default_na=False)
    assert not as_opened["name"].str.startswith(tuple("=+-@\t")).any()
    assert read_csv(path, ["name"]).to_dict("list") == {"name": names, "score": [-0.1] * len(names)}


@pytest.mark.parametrize(
    ("given_name", "name", "scalp"),
    [
        ("FP1", "Fp1", True),
        ("EEG Fp1", "Fp1", True),
        ("Fp1-REF", "Fp1", True),
        ("EEG T5", "P7", True),
        ("Fc5.", "FC5", True),
        ("EEG A2-A1", "EEG A2-A1", False),
        ("Fp1-F7", "Fp1-F7", False),
        ("a1", "A1", False),
        ("EXT", "EXT", False),
    ],
)
def test_channel_names(given_name, name, scalp):
    assert (normalize_channel_name(given_name), is_scalp_channel(name)) == (name, scalp)
