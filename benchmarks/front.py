"""The evolution against random search and Optuna: hypervolume over error and log cost.

All get the same genome sampler, first training, workers and wall time on MNIST. The cost range and
the reference point are the constants below.
"""

import argparse
import math
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from functools import cache
from itertools import product
from multiprocessing import get_context
from multiprocessing.util import Finalize
from pathlib import Path
from random import Random
from statistics import mean

import optuna
from threadpoolctl import threadpool_limits

from benchmarks.common import print_table
from benchmarks.fidelity import run_jobs
from evolens.evolution.breeding import Breeder
from evolens.evolution.costs import Problem
from evolens.evolution.engine import Engine
from evolens.evolution.genome import Shape, format_genome, parse_genome
from evolens.evolution.jobs import Job
from evolens.evolution.journal import Journal
from evolens.evolution.operators import sample_genome
from evolens.evolution.settings import SearchSettings
from evolens.runtime.inspector import count_usable_cores
from evolens.workflows.search import start_workers
from evolens.workflows.search_cli import parse_search_config

PROBLEM = Problem(Shape(1, 28, 28), 10)
MIN_MACS, MAX_MACS, MAX_ERROR = 30_000, 3_000_000, 0.10


def compute_hypervolume(points):
    """Return the fraction of the (log cost, error) box that (macs, error) `points` dominate."""
    volume, lowest_error = 0.0, MAX_ERROR
    for macs, error in sorted(points):
        if error < lowest_error and macs <= MAX_MACS:
            volume += (lowest_error - error) * math.log(MAX_MACS / max(macs, MIN_MACS))
            lowest_error = error
    return volume / (MAX_ERROR * math.log(MAX_MACS / MIN_MACS))


class Evolution:
    def __init__(self, seed, directory):
        journal = Journal(Path(directory) / f"{seed}.jsonl")
        self.engine = Engine(SearchSettings(seed=seed, max_macs=MAX_MACS), PROBLEM, 54_000, journal)
        self.tell = lambda result: self.engine.tell(result, 0)

    def ask(self):
        return self.engine.ask(0, 1)  # the elapsed time stays 0, so it only evolves


class RandomSearch:
    """Samples from the evolution's own distribution of initial genomes."""

    def __init__(self, seed, _):
        self.seed, self.rng, self.seen = seed, Random(seed), set()
        settings = SearchSettings(population=2, max_macs=MAX_MACS)
        self.breeder = Breeder(settings, PROBLEM, [220_000, 1_100_000], 10_000_000)

    def ask(self):
        self.seen.add(
            genome := format_genome(self.breeder.breed_generation(0, [], self.seen, self.rng)[0])
        )
        return Job(genome, "evolve", self.seed, 8192)

    def tell(self, result):
        pass


class Optuna:
    """Controls every draw of the genome sampler. A repeated genome costs it no training."""

    def __init__(self, seed, sampler):
        self.study = optuna.create_study(directions=["minimize"] * 2, sampler=sampler)
        self.seed, self.trials, self.objectives = seed, {}, {}

    def ask(self):
        while True:
            trial = self.study.ask()
            genome = suggest_genome(trial)
            if genome in self.objectives:
                self.study.tell(trial, self.objectives[genome])
            elif genome is None or genome in self.trials:
                self.study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            else:
                self.trials[genome] = trial
                return Job(genome, "evolve", self.seed, 8192)

    def tell(self, result):
        genome = result.job.genome
        loss = result.loss if result.status == "ok" else math.log(10)
        self.objectives[genome] = [loss, math.log(PROBLEM.compute_costs(parse_genome(genome)).macs)]
        self.study.tell(self.trials[genome], self.objectives[genome])


class TrialRandom(Random):
    """A generator whose draws are an Optuna trial's suggestions.

    A parameter is named after the call site of its draw and the number of earlier draws there, so
    that it has the same meaning in every trial.
    """

    def __init__(self, trial):
        super().__init__(0)
        self.trial, self.draw_counts = trial, Counter()

    def random(self):
        return self.trial.suggest_float(self._create_parameter_name(), 0, 1)

    def _randbelow(self, count):
        """The primitive of `choice`, `randint` and `sample`."""
        name = f"{self._create_parameter_name()}/{count}"
        return self.trial.suggest_categorical(name, range(count))

    def _create_parameter_name(self):
        frame = sys._getframe(2)
        while frame.f_globals["__name__"] == Random.__module__:
            frame = frame.f_back
        call_site = f"{frame.f_code.co_qualname}:{frame.f_lasti}"
        self.draw_counts[call_site] += 1
        return f"{call_site}:{self.draw_counts[call_site]}"


def suggest_genome(trial):
    """Return a genome from the evolution's sampler, with its widths scaled to a suggested cost."""
    genome = sample_genome(PROBLEM, TrialRandom(trial))
    macs = trial.suggest_float("macs", MIN_MACS, MAX_MACS, log=True)
    genome = PROBLEM.scale_genome(genome, lambda costs: costs.macs <= macs)
    return format_genome(genome) if PROBLEM.compute_costs(genome).macs <= MAX_MACS else None


METHODS = {
    "Evolution": Evolution,
    "Random search": RandomSearch,
    "Optuna, TPE": lambda seed, _: Optuna(seed, optuna.samplers.TPESampler(seed=seed)),
    "Optuna, NSGA-II": lambda seed, _: Optuna(
        seed, optuna.samplers.NSGAIISampler(population_size=24, seed=seed)
    ),
}


def record_hypervolume(method, workers, seconds):
    """Return (fraction of the time, hypervolume) after each candidate that ends in time."""
    start, running, points, curve = time.monotonic(), set(), [], [(0, 0)]
    while time.monotonic() < start + seconds:
        while len(running) < workers.count():
            running.add(workers.submit(method.ask()))
        done, running = wait(running, return_when=FIRST_COMPLETED)
        for result in (future.result() for future in done):
            method.tell(result)
            points.append(
                (PROBLEM.compute_costs(parse_genome(result.job.genome)).macs, 1 - result.accuracy)
            )
            if (fraction := (time.monotonic() - start) / seconds) <= 1:
                curve.append((fraction, compute_hypervolume(points)))
    wait(running)
    return curve


@cache
def get_started_workers(count):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    config = parse_search_config([], ["--workers", str(count)])
    workers = start_workers(config, config.data.load())
    Finalize(None, workers.close, exitpriority=100)  # a pool's process skips atexit
    run_jobs(workers, [Job("C3,3,4", "evolve", 0, 64)] * count)
    return workers


def run_method(seed, name, workers, minutes):
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        return record_hypervolume(
            METHODS[name](seed, directory), get_started_workers(workers), 60 * minutes
        )


def get_mean_hypervolume(curves, fraction):
    """Return the mean hypervolume of `curves` after `fraction` of their time."""
    return mean(
        max(volume for time_fraction, volume in curve if time_fraction <= fraction)
        for curve in curves
    )


def create_row(seeds, name, curves):
    method_curves, evolution_curves = (
        [curves[seed, method_name] for seed in seeds] for method_name in (name, "Evolution")
    )
    time_fractions = sorted(
        time_fraction for curve in evolution_curves for time_fraction, _ in curve
    )
    reached = (
        f"{time_fraction:.0%}"
        for time_fraction in time_fractions
        if get_mean_hypervolume(evolution_curves, time_fraction)
        >= get_mean_hypervolume(method_curves, 1)
    )
    return {
        "Seed": "mean" if len(seeds) > 1 else seeds[0],
        "Method": name,
        "Candidates": round(mean(len(curve) - 1 for curve in method_curves)),
        "Hypervolume at half time": get_mean_hypervolume(method_curves, 0.5),
        "At the end": get_mean_hypervolume(method_curves, 1),
        "Evolution reaches that at": next(reached, "never"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5, help="for each method and seed")
    parser.add_argument("--workers", type=int, default=2, help="for each; spare cores run others")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    peers = list(METHODS)[1:]
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    args = parser.parse_args()
    names = ["Evolution", *args.peers]
    process_count, curves = max(1, count_usable_cores() // args.workers), {}
    with ProcessPoolExecutor(process_count, get_context("spawn")) as pool:
        runs = {
            key: pool.submit(run_method, *key, args.workers, args.minutes)
            for key in product(args.seeds, names)
        }
        for key, future in runs.items():
            curves[key] = future.result()
            print(*key, f"{curves[key][-1][1]:.4f}", file=sys.stderr, flush=True)
        groups = [*([seed] for seed in args.seeds), args.seeds]
        print_table([create_row(seeds, name, curves) for seeds in groups for name in names])


if __name__ == "__main__":
    main()
