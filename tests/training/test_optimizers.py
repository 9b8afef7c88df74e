import pytest
import torch
from torch import nn

from evolens.training.optim.adamw import AdamThenSGD
from evolens.training.optim.muon import Muon, orthogonalize_matrices
from evolens.training.optim.schedule import compute_lr_factor


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", {0: 1, 0.5: 0.5, 1: 0, 2: 0}),
        ("one_cycle", {0: 0.04, 0.2: 1, 1: 0}),
        ("trapezoid", {0: 0.04, 0.05: 1, 0.3: 1, 0.65: 0.5, 1: 0, 2: 0}),
        ("constant", {0.7: 1}),
    ],
)
def test_lr_factors(schedule, expected):
    actual = {progress: compute_lr_factor(schedule, progress) for progress in expected}
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("adam_steps", [0, 1])
def test_adam_switches_to_sgd_whose_momentum_is_checkpointed(adam_steps):
    weight, has_switched = nn.Parameter(torch.zeros(1)), False

    def create_optimizer():
        return AdamThenSGD([{"params": [weight], "weight_decay": 0}], 0.01, lambda: has_switched)

    def measure_step(optimizer):
        previous, weight.grad = weight.item(), torch.tensor([5.0])
        optimizer.step()
        return previous - weight.item()

    original = create_optimizer()
    for _ in range(adam_steps):
        assert measure_step(original) == pytest.approx(0.01)  # independent of the gradient
    has_switched = True
    assert measure_step(original) == pytest.approx(0.5)
    resumed = create_optimizer()
    resumed.load_state_dict(original.state_dict())
    assert measure_step(resumed) == pytest.approx(0.95)


def test_muon_leaves_frozen_weights_unchanged():
    net = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 5), nn.Linear(5, 3))
    frozen, trainable = net[0].requires_grad_(False).weight, net[1].weight
    previous_frozen, previous_trainable = frozen.clone(), trainable.clone()
    net(torch.randn(8, 4)).square().sum().backward()
    Muon(net, [frozen, trainable], lr=0.1, weight_decay=0.1).step()
    assert torch.equal(frozen, previous_frozen)
    assert not torch.equal(trainable, previous_trainable)


def test_padded_batches_orthogonalize_like_single_matrices(monkeypatch):
    torch.manual_seed(0)
    matrices = [torch.randn(shape) for shape in [(4, 30), (12, 5), (4, 30), (8, 8)]]
    norm = torch.tensor(0.5)
    expected = [orthogonalize_matrices([matrix], norm)[0] for matrix in matrices]
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.testing.assert_close(orthogonalize_matrices(matrices, norm), expected)
    singular_values = torch.linalg.svdvals(expected[0])
    assert singular_values.norm() == pytest.approx(0.5)
    assert singular_values.min() > 0.6 * singular_values.max()
