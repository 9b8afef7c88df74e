from collections import Counter

import numpy as np
import pytest

from evolens.data.splitting.stratified import split_groups

FRACTIONS = {"train": 0.64, "val": 0.16, "test": 0.2}


@pytest.mark.parametrize("seed", range(10))
def test_rare_classes_in_mixed_groups_reach_every_split(seed):
    rng = np.random.default_rng(seed)
    rows = []
    for label, count in {"free": 90, "hole": 18, "crack": 9, "fray": 5, "rare": 3}.items():
        for group in rng.choice(100, count, replace=False).tolist():
            rows += [(label, group)] * 6 * int(rng.integers(1, 3))
    labels, groups = zip(*rows, strict=True)
    splits = split_groups(labels, groups, {}, FRACTIONS, seed)
    cells, totals = Counter((label, splits[group]) for label, group in rows), Counter(labels)
    assert len(cells) == 15
    for label, tolerance in ("free", 0.03), ("hole", 0.06), ("fray", 0.17):
        for split, fraction in FRACTIONS.items():
            assert cells[label, split] / totals[label] == pytest.approx(fraction, abs=tolerance)


def test_training_comes_first_for_tiny_classes():
    labels = ["one", "two", "two"]
    splits = split_groups(labels, range(3), {}, FRACTIONS, 0)
    assert splits[0] == "train"
    assert {splits[1], splits[2]} == {"train", "val"}


def test_pinned_groups_count_towards_the_fractions():
    splits = split_groups(["a"] * 100, range(100), dict.fromkeys(range(20), "test"), FRACTIONS, 0)
    assert Counter(splits.values()) == {"train": 64, "val": 16, "test": 20}
    assert all(splits[group] == "test" for group in range(20))
