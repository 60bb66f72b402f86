"""Run the complete workflow on a small synthetic study."""

import json
from contextlib import suppress
from pathlib import Path

from eegdrive_bids.catalog.manifest import withdraw_dataset
from eegdrive_bids.convert.manifest import read_manifest
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import OutputGuard, build_output_error, fingerprint_dataset
from eegdrive_bids.evaluation.config import read_suite
from eegdrive_bids.evaluation.results import Results
from eegdrive_bids.models.device import select_backend
from eegdrive_bids.simulate.study import STUDY_NAME, check_simulation_directory, simulate_study
from eegdrive_bids.workflows.benchmarking import benchmark, check_output_directory
from eegdrive_bids.workflows.converting import convert_study
from eegdrive_bids.workflows.pretraining import pretrain

_SUBJECT_COUNT, _PRETRAINING_SUBJECT_COUNT, _PRETRAINING_EPOCHS = 6, 3, 20
_EPOCHS = {"bf16": 2, "float32": 1}


def run_demo(
    out: PathLike = "eegdrive-demo", jobs: int | None = None, *, overwrite: bool = False
) -> Results:
    """Simulate, convert, pretrain, benchmark and report, with few training epochs.

    Parameters
    ----------
    out
        The output directory. It receives ``study/``, ``bids/``, ``pretraining/``,
        ``encoder.safetensors`` and ``results/report.html``, about 1.5 GB in total.
    jobs
        The number of parallel workers. The default is one per core.
    overwrite
        Replace files that were modified, or written by another program. Another dataset in
        ``bids/`` is moved to ``bids/sourcedata/withdrawn/``.

    Returns
    -------
    Results
        The benchmark's results.

    Examples
    --------
    >>> run_demo("eegdrive-demo").summary
    """
    out, epochs = Path(out).expanduser(), _EPOCHS[select_backend().precision]
    pretraining, encoder = out / "pretraining", out / "encoder.safetensors"
    _check_outputs(out, pretraining, encoder, overwrite)
    logger.info("1/4 Simulating and converting a synthetic study of %d subjects.", _SUBJECT_COUNT)
    simulate_study(out / "study", subjects=_SUBJECT_COUNT, overwrite=overwrite, jobs=jobs)
    _convert_simulation(out, overwrite, jobs)
    logger.info("2/4 The same for %d other subjects, to pretrain on.", _PRETRAINING_SUBJECT_COUNT)
    simulate_study(
        pretraining / "study",
        subjects=_PRETRAINING_SUBJECT_COUNT,
        minutes=2,
        seed=1,
        overwrite=overwrite,
        jobs=jobs,
    )
    _convert_simulation(pretraining, overwrite, jobs)
    logger.info("3/4 Pretraining for %d epochs, where the paper has 200.", _PRETRAINING_EPOCHS)
    pretrain(
        pretraining / "bids", encoder, epochs=_PRETRAINING_EPOCHS, overwrite=overwrite, jobs=jobs
    )
    logger.info(
        "4/4 The paper's experiments and logistic regression. To finish in minutes, the "
        "Transformer trains for %d of the paper's 50 epochs, so expect it to be near chance.",
        epochs,
    )
    suite = read_suite("paper")
    suite.experiments[0].models.append("logistic")
    return benchmark(
        out / "bids",
        suite=suite,
        pretrained=encoder,
        epochs=epochs,
        out=out / "results",
        overwrite=overwrite,
        jobs=jobs,
    )


def _convert_simulation(directory: Path, overwrite: bool, jobs: int | None) -> None:
    bids_root = directory / "bids"
    if overwrite and bids_root.is_dir() and not _is_converted_simulation(bids_root):
        withdraw_dataset(bids_root)
    convert_study(directory / "study", bids_root, prune=overwrite, overwrite=overwrite, jobs=jobs)


def _is_converted_simulation(bids_root: Path) -> bool:
    with suppress(EegdriveError):
        description = read_manifest(bids_root).files.get("dataset_description.json", "{}")
        return json.loads(description).get("Name") == STUDY_NAME
    return False


def _check_outputs(out: Path, pretraining_directory: Path, encoder: Path, overwrite: bool) -> None:
    """Apply the output rule to every step before the first one starts."""
    has_dataset = (out / "bids").is_dir()
    check_output_directory(out / "results", out / "bids" if has_dataset else None, overwrite)
    guard = OutputGuard.for_file(encoder, "pretrain", overwrite=overwrite)
    guard.check_source(fingerprint_dataset(pretraining_directory / "bids"))
    for directory in (out, pretraining_directory):
        study, bids_root = directory / "study", directory / "bids"
        check_simulation_directory(study, overwrite)
        if overwrite or not any(bids_root.glob("[!.]*")):
            continue
        if (study / "study.toml").is_file():
            convert_study(study, bids_root, dry_run=True)
        elif not _is_converted_simulation(bids_root):
            raise build_output_error(bids_root, "exists and was not written by `eegdrive demo`")
