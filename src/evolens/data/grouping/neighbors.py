"""Approximate nearest neighbors in O(n log n), with a forest of random projection trees."""

from collections.abc import Iterator

import numpy as np

from evolens.core.decision import Floats, Ints

_LEAF_SIZE = 2048  # a leaf is searched exhaustively, and so is a set of up to two leaves
_TREE_COUNT = 8


def find_nearest_neighbors(points: Floats, count: int) -> Ints:
    """Return for each unit vector the `count` others with the largest dot product, best first."""
    count = min(count, len(points) - 1)
    neighbors = np.zeros((len(points), count), np.int64)
    scores = np.full(neighbors.shape, -np.inf, np.float32)
    rng = np.random.default_rng(0)
    for _ in range(_TREE_COUNT if len(points) > 2 * _LEAF_SIZE else 1):
        for leaf in _split_into_leaves(points, np.arange(len(points)), rng):
            products = points[leaf] @ points[leaf].T
            np.fill_diagonal(products, -np.inf)
            top = np.argpartition(products, -count)[:, -count:]
            found, values = leaf[top], np.take_along_axis(products, top, 1)
            known = (found[:, :, None] == neighbors[leaf, None]) & np.isfinite(scores[leaf, None])
            values[known.any(2)] = -np.inf
            found, values = np.hstack([neighbors[leaf], found]), np.hstack([scores[leaf], values])
            order = np.argsort(-values, kind="stable")[:, :count]
            neighbors[leaf] = np.take_along_axis(found, order, 1)
            scores[leaf] = np.take_along_axis(values, order, 1)
    return neighbors


def _split_into_leaves(points: Floats, members: Ints, rng: np.random.Generator) -> Iterator[Ints]:
    """Halve `members` along random directions until each part fits into a leaf."""
    if len(members) <= _LEAF_SIZE or len(points) <= 2 * _LEAF_SIZE:
        yield members
        return
    first, second = points[rng.choice(members, 2, replace=False)]
    ordered = members[np.argsort(points[members] @ (first - second), kind="stable")]
    for half in np.array_split(ordered, 2):
        yield from _split_into_leaves(points, half, rng)
