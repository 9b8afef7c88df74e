"""The recipe of a blend: its backbones, and the heads on each. The fields are config keys."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, get_args

from evolens.core.errors import UsageError, require
from evolens.nets.backbones.base import STAGE_COUNT

HeadType = Literal["linear", "peaks", "conv", "cosine", "euclidean", "mean"]
NEIGHBOR_HEADS = ("cosine", "euclidean")
MIRROR_AXES = {"both": [2, 3], "horizontal": [3], "vertical": [2]}  # of an NCHW batch
MIN_SIDE = 32  # pixels


@dataclass(frozen=True)
class HeadRecipe:
    """One head.

    Args:
        type: linear is logistic regression on each channel's mean and deviation; peaks and conv
            max-pool linear and convolutional detectors; cosine and euclidean measure the distance
            to stored good patches; mean is the conventional head of a fine-tuned backbone.
        levels: The stages that it reads, among its backbone's.
        weight: The factor of its logits in the blend.
        penalty: The L2 penalty of a linear head.
        steps: The optimizer steps of a peaks or conv head.
        overlay: See `PeakHead`.
        capacity: The number of patches that a cosine or euclidean head stores.
    """

    type: HeadType
    levels: Sequence[int]
    weight: float = 1.0
    penalty: float = 0.01
    steps: int = 200
    overlay: float = 0.0
    capacity: int = 4096

    def __post_init__(self) -> None:
        types, name = get_args(HeadType), "model.backbones: a head's"
        require(self.type in types, f"{name} type", f"one of {', '.join(types)}", self.type)
        for key in ("penalty", "steps", "capacity"):
            require(getattr(self, key) > 0, f"{name} {key}", "> 0", getattr(self, key))
        require(self.weight >= 0, f"{name} weight", ">= 0", self.weight)
        is_count_valid = len(self.levels) == 1 or self.type in ("linear", "peaks", "conv")
        require(is_count_valid, f"{name} levels", f"one level for {self.type}", self.levels)


@dataclass(frozen=True)
class BackboneRecipe:
    """One backbone with its heads.

    Args:
        name: b0 to b7 for an EfficientNet, or the name of a timm model.
        size: The height and width to which the frame is resized.
        levels: The stages whose feature maps are cached.
        tiles: The rows and columns of tiles, each of which the backbone sees on its own.
        standardize: Normalize each image by its own mean and deviation, which removes exposure.
        mirror: The axes of a reflected view, which is trained on and averaged with the image.
        noisy_view: Also train the heads on a view with more or less sensor noise.
        frozen: The number of leading stages that are not trained.
    """

    name: str
    size: Sequence[int]
    levels: Sequence[int]
    heads: Sequence[HeadRecipe] = field(default_factory=list)
    tiles: Sequence[int] = (1, 1)
    standardize: bool = False
    mirror: str | None = None
    noisy_view: bool = False
    frozen: int = STAGE_COUNT

    def __post_init__(self) -> None:
        levels, name = set(self.levels), "model.backbones:"
        require(bool(levels) and levels <= {*range(1, 8)}, f"{name} levels", "1 to 7", self.levels)
        require(self.mirror in (None, *MIRROR_AXES), f"{name} mirror", "an axis", self.mirror)
        pairs = zip(self.size, self.tiles, strict=True)
        is_size_valid = all(n > 0 and side % n == 0 and side >= n * MIN_SIDE for side, n in pairs)
        expected = f"a multiple of tiles, with at least {MIN_SIDE} pixels a tile"
        require(is_size_valid and len(self.size) == 2, f"{name} size", expected, self.size)
        for head in self.heads:
            is_subset = bool(head.levels) and levels.issuperset(head.levels)
            require(is_subset, f"{name} a head's levels", f"among {self.levels}", head.levels)
            is_type_valid = (head.type == "mean") == self.is_fine_tuned
            expected = "mean exactly where stages are not frozen"
            require(is_type_valid, f"{name} a head's type", expected, head.type)

    @property
    def is_fine_tuned(self) -> bool:
        return self.frozen < max(self.levels)

    @property
    def tile_size(self) -> tuple[int, int]:
        return self.size[0] // self.tiles[0], self.size[1] // self.tiles[1]


def parse_recipes(entries: Sequence[Mapping[str, Any]]) -> list[BackboneRecipe]:
    """Convert the `backbones` of a config, or raise `UsageError`."""
    try:
        recipes = [
            BackboneRecipe(**{**entry, "heads": [HeadRecipe(**head) for head in entry["heads"]]})
            for entry in entries
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"--model.backbones has a missing or invalid entry: {error}") from None
    has_heads = bool(recipes) and all(recipe.heads for recipe in recipes)
    require(has_heads, "model.backbones", "backbones with at least one head each", entries)
    return recipes


def serialize_recipe(recipe: BackboneRecipe | HeadRecipe) -> dict[str, Any]:
    """Return the entry of a config, without the values that equal their defaults."""
    defaults = {item.name: item.default for item in fields(recipe)}
    entry = {
        key: list(value) if isinstance(value, tuple | list) else value
        for key, value in asdict(recipe).items()
        if value != defaults[key]
    }
    if isinstance(recipe, BackboneRecipe):
        del entry["heads"]
        entry["heads"] = list(map(serialize_recipe, recipe.heads))
    return entry
