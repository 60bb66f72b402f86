"""The catalog's entry type, its remote files, and the search for a dataset's local files."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from eegdrive_bids.convert.plan import Plan
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.scales import Scale

if TYPE_CHECKING:
    from mne.io import BaseRaw
    from numpy import ndarray


#: `pack` warns if a dataset's license contains this text.
NO_REDISTRIBUTION = "no redistribution"


@dataclass(frozen=True)
class RemoteFile:
    """A file to download.

    Attributes
    ----------
    name
        The file name or relative path, both on disk and on a mirror.
    checksum
        ``algorithm:hex``, or None to skip verification.
    size
        The maximum size in bytes.
    url
        A URL, a DOI, or the path of a local copy.
    subject
        The subject's label, or None for a file that every subject needs.
    session
        The session's label, or None for a file that every session of the subject needs.
    mirrors
        Other URLs of the file, which are tried in order if ``url`` fails.
    etag
        The host's identifier of the file's version. If it is set, ``size`` is exact.
    """

    name: str
    checksum: str | None
    size: int
    url: str
    subject: str | None = None
    session: str | None = None
    mirrors: tuple[str, ...] = ()
    etag: str | None = None

    def relocate(self, base_url: str) -> Self:
        """Return the same file under another URL or directory, without its mirrors."""
        url = f"{base_url.rstrip('/')}/{self.name}"
        # Another host has other ETags, and "*" matches any.
        return replace(self, url=url, mirrors=(), etag=self.etag and "*")


@dataclass(frozen=True)
class CatalogEntry:
    """A named dataset.

    Attributes
    ----------
    name, title
        The name that users type, and a one-line description.
    license, citation, size, targets, access
        The columns of `eegdrive list`. ``access`` explains how to obtain the files.
    subject_count
        The number of subjects in the complete dataset.
    build_plan
        Returns the conversion plan for the recordings in a directory.
    remote_files
        The files to download. Empty if users must obtain their own copy.
    list_remote_files
        Queries the host for the files, instead of ``remote_files``. The first result is cached.
    """

    name: str
    title: str
    license: str
    citation: str
    size: str
    targets: tuple[str, ...]
    access: str
    subject_count: int
    build_plan: Callable[[Path], Plan]
    remote_files: Sequence[RemoteFile] = ()
    list_remote_files: Callable[[], Sequence[RemoteFile]] | None = None

    def plan_conversion(self, source: Path) -> Plan:
        """Return the plan for ``source``, with this entry's title, license and citation."""
        plan = self.build_plan(source)
        return replace(plan, name=self.title, license=self.license, citation=self.citation)


def build_condition_scale(task: str) -> Scale:
    """Return the binary scale of a design in which rest precedes ``task``."""
    description = "The experimental condition, not a self-report. Rest always came first."
    return Scale(min=0, max=1, high_from=1, description=description, levels={0: "Rest", 1: task})


def build_eeg_raw(microvolts: ndarray, names: list[str], sfreq: float, source: object) -> BaseRaw:
    """Build a recording from an array of shape (channels, samples). Errors name ``source``."""
    import mne

    from eegdrive_bids.readers.registry import prepare_raw

    info = mne.create_info(names, sfreq, "eeg")
    return prepare_raw(mne.io.RawArray(microvolts * 1e-6, info, verbose="error"), source)


@contextmanager
def report_unreadable(path: Path) -> Iterator[None]:
    """Report a library's exception, of which a corrupt file causes many types, with ``path``."""
    try:
        yield
    except EegdriveError:
        raise
    except Exception as error:
        raise EegdriveError(
            f"{path} cannot be read ({type(error).__name__}: {error!s:.200}). Unpack or download "
            "it again."
        ) from error


def is_url(text: str) -> bool:
    """Return whether ``text`` is an HTTP URL or a DOI, as opposed to a path."""
    return text.lower().startswith(("http://", "https://", "doi:"))


def read_file_list(dataset_name: str, pattern: re.Pattern[str]) -> list[RemoteFile]:
    """Read ``files/<dataset_name>.txt``. ``pattern`` matches a name and captures ``subject``."""
    text = (Path(__file__).with_name("files") / f"{dataset_name}.txt").read_text("utf-8")
    files = []
    for name, checksum, size, url in map(str.split, text.splitlines()[1:]):
        match = pattern.fullmatch(name)
        files.append(RemoteFile(name, checksum, int(size), url, match and match["subject"]))
    return files


def find_files(source: Path, pattern: re.Pattern[str], example: str) -> dict[Path, re.Match[str]]:
    """Find the files at any depth under ``source`` whose path ends in ``pattern``.

    ``example`` is a matching path, for the error message if there is no match.
    """
    suffix_pattern = re.compile(f"(?:^|/)(?:{pattern.pattern})$", re.IGNORECASE)
    matches: dict[Path, re.Match[str]] = {}
    paths_by_suffix: dict[str, Path] = {}
    for path in sorted(source.absolute().rglob("*")):
        match = suffix_pattern.search(path.as_posix())
        if match is None or not path.is_file():
            continue
        if (first := paths_by_suffix.setdefault(match[0].casefold(), path)) != path:
            raise EegdriveError(f"{first} and {path} are the same recording. Keep one in {source}.")
        matches[path] = match
    if not matches:
        raise EegdriveError(
            f"{source} contains no file like {example}. Give the unpacked dataset's directory."
        )
    return matches
