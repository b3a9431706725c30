"""Say where a record names its images, both for loading them and for hashing them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

IMAGE_PARTS = ("image", "image_url", "input_image")  # the types of a message's content part
IMAGE_SOURCES = (*IMAGE_PARTS, "url", "path", "value")  # the keys that hold such a part's image

_GENOME_FOLDERS = ("", "VG_100K", "VG_100K_2", "images", "images/VG_100K", "images2/VG_100K_2")


def image_source(value: Any) -> Any:
    """Return the image itself, or its name, if `value` is an object around it."""
    if isinstance(value, Mapping):
        return value.get("bytes") or value.get("path") or value.get("url") or None
    return value


def genome_paths(image_id: int) -> list[str]:
    """Return the paths at which a Visual Genome image is looked for, in that order."""
    return [str(Path(folder, f"{image_id}.jpg")) for folder in _GENOME_FOLDERS]
