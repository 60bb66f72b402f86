"""DOIs, against local servers that follow the hosts' documented APIs."""

import shutil

import pytest

from eegdrive_bids import EegdriveError, fetch_dataset, pack_dataset
from eegdrive_bids.catalog import hosts
from eegdrive_bids.core.files import hash_file


@pytest.fixture
def host(bids_root, tmp_path, serve_directory, monkeypatch):
    """Hosts a pack of 33 subjects, and answers every 10th request with a rate limit."""
    for number in range(4, 34):
        (bids_root / f"sub-{number:02}/eeg").mkdir(parents=True)
        (bids_root / f"sub-{number:02}/eeg/sub-{number:02}_task-a_eeg.edf").write_text(str(number))
    registry = pack_dataset(bids_root, tmp_path / "site")
    server = serve_directory(registry.parent)
    server.pin, server.api_requests = hash_file(registry), []
    files = [
        (p.name, p.stat().st_size, f"{server.url}/redirect/{p.name}")
        for p in registry.parent.iterdir()
    ]
    zenodo = [{"key": n, "size": s, "checksum": "md5:0", "links": {"self": u}} for n, s, u in files]
    figshare = [{"name": n, "size": s, "computed_md5": "0", "download_url": u} for n, s, u in files]
    dataverse = [{"dataFile": {"filename": n, "filesize": s, "id": n}} for n, s, _ in files]

    def build_handle(url):
        values = [
            {"type": "HS_ADMIN", "data": {"value": {}}},
            {"type": "URL", "data": {"value": url}},
        ]
        return 200, {"responseCode": 1, "values": values}

    responses = {
        "/handles/10.1/zenodo": build_handle("https://zenodo.org/record/7"),
        "/handles/10.1/figshare": build_handle("https://a.figshare.com/articles/dataset/B/12345/2"),
        "/handles/10.1/DV/A": build_handle(f"{server.url}/citation?persistentId=doi:10.1/DV/A"),
        "/handles/10.1/journal": build_handle(f"{server.url}/article"),
        "/zenodo/6": (302, b"", {"Location": "/zenodo/7"}),
        "/zenodo/7": (200, {"files": zenodo}),
        "/zenodo/8": (200, {"files": []}),
        "/zenodo/9": (200, b"<html>Maintenance"),
        "/figshare/12345/versions/2": (200, {"files": figshare}),
        "/figshare/54321": (202,),
        "/api/datasets/:persistentId?persistentId=doi:10.1/DV/A": (
            200,
            {"data": {"latestVersion": {"files": dataverse}}},
        ),
    }

    def route(handler):
        if len(server.requests) % 10 == 0 or "python-requests" in handler.headers["User-Agent"]:
            return 429, {"status": 429}, {"Retry-After": 0}
        if handler.path.startswith(("/redirect/", "/api/access/datafile/")):
            return 302, b"", {"Location": "/" + handler.path.rpartition("/")[2]}
        if handler.path in responses:
            server.api_requests.append(handler.path)
        return responses.get(handler.path)

    server.route = route
    for name, path in [("DOI", "handles"), ("ZENODO", "zenodo"), ("FIGSHARE", "figshare")]:
        monkeypatch.setattr(hosts, f"{name}_API_URL", f"{server.url}/{path}")
    return server


@pytest.mark.parametrize(
    ("doi", "api_request_count"),
    [
        ("10.5281/zenodo.7", 1),
        ("10.5281/zenodo.6", 2),
        ("10.6084/m9.figshare.12345.v2", 1),
        ("10.1/zenodo", 2),
        ("10.1/figshare", 2),
        ("10.1/DV/A", 2),
    ],
)
def test_doi_is_resolved_once(host, bids_root, read_files, tmp_path, doi, api_request_count):
    location = f"doi:{doi}#sha256={host.pin}"
    root = fetch_dataset(location, jobs=2)
    assert read_files(root) == read_files(bids_root)
    assert len(host.api_requests) == api_request_count
    host.requests.clear()
    shutil.rmtree(root / "sub-01")
    assert read_files(fetch_dataset(location)) == read_files(
        fetch_dataset(location, tmp_path / "o")
    )
    assert not host.requests


def test_update_check_of_unpinned_doi(host, caplog):
    root = fetch_dataset("doi:10.5281/zenodo.7", subjects=["01"])
    host.requests.clear()
    assert fetch_dataset("doi:10.5281/zenodo.7", subjects=["02"]) == root
    assert len(host.api_requests) == 2
    host.faults["7"] = [(429, b"", {"Retry-After": 60})]
    assert fetch_dataset("doi:10.5281/zenodo.7", subjects=["02"]) == root
    assert "Using the version that was cached" in caplog.text


@pytest.mark.parametrize(
    ("doi", "message"),
    [
        ("10.5281/zenodo.8", "has no file registry.txt. It has no public file"),
        ("10.5281/zenodo.9", "/zenodo/9: the response is not a listing: '<html>"),
        ("10.6084/m9.figshare.54321", "/figshare/54321: the server returned 202"),
        ("10.1/unknown", "/handles/10.1/unknown: the server returned 404"),
        ("10.1/journal", "404 .* refers to http.*/article; only Zenodo"),
    ],
)
def test_host_error_names_the_url(host, doi, message):
    with pytest.raises(EegdriveError, match=message):
        fetch_dataset(f"doi:{doi}")
