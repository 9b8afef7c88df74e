import itertools
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from evolens import EvolensError, Failure, ImageError, Inspector
from evolens.core.card import CARD_KEY
from evolens.core.decision import Rule
from evolens.core.onnx_session import create_session
from evolens.runtime.model_file import ModelFile


def test_path_bytes_and_array_get_the_same_verdict(grey_model, encoded, tmp_path):
    inspector, path = Inspector(grey_model), tmp_path / "帧 1.png"
    path.write_bytes(encoded(200))
    array = np.full((50, 70), 200, np.uint8)
    for image in (path, str(path), encoded(200), bytearray(encoded(200)), array):
        verdict = inspector.inspect(image)
        assert (verdict.label, verdict.normal, verdict.unfamiliar) == ("bright", False, False)
        assert [choice.index for choice in verdict.top] == [2, 1, 0]
        assert sum(choice.confidence for choice in verdict.top) == pytest.approx(1, abs=1e-5)
    assert inspector(path).path == str(path)


def test_verdicts_keep_the_input_order(grey_model):
    inspector = Inspector(grey_model)
    stack = np.uint8([30, 120, 210] * 150).reshape(-1, 1, 1, 1) * np.ones((16, 16, 1), np.uint8)
    for images in (stack[:30], list(stack[:30]), iter(stack[:30])):
        assert [verdict.label for verdict in inspector(images)] == ["dark", "good", "bright"] * 10
    predictions = inspector.predict_frames(stack)
    assert predictions.logits.argmax(axis=1).tolist() == [0, 1, 2] * 150
    assert predictions.maps.shape == (450, 3, 16, 16)


def test_invalid_image_raises_from_inspect_and_is_a_failure_in_a_stream(grey_model, encoded):
    inspector, images = Inspector(grey_model), [encoded(120), b"text", None, encoded(30)]
    with pytest.raises(ImageError, match="image 1: not a PNG"):
        inspector(images)
    rows = list(inspector.stream(images))
    assert [isinstance(row, Failure) for row in rows] == [False, True, True, False]


def test_stream_read_ahead_is_bounded(grey_model, encoded):
    read_count = itertools.count()
    rows = Inspector(grey_model, threads=2).stream(encoded(120) for _ in read_count)
    assert next(rows).normal
    rows.close()
    assert next(read_count) <= 6


def test_concurrent_callers_stay_within_the_thread_limit(grey_model, encoded, monkeypatch):
    run, lock, active_threads = ModelFile.run, threading.Lock(), [0]

    def run_counted(self, frames, threads):
        with lock:
            active_threads.append(active_threads[-1] + threads)
        time.sleep(0.002)
        with lock:
            active_threads.append(active_threads[-1] - threads)
        return run(self, frames, threads)

    monkeypatch.setattr(ModelFile, "run", run_counted)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    inspector = Inspector(grey_model, threads=3)
    inspector(encoded(30))
    assert active_threads == [0, 3, 0]
    with ThreadPoolExecutor(12) as pool:
        verdicts = list(pool.map(inspector, map(encoded, [30, 120, 210] * 30)))
    assert [verdict.label for verdict in verdicts] == ["dark", "good", "bright"] * 30
    assert max(active_threads) == 3


def test_the_stored_rule_decides(write_model, grey_card, encoded, tmp_path):
    strict = replace(grey_card, rule=Rule(pass_above=50.0))
    verdict = Inspector(write_model(tmp_path / "a.onnx", strict))(encoded(130))
    assert (verdict.label, verdict.normal, verdict.top[0].label) == ("bright", False, "bright")
    without_normal = Inspector(write_model(tmp_path / "b.onnx", replace(grey_card, normal=None)))
    assert without_normal(encoded(130)).normal is None
    assert without_normal.model != verdict.model


def test_invalid_model_file_error_names_the_cause(write_model, grey_card, tmp_path):
    newer_card = json.dumps(json.loads(grey_card.to_json()) | {"format": 99})
    two_class_card = replace(grey_card, classes=("a", "good"), names=("a", "b"))
    (tmp_path / "text").write_bytes(b"hello")
    (tmp_path / "empty").touch()
    for path, cause in {
        tmp_path: "is a directory",
        tmp_path / "absent": "does not exist",
        tmp_path / "text": "not ONNX",
        tmp_path / "empty": "not ONNX",
        write_model(tmp_path / "a", metadata={}): "without classes",
        write_model(tmp_path / "b", metadata={CARD_KEY: "{"}): "damaged",
        write_model(tmp_path / "c", metadata={CARD_KEY: newer_card}): "upgrade Evolens",
        write_model(tmp_path / "d", two_class_card): "does not match",
    }.items():
        with pytest.raises(EvolensError, match=cause):
            Inspector(path)


def test_session_thread_count_follows_the_cpu_affinity(grey_model, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    model = Path(grey_model).read_bytes()
    assert create_session(model).get_session_options().intra_op_num_threads == 3
    assert create_session(model, 1).get_session_options().intra_op_num_threads == 1
