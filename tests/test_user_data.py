"""No sequence of commands without --overwrite loses a byte that the user wrote."""

import json
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from eegdrive_bids import EegdriveError, convert_study, fetch_dataset, pack_dataset

STORED = Path(__file__).with_name("stored") / "v1"
DATASETS = st.sampled_from(["converted", "fetched"])
SUBJECTS = st.sampled_from(["P01", "P02"])
FILE_PATTERNS = [
    "README",
    "dataset_description.json",
    "participants.tsv",
    *(f"sub-{{}}/eeg/*_eeg.{extension}" for extension in ("json", "vhdr", "vmrk", "eeg")),
    "sub-{}/eeg/*_events.tsv",
    "sub-{}/eeg/*_channels.tsv",
]
ADDED_FILES = ["derivatives/ica/{}.txt", "sub-{}/eeg/notes.txt", "code/{}.py"]


def insert_token(path, token, index):
    """Add ``token`` to a file as an editor would, without removing any previous token."""
    content = path.read_bytes()
    if path.suffix == ".eeg":
        offset = index * len(token)
        path.write_bytes(content[:offset] + token.encode() + content[offset + len(token) :])
        return
    text = content.decode()
    if path.suffix == ".json":
        text = json.dumps(json.loads(text) | {f"Note{index}": token})
    elif path.name.endswith("events.tsv") and index % 2:
        row = {"onset": "1.0", "duration": "0.0", "trial_type": token}
        text += "\t".join(row.get(name, "n/a") for name in text.split("\n")[0].split("\t")) + "\n"
    elif path.suffix == ".tsv":
        header, first, *rows = text.splitlines()
        lines = [f"{header}\tnote{index}", f"{first}\t{token}", *(f"{row}\tn/a" for row in rows)]
        text = "\n".join(lines) + "\n"
    else:
        text += f"; {token}\n"
    path.write_bytes(text.encode())


class UserSession(RuleBasedStateMachine):
    """Each edit writes a unique token, which must stay in some file of its dataset."""

    def __init__(self, directory, template):
        super().__init__()
        self.directory = shutil.copytree(template, directory)
        self.paths = {name: directory / name for name in ("study", "converted", "fetched")}
        self.tokens = {"converted": [], "fetched": []}
        self.indices = count()

    def create_token(self, dataset):
        index = next(self.indices)
        self.tokens[dataset].append(f"user{index:04}")
        return self.tokens[dataset][-1], index

    @rule(
        dataset=DATASETS,
        subject=SUBJECTS,
        patterns=st.lists(st.sampled_from(FILE_PATTERNS), min_size=1, max_size=4),
    )
    def edit_files(self, dataset, subject, patterns):
        for pattern in patterns:
            for path in self.paths[dataset].glob(pattern.format(subject)):
                insert_token(path, *self.create_token(dataset))

    @rule(dataset=DATASETS, subject=SUBJECTS, name=st.sampled_from(ADDED_FILES))
    def add_file(self, dataset, subject, name):
        path = self.paths[dataset] / name.format(subject)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as stream:
            stream.write(self.create_token(dataset)[0])

    @rule(name=st.sampled_from(["study", "converted", "fetched"]))
    def move_directory(self, name):
        self.paths[name] = self.paths[name].rename(self.directory / f"moved{next(self.indices)}")

    @rule(rating=st.integers(1, 5), is_source_moved=st.booleans(), prune=st.booleans())
    def change_study_and_convert(self, rating, is_source_moved, prune):
        """Change a rating, move the source of P02 out of the study or back, and convert."""
        study = self.paths["study"]
        inside, outside = study / "P02_raw.fif", self.directory / "P02_raw.fif"
        (inside if inside.exists() else outside).rename(outside if is_source_moved else inside)
        rows = [f"{path.name[:3]},0:20,{rating}\n" for path in study.glob("*.fif")]
        (study / "ratings.csv").write_text("subject,minute,fatigue\n" + "".join(rows))
        self.convert("converted", prune)

    @rule(dataset=DATASETS, prune=st.booleans())
    def convert(self, dataset, prune):
        data_files = set(self.paths[dataset].glob("sub-*/eeg/*.eeg"))
        is_complete = (self.paths["study"] / "P02_raw.fif").exists()
        try:
            convert_study(self.paths["study"], self.paths[dataset], prune=prune, jobs=1)
        except EegdriveError:
            if dataset == "converted" and is_complete:  # A rerun needs no flag.
                raise
        assert prune or all(path.exists() for path in data_files)

    @rule(subjects=st.sampled_from([None, ["P01"]]))
    def pack_and_fetch(self, subjects):
        # Once most recordings are edited, the pack is refused as that of another dataset.
        with suppress(EegdriveError):
            pack_dataset(self.paths["converted"], self.directory / "packed", jobs=1)
        self.fetch("fetched", subjects)

    @rule(dataset=DATASETS, subjects=st.sampled_from([None, ["P01"]]))
    def fetch(self, dataset, subjects):
        try:
            fetch_dataset(self.directory / "packed", self.paths[dataset], subjects=subjects, jobs=1)
        except EegdriveError:
            if dataset == "fetched":
                raise

    @invariant()
    def check_tokens(self):
        for dataset, tokens in self.tokens.items():
            paths = [path for path in self.paths[dataset].rglob("*") if path.is_file()]
            content = b"".join(path.read_bytes() for path in paths if "eegdrive-" not in path.name)
            assert [token for token in tokens if token.encode() not in content] == []


def test_no_command_sequence_loses_user_data(tmp_path, monkeypatch):
    monkeypatch.setenv("EEGDRIVE_HOME", str(tmp_path / "cache"))
    template, indices = tmp_path / "template", count()
    convert_study(shutil.copytree(STORED / "study", template / "study"), template / "converted")
    pack_dataset(template / "converted", template / "packed")

    @seed(0)
    def create_session():
        directory = tmp_path / f"session{next(indices)}"
        session = UserSession(directory, template)
        fetch_dataset(directory / "packed", directory / "fetched", jobs=1)
        return session

    options = settings(max_examples=40, stateful_step_count=20, deadline=None, database=None)
    run_state_machine_as_test(create_session, settings=options)
