import os
import socket
import time
from urllib.parse import urlsplit

import httpx
import pytest
from fastapi.testclient import TestClient

from evolens import Inspector
from evolens.cli import main
from evolens.core import decoding
from evolens.runtime.admission import Limits
from evolens.runtime.server import create_app


def create_client(model, token=None, max_decode_bytes=2**30):
    app = create_app(Inspector(model), token, Limits(50_000, max_decode_bytes, max_requests=4))
    return TestClient(app, base_url="http://localhost:8000")


@pytest.fixture
def client(grey_model):
    return create_client(grey_model)


def test_a_body_and_a_form_get_the_inspectors_verdict(client, grey_model, encoded):
    data = encoded(30, "BMP")
    expected = Inspector(grey_model)(data)
    body = client.post("/predict", content=data).json()
    form = client.post("/predict", data={"note": "x"}, files={"image": ("帧.bmp", data)}).json()
    assert (body["path"], form["path"]) == (None, "帧.bmp")
    for content in (body, form):
        assert (content["label"], content["normal"]) == ("dark", False)
        assert content["top"] == [vars(choice) for choice in expected.top]


def test_pictures_are_returned_on_request(client, write_model, encoded, tmp_path):
    content = client.post("/predict?pictures=true", content=encoded(30)).json()
    assert content["heatmap"].startswith("data:image/")
    client = create_client(write_model(tmp_path / "m.onnx", maps=False))
    content = client.post("/predict?pictures=true", content=encoded(30)).json()
    assert "frame" in content
    assert "heatmap" not in content


def test_bad_requests_get_their_cause(client, encoded, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 10_000)
    good = encoded(120)
    for request, status, cause in [
        ({"content": b""}, 400, "empty"),
        ({"content": b"plain text"}, 400, "not a"),
        ({"content": good[:300]}, 400, "truncated"),
        ({"content": bytes(50_001)}, 413, "limit"),
        ({"content": iter([bytes(30_000)] * 2)}, 413, "limit"),
        ({"content": encoded(120, side=101)}, 413, "pixels"),
        ({"files": {"a": good, "b": good}}, 400, "got 2"),
        ({"content": good, "headers": {"content-type": "multipart/form-data"}}, 400, "got 0"),
        ({"content": good, "params": {"pictures": "maybe"}}, 422, "pictures"),
    ]:
        response = client.post("/predict", **request)
        assert response.status_code == status
        assert cause in response.json()["error"]
    assert client.post("/predict", content=good).json()["normal"] is True


def test_an_image_over_the_decode_limit_gets_413(grey_model, encoded):
    client = create_client(grey_model, max_decode_bytes=5000)
    response = client.post("/predict", content=encoded(30))
    assert response.status_code == 413
    assert "--max_decode_megabytes" in response.json()["error"]


def test_health_metrics_and_schema(client, encoded):
    for data in (encoded(30), encoded(30), encoded(120), b"text", bytes(50_001)):
        client.post("/predict", content=data)
    assert client.get("/health").json()["status"] == "ok"
    assert set(client.get("/metrics").text.splitlines()) >= {
        'evolens_frames_total{label="dark"} 2.0',
        'evolens_frames_total{label="bright"} 0.0',
        'evolens_verdicts_total{verdict="pass"} 1.0',
        'evolens_refused_total{status="400"} 1.0',
        'evolens_refused_total{status="413"} 1.0',
        "evolens_latency_seconds_count 3.0",
    }
    assert "413" in client.get("/openapi.json").json()["paths"]["/predict"]["post"]["responses"]


def test_a_token_is_required_for_predict_and_metrics(grey_model, encoded):
    client = create_client(grey_model, token="secret")
    for authorization, status in [("", 401), ("Bearer wrong", 401), ("Bearer secret", 200)]:
        headers = {"authorization": authorization, "host": "line-pc:8000"}
        assert client.post("/predict", content=encoded(30), headers=headers).status_code == status
        assert client.get("/metrics", headers=headers).status_code == status
    assert client.get("/health").status_code == 200


def test_without_a_token_cross_site_requests_are_refused(client, encoded):
    for headers, status in [
        ({"origin": "http://other.example"}, 403),
        ({"host": "other.example:8000"}, 403),
        ({"host": "[::1]:8000", "origin": "http://[::1]:8000"}, 200),
    ]:
        assert client.post("/predict", content=encoded(30), headers=headers).status_code == status


def test_a_non_loopback_address_needs_a_token(monkeypatch, capsys):
    monkeypatch.delenv("EVOLENS_TOKEN", raising=False)
    assert main(["serve", "absent.onnx", "--host", "0.0.0.0"]) == 2
    assert "needs a token" in capsys.readouterr().err


def test_a_port_in_use_is_reported(grey_model, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["serve", grey_model, "--port", str(listener.getsockname()[1])]) == 1
    assert "another --port" in capsys.readouterr().err


def test_overload_gets_503_until_a_slot_is_free(serving, grey_model, encoded):
    def wait_for_status(status):
        for _ in range(200):
            if (response := http.post("/predict", content=encoded(30))).status_code == status:
                return response
            time.sleep(0.02)
        pytest.fail(f"no response had status {status}")

    with (
        serving(grey_model, "--max_requests", "1") as (url, process),
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        assert urlsplit(url).hostname == "127.0.0.1"
        wait_for_status(200)
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
            headers = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"
            connection.sendall(headers + b"Expect: 100-continue\r\n\r\n")
            assert b" 100 " in connection.recv(100)  # it now holds the only slot
            assert wait_for_status(503).headers["retry-after"] == "1"
            assert http.get("/health").status_code == 200
        assert wait_for_status(200).json()["label"] == "dark"
        process.terminate()
        assert process.stderr.read() == ""
        assert process.wait() == (1 if os.name == "nt" else 143)
