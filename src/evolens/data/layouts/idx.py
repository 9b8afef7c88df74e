"""IDX files, gzipped or not: the format of MNIST, Fashion-MNIST and EMNIST."""

import gzip
import math
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evolens.core.console import quote_argument
from evolens.core.decoding import Pixels, Preprocessing, read_frame
from evolens.core.errors import EvolensError
from evolens.core.file_discovery import is_ignored_name
from evolens.data.manifest import Manifest, Row

MAX_BYTES = 4_000_000_000
_FILE_NAME = re.compile(
    r"(?P<dataset>.*?)(?P<split>train|t10k|test)[-_.](?P<content>images|labels)"
    r"[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.I,
)


@dataclass(frozen=True)
class IdxImages:
    """The images of IDX files. A row's path is its split and its index, as `train#17`.

    Args:
        manifest: One row for each image.
        parts: Each split's images, shape `(image_count, height, width, channels)`.
    """

    manifest: Manifest
    parts: dict[str, Pixels]

    def get_image(self, path: str) -> Pixels:
        """Return the image at `path`, shape `(height, width, channels)`."""
        split, _, index = path.partition("#")
        image: Pixels = self.parts[split][int(index)]
        return image

    def frames(self, paths: list[str], preprocessing: Preprocessing) -> Pixels:
        """Return the images at `paths` after `preprocessing`, as one array."""
        shape = (preprocessing.height, preprocessing.width, preprocessing.channels)
        frames = np.empty((len(paths), *shape), np.uint8)
        for index, path in enumerate(paths):
            image = self.get_image(path)
            is_unchanged = image.shape == shape and preprocessing.roi is None
            frames[index] = image if is_unchanged else read_frame(image, preprocessing)
        return frames


def _find_files(root: Path) -> dict[tuple[str, str], Path]:
    """Return the IDX files by split and content. A file as `root` selects its own data set."""
    root_match = _FILE_NAME.fullmatch(root.name) if root.is_file() else None
    directory = root.parent if root_match else root
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(directory.glob("*ubyte*", case_sensitive=False)):
        match = _FILE_NAME.fullmatch(path.name)
        if not match or is_ignored_name(path.name) or not path.is_file():
            continue
        if root_match and match["dataset"] != root_match["dataset"]:
            continue
        split = "train" if match["split"].lower() == "train" else "test"
        first_path = files.setdefault((split, match["content"].lower()), path)
        if not path.name.startswith(first_path.name):  # anything but its own gzipped copy
            raise EvolensError(
                f"{directory} holds both {first_path.name} and {path.name}: choose one data set "
                f"by any of its files, as in --data.root {quote_argument(str(first_path))}"
            )
    return files


def is_idx(root: Path) -> bool:
    """Return whether `root` is an IDX file or a directory of IDX files."""
    return bool(_find_files(root))


def read_idx(root: Path) -> IdxImages:
    """Read the training files and the test files at `root`, whichever exist."""
    files = _find_files(root)
    rows, split_images = [], {}
    for split in sorted({split for split, _ in files}, reverse=True):
        for content in ("images", "labels"):
            if (split, content) not in files:
                raise EvolensError(f"{root} lacks the IDX file of the {split} {content}")
        images, labels = _read_array(files[split, "images"]), _read_array(files[split, "labels"])
        if images.ndim not in (3, 4) or labels.shape != images.shape[:1] or not images.size:
            raise EvolensError(
                f"{root}: the {split} images have the shape {images.shape} and their labels "
                f"{labels.shape}; there must be one label an image"
            )
        if files[split, "images"].name.lower().startswith("emnist"):  # stored in column order
            images = np.ascontiguousarray(images.swapaxes(1, 2))
        split_images[split] = images.reshape(*images.shape[:3], -1)
        rows += [
            Row(f"{split}#{index}", str(label), split=split)
            for index, label in enumerate(labels.tolist())
        ]
    return IdxImages(Manifest(rows), split_images)


def _read_array(path: Path) -> Pixels:
    with path.open("rb") as raw_file:
        # Detect gzip by content: browsers decompress a download and keep its name.
        is_gzipped = raw_file.peek(2)[:2] == b"\x1f\x8b"
        file = gzip.GzipFile(fileobj=raw_file) if is_gzipped else raw_file
        try:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08":
                raise EvolensError(f"{path} is not an IDX file of unsigned bytes")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4", magic[3]).tolist()
            if math.prod(shape) > MAX_BYTES:
                raise EvolensError(f"{path} is over the limit of {MAX_BYTES:,} bytes")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
        except OSError, EOFError, ValueError, zlib.error:
            raise EvolensError(f"{path} is truncated or damaged: copy it again") from None
