"""Loading against only the decoding of the same files, and how it grows with the image count.

python -m benchmarks.loading [--frames 200] [--small 5000]

Each load runs in a new process. A first pass audits, groups, splits and fills an empty cache.
"""

import argparse
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import imagecodecs
from PIL import Image

from benchmarks.common import OUTPUT_DIRECTORY, get_tab_frames, print_table
from evolens.data.layouts.idx import read_idx
from evolens.data.pipeline import load_dataset
from evolens.data.settings import DataSettings
from evolens.data.sources import MNIST


def measure_load(settings, cache):
    os.environ["EVOLENS_CACHE"] = cache
    start = time.perf_counter()
    rows = load_dataset(settings).manifest.rows
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return seconds, peak, len({row.group for row in rows})


def measure_cold_and_warm(settings):
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        (first, peak, groups), (second, _, _) = pool.map(measure_load, [settings] * 2, [cache] * 2)
    return {"First pass s": first, "Second run s": second, "Peak MB": peak, "Groups": groups}


def measure_decoding(files):
    """On all cores, with the faster of two decoders."""

    def measure_seconds(decode):
        start = time.perf_counter()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(decode, files))
        return time.perf_counter() - start

    return min(
        measure_seconds(lambda file: imagecodecs.png_decode(file.read_bytes()).shape),
        measure_seconds(lambda file: bool(Image.open(file).load())),
    )


def write_digits(count):
    """The first MNIST digits as PNG files in class directories."""
    directory = OUTPUT_DIRECTORY / f"digits-{count}"
    if not (directory / ".done").exists():
        idx = read_idx(MNIST)
        for index, row in enumerate(idx.manifest.rows[:count]):
            (directory / row.label).mkdir(parents=True, exist_ok=True)
            png = imagecodecs.png_encode(idx.get_image(row.path))
            (directory / row.label / f"{index}.png").write_bytes(png)
        (directory / ".done").touch()
    return directory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=200, help="3000 px frames")
    parser.add_argument("--small", type=int, default=5000, help="small images; then ten times more")
    args = parser.parse_args()

    directory = get_tab_frames(args.frames)
    decoding_seconds = measure_decoding(sorted(directory.rglob("*.png")))
    row = measure_cold_and_warm(DataSettings(root=str(directory), size=448))
    data = f"{args.frames} synthetic 3000 px PNGs to 448 px"
    print_table(
        [
            {
                "Data": data,
                "Decoding s": decoding_seconds,
                **row,
                "Of decoding rate": decoding_seconds / row["First pass s"],
            }
        ]
    )
    print_table(
        [
            {
                "28 px PNGs": count,
                **measure_cold_and_warm(DataSettings(root=str(write_digits(count)))),
            }
            for count in (args.small, 10 * args.small)
        ]
    )


if __name__ == "__main__":
    main()
