"""A genome's costs for a given input, computed without building its network."""

from bisect import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from evolens.evolution.genome import (
    EXPANSION_FACTOR,
    EXTENDED,
    GENES_WITH_WIDTH,
    Gene,
    Genome,
    GenomeError,
    Padding,
    Shape,
    Space,
    check_genes,
    count_squeezed_channels,
    trace_shapes,
)

# CPU training cost, in multiply-adds, of: normalising, activating and storing one activation; one
# multiply-add of a depthwise filter; and Muon, per weight times its matrix's shorter side.
_WORK_PER_ACTIVATION, _WORK_PER_DEPTHWISE_MAC, _WORK_PER_MUON_MAC = 100, 25, 0.1


class Costs(NamedTuple):
    """A network's costs for one image."""

    parameters: int
    macs: int
    work: int  # about proportional to training time


@dataclass(frozen=True)
class Problem:
    """Everything besides the genome that determines the network."""

    shape: Shape
    classes: int
    space: Space = EXTENDED
    padding: Padding = "half"
    batch_norm: bool = True
    stem: Costs | None = None  # of frozen stages before the genome, whose output `shape` is
    # If not empty, every genome starts with one of these B genes, whose problem its layers solve.
    stems: Mapping[Gene, Problem] = field(default_factory=dict)

    def split_stem(self, genome: Genome) -> tuple[Problem, Genome]:
        """Return the problem that `genome`'s B gene selects, if any, and the remaining genes."""
        return (self.stems[genome[0]], genome[1:]) if self.stems else (self, genome)

    def is_valid(self, genome: Genome) -> bool:
        """Return whether `genome` satisfies the gene rules and fits the input shape."""
        if self.stems:
            return genome[0] in self.stems and self.stems[genome[0]].is_valid(genome[1:])
        try:
            check_genes(genome, self.space)
            self.compute_costs(genome)
        except GenomeError:
            return False
        return True

    def compute_costs(self, genome: Genome) -> Costs:
        """Compute the costs of `genome`, including its implied output layer and the stem."""
        if self.stems:
            return self.stems[genome[0]].compute_costs(genome[1:])
        parameters, macs, activation_count, extra_work, output_shape = 0, 0, 0, 0.0, self.shape
        for gene, input_shape, output_shape in trace_shapes(genome, self.shape, self.padding):
            if gene.kind in ("P", "E", "A"):
                activation_count += input_shape.size // (2 if gene.kind == "P" else 1)
            is_normalized = self.batch_norm and gene.kind != "E"
            for layer in _list_layers(gene, input_shape, output_shape):
                weights, outputs = layer.weight_count, layer.output_channels
                parameters += weights + outputs * (2 if is_normalized else 1)
                macs += weights * layer.pixel_count
                activation_count += outputs * layer.pixel_count
                extra_work += _WORK_PER_MUON_MAC * weights * min(outputs, weights // outputs)
                if layer.is_depthwise:
                    activation_count += outputs * input_shape.height * input_shape.width
                    extra_work += _WORK_PER_DEPTHWISE_MAC * weights * layer.pixel_count
        macs += output_shape.size * self.classes
        parameters += (output_shape.size + 1) * self.classes
        work = macs + _WORK_PER_ACTIVATION * activation_count + int(extra_work)
        stem = self.stem or Costs(0, 0, 0)
        return Costs(stem.parameters + parameters, stem.macs + macs, work)

    def get_cost_field(self, cost: str) -> str:
        """Return the field of `Costs` that estimates the objective `cost` before training."""
        if self.stems:  # the stem dominates every cost
            return cost if cost in Costs._fields else "macs"
        return cost if cost in Costs._fields and not self.stem else "work"

    def scale_genome(self, genome: Genome, is_within_limit: Callable[[Costs], bool]) -> Genome:
        """Scale all widths by the largest factor whose costs satisfy `is_within_limit`.

        If no factor does, the result has the minimum widths.
        """
        low, high = -6.0, 6.0
        for _ in range(8):
            middle = (low + high) / 2
            if is_within_limit(self.compute_costs(self._scale_widths(genome, 2**middle))):
                low = middle
            else:
                high = middle
        genome = self._scale_widths(genome, 2**low)
        # Widths are discrete, so individual layers may still fit one step wider.
        for index, gene in enumerate(genome):
            if gene.kind in GENES_WITH_WIDTH:
                wider_gene = self.set_gene_width(gene, 1.2 * gene.values[-1] + 0.5)
                wider = (*genome[:index], wider_gene, *genome[index + 1 :])
                genome = wider if is_within_limit(self.compute_costs(wider)) else genome
        return genome

    def _scale_widths(self, genome: Genome, factor: float) -> Genome:
        return tuple(
            self.set_gene_width(gene, gene.values[-1] * factor)
            if gene.kind in GENES_WITH_WIDTH
            else gene
            for gene in genome
        )

    def set_gene_width(self, gene: Gene, width: float) -> Gene:
        """Return `gene` with the allowed width that is nearest to `width`."""
        allowed = self.space.choices[gene.kind][-1]
        upper_index = min(max(1, bisect(allowed, width)), len(allowed) - 1)
        lower, upper = allowed[upper_index - 1 : upper_index + 1]
        return Gene(gene.kind, (*gene.values[:-1], lower if width**2 <= lower * upper else upper))


class _Layer(NamedTuple):
    weight_count: int
    output_channels: int
    pixel_count: int  # of its output
    is_depthwise: bool = False


def _list_layers(gene: Gene, input_shape: Shape, output_shape: Shape) -> list[_Layer]:
    """Return the layers of `gene` that have weights."""
    inputs, outputs = input_shape.channels, output_shape.channels
    pixel_count = output_shape.height * output_shape.width

    def list_separable_layers(channels: int) -> list[_Layer]:
        return [
            _Layer(gene.values[0] ** 2 * channels, channels, pixel_count, is_depthwise=True),
            _Layer(channels * outputs, outputs, pixel_count),
        ]

    match gene.kind:
        case "C" | "R":
            return [_Layer(gene.values[0] ** 2 * inputs * outputs, outputs, pixel_count)]
        case "S":
            return list_separable_layers(inputs)
        case "I":
            hidden = EXPANSION_FACTOR * inputs
            expansion = _Layer(inputs * hidden, hidden, input_shape.height * input_shape.width)
            return [expansion, *list_separable_layers(hidden)]
        case "E":
            hidden = count_squeezed_channels(inputs)
            return [_Layer(inputs * hidden, hidden, 1), _Layer(hidden * inputs, inputs, 1)]
        case "F":
            return [_Layer(input_shape.size * outputs, outputs, 1)]
    return []
