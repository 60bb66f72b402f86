"""OpenNeuro, against a local server that follows S3's documented ListObjectsV2 and GetObject."""

import hashlib
import json
import shutil
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pytest
from eeglabio.raw import export_set
from typer.testing import CliRunner

from eegdrive_bids import (
    EegdriveError,
    benchmark,
    convert_study,
    fetch_dataset,
    load_features,
    load_windows,
    validate_dataset,
)
from eegdrive_bids.catalog import hosts
from eegdrive_bids.cli.app import app
from eegdrive_bids.workflows.datasets import resolve_dataset

PAGE_SIZE = 5


def compute_etag(path):
    """Data files are multipart uploads, whose ETag is not their MD5."""
    content = path.read_bytes()
    if path.suffix == ".set":
        return f'"{hashlib.md5(content[::-1]).hexdigest()}-2"'
    return f'"{hashlib.md5(content).hexdigest()}"'


@pytest.fixture
def bucket(tmp_path, serve_directory, monkeypatch):
    directory = tmp_path / "s3" / "openneuro.org"
    server = serve_directory(directory.parent)
    server.directory = directory

    def route(handler):
        url = urlsplit(handler.path)
        if url.path != "/openneuro.org":
            etag = compute_etag(directory.parent / unquote(url.path[1:]))
            return None if handler.headers.get("If-Match", "*") in (etag, "*") else (412,)
        query = {key: value for key, (value,) in parse_qs(url.query).items()}
        start = int(query.get("continuation-token", "1/+=0").removeprefix("1/+="))
        paths = sorted(path for path in directory.glob(query["prefix"] + "**") if path.is_file())
        body = "".join(
            f"<Contents><Key>{path.relative_to(directory).as_posix()}</Key>"
            f"<ETag>{compute_etag(path)}</ETag><Size>{path.stat().st_size}</Size></Contents>"
            for path in paths[start : start + PAGE_SIZE]
        )
        if is_truncated := start + PAGE_SIZE < len(paths):
            body += f"<NextContinuationToken>1/+={start + PAGE_SIZE}</NextContinuationToken>"
        body += f"<IsTruncated>{str(is_truncated).lower()}</IsTruncated>"
        namespace = "http://s3.amazonaws.com/doc/2006-03-01/"
        return 200, f'<ListBucketResult xmlns="{namespace}">{body}</ListBucketResult>'.encode()

    server.route = route
    monkeypatch.setattr(hosts, "OPENNEURO_BUCKET_URL", f"{server.url}/openneuro.org")
    return server


def write_recording(root, subject, session, suffix="task-Drive", sfreq=1024, seconds=21, alpha=0):
    """Write noise with an offset, as a DC-coupled amplifier does, and return the files' prefix."""
    directory = root / f"sub-{subject}/ses-{session}/eeg"
    directory.mkdir(parents=True, exist_ok=True)
    stem, names = f"{directory}/sub-{subject}_ses-{session}_{suffix}", ["Cz", "Oz", "EXG1"]
    rng = np.random.default_rng(list(f"{subject}{session}{suffix}".encode()))
    microvolts = rng.normal(5000, 1.5 * sfreq**0.5, (3, seconds * sfreq))
    microvolts += alpha * np.sin(2 * np.pi * 10 * np.arange(seconds * sfreq) / sfreq)
    export_set(f"{stem}_eeg.set", microvolts * 1e-6, sfreq, names)
    sidecar = {"PowerLineFrequency": 60, "SamplingFrequency": sfreq}
    (directory / f"{stem}_eeg.json").write_text(json.dumps(sidecar))
    (root / "dataset_description.json").write_text('{"Name": "Example"}')
    return stem


def list_recordings(root):
    return sorted(path.name.partition("_task")[0] for path in root.glob("sub-*/**/*.set"))


@pytest.fixture
def dataset(bucket):
    root = bucket.directory / "ds000001"
    for subject, session in [("01", "a"), ("01", "b"), ("02", "a")]:
        write_recording(root, subject, session, sfreq=128)
    names = ["README", "notes é+.txt", "sub-01/sub-01_sessions.json", ".datalad/config"]
    names += ["derivatives/a", "sub-01/ses-a/anat/a.nii", "sub-03/anat/a.nii", "sub-03/a.json"]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("" if name == "README" else "{}")
    return root


def test_only_selected_eeg_is_downloaded(bucket, dataset, read_files, home):
    root = fetch_dataset("DS000001", subjects=["1"], sessions=["ses-b"])
    assert list_recordings(root) == ["sub-01_ses-b"]
    assert sum(name.endswith(".set") for name in bucket.requests) == 1
    assert sum("list-type=2" in name for name in bucket.requests) == 3
    assert list_recordings(resolve_dataset("ds000001", ["02"])) == ["sub-01_ses-b", "sub-02_ses-a"]

    shutil.rmtree(root / "sub-01")
    assert len(load_windows("ds000001", subject="02")) == 2
    fetch_dataset("ds000001", sessions=["a"])
    excluded = ("sub-03", "derivatives", ".datalad", "sub-01/ses-a/anat")
    expected = {n: v for n, v in read_files(dataset).items() if not n.startswith(excluded)}
    assert read_files(root) == expected
    assert sum(name.endswith(".set") for name in bucket.requests) == 3

    bucket.requests.clear()
    shutil.rmtree(home / "downloads")
    assert resolve_dataset("ds000001") == resolve_dataset("ds000001", sessions=["b"]) == root
    assert not bucket.requests


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ds000002", {}, "ds000002 is not a public dataset"),
        ("ds000003", {}, "ds000003 has no EEG"),
        ("ds000001", {"sessions": ["c"]}, "Unknown session 'c'.* a, b"),
        ("ds000001", {"sessions": []}, "Unknown session"),
        ("ds000001", {"subjects": ["02"], "sessions": ["b"]}, "session of subject 02 'b'"),
        ("eegmat", {"sessions": ["a"]}, "only be fetched by whole subjects"),
    ],
)
def test_invalid_selection_downloads_nothing(bucket, dataset, name, options, message):
    shutil.copytree(dataset / "sub-03", bucket.directory / "ds000003/sub-03")
    with pytest.raises(EegdriveError, match=message):
        fetch_dataset(name, **options)
    assert all("list-type=2" in request for request in bucket.requests)


@pytest.mark.parametrize("response", [(503,), (200,), (200, b"<html></html>")])
def test_failed_listing_is_not_cached(bucket, dataset, response):
    bucket.faults["openneuro.org?list-type=2&prefix=ds000001/"] = [response]
    with pytest.raises(EegdriveError, match=f"Could not fetch {bucket.url}/openneuro.org"):
        fetch_dataset("ds000001")
    assert len(list_recordings(fetch_dataset("ds000001"))) == 3


def test_files_are_verified_by_hash_or_by_size(bucket, dataset):
    stem = "sub-02_ses-a_task-Drive_eeg"
    for name, fault, message in [
        (f"{stem}.json", "flip", "checksum mismatch"),
        (f"{stem}.set", (200, b"short"), "it has 5 bytes instead of"),
    ]:
        bucket.faults = {name: [fault]}
        with pytest.raises(EegdriveError, match=message):
            fetch_dataset("ds000001", subjects=["02"], jobs=1)


def test_mirror_with_other_etags(bucket, dataset, serve_directory):
    mirror = serve_directory(dataset)
    mirror.route = lambda handler: None if handler.headers["If-Match"] in (None, "*") else (412,)
    assert len(list_recordings(fetch_dataset("ds000001", mirror=mirror.url))) == 3
    assert all("list-type=2" in request for request in bucket.requests)


def test_output_rule_edits_and_new_version(bucket, dataset, tmp_path, home, read_files, caplog):
    with pytest.raises(EegdriveError, match="does not hold this dataset"):
        fetch_dataset("ds000001", dataset / "sub-03")
    out = fetch_dataset("ds000001", tmp_path / "out", subjects=["01"], sessions=["a"])
    (out / "README").write_text("edited")

    (dataset / "notes é+.txt").unlink()
    for subject in ("01", "02"):
        write_recording(dataset, subject, "a", sfreq=128, alpha=9)
    with pytest.raises(EegdriveError, match=r"(?s)412 .* changed .* delete .*ds000001.files.json"):
        fetch_dataset("ds000001", out, subjects=["02"])
    (home / "datasets/ds000001.files.json").unlink()
    fetch_dataset("ds000001", out, subjects=["02"])
    assert list_recordings(out) == ["sub-01_ses-a", "sub-02_ses-a"]
    assert read_files(out).items() - read_files(dataset).items() == {("README", b"edited")}
    assert "README" in caplog.messages[-1]
    fetch_dataset("ds000001", out, subjects=["02"], overwrite=True)
    assert (out / "README").read_text() == ""


def test_ds004657_compares_its_sessions_across_subjects(bucket):
    source = bucket.directory / "ds004657"
    for subject in ("001", "002", "003"):
        write_recording(source, subject, "SCMM", alpha=20)
        write_recording(source, subject, "SCFG", sfreq=8192 if subject == "002" else 1024)
    write_recording(source, "001", "SCPB")
    assert CliRunner().invoke(app, ["fetch", "ds004657", "--sessions", "SCMM"]).exit_code == 0
    root = resolve_dataset("ds004657", sessions=["SCMM"])
    assert len(load_features("ds004657", scenario="SCMM")) == 6
    assert sum(name.endswith(".set") for name in bucket.requests) == 3

    predictions = benchmark("ds004657", "logistic", scenarios=["SCMM", "SCFG"], jobs=1).predictions
    assert sum(name.endswith(".set") for name in bucket.requests) == 6
    predictions = predictions[predictions["model"] == "logistic"]
    assert len(predictions) == 12
    assert (predictions["y_true"] == (predictions["session"] == "SCFG")).all()
    means = predictions.groupby(["subject", "y_true"])["probability"].mean().unstack()
    assert (means[1] > means[0]).tolist() == [True] * 3
    features = load_features("ds004657", "session=SCMM,SCFG")
    power = np.array([features[index][0] for index in range(12)])
    assert power.shape == (12, 2, 5)
    # The noise has the same spectral density at either rate.
    np.testing.assert_allclose(power[..., -1], np.median(power[..., -1]), rtol=0.4)
    assert validate_dataset(root).errors == []


def test_ds004105_reaction_times(tmp_path, convert_with_recipe):
    stem = write_recording(
        tmp_path / "source", "01", "01", "task-DriveRandomSound_run-2", seconds=50
    )
    with pytest.raises(EegdriveError, match=r"run-2_events\.tsv cannot be read"):
        convert_study(tmp_path / "source", tmp_path / "bids", recipe="ds004105")
    events = [(4, 1111), (4.25, 4230), (4.5, 4311), (4.5, 1112), (6, 4312)]
    events += [(11, 1321), (12, 1141), (12.75, 4311)]  # This correction does not end.
    events += [(20, 1121), (21, 4311), (22, 4312), (30, 1131), (30.625, 4311), (32, 4312)]
    events += [(40, 1121), (40.125, 4311), (41, 4312)]
    with open(f"{stem}_events.tsv", "w") as stream:  # noqa: PTH123
        stream.write("onset\tduration\tvalue\n" + "".join(f"{t}\tn/a\t{c}\n" for t, c in events))
    root = convert_with_recipe(tmp_path / "source", "ds004105")
    windows = load_features(root, "reaction_time", binary=False).get_metadata()
    assert windows[["onset", "target"]].to_numpy().tolist() == [[1, 0.5], [9, 0.75], [27, 0.625]]
