"""Thumbnails of frames, and heat map overlays."""

import base64
import io

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from evolens.core.decision import Floats
from evolens.core.decoding import Pixels
from evolens.runtime.regions import REGION_THRESHOLD, FloatBox, compute_evidence

_LOW_COLOR, _HIGH_COLOR = np.array([(230, 40, 20), (255, 220, 40)], np.float32)
_PEAK_OPACITY = 0.5  # the fault must stay visible under the overlay
_MIN_OUTLINE_SIDE = 48  # in a smaller image, the outline would hide the region


def blend_evidence(
    image: Image.Image, evidence: Floats, cell_box: FloatBox | None = None, outline: bool = True
) -> Image.Image:
    """Draw a map from `compute_evidence`, shape `(rows, columns)`, over `image`.

    The image is converted to grey, so that all colour is evidence, whatever the part's colour.

    Args:
        cell_box: The part of the map that covers `image`, in cells; by default all of it.
        outline: Trace each region in white and black, of which one contrasts with any background.
    """
    resized = Image.fromarray(evidence).resize(image.size, Image.Resampling.BICUBIC, cell_box)
    level = np.asarray(resized).clip(0, 1)[..., None]
    alpha, color = _PEAK_OPACITY * level**1.5, _LOW_COLOR + level * (_HIGH_COLOR - _LOW_COLOR)
    blend = (1 - alpha) * np.asarray(image.convert("L"))[..., None] + alpha * color
    overlay = Image.fromarray(blend.round().astype(np.uint8))
    if outline and min(image.size) >= _MIN_OUTLINE_SIDE:
        mask = Image.fromarray(level[..., 0] >= REGION_THRESHOLD).convert("L")
        for outline_color in ("white", "black"):
            dilated = mask.filter(ImageFilter.BoxBlur(1)).point([0] + [255] * 255)
            overlay.paste(outline_color, mask=ImageChops.subtract(dilated, mask))
            mask = dilated
    return overlay


def render_overlay(pixels: Pixels, class_map: Floats | None = None, size: int = 256) -> Image.Image:
    """Shrink `pixels`, shape `(height, width, channels)`, to at most `size` pixels a side.

    `class_map`, shape `(rows, columns)`, is stretched over the result and blended in.
    """
    image = convert_to_image(pixels)
    image.thumbnail((size, size))
    if class_map is None:
        return image
    return blend_evidence(image, compute_evidence(class_map[None])[0])


def render_thumbnail(pixels: Pixels, class_map: Floats | None = None, size: int = 256) -> str:
    """Return the result of `render_overlay` as a JPEG data URI."""
    buffer = io.BytesIO()
    render_overlay(pixels, class_map, size).save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode("ascii")


def convert_to_image(pixels: Pixels) -> Image.Image:
    """Convert `pixels`, shape `(height, width, 1 or 3)`, to an L or RGB image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
