"""The commands that create, publish and read datasets."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option, echo

import eegdrive_bids as api
from eegdrive_bids.cli import options
from eegdrive_bids.cli.options import Jobs, Overwrite, build_settings, format_example, print_table
from eegdrive_bids.core.files import get_cache_directory, hash_file

app = typer.Typer()


@app.command("init", epilog=format_example("init my-study"))
def init_study(
    directory: Annotated[Path, Argument(help="The directory that holds the recordings.")],
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Draft study.toml and an empty ratings sheet from a directory's recordings."""
    path = api.init_study(directory, overwrite=overwrite, jobs=jobs)
    echo(f"Wrote {path}. Check it, fill in the ratings, then run `eegdrive convert`.")


@app.command("convert", epilog=format_example("convert my-study bids"))
def convert_study(
    source: Annotated[Path, Argument(help="A directory with a study.toml, or a public dataset.")],
    bids: Annotated[Path, Argument(help="A new directory, or a previous conversion of SOURCE.")],
    recipe: Annotated[
        str | None, Option(help="The public dataset in SOURCE, as `eegdrive list` names it.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check everything and show the plan, but write nothing.")
    ] = False,
    prune: Annotated[
        bool, Option("--prune", help="Remove recordings whose source is missing.")
    ] = False,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Convert a study to BIDS, or update its BIDS dataset."""
    results = api.convert_study(
        source, bids, recipe=recipe, dry_run=dry_run, prune=prune, overwrite=overwrite, jobs=jobs
    )
    if dry_run:
        import pandas as pd

        print_table(pd.DataFrame(results))
        echo("This was a dry run: nothing was written.")
        return
    counts = Counter(result.action for result in results)
    removed = f", {counts['remove']} removed" if counts["remove"] else ""
    echo(f"{bids}: {counts['write']} recordings written, {counts['keep']} unchanged{removed}.")


@app.command("validate", epilog=format_example("validate bids"))
def validate_dataset(bids: Annotated[Path, Argument(help="A BIDS directory.")]) -> None:
    """Run the official BIDS validator, and check the recordings against their sidecars."""
    report = api.validate_dataset(bids)
    for severity, messages in (("Warning", report.warnings), ("Error", report.errors)):
        for message in messages:
            echo(f"{severity}: {message}")
    echo(f"{bids}: {len(report.errors)} errors, {len(report.warnings)} warnings.")
    raise typer.Exit(int(bool(report.errors)))


@app.command("simulate", epilog=format_example("simulate study --subjects 4"))
def simulate_study(
    out: Annotated[Path, Argument(help="The output directory for the study.")],
    subjects: Annotated[int, Option(help="The number of subjects. The paper has 33.")] = 6,
    minutes: Annotated[int, Option(help="The length of a drive. The paper's last 10.")] = 4,
    seed: options.Seed = 0,
    null: Annotated[
        bool, Option("--null", help="Make the EEG independent of the ratings.")
    ] = False,
    confound: Annotated[
        list[str] | None,
        Option(
            help="A confound of cognitive_load to plant: muscle, blink, motion, bad_channel, "
            "duplicate or class_ratio. Repeatable."
        ),
    ] = None,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Write a synthetic study: Enobio recordings, ratings and study.toml."""
    path = api.simulate_study(
        out,
        subjects=subjects,
        minutes=minutes,
        seed=seed,
        null=null,
        confounds=confound or (),
        overwrite=overwrite,
        jobs=jobs,
    )
    echo(f"Wrote a synthetic study to {path}. Next: eegdrive convert {path} BIDS")


@app.command(
    "fetch",
    epilog=format_example("fetch eegmat --subjects 00 01 --out bids"),
    context_settings={"allow_extra_args": True},
)
def fetch_dataset(
    context: typer.Context,
    dataset: Annotated[
        str,
        Argument(
            help="A name from `eegdrive list`, an OpenNeuro identifier, or the URL, doi: or "
            "directory of a packed dataset. Append #sha256=CHECKSUM to pin a packed dataset."
        ),
    ],
    out: Annotated[
        Path | None, Option(help="The BIDS directory to write. Default: one in the cache.")
    ] = None,
    subjects: Annotated[
        list[str] | None, Option(help="The subjects to download, as in 00 01 02. Default: all.")
    ] = None,
    sessions: Annotated[
        str | None, Option(help="The sessions to download, as in SCMM,SCFG. Default: all.")
    ] = None,
    mirror: Annotated[
        str | None, Option(help="A URL or directory that has the same files.")
    ] = None,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Download a dataset, verify it, and print the path of its BIDS directory."""
    if context.args and not subjects:
        context.fail(f"Unexpected argument {context.args[0]!r}. Is --out or --subjects missing?")
    labels = subjects and " ".join([*subjects, *context.args]).replace(",", " ").split()
    session_labels = None if sessions is None else sessions.replace(",", " ").split()
    bids_root = api.fetch_dataset(
        dataset,
        out,
        subjects=labels,
        sessions=session_labels,
        mirror=mirror,
        overwrite=overwrite,
        jobs=jobs,
    )
    echo(bids_root)


@app.command("pack", epilog=format_example("pack bids site"))
def pack_dataset(
    bids: Annotated[Path, Argument(help="The BIDS directory to publish.")],
    out: Annotated[Path, Argument(help="The output directory for the archives.")],
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Pack a BIDS dataset into archives and a registry, ready to upload."""
    registry = api.pack_dataset(bids, out, overwrite=overwrite, jobs=jobs)
    echo(f"Upload the files in {registry.parent}. With their URL or doi: as ADDRESS, others run:")
    echo(f'eegdrive fetch "ADDRESS#sha256={hash_file(registry)}"')


@app.command("info", epilog=format_example("info bids"))
def describe_dataset(
    dataset: options.Dataset,
    target: options.Targets = None,
    subject: options.Subjects = None,
    channel: options.Channels = None,
    window: options.Window = None,
    clean: options.Clean = None,
    reference: options.Reference = None,
    jobs: Jobs = None,
) -> None:
    """Show subjects, drives, usable minutes, bad channels, exclusions and class counts."""
    description = api.describe_dataset(
        dataset,
        target,
        subject=subject,
        channels=channel,
        settings=build_settings(window),
        clean=clean,
        reference=reference,
        jobs=jobs,
    )
    echo(description)


@app.command("quality", epilog=format_example("quality bids --out quality"))
def assess_quality(
    dataset: options.Dataset,
    out: Annotated[Path, Option(help="The output directory for quality.html and quality.csv.")],
    target: options.Targets = None,
    subject: options.Subjects = None,
    channel: options.Channels = None,
    window: options.Window = None,
    clean: options.Clean = None,
    reference: options.Reference = None,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Report each channel's noise and artifacts, and whether they differ by class or scenario."""
    table = api.assess_quality(
        dataset,
        out,
        target,
        subject=subject,
        channels=channel,
        settings=build_settings(window),
        clean=clean,
        reference=reference,
        overwrite=overwrite,
        jobs=jobs,
    )
    echo("\n".join([*table.attrs["findings"], f"Wrote {out / 'quality.html'}"]))


@app.command("features", epilog=format_example("features bids --out features.csv"))
def write_features(
    dataset: options.Dataset,
    out: Annotated[Path, Option(help="The CSV file to write.")],
    target: options.Targets = None,
    subject: options.Subjects = None,
    scenario: Annotated[
        list[str] | None, Option(help="A scenario (BIDS session) to include. Repeatable.")
    ] = None,
    complexity: Annotated[
        list[str] | None, Option(help="A drive complexity to include, such as low. Repeatable.")
    ] = None,
    channel: options.Channels = None,
    window: options.Window = None,
    clean: options.Clean = None,
    reference: options.Reference = None,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Write a table of band power in µV², with a row per window."""
    table = api.write_features(
        dataset,
        out,
        target,
        subject=subject,
        scenario=scenario,
        complexity=complexity,
        channels=channel,
        settings=build_settings(window),
        clean=clean,
        reference=reference,
        overwrite=overwrite,
        jobs=jobs,
    )
    origin = " of synthetic data" if "synthetic" in table else ""
    echo(f"Wrote {len(table)} windows{origin} to {out}")


@app.command("cache", epilog=format_example("cache --clear"))
def describe_cache(
    clear: Annotated[
        bool, Option("--clear", help="Delete the derived entries. Downloads and datasets stay.")
    ] = False,
) -> None:
    """Show the downloads, datasets and derived entries that are stored under EEGDRIVE_HOME."""
    from eegdrive_bids.core.cache import get_size_limit

    if clear:
        echo(f"Deleted {api.clear_cache() / 1e6:.1f} MB of derived entries.")
    table = api.describe_cache()
    echo(f"{get_cache_directory()}: {table['size_mb'].sum():.1f} MB")
    if len(table):
        print_table(table.drop(columns="path"))
    echo(f"Derived entries are limited to {get_size_limit() / 1e9:g} GB (EEGDRIVE_CACHE_GB).")
