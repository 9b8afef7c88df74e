import os
import shutil
import signal
import warnings
from concurrent.futures import Future

import pytest

# The suite runs one process a core, and more threads would only fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from evolens.cli import main
from evolens.core.console import configure_logging
from tests.runs import draw_parts, get_quick_fit_args


@pytest.fixture(autouse=True, scope="session")
def enable_sigint():
    """A shell starts a background job with Ctrl-C ignored, and several tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def console_logging():
    configure_logging()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["EVOLENS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def private_wandb(tmp_path_factory):
    """No test sees the user's W&B account, or writes to its directories."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    home = tmp_path_factory.mktemp("wandb")
    for name in ("DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        os.environ[f"WANDB_{name}"] = str(home)
    os.environ["NETRC"] = str(home / "netrc")
    os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """Class directories of small frames. Tests that change them work on a copy."""
    return draw_parts(tmp_path_factory.mktemp("parts"), ("good", "scratch", "stain"))


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, parts):
    """A small network trained on `parts`. Tests that write to it take `run_copy`."""
    directory = tmp_path_factory.mktemp("runs") / "finished"
    assert main([str(word) for word in (*get_quick_fit_args(parts), "--out", directory)]) == 0
    return directory


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """A file of random weights in place of B0's pretrained ones."""
    import torch

    from evolens.nets.backbones.efficientnet import create_efficientnet

    path = tmp_path_factory.mktemp("weights") / "b0.pth"
    torch.manual_seed(0)
    net = create_efficientnet("b0", (64, 64))
    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    net.train()(torch.randn(64, 3, 64, 64))  # so that the features neither vanish nor explode
    torch.save(net.state_dict(), path)
    return path


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "moved run")


@pytest.fixture
def evolens(capfd, tmp_path, monkeypatch):
    """Run a command in this process, in an empty directory; check its exit code and warnings."""
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0):
        capfd.readouterr()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore", DeprecationWarning)  # as Python does for a user
            try:
                exit_code = main([str(arg) for arg in args])
            except SystemExit as stop:
                exit_code = stop.code
        captured = capfd.readouterr()
        assert exit_code == code, captured.err
        assert [str(warning.message) for warning in caught] == []
        return captured

    return run


@pytest.fixture
def inline_jobs(monkeypatch):
    """Let a search train in this process, and list its jobs."""
    jobs = []

    class Inline:
        def __init__(self, evaluators):
            self.evaluate = evaluators[0]
            assert "test" not in self.evaluate.dataset.splits

        def count(self):
            return 1

        def submit(self, job):
            jobs.append(job)
            future = Future()
            future.set_result(self.evaluate(job))
            return future

        def close(self):
            pass

    monkeypatch.setattr("evolens.workflows.search.LocalWorkers", Inline)
    return jobs
