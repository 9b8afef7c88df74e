"""The evolution of genomes that start with a B gene, on a simulated clock."""

import math
from random import Random

import pytest

from evolens.evolution.costs import Costs, Problem
from evolens.evolution.genome import Gene, Shape, parse_genome
from evolens.evolution.jobs import Result
from evolens.evolution.journal import Journal
from evolens.evolution.operators import mutate_genome, sample_genome
from evolens.evolution.settings import SearchSettings
from evolens.evolution.stem_engine import StemEngine
from evolens.reporting.search_report import describe_shortfall

STEMS = {
    Gene("B", (stage_count, side, 2 * side)): Problem(
        Shape(channels, side // stride, 2 * side // stride),
        2,
        stem=Costs(50_000 * stage_count, 2000 * stage_count * side**2, 0),
    )
    for side in (192, 48)
    for stage_count, channels, stride in ((3, 48, 8), (4, 96, 16), (5, 136, 16))
}
PROBLEM = Problem(Shape(48, 24, 48), 2, stem=Costs(1, 1, 0), stems=STEMS)
BEST_STEM = Gene("B", (4, 192, 384))


def run_engine(path, seconds_per_job, **options):
    """Run a search on one worker. Return its engine and its duration in seconds."""
    settings = SearchSettings(short_images=1000, **options)
    engine = StemEngine(settings, 3, problem=PROBLEM, train_size=100, journal=Journal(path))
    elapsed = 0.0
    while job := engine.ask(elapsed, 1):
        genome = parse_genome(job.genome)
        seconds = seconds_per_job * job.images / 1000 * (4 / 3 if job.stage == "final" else 1)
        loss = (0.1 if genome[0] == BEST_STEM else 0.3) + 0.01 * len(genome)
        elapsed += seconds
        result = Result(job, loss=loss, accuracy=1 - loss, images=job.images, seconds=seconds)
        engine.tell(result, elapsed)
    return engine, elapsed


def test_mutation_reaches_every_stem_and_keeps_genomes_valid():
    rng = Random(0)
    genomes = [sample_genome(PROBLEM, rng)]
    for _ in range(400):
        genomes.append(mutate_genome(genomes[-1], 1, PROBLEM, rng))
    assert {genome[0] for genome in genomes} == set(STEMS)
    assert all(map(PROBLEM.is_valid, genomes))
    assert not PROBLEM.is_valid(parse_genome("B3,64,64 C1,1,8 A"))


def test_the_search_tries_every_stem_concentrates_on_the_best_and_ends_on_time(tmp_path):
    engine, elapsed = run_engine(tmp_path / "journal", 3, minutes=4)
    first, *later = (
        [parse_genome(job.genome)[0] for job in jobs] for jobs in engine.journal.generations
    )
    assert set(first) == set(STEMS)
    assert sum(stems.count(BEST_STEM) for stems in later) > sum(map(len, later)) / 3
    winner, *cheaper = engine.select_finalists()
    assert winner.genome[0] == BEST_STEM and cheaper
    assert 0.9 * 240 < elapsed <= 240 and describe_shortfall(engine) == ""


def test_a_short_search_names_the_time_that_suffices(tmp_path):
    engine, elapsed = run_engine(tmp_path / "short", 10, minutes=2)
    message = describe_shortfall(engine)
    assert elapsed <= 120 and f"only {len(engine.get_evolved())} candidates" in message
    minutes = float(message.rpartition("--minutes ")[2].split()[0])
    assert describe_shortfall(run_engine(tmp_path / "long", 10, minutes=minutes)[0]) == ""


@pytest.mark.parametrize("cost", ["macs", "parameters", "none"])
def test_every_candidate_is_within_max_macs_with_its_stem(tmp_path, cost):
    limit = math.ceil(1.01 * STEMS[BEST_STEM].stem.macs)
    engine, _ = run_engine(tmp_path / "journal", 1, generations=3, max_macs=limit, cost=cost)
    assert len(engine.get_evolved()) == 36
    assert max(individual.costs.macs for individual in engine.get_evolved()) <= limit
