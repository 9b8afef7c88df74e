"""Both jobs on a GPU: agreement with the CPU, search throughput and training throughput.

    python -m benchmarks.gpu [STEP...] [--baseline DIRECTORY] [--cifar DIRECTORY]

A failed step is reported, and the next one runs. `--small` runs every step, reduced, on any
device; that shows only that the script works.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import yaml
from lightning.pytorch import Callback
from torchvision import datasets, transforms

from benchmarks.common import get_tab_frames, print_table
from evolens.core.runs import PRESETS, Run
from evolens.data.stored import StoredData
from evolens.training.checkpoints import load_module
from evolens.training.datamodule import ImageData
from evolens.training.devices import create_local_trainer, select_device, select_precision
from evolens.training.efficientnet import EfficientNetClassifier
from evolens.training.inference import predict
from evolens.training.process import configure_process

SMALL_SEARCH = "--generations 1 --population 2 --short_images 256 --final_epochs 1 --playoff 0"
WARMUP_STEPS = 3
COMMAND_TIMEOUT = 400  # seconds


def run_evolens(*args, python_path=None):
    environment = dict(os.environ)
    if python_path:
        paths = [str(python_path), *filter(None, [environment.get("PYTHONPATH")])]
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "evolens", *map(str, args)]
    subprocess.run(command, env=environment, check=True, stdout=sys.stderr, timeout=COMMAND_TIMEOUT)


def get_frames_root(args):
    return get_tab_frames(90, 64) if args.small else get_tab_frames(600, 512)


def compare_verdicts(args, directory):
    """Train both jobs in each mixed precision, and compare the CPU's verdicts with the device's."""
    fit = ["fit", "--config", "tabs-gpu.yaml", "--trainer.max_epochs", 3]
    fit += ["--model.variant", "b0", "--data.size", 64] * args.small
    search = ["search", *SMALL_SEARCH.split(), "--data.size", 32, "--workers", 2]
    for precision in ["32-true"] if args.small else ["bf16-mixed", "16-mixed"]:
        for job in (fit, search):
            run = Run(directory / f"{job[0]}-{precision}")
            flags = ["--data.root", get_frames_root(args), "--trainer.precision", precision]
            run_evolens(*job, *flags, "--out", run.directory)
            module = load_module(run.best)
            pixels = StoredData(run).load_frames(module.card, "val").pixels
            on_cpu, on_device = (
                predict(module.net, pixels),
                predict(module.net, pixels, args.device),
            )
            is_equal = module.card.decide(on_cpu).labels == module.card.decide(on_device).labels
            yield {
                "Job": job[0],
                "Training precision": precision,
                "Equal verdicts": f"{is_equal.sum()} of {len(is_equal)}",
                "Largest logit difference": float(abs(on_cpu.logits - on_device.logits).max()),
            }


def measure_searches(args, directory):
    """Run timed searches, with this code and with --baseline."""
    small_flags = [*SMALL_SEARCH.split(), "--data.root", get_frames_root(args), "--data.size", 32]
    searches = {"small": small_flags} if args.small else {"MNIST": ["--minutes", 1]}
    if args.cifar:
        searches["CIFAR-10"] = [
            "--minutes",
            5,
            "--data.root",
            args.cifar,
            "--data.augment",
            "objects",
        ]
    for name, flags in searches.items():
        versions = {"current": None} | ({"baseline": args.baseline} if args.baseline else {})
        for version, python_path in versions.items():
            run = Run(directory / f"{name}-{version}")
            run_evolens("search", *flags, "--out", run.directory, python_path=python_path)
            events = map(json.loads, run.journal.read_text(encoding="utf-8").splitlines())
            times = [e["elapsed"] for e in events if e.get("job", {}).get("stage") == "evolve"]
            metrics = json.loads((run.directory / "metrics.json").read_text(encoding="utf-8"))
            yield {
                "Data": name,
                "Version": version,
                "Candidates": len(times),
                "Candidates per minute": 60 * (len(times) - 1) / (times[-1] - times[0]),
                "Test top-1": metrics["top1"],
            }


class StepTimer(Callback):
    """Measures the images per second after `WARMUP_STEPS`."""

    def __init__(self, device):
        self.device, self.samples = device, []

    def record_step(self, image_count):
        torch.get_device_module(self.device).synchronize()
        self.samples.append((time.perf_counter(), image_count))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.record_step(len(batch.labels))

    def compute_rate(self):
        times, image_counts = zip(*self.samples[WARMUP_STEPS:], strict=True)
        return sum(image_counts[1:]) / (times[-1] - times[0])


def measure_training(args, directory):
    """Train tabs-classic.yaml, and the same network in a plain timm loop with mixed precision."""
    import timm

    preset = yaml.safe_load((PRESETS / "tabs-classic.yaml").read_text(encoding="utf-8"))
    reduced = {"size": 64, "batch_size": 4} if args.small else {}
    data = ImageData(**preset["data"] | reduced, root=str(get_frames_root(args)))
    side, step_count, device = data.settings.size, 6 if args.small else 60, args.device
    timers = {"timm": StepTimer(device), "Evolens": StepTimer(device)}

    steps = [transforms.Resize((side, side)), transforms.RandomCrop(side * 7 // 8, side // 16)]
    steps += [transforms.ToTensor(), transforms.Normalize(*preset["model"]["normalise"])]
    images = datasets.ImageFolder(get_frames_root(args) / "train", transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(
        images,
        data.batch_size,
        sampler=torch.utils.data.RandomSampler(images, num_samples=step_count * data.batch_size),
        num_workers=os.process_cpu_count(),
        multiprocessing_context="fork",
        pin_memory=device.type == "cuda",
    )
    net = timm.create_model("tf_efficientnet_b3", num_classes=len(images.classes)).to(device)
    optimizer = torch.optim.Adam(net.parameters(), preset["model"]["lr"])
    for batch, labels in loader:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(net(batch.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        timers["timm"].record_step(len(labels))

    create_local_trainer(
        devices=1,
        precision=select_precision(device),
        max_steps=step_count,
        limit_val_batches=0,
        callbacks=timers["Evolens"],
        barebones=True,
    ).fit(EfficientNetClassifier(**preset["model"]), data)
    for name, timer in timers.items():
        rate = timer.compute_rate()
        yield {
            "Loop": name,
            "Images per second": rate,
            "Ratio": rate / timers["timm"].compute_rate(),
        }


STEPS = {"verdicts": compare_verdicts, "search": measure_searches, "training": measure_training}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", choices=list(STEPS))
    parser.add_argument("--baseline", type=Path, help="the src directory of another version")
    parser.add_argument("--cifar", type=Path, help="adds five minutes for each version")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    configure_process()
    args.device = select_device()
    if args.device.type == "cpu" and not args.small:
        sys.exit("torch finds no GPU here. --small checks the script itself on the CPU.")
    failed_steps = []
    with tempfile.TemporaryDirectory() as directory:
        os.environ["EVOLENS_CACHE"] = str(Path(directory, "cache"))
        for name in args.steps or STEPS:
            try:
                print_table(list(STEPS[name](args, Path(directory))))
            except Exception:
                traceback.print_exc()
                failed_steps.append(name)
    sys.exit(f"Failed steps: {', '.join(failed_steps)}" if failed_steps else 0)


if __name__ == "__main__":
    main()
