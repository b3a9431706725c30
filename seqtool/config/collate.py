"""The `collator` group, and collate-check's own settings."""

from __future__ import annotations

from dataclasses import dataclass, field

from seqtool.config.schema import at_least, one_of


@dataclass
class CollatorConfig:
    name: str = one_of(
        "auto", "packed", "training", "padded", "preference", "serving", "vlm", "regions"
    )
    max_tokens: int | None = at_least(1, None)  # a batch's budget; None: by the device
    _target_: str | None = None  # the user's own collate function or class, for collate-check

    # Region captions
    regions: str = one_of("pad", "min")
    virtual_bos: bool = False
    batch_size: int = at_least(1, 8)  # in images


@dataclass
class CheckConfig:
    purpose: str = one_of("train", "eval")
    ignore: list[str] = field(default_factory=list)  # rules that are switched off
    fatal: list[str] = field(default_factory=list)  # warnings that count as errors
    batches: int = at_least(0, 1)  # how many to show of each data set
    rows: list[int] = field(default_factory=list)  # records to show in full, instead of batches
