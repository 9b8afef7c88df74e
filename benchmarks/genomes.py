"""A search's training of a genome against a plain loop, for three sizes of genome.

Both train the same layers on augmented MNIST at batch 128, and then predict 3,000 images. The
plain loop has torchvision's dataset and transforms, a DataLoader and AdamW. Evolens runs a
whole job. Both get one thread, as a worker does, and the best of three runs counts.
"""

import argparse
import gzip
import time
from itertools import islice

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.common import OUTPUT_DIRECTORY, print_table
from evolens.data.sources import MNIST
from evolens.evolution.costs import Problem
from evolens.evolution.genome import Shape, parse_genome
from evolens.evolution.jobs import Job
from evolens.nas.evaluator import Evaluator
from evolens.nets.genome import GenomeNet
from evolens.training.datamodule import ImageData
from evolens.workflows.search_cli import parse_search_config

SHAPE, BATCH = Shape(1, 28, 28), 128
GENOMES = (
    "C5,2,8 C3,2,16 C3,2,32 F64",
    "C5,2,16 C3,1,24 P2,2 C3,1,32 C3,2,48 F64",
    "C5,2,32 C3,1,48 C3,1,48 P2,2 C3,1,96 P3,2 F128",
)


def create_torchvision_mnist():
    raw = OUTPUT_DIRECTORY / "MNIST" / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    for archive in MNIST.glob("*.gz"):
        (raw / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    augmentation = transforms.RandomAffine(
        10, (1 / 14, 1 / 14), (0.9, 1.1), interpolation=transforms.InterpolationMode.BILINEAR
    )
    steps = [augmentation, transforms.ToTensor(), transforms.Normalize(0.2, 0.3)]
    return datasets.MNIST(OUTPUT_DIRECTORY, transform=transforms.Compose(steps))


def time_plain_loop(genome, dataset, steps, device):
    start = time.perf_counter()
    net = GenomeNet(parse_genome(genome), SHAPE, 10, torch.nn.Identity()).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), 0.004)
    for images, labels in islice(DataLoader(dataset, BATCH, shuffle=True), steps):
        optimizer.zero_grad()
        F.cross_entropy(net(images.to(device)).logits, labels.to(device)).backward()
        optimizer.step()
    net.eval()
    preprocess = transforms.Compose(dataset.transform.transforms[1:])
    augmentation, dataset.transform = dataset.transform, preprocess
    with torch.no_grad():
        for images, _ in DataLoader(torch.utils.data.Subset(dataset, range(3000)), BATCH):
            net(images.to(device)).logits.cpu()
    dataset.transform = augmentation
    return time.perf_counter() - start


def time_evolens(genome, evaluator, steps):
    start = time.perf_counter()
    result = evaluator(Job(genome, "evolve", 0, steps * BATCH))
    assert result.status == "ok", result
    return time.perf_counter() - start


def measure_minimum(measure, *args):
    return min(measure(*args) for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    steps, device = args.steps, args.device
    torch.set_num_threads(1)
    torchvision_dataset, seconds = create_torchvision_mnist(), {}
    # The plain loop goes first, because a job tunes the process's allocator permanently.
    time_plain_loop(GENOMES[0], torchvision_dataset, 2, device)
    seconds["Plain"] = [
        measure_minimum(time_plain_loop, genome, torchvision_dataset, steps, device)
        for genome in GENOMES
    ]
    for name, muon in (("Evolens, AdamW", "false"), ("Evolens, Muon", "true")):
        config = parse_search_config([], ["--model.muon", muon, "--trainer.accelerator", device])
        model, data = config.model_arguments, config.data_arguments
        evaluator = Evaluator(ImageData(**data).load(), model, data, config.trainer_arguments)
        time_evolens(GENOMES[0], evaluator, 2)
        seconds[name] = [
            measure_minimum(time_evolens, genome, evaluator, steps) for genome in GENOMES
        ]
    print_table(
        [
            {
                "Genome": genome,
                "Multiply-adds": f"{Problem(SHAPE, 10).compute_costs(parse_genome(genome)).macs:,}",
                **{f"{name}, s": values[row] for name, values in seconds.items()},
                "Ratio, AdamW": seconds["Plain"][row] / seconds["Evolens, AdamW"][row],
                "Ratio, Muon": seconds["Plain"][row] / seconds["Evolens, Muon"][row],
            }
            for row, genome in enumerate(GENOMES)
        ]
    )


if __name__ == "__main__":
    main()
