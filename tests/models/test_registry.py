import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.svm import SVC

from eegdrive_bids import EegdriveError, ModelSpec, check_model
from eegdrive_bids.models.registry import resolve_model, split_params

LITERALS = st.none() | st.booleans() | st.integers() | st.text() | st.floats(-1e9, 1e9)


@given(
    st.sampled_from(["logistic", "braindecode:EEGNet", r"C:\Program Files (x86)\my é.py:Net"]),
    st.dictionaries(st.sampled_from(["C", "depth", "x_1"]), LITERALS | st.tuples(LITERALS)),
)
def test_split_params_round_trip(name, params):
    written = ", ".join(f"{key}={value!r}" for key, value in params.items())
    assert split_params(f"{name}({written})") == (name, params)
    assert split_params(name) == (name, {})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("logistc", "Did you mean 'logistic'"),
        ("logistic(c=1)", "Did you mean 'C'"),
        ("logistic(C=print(1))", "Cannot read the parameters"),
        ("transformer(layer=2)", "Did you mean 'layers'"),
        ("braindecode:EegNet", "Did you mean 'EEGNet'"),
        ("missing.py:model", "Cannot load label: FileNotFoundError"),
        ("no_such_module:model", "No module named"),
        ("sklearn.svm:SVM", "Did you mean 'SV"),
        ("sklearn.svm:SVC(input='rae')", "Did you mean 'raw'"),
        ("sklearn.svm:SVC(sfreq=100)", "for input='raw' only"),
        (3, "is a int"),
    ],
)
def test_invalid_model(model, message):
    with pytest.raises(EegdriveError, match=message):
        resolve_model("label", model)


def test_factory_returning_a_spec():
    model = resolve_model("label", lambda: ModelSpec(SVC(), input="log_band_power"))
    assert model.input == "log_band_power"


def test_entry_point_model(tmp_path, monkeypatch):
    info = tmp_path / "lab_models-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lab-models\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[eegdrive_bids.models]\nbayes = sklearn.naive_bayes:GaussianNB\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert check_model("bayes(var_smoothing=0.1)")[-1] == "ok: it can be saved as a bundle"


def test_listing_imports_no_model_library():
    code = (
        "import sys, eegdrive_bids.models.registry, eegdrive_bids.evaluation.config\n"
        "print({'sklearn', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
