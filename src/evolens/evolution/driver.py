"""The scheduling loop, which dispatches the engine's jobs to workers."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Protocol

from evolens.core.errors import EvolensError
from evolens.evolution.engine import Engine
from evolens.evolution.jobs import Job, Result


class Workers(Protocol):
    """A pool that runs jobs: local processes or a cluster."""

    def count(self) -> int:
        """Return how many jobs can currently run at once. Raise if the pool is unreachable."""

    def submit(self, job: Job) -> Future[Result]:
        """Start a job. Its future raises if its worker dies, and is cancelled with the pool."""

    def close(self) -> None:
        """Terminate all running jobs."""


class Callback:
    """Observes a search."""

    def on_result(self, engine: Engine, result: Result) -> None:
        """Called when a job has ended, before the journal records it."""

    def on_tick(self, engine: Engine, elapsed: float) -> None:
        """Called after each batch of results, and at least once a second."""


def create_clock(elapsed: float) -> Callable[[], float]:
    """Return a monotonic clock in seconds whose current value is `elapsed`."""
    origin = time.monotonic() - elapsed
    return lambda: time.monotonic() - origin


def run_engine(
    engine: Engine, workers: Workers, clock: Callable[[], float], callbacks: Sequence[Callback] = ()
) -> None:
    """Run the search until `engine` has no more jobs. `clock` returns its elapsed seconds."""
    running: dict[Future[Result], Job] = {}
    retried_keys: set[str] = set()

    def record_result(result: Result) -> None:
        for callback in callbacks:
            callback.on_result(engine, result)
        engine.tell(result, clock())

    while True:
        worker_count = max(1, workers.count())  # an empty cluster queues one job
        while len(running) < worker_count and (next_job := engine.ask(clock(), worker_count)):
            running[workers.submit(next_job)] = next_job
        for callback in callbacks:
            callback.on_tick(engine, clock())
        if not running:
            return
        lost_futures = []
        for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
            if future.cancelled() or future.exception():
                lost_futures.append(future)
            else:
                record_result(replace(future.result(), job=running.pop(future)))
        for future in lost_futures:
            job = running.pop(future)
            workers.count()  # raises if the whole pool is lost, which is not the job's failure
            if future.cancelled():
                raise EvolensError(
                    f"the cluster cancelled the training of {job.genome}, as a restart does. "
                    "Finished trainings are kept: run the same command to resume"
                )
            if job.key in retried_keys:
                cause = type(future.exception()).__name__
                record_result(Result(job, "failed", f"its worker died twice ({cause})"))
            else:  # the job may not have caused the first death
                retried_keys.add(job.key)
                running[workers.submit(_clamp_time_limit(job, engine, clock()))] = job


def _clamp_time_limit(job: Job, engine: Engine, elapsed: float) -> Job:
    """Return `job` with its time limit reduced to the search's remaining time."""
    if job.seconds is None:
        return job
    return replace(job, seconds=min(job.seconds, max(1.0, engine.budget.end - elapsed)))
