"""Write a synthetic study directory: recordings, spreadsheets and study.toml."""

import hashlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from eegdrive_bids.core.files import PathLike, check_free_space, hash_file
from eegdrive_bids.core.labels import as_list
from eegdrive_bids.core.outputs import OutputGuard
from eegdrive_bids.core.parallel import map_in_threads, resolve_worker_count
from eegdrive_bids.simulate import signals
from eegdrive_bids.simulate.confounds import add_artifacts, check_confounds, plant_class_ratio
from eegdrive_bids.simulate.latent import RATING_MINUTES, SimulatedDrive, simulate_drives

STUDY_NAME = "Synthetic driving study"
#: The names, without checksums, of the files that release 0.1.0 wrote into a directory.
_V1_LISTING = ".simulated-v1.txt"
_COMMAND = re.compile(rb"eegdrive simulate --subjects (\d+) --minutes (\d+) --seed (\d+)( --null)?")
#: Any file in eeg/ would be converted as a part of the study.
_OUTPUT_PATTERNS = ("ratings.csv", "participants.csv", "study.toml", "eeg/[!.]*")
_FIRST_SESSION = datetime(2025, 3, 3, 9, 30, tzinfo=UTC)
_REST_MINUTES = 5
_STUDY_TOML = """\
# Synthetic: nobody was recorded. Made by `{command}`.
name = "{name}"
authors = ["The eegdrive-bids contributors"]
synthetic = true
line_frequency = {line_frequency}
recordings = "eeg/*_{{subject}}_{{scenario}}_{{complexity}}.easy"
ratings = "ratings.csv"
participants = "participants.csv"
rating_interval = {rating_interval}

[channels]
EXT = "{ext}"
"""


def simulate_study(
    out: PathLike,
    *,
    subjects: int = 6,
    minutes: int = 4,
    seed: int = 0,
    null: bool = False,
    confounds: str | Sequence[str] = (),
    overwrite: bool = False,
    jobs: int | None = None,
) -> Path:
    """Write a synthetic driving study that `convert_study` accepts.

    Each subject drives three complexities in each of two scenarios, and rates four scales every
    2 minutes. `eegdrive_bids.simulate.effects` defines the simulated effects.

    Parameters
    ----------
    out
        The output directory. A previous simulation in it is replaced unless it was modified.
    subjects
        The number of subjects. The paper's study has 33.
    minutes
        The duration of a drive in minutes; 10 in the paper. One minute takes about 6 MB.
    seed
        The random seed. The same seed gives the same files.
    null
        Keep the ratings, but make the EEG independent of ratings, time, complexity and scenario.
    confounds
        Confounds to plant. ``muscle``, ``blink`` and ``motion`` artifacts grow with the
        ``cognitive_load`` rating. With ``bad_channel``, C3 is flat in the drives in which at least
        half of those ratings are high. With ``class_ratio``, high ratings are a third of each
        session, and have more alpha power in half of the subjects and less in the others. With
        ``duplicate``, the last drive is the first subject's first one at twice the amplitude.
    overwrite
        Replace files that were modified, or that the simulator did not write.
    jobs
        The number of parallel workers. The default is one per core.

    Returns
    -------
    pathlib.Path
        The study directory.

    Examples
    --------
    >>> study = simulate_study("study", subjects=2, minutes=2)
    >>> results = convert_study(study, "bids")
    """
    directory = Path(out).expanduser()
    drives = simulate_drives(subjects, minutes, seed, null)
    confounds = sorted(set(as_list(confounds or ())))
    check_confounds(confounds, subjects)
    drives = plant_class_ratio(drives) if "class_ratio" in confounds else drives
    workers = resolve_worker_count(jobs)
    guard = check_simulation_directory(directory, overwrite)
    size = len(drives) * minutes * 60 * signals.SAMPLING_RATE * signals.MAX_ROW_BYTES
    check_free_space(directory, size - sum(p.stat().st_size for p in directory.glob("eeg/*.easy")))
    texts = _format_text_files(drives, subjects, minutes, seed, null, confounds)

    def write_files(files: dict[str, bytes]) -> None:
        for name, content in files.items():
            with guard.write_file(name) as temporary:
                temporary.write_bytes(content)

    write_files({"participants.csv": texts.pop("participants.csv")})
    for path in [directory / "study.toml", directory / _V1_LISTING, *directory.glob("eeg/.tmp-*")]:
        path.unlink(missing_ok=True)
    guard.remove_stale_files()  # Frees the disk space of the previous simulation.
    map_in_threads(
        lambda index: write_files(_generate_recording(drives, index, minutes, seed, confounds)),
        range(len(drives)),
        "Simulating drives",
        workers,
    )
    write_files(texts)  # study.toml is last, so that an interrupted study cannot be converted.
    guard.remove_stale_files()
    return directory


def check_simulation_directory(directory: Path, overwrite: bool) -> OutputGuard:
    """Apply the output rule to the directory of a simulation, and return its guard."""
    digests = _hash_v1_files(directory)
    return OutputGuard(
        directory, _OUTPUT_PATTERNS, "simulate", overwrite=overwrite, unrecorded=digests
    )


def _hash_v1_files(directory: Path) -> dict[str, str]:
    """Return the original SHA-256 of each file of a simulation that release 0.1.0 wrote.

    That release stored no checksums, so the files are regenerated from the command in study.toml.
    """
    listing, settings = directory / _V1_LISTING, directory / "study.toml"
    if not listing.is_file():
        return {}
    command = _COMMAND.search(settings.read_bytes()) if settings.is_file() else None
    if command is None:  # Interrupted before the text files were written.
        names = listing.read_text("utf-8", "replace").splitlines()
        return {n: hash_file(p) for p in directory.glob("eeg/*") if (n := f"eeg/{p.name}") in names}
    (subjects, minutes, seed), null = map(int, command.groups()[:3]), bool(command[4])
    drives = simulate_drives(subjects, minutes, seed, null)
    digests = _hash_contents(_format_text_files(drives, subjects, minutes, seed, null))
    for index in range(len(drives)):
        digests |= _hash_contents(_generate_recording(drives, index, minutes, seed))
    return digests


def _hash_contents(files: dict[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def _generate_recording(
    drives: list[SimulatedDrive], index: int, minutes: int, seed: int, confounds: Sequence[str] = ()
) -> dict[str, bytes]:
    """Return the content of a drive's files, by relative path."""
    drive, is_duplicate = drives[index], "duplicate" in confounds and index == len(drives) - 1
    source_index = 0 if is_duplicate else index
    # The last seed component separates these random streams from those of `simulate_drives`.
    rng = np.random.default_rng([seed, source_index, 1])
    nanovolts = signals.synthesize_signal(drives[source_index].log_gains, minutes, rng)
    add_artifacts(nanovolts, drives[source_index], confounds, rng)
    if is_duplicate:
        nanovolts *= 2
    start_time = _FIRST_SESSION + timedelta(
        days=int(drive.subject.removeprefix("P")) - 1 + 7 * drive.day,
        minutes=(drive.order - 1) * (minutes + _REST_MINUTES),
    )
    stem = f"eeg/{start_time:%Y%m%d%H%M%S}_{drive.subject}_{drive.scenario}_{drive.complexity}"
    files = signals.format_enobio_files(nanovolts, start_time)
    return {stem + suffix: content for suffix, content in files.items()}


def _format_text_files(
    drives: list[SimulatedDrive],
    subjects: int,
    minutes: int,
    seed: int,
    null: bool,
    confounds: Sequence[str] = (),
) -> dict[str, bytes]:
    rng = np.random.default_rng([seed, 0, 2])
    participants = ["subject,age,sex"] + [
        f"{subject},{rng.integers(19, 60)},{rng.choice(['F', 'M'])}"
        for subject in dict.fromkeys(drive.subject for drive in drives)
    ]
    ratings = [",".join(["subject", "scenario", "complexity", "minute", *drives[0].ratings])]
    for drive in drives:
        for prompt, values in enumerate(zip(*drive.ratings.values(), strict=True), 1):
            cells = drive.subject, drive.scenario, drive.complexity, prompt * RATING_MINUTES
            ratings.append(",".join(map(str, [*cells, *values])))
    options = f"--subjects {subjects} --minutes {minutes} --seed {seed}{' --null' if null else ''}"
    options += "".join(f" --confound {name}" for name in confounds)
    settings = _STUDY_TOML.format(
        command=f"eegdrive simulate {options}",
        name="Synthetic null study" if null else STUDY_NAME,
        line_frequency=signals.LINE_FREQUENCY,
        rating_interval=RATING_MINUTES * 60,
        ext=signals.EXT_POSITION,
    )
    return {
        "participants.csv": "\n".join([*participants, ""]).encode(),
        "ratings.csv": "\n".join([*ratings, ""]).encode(),
        "study.toml": settings.encode(),
    }
