"""Initialisation, crossover and mutation. Each returns valid genomes and ends in bounded time."""

import math
from collections.abc import Iterator
from random import Random

from evolens.evolution.costs import Problem
from evolens.evolution.genome import (
    CLASSIC,
    CONVOLUTIONS,
    GENES_WITH_WIDTH,
    GLOBAL,
    SPATIAL,
    Gene,
    Genome,
)

MAX_ATTEMPTS = 200
ALTERNATION_PROBABILITY = 0.8  # of P after C and of C after P, in a random classic genome
# Of an I or E gene, in an insertion or a random genome. Both train slowly on a CPU.
RARE_GENE_PROBABILITY = 0.05
STEM_MUTATION_PROBABILITY = 0.25  # that a mutation changes the B gene, where there are several


def sample_genome(problem: Problem, rng: Random) -> Genome:
    """Return a random valid genome."""
    if problem.stems:
        stem_gene = rng.choice(list(problem.stems))
        return stem_gene, *sample_genome(problem.stems[stem_gene], rng)
    sample = _sample_head_genome if problem.stem else _sample_pyramid_genome
    sample = _sample_classic_genome if problem.space is CLASSIC else sample
    for _ in range(MAX_ATTEMPTS):
        if problem.is_valid(genome := sample(problem, rng)):
            return genome
    return (_sample_gene("C", problem, rng),)


def cross_genomes(
    first: Genome, second: Genome, rate: float, problem: Problem, rng: Random
) -> tuple[Genome, Genome]:
    """For each gene type, with probability `rate`, swap a prefix of that type's genes."""
    for _ in range(MAX_ATTEMPTS):
        left, right = list(first), list(second)
        for gene_type in problem.space.choices:
            if rng.random() < rate:
                indices = (
                    [i for i, gene in enumerate(parent) if gene.kind == gene_type]
                    for parent in (first, second)
                )
                pairs = list(zip(*indices, strict=False))
                for i, j in pairs[: rng.randint(0, len(pairs))]:
                    left[i], right[j] = second[j], first[i]
        if problem.is_valid(tuple(left)) and problem.is_valid(tuple(right)):
            return tuple(left), tuple(right)
    return first, second


def mutate_genome(genome: Genome, rate: float, problem: Problem, rng: Random) -> Genome:
    """With probability `rate`, edit one gene. An invalid result repeats that draw too."""
    edit = _edit_classic_genome if problem.space is CLASSIC else _edit_extended_genome
    edit = _edit_stem_genome if problem.stems else edit
    for _ in range(MAX_ATTEMPTS):
        if rng.random() >= rate:
            break
        if problem.is_valid(child := edit(genome, rng.randrange(len(genome)), problem, rng)):
            return child
    return genome


def deepen_genome(genome: Genome, problem: Problem, rng: Random) -> Genome:
    """Add 3 x 3 convolutions until there is about one for each halving that the input allows."""
    depth = round(math.log2(min(problem.shape[1:]))) - 1
    for _ in range(depth - sum(gene.kind in CONVOLUTIONS for gene in genome)):
        index = rng.randint(1, sum(gene.kind in SPATIAL for gene in genome))
        width = _get_last_width(genome[:index])
        layer = problem.set_gene_width(Gene("C", (3, 1, 0)), width * rng.uniform(1, 1.6))
        if problem.is_valid(deepened := (*genome[:index], layer, *genome[index:])):
            genome = deepened
    return genome


def _get_last_width(genes: Genome) -> int:
    return next(gene.values[-1] for gene in reversed(genes) if gene.kind in GENES_WITH_WIDTH)


def _sample_gene(gene_type: str, problem: Problem, rng: Random) -> Gene:
    return Gene(gene_type, tuple(rng.choice(values) for values in problem.space.choices[gene_type]))


def _sample_classic_genome(problem: Problem, rng: Random) -> Genome:
    gene_types = ["C"]
    for _ in range(rng.randint(1, problem.space.max_spatial) - 1):
        other = "P" if gene_types[-1] == "C" else "C"
        gene_types.append(other if rng.random() < ALTERNATION_PROBABILITY else gene_types[-1])
    gene_types += ["F"] * rng.randint(0, 2)
    return tuple(_sample_gene(gene_type, problem, rng) for gene_type in gene_types)


def _edit_classic_genome(genome: Genome, index: int, problem: Problem, rng: Random) -> Genome:
    edit = rng.choice(("delete", "replace", "insert"))
    if edit == "delete":  # the first gene is never deleted
        return genome[:index] + genome[index + 1 :] if index else ()
    gene_type = "F" if genome[index].kind == "F" else rng.choice("CP") if index else "C"
    tail = genome[index + (edit == "replace") :]
    return (*genome[:index], _sample_gene(gene_type, problem, rng), *tail)


def _sample_pyramid_genome(problem: Problem, rng: Random) -> Genome:
    """Sample layers that downsample the map to a few pixels, and widen as it shrinks.

    Independently sampled fields would nearly always give a bottleneck or a one-pixel map.
    """
    side = min(problem.shape[1:])
    halving_count = max(0, round(math.log2(side / rng.uniform(3, 5.5))))
    depth = max(2, halving_count) + rng.randint(0, 3)
    # A layer costs most at full resolution, so the first halving comes early.
    first = int(rng.random() < 0.2)
    later = rng.sample(range(first + 1, depth + 1), max(0, halving_count - 1))
    halving_layers = [first, *later][:halving_count]
    width, growth, separable = 16.0, rng.uniform(1.5, 2.3), rng.choice((0, 0, 0.5, 1))
    depthwise_type = "I" if rng.random() < RARE_GENE_PROBABILITY else "S"
    genes: list[Gene] = []
    for layer in range(depth):
        pooled = layer in halving_layers and rng.random() < 0.25
        stride = 2 if layer in halving_layers and not pooled else 1
        width *= growth if layer in halving_layers else 1
        kernel = rng.choice((3, 3, 3, 5) if layer else (3, 3, 5, 5, 7))
        gene_type = depthwise_type if layer and rng.random() < separable else "C"
        if layer and layer not in halving_layers and rng.random() < 0.2:
            genes.append(Gene("R", (3,)))
        else:
            gene = Gene(gene_type, (kernel, stride, 0))
            genes.append(problem.set_gene_width(gene, width * rng.uniform(0.8, 1.25)))
        genes += [Gene("P", (2, 2))] * pooled
    genes += [Gene("E")] * (rng.random() < RARE_GENE_PROBABILITY)
    genes += [Gene("P", (2, 2))] * (depth in halving_layers)
    if rng.random() < 0.15:
        genes.append(Gene(rng.choice("GM")))
    return (*genes, *_sample_dense_genes(width, problem, rng))


def _sample_head_genome(problem: Problem, rng: Random) -> Genome:
    """Sample a few layers and a global pooling, to follow a stem that has downsampled."""
    genes, width = [], 40.0
    for layer in range(rng.choice((1, 1, 1, 2, 2, 3))):
        gene_type = rng.choice("CCS") if layer else "C"
        kernel = rng.choice((3, 3, 5) if layer else (1, 1, 1, 3))
        gene = Gene(gene_type, (kernel, rng.choice((1, 1, 2)) if layer else 1, 0))
        genes.append(problem.set_gene_width(gene, width := width * rng.uniform(0.8, 1.6)))
    return (*genes, Gene(rng.choice("AAAM")), *_sample_dense_genes(width, problem, rng))


def _sample_dense_genes(width: float, problem: Problem, rng: Random) -> Iterator[Gene]:
    if rng.random() < 0.7:
        yield problem.set_gene_width(Gene("F", (0,)), width * rng.uniform(1, 3))
    if rng.random() < 0.15:
        yield _sample_gene("D", problem, rng)


def _edit_stem_genome(genome: Genome, index: int, problem: Problem, rng: Random) -> Genome:
    """Change the depth or the input size of the B gene, or else edit a later gene."""
    stem_gene, head = genome[0], genome[1:]
    others = [gene for gene in problem.stems if gene != stem_gene]
    if not others or rng.random() >= STEM_MUTATION_PROBABILITY:
        return stem_gene, *_edit_extended_genome(head, rng.randrange(len(head)), problem, rng)
    neighbors = [
        gene
        for gene in others
        if gene.values[0] == stem_gene.values[0] or gene.values[1:] == stem_gene.values[1:]
    ]
    return rng.choice(neighbors or others), *head


def _edit_extended_genome(genome: Genome, index: int, problem: Problem, rng: Random) -> Genome:
    """Make a small edit at `index`. A new gene takes its width from the preceding layer."""
    gene, head, tail = genome[index], genome[:index], genome[index + 1 :]
    edit = rng.choice(("perturb", "perturb", "convert", "insert", "insert", "delete"))
    if edit == "delete":
        return head + tail
    if edit == "perturb" and gene.values:
        field_index = rng.randrange(len(gene.values))
        allowed = problem.space.choices[gene.kind][field_index]
        max_step = 4 if len(allowed) > 5 else 1
        value_index = allowed.index(gene.values[field_index])
        nearby = allowed[max(0, value_index - max_step) : value_index + 1 + max_step]
        values = list(gene.values)
        values[field_index] = rng.choice([x for x in nearby if x != values[field_index]])
        return (*head, Gene(gene.kind, tuple(values)), *tail)
    if edit == "convert" and gene.kind in ("C", "S", "I"):
        gene_type = "S" if gene.kind == "C" else "C"
        gene_type = "I" if rng.random() < RARE_GENE_PROBABILITY else gene_type
        return (*head, Gene(gene_type, gene.values), *tail)
    if edit == "convert" and gene.kind in GLOBAL:
        return (*head, Gene(rng.choice(GLOBAL)), *tail)
    width = _get_last_width((*head, gene))
    options = [Gene("C", (rng.choice((1, 3, 3)), 1, width)), Gene("S", (3, 1, width))]
    options = [*options, Gene("R", (3,)), Gene("P", (2, 2))] if gene.kind in SPATIAL else []
    if options and rng.random() < 2 * RARE_GENE_PROBABILITY:
        options = [Gene("I", (3, 1, width)), Gene("E")]
    elif not tail or tail[0].kind not in SPATIAL:
        linear = problem.set_gene_width(Gene("F", (0,)), width * rng.uniform(1, 2))
        options += [Gene(rng.choice(GLOBAL)), linear, _sample_gene("D", problem, rng)]
    return (*head, gene, rng.choice(options), *tail)
