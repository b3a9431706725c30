"""Models that break a fast path in ways that no list of architectures foresees."""

import re
from dataclasses import fields

import numpy as np
import pytest
import torch

import seqtool
from seqtool.engine.attention import kernels
from seqtool.engine.attention.visibility import Visibility
from seqtool.engine.backbone import Backbone, FastPaths
from seqtool.engine.compiling import COMPILED_PATHS
from seqtool.engine.head import fused as fused_head
from tests import fusing, models, reference
from tests.cli import seqtool as command_line
from tests.cli import write_jsonl

ROWS = [np.random.default_rng(n).integers(3, 97, n).tolist() for n in (30, 7, 19)]
NO_COMPILER = "compiling its kernel needs a C compiler, and there is none"


def paths_with_right_scores(model):
    scorer = seqtool.Scorer(model)
    for ids, line in zip(ROWS, scorer.score({"input_ids": ids} for ids in ROWS), strict=True):
        np.testing.assert_allclose(
            line["token_logprobs"], reference.log_probs(model, ids), atol=1e-4
        )
    return set(scorer.fast_paths)


def test_an_unknown_step_after_the_head(caplog):
    model = models.tiny("llama")

    def clamp(module, arguments, output):
        output.logits = output.logits.clamp(max=50)  # far above any logit of the probe

    model.register_forward_hook(clamp)
    paths = paths_with_right_scores(model)
    assert "packed" in paths and "tiled_head" not in paths
    assert "tiled_head is off" in caplog.text


def test_a_head_with_an_adapter():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    paths = paths_with_right_scores(get_peft_model(models.tiny("llama"), lora).eval())
    assert "packed" in paths and "tiled_head" not in paths


def test_a_model_that_ignores_positions():
    model = models.tiny("gpt2")
    model.transformer.wpe.register_forward_pre_hook(
        lambda module, arguments: torch.arange(arguments[0].shape[1])[None]
    )
    paths = paths_with_right_scores(model)
    assert "packed" not in paths and "right_padding" in paths


def test_a_leak_that_is_smaller_than_bf16s_noise():
    model = models.tiny("llama").bfloat16()
    assert "packed" in seqtool.Scorer(model).fast_paths
    model.model.embed_tokens.register_forward_hook(
        lambda module, arguments, output: output + 0.001 * output.cumsum(1)
    )
    assert "packed" not in seqtool.Scorer(model).fast_paths


def test_a_model_that_ignores_padding_masks_still_scores_under_the_serving_collator():
    model = models.tiny("llama")
    model.register_forward_pre_hook(
        lambda module, _, inputs: ((), {**inputs, "attention_mask": inputs["input_ids"] >= 0}),
        with_kwargs=True,
    )
    scorer = seqtool.Scorer(model, collator="serving")
    assert "right_padding" in scorer.fast_paths and "left_padding" not in scorer.fast_paths


def test_a_model_that_sees_the_future_is_refused():
    with pytest.raises(seqtool.ConfigError, match="not causal"):
        seqtool.Scorer(models.tiny("bert"))


def test_packing_by_name_is_refused_where_it_would_be_wrong():
    with pytest.raises(seqtool.ConfigError, match="collator=auto"):
        seqtool.Scorer(models.tiny("bloom"), collator="packed")


def test_the_model_is_left_as_it_was():
    model = models.tiny("gpt2").train()
    model.transformer.h[0].eval()

    def state():
        modules = [
            (
                name,
                module,
                module.training,
                len(module._forward_hooks),
                len(module._forward_pre_hooks),
            )
            for name, module in model.named_modules()
        ]
        return modules, model.config._attn_implementation, torch.get_rng_state().tolist()

    before = state()
    scorer = seqtool.Scorer(model)
    lines = scorer.score([{"prompt_ids": ROWS[0], "completion_ids": ROWS[1]}] * 2)
    first = next(lines)
    assert {"fused_activations", "trimmed_last_layer"} <= set(scorer.fast_paths)
    assert state() == before and torch.is_grad_enabled()
    expected = reference.log_probs(model.eval(), ROWS[0] + ROWS[1])[-len(ROWS[1]) :]
    np.testing.assert_allclose(first["token_logprobs"], expected, atol=1e-4)


@pytest.fixture
def fused(monkeypatch, recwarn):
    fusing.offer(monkeypatch)


def broken_compiler(compiled):
    raise RuntimeError("no C compiler")


def test_fused_attention_that_fails_after_the_self_check(fused, monkeypatch, caplog):
    model = models.tiny("mistral", sliding_window=24, head_dim=8)
    scorer = seqtool.Scorer(model)
    assert "fused_attention" in scorer.fast_paths
    monkeypatch.setattr(kernels, "_flex_attention", broken_compiler)
    (line,) = scorer.score([{"input_ids": ROWS[0]}])
    np.testing.assert_allclose(
        line["token_logprobs"], reference.log_probs(model, ROWS[0]), atol=1e-4
    )
    assert "fused_attention" not in scorer.fast_paths
    assert caplog.text.count(f"off from here on: {NO_COMPILER}") == 1


def test_fused_attention_that_never_compiles(fused, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "_flex_attention", broken_compiler)
    paths = paths_with_right_scores(models.tiny("llama"))
    assert "shared_prefixes" in paths and "fused_attention" not in paths
    assert f"fused_attention is off for this model: {NO_COMPILER}" in caplog.text


@pytest.mark.parametrize("path", [field.name for field in fields(FastPaths)])
def test_a_path_that_crashes_is_off_for_a_reason_in_words(path, monkeypatch, caplog):
    usual = Backbone.prepared

    def prepared(backbone, *arguments, **options):
        if getattr(backbone.paths, path):
            raise RuntimeError("The size of tensor a (42) must match the size of tensor b (7)")
        return usual(backbone, *arguments, **options)

    monkeypatch.setattr(Backbone, "prepared", prepared)
    if path in COMPILED_PATHS:
        fusing.offer(monkeypatch, path)
    elif path == "cpu_kernels":
        monkeypatch.setenv("SEQTOOL_CPU_KERNELS", "onednn")
    collator = {"left_padding": "serving", "right_padding": "training"}.get(path, "auto")
    model = models.tiny("llama" if path == "fused_layers" else "gpt2")
    if path == "paired_batches":
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
        model = models.tiny("gpt2", hidden_size=512)
    elif path == "lean_layers":
        model = models.tiny("llama", hidden_size=256)
    scorer = seqtool.Scorer(model, collator=collator)
    assert path not in scorer.fast_paths
    assert re.search(rf"{path} is off for this model: [a-z' ]{{20,}}\.", caplog.text)
    assert "Error" not in caplog.text and "tensor a" not in caplog.text


def test_the_debug_variable_shows_the_exception_behind_a_reason(fused, monkeypatch, caplog):
    monkeypatch.setenv("SEQTOOL_DEBUG", "1")
    monkeypatch.setattr(kernels, "_flex_attention", broken_compiler)
    seqtool.Scorer(models.tiny("llama"))
    assert "in broken_compiler" in caplog.text and "RuntimeError: no C compiler" in caplog.text


def test_fused_attention_that_is_wrong_only_past_its_first_block(fused, monkeypatch, caplog):
    def forgetful(self, query, key, value, softmax, level):
        return kernels.SpanKernel(self.seen)(query, key, value, softmax)

    def remember(self, seen, device):
        self.seen = Visibility(seen.until, seen.positions, 128, seen.carried)

    monkeypatch.setattr(kernels.FlexKernel, "__init__", remember)
    monkeypatch.setattr(kernels.FlexKernel, "__call__", forgetful)
    assert "fused_attention" not in paths_with_right_scores(models.tiny("llama"))
    assert "on long rows" in caplog.text


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_adapters_with_virtual_tokens(kind):
    import peft

    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(models.tiny("llama"), config).eval()
    lines = seqtool.Scorer(model).score({"input_ids": ids} for ids in ROWS)
    for ids, line in zip(ROWS, lines, strict=True):
        real = reference.distributions(model, ids)[1 - len(ids) :]
        expected = real.gather(1, torch.tensor(ids)[1:, None])[:, 0]
        np.testing.assert_allclose(line["token_logprobs"], expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_virtual_tokens_leave_less_of_the_context(tmp_path, caplog):
    import peft

    models.tiny("gpt2").save_pretrained(tmp_path / "base")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(models.tiny("gpt2"), config).eval()
    model.save_pretrained(tmp_path / "prompt")
    record = {"input_ids": ROWS[0] * 10}
    assert seqtool.Scorer(model).perplexity([record])["tokens"] == 299
    assert "packed is off for this model: its adapter puts virtual tokens" in caplog.text
    rows, out = write_jsonl(tmp_path / "rows.jsonl", [record]), tmp_path / "out"
    given = [f"model={tmp_path / 'base'}", f"model.adapter={tmp_path / 'prompt'}"]
    outcome = command_line("eval-ppl", f"data={rows}", f"output.dir={out}", *given)
    assert outcome.code == 0 and "window     252" in outcome.stderr


def test_logits_that_do_not_line_up_with_the_tokens_are_refused():
    model = models.tiny("llama")
    model.lm_head.register_forward_hook(lambda module, given, logits: logits.repeat(1, 2, 1))
    with pytest.raises(seqtool.ConfigError, match="cannot be matched"):
        seqtool.Scorer(model)


def test_an_activated_lora_is_refused():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5, 6])
    with pytest.raises(seqtool.ConfigError, match="not causal"):
        seqtool.Scorer(get_peft_model(models.tiny("llama"), lora))


@pytest.mark.parametrize("factor", [1, 1.01])
def test_the_fused_head_is_used_only_if_it_is_right(monkeypatch, factor):
    def uncompiled(*given, **shared):
        *others, sums, products = fused_head._reduce(*given, **shared)
        return *others, sums * factor, products

    fusing.offer(monkeypatch, "fused_head")
    monkeypatch.setattr(fused_head, "compiled_by_rows", lambda kernel: uncompiled)
    model = models.tiny("llama")
    scorer = seqtool.Scorer(model)
    assert scorer._engine.paths_taken == []
    (line,) = scorer.score([{"input_ids": ROWS[0]}])
    expected = reference.log_probs(model, ROWS[0])
    np.testing.assert_allclose(line["token_logprobs"], expected, atol=1e-4)
    assert ("fused_head" in scorer._engine.paths_taken) == (factor == 1)
    assert [*scorer._engine.switched_off] == ["fused_head"] * (factor != 1)
