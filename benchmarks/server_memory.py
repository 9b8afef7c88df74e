"""The peak memory of `serve` under huge images, and the latency of an ordinary frame meanwhile.

python -m benchmarks.server_memory model.onnx

Each scenario gets a new server with the default limits, on loopback. Linux only.
"""

import argparse
import io
import re
import struct
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import print_table
from benchmarks.serving import run_server

CHANNELS_TO_COLOR_TYPE = {1: 0, 3: 2, 4: 6}


def encode_black_png(width, height, channel_count, bit_depth):
    """Encode a black image without holding its pixels, by repeating one compressed strip."""

    def encode_chunk(chunk_type, data):
        checksum = zlib.crc32(chunk_type + data)
        return len(data).to_bytes(4) + chunk_type + data + checksum.to_bytes(4)

    strip_count, remainder = divmod(height, 100)
    assert remainder == 0, f"height must be a multiple of 100, got {height}"
    strip = bytes(100 * (1 + width * channel_count * bit_depth // 8))
    compressor = zlib.compressobj(9, wbits=-15)
    blocks = compressor.compress(strip) + compressor.flush(zlib.Z_FULL_FLUSH)
    adler32_of_zeros = (len(strip) * strip_count % 65521) << 16 | 1
    stream = b"\x78\xda" + blocks * strip_count + compressor.flush() + adler32_of_zeros.to_bytes(4)
    header = struct.pack(">IIBB3x", width, height, bit_depth, CHANNELS_TO_COLOR_TYPE[channel_count])
    chunks = [(b"IHDR", header), (b"IDAT", stream), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks)


def encode_grey_bmp(side):
    buffer = io.BytesIO()
    Image.fromarray(np.full((side, side), 120, np.uint8)).save(buffer, "BMP")
    return buffer.getvalue()


def create_scenarios():
    """Return the bodies that each scenario sends at once."""
    largest = encode_black_png(16384, 30000, 1, 16)
    return {
        "no load": [],
        "2 x 490 Mpx 16-bit RGBA": [encode_black_png(16384, 29900, 4, 16)] * 2,
        "2 x 98 Mpx 16-bit RGBA": [encode_black_png(9900, 9900, 4, 16)] * 2,
        "2 x 260 Mpx RGB": [encode_black_png(16384, 15900, 3, 8)] * 2,
        "2 x 16384 x 30000 grey": [encode_black_png(16384, 30000, 1, 8)] * 2,
        "2 x 16384 x 30000 16-bit grey": [largest] * 2,
        "31 x 63 MB BMP": [encode_grey_bmp(8120)] * 31,
        "all pools full": [largest.ljust(63 * 2**20, b"\0")] * 3
        + [encode_grey_bmp(4000), encode_black_png(4000, 4000, 3, 8)] * 14,
    }


def measure_scenario(model, bodies, ordinary_frame):
    with run_server(model) as (client, process), ThreadPoolExecutor(32) as executor:
        client.headers["Connection"] = "close"  # reuse could race with the keep-alive timeout
        # As forms, which cost the server one more copy than plain bodies.
        futures = [executor.submit(client.post, "/predict", files={"file": b}) for b in bodies]
        latencies = []
        while len(latencies) < 3 or not all(future.done() for future in futures):
            time.sleep(0.2)
            start = time.perf_counter()
            client.post("/predict", content=ordinary_frame).raise_for_status()
            latencies.append(time.perf_counter() - start)
        process_status = Path(f"/proc/{process.pid}/status").read_text()
    statuses = Counter(future.result().status_code for future in futures)
    return {
        "statuses": ", ".join(f"{count} x {status}" for status, count in sorted(statuses.items())),
        "peak RSS, MiB": int(re.search(r"VmHWM:\s*(\d+)", process_status)[1]) // 1024,
        "ordinary frame, median s": float(np.median(latencies)),
        "ordinary frame, max s": max(latencies),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    model, ordinary_frame = parser.parse_args().model, encode_grey_bmp(1000)
    print_table(
        [
            {"scenario": name} | measure_scenario(model, bodies, ordinary_frame)
            for name, bodies in create_scenarios().items()
        ]
    )


if __name__ == "__main__":
    main()
