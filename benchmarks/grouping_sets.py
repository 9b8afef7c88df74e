"""Data sets with known parts for `benchmarks.grouping`, derived from real photographs.

Every file is named `<part>_<shot>`; grouping never reads that.
"""

import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

FRAME_SIDE = 384
CAMERA_FAULTS = (
    "none",
    "dark",
    "bright",
    "defocus",
    "dirt",
    "stripes",
    "occlusion",
    "offset",
    "vignette",
)


def link_file(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)
    destination.symlink_to(Path(source).resolve())


def save_image(image, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    image.save(destination, compress_level=1)


def link_random_split(output_directory, samples, train_fraction=0.75, seed=0):
    """Link `samples`, pairs of file and label, into a random train/ and test/ split."""
    samples = sorted(samples)
    random.Random(seed).shuffle(samples)
    for index, (file, label) in enumerate(samples):
        split = "train" if index < train_fraction * len(samples) else "test"
        link_file(file, output_directory / split / label / file.name)


def draw_fixture():
    """A static background with texture and screws, as a fixed camera sees it."""
    rng = np.random.default_rng(0)
    texture = Image.fromarray(rng.integers(50, 90, (FRAME_SIDE // 4,) * 2, np.uint8))
    fixture = texture.resize((FRAME_SIDE, FRAME_SIDE), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(fixture)
    for x, y in rng.uniform(0, FRAME_SIDE, (30, 2)):
        canvas.ellipse((x, y, x + 14, y + 14), fill=170, outline=20, width=2)
    return fixture


def apply_camera_fault(frame, fault):
    """Apply `fault` to a grey frame. A fault looks the same in every frame."""
    if fault in ("dark", "bright"):
        return ImageEnhance.Brightness(frame).enhance(0.3 if fault == "dark" else 2.2)
    if fault == "defocus":
        return frame.filter(ImageFilter.GaussianBlur(4))
    pixels = np.asarray(frame, np.float32)
    y, x = np.mgrid[:FRAME_SIDE, :FRAME_SIDE] / FRAME_SIDE
    if fault == "dirt":
        for center_x, center_y, radius in np.random.default_rng(1).random((60, 3)):
            distance = np.hypot(x - center_x, y - center_y) / (0.005 + 0.02 * radius)
            pixels *= 1 - 0.7 * np.exp(-(distance**2))
    elif fault == "stripes":
        pixels *= 1 + 0.3 * np.sin(90 * y)
    elif fault == "occlusion":
        pixels[x + y < 0.9] = 10
    elif fault == "vignette":
        pixels *= np.exp(-5 * ((x - 0.5) ** 2 + (y - 0.5) ** 2))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_camera_faults(output_directory, photos):
    """Write each photo once, on one fixture, under one of nine faults, with a 75/25 split."""
    fixture, rng = draw_fixture(), np.random.default_rng(0)
    for index, photo in enumerate(photos):
        fault = CAMERA_FAULTS[index % len(CAMERA_FAULTS)]
        frame = fixture.copy()
        left, top = rng.integers(-2, 3, 2).tolist()
        part = Image.open(photo).convert("L").resize((120, 320), Image.Resampling.BILINEAR)
        frame.paste(part, (132 + left + 70 * (fault == "offset"), 32 + top))
        pixels = np.asarray(apply_camera_fault(frame, fault)) + rng.normal(0, 1.5, frame.size)
        split = "train" if rng.random() < 0.75 else "test"
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        save_image(image, output_directory / split / fault / f"{index}_0.png")


def augment_image(image, rng):
    """A random crop of up to 10% a side, a random flip, a gain and noise."""
    left, top, right, bottom = rng.uniform(0, 0.1, 4) * np.tile(image.size, 2)
    pixels = np.asarray(image.crop((left, top, image.width - right, image.height - bottom)))
    pixels = pixels[:: rng.choice((1, -1)), :: rng.choice((1, -1))]
    pixels = pixels * rng.uniform(0.85, 1.15) + rng.normal(0, 2, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_oversampled(output_directory, samples, copy_count=4):
    """Add `copy_count` augmented copies of each of `samples`, then split 75/25 by image."""
    rng = np.random.default_rng(0)
    for part, (file, label) in enumerate(samples):
        original = Image.open(file).convert("L")
        original.thumbnail((640, 640))
        for shot in range(1 + copy_count):
            split = "train" if rng.random() < 0.75 else "test"
            image = augment_image(original, rng) if shot else original
            save_image(image, output_directory / split / label / f"{part}_{shot}.png")
