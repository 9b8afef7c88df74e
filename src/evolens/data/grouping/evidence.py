"""The grouping stage: all evidence that two images show the same part, by strength."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from evolens.data.copies import compute_copy_keys
from evolens.data.findings import Finding, create_findings
from evolens.data.grouping.links import Pair, link_copy_names, link_equal_keys, link_explicit_groups
from evolens.data.grouping.match_graph import MatchGraph
from evolens.data.scanning import ScannedImages
from evolens.data.settings import DataSettings


@dataclass(frozen=True)
class Evidence:
    """Links between rows, as pairs of row indices.

    Args:
        certain: Explicit groups and copies. They are never cut.
        probable: Thumbnail matches, best first.
        verify: Takes source rows and candidate rows. Returns the probable links, confirmed at a
            higher resolution, that connect candidates to a source.
        findings: What the user should know about the links.
    """

    certain: list[Pair]
    probable: list[Pair] = field(default_factory=list)
    verify: Callable[[Collection[int], Collection[int]], list[Pair]] = lambda *_: []
    findings: list[Finding] = field(default_factory=list)


def collect_evidence(images: ScannedImages, settings: DataSettings) -> Evidence:
    """Link `images` as far as `settings.grouping` allows. Their cache must still be open."""
    rows = images.manifest.rows
    if images.cache is None:  # arrays have no names, and their groups are compared verbatim
        certain = link_equal_keys(row.group for row in rows)
        if settings.grouping != "off":
            certain += link_equal_keys(metadata.digest for metadata in images.metadata)
        return Evidence(certain)
    certain = link_explicit_groups(rows, settings.group_by)
    if settings.grouping == "off":
        return Evidence(certain)
    files = [images.manifest.resolve_path(row) for row in rows]
    certain += link_copy_names(rows)
    certain += link_equal_keys(compute_copy_keys(files, images.metadata, images.cache.bit_depth))
    if settings.grouping == "copies":
        return Evidence(certain)
    graph = MatchGraph(files, images.metadata, [row.label for row in rows], images.cache)
    findings = create_findings(
        "alike",
        sorted(graph.dominant_components),
        "Classes whose images are too alike to tell their parts apart",
        "Only their closest matches are grouped; if there are repeat shots, give --data.group_by",
    )
    return Evidence(certain, graph.links, graph.verify_links, findings)
