"""The ``eegdrive`` command. The public functions load on first use, so ``--help`` is instant."""

import logging
import sys
import textwrap
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option, echo

import eegdrive_bids as api
from eegdrive_bids.cli import analysis, data, models
from eegdrive_bids.cli.options import Jobs, Overwrite, format_example
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger

_LIST_INDENT = 25

app = typer.Typer(
    epilog=format_example("demo"),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(data.app)
app.add_typer(analysis.app)
app.add_typer(models.app)


@app.callback(invoke_without_command=True)
def parse_global_options(
    version: Annotated[bool, Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Convert driver-state EEG to BIDS, load it, and benchmark models on it."""
    if version:
        echo(f"eegdrive-bids {api.__version__}")
        raise typer.Exit


@app.command("demo", epilog=format_example("demo eegdrive-demo"))
def run_demo(
    out: Annotated[Path, Argument(help="The output directory: 1.5 GB.")] = Path("eegdrive-demo"),
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Simulate a study, convert it, pretrain, benchmark and report, in about two minutes."""
    models.print_results(api.run_demo(out, jobs, overwrite=overwrite), out / "results")


@app.command("list", epilog=format_example("list"))
def list_names() -> None:
    """List the named datasets, models and suites."""
    wrapper = textwrap.TextWrapper(
        100, subsequent_indent=" " * _LIST_INDENT, break_long_words=False, break_on_hyphens=False
    )
    for heading, table in api.list_available().items():
        echo(f"{heading.capitalize()}:")
        for row in table.to_dict("records"):
            echo(f"  {row.pop('name')} ".ljust(_LIST_INDENT) + row.pop("description"))
            for column, text in row.items():
                echo(wrapper.fill(f"    {column}:".ljust(_LIST_INDENT) + text))
        echo()


def main() -> None:
    """Run the command line. Invalid input gives a short message and exit status 1."""
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(prog_name="eegdrive")
    except (EegdriveError, OSError) as error:
        sys.exit(f"Error: {error}")
