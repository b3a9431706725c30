"""Give each of a chat's images its place among the messages."""

from __future__ import annotations

from typing import Any

from PIL.Image import Image

from seqtool.data.chat.conversation import Conversation
from seqtool.data.chat.messages import Message
from seqtool.data.images import load_image
from seqtool.errors import BadRecord

_PLACEHOLDER = "<image>"


class ImageMismatch(BadRecord):
    """A chat's images and its image tokens do not agree."""


def place_images(
    messages: list[Message], conversation: Conversation, sees_images: bool, max_pixels: int
) -> tuple[list[Message], list[Image]]:
    """Return the messages with an empty image part for each image, and the images in that order."""
    if not sees_images:
        if conversation.has_images:
            raise BadRecord(
                "the chat has images, but the model has no image processor, and reads only text"
            )
        return messages, []

    column = conversation.image_column
    contents = [_parts(message["content"]) for message in messages]
    image_parts: list[dict[str, Any]] = []
    for parts in contents:
        image_parts += _image_parts(parts)
    if column and not image_parts:  # With no place given, the images open the first question.
        roles = [message["role"] for message in messages]
        first = roles.index("user") if "user" in roles else 0
        image_parts = [{"type": "image"} for _ in column]
        contents[first] = image_parts + contents[first]
    sources = _image_sources(image_parts, column)

    placed = []
    for message, parts in zip(messages, contents, strict=True):
        if _image_parts(parts):
            placed.append({**message, "content": _without_sources(parts)})
        else:
            placed.append(message)
    images = [load_image(source, conversation.folder, max_pixels) for source in sources]
    return placed, images


def _image_parts(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [part for part in parts if part["type"] == "image"]


def _without_sources(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Empty the image parts, as a template needs to know only where the images are."""
    bare = []
    for part in parts:
        if part["type"] == "image":
            bare.append({"type": "image"})
        else:
            bare.append(part)
    return bare


def _image_sources(image_parts: list[dict[str, Any]], column: list[Any]) -> list[Any]:
    """Find each part's image. The column has them all, or those of the parts that hold none."""
    places = sum("image" not in part for part in image_parts)
    if len(column) not in (places, len(image_parts)):
        raise ImageMismatch(
            f"the messages have a place for {places} images, but {len(column)} are given"
        )
    if len(column) > places:
        return column
    rest = iter(column)
    sources = []
    for part in image_parts:
        sources.append(part.get("image") or next(rest, None))
    return sources


def count_images(placed: list[Message]) -> int:
    """Count the images in messages as `place_images` gives them."""
    count = 0
    for message in placed:
        if isinstance(message["content"], list):
            count += len(_image_parts(message["content"]))
    return count


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a content as parts, with an image part for each placeholder in its text."""
    if not isinstance(content, str):
        return content
    parts: list[dict[str, Any]] = []
    for index, text in enumerate(content.split(_PLACEHOLDER)):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts
