"""From what a row says of an image to a file's contents, and from those to a picture. Nothing is fetched."""

import base64
import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows others, some of which start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_URL = re.compile(r"[a-zA-Z][\w+.-]+://")


class BadImage(Exception):
    """What is wrong with an image. Whoever knows the row adds it."""


def contents(image: Any, folder: Path) -> bytes:
    """`image` is a path from `folder`, a `data:` URI, bytes, or the `bytes` and `path` of a datasets.Image."""
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path") or image
    if isinstance(image, bytes):
        return image
    if not isinstance(image, str) or not image:
        raise BadImage(f"is {image!r:.60}. It must be a path, a data: URI, or a file's bytes")
    if _URL.match(image):
        raise BadImage(f"is the URL {image:.200}, and no URL is fetched. Download it, and put its path in the row")
    if image.startswith("data:"):
        try:
            return base64.b64decode("".join(image.partition(";base64,")[2].split()), validate=True)
        except ValueError:
            raise BadImage("is a data: URI that is not valid base64. Mend it, or drop the row") from None
    path = (folder / image).absolute()
    try:
        if path.is_file():  # A pipe or a device might never end.
            return path.read_bytes()
        cause = "there is no such file"
    except OSError as error:
        cause = error.strerror or type(error).__name__
    raise BadImage(f"cannot be read from {path!s:.300}: {cause}. If its path starts elsewhere, set image_root")


def decoded(data: bytes) -> "Image":
    """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=_FORMATS))
        picture.load()
    except Exception as error:  # Each of Pillow's decoders fails in a way of its own.
        cause = f"it is none of {', '.join(_FORMATS)}" if isinstance(error, UnidentifiedImageError) else error
        raise BadImage(f"cannot be decoded: {cause}. Replace it, or drop the row") from error
    # Pillow would clip these at 255, and so turn most of them white.
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise BadImage("has 32 bits a pixel, with no known range. Save it with 8")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
