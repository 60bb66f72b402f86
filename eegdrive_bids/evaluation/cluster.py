"""Run fits on a dask.distributed cluster. Dask is optional, so this module is imported lazily."""

import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger
from eegdrive_bids.evaluation.executors import Executor
from eegdrive_bids.preprocessing.normalization import Inputs

try:
    import distributed
except ImportError as error:
    raise EegdriveError('A scheduler needs Dask: pip install "dask[distributed]".') from error

_CONNECT_TIMEOUT_SECONDS = 10


class _InputsPlugin(distributed.WorkerPlugin):
    """Sends the inputs to each worker once, including workers that start or restart later."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs


class ClusterExecutor(Executor):
    """Runs calls through a Dask client or a scheduler's address. Exit removes the shared data."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__()
        is_address = isinstance(scheduler, str)
        self._client = self.enter_context(_connect(scheduler)) if is_address else scheduler
        if not self.count_workers():
            logger.warning("Waiting for the cluster's first worker.")
            self._client.wait_for_workers(1)
        if max(self._client.nthreads().values()) > 1:
            logger.warning("A worker runs one fit at a time. Start one per core: --nthreads 1.")
        self._plugins: dict[int, tuple[str, Inputs]] = {}
        self._pool = self._client.get_executor(pure=False)
        self.callback(self._pool.shutdown, wait=False)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Start a call on a worker."""
        return self._pool.submit(function, *arguments)

    def share_inputs(self, inputs: Inputs) -> Callable[[], Inputs]:
        """Register ``inputs`` as a worker plug-in, once."""
        if id(inputs) not in self._plugins:
            name = f"eegdrive-{uuid.uuid4().hex}"
            self._plugins[id(inputs)] = name, inputs  # The reference prevents reuse of id.
            self._client.register_plugin(_InputsPlugin(inputs), name)
            self.callback(self._client.unregister_worker_plugin, name)
        return partial(_get_shared_inputs, self._plugins[id(inputs)][0])

    def count_workers(self) -> int:
        """Return the number of connected workers."""
        return len(self._client.nthreads())

    def broadcast(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call ``function`` on every worker."""
        return list(self._client.run(function, *arguments).values())


def _get_shared_inputs(name: str) -> Inputs:
    return distributed.get_worker().plugins[name].inputs  # type: ignore[attr-defined]


def _connect(address: str) -> distributed.Client:
    try:
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise EegdriveError(
            f"No Dask scheduler answers at {address} ({error}). Give the address that "
            "`dask scheduler` prints, such as tcp://host:8786."
        ) from error
