"""The server's limits on memory and connections."""

import asyncio
import json
import socket
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager

import httpx
import pytest
import uvicorn

from evolens import Inspector
from evolens.runtime import connections, requests, server
from evolens.runtime.admission import MEGABYTE, AdmissionController, ByteBudget, Limits

LIMITS = Limits(max_body_bytes=64 * MEGABYTE, max_decode_bytes=1000 * MEGABYTE, max_requests=8)
REQUEST_START = b"POST /predict HTTP/1.1\r\nHost: localhost\r\n"


@contextmanager
def run_server(inspector, limits=LIMITS, token=None):
    """Serve on a thread, and yield the loopback port."""
    config = uvicorn.Config(
        server.create_app(inspector, token, limits),
        http=connections.HeaderTimeoutProtocol,
        log_config=None,
        lifespan="off",
    )
    instance = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=instance.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            instance.should_exit = True
            thread.join()


def open_connection(port):
    return socket.create_connection(("127.0.0.1", port), timeout=30)


def read_until_closed(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


@pytest.mark.parametrize("status", [401, 413, 503])
def test_urllib_gets_the_status_of_a_rejected_large_body(grey_model, status):
    limits = Limits((1 if status == 413 else 64) * MEGABYTE, MEGABYTE, max_requests=1)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        run_server(Inspector(grey_model), limits, "secret" if status == 401 else None) as port,
        open_connection(port) as connection,
    ):
        if status == 503:
            connection.sendall(REQUEST_START + b"Content-Length: 9\r\nExpect: 100-continue\r\n\r\n")
            assert b" 100 " in connection.recv(100)
        for body in (bytes(6 * MEGABYTE), iter([bytes(MEGABYTE)] * 6)):
            with pytest.raises(urllib.error.HTTPError) as caught:
                opener.open(f"http://127.0.0.1:{port}/predict", body, timeout=30)
            with caught.value as response:
                assert response.status == status
                assert list(json.load(response)) == ["error"]


@pytest.mark.parametrize(
    "sent", [b"", REQUEST_START, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea"]
)
def test_a_connection_without_complete_headers_is_closed(grey_model, monkeypatch, sent):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 0.5)
    with run_server(Inspector(grey_model)) as port, open_connection(port) as connection:
        connection.sendall(sent)
        assert read_until_closed(connection).count(b"200 OK") == sent.count(b"\r\n\r\n")


def test_a_stalled_upload_outlives_the_header_timeout_and_gets_408(grey_model, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(connections, "DRAIN_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(requests, "UPLOAD_TIMEOUT_SECONDS", 1)
    with run_server(Inspector(grey_model)) as port, open_connection(port) as connection:
        connection.sendall(REQUEST_START + b"Content-Length: 9\r\n\r\n1234")
        assert read_until_closed(connection).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_large_body_gets_its_verdict(grey_model, encoded, is_chunked):
    data = encoded(30, "BMP", side=4200)
    with run_server(Inspector(grey_model)) as port, httpx.Client(trust_env=False) as client:
        content = iter([data]) if is_chunked else data
        response = client.post(f"http://127.0.0.1:{port}/predict", content=content, timeout=60)
    assert response.json()["label"] == "dark"


def test_a_budget_is_first_in_first_out_and_survives_cancellation():
    async def run_scenario():
        budget, order = ByteBudget(10), []

        async def reserve(size):
            async with budget.reserve(size):
                order.append(size)

        async with budget.reserve(6):
            tasks = [asyncio.create_task(reserve(size)) for size in (9, 8, 1)]
            await asyncio.sleep(0.01)
            tasks[0].cancel()
            await asyncio.sleep(0.01)
            assert order == []
        await asyncio.gather(*tasks[1:])
        assert order == [8, 1]
        assert budget.is_available(10)

    asyncio.run(run_scenario())


@pytest.mark.parametrize(("body_megabytes", "decode_megabytes"), [(1, 600), (60, 600), (60, 100)])
def test_large_requests_stay_in_budget_and_do_not_block_others(body_megabytes, decode_megabytes):
    async def run_scenario():
        controller, gate = AdmissionController(LIMITS, thread_count=4), threading.Event()
        uploads, decodes = [], []

        def decode():
            decodes.append(decode_megabytes)
            return gate.wait(30)

        async def send_request(function, body_size, peak_size):
            async with controller.admit() as admission:
                await admission.reserve_body(body_size * MEGABYTE)
                uploads.append(body_size)
                return await admission.run_decode(
                    function, body_size * MEGABYTE, peak_size * MEGABYTE
                )

        large_requests = asyncio.gather(
            *(send_request(decode, body_megabytes, decode_megabytes) for _ in range(8)),
            return_exceptions=True,
        )
        try:
            await asyncio.sleep(0.05)
            assert sum(uploads) <= 128
            assert await asyncio.wait_for(send_request(lambda: "pass", 9, 30), 30) == "pass"
            assert sum(decodes) <= 1000
        finally:
            gate.set()
        results = [getattr(result, "status_code", result) for result in await large_requests]
        assert results == [True] * 4 + [503] * 4

    asyncio.run(run_scenario())
