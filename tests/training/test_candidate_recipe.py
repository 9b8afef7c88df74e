import numpy as np
import pytest
import torch
import torch.nn.functional as F

from evolens.data.frames import Frames
from evolens.evolution.genome import Shape, parse_genome
from evolens.nas.importance import ImportanceBatches, ImportanceWeights
from evolens.nas.initialization import initialize_weights, whiten_first_convolution
from evolens.nets.base import Normalize, convert_to_input
from evolens.nets.genome import GenomeNet
from evolens.training.batches import Sampler

CPU = torch.device("cpu")


def create_net(genome, shape):
    torch.manual_seed(0)
    net = GenomeNet(parse_genome(genome), shape, 3, Normalize(0.2, 0.3))
    return net.to(memory_format=torch.channels_last)


def create_batches(labels, balance=0.0):
    """Return batches of at most 16 for the epoch `epochs[0]`, and the list `epochs`."""
    rows, epochs = np.arange(len(labels)), [0]
    batches = ImportanceBatches(
        Frames(np.zeros((len(rows), 1, 1, 1), np.uint8), labels, rows, [""] * len(rows)),
        16,
        CPU,
        image_sampler=Sampler(torch.tensor(labels), balance),
        get_epoch=lambda: epochs[0],
        importance=ImportanceWeights(len(rows), CPU),
    )
    return batches, epochs


def count_draws(batches):
    indices = torch.cat([batch.indices for batch in batches])
    return indices.bincount(minlength=len(batches.frames)).float()


def test_later_epochs_draw_images_with_large_gradients_more_often():
    batches, epochs = create_batches(np.zeros(640, int))
    batches.importance.magnitudes[64:] = 0
    assert (count_draws(batches) == 1).all()
    epochs[0] = 1
    counts = count_draws(batches)
    assert counts.sum() == 640
    assert counts[:64].mean() / counts[64:].mean() == pytest.approx(4 / 0.3, rel=0.25)


def test_importance_sampling_keeps_the_class_balance():
    batches, epochs = create_batches(np.repeat([0, 1], [576, 64]), balance=1)
    epochs[0] = 1
    assert count_draws(batches)[576:].sum() == pytest.approx(320, abs=30)


@pytest.mark.parametrize("image_count", [2, 3, 17, 100])
def test_every_epoch_has_the_same_batch_shapes(image_count):
    batches, epochs = create_batches(np.zeros(image_count, int))
    expected = [batch.images.shape for batch in batches]
    epochs[0] = 1
    assert [batch.images.shape for batch in batches] == expected


def test_a_gradient_is_recorded_unweighted_and_then_corrected_for_its_sampling_weight():
    importance, labels = ImportanceWeights(3, CPU), torch.tensor([0, 0])
    importance.weights[2] = 4
    logits = torch.tensor([[0.8, 0.2], [0.1, 0.9]]).log().requires_grad_()
    loss = F.cross_entropy(logits, labels)
    importance.observe_batch(torch.tensor([0, 2]), logits, loss)
    loss.backward()
    assert importance.magnitudes.tolist() == pytest.approx([0.2, 1, 0.9])
    assert logits.grad[:, 1].tolist() == pytest.approx([0.1 * 4 / 3, 0.45 * 2 / 3])


def test_only_plain_hidden_convolutions_start_near_the_identity():
    net, reference = (create_net("C3,1,8 C3,1,8 R3 S3,1,8", Shape(1, 8, 8)) for _ in range(2))
    initialize_weights(net)
    changed = {
        name
        for name, weight in net.named_parameters()
        if not torch.equal(weight, reference.get_parameter(name))
    }
    assert changed == {"features.1.0.weight", "features.3.2.weight", "output.weight"}
    maps = torch.randn(4, 8, 8, 8)
    assert F.cosine_similarity(net.features[1][0](maps).flatten(), maps.flatten(), dim=0) > 0.9


@pytest.mark.parametrize(
    ("genome", "channels", "high"), [("C3,2,8", 3, 256), ("C1,2,8", 1, 256), ("C7,1,8", 1, 1)]
)
def test_whitening_is_folded_into_a_plain_weight(genome, channels, high):
    pixels = np.random.default_rng(0).integers(0, high, (20, 4, 6, channels), dtype=np.uint8)
    net, images = create_net(genome, Shape(channels, 4, 6)), convert_to_input(torch.tensor(pixels))
    expected_keys = set(net.eval().state_dict())
    with whiten_first_convolution(net, pixels):
        expected = net(images).logits
    assert set(net.state_dict()) == expected_keys
    torch.testing.assert_close(net(images).logits, expected)


def test_whitening_attenuates_the_direction_in_which_pixels_are_correlated():
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 200, (50, 4, 4, 1)) + rng.integers(0, 20, (50, 4, 4, 3))
    net = create_net("C1,1,4", Shape(3, 4, 4))
    weight = net.features[0][0].weight.data
    weight[:2] = torch.tensor([[1.0, 1, 1], [1, -1, 0]])[..., None, None]
    with whiten_first_convolution(net, pixels.astype(np.uint8)):
        gains = (net.features[0][0].weight / weight)[:2, 0].flatten()
    assert gains[1] > 4 * gains[0] > 0


def test_a_whitened_convolution_of_grey_images_stays_channels_last():
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 6, 1), dtype=np.uint8)
    net = create_net("C3,1,8", Shape(1, 6, 6))
    with whiten_first_convolution(net, pixels):
        maps = net.features[0][0](torch.rand(4, 1, 6, 6))
    assert maps.is_contiguous(memory_format=torch.channels_last)
