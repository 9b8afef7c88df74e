import numpy as np
import pytest

from evolens.core.decision import Predictions, Rescue, Rule
from evolens.core.novelty import Novelty


def apply_rule(rule, probabilities, normal=0):
    logits = np.log(np.array(probabilities))
    return rule.decide(Predictions(logits, logits), normal)


def test_a_frame_that_fails_the_threshold_gets_its_likeliest_fault():
    decisions = apply_rule(Rule(pass_above=np.log(9)), [[0.95, 0.03, 0.02], [0.8, 0.05, 0.15]])
    assert decisions.passed.tolist() == [True, False]
    assert decisions.get_top_classes().tolist() == [[0, 1, 2], [2, 0, 1]]


def test_a_frame_that_passes_a_loose_threshold_is_labelled_normal():
    decisions = apply_rule(Rule(pass_above=-1), [[0.4, 0.55, 0.05], [0.1, 0.2, 0.7]])
    assert decisions.labels.tolist() == [0, 2]


def test_the_likeliest_of_two_rescues_wins():
    rule = Rule(rescues=(Rescue(1, 0.7, 0.1), Rescue(2, 0.7, 0.2)))
    decisions = apply_rule(rule, [[0.5, 0.2, 0.3], [0.68, 0.13, 0.19], [0.72, 0.14, 0.14]])
    assert decisions.labels.tolist() == [2, 1, 0]


def test_thresholds_distinguish_confidences_that_round_to_one():
    logits = np.array([[900, 0], [1100, 0]], dtype=np.float32)
    decisions = Rule(pass_above=1000).decide(Predictions(logits, logits), 0)
    assert decisions.passed.tolist() == [False, True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("invalid_logit", [np.nan, np.inf])
@pytest.mark.parametrize("rule", [Rule(), Rule(pass_above=-5)])
def test_outputs_that_are_not_finite_never_pass(rule, invalid_logit):
    logits = np.array([[invalid_logit, 0], [3, 0]])
    decisions = rule.decide(Predictions(logits, logits), 0)
    assert decisions.passed.tolist() == [False, True]
    assert decisions.unfamiliar.tolist() == [True, False]
    assert np.isfinite(decisions.probabilities).all()


def decide_logits(rule, logits, normal=0, multilabel=False):
    logits = np.array(logits, dtype=float)
    return rule.decide(Predictions(logits, logits), normal, multilabel)


def test_score_is_the_probability_of_any_fault():
    decisions = apply_rule(Rule(), [[0.9, 0.06, 0.04], [0.2, 0.3, 0.5]])
    assert decisions.scores == pytest.approx([0.1, 0.8])
    assert decisions.present.tolist() == [[False, False, False], [False, False, True]]
    assert decisions.novelty is None


def test_without_a_normal_class_only_the_label_is_present():
    decisions = apply_rule(Rule(), [[0.6, 0.4]], normal=None)
    assert decisions.scores is None
    assert decisions.present.tolist() == [[True, False]]


@pytest.mark.filterwarnings("error")
def test_novelty_is_the_distance_over_the_limit():
    rule = Rule(novelty=Novelty.pack(2.0, np.zeros(2), np.ones(2), np.zeros((1, 2))))
    decisions = decide_logits(rule, [[1, -1], [4, 0], [np.nan, 0]])
    assert decisions.novelty.tolist() == [0.5, 4, np.inf]
    assert decisions.passed.tolist() == [True, False, False]


def test_second_fault_is_compared_with_the_normal_class_not_with_the_first_fault():
    decisions = decide_logits(Rule(present_above=(2, 2, 2)), [[1, 20, 4], [1, 20, 2]])
    assert decisions.present.tolist() == [[False, True, True], [False, True, False]]


def test_multilabel_frame_passes_unless_a_fault_exceeds_its_own_threshold():
    logits = [[1, 0, -3], [0, 3, 2], [0, -0.2, -0.5]]
    decisions = decide_logits(Rule(present_above=(0, 0, -1)), logits, multilabel=True)
    assert decisions.labels.tolist() == [0, 1, 2]
    assert decisions.present.sum(axis=1).tolist() == [0, 2, 1]
    assert decisions.probabilities[1, 1:] == pytest.approx([0.9526, 0.8808], abs=1e-4)
