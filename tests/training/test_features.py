import os

import numpy as np
import pytest
import torch

from evolens.core.errors import UsageError
from evolens.evolution.genome import Shape
from evolens.nets.base import convert_to_input
from evolens.training import features, inference
from evolens.training.augment import augment_batch
from evolens.training.feature_store import FeatureFiles, FeatureStore
from tests.nets.networks import RESNET, VIT, create_net

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 1), dtype=np.uint8)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVOLENS_CACHE", str(tmp_path))


@pytest.fixture(params=[None, RESNET, VIT])
def net(request):
    return create_net(request.param, size=(32, 32), levels=[1, 2], frozen=2)


def create_store(net):
    return FeatureStore(net.get_frozen_network(), Shape(1, 32, 32), len(PIXELS))


def matches_network(net, outputs, images):
    pairs = zip(outputs, net.forward_frozen(images), strict=True)
    return all((x - expected).abs().max() <= 2e-3 * expected.abs().max() for x, expected in pairs)


def test_a_view_is_reused_for_its_own_image_and_then_recomputed(net):
    cache = features.FeatureCache(create_store(net), reuse=3)
    views, indices = 255 * torch.rand(4, 2, 1, 32, 32), torch.tensor([7, 9])
    results = [cache.get_or_compute(view, indices, training=True) for view in views]
    assert all(matches_network(net, outputs, views[0]) for outputs in results[:3])
    assert matches_network(net, results[3], views[3])
    # Index 7 of the validation split is a different image.
    assert matches_network(net, cache.get_or_compute(views[1], indices, False), views[1])


def test_memory_stays_within_the_limit(net, monkeypatch):
    monkeypatch.setattr(features, "_MAX_BYTES", 90_000)
    cache = features.FeatureCache(create_store(net), reuse=3)
    for start in range(0, 20, 2):
        images = 255 * torch.rand(2, 1, 32, 32)
        outputs = cache.get_or_compute(images, torch.arange(start, start + 2), True)
        assert matches_network(net, outputs, images)
    stored_bytes = sum(x.nbytes for view in cache.views.values() for x in view)
    assert 0 < stored_bytes <= 90_000 < 10 * sum(x.half().nbytes for x in outputs)


def test_a_second_training_computes_no_view_again(net):
    images, results, counts = convert_to_input(torch.tensor(PIXELS)), [], []
    for seed in range(2):
        torch.manual_seed(seed)
        store = create_store(net)
        cache = features.FeatureCache(store, 1, lambda x: augment_batch(x, "defects"))
        indices = torch.arange(4) + 10 * seed  # as in another fold
        results.append([cache.get_or_compute(images, indices, True) for _ in range(3)])
        counts.append(store.computed_count)
    assert counts == [12, 0]
    assert matches_network(net, results[1][0], images)
    assert not matches_network(net, results[1][1], images)
    assert torch.equal(results[0][2][0], results[1][2][0])


def test_onnx_runtime_computes_the_same_features(monkeypatch):
    monkeypatch.setattr(inference, "_MIN_ONNX_PIXELS", 0)
    net = create_net(None, size=(32, 32), levels=[1, 2], frozen=2)
    images = convert_to_input(torch.tensor(PIXELS))
    store = create_store(net)
    assert matches_network(net, store.run_cached(images), images)
    assert store._predictor._session is not None


@pytest.mark.parametrize("change", ["weights", "normalization", "damaged file"])
def test_stale_features_are_not_used(change, tmp_path):
    net = create_net(None, size=(32, 32), levels=[1, 2], frozen=2)
    create_store(net).get_or_compute(PIXELS)
    if change == "weights":
        next(net.parameters()).mul_(2)
    elif change == "normalization":
        net.normalizer.mean = 3.0
    else:
        for path in (tmp_path / "features").iterdir():
            path.write_bytes(bytes(path.stat().st_size))
    store, images = create_store(net), convert_to_input(torch.tensor(PIXELS))
    assert matches_network(net, store.run_cached(images), images)
    assert store.computed_count == len(PIXELS)


def test_the_least_recently_used_file_is_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("EVOLENS_FEATURE_CACHE_GB", "0.0000035")
    files = FeatureFiles()
    for time, key in enumerate("abc"):
        files.write(key, bytes(1000))
        os.utime(files.directory / key, (time, time))
    assert FeatureFiles().read("a") == bytes(1000)
    FeatureFiles().write("d", bytes(1000))
    assert sorted(path.name for path in files.directory.iterdir()) == ["a", "c", "d"]


def test_an_invalid_size_limit_is_refused(monkeypatch):
    monkeypatch.setenv("EVOLENS_FEATURE_CACHE_GB", "10GB")
    with pytest.raises(UsageError, match="EVOLENS_FEATURE_CACHE_GB must be a number"):
        FeatureFiles()
