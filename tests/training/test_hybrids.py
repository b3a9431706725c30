"""Hybrids go through the real commands on two ranks, and give what plain separate rows give."""

from functools import cache

import numpy as np
import pytest
import torch
from peft import PeftModel

from tests import hybrids, reference
from tests.cli import read_jsonl, write_jsonl
from tests.engine.test_recurrent import assert_same_gradients, plain_log_probs, random_tree
from tests.scale import cases
from tests.scale.launch import all_succeed, forked
from tests.training import plain

HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h"]
GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "head_dim": 8,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 97,
    "hidden_size_per_layer_input": 8,
    "initializer_range": 0.1,
}
TREES = [*random_tree(3), *random_tree(4)]
ROWS = [{"input_ids": example.tokens.tolist()} for example in TREES]

# After one such step, a weight has moved by its gradient times the rate. The rate is so large that
# rounding the weight loses nothing of a small gradient.
RATE = 1e4
ONE_STEP = ["train.steps=1", "train.optimizer=sgd", f"train.lr={RATE}", "train.max_grad_norm=null"]
LORA = "train.lora.rank=2"
CHECKPOINTING = "train.activation_checkpointing=true"
FSDP = "parallel=fsdp"
TRAINED = [
    *((name, ()) for name in HYBRIDS),
    ("qwen3_5_text", (LORA, CHECKPOINTING, FSDP)),
    ("lfm2", (LORA,)),
    ("granitemoehybrid", (CHECKPOINTING, FSDP)),
    ("nemotron_h", (LORA, CHECKPOINTING, FSDP)),
    ("gemma4_text", (CHECKPOINTING, FSDP)),
]
SCORED = [*((name, ()) for name in HYBRIDS), ("qwen3_5_text", (FSDP,))]
ROUNDED = [
    ("qwen3_5_text", ("precision=bf16", LORA)),
    ("nemotron_h", ("precision=amp_bf16",)),
]
QUIZZED = ["qwen3_5_text", "nemotron_h"]
SHOTS = 5


def words(count, seed):
    return " ".join(f"w{token}" for token in np.random.default_rng(seed).integers(3, 97, count))


def quiz(count, seed):
    items = []
    for item in range(count):
        choices = [words(length, [seed, item, length]) for length in (1, 2, 5)]
        items.append({"question": words(30, [seed, item]), "choices": choices, "gold": item % 3})
    return items


def run_name(command, name, settings):
    return "-".join([command, name, *settings]).replace("=", "-")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder with each model, and with the runs of one launch of two ranks."""
    root = tmp_path_factory.mktemp("hybrids")
    for name in HYBRIDS:
        plain.save_model(root / name, name, **hybrids.settings(name))
        hybrids.tiny(name).save_pretrained(root / name)
    plain.save_model(root / "gemma4_text", "gemma4_text", **GEMMA4)
    rows = f"data={write_jsonl(root / 'rows.jsonl', ROWS)}"
    task = [f"data={write_jsonl(root / 'quiz.jsonl', quiz(8, 0))}", f"task.shots={SHOTS}"]
    task += [f"task.shot_data={write_jsonl(root / 'shots.jsonl', quiz(SHOTS, 1))}"]
    task += ["task.prompt=question", "task.choices=choices", "task.answer=gold"]
    task += ["collator.max_tokens=100"]  # Each rank carries the shots from batch to batch.

    def command(command, name, settings, *more):
        output = root / run_name(command, name, settings)
        return [command, f"model={root / name}", f"output.dir={output}", *settings, *more]

    commands = [command("score-logprobs", *case, rows) for case in SCORED]
    for case in TRAINED + ROUNDED:
        commands.append(command("train", *case, rows, *ONE_STEP, f"train.batch_size={len(ROWS)}"))
    commands += [command("eval-tasks", name, (), *task) for name in QUIZZED]
    all_succeed(2, commands)
    return root


@cache
def plain_model(folder):
    return plain.load(folder)


def assert_shared(result, *more_paths):
    provenance = cases.read_json(result)["provenance"]
    assert provenance["switched_off"] == {}
    assert {"packed", "shared_prefixes", *more_paths} <= set(provenance["fast_paths"])


def plain_gradients(model):
    model.zero_grad()
    loss = -plain_log_probs(model, TREES).mean()
    loss.backward()
    gradients = {}
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            gradients[name] = weight.grad
    return loss.item(), gradients


@pytest.mark.parametrize(("name", "settings"), SCORED, ids=str)
def test_scores(root, name, settings):
    run = root / run_name("score-logprobs", name, settings)
    assert_shared(run / "run.json")
    cases.assert_plain_scores(run, plain_model(root / name), ROWS)


@pytest.mark.parametrize(("name", "settings"), TRAINED, ids=str)
def test_gradients(root, name, settings):
    run = root / run_name("train", name, settings)
    assert_shared(run / "train.json")
    model = plain.load(root / name)
    measured = {}
    if LORA in settings:
        # LoRA's B starts at zero, so the first step leaves A as it was and moves B alone.
        model = PeftModel.from_pretrained(model, run / "model")
        for key, weight in model.named_parameters():
            if "lora_B" in key:
                measured[key] = -weight.detach() / RATE
                torch.nn.init.zeros_(weight.requires_grad_())
    else:
        trained = dict(plain.load(run / "model").named_parameters())
        for key, weight in model.named_parameters():
            measured[key] = (weight - trained[key]).detach() / RATE
    loss, expected = plain_gradients(model)
    assert plain.metrics(run)[0]["loss"] == pytest.approx(loss, abs=1e-5)
    assert_same_gradients(measured, expected)


@pytest.mark.parametrize(("name", "settings"), ROUNDED, ids=str)
def test_16_bits_keep_packing(root, name, settings):
    run = root / run_name("train", name, settings)
    assert_shared(run / "train.json")
    with torch.no_grad():
        loss = -plain_log_probs(plain_model(root / name), TREES).mean().item()
    assert plain.metrics(run)[0]["loss"] == pytest.approx(loss, abs=0.01)


@pytest.mark.parametrize("name", QUIZZED)
def test_choices_under_fixed_shots(root, name):
    run = root / run_name("eval-tasks", name, ())
    assert_shared(run / "results.json", "carried_prefixes")
    header = [f"{shot['question']} {shot['choices'][shot['gold']]}" for shot in quiz(SHOTS, 1)]
    for item, line in zip(quiz(8, 0), read_jsonl(run / "items.jsonl"), strict=True):
        for choice, logprob in zip(item["choices"], line["logprobs"], strict=True):
            text = " ".join([*header, item["question"], choice])
            tokens = [int(word[1:]) for word in text.split()]
            expected = reference.log_probs(plain_model(root / name), tokens)[-len(choice.split()) :]
            assert logprob == pytest.approx(expected.sum(), abs=1e-4 * len(expected))


def test_sequence_parallelism_is_refused_with_the_reason(root, tmp_path):
    model, data = root / "qwen3_5_text", root / "rows.jsonl"
    outcomes = forked(2, *plain.arguments(model, data, tmp_path / "run", "parallel=sp2"))
    assert [outcome.code for outcome in outcomes] == [2, 2]
    assert "recurrent or convolutional layers" in " ".join(outcomes[0].stderr.split())
