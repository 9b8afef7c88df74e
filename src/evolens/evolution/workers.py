"""Worker processes on this machine."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any

import cloudpickle

from evolens.core.errors import EvolensError
from evolens.core.importing import pause_garbage_collection
from evolens.evolution.jobs import Job, Result

Evaluate = Callable[[Job], Result]

_evaluate: Evaluate  # set in each worker process
_main_module_lock = threading.Lock()


class LocalWorkers:
    """One process for each evaluator, which is sent to it once.

    Each has its own executor, because in a shared one a single crash fails every running job.
    """

    def __init__(self, evaluators: Sequence[Evaluate]) -> None:
        self._processes = [_WorkerProcess(evaluate) for evaluate in evaluators]

    def count(self) -> int:
        return len(self._processes)

    def submit(self, job: Job) -> Future[Result]:
        index = next(index for index, process in enumerate(self._processes) if process.is_idle)
        try:
            return self._processes[index].submit(job)
        except BrokenProcessPool:
            self._processes[index].close()
            self._processes[index] = _WorkerProcess(self._processes[index].evaluate)
            return self._processes[index].submit(job)

    def close(self) -> None:
        for process in self._processes:
            process.close()


class _WorkerProcess:
    def __init__(self, evaluate: Evaluate) -> None:
        self.evaluate = evaluate
        try:  # by value, for a lambda or a class of the caller's script
            payload = cloudpickle.dumps(evaluate)
        except (TypeError, pickle.PicklingError) as error:
            raise EvolensError(f"--data.transform cannot be sent to a worker: {error}") from error
        context = multiprocessing.get_context("spawn")
        read_end, self._shutdown_pipe = context.Pipe(duplex=False)
        self._executor = ProcessPoolExecutor(1, context, _initialize_worker, (read_end,))
        # Sent as a task, because large start-up arguments would start the workers one by one.
        with _hide_main_module():  # the first task starts the process
            self._executor.submit(_set_evaluator, payload)
        self._last_future: Future[Result] | None = None

    @property
    def is_idle(self) -> bool:
        return self._last_future is None or self._last_future.done()

    def submit(self, job: Job) -> Future[Result]:
        self._last_future = self._executor.submit(_run_job, job)
        return self._last_future

    def close(self) -> None:
        self._shutdown_pipe.close()
        self._executor.shutdown()


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Keep a spawned process from running the caller's script, which may have no main guard."""
    with _main_module_lock:
        main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main_module


def _initialize_worker(shutdown_pipe: Connection[Any, Any]) -> None:
    """Make this worker exit when the parent closes `shutdown_pipe` or dies, even by SIGKILL."""

    def exit_on_close() -> None:
        wait([shutdown_pipe])
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process of the terminal
    os.environ["OMP_NUM_THREADS"] = "1"
    threading.Thread(target=exit_on_close, daemon=True).start()


def _set_evaluator(payload: bytes) -> None:
    global _evaluate
    with pause_garbage_collection():  # this imports torch
        _evaluate = pickle.loads(payload)


def _run_job(job: Job) -> Result:
    return _evaluate(job)
