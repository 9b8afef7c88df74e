import torch
from torch import nn

from evolens.nets import head
from evolens.nets.head import PeakHead, WhitenedProjection


def create_projection(features):
    projection = WhitenedProjection(features.shape[1], features.shape[1])
    projection.fit_whitening(features)
    nn.init.eye_(projection.linear.weight)
    return projection


def test_the_projection_whitens_its_input(monkeypatch):
    monkeypatch.setattr(head, "_MAX_WHITENING_VALUES", 100_000)  # every third position
    torch.manual_seed(0)
    features = (torch.randn(512, 8, 8, 4) @ (torch.eye(4) + 0.3) * 9 + 5).permute(0, 3, 1, 2)
    samples = create_projection(features)(features).transpose(0, 1).flatten(1)
    assert torch.allclose(torch.cov(samples), torch.eye(4), atol=0.07)
    assert samples.mean(dim=1).abs().max() < 0.05


def test_a_channel_that_is_zero_in_the_sample_has_a_bounded_gain():
    features = torch.randn(16, 4, 8, 8) * torch.tensor([1, 1, 1, 0])[:, None, None]
    assert create_projection(features)(torch.ones(1, 4, 1, 1)).abs().max() < 120


def test_overlay_merges_only_normal_images_into_an_image():
    peak_head, peaks = PeakHead([4], 2, 4, overlay=1.0), torch.eye(4)
    merged = peak_head.mix_peaks(peaks, torch.tensor([False, False, True, False]))
    assert torch.equal(merged, torch.maximum(peaks, peaks[2]))
    assert torch.equal(peak_head.mix_peaks(peaks, torch.zeros(4, dtype=torch.bool)), peaks)


def test_fade_interpolates_only_faults_and_within_its_limit():
    is_normal = torch.arange(400) % 2 == 0
    peaks = torch.where(is_normal, 0.0, 1.0)[:, None]
    faded = PeakHead([1], 2, 1, fade=0.5).mix_peaks(peaks, is_normal)
    assert (faded[is_normal] == 0).all()
    assert 0.5 <= faded[~is_normal].min() < 0.55 < 0.95 < faded[~is_normal].max() <= 1
