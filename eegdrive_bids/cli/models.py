"""The commands that benchmark, train and apply models."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option, echo

import eegdrive_bids as api
from eegdrive_bids.cli import options
from eegdrive_bids.cli.options import Jobs, Overwrite, build_settings, format_example, print_table

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer()


@app.command("benchmark", epilog=format_example("benchmark bids --model logistic --out results"))
def run_benchmark(
    datasets: Annotated[
        list[str] | None,
        Argument(
            help="BIDS directories, names from `eegdrive list`, or URLs. Several give a "
            "leaderboard. Default: the suite's datasets that are in the cache."
        ),
    ] = None,
    out: Annotated[Path, Option(help="The results directory. A rerun resumes from it.")] = Path(
        "results"
    ),
    suite: Annotated[
        str | None, Option(help="Preset options: standard, paper, quick or a TOML file.")
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(help=f"{options.MODEL_HELP} Repeatable. Default: logistic, riemann, recommended."),
    ] = None,
    target: options.Targets = None,
    protocol: Annotated[
        list[str] | None,
        Option(
            help="loso (default), cross-scenario, cross-scenario-shared, within-subject or "
            "few-shot. Repeatable."
        ),
    ] = None,
    shots: Annotated[
        list[int] | None,
        Option(min=0, help="Rated intervals per class for few-shot. Repeatable. Default: 0, 1, 2."),
    ] = None,
    against: Annotated[
        str | None, Option(help="The model or baseline to test the first --model against, once.")
    ] = None,
    train_on: options.TrainOn = None,
    adapt: Annotated[str | None, Option(help=f"{options.ADAPT_HELP} Default: none.")] = None,
    baseline_seconds: Annotated[
        float | None,
        Option(help="For --adapt baseline: use each session's first seconds, not rest recordings."),
    ] = None,
    as_rated: options.AsRated = None,
    pool_sessions: Annotated[
        bool | None,
        Option(help="Treat all sessions as one scenario. Default: if named as 1, day1 or pre."),
    ] = None,
    pretrained: options.Pretrained = None,
    epochs: options.Epochs = None,
    seed: Annotated[
        list[int] | None, Option(min=0, help="A random seed; repeat it to average. Default: 0.")
    ] = None,
    subject: options.Subjects = None,
    scenario: Annotated[
        list[str] | None,
        Option(help="A scenario (BIDS session) to include. Repeatable. Default: all."),
    ] = None,
    channel: options.Channels = None,
    window: options.Window = None,
    clean: options.Clean = None,
    reference: options.Reference = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler.")] = None,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Score models on held-out subjects, beside baselines for confounds, and write a report."""
    from eegdrive_bids.evaluation.config import read_suite

    arguments: dict[str, Any] = dict(
        out=out,
        protocols=protocol,
        train_on=train_on,
        shots=shots,
        against=against,
        suite=suite,
        adapt=adapt,
        baseline_seconds=baseline_seconds,
        as_rated=as_rated,
        pool_sessions=pool_sessions,
        pretrained=pretrained,
        epochs=epochs,
        seed=seed,
        subjects=subject,
        scenarios=scenario,
        channels=channel,
        settings=build_settings(window, clean, reference),
        device=device,
        precision=precision,
        scheduler=scheduler,
        overwrite=overwrite,
        jobs=jobs,
    )
    if datasets and len(datasets) == 1 and not (suite and read_suite(suite).datasets):
        print_results(api.benchmark(datasets[0], model, target, **arguments), out)
    else:
        _print_datasets(api.benchmark_datasets(datasets, model, target, **arguments), out)


def _print_datasets(leaderboard: api.Leaderboard, directory: Path) -> None:
    """Print each dataset's scores and the leaderboard, and exit with status 1 if a model failed."""
    for name, results in leaderboard.results.items():
        _print_scores(results)
        echo(f"Report: {directory / name / 'report.html'}\n")
    _print_leaderboard(leaderboard.table)
    for note in leaderboard.notes:
        echo(note)
    echo(f"Leaderboard: {directory / 'leaderboard.csv'}")
    raise typer.Exit(int(any(results.failures for results in leaderboard.results.values())))


def _print_leaderboard(table: pd.DataFrame) -> None:
    from eegdrive_bids.report.formatting import format_p_value

    for (target, protocol, metric), rows in table.groupby(["target", "protocol", "metric"]):
        echo(f"{target}, {protocol}: {metric}")
        cells = rows.drop(columns=["target", "protocol", "metric"]).dropna(axis=1, how="all")
        for column in cells.select_dtypes("number"):
            formatter = format_p_value if column == "p_baselines" else "{:.3f}".format
            cells[column] = cells[column].map(formatter, na_action="ignore")
        print_table(cells)


def print_results(results: api.Results, directory: Path) -> None:
    """Print the scores and the report's path, and exit with status 1 if a model failed."""
    _print_scores(results)
    if not results.scores.empty:
        table = api.build_leaderboard(results).drop(columns=["mean", "p_baselines"])
        is_reference = table["source"] == "reference"
        if is_reference.any():
            echo("Beside the reference scores for the same data and settings:")
            _print_leaderboard(table.merge(table.loc[is_reference, ["target", "protocol"]][:1]))
    echo(f"Report: {directory / 'report.html'}")
    raise typer.Exit(int(bool(results.failures)))


def _print_scores(results: api.Results) -> None:
    from eegdrive_bids.report.tables import build_console_table

    provenance = results.provenance
    echo(provenance.dataset + (" (SYNTHETIC data)" if provenance.synthetic else ""))
    print_table(build_console_table(results))
    for note in provenance.notes:
        echo(note)
    if overrides := provenance.settings.overrides:
        assignments = ", ".join(f"{name} = {value}" for name, value in overrides.items())
        echo(f"Options override the suite {provenance.settings.suite}: {assignments}")
    for name, error in results.failures.items():
        echo(f"FAILED: {name}: {error}")


@app.command("rerun", epilog=format_example("rerun results --dataset bids --out repeated"))
def rerun_benchmark(
    results: Annotated[Path, Argument(help="The results directory of a finished benchmark.")],
    dataset: Annotated[
        str | None, Option(help="Its dataset. Default: the catalog's copy in the cache.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="A directory for the new results. Default: none are written.")
    ] = None,
    model: Annotated[
        list[str] | None, Option(help="A model of the run that is not built in. Repeatable.")
    ] = None,
    pretrained: options.Pretrained = None,
    clean: Annotated[
        str | None, Option(help="The FILE.py:FUNCTION that cleaned the data, if one did.")
    ] = None,
    train_on: options.TrainOn = None,
    device: options.Device = "auto",
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Repeat a benchmark and report each difference. The exit status is 1 if scores differ."""
    rerun = api.rerun_benchmark(
        results,
        dataset,
        out=out,
        models=model,
        pretrained=pretrained,
        clean=clean,
        train_on=train_on,
        device=device,
        overwrite=overwrite,
        jobs=jobs,
    )
    for difference in rerun.differences:
        echo(difference)
    echo("The scores are the same." if rerun.has_same_scores else "The scores DIFFER.")
    raise typer.Exit(int(not rerun.has_same_scores))


@app.command("report", epilog=format_example("report results"))
def write_report(
    directory: Annotated[Path, Argument(help="The results directory of a finished benchmark.")],
    overwrite: Overwrite = False,
) -> None:
    """Rebuild a benchmark's report.html, figures and tables, without training."""
    echo(f"Report: {api.write_report(directory, overwrite=overwrite)}")


@app.command("pretrain", epilog=format_example("pretrain bids --out encoder.safetensors"))
def pretrain_encoder(
    datasets: Annotated[list[str], Argument(help="Directories, names or URLs, labeled or not.")],
    out: Annotated[Path, Option(help="The safetensors checkpoint to write.")],
    epochs: Annotated[int, Option(min=1, help="Training epochs.")] = 200,
    layers: Annotated[int, Option(help="The number of encoder layers.")] = 3,
    width: Annotated[int, Option(help="The embedding size of a token.")] = 64,
    heads: Annotated[int, Option(help="The number of attention heads.")] = 4,
    learning_rate: Annotated[float, Option(help="Adam's learning rate.")] = 1e-4,
    seed: options.Seed = 0,
    channel: options.Channels = None,
    window: options.Window = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Pretrain the Transformer's encoder to reconstruct masked bands. A rerun resumes."""
    record = api.pretrain(
        datasets,
        out,
        epochs=epochs,
        layers=layers,
        width=width,
        heads=heads,
        learning_rate=learning_rate,
        seed=seed,
        channels=channel,
        settings=build_settings(window),
        device=device,
        precision=precision,
        overwrite=overwrite,
        jobs=jobs,
    )
    echo(
        "Held-out L1 loss on the masked values: {masked:.3f}, beside {mean:.3f} for predicting "
        "the mean. On all values: {all:.3f}.".format_map(record.losses)
    )
    echo(f"Wrote {out}" + (", from synthetic data." if record.synthetic else ""))


@app.command("check-model", epilog=format_example("check-model my_model.py:model"))
def check_model(model: Annotated[str, Argument(help=options.MODEL_HELP)]) -> None:
    """Test on synthetic windows that a model can be benchmarked and bundled."""
    echo("\n".join(api.check_model(model)))


@app.command(
    "train", epilog=format_example("train bids --model riemann --target fatigue --out m.zip")
)
def train_model(
    dataset: options.Dataset,
    model: Annotated[str, Option(help=options.MODEL_HELP)],
    target: Annotated[str, Option(help="A scale, COLUMN=low,high or 'COLUMN>=number'.")],
    out: Annotated[Path, Option(help="The bundle to write.")],
    adapt: Annotated[str, Option(help=options.ADAPT_HELP)] = "none",
    as_rated: options.AsRated = None,
    pretrained: options.Pretrained = None,
    epochs: options.Epochs = None,
    seed: options.Seed = 0,
    subject: options.Subjects = None,
    scenario: Annotated[
        str | None, Option(help="The scenario (BIDS session) to train on. Default: all.")
    ] = None,
    channel: options.Channels = None,
    window: options.Window = None,
    clean: options.Clean = None,
    reference: options.Reference = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Train a model on all subjects, and save it with its preprocessing as a bundle."""
    api.train(
        dataset,
        model,
        target,
        out,
        adapt=adapt,
        as_rated=bool(as_rated),
        pretrained=pretrained,
        epochs=epochs,
        seed=seed,
        subjects=subject,
        scenario=scenario,
        channels=channel,
        settings=build_settings(window, clean, reference),
        device=device,
        precision=precision,
        overwrite=overwrite,
        jobs=jobs,
    )
    echo(f"Wrote {out}")


@app.command("predict", epilog=format_example("predict m.zip drive.easy --out drive.csv"))
def predict_recording(
    bundle: Annotated[Path, Argument(help="A bundle from `eegdrive train`.")],
    recording: Annotated[
        list[Path], Argument(help="A recording, or a session's recordings in time order.")
    ],
    out: Annotated[Path, Option(help="The CSV file to write, with a PNG timeline beside it.")],
    model: Annotated[
        str | None, Option(help="The plug-in that was trained, if the bundle needs its code.")
    ] = None,
    clean: Annotated[
        str | None, Option(help="The FILE.py:FUNCTION that cleaned the training data, if one did.")
    ] = None,
    rename: Annotated[
        list[str] | None, Option(help="Rename a channel, as in EXT=Fpz. Repeatable.")
    ] = None,
    unit: Annotated[
        str | None,
        Option(help="The unit of the samples (nV, uV, mV or V), if the file's is wrong."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score a new recording window by window."""
    new_names = dict(text.partition("=")[::2] for text in rename or ())
    if not all(old and new for old, new in new_names.items()):
        raise typer.BadParameter("write it as OLD=NEW", param_hint="--rename")
    table = api.predict(
        bundle,
        recording,
        out,
        model=model,
        clean=clean,
        rename=new_names,
        unit=unit,
        overwrite=overwrite,
    )
    origin = ", by a model trained on synthetic data" if table["synthetic"].any() else ""
    echo(f"Scored {len(table)} windows{origin}: {out} and {out.with_suffix('.png')}")
