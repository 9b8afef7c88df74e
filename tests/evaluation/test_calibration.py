from dataclasses import replace

import numpy as np
import pytest

from evolens.core.card import Card
from evolens.core.decision import Predictions, Rescue, apply_rescues
from evolens.core.errors import EvolensError
from evolens.evaluation.calibration import RuleSettings, fit_confidence, fit_rule
from evolens.evaluation.metrics import compute_metrics
from evolens.evaluation.rescue import fit_rescues
from evolens.evaluation.rule_text import describe_rule


@pytest.mark.parametrize("factor", [0.3, 6.0])
def test_the_true_temperature_is_found(make_card, sample_outputs, factor):
    predictions, labels, groups = sample_outputs(3000)
    rule = fit_confidence(make_card(), factor * 2 * predictions.logits, labels, groups)
    assert rule.temperature == pytest.approx(factor, rel=0.1)


@pytest.mark.parametrize("group_count", [1, 3, 30, 300])
def test_a_perfect_validation_gives_no_more_certainty_than_it_supports(
    make_card, sample_outputs, group_count
):
    _, labels, groups = sample_outputs(group_count)
    logits = 4 * np.eye(3)[labels]
    rule = fit_confidence(make_card(), logits, labels, groups)
    confidence = np.exp(rule.calibrate(logits))[np.arange(group_count), labels]
    assert 0.65 < confidence.mean() <= max((group_count + 1) / (group_count + 2), 0.965)
    assert not rule.rescues


def test_a_bias_is_kept_if_most_frames_are_normal(make_card, sample_outputs):
    card = make_card()
    val, labels, groups = sample_outputs(600, normal_share=0.85)
    fitted = replace(card, rule=fit_confidence(card, val.logits, labels, groups))
    unseen = sample_outputs(5000, seed=1, normal_share=0.85)
    before, after = compute_metrics(card, *unseen), compute_metrics(fitted, *unseen)
    assert after.top1 > before.top1 + 0.03
    assert after.macro_f1 > before.macro_f1
    assert after.calibration_error < 0.02 < before.calibration_error


def test_bias_and_rescues_are_seldom_kept_without_a_gain(make_card, sample_outputs):
    rules = []
    for seed in range(20):
        val, labels, groups = sample_outputs(100, seed, shots=4)
        rules.append(fit_confidence(make_card(), val.logits, labels, groups))
    assert sum(bool(rule.bias) for rule in rules) <= 3
    assert sum(bool(rule.rescues) for rule in rules) <= 5


def sample_low_margin_faults(seed):
    """One fault in two is called normal, though with less confidence than a good frame is."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(4, size=600, p=[0.7, 0.1, 0.1, 0.1])
    logits = 0.3 * rng.normal(size=(600, 4)) + 4 * np.eye(4)[labels]
    logits[:, 0] += 4.7 * (labels > 0) * (rng.random(600) < 0.5)
    return logits, labels, np.arange(600)


def test_rescues_are_fitted_for_every_class():
    def compute_softmax(logits):
        return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)

    logits, labels, groups = sample_low_margin_faults(0)
    rescues = fit_rescues(compute_softmax(logits), labels, groups, 0)
    assert [rescue.label for rescue in rescues] == [1, 2, 3]
    logits, labels, _ = sample_low_margin_faults(1)
    assert (logits.argmax(axis=1) == labels).mean() < 0.9
    assert (apply_rescues(compute_softmax(logits), 0, rescues) == labels).mean() > 0.98


def test_the_default_rescues_where_it_helps_and_off_never_does(make_card, sample_outputs):
    card = make_card()
    val, labels, groups = sample_outputs(2000, separation=1.5, normal_share=0.9)
    unseen = sample_outputs(20_000, seed=1, separation=1.5, normal_share=0.9)
    auto, off = (fit_confidence(card, val.logits, labels, groups, mode) for mode in ("auto", "off"))
    assert auto.rescues and not off.rescues
    auto, off = (compute_metrics(replace(card, rule=rule), *unseen) for rule in (auto, off))
    assert auto.macro_f1 > off.macro_f1
    assert auto.escape_rate < off.escape_rate


def test_the_classic_rescue_has_the_published_limits(make_card, sample_outputs):
    card = make_card(("zhengchang", "mohu", "zangwu"), "zhengchang")
    val, labels, groups = sample_outputs(100)
    rule = fit_confidence(card, val.logits, labels, groups, "classic")
    assert rule.rescues == (Rescue(2, 0.7, 0.24),)
    rows = np.array([[0.69, 0.06, 0.25], [0.71, 0.04, 0.25], [0.6, 0.17, 0.23], [0.1, 0.6, 0.3]])
    decisions = rule.decide(Predictions(np.log(rows), rows), 0)
    assert decisions.labels.tolist() == [2, 0, 0, 1]


@pytest.mark.parametrize("group_count", [0, 2, 300])
@pytest.mark.parametrize("normal", ["ok", None])
def test_a_fitted_rule_round_trips_through_the_card(make_card, sample_outputs, group_count, normal):
    card = make_card(normal=normal)
    train, val = (
        sample_outputs(group_count or 50, seed=1),
        sample_outputs(group_count, normal_share=0.8),
    )
    card = replace(card, rule=fit_rule(card, train[0], *val, RuleSettings()))
    assert Card.from_json(card.to_json()) == card
    assert ("overkill" in describe_rule(card, *val)) == bool(normal and group_count)


def test_the_description_compares_overkill_with_and_without_a_budget(make_card, sample_outputs):
    card, val = make_card(), sample_outputs(300)
    card = replace(
        card, rule=fit_rule(card, sample_outputs(300, seed=1)[0], *val, RuleSettings(0.02))
    )
    text = describe_rule(card, *val)
    assert "budget of 2%" in text and "Without the budget" in text
    assert f"overkill {compute_metrics(card, *val).overkill_rate:.1%}" in text


def test_a_diverged_network_is_reported(make_card, sample_outputs):
    val = sample_outputs(20)
    val[0].logits[3] = np.nan
    with pytest.raises(EvolensError, match="diverged"):
        fit_rule(make_card(), val[0], *val, RuleSettings())
