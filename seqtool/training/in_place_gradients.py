"""Add the gradients of the embedding and the head in place, when one CPU process trains.

For each micro-batch, autograd would make a table [V, H] for each of the two, and then add it to the
weight's gradient. Fresh memory of that size has to be faulted in every time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from seqtool.engine.backbone import Backbone


@contextmanager
def adding_in_place(backbone: Backbone) -> Iterator[None]:
    """Within this block both tables have a `.grad`, and the embedding adds only its rows to it.

    The head adds to its own if `LossInputs.adds_to_grad` is set.
    """
    embedding = backbone.model_info.inner.get_input_embeddings()
    for module in (embedding, backbone.head):
        if _is_trained_table(module) and module.weight.grad is None:
            module.weight.grad = torch.zeros_like(module.weight)
    if not (isinstance(embedding, nn.Embedding) and _is_trained_table(embedding)):
        yield
        return
    was_sparse = embedding.sparse
    embedding.sparse = not embedding.scale_grad_by_freq  # torch cannot do both.
    try:
        yield
    finally:
        embedding.sparse = was_sparse


def _is_trained_table(module: nn.Module | None) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, nn.Parameter) and weight.requires_grad
