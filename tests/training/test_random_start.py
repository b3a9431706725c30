"""`model.init=random` gives the weights that transformers draws from the seed, on any ranks."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from seqtool.data.tokenize.vocabulary import load_config
from seqtool.engine.loading import load_model
from tests import models
from tests.cli import seqtool
from tests.scale.launch import succeeds
from tests.training import plain
from tests.training.plain import train

RANDOM, CPU = "model.init=random", torch.device("cpu")


@pytest.fixture(scope="module")
def design(llama, tmp_path_factory):
    """A folder with only config.json."""
    shutil.copy(llama / "config.json", folder := tmp_path_factory.mktemp("design"))
    return folder


def drawn(config, seed):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mixtral", "mamba"])
def test_the_model_is_the_one_that_transformers_makes(kind, tmp_path):
    models.tiny(kind).config.save_pretrained(tmp_path)
    expected, before = drawn(AutoConfig.from_pretrained(tmp_path), 5), torch.get_rng_state()
    found = load_model(models.source(tmp_path, init="random"), torch.float32, CPU, seed=5)
    assert torch.equal(before, torch.get_rng_state())
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(found)), dict(tensors(expected)), atol=0, rtol=0)
    ids = torch.arange(3, 20)[None]
    assert torch.equal(found(ids).logits, expected(ids).logits)


def test_16_bits_round_the_same_weights_as_loading_would(tmp_path):
    plain.save_model(tmp_path, "ernie4_5_moe", **plain.ERNIE)
    fresh = models.source(tmp_path, init="random")
    found, loaded = (load_model(s, torch.bfloat16, CPU) for s in (fresh, models.source(fresh.path)))
    assert {weight.dtype for weight in found.parameters()} == {torch.bfloat16, torch.float32}
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(found)), dict(tensors(loaded)), atol=0, rtol=0)


@pytest.mark.parametrize(("ranks", "parallel"), [(1, "data"), (2, "data"), (3, "fsdp")])
def test_any_ranks_train_from_the_same_weights(ranks, parallel, design, llama, pairs, tmp_path):
    drawn(AutoConfig.from_pretrained(design), 7).save_pretrained(tmp_path / "start")
    more = [RANDOM, f"model.tokenizer={llama}", "seed=7", f"parallel={parallel}"]
    succeeds(ranks, *plain.arguments(design, pairs, tmp_path / "run", *plain.FOUR_STEPS, *more))
    plain.assert_equals_plain(tmp_path / "run", tmp_path / "start", "sft")


def test_a_resume_repeats_the_start_and_its_checkpoints_need_no_config(
    design, llama, pairs, tmp_path, sigterm_in_step
):
    file, run = shutil.copy(design / "config.json", tmp_path / "tiny.json"), tmp_path / "run"
    more = [RANDOM, f"model.tokenizer={llama}", "model.config.num_hidden_layers=1", "train.steps=4"]
    more += ["train.lr=0.01", "train.freeze=[mlp]"]
    sigterm_in_step(2)
    train(file, pairs, run, *more, code=143)
    for change in ("seed=1", "model.config.hidden_size=16"):
        refusal = train(file, pairs, run, *more, change, code=2).stderr
        assert f"  {change.partition('=')[0].removesuffix('.hidden_size')}: was" in refusal
    assert "Resumed after step 2" in train(file, pairs, run, *more).stderr
    train(file, pairs, tmp_path / "unbroken", *more)
    plain.assert_same_run(run, tmp_path / "unbroken")
    file.unlink()
    found = load_model(models.source(run / "checkpoints/step-000004"), torch.float32, CPU)
    assert len(found.model.layers) == 1
    torch.testing.assert_close(found.state_dict(), plain.load(run / "model").state_dict())


def test_scoring_follows_the_seed_and_a_random_reference_is_the_same_model(llama, pairs, tmp_path):
    def run(name, *more, code=0):
        common = [f"model={llama}", RANDOM, f"+data={pairs}", f"output.dir={tmp_path / name}"]
        outcome = seqtool("score-logprobs", *common, *more)
        assert outcome.code == code and "Warning" not in outcome.stderr, outcome.stderr
        line = json.loads((tmp_path / name / "scores.jsonl").read_text().splitlines()[0])
        return line["chosen"], outcome.stderr

    first = run("a", "seed=1", f"reference={llama}", "reference.init=random")[0]
    assert first["logprob"] == first["reference_logprob"] != run("b", "seed=2")[0]["logprob"]
    assert "had finished" in run("b", "seed=2")[1]
    assert "seed: was 2, is now 3" in run("b", "seed=3", code=2)[1]


def configured(place, tokenizer=None, **values):
    return load_config(models.source(place, tokenizer=tokenizer, init="random", config=values))


def test_values_are_taken_by_any_of_their_names_and_what_derives_from_them_follows(tmp_path):
    assert configured(models.GPT2, num_hidden_layers=2, resid_pdrop=0).n_layer == 2
    small = configured(models.SMOL, hidden_size=72, rope_parameters={"rope_theta": 50})
    assert (small.head_dim, small.rope_parameters["rope_theta"]) == (8, 50)
    AutoConfig.for_model("gemma3").save_pretrained(tmp_path)
    text = configured(tmp_path, text_config={"num_hidden_layers": 3}).text_config
    assert (text.num_hidden_layers, len(text.layer_types)) == (3, 3)


def test_another_tokenizer_brings_its_special_ids(llama):
    config = configured(models.GPT2, str(llama), vocab_size=97, bos_token_id=5)
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (5, 2, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.config.hidden_size=16", "Add model.init=random"),
        (f"{RANDOM} model.config.num_hiden_layers=1", "Did you mean 'num_hidden_layers'?"),
        (f"{RANDOM} model.config.rope_parameters.theta=1", "rope_parameters.theta: this model"),
        (f"{RANDOM} model.config.model_type=gpt2", "no such setting"),
        (f"{RANDOM} model.config.hidden_size=wide", "hidden_size"),
        (f"{RANDOM} model.config.num_hidden_layers=0", "must be at least 1"),
        (f"{RANDOM} model.config.num_attention_heads=1", "Set model.config.num_key_value_heads"),
        (f"{RANDOM} model.config.vocab_size=50", "Add model.config.vocab_size=97"),
        (f"{RANDOM} train.lora.rank=2", "Remove train.lora.rank"),
        (f"{RANDOM} model.adapter=./lora", "does not go with the adapter"),
    ],
)
def test_bad_settings_are_refused(settings, message, llama, pairs, tmp_path):
    assert message in train(llama, pairs, tmp_path, *settings.split(), code=2).stderr
