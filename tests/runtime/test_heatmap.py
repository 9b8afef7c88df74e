import numpy as np
import pytest

from evolens.runtime.heatmap import render_overlay


def create_class_map(offset=0.0):
    class_map = np.full((4, 8), offset)
    class_map[1, 6] += 5
    return class_map


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("offset", [0.0, -7.0])
def test_the_overlay_covers_only_the_peak_of_the_map(channels, offset):
    pixels = np.full((400, 800, channels), 50, np.uint8)
    overlay = np.asarray(render_overlay(pixels, create_class_map(offset), size=160))
    assert overlay.shape == (80, 160, 3)
    assert overlay[30, 130, 0] > 140
    assert (overlay[55:] == 50).all() and (overlay[:, :80] == 50).all()


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (230, 40, 20), (255, 220, 40)])
def test_the_overlay_contrasts_with_a_part_of_any_color(color):
    pixels = np.full((80, 160, 3), color, np.uint8)
    overlay = np.asarray(render_overlay(pixels, create_class_map())).astype(int)
    saturation = np.ptp(overlay, axis=2)
    assert saturation[30, 130] > 80 and saturation[:, :80].max() == 0
    assert {(0, 0, 0), (255, 255, 255)} <= set(map(tuple, overlay[30, 115:125].tolist()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, -3.0, np.nan])
def test_a_map_without_evidence_leaves_the_frame_unchanged(value):
    overlay = render_overlay(np.full((64, 64, 1), 50, np.uint8), np.full((2, 2), value))
    assert (np.asarray(overlay) == 50).all()
