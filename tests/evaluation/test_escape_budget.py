from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

from evolens.core.decision import Predictions, compute_normal_odds
from evolens.core.errors import EvolensError, UsageError
from evolens.evaluation.escape_budget import apply_budget, check_budget


@pytest.mark.parametrize(("budget", "shots"), [(0.02, 1), (0.1, 1), (0.1, 8), (0.2, 8)])
def test_the_budget_holds_on_unseen_groups_and_is_mostly_used(
    make_card, sample_outputs, budget, shots
):
    card = make_card()
    unseen, labels, _ = sample_outputs(100_000, seed=999, separation=1.5, shots=shots)
    odds = compute_normal_odds(card.rule.calibrate(unseen.logits[labels != 0]), 0)
    escapes = []
    for seed in range(400):
        rule = apply_budget(card, *sample_outputs(200, seed, separation=1.5, shots=shots), budget)
        escapes.append((odds > rule.pass_above).mean())
    assert 0.65 * budget < np.mean(escapes) <= budget


def test_the_budget_holds_by_frames_where_large_groups_are_harder(make_card):
    def sample_groups(count, rng):
        sizes = rng.choice([1, 10], size=count, p=[0.8, 0.2])
        groups = np.repeat(np.arange(count), sizes)
        odds = (rng.normal(size=count) + 5 + 2 * (sizes > 1))[groups]
        return Predictions(np.c_[odds, 0 * odds], odds[:, None]), np.ones_like(groups), groups

    rng, card = np.random.default_rng(0), make_card(("ok", "bad"))
    thresholds = np.array(
        [apply_budget(card, *sample_groups(100, rng), 0.2).pass_above for _ in range(500)]
    )
    escapes = (0.8 * norm.sf(thresholds - 5) + 0.2 * 10 * norm.sf(thresholds - 7)) / 2.8
    assert 0.15 < escapes.mean() <= 0.2


def test_a_perfect_network_passes_no_fault_to_fill_the_budget(make_card, sample_outputs):
    predictions, labels, groups = sample_outputs(200, separation=12)
    rule = apply_budget(make_card(), predictions, labels, groups, 0.2)
    assert (rule.decide(predictions, 0).passed == (labels == 0)).all()


def test_a_loose_budget_lowers_overkill_and_can_be_removed(make_card, sample_outputs):
    card, (predictions, labels, groups) = make_card(), sample_outputs(900, separation=1.5)
    rules = [apply_budget(card, predictions, labels, groups, budget) for budget in (0.02, 0.4)]
    strict, loose, default = (
        rule.decide(predictions, 0).passed[labels == 0].mean() for rule in [*rules, card.rule]
    )
    assert strict < default < loose
    assert (
        apply_budget(replace(card, rule=rules[0]), predictions, labels, groups, None) == card.rule
    )


def test_too_few_faulty_groups_are_refused_with_the_number_needed(make_card):
    groups = np.arange(49).repeat(6)
    labels = np.ones_like(groups)
    check_budget(make_card(), labels, groups, 0.02)
    with pytest.raises(EvolensError, match=r"needs 49 faulty groups .* are 48.*escape 0\.0205 "):
        check_budget(make_card(), labels[6:], groups[6:], 0.02)
    check_budget(make_card(), labels[6:], groups[6:], 0.0205)


@pytest.mark.parametrize("budget", [0, 1, 2, -0.1, float("nan")])
def test_a_budget_is_a_fraction(make_card, sample_outputs, budget):
    with pytest.raises(UsageError, match="fraction"):
        apply_budget(make_card(), *sample_outputs(50), budget)


def test_a_budget_needs_a_normal_class(make_card, sample_outputs):
    with pytest.raises(UsageError, match=r"data\.normal"):
        apply_budget(make_card(normal=None), *sample_outputs(50), 0.2)
