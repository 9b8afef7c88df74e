"""Tells exact copies from images that differ in details too small for a thumbnail."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from evolens.core.decoding import ImageDecoder, Preprocessing
from evolens.core.errors import ImageError
from evolens.data.metadata import ImageMetadata, read_native_frame
from evolens.data.parallel import run_in_threads


def compute_copy_keys(
    files: Sequence[str], metadata: Sequence[ImageMetadata], bit_depth: int | None
) -> list[str]:
    """Return one key per file, equal exactly where the full-resolution 8-bit pixels are equal.

    Only files that share a thumbnail digest are read, and they are decoded only if their bytes
    differ, so keys are comparable within one call only. Where a path cannot be read, as for the
    images of an IDX file, the key is the thumbnail digest.
    """
    keys = [image.digest for image in metadata]
    indices_by_digest = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_digest[key].append(index)

    def refine_keys(indices: list[int]) -> None:
        with suppress(OSError, ImageError):
            file_hashes = [_hash_file(files[index]) for index in indices]
            distinct_files = dict(zip(file_hashes, indices, strict=True))
            if len(distinct_files) > 1:
                pixel_hashes = {
                    file_hash: _hash_pixels(files[index], bit_depth)
                    for file_hash, index in distinct_files.items()
                }
                for index, file_hash in zip(indices, file_hashes, strict=True):
                    keys[index] = pixel_hashes[file_hash]

    if collisions := [indices for indices in indices_by_digest.values() if len(indices) > 1]:
        run_in_threads(refine_keys, collisions, "Comparing copies")
    return keys


def _hash_file(file: str) -> str:
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _hash_pixels(file: str, bit_depth: int | None) -> str:
    decoder = ImageDecoder(file)
    full_size = Preprocessing(decoder.height, decoder.width, bit_depth=bit_depth)
    pixels = np.ascontiguousarray(read_native_frame(decoder, full_size))
    return f"{pixels.shape} {hashlib.sha256(pixels.data).hexdigest()}"
