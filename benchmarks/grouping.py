"""What grouping removes from given splits, what it leaks, and how true a score is under it.

python -m benchmarks.grouping [--tiles DIR] [--elpv DIR] [--kolektor DIR] [--toy-figures DIR]
                              [--tab-parts COUNT] [--audit DIR ...]

--tiles holds images/ and folds.csv. The other sets are laid out by `benchmarks.datasets`.
--audit takes any data set as it is. Grouping sees the pixels and the labels, never the parts.
"""

import argparse
import csv
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import grouping_sets
from benchmarks.common import OUTPUT_DIRECTORY, print_table
from evolens.data.pipeline import audit_images
from evolens.data.scanning import open_images
from evolens.data.settings import DataSettings

SEEDS = range(3)


def run_audit(root):
    """Return the scanned rows, the audit and its CPU seconds, starting from an empty cache."""
    settings, start = DataSettings(root=str(root)), time.process_time()
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["EVOLENS_CACHE"] = cache_directory
        with open_images(root, settings, needs_frame=lambda _: False) as images:
            return images.manifest.rows, audit_images(images, settings), time.process_time() - start


def get_part(row):
    return row.label, Path(row.path).stem.partition("_")[0]


def measure_split(root, has_repeats=False):
    """With `has_repeats`, files are named `<part>_<shot>`, and the remaining leaks are counted."""
    scanned, audit, cpu_seconds = run_audit(root)
    rows = audit.manifest.rows
    test_rows = [row for row in rows if row.split == "test"]
    trained_parts = {get_part(row) for row in rows if row.split != "test" and has_repeats}
    leaked = [row for row in test_rows if get_part(row) in trained_parts]
    result = {
        "Data": root.name,
        "Images": len(scanned),
        "Groups": len({row.group for row in rows}),
        "Given to train": sum(row.split == "train" for row in scanned),
        "Left out": len(scanned) - len(rows),
        "Test": len(test_rows),
        "Doubtful": sum(bool(row.doubtful) for row in test_rows),
        "Leaked": len(leaked),
        "Leaked, not doubtful": sum(not row.doubtful for row in leaked),
        "Refused": any(finding.fatal for finding in audit.findings),
        "CPU s": cpu_seconds,
    }
    print(result, flush=True)
    return result


def list_samples(directory):
    return [(file, file.parent.name) for file in sorted(directory.glob("*/*.png"))]


def create_set(name, write, *args):
    """Return the directory of a derived set, calling `write(directory, *args)` if it is new."""
    directory = OUTPUT_DIRECTORY / "grouping" / name
    if not (directory / ".done").exists():
        write(directory, *args)
        (directory / ".done").touch()
    return directory


def measure_given_splits(args):
    split_randomly = grouping_sets.link_random_split
    if args.elpv:
        yield measure_split(create_set("elpv", split_randomly, list_samples(args.elpv)))
    if args.toy_figures:
        samples = list_samples(args.toy_figures)
        yield measure_split(create_set("toy-figures", split_randomly, samples))
    if args.kolektor:
        yield measure_split(args.kolektor)
        samples = list_samples(args.kolektor / "train")
        good = [sample for sample in samples if sample[1] == "good"]
        faulty = [sample for sample in samples if sample[1] != "good"]
        photos = [file for file, _ in good[:1400]]
        yield measure_split(create_set("camera-faults", grouping_sets.write_camera_faults, photos))
        root = create_set("oversampled", grouping_sets.write_oversampled, good[:50] + faulty[:50])
        yield measure_split(root, has_repeats=True)
    yield from map(measure_split, args.audit)


def compute_features(files):
    """Return the mean, max and min of four levels of a frozen B3 at 288 px, cached on disk."""
    path = OUTPUT_DIRECTORY / f"tile-features-{len(files)}.npy"
    if not path.exists():
        import timm
        import torch

        network = timm.create_model(
            "tf_efficientnet_b3.ns_jft_in1k",
            pretrained=True,
            features_only=True,
            out_indices=(1, 2, 3, 4),
        )
        network = network.eval().to(memory_format=torch.channels_last)
        mean, std = (np.float32(network.pretrained_cfg[key]) for key in ("mean", "std"))
        rows = []
        for file in files:
            image = Image.open(file).convert("RGB").resize((288, 288), Image.Resampling.BILINEAR)
            pixels = torch.from_numpy((np.float32(image) / 255 - mean) / std)
            with torch.inference_mode():
                levels = network(pixels[None].permute(0, 3, 1, 2))
            pools = (torch.mean, torch.amax, torch.amin)
            rows.append(torch.cat([pool(maps[0], (1, 2)) for maps in levels for pool in pools]))
        OUTPUT_DIRECTORY.mkdir(exist_ok=True)
        np.save(path, torch.stack(rows).numpy())
    return np.load(path)


def compare_groups(name, expected, actual):
    from sklearn.metrics.cluster import pair_confusion_matrix

    (_, false), (missed, true) = pair_confusion_matrix(expected, actual)
    return {
        "Data": name,
        "Images": len(expected),
        "Known groups": len(set(expected)),
        "Found groups": len(set(actual)),
        "Pair precision": true / max(1, true + false),
        "Pair recall": true / max(1, true + missed),
    }


def score_probe(features, labels, groups):
    """Return top-1 and macro-F1 of a linear probe over five folds, as the mean over `SEEDS`."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    scores = []
    for seed in SEEDS:
        folds = StratifiedGroupKFold(5, shuffle=True, random_state=seed)
        predicted = cross_val_predict(model, features, labels, groups=groups, cv=folds)
        top1 = 100 * np.mean(predicted == labels)
        scores.append([top1, f1_score(labels, predicted, average="macro")])
    return np.mean(scores, axis=0)


def report_tiles(directory):
    with (directory / "folds.csv").open(encoding="utf-8") as file:
        tiles = list(csv.DictReader(file))
    labels, known = (np.array([tile[key] for tile in tiles]) for key in ("label", "group"))
    _, audit, cpu_seconds = run_audit(directory / "images")
    groups_by_path = {row.path: row.group for row in audit.manifest.rows}
    found = [groups_by_path[tile["path"]] for tile in tiles]
    name = "magnetic tiles (a known group may hold several)"
    print_table([{**compare_groups(name, known, found), "CPU s": cpu_seconds}])
    features = compute_features([directory / "images" / tile["path"] for tile in tiles])
    groupings = {"folds.csv": known, "automatic": found, "none": np.arange(len(tiles))}
    scores = {name: score_probe(features, labels, groups) for name, groups in groupings.items()}
    print_table(
        [
            {"Groups": name, "Top-1 %": top1, "Macro-F1": f1, "Gap": top1 - scores["folds.csv"][0]}
            for name, (top1, f1) in scores.items()
        ]
    )


def report_tabs(part_count, size):
    from evolens.data.synthetic.generator import draw_dataset

    directory = OUTPUT_DIRECTORY / f"repeats-{part_count}-{size}-9"
    draw_dataset(directory, count=part_count, size=size, seed=9, repeats=2)
    rows = run_audit(directory)[1].manifest.rows
    parts = [get_part(row)[1] for row in rows]
    print_table([compare_groups("synthetic tabs", parts, [row.group for row in rows])])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("tiles", "elpv", "kolektor", "toy-figures"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--audit", type=Path, nargs="+", default=[])
    parser.add_argument("--tab-parts", type=int, default=0, help="three shots of each are drawn")
    parser.add_argument("--tab-size", type=int, default=1024)
    args = parser.parse_args()
    if results := list(measure_given_splits(args)):
        print_table(results)
    if args.tab_parts:
        report_tabs(args.tab_parts, args.tab_size)
    if args.tiles:
        report_tiles(args.tiles)


if __name__ == "__main__":
    main()
