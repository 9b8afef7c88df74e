"""Environment variables that libraries read once, when they are loaded."""

import os
import sys

# An idle OpenMP thread spins before it sleeps: by default 300,000 iterations in GNU's runtime, and
# 200 ms in Intel's. With a busy core, that time is taken from the thread that is being waited
# for, at every operator. These limits still span the gap between consecutive operators.
GOMP_SPIN_COUNT = "1000"
KMP_BLOCK_TIME_MS = "1"


def set_environment_defaults() -> None:
    """Disable usage reporting and bound OpenMP's spin-wait. The user's own variables win."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # Both variables would override a wait policy. On Apple silicon, OpenMP does not spin.
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "KMP_LIBRARY"} and sys.platform != "darwin":
        os.environ.setdefault("GOMP_SPINCOUNT", GOMP_SPIN_COUNT)
        os.environ.setdefault("KMP_BLOCKTIME", KMP_BLOCK_TIME_MS)
