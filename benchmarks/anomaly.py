"""`auto.yaml` from good images only, against anomalib's PatchCore on the same split.

    python -m benchmarks.anomaly [NAME...] [--no_peer] [-- flags of `fit`]

The peer needs anomalib, which pins an older jsonargparse: install it with `pip install --target`
and put that directory last on the path with --peer_path. Finished runs are not repeated.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score
from torchvision.transforms import v2

import evolens
from benchmarks.auto import train_run
from benchmarks.common import (
    OUTPUT_DIRECTORY,
    get_or_measure,
    parse_own_and_forwarded_args,
    print_table,
)
from evolens.core.allocator import retain_freed_memory
from evolens.core.runs import Run
from evolens.data.layouts.reader import read_layout
from evolens.data.manifest import Manifest

# PatchCore's coreset takes time quadratic in the training images, hours for all of KolektorSDD2.
NAMES = ("toy-figures", "circuit-boards", "welds", "kolektor-sample", "kolektor")
SAMPLE_TRAIN_COUNT, SAMPLE_TEST_GOOD_COUNT = 80, 150
GOOD_LABELS = ("good", "normal")


def write_root(name, datasets):
    """Write a manifest without faulty training images, and return its path."""
    manifest = read_layout(datasets / name.removesuffix("-sample"))[0]
    rows = [manifest.rows[i] for i in np.random.default_rng(0).permutation(len(manifest.rows))]
    good, faulty = ([row for row in rows if (row.label in GOOD_LABELS) == x] for x in (True, False))
    if name == "toy-figures":  # it has no split
        good = [row._replace(split="train" if i % 2 else "test") for i, row in enumerate(good)]
        faulty = [row._replace(split="test") for row in faulty]
    train, test = ([row for row in good if row.split == split] for split in ("train", "test"))
    if name.endswith("-sample"):
        train, test = train[:SAMPLE_TRAIN_COUNT], test[:SAMPLE_TEST_GOOD_COUNT]
    rows = [*train, *test, *(row for row in faulty if row.split == "test")]
    Manifest(rows, manifest.base).write(path := OUTPUT_DIRECTORY / "manifests" / f"good-{name}.csv")
    return path


def measure_evolens(run, paths):
    inspector = evolens.Inspector(evolens.export(run), low_latency=False)
    inspector.inspect(paths[0])
    start = time.monotonic()
    scores, passed = zip(*((v.score, v.normal) for v in inspector.stream(paths)), strict=True)
    return {"scores": scores, "passed": passed, "rate": len(paths) / (time.monotonic() - start)}


@torch.no_grad()
def measure_patchcore(train_paths, paths):
    """anomalib's defaults: WideResNet-50's layers 2 and 3 at 256 px, and a 10% coreset."""
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [v2.ToImage(), v2.Resize((256, 256)), v2.ToDtype(torch.float32, scale=True), normalize]

    def load_image(path):
        return v2.Compose(steps)(Image.open(path).convert("RGB"))[None]

    torch.manual_seed(0)
    model = PatchcoreModel(layers=["layer2", "layer3"], backbone="wide_resnet50_2").train()
    with retain_freed_memory():
        for path in train_paths:
            model(load_image(path))
    model.subsample_embedding(0.1)  # from the heap, its arrays would fragment all the memory
    with retain_freed_memory():
        model.eval()(load_image(paths[0]))
        start = time.monotonic()
        scores = [float(model(load_image(path)).pred_score) for path in paths]
        return {"scores": scores, "rate": len(paths) / (time.monotonic() - start)}


def measure_set(name, datasets, has_peer, flags):
    run = Run(OUTPUT_DIRECTORY / f"anomaly-{name}")
    root = write_root(name, datasets)
    get_or_measure(run.directory / "seconds.json", train_run, run, root, flags)
    rows = Manifest.read(run.manifest).rows
    paths = [row.path for row in rows if row.split == "test"]
    is_faulty = np.array([row.label not in GOOD_LABELS for row in rows if row.split == "test"])
    results = {
        "auto.yaml": get_or_measure(run.directory / "auto.json", measure_evolens, run, paths)
    }
    if has_peer:
        train_paths = [row.path for row in rows if row.split != "test"]
        results["PatchCore"] = get_or_measure(
            run.directory / "patchcore.json", measure_patchcore, train_paths, paths
        )
    is_rejected = ~np.array(results["auto.yaml"]["passed"])
    for method, result in results.items():
        yield {
            "data": name,
            "method": method,
            "train": len(rows) - len(paths),
            "test": len(paths),
            "AUROC": roc_auc_score(is_faulty, result["scores"]),
            "AP": average_precision_score(is_faulty, result["scores"]),
            "frames a second": result["rate"],
            # PatchCore's threshold needs faulty images.
            "escapes": "" if method == "PatchCore" else int((is_faulty & ~is_rejected).sum()),
            "overkills": "" if method == "PatchCore" else int((~is_faulty & is_rejected).sum()),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=NAMES)
    parser.add_argument("--datasets", type=Path, default=OUTPUT_DIRECTORY / "datasets")
    parser.add_argument("--peer_path", help="the directory in which anomalib is installed")
    parser.add_argument("--no_peer", action="store_true")
    args, flags = parse_own_and_forwarded_args(parser)
    sys.path += filter(None, [args.peer_path])
    rows = []
    for name in args.names or NAMES:
        rows += measure_set(name, args.datasets, not args.no_peer and name != "kolektor", flags)
    print_table(rows)


if __name__ == "__main__":
    main()
