"""A bounded load on `serve`, over loopback, and whether `test`, `inspect` and `serve` agree.

python -m benchmarks.serving runs/tabs

The run must have been tested and exported. Its test images are the load, sent by 16 clients
without a pause, so latency includes the queue. Every tenth request is invalid.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.common import print_table
from evolens.core.runs import Run
from evolens.data.manifest import Manifest
from evolens.reporting.report import read_predictions

CLIENT_COUNT = 16
LIMIT_MB = 16
EVOLENS = [sys.executable, "-m", "evolens"]


def read_test_labels(run):
    """Return the label that `test` gave each test image."""
    card, predictions, *_ = read_predictions(run.directory)
    paths = [row.path for row in Manifest.read(run.manifest).rows if row.split == "test"]
    labels = [card.classes[label] for label in card.decide(predictions).labels]
    return dict(zip(paths, labels, strict=True))


def iterate_inspect_labels(model, paths):
    for start in range(0, len(paths), 200):  # a command line has a maximum length
        command = [*EVOLENS, "inspect", model, "--json", *paths[start : start + 200]]
        output = subprocess.run(command, check=True, capture_output=True).stdout
        yield from (json.loads(line)["label"] for line in output.splitlines())


@contextmanager
def run_server(model, *args):
    """Run `evolens serve` on loopback, and yield an HTTP client and the process."""
    command = [*EVOLENS, "serve", model, "--port", "0", *args]
    with psutil.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
                yield client, process
        finally:
            process.terminate()
        if errors := process.stderr.read():
            sys.exit(f"The server logged errors:\n{errors}")


def measure_load(client, server, expected_labels, request_count):
    paths = list(expected_labels)
    image = Path(paths[0]).read_bytes()
    invalid_requests = [(b"", 400), (b"not an image", 400), (image[: len(image) // 2], 400)]
    invalid_requests.append((bytes(LIMIT_MB * 2**20 + 1), 413))

    def send_request(index):
        if is_valid := index % 10 != 9:
            path = paths[(index - index // 10) % len(paths)]
            body, expected = Path(path).read_bytes(), expected_labels[path]
        else:
            body, expected = invalid_requests[index // 10 % len(invalid_requests)]
        start = time.perf_counter()
        response = client.post("/predict", content=body)
        elapsed_ms = 1000 * (time.perf_counter() - start)
        actual = response.json().get("label", response.status_code)
        outcome = "correct" if actual == expected else "overloaded" if actual == 503 else "wrong"
        return is_valid, outcome, elapsed_ms

    start, counts, latencies, memory = time.perf_counter(), Counter(), [], []
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        for is_valid, outcome, elapsed_ms in executor.map(send_request, range(request_count)):
            counts[outcome] += 1
            memory.append(server.memory_info().rss / 2**20)
            if is_valid and outcome == "correct":
                latencies.append(elapsed_ms)
    return {
        "requests": request_count,
        "wrong responses": counts["wrong"],
        "status 503": counts["overloaded"],
        "requests a second": request_count / (time.perf_counter() - start),
        "p50, ms": np.percentile(latencies, 50),
        "p99, ms": np.percentile(latencies, 99),
        "peak MB in each fifth": " ".join(f"{max(part):.0f}" for part in np.array_split(memory, 5)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--small", action="store_true", help="a smoke run")
    args = parser.parse_args()
    run = Run(args.run)
    expected = dict(list(read_test_labels(run).items())[: 20 if args.small else None])
    actual = {"inspect": list(iterate_inspect_labels(run.model, list(expected)))}

    with run_server(run.model, "--max_megabytes", str(LIMIT_MB)) as (client, server):
        responses = (client.post("/predict", content=Path(p).read_bytes()) for p in expected)
        actual["serve"] = [response.json()["label"] for response in responses]
        result = measure_load(client, server, expected, 100 if args.small else 5000)
        client.get("/health").raise_for_status()

    match_counts = {
        f"{command} agrees with test": int(np.equal(list(expected.values()), labels).sum())
        for command, labels in actual.items()
    }
    print_table([{"test images": len(expected)} | match_counts])
    print_table([result])
    if result["wrong responses"] or min(match_counts.values()) < len(expected):
        sys.exit("The labels of test, inspect and serve differ.")


if __name__ == "__main__":
    main()
