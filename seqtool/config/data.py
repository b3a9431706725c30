"""The `data` group: where records come from, and how they become tokens."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from seqtool.config.schema import at_least, one_of


@dataclass
class Columns:
    """The file's own name for each standard key. None means the standard name."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    completions: str | None = None
    label: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    messages: str | None = None
    system: str | None = None
    tools: str | None = None
    images: str | None = None
    input_ids: str | None = None
    loss_mask: str | None = None
    id: str | None = None


@dataclass
class DataConfig:
    # Reading
    path: str | None = None  # a file, folder, glob or hf:<id>
    name: str | None = None  # in results; by default taken from the path
    sets: dict[str, Any] = field(default_factory=dict)  # a name -> a path, or its own data.* keys
    limit: int | None = at_least(1, None)
    format: str = one_of(
        "auto", "jsonl", "json", "text", "csv", "tsv", "parquet", "arrow", "shards", "harmony"
    )
    split_on: str | None = one_of(None, "line", "blank_line")
    encoding: str | None = None  # for text in neither UTF-8 nor UTF-16
    delimiter: str | None = None  # of a CSV file; by default detected
    config: str | None = None  # of a Hub data set, as are the next three
    split: str | None = None
    revision: str | None = None
    streaming: bool = True
    max_record_bytes: int = at_least(1, 32 * 2**20)
    on_error: str = one_of("error", "skip")

    # Records
    columns: Columns = field(default_factory=Columns)
    group_by: str | None = None
    append_eos: bool | None = None  # None: on for training, off otherwise
    max_length: int | None = at_least(2, None)  # None: the model's context
    truncate: str | None = one_of(None, "left", "right", "error")  # None: right for training

    # Chats
    turns: str = one_of("all", "last")
    channels: list[str] | None = None  # the Harmony channels that are targets; None: all
    template_args: dict[str, Any] = field(default_factory=dict)
    template_date: str = "2025-01-01"  # what a template sees as today, so that runs repeat
    max_image_pixels: int = at_least(1, 50_000_000)

    # Token rows
    mask_left: int | None = at_least(0, None)
    mask_token: int | None = at_least(0, None)
    squash: bool = False
