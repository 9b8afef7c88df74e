"""Small textured parts, and directories of them."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter


def draw_part(seed, side=64):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(side, side)), side / 80 + 0.4)
    return np.clip(110 + 25 * noise / noise.std(), 0, 255).astype(np.uint8)


def draw_repeat(pixels, gain=1.25, shift=2):
    """Return another shot of the part in `pixels`."""
    return np.clip(np.roll(pixels, (shift, -shift), (0, 1)) * gain, 0, 255).astype(np.uint8)


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_parts(root, counts, start=0):
    """Write `counts` parts by directory, named by their seeds, which count from `start`."""
    for directory, count in counts.items():
        for seed in range(start, start + count):
            write_image(root / directory / f"{seed:03d}.png", draw_part(seed))
        start += count
    return root
