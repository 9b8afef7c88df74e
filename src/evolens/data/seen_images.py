"""Compares scanned images with those that a model was trained and validated on."""

from collections.abc import Sequence
from dataclasses import replace

from evolens.core.card import Card
from evolens.core.console import track_progress
from evolens.data.scanning import ScannedImages
from evolens.data.settings import DataSettings
from evolens.data.signatures import Match, SignatureIndex


def apply_preprocessing(settings: DataSettings, card: Card) -> DataSettings:
    """Return `settings` with the preprocessing of `card`."""
    preprocessing = card.preprocessing
    return replace(
        settings,
        size=(preprocessing.height, preprocessing.width),
        roi=preprocessing.roi,
        bit_depth=preprocessing.bit_depth,
        letterbox=preprocessing.letterbox,
    )


def match_seen_images(
    images: ScannedImages, indices: Sequence[int], card: Card
) -> dict[int, Match]:
    """Match the rows at `indices` against `card.signatures`; empty without signatures."""
    if (cache := images.cache) is None or not card.signatures or not indices:
        return {}
    manifest, metadata = images.manifest, images.metadata
    queries = (
        (
            cache.read_thumbnail(manifest.resolve_path(manifest.rows[index])),
            metadata[index].height,
            metadata[index].width,
        )
        for index in track_progress(indices, "Looking for training images", len(indices))
    )
    return dict(zip(indices, SignatureIndex(card.signatures).match_images(queries), strict=True))
