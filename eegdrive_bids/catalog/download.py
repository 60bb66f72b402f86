"""Download files with pooch: in parallel, resumably, and verified before they are renamed."""

import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import pooch
from rich import progress
from rich.console import Console
from rich.filesize import decimal

from eegdrive_bids.catalog.base import RemoteFile, is_url
from eegdrive_bids.catalog.hosts import HostError, call_with_retries, list_doi_files, open_url
from eegdrive_bids.core.errors import EegdriveError, format_names
from eegdrive_bids.core.files import check_free_space, hash_json
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.parallel import format_duration

_CHUNK_BYTES = 1 << 16
#: Limits the load on a public host.
_MAX_CONNECTIONS = 4
_LARGE_DOWNLOAD_BYTES = 10**9
LOG_INTERVAL_SECONDS = 10.0


class Downloader:
    """Downloads the files of one fetch. It resolves a DOI once, and tries a failed host last."""

    def __init__(self) -> None:
        self._urls_by_doi: dict[str, dict[str, str]] = {}
        self._doi_lock = threading.Lock()
        self._failed_hosts: set[str] = set()

    def download_files(
        self, files: Sequence[RemoteFile], directory: Path, hint: str, workers: int = 1
    ) -> None:
        """Download those of ``files`` that are missing from ``directory`` or fail their checksum.

        ``hint`` ends the error message of a failed download. The caller must lock ``directory``.
        """
        directory.mkdir(parents=True, exist_ok=True)
        for parent in {(directory / file.name).parent for file in files}:
            parent.mkdir(parents=True, exist_ok=True)  # pooch's threads would race to create it.
            for pooch_temporary in parent.glob("tmp????????"):
                pooch_temporary.unlink()
        canceled = threading.Event()
        transfers = [_Transfer(file, directory, canceled) for file in files]
        byte_count = sum(t.total_bytes - t.received_bytes for t in transfers)
        check_free_space(directory, byte_count)
        if byte_count > _LARGE_DOWNLOAD_BYTES:
            message = "Downloading %s into %s. Select subjects to download less."
            logger.warning(message, decimal(byte_count), directory)

        def reject_record(_: object) -> bool:
            return False

        pool = ThreadPoolExecutor(min(workers, _MAX_CONNECTIONS))
        pooch.get_logger().addFilter(reject_record)  # Its line per file would break the bar.
        try:
            futures = [pool.submit(self._run_transfer, transfer) for transfer in transfers]
            _report_progress(_poll_transfers(futures, transfers))
        except EegdriveError as error:
            raise EegdriveError(f"{error}\n{hint}") from error
        finally:
            canceled.set()
            pool.shutdown(cancel_futures=True)
            pooch.get_logger().removeFilter(reject_record)

    def read_file(self, file: RemoteFile, timeout: float) -> bytes:
        """Return the content of a small ``file``, in one attempt of at most ``timeout`` seconds."""
        result: Future[bytes] = Future()
        no_retries = threading.Event()
        no_retries.set()

        def run_transfer() -> None:
            try:
                with tempfile.TemporaryDirectory() as directory:
                    transfer = _Transfer(file, Path(directory), threading.Event())
                    transfer.receive(self._resolve_url(file.url, no_retries))
                    result.set_result(transfer.partial_path.read_bytes())
            except Exception as error:
                result.set_exception(error)

        # The timeout of requests does not cover name resolution, or a slow response.
        threading.Thread(target=run_transfer, daemon=True).start()
        try:
            return result.result(timeout)
        except (HostError, OSError) as error:
            reason = error if result.done() else f"no response within {timeout:g} s"
            raise EegdriveError(f"Could not fetch {file.url}: {reason}.") from error

    def _run_transfer(self, transfer: _Transfer) -> None:
        """Try the file's URL and then its mirrors, and report the error of each."""
        errors, urls = [], (transfer.file.url, *transfer.file.mirrors)
        for url in sorted(urls, key=lambda url: urlsplit(url).netloc in self._failed_hosts):
            request = partial(transfer.fetch, partial(self._resolve_url, url, transfer.canceled))
            try:
                call_with_retries(request, url, transfer.canceled, transfer.get_resume_offset)
                return
            except HostError as error:
                errors.append(f"Could not fetch {transfer.url or url}: {error}.")
            except EegdriveError as error:
                errors.append(str(error))
            self._failed_hosts.add(urlsplit(url).netloc)
        raise EegdriveError("\n".join(errors))

    def _resolve_url(self, url: str, canceled: threading.Event) -> str:
        """Convert ``doi:DOI/NAME`` to the host's URL, and return any other ``url`` unchanged."""
        if not url.startswith("doi:"):
            return url
        doi, _, name = url.removeprefix("doi:").rpartition("/")
        with self._doi_lock:
            if doi not in self._urls_by_doi:
                self._urls_by_doi[doi] = {f.name: f.url for f in list_doi_files(doi, canceled)}
        if name not in (urls := self._urls_by_doi[doi]):
            listing = format_names(sorted(urls)) or "no public file"
            raise EegdriveError(f"doi:{doi} has no file {name}. It has {listing}.")
        return urls[name]


class _Transfer:
    """The download of one file into a partial file, which a later attempt or process resumes."""

    def __init__(self, file: RemoteFile, directory: Path, canceled: threading.Event) -> None:
        self.file, self.canceled, self._directory, self.url = file, canceled, directory, ""
        self._is_web_page = False
        key = hash_json([file.name, file.checksum, file.etag])[:16]
        self.partial_path = directory / f".partial-{key}"
        is_present = (directory / file.name).exists()
        self.total_bytes = 0 if is_present else file.size
        self.received_bytes = 0 if is_present else self.get_resume_offset()

    def get_resume_offset(self) -> int:
        """Return the number of bytes to keep. Parts that cannot be verified are never joined."""
        is_resumable = (self.file.checksum or self.file.etag) and self.partial_path.exists()
        return self.partial_path.stat().st_size if is_resumable else 0

    def fetch(self, get_url: partial[str]) -> None:
        """Make one attempt, unless the file is present and valid."""

        def download(_: str, output_file: str, __: object) -> None:
            self.receive(get_url())
            self.partial_path.replace(output_file)

        self.url, name = "", self.file.name
        try:
            registry = {name: self.file.checksum}
            pooch.Pooch(self._directory, "", registry).fetch(name, downloader=download)
        except EegdriveError:
            raise
        except ValueError as error:
            reason = "checksum mismatch; it was corrupted in transit or has changed at the source"
            if self._is_web_page:
                reason = "the server returned a web page instead of the file"
            raise HostError(reason) from error
        except OSError as error:
            raise HostError(error.strerror or str(error), is_retryable=False) from error

    def receive(self, url: str) -> None:
        """Complete the partial file from a URL or a local path."""
        self.url = url
        self._raise_if_canceled()
        if not is_url(url):
            with Path(url).expanduser().open("rb") as stream:
                self._write_chunks(iter(partial(stream.read, _CHUNK_BYTES), b""), 0)
        else:
            self._request_url(url)
        self.total_bytes = self.received_bytes
        if self.file.etag and self.received_bytes != self.file.size:
            self.partial_path.unlink()
            raise HostError(f"it has {self.received_bytes:,} bytes instead of {self.file.size:,}")

    def _request_url(self, url: str) -> None:
        offset = self.get_resume_offset()
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        if self.file.etag and not self.file.checksum:
            headers["If-Match"] = self.file.etag
        with open_url(url, headers) as response:
            if response.status_code == 416:  # The partial file is complete.
                self.received_bytes = offset
                return
            offset = offset if response.status_code == 206 else 0
            self._is_web_page = response.headers.get("Content-Type", "").startswith("text/html")
            length = response.headers.get("Content-Length", "")
            self.total_bytes = offset + int(length) if length.isdecimal() else self.file.size
            self._write_chunks(response.iter_content(_CHUNK_BYTES), offset)
        if self.file.size and not self.received_bytes:
            self.partial_path.unlink()
            raise HostError("the server returned an empty response")

    def _write_chunks(self, chunks: Iterable[bytes], offset: int) -> None:
        self.received_bytes = offset
        with self.partial_path.open("ab" if offset else "wb") as stream:
            for chunk in chunks:
                self._raise_if_canceled()
                self.received_bytes += len(chunk)
                if self.received_bytes > self.file.size:
                    break
                stream.write(chunk)
            else:
                return
        self.partial_path.unlink()
        reason = f"it exceeds its declared size of {self.file.size:,} bytes"
        raise HostError(reason, is_retryable=False)

    def _raise_if_canceled(self) -> None:
        if self.canceled.is_set():
            raise HostError("canceled", is_retryable=False)


def _poll_transfers(
    futures: Sequence[Future[None]], transfers: Sequence[_Transfer]
) -> Iterator[tuple[int, int]]:
    """Yield the received and the total bytes while any transfer runs, and raise a failure."""
    while True:
        finished, pending = wait(futures, 0.1, FIRST_EXCEPTION)
        for future in filter(finished.__contains__, futures):
            future.result()
        if not pending:
            return
        yield sum(t.received_bytes for t in transfers), sum(t.total_bytes for t in transfers)


def _report_progress(byte_counts: Iterator[tuple[int, int]]) -> None:
    """Show the bytes and the time left, as a bar on a terminal and as log lines elsewhere."""
    console = Console(stderr=True)
    is_interactive = console.is_terminal or console.is_jupyter
    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn())
    bar = progress.Progress(
        *("Downloading", progress.BarColumn(), *columns, progress.TimeRemainingColumn()),
        console=console,
        transient=True,
    )
    start_time, next_log_time = time.monotonic(), LOG_INTERVAL_SECONDS
    received_bytes, total_bytes = next(byte_counts, (0, 0))
    # The bytes of a resumed transfer do not count toward the speed.
    bar.add_task("", total=total_bytes, completed=received_bytes)
    (task,) = bar.tasks
    with bar if is_interactive and total_bytes else nullcontext():
        for received_bytes, total_bytes in byte_counts:
            bar.update(task.id, completed=received_bytes, total=total_bytes)
            if (elapsed := time.monotonic() - start_time) > next_log_time and not is_interactive:
                seconds = task.time_remaining
                estimate = f", about {format_duration(seconds)} left" if seconds else ""
                sizes = decimal(received_bytes), decimal(total_bytes)
                logger.info("Downloading: %s of %s%s", *sizes, estimate)
                next_log_time = elapsed + max(LOG_INTERVAL_SECONDS, elapsed / 4)
