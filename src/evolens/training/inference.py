"""A trained network's predictions, on one device and in full precision, as in deployment."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from onnxruntime import InferenceSession
from torch import Tensor, nn

from evolens.core.console import track_progress
from evolens.core.decision import Predictions
from evolens.core.decoding import Pixels
from evolens.core.errors import EvolensError
from evolens.core.onnx_session import create_session
from evolens.data.parallel import WORKERS
from evolens.evolution.genome import Shape
from evolens.nets.backbones.base import STAGE_COUNT, Stage
from evolens.nets.backbones.efficientnet import copy_for_inference
from evolens.nets.base import Outputs, convert_to_input
from evolens.nets.export import to_onnx

# Pixels per batch. A CPU thread is fastest within its cache, and a GPU when saturated.
_THREAD_BATCH_PIXELS, _GPU_BATCH_PIXELS = 100_000, 4_000_000
# On a CPU, ONNX Runtime runs a backbone at least twice as fast as torch, which pays for the export.
_MIN_ONNX_PIXELS = 1_000_000


class Predictor:
    """Runs a copy of `net` on the fastest path, and exports it to ONNX at most once.

    Args:
        net: Takes float NCHW images of one size, and returns a sequence of tensors.
        device: By default that of `net`.
        image_count: The expected number of images in all calls, which decides on the export.
    """

    def __init__(
        self, net: nn.Module, device: torch.device | None = None, image_count: int = 0
    ) -> None:
        self.net, self.device = net, device or next(net.parameters()).device
        self._image_count = image_count
        self._session: InferenceSession | None = None
        has_backbone = any(isinstance(module, Stage) for module in net.modules())
        self.may_export = has_backbone and self.device.type == "cpu"

    @cached_property
    def fused_net(self) -> nn.Module:
        return copy_for_inference(self.net).to(self.device)

    def predict_frames(self, pixels: Pixels) -> Predictions:
        """Return the outputs of a classifier for `pixels`, uint8 NHWC."""
        if not (session := self._get_session(pixels)):
            return collect_predictions(self.fused_net, pixels, self.device)
        outputs = track_progress(_run_session(session, pixels), "Predicting", len(pixels))
        return Predictions.join([Predictions(*arrays) for arrays in outputs])

    @torch.no_grad()
    def iterate_outputs(self, pixels: Pixels) -> Iterator[list[Tensor]]:
        """Yield the outputs for consecutive batches of `pixels`, uint8 NHWC."""
        if session := self._get_session(pixels):
            yield from ([*map(torch.from_numpy, x)] for x in _run_session(session, pixels))
            return
        for images in iterate_input_batches(pixels, self.device):
            with torch.autocast(self.device.type, enabled=False):
                outputs = list(self.fused_net(images))
            yield outputs

    def _get_session(self, pixels: Pixels) -> InferenceSession | None:
        count, height, width, channels = pixels.shape
        if self.may_export and max(count, self._image_count) * height * width >= _MIN_ONNX_PIXELS:
            self.may_export, names = False, [f"output_{i}" for i in range(STAGE_COUNT)]
            # `export` reports a timm model that ONNX cannot express. It still trains in torch.
            with suppress(EvolensError), torch.autocast("cpu", enabled=False):
                model = to_onnx(self.net, Shape(channels, height, width), names)
                self._session = create_session(model, thread_count=1)
        return self._session


def _run_session(session: InferenceSession, pixels: Pixels) -> Iterator[list[Any]]:
    """Yield each image's outputs. An image per thread is twice as fast as shared operators."""
    feeds = ({"frames": np.ascontiguousarray(frame[None])} for frame in pixels)
    with ThreadPoolExecutor(count := _count_threads()) as pool:
        yield from pool.map(partial(session.run, None), feeds, buffersize=2 * count)


def predict(net: nn.Module, pixels: Pixels, device: torch.device | None = None) -> Predictions:
    """Run a copy of `net` on `pixels`, uint8 NHWC, on `device` or else on the device of `net`."""
    return Predictor(net, device).predict_frames(pixels)


@torch.no_grad()
def collect_predictions(
    forward: Callable[[Tensor], Outputs], pixels: Pixels, device: torch.device
) -> Predictions:
    """Call `forward` on batches of `pixels` on `device`, and join its outputs."""
    predictions, count = [], -(-len(pixels) // get_batch_size(pixels.shape[1:3], device))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for images in track_progress(iterate_input_batches(pixels, device), "Predicting", count):
            arrays = (x.cpu().numpy() for x in forward(images) if x is not None)
            predictions.append(Predictions(*arrays))
    return Predictions.join(predictions)


def iterate_input_batches(pixels: Pixels, device: torch.device) -> Iterator[Tensor]:
    """Yield `pixels`, uint8 NHWC, as network inputs on `device`."""
    batch_size = get_batch_size(pixels.shape[1:3], device)
    for start in range(0, len(pixels), batch_size):
        batch = np.ascontiguousarray(pixels[start : start + batch_size])
        yield convert_to_input(torch.tensor(batch, device=device))


def get_batch_size(size: Sequence[int], device: torch.device) -> int:
    """Return the fastest batch size for inference on images of `size`, height and width."""
    if device.type != "cpu":
        return max(1, _GPU_BATCH_PIXELS // math.prod(size))
    return _count_threads() * max(1, _THREAD_BATCH_PIXELS // math.prod(size))


def _count_threads() -> int:
    return min(torch.get_num_threads(), WORKERS)  # each holds its own activations
