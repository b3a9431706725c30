"""Which model runs, and the groups that say how."""

from __future__ import annotations

from dataclasses import dataclass, field

from seqtool.config.schema import at_least, one_of

PRECISIONS = ("auto", "fp32", "bf16", "fp16", "amp_bf16", "amp_fp16")


@dataclass
class ModelConfig:
    path: str | None = None  # a Hub id or a folder
    revision: str | None = None
    tokenizer: str | None = None  # None: the model's own
    adapter: str | None = None  # a peft adapter
    chat_template: str | None = None  # a Jinja file, or the template itself
    trust_remote_code: bool = False
    hub_kernels: bool = field(default=False, kw_only=True)  # a quantisation's, from the Hub


@dataclass
class ReferenceConfig(ModelConfig):
    precision: str | None = one_of(None, *PRECISIONS)  # None: the model's


@dataclass
class PrecisionConfig:
    name: str = one_of(*PRECISIONS)


@dataclass
class ChunkConfig:
    size: int | None = at_least(1, None)  # tokens in a head tile; None: by the device


@dataclass
class ParallelConfig:
    sp_degree: int = at_least(1, 1)
    shard_weights: bool = False
    timeout: int = at_least(1, 600)  # seconds that a rank waits for the others
