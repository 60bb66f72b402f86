"""Indexing a dataset with the paper's 186 recordings: pybids against `Layout`.

Both list the recordings, merge their sidecars and read their channels and events. Imports are not
timed. The data files are empty, because neither opens them. The best of three runs counts.
"""

import json
import tempfile
from itertools import product
from pathlib import Path
from timeit import repeat

from bids import BIDSLayout

from eegdrive_bids.bids.layout import Layout
from eegdrive_bids.bids.tsv import read_table

FILES = {
    **dict.fromkeys(["eeg.vhdr", "eeg.vmrk", "eeg.eeg"], ""),
    "eeg.json": json.dumps({"SamplingFrequency": 500, "PowerLineFrequency": 60}),
    "channels.tsv": "name\ttype\n" + "".join(f"E{number}\tEEG\n" for number in range(20)),
    "events.tsv": "onset\tduration\n" + "".join(f"{120 * index}\t120\n" for index in range(5)),
}


def write_dataset(bids_root: Path) -> None:
    """Write 31 subjects with 2 sessions of 3 tasks."""
    description = {"Name": "Indexing", "BIDSVersion": "1.10.0"}
    (bids_root / "dataset_description.json").write_text(json.dumps(description))
    for subject, session, task in product(range(31), "ab", "xyz"):
        directory = bids_root / f"sub-{subject}/ses-{session}/eeg"
        directory.mkdir(parents=True, exist_ok=True)
        for suffix, text in FILES.items():
            (directory / f"sub-{subject}_ses-{session}_task-{task}_{suffix}").write_text(text)


def index_with_pybids(bids_root: Path) -> list[object]:
    """Use pybids without validation, and assume that tables are not inherited, in its favor."""
    return [
        (
            file.get_metadata(),
            read_table(Path(file.path.replace("eeg.vhdr", "channels.tsv")), "name"),
            read_table(Path(file.path.replace("eeg.vhdr", "events.tsv")), "onset"),
        )
        for file in BIDSLayout(bids_root, validate=False).get(suffix="eeg", extension=".vhdr")
    ]


def index_with_layout(bids_root: Path) -> list[object]:
    """Use the index that loading uses."""
    recordings = Layout(bids_root).recordings
    return [(recording.sidecar, recording.channels, recording.events) for recording in recordings]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        write_dataset(root)
        print(f"{len(index_with_pybids(root))} and {len(index_with_layout(root))} recordings")
        baseline = min(repeat(lambda: index_with_pybids(root), number=1, repeat=3))
        actual = min(repeat(lambda: index_with_layout(root), number=1, repeat=3))
    print(f"Indexing: pybids {baseline:.3g} s, eegdrive {actual:.3g} s, {baseline / actual:.1f}x")
