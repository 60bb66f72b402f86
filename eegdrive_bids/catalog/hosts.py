"""HTTP requests with retries, and the listings of Zenodo, figshare, Dataverse and OpenNeuro."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urlencode, urljoin

import requests
from defusedxml import ElementTree
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from eegdrive_bids import __version__
from eegdrive_bids.catalog.base import RemoteFile
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger

DOI_API_URL = "https://doi.org/api/handles"
ZENODO_API_URL = "https://zenodo.org/api/records"
FIGSHARE_API_URL = "https://api.figshare.com/v2/articles"
OPENNEURO_BUCKET_URL = "https://s3.amazonaws.com/openneuro.org"

RETRY_COUNT, RETRY_DELAY_SECONDS = 2, 1.0
_TIMEOUT_SECONDS = 30
#: The limits on one `Retry-After`, and on their number for one file.
_MAX_WAIT_SECONDS, _MAX_WAIT_COUNT = 600, 10
#: figshare answers a client that it takes for a bot with an empty 202.
_RETRYABLE_STATUS_CODES = {202, 408, 429, *range(500, 600)}
# Byte ranges refer to the encoded content, so none is accepted.
_HEADERS = {"User-Agent": f"eegdrive-bids/{__version__}", "Accept-Encoding": "identity"}
# Each of these matches a DOI of the host, and the URL of a landing page.
_ZENODO_RECORD = re.compile(r"(?i)(?:10\.5281/zenodo\.|//zenodo\.org/records?/)(\d+)$")
_FIGSHARE_ARTICLE = re.compile(
    r"(?i)(?:10\.6084/m9\.figshare\.|figshare\.com/articles/(?:[^/]+/){0,2})"
    r"(\d{5,})(?:(?:\.v|/)(\d+))?$"
)


class HostError(Exception):
    """A failed request. The message is the reason, without the URL.

    ``retry_after`` is the delay in seconds that a rate-limited host requests.
    """

    def __init__(
        self, reason: str, is_retryable: bool = True, retry_after: float | None = None
    ) -> None:
        super().__init__(reason)
        self.is_retryable, self.retry_after = is_retryable, retry_after


@contextmanager
def open_url(url: str, headers: Mapping[str, str] | None = None) -> Iterator[requests.Response]:
    """Yield the streamed response to a GET request. Any failure raises `HostError`."""
    headers = {**_HEADERS, **(headers or {})}
    try:
        with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            if response.status_code not in ((200, 206, 416) if "Range" in headers else (200,)):
                raise _build_status_error(response)
            yield response
    except requests.exceptions.SSLError as error:
        raise HostError("the server's certificate was rejected") from error
    except requests.exceptions.ChunkedEncodingError as error:
        raise HostError("the connection was interrupted") from error
    except (requests.ConnectionError, requests.Timeout) as error:
        raise HostError("the server is unreachable, or the request timed out") from error
    except requests.RequestException as error:
        raise HostError(str(error).rstrip("."), is_retryable=False) from error


def _build_status_error(response: requests.Response) -> HostError:
    status, retry_after = response.status_code, None
    reason = f"the server returned {status} {response.reason}"
    if status == 202:
        reason += " without the file, as it does for a client that it takes for a bot"
    elif status == 412:
        reason += ", so the file has changed at the source"
    elif status in (429, 503):
        try:
            retry_after = Retry().parse_retry_after(response.headers["Retry-After"])
        except KeyError, InvalidHeader:
            retry_after = 60 if status == 429 else None  # Zenodo's limits are per minute.
        reason += "" if retry_after is None else f", and asks for a delay of {retry_after:.0f} s"
    return HostError(reason, status in _RETRYABLE_STATUS_CODES, retry_after)


def call_with_retries[Result](
    request: Callable[[], Result],
    url: str,
    canceled: threading.Event,
    get_progress: Callable[[], int] = int,
) -> Result:
    """Repeat ``request`` after a transient `HostError`, until ``canceled`` is set.

    A rate limit does not count toward `RETRY_COUNT`, and neither does an attempt after which
    ``get_progress`` returns a new maximum.
    """
    failure_count, wait_count, max_progress = 0, 0, get_progress()
    while True:
        try:
            return request()
        except HostError as error:
            if (delay := error.retry_after) is not None:
                if (wait_count := wait_count + 1) > _MAX_WAIT_COUNT or delay > _MAX_WAIT_SECONDS:
                    raise
                logger.info("%s is rate-limited; retrying in %.0f s.", url, delay)
            else:
                failure_count = 0 if get_progress() > max_progress else failure_count + 1
                max_progress = max(max_progress, get_progress())
                if failure_count > RETRY_COUNT or not error.is_retryable:
                    raise
            if canceled.wait(max(delay or 0, RETRY_DELAY_SECONDS * max(failure_count, 1))):
                raise


def _query_api[Result](
    url: str, parse: Callable[[requests.Response], Result], canceled: threading.Event | None = None
) -> Result:
    def request() -> Result:
        with open_url(url) as response:
            text = response.text
            try:
                return parse(response)
            except (ValueError, LookupError, TypeError, SyntaxError) as error:
                raise HostError(f"the response is not a listing: {text!r:.80}") from error

    try:
        return call_with_retries(request, url, canceled or threading.Event())
    except HostError as error:
        raise EegdriveError(f"Could not fetch {url}: {error}.") from error


def list_doi_files(doi: str, canceled: threading.Event | None = None) -> list[RemoteFile]:
    """List the files of a Zenodo record, a figshare article or a Dataverse dataset.

    No landing page is requested, because hosts protect those from programs.
    """

    def query(url: str, parse: Callable[[Any], Any]) -> Any:
        return _query_api(url, lambda response: parse(response.json()), canceled)

    def parse_handle(handle: Any) -> str:
        return [value["data"]["value"] for value in handle["values"] if value["type"] == "URL"][0]  # noqa: RUF015

    def parse_zenodo(record: Any) -> list[RemoteFile]:
        files = record["files"]
        return [RemoteFile(f["key"], f["checksum"], f["size"], f["links"]["self"]) for f in files]

    def parse_figshare(article: Any) -> list[RemoteFile]:
        return [
            RemoteFile(f["name"], f"md5:{f['computed_md5']}", f["size"], f["download_url"])
            for f in article["files"]
        ]

    def parse_dataverse(dataset: Any) -> list[RemoteFile]:
        files = [file["dataFile"] for file in dataset["data"]["latestVersion"]["files"]]
        base_url = urljoin(location, "/api/access/datafile")
        return [
            RemoteFile(f["filename"], None, f["filesize"], f"{base_url}/{f['id']}") for f in files
        ]

    location = doi
    if not (_ZENODO_RECORD.match(doi) or _FIGSHARE_ARTICLE.match(doi)):
        location = query(f"{DOI_API_URL}/{quote(doi)}", parse_handle)
    if match := _ZENODO_RECORD.search(location):
        return query(f"{ZENODO_API_URL}/{match[1]}", parse_zenodo)
    if match := _FIGSHARE_ARTICLE.search(location):
        version = f"/versions/{match[2]}" if match[2] else ""
        return query(f"{FIGSHARE_API_URL}/{match[1]}{version}", parse_figshare)
    try:
        path = f"/api/datasets/:persistentId?persistentId=doi:{quote(doi)}"
        return query(urljoin(location, path), parse_dataverse)
    except EegdriveError as error:
        raise EegdriveError(
            f"{error} doi:{doi} refers to {location}; only Zenodo, figshare and Dataverse are "
            "supported."
        ) from error


def list_openneuro_objects(identifier: str) -> list[RemoteFile]:
    """List the latest version of an OpenNeuro dataset, by path relative to its BIDS root."""

    def parse_page(response: requests.Response) -> tuple[list[RemoteFile], str | None]:
        page, files = ElementTree.fromstring(response.content), []
        for element in page.iterfind("{*}Contents"):
            key, size, etag = (element.findtext("{*}" + tag, "") for tag in ("Key", "Size", "ETag"))
            # The ETag of a multipart upload ends in the number of parts, and is not an MD5.
            md5 = re.fullmatch(r'"([0-9a-f]{32})"', etag)
            name, url = key.partition("/")[2], f"{OPENNEURO_BUCKET_URL}/{quote(key)}"
            files.append(RemoteFile(name, md5 and f"md5:{md5[1]}", int(size), url, etag=etag))
        token = page.findtext("{*}NextContinuationToken")
        if page.findtext("{*}IsTruncated") != ("true" if token else "false"):
            raise ValueError("IsTruncated contradicts NextContinuationToken")
        return files, token

    files: list[RemoteFile] = []
    query = {"list-type": "2", "prefix": f"{identifier}/"}
    while True:
        page_files, token = _query_api(f"{OPENNEURO_BUCKET_URL}?{urlencode(query)}", parse_page)
        files += page_files
        if not token:
            return files
        query["continuation-token"] = token
