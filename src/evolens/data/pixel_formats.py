"""Checks on the sizes, bit depths and bit alignment of a data set's images."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median_low

from evolens.core.camera import TWELVE_BIT_LIMIT
from evolens.data.findings import Finding, create_findings
from evolens.data.manifest import Row
from evolens.data.metadata import ImageMetadata

_ImagesByPath = Mapping[str, ImageMetadata]


def check_pixel_formats(
    rows: Sequence[Row], metadata: Sequence[ImageMetadata], bit_depth: int | None
) -> list[Finding]:
    """Find outliers in size and depth, and 16-bit images that would be read too dark.

    `bit_depth` is the configured one. Oversampled copies are ignored.
    """
    pairs = list(zip(rows, metadata, strict=True))
    images = {row.path: image for row, image in pairs if not row.top_up}
    if not images:
        return []
    return _check_uniformity(images) + _check_bit_depth(images, bit_depth)


def _check_uniformity(images: _ImagesByPath) -> list[Finding]:
    sizes = {path: f"{image.width} x {image.height}" for path, image in images.items()}
    depths = {path: f"{image.bits} bits" for path, image in images.items()}
    findings = []
    for kind, values, advice in (
        ("odd_sizes", sizes, "Check that they are from the same camera; a roi is not rescaled"),
        ("odd_bit_depths", depths, "Each is scaled by its depth; check that they look alike"),
    ):
        counts = Counter(values.values())
        [(mode, mode_count)] = counts.most_common(1)
        if kind == "odd_sizes" and mode_count * 2 < len(images):
            findings.append(Finding(kind, f"The images have {len(counts)} sizes", advice))
        else:
            outliers = [f"{path}: {value}" for path, value in values.items() if value != mode]
            message = f"Images that differ from the usual {mode}"
            findings += create_findings(kind, outliers, message, advice)
    return findings


def _check_bit_depth(images: _ImagesByPath, bit_depth: int | None) -> list[Finding]:
    peaks = {path: image.peak for path, image in images.items() if image.peak is not None}
    if not peaks or bit_depth not in (None, 16):  # the scan reports values beyond a lower depth
        return []
    max_peak = max(peaks.values())
    if max_peak >= TWELVE_BIT_LIMIT:
        return _check_alignment(images, peaks, is_depth_confirmed=bit_depth == 16)
    if bit_depth == 16:
        return []
    message = (
        f"The 16-bit images hold no value above {max_peak} apart from hot pixels, "
        "so would be read as black"
    )
    advice = "Give the camera's depth, as --data.bit_depth 12 (or 10, or 16 if they are dark)"
    return [Finding("bit_depth", message, advice, fatal=True)]


def _check_alignment(
    images: _ImagesByPath, peaks: Mapping[str, int], is_depth_confirmed: bool
) -> list[Finding]:
    """Find LSB-aligned images among those that use the high bits.

    Where the bright images have padding bits, a dark image with the same padding is merely dark,
    and one with less is LSB-aligned. Where they have none, only the peak is evidence.
    """
    max_peak = max(peaks.values())
    bright_paths = [path for path, peak in peaks.items() if 2 * peak > max_peak]
    padding_bits = median_low(images[path].padding_bits for path in bright_paths)

    def is_lsb_aligned(path: str, peak: int) -> bool:
        if not padding_bits:
            return 0 < peak < TWELVE_BIT_LIMIT and 4 * peak < max_peak
        shift = min(4, padding_bits - images[path].padding_bits)
        return shift >= 2 and 0 < peak < 2 ** (16 - shift) and 2 * peak <= max_peak

    items = [f"{path}: peak {peak}" for path, peak in peaks.items() if is_lsb_aligned(path, peak)]
    return create_findings(
        "mixed_bit_alignment",
        items,
        f"16-bit images that seem LSB-aligned, among others with values up to {max_peak}",
        "They would be read as nearly black; export all images with one alignment, or give "
        "--data.bit_depth 16 if these are just dark",
        fatal=not is_depth_confirmed and (padding_bits > 0 or 2 * len(items) > len(peaks)),
    )
