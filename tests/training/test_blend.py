from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import LogisticRegression

from evolens.core.card import Card
from evolens.core.decoding import Preprocessing
from evolens.core.onnx_session import create_session
from evolens.data.frames import Frames
from evolens.evolution.genome import Shape
from evolens.nets.blend import BlendNet, Branch, Extractor
from evolens.nets.export import to_onnx
from evolens.nets.probes import MomentHead, NeighborHead
from evolens.nets.recipe import BackboneRecipe, HeadRecipe, parse_recipes, serialize_recipe
from evolens.training.auto.invariance import find_invariances
from evolens.training.auto.planning import BackboneProfile, Planner
from evolens.training.blend import fit_branch
from evolens.training.head_fitting import FeatureSet, fit_head, fit_moment_head
from evolens.training.stacking import fit_weights
from tests.nets.networks import VIT

CARD = Card(("good", "a", "b"), ("good", "a", "b"), "good", Preprocessing(64, 96, 1))
CNN = BackboneProfile("b3", False, [3, 4, 5], 4e-7, 8e-4, {3: 0.75, 4: 0.4, 5: 0.5})
TRANSFORMER = BackboneProfile(VIT, True, [4, 5], 2e-6, 4e-3, {4: 2.0, 5: 2.0})


def create_frames(pixels, labels):
    return Frames(pixels, np.asarray(labels), np.arange(len(labels)), [""] * len(labels))


def test_the_linear_head_equals_scikit_learns_logistic_regression():
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    moments = torch.randn(90, 8) + labels[:, None] * torch.randn(8) / 2
    head = MomentHead([4], 3)
    fit_moment_head(head, moments, labels, CARD, penalty=0.1)
    std = moments.std(dim=0, correction=0)
    inputs = (moments - moments.mean(dim=0)) / (std + 0.1 * std.mean()) / 8**0.5
    expected = LogisticRegression(alpha=0.1, tol=1e-8).fit(inputs, labels).predict_proba(inputs)
    actual = head.output(moments - head.mean).softmax(dim=1).detach()
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("is_cosine", [True, False])
def test_a_neighbor_head_standardizes_new_good_images_and_locates_an_odd_patch(is_cosine):
    torch.manual_seed(0)
    features = 1 + 0.2 * torch.randn(120, 16, 6, 6)
    features[-1, :8, 2, 4] = -3
    frames = create_frames(np.zeros((120, 1, 1, 1)), [0] * 120)
    head = NeighborHead(16, 3, 256, is_cosine, is_smoothed=False)
    data = FeatureSet([[features.half()]], frames, torch.arange(60))
    fit_head(head, HeadRecipe("cosine", [5]), data, CARD)
    logits, maps = head([features[60:]])
    assert abs(logits[:-1, 1].mean()) < 1
    assert logits[-1, 1] > 5
    assert not logits[:, 0].any()
    assert divmod(int(maps[-1, 1].argmax()), 6) == (2, 4)


def test_stacking_departs_from_equal_shares_only_with_many_groups():
    torch.manual_seed(0)
    labels = torch.arange(600) % 3
    signal = torch.eye(3)[labels]
    logits = torch.stack([2 * (signal + noise * torch.randn(600, 3)) for noise in (0.4, 0.4, 1)])
    logits[2] += logits[0] - 2 * signal  # a noisy copy of the first
    few, many = (fit_weights(logits, labels, CARD, count)[1] for count in (3, 600))
    assert few.max() - few.min() < 0.1
    assert many[2] < 0.5 * many[0]


@pytest.mark.parametrize(
    ("change", "brightness_classes", "sharpness_classes"),
    [
        (lambda x: x, [], []),
        (lambda x: 0.97 * x, [], []),
        (lambda x: 0.6 * x, ["b"], []),
        (lambda x: gaussian_filter(x, (0, 2, 2, 0)), [], ["b"]),
    ],
)
def test_brightness_and_sharpness_are_classes_only_where_they_identify_one(
    change, brightness_classes, sharpness_classes
):
    pixels = np.random.default_rng(0).uniform(50, 200, (45, 32, 32, 1))
    pixels[30:] = change(pixels[30:])
    found = find_invariances(create_frames(pixels.astype(np.uint8), np.arange(45) // 15), CARD)
    assert found[:2] == (brightness_classes, sharpness_classes)
    assert ("darker" in found.harmless_changes) == (not brightness_classes)
    assert ("blur" in found.harmless_changes) == (not sharpness_classes)


def test_the_planned_input_keeps_its_shape_and_respects_each_limit():
    planner = Planner((2000, 3000), 50, False, 1200, None)
    area, _ = planner.choose_area(CNN)
    height, width = planner.create_recipe(CNN, area).size
    assert width / height == pytest.approx(1.5, rel=0.03)
    assert replace(planner, image_count=5000).choose_area(CNN)[0] * 5000 * CNN.seconds < 300
    assert replace(planner, max_latency_ms=20).choose_area(CNN)[0] * CNN.latency_ms < 20
    assert planner.create_recipe(TRANSFORMER, area).tiles != (1, 1)
    assert min(replace(planner, source_size=(2, 9000)).create_recipe(CNN, 5000).size) >= 32


def test_each_tile_is_processed_alone_and_returned_to_its_position():
    recipe = BackboneRecipe("b0", [64, 96], [3], tiles=(2, 3))
    tiled = Extractor(recipe, 1, False, {}).eval()
    single = Extractor(replace(recipe, size=[32, 32], tiles=(1, 1)), 1, False, {}).eval()
    single.load_state_dict(tiled.state_dict())
    images = 255 * torch.rand(2, 1, 64, 96)
    expected = single(images[..., 32:, 32:64])[0]
    torch.testing.assert_close(tiled(images)[0][..., 4:, 4:8], expected, rtol=1e-3, atol=1e-9)


def test_a_blend_of_every_head_exports_for_any_batch_size(weights):
    heads = [HeadRecipe(name, [3, 4, 5], steps=5) for name in ("linear", "peaks", "conv")]
    neighbors = [HeadRecipe(name, [5], 0.5, capacity=32) for name in ("cosine", "euclidean")]
    recipes = [
        BackboneRecipe("b0", [64, 96], [3, 4, 5], heads + neighbors, mirror="both"),
        BackboneRecipe(VIT, [32, 64], [5], neighbors, [1, 2], standardize=True),
    ]
    assert parse_recipes(list(map(serialize_recipe, recipes)))[0].heads == recipes[0].heads
    pixels = np.random.default_rng(0).integers(0, 256, (15, 64, 96, 1), dtype=np.uint8)
    images, branches = torch.tensor(pixels).float().permute(0, 3, 1, 2), []
    for recipe in recipes:
        extractor = Extractor(recipe, 1, recipe.name == "b0", {"b0": str(weights)})
        branches.append(branch := Branch(recipe, extractor, 3))
        frames = create_frames(pixels, np.arange(15) % 3)
        fit_branch(branch, [extractor(images)], frames, torch.arange(12), CARD)
    net = BlendNet(branches).eval()
    outputs = create_session(to_onnx(net, Shape(1, 64, 96))).run(None, {"frames": pixels[12:]})
    for actual, expected in zip(outputs, net(images[12:]), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0.01, atol=0.01)
