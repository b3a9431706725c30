"""QLoRA equals a plain peft and bitsandbytes loop, and its adapter remembers its base."""

import math

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from seqtool import ConfigError, Scorer
from tests import bnb
from tests.cli import seqtool, write_jsonl
from tests.scale.launch import all_succeed
from tests.training import plain

QLORA = ["train.lora.rank=2", *plain.FOUR_STEPS]


def plain_qlora(folder, quantize, objective):
    """Return each step's loss and gradient norm. DPO's reference is the quantised base."""
    model = bnb.quantised(folder, quantize)
    torch.manual_seed(0)
    settings = LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=4, target_modules="all-linear")
    model = get_peft_model(model, settings)
    reference = bnb.quantised(folder, quantize)
    return torch.tensor(plain.plain_loop(model, reference, objective, plain.four_batches()))


def assert_steps(run, expected):
    steps = torch.tensor([(line["loss"], line["grad_norm"]) for line in plain.metrics(run)])
    torch.testing.assert_close(steps, expected, atol=1e-5, rtol=1e-5)


def score(model, **options):
    record = {"input_ids": list(range(3, 20))}
    return next(Scorer.from_pretrained(model, **options).score([record]))["logprob"]


def score_of(model):
    pair = {"prompt": "w3", "chosen": "".join(f" w{number}" for number in range(4, 20))}
    return pytest.approx(plain.side_log_probs(model, pair, "chosen")[:-1].sum().item(), abs=1e-4)


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    rows = [
        {"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in plain.pairs(12)[7:]
    ]
    return write_jsonl(tmp_path_factory.mktemp("held") / "held.jsonl", rows)


@pytest.fixture(scope="module")
def settings(held):
    return [*QLORA, "train.save_every=2", f"+train.valid.held={held}"]


@pytest.fixture(scope="module")
def run(llama, pairs, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    plain.train(llama, pairs, folder, "model.quantize=nf4", *settings)
    return folder


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_the_losses_are_a_plain_loops(objective, quantize, llama, pairs, tmp_path):
    more = [f"objective={objective}", f"train.activation_checkpointing={objective == 'dpo'}"]
    plain.train(llama, pairs, tmp_path, f"model.quantize={quantize}", *QLORA, *more)
    assert_steps(tmp_path, plain_qlora(llama, quantize, objective))
    assert plain.record(tmp_path)["provenance"]["switched_off"] == {}


def test_a_named_reference_is_not_quantised_with_the_model(llama, pairs, tmp_path):
    more = ["model.quantize=nf4", "objective=dpo", f"reference={llama}", *QLORA]
    plain.train(llama, pairs, tmp_path, *more)
    first = plain.dpo_loss(bnb.quantised(llama, "nf4"), plain.load(llama), plain.four_batches()[0])
    assert plain.metrics(tmp_path)[0]["loss"] == pytest.approx(first.item(), abs=1e-5)
    assert first.item() != pytest.approx(math.log(2), abs=1e-3)


def test_two_ranks_take_the_same_steps(llama, pairs, tmp_path):
    cases = [("nf4", "data")]
    if torch.__version__ >= "2.12":
        cases += [("nf4", "fsdp"), ("int8", "fsdp")]
    commands = []
    for quantize, parallel in cases:
        more = [f"model.quantize={quantize}", f"parallel={parallel}", *QLORA]
        commands.append(plain.arguments(llama, pairs, tmp_path / quantize / parallel, *more))
    all_succeed(2, commands)
    for quantize, parallel in cases:
        assert_steps(tmp_path / quantize / parallel, plain_qlora(llama, quantize, "sft"))


def test_a_stopped_run_resumes_only_as_it_began(
    run, llama, pairs, settings, tmp_path, sigterm_in_step
):
    sigterm_in_step(2)
    plain.train(llama, pairs, tmp_path, "model.quantize=nf4", *settings, code=143)
    refused = plain.train(llama, pairs, tmp_path, *settings, code=2)
    assert "model.quantize: was nf4, is now None" in refused.stderr
    plain.train(llama, pairs, tmp_path, "model.quantize=nf4", *settings)
    plain.assert_same_run(tmp_path, run)


def test_the_adapter_needs_no_setting_to_give_its_validations_loss(run, held, tmp_path):
    plain.command("eval_ppl", run / "model", held, tmp_path)
    stored = plain.record(tmp_path, "results.json")
    assert stored["provenance"]["model"]["quantize"] == "nf4"
    validated = plain.record(run)["result"]["valid"]["held"]["loss"]
    assert stored["overall"]["loss"] == pytest.approx(validated, abs=1e-5)


def test_each_copy_of_the_adapter_remembers_and_merging_does_not(run, llama, tmp_path):
    adapted = PeftModel.from_pretrained(bnb.quantised(llama, "nf4"), run / "model")
    quantised = score_of(adapted.train())  # peft has undone the mode that `bnb.quantised` set.
    unquantised = score_of(PeftModel.from_pretrained(plain.load(llama), run / "model"))
    assert quantised != unquantised.expected
    (checkpoint,) = run.glob("checkpoints/step-*4")
    for name, more in [("adapter", []), ("merged", ["export.merge=true"])]:
        outcome = seqtool("export", f"model={checkpoint}", f"output.dir={tmp_path / name}", *more)
        assert outcome.code == 0, outcome.stderr

    for copy in (run / "model", checkpoint, checkpoint / "adapter", tmp_path / "adapter"):
        assert score(copy) == quantised
    assert score(llama, adapter=run / "model") == quantised
    assert score(run / "model", quantize="none") == unquantised
    assert score(checkpoint, quantize="none") == unquantised
    assert score(tmp_path / "merged") == unquantised


def test_dropout_that_the_objective_turns_off_is_not_ignored_in_silence(llama, pairs, tmp_path):
    lora = ["train.steps=1", "train.lora.rank=2", "train.lora.dropout=0.1"]
    for objective, is_warned in [("dpo", True), ("sft", False)]:
        outcome = plain.train(llama, pairs, tmp_path / objective, f"objective={objective}", *lora)
        assert ("train.lora.dropout has no effect" in outcome.stderr) == is_warned


def test_only_an_adapter_learns_on_a_quantised_base(llama, pairs, tmp_path):
    refused = plain.train(llama, pairs, tmp_path, "model.quantize=nf4", code=2)
    assert "Add train.lora.rank=16" in refused.stderr
    plain.train(llama, pairs, tmp_path, "train.steps=1")
    with pytest.raises(ConfigError, match="seqtool export"):
        score(next(tmp_path.glob("checkpoints/step-*")), quantize="nf4")
