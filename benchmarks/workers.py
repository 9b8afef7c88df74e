"""How the search scales: real candidates on one and two workers, and simulated ones on 32."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from random import Random

from benchmarks.common import print_table
from benchmarks.fidelity import run_jobs
from evolens.evolution.costs import Problem
from evolens.evolution.driver import create_clock, run_engine
from evolens.evolution.engine import Engine
from evolens.evolution.genome import Shape, format_genome, parse_genome
from evolens.evolution.jobs import Job, Result
from evolens.evolution.journal import Journal
from evolens.evolution.operators import sample_genome
from evolens.evolution.settings import SearchSettings
from evolens.nets.base import get_input_shape
from evolens.workflows.search import start_workers
from evolens.workflows.search_cli import parse_search_config

PROBLEM = Problem(Shape(1, 28, 28), 10)


def sample_genomes(dataset, count, macs):
    """Return initial genomes, each as wide as `macs` allows."""
    problem, rng = Problem(get_input_shape(dataset.card), len(dataset.card.classes)), Random(0)
    genomes = (sample_genome(problem, rng) for _ in range(count))
    return [
        format_genome(problem.scale_genome(genome, lambda costs: costs.macs <= macs))
        for genome in genomes
    ]


def measure_candidates_per_minute(count, candidates):
    config = parse_search_config([], ["--workers", str(count)])
    dataset = config.data.load()
    jobs = [
        Job(genome, "evolve", 0, 8192) for genome in sample_genomes(dataset, candidates, 500_000)
    ]
    with closing(start_workers(config, dataset)) as workers:
        run_jobs(workers, [Job("C3,3,4", "evolve", 0, 64)] * count)  # wait until they have started
        return 60 * candidates / run_jobs(workers, jobs)[1]


class SimulatedWorkers:
    """Workers whose first trainings take 0.15 to 1.5 s, and longer ones in proportion."""

    def __init__(self, count):
        self.size, self.pool, self.spans = count, ThreadPoolExecutor(count), []

    def count(self):
        return self.size

    def submit(self, job):
        return self.pool.submit(self.simulate_job, job)

    def simulate_job(self, job):
        rng, start = Random(job.genome), time.monotonic()
        seconds_per_image = 0.15 * 10 ** rng.random() / 8192
        seconds = min(job.seconds, seconds_per_image * job.images) if job.images else job.seconds
        time.sleep(seconds)
        self.spans.append((start, time.monotonic()))
        loss = rng.uniform(1, 2) * PROBLEM.compute_costs(parse_genome(job.genome)).macs ** -0.2
        return Result(job, loss=loss, images=round(seconds / seconds_per_image), seconds=seconds)

    def compute_utilization(self, start, end):
        busy_seconds = sum(max(0, min(end, b) - max(start, a)) for a, b in self.spans)
        return busy_seconds / (self.size * (end - start))


def measure_utilization(count, minutes):
    """Return the workers' busy fraction in the evolution, and in the whole search."""
    with tempfile.TemporaryDirectory() as directory:
        journal = Journal(Path(directory) / "journal.jsonl")
        engine = Engine(SearchSettings(minutes=minutes), PROBLEM, 54_000, journal)
        workers, start = SimulatedWorkers(count), time.monotonic()
        run_engine(engine, workers, create_clock(0))
        end = time.monotonic()
    return workers.compute_utilization(
        start, start + engine.budget.evolution_end
    ), workers.compute_utilization(start, end)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=24)
    parser.add_argument("--minutes", type=float, default=1)
    args = parser.parse_args()
    rates = {count: measure_candidates_per_minute(count, args.candidates) for count in (1, 2)}
    print_table(
        [
            {"Workers": count, "Candidates per minute": rate, "Ratio": rate / rates[1]}
            for count, rate in rates.items()
        ]
    )
    evolving, overall = measure_utilization(32, args.minutes)
    print_table(
        [{"Simulated workers": 32, "Busy in the evolution": evolving, "Busy overall": overall}]
    )


if __name__ == "__main__":
    main()
