"""Where fits run. Each fit gets one core, so results do not depend on ``jobs``."""

import os
import signal
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from eegdrive_bids.core.parallel import resolve_worker_count
from eegdrive_bids.models.base import intercept_os_exit
from eegdrive_bids.models.registry import BASELINES, Model
from eegdrive_bids.preprocessing.normalization import Inputs

#: One thread per worker. glibc retains freed memory, in huge pages, which avoids page faults.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # loky would take the retained memory for a leak.
}


class Executor(ExitStack):
    """Runs each call immediately in the calling thread, where a debugger reaches it.

    Subclasses run calls on workers, which they release on exit.
    """

    #: Whether the workers' libraries are already limited to one thread.
    is_single_threaded = False

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Start a call on a worker."""
        future: Future[Any] = Future()
        with intercept_os_exit():
            future.set_result(function(*arguments))
        return future

    def share_inputs(self, inputs: Inputs) -> Callable[[], Inputs]:
        """Make ``inputs`` available to the workers, and return the function that gets them."""
        return lambda: inputs

    def count_workers(self) -> int:
        """Return the current number of workers."""
        return 1

    def broadcast(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call ``function`` on every machine that runs fits, and return the results."""
        return [function(*arguments)]


class _PoolExecutor(Executor):
    is_single_threaded = True

    def __init__(self, worker_count: int, pool: Any) -> None:
        super().__init__()
        self._worker_count, self._pool = worker_count, pool
        self.enter_context(warnings.catch_warnings())

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._pool.submit(function, *arguments)

    def count_workers(self) -> int:
        return self._worker_count


class ThreadExecutor(_PoolExecutor):
    """Runs calls in threads. It restores the warning filters, which scikit-learn swaps."""

    def __init__(self, worker_count: int) -> None:
        super().__init__(worker_count, ThreadPoolExecutor(worker_count))
        self.enter_context(threadpool_limits(1))
        self.callback(self._pool.shutdown, cancel_futures=True)


class ProcessExecutor(_PoolExecutor):
    """Runs calls in new processes, which memory-map the inputs."""

    def __init__(self, worker_count: int) -> None:
        from loky import ProcessPoolExecutor

        reducers = {np.memmap: _reduce_memmap}
        pool = ProcessPoolExecutor(
            worker_count, reducers, env=WORKER_ENVIRONMENT, initializer=_initialize_worker
        )
        super().__init__(worker_count, pool)
        self._directory = Path(self.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        self.callback(pool.shutdown, kill_workers=True)

    def share_inputs(self, inputs: Inputs) -> Callable[[], Inputs]:
        """Write the arrays to files, so that only their paths are pickled."""
        memmaps: dict[str, Any] = {}
        for name, array in vars(inputs).items():
            if type(array) is np.ndarray:
                path = self._directory / f"{uuid.uuid4().hex}.npy"
                np.save(path, np.ascontiguousarray(array))
                memmaps[name] = np.load(path, mmap_mode="r")
        return partial(replace, inputs, **memmaps)


class Executors(ExitStack):
    """Selects the executor and device of each model. Worker processes start on first use.

    Attributes
    ----------
    default
        The cluster if there is a ``scheduler``, and otherwise the calling thread.
    """

    def __init__(self, jobs: int | None, scheduler: Any, device: str, precision: str) -> None:
        super().__init__()
        self._worker_count = resolve_worker_count(jobs)
        self._requested_backend = device, precision
        self._has_cluster = scheduler is not None
        self._processes: Executor | None = None
        self.default = Executor()
        if self._has_cluster:
            from eegdrive_bids.evaluation.cluster import ClusterExecutor

            self.default = self.enter_context(ClusterExecutor(scheduler))

    @cached_property
    def backend(self) -> dict[str, str]:
        """The result of `describe_backend` on a worker."""
        return self.default.submit(describe_backend, *self._requested_backend).result()

    @contextmanager
    def open_executor(self, model: Model, estimator: Any) -> Iterator[Executor]:
        """Yield the executor that suits a model. After an error, processes are not reused."""
        is_baseline = model.name in BASELINES
        if self._has_cluster and not is_baseline:
            yield self.default
        elif not model.is_plugin and not is_network(estimator):
            with ThreadExecutor(1 if is_baseline else self._worker_count) as executor:
                yield executor
        elif self._worker_count == 1 or getattr(estimator, "device", "cpu") != "cpu":
            yield self.default
        else:
            processes = self._processes or self.enter_context(ProcessExecutor(self._worker_count))
            self._processes = processes
            try:
                yield processes
            except Exception:
                self._processes = None
                processes.close()
                raise


def is_network(estimator: Any) -> bool:
    """Return whether an estimator trains in epochs on a torch device."""
    return hasattr(estimator, "epochs")


def describe_backend(device: str, precision: str) -> dict[str, str]:
    """Return this machine's ``device``, ``precision``, ``kernels`` and ``processor``."""
    import torch

    from eegdrive_bids.models.device import select_backend

    backend = select_backend(device, precision)
    processor = f"CPU with {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": backend.device,
        "precision": backend.precision,
        "kernels": backend.kernels,
        "processor": torch.cuda.get_device_name(backend.device) if backend.is_cuda else processor,
    }


def apply_backend(network: Any, backend: dict[str, str]) -> None:
    """Set a network's device and, if it has that parameter, its precision."""
    names = {"device", "precision"} & network.get_params(deep=False).keys()
    network.set_params(**{name: backend[name] for name in names})


def _initialize_worker() -> None:
    """Leave Ctrl-C to the parent process, and exit with it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent_id = os.getppid()

    def wait_for_parent_exit() -> None:
        while os.getppid() == parent_id:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def _reduce_memmap(array: np.memmap) -> tuple[Any, ...]:
    return np.memmap, (array.filename, array.dtype, "r", array.offset, array.shape)
