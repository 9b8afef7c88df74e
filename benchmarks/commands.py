"""Every command and interface from a new process, on a small and a ten times larger input.

    python -m benchmarks.commands

The frames are synthetic 1024 px PNGs of a seed that nothing was tuned on. Each time is listed with
its lower bound: what the libraries alone take for the work that no program could avoid.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image

from benchmarks.common import print_table
from evolens import Inspector
from evolens.data import png
from evolens.data.manifest import Manifest
from evolens.evolution.journal import Journal

COUNTS, STEPS = (60, 600), 2
IMPORTS = {"runtime": "numpy, onnxruntime, PIL.Image", "training": "lightning, torchvision"}


INSPECTOR_SCRIPT = """
import pathlib, sys, evolens
evolens.Inspector(sys.argv[1])(pathlib.Path(sys.argv[2]).rglob("*.png"))
"""


def measure_process(*args):
    """Return seconds, and the peak memory of the process and its children together, in MB."""
    start, peak = time.perf_counter(), 0
    redirects = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([sys.executable, *map(str, args)], **redirects) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                peak = max(peak, sum(child.memory_info().rss for child in processes))
            time.sleep(0.02)
        assert process.poll() == 0, args
    return time.perf_counter() - start, peak / 2**20


def measure_server(model, files):
    """Return seconds and peak MB, from starting a server to its answer for the last of `files`."""
    start, args = time.perf_counter(), ["-m", "evolens", "serve", model, "--port", "0"]
    with psutil.Popen([sys.executable, *args], stderr=subprocess.PIPE, text=True) as server:

        def post_file(file):
            http.post("/predict", content=file.read_bytes()).raise_for_status()
            return server.memory_info().rss

        try:
            url = re.search(r"http://\S+", server.stderr.readline())[0]
            with httpx.Client(base_url=url, trust_env=False) as http, ThreadPoolExecutor(4) as pool:
                peak = max(pool.map(post_file, files))
            return time.perf_counter() - start, peak / 2**20
        finally:
            server.terminate()


def time_on_all_cores(function, items):
    start = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda item: bool(function(item)), items))
    return time.perf_counter() - start


def time_network(model, count):
    """Return the seconds that ONNX Runtime alone needs for `count` frames, on all cores."""
    inspector = Inspector(model, low_latency=False)
    preprocessing = inspector.card.preprocessing
    frames = np.zeros(
        (8, preprocessing.height, preprocessing.width, preprocessing.channels), np.uint8
    )
    inspector.predict_frames(frames)
    start = time.perf_counter()
    inspector.predict_frames(frames)
    return (time.perf_counter() - start) * count / len(frames)


def measure_commands(count, directory, imports):
    """Return each command's seconds, memory and floor."""
    frames, run, measurements = directory / "frames", directory / "run", {}

    def measure_command(name, *args, cache="cache"):
        os.environ["EVOLENS_CACHE"] = str(directory / cache)
        measurements[name] = measure_process("-m", "evolens", *args)

    fit = ["fit", "--config", "tabs.yaml", "--data.root", frames, "--trainer.max_steps", STEPS]
    measure_command("--help", "--help")
    measure_command("synth", "synth", frames, "--count", count, "--size", 1024, "--seed", 7)
    measure_command("audit", "audit", frames, cache="audit")
    measure_command("prepare", "prepare", frames, directory / "prepared", cache="prepare")
    measure_command(f"first fit, {STEPS} steps", *fit, "--out", run)
    measure_command(f"cached fit, {STEPS} steps", *fit, "--out", directory / "again")
    measure_command("test", "test", run)
    measure_command("export", "export", run / "best.ckpt")  # two steps fail the quality gate
    measure_command("inspect", "inspect", run / "model.onnx", frames, "--json")
    files = list(frames.rglob("*.png"))
    measurements["Inspector"] = measure_process("-c", INSPECTOR_SCRIPT, run / "model.onnx", frames)
    measurements["serve"] = measure_server(run / "model.onnx", files)
    search = "search --generations 1 --population 4 --final_epochs 2 --playoff 0 --strengths [1]"
    measure_command(
        "search, 4 candidates", *search.split(), "--data.root", frames, "--out", directory / "ga"
    )

    decode = time_on_all_cores(lambda file: Image.open(file).load(), files)
    encode = time_on_all_cores(png.encode_png, [np.asarray(Image.open(files[0]))] * count)
    forward = time_network(run / "model.onnx", count)
    rows = Manifest.read(directory / "prepared" / "manifest.csv").rows
    top_up = (decode + encode) * sum(bool(row.top_up) for row in rows) / count
    tested = json.loads((run / "metrics.json").read_text(encoding="utf-8"))["count"] / count
    results = Journal(directory / "ga" / "journal.jsonl").results.values()
    runtime_import, training_import, calibration = (
        imports["runtime"],
        imports["training"],
        forward * (1 - tested),
    )
    floors = [
        *(
            imports["python"],
            runtime_import + encode,
            runtime_import + decode,
            runtime_import + decode + top_up,
        ),
        *(
            training_import + decode + calibration,
            training_import + calibration,
            runtime_import + forward * tested,
            training_import,
        ),
        *[runtime_import + decode + forward] * 3,
        2 * training_import + decode + sum(result.seconds for result in results) / os.cpu_count(),
    ]
    return {
        name: (*cost, floor)
        for (name, cost), floor in zip(measurements.items(), floors, strict=True)
    }


def main():
    imports = {name: measure_process("-c", f"import {names}")[0] for name, names in IMPORTS.items()}
    imports["python"], rows = measure_process("-c", "")[0], {}
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            for name, (seconds, peak, floor) in measure_commands(
                count, Path(directory), imports
            ).items():
                row = rows.setdefault(name, {"command": f"`{name}`"})
                row[f"{count} frames, s"] = f"{seconds:.2f}"
                row[f"floor for {count}, s"] = f"{floor:.2f}"
                row[f"peak MB for {count}"] = round(peak)
    print_table(list(rows.values()))


if __name__ == "__main__":
    main()
