from unittest.mock import Mock

import efficientnet_pytorch
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from evolens.core.errors import EvolensError
from evolens.nets.backbones import pretrained
from evolens.nets.backbones.efficientnet import (
    copy_for_inference,
    create_efficientnet,
    split_efficientnet,
)
from evolens.nets.backbones.pretrained import load_efficientnet_weights
from evolens.training import inference
from tests.nets.networks import create_net, estimate_batch_norm


@pytest.mark.parametrize(("size", "channels"), [((64, 64), 3), ((50, 77), 1)])
def test_the_stages_match_the_librarys_network(size, channels):
    net = estimate_batch_norm(create_efficientnet("b0", size), torch.randn(8, 3, *size))
    reference = efficientnet_pytorch.EfficientNet.from_name("efficientnet-b0", image_size=size)
    reference.eval().load_state_dict(net.state_dict())
    backbone = split_efficientnet(net, channels)
    images = torch.randn(2, channels, *size)
    expected = reference.extract_features(images.expand(-1, 3, -1, -1))
    unfused = nn.Sequential(*backbone.stages, backbone.neck).eval()
    for model in (unfused, copy_for_inference(unfused)):
        assert (model(images) - expected).abs().max() < 1e-3 * expected.abs().max()


@pytest.mark.parametrize("frozen", [0, 2, 3, 4, 7])
def test_freezing_changes_the_trainable_stages_but_not_the_logits(frozen):
    net, images = create_net(levels=[3, 5], frozen=frozen), 255 * torch.rand(2, 1, 64, 64)
    assert torch.allclose(net(images).logits, create_net(levels=[3, 5])(images).logits, atol=1e-4)
    assert net(images).embedding.shape == (2, 40 + 112)
    is_trainable = [all(p.requires_grad for p in stage.parameters()) for stage in net.stages]
    assert is_trainable == [stage.training for stage in net.train().stages]
    assert is_trainable == [index >= frozen for index in range(5)]


def test_mirror_makes_the_logits_invariant_to_flips():
    net, images = create_net(levels=[3, 5], mirror=True), 255 * torch.rand(2, 1, 64, 64)
    assert torch.allclose(net(images).logits, net(images.flip(3)).logits, atol=1e-4)


def test_local_weights_load_with_either_librarys_keys(tmp_path):
    source = create_efficientnet("b0", (32, 32))
    weights = source.state_dict()
    torch.save(weights, tmp_path / "native.pth")
    renamed = {pretrained._to_timm_key(key, source): value for key, value in weights.items()}
    assert {"conv_stem.weight", "blocks.0.0.conv_pw.weight", "blocks.6.0.bn3.bias"} <= set(renamed)
    save_file(renamed, tmp_path / "model.safetensors")
    for name in ("native.pth", "model.safetensors"):
        net = create_efficientnet("b0", (32, 32))
        load_efficientnet_weights(net, "b0", str(tmp_path / name))
        assert all(torch.equal(value, weights[key]) for key, value in net.state_dict().items())
    other_variant = create_efficientnet("b1", (32, 32))
    for name in ("native.pth", "missing.pth"):
        with pytest.raises(EvolensError, match="weights of EfficientNet-B1"):
            load_efficientnet_weights(other_variant, "b1", str(tmp_path / name))


def test_a_failed_download_names_the_remedy(monkeypatch):
    def fail_download(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr(pretrained, "try_to_load_from_cache", lambda *args, **kwargs: None)
    monkeypatch.setattr(pretrained, "hf_hub_download", fail_download)
    with pytest.raises(EvolensError, match=r"cannot download .*--model\.weights"):
        load_efficientnet_weights(create_efficientnet("b0", (32, 32)), "b0", None)


@pytest.mark.parametrize("mirror", [False, True])
def test_large_predictions_use_onnx_runtime_and_match_torch(mirror, monkeypatch):
    net = create_net(levels=[1, 2], mirror=mirror)
    pixels = torch.randint(256, (5, 64, 64, 1), dtype=torch.uint8).numpy()
    expected = inference.predict(net, pixels)
    monkeypatch.setattr(inference, "_MIN_ONNX_PIXELS", pixels.size)
    monkeypatch.delattr(inference, "collect_predictions")
    actual = inference.predict(net, pixels)
    for name in ("logits", "embedding", "maps"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=1e-3, abs=1e-3)


def test_predictor_exports_once_for_several_calls(monkeypatch):
    export = Mock(wraps=inference.to_onnx)
    monkeypatch.setattr(inference, "to_onnx", export)
    predictor = inference.Predictor(create_net(levels=[1]), image_count=10**6)
    pixels = torch.randint(256, (7, 64, 64, 1), dtype=torch.uint8).numpy()
    logits = predictor.predict_frames(pixels).logits
    assert predictor.predict_frames(pixels[::-1]).logits == pytest.approx(logits[::-1])
    assert export.call_count == 1


def test_predictor_uses_torch_for_a_network_that_cannot_be_exported(monkeypatch):
    net = create_net(levels=[1])
    pixels = torch.randint(256, (2, 64, 64, 1), dtype=torch.uint8).numpy()
    expected = inference.predict(net, pixels).logits
    monkeypatch.setattr(inference, "to_onnx", Mock(side_effect=EvolensError("no such operator")))
    actual = inference.Predictor(net, image_count=10**6).predict_frames(pixels).logits
    assert actual == pytest.approx(expected)
