"""Links that need no image comparison: explicit groups, and the file names of copies."""

import re
from collections.abc import Hashable, Iterable, Sequence

# Its public name is in scipy.cluster, whose import would add a third to a small audit.
from scipy._lib._disjoint_set import DisjointSet

from evolens.core.errors import UsageError
from evolens.data.class_names import get_class_key
from evolens.data.manifest import Row

type Pair = tuple[int, int]

# The suffixes that augmentation tools and file managers add to the name of a copy.
_COPY_SUFFIX = re.compile(
    r"[-_ .](aug(mented)?|[hv]?flip(ped)?|mirror(ed)?|rot(ated?)?|copy|副本)(?![a-z])",
    re.IGNORECASE,
)
_ROBOFLOW_SUFFIX = re.compile(r"\.rf\.[0-9a-f]{32}$")


def link_equal_keys(keys: Iterable[Hashable]) -> list[Pair]:
    """Return index pairs that connect the items of each key. An empty key links nothing."""
    first_indices: dict[Hashable, int] = {}
    pairs = ((first_indices.setdefault(key, index), index) for index, key in enumerate(keys) if key)
    return [(first, second) for first, second in pairs if first != second]


def number_keys(keys: Iterable[Hashable]) -> list[int]:
    """Replace each key by a number, counting from 0 in order of first occurrence."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def label_components(count: int, pairs: Iterable[Pair]) -> list[int]:
    """Return the connected component of each of `count` items, numbered by first member."""
    components = DisjointSet()
    for first, second in pairs:
        components.add(first)
        components.add(second)
        components.merge(first, second)
    return number_keys(components[item] if item in components else item for item in range(count))


def flag_connected(count: int, pairs: Iterable[Pair], sources: Iterable[int]) -> list[bool]:
    """Return for each of `count` items whether `pairs` connect it to one of `sources`."""
    components = label_components(count, pairs)
    reached = {components[index] for index in sources}
    return [component in reached for component in components]


def link_explicit_groups(rows: Sequence[Row], group_by: str | None) -> list[Pair]:
    """Link rows with the same `group`, or with the same match of the pattern `group_by`."""
    # Groups are typed by hand, so they are normalized like labels.
    pairs = link_equal_keys(get_class_key(row.group).removesuffix(".0") for row in rows)
    if group_by:
        matches = [re.search(group_by, row.source or row.path) for row in rows]
        if rows and not any(matches):
            raise UsageError(f"group_by {group_by!r} matches no path, such as {rows[0].path}")
        pairs += link_equal_keys(match and (match.groups() or match[0]) for match in matches)
    return pairs


def link_copy_names(rows: Sequence[Row]) -> list[Pair]:
    """Link each file that is named as a copy, such as `a_flip.png`, to its original."""
    stems = [_ROBOFLOW_SUFFIX.sub("", row.path.rpartition(".")[0]) for row in rows]
    known_stems = set(stems)
    return link_equal_keys(_find_original_stem(stem, known_stems) for stem in stems)


def _find_original_stem(stem: str, known_stems: set[str]) -> str:
    """The original must exist in `known_stems`, since a suffix like "_Aug_15" may be a date."""
    if not _COPY_SUFFIX.search(stem):  # the usual case, at a third of the cost
        return stem
    prefixes = (stem[: suffix.start()].rstrip("-_ ") for suffix in _COPY_SUFFIX.finditer(stem))
    return next((prefix for prefix in prefixes if prefix in known_stems), stem)
