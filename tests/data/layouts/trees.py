"""Small directory trees of images and masks."""

import zlib
from collections import Counter

import numpy as np
from PIL import Image

from evolens.data.layouts.reader import read_layout


def draw_texture(key, side=32):
    """Return random grey pixels that depend only on `key`."""
    rng = np.random.default_rng(zlib.crc32(str(key).encode()))
    return rng.integers(60, 200, (side, side), np.uint8)


def draw_mask(key, side=32):
    """Return a binary mask that is never blank."""
    blocks = draw_texture(key, side // 8) > 150
    blocks[0, 0] = True
    return np.kron(blocks, np.full((8, 8), 255)).astype(np.uint8)


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_images(root, directories, count=2, name="{}.png", draw=draw_texture):
    """Write `count` distinct images, named by `name` and their index, into each directory."""
    for directory in directories:
        for index in range(count):
            path = f"{directory}/{name.format(index)}"
            save_image(root / path, draw(path))
    return root


def write_lines(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def summarize_layout(root, **options):
    """Return the image counts by "split/label", and the items of the findings by kind."""
    manifest, findings = read_layout(root, **options)
    counts = Counter(f"{row.split}/{row.label}" for row in manifest.rows)
    return dict(counts), {finding.kind: list(finding.items) for finding in findings}
