"""Writing camera frames as PNG."""

from imagecodecs import PNG, png_encode

from evolens.core.decoding import Pixels


def encode_png(frame: Pixels) -> bytes:
    """Encode `frame` with run-length matching, which is faster and smaller for sensor noise."""
    return bytes(png_encode(frame, 1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.SUB))
