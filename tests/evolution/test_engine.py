import json
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from random import Random
from statistics import mean

import pytest

from evolens.core.errors import EvolensError
from evolens.evolution.budget import compute_time_shares
from evolens.evolution.costs import Problem
from evolens.evolution.driver import run_engine
from evolens.evolution.engine import Engine
from evolens.evolution.genome import CLASSIC, Shape, parse_genome
from evolens.evolution.history import summarize_generations
from evolens.evolution.jobs import OVER_LATENCY, Result
from evolens.evolution.journal import Journal
from evolens.evolution.selection import Individual, select_by_tournament, sort_non_dominated
from evolens.evolution.settings import SearchSettings
from evolens.evolution.surrogate import GaussianProcessSurrogate

PROBLEM = Problem(Shape(1, 28, 28), 10)
SMALL_SETTINGS = SearchSettings(generations=3, population=6)


def fake_evaluate(job):
    """Larger networks are better and slower."""
    costs = PROBLEM.compute_costs(parse_genome(job.genome))
    seconds_per_image = costs.work / 1.6e10
    seconds = min(job.seconds or 1e9, seconds_per_image * (job.images or 1e12))
    loss = Random(job.genome).uniform(1, 1.5) * costs.macs**-0.2 + abs(job.strength - 0.5) / 10
    return Result(
        job, loss=loss, accuracy=1 - loss, images=int(seconds / seconds_per_image), seconds=seconds
    )


class SynchronousWorkers:
    def __init__(self, evaluate=fake_evaluate, worker_count=1, stop_after=None):
        self.evaluate, self.worker_count, self.stop_after, self.jobs = (
            evaluate,
            worker_count,
            stop_after,
            [],
        )

    def count(self):
        return self.worker_count

    def submit(self, job):
        if len(self.jobs) == self.stop_after:
            raise KeyboardInterrupt
        self.jobs.append(job)
        future = Future()
        future.set_result(self.evaluate(job))
        return future


def run_search(path, settings=SMALL_SETTINGS, workers=None, problem=PROBLEM):
    engine = Engine(settings, problem, 54_000, Journal(path))
    run_engine(engine, workers or SynchronousWorkers(), lambda: 0.0)
    return engine


def simulate_search(path, settings, worker_count):
    """Run against a simulated clock; return the engine, the end and the workers' utilization."""
    journal = Journal(path)
    now = start = journal.elapsed
    engine, running, busy_time, order = (
        Engine(settings, PROBLEM, 54_000, journal, now),
        [],
        0,
        count(),
    )
    while True:
        while len(running) < worker_count and (job := engine.ask(now, worker_count)):
            result = fake_evaluate(job)
            running.append((now + result.seconds + 1, next(order), result))
            busy_time += result.seconds + 1
        if not running:
            return engine, now, busy_time / (worker_count * (now - start))
        running.remove(first := min(running))
        now = first[0]
        engine.tell(first[2], now)


def test_the_seed_alone_decides_the_result(tmp_path):
    serial, parallel = (
        run_search(tmp_path / "a"),
        run_search(tmp_path / "b", workers=SynchronousWorkers(worker_count=5)),
    )
    assert serial.journal.results == parallel.journal.results
    assert serial.select_finalists() == parallel.select_finalists()
    assert (
        run_search(tmp_path / "c", replace(SMALL_SETTINGS, seed=1)).get_evolved()
        != serial.get_evolved()
    )


@pytest.mark.parametrize("stop_after", [0, 4, 6, 17, 20, -1])
def test_a_resumed_search_equals_an_uninterrupted_one(tmp_path, stop_after):
    uninterrupted, path = run_search(tmp_path / "uninterrupted"), tmp_path / "interrupted"
    first, second = (
        SynchronousWorkers(stop_after=stop_after % len(uninterrupted.journal.results)),
        SynchronousWorkers(),
    )
    with pytest.raises(KeyboardInterrupt):
        run_search(path, workers=first)
    path.write_bytes(path.read_bytes() + b'{"event": "result", "ela')
    assert run_search(path, workers=second).select_finalists() == uninterrupted.select_finalists()
    assert [job.key for job in first.jobs + second.jobs] == list(uninterrupted.journal.results)
    assert path.read_bytes() == (tmp_path / "uninterrupted").read_bytes()


def test_a_finished_search_is_extended_with_other_selection_settings(tmp_path):
    before, workers = run_search(tmp_path / "j").journal.results, SynchronousWorkers()
    run_search(tmp_path / "j", replace(SMALL_SETTINGS, generations=2), workers)
    assert not workers.jobs
    longer = replace(SMALL_SETTINGS, generations=5, selection="roulette", population=4)
    engine = run_search(tmp_path / "j", longer, workers)
    assert list(map(len, engine.journal.generations)) == [6, 6, 6, 4, 4]
    assert not before.keys() & {job.key for job in workers.jobs}


def test_limits_hold_before_training_and_diversity_is_kept(tmp_path):
    settings = SearchSettings(generations=10, population=8, max_macs=300_000, max_params=20_000)
    engine = run_search(tmp_path / "j", settings, workers := SynchronousWorkers())
    costs = [PROBLEM.compute_costs(parse_genome(job.genome)) for job in workers.jobs]
    assert all(cost.macs <= 300_000 and cost.parameters <= 20_000 for cost in costs)
    assert len({individual.genome for individual in engine.get_evolved()}) == 80
    assert list(summarize_generations(engine))[-1].diversity > 0.5
    with pytest.raises(EvolensError, match="max_macs"):
        run_search(tmp_path / "k", replace(SMALL_SETTINGS, population=2, max_macs=10))


def test_the_classic_search_trains_a_repeated_genome_once_and_stops_at_its_goal(tmp_path):
    problem = Problem(Shape(1, 28, 28), 10, CLASSIC)
    settings = SearchSettings(
        generations=30,
        population=10,
        cost="none",
        selection="roulette",
        elitist=False,
        crossover_rate=0.8,
        mutation_rate=0.1,
        playoff=0,
        strengths=(0,),
    )
    engine = run_search(tmp_path / "j", settings, workers := SynchronousWorkers(), problem)
    assert list(map(len, engine.journal.generations)) == [10] * 30
    assert len({job.key for job in workers.jobs}) == len(workers.jobs) < 200
    (winner,) = engine.select_finalists()
    assert (
        winner.genome
        == max(engine.get_evolved(), key=lambda individual: individual.result.accuracy).genome
    )
    stopped = run_search(tmp_path / "k", replace(settings, stop_at=0.5), problem=problem)
    assert len(stopped.journal.generations) == 1


def test_failures_are_recorded_and_only_total_failure_stops_the_search(tmp_path):
    def should_fail(job):
        return Random(job.genome).random() < 0.3

    def evaluate_with_failures(job):
        return Result(job, "failed", "out of memory") if should_fail(job) else fake_evaluate(job)

    engine = run_search(tmp_path / "j", workers=SynchronousWorkers(evaluate_with_failures))
    assert Counter(result.status for result in engine.journal.results.values())["failed"]
    assert not any(should_fail(individual.result.job) for individual in engine.select_finalists())
    with pytest.raises(EvolensError, match="no candidate could be trained: out of memory"):
        run_search(
            tmp_path / "k",
            workers=SynchronousWorkers(lambda job: Result(job, "failed", "out of memory")),
        )


@pytest.mark.parametrize(("worker_count", "minutes"), [(1, 5), (2, 20), (32, 2)])
def test_the_deadline_is_met_and_workers_stay_busy(tmp_path, worker_count, minutes):
    engine, end, busy_time = simulate_search(
        tmp_path / "j", SearchSettings(minutes=minutes), worker_count
    )
    assert end == pytest.approx(60 * minutes, rel=0.03)
    assert busy_time > 0.85
    if minutes == 20:
        winner, *others = engine.select_finalists()
        assert winner.result.images >= 10 * 54_000
        assert winner.result.job.strength == 0.5
        assert min(individual.cost for individual in others) <= 220_000 < winner.cost / 10


@pytest.mark.parametrize(
    ("ratio", "expected"), [(0.9, (1, "objects")), (1.02, (1, "objects")), (1.2, (0.5, None))]
)
def test_the_finals_get_the_augmentation_that_won_its_trial(tmp_path, ratio, expected):
    def evaluate(job):
        result = fake_evaluate(replace(job, strength=0.5) if job.policy else job)
        return replace(result, job=job, loss=result.loss * (ratio if job.policy else 1))

    engine = Engine(SMALL_SETTINGS, PROBLEM, 54_000, Journal(tmp_path / "j"), policies=["objects"])
    run_engine(engine, SynchronousWorkers(evaluate), lambda: 0.0)
    finals = Journal(tmp_path / "j").plans["final"]
    assert {(job.strength, job.policy) for job in finals} == {expected}


def test_a_short_search_has_a_trial_and_gives_costlier_finalists_more_time(tmp_path):
    engine, _, _ = simulate_search(tmp_path / "j", SearchSettings(minutes=4), 2)
    assert any(job.stage == "strength" for job in engine.journal.plans["playoff"])
    finalists = engine.get_individuals(engine.journal.plans["final"])
    costs = [finalist.cost for finalist in finalists]
    seconds = [finalist.result.job.seconds for finalist in finalists]
    assert costs[0] > costs[1] > costs[2] and seconds[0] > seconds[1] > seconds[2]
    for finalist in finalists:
        assert finalist.result.job.expected_images == pytest.approx(
            finalist.result.images, rel=0.01
        )


def test_the_surrogate_lowers_the_childrens_loss(tmp_path, monkeypatch):
    def compute_mean_loss(name):
        def penalize_depth(job):
            return replace(fake_evaluate(job), loss=0.01 * len(parse_genome(job.genome)))

        engine = run_search(
            tmp_path / name, SearchSettings(generations=3), SynchronousWorkers(penalize_depth)
        )
        return mean(
            individual.error for individual in engine.get_individuals(engine.journal.generations[2])
        )

    guided_loss = compute_mean_loss("a")
    for method_name in ("select_lowest_error", "select_for_front"):
        monkeypatch.setattr(GaussianProcessSurrogate, method_name, lambda self, genomes: genomes[0])
    assert guided_loss < 0.85 * compute_mean_loss("b")


def test_children_fill_one_gap_in_the_front_after_another():
    def create_genome(width):
        return parse_genome(f"C3,2,{width} C3,2,{width}")

    def create_individual(width):
        costs = PROBLEM.compute_costs(create_genome(width))
        return Individual(create_genome(width), costs, None, costs.macs**-0.2, costs.macs)

    surrogate = GaussianProcessSurrogate(
        PROBLEM, list(map(create_individual, (4, 6, 20, 24, 28, 96))), "macs"
    )
    pool = list(map(create_genome, (12, 24, 48)))
    assert {surrogate.select_for_front(pool), surrogate.select_for_front(pool)} == {
        create_genome(12),
        create_genome(48),
    }


@pytest.mark.parametrize(("loss", "large_wins"), [(0.018, True), (0.03, False)])
def test_the_winner_needs_few_errors_as_well_as_a_low_loss(tmp_path, loss, large_wins):
    def evaluate(job):
        if job.stage != "final":
            return fake_evaluate(job)
        large = PROBLEM.compute_costs(parse_genome(job.genome)).macs > 1_100_000
        scores = (loss, 0.997) if large else (0.015, 0.995)
        return replace(fake_evaluate(job), loss=scores[0], accuracy=scores[1])

    winner = run_search(tmp_path / "j", workers=SynchronousWorkers(evaluate)).select_finalists()[0]
    assert (winner.cost > 1_100_000) == large_wins


def test_more_minutes_extend_a_finished_search(tmp_path):
    first, _, _ = simulate_search(tmp_path / "j", SearchSettings(minutes=1), 1)
    second, end, _ = simulate_search(tmp_path / "j", SearchSettings(minutes=3), 1)
    assert end == pytest.approx(180, rel=0.03)
    assert len(second.get_evolved()) > len(first.get_evolved())


def test_finals_share_workers_without_overrunning():
    assert compute_time_shares(3, 2) == pytest.approx([1, 2 / 3, 1 / 3])
    assert sum(compute_time_shares(3, 1)) == pytest.approx(1)
    assert compute_time_shares(3, 8) == [1, 1, 1]


def test_fronts_are_non_dominated_and_selection_pressure_rises(tmp_path):
    remaining = run_search(tmp_path / "j").get_evolved()
    for front in sort_non_dominated(remaining):
        dominated = [
            any(b.cost <= a.cost and b.error < a.error for b in remaining) for a in remaining
        ]
        assert set(front) == {
            a for a, is_dominated in zip(remaining, dominated, strict=True) if not is_dominated
        }
        remaining = [individual for individual in remaining if individual not in front]
    rng = Random(0)
    early, late = (
        sum(select_by_tournament(range(100), generation, rng) for _ in range(500))
        for generation in (1, 30)
    )
    assert late < 0.7 * early


def test_the_journal_rejects_other_settings_corruption_and_newer_formats(tmp_path):
    path = tmp_path / "j"
    Journal(path).start({"--model.lr": 0.1, "--data.size": (8, 8)})
    Journal(path).start({"--model.lr": 0.1, "--data.size": (8, 8)})
    with pytest.raises(EvolensError, match=r"--model.lr was 0.1 and is now 0.2"):
        Journal(path).start({"--model.lr": 0.2, "--data.size": (8, 8)})
    start = json.loads(path.read_text())
    path.write_text(json.dumps(start) + "\nnonsense\n")
    with pytest.raises(EvolensError, match="line 2"):
        Journal(path)
    path.write_text(json.dumps(start | {"format": 99}) + "\n")
    with pytest.raises(EvolensError, match="newer"):
        Journal(path)


def refuse_slow_networks(job):
    latency = 0.01 + PROBLEM.compute_costs(parse_genome(job.genome)).work / 1e7
    if job.max_latency_ms and latency > job.max_latency_ms:
        return Result(job, "refused", OVER_LATENCY, latency_ms=latency)
    return replace(fake_evaluate(job), latency_ms=latency)


@pytest.mark.parametrize("seed", range(3))
def test_breeding_adapts_to_a_latency_limit_that_the_first_generation_exceeds(tmp_path, seed):
    settings = SearchSettings(generations=1, population=2, max_latency_ms=0.04, seed=seed)
    engine = run_search(tmp_path / "journal", settings, SynchronousWorkers(refuse_slow_networks))
    first, *later = engine.journal.generations
    assert not engine.get_individuals(first) and len(later) <= 3
    assert engine.select_finalists()[0].result.latency_ms <= 0.04


def test_an_unreachable_latency_limit_raises(tmp_path):
    settings = SearchSettings(generations=1, population=2, max_latency_ms=0.001)
    with pytest.raises(EvolensError, match="over --max_latency_ms"):
        run_search(tmp_path / "journal", settings, SynchronousWorkers(refuse_slow_networks))
