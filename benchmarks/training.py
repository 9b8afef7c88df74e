"""B3 training at 448 px on 3000 px PNGs: Evolens against a plain loop, for the same steps.

    python -m benchmarks.training

Both train every layer of the same network from scratch, with the classic crop and Adam. The Evolens
time includes auditing the directory and building its frame cache, with the validation frames.
"""

import argparse
import os
import tempfile
import time
from functools import partial

import torch
from efficientnet_pytorch import EfficientNet
from lightning.pytorch import Trainer
from torchvision import datasets, transforms

from benchmarks.common import get_tab_frames, print_table
from evolens.training.datamodule import ImageData
from evolens.training.devices import select_precision
from evolens.training.efficientnet import EfficientNetClassifier
from evolens.training.process import configure_process

WORKLOADS = {"cpu": (60, 15, 4), "cuda": (600, 60, 64)}  # frame count, steps, batch size


def train_baseline(root, steps, batch_size, device):
    operations = [transforms.Resize((512, 512)), transforms.RandomCrop(448, padding=32)]
    operations += [transforms.ToTensor(), transforms.Normalize(0.2117, 0.2194)]
    images = datasets.ImageFolder(root / "train", transforms.Compose(operations))
    sampler = torch.utils.data.RandomSampler(images, num_samples=steps * batch_size)
    net = EfficientNet.from_name("efficientnet-b3", num_classes=9, image_size=448).to(device)
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)
    # Forking excludes each worker's import of Evolens and Lightning from the timing.
    loader_options = {"num_workers": os.process_cpu_count(), "multiprocessing_context": "fork"}
    for batch, labels in torch.utils.data.DataLoader(
        images, batch_size, sampler=sampler, **loader_options
    ):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(batch.to(device)), labels.to(device)).backward()
        optimizer.step()


def train_evolens(root, steps, batch_size, device, precision):
    configure_process()
    with tempfile.TemporaryDirectory() as os.environ["EVOLENS_CACHE"]:
        data = ImageData(batch_size, "classic", root=str(root), size=512, channels=3)
        module = EfficientNetClassifier(pretrained=False, head="plain")
        options = {
            "accelerator": device,
            "devices": 1,
            "precision": precision,
            "limit_val_batches": 0,
        }
        Trainer(**options, max_steps=steps, barebones=True).fit(module, datamodule=data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a smoke run")
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    args = parser.parse_args()
    device, (frames, steps, batch_size) = args.device, WORKLOADS[args.device]
    root, steps, seconds = get_tab_frames(frames), 2 if args.small else steps, {}
    if device == "cuda":
        train_baseline(root, 1, 2, device)  # excludes CUDA's startup from the timings
    methods = {"plain": train_baseline}  # first, since Evolens changes the process's allocator
    for precision in sorted({"32-true", select_precision(torch.device(device))}):
        methods[f"evolens, {precision}"] = partial(train_evolens, precision=precision)
    for name, train in methods.items():
        start = time.perf_counter()
        train(root, steps, batch_size, device)
        torch.get_device_module(device).synchronize()
        seconds[name] = time.perf_counter() - start
    title = f"{steps} steps of {batch_size}"
    print_table(
        [{title: k, "seconds": v, "ratio": seconds["plain"] / v} for k, v in seconds.items()]
    )


if __name__ == "__main__":
    main()
