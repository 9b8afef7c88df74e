"""A network's single-image latency in ONNX Runtime, on one CPU thread."""

import time

import numpy as np
from torch import nn

from evolens.core.onnx_session import create_session
from evolens.evolution.genome import Shape
from evolens.nets.export import to_onnx


def measure_latency_ms(net: nn.Module, shape: Shape) -> float:
    """Return the minimum over 5 to 200 runs, the statistic that other load affects least."""
    session = create_session(to_onnx(net, shape), thread_count=1)
    input_shape = 1, shape.height, shape.width, shape.channels
    inputs = {"frames": np.random.default_rng(0).integers(256, size=input_shape, dtype=np.uint8)}
    durations: list[float] = []
    while len(durations) < 5 or (len(durations) < 200 and sum(durations) < 0.2):
        start = time.perf_counter()
        session.run(None, inputs)
        durations.append(time.perf_counter() - start)
    return 1000 * min(durations)
