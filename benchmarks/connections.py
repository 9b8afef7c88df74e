"""Check that no command connects to another host under its default settings.

Each runs under `strace -f`, which sees native code and child processes too. A connection to a
loopback port of this script's own is the control. Linux only; the weights must be cached, which
the first, untraced `fit` ensures.
"""

import argparse
import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from benchmarks.common import print_table

TRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
ADDRESS = re.compile(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"')
EVOLENS = [sys.executable, "-m", "evolens"]


def count_connections(log):
    """Count a trace's loopback connections, and list the other destinations."""
    loopback_count, remote_addresses = 0, set()
    for port, host in ADDRESS.findall(log.read_text(encoding="utf-8", errors="replace")):
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        if address.is_loopback and port != "53":  # a local resolver forwards its query
            loopback_count += 1
        else:
            remote_addresses.add(f"{host}:{port}")
    return {"Loopback": loopback_count, "Beyond": ", ".join(sorted(remote_addresses)) or "none"}


def trace_command(name, command, directory, while_running=None):
    log = directory / "trace.log"
    with subprocess.Popen(
        [*TRACE, "-o", log, *command],
        cwd=directory,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        if while_running:
            try:
                while_running()
            finally:
                os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate()[1].decode()
    if process.returncode and not while_running:
        sys.exit(f"{name} failed:\n{errors}")
    return {"Command": name, **count_connections(log)}


def post_frame(port, frame):
    """Wait until `serve` is ready, then post `frame` to it."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(120):
        try:
            opener.open(f"http://127.0.0.1:{port}/health").close()
            break
        except OSError:
            time.sleep(0.5)
    headers = {"Content-Type": "image/png"}
    address = f"http://127.0.0.1:{port}/predict"
    opener.open(urllib.request.Request(address, frame.read_bytes(), headers)).close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="B0, for a smoke run")
    small = parser.parse_args().small
    if not shutil.which("strace"):
        sys.exit("This check needs strace.")
    fit = "fit --config tabs.yaml --data.root frames --data.size 64 --trainer.max_epochs 1"
    fit += " --model.variant b0" * small
    commands = [
        "synth drawn --count 60 --size 64",
        "audit frames",
        "prepare frames prepared",
        f"{fit} --out run",
        *(f"{command} run" for command in ("validate", "test", "predict")),
        "export run/best.ckpt",
        "inspect run/model.onnx frames/test",
        "search --generations 1 --population 2 --short_images 256 --final_epochs 1 "
        "--data.root frames --data.size 28",
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        os.environ["EVOLENS_CACHE"] = str(directory / "cache")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            code = f"import socket; socket.create_connection(('127.0.0.1', {port}))"
            rows = [trace_command("control", [sys.executable, "-c", code], directory)]
        if not rows[0]["Loopback"]:
            sys.exit("strace did not see the control's connection, so it proves nothing here.")
        for command in ("synth frames --count 120 --size 64", fit):
            subprocess.run(
                [*EVOLENS, *command.split()], cwd=directory, check=True, capture_output=True
            )
        rows += [
            trace_command(command.split()[0], [*EVOLENS, *command.split()], directory)
            for command in commands
        ]
        frame = next(directory.glob("frames/test/*/*.png"))
        serve = [*EVOLENS, "serve", "run/model.onnx", "--port", str(port)]
        rows.append(trace_command("serve", serve, directory, lambda: post_frame(port, frame)))
    print_table(rows)
    sys.exit(any(row["Beyond"] != "none" for row in rows))


if __name__ == "__main__":
    main()
