import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from eegdrive_bids import EegdriveError, convert_study, fetch_dataset, load_features
from eegdrive_bids.catalog import registry, sadt
from eegdrive_bids.catalog.reactions import label_trials
from eegdrive_bids.core.files import hash_file

NAMES = {251: "drift_left", 252: "drift_right", 253: "response_start", 254: "response_end"}


def create_events(reactions, spacing=20):
    return [
        (spacing * number + delay, name)
        for number, reaction in enumerate(reactions, 1)
        for delay, name in [(0, NAMES[251]), (reaction, NAMES[253]), (reaction + 1, NAMES[254])]
    ]


def write_set(path, channels, events, seconds):
    """An EEGLAB file with the samples inside it and numbers as triggers."""
    data = np.random.default_rng(0).normal(0, 20, (len(channels), seconds * 500))
    event = np.array(
        [(float(code), sample + 1.0) for sample, code in events],
        [("type", object), ("latency", object)],
    )
    chanlocs = np.array([(name,) for name in channels], [("labels", object)])
    fields = {
        "nbchan": len(data),
        "pnts": data.shape[1],
        "trials": 1,
        "srate": 500.0,
        "xmin": 0.0,
    }
    fields |= {"data": data.astype("f4"), "event": event, "chanlocs": chanlocs}
    savemat(path, {"EEG": fields}, appendmat=False)


@pytest.fixture(scope="module")
def real_events(test_data):
    return pd.read_csv(next((test_data / "sadt").glob("*events.tsv")), sep="\t")


def test_label_depends_on_trial_and_recent_reaction_times():
    labeled = label_trials(create_events([1, 1, 1, 1, 1, 2, 4, 4, 4, 1]), 500)
    assert [trial.ratings["fatigue"] for trial in labeled] == [
        *(None, 0, 0, 0, 0),  # The first has no previous trial.
        *(None, None, None, 1),  # The mean of the last four passes 2.5 only now.
        None,
    ]
    assert (labeled[1].onset, labeled[1].duration) == (37, 3)


def test_reaction_below_minimum_is_ignored():
    labeled = label_trials(create_events([1, 0.016, 1, 0.016, 1]), 500)
    assert [trial.ratings["fatigue"] for trial in labeled] == [None, 0, 0]


def test_trial_with_missing_or_overlapping_response_is_dropped():
    events = create_events([1, 16.5, 1, 16, 1, 1, 1])
    del events[16:18]
    assert [trial.onset + 3 for trial in label_trials(events, 500)] == [20, 40, 80, 100]


def test_real_event_labels_match_pandas_reference(real_events):
    drift, response, end = (real_events.onset[n::3].to_numpy() for n in range(3))
    reaction_times = pd.Series(response - drift, pd.to_datetime(drift, unit="s")).mask(
        lambda t: t < 0.2999
    )
    ratios = pd.concat(
        [reaction_times, reaction_times.rolling("90s", closed="left").mean()], axis=1
    ) / reaction_times.quantile(0.05)
    expected = np.select([(ratios < 1.5).all(axis=1), (ratios > 2.5).all(axis=1)], [0, 1], None)
    valid_mask = (drift - np.r_[0, end[:-1]] > 2.999) & reaction_times.notna().to_numpy()

    events = list(zip(real_events.onset, real_events.value.map(NAMES), strict=True))
    labeled = label_trials(events, 500)
    assert [trial.ratings["fatigue"] for trial in labeled] == expected[valid_mask].tolist()
    assert [trial.onset for trial in labeled] == pytest.approx(drift[valid_mask] - 3)
    assert set(expected[valid_mask]) == {0, 1, None}


def test_file_with_published_layout_loads(test_data, tmp_path, convert_with_recipe):
    channels = pd.read_csv(next((test_data / "sadt").glob("*channels.tsv")), sep="\t").name
    codes = {name: code for code, name in NAMES.items()}
    events = [(round(t * 500), codes[name]) for t, name in create_events([1, 1, 1, 9, 9, 9], 14)]
    (tmp_path / "sadt").mkdir()
    write_set(tmp_path / "sadt" / "s01_060227n.set", channels.str.replace("_", " "), events, 100)
    root = convert_with_recipe(tmp_path / "sadt", "sadt")

    features = load_features(root, target="fatigue")
    assert features[0][0].shape == (30, 5)
    assert features.get_metadata()["target"].tolist() == [0, 0, 1, 1]
    written = pd.read_csv(next(root.glob("sub-01/ses-2/eeg/*events.tsv")), sep="\t")
    assert written.trial_type[:4].tolist() == ["rated_interval", *np.take(list(codes), [0, 2, 3])]
    assert written.reaction_time.dropna().tolist() == [1, 1, 1, 9, 9, 9]
    reactions = load_features(root, target="reaction_time", binary=False).get_metadata()
    assert reactions["target"].tolist() == [1, 1, 1, 9, 9, 9]


@pytest.fixture
def drives(tmp_path):
    (tmp_path / "sadt").mkdir()
    codes = {name: code for code, name in NAMES.items()}
    events = [(round(t * 500), codes[name]) for t, name in create_events([1, 1, 1], 6)]
    for seconds, name in enumerate(["s04_051130m", "s05_051120m", "s05_060308n"], 22):
        write_set(tmp_path / "sadt" / f"{name}.set", ["CZ", "PZ"], events, seconds)
    return tmp_path / "sadt"


def test_duplicate_drive_is_skipped_and_excluded(drives, tmp_path, monkeypatch, caplog):
    convert_study(drives, tmp_path / "new", recipe="sadt")
    assert [path.name for path in tmp_path.glob("new/sub-*")] == ["sub-05"]
    assert "s04_051130m.set, which is a copy" in caplog.text

    with monkeypatch.context() as patch:  # The recipe of release 0.1.0.
        duplicate = replace(sadt.ENTRY.remote_files[0], name="s04_051130m.set")
        patch.setattr(
            sadt, "ENTRY", replace(sadt.ENTRY, remote_files=[*sadt.ENTRY.remote_files, duplicate])
        )
        patch.setattr(sadt, "_DUPLICATE_NAME", "")
        patch.setattr(sadt, "_EXCLUSIONS", {})
        convert_study(drives, tmp_path / "old", recipe="sadt")
    assert (tmp_path / "old/sub-04").is_dir()
    convert_study(drives, tmp_path / "old", recipe="sadt")
    assert set(load_features(tmp_path / "old", "fatigue").get_metadata()["subject"]) == {"05"}


def test_fetch_by_session(drives, serve_directory, monkeypatch):
    server = serve_directory(drives)
    files = [
        replace(file, checksum=f"sha256:{hash_file(drives / file.name)}")
        for file in sadt.ENTRY.remote_files
        if (drives / file.name).exists()
    ]
    monkeypatch.setitem(registry.BUILTIN_DATASETS, "sadt", replace(sadt.ENTRY, remote_files=files))
    root = fetch_dataset("sadt", sessions=["2"], mirror=server.url)
    assert (server.requests, [p.name for p in root.glob("*/ses-*")]) == (
        ["s05_060308n.set"],
        ["ses-2"],
    )

    # A cache of release 0.1.0 has no record of sessions, and is converted again.
    record = json.loads(root.with_suffix(".json").read_text())
    del record["sessions"]
    root.with_suffix(".json").write_text(json.dumps(record))
    fetch_dataset("sadt", mirror=server.url)
    assert len(list(root.glob("*/ses-*"))) == len(server.requests) == 2


def test_unrelated_files_are_rejected(tmp_path, serve_directory):
    write_set(tmp_path / "s54_081226m.set", ["CZ", "PZ"], [(10, 7), (20, 8)], 5)
    (tmp_path / "s99_000000m.set").touch()
    with pytest.raises(EegdriveError, match=r"(?s)not a recording of sadt.*no usable lane drift"):
        convert_study(tmp_path, tmp_path / "bids", recipe="sadt")
    with pytest.raises(EegdriveError, match=r"s54_081226m\.set: checksum mismatch"):
        fetch_dataset("sadt", subjects=["54"], mirror=serve_directory(tmp_path).url)
