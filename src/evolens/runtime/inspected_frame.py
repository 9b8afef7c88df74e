"""One file's result, passed from a worker thread to the thread that reports it."""

from pathlib import Path
from typing import NamedTuple

from evolens.core.decoding import ImageDecoder
from evolens.core.errors import ImageError
from evolens.runtime.examination import Examination
from evolens.runtime.inspector import Inspector
from evolens.runtime.verdicts import Failure, Verdict


class InspectedFrame(NamedTuple):
    """An output row, and the data that reporting it needs."""

    row: Verdict | Failure
    data: bytes = b""  # the file, if it was passed as bytes
    examination: Examination | None = None
    overlay: bytes | None = None  # a PNG


def inspect_frame(
    inspector: Inspector, source: Path | bytes, path: str, with_overlay: bool
) -> InspectedFrame:
    """Classify the file `source`, whose row is to name `path`."""
    try:
        decoder = ImageDecoder(source)
        examination = inspector.examine(decoder, path)
        overlay = examination.encode_overlay(decoder) if with_overlay else None
    except ImageError as error:
        return InspectedFrame(Failure(path, str(error)))
    data = source if isinstance(source, bytes) else b""
    return InspectedFrame(examination.verdict, data, examination, overlay)
