"""Thread pools and progress reporting."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger

#: A job that is shorter and has fewer items than this logs no progress.
_MIN_LOG_SECONDS, _MIN_LOG_ITEMS = 10, 8


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yield ``items`` with a progress bar on a terminal, and periodic log lines elsewhere."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        with Progress(console=console, transient=True, speed_estimate_period=math.inf) as bar:
            yield from bar.track(items, total, description=escape(description))
        return
    start_time, next_log_time = time.monotonic(), 0.0
    for done_count, item in enumerate(items, 1):
        yield item
        elapsed = time.monotonic() - start_time
        if done_count == total >= _MIN_LOG_ITEMS or elapsed > max(next_log_time, _MIN_LOG_SECONDS):
            remaining = elapsed * (total - done_count) / done_count
            estimate = (
                f", about {format_duration(remaining)} left"
                if remaining > 60 and done_count > total / 10
                else ""
            )
            logger.info("%s: %d of %d%s", description, done_count, total, estimate)
            next_log_time = elapsed + max(_MIN_LOG_SECONDS, elapsed / 4)


def format_duration(seconds: float) -> str:
    """Format an estimated duration in minutes or hours."""
    return f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{math.ceil(seconds / 60)} min"


def resolve_worker_count(jobs: int | None) -> int:
    """Convert the ``jobs`` option to a number of workers: None and -1 mean every core."""
    from joblib import cpu_count

    if jobs is None or jobs == -1:
        return int(cpu_count())
    if jobs < 1:
        raise EegdriveError(f"jobs must be 1 or more, not {jobs}. Leave it out to use every core.")
    return jobs


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str, jobs: int | None
) -> list[Result]:
    """Apply ``function`` to every item, in a thread per job, with progress. Order is kept.

    BLAS starts no threads of its own meanwhile. After an error or Ctrl-C this waits for the
    running calls, since Python aborts if it exits while a thread is in compiled code.
    """
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):
        pool = ThreadPoolExecutor(resolve_worker_count(jobs))
        try:
            return list(track_progress(pool.map(function, items), description, len(items)))
        finally:
            pool.shutdown(cancel_futures=True)
