"""The reports in Chromium, at the width of a phone."""

import shutil

import numpy as np
import pytest
from markupsafe import Markup

from evolens.data.frames import Frames
from evolens.evolution.genome import Shape
from evolens.reporting.charts import Axis, Series, render_chart
from evolens.reporting.rendering import render_template
from evolens.reporting.report import write_test_results

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)

MEASURE_OVERFLOW = """() => Math.max(
  ...[document.documentElement, ...document.querySelectorAll(".scroll")]
    .map(element => element.scrollWidth - element.clientWidth)
)"""
MEASURE_TITLE_GAP = """() => Math.min(...[...document.querySelectorAll(".chart > svg")].map(svg => {
  const ticks = [...svg.querySelectorAll("text[text-anchor=end]")];
  const left = Math.min(...ticks.map(tick => tick.getBoundingClientRect().left));
  return left - svg.querySelector("text[transform]").getBoundingClientRect().right;
}))"""


def render_search_section():
    chart = render_chart(
        [Series("a", [1, 2], [0.9991, 0.99925])], Axis("x"), Axis("Accuracy", percent=True)
    )
    row = {"parameters": 1_234_567, "macs": 123_456_789, "latency_ms": 0.1234}
    row |= {"val_accuracy": 0.99, "test_accuracy": 0.98, "checkpoint": "front-0123456789ab.ckpt"}
    layer = {"gene": "S7,2,256", "name": "Separable convolution", "thickness": 16}
    layer |= {"details": "kernel 7, stride 2, channels 256", "shape": Shape(256, 128, 128)}
    return render_template(
        "search.html",
        candidate_count=9,
        failure_count=0,
        fold_count=5,
        shortfall=None,
        generation_count=2,
        progress_charts=[chart],
        front_chart=Markup(),
        finalists=[("C3,1,128 " * 12, row), ("C3,2,8", row)],
        gene_legend=[("C", "Convolution", ("kernel", "stride", "channels"))],
        comparison=None,
        layers=[layer],
        input_side=128,
    )


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_a_report_fits_a_phone_and_enlarges_images(tmp_path, make_card, sample_outputs):
    predictions, labels, groups = sample_outputs(60)
    paths = [f"{index}.png" for index in range(60)]
    frames = Frames(np.zeros((60, 8, 8, 1), np.uint8), labels, groups, paths, groups < 9)
    section = render_search_section()
    write_test_results(tmp_path, make_card(), predictions, frames, "parts", extra_html=section)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.goto((tmp_path / "report.html").as_uri())
        assert page.evaluate(MEASURE_OVERFLOW) == 0
        assert page.evaluate(MEASURE_TITLE_GAP) > 0
        assert page.inner_text("#finalists .highlight").startswith("winner")

        image = page.locator(".gallery img").first
        preview_height = image.bounding_box()["height"]
        page.click("[aria-label=Enlarge]")
        assert image.bounding_box()["height"] > 2 * preview_height
        page.keyboard.press("Escape")
        assert image.bounding_box()["height"] == preview_height
