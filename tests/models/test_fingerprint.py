import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from eegdrive_bids.models.fingerprint import ModelFingerprint
from eegdrive_bids.models.registry import resolve_model

PLUGIN = """
import numpy as np
from sklearn.base import BaseEstimator
import scaling
from offsets import offset

GAIN = 2

def squash(x, floor=0.1):
    import late
    return np.maximum(floor, x * GAIN)

class Parent(BaseEstimator):
    @property
    def bias(self):
        return 0.25

class Custom(Parent):
    def fit(self, X, y):
        return self

    def predict(self, X):
        return [squash(scaling.scale(row)) + offset() + self.bias for row in X]
"""
FILES = {
    "plugin.py": PLUGIN,
    "scaling.py": "def scale(x):\n    return 3 * x\n",
    "offsets.py": "def offset():\n    return 4\n",
    "late.py": "VALUE = 5\n",
}


@pytest.fixture
def hash_plugin(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_hash(old="", new=""):
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new))
            sys.modules.pop(name.removesuffix(".py"), None)
        return ModelFingerprint(
            resolve_model("custom", f"{tmp_path / 'plugin.py'}:Custom").definition
        ).digest

    return write_and_hash


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("GAIN = 2", "GAIN = 7"),
        ("floor=0.1", "floor=0.2"),
        ("np.maximum", "np.minimum"),
        ("0.25", "0.75"),
        ("3 * x", "6 * x"),
        ("return 4", "return 8"),
        ("VALUE = 5", "VALUE = 9"),
        ("+ self.bias", "- self.bias"),
    ],
)
def test_digest_covers_referenced_code(hash_plugin, old, new):
    assert hash_plugin() == hash_plugin()
    assert hash_plugin(old, new) != hash_plugin()


def test_digest_covers_parameters_closures_and_arrays():
    def hash_pipeline(C=1.0, power=2, mask=(1, 1)):
        weights = np.array(mask)
        step = FunctionTransformer(lambda x: weights * x**power)
        return ModelFingerprint(make_pipeline(step, LogisticRegression(alpha=1 / C))).digest

    assert hash_pipeline() == hash_pipeline()
    assert (
        len(
            {
                hash_pipeline(),
                hash_pipeline(C=2.0),
                hash_pipeline(power=3),
                hash_pipeline(mask=(1, 0)),
            }
        )
        == 4
    )


def test_script_digest_is_stable_across_processes(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from sklearn.base import BaseEstimator, TransformerMixin\n"
        "from eegdrive_bids.models.fingerprint import ModelFingerprint\n"
        "class Custom(TransformerMixin, BaseEstimator):\n"
        "    def transform(self, X):\n"
        "        return super().transform(X) if X in {'a', 'b', 'c'} else 2 * X\n"
        "print(ModelFingerprint(Custom()).digest)\n"
    )
    first = subprocess.check_output([sys.executable, script])
    script.write_text("unrelated = 1\n" + script.read_text())
    assert subprocess.check_output([sys.executable, script]) == first


def test_pickled_plugin_needs_no_files(hash_plugin, tmp_path):
    hash_plugin("    import late\n", "")
    pickled = ModelFingerprint(
        resolve_model("custom", f"{tmp_path / 'plugin.py'}:Custom").definition
    ).pickle_with_source()
    for name in FILES:
        (tmp_path / name).unlink()
    for name in ("scaling", "offsets", "eegdrive_plugin_plugin"):
        del sys.modules[name]
    assert pickle.loads(pickled).estimator().predict([1]) == [10.25]
