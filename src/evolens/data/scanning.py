"""The scanning stage: the readable images of a data set, from files or from arrays."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low

from evolens.core.decoding import BitDepthError, ImageDecoder, Pixels, Preprocessing
from evolens.core.errors import EvolensError, ImageError
from evolens.data.cache import FrameCache, open_cache
from evolens.data.findings import Finding, create_findings
from evolens.data.layouts.idx import IdxImages, is_idx, read_idx
from evolens.data.layouts.reader import read_layout
from evolens.data.manifest import Manifest, Row
from evolens.data.metadata import ImageMetadata, compute_digest
from evolens.data.settings import DataSettings

AUTO_SIDE = 128  # the longest side of an inferred input size
_SIZE_SAMPLE_COUNT = 15


@dataclass(frozen=True)
class ScannedImages:
    """The rows that can be read, and the metadata of each."""

    manifest: Manifest
    metadata: Sequence[ImageMetadata]
    findings: list[Finding]
    shape: tuple[int, int]  # height and width of the frames
    frames: Callable[[list[str], Preprocessing], Pixels]  # reads files that `manifest` names
    cache: FrameCache | None = None  # None for arrays


@contextmanager
def open_images(
    root: Path,
    settings: DataSettings,
    classes: Collection[str] = (),
    needs_frame: Callable[[Row], bool] = lambda _: True,
) -> Iterator[ScannedImages]:
    """Scan the data set at `root`. The frames of `needs_frame` rows are readable in the block."""
    if is_idx(root):
        yield scan_arrays(read_idx(root), settings)
        return
    manifest, findings = read_layout(root, classes, settings.columns)
    with open_cache(root, settings.bit_depth) as cache:
        images = scan_images(manifest, settings, cache, needs_frame)
        yield replace(images, findings=findings + images.findings)


def scan_images(
    manifest: Manifest,
    settings: DataSettings,
    cache: FrameCache,
    needs_frame: Callable[[Row], bool] = lambda _: True,
) -> ScannedImages:
    """Decode the files of `manifest` into `cache`, and leave out those that cannot be read."""
    shape = settings.shape or infer_shape(settings, _sample_sizes(manifest))
    results: dict[str, ImageMetadata | ImageError] = {}
    samples = [(row, manifest.resolve_path(row)) for row in manifest.rows]
    for with_frame in (True, False):
        preprocessing = settings.create_preprocessing(shape) if with_frame else None
        if files := [file for row, file in samples if needs_frame(row) == with_frame]:
            results.update(zip(files, cache.scan(files, preprocessing), strict=True))
    rows, metadata = [], []
    read_errors: list[str] = []
    depth_errors: list[str] = []
    for row, file in samples:
        if isinstance(result := results[file], ImageMetadata):
            rows.append(row)
            metadata.append(result)
        else:
            errors = depth_errors if isinstance(result, BitDepthError) else read_errors
            errors.append(f"{row.path}: {result}")
    if manifest.rows and not rows:
        raise EvolensError(f"no image can be read. The first is {(depth_errors + read_errors)[0]}")
    advice = "They are left out; replace or delete them"
    findings = create_findings("unreadable", read_errors, "Files that cannot be read", advice)
    # Fatal, since leaving these out would drop exactly the bright frames.
    advice = "Raise --data.bit_depth to the camera's"
    findings += create_findings(
        "bit_depth", depth_errors, "Images beyond the bit depth", advice, fatal=True
    )
    readable = replace(manifest, rows=rows)
    return ScannedImages(readable, metadata, findings, shape, cache.read_frames, cache)


def scan_arrays(idx: IdxImages, settings: DataSettings) -> ScannedImages:
    """Compute the metadata of images that are held in memory."""
    metadata = []
    for array in idx.parts.values():
        _, height, width, channels = array.shape
        metadata += [
            ImageMetadata(compute_digest(image.tobytes()), width, height, 8, None, channels > 2)
            for image in array
        ]
    shape = settings.shape or infer_shape(settings, [(metadata[0].height, metadata[0].width)])
    return ScannedImages(idx.manifest, metadata, [], shape, idx.frames)


def infer_root_shape(root: Path, settings: DataSettings) -> tuple[int, int]:
    """Return the frame shape that `open_images` would choose for the files at `root`."""
    return settings.shape or infer_shape(
        settings, _sample_sizes(read_layout(root, (), settings.columns)[0])
    )


def _sample_sizes(manifest: Manifest) -> Iterator[tuple[int, int]]:
    for row in manifest.rows[:: max(1, len(manifest.rows) // _SIZE_SAMPLE_COUNT)]:
        with suppress(ImageError):  # the scan reports it
            decoder = ImageDecoder(manifest.resolve_path(row))
            yield decoder.height, decoder.width


def infer_shape(settings: DataSettings, sizes: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """Return the median of `sizes`, or the size of `roi`, scaled down to `AUTO_SIDE`."""
    if settings.roi:
        left, top, right, bottom = settings.roi
        sizes = [(bottom - top, right - left)]
    height, width = map(median_low, zip(*list(sizes) or [(1, 1)], strict=True))
    scale = min(1, AUTO_SIDE / max(height, width))
    # A line-scan strip keeps enough rows for a few pooling layers.
    return max(round(height * scale), min(height, 16)), max(round(width * scale), min(width, 16))
