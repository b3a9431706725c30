"""The parts, and what a part's process is told."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

# Each part, and the module that runs it. A shape has a process of its own, since it compiles
# kernels of its own, and since a CUDA fault spoils the rest of its process.
PARTS = {
    "tests": "marked_tests",
    "llama": "one_rank",
    "qwen3": "one_rank",
    "gemma": "one_rank",
    "gpt2": "one_rank",
    "deltanet": "hybrid",
    "mamba2": "hybrid",
    "precision": "precision",
    "ranks": "two_ranks",
    "head": "head",
    "paths": "paths",
    "bench-0.5b": "benchmark",
    "bench-8b": "benchmark",
    "vllm": "vllm_race",
}


@dataclass(frozen=True)
class Settings:
    part: str
    device: str
    output: str
    scale: float = 1

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def tiny(self) -> bool:
        """Many CPUs have to emulate bf16, so there the models and the data are tiny."""
        return not self.on_gpu

    def as_json(self) -> str:
        return json.dumps(asdict(self))
