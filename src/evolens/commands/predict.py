"""`evolens predict`."""

from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evolens.commands.model_arguments import parse_model_arguments
from evolens.core.card import Card
from evolens.core.decoding import ImageDecoder, Pixels
from evolens.core.errors import EvolensError, ImageError
from evolens.core.file_discovery import find_images
from evolens.runtime.model_file import compute_model_digest
from evolens.runtime.printing import create_printer
from evolens.runtime.regions import FrameGeometry
from evolens.runtime.verdicts import Failure, create_verdicts

_BATCH_SIZE = 64


class _Frame(NamedTuple):
    path: str
    pixels: Pixels
    geometry: FrameGeometry


def main(args: Sequence[str]) -> int:
    """Run the command, and return its exit code."""
    request = parse_model_arguments("predict", args)
    if request is None:
        return 0
    model, has_failure = request.load_model(), False
    card, digest = model.card, compute_model_digest(request.file)
    if input_paths := [*request.paths, *filter(None, [request.root])]:
        images = _read_frames(_list_files(input_paths), card)
    else:
        frames, _ = request.load_frames(card, "test")
        images = (
            _Frame(path, pixels, _read_geometry(path, pixels, card))
            for path, pixels in zip(frames.paths, frames.pixels, strict=True)
        )
    print_row = create_printer(card, "json" if request.json else "table")
    for batch in batched(images, _BATCH_SIZE, strict=False):
        decoded = [frame for frame in batch if isinstance(frame, _Frame)]
        verdicts = []
        if decoded:
            paths, pixels, geometries = zip(*decoded, strict=True)
            predictions = model.predict_frames(np.array(pixels))
            verdicts = create_verdicts(card, predictions, paths, digest, geometries)
        for frame in batch:
            print_row(frame if isinstance(frame, Failure) else verdicts.pop(0))
        has_failure |= len(decoded) < len(batch)
    return int(has_failure)


def _list_files(input_paths: Sequence[str]) -> list[Path]:
    paths = [Path(path).expanduser() for path in input_paths]
    files = [file for path in paths for file in (find_images(path) if path.is_dir() else [path])]
    if not files:
        raise EvolensError(f"there are no images in {', '.join(input_paths)}")
    return files


def _read_frames(files: list[Path], card: Card) -> Iterator[_Frame | Failure]:
    for file in files:
        try:
            decoder = ImageDecoder(file)
            yield _Frame(str(file), card.read_frame(decoder), _get_geometry(decoder, card))
        except ImageError as error:
            yield Failure(str(file), str(error))


def _read_geometry(path: str, pixels: Pixels, card: Card) -> FrameGeometry:
    """Locate a frame of a split in its file. One from an array or IDX file is its own source."""
    try:
        return _get_geometry(ImageDecoder(path), card)
    except ImageError:
        return _get_geometry(ImageDecoder(pixels), card)


def _get_geometry(decoder: ImageDecoder, card: Card) -> FrameGeometry:
    return FrameGeometry.from_source_size(card.preprocessing, decoder.width, decoder.height)
