"""Convert a transformers model for an inference engine, in fp32.

This has a process of its own, so that an engine's time and memory include none of it.

    .venv-peers/bin/python -m scripts.bench.convert ENGINE MODEL FOLDER
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import repeat_kv


class TargetLogProbs(torch.nn.Module):
    """The graph that OpenVINO runs. Only positions that predict a target go through the head."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        """`ids` is [B, T]. `positions` index its flattened tokens, and are [N] like the rest."""
        hidden = self.model.base_model(ids, use_cache=False).last_hidden_state
        logits = self.model.lm_head(hidden.flatten(0, 1).index_select(0, positions))
        return logits.log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def causal_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **_: Any
) -> tuple[Tensor, None]:
    """Rows are padded on the right, so the graph needs no mask. Inputs are [B, heads, T, D]."""
    group = query.shape[1] // key.shape[1]
    key, value = repeat_kv(key, group), repeat_kv(value, group)
    attended = scaled_dot_product_attention(query, key, value, is_causal=True)
    return attended.transpose(1, 2), None


def for_openvino(name: str, folder: Path) -> None:
    import openvino

    AttentionInterface.register("causal", causal_attention)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="causal"
    )
    ids, positions, targets = torch.ones(2, 9, dtype=torch.long), torch.arange(5), torch.arange(5)
    free = torch.export.Dim.AUTO
    with torch.no_grad():
        program = torch.export.export(
            TargetLogProbs(model).eval(),
            (ids, positions, targets),
            dynamic_shapes=({0: free, 1: free}, {0: free}, {0: free}),
        )
    graph = openvino.convert_model(program, input=[[-1, -1], [-1], [-1]])
    openvino.save_model(graph, folder / "model.xml", compress_to_fp16=False)


def for_ctranslate2(name: str, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(name).convert(str(folder), quantization="float32", force=True)


if __name__ == "__main__":
    engine, model_name, destination = sys.argv[1:]
    converters = {"openvino": for_openvino, "ctranslate2": for_ctranslate2}
    converters[engine](model_name, Path(destination))
