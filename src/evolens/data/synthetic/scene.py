"""One synthetic battery tab under a line camera. Lengths are fractions of the frame's side.

From left to right a part shows its cell, a strip of sealing tape, a welded plate and the tail.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from evolens.core.decoding import Box, Pixels

Plane = NDArray[Any]  # of float32, which NumPy's types lose in arithmetic

# For each fault: the field of `Conditions` that it changes, that field's range in other classes,
# and its range from the weakest to the strongest fault. The two ranges do not overlap.
FAULTS = {
    "daguang": ("slope", (0.0, 0.07), (0.24, 0.9)),
    "doudong": ("shake", (0.0, 0.001), (0.009, 0.04)),
    "guoan": ("gain", (0.86, 1.14), (0.66, 0.22)),
    "guobao": ("gain", (0.86, 1.14), (1.45, 2.7)),
    "mohu": ("blur", (0.0004, 0.0009), (0.0022, 0.009)),
    "weibuguoda": ("tail", (0.11, 0.16), (0.185, 0.28)),
    "zangwu": ("dirt", (0.0, 0.0), (0.24, 0.75)),
    "zuochao": ("left", (0.04, 0.11), (-0.025, -0.22)),
}


@dataclass(frozen=True)
class Conditions:
    """The parameters that determine a frame's class."""

    slope: float  # log ratio of the illumination at the part's edge to that at its center
    shake: float  # distance moved during the exposure
    gain: float
    blur: float  # standard deviation of the point spread function
    tail: float
    dirt: float  # fraction of the light that the darkest smudge blocks
    left: float  # x coordinate of the cell's left edge

    @staticmethod
    def sample(label: str, rng: Generator, second_fault: str = "") -> Conditions:
        """Sample nominal values, except for the fields that `label` and `second_fault` change."""
        values = {name: rng.uniform(*nominal_range) for name, nominal_range, _ in FAULTS.values()}
        for name, _, (weakest, strongest) in filter(None, map(FAULTS.get, (label, second_fault))):
            # Weak faults are more frequent, as on a real line.
            values[name] = weakest + (strongest - weakest) * rng.random() ** 1.5
        return Conditions(**values)


def draw_frame(
    label: str, part_seed: tuple[int, ...], shot_index: int, size: int, second_fault: str = ""
) -> Pixels:
    """Render the part with `part_seed`. Each `shot_index` has its own exposure and position."""
    rng = np.random.default_rng([*part_seed, 0])
    shot_rng = np.random.default_rng([*part_seed, 1 + shot_index])
    conditions = Conditions.sample(label, rng, second_fault)
    gain = Conditions.sample(label, shot_rng, second_fault).gain
    side = min(max(size, 256), 1024)  # optical resolution; only sensor noise is finer

    # For speed, only the band of rows that contains the part is rendered.
    top = int(_VERTICAL_MARGIN * side)
    surface, length = _render_surface(conditions.tail, side, top, rng)
    jitter = shot_rng.uniform(-0.006, 0.006, 2)
    left, center_y = jitter + np.array([conditions.left, rng.uniform(0.44, 0.56)])
    row_offset, subpixel_offset = divmod((center_y - 0.5) * side, 1)
    transformed = Image.fromarray(surface).rotate(
        rng.uniform(-2, 2),
        Image.Resampling.BILINEAR,
        center=(_LEFT_MARGIN * side, side / 2 - top),
        translate=((left - _LEFT_MARGIN) * side, subpixel_offset),
    )
    scene = _render_fixture(side, shot_rng)
    band = scene[top + int(row_offset) :][: len(surface)]
    np.maximum(np.asarray(transformed), band, out=band)
    center = left + length / 2, center_y
    scene *= _render_illumination(conditions.slope, center, length, side, rng) * gain
    scene = _apply_motion_blur(scene, conditions.shake * side, rng)
    if conditions.dirt:
        span = max(left, 0) + 0.05, left + length - 0.03
        _add_smudges(scene, conditions.dirt, span, center_y, rng)

    image = Image.fromarray(np.clip(scene, 0, 255).astype(np.uint8))
    image = image.filter(ImageFilter.GaussianBlur(conditions.blur * side))
    image = image.resize((size, size), Image.Resampling.BICUBIC)
    return _add_sensor_noise(np.asarray(image), shot_rng)


_LEFT_MARGIN = 0.02  # x coordinate of a part's left edge on its canvas
_VERTICAL_MARGIN = 0.21  # empty fraction of that canvas at the top and at the bottom


def _render_surface(tail: float, side: int, top: int, rng: Generator) -> tuple[Plane, float]:
    """Return an evenly lit part, without `top` rows at either end, and its length."""
    canvas = Image.new("L", (side, side))
    canvas_draw, uniform = ImageDraw.Draw(canvas), rng.uniform

    def draw_box(
        x: float, y: float, width: float, height: float, grey: float, radius: float
    ) -> None:
        x, y = x + _LEFT_MARGIN, y + 0.5 - height / 2
        corners = [round(side * value) for value in (x, y, x + width, y + height)]
        canvas_draw.rounded_rectangle(corners, int(radius * side), fill=round(grey))

    cell, tape, plate = uniform(0.30, 0.36), uniform(0.05, 0.065), uniform(0.13, 0.16)
    cell_height, tab_height = uniform(0.40, 0.50), uniform(0.15, 0.20)
    pouch_level, metal_level, tab_offset = uniform(88, 102), uniform(160, 174), uniform(-0.02, 0.02)
    length = cell + tape + plate + tail
    tab_x, tab_radius = cell - 0.01, uniform(0.004, 0.025)
    draw_box(tab_x, tab_offset, length - cell + 0.01, tab_height, metal_level, tab_radius)
    plate_x, plate_height = cell + tape + 0.012, tab_height + uniform(0.03, 0.06)
    draw_box(plate_x, tab_offset, plate - 0.012, plate_height, metal_level * 0.76, 0.006)
    tape_height, tape_level = tab_height + uniform(0.07, 0.12), uniform(188, 204)
    draw_box(tab_x, tab_offset, tape + 0.01, tape_height, tape_level, 0.004)
    draw_box(0, 0, cell, cell_height, pouch_level * 0.72, 0.02)
    draw_box(0.018, 0, cell - 0.05, cell_height - 0.04, pouch_level, 0.03)
    crimp_pitch = uniform(0.011, 0.016)
    for y in np.arange(0.02 - cell_height / 2, cell_height / 2 - 0.02, crimp_pitch):
        draw_box(cell - 0.024, y, 0.017, 0.003, pouch_level * 1.15, 0)

    columns, rows, dot = rng.integers(3, 6), rng.integers(4, 8), uniform(0.011, 0.016)
    for x in np.linspace(cell + tape + 0.028, cell + tape + plate - 0.03, columns):
        for y in np.linspace(tab_offset - tab_height * 0.42, tab_offset + tab_height * 0.42, rows):
            dot_x, dot_y = x + uniform(-0.002, 0.002), y + uniform(-0.002, 0.002)
            draw_box(dot_x, dot_y, dot, dot, uniform(55, 95), dot / 2)
            draw_box(dot_x + dot / 3, dot_y - dot / 8, dot / 3, dot / 3, uniform(150, 215), dot / 6)

    module, code_x = 0.007, uniform(0.04, cell - 0.16)
    code_y = uniform(0.05 - cell_height / 2, cell_height / 2 - 0.16)
    for column, row in np.argwhere(rng.random((12, 12)) < 0.5):  # the part's printed code
        module_x, module_y = code_x + column * module, code_y + row * module
        draw_box(module_x, module_y, module, module, pouch_level * 0.4, 0)
    for column in np.flatnonzero(rng.random(20) < 0.7):
        draw_box(x + column * 0.006, y + 0.105, 0.003, 0.014, pouch_level * 0.45, 0)

    marks = Image.new("L", (side, side), 128)
    marks_draw = ImageDraw.Draw(marks)
    for _ in range(rng.integers(6, 22)):  # scratches and pits, which good parts have too
        start = np.array([uniform(_LEFT_MARGIN, length), 0.5 + rng.normal(0, 0.09)])
        end = start + rng.normal(0, (0.035, 0.015)) * rng.choice([0.06, 1])
        shade = 128 + round(rng.choice([-1, 1]) * uniform(10, 34))
        marks_draw.line([*start * side, *end * side], shade, max(1, round(side / 600)))

    seam, bottom = round((_LEFT_MARGIN + cell) * side), side - top
    band = (0, top, side, bottom)
    cell_box, metal_box = (0, top, seam, bottom), (seam, top, side, bottom)
    grain = np.asarray(marks.crop(band), np.float32) / 128
    grain += _sample_noise((14, 14), uniform(0.015, 0.035), side, rng, band)
    grain[:, :seam] += _sample_noise((150, 150), uniform(0.02, 0.05), side, rng, cell_box)
    # Rolled metal has a grain along the part.
    grain[:, seam:] += _sample_noise((420, 18), uniform(0.025, 0.06), side, rng, metal_box)
    return np.asarray(canvas.crop(band)) * grain, length


def _sample_noise(
    shape: tuple[int, int], deviation: float, side: int, rng: Generator, box: Box | None = None
) -> Plane:
    """Return Gaussian noise of `shape`, upsampled to `side` pixels and cropped to `box`."""
    coarse = Image.fromarray(rng.standard_normal(shape, np.float32) * np.float32(deviation))
    left, top, right, bottom = box or (0, 0, side, side)
    y_scale, x_scale = shape[0] / side, shape[1] / side
    source_box = left * x_scale, top * y_scale, right * x_scale, bottom * y_scale
    size = right - left, bottom - top
    return np.asarray(coarse.resize(size, Image.Resampling.BILINEAR, source_box))


def _create_axis(side: int) -> Plane:
    return np.linspace(0, 1, side, dtype=np.float32)


def _render_fixture(side: int, rng: Generator) -> Plane:
    """Return the dark carrier behind the part, with its two rails."""
    distance = np.abs(_create_axis(side) - rng.uniform(0.49, 0.51))
    rails = (distance > 0.38) & (distance < 0.42)
    grey = rng.uniform(5, 11) + rng.uniform(6, 14) * rails
    carrier: Plane = (1 + _sample_noise((6, 6), 0.12, side, rng)) * grey.astype(np.float32)[:, None]
    return carrier


def _render_illumination(
    slope: float, center: tuple[float, float], length: float, side: int, rng: Generator
) -> Plane:
    angle, vignette = rng.uniform(0, 2 * np.pi), rng.uniform(0.05, 0.25)
    axis = _create_axis(side)
    x_gain, y_gain = (
        np.exp(slope * component * (axis - origin) / half_extent - vignette * (axis - 0.5) ** 2)
        for component, origin, half_extent in zip(
            (np.cos(angle), np.sin(angle)), center, (length / 2, 0.2), strict=True
        )
    )
    return np.outer(y_gain.astype(np.float32), x_gain.astype(np.float32))


def _apply_motion_blur(scene: Plane, distance: float, rng: Generator) -> Plane:
    """Average over a sinusoidal motion of `distance` pixels. Unlike defocus, it doubles edges."""
    angle, side, pad = rng.uniform(0, np.pi), len(scene), round(distance / 2)
    if pad == 0:
        return scene
    padded, total = np.pad(scene, pad, mode="edge"), np.zeros_like(scene)
    offsets = np.cos(np.linspace(0, np.pi, 24)) * distance / 2
    for offset in offsets:
        x, y = pad + round(offset * np.cos(angle)), pad + round(offset * np.sin(angle))
        total += padded[y : y + side, x : x + side]
    return total / len(offsets)


def _add_smudges(
    scene: Plane, dirt: float, span: tuple[float, float], center_y: float, rng: Generator
) -> None:
    """Add defocused smudges to `scene` in place. The darkest one always overlaps the part."""
    axis, edge_noise = _create_axis(len(scene)), 1 + _sample_noise((48, 48), 0.22, len(scene), rng)
    for index in range(1 + rng.poisson(1 + 7 * dirt)):
        x, y = rng.uniform(*span), center_y + rng.uniform(-1, 1) * (0.25 if index else 0.045)
        width, height = (0.014 + 0.035 * dirt * rng.random()) * rng.uniform(0.8, 1.5, 2)
        region = np.ix_(np.abs(axis - y) < 3 * height, np.abs(axis - x) < 3 * width)
        rows, columns = axis[region[0]], axis[region[1]]
        squared_radius = ((rows - y) / height) ** 2 + ((columns - x) / width) ** 2
        opacity = np.exp(-((squared_radius * edge_noise[region] ** 2) ** 2))
        depth = dirt * (rng.uniform(0.5, 1) if index else 1)
        scene[region] += opacity * depth * (14 - scene[region])  # 14 is scattered light


def _add_sensor_noise(irradiance: Pixels, rng: Generator) -> Pixels:
    """Add read noise and shot noise, in bands of rows to limit memory use."""
    deviation = np.sqrt(0.3 + rng.uniform(0.02, 0.05) * np.arange(256)).astype(np.float32)
    deviation[255] = 0  # saturated pixels
    frame = np.empty_like(irradiance)
    for top in range(0, len(irradiance), 128):
        band = irradiance[top : top + 128]
        noisy = rng.standard_normal(band.shape, np.float32) * deviation.take(band) + band
        frame[top : top + 128] = np.clip(noisy + 0.5, 0, 255)
    return frame
