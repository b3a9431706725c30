"""A mixture of experts' balancing loss, against transformers' own `loss` and `aux_loss`."""

import json
import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from seqtool.training import balancing
from tests import hybrids
from tests.cli import write_jsonl
from tests.scale.launch import all_succeed
from tests.training import plain
from tests.training.plain import load, metrics, record, train

WEIGHT = 0.5
FOUR = {"num_experts_per_tok": 2, "head_dim": 8}
QWEN = {**FOUR, "num_experts": 4, "moe_intermediate_size": 16}
# With the usual large weights, the rounding of the scans alone moves a gradient by over 1e-5.
HYBRID = {**hybrids.settings("qwen3_next"), "initializer_range": 0.1}
MIXTURES = {
    "mixtral": {**FOUR, "num_local_experts": 4},
    "gpt_oss": {**FOUR, "num_local_experts": 4, "sliding_window": 6},
    "granitemoe": {"num_experts_per_tok": 3, "num_local_experts": 5},
    "olmoe": {"num_experts_per_tok": 2, "num_experts": 4},
    "qwen2_moe": {**QWEN, "shared_expert_intermediate_size": 16, "mlp_only_layers": [0]},
    "qwen3_moe": QWEN,
    "qwen3_next": HYBRID,
    "qwen3_5_moe_text": HYBRID,
}
# After this step, the weights have moved by minus their gradient.
ONE_STEP = ["train.optimizer=sgd", "train.lr=1", "train.max_grad_norm=null", "train.steps=1"]
BALANCED = [*ONE_STEP, f"train.router_loss={WEIGHT}"]
DIVIDED = "collator.max_tokens=24"
RECOMPUTED = "train.activation_checkpointing=true"


def make_rows():
    """Five uneven rows. Three share a prefix, and all have tokens after their last target."""
    rng = random.Random(0)
    rows = []
    for number, length in enumerate([9, 30, 14, 7, 21]):
        ids = [rng.randrange(3, 97) for _ in range(length)]
        if number % 2 == 0:
            ids[:5] = [5, 6, 7, 8, 9]
        labels = [-100] * 3 + ids[3:-3] + [-100] * 3
        rows.append({"input_ids": ids, "labels": labels})
    return rows


ROWS = make_rows()


def save(folder, name="mixtral", **settings):
    return plain.save_model(folder, name, router_aux_loss_coef=WEIGHT, **MIXTURES[name], **settings)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save(tmp_path_factory.mktemp("mixtral"))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


def transformers_pass(model, rows=ROWS):
    """Run the rows as one padded batch, without their last tokens. Return the outputs and mask."""
    ids = pad_sequence([torch.tensor(row["input_ids"][:-1]) for row in rows], batch_first=True)
    shifted = pad_sequence([torch.tensor(row["labels"][1:]) for row in rows], True, -100)
    outputs = model(
        input_ids=ids,
        attention_mask=(ids > 0).long(),
        labels=shifted,
        shift_labels=shifted,
        output_router_logits=True,
        use_cache=False,
    )
    return outputs, (ids > 0).flatten()


def busiest_share(router_logits, mask, top_k):
    loads = [logits[mask].topk(top_k).indices.flatten().bincount() for logits in router_logits]
    return max(float(load.max() / load.sum()) for load in loads)


def assert_step(run, model, trained, loss, router_loss):
    """`run` took ONE_STEP from `model` to `trained`, and should have had these losses."""
    loss.backward()
    (line,) = metrics(run)
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert line["router_loss"] == pytest.approx(router_loss.item(), abs=1e-5)
    after = dict(trained.named_parameters())
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            torch.testing.assert_close(weight - after[name], weight.grad, atol=1e-5, rtol=0)


def assert_equals_transformers(run, start):
    model = load(start)
    outputs, mask = transformers_pass(model)
    assert_step(run, model, load(run / "model"), outputs.loss, outputs.aux_loss)
    share = busiest_share(outputs.router_logits, mask, model.config.num_experts_per_tok)
    assert metrics(run)[0]["busiest_expert_share"] == pytest.approx(share)


@pytest.mark.parametrize("name", MIXTURES)
def test_a_divided_step_equals_transformers(name, rows, tmp_path):
    start = save(tmp_path / "start", name)
    train(start, rows, tmp_path / "run", *BALANCED, DIVIDED, RECOMPUTED)
    assert_equals_transformers(tmp_path / "run", start)


@pytest.fixture
def passes(monkeypatch):
    """The sums of every forward pass of a step, each with whether it had gradients."""
    seen = []
    finish = balancing.RoutingRecorder.finish

    def watched(recorder):
        sums = finish(recorder)
        seen.append((sums.probabilities.requires_grad, sums.chosen.tolist()))
        return sums

    monkeypatch.setattr(balancing.RoutingRecorder, "finish", watched)
    return seen


@pytest.mark.parametrize("collator", ["auto", "training", "serving"])
def test_a_whole_step_equals_transformers_in_one_pass(mixtral, rows, tmp_path, collator, passes):
    train(mixtral, rows, tmp_path, *BALANCED, f"collator={collator}")
    assert_equals_transformers(tmp_path, mixtral)
    if collator == "auto":  # The others make several micro-batches, to save padding.
        assert [has_gradients for has_gradients, _ in passes] == [False, True]  # The check is one.


def test_two_ranks_equal_transformers(mixtral, rows, tmp_path):
    lone = write_jsonl(tmp_path / "lone.jsonl", ROWS[:1])
    cases = {
        "whole": [],
        "data": [DIVIDED],
        "fsdp": ["parallel=fsdp", DIVIDED, RECOMPUTED],
        "sp": ["parallel=sp2", DIVIDED],
    }
    commands = []
    for name, more in cases.items():
        commands.append(plain.arguments(mixtral, rows, tmp_path / name, *BALANCED, *more))
    for parallel in ("data", "fsdp"):  # One rank has no work.
        folder = tmp_path / f"lone-{parallel}"
        commands.append(plain.arguments(mixtral, lone, folder, *BALANCED, f"parallel={parallel}"))
    all_succeed(2, commands)
    for name in cases:
        assert_equals_transformers(tmp_path / name, mixtral)
    for run in (tmp_path / "lone-data", tmp_path / "lone-fsdp"):
        model = load(mixtral)
        outputs, _ = transformers_pass(model, ROWS[:1])
        assert_step(run, model, load(run / "model"), outputs.loss, outputs.aux_loss)


def test_dpo_with_lora_counts_a_prompt_for_each_side(mixtral, pairs, tmp_path):
    from peft import PeftModel

    more = ["objective=dpo", "train.lora.rank=2", "train.lora.modules=[q_proj,v_proj]", DIVIDED]
    train(mixtral, pairs, tmp_path / "start", *more, "train.lr=0.1", "train.steps=1")
    adapter = tmp_path / "start" / "model"
    train(adapter, pairs, tmp_path / "run", *BALANCED, "objective=dpo", DIVIDED)
    sides = []
    for pair in plain.pairs():
        for side in ("chosen", "rejected"):
            ids = [int(word[1:]) for word in (pair["prompt"] + pair[side]).split()] + [plain.EOS]
            sides.append({"input_ids": ids, "labels": ids})
    model = PeftModel.from_pretrained(load(mixtral), adapter, is_trainable=True)
    router_loss = transformers_pass(model, sides)[0].aux_loss
    loss = plain.dpo_loss(model, model, plain.pairs()) + WEIGHT * router_loss
    trained = PeftModel.from_pretrained(load(mixtral), tmp_path / "run" / "model")
    assert_step(tmp_path / "run", model, trained, loss, router_loss)


def test_under_dropout_and_jitter_both_passes_choose_alike(rows, tmp_path, passes):
    start = save(tmp_path / "start", attention_dropout=0.3, router_jitter_noise=0.3)
    train(start, rows, tmp_path / "run", *BALANCED, DIVIDED, RECOMPUTED)
    counted = [chosen for has_gradients, chosen in passes[1:] if not has_gradients]
    learnt = [chosen for has_gradients, chosen in passes if has_gradients]
    assert counted and counted == learnt[1:]
    without_noise = transformers_pass(load(start))[0].aux_loss.item()
    assert abs(metrics(tmp_path / "run")[0]["router_loss"] - without_noise) > 1e-4


def test_a_config_that_outputs_router_logits_gives_its_weight(rows, tmp_path):
    start = save(tmp_path / "start", output_router_logits=True)
    run = tmp_path / "run"
    outcome = train(start, rows, run, *ONE_STEP)
    assert_equals_transformers(run, start)
    for shown in (outcome.stdout, (run / "report.html").read_text()):
        assert "router loss" in shown and "busiest expert" in shown
    assert "had finished" in train(start, rows, run, *BALANCED).stderr
    refusal = train(start, rows, run, *ONE_STEP, "train.router_loss=0", code=2)
    assert "train.router_loss: was 0.5" in refusal.stderr

    plain.command("score_logprobs", start, rows, tmp_path / "scores")
    paths = record(tmp_path / "scores", "run.json")["provenance"]["fast_paths"]
    assert {"packed", "trimmed_last_layer"} <= set(paths)


def test_a_random_start_has_the_loss_unless_an_earlier_release_began_it(mixtral, rows, tmp_path):
    random_start = ["model.init=random", "train.schedule=constant"]
    train(mixtral, rows, tmp_path / "new", *random_start)
    assert record(tmp_path / "new")["provenance"]["settings"]["train.router_loss"] == WEIGHT

    old = tmp_path / "old"
    train(mixtral, rows, old, *random_start, "train.router_loss=0")
    stored = record(old)
    del stored["config"]["train"]["router_loss"]
    stored["provenance"]["checksum"] = None
    (old / "train.json").write_text(json.dumps(stored))
    for epochs in (2, 3):
        train(mixtral, rows, old, *random_start, f"train.epochs={epochs}")
    assert ["router_loss" in line for line in metrics(old)] == [False] * 3


def test_by_default_only_the_load_is_logged(mixtral, tmp_path):
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in ROWS]
    train(mixtral, write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run", *ONE_STEP, DIVIDED)
    outputs, mask = transformers_pass(load(mixtral), rows)
    (line,) = metrics(tmp_path / "run")
    assert "router_loss" not in line
    assert line["loss"] == pytest.approx(
        (outputs.loss - WEIGHT * outputs.aux_loss).item(), abs=1e-5
    )
    share = busiest_share(outputs.router_logits[:-1], mask, 2)
    assert line["busiest_expert_share"] == pytest.approx(share)


def test_models_without_the_loss_are_refused_before_they_load(llama, rows, tmp_path):
    sizes = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16}
    biased = plain.save_model(
        tmp_path / "biased", "glm4_moe", output_router_logits=True, **FOUR, **sizes
    )
    train(biased, rows, tmp_path / "run", *ONE_STEP)
    assert "router_loss" not in metrics(tmp_path / "run")[0]
    (biased / "model.safetensors").write_bytes(b"")
    assert "by a bias" in train(biased, rows, tmp_path / "a", *BALANCED, code=2).stderr
    assert "not a mixture" in train(llama, rows, tmp_path / "b", *BALANCED, code=2).stderr


def test_a_model_whose_loss_is_another_is_refused(mixtral, rows, tmp_path, monkeypatch):
    from transformers.models.mixtral import modeling_mixtral

    usual = modeling_mixtral.load_balancing_loss_func

    def by_layer(logits, *arguments):
        return sum(usual((layer,), *arguments) for layer in logits) / len(logits)

    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", by_layer)
    assert "train.router_loss=0" in train(mixtral, rows, tmp_path, *BALANCED, code=2).stderr


class GroupedProducts(TorchDispatchMode):
    """This mode notes the dtypes of the experts' products, forward and backward."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if "grouped_mm" in str(function):
            self.dtypes.add(arguments[1].dtype)
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("precision", ["amp_bf16", "fp16"])
def test_experts_compute_in_the_runs_precision(mixtral, rows, tmp_path, precision):
    with GroupedProducts() as products:
        train(mixtral, rows, tmp_path, *BALANCED, f"precision={precision}", RECOMPUTED)
    assert products.dtypes == {torch.float16 if precision == "fp16" else torch.bfloat16}
    model = load(mixtral)
    transformers_pass(model)[0].loss.backward()
    trained = load(tmp_path / "model")
    for name in ("experts.down_proj", "gate.weight"):
        weight = model.model.layers[0].mlp.get_parameter(name)
        after = trained.model.layers[0].mlp.get_parameter(name)
        assert after.dtype == torch.float32
        assert (weight - after - weight.grad).norm() < 0.3 * weight.grad.norm()


def test_experts_too_narrow_for_16_bits_stay_in_fp32(rows, tmp_path):
    start = save(tmp_path / "start", intermediate_size=20)
    with GroupedProducts() as products:
        train(start, rows, tmp_path / "run", *ONE_STEP, "precision=amp_bf16")
    assert products.dtypes == {torch.float32}
