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
    """The messages with an empty image part for each image, and the images in that order."""
    if not sees_images:
        if conversation.has_images:
            raise BadRecord(
                "the chat has images, but the model has no image processor, and reads only text"
            )
        return messages, []

    column = conversation.image_column
    contents = [_parts(message["content"]) for message in messages]
    wanted = [part for parts in contents for part in parts if part["type"] == "image"]
    if column and not wanted:  # with no place given, they open the first question
        first = next((i for i, m in enumerate(messages) if m["role"] == "user"), 0)
        wanted = [{"type": "image"} for _ in column]
        contents[first] = wanted + contents[first]
    places = sum("image" not in part for part in wanted)
    if len(column) not in (places, len(wanted)):
        raise ImageMismatch(
            f"the messages have a place for {places} images, but {len(column)} are given"
        )
    rest = iter(column)
    sources = (
        column if len(column) > places else [p.get("image") or next(rest, None) for p in wanted]
    )

    placed = []
    for message, parts in zip(messages, contents, strict=True):
        bare = [{"type": "image"} if part["type"] == "image" else part for part in parts]
        placed.append({**message, "content": bare} if {"type": "image"} in bare else message)
    return placed, [load_image(source, conversation.folder, max_pixels) for source in sources]


def count_images(placed: list[Message]) -> int:
    """In messages as `place_images` gives them."""
    lists = (message["content"] for message in placed if isinstance(message["content"], list))
    return sum(part["type"] == "image" for parts in lists for part in parts)


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not isinstance(content, str):
        return content
    parts: list[dict[str, Any]] = []
    for index, text in enumerate(content.split(_PLACEHOLDER)):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts
