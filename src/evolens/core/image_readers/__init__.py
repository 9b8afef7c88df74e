"""A reader per file format: it parses the header, and leaves decoding to Pillow or imagecodecs."""

from evolens.core.image_formats import SIGNATURE_LENGTH, require_readable_format
from evolens.core.image_readers.encoded_image import EncodedImage
from evolens.core.image_readers.imagecodecs_formats import read_with_imagecodecs
from evolens.core.image_readers.jpeg import read_jpeg
from evolens.core.image_readers.pillow_formats import (
    read_avif,
    read_bmp,
    read_pnm,
    read_with_pillow,
)
from evolens.core.image_readers.png import read_png
from evolens.core.image_readers.tiff import read_tiff

_READERS = {
    "PNG": read_png,
    "JPEG": read_jpeg,
    "BMP": read_bmp,
    "PPM": read_pnm,
    "TIFF": read_tiff,
    "JPEG2000": read_with_imagecodecs,
    "JPEGXL": read_with_imagecodecs,
    "AVIF": read_avif,
    "QOI": read_with_imagecodecs,
}


def read_header(data: bytes) -> EncodedImage:
    """Parse the header of the image file `data`, without decoding any pixel."""
    format_name = require_readable_format(data[:SIGNATURE_LENGTH])
    return _READERS.get(format_name, read_with_pillow)(data, format_name)
