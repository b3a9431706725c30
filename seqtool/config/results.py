"""What a run computes beyond log-probs, and where its results go."""

from __future__ import annotations

from dataclasses import dataclass, field

from seqtool.config.schema import at_least, positive


@dataclass
class ScoreConfig:
    temperature: float = positive(1.0)
    top_k: int = at_least(0, 0)
    entropy: bool = False
    offsets: bool = False
    hidden_states: bool = False
    layers: list[int] | None = None  # of hidden_states; None: EAGLE-3's three


@dataclass
class OutputConfig:
    dir: str | None = None  # None: Hydra's run folder
    overwrite: bool = False
    keep: list[str] = field(default_factory=list)  # columns copied to the output
