"""The `collator` group, and collate-check's own settings."""

from __future__ import annotations

from dataclasses import dataclass

from seqtool.config.schema import at_least, one_of


@dataclass
class CollatorConfig:
    name: str = one_of(
        "auto", "packed", "training", "padded", "preference", "serving", "vlm", "regions"
    )
    max_tokens: int | None = at_least(1, None)  # a batch's budget; None: by the device


@dataclass
class CheckConfig:
    purpose: str = one_of("train", "eval")
