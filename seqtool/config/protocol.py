"""The `protocol` group: how plain text is cut into windows, and which tokens are scored."""

from __future__ import annotations

from dataclasses import dataclass

from seqtool.config.schema import at_least, one_of

_BOS_SPELLINGS = {"true": "always", "false": "never", "none": "never"}


@dataclass
class ProtocolConfig:
    name: str = "default"  # only a label: the other settings are the protocol
    window: int | None = at_least(1, None)  # None: the model's context (`sliding`: at most 4,096)
    stride: int | None = at_least(1, None)  # None: all the targets that fit
    bos: str = one_of("auto", "always", "never", "tokenizer", "prefix")
    layout: str = one_of("sliding", "rolling", "strided", "chunks")
    join: str | None = None  # what joins all rows into one document; None: each stands alone
    words: str = one_of("split", "regex")  # `str.split()`, or the pieces of `re.split(r"\s+")`

    def __post_init__(self) -> None:
        self.bos = _BOS_SPELLINGS.get(str(self.bos).lower(), self.bos)
