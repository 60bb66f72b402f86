"""Build the wheel, install it in a new environment, and run the demo outside the checkout."""

import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def list_expected_files() -> set[str]:
    """Name every file that the wheel must hold."""
    prefixes = {"eegdrive_bids": "", "bids_templates": "eegdrive_bids/_shipped/"}
    prefixes["benchmarks/suites"] = prefixes["bids_templates"]
    references = (ROOT / "benchmarks/results").glob("real_data*")
    return {
        f"eegdrive_bids/_shipped/benchmarks/results/{path.name}"
        for path in references
        if path.suffix != ".py"
    } | {
        prefix + path.relative_to(ROOT).as_posix()
        for directory, prefix in prefixes.items()
        for path in (ROOT / directory).rglob("*.*")
        if "__pycache__" not in path.parts
    }


def main() -> None:
    """Exit with a message at the first fault."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name).resolve()
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", directory, ROOT],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        (wheel,) = directory.glob("*.whl")
        if missing := list_expected_files() - set(zipfile.ZipFile(wheel).namelist()):
            sys.exit(f"The wheel lacks {sorted(missing)}")

        # The new environment borrows this one's dependencies, which are gigabytes, but not its
        # editable install: a .pth file does not follow the .pth files of the directories it names.
        venv.create(environment := directory / "env", with_pip=True)
        paths = sysconfig.get_paths("venv", {"base": environment, "platbase": environment})
        scripts = Path(paths["scripts"])
        subprocess.run([scripts / "pip", "install", "--quiet", "--no-deps", wheel], check=True)
        Path(paths["purelib"], "dependencies.pth").write_text("\n".join(site.getsitepackages()))

        demo = subprocess.run(
            [scripts / "eegdrive", "demo", "démo directory"],
            cwd=directory,
            env=os.environ | {"EEGDRIVE_HOME": str(directory / "home")},
            capture_output=True,
            text=True,
        )
        if demo.returncode or "Warning" in demo.stderr:
            sys.exit(f"The demo failed or warned:\n{demo.stdout}\n{demo.stderr}")
        report = directory / demo.stdout.splitlines()[-1].removeprefix("Report: ")
        page = report.read_text("utf-8")
        if missing_figures := [number for number in range(6, 14) if f"Figure {number}" not in page]:
            sys.exit(f"The demo's report lacks the figures {missing_figures}")
        print(f"{wheel.name} is complete, and its demo runs.")


if __name__ == "__main__":
    main()
