"""The search section of report.html: progress by generation, the Pareto front and the winner."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from evolens.core.formatting import format_count
from evolens.evaluation.comparison import COMPARED_METRICS
from evolens.evolution.engine import Engine
from evolens.evolution.genome import FIELDS, Genome, Shape, format_genome, trace_shapes
from evolens.evolution.history import summarize_generations
from evolens.evolution.selection import Individual, sort_non_dominated
from evolens.evolution.stem_engine import StemEngine
from evolens.reporting.charts import Axis, Series, render_chart
from evolens.reporting.rendering import render_template

SECTION_FILE = "report-search.part"  # stored, so that a later `test` can include it again
VALIDATION_FILE = "validation.json"  # the winner's metrics, if there is no test split

_MIN_GENERATION_COUNT = 2  # full ones; the first is random, so fewer are no evolution

_COST_TITLES = {"parameters": "Parameters", "latency_ms": "Latency, ms"}
_LAYER_NAMES = {
    "B": "Pretrained stages",
    "C": "Convolution",
    "S": "Separable convolution",
    "R": "Residual convolution",
    "I": "Inverted residual block",
    "E": "Squeeze-and-excitation",
    "P": "Max pooling",
    "G": "Global average pooling",
    "M": "Global max pooling",
    "A": "Global mean, deviation and maximum",
    "F": "Linear",
    "D": "Dropout",
}


def render_search_section(
    engine: Engine, rows: Sequence[Mapping[str, Any]], comparison: Mapping[str, Any] | None
) -> str:
    """Render the section as HTML.

    Args:
        engine: A finished search.
        rows: The rows of front.csv, in the order of `engine.select_finalists()`.
        comparison: The result of `compare_with_teacher`, if the search had a teacher.
    """
    genomes = [finalist.genome for finalist in engine.select_finalists()]
    gene_types = {gene.kind for genome in genomes for gene in genome}
    generation_count, progress_charts = _render_progress_charts(engine)
    return render_template(
        "search.html",
        candidate_count=len(engine.get_evolved()),
        failure_count=sum(result.status == "failed" for result in engine.journal.results.values()),
        generation_count=generation_count,
        fold_count=engine.fold_count if isinstance(engine, StemEngine) else 0,
        shortfall=describe_shortfall(engine),
        progress_charts=progress_charts,
        front_chart=_render_front_chart(engine),
        finalists=list(zip(map(format_genome, genomes), rows, strict=True)),
        gene_legend=[
            (gene_type, name, FIELDS[gene_type])
            for gene_type, name in _LAYER_NAMES.items()
            if gene_type in gene_types
        ],
        comparison=comparison,
        compared_metrics=COMPARED_METRICS,
        layers=_describe_layers(engine, genomes[0]),
        input_side=max(engine.problem.split_stem(genomes[0])[0].shape[1:]),
    )


def describe_shortfall(engine: Engine) -> str:
    """Return a warning if --minutes allowed too few candidates to evolve, else ""."""
    settings, evolved = engine.settings, engine.get_evolved()
    required_count = _MIN_GENERATION_COUNT * settings.population
    has_reached_target = any(i.result.accuracy >= (settings.stop_at or 2) for i in evolved)
    if not settings.timed or has_reached_target or len(evolved) >= required_count:
        return ""
    # This scales the fixed costs after `round_start` too, so it errs on the long side.
    start = engine.journal.round_start / 60
    minutes = start + max(settings.minutes - start, 0.5) * required_count / len(evolved)
    return (
        f"--minutes {settings.minutes:g} allowed only {format_count(len(evolved), 'candidate')}, "
        f"too few to evolve: {_MIN_GENERATION_COUNT} generations need {required_count}. The "
        f"winner is little more than the best of a few random networks. Run the same command "
        f"with --minutes {math.ceil(minutes)} to extend this search."
    )


def read_search_section(run_directory: Path) -> str:
    """Return the stored section of a finished search, or "" for another run."""
    path = run_directory / SECTION_FILE
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def _render_progress_charts(engine: Engine) -> tuple[int, list[Markup]]:
    """Return the number of generations and the charts over them."""
    history = list(summarize_generations(engine))
    generations = [row.generation for row in history]
    curves = (
        ("Best fitness", "best_fitness", Axis("Accuracy", percent=True)),
        ("Total fitness", "total_fitness", Axis("Sum of accuracies")),
        ("Diversity", "diversity", Axis("Genes not shared", percent=True, low=0, high=1)),
    )
    return len(history), [
        render_chart(
            [Series(title, generations, [getattr(row, key) for row in history])],
            Axis("Generation", integer=True),
            y_axis,
        )
        for title, key, y_axis in curves
    ]


def _render_front_chart(engine: Engine) -> Markup:
    def get_coordinates(individuals: Sequence[Individual]) -> tuple[list[float], list[float]]:
        has_cost = engine.settings.cost != "none"
        costs = [member.cost if has_cost else member.costs.macs for member in individuals]
        return costs, [member.result.loss for member in individuals]

    candidates, finalists = engine.get_evolved(), engine.select_finalists()
    return render_chart(
        [
            Series("Candidates", *get_coordinates(candidates), "cloud"),
            Series("Their front", *get_coordinates(sort_non_dominated(candidates)[0])),
            Series("Fully trained", *get_coordinates(finalists), "dots"),
            Series("Winner", *get_coordinates(finalists[:1]), "mark"),
        ],
        Axis(_COST_TITLES.get(engine.settings.cost, "Multiply-adds"), log=True),
        Axis("Validation loss", log=True),
    )


def _describe_layers(engine: Engine, genome: Genome) -> list[dict[str, Any]]:
    problem, head = engine.problem.split_stem(genome)
    traced = list(trace_shapes(head, problem.shape, problem.padding))
    layers = [("", "The teacher's stages" if problem.stem else "Input", "", problem.shape)]
    if engine.problem.stems:
        layers, traced = [], [(genome[0], problem.shape, problem.shape), *traced]
    for gene, _, output_shape in traced:
        fields = zip(FIELDS[gene.kind], gene.values, strict=True)
        details = ", ".join(f"{name} {value}" for name, value in fields)
        layers.append((str(gene), _LAYER_NAMES[gene.kind], details, output_shape))
    layers.append(("", "Output", "", Shape(problem.classes, 1, 1)))
    return [
        {
            "gene": gene_text,
            "name": name,
            "details": details,
            "shape": shape,
            "thickness": math.sqrt(shape.channels),
        }
        for gene_text, name, details, shape in layers
    ]
