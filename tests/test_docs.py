"""Every `python` and `sh` block of the manual runs, in order, beside `study/` and `bids/`."""

import os
import re
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest

import eegdrive_bids

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {page.stem: BLOCK.findall(page.read_text("utf-8")) for page in sorted(DOCS.glob("*.md"))}
RUNNERS = {"python": [sys.executable, "-c"], "sh": ["bash", "-ec"]}


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("page", [name for name, blocks in PAGES.items() if blocks])
def test_page_examples_run(page, study_folder, study_bids, tmp_path):
    (tmp_path / "study").symlink_to(study_folder)
    (tmp_path / "bids").symlink_to(study_bids)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, blocks in groupby(PAGES[page], lambda block: block[0]):
        code = "\n".join(text for _, text in blocks)
        if file_name := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / file_name[1]).write_text(code, encoding="utf-8")
            continue
        process = subprocess.run(
            [*RUNNERS[language], code],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, code + process.stderr
        # Importing braindecode 1.8.1 with MNE 1.13 warns about the montage name standard_1020.
        assert not re.search(r"Warning:(?!.*standard_1020)", process.stderr)
        assert "failed" not in process.stderr


def test_command_reference_is_current():
    arguments = ["utils", "docs", "--name", "eegdrive", "--title", "Commands"]
    command = [sys.executable, "-m", "typer", "eegdrive_bids.cli.app", *arguments]
    expected = subprocess.check_output(command, encoding="utf-8")
    assert (DOCS / "commands.md").read_text("utf-8").strip() == expected.strip(), "run `make docs`"


def test_python_reference_lists_every_public_name():
    names = re.findall(r"::: eegdrive_bids\.(\w+)", (DOCS / "reference.md").read_text("utf-8"))
    assert sorted(names) == sorted(eegdrive_bids.__all__)
