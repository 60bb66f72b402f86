import logging
import re
import time
import tracemalloc
from dataclasses import replace
from email.utils import formatdate

import numpy as np
import pooch
import pytest

from eegdrive_bids.catalog import download, hosts
from eegdrive_bids.catalog.base import RemoteFile
from eegdrive_bids.catalog.download import Downloader
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import hash_file

CHUNK = 2**16
CONTENT = np.random.default_rng(0).bytes(8 * CHUNK)


@pytest.fixture
def server(tmp_path, serve_directory):
    (tmp_path / "data").write_bytes(CONTENT)
    server = serve_directory(tmp_path)
    checksum = f"sha256:{hash_file(tmp_path / 'data')}"
    server.file = RemoteFile("data", checksum, len(CONTENT), f"{server.url}/data")
    return server


@pytest.fixture
def download_files(home):
    return lambda *files: Downloader().download_files(files, home, "Do this.")


def list_ranges(server):
    return [headers["Range"] for headers in server.headers]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("flip", "checksum mismatch"),
        ("busy", "the server returned 503"),
        ("grow", "it exceeds its declared size of 524,288 bytes"),
        ((202,), "the server returned 202 Accepted without the file"),
        ((200,), "the server returned an empty response"),
        ((200, b"Log in", {"Content-Type": "text/html"}), "the server returned a web page"),
        ((403,), "the server returned 403"),
        ((429, b"", {"Retry-After": 7200}), "the server returned 429 .* a delay of 7200 s"),
    ],
)
def test_failed_download_reports_reason_and_leaves_no_file(
    server, download_files, home, fault, reason
):
    server.faults["data"] = [fault]
    with pytest.raises(EegdriveError, match=f"{server.url}/data: {reason}.*\nDo this"):
        download_files(server.file)
    assert not list(home.iterdir())


def test_transient_errors_are_retried(server, download_files, home, monkeypatch):
    monkeypatch.setattr(hosts, "RETRY_COUNT", 2)
    server.faults["data"] = ["flip", "busy"]
    download_files(server.file)
    assert server.requests == ["data"] * 3
    assert (home / "data").read_bytes() == CONTENT
    assert not pooch.get_logger().filters

    with pytest.raises(EegdriveError, match="404"):
        download_files(RemoteFile("absent", None, 9, f"{server.url}/absent"))
    assert server.requests.count("absent") == 1


def test_interrupted_transfer_resumes_while_it_progresses(server, download_files, home, read_files):
    server.faults["data"] = ["cut", "cut", "busy"]
    with pytest.raises(EegdriveError, match="503"):
        download_files(server.file)
    assert not (home / "data").exists()
    server.faults["data"] = [(302, b"", {"Location": "/data"})]
    download_files(server.file)
    assert list_ranges(server) == [None, f"bytes={4 * CHUNK}-", *[f"bytes={6 * CHUNK}-"] * 3]
    assert read_files(home) == {"data": CONTENT}
    assert all(re.fullmatch(r"eegdrive-bids/\d.*", h["User-Agent"]) for h in server.headers)


def test_server_without_byte_ranges(server, download_files, home):
    server.faults["data"] = ["cut", "ignore-range"]
    download_files(server.file)
    assert (home / "data").read_bytes() == CONTENT


@pytest.mark.parametrize(("content", "request_count"), [(CONTENT, 1), (b"corrupt", 2)], ids="ab")
def test_complete_or_corrupt_partial_file(
    server, download_files, home, monkeypatch, content, request_count
):
    server.faults["data"] = ["cut", "busy"]
    with pytest.raises(EegdriveError):
        download_files(server.file)
    next(home.iterdir()).write_bytes(content)
    monkeypatch.setattr(hosts, "RETRY_COUNT", 1)
    download_files(server.file)
    assert (home / "data").read_bytes() == CONTENT
    assert len(server.requests) == 2 + request_count


def test_file_without_checksum_is_not_resumed(server, download_files, monkeypatch):
    monkeypatch.setattr(hosts, "RETRY_COUNT", 1)
    server.faults["data"] = ["cut", "cut"]
    with pytest.raises(EegdriveError, match="interrupted"):
        download_files(replace(server.file, checksum=None))
    assert list_ranges(server) == [None, None]


def test_retry_after_as_seconds_or_date(server):
    class RecordingEvent(list):
        wait = list.append

    def request():
        with hosts.open_url(server.file.url) as response:
            return response.content

    delays = RecordingEvent()
    values = [17, formatdate(time.time() + 300, usegmt=True), "invalid"]
    server.faults["data"] = [(429, b"", {"Retry-After": value}) for value in values]
    assert hosts.call_with_retries(request, "", delays) == CONTENT
    assert delays == [17, pytest.approx(270, abs=30), 60]

    server.faults["data"] = [(503, b"", {"Retry-After": 0})] * 11
    with pytest.raises(hosts.HostError, match="503"):
        hosts.call_with_retries(request, "", delays)


def test_mirrors_are_tried_in_order(server, download_files, home, serve_directory, closed_port):
    empty = serve_directory(home / "empty")
    urls = f"{empty.url}/data", server.file.url, f"{server.url}/unused"
    file = replace(server.file, url=f"{closed_port}/data", mirrors=urls)
    download_files(file, replace(file, name="copy"))
    assert (empty.requests, server.requests) == (["data"], ["data", "data"])

    with pytest.raises(EegdriveError, match=f"{closed_port}.*unreachable.*\n.*{empty.url}.*404"):
        download_files(replace(file, name="third", mirrors=urls[:1]))


def test_only_missing_or_corrupt_files_are_downloaded(server, download_files, home, read_files):
    download_files(server.file)
    download_files(server.file)
    assert server.requests == ["data"]
    (home / "data").write_text("corrupt")
    (home / "tmp12345678").write_text("half")
    download_files(server.file)
    assert read_files(home) == {"data": CONTENT}


def test_download_with_insufficient_disk_space(server, download_files):
    with pytest.raises(EegdriveError, match="GB free"):
        download_files(replace(server.file, size=10**17))
    assert not server.requests


def test_memory_is_independent_of_file_size(server, download_files, tmp_path):
    (tmp_path / "data").write_bytes(CONTENT * 64)
    file = replace(server.file, size=2**25, checksum=f"sha256:{hash_file(tmp_path / 'data')}")
    tracemalloc.start()
    try:
        download_files(file)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_progress_shows_bytes_and_time_left(monkeypatch, caplog, capsys):
    counts = [(megabytes * 10**6, 10**9) for megabytes in (100, 200, 300)]
    monkeypatch.setattr(download, "LOG_INTERVAL_SECONDS", -1)
    with caplog.at_level(logging.INFO, "eegdrive_bids"):
        monkeypatch.setattr(download.time, "monotonic", iter(range(0, 10**6, 100)).__next__)
        download._report_progress(iter(counts))
    assert re.fullmatch(r"Downloading: 300.0 MB of 1.0 GB, about .* left", caplog.messages[-1])
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    download._report_progress(iter(counts))
    assert "0.3/1.0 GB" in capsys.readouterr().err
