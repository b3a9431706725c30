"""The product's own `torch.compile` call for FlexAttention, under settings that users make."""

import pytest
import torch

from seqtool import Scorer
from seqtool.engine.attention import kernels
from tests import fusing, models

IDS = torch.arange(3, 43).view(2, 20)


def test_attention_runs_unfused_where_compiling_is_disabled(monkeypatch, caplog):
    fusing.offer(monkeypatch)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    kernel = kernels._flex_attention.__wrapped__(True)
    monkeypatch.setattr(kernels, "_flex_attention", lambda compiled: kernel)
    scorer = Scorer(models.tiny("llama"))
    assert "packed" in scorer.fast_paths and "fused_attention" not in scorer.fast_paths
    assert "fused_attention is off for this model: torch.compile is disabled." in caplog.text


def test_a_retained_graph_runs_backward_twice(monkeypatch):
    fusing.offer(monkeypatch)
    fusing.compile_with(monkeypatch, lambda: None)
    scorer = Scorer(models.tiny("llama", num_hidden_layers=1))
    weight = scorer.model.model.layers[0].self_attn.q_proj.weight
    loss = scorer.log_probs(IDS).sum()
    assert "fused_attention" in scorer.fast_paths
    loss.backward(retain_graph=True)
    once = weight.grad.clone()
    loss.backward()
    assert once.norm() > 0
    torch.testing.assert_close(weight.grad, 2 * once)

    # The caller's own compiled functions still give up their buffers, and are still guarded.
    theirs = torch.compile(lambda x: x.matmul(x).sin().sum(), backend="aot_eager")
    square = torch.ones(2, 2, requires_grad=True)
    theirs(square).backward()
    with pytest.raises(RuntimeError, match="donated"):
        theirs(square).backward(retain_graph=True)
