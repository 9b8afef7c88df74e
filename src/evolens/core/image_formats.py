"""Image file formats, identified by suffix or by signature. Imports no codec."""

import re

from evolens.core.errors import ImageError

SIGNATURE_LENGTH = 132  # bytes; DICOM's signature ends here

READABLE_SUFFIXES = frozenset(
    {
        *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo", ".bmp", ".dib"),
        *(".tif", ".tiff", ".webp", ".gif", ".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".jxl"),
        *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".qoi", ".tga", ".pcx", ".ras"),
    }
)
# Discovery lists these too, so that each file gets an error instead of being skipped.
_UNSUPPORTED_SUFFIXES = frozenset(
    {
        *(".heic", ".heif", ".hif", ".avifs", ".jxr", ".wdp", ".jls", ".jxs", ".bpg"),
        *(".raw", ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srw"),
        *(".orf", ".raf", ".rw2", ".pef", ".x3f", ".3fr", ".iiq"),
        *(".dcm", ".dicom", ".nii", ".fits", ".fts", ".czi", ".nd2", ".lif", ".svs", ".dm3"),
        *(".exr", ".hdr", ".pfm", ".pam", ".dds", ".sgi", ".xbm", ".xpm", ".ico"),
        *(".psd", ".xcf", ".svg", ".eps", ".wmf", ".emf", ".idb", ".cdb", ".hobj", ".ima"),
    }
)
IMAGE_SUFFIXES = READABLE_SUFFIXES | _UNSUPPORTED_SUFFIXES

# The keys are Pillow's format names, where it has one.
_READABLE_SIGNATURES = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "BMP": rb"BM.{13}\0\0\0",
    "TIFF": rb"(II[*+]\0|MM\0[*+])(?!.{4}CR\x02)",
    "WEBP": rb"RIFF.{4}WEBP",
    "GIF": rb"GIF8[79]a",
    "PPM": rb"P[1-6]\s+(#|\d+\s)",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "JPEGXL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "AVIF": rb".{4}ftyp(.{4}){0,8}avi[fs]",
    "QOI": rb"qoif",
    "SUN": rb"\x59\xa6\x6a\x95",
    "DIB": rb"[\x28\x6c\x7c]\0\0\0.{8}\x01\0",
    "PCX": rb"\x0a[\0\x02\x03\x05]\x01[\x01\x02\x04\x08]",
    "TGA": rb".[\0\x01][\x01-\x03\x09-\x0b].{13}[\x08\x10\x18\x20]",
}
_UNSUPPORTED_SIGNATURES = {
    "HEIC": rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "camera RAW": rb"II\*\0.{4}CR\x02|.{4}ftypcrx |IIR[OS]|IIU\0|FUJIFILMCCD|FOVb",
    "DICOM": rb".{128}DICM",
    "FITS": rb"SIMPLE  =",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Photoshop": rb"8BPS",
}


def identify_format(prefix: bytes) -> str | None:
    """Return the format of a file that starts with `prefix`, whether it is readable or not."""
    for name, signature in (_READABLE_SIGNATURES | _UNSUPPORTED_SIGNATURES).items():
        if re.match(signature, prefix, re.DOTALL):
            return name
    return None


def require_readable_format(prefix: bytes) -> str:
    """Return the format of a file that starts with `prefix`, or raise `ImageError`."""
    if not prefix:
        raise ImageError("the file is empty")
    name = identify_format(prefix)
    if name is None:
        raise ImageError(
            "not a PNG, JPEG, BMP, TIFF or other supported image: convert it to PNG or TIFF"
        )
    if name in _UNSUPPORTED_SIGNATURES:
        raise ImageError(f"the {name} format is not supported: convert the file to PNG or TIFF")
    return name
