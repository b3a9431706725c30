"""The matmul floor: a workload's needed multiply-adds at the device's measured matmul rate."""

from __future__ import annotations

import time
from typing import Any

import torch

from scripts.bench.records import Request


def multiply_adds(model: Any, requests: list[Request]) -> int:
    """The least that a dense decoder can do for these scores.

    Each distinct prefix goes through the layers once, and a request's last token never does. A
    position that predicts no target needs no head, and only keys and values from the last layer.
    """
    config = model.config
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    matrices = [p for p in model.base_model.parameters() if p.ndim == 2 and id(p) not in tables]
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    layer = sum(matrix.numel() for matrix in matrices) // layers
    head_size = config.hidden_size // heads
    keys_values = 2 * config.hidden_size * getattr(config, "num_key_value_heads", heads) * head_size
    head = model.get_output_embeddings().weight.numel()

    total = 0
    for visible, scored in _positions(requests):
        whole_layer = layer + 2 * visible * heads * head_size
        total += (layers - 1) * whole_layer + (whole_layer + head if scored else keys_values)
    return int(total)


def _positions(requests: list[Request]) -> list[tuple[int, bool]]:
    """For each distinct prefix that is fed: its length, and whether it predicts a target."""
    nodes: dict[tuple[int, int], int] = {}
    lengths: dict[int, int] = {}
    scored = set()
    for context, targets in requests:
        node = -1
        for depth, token in enumerate((context + targets)[:-1], 1):
            node = nodes.setdefault((node, token), len(nodes))
            lengths[node] = depth
            if depth >= len(context):
                scored.add(node)
    return [(depth, node in scored) for node, depth in lengths.items()]


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Multiply-adds a second: the best of five square products into one buffer."""
    side = 2048 if device.type == "cpu" else 8192
    left, right, out = torch.randn(3, side, side, device=device, dtype=dtype)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        torch.mm(left, right, out=out)[0, 0].item()  # `item` waits for the device
        seconds.append(time.perf_counter() - started)
    return side**3 / min(seconds)
