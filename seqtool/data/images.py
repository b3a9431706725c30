"""Load the image that a record names or holds. Nothing is fetched."""

from __future__ import annotations

import base64
import io
import warnings
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from seqtool.data.image_sources import image_source
from seqtool.errors import BadRecord

# Pillow reads some other formats, such as EPS, by running a program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


def load_image(value: Any, folder: Path | None, max_pixels: int) -> Image.Image:
    """Return an upright RGB image, or raise BadRecord.

    `value` is a path (relative to `folder`), a `data:` URL, bytes, a PIL image, or a dict with
    `bytes`, `path` or `url`. The size is checked before any pixel is decoded.
    """
    value = image_source(value)
    is_path = isinstance(value, str | Path) and not str(value).startswith("data:")
    name = f"the image '{str(value)[:200]}'" if is_path else "an image"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if isinstance(value, Image.Image):
                return _decoded(value, name, max_pixels)
            with Image.open(_source(value, folder, name), formats=_FORMATS) as image:
                return _decoded(image, name, max_pixels)
    except BadRecord:
        raise
    except UnidentifiedImageError:
        raise BadRecord(f"{name} is corrupt, or not one of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise BadRecord(f"{name} is too large: {error}") from None
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        raise BadRecord(f"{name} cannot be read: {error}") from None


def _source(value: Any, folder: Path | None, name: str) -> Path | io.BytesIO:
    if isinstance(value, bytes):
        return io.BytesIO(value)
    if not isinstance(value, str | Path):
        raise BadRecord(f"an image must be a path, bytes or an image, not {type(value).__name__}")
    text = str(value).removeprefix("file://")
    if text.startswith("data:"):
        return io.BytesIO(base64.b64decode(text.partition(",")[2]))
    if "://" in text:
        raise BadRecord(f"{name} is a URL, and URLs are not fetched. Download it and give its path")
    path = (folder or Path()) / text
    if not path.is_file():
        raise BadRecord(f"{name} is missing: there is no file {path}")
    return path


def _decoded(image: Image.Image, name: str, max_pixels: int) -> Image.Image:
    if image.width * image.height > max_pixels:
        raise BadRecord(
            f"{name} is too large: {image.width} x {image.height} pixels is more than "
            f"data.max_image_pixels={max_pixels}"
        )
    # transformers' load_image takes the same two steps.
    return ImageOps.exif_transpose(image).convert("RGB")
