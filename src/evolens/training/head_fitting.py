"""Fitting a head to frozen features, on the CPU and reproducibly."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from evolens.core.card import Card
from evolens.data.frames import Frames
from evolens.nets.head import PeakHead, estimate_whitening
from evolens.nets.probes import ConvHead, MomentHead, NeighborHead
from evolens.nets.recipe import HeadRecipe
from evolens.training.losses import compute_loss, compute_losses, flag_normal

BATCH_SIZE = 32
_BALANCE = 0.6  # as `ImageData.balance`
_CHUNK_VALUES = 2_000_000  # feature values converted to float32 at once
_WHITENING_PATCH_COUNT = 20_000
_CORESET_CANDIDATE_COUNT, _CORESET_ROUND_COUNT, _CORESET_DIMENSIONS = 150_000, 64, 48
_REFERENCE_IMAGE_COUNT = 64  # good ones, and as many faulty, that set a neighbor head's scale
_EXCLUDED = 1e9  # a squared distance beyond any real one


@dataclass(frozen=True)
class FeatureSet:
    """The half-precision features of some of the images in `frames`.

    Args:
        views: For each view and level, NCHW maps with a row for each of `frames`.
        indices: The rows that belong to this set.
    """

    views: Sequence[Sequence[Tensor]]
    frames: Frames
    indices: Tensor

    def load(self, indices: Tensor, view: int = 0) -> list[Tensor]:
        """Return the float32 features of the rows `indices`."""
        levels = (x.movedim(1, -1).index_select(0, indices) for x in self.views[view])
        return [x.float().movedim(-1, 1) for x in levels]

    def iterate_chunks(self) -> Iterator[Tensor]:
        """Yield `indices` in chunks whose features fit in the CPU's cache."""
        value_count = sum(x[0].numel() for x in self.views[0])
        yield from self.indices.split(max(1, _CHUNK_VALUES // value_count))

    def sample(self, count: int, mask: Tensor | None = None) -> FeatureSet:
        """Return at most `count` random images, among the rows of `frames` in `mask`."""
        indices = self.indices if mask is None else self.indices[mask[self.indices]]
        return replace(self, indices=indices[torch.randperm(len(indices))[:count]])


def fit_head(head: nn.Module, recipe: HeadRecipe, data: FeatureSet, card: Card) -> None:
    """Fit `head` from scratch. The result does not depend on the global random state."""
    with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        if isinstance(head, MomentHead):
            views = range(len(data.views))
            chunks = (data.load(chunk, view) for view in views for chunk in data.iterate_chunks())
            moments = torch.cat(list(map(head.compute_moments, chunks)))
            targets = torch.tensor(data.frames.targets)[data.indices.repeat(len(views))]
            fit_moment_head(head, moments, targets, card, recipe.penalty * len(views))
        elif isinstance(head, NeighborHead):
            _fit_neighbor_head(head, data, card)
        else:
            assert isinstance(head, PeakHead | ConvHead)
            _train_detectors(head, data, card, recipe.steps)
    head.eval().requires_grad_(False)


@torch.enable_grad()
def fit_moment_head(
    head: MomentHead,
    moments: Tensor,
    targets: Tensor,
    card: Card,
    penalty: float,
    other_fault_weight: float | None = None,
) -> None:
    """Fit an L2-regularized logistic regression by L-BFGS, in the principal components' basis."""
    mean, std = moments.mean(dim=0), moments.std(dim=0, correction=0)
    scale = (std + 0.1 * std.mean() + 1e-6) * math.sqrt(moments.shape[1])
    scaled = (moments - mean) / scale
    is_wide = len(scaled) < scaled.shape[1]
    variances, basis = torch.linalg.eigh(scaled @ scaled.T if is_wide else scaled.T @ scaled)
    variances = variances.clamp(min=1e-4)
    basis = scaled.T @ basis / variances.sqrt() if is_wide else basis
    basis = basis * (0.1 * variances + penalty).rsqrt()  # the loss's curvature becomes uniform
    inputs, penalties = scaled @ basis, penalty / (0.1 * variances + penalty)
    weight = torch.zeros(inputs.shape[1], len(card.classes), requires_grad=True)
    bias = torch.zeros(len(card.classes), requires_grad=True)
    bias_scale = (0.1 * len(inputs)) ** -0.5
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=80, line_search_fn="strong_wolfe")

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        logits = inputs @ weight + bias_scale * bias
        loss = compute_losses(logits, card, targets, 0, other_fault_weight).sum()
        # The prior on the bias keeps it finite for a class without images.
        loss = loss + (bias_scale * bias).square().sum() / 50
        objective: Tensor = loss + (penalties @ weight.square()).sum() / 2
        objective.backward()
        return objective

    optimizer.step(compute_objective)
    state = {"output.weight": (basis @ weight).T / scale, "output.bias": bias_scale * bias}
    head.load_state_dict(state | {"mean": mean})


def _train_detectors(head: PeakHead | ConvHead, data: FeatureSet, card: Card, steps: int) -> None:
    for layer in head.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()  # type: ignore[operator]
    nn.init.zeros_(head.output.weight)
    patch_count = data.views[0][-1][0, 0].numel()
    sample = data.sample(max(16, _WHITENING_PATCH_COUNT // patch_count))
    for projection, features in zip(head.levels, data.load(sample.indices), strict=True):
        projection.fit_whitening(features)  # type: ignore[operator]
    parameters = head.train().requires_grad_().parameters()
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=steps)
    labels = torch.tensor(data.frames.labels)[data.indices]
    targets = torch.tensor(data.frames.targets)
    weights = labels.bincount()[labels] ** -_BALANCE
    batch_size = min(BATCH_SIZE, max(2, len(labels) * 2 // 3))
    for step in range(steps):
        indices = data.indices[torch.multinomial(weights, batch_size, batch_size > len(labels))]
        batch = data.load(indices, step % len(data.views))
        logits, _ = head(batch, flag_normal(card, targets[indices]))
        optimizer.zero_grad()
        compute_loss(logits, card, targets[indices], 0.05).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def _fit_neighbor_head(head: NeighborHead, data: FeatureSet, card: Card) -> None:
    """Store a coreset of good patches, and scale the distances of images outside their group."""
    is_good = flag_normal(card, torch.tensor(data.frames.targets))
    assert is_good is not None
    head.slope.zero_()
    head.intercept.zero_()
    if not len((good := data.sample(len(is_good), is_good)).indices):
        return
    groups = torch.tensor(data.frames.groups)
    patches, patch_groups = _sample_patches(head, good, groups)
    if not head.is_cosine:
        mean, whiten = estimate_whitening(patches[:_WHITENING_PATCH_COUNT].T, power=0.25)
        head.mean.copy_(mean)
        head.whiten.copy_(whiten.T)
    patches = head.embed_patches(patches)
    selected = _select_coreset(patches, len(head.bank))
    head.bank.copy_(patches[selected])
    head.floor.copy_(1e-3 * patches[:_WHITENING_PATCH_COUNT].var(dim=0, correction=0).sum() + 1e-6)

    def score_images(images: FeatureSet) -> Tensor:
        scores = [torch.zeros(0)]
        for index in images.indices.split(1) if len(images.indices) else ():
            is_own = patch_groups[selected] == groups[index]
            penalty = _EXCLUDED * (is_own & ~is_own.all())
            scores.append(head.pool_distances(head.compute_distances(data.load(index)[0], penalty)))
        return torch.cat(scores)

    good_scores = score_images(good.sample(_REFERENCE_IMAGE_COUNT))
    head.center.copy_(good_scores.mean())
    head.spread.copy_(good_scores.std(correction=0) + 0.02)
    slope, intercept = 1.0, 0.0
    if len(faulty_scores := score_images(data.sample(_REFERENCE_IMAGE_COUNT, ~is_good))):
        # Linear discriminant analysis, with the mean of the two variances.
        scores = (faulty_scores - head.center) / head.spread
        gap, variance = float(scores.mean()), (1 + float(scores.var(correction=0))) / 2
        slope = max(0.0, gap) / variance
        intercept = -slope * min(gap / 2, 3.0)
    is_fault = torch.tensor([name != card.normal for name in card.classes])
    head.slope.copy_(slope * is_fault)
    head.intercept.copy_(intercept * is_fault)


def _sample_patches(head: NeighborHead, good: FeatureSet, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return a random sample of the patches of `good`, in random order, and their groups."""
    patch_count = good.views[0][0][0, 0].numel()
    fraction = _CORESET_CANDIDATE_COUNT / (len(good.indices) * patch_count)
    patches, patch_groups = [], []
    for chunk in good.iterate_chunks():
        is_kept = torch.rand(len(chunk), patch_count) < fraction
        patches.append(head.extract_patches(good.load(chunk)[0])[is_kept])
        patch_groups.append(groups[chunk, None].expand(-1, patch_count)[is_kept])
    order = torch.randperm(sum(map(len, patches)))
    return torch.cat(patches)[order], torch.cat(patch_groups)[order]


def _select_coreset(points: Tensor, count: int) -> Tensor:
    """Return `count` indices of `points` that cover them all, by rounds of k-means|| sampling."""
    if len(points) <= count:
        return torch.arange(count) % len(points)
    projected = (points - points.mean(dim=0)) @ torch.randn(points.shape[1], _CORESET_DIMENSIONS)
    norms = projected.square().sum(dim=1)
    distances, rounds = norms.clone(), []
    for positions in np.array_split(range(count), min(count, _CORESET_ROUND_COUNT)):
        weights = (distances / (distances.max() + 1e-12)).clamp(min=1e-3) ** 4
        rounds.append(indices := torch.multinomial(weights, len(positions)))
        nearest = torch.addmm(norms[indices], projected, projected[indices].T, alpha=-2).amin(dim=1)
        distances = torch.minimum(distances, norms + nearest)
    return torch.cat(rounds)
