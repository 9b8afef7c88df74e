"""ONNX Runtime sessions that respect the process's CPU affinity."""

import os

import onnxruntime


def create_session(model: bytes, thread_count: int | None = None) -> onnxruntime.InferenceSession:
    """Load the serialized `model` on the CPU, with `thread_count` threads or one per usable core.

    The count is always explicit: without one, ONNX Runtime starts a thread for each physical core
    of the machine and pins it there, regardless of the cpuset.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or os.process_cpu_count() or 1
    options.log_severity_level = 4  # errors are raised as exceptions
    options.enable_mem_pattern = False  # no speedup for these networks, and it delays the 2nd run
    # Idle workers would otherwise spin between runs, on cores that other processes need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
