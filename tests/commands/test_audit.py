import inspect
import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from evolens.cli import main
from evolens.commands.audit import TRAINING_KEYS
from evolens.core.errors import EvolensError
from evolens.data.pipeline import count_images
from tests.data.layouts.trees import draw_mask, draw_texture, save_image, write_images, write_lines
from tests.data.shots import draw_part, write_parts


@pytest.fixture
def run_audit(capsys):
    """Run `audit --json`, check the exit code, and return the report with findings by kind."""

    def run(*args, code=0):
        capsys.readouterr()
        assert main(["audit", *map(str, args), "--json"]) == code
        report = json.loads(capsys.readouterr().out)
        assert report["usable"] == (code == 0)
        findings = sorted(report["findings"], key=lambda finding: finding["fatal"])
        return report | {"findings": {finding["kind"]: finding for finding in findings}}

    return run


def test_audit_names_each_problem(tmp_path, capsys, run_audit):
    write_parts(tmp_path, {"train/good": 30, "train/[red]dent": 5, "train/rare": 1, "test/good": 3})
    save_image(tmp_path / "test/good/copy.bmp", draw_part(0))
    save_image(tmp_path / "train/[red]dent/same.png", draw_part(1))
    save_image(tmp_path / "train/good/wide.png", draw_part(100)[:40])
    save_image(tmp_path / "train/good/deep.png", draw_part(101).astype("uint16") * 257)
    save_image(tmp_path / "test/new/a.png", draw_part(102))
    save_image(tmp_path / "loose.png", draw_part(103))
    (tmp_path / "train/good/empty.png").touch()
    original_paths = sorted(tmp_path.rglob("*"))

    report = run_audit(tmp_path)
    assert {kind: finding["items"] for kind, finding in report["findings"].items()} == {
        "unlabelled": ["loose.png"],
        "unreadable": ["train/good/empty.png: the file is empty"],
        "twins": ["train/good/000.png"],
        "duplicates_across_splits": ["test/good/copy.bmp = train/good/000.png"],
        "duplicates_across_classes": ["train/[red]dent/same.png = train/good/001.png"],
        "odd_sizes": ["train/good/wide.png: 64 x 40"],
        "odd_bit_depths": ["train/good/deep.png: 16 bits"],
        "unknown_classes": ["new"],
        "small_classes": ["rare"],
        "missing_classes": ["[red]dent", "rare"],
        "imbalance": [],
    }
    assert all(finding["advice"] for finding in report["findings"].values())
    assert report["counts"]["good"] == {"train": 25, "val": 6, "test": 4}

    assert main(["audit", str(tmp_path), "--data.normal", "rare"]) == 0
    assert " [red]dent " in capsys.readouterr().out
    assert sorted(tmp_path.rglob("*")) == original_paths


def load_training_data(*args):
    """Return the data set that `fit` loads for the command line `args`."""
    from evolens.commands.arguments import extract_configs
    from evolens.workflows.fit_cli import FitCLI

    model_flags = [
        "--model",
        "evolens.training.genome.GenomeClassifier",
        "--model.genome",
        "C3,1,8",
    ]
    config_paths, flags = extract_configs([*map(str, args), *model_flags])
    return FitCLI("fit", config_paths, flags).datamodule.load()


@pytest.mark.parametrize(
    "config_text",
    [
        "data: {root: ROOT, val_fraction: 0.4, batch_size: 4, size: [8, 16]}",
        "data.root: ROOT\ndata.val_fraction: 0.4",
        "data: {class_path: evolens.training.datamodule.ImageData, "
        "init_args: {root: ROOT, val_fraction: 0.4}}",
    ],
)
def test_a_config_gives_the_split_of_fit(tmp_path, run_audit, config_text):
    root = write_parts(tmp_path / "parts", {"good": 20, "dent": 10})
    config = write_lines(tmp_path / "custom.yaml", config_text.replace("ROOT", root.as_posix()))
    args = ["--data.test_fraction", "0.5", "--config", config, "--data.grouping", "copies"]
    counts = run_audit(*args, "--data.balance", "0.5")["counts"]
    assert counts["good"] == {"train": 6, "val": 4, "test": 10}
    assert counts == count_images(load_training_data(*args).manifest.rows)


def test_presets_and_flags_without_the_prefix(tmp_path, run_audit):
    write_parts(tmp_path, {"good": 40, "dent": 5})
    assert run_audit(tmp_path, "--test_fraction=0")["counts"]["good"]["val"] == 8
    for preset, val_count in ("defects.yaml", 6), ("search-classic.yaml", 4):
        report = run_audit(tmp_path, "--config", preset, "--test_fraction", "0")
        assert report["counts"]["good"]["val"] == val_count
    assert main(["audit"]) == main(["audit", str(tmp_path), "--data.sise", "3"]) == 2


def test_audit_accepts_every_parameter_of_the_data_module():
    from evolens.training.datamodule import ImageData

    assert {*TRAINING_KEYS, "settings"} >= set(inspect.signature(ImageData).parameters)


@pytest.mark.parametrize(
    ("counts", "flags", "kind"),
    [
        ({"dent": 3}, [], "too_few_classes"),
        ({"good": 1, "dent": 1}, [], "small_classes"),
        ({"pass": 4, "free": 4, "crack": 4}, [], "normal_class"),
        ({"good": 4, "dent": 4}, ["--data.val_fraction", "0"], "no_validation"),
        ({"train/a": 4, "train/b": 4, "val/x": 2, "val/y": 2}, [], "missing_classes"),
        ({"train/a/images": 4, "train/b/images": 4, "val/images": 2, "test/images": 2}, [], None),
    ],
)
def test_audit_fails_exactly_when_fit_does(tmp_path, run_audit, counts, flags, kind):
    args = ["--data.root", write_parts(tmp_path, counts), *flags]
    report = run_audit(*args, code=int(kind is not None))
    if kind is None:
        assert report["counts"] == count_images(load_training_data(*args).manifest.rows)
        assert report["counts"]["a"] == {"train": 2, "val": 1, "test": 1}
    else:
        assert report["findings"][kind]["fatal"]
        with pytest.raises(EvolensError):
            load_training_data(*args)


def test_images_that_the_roi_does_not_fit_are_reported(tmp_path, run_audit):
    write_parts(tmp_path, {"good": 5, "dent": 5})
    save_image(tmp_path / "good/short.png", draw_part(100)[:40])
    report = run_audit(tmp_path, "--data.roi", "[0, 0, 60, 60]")
    assert report["images"] == 10
    assert report["findings"]["unreadable"]["items"][0].startswith("good/short.png")


def test_an_anomaly_detection_layout_is_usable_as_given(tmp_path, run_audit):
    root = write_parts(tmp_path / "bottle", {"train/good": 10, "test/good": 3, "test/crack": 6})
    write_images(root, ["ground_truth/crack"], 6, "{}_mask.png", draw_mask)
    report = run_audit(root)
    assert (report["images"], report["normal"], report["task"]) == (19, "good", "anomaly")
    assert report["counts"] == {
        "crack": {"train": 0, "val": 0, "test": 6},
        "good": {"train": 8, "val": 2, "test": 3},
    }
    assert list(report["findings"]) == ["masks"]


def test_one_faulty_training_class_is_described_as_given(tmp_path, run_audit):
    root = write_parts(tmp_path / "bottle", {"train/crack": 8, "test/good": 6, "test/crack": 3})
    report = run_audit(root, code=1)
    assert report["counts"]["good"] == {"train": 0, "val": 0, "test": 6}
    advice = report["findings"]["too_few_classes"]["advice"]
    command = shlex.split(re.search("`evolens (.*) DST`", advice)[1])
    assert main([*command, str(tmp_path / "prepared"), "--ratio", "0"]) == 0
    assert run_audit(tmp_path / "prepared")["images"] == 17


def test_every_image_file_is_read_or_named(tmp_path, run_audit):
    write_images(tmp_path, ["good"], 4, "{}.jpg")
    for suffix in ("jfif", "pgm", "gif", "jp2", "avif"):
        save_image(tmp_path / f"dent/{suffix}.{suffix}", draw_texture(suffix))
    (tmp_path / "dent/phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(200))
    report = run_audit(tmp_path)
    assert sum(report["counts"]["dent"].values()) == 5
    assert [item[:15] for item in report["findings"]["unreadable"]["items"]] == ["dent/phone.heic"]


@pytest.mark.parametrize(
    ("name", "draw", "expected"),
    [
        ("{}.png", lambda key: draw_texture(key, 40), "size"),
        ("{}.png", lambda key: draw_texture(key, 40 + ord(key[5]) % 16), "size"),
        ("{}.bmp", draw_texture, "file format"),
        ("{}.png", lambda key: draw_texture(key).astype(np.uint16) * 257, "bit depth"),
        ("{}.png", lambda key: np.dstack([draw_texture((key, n)) for n in "rgb"]), "colour mode"),
    ],
)
def test_a_property_that_predicts_the_label(tmp_path, run_audit, name, draw, expected):
    write_images(tmp_path, ["good"], 20)
    write_images(tmp_path, ["dent"], 10, name, draw)
    finding = run_audit(tmp_path)["findings"]["shortcut"]
    assert expected in finding["message"]
    assert any("10 of 10 parts are dent" in item for item in finding["items"])


def test_properties_that_vary_in_every_class_are_no_shortcut(tmp_path, run_audit):
    for index in range(60):
        path = tmp_path / ("good", "dent")[index % 2] / f"{index}.{'png' if index % 3 else 'bmp'}"
        save_image(path, draw_texture(index, 32 + index))
    assert "shortcut" not in run_audit(tmp_path)["findings"]


def test_audit_does_not_import_torch(tmp_path):
    write_parts(tmp_path, {"good": 4, "dent": 4})
    script = "import sys; from evolens.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "audit", str(tmp_path), "--config", "tabs.yaml"]
    assert subprocess.run(command, capture_output=True).returncode == 0
