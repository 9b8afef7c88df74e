from collections import Counter
from itertools import pairwise
from random import Random

import pytest

from evolens.evolution.costs import Problem
from evolens.evolution.genome import (
    CLASSIC,
    EXTENDED,
    GenomeError,
    Shape,
    check_genes,
    flatten_genome,
    parse_genome,
)
from evolens.evolution.operators import cross_genomes, mutate_genome, sample_genome
from evolens.evolution.selection import compute_roulette_weights

MNIST = Shape(1, 28, 28)
# No sample is rejected for its map size, so the operators' rates are unbiased.
LARGE_INPUT_PROBLEM = Problem(Shape(1, 4096, 4096), 10, CLASSIC, "keep", batch_norm=False)
WINNER = ["C", 7, 1, 192, "C", 3, 2, 128, "P", 2, 2, "C", 3, 2, 256]


def test_classic_winner_has_its_published_size():
    costs = Problem(MNIST, 10, CLASSIC, "keep", batch_norm=False).compute_costs(
        parse_genome(WINNER)
    )
    assert costs.parameters == 958_730
    assert round(costs.macs / 1e6) == 219


@pytest.mark.parametrize(
    "notation",
    [
        str(WINNER),
        "[C,7,1,192,C,3,2,128,P,2,2,C,3,2,256]",
        "c7,1,192 C3,2,128 P2,2 C3,2,256",
        str(WINNER).replace("'C'", "‘C’").replace(",", "，"),
    ],
)
def test_every_notation_gives_the_same_genome(notation):
    assert flatten_genome(parse_genome(notation)) == WINNER


@pytest.mark.parametrize(
    ("genome", "message"),
    [
        ("[]", "empty"),
        ("P2,2 C3,1,32", r"gene 1 \(P2,2\): the first gene must be a C"),
        ("C4,1,32", r"gene 1 \(C4,1,32\): the kernel must be one of"),
        ("C3,1,32 P2", r"gene 2 \(P2\): P takes kernel, stride"),
        ("C3,1,32 F32 C3,1,32", r"gene 3 .*must come before any F"),
        ("C3,1,32 F32 F32 F32", r"gene 4 .*at most 2 F"),
        ("C3,1,32 X3", r"gene 2 \(X\)"),
        ("B3,64,64 C1,1,32 A", r"gene 1 \(B3,64,64\): .*--ckpt_path"),
        ("C3,1,32 A E", r"gene 3 .*must come before any A"),
        ("C3,1,-32", "gene 1 .*-32 is not a field"),
        ("C3,1.5,32", "gene 1 .*1.5 is not a field"),
        ("C3,3,32 C3,3,32 P2,2 P3,1", r"gene 4 \(P3,1\): its 2 x 2 feature map"),
    ],
)
def test_an_invalid_genome_names_its_gene_and_rule(genome, message):
    with pytest.raises(GenomeError, match=message):
        check_genes(parse_genome(genome))
        Problem(MNIST, 10).compute_costs(parse_genome(genome))


@pytest.mark.parametrize("shape", [MNIST, Shape(3, 1, 1), Shape(1, 5, 300), Shape(3, 512, 512)])
@pytest.mark.parametrize(("space", "padding"), [(CLASSIC, "keep"), (EXTENDED, "half")])
def test_operators_terminate_with_valid_genomes_and_keep_parents_unchanged(shape, space, padding):
    problem, rng = Problem(shape, 10, space, padding), Random(0)
    population = [sample_genome(problem, rng) for _ in range(30)]
    for _ in range(300):
        parents = rng.sample(population, 2)
        before = [flatten_genome(genome) for genome in parents]
        children = [
            mutate_genome(genome, 1, problem, rng)
            for genome in cross_genomes(*parents, 1, problem, rng)
        ]
        assert [flatten_genome(genome) for genome in parents] == before
        population += children
    for genome in population:
        assert Problem(shape, 10, EXTENDED, padding).is_valid(genome) and problem.is_valid(genome)
        gene_types = "".join(gene.kind for gene in genome)
        assert gene_types[0] == "C" and gene_types.count("F") <= 2
        assert space is EXTENDED or (
            len(gene_types.rstrip("F")) <= 6 and "F" not in gene_types.rstrip("F")
        )


def compute_frequencies(values):
    counts = Counter(values)
    return {key: count / counts.total() for key, count in counts.items()}


@pytest.mark.parametrize("gene_type", ["I", "E"])
def test_slow_genes_are_rare_in_random_genomes_and_reachable_by_mutation(gene_type):
    problem, rng, parent = Problem(MNIST, 10), Random(0), parse_genome("C3,2,16 C3,2,32 F32")
    for create in (sample_genome, lambda *args: mutate_genome(parent, 1, *args)):
        genomes = [flatten_genome(create(problem, rng)) for _ in range(600)]
        assert 0 < sum(gene_type in genome for genome in genomes) < 60


def test_random_genomes_follow_the_classic_rates():
    rng = Random(1)
    gene_types = [
        "".join(gene.kind for gene in sample_genome(LARGE_INPUT_PROBLEM, rng)) for _ in range(4000)
    ]
    spatial = [types.rstrip("F") for types in gene_types]
    assert compute_frequencies(map(len, spatial)) == pytest.approx(
        dict.fromkeys(range(1, 7), 1 / 6), abs=0.02
    )
    linear = compute_frequencies(types.count("F") for types in gene_types)
    assert linear == pytest.approx(dict.fromkeys(range(3), 1 / 3), abs=0.02)
    for gene_type in "CP":
        after = compute_frequencies(
            b for types in spatial for a, b in pairwise(types) if a == gene_type
        )
        assert after[gene_type] == pytest.approx(0.2, abs=0.02)


def test_crossover_swaps_a_prefix_of_each_gene_type_at_its_rate():
    first, second = (
        parse_genome("C3,1,32 P2,1 C3,1,64 C3,1,128 F32"),
        parse_genome("C5,1,32 C5,1,64 P3,1 F64"),
    )
    rng, swapped = Random(2), []
    for _ in range(4000):
        left, right = cross_genomes(first, second, 0.8, LARGE_INPUT_PROBLEM, rng)
        assert [gene.kind for gene in left + right] == [gene.kind for gene in first + second]
        assert Counter(left + right) == Counter(first + second)
        swapped.append(tuple(new != old for new, old in zip(left, first, strict=True)))
    convolutions = compute_frequencies((mask[0], mask[2], mask[3]) for mask in swapped)
    third = 0.8 / 3
    expected = {(0, 0, 0): 0.2 + third, (1, 0, 0): third, (1, 1, 0): third}
    assert convolutions == pytest.approx(expected, abs=0.02)
    assert compute_frequencies((mask[1], mask[4]) for mask in swapped)[1, 1] == pytest.approx(
        0.4**2, abs=0.02
    )


def test_mutation_follows_the_classic_rates():
    parent, rng = parse_genome("C3,1,32 C5,1,64 C7,1,128 F32"), Random(3)
    is_mutated = [
        mutate_genome(parent, 0.1, LARGE_INPUT_PROBLEM, rng) != parent for _ in range(8000)
    ]
    # One edit in 12 would delete the first gene and is retried; a few redraw the same gene.
    assert sum(is_mutated) / len(is_mutated) == pytest.approx(0.09, abs=0.01)
    children = [mutate_genome(parent, 1, LARGE_INPUT_PROBLEM, rng) for _ in range(6000)]
    length_changes = compute_frequencies(len(child) - len(parent) for child in children)
    assert length_changes == pytest.approx({-1: 3 / 11, 0: 4 / 11, 1: 4 / 11}, abs=0.02)
    pooled = compute_frequencies(any(gene.kind == "P" for gene in child) for child in children)
    assert pooled[True] == pytest.approx(4 / 11 / 2, abs=0.02)


def test_roulette_weights():
    assert compute_roulette_weights([0.99, 0.985, 0.98]) == pytest.approx([10**0.1, 10**0.05, 0])
    assert compute_roulette_weights([0.99, 0.9, 0.5]) == [0.99, 0.9, 0.5]
    assert compute_roulette_weights([0, 0]) == [1, 1]
