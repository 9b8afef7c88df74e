"""Frozen features on disk, shared by all runs, folds and sweep trials, within a size limit."""

import hashlib
import math
import os
import shutil
import uuid
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from evolens.core.decoding import Pixels
from evolens.core.errors import UsageError
from evolens.core.files import get_cache_directory
from evolens.evolution.genome import Shape
from evolens.training.inference import Predictor, get_batch_size

_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB = "EVOLENS_FEATURE_CACHE_GB", "10"
_FORMAT = 1  # part of every key; increment it when the same network's stored features change
_CHECKSUM_BYTES = 4


class FeatureFiles:
    """A directory of checksummed files. At the size limit, the least recently used are deleted."""

    def __init__(self) -> None:
        self.directory = get_cache_directory() / "features"
        text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
        if not text.replace(".", "", 1).isdecimal():
            raise UsageError(f"{_LIMIT_VARIABLE} must be a number >= 0, got {text!r}")
        self._max_bytes = float(text) * 1e9
        self._free_bytes = 0.0  # within the limit; `_old_files` initializes it
        self._used_keys: set[str] = set()

    def read(self, key: str) -> bytes | None:
        """Return the stored content; None if it is missing or damaged."""
        self._used_keys.add(key)
        with suppress(OSError):
            stored = (self.directory / key).read_bytes()
            content = stored[_CHECKSUM_BYTES:]
            if content and stored[:_CHECKSUM_BYTES] == _compute_checksum(content):
                os.utime(self.directory / key)
                return content
        return None

    def write(self, key: str, content: bytes) -> None:
        """Store `content`, unless that would evict a file that this object has used."""
        temporary_path, size = self.directory / uuid.uuid4().hex, _CHECKSUM_BYTES + len(content)
        with suppress(OSError):  # a full or read-only disk only costs time
            while self._old_files and self._free_bytes < size:
                _, old_size, path = self._old_files.pop()
                if path.name not in self._used_keys:
                    path.unlink(missing_ok=True)
                    self._free_bytes += old_size
            if self._free_bytes >= size:
                self._free_bytes -= size
                temporary_path.write_bytes(_compute_checksum(content) + content)
                temporary_path.replace(self.directory / key)

    @cached_property
    def _old_files(self) -> list[tuple[float, int, Path]]:
        """Access time, size and path of each file that existed at the first write, newest first."""
        self.directory.mkdir(parents=True, exist_ok=True)
        files = []
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):  # another process evicted it
                files.append(((status := path.stat()).st_mtime, status.st_size, path))
        used_bytes = sum(size for _, size, _ in files)
        disk_limit = (used_bytes + shutil.disk_usage(self.directory).free) / 2
        self._free_bytes = min(self._max_bytes, disk_limit) - used_bytes
        return sorted(files, reverse=True)


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


class FeatureStore:
    """Computes the outputs of a frozen network once for each image, on the fastest path.

    Args:
        net: Takes float NCHW images, and returns tensors of shape `(batch_size, channels, ...)`.
            Its printed form and its `state_dict` must determine its outputs.
        shape: The shape of an image.
        image_count: The expected number of images, which decides whether an ONNX export pays.
    """

    def __init__(self, net: nn.Module, shape: Shape, image_count: int) -> None:
        self.net, self.shape, self.computed_count = net, shape, 0
        self._files, self._predictor = FeatureFiles(), Predictor(net, image_count=image_count)
        self.batch_size = get_batch_size(shape[1:], self._predictor.device)

    def get_or_compute(self, pixels: Pixels) -> list[Tensor]:
        """Return the outputs for uint8 NHWC `pixels`, on the CPU, in half precision."""
        sizes = [math.prod(shape) for shape in self._output_shapes]
        rows = np.empty((len(pixels), sum(sizes)), np.float16)
        missing: dict[int, str] = {}  # keys, by row index
        for index, frame in enumerate(pixels):
            digest = self._hash.copy()
            digest.update(np.ascontiguousarray(frame))
            if content := self._files.read(key := digest.hexdigest()[:32]):
                rows[index] = np.frombuffer(content, np.float16)
            else:
                missing[index] = key
        batches = self._predictor.iterate_outputs(pixels[list(missing)]) if missing else ()
        flattened = (torch.cat([x.movedim(1, -1).flatten(1) for x in xs], 1) for xs in batches)
        computed = (row for batch in flattened for row in convert_to_half(batch).cpu().numpy())
        for (index, key), row in zip(missing.items(), computed, strict=True):
            rows[index] = row
            self._files.write(key, row.tobytes())
        self.computed_count += len(missing)
        columns = zip(torch.from_numpy(rows).split(sizes, dim=1), self._output_shapes, strict=True)
        return [x.unflatten(1, shape).movedim(-1, 1) for x, shape in columns]

    def run_cached(self, images: Tensor) -> list[Tensor]:
        """A substitute for `net`, for float NCHW `images` whose values are whole numbers."""
        pixels = images.permute(0, 2, 3, 1).to("cpu", torch.uint8).numpy()
        return [x.to(images.device, torch.float32) for x in self.get_or_compute(pixels)]

    @torch.no_grad()
    def run_in_torch(self, images: Tensor) -> list[Tensor]:
        """Return the outputs for any float NCHW `images`, without the cache."""
        return list(self._predictor.fused_net(images))

    @cached_property
    def _hash(self) -> hashlib._Hash:
        digest = hashlib.sha256(f"{_FORMAT} {self.net} {self.shape}".encode())
        for tensor in self.net.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest

    @cached_property
    def _output_shapes(self) -> list[torch.Size]:
        """The shape of each output for one image, channels last."""
        image = torch.zeros(1, *self.shape, device=self._predictor.device)
        return [x[0].movedim(0, -1).shape for x in self.run_in_torch(image)]


def convert_to_half(features: Tensor) -> Tensor:
    """Convert `features` to half precision. A value beyond its range saturates."""
    return features.half().clamp_(-65504, 65504)
