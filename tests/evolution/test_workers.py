"""Real processes and a real Dask cluster, with evaluators that train nothing."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil
import pytest
from distributed import LocalCluster

from evolens.core.errors import EvolensError
from evolens.evolution.costs import Problem
from evolens.evolution.driver import Callback, create_clock, run_engine
from evolens.evolution.engine import Engine
from evolens.evolution.genome import Shape
from evolens.evolution.journal import Journal
from evolens.evolution.settings import SearchSettings
from evolens.evolution.workers import LocalWorkers
from evolens.nas.cluster import ClusterWorkers

# Workers import their evaluator, so it is defined in a module that loads quickly.
FAKE_EVALUATORS = """
import os, time
from pathlib import Path
from evolens.evolution.jobs import Result

def succeed(job):
    return Result(job, loss=1 / len(job.genome), images=1, seconds=1, weights=b"weights")

def hang_once(directory, job):
    try:
        (directory / "chosen").mkdir()
    except FileExistsError:
        return succeed(job)
    (directory / "pid.partial").write_text(str(os.getpid()))
    (directory / "pid.partial").rename(directory / "pid")
    time.sleep(600)

def hang_after_two(directory, job):
    if len(list(directory.glob("done-*"))) >= 2:
        return hang_once(directory, job)
    (directory / f"done-{job.key}").touch()
    return succeed(job)

def exit_on_genome(genome, job):
    return os._exit(1) if job.genome == genome else succeed(job)
"""


@pytest.fixture
def fake_evaluators(tmp_path, monkeypatch):
    (tmp_path / "fake_evaluators.py").write_text(FAKE_EVALUATORS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return import_module("fake_evaluators")


def create_engine(path):
    settings = SearchSettings(generations=2, population=4)
    return Engine(settings, Problem(Shape(1, 28, 28), 10), 1000, Journal(path))


def is_each_job_recorded_once(engine):
    lines = map(json.loads, engine.journal.path.read_text().splitlines())
    counts = Counter(str(line["job"]) for line in lines if line["event"] == "result")
    planned = [*engine.journal.generations, *engine.journal.plans.values()]
    return list(counts.values()) == [1] * sum(map(len, planned))


@dataclass
class WorkerKiller(Callback):
    """Kills the worker that has started its long job."""

    directory: Path
    killed: bool = False
    weights: bytes | None = None

    def on_tick(self, engine, elapsed):
        assert elapsed < 240
        if not self.killed and (self.directory / "pid").exists():
            psutil.Process(int((self.directory / "pid").read_text())).kill()
            self.killed = True

    def on_result(self, engine, result):
        self.weights = result.weights


def test_a_candidate_that_kills_its_worker_fails_alone(tmp_path, fake_evaluators):
    crashing_genome = create_engine(tmp_path / "preview").ask(0, 1).genome
    engine = create_engine(tmp_path / "journal")
    with closing(
        LocalWorkers([partial(fake_evaluators.exit_on_genome, crashing_genome)] * 2)
    ) as workers:
        run_engine(engine, workers, create_clock(0))
    failed = [result for result in engine.journal.results.values() if result.status != "ok"]
    assert [result.job.genome for result in failed] == [crashing_genome]
    assert "worker died" in failed[0].error and is_each_job_recorded_once(engine)


def test_a_candidate_is_retried_after_one_worker_crash(tmp_path, fake_evaluators):
    engine, killer = create_engine(tmp_path / "journal"), WorkerKiller(tmp_path)
    with closing(LocalWorkers([partial(fake_evaluators.hang_once, tmp_path)])) as workers:
        run_engine(engine, workers, create_clock(0), [killer])
    assert killer.killed and is_each_job_recorded_once(engine)
    assert {result.status for result in engine.journal.results.values()} == {"ok"}


def test_workers_end_when_the_search_is_killed(tmp_path, fake_evaluators):
    script = (
        "import functools, pathlib, sys, fake_evaluators\n"
        "from evolens.evolution.workers import LocalWorkers\n"
        "evaluate = functools.partial(fake_evaluators.hang_once, pathlib.Path(sys.argv[1]))\n"
        "workers = LocalWorkers([evaluate])\n"
        "workers.submit(None).result()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stderr=subprocess.PIPE
    ) as parent:
        while not (tmp_path / "pid").exists():
            assert parent.poll() is None
            time.sleep(0.05)
        parent.kill()
        # The pipe stays open for as long as any process of the search runs.
        assert b"Traceback" not in parent.communicate(timeout=60)[1]


def test_a_cluster_loses_a_worker_and_no_candidate(tmp_path, fake_evaluators):
    engine, killer = create_engine(tmp_path / "journal"), WorkerKiller(tmp_path)
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--no-nanny", "--nthreads=1", "--host=127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address=127.0.0.1:0", f"--local-directory={tmp_path}"]
        evaluate = partial(fake_evaluators.hang_once, tmp_path)
        with closing(ClusterWorkers(cluster.scheduler_address, evaluate)) as workers:
            # They join after the search has connected, and must still get its data.
            processes = [subprocess.Popen(command) for _ in range(2)]
            try:
                run_engine(engine, workers, create_clock(0), [killer])
                assert [process.poll() is None for process in processes].count(True) == 1
            finally:
                for process in processes:
                    process.kill()
                    process.wait()
    assert killer.killed and killer.weights == b"weights" and is_each_job_recorded_once(engine)
    assert {result.status for result in engine.journal.results.values()} == {"ok"}


def test_an_invalid_cluster_address_raises_and_leaves_no_event_loop():
    threads = set(threading.enumerate())
    with pytest.raises(EvolensError, match="cannot reach a Dask scheduler") as error:
        ClusterWorkers("nonsense://127.0.0.1:1", print)
    assert error.traceback  # which keeps the client from being collected
    assert "IO loop" not in [thread.name for thread in set(threading.enumerate()) - threads]


# One process holds the scheduler and its worker, so that killing it loses both.
CLUSTER_SCRIPT = """
import sys
from distributed import LocalCluster
options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
cluster = LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options)
print(cluster.scheduler_address, flush=True)
sys.stdin.read()
"""


def test_a_lost_scheduler_raises_and_the_search_resumes(tmp_path, fake_evaluators, capfd):
    engine = create_engine(tmp_path / "journal")
    evaluate = partial(fake_evaluators.hang_after_two, tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", CLUSTER_SCRIPT], text=True, **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        with (
            pytest.raises(EvolensError, match=f"lost the Dask scheduler at {address}"),
            closing(ClusterWorkers(address, evaluate)) as workers,
        ):
            run_engine(engine, workers, create_clock(0), [WorkerKiller(tmp_path)])
    assert "Traceback" not in capfd.readouterr().err

    engine = create_engine(tmp_path / "journal")
    assert [result.status for result in engine.journal.results.values()] == ["ok", "ok"]
    with closing(LocalWorkers([fake_evaluators.succeed])) as workers:
        run_engine(engine, workers, create_clock(0))
    assert is_each_job_recorded_once(engine)


def test_a_cancelled_job_is_not_recorded_as_failed(tmp_path):
    class CancellingWorkers:
        def count(self):
            return 1

        def submit(self, job):
            future = Future()
            future.cancel()
            future.set_running_or_notify_cancel()
            return future

    engine = create_engine(tmp_path / "journal")
    with pytest.raises(EvolensError, match=r"cancelled.*same command"):
        run_engine(engine, CancellingWorkers(), create_clock(0))
    assert not Journal(tmp_path / "journal").results
