"""Harmless changes: deterministic perturbations of a source image that alter no label."""

import io
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from evolens.core.card import Card
from evolens.core.decision import Floats, Ints
from evolens.core.decoding import ImageDecoder, Pixels, Preprocessing, read_frame
from evolens.core.errors import ImageError
from evolens.data.frames import Frames
from evolens.data.parallel import WORKERS
from evolens.evaluation.novelty import PerturbedEmbeddings

_MAX_WORKING_SIDE = 1024  # pixels; a larger source is reduced first, which bounds the cost
_MAX_FRAME_ERROR = 4  # mean grey levels between a frame and its file's, from resampling twice
COPY_COUNT = 56  # perturbed copies for the out-of-distribution detector; each is a forward pass
_MAX_COPY_STRENGTH = 1.5


def _reencode(image_format: str, image: Image.Image, strength: float) -> Image.Image:
    buffer = io.BytesIO()
    # `method` is WebP's encoding effort.
    image.save(buffer, image_format, quality=round(100 - 25 * strength), method=1)
    return Image.open(buffer).convert(image.mode)


def _reduce_resolution(image: Image.Image, strength: float) -> Image.Image:
    width, height = (max(1, round(side * (1 - strength / 3))) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _add_noise(image: Image.Image, strength: float) -> Image.Image:
    pixels = np.asarray(image)
    noise = np.random.default_rng(zlib.crc32(pixels)).standard_normal(pixels.shape, np.float32)
    return Image.fromarray(np.rint(pixels + 5 * strength * noise).clip(0, 255).astype(np.uint8))


def _blur(image: Image.Image, strength: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(strength))


def _scale_brightness(step: float, image: Image.Image, strength: float) -> Image.Image:
    return image.point(lambda value: min(255, round(value * (1 + step * strength))))


class Perturbation(NamedTuple):
    """One harmless change. `description` states its size at strength 1."""

    description: str
    apply: Callable[[Image.Image, float], Image.Image]  # of an image and a strength
    is_per_pixel: bool = False  # its effect shrinks by the factor that the source is reduced by


# The names are stored in cards and in metrics.json.
PERTURBATIONS = {
    "jpeg": Perturbation("JPEG, quality 75", partial(_reencode, "JPEG")),
    "webp": Perturbation("Lossy WebP, quality 75", partial(_reencode, "WEBP")),
    "resolution": Perturbation("2/3 of the resolution", _reduce_resolution),
    "noise": Perturbation("Noise of 5 grey levels", _add_noise, is_per_pixel=True),
    "blur": Perturbation("Blur of 1 pixel", _blur, is_per_pixel=True),
    "darker": Perturbation("10% darker", partial(_scale_brightness, -0.1)),
    "brighter": Perturbation("10% brighter", partial(_scale_brightness, 0.1)),
}
CAMERA_CHANGES = ("jpeg", "webp", "resolution", "noise")  # harmless for every task
SURFACE_CHANGES = tuple(PERTURBATIONS)  # where neither focus nor exposure is a label


def get_harmless_changes(card: Card) -> tuple[str, ...]:
    """Return the names of the perturbations that the model of `card` should tolerate."""
    names = card.harmless_changes or CAMERA_CHANGES
    # A model with a `roi` refuses frames of another size.
    return tuple(name for name in names if name != "resolution" or not card.preprocessing.roi)


def embed_perturbed_copies(
    card: Card, frames: Frames, indices: Ints, embed: Callable[[Pixels], Floats]
) -> PerturbedEmbeddings:
    """Return what `fit_novelty` needs to tolerate the harmless changes of `card`.

    Args:
        card: Supplies the harmless changes and the preprocessing.
        frames: The training split.
        indices: The frames whose embeddings the detector is fitted on, in that order.
        embed: Returns the embeddings of network inputs. It is called once.
    """
    rng, names = np.random.default_rng(0), get_harmless_changes(card)
    sources = np.sort(rng.permutation(len(indices))[: COPY_COUNT // 2])
    strengths = rng.uniform(1, _MAX_COPY_STRENGTH, COPY_COUNT).tolist()
    changes = [
        [(names[number % len(names)], strengths[number]) for number in numbers]
        for numbers in np.array_split(np.arange(COPY_COUNT), len(sources))
    ]
    copies = perturb_frames(frames, indices[sources].tolist(), changes, card.preprocessing)
    outliers = _create_outliers(card, rng)
    embedding = embed(np.concatenate([copies, outliers]))
    source_indices = np.repeat(sources, list(map(len, changes)))
    return PerturbedEmbeddings(embedding[:COPY_COUNT], source_indices, embedding[COPY_COUNT:])


def _create_outliers(card: Card, rng: np.random.Generator) -> Pixels:
    """Return blank and noise frames at three grey levels."""
    preprocessing = card.preprocessing
    noise = rng.standard_normal((preprocessing.height, preprocessing.width, 1))
    images = [level + std * noise for level in (16, 128, 240) for std in (0, 30)]
    return np.clip(images, 0, 255).astype(np.uint8).repeat(preprocessing.channels, axis=3)


def perturb_frames(
    frames: Frames,
    indices: Sequence[int],
    changes: Sequence[Sequence[tuple[str, float]]],
    preprocessing: Preprocessing,
) -> Pixels:
    """Return perturbed copies of the `frames` at `indices`, as network inputs.

    `changes` holds, for each index, the name and the strength of each of its copies. The result
    has the copies in that order, with shape `(copy_count, height, width, channels)`.
    """
    array_preprocessing = replace(preprocessing, roi=None, bit_depth=None)

    def create_copies(index: int, image_changes: Sequence[tuple[str, float]]) -> list[Pixels]:
        image, scale = _read_source(frames.paths[index], frames.pixels[index], preprocessing)
        copies = []
        for name, strength in image_changes:
            _, apply, is_per_pixel = PERTURBATIONS[name]
            perturbed = apply(image, strength * scale if is_per_pixel else strength)
            copies.append(read_frame(np.asarray(perturbed), array_preprocessing))
        return copies

    with ThreadPoolExecutor(WORKERS) as pool:
        batches = pool.map(create_copies, indices, changes)
        return np.stack([frame for batch in batches for frame in batch])


def _read_source(
    path: str, frame: Pixels, preprocessing: Preprocessing
) -> tuple[Image.Image, float]:
    """Return the 8-bit `roi` of the file at `path`, and the scale at which it was read.

    `frame` is its own source if no file gives it, as for arrays and custom data modules.
    """
    with suppress(ImageError):
        decoder = ImageDecoder(path)
        left, top, right, bottom = preprocessing.roi or (0, 0, decoder.width, decoder.height)
        height, width = bottom - top, right - left
        # Each axis keeps at least twice the network's resolution.
        min_scale = 2 * max(preprocessing.height / height, preprocessing.width / width)
        scale = min(1, max(_MAX_WORKING_SIDE / max(height, width), min_scale))
        height, width = (max(1, round(side * scale)) for side in (height, width))
        channels = 1 if decoder.grey else preprocessing.channels
        source = decoder.decode_frame(
            replace(preprocessing, height=height, width=width, channels=channels, letterbox=False)
        )
        source_frame = read_frame(source, replace(preprocessing, roi=None, bit_depth=None))
        if np.abs(source_frame.astype(np.int16) - frame).mean() <= _MAX_FRAME_ERROR:
            return _convert_to_image(source), scale
    return _convert_to_image(frame), 1


def _convert_to_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
