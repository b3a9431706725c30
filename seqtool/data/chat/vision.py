"""Images in a chat: their place among the messages, and the processor's tokens and tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from PIL.Image import Image

from seqtool.data.chat.conversation import Conversation
from seqtool.data.chat.images import ImageMismatch, load_image
from seqtool.data.chat.messages import Message
from seqtool.errors import BadRecord

if TYPE_CHECKING:
    from torch import Tensor

PLACEHOLDER = "<image>"


class Pictured(NamedTuple):
    """A render after the processor put each image's tokens in place of its placeholder."""

    text: str
    ids: list[int]
    tensors: dict[str, Tensor]  # as Example.images
    spans: list[tuple[int, int]]  # of each image in `text`
    growth: list[tuple[int, int]]  # each placeholder's end in the render, and the characters added

    def moved(self, position: int) -> int:
        """Where a position of the render is in `text`."""
        return position + sum(added for end, added in self.growth if end <= position)


def place_images(
    messages: list[Message], conversation: Conversation, sees_images: bool, max_pixels: int
) -> tuple[list[Message], list[Image]]:
    """The messages with an empty image part for each image, and the images in that order."""
    given = conversation.images
    column = list(given) if isinstance(given, list | tuple) else [given]
    column = [] if given is None or (isinstance(given, str) and not given) else column
    has_parts = any(not isinstance(message["content"], str) for message in messages)
    if not sees_images:
        if column or has_parts:
            raise BadRecord(
                "the chat has images, but the model has no image processor, and reads only text"
            )
        return messages, []

    contents = [_parts(message["content"]) for message in messages]
    wanted = [part for parts in contents for part in parts if part["type"] == "image"]
    if column and not wanted:  # with no place given, they open the first question
        first = next((i for i, m in enumerate(messages) if m["role"] == "user"), 0)
        wanted = [{"type": "image"} for _ in column]
        contents[first] = wanted + contents[first]
    places = sum("image" not in part for part in wanted)
    if len(column) not in (places, len(wanted)):
        raise ImageMismatch(
            f"the messages have a place for {places} images, but {len(column)} came"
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


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not isinstance(content, str):
        return content
    parts: list[dict[str, Any]] = []
    for index, text in enumerate(content.split(PLACEHOLDER)):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts


def check_placeholders(processor: Any, text: str, images: int) -> None:
    token = getattr(processor, "image_token", None)
    if token is not None and (count := text.count(str(token))) != images:
        raise ImageMismatch(f"the rendered chat has {count} of {token}, for {images} images")


def process(processor: Any, text: str, images: list[Image], add_special_tokens: bool) -> Pictured:
    import torch

    try:
        output = dict(
            processor(
                text=[text],
                images=[images],
                add_special_tokens=add_special_tokens,
                return_text_replacement_offsets=True,
                return_tensors="pt",
            )
        )
    except (ValueError, TypeError, IndexError) as error:
        raise BadRecord(f"the model's processor refuses this chat: {error}") from None
    replacements = output.pop("text_replacement_offsets", [[]])[0]
    if len(replacements) != len(images):
        raise BadRecord("the model's processor does not say where it puts the images")
    ids = output.pop("input_ids")[0].tolist()
    output.pop("attention_mask", None)
    tensors = {
        name: value[0] if name.endswith("token_type_ids") else value
        for name, value in output.items()
        if isinstance(value, torch.Tensor)
    }
    _check_patches(processor, ids, tensors)

    pieces, growth = [], []
    position = 0
    for entry in replacements:
        start, end = entry["span"]
        pieces += [text[position:start], entry["replacement"]]
        growth.append((end, len(entry["replacement"]) - (end - start)))
        position = end
    spans = [entry["new_span"] for entry in replacements]
    return Pictured("".join(pieces) + text[position:], ids, tensors, spans, growth)


def _check_patches(processor: Any, ids: list[int], tensors: dict[str, Tensor]) -> None:
    """The model swaps each image token for one feature, so their numbers must be equal."""
    pixels, grids = tensors.get("pixel_values"), tensors.get("image_grid_thw")
    if pixels is None or not hasattr(processor, "image_token_id"):
        return
    if grids is not None and hasattr(processor.image_processor, "merge_size"):
        patches = int(grids.prod(dim=1).sum())
        if patches != len(pixels):
            raise ImageMismatch(f"the image grids have {patches} patches, the pixels {len(pixels)}")
        features = patches // processor.image_processor.merge_size**2
    elif pixels.ndim == 5 and hasattr(processor, "image_seq_len"):
        features = pixels.shape[1] * processor.image_seq_len
    else:
        return
    if (count := ids.count(processor.image_token_id)) != features:
        raise ImageMismatch(f"there are {count} image tokens, but the patches make {features}")
