"""The `protocol` group: how plain text is cut into windows, and which tokens are scored."""

from __future__ import annotations

from dataclasses import dataclass

from seqtool.config.schema import at_least


@dataclass
class ProtocolConfig:
    name: str = "default"
    window: int | None = at_least(1, None)  # None: the model's context, at most 4,096
    stride: int | None = at_least(1, None)  # None: all the targets that fit
    bos: str = "auto"
