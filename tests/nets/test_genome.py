from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from evolens.core.onnx_session import create_session
from evolens.evolution.costs import Problem
from evolens.evolution.genome import Shape, parse_genome
from evolens.nets.base import convert_to_input
from evolens.nets.export import to_onnx
from evolens.nets.genome import GenomeNet, PaddedConv, Residual, StatisticsPool


@pytest.mark.parametrize(("padding", "batch_norm"), [("half", True), ("keep", False)])
@pytest.mark.parametrize("notation", ["C3,1,8 I3,1,8 I5,2,12 E F8", "C3,2,20 E I3,3,6 A D10"])
def test_block_genes_have_their_computed_costs_and_export(notation, padding, batch_norm):
    genome, shape = parse_genome(notation), Shape(3, 9, 12)
    net = GenomeNet(genome, shape, 4, nn.Identity(), padding, batch_norm).eval()
    frames = torch.randint(256, (1, 9, 12, 3), dtype=torch.uint8)
    with FlopCounterMode(display=False) as counter:
        expected = net(convert_to_input(frames)).logits.detach()
    parameter_count = sum(parameter.numel() for parameter in net.parameters())
    costs = Problem(shape, 4, padding=padding, batch_norm=batch_norm).compute_costs(genome)
    assert costs[:2] == (parameter_count, counter.get_total_flops() // 2)
    logits = create_session(to_onnx(net, shape)).run(None, {"frames": frames.numpy()})[0]
    np.testing.assert_allclose(logits, expected, rtol=1e-3, atol=1e-3)


def test_an_inverted_residual_block_adds_its_input_only_if_the_shape_is_unchanged():
    net = GenomeNet(parse_genome("C1,1,8 I3,1,8 I3,2,8 I3,1,12"), Shape(1, 8, 8), 2, nn.Identity())
    assert [isinstance(block[0], Residual) for block in net.features[1:]] == [True, False, False]


def test_statistics_pooling_has_the_gradient_of_its_definition():
    maps, weights = torch.randn(4, 3, 5, 6, requires_grad=True), torch.randn(4, 9)
    statistics = maps.mean((2, 3)), maps.std((2, 3), correction=0), maps.amax((2, 3))
    expected = nn.BatchNorm1d(9, affine=False)(torch.cat(statistics, dim=1))
    gradients = (
        torch.autograd.grad((weights * scores).sum(), maps)
        for scores in (StatisticsPool(3)(maps).flatten(1), expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_statistics_pooling_returns_the_mean_deviation_and_maximum():
    maps = torch.tensor([[1.0, 1.0], [1.0, 5.0]])[None, None]
    pooled = StatisticsPool(1).eval()(maps).flatten()
    assert pooled.tolist() == pytest.approx([2, 3**0.5, 5], rel=1e-4)


def test_explicit_padding_matches_conv2d():
    net = GenomeNet(parse_genome("C5,3,8"), Shape(3, 12, 17), 2, nn.Identity(), "keep")
    conv = net.features[0][0]
    images = torch.randn(2, 3, 12, 17)
    assert isinstance(conv, PaddedConv)
    torch.testing.assert_close(conv(images), nn.Conv2d.forward(conv, images))


@pytest.mark.parametrize("padding", ["half", "keep"])
@pytest.mark.parametrize("stride", [2, 3])
@pytest.mark.parametrize("channels", [3, 4, 6, 10])
def test_a_strided_pointwise_convolution_has_correct_gradients(padding, stride, channels):
    """In oneDNN, these shapes abort the process on a CPU without AVX-512."""
    net = GenomeNet(
        parse_genome(f"C1,{stride},16"), Shape(channels, 12, 18), 2, nn.Identity(), padding
    )
    conv = net.features[0][0].to(memory_format=torch.channels_last)
    images = torch.randn(32, channels, 12, 18).contiguous(memory_format=torch.channels_last)
    reference = deepcopy(conv).double()  # oneDNN has no float64 kernels
    conv(images).square().mean().backward()
    nn.Conv2d.forward(reference, images.double()).square().mean().backward()
    assert isinstance(conv, PaddedConv)
    torch.testing.assert_close(
        conv.weight.grad, reference.weight.grad.float(), rtol=1e-3, atol=1e-5
    )
