"""Genomes, their notation, and the rules that make one valid."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from evolens.core.errors import UsageError

Padding = Literal["half", "keep"]  # by kernel // 2, or so that no stride shrinks the map

FIELDS = {
    "B": ("stages", "height", "width"),  # frozen pretrained stages and their input size
    "C": ("kernel", "stride", "channels"),  # convolution
    "S": ("kernel", "stride", "channels"),  # depthwise-separable convolution
    "R": ("kernel",),  # convolution added to its own input
    "I": ("kernel", "stride", "channels"),  # inverted residual block
    "E": (),  # squeeze-and-excitation
    "P": ("kernel", "stride"),  # max pooling
    "G": (),  # global average pooling
    "M": (),  # global max pooling
    "A": (),  # global mean, standard deviation and maximum, concatenated
    "F": ("width",),  # linear layer
    "D": ("percent",),  # dropout
}
CONVOLUTIONS = ("C", "S", "R", "I")
SPATIAL = (*CONVOLUTIONS, "E", "P")
GLOBAL = ("G", "M", "A")
GENES_WITH_WIDTH = ("C", "S", "I", "F")  # genes whose last field is their width
EXPANSION_FACTOR = 3  # an inverted residual block's hidden channels per input channel


class GenomeError(UsageError):
    """A genome breaks a rule."""


class Gene(NamedTuple):
    """One layer: its type, and its fields in the order of FIELDS."""

    kind: str
    values: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.kind + ",".join(map(str, self.values))


Genome = tuple[Gene, ...]


class Shape(NamedTuple):
    """A feature map. After a linear layer it is 1 x 1."""

    channels: int
    height: int
    width: int

    @property
    def size(self) -> int:
        return self.channels * self.height * self.width


@dataclass(frozen=True)
class Space:
    """The genes that a genome may have."""

    choices: Mapping[str, tuple[tuple[int, ...], ...]]  # by gene type, each field's values
    max_spatial: int


_CLASSIC_WIDTHS = (32, 64, 128, 192, 256)
_WIDTHS = (4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 128, 160, 192, 256)
CLASSIC = Space(
    {
        "C": ((3, 5, 7), (1, 2, 3), _CLASSIC_WIDTHS),
        "P": ((2, 3, 4), (1, 2)),
        "F": (_CLASSIC_WIDTHS,),
    },
    max_spatial=6,
)
EXTENDED = Space(
    {
        "C": ((1, 3, 5, 7), (1, 2, 3), _WIDTHS),
        "S": ((3, 5, 7), (1, 2, 3), _WIDTHS),
        "R": ((3, 5),),
        "I": ((3, 5), (1, 2, 3), _WIDTHS),
        "E": (),
        "P": ((2, 3, 4), (1, 2)),
        "G": (),
        "M": (),
        "A": (),
        "F": (_WIDTHS,),
        "D": ((10, 20, 30, 40, 50),),
    },
    max_spatial=20,
)
_MAX_GENE_COUNTS = {"F": 2, "D": 1}


def parse_genome(notation: str | Sequence[str | int]) -> Genome:
    """Parse `['C', 3, 1, 32, 'P', 2, 2]`, as a list or as text, or `C3,1,32 P2,2`."""
    text = notation if isinstance(notation, str) else " ".join(map(str, notation))
    genes: list[Gene] = []
    for token in re.findall(r"[A-Za-z]+|[^A-Za-z\s,，\[\]()'\"‘’“”]+", text):
        if token.upper() in FIELDS:
            genes.append(Gene(token.upper()))
        elif not genes or token.isalpha():
            raise GenomeError(
                f"gene {len(genes) + 1} ({token}): a gene starts with one of {', '.join(FIELDS)}"
            )
        elif re.fullmatch(r"[0-9]{1,9}", token) and len(genes[-1].values) < 9:
            genes[-1] = Gene(genes[-1].kind, (*genes[-1].values, int(token)))
        else:
            raise GenomeError(
                f"gene {len(genes)} ({genes[-1]}): {token} is not a field (an integer >= 0)"
            )
    return tuple(genes)


def format_genome(genome: Genome) -> str:
    """Return the short notation, such as `C3,1,32 P2,2`."""
    return " ".join(map(str, genome))


def flatten_genome(genome: Genome) -> list[str | int]:
    """Return the flat notation, such as `['C', 3, 1, 32, 'P', 2, 2]`."""
    return [item for gene in genome for item in (gene.kind, *gene.values)]  # type: ignore[misc]


def check_genes(genome: Genome, space: Space = EXTENDED) -> None:
    """Raise GenomeError at the first gene that breaks a rule which holds for any input size."""
    if not genome:
        raise GenomeError("the genome is empty: it needs at least one C gene")
    for index, gene in enumerate(genome):
        if violation := _find_violation(gene, [earlier.kind for earlier in genome[:index]], space):
            raise GenomeError(f"gene {index + 1} ({gene}): {violation}")


def _find_violation(gene: Gene, earlier_types: list[str], space: Space) -> str | None:
    gene_type, names = gene.kind, FIELDS[gene.kind]
    if gene_type == "B":
        return "only a search builds pretrained stages; train its checkpoint with --ckpt_path"
    if gene_type not in space.choices:
        return f"this space has only {', '.join(space.choices)} genes"
    if len(gene.values) != len(names):
        return f"{gene_type} takes {', '.join(names) or 'no fields'}"
    for name, value, allowed in zip(names, gene.values, space.choices[gene_type], strict=True):
        if value not in allowed:
            return f"the {name} must be one of {', '.join(map(str, allowed))}"
    if not earlier_types and gene_type != "C":
        return "the first gene must be a C"
    if gene_type in (*SPATIAL, *GLOBAL) and earlier_types and earlier_types[-1] not in SPATIAL:
        return f"{gene_type} must come before any {earlier_types[-1]}"
    if gene_type in SPATIAL and len(earlier_types) >= space.max_spatial:
        return f"at most {space.max_spatial} convolution and pooling genes are allowed"
    if earlier_types.count(gene_type) >= (max_count := _MAX_GENE_COUNTS.get(gene_type, math.inf)):
        return f"at most {max_count} {gene_type} allowed; the output layer is implied"
    return None


def compute_padding(size: int, kernel: int, stride: int, padding: Padding) -> int:
    """Return a convolution's padding along an axis of length `size`."""
    return kernel // 2 if padding == "half" else max(0, ((size - 1) * stride + kernel - size) // 2)


def count_squeezed_channels(channels: int) -> int:
    """Return the hidden width of squeeze-and-excitation on `channels`."""
    return max(4, channels // 4)


def trace_shapes(
    genome: Genome, shape: Shape, padding: Padding
) -> Iterator[tuple[Gene, Shape, Shape]]:
    """Yield (gene, input shape, output shape); raise GenomeError if a map becomes empty."""
    for index, gene in enumerate(genome):
        input_shape, sides = shape, shape[1:]
        match gene:
            case ("C" | "S" | "I", (kernel, stride, channels)):
                padded = (
                    side + 2 * compute_padding(side, kernel, stride, padding) for side in sides
                )
                shape = Shape(channels, *((side - kernel) // stride + 1 for side in padded))
            case ("P", (kernel, stride)):
                shape = Shape(shape.channels, *((side - kernel) // stride + 1 for side in sides))
            case ("G" | "M", _):
                shape = Shape(shape.channels, 1, 1)
            case ("A", _):
                shape = Shape(3 * shape.channels, 1, 1)
            case ("F", (width,)):
                shape = Shape(width, 1, 1)
        if min(shape) < 1:
            raise GenomeError(
                f"gene {index + 1} ({gene}): its {input_shape.height} x {input_shape.width} "
                "feature map is smaller than its kernel"
            )
        yield gene, input_shape, shape
