import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from eegdrive_bids import EegdriveError, fetch_dataset, load_features, pack_dataset
from eegdrive_bids.catalog import fetch
from eegdrive_bids.core.files import hash_file
from eegdrive_bids.workflows.datasets import resolve_dataset


def list_subject_directories(root):
    return sorted(path.name for path in root.glob("sub-*"))


@pytest.fixture
def physionet(test_data, serve_directory, monkeypatch):
    server = serve_directory(test_data / "eegmat")
    monkeypatch.setenv("EEGDRIVE_MIRROR", server.url)
    return server


@pytest.fixture
def published(bids_root, tmp_path, serve_directory):
    server = serve_directory(tmp_path / "site")
    server.pin = hash_file(pack_dataset(bids_root, tmp_path / "site" / "study"))
    server.dataset_url = f"{server.url}/study"
    return server


def test_catalog_name_loads_and_fetches_incrementally(physionet, home):
    assert len(load_features("eegmat", target="cognitive_load", subject=["00"])) == 24
    root = fetch_dataset("EEGMAT", subjects=["sub-00", "1"])
    assert list_subject_directories(root) == ["sub-00", "sub-01"]
    assert (root / "participants.tsv").read_text().count("sub-") == 2
    assert sorted(physionet.requests) == [f"Subject0{s}_{p}.edf" for s in "01" for p in "12"]

    # A missing file is restored from the downloads, and a complete dataset needs no downloads.
    data = next(root.glob("sub-01/eeg/*rest*.eeg"))
    digest = hash_file(data)
    data.unlink()
    fetch_dataset("eegmat", subjects=["01"])
    assert hash_file(data) == digest
    shutil.rmtree(home / "downloads")
    assert resolve_dataset("eegmat", ["00", "01"]) == root
    assert len(physionet.requests) == 4
    assert not (home / "downloads").exists()


def test_deleted_subject_is_restored_when_another_is_added(physionet):
    root = fetch_dataset("eegmat", subjects=["00"])
    shutil.rmtree(root / "sub-00")
    fetch_dataset("eegmat", subjects=["01"])
    assert len(list(root.glob("sub-*/eeg/*.eeg"))) == 4


def test_partial_cache_is_rejected_offline(test_data, closed_port):
    root = fetch_dataset("eegmat", subjects=["00"], mirror=test_data / "eegmat")
    with pytest.raises(EegdriveError) as failure:
        resolve_dataset("eegmat", jobs=1)
    for part in [f"{closed_port}/Subject01_1.edf", "--mirror DIRECTORY", "1 of the 36", str(root)]:
        assert part in str(failure.value)


def test_fetch_command_with_output_directory(physionet, eegdrive, tmp_path):
    out = tmp_path / "my bids"
    process = eegdrive(
        "fetch", "eegmat", "--subjects", "02", "03", "--out", out, "--mirror", physionet.url
    )
    assert (process.returncode, process.stdout) == (0, f"{out}\n")
    assert "Downloading file" not in process.stderr
    assert list_subject_directories(out) == ["sub-02", "sub-03"]


def test_unknown_subject_is_rejected_before_download(physionet):
    for subjects, message in [(["36"], "Unknown subject '36'"), ([""], "Unknown"), ([], "empty")]:
        with pytest.raises(EegdriveError, match=message):
            fetch_dataset("eegmat", subjects=subjects)
    assert not physionet.requests


def test_packed_dataset_round_trip_downloads_once(published, bids_root, read_files):
    assert list_subject_directories(fetch_dataset(published.dataset_url, subjects=["02"])) == [
        "sub-02"
    ]
    root = resolve_dataset(published.dataset_url + "/")
    assert read_files(root) == read_files(bids_root)
    (root / "README").unlink()
    assert resolve_dataset(f"{published.dataset_url}/registry.txt#sha256={published.pin}") == root
    assert read_files(root) == read_files(bids_root)
    # The second unpinned call checks the registry, and the pinned call requests nothing.
    assert len(published.requests) - 1 == len(set(published.requests)) == 5


def test_doi_cache_is_independent_of_mirror(published, bids_root, read_files, closed_port):
    root = fetch_dataset("doi:10.5281/zenodo.0", mirror=published.dataset_url)
    assert read_files(root) == read_files(bids_root)
    assert fetch_dataset("https://doi.org/10.5281/zenodo.0", mirror=closed_port) == root


def test_pin_selects_registry_version(published, bids_root, tmp_path):
    old = fetch_dataset(published.dataset_url)
    with pytest.raises(EegdriveError, match=r"registry\.txt: checksum mismatch"):
        fetch_dataset(f"{published.dataset_url}#sha256={'0' * 64}")
    with pytest.raises(EegdriveError, match="64 hexadecimal"):
        fetch_dataset(f"{published.dataset_url}#sha256=abc")

    (bids_root / "README").write_text("second edition")
    pin = hash_file(pack_dataset(bids_root, tmp_path / "site" / "study"))
    published.requests.clear()
    new = fetch_dataset(f"{published.dataset_url}#sha256={pin}")
    assert (new / "README").read_text() == "second edition" != (old / "README").read_text()
    assert published.requests == ["registry.txt", "dataset.zip"]
    assert fetch_dataset(published.dataset_url) == new
    published.requests.clear()
    assert fetch_dataset(f"{published.dataset_url}#sha256={published.pin}") == old
    assert not published.requests


def test_failed_fetch_leaves_no_dataset_and_resumes(published, bids_root, read_files, home):
    published.faults = {"registry.txt": ["flip"], "sub-03.zip": ["cut"]}
    for message in ["not a registry", "interrupted"]:
        with pytest.raises(EegdriveError, match=message):
            fetch_dataset(published.dataset_url, jobs=1)
        assert not (home / "datasets").exists()
    assert read_files(fetch_dataset(published.dataset_url)) == read_files(bids_root)
    assert published.requests.count("sub-02.zip") == 1


def test_corrupt_cached_registry_is_replaced(published, home):
    root = fetch_dataset(published.dataset_url)
    next(home.glob("downloads/*/registry.txt")).write_text("")
    assert fetch_dataset(published.dataset_url) == root


def test_concurrent_fetches_download_once(published, bids_root, read_files):
    with ThreadPoolExecutor(2) as pool:
        roots = list(pool.map(fetch_dataset, [published.dataset_url] * 2))
    assert read_files(roots[0]) == read_files(roots[1]) == read_files(bids_root)
    assert sum(name.endswith(".zip") for name in published.requests) == 4


@pytest.mark.parametrize("out_name", [None, "out"])
@pytest.mark.parametrize("source_type", ["catalog", "packed"])
def test_fetch_keeps_and_reports_edits(
    source_type, out_name, request, tmp_path, read_files, caplog
):
    is_catalog = source_type == "catalog"
    server = request.getfixturevalue("physionet" if is_catalog else "published")
    dataset = "eegmat" if is_catalog else server.dataset_url
    out = out_name and tmp_path / out_name
    root = fetch_dataset(dataset, out, subjects=["01"])
    original = read_files(root)
    edited = next(root.glob("sub-01/eeg/*channels.tsv" if is_catalog else "sub-01/eeg/*.json"))
    data = next(root.glob("sub-01/eeg/*.eeg" if is_catalog else "sub-01/eeg/*.edf"))
    edited.write_bytes(edited.read_bytes().replace(b"good", b"bad").replace(b"content", b"edit"))
    data.write_bytes(b"edit" + data.read_bytes()[4:])
    for name in ["derivatives/ica/result.txt", "sub-01/notes.txt"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("user data")
    expected = read_files(root)
    sidecars = set(data.parent.glob("*.json")) - {edited}
    for missing in [None, "README", *sidecars, None]:
        if missing:
            (root / missing).unlink()
        caplog.clear()
        fetch_dataset(dataset, out, subjects=["01"])
        assert read_files(root) == expected
        assert edited.name in caplog.text
        assert data.name in caplog.text
    fetch_dataset(dataset, out, subjects=["02"])
    assert list_subject_directories(root) == ["sub-01", "sub-02"]
    assert read_files(root / "sub-01").items() == {
        (name.removeprefix("sub-01/"), value)
        for name, value in expected.items()
        if name.startswith("sub-01/")
    }

    fetch_dataset(dataset, out, subjects=["01"], overwrite=True)
    for path in (edited, data):
        assert path.read_bytes() == original[path.relative_to(root).as_posix()]
    for name in ["derivatives/ica/result.txt", "sub-01/notes.txt"]:
        assert (root / name).read_text() == "user data"
    caplog.clear()
    fetch_dataset(dataset, out, subjects=["01"])
    assert "modified" not in caplog.text


def test_full_cache_with_edits_is_only_read(physionet, home):
    root = fetch_dataset("eegmat", subjects=["01"])
    (root / "README").write_text("edited")
    shutil.rmtree(home / "downloads")
    before = {path: path.stat().st_mtime_ns for path in home.rglob("*")}
    physionet.requests.clear()
    assert resolve_dataset("eegmat", ["01"]) == root
    assert {path: path.stat().st_mtime_ns for path in home.rglob("*")} == before
    assert not physionet.requests


def test_other_dataset_is_refused_before_any_download(
    published, physionet, bids_root, tmp_path, read_files
):
    expected = read_files(bids_root)
    for path in bids_root.rglob("*.edf"):
        path.write_text(f"another {path.name}")
    other = fetch_dataset(pack_dataset(bids_root, tmp_path / "other site"), tmp_path / "other")
    converted = fetch_dataset("eegmat", tmp_path / "converted", subjects=["01"])
    physionet.requests.clear()
    before = read_files(other), read_files(converted)
    for dataset, out in [
        (published.dataset_url, other),
        (published.dataset_url, converted),
        (published.dataset_url, other / "stimuli"),
        ("eegmat", other),
    ]:
        with pytest.raises(EegdriveError, match="does not hold this dataset"):
            fetch_dataset(dataset, out)
    assert (read_files(other), read_files(converted)) == before
    assert {*published.requests, *physionet.requests} == {"registry.txt"}

    fetch_dataset(published.dataset_url, converted, overwrite=True)
    assert read_files(converted / "sourcedata/withdrawn/1") == before[1]
    shutil.rmtree(converted / "sourcedata")
    assert read_files(converted) == expected
    assert list_subject_directories(
        fetch_dataset("eegmat", other, subjects=["01"], overwrite=True)
    ) == ["sub-01"]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_new_version_updates_out_and_keeps_edits(
    published, bids_root, tmp_path, read_files, caplog, has_manifest
):
    out = fetch_dataset(published.dataset_url, tmp_path / "out")
    if not has_manifest:  # As release 0.1.0 left it.
        (out / ".eegdrive-fetch.json").unlink()
    (out / "README").write_text("edited")
    (out / "sub-03/eeg/sub-03_task-a_eeg.json").write_text("edited")
    for label in ("02", "03"):
        shutil.rmtree(bids_root / f"sub-{label}")
    (bids_root / "sub-04/eeg").mkdir(parents=True)
    (bids_root / "sub-04/eeg/sub-04_task-a_eeg.json").write_text("new subject")
    for name in ("README", "sub-01/eeg/sub-01_task-a_eeg.json"):
        (bids_root / name).write_text("second version")
    pack_dataset(bids_root, tmp_path / "site" / "study")

    fetch_dataset(published.dataset_url, out, subjects=["04"])
    assert read_files(out) == read_files(bids_root) | {
        "README": b"edited",
        "sourcedata/withdrawn/1/sub-03/eeg/sub-03_task-a_eeg.json": b"edited",
    }
    assert list_subject_directories(out) == ["sub-01", "sub-04"]
    assert "withdrew sub-02, sub-03" in caplog.text
    assert "previous version:\n  README" in caplog.text
    assert read_files(fetch_dataset(published.dataset_url, tmp_path / "new")) == read_files(
        bids_root
    )
    assert read_files(fetch_dataset(published.dataset_url)) == read_files(bids_root)


@pytest.mark.parametrize("fault", ["busy", "stall", "flip"])
def test_failed_update_check_prints_the_cached_date(published, home, caplog, monkeypatch, fault):
    root = fetch_dataset(published.dataset_url)
    os.utime(next(home.glob("downloads/*/registry.txt")), (1e9, 1e9))
    monkeypatch.setattr(fetch, "UPDATE_CHECK_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr("eegdrive_bids.catalog.hosts.RETRY_COUNT", 2)
    published.requests.clear()
    published.faults["registry.txt"] = [fault]
    assert fetch_dataset(published.dataset_url) == root
    assert "cached on 2001-09-09" in caplog.text
    assert published.requests == ["registry.txt"]


def test_v1_out_needs_no_overwrite_after_downloads_are_deleted(tmp_path, read_files):
    stored = Path(__file__).parents[1] / "stored" / "v1"
    out = shutil.copytree(stored / "bids", tmp_path / "out")
    next(out.rglob("*channels.tsv")).write_text("edited")
    expected = read_files(out)
    (out / "README").unlink()
    assert read_files(fetch_dataset(stored / "packed", out)) == expected

    # That release omitted the conversion manifest from a partial fetch.
    for name in (".eegdrive-fetch.json", "code/eegdrive-written.json"):
        (out / name).unlink()
    shutil.rmtree(out / "sub-P02")
    assert list_subject_directories(fetch_dataset(stored / "packed", out)) == ["sub-P01", "sub-P02"]


def test_out_without_manifest_is_identified_by_its_data_files(published, bids_root, read_files):
    for path in bids_root.rglob("*.edf"):
        path.write_text(f"another {path.name}")
    before = read_files(bids_root)
    with pytest.raises(EegdriveError, match="does not hold this dataset"):
        fetch_dataset(published.dataset_url, bids_root)
    assert read_files(bids_root) == before


@pytest.mark.parametrize("source_type", ["catalog", "packed"])
def test_overwrite_keeps_edits_of_unrequested_incomplete_subject(source_type, request, caplog):
    is_catalog = source_type == "catalog"
    server = request.getfixturevalue("physionet" if is_catalog else "published")
    dataset = "eegmat" if is_catalog else server.dataset_url
    root = fetch_dataset(dataset, subjects=["01", "02"])
    edited = next(root.glob("sub-02/eeg/*channels.tsv" if is_catalog else "sub-02/eeg/*.edf"))
    expected = edited.read_bytes().replace(b"good", b"bad").replace(b"content", b"edit")
    edited.write_bytes(expected)
    (missing := next(root.glob("sub-02/eeg/*.json"))).unlink()
    fetch_dataset(dataset, subjects=["01"], overwrite=True)
    assert missing.is_file()
    assert edited.read_bytes() == expected
    assert edited.name in caplog.messages[-1]
