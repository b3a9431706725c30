"""Losses, gradients and weights against a plain PyTorch loop, in one process."""

import math

import pytest
import torch

from seqtool.engine.engine import Engine
from seqtool.training.optimizer import Optimizer
from tests.cli import write_jsonl
from tests.training import plain
from tests.training.plain import FOUR_STEPS, assert_equals_plain, load, metrics, train

objectives = pytest.mark.parametrize("objective", ["sft", "dpo"])


@pytest.fixture
def batches(monkeypatch):
    """Every batch that goes through the engine's differentiable pass."""
    seen, usual = [], Engine.loss_inputs
    monkeypatch.setattr(
        Engine, "loss_inputs", lambda e, batch, *more: seen.append(batch) or usual(e, batch, *more)
    )
    return seen


@objectives
@pytest.mark.parametrize(
    "setting",
    [
        "collator=auto",
        "collator.max_tokens=8",
        "collator=training",
        "collator=serving",
        "train.activation_checkpointing=true",
    ],
)
def test_steps_equal_the_plain_loop(llama, pairs, tmp_path, objective, setting):
    train(llama, pairs, tmp_path, *FOUR_STEPS, f"objective={objective}", setting)
    assert_equals_plain(tmp_path, llama, objective)


@objectives
def test_a_model_that_takes_long_examples_alone(longrope, pairs, tmp_path, objective, batches):
    train(longrope, pairs, tmp_path, *FOUR_STEPS, f"objective={objective}")
    assert any(len(batch.paths) == 1 for batch in batches)
    assert_equals_plain(tmp_path, longrope, objective)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bloom", {}),  # cannot be packed
        ("gemma2", {"head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 2.0}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_other_architectures(pairs, tmp_path, model_type, settings):
    start = plain.save_model(tmp_path / "start", model_type, **settings)
    more = ["objective=dpo", "train.activation_checkpointing=true"]
    train(start, pairs, tmp_path / "run", *FOUR_STEPS, *more)
    assert_equals_plain(tmp_path / "run", start, "dpo")


@objectives
def test_lora_equals_peft_in_the_plain_loop(llama, pairs, tmp_path, objective):
    more = ["train.lora.rank=2", "train.activation_checkpointing=true"]
    train(llama, pairs, tmp_path, *FOUR_STEPS, f"objective={objective}", *more)
    assert_equals_plain(tmp_path, llama, objective, plain.with_lora(llama))


def test_adamw_with_warm_up_and_decay(llama, pairs, tmp_path):
    more = ["train.lr=0.002", "train.weight_decay=5", "train.betas=[0.8,0.9]"]
    steps = ["train.shuffle=false", "train.batch_size=3", "train.steps=4", "train.warmup_steps=1"]
    train(llama, pairs, tmp_path, *more, *steps)
    model, lrs = load(llama), [0.001, 0.002, 0.002 * 2 / 3, 0.002 / 3]
    gains = [weight for name, weight in model.named_parameters() if "norm" in name]
    others = [weight for name, weight in model.named_parameters() if "norm" not in name]
    groups = [{"params": gains, "weight_decay": 0}, {"params": others, "weight_decay": 5}]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9))
    expected = plain.plain_loop(model, None, "sft", plain.four_batches(), optimizer, lrs)
    lines = metrics(tmp_path)
    assert [line["lr"] for line in lines] == pytest.approx(lrs)
    assert [line["loss"] for line in lines] == pytest.approx([s[0] for s in expected], abs=1e-5)


def test_rows_of_2_and_200_targets_weigh_by_their_targets(llama, tmp_path):
    rows = [[5, 6, 7], [3 + number * 7 % 90 for number in range(201)]]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": row} for row in rows])
    model = load(llama)
    losses = [model(input_ids=(ids := torch.tensor([row])), labels=ids).loss for row in rows]
    ((2 * losses[0] + 200 * losses[1]) / 202).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    for budget in (1, 1000):
        more = ["train.lr=1", "train.max_grad_norm=null", f"collator.max_tokens={budget}"]
        train(llama, data, tmp_path / str(budget), "train.optimizer=sgd", *more)
        after = dict(load(tmp_path / str(budget) / "model").named_parameters())
        found = {name: weight - after[name] for name, weight in model.named_parameters()}
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_dpo_starts_at_ln_2_and_has_no_dropout(dropping, pairs, tmp_path):
    more = ["objective=dpo", "train.activation_checkpointing=true"]
    train(dropping, pairs, tmp_path, *FOUR_STEPS, *more)
    first, *_, again = metrics(tmp_path)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert first["reward_margin"] == pytest.approx(0, abs=1e-6)
    assert again["reward_margin"] > 0.01 and again["reward_accuracy"] == 1
    assert_equals_plain(tmp_path, dropping, "dpo")


def test_a_pair_is_one_micro_batch_with_its_prompt_once(llama, pairs, tmp_path, batches):
    train(llama, pairs, tmp_path, "objective=dpo", "collator.max_tokens=1")
    words = [len(" ".join(pair.values()).split()) for pair in plain.pairs()]
    assert sorted(batch.input_ids.numel() for batch in batches) == sorted(words)
    assert all(len(batch.paths) == 2 for batch in batches)


@pytest.mark.parametrize("tied", [False, True])
def test_micro_batches_make_no_tables_of_their_own(pairs, tmp_path, monkeypatch, tied):
    start = plain.save_model(tmp_path / "start", tie_word_embeddings=tied)
    handed_over, usual = [], Optimizer.__init__

    def watching(optimizer, engine, *more):
        usual(optimizer, engine, *more)
        model = engine.backbone.model
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.register_hook(handed_over.append)

    monkeypatch.setattr(Optimizer, "__init__", watching)
    train(start, pairs, tmp_path / "run", *FOUR_STEPS, "objective=sft", "collator.max_tokens=8")
    layouts = {gradient.layout for gradient in handed_over if gradient is not None}
    assert layouts == {torch.sparse_coo}
    assert_equals_plain(tmp_path / "run", start, "sft")


def test_activation_checkpointing_runs_layers_again(llama, pairs, tmp_path, monkeypatch, batches):
    from transformers.models.llama.modeling_llama import LlamaAttention

    calls, forward = [], LlamaAttention.forward

    def counting(*arguments, **options):
        calls.append(bool(batches) and torch.is_grad_enabled())  # the self-check comes before
        return forward(*arguments, **options)

    monkeypatch.setattr(LlamaAttention, "forward", counting)
    train(llama, pairs, tmp_path, "objective=dpo", "train.activation_checkpointing=true")
    assert sum(calls) == 4  # two layers, one micro-batch


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_keep_fp32_master_weights(llama, pairs, tmp_path, precision):
    for name in (precision, "fp32"):
        train(llama, pairs, tmp_path / name, *FOUR_STEPS, "train.lr=1e-3", f"precision={name}")
    start, low, full = (
        torch.nn.utils.parameters_to_vector(load(folder).parameters())
        for folder in (llama, tmp_path / precision / "model", tmp_path / "fp32" / "model")
    )
    assert low.dtype == torch.float32
    # In 16-bit weights, updates this small would round away.
    assert 0 < (low - full).norm() < 0.1 * (full - start).norm()


def test_an_adapters_whole_modules_learn_in_fp32_too(llama, pairs, tmp_path):
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file

    settings = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "norm"])
    get_peft_model(load(llama), settings).save_pretrained(tmp_path / "start")
    train(tmp_path / "start", pairs, tmp_path, "precision=bf16", "train.lr=1e-4")
    before, after = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("start", "model")
    )
    assert {weight.dtype for weight in after.values()} == {torch.float32}
    gain = "base_model.model.model.norm.weight"
    # AdamW's first update is the learning rate, which bf16 would round away.
    moved = (after[gain] - before[gain].bfloat16()).abs()
    assert moved.median().item() == pytest.approx(1e-4, rel=0.01)


def test_an_fp16_overflow_repeats_the_batch_at_a_lower_scale(llama, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("seqtool.training.trainer._FIRST_FP16_SCALE", 2.0**24)
    train(llama, pairs, tmp_path, *FOUR_STEPS, "precision=fp16")
    expected = plain.plain_loop(load(llama), None, "sft", plain.four_batches())
    lines = metrics(tmp_path)
    assert 1 < lines[0]["loss_scale"] < 2**24
    assert [line["grad_norm"] for line in lines] == pytest.approx([s[1] for s in expected], 0.02)


def test_out_of_memory_halves_the_micro_batches(llama, pairs, tmp_path, monkeypatch):
    usual = Engine.loss_inputs

    def limited(self, batch, *more):
        if batch.input_ids.numel() > 20 and len(batch.paths) > 1:
            raise torch.OutOfMemoryError
        return usual(self, batch, *more)

    monkeypatch.setattr(Engine, "loss_inputs", limited)
    assert "Out of memory. Going on" in train(llama, pairs, tmp_path, *FOUR_STEPS).stderr
    assert_equals_plain(tmp_path, llama, "sft")


def test_no_memory_for_the_optimiser_is_explained(llama, pairs, tmp_path, monkeypatch):
    def failing(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.optim.AdamW, "_init_group", failing)
    assert "Try train.lora.rank=16" in train(llama, pairs, tmp_path, code=1).stderr


def test_a_nan_loss_stops_the_run_and_names_the_row(tmp_path, monkeypatch):
    model = load(plain.save_model(tmp_path / "start"))
    model.get_input_embeddings().weight.data[96] = torch.nan
    model.save_pretrained(tmp_path / "start")
    rows = [{"input_ids": [4, token, 5]} for token in (6, 96, 7)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    monkeypatch.setattr(Optimizer, "update", lambda *_: pytest.fail("the weights moved"))
    outcome = train(tmp_path / "start", data, tmp_path / "run", "collator=training", code=1)
    assert "Step 1 has a NaN or infinite loss, on rows row 1." in outcome.stderr
    assert not (tmp_path / "run" / "model").exists()


def test_weights_that_overflow_in_the_last_step_are_not_written(llama, pairs, tmp_path):
    assert "overflowed" in train(llama, pairs, tmp_path, "train.lr=1e39", code=1).stderr
    assert not (tmp_path / "model").exists()
