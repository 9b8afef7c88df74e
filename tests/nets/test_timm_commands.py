"""A ResNet and a DINOv2 transformer, with random weights, through the commands."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from evolens.cli import main
from evolens.nets.backbones import pretrained
from evolens.runtime.inspector import Inspector
from evolens.training import checkpoints
from tests.nets.networks import RESNET, VIT
from tests.runs import read_metrics

FIT_COMMANDS = {
    RESNET: "fit --config tabs.yaml --data.size 48",
    # The first three levels of the transformer keep its export short.
    VIT: "fit --config defects.yaml --data.size [36,50] --model.levels [1,2,3]",
}
MAX_MACS = {RESNET: 28_000_000, VIT: 37_000_000}  # below the stem's cost at the teacher's size


@pytest.fixture(scope="module", params=FIT_COMMANDS)
def backbone(request):
    return request.param


@pytest.fixture(scope="module")
def run(backbone, tmp_path_factory, parts):
    """A finished `fit` whose weights file has been deleted."""
    directory = tmp_path_factory.mktemp("timm")
    weights_file = directory / "model.safetensors"
    torch.manual_seed(0)
    save_file(timm.create_model(backbone).state_dict(), weights_file)
    command = f"{FIT_COMMANDS[backbone]} --model.backbone {backbone} --data.batch_size 8"
    command += " --trainer.max_epochs 4 --model.reuse 4 --model.noise 0 --data.augment none"
    command += " --model.mirror false"  # without augmentation, no reflection is trained on
    command += " --model.overlay 0"  # random features do not isolate a fault
    paths = ["--model.weights", weights_file, "--data.root", parts, "--out", directory / "run"]
    assert main([*command.split(), *map(str, paths)]) == 0
    weights_file.unlink()
    return directory / "run"


@pytest.fixture(autouse=True)
def disable_downloads(monkeypatch):
    monkeypatch.delattr(pretrained, "try_to_load_from_cache")
    monkeypatch.delattr(pretrained, "hf_hub_download")


def test_a_run_exports_to_a_model_with_heat_maps(evolens, run, backbone, parts, tmp_path):
    evolens("export", run, "--out", "model.onnx")
    evolens("test", "model.onnx", "--data.root", parts, "--out", "report")
    assert read_metrics(tmp_path / "report")["auroc"] > 0.65  # 18 frames, on random features
    maps = Inspector("model.onnx").examine(parts / "stain" / "part0.png").predictions.maps
    assert maps.shape == (1, 3, *{RESNET: (3, 3), VIT: (3, 4)}[backbone])
    assert maps.std() > 0


def test_a_run_is_a_teacher_at_a_smaller_input_size(evolens, run, backbone, inline_jobs, tmp_path):
    command = "search --generations 1 --population 2 --short_images 64 --final_epochs 1 --playoff 0"
    options = "--teacher", run, "--max_macs", MAX_MACS[backbone], "--max_latency_ms", 10_000
    evolens(*command.split(), *options, "--out", "search")
    student, teacher = (
        checkpoints.load_module(directory / "best.ckpt") for directory in (tmp_path / "search", run)
    )
    assert student.card.preprocessing.width < teacher.card.preprocessing.width
    stages = student.net.normalise.stages
    for actual, expected in zip(stages.parameters(), teacher.net.stages.parameters(), strict=False):
        assert actual.ndim == 3 or torch.equal(actual, expected)  # pos_embed is resampled
    evolens("export", "search")
