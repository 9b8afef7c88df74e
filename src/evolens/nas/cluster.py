"""Workers on a Dask cluster. Each receives the data once, so no file system is shared."""

import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, WorkerPlugin, get_worker

from evolens.core.allocator import retain_freed_memory
from evolens.core.errors import EvolensError
from evolens.evolution.jobs import Job, Result
from evolens.evolution.workers import Evaluate

_CONNECT_TIMEOUT_SECONDS = 10
_job_lock = threading.Lock()  # a worker's threads share torch's random number generator


class _Client(Client):
    """Closes itself if it cannot connect.

    Otherwise its finalizer does, which deadlocks if it runs while another client starts.
    """

    def start(self, **kwargs: Any) -> None:
        try:
            super().start(**kwargs)  # type: ignore[no-untyped-call]
        except BaseException:
            self.close()
            raise


class _EvaluatorPlugin(WorkerPlugin):
    """Holds the evaluator. Unlike scattered data, a plugin also reaches workers that join later."""

    def __init__(self, evaluate: Evaluate) -> None:
        self.evaluate = evaluate


def _run_job(plugin_name: str, job: Job) -> Result:
    plugin = get_worker().plugins[plugin_name]
    assert isinstance(plugin, _EvaluatorPlugin)
    with _job_lock, retain_freed_memory():
        return plugin.evaluate(job)


class ClusterWorkers:
    """Runs jobs through the scheduler at `address`. Dask reruns the job of a lost worker."""

    def __init__(self, address: str, evaluate: Evaluate) -> None:
        self._address, self._plugin_name = address, f"evolens-{uuid.uuid4().hex}"
        try:
            self._client = _Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise EvolensError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        try:
            self._client.register_plugin(_EvaluatorPlugin(evaluate), name=self._plugin_name)
        except Exception as error:  # whatever a worker raised while unpickling the plugin
            self._client.close()
            raise EvolensError(
                f"the workers at {address} cannot load this search ({error}): "
                "install the same Evolens on each"
            ) from None
        self._executor = self._client.get_executor(pure=False)

    def count(self) -> int:
        with self._translate_connection_errors():
            return len(self._client.nthreads())

    def submit(self, job: Job) -> Future[Result]:
        with self._translate_connection_errors():
            future: Future[Result] = self._executor.submit(_run_job, self._plugin_name, job)
        return future

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(EvolensError), self._translate_connection_errors():
                self._client.unregister_worker_plugin(self._plugin_name)
        self._client.close()

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the type depends on how far the client has shut down
            raise EvolensError(
                f"lost the Dask scheduler at {self._address} ({type(error).__name__}). Finished "
                "trainings are kept: restart the scheduler, and run the same command to resume"
            ) from error
