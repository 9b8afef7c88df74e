"""How well a candidate's first training ranks it, against a longer one.

The genomes are all of one cost, which is the hard case: across costs, size alone would rank them.
"""

import argparse
import time
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing

from scipy.stats import spearmanr

from benchmarks.common import print_table
from evolens.evolution.jobs import Job
from evolens.workflows.search import start_workers
from evolens.workflows.search_cli import parse_search_config

# Drawn at random and scaled to 220,000 multiply-adds. Fixed, so that evaluators can be compared.
GENOMES = (
    "C7,1,4 C3,2,4 C3,1,4 S3,1,4 R3 P2,2 F4",
    "C3,1,8 S3,2,14 S3,2,28 S3,1,24 S3,1,28 P2,2 F40",
    "C7,2,8 R3 S3,1,8 P2,2 G",
    "C7,2,4 C5,1,4 C3,1,4 C3,1,4 C3,1,4 P2,2 F10",
    "C3,1,4 C3,1,6 P2,2 C3,2,8 P2,2 F14",
    "C7,2,4 C5,2,10 C3,1,10 C3,1,8 C5,2,10",
    "C3,2,4 R3 C5,1,4 C3,2,8 F8",
    "C7,1,4 P2,2 R3 S5,2,8 S3,1,8 P2,2",
    "C7,2,6 C5,1,4 C3,1,4 P2,2 F6",
    "C3,1,8 S3,1,8 P2,2 S3,2,16 S3,2,28 M",
    "C5,1,6 P2,2 C3,1,6 S3,2,12 S3,1,12 S3,1,10 P2,2 F14",
    "C3,1,4 S5,2,4 C3,1,4 R3 R3 S3,2,10 P2,2 F16",
)


def run_jobs(workers, jobs):
    """Return the results of `jobs` in their order, and the seconds that they took."""
    start, futures = time.perf_counter(), []
    for job in jobs:
        if len(running := [future for future in futures if not future.done()]) >= workers.count():
            wait(running, return_when=FIRST_COMPLETED)
        futures.append(workers.submit(job))
    results = [future.result() for future in futures]
    assert all(result.status == "ok" for result in results), results
    return results, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3, help="of the longer training")
    args = parser.parse_args()
    config = parse_search_config([], [])
    dataset = config.data.load()
    images = args.epochs * len(dataset.splits["train"])
    with closing(start_workers(config, dataset)) as workers:
        first, _ = run_jobs(workers, [Job(genome, "evolve", 0, 8192) for genome in GENOMES])
        longer, _ = run_jobs(workers, [Job(genome, "playoff", 0, images) for genome in GENOMES])
    print_table(
        [
            {
                "Genome": a.job.genome,
                "First loss": a.loss,
                "First accuracy": a.accuracy,
                f"Loss after {args.epochs} epochs": b.loss,
                "Accuracy then": b.accuracy,
                "Seconds": b.seconds,
            }
            for a, b in zip(first, longer, strict=True)
        ]
    )
    longer_losses = [result.loss for result in longer]
    ranks = {"loss": [a.loss for a in first], "accuracy": [-a.accuracy for a in first]}
    print_table(
        [
            {
                "First training ranked by": name,
                "Spearman": float(spearmanr(values, longer_losses)[0]),
            }
            for name, values in ranks.items()
        ]
    )


if __name__ == "__main__":
    main()
