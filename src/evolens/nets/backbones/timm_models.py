"""Any timm CNN or vision transformer as a backbone."""

import difflib
import math
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evolens.core.errors import EvolensError, UsageError, require
from evolens.nets.backbones.base import Backbone
from evolens.nets.backbones.pretrained import WEIGHTS_FILE, describe_error, download_weights
from evolens.nets.backbones.tracing import split_into_stages
from evolens.nets.base import IMAGENET_MEAN, IMAGENET_STD


class _FeatureExtractor(nn.Module):
    """Converts normalized gray or RGB images to `model`'s own input, and runs its body."""

    scale: Tensor
    shift: Tensor

    def __init__(self, model: Any, resize_to: tuple[int, int] | None) -> None:
        super().__init__()
        self.model, self.resize_to = model, resize_to
        mean, std = (
            torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
        )
        # Undo the default normalization and apply the model's. One channel broadcasts to three.
        self.register_buffer("scale", IMAGENET_STD / std)
        self.register_buffer("shift", (IMAGENET_MEAN - mean) / std)

    def forward(self, images: Tensor) -> Any:
        if self.resize_to:
            images = F.interpolate(images, self.resize_to, mode="bilinear")
        return self.model.forward_features(images * self.scale + self.shift)


def create_timm_backbone(
    name: str, size: tuple[int, int], pretrained: bool, weights_file: str | None
) -> Backbone:
    """Create the model `name` for images of `size`, (height, width). See `create_backbone`."""
    config = _get_pretrained_config(name)
    try:
        model_size, options = _get_size_options(name, size, config.fixed_input_size)
        if pretrained:
            model = _load_model(name, _locate_weights(name, config, weights_file), options)
        else:
            model = timm.create_model(name, **options)
        extractor = _FeatureExtractor(model, None if model_size == size else model_size).eval()
        stages = split_into_stages(extractor, model, size, model_size)
    except EvolensError:
        raise
    except Exception as error:  # each architecture fails in its own way
        raise UsageError(
            f"--model.backbone {name} is not supported at {size[0]} x {size[1]} px "
            f"({describe_error(error)}). Its own --data.size is {config.input_size[-1]}; "
            "if that fails too, choose another backbone."
        ) from error
    # The activations' scale differs between architectures by orders of magnitude.
    return Backbone(stages, nn.BatchNorm2d(stages[-1].channels), stages[-1].channels)


def _get_pretrained_config(name: str) -> Any:
    """Look up `name` in timm's registry. A Hub repository would need a connection to open."""
    architecture = name.partition(".")[0]
    names = timm.list_models() + timm.list_models(f"{architecture}.*", include_tags=True)
    if name not in names:
        matches = ", ".join(difflib.get_close_matches(name, names)) or "resnet18"
        require(False, "model.backbone", f"the name of a timm model, such as {matches}", repr(name))
    return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def _get_size_options(
    name: str, size: tuple[int, int], is_fixed: bool
) -> tuple[tuple[int, int], dict[str, Any]]:
    """Return the model's input size for images of `size`, and its `create_model` options."""
    with torch.device("meta"):
        model: Any = timm.create_model(name)
    options: dict[str, Any] = {}
    if getattr(model, "dynamic_img_size", False):  # which can be neither traced nor exported
        is_fixed, options["dynamic_img_size"] = True, False
    convolutions = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    if is_fixed or any(conv.kernel_size == conv.stride != (1, 1) for conv in convolutions):
        # Otherwise the pixels after the last whole patch would be dropped.
        stride = max(info["reduction"] for info in model.feature_info)
        size = stride * math.ceil(size[0] / stride), stride * math.ceil(size[1] / stride)
    return size, options | ({"img_size": size} if is_fixed else {})


def _locate_weights(name: str, config: Any, weights_file: str | None) -> Path:
    if weights_file:
        return Path(weights_file).expanduser()
    if not config.hf_hub_id:
        raise UsageError(
            f"--model.backbone {name} has no pretrained weights on Hugging Face: pass "
            "--model.weights FILE, or --model.pretrained false --model.frozen 0"
        )
    return download_weights(config.hf_hub_id, config.hf_hub_filename or WEIGHTS_FILE)


def _load_model(name: str, path: Path, options: dict[str, Any]) -> nn.Module:
    """Create the model from the weights in `path`. timm resamples position embeddings."""
    source = {"file": str(path), "custom_load": False}
    try:
        path.stat()  # timm would log a missing file, and raise without a message
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **options)
    except Exception as error:  # each reader has exceptions of its own
        timm.create_model(name, **options)  # raises if the input size is the cause
        raise EvolensError(
            f"cannot load the weights of {name} from {path} ({describe_error(error)}). "
            f"Expected the {WEIGHTS_FILE} of that model's Hugging Face repository."
        ) from error
