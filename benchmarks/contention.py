"""Training time under each OpenMP wait setting, on an idle machine and with one busy core.

Each setting trains in a process of its own, because OpenMP reads its variables once. The
processes stay alive and take turns, so that drift in the machine's speed affects all alike.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

from benchmarks.common import print_table

OPENMP_VARIABLES = ("OMP_WAIT_POLICY", "OMP_NUM_THREADS", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
SETTINGS = {
    "OpenMP's default": {"GOMP_SPINCOUNT": "300000", "KMP_BLOCKTIME": "200"},
    "Evolens's default": {},
    "OMP_WAIT_POLICY=passive": {"OMP_WAIT_POLICY": "passive"},
}
WORKLOADS = ("CNN 28 px", "B0 64 px")


def serve_measurements():
    """For each stdin line `WORKLOAD_INDEX SECONDS`, train that long and print ms per step."""
    from evolens.core.allocator import configure_allocator  # evolens must precede torch

    # isort: split
    import torch
    from efficientnet_pytorch import EfficientNet
    from torch import nn

    configure_allocator()
    layers = []
    for inputs, outputs in ((1, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    small_cnn = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))
    b0 = EfficientNet.from_name("efficientnet-b0", image_size=64, num_classes=10)
    workloads = [(small_cnn, torch.randn(64, 1, 28, 28)), (b0, torch.randn(8, 3, 64, 64))]
    optimizers = [torch.optim.AdamW(net.parameters(), fused=True) for net, _ in workloads]
    for line in sys.stdin:
        index, seconds = int(line.split()[0]), float(line.split()[1])
        (net, images), optimizer = workloads[index], optimizers[index]
        labels, step_count, start = torch.arange(len(images)) % 10, 0, time.perf_counter()
        while not step_count or time.perf_counter() - start < seconds:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(images), labels).backward()
            optimizer.step()
            step_count += 1
        print(1000 * (time.perf_counter() - start) / step_count, flush=True)


def start_worker(variables):
    environment = {key: value for key, value in os.environ.items() if key not in OPENMP_VARIABLES}
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.contention", "--worker"],
        env=environment | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def measure_step_ms(worker, workload_index, seconds):
    print(workload_index, seconds, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


@contextmanager
def occupy_cores(core_count):
    script = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10000))"  # no orphan
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command) for _ in range(core_count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spin_counts", nargs="*", default=[], help="more GOMP_SPINCOUNT values")
    parser.add_argument("--seconds", type=float, default=0.7, help="length of one measurement")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return serve_measurements()
    settings = SETTINGS | {f"GOMP_SPINCOUNT={n}": {"GOMP_SPINCOUNT": n} for n in args.spin_counts}
    rows = {name: {"Setting": name} for name in settings}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(start_worker(settings[name])) for name in settings}
        for index, workload in enumerate(WORKLOADS):
            for worker in workers.values():
                measure_step_ms(worker, index, args.seconds)  # warm-up
            for busy_core_count, load in enumerate(("idle", "one busy core")):
                samples = {name: [] for name in settings}
                with occupy_cores(busy_core_count):
                    for _ in range(args.rounds):
                        for name, worker in workers.items():
                            samples[name].append(measure_step_ms(worker, index, args.seconds))
                for name in settings:
                    rows[name][f"{workload}, {load}, ms/step"] = statistics.median(samples[name])
    print_table(list(rows.values()))


if __name__ == "__main__":
    main()
