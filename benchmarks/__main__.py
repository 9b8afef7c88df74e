"""`make bench`: every speed benchmark, one at a time. The accuracy ones take hours."""

import subprocess
import sys
import time

from benchmarks.common import OUTPUT_DIRECTORY, get_tab_frames

# Speed does not depend on the weights, so one training step is enough.
MODELS = {
    "b3-512": ["--data.size", "512", "--model.head", "plain"],
    "tabs": [],
}


def run_module(*args):
    print("\n$ python -m", *args, flush=True)
    subprocess.run([sys.executable, "-m", *map(str, args)], check=True)


def build_model(name):
    run_directory = OUTPUT_DIRECTORY / name
    if not (run_directory / "best.ckpt").exists() or (run_directory / ".unfinished").exists():
        data = ["--data.root", get_tab_frames(60), "--trainer.max_steps", 1, "--out", run_directory]
        run_module("evolens", "fit", "--config", "tabs.yaml", *data, *MODELS[name])
    if not (run_directory / "model.onnx").exists():
        run_module("evolens", "export", run_directory / "best.ckpt")
    return run_directory / "model.onnx"


if __name__ == "__main__":
    start = time.monotonic()
    for benchmark in ("training", "genomes", "workers", "loading", "commands"):
        run_module(f"benchmarks.{benchmark}")
    run_module("benchmarks.inspection", *map(build_model, MODELS))
    print(f"\nAll of this took {(time.monotonic() - start) / 60:.0f} minutes.")
