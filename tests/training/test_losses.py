"""Every objective's loss and gradient equal a plain loop's, however the step is divided."""

from functools import cache

import pytest
import torch
from peft import PeftModel

from tests.cli import write_jsonl
from tests.scale.launch import all_succeed
from tests.training import plain
from tests.training.losses import CASES, TOP_K, weighted_pairs

ONE_GRADIENT = ["train.optimizer=sgd", "train.lr=1", "train.max_grad_norm=null"]
PARALLEL = ("data", "sp2", "fsdp")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Of another architecture, with a soft cap on its logits."""
    return plain.save_model(tmp_path_factory.mktemp("other"), "gemma2", seed=1, head_dim=8)


@pytest.fixture(scope="module")
def case(tmp_path_factory, other):
    """From a case's name to its data file and settings."""
    root = tmp_path_factory.mktemp("cases")
    scored = write_jsonl(root / "scored.jsonl", weighted_pairs())
    more = ["data.append_eos=true", f"score.top_k={TOP_K}"]
    plain.command("score_logprobs", other, scored, root / "scores", *more)

    def of(name):
        records, settings, _ = CASES[name]
        settings = settings.replace("OTHER", str(other)).replace("SCORES", str(root / "scores"))
        return write_jsonl(root / f"{name}.jsonl", records()), *settings.split()

    return of


@cache
def plain_step(name, start, other, lora):
    """The loss, and the weights that learn, with their gradients. Six runs share most of these."""
    records, _, loss_of = CASES[name]
    model = plain.with_lora(start) if lora else plain.load(start)
    loss = loss_of(model, plain.load(other), records())
    loss.backward()
    learning = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    return loss.item(), learning


def assert_one_gradient(run, name, start, other, lora=False):
    loss, learning = plain_step(name, start, other, lora)
    (line,) = plain.metrics(run)
    assert line["loss"] == pytest.approx(loss, abs=1e-5)
    if lora:
        trained = PeftModel.from_pretrained(plain.load(start), run / "model")
    else:
        trained = plain.load(run / "model")
    after = dict(trained.named_parameters())
    found = {key: weight - after[key] for key, weight in learning.items()}
    torch.testing.assert_close(found, {k: w.grad for k, w in learning.items()}, atol=1e-5, rtol=0)
    assert max(each.abs().max() for each in found.values()) > 3e-3


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("division", ["chunk.size=3", "collator.max_tokens=12", "collator=padded"])
def test_on_one_rank(case, llama, other, tmp_path, name, division):
    data, *settings = case(name)
    plain.train(llama, data, tmp_path, *ONE_GRADIENT, *settings, division)
    assert_one_gradient(tmp_path, name, llama, other)


@pytest.mark.parametrize("name", CASES)
def test_with_lora_and_activation_checkpointing(case, llama, other, tmp_path, name):
    data, *settings = case(name)
    more = ["train.lora.rank=2", "train.activation_checkpointing=true"]
    plain.train(llama, data, tmp_path, *ONE_GRADIENT, *settings, *more)
    assert_one_gradient(tmp_path, name, llama, other, lora=True)


@pytest.mark.parametrize("name", ["ipo", "dr_grpo", "reverse", "top-k"])
def test_a_model_whose_examples_run_alone(case, longrope, other, tmp_path, name):
    data, *settings = case(name)
    plain.train(longrope, data, tmp_path, *ONE_GRADIENT, *settings)
    assert_one_gradient(tmp_path, name, longrope, other)


@pytest.mark.parametrize("name", ["simpo", "grpo", "reverse", "top-k", "own"])
def test_a_resumed_run_with_validation_is_the_unbroken_one(
    case, llama, pairs, tmp_path, sigterm_in_step, name
):
    data, *settings = case(name)
    settings += ["train.lr=0.003", "train.batch_size=2", "train.steps=3"]
    settings += [f"train.valid.held={data}", "train.valid_every=1"]
    plain.train(llama, data, tmp_path / "unbroken", *settings)
    sigterm_in_step(1)
    plain.train(llama, data, tmp_path / "resumed", *settings, code=143)
    assert (
        "Resumed after step 1" in plain.train(llama, data, tmp_path / "resumed", *settings).stderr
    )
    plain.assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    assert "valid/held/loss" in plain.metrics(tmp_path / "resumed")[-1]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory, case, llama):
    """One launch for all. The budget gives the ranks unequal numbers of passes."""
    root, runs = tmp_path_factory.mktemp("ranks"), []
    for name, parallel in ((name, parallel) for name in CASES for parallel in PARALLEL):
        data, *settings = case(name)
        settings += [*ONE_GRADIENT, f"parallel={parallel}", "collator.max_tokens=24"]
        runs.append(plain.arguments(llama, data, root / f"{name}-{parallel}", *settings))
    all_succeed(2, runs)
    return root


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("parallel", PARALLEL)
def test_on_two_ranks(on_two_ranks, llama, other, name, parallel):
    assert_one_gradient(on_two_ranks / f"{name}-{parallel}", name, llama, other)
