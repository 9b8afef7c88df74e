"""The presets against a stock timm fine-tune of the same B3, on the same split, for the same time.

    python -m benchmarks.accuracy tiles DIRECTORY --folds 1 2 3 4 --peer 1 2
    python -m benchmarks.accuracy tabs

DIRECTORY holds the magnetic tiles' images/ and folds.csv. Runs are kept in benchmarks/out, and a
finished one is not repeated. Flags after `--` go to `fit`.
"""

import argparse
import csv
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

from benchmarks.common import (
    OUTPUT_DIRECTORY,
    get_or_measure,
    get_tab_frames,
    parse_own_and_forwarded_args,
    print_table,
)
from evolens.data.manifest import Manifest, Row
from evolens.reporting.report import read_predictions

PEER_SIZE = 256


def measure_evolens(run, preset, root, flags):
    """Fit with an empty frame cache, then test."""
    evolens = [sys.executable, "-m", "evolens"]
    with tempfile.TemporaryDirectory() as cache:
        options = {
            "check": True,
            "stdout": sys.stderr,
            "env": os.environ | {"EVOLENS_CACHE": cache},
        }
        start = time.perf_counter()
        fit = ["fit", "--config", preset, "--data.root", root, "--out", run, *flags]
        subprocess.run([*evolens, *fit], **options)
        seconds = time.perf_counter() - start
        subprocess.run([*evolens, "test", run], **options)
    card, predictions, labels, _ = read_predictions(run)
    names = np.array(card.classes)
    predicted = names[card.decide(predictions).labels]
    return {"seconds": seconds, "expected": names[labels].tolist(), "predicted": predicted.tolist()}


def measure_peer(run, seconds, flips):
    """Train on the run's training images for `seconds`, loading and start-up not counted."""
    import timm
    import torch
    from PIL import Image
    from torchvision import transforms

    torch.manual_seed(0)
    rows = Manifest.read(run / "manifest.csv").rows
    classes = sorted({row.label for row in rows})
    net = timm.create_model(
        "tf_efficientnet_b3.ns_jft_in1k", pretrained=True, num_classes=len(classes)
    ).to(memory_format=torch.channels_last)
    normalize = transforms.Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
    steps = [transforms.Resize((PEER_SIZE, PEER_SIZE)), transforms.ToTensor(), normalize]
    preprocess = transforms.Compose(steps)
    train, test = (
        [
            (preprocess(Image.open(row.path).convert("RGB")), classes.index(row.label))
            for row in rows
            if row.split == split
        ]
        for split in ("train", "test")
    )
    mirrors = [transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()]
    flip = transforms.Compose(mirrors if flips else [])
    optimizer = torch.optim.AdamW(net.parameters(), 3e-4)
    start, progress = time.perf_counter(), 0
    while progress < 1:
        for images, labels in torch.utils.data.DataLoader(train, 16, shuffle=True, drop_last=True):
            optimizer.param_groups[0]["lr"] = 3e-4 * (1 + math.cos(math.pi * progress)) / 2
            images = torch.stack([flip(image) for image in images])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(images), labels).backward()
            optimizer.step()
            if (progress := (time.perf_counter() - start) / seconds) >= 1:
                break
    net.eval()
    with torch.inference_mode():
        predicted = [classes[net(image[None]).argmax()] for image, _ in test]
    return {
        "seconds": seconds,
        "expected": [classes[label] for _, label in test],
        "predicted": predicted,
    }


def summarize_results(name, results, classes=()):
    expected, predicted = (
        np.concatenate([result[key] for result in results]) for key in ("expected", "predicted")
    )
    return {
        "model": name,
        "seconds per run": round(np.mean([result["seconds"] for result in results])),
        "images": len(expected),
        "errors": int((expected != predicted).sum()),
        "top-1": (expected == predicted).mean(),
        "macro-F1": f1_score(expected, predicted, average="macro"),
        **{label: (predicted[expected == label] == label).mean() for label in classes},
    }


def write_fold_manifest(directory, fold):
    with (directory / "folds.csv").open(encoding="utf-8", newline="") as file:
        rows = [
            Row(
                row["path"],
                row["label"],
                row["group"],
                "test" if row["fold"] == str(fold) else "train",
            )
            for row in csv.DictReader(file)
        ]
    Manifest(rows, directory.absolute() / "images").write(
        path := OUTPUT_DIRECTORY / f"tiles-{fold}.csv"
    )
    return path


def benchmark_tiles(args, flags):
    evolens_results, peer_results = {}, {}
    for fold in args.folds:
        run, root = (
            OUTPUT_DIRECTORY / f"{args.name}-tiles-{fold}",
            write_fold_manifest(args.directory, fold),
        )
        evolens_results[fold] = get_or_measure(
            run / "evolens.json", measure_evolens, run, "defects.yaml", root, flags
        )
        if fold in args.peer:
            peer_results[fold] = get_or_measure(
                run / "peer.json", measure_peer, run, evolens_results[fold]["seconds"], True
            )
    rows = [
        summarize_results(f"defects.yaml, fold {fold}", [result])
        for fold, result in evolens_results.items()
    ]
    rows.append(summarize_results(f"defects.yaml, folds {args.folds}", evolens_results.values()))
    constant_results = [
        {**result, "seconds": 0, "predicted": ["free"] * len(result["expected"])}
        for result in evolens_results.values()
    ]
    rows.append(summarize_results('always "free"', constant_results))
    if peer_results:
        rows.append(
            summarize_results(
                f"defects.yaml, folds {list(peer_results)}",
                [evolens_results[k] for k in peer_results],
            )
        )
        rows.append(summarize_results(f"timm, folds {list(peer_results)}", peer_results.values()))
    print_table(rows)


def benchmark_tabs(args, flags):
    run, root = OUTPUT_DIRECTORY / f"{args.name}-tabs", get_tab_frames(1200, 1024)
    evolens_results = get_or_measure(
        run / "evolens.json", measure_evolens, run, "tabs.yaml", root, flags
    )
    peer_results = get_or_measure(
        run / "peer.json", measure_peer, run, evolens_results["seconds"], False
    )
    hard_classes = ("weibuguoda", "zangwu")
    print_table(
        [
            summarize_results("tabs.yaml, synthetic", [evolens_results], hard_classes),
            summarize_results("timm", [peer_results], hard_classes),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["tiles", "tabs"])
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--folds", nargs="+", type=int, default=[1, 2, 3, 4])
    parser.add_argument("--peer", nargs="*", type=int, default=[1, 2], help="the peer's folds")
    parser.add_argument("--name", default="accuracy", help="the prefix of the run directories")
    args, flags = parse_own_and_forwarded_args(parser)
    {"tiles": benchmark_tiles, "tabs": benchmark_tabs}[args.data](args, flags)


if __name__ == "__main__":
    main()
