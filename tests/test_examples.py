import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example_runs(path, study_bids):
    process = subprocess.run([sys.executable, path, study_bids], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "balanced_accuracy" in process.stdout
    assert "failed" not in process.stderr
