"""Export of a network to ONNX, and of a network with its card to a model file."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from evolens.core.card import CARD_KEY, Card
from evolens.core.errors import EvolensError
from evolens.evolution.genome import Shape
from evolens.nets.backbones.efficientnet import copy_for_inference
from evolens.nets.base import Outputs, convert_to_input, get_input_shape


class _FrameInputWrapper(nn.Module):
    """Accepts uint8 NHWC frames, as the decoder returns them, so the runtime converts nothing."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        return tuple(output for output in self.net(convert_to_input(frames)) if output is not None)


def to_onnx(net: nn.Module, shape: Shape, names: Sequence[str] = Outputs._fields) -> bytes:
    """Export `net`, with a uint8 NHWC input named "frames", any batch size, and outputs `names`."""
    wrapper, buffer = _FrameInputWrapper(copy_for_inference(net).cpu()).eval(), io.BytesIO()
    example = torch.zeros(1, shape.height, shape.width, shape.channels, dtype=torch.uint8)
    output_names = names[: len(wrapper(example))]
    try:
        # The tracing exporter is deprecated, but `dynamo=True` takes ten times as long, and a
        # latency search exports every candidate. pyproject.toml caps torch for this reason.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                wrapper,
                (example,),
                buffer,  # type: ignore[arg-type]
                input_names=["frames"],
                output_names=list(output_names),
                dynamic_axes={name: {0: "batch"} for name in ("frames", *output_names)},
                dynamo=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error).partition("\n")[0].partition("  [")[0]
        raise EvolensError(
            f"this network has an operator that ONNX cannot express: {cause}"
        ) from None
    return buffer.getvalue()


def write_onnx(net: nn.Module, card: Card, path: Path) -> None:
    """Write the model file: `net` as ONNX, with `card` in its metadata."""
    model = onnx.load_from_string(to_onnx(net, get_input_shape(card)))
    onnx.helper.set_model_props(model, {CARD_KEY: card.to_json()})
    onnx.save(model, path, format="protobuf")
