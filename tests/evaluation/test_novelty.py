import numpy as np
import pytest
from sklearn.decomposition import PCA

from evolens.core.decision import Predictions, Rule
from evolens.evaluation.novelty import MAX_COMPONENTS, fit_novelty

FEATURE_COUNT = 120


def sample_inliers(count, seed):
    """Embeddings that vary widely in a few directions, with one small class that lies apart."""
    mixing = np.random.default_rng(0).normal(size=(6, FEATURE_COUNT))
    rng = np.random.default_rng(seed)
    latents = rng.normal(size=(count, 6))
    latents[:, 0] += 12 * (rng.random(count) < 0.05)
    return (5 + latents @ mixing + 0.3 * rng.normal(size=(count, FEATURE_COUNT))).astype(np.float32)


def sample_outliers(count):
    """Each feature is within its usual range, but not their combination."""
    return np.random.default_rng(1).permuted(sample_inliers(count, 9), axis=0)


def flag_unfamiliar(novelty, embedding):
    return novelty.compute_distances(embedding) > novelty.limit


@pytest.mark.parametrize(("train", "val"), [(1000, 200), (60, 10), (200, 0)])
def test_outliers_are_flagged_and_inliers_are_not(train, val):
    novelty = fit_novelty(sample_inliers(train, 1), sample_inliers(val, 2))
    assert flag_unfamiliar(novelty, sample_inliers(2000, 3)).mean() <= 0.02
    assert flag_unfamiliar(novelty, sample_outliers(200)).mean() >= 0.95


def test_a_validation_outlier_does_not_raise_the_limit():
    val = np.r_[sample_inliers(100, 2), 100 * sample_outliers(1)]
    assert flag_unfamiliar(fit_novelty(sample_inliers(500, 1), val), sample_outliers(200)).all()


def test_the_distance_is_that_of_probabilistic_pca():
    train, unseen = sample_inliers(1000, 1), sample_inliers(50, 2)
    scale = train.std(axis=0) + 0.05 * train.std(axis=0).mean()
    pca = PCA(MAX_COMPONENTS, svd_solver="full").fit(train / scale)
    offsets = unseen / scale - pca.mean_
    expected = ((offsets @ pca.get_precision()) * offsets).mean(axis=1)
    assert np.corrcoef(fit_novelty(train, unseen).compute_distances(unseen), expected)[0, 1] > 0.99


def test_a_distance_does_not_depend_on_the_batch():
    frames = sample_inliers(100, 2)
    novelty = fit_novelty(sample_inliers(300, 1), frames)
    single_distances = [novelty.compute_distances(frame[None])[0] for frame in frames]
    assert novelty.compute_distances(frames).tolist() == single_distances


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rule", [{}, {"pass_above": -9}])
def test_an_unfamiliar_frame_never_passes(rule):
    rule = Rule(novelty=fit_novelty(sample_inliers(300, 1), sample_inliers(50, 2)), **rule)
    embedding = np.r_[
        sample_inliers(1, 3), sample_outliers(50)[:1], np.full((1, FEATURE_COUNT), np.inf)
    ]
    decisions = rule.decide(Predictions(np.array([[9.0, 0, 1]] * 3), embedding), 0)
    assert decisions.unfamiliar.tolist() == [False, True, True]
    assert decisions.passed.tolist() == [True, False, False]
    assert decisions.labels.tolist() == [0, 2, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("features", [1, 16])
def test_constant_features_flag_only_a_change(features):
    constant = np.ones((20, features), np.float32)
    novelty = fit_novelty(constant, constant)
    assert flag_unfamiliar(novelty, np.r_[constant[:1] + 1e-7, constant[:1] + 1]).tolist() == [
        False,
        True,
    ]


def test_the_model_stays_small_for_a_wide_embedding():
    embedding = np.random.default_rng(0).normal(size=(200, 600))
    assert len(fit_novelty(embedding, embedding[:0]).matrix) < 250_000
