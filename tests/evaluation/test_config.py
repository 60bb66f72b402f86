import pytest

from eegdrive_bids import EegdriveError
from eegdrive_bids.evaluation.config import build_config, label_models, read_suite

SUITE = """epochs = 9
[[experiments]]
models = ["logistic", "mine.py:Net(depth=2)"]
protocols = ["loso", "cross-scenario"]
"""


def test_read_suite_resolves_plugin_paths(tmp_path):
    path = tmp_path / "lab.toml"
    path.write_bytes(SUITE.replace("\n", "\r\n").encode("utf-8-sig"))
    suite = read_suite(path)
    assert (suite.name, suite.epochs) == ("lab", 9)
    assert suite.experiments[0].models == ["logistic", f"{tmp_path / 'mine.py'}:Net(depth=2)"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "experiments: this key is required"),
        (SUITE.replace("epochs", "epoch"), "Did you mean 'epochs'"),
        (SUITE.replace("9", "0"), "greater than 0"),
        ("format_version = 2\n" + SUITE, "format_version"),
        ("epochs = = 1", "line 1"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 200_000, "over 100 kB"),
        (SUITE.replace("loso", "lozo"), "Did you mean 'loso'"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_suite(tmp_path, text, message):
    (tmp_path / "lab.toml").write_text(text)
    with pytest.raises(EegdriveError, match=message):
        build_config(tmp_path / "lab.toml", None, None)


def test_plugin_parameters_are_not_normalized_as_paths(tmp_path):
    (tmp_path / "lab.toml").write_text(SUITE.replace("depth=2", "url='s3://b/w'"))
    config = build_config(tmp_path / "lab.toml", None, None)
    label = "mine.py:Net(url='s3://b/w')"
    assert config.models[label] == f"{tmp_path}/{label}"
    assert config.experiments[label] == ["loso", "cross-scenario"]


def test_overrides_are_recorded():
    config = build_config("paper", ["transformer"], None, epochs=2, adapt="none", seeds=None)
    assert config.overrides == {"epochs": 2, "models": ["transformer"]}
    assert config.experiments == {"transformer": ["loso", "cross-scenario"]}
    assert build_config(None, "logistic", None, epochs=2).overrides == {}


def test_redacted_labels_stay_distinct():
    models = ["/a/m.py:net", "/b (old)/m.py:net", "m.py:net", "braindecode:X(pretrained='/a/w')"]
    labels = ["m.py:net #2", "m.py:net #3", "m.py:net", "braindecode:X(pretrained='w')"]
    assert label_models(models) == dict(zip(labels, models, strict=True))
