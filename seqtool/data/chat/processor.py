"""A vision-language model's processor: loading it, and the tokens and tensors that it makes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from PIL.Image import Image

from seqtool.data.chat.placeholders import ImageMismatch
from seqtool.errors import BadRecord
from seqtool.messages import warn

if TYPE_CHECKING:
    from torch import Tensor


class ProcessedChat(NamedTuple):
    """A processed chat is a render with each image's tokens in place of its placeholder."""

    text: str
    ids: list[int]
    tensors: dict[str, Tensor]  # as Example.images
    spans: list[tuple[int, int]]  # of each image in `text`
    growth: list[tuple[int, int]]  # each placeholder's end in the render, and the characters added

    def moved(self, position: int) -> int:
        """Map a position of the render to its position in `text`."""
        return position + sum(added for end, added in self.growth if end <= position)


def load_processor(
    path: str, tokenizer: Any, revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """Load a vision-language model's processor, around `tokenizer`.

    A tokenizer without a chat template gets the processor's. Where there is no processor to load,
    the result is None, with a warning: the model can still score text.
    """
    from transformers import AutoProcessor

    options = {"revision": revision or "main", "trust_remote_code": trust_remote_code}
    try:
        try:
            processor = AutoProcessor.from_pretrained(path, tokenizer=tokenizer, **options)
        except (ImportError, OSError, TypeError, ValueError):
            processor = _without_video(path, options).from_pretrained(
                path, tokenizer=tokenizer, **options
            )
    except (ImportError, KeyError, OSError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        warn(f"The image processor of {path} cannot be loaded, so it takes only text: {cause}")
        return None
    if not hasattr(processor, "image_processor"):  # AutoProcessor falls back on a tokenizer
        return None
    if tokenizer.chat_template is None:
        tokenizer.chat_template = getattr(processor, "chat_template", None)
    return processor


def _without_video(path: str, options: dict[str, Any]) -> Any:
    """Make the model's processor class less its video part, which needs torchvision."""
    from transformers import PROCESSOR_MAPPING, AutoConfig

    full = PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(path, **options))]
    parts = [name for name in full.get_attributes() if name != "video_processor"]
    return type(full.__name__, (full,), {"get_attributes": classmethod(lambda _: parts)})


def check_placeholders(processor: Any, text: str, images: int) -> None:
    token = getattr(processor, "image_token", None)
    if token is None:
        return
    count = text.count(str(token))
    if count != images:
        raise ImageMismatch(f"the rendered chat has {count} of {token}, for {images} images")


def process(
    processor: Any, text: str, images: list[Image], add_special_tokens: bool
) -> ProcessedChat:
    """Run the processor on one render and its images, and note how it changes the text."""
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
    tensors = {}
    for name, value in output.items():
        if isinstance(value, torch.Tensor):
            # Token types come as [1, n] like the ids, and lose their batch dimension too.
            tensors[name] = value[0] if name.endswith("token_type_ids") else value
    _check_patches(processor, ids, tensors)

    pieces, growth = [], []
    position = 0
    for entry in replacements:
        start, end = entry["span"]
        pieces += [text[position:start], entry["replacement"]]
        growth.append((end, len(entry["replacement"]) - (end - start)))
        position = end
    spans = [entry["new_span"] for entry in replacements]
    return ProcessedChat("".join(pieces) + text[position:], ids, tensors, spans, growth)


def _check_patches(processor: Any, ids: list[int], tensors: dict[str, Tensor]) -> None:
    """Check that there is one image token for each feature that the model will put in its place."""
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
    count = ids.count(processor.image_token_id)
    if count != features:
        raise ImageMismatch(f"there are {count} image tokens, but the patches make {features}")
