"""Conversions from each data set's published form to a layout that `--data.root` accepts.

Each function moves files from `input_directory`, a temporary copy of the published files, into
`output_directory`, which exists and is empty.
"""

import csv
import json
import shutil
import zipfile

from PIL import Image

DEEPPCB_FAULT_TYPES = ("open", "short", "mousebite", "spur", "copper", "pin-hole")  # ids 1 to 6


def move_file(source_path, target_path):
    target_path.parent.mkdir(parents=True, exist_ok=True)
    source_path.rename(target_path)


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def move_unchanged(input_directory, output_directory):
    for path in sorted(input_directory.iterdir()):
        move_file(path, output_directory / path.name)


def convert_kolektor(input_directory, output_directory):
    """Label `N.png` faulty if its mask `N_GT.png` has a nonzero pixel."""
    for split in ("train", "test"):
        # The pattern excludes the two files named "N (copy).png" and "N_GT (copy).png".
        for mask_path in sorted((input_directory / split).glob("*_GT.png")):
            with Image.open(mask_path) as mask:
                label = "faulty" if mask.convert("L").getbbox() else "good"
            name = mask_path.name.replace("_GT", "")
            move_file(mask_path.with_name(name), output_directory / split / label / name)
            if label == "faulty":
                move_file(mask_path, output_directory / "ground_truth" / label / name)


def convert_circuit_boards(input_directory, output_directory):
    for split in ("train", "test"):
        move_file(input_directory / split, output_directory / split)


def convert_welds(input_directory, output_directory):
    """Unpack the archive, without the `welding/` directory that one of the two has on top."""
    (archive_path,) = input_directory.glob("*.zip")
    shutil.unpack_archive(archive_path, input_directory)
    (train_directory,) = input_directory.rglob("train")
    for name in ("train", "test", "ground_truth"):
        move_file(train_directory.with_name(name), output_directory / name)


def convert_solar_modules(input_directory, output_directory):
    (archive_path,) = input_directory.glob("*.zip")
    with zipfile.ZipFile(archive_path) as archive:
        records = json.loads(archive.read("InfraredSolarModules/module_metadata.json"))
        for key, record in records.items():
            path = output_directory / record["anomaly_class"] / f"{int(key)}.jpg"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(archive.read(f"InfraredSolarModules/{record['image_filepath']}"))


def convert_deeppcb(input_directory, output_directory):
    """Write class directories, a manifest that groups each pair, and the fault annotations."""
    manifest_rows = [("path", "label", "group", "split")]
    fault_rows = [("path", *DEEPPCB_FAULT_TYPES)]
    for split, list_name in (("train", "trainval.txt"), ("test", "test.txt")):
        for line in (input_directory / list_name).read_text(encoding="utf-8").splitlines():
            image_path, box_path = (input_directory / name for name in line.split())
            pair_id, box_lines = image_path.stem, box_path.read_text(encoding="utf-8").splitlines()
            fault_ids = {int(box_line.split()[-1]) for box_line in box_lines}
            move_file(box_path, output_directory / "annotations" / f"{pair_id}_test.txt")
            for label, suffix in (("good", "temp"), ("faulty", "test")):
                name = f"{pair_id}_{suffix}.jpg"
                path = f"{split}/{label}/{name}"
                move_file(image_path.with_name(name), output_directory / path)
                manifest_rows.append((path, label, pair_id, split))
                flags = (label == "faulty" and fault_id in fault_ids for fault_id in range(1, 7))
                fault_rows.append((path, *map(int, flags)))
    write_csv(output_directory / "manifest.csv", manifest_rows)
    write_csv(output_directory / "annotations" / "fault_types.csv", fault_rows)


def convert_elpv(input_directory, output_directory):
    """Write one class directory for each of the four annotated defect probabilities."""
    for line in (input_directory / "labels.csv").read_text(encoding="utf-8").splitlines():
        name, probability, _ = line.split()
        percent = round(100 * float(probability))
        label, path = f"defect_{percent}" if percent else "good", input_directory / name
        move_file(path, output_directory / label / path.name)
