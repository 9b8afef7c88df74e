"""timm models as backbones, with random weights."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from evolens.core.decoding import Preprocessing
from evolens.core.errors import EvolensError, UsageError
from evolens.core.onnx_session import create_session
from evolens.evolution.genome import Shape
from evolens.nets.backbones import pretrained
from evolens.nets.backbones.factory import create_backbone
from evolens.nets.base import IMAGENET_MEAN, IMAGENET_STD, convert_to_input
from evolens.nets.export import to_onnx
from tests.nets.networks import RESNET, create_net


def create_stages(name, size, weights_file=None):
    preprocessing = Preprocessing(*size, 3)
    backbone = create_backbone("b0", name, preprocessing, bool(weights_file), weights_file)
    return [stage.eval() for stage in backbone.stages]


@torch.no_grad()
def compute_feature_maps(stages, images):
    """Return each level for `images` in 0..1, under the default normalization."""
    x, maps = (images - IMAGENET_MEAN) / IMAGENET_STD, []
    for stage in stages:
        x = stage(x)
        maps.append(stage.to_feature_map(x))
    return maps


def save_random_weights(name, directory):
    model = timm.create_model(name).eval()
    save_file(model.state_dict(), directory / "model.safetensors")
    return model, str(directory / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "size", "index_by_level", "has_norm"),
    [
        (RESNET, 64, {1: 0, 2: 1, 3: 2, 5: 3, 7: 4}, False),
        ("test_convnext", 96, {2: 0, 3: 1, 5: 2, 7: 3}, False),  # level 2 is 24 x 24 x 24
        ("test_vit", 160, {2: 0, 4: 2, 7: 5}, True),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_levels_match_timm_under_its_own_normalization(
    name, size, index_by_level, has_norm, channels, tmp_path
):
    model, weights_file = save_random_weights(name, tmp_path)
    images = torch.rand(2, channels, size, size)
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    references = model.forward_intermediates((images - mean) / std, intermediates_only=True)
    maps = compute_feature_maps(create_stages(name, (size, size), weights_file), images)
    for level, index in index_by_level.items():
        expected = references[index]
        if has_norm:
            expected = F.layer_norm(expected.movedim(1, 3), expected.shape[1:2]).movedim(3, 1)
        torch.testing.assert_close(maps[level - 1], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_the_pixels_after_the_last_whole_patch_affect_the_features(name):
    stages, images = create_stages(name, (47, 63)), torch.zeros(2, 3, 47, 63)
    images[1, :, -1, -1] = 1
    blank, marked = compute_feature_maps(stages, images)[-1]
    assert (blank - marked)[:, -1, -1].abs().max() > 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"head": "plain", "mirror": True}),
        ("test_mambaout", {"levels": [2, 5], "mirror": True}),  # NHWC, like Swin
        ("test_efficientnet", {"head": "plain"}),
        ("xcit_nano_12_p16_224", {"levels": [1, 2]}),  # passes the grid size between blocks
    ],
)
def test_the_export_matches_torch_at_any_batch_size(name, options):
    net = create_net(name, size=(40, 70), **options)
    frames = np.random.default_rng(0).integers(256, size=(3, 40, 70, 1), dtype=np.uint8)
    outputs = create_session(to_onnx(net, Shape(1, 40, 70)), 1).run(None, {"frames": frames})
    expected_outputs = net(convert_to_input(torch.tensor(frames)))
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert actual == pytest.approx(expected.detach().numpy(), rel=1e-2, abs=1e-3)
    assert outputs[2].shape[:2] == (3, 3) and outputs[2].shape[2] < outputs[2].shape[3]


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("frozen", [0, 3])
def test_every_parameter_after_the_frozen_stages_gets_a_gradient(name, frozen):
    net = create_net(name, levels=[3, 5], frozen=frozen).train()
    net(255 * torch.rand(4, 1, 64, 64)).logits.square().sum().backward()
    for index, stage in enumerate(net.stages):
        assert all((p.grad is not None) == (index >= frozen) for p in stage.parameters())


def test_a_position_embedding_is_resampled_for_a_smaller_input(tmp_path):
    _, weights_file = save_random_weights("test_vit", tmp_path)
    source = create_stages("test_vit", (160, 160), weights_file)[1]
    target = create_stages("test_vit", (48, 80))[1]
    target.load_weights_from(source)
    expected = create_stages("test_vit", (48, 80), weights_file)[1]
    assert target.layers.model.pos_embed.shape[1] == 1 + 3 * 5
    torch.testing.assert_close(target.state_dict(), expected.state_dict())


def test_a_cached_model_makes_no_connection(tmp_path, monkeypatch):
    model, weights_file = save_random_weights("test_resnet", tmp_path)
    cache = {("timm/test_resnet.r160_in1k", "model.safetensors"): weights_file}
    monkeypatch.setattr(pretrained, "try_to_load_from_cache", lambda *key, revision: cache[key])
    monkeypatch.delattr(pretrained, "hf_hub_download")
    stage = create_backbone("b0", "test_resnet", Preprocessing(64, 64, 3), True).stages[0]
    assert torch.equal(next(stage.parameters()), next(model.parameters()))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnt18", "such as resnet18.*got 'resnt18'"),
        ("resnet18.typo", "got 'resnet18.typo'"),
        ("hf-hub:timm/resnet18.a1_in1k", "name of a timm model"),
        ("", "got ''"),
        ("hiera_tiny_224", "hiera_tiny_224 is not supported at 64 x 64 px"),
    ],
)
def test_an_unknown_or_unsupported_model_is_rejected(name, message):
    with pytest.raises(UsageError, match=message):
        create_stages(name, (64, 64))


@pytest.mark.parametrize("filename", ["model.safetensors", "missing.safetensors"])
def test_the_weights_of_another_model_are_rejected(filename, tmp_path):
    save_random_weights("test_vit", tmp_path)
    with pytest.raises(EvolensError, match=f"weights of test_resnet from .*{filename}"):
        create_stages("test_resnet", (64, 64), str(tmp_path / filename))
