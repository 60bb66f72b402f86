"""Run every speed benchmark that this machine can. It needs 40 GB of scratch space."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from commands import time_commands


def run_script(name: str, *arguments: object) -> None:
    """Run a script of this directory."""
    print(f"\n== {name}", flush=True)
    command = [sys.executable, Path(__file__).with_name(name), *map(str, arguments)]
    subprocess.run(command, check=True)


def main() -> None:
    """Run them one after another."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--eegmat", type=Path, help="a directory of its EDF files, for the MOABB comparison"
    )
    eegmat = parser.parse_args().eegmat
    run_script("commands.py")
    with tempfile.TemporaryDirectory() as scratch:
        time_commands(Path(scratch), 33, 10)
        run_script("features.py", Path(scratch, "bids"))
        run_script("windows.py", Path(scratch, "bids"))
    run_script("commands.py", "--subjects", 330, "--minutes", 2)
    run_script("convert.py", "--subjects", 31)
    run_script("transformer.py")
    if eegmat and find_spec("moabb"):
        run_script("riemann.py", eegmat)
    else:
        print("\nriemann.py is skipped: it needs --eegmat, and MOABB installed.")
    if shutil.which("nvidia-smi"):
        run_script("gpu.py")
    else:
        print("\ngpu.py is skipped: there is no NVIDIA GPU.")


if __name__ == "__main__":
    main()
