"""A weighted sum of the logits of several heads, on one or more backbones."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evolens.core.decoding import Preprocessing
from evolens.nets.backbones.base import Stage
from evolens.nets.backbones.efficientnet import Variant
from evolens.nets.backbones.factory import create_backbone
from evolens.nets.base import IMAGENET_MEAN, IMAGENET_STD, Outputs, create_normalizer
from evolens.nets.classifier import run_stages
from evolens.nets.head import PeakHead, PlainHead
from evolens.nets.probes import ConvHead, MomentHead, NeighborHead
from evolens.nets.recipe import MIRROR_AXES, NEIGHBOR_HEADS, BackboneRecipe, HeadRecipe

HEAD_WIDTH = 64
FeatureFunction = Callable[[Tensor], list[Tensor]]
HeadOutputs = tuple[Tensor, Tensor | None]  # logits and maps


class Extractor(nn.Module):
    """Resizes and tiles frames, and returns a backbone's NCHW feature maps of `recipe.levels`.

    Args:
        channels: The frames' channel count.
        pretrained: Load pretrained weights, from `weight_files[recipe.name]` if it is given.
    """

    def __init__(
        self,
        recipe: BackboneRecipe,
        channels: int,
        pretrained: bool,
        weight_files: Mapping[str, str],
    ) -> None:
        super().__init__()
        self.size, self.tiles = list(recipe.size), list(recipe.tiles)
        self.levels, self.frozen_count = sorted(recipe.levels), recipe.frozen
        name, preprocessing = recipe.name, Preprocessing(*recipe.tile_size, channels)
        timm_name = None if name in get_args(Variant) else name
        stages = create_backbone(
            cast(Variant, name), timm_name, preprocessing, pretrained, weight_files.get(name)
        ).stages
        self.normalizer = create_normalizer(
            None if recipe.standardize else [IMAGENET_MEAN, IMAGENET_STD]
        )
        self.stages = nn.ModuleList(stages[: self.levels[-1]])
        self.stages[: recipe.frozen].requires_grad_(False)
        self.channels = {level: stages[level - 1].channels for level in self.levels}
        # A vision transformer has one width throughout.
        self.is_transformer = len({stage.channels for stage in stages}) == 1
        self.train()

    def extra_repr(self) -> str:
        return f"size={self.size}, tiles={self.tiles}, levels={self.levels}"

    def train(self, mode: bool = True) -> Extractor:
        super().train(mode)
        self.stages[: self.frozen_count].eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        tiles = self._split_tiles(self.normalizer(resize_images(images, self.size)))
        outputs = run_stages([tiles], self.stages, 0, self.levels)
        return [
            self._join_tiles(cast(Stage, self.stages[level - 1]).to_feature_map(output))
            for level, output in zip(self.levels, outputs, strict=True)
        ]

    def _split_tiles(self, images: Tensor) -> Tensor:
        (rows, columns), channels = self.tiles, int(images.shape[1])
        if rows * columns == 1:
            return images
        height, width = self.size[0] // rows, self.size[1] // columns
        grid = images.reshape(-1, channels, rows, height, columns, width)
        return grid.permute(0, 2, 4, 1, 3, 5).reshape(-1, channels, height, width)

    def _join_tiles(self, maps: Tensor) -> Tensor:
        (rows, columns), (channels, height, width) = self.tiles, map(int, maps.shape[1:])
        if rows * columns == 1:
            return maps
        grid = maps.reshape(-1, rows, columns, channels, height, width)
        return grid.permute(0, 3, 1, 4, 2, 5).reshape(-1, channels, rows * height, columns * width)


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize an NCHW batch. Average pooling replaces antialiasing, which ONNX export lacks."""
    sides = [*map(int, images.shape[2:])]
    factors = [max(1, round(old / new)) for old, new in zip(sides, size, strict=True)]
    if max(factors) > 1:
        images = F.avg_pool2d(images, factors, ceil_mode=True)
    is_resized = [*map(int, images.shape[2:])] == list(size)
    return images if is_resized else F.interpolate(images, list(size), mode="bilinear")


def create_head(recipe: HeadRecipe, extractor: Extractor, class_count: int) -> nn.Module:
    """Create an unfitted head for the features of `extractor`."""
    channels = [extractor.channels[level] for level in recipe.levels]
    match recipe.type:
        case "linear":
            return MomentHead(channels, class_count)
        case "peaks":
            return PeakHead(channels, class_count, HEAD_WIDTH, 0.3, 0.7, recipe.overlay)
        case "conv":
            return ConvHead(channels, class_count, HEAD_WIDTH)
        case "mean":
            neck = nn.Sequential(nn.Conv2d(channels[0], 512, 1), nn.BatchNorm2d(512), nn.SiLU())
            return PlainHead(neck, 512, class_count, 0.2)
    is_cosine = recipe.type == "cosine"
    is_smoothed = is_cosine and not extractor.is_transformer
    return NeighborHead(channels[0], class_count, recipe.capacity, is_cosine, is_smoothed)


class Branch(nn.Module):
    """One backbone and its heads. Only a fine-tuned branch ever leaves eval mode."""

    def __init__(self, recipe: BackboneRecipe, extractor: Extractor, class_count: int) -> None:
        super().__init__()
        self.recipe, self.extractor = recipe, extractor
        self.heads = nn.ModuleList(create_head(h, extractor, class_count) for h in recipe.heads)
        self.heads.requires_grad_(recipe.is_fine_tuned)
        self.train()

    def train(self, mode: bool = True) -> Branch:
        return super().train(mode and self.recipe.is_fine_tuned)

    def forward(
        self, images: Tensor, extract: FeatureFunction | None = None
    ) -> tuple[list[HeadOutputs], list[Tensor]]:
        """Return each head's outputs, and the features. `extract` substitutes for the extractor."""
        extract = extract or self.extractor
        if self.recipe.mirror and self.training:
            is_reflected = torch.rand_like(images[:, :1, :1, :1]) < 0.5
            images = torch.where(is_reflected, images.flip(MIRROR_AXES[self.recipe.mirror]), images)
        views = [extract(images)]
        if self.recipe.mirror and not self.training:
            views.append(extract(images.flip(MIRROR_AXES[self.recipe.mirror])))
        pairs = zip(self.recipe.heads, self.heads, strict=True)
        return [self.run_head(recipe, head, views) for recipe, head in pairs], views[0]

    def select_features(
        self, recipe: HeadRecipe, views: Sequence[list[Tensor]]
    ) -> list[list[Tensor]]:
        """Return the levels of each of `views` that a head reads. Neighbors need no reflection."""
        indices = [self.extractor.levels.index(level) for level in recipe.levels]
        views = views[:1] if recipe.type in NEIGHBOR_HEADS else views
        return [[features[index] for index in indices] for features in views]

    def run_head(
        self, recipe: HeadRecipe, head: nn.Module, views: Sequence[list[Tensor]]
    ) -> HeadOutputs:
        """Return the mean logits of `head` over `views`, and the maps of the first."""
        outputs = [head(features) for features in self.select_features(recipe, views)]
        return sum((x for x, _ in outputs[1:]), outputs[0][0]) / len(outputs), outputs[0][1]

    def compute_embedding(self, features: list[Tensor]) -> Tensor:
        """Return the spatial means of the levels up to the last that a head reads."""
        last_level = max(level for head in self.recipe.heads for level in head.levels)
        used = features[: self.extractor.levels.index(last_level) + 1]
        return torch.cat([x.mean(dim=(2, 3)) for x in used], dim=1)


class BlendNet(nn.Module):
    """Sums the weighted logits and maps of all heads. The first branch gives the embedding."""

    weights: Tensor  # one for each head, in order

    def __init__(self, branches: Sequence[Branch]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        weights = [head.weight for branch in branches for head in branch.recipe.heads]
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))

    def get_branches(self) -> list[Branch]:
        return cast(list[Branch], list(self.branches))

    def run_heads(
        self, images: Tensor, extractors: Sequence[FeatureFunction | None] | None = None
    ) -> tuple[list[HeadOutputs], Tensor]:
        """Return each head's outputs, and the embedding. `extractors` replace the branches' own."""
        branches = self.get_branches()
        pairs = zip(branches, extractors or [None] * len(branches), strict=True)
        results = [branch(images, extract) for branch, extract in pairs]
        outputs = [output for head_outputs, _ in results for output in head_outputs]
        return outputs, branches[0].compute_embedding(results[0][1])

    def forward(
        self, images: Tensor, extractors: Sequence[FeatureFunction | None] | None = None
    ) -> Outputs:
        outputs, embedding = self.run_heads(images, extractors)
        logits = torch.stack([logits for logits, _ in outputs], dim=2) @ self.weights
        maps = [self.weights[i] * x.relu() for i, (_, x) in enumerate(outputs) if x is not None]
        if not maps:
            return Outputs(logits, embedding)
        size = max([*map(int, x.shape[2:])] for x in maps)
        resized = [F.interpolate(x, size, mode="bilinear") for x in maps]
        return Outputs(logits, embedding, sum(resized[1:], resized[0]))
