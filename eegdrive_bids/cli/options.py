"""The arguments, options and printing that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import eegdrive_bids

if TYPE_CHECKING:
    import pandas as pd

MODEL_HELP = (
    "A name from `eegdrive list`, FILE.py:NAME or MODULE:NAME, optionally with (key=value)."
)
ADAPT_HELP = (
    "Which unlabeled windows of the test subject normalize it: none, baseline (its rest "
    "recordings), causal or session."
)

Dataset = Annotated[
    str, Argument(help="A BIDS directory, a name from `eegdrive list`, or a packed dataset's URL.")
]
TrainOn = Annotated[
    list[str] | None, Option(help="Another dataset to train the models on. Repeatable.")
]
Targets = Annotated[
    list[str] | None,
    Option(help="A scale, COLUMN=low,high or 'COLUMN>=number'. Repeatable. Default: every scale."),
]
Subjects = Annotated[
    list[str] | None, Option(help="A subject to include, such as P01. Repeatable. Default: all.")
]
Channels = Annotated[
    list[str] | None,
    Option(help="A channel to use, in this order. Repeatable. Default: those of every recording."),
]
Window = Annotated[
    float | None,
    Option(min=0.001, max=86400, help="Seconds per window. Default: the dataset's, or 10."),
]
Clean = Annotated[
    str | None,
    Option(help="Remove artifacts with ica, or with FILE.py:FUNCTION, which gets an MNE Raw."),
]
Reference = Annotated[
    str | None, Option(help="Re-reference the EEG: average. Default: the recording's reference.")
]
AsRated = Annotated[
    bool | None, Option("--as-rated", help="Predict the rating itself, not low or high.")
]
Epochs = Annotated[
    int | None,
    Option(min=1, help="Training epochs. Default: 50 for the Transformer, 30 for other networks."),
]
Seed = Annotated[int, Option(min=0, help="The random seed. The same seed gives the same output.")]
Pretrained = Annotated[Path | None, Option(help="A checkpoint from `eegdrive pretrain`.")]
Device = Annotated[str, Option(help="Where networks train: auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, Option(help="The Transformer's precision: auto, float32 or bf16.")]
Jobs = Annotated[int | None, Option(help="The number of parallel workers. Default: one per core.")]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Replace output that was edited, or that has another origin."),
]


def format_example(arguments: str) -> str:
    """Return the epilog of a command's help."""
    return f"Example: eegdrive {arguments}"


def build_settings(
    window_seconds: float | None, clean: str | None = None, reference: str | None = None
) -> eegdrive_bids.FeatureSettings | None:
    """Return the default feature settings with these options, or None if none was given."""
    from pydantic import ValidationError  # Not needed for --help.

    options = {"window_seconds": window_seconds, "clean": clean, "reference": reference}
    given = {name: value for name, value in options.items() if value is not None}
    try:
        return eegdrive_bids.FeatureSettings.model_validate(given) if given else None
    except ValidationError as error:
        (detail, *_) = error.errors()
        hint = "--reference" if "reference" in detail["loc"] else "--clean"
        raise typer.BadParameter(
            detail["msg"].removeprefix("Value error, "), param_hint=hint
        ) from error


def print_table(table: pd.DataFrame) -> None:
    """Print a table as aligned text, never truncated to the terminal's width."""
    typer.echo(table.to_string(index=False, na_rep="-"))
