"""The command for group statistics."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option, echo

import eegdrive_bids as api
from eegdrive_bids.cli import options

app = typer.Typer()


@app.command("analyze", epilog=options.format_example("analyze bids --out analysis"))
def analyze_dataset(
    dataset: options.Dataset,
    out: Annotated[Path, Option(help="The directory for analysis.html and effects.csv.")],
    target: options.Targets = None,
    subject: options.Subjects = None,
    scenario: Annotated[list[str] | None, Option(help="A scenario to include. Repeatable.")] = None,
    complexity: Annotated[
        list[str] | None, Option(help="A complexity to include. Repeatable.")
    ] = None,
    channel: options.Channels = None,
    window: options.Window = None,
    clean: options.Clean = None,
    reference: options.Reference = None,
    overwrite: options.Overwrite = False,
    jobs: options.Jobs = None,
) -> None:
    """Test how ratings and band power differ by scenario, complexity, time and class."""
    effects = api.analyze(
        dataset,
        out,
        target,
        subject=subject,
        scenario=scenario,
        complexity=complexity,
        channels=channel,
        settings=options.build_settings(window, clean, reference),
        overwrite=overwrite,
        jobs=jobs,
    )
    for sentence in (*effects.attrs["findings"], *effects.attrs["notes"]):
        echo(sentence)
    echo(f"Analysis: {out / 'analysis.html'}")
