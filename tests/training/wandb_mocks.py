"""A parser for W&B's offline logs, and a mock of its API on loopback."""

import gzip
import json
import re
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BLOCK_SIZE, HEADER_SIZE = 32768, 7
FULL_RECORD, LAST_FRAGMENT = 1, 4


def parse_records(path):
    """Yield the records of a .wandb file, which is a LevelDB log after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload = path.read_bytes(), HEADER_SIZE, b""
    while offset + HEADER_SIZE <= len(data):
        if (remaining := BLOCK_SIZE - offset % BLOCK_SIZE) < HEADER_SIZE:
            offset += remaining
            continue
        _, size, fragment_type = struct.unpack_from("<IHB", data, offset)
        offset += HEADER_SIZE + size
        payload += data[offset - size : offset]
        if fragment_type in (FULL_RECORD, LAST_FRAGMENT):
            yield Record.FromString(payload)
            payload = b""


def read_offline_records(run, record_type):
    """Return the offline records of one type in the run directory `run`."""
    paths = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    records = (record for path in paths for record in parse_records(path))
    return [getattr(record, record_type) for record in records if record.HasField(record_type)]


def read_offline_metric(run, name):
    """Return the logged values of one metric, in order."""
    items = (item for row in read_offline_records(run, "history") for item in row.item)
    return [
        json.loads(item.value_json)
        for item in items
        if (item.key or ".".join(item.nested_key)) == name
    ]


class MockApiHandler(BaseHTTPRequestHandler):
    """Assigns the server's `trials` in order, and rejects unknown queries with status 400."""

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw)
        if self.server.is_down:
            return self.respond(503, {})
        if self.path.endswith("file_stream"):
            lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.history.setdefault(self.path.split("/")[-2], []).extend(
                map(json.loads, lines)
            )
            return self.respond(200, {"stopped": self.server.stop_requested})
        name = re.search(r"(?:query|mutation)\s+(\w+)", body["query"])[1]
        data = self.resolve_query(name, body.get("variables") or {})
        self.respond(200 if data else 400, {"data": data} if data else {"error": f"no {name}"})

    def resolve_query(self, name, variables):
        server = self.server
        server.calls.append((name, variables))
        project = {"id": "p", "name": "evolens", "entity": {"id": "e", "name": "plant"}}
        if name == "UpsertSweep":
            server.sweep = variables["config"]
            return {"upsertSweep": {"sweep": {"name": "s1", "project": project}}}
        if name == "SweepWithRuns":
            return {"project": {"sweep": {"config": server.sweep, "runs": {"edges": []}}}}
        if name == "CreateAgent":
            return {"createAgent": {"agent": {"id": "a1"}}}
        if name == "Heartbeat":
            idle = not json.loads(variables["runState"])
            commands = [server.trials.pop(0)] if idle and server.trials else []
            return {"agentHeartbeat": {"commands": json.dumps(commands)}}
        if name == "UpsertBucket":
            bucket = {"id": "b", "name": variables.get("name"), "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if name == "RunResumeStatus":
            return {"model": {**project, "bucket": None}}
        if name == "RunStoppedStatus":
            return {"project": {"run": {"stopped": server.stop_requested}}}
        if "Viewer" in name:
            viewer = {"id": "u", "entity": "plant", "username": "user", "teams": {"edges": []}}
            return {"viewer": viewer}
        return None

    def respond(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def mock_api(trials=()):
    """Yield a server, whose `env` points the client at it.

    Setting its `is_down` simulates an outage, and `stop_requested` the stop button of a run.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), MockApiHandler) as server:
        server.calls, server.history = [], {}
        server.is_down = server.stop_requested = False
        server.trials = [
            {
                "type": "run",
                "run_id": f"trial{index}",
                "program": "evolens",
                "args": {key: {"value": value} for key, value in trial.items()},
            }
            for index, trial in enumerate(trials)
        ]
        address = f"http://127.0.0.1:{server.server_port}"
        server.env = {"WANDB_BASE_URL": address, "WANDB_API_KEY": "0" * 40}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
