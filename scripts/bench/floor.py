"""The matmul floor: a workload's needed multiply-adds at the CPU's measured matmul rate."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch

from scripts.bench.records import Request

_SIDE = 1536
_SECONDS_EACH = 0.35  # for one kind of matmul, which runs at least twice
_SPIN_SECONDS = 0.2  # after which OpenBLAS's idle threads have gone to sleep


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


def training_multiply_adds(model: Any, steps: list[list[Request]], reference: bool) -> int:
    """The least that training every weight can do, with one pass of a `reference` model if asked.

    A product's backward pass is two products of its size. A prefix is shared within a step only,
    as the weights then change. Nothing that is recomputed to save memory counts.
    """
    total = 0
    all_requests = []
    for requests in steps:
        total += 3 * multiply_adds(model, requests)
        all_requests += requests
    if reference:
        total += multiply_adds(model, all_requests)
    return total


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


def matmul_rates(kinds: Collection[str] | None = None) -> dict[str, float]:
    """Multiply-adds a second in fp32 for these kinds of matmul, or all, on a square product."""
    left, right, out = torch.randn(3, _SIDE, _SIDE)
    products: dict[str, Callable[[], Any]] = {"torch": lambda: torch.mm(left, right.T, out=out)}
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(right, _SIDE)
        linear = torch.ops.mkldnn._linear_pointwise
        products["oneDNN"] = lambda: linear(left, right, None, "none", [], "")
        products["oneDNN, prepacked"] = lambda: linear(left, packed, None, "none", [], "")
    # Last, as its threads spin on for a while, and would slow whichever came next.
    products["numpy"] = lambda: np.matmul(left.numpy(), right.numpy().T, out=out.numpy())
    rates = {}
    for kind, product in products.items():
        if kinds is None or kind in kinds:
            rates[kind] = _SIDE**3 / _least_seconds(product)
    if "numpy" in rates:
        time.sleep(_SPIN_SECONDS)
    return rates


def _least_seconds(product: Callable[[], Any]) -> float:
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < _SECONDS_EACH:
        started = time.perf_counter()
        product()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
