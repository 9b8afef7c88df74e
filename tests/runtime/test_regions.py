import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from evolens import Inspector
from evolens.cli import main
from evolens.core.decision import Rule
from evolens.core.decoding import Preprocessing
from evolens.core.novelty import Novelty
from evolens.runtime.regions import FrameGeometry, compute_evidence, find_regions

FAULT_BOX = (200, 40, 280, 80)
REJECT_AS_BRIGHT = Rule(pass_above=50.0, bias=(-50.0, 0.0, 0.0))


def draw_faulty_image():
    image = Image.new("L", (320, 160), 120)
    image.paste(210, FAULT_BOX)
    return image


def encode_with_orientation(upright, orientation):
    """Return a PNG that is stored rotated or mirrored, and that its EXIF tag turns upright."""
    stored = upright.copy()
    stored.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse
    exif = Image.Exif()
    exif[274] = orientation
    ImageOps.exif_transpose(stored).save(buffer := io.BytesIO(), "PNG", exif=exif)
    return buffer.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("letterbox", [False, True])
@pytest.mark.parametrize("roi", [None, (140, 20, 300, 100)])
def test_boxes_are_in_upright_source_pixels(
    write_model, grey_card, tmp_path, roi, letterbox, orientation
):
    preprocessing = Preprocessing(16, 16, roi=roi, letterbox=letterbox)
    card = replace(grey_card, preprocessing=preprocessing, rule=REJECT_AS_BRIGHT)
    inspector = Inspector(write_model(tmp_path / "model.onnx", card), threads=1)
    [region] = inspector(encode_with_orientation(draw_faulty_image(), orientation)).regions
    assert (region.label, region.box, region.strength) == ("bright", FAULT_BOX, 1)


def test_regions_are_connected_components_ordered_by_strength():
    maps = np.zeros((1, 10, 10))
    maps[0, 1, 1] = maps[0, 2, 2] = 3
    maps[0, 7:, 8:], maps[0, 5, 0] = 4, 1
    geometry = FrameGeometry.from_source_size(Preprocessing(20, 20), 100, 200)
    regions = find_regions(compute_evidence(maps)[0], "dent", geometry)
    assert [(region.box, region.strength) for region in regions] == [
        ((80, 140, 100, 200), 1),
        ((10, 20, 30, 60), 0.75),
    ]


def test_padding_is_ignored_and_a_fault_may_cover_the_whole_image():
    maps = np.ones((1, 10, 10))
    maps[0, 0] = 9
    geometry = FrameGeometry.from_source_size(Preprocessing(20, 20, letterbox=True), 100, 50)
    [region] = find_regions(compute_evidence(maps, geometry)[0], "dark", geometry)
    assert region.box == (0, 0, 100, 50)


def test_each_label_of_a_multilabel_model_has_its_regions(write_model, grey_card, tmp_path):
    card = replace(grey_card, task="multilabel", rule=Rule(present_above=(-9.0, 0.0, -9.0)))
    image = draw_faulty_image()
    image.paste(30, (0, 0, 40, 40))
    verdict = Inspector(write_model(tmp_path / "model.onnx", card))(np.asarray(image))
    assert verdict.labels == ("bright", "dark")
    assert [region.box for region in verdict.regions] == [FAULT_BOX, (0, 0, 40, 40)]


def test_score_novelty_and_their_missing_values(write_model, grey_card, encoded, tmp_path):
    novelty = Novelty.pack(4.0, np.array([120.0]), np.array([10.0]), np.zeros((1, 1)))
    card = replace(grey_card, rule=Rule(novelty=novelty))
    inspector = Inspector(write_model(tmp_path / "a.onnx", card, maps=False))
    good, dark = inspector([np.full((16, 16), level, np.uint8) for level in (130, 30)])
    assert good.score == pytest.approx(1 - good.top[0].confidence, abs=1e-6)
    assert (good.novelty, good.labels, good.regions) == (pytest.approx(0.25), (), ())
    assert (dark.score > 0.9, dark.novelty > 1, dark.labels, dark.regions) == (1, 1, ("dark",), ())
    verdict = Inspector(write_model(tmp_path / "b.onnx", replace(grey_card, normal=None)))(
        encoded(120)
    )
    assert (verdict.score, verdict.novelty, verdict.labels) == (None, None, ("good",))


@pytest.fixture
def letterbox_model(write_model, grey_card, tmp_path, monkeypatch):
    """A model that rejects `in/a/x.png` and its copy `in/b/x.png`."""
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path("in", name).mkdir(parents=True)
        draw_faulty_image().save(f"in/{name}/x.png")
    preprocessing = Preprocessing(16, 16, letterbox=True)
    card = replace(grey_card, preprocessing=preprocessing, rule=REJECT_AS_BRIGHT)
    return write_model("model.onnx", card)


def test_json_csv_and_predict_report_the_same_fields(letterbox_model, capsys):
    def run_command(command, style):
        assert main([command, letterbox_model, "in/a", style]) == 0
        return capsys.readouterr().out

    expected = json.loads(run_command("inspect", "--json"))
    assert expected["regions"] == [{"label": "bright", "box": [*FAULT_BOX], "strength": 1}]
    assert json.loads(run_command("predict", "--json")) | {"time": expected["time"]} == expected
    [row] = csv.DictReader(io.StringIO(run_command("inspect", "--csv")))
    assert list(row)[-5:] == ["top3_confidence", "score", "novelty", "labels", "regions"]
    assert row["novelty"] == ""
    assert all(json.loads(row[key]) == expected[key] for key in ("score", "labels", "regions"))


def test_heatmaps_mark_the_fault_and_are_not_inspected(letterbox_model, capsys):
    for _ in range(2):
        assert main(["inspect", letterbox_model, "in", "--json", "--heatmaps", "in/maps"]) == 0
        assert len(capsys.readouterr().out.splitlines()) == 2
    first, _ = Path("in/maps").glob("reject/x-*.png")
    overlay = np.asarray(Image.open(first)).astype(int)
    assert overlay.shape == (362, 724, 3)
    colored_box = Image.fromarray(np.ptp(overlay, axis=2) > 40).getbbox()
    assert np.array(colored_box) * 320 / 724 == pytest.approx(FAULT_BOX, abs=4)


def test_heatmaps_need_a_model_with_maps(write_model, tmp_path, capsys):
    model = write_model(tmp_path / "model.onnx", maps=False)
    assert main(["inspect", model, "x.png", "--heatmaps", str(tmp_path / "maps")]) == 1
    assert "no class activation maps" in capsys.readouterr().err
