"""The nine classes of the tab camera, laid over real photographs of good parts.

    python -m benchmarks.datasets.camera_faults KOLEKTOR_DIRECTORY OUTPUT_DIRECTORY

Each photograph is used once. A fault's severity is uniform from faint to strong.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from evolens.data.tab_classes import TAB_CLASSES

FRAME_SIDE = 768
FRAMES_PER_CLASS = 150
TEST_PERIOD = 3  # every third frame of a class is a test frame


def draw_frame(photo_path, fault, rng):
    """Return a grey frame of the part in `photo_path`, with `fault`, an English class name."""

    def get_value(name, faint, strong, normal=0.0):
        return faint + rng.random() * (strong - faint) if fault == name else normal

    length = 0.6 + rng.uniform(-0.015, 0.015) + get_value("tail too long", 0.05, 0.17)
    left = get_value("out of view, left", -0.01, -0.16, rng.uniform(0.08, 0.14))
    size = round(length * FRAME_SIDE), FRAME_SIDE // 4
    photo = Image.open(photo_path).convert("F").transpose(Image.Transpose.ROTATE_90)
    part = np.asarray(photo.resize(size, Image.Resampling.BICUBIC))
    canvas = Image.new("F", (FRAME_SIDE, FRAME_SIDE), rng.uniform(9, 15))
    top = rng.uniform(0.33, 0.42)
    corner = round(left * FRAME_SIDE), round(top * FRAME_SIDE)
    canvas.paste(Image.fromarray(part * np.float32(110 / part.mean())), corner)
    scene = np.array(canvas)

    y, x = np.mgrid[:FRAME_SIDE, :FRAME_SIDE] / FRAME_SIDE
    slope = rng.choice([-1, 1]) * get_value("uneven lighting", 0.25, 0.7, rng.uniform(0, 0.05))
    scene *= np.exp(slope * (x - left - length / 2) / (length / 2))
    scene *= get_value("too dark", 0.78, 0.3, get_value("overexposed", 1.25, 2.2, 1.0))
    scene *= rng.uniform(0.93, 1.07)
    for _ in range(rng.integers(1, 5) if fault == "dirty prism" else 0):
        center_x, center_y = left + length * rng.uniform(0.05, 0.95), top + rng.uniform(0.02, 0.23)
        distance = np.hypot(x - center_x, y - center_y) / rng.uniform(0.015, 0.045)
        scene *= 1 - rng.uniform(0.25, 0.7) * np.exp(-(distance**4))
    if travel := get_value("shake", 5, 20):
        angle = rng.uniform(0, np.pi)
        offsets = travel / 2 * np.cos(np.linspace(0, np.pi, 16))
        shifts = np.outer(offsets, [np.sin(angle), np.cos(angle)]).round()
        scene = np.mean([ndimage.shift(scene, d, order=0, mode="nearest") for d in shifts], axis=0)
    scene = ndimage.gaussian_filter(scene, get_value("blurred", 1.6, 5, rng.uniform(0.4, 0.8)))
    return (scene + rng.normal(0, 2, scene.shape)).round().clip(0, 255).astype(np.uint8)


def write_dataset(kolektor_directory, output_directory):
    """Write train/ and test/ class directories from KolektorSDD2's good training parts."""
    rng = np.random.default_rng(0)
    photos = iter(rng.permutation(sorted((kolektor_directory / "train" / "good").iterdir())))
    for name, (_, fault) in TAB_CLASSES.items():
        for index in range(FRAMES_PER_CLASS):
            directory = output_directory / ("train" if index % TEST_PERIOD else "test") / name
            directory.mkdir(parents=True, exist_ok=True)
            photo = next(photos)
            frame = Image.fromarray(draw_frame(photo, fault, rng))
            frame.save(directory / f"{photo.stem}.png", compress_level=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kolektor_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    write_dataset(**vars(parser.parse_args()))
