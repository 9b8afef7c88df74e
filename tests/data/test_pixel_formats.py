"""What `audit` and `inspect` report on the formats of a data set's images."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from evolens.data.copies import compute_copy_keys
from evolens.data.metadata import decode_image
from tests.core.encoding import draw_texture, shift_left, widen

MODEL = Path(__file__).parents[1] / "formats" / "1" / "model.onnx"


def write_images(convert, suffixes=(".png",)):
    """Write `convert(pixels, index)` for 20 images of two classes to frames/."""
    for index in range(20):
        suffix = suffixes[index % len(suffixes)]
        path = Path("frames", ("good", "scratch")[index // 10], f"{index}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(convert(draw_texture(index), index)).save(path)


@pytest.fixture
def run_audit(evolens):
    """Return a function that audits frames/ and returns its findings by kind."""

    def run(*args, code):
        report = json.loads(evolens("audit", "frames", "--json", *args, code=code).out)
        return {finding["kind"]: finding for finding in report["findings"]}

    return run


def test_every_image_file_is_read_or_named(evolens):
    write_images(lambda pixels, _: pixels, (".jpg", ".jfif", ".pgm", ".gif", ".jp2", ".avif"))
    unsupported = ["IM0001", "photo.heic", "sensor.raw"]
    for name, data in zip(
        unsupported, [bytes(128) + b"DICM", b"\0\0\0\x18ftypheic", bytes(999)], strict=True
    ):
        Path("frames/good", name).write_bytes(data)

    report = json.loads(evolens("audit", "frames", "--json").out)
    [items] = [
        finding["items"] for finding in report["findings"] if finding["kind"] == "unreadable"
    ]
    assert report["images"] == 20
    assert sorted(item.partition(":")[0] for item in items) == [f"good/{n}" for n in unsupported]

    output = evolens("inspect", MODEL, "frames", "--json", code=1).out
    rows = [json.loads(line) for line in output.splitlines()]
    assert len(rows) == 23
    assert [Path(row["path"]).name for row in rows if "error" in row] == unsupported


@pytest.mark.parametrize("affected_count", [1, 20])
def test_hot_pixels_neither_hide_nor_exceed_the_bit_depth(run_audit, affected_count):
    def convert(pixels, index):
        samples = shift_left(pixels, 2)
        if index < affected_count:
            samples[5, 5], samples[9, 30] = 65535, 20000
        return samples

    write_images(convert)
    assert "--data.bit_depth" in run_audit(code=1)["bit_depth"]["advice"]
    assert run_audit("--data.bit_depth", 10, code=0).keys().isdisjoint({"bit_depth", "unreadable"})


@pytest.mark.parametrize(("shift", "lsb_count"), [(4, 6), (2, 6), (6, 6), (4, 17)])
def test_mixed_alignment_names_the_lsb_aligned_images(run_audit, shift, lsb_count):
    write_images(lambda pixels, index: shift_left(pixels, shift if index < lsb_count else 8))
    items = run_audit(code=1)["mixed_bit_alignment"]["items"]
    assert {int(Path(item.partition(":")[0]).stem) for item in items} == set(range(lsb_count))
    assert not run_audit("--data.bit_depth", 16, code=0)["mixed_bit_alignment"]["fatal"]


def test_dark_msb_aligned_images_are_not_reported(run_audit):
    write_images(lambda pixels, index: shift_left(pixels, 4 if index < 6 else 8) & 0xFFF0 | 16)
    assert "mixed_bit_alignment" not in run_audit(code=0)


@pytest.mark.parametrize(("dark_count", "code"), [(3, 0), (19, 1)])
def test_dark_images_without_padding_are_fatal_only_as_a_majority(run_audit, dark_count, code):
    write_images(lambda pixels, index: shift_left(pixels, 4 if index < dark_count else 8) + 1)
    assert len(run_audit(code=code)["mixed_bit_alignment"]["items"]) == dark_count


def test_copy_keys_distinguish_a_pinhole_and_match_lossless_copies(tmp_path):
    frame = np.full((1500, 1500), 140, np.uint8)
    pinhole = frame.copy()
    pinhole[700, 700] = 120
    images = {
        "a.png": frame,
        "copy.png": frame,
        "rgb.bmp": np.dstack([frame] * 3),
        "deep.tif": widen(frame),
        "pinhole.png": pinhole,
    }
    files = [str(tmp_path / name) for name in images]
    for file, pixels in zip(files, images.values(), strict=True):
        Image.fromarray(pixels).save(file)
    metadata = [decode_image(file, None, None)[0] for file in files]
    assert len({image.digest for image in metadata}) == 1
    *copy_keys, pinhole_key = compute_copy_keys(files, metadata, None)
    assert len(set(copy_keys)) == 1
    assert pinhole_key not in copy_keys
