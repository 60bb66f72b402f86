"""A small study directory to convert: 4-second drives, rated every 2 seconds."""

import json
from pathlib import Path

import pandas as pd

from eegdrive_bids import convert_study
from tests.readers.vendor_files import START_MS, generate_nanovolts, write_easy

HEADER = "subject,scenario,complexity,minute,cognitive_load,fatigue\n"
SHEET = HEADER + (
    "P01,active,low,0:02,1,2\n"
    "P01,active,low,0:04,3,\n"
    "P01,active,high,0:02,5,4\n"
    "P02,autonomous,low,0:04,2,5\n"
)
LOW = "sub-P01_ses-active_task-drivelow_run-1"
HIGH = "sub-P01_ses-active_task-drivehigh_run-1"
P02 = "sub-P02_ses-autonomous_task-drivelow_run-1"


class Lab:
    def __init__(self, directory):
        self.source, self.bids = directory / "étude 1", directory / "my bids é"
        self.source.mkdir(parents=True)
        self.configure()

    def configure(self, tables="", **keys):
        keys = {
            "name": "Simulator study",
            "authors": ["Driving lab"],
            "line_frequency": 60,
            "recordings": "eeg/*_{subject}_{scenario}_{complexity}.easy",
            "ratings": "ratings.csv",
            "rating_interval": 2,
        } | keys
        lines = [
            f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None
        ]
        self.write("study.toml", "".join(lines) + tables)

    def write(self, name, text):
        (self.source / name).write_text(text, encoding="utf-8", newline="")

    def record(self, name, minute=0, eeg=None, **options):
        path = self.source / "eeg" / f"20260330123659_{name}.easy"
        eeg = generate_nanovolts(seed=minute) if eeg is None else eeg
        return write_easy(path, eeg, start=START_MS + minute * 60_000, **options)

    def fill(self):
        self.record("P01_active_low", 20, accelerometer=True, markers={500: 7})
        self.record("P01_active_high", 10)
        self.record("P02_autonomous_low", 30)
        self.write("ratings.csv", SHEET)
        return self

    def convert(self, **options):
        results = convert_study(self.source, self.bids, **options)
        return {result.recording: result.action for result in results}

    def find_path(self, name):
        return next(self.bids.rglob(name))

    def read_table(self, name):
        return pd.read_csv(self.find_path(name), sep="\t", dtype=str, keep_default_na=False)

    def read_rows(self, name):
        return [" ".join(row) for row in self.read_table(name).to_numpy()]


def read_contents(directory):
    """Return the bytes of each file under ``directory``, and None for each subdirectory."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in Path(directory).rglob("*")
    }


def get_mtimes(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def append_bytes(path, data):
    path.write_bytes(path.read_bytes() + data)
    return path.read_bytes()


def remove_source(lab, name):
    path = next(lab.source.rglob(f"*{name}.easy"))
    return path.rename(lab.source.parent / path.name)
