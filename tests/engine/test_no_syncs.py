"""A batch is launched without reading anything back from the device.

A meta tensor has no values, so there any such read fails. On CUDA, torch reports each wait.
"""

from contextlib import contextmanager

import pytest
import torch

from seqtool.batching.batches import build_batch
from seqtool.engine.engine import Engine
from seqtool.engine.head import Request
from seqtool.engine.precision import Precision
from tests import models
from tests.engine.test_architectures import mixed_examples


@contextmanager
def waits_forbidden(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def engine_on(device, name):
    model = models.tiny(name, head_dim=16, hidden_size=64).to("cuda" if device == "cuda" else "cpu")
    engine = Engine(model, Precision.of_weights(model.dtype), model.device)
    assert device == "meta" or "fused_attention" in engine.fast_paths
    engine.backbone.device = model.to(device).device  # the self-check itself needs values
    return engine


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
def test_scoring_and_backward(device, name, monkeypatch):
    monkeypatch.setenv("SEQTOOL_COMPILE", "all")
    engine, reference = engine_on(device, name), engine_on(device, "llama")
    batch = build_batch(mixed_examples(), engine.batching)

    def launch():
        scores = engine.score(batch, Request(0.7, top_k=3, entropy=True), reference)
        with engine.backbone.log_probs(batch) as values:
            values.sum().backward()
        return scores

    launch()  # compiling may wait
    with waits_forbidden(device):
        scores = launch()
    assert {(v.device.type, len(v)) for v in scores.values()} == {
        (device, sum(batch.target_counts))
    }
    assert all(weight.grad.device.type == device for weight in engine.backbone.model.parameters())
