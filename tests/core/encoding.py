"""Encoders for test images, including variants that the libraries do not write."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def encode(image, format_name, **options):
    """Return the file that Pillow writes for an image or an array."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format_name, **options)
    return file.getvalue()


def encode_png_chunk(chunk_type, payload):
    checksum = struct.pack(">I", zlib.crc32(chunk_type + payload))
    return struct.pack(">I", len(payload)) + chunk_type + payload + checksum


def encode_tiff(data, shape, depth, photometric=1, byte_order="<", sample_format=1):
    """Return an uncompressed grey TIFF whose only strip is `data`."""
    tags = {256: shape[1], 257: shape[0], 258: depth, 259: 1, 262: photometric, 273: 8, 277: 1}
    tags |= {278: shape[0], 279: len(data), 339: sample_format}
    entries = b"".join(
        struct.pack(f"{byte_order}HHII", tag, 4, 1, value)
        for tag, value in tags.items()
        if value is not None
    )
    magic = b"II*\0" if byte_order == "<" else b"MM\0*"
    header = magic + struct.pack(f"{byte_order}I", 8 + len(data))
    return header + data + struct.pack(f"{byte_order}H", len(entries) // 12) + entries + bytes(4)


def encode_packed_tiff(pixels, depth, byte_order=">"):
    bits = shift_left(pixels, depth - 8)[..., None] >> np.arange(depth)[::-1] & 1
    data = np.packbits(bits.astype(np.uint8).reshape(len(pixels), -1), axis=1).tobytes()
    return encode_tiff(data, pixels.shape, depth, byte_order=byte_order)


def encode_pnm(samples, max_value):
    header = f"P{3 + samples.ndim} {samples.shape[1]} {len(samples)} {max_value}\n"
    return header.encode() + samples.astype(">u2").tobytes()


def shift_left(pixels, bit_count):
    return pixels.astype(np.uint16) << bit_count


def widen(pixels):
    """Return uint8 `pixels` scaled to the full uint16 range."""
    return pixels.astype(np.uint16) * 257


def draw_texture(seed, side=64):
    """Return a uint8 image with values from 100 to 199."""
    return np.random.default_rng(seed).integers(100, 200, (side, side), np.uint8)
