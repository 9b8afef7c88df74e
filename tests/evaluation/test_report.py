import csv
import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from evolens.core.decision import Predictions, Rule
from evolens.data.frames import Frames
from evolens.evaluation.metrics import compute_metrics
from evolens.reporting.charts import Axis, Series, render_chart
from evolens.reporting.figures import compute_trade_off
from evolens.reporting.gallery import select_worst_errors
from evolens.reporting.report import read_predictions, strip_thumbnails, write_test_results


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def write_report(
    directory, card, predictions, labels, groups, paths=None, origin="a directory", **options
):
    paths = paths or [f"{index}.png" for index in range(len(labels))]
    frames = Frames(np.zeros((len(labels), 8, 8, 1), np.uint8), labels, groups, paths)
    write_test_results(directory, card, predictions, frames, origin, **options)
    return (directory / "report.html").read_text(encoding="utf-8")


def test_the_report_is_offline_and_leads_with_the_two_rates(tmp_path, make_card, sample_outputs):
    predictions, labels, groups = sample_outputs(200, shots=3)
    predictions = replace(predictions, maps=np.ones((len(labels), 3, 2, 2)))
    history = tmp_path / "history.csv"
    history.write_text("epoch,train_loss,val_loss,val_top1\n1,0.9,,\n2,0.5,0.6,0.8\n")
    html = write_report(tmp_path, make_card(), predictions, labels, groups, history_path=history)
    page, metrics = ParsedPage(html), json.loads((tmp_path / "metrics.json").read_text("utf-8"))

    escape, overkill = re.findall(r"<b>(.*?)</b>", html)[:2]
    assert (escape, overkill) == tuple(
        f"{metrics[k]:.1%}" for k in ("escape_rate", "overkill_rate")
    )
    assert "Learning curves" in page.text and "synthetic" not in page.text
    assert len(page.links) == 24 and all(link.startswith("data:image") for link in page.links)
    stripped = ParsedPage(strip_thumbnails(html))
    assert not stripped.links and stripped.text == page.text
    recomputed = replace(compute_metrics(*read_predictions(tmp_path)), origin="a directory")
    assert json.loads(json.dumps(recomputed.to_dict())) == metrics


def test_names_are_escaped_and_synthetic_data_is_declared(tmp_path, make_card, sample_outputs):
    names = ("正常", '"><script>x</script>', "<img src=//a>")
    predictions, labels, groups = sample_outputs(100, separation=0.5)
    paths = ["/home/private/\udcd5<iframe>.png"] * 100
    page = ParsedPage(
        write_report(
            tmp_path, make_card(names=names), predictions, labels, groups, paths, "synthetic <u>"
        )
    )
    assert not {"script", "iframe", "u"} & set(page.tags) and "//a" not in page.links
    assert all(
        text in page.text for text in (*names, "<iframe>.png", "comes from synthetic frames")
    )
    assert "private" not in page.text


def test_label_issues_are_escaped_for_excel(tmp_path, make_card):
    card = make_card(("ok", "=crack", "脏污"))
    rows = [[0.9, 0.05, 0.05], [0.05, 0.5, 0.45], [0.5, 0.45, 0.05], [0.02, 0.03, 0.95]]
    paths = ["right.png", "a;=1+1.png", "unsure.png", "@wrong.png"]
    logits = np.log(rows)
    write_report(
        tmp_path, card, Predictions(logits, logits), np.array([0, 1, 1, 1]), np.arange(4), paths
    )
    content = (tmp_path / "review.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    assert list(csv.reader(content.decode().splitlines()))[1:] == [
        ["'@wrong.png", "likely wrong", "'=crack", "0.03", "脏污", "0.95"],
        ["a;'=1+1.png", "likely double", "'=crack", "0.5", "脏污", "0.45"],
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("normal", ["ok", None])
@pytest.mark.parametrize(("group_count", "normal_share"), [(1, 1), (20, 0), (20, 1)])
def test_one_sided_test_sets_get_a_report(
    tmp_path, make_card, sample_outputs, normal, group_count, normal_share
):
    html = write_report(
        tmp_path,
        make_card(normal=normal),
        *sample_outputs(group_count, separation=20, normal_share=normal_share),
    )
    assert "Every verdict was right" in html and "nan" not in ParsedPage(html).text.lower().split()


def test_an_exceeded_budget_is_reported(tmp_path, make_card, sample_outputs):
    card = make_card(rule=Rule(max_escape=0.02, pass_above=-3))
    assert "more than chance explains" in write_report(tmp_path, card, *sample_outputs(300))


def test_a_large_test_gives_a_small_report(tmp_path, make_card, sample_outputs):
    card = make_card(tuple(f"class {index}" for index in range(100)), "class 0")
    html = write_report(tmp_path, card, *sample_outputs(10_000, class_count=100, normal_share=0.5))
    assert len(html) < 150_000 and "class 99" in html


def test_the_curve_matches_scikit_learn():
    rng = np.random.default_rng(0)
    is_normal = rng.random(300) < 0.5
    odds = (rng.normal(size=300) + is_normal).round(1)
    escape, overkill = compute_trade_off(odds, is_normal, np.zeros(300, bool))
    false_positive_rates, true_positive_rates, _ = roc_curve(
        is_normal, odds, drop_intermediate=False
    )
    assert escape == pytest.approx(false_positive_rates) and overkill == pytest.approx(
        1 - true_positive_rates
    )


def test_errors_are_selected_across_types_and_groups_then_sorted_by_confidence():
    logits = np.array([[9, 0, 0], [8, 0, 0], [7, 0, 0], [0, 1, 0], [0, 0, 2], [5, 0, 0]])
    decisions = Rule().decide(Predictions(logits, logits), 0)
    labels, groups = np.array([1, 1, 1, 0, 1, 0]), np.array([0, 0, 1, 2, 3, 4])
    assert select_worst_errors(decisions, labels, groups, 0, 4).tolist() == [0, 2, 4, 3]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("values", [[1], [5, 5], [0.991, 0.9973], [3e3, 2e8], [20, 50]])
def test_an_axis_covers_its_values_with_a_few_ticks(values, log):
    ticks = Axis("x", log=log).compute_ticks(values)
    assert 2 <= len(ticks) <= 8 and ticks[0] <= min(values) and max(values) <= ticks[-1]


def test_a_chart_without_finite_points_is_empty():
    assert not render_chart([Series("a", [1], [float("nan")])], Axis("x"), Axis("y"))


def test_the_gallery_is_sorted_and_names_no_fault_on_an_unfamiliar_frame(tmp_path, make_card):
    rows = [[0.3, 0.6, 0.1], [np.nan] * 3, [0.05, 0.05, 0.9], [0.8, 0.1, 0.1], [0.1, 0.8, 0.1]]
    predictions, labels = Predictions(np.log(rows), np.log(rows)), np.array([0, 2, 1, 2, 1])
    html = write_report(tmp_path, make_card(), predictions, labels, np.arange(5))
    assert re.findall(r'class="confidence">(.*?)<', html) == ["90.0%", "80.0%", "60.0%"]
    last_caption = re.findall(r"<figcaption>(.*?)</figcaption>", html, re.DOTALL)[-1]
    assert "Rejected as unfamiliar" in last_caption and "crack" not in last_caption
    assert re.findall(r'(\w+) <span class="badge">worst', html) == ["ok", "dent"]


@pytest.mark.parametrize("class_count", [2, 3, 4])
def test_top3_is_shown_from_four_classes(tmp_path, make_card, sample_outputs, class_count):
    card = make_card(("ok", "a", "b", "c")[:class_count])
    html = write_report(tmp_path, card, *sample_outputs(50, class_count=class_count))
    assert ("Top-3" in html) == (class_count == 4)
    assert "AUROC" in html


@pytest.mark.parametrize("values", [[1, 1], [0.5, 0.5]])
def test_a_constant_percentage_stays_within_100(values):
    assert values[0] <= Axis("y", percent=True).compute_ticks(values)[-1] <= 1
