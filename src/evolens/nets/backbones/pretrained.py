"""Pretrained weights, from Hugging Face or a local file."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from torch import nn

from evolens.core.errors import EvolensError

WEIGHTS_FILE = "model.safetensors"
# Commits, so that the published figures keep their weights. Other variants follow `main`.
_REVISIONS = {
    "b0": "625afb926af7ee851c12bdfef4520d7b2ba679d5",
    "b3": "c535b7f55accd867106cecfa1c96ac984b8348fe",
}


def download_weights(repository: str, filename: str, revision: str | None = None) -> Path:
    """Return the path of `filename` in the Hugging Face cache. Connect only if it is missing."""
    # For a branch, `hf_hub_download` calls the server even if the file is cached.
    cached_path = try_to_load_from_cache(repository, filename, revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # the client's exceptions share no base
        raise EvolensError(
            f"cannot download the pretrained weights {repository} from Hugging Face "
            f"({type(error).__name__}). Fetch its {filename} elsewhere and pass --model.weights "
            "FILE, or train from scratch with --model.pretrained false --model.frozen 0."
        ) from error


def describe_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or else its type's name."""
    message = getattr(error, "strerror", None) or str(error).partition("\n")[0]
    return message.rstrip(".:") or type(error).__name__


def load_efficientnet_weights(net: nn.Module, variant: str, weights_file: str | None) -> None:
    """Load `weights_file`, or else timm's Noisy Student weights, into the library's `net`."""
    # Only timm's tf_ networks pad as efficientnet_pytorch does.
    repository = f"timm/tf_efficientnet_{variant}.ns_jft_in1k"
    if weights_file:
        path = Path(weights_file).expanduser()
    else:
        path = download_weights(repository, WEIGHTS_FILE, _REVISIONS.get(variant))
    try:
        if path.suffix == ".safetensors":
            weights = load_file(path)
        else:
            weights = torch.load(path, map_location="cpu", weights_only=True)
        source_keys = {k: k if k in weights else _to_timm_key(k, net) for k in net.state_dict()}
        net.load_state_dict({key: weights[source] for key, source in source_keys.items()})
    except Exception as error:  # each reader has exceptions of its own
        raise EvolensError(
            f"cannot load the weights of EfficientNet-{variant.upper()} from {path} "
            f"({describe_error(error)}). Expected the {WEIGHTS_FILE} of {repository}, or "
            "efficientnet_pytorch's own file."
        ) from error


def _to_timm_key(key: str, net: Any) -> str:
    """Convert a state_dict key of efficientnet_pytorch's `net` to timm's."""
    *parents, layer, tensor = key.split(".")
    if not parents:
        top_layers = {"_bn0": "bn1", "_bn1": "bn2", "_fc": "classifier"}
        return f"{top_layers.get(layer, layer[1:])}.{tensor}"
    widths = [block._project_conv.out_channels for block in net._blocks]
    index = int(parents[1])
    stage, block = sorted(set(widths)).index(widths[index]), index - widths.index(widths[index])
    layers = {"_depthwise_conv": "conv_dw", "_expand_conv": "conv_pw", "_bn0": "bn1"}
    layers |= {"_se_reduce": "se.conv_reduce", "_se_expand": "se.conv_expand"}
    if stage:
        layers |= {"_bn1": "bn2", "_project_conv": "conv_pwl", "_bn2": "bn3"}
    else:  # the first stage has no expansion layer
        layers |= {"_bn1": "bn1", "_project_conv": "conv_pw", "_bn2": "bn2"}
    return f"blocks.{stage}.{block}.{layers[layer]}.{tensor}"
