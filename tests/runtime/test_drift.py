import logging
from dataclasses import replace

import numpy as np
import pytest
from fastapi.testclient import TestClient

from evolens import Inspector
from evolens.core.card import Card
from evolens.core.drift import (
    DriftDetector,
    FrameStatistics,
    fit_control_limits,
    fit_drift_reference,
)
from evolens.runtime import drift_monitor
from evolens.runtime.admission import Limits
from evolens.runtime.server import create_app


def draw_statistics(rng, labels, shot_count=1, shift=(0, 0, 0)):
    """Draw parts of 3 well-separated classes. `shift` is in within-class standard deviations."""
    labels = np.repeat(labels, shot_count)
    noise = rng.normal(shift, size=(len(labels) // shot_count, 3)).repeat(shot_count, axis=0)
    means = np.array([[-4, -1.5, 120], [4, -1.0, 110], [6, -1.2, 60]])[labels]
    log_odds, log_novelty, brightness = (means + noise * [1, 0.2, 4]).T
    values = np.column_stack([1 / (1 + np.exp(-log_odds)), np.exp(log_novelty), brightness])
    return FrameStatistics(values, labels)


def fit_detector(rng, labels, shot_count=1):
    statistics = draw_statistics(rng, labels, shot_count)
    groups = np.arange(len(labels)).repeat(shot_count)
    return DriftDetector(fit_control_limits(statistics, groups, 3))


@pytest.mark.parametrize("shot_count", [1, 10])
@pytest.mark.parametrize("class_sizes", [(6, 3, 1), (30, 30, 30)])
def test_another_class_mix_raises_no_alarm(class_sizes, shot_count):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        detector = fit_detector(rng, np.repeat([0, 1, 2], class_sizes), shot_count)
        production = np.repeat([0, 2, 1], 300 // shot_count)
        assert detector.update(draw_statistics(rng, production, shot_count)) == []


@pytest.mark.parametrize(
    ("statistic", "shift"),
    [("score", (4, 0, 0)), ("novelty", (0, 4, 0)), ("brightness", (0, 0, -4))],
)
def test_a_shift_gives_one_event_and_its_end_another(statistic, shift):
    rng, good = np.random.default_rng(0), np.zeros(200, int)
    detector = fit_detector(rng, np.repeat([0, 1, 2], 30))
    assert detector.update(draw_statistics(rng, good[:29], shift=shift)) == []
    [event] = detector.update(draw_statistics(rng, good[:10], shift=shift))
    assert (event.statistic, event.is_drifting) == (statistic, True)
    assert detector.update(draw_statistics(rng, good, shift=shift)) == []
    [event] = detector.update(draw_statistics(rng, good))
    assert (event.statistic, event.is_drifting) == (statistic, False)


def test_a_run_of_unfamiliar_frames_is_drift():
    detector = fit_detector(np.random.default_rng(0), [0, 0, 1])
    frames = FrameStatistics(np.tile([0.5, 1.01, 120], (30, 1)), np.full(30, 3))
    assert [event.statistic for event in detector.update(frames)] == ["novelty"]


@pytest.mark.parametrize("is_one_class", [False, True])
def test_a_run_of_a_fault_absent_from_validation_is_drift_only_for_one_class(is_one_class):
    rng = np.random.default_rng(0)
    validation = draw_statistics(rng, np.zeros(10, int))
    detector = DriftDetector(fit_control_limits(validation, np.arange(10), 3, is_one_class))
    detector.update(draw_statistics(rng, np.ones(100, int)))
    assert detector.get_states()["score"] == is_one_class


def test_fewer_than_three_groups_give_no_reference():
    statistics = draw_statistics(np.random.default_rng(0), [0, 1], shot_count=20)
    assert fit_control_limits(statistics, statistics.strata, 3) is None


@pytest.fixture
def drift_card(grey_model, grey_card):
    """A card whose validation frames have grey levels of 116 to 125, and no novelty."""
    pixels = np.arange(116, 126, dtype=np.uint8).repeat(256).reshape(10, 16, 16, 1)
    decisions = grey_card.decide(Inspector(grey_model).predict_frames(pixels))
    return replace(grey_card, drift=fit_drift_reference(pixels, decisions, np.arange(10)))


def test_the_reference_survives_serialization(drift_card):
    assert drift_card.drift.novelty == ()
    assert Card.from_json(drift_card.to_json()) == drift_card


def test_the_server_reports_drift_once_and_restarts_on_a_reload(
    write_model, drift_card, grey_model, encoded, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(drift_monitor.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(drift_monitor.logger, "propagate", False)
    caplog.set_level(logging.INFO, drift_monitor.logger.name)
    inspector = Inspector(write_model(tmp_path / "model.onnx", drift_card))
    app = create_app(inspector, None, Limits(50_000, 2**30, max_requests=4))

    def send_frames(grey_level, count):
        """Return the drift metrics after `count` frames."""
        for _ in range(count):
            assert client.post("/predict", content=encoded(grey_level)).status_code == 200
        lines = client.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith("evolens_drift")]

    def format_metrics(value):
        return [f'evolens_drift{{statistic="{name}"}} {value}' for name in ("score", "brightness")]

    with TestClient(app, base_url="http://localhost") as client:
        assert send_frames(120, 35) == format_metrics(0.0)
        assert send_frames(90, 35) == format_metrics(1.0)
        assert send_frames(120, 35) == format_metrics(0.0)
        shifted, ended = (message for message in caplog.messages if message.startswith("Drift"))
        assert "brightness is lower (latest 91.5, expected 114 to 127)" in shifted
        assert "ended" in ended
        send_frames(90, 35)
        inspector.reload(write_model(tmp_path / "new.onnx", replace(drift_card, origin="new")))
        assert send_frames(90, 1) == format_metrics(0.0)
        inspector.reload(grey_model)
        assert send_frames(90, 1) == []
