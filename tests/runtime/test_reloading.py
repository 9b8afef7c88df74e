import json
import logging
import shutil
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient

from evolens import EvolensError, Inspector
from evolens.core.decision import Rule
from evolens.core.decoding import Preprocessing
from evolens.core.novelty import Novelty
from evolens.runtime import reloading
from evolens.runtime.admission import Limits
from evolens.runtime.model_file import compute_model_digest
from evolens.runtime.printing import create_printer
from evolens.runtime.server import create_app


@pytest.fixture
def model_path(grey_model, tmp_path):
    return Path(shutil.copy(grey_model, tmp_path / "model.onnx"))


@pytest.fixture
def replace_model(write_model, grey_card, model_path):
    """Return a function that installs a model whose dark class is `label`, and gives its digest."""

    def install(label, side=16):
        classes = label, "good", "bright"
        card = replace(grey_card, classes=classes, preprocessing=Preprocessing(side, side))
        Path(write_model(model_path.with_suffix(".new"), card, side=side)).replace(model_path)
        return compute_model_digest(model_path)

    return install


@pytest.fixture
def errors(caplog, monkeypatch):
    """Return a function that lists the logged reload errors."""
    monkeypatch.setattr(reloading.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(reloading.logger, "propagate", False)
    return lambda: [record.message for record in caplog.records if record.levelno == logging.ERROR]


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.005)
    pytest.fail("the condition was not met in 30 s")


def test_reload_switches_classes_and_size_and_frees_the_old_model(
    model_path, replace_model, encoded
):
    inspector = Inspector(model_path)
    assert inspector(encoded(30)).label == "dark"
    old_model = weakref.ref(inspector.model_file)
    assert not inspector.reload()
    digest = replace_model("black", side=24)
    assert inspector.reload()
    verdict = inspector(encoded(30))
    assert (verdict.label, verdict.model, inspector.model) == ("black", digest, digest)
    assert old_model() is None


def test_a_model_that_cannot_load_or_run_is_refused(
    model_path, write_model, grey_card, encoded, tmp_path
):
    inspector = Inspector(model_path)
    digest = inspector.model
    wrong_detector = Novelty(1.0, 7, "AAAA")
    for index, card in enumerate(
        [
            replace(grey_card, preprocessing=Preprocessing(20, 20)),
            replace(grey_card, normal="absent"),
            replace(grey_card, rule=Rule(novelty=wrong_detector)),
        ]
    ):
        with pytest.raises(EvolensError, match="fails on a frame"):
            inspector.reload(write_model(tmp_path / f"{index}.onnx", card))
    with pytest.raises(EvolensError, match="not finite"):
        inspector.reload(write_model(tmp_path / "nan.onnx", slope=float("nan")))
    with pytest.raises(EvolensError, match="does not exist"):
        inspector.reload(tmp_path / "absent.onnx")
    assert inspector(encoded(30)).model == digest
    assert inspector.reload_counts == {"ok": 0, "error": 5}


def test_a_stalled_copy_logs_one_error_and_loads_once_complete(model_path, replace_model, errors):
    inspector = Inspector(model_path)
    poller = reloading.ModelPoller(lambda: model_path, inspector.reload)
    old_digest, new_digest = inspector.model, replace_model("black")
    data = model_path.read_bytes()

    def write_and_poll(content):
        model_path.write_bytes(content)
        for _ in range(4):
            poller.poll()
        return inspector.model, len(errors())

    for size in (0, 100, len(data) // 2, len(data) - 1):
        assert write_and_poll(data[:size]) == (old_digest, 1)
    assert write_and_poll(data) == (new_digest, 1)
    assert write_and_poll(data[:100].ljust(len(data), b"\0")) == (new_digest, 2)
    model_path.unlink()
    for _ in range(4):
        poller.poll()
    assert len(errors()) == 3 and "does not exist" in errors()[-1]


def test_100_swaps_under_load_lose_no_request(model_path, replace_model, encoded, monkeypatch):
    monkeypatch.setattr(reloading, "POLL_SECONDS", 0.002)
    inspector, frame, stop_event = Inspector(model_path), encoded(30), threading.Event()
    label_by_digest, responses = {inspector.model: "dark"}, []
    app = create_app(inspector, None, Limits(50_000, 2**30, max_requests=8))

    def send_requests():
        while not stop_event.is_set():
            responses.append(client.post("/predict", content=frame))

    with (
        TestClient(app, base_url="http://localhost") as client,
        inspector.auto_reload(),
        ThreadPoolExecutor(4) as pool,
    ):
        futures = [pool.submit(send_requests) for _ in range(4)]
        try:
            for index in range(100):
                digest = replace_model(f"dark{index}", side=16 + index % 3)
                label_by_digest[digest] = f"dark{index}"
                wait_until(lambda digest=digest: responses and digest in responses[-1].text)
        finally:
            stop_event.set()
        assert [future.exception() for future in futures] == [None] * 4
        metrics = client.get("/metrics").text.splitlines()
    assert {response.status_code for response in responses} == {200}
    verdicts = [response.json() for response in responses]
    assert all(label_by_digest[verdict["model"]] == verdict["label"] for verdict in verdicts)
    assert len({verdict["model"] for verdict in verdicts}) >= 100
    assert set(metrics) >= {
        f'evolens_model_info{{id="{digest}"}} 1.0',
        'evolens_reloads_total{result="ok"} 100.0',
        'evolens_reloads_total{result="error"} 0.0',
        f'evolens_verdicts_total{{verdict="reject"}} {len(verdicts)}.0',
    }


def test_serve_reloads_a_replaced_file(serving, model_path, replace_model, encoded):
    with (
        serving(str(model_path), "--reload") as (url, process),
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        model_path.write_bytes(b"text")
        assert "Reload error" in process.stderr.readline()
        assert http.post("/predict", content=encoded(30)).json()["label"] == "dark"
        digest = replace_model("black")
        assert digest in process.stderr.readline()
        assert http.post("/predict", content=encoded(30)).json()["label"] == "black"
        assert http.get("/health").json()["model"] == digest


def test_watch_reloads_and_sorts_by_the_new_classes(model_path, replace_model, encoded, tmp_path):
    (frames := tmp_path / "frames").mkdir()
    (frames / "a.png").write_bytes(encoded(30))
    command = [sys.executable, "-m", "evolens", "inspect", model_path, frames, "--json"]
    command += ["--watch", "--reload", "--state", tmp_path / "state"]
    command += ["--sort", frames / "review", "--heatmaps", frames / "maps"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        try:
            assert json.loads(process.stdout.readline())["label"] == "dark"
            digest = replace_model("black", side=24)
            assert any(digest in line for line in process.stderr)
            (frames / "b.png").write_bytes(encoded(31))
            row = json.loads(process.stdout.readline())
        finally:
            process.terminate()
    assert (Path(row["path"]).name, row["label"], row["model"]) == ("b.png", "black", digest)
    assert (frames / "review/dark/a.png").is_file() and (frames / "review/black/b.png").is_file()
    assert len(list(frames.glob("maps/reject/*.png"))) == 2


def test_a_table_names_the_model_whatever_its_class_count(grey_model, grey_card, encoded, capsys):
    verdict = replace(Inspector(grey_model)(encoded(120)), path="a.png")
    two_class_card = replace(grey_card, classes=("a", "good"), names=("a", "good"))
    print_row = create_printer(two_class_card, may_reload=True)
    print_row(verdict)
    print_row(replace(verdict, top=verdict.top[:2]))
    heading, *rows = (line.split()[-2:] for line in capsys.readouterr().out.splitlines())
    assert (heading, rows) == (["model", "path"], [[verdict.model, "a.png"]] * 2)
