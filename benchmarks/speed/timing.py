"""Timing helpers of the speed scripts. Standard library only, so that they run on GPU nodes."""

import os
import subprocess
import sys
import time
from collections.abc import Callable


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call, in seconds."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def run_python(*arguments: object, **environment: str) -> tuple[float, float]:
    """Run Python in a new process (POSIX); return wall seconds and the peak MB of any process."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def print_ratio(label: str, baseline_seconds: float, seconds: float) -> None:
    """Print two times in seconds, and their ratio."""
    ratio = baseline_seconds / seconds
    print(f"{label}: baseline {baseline_seconds:.3g} s, eegdrive {seconds:.3g} s, {ratio:.2f}x")
