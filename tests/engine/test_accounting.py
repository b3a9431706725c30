"""A model's files hold all that its config needs, and nothing else that would change a score."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from seqtool import ConfigError, RunError, Scorer
from seqtool.engine.loading import load_model
from tests import models, vision_models
from tests.cli import seqtool, write_jsonl
from tests.engine.test_architectures import PACKED, PADDED, tiny
from tests.engine.test_loading import ROW, logprob, with_config
from tests.scale.launch import forked
from tests.training import plain


def load(path):
    return load_model(models.source(path), torch.float32, torch.device("cpu"))


def rewrite(file, change):
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    save_file(change(weights), file, {"format": "pt"})


def add(folder, *names):
    rewrite(folder / "model.safetensors", lambda w: w | {name: torch.ones(4) for name in names})


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("seqtool")]


@pytest.fixture
def llama(tmp_path):
    return plain.save_model(tmp_path / "llama")


@pytest.mark.parametrize("name", [*PACKED, *PADDED])
def test_each_architecture_loads_in_silence_but_not_with_a_layer_too_many(name, tmp_path, caplog):
    tiny(name).save_pretrained(tmp_path)
    load(tmp_path)
    assert said(caplog) == []
    rewrite(
        tmp_path / "model.safetensors",
        lambda w: w | {key.replace(".1.", ".2.", 1): w[key].clone() for key in w if ".1." in key},
    )
    with pytest.raises(ConfigError, match=r"\.2\..* has no place for"):
        load(tmp_path)


@pytest.mark.parametrize("name", [models.GPT2, models.PYTHIA, models.SMOL, vision_models.SMOLVLM])
def test_real_models_load_in_silence(name, caplog):
    load(name)
    assert said(caplog) == []


@pytest.mark.parametrize(
    ("saved", "claimed", "message"),
    [
        ({}, {"num_hidden_layers": 1}, r"holds 9 tensors \(model.layers.1.input_layernorm"),
        ({}, {"num_hidden_layers": 3}, r"lacks 9 tensors \(model.layers.2.input_layernorm"),
        ({"attention_bias": True}, {"attention_bias": False}, "k_proj.bias"),
        ({"model_type": "qwen3", "head_dim": 8}, {"model_type": "llama"}, "k_norm.weight"),
        ({}, {"vocab_size": 99}, r"lm_head.weight, which is \[97, 32\] .* needs \[99, 32\]"),
        ({"tie_word_embeddings": True}, {"tie_word_embeddings": False}, "lacks 1 .*lm_head"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(tmp_path, saved, claimed, message):
    with pytest.raises(ConfigError, match=message):
        logprob(with_config(plain.save_model(tmp_path, **saved), **claimed))


def test_a_layer_too_many_is_refused_in_files_saved_without_the_head(tmp_path):
    models.tiny("gpt2").transformer.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"h\.1\.attn.* has no place for"):
        load(with_config(tmp_path, n_layer=1))


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.embed_norm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.self_attn.head_gate.weight",
        "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight",
    ],
)
def test_an_extra_that_would_change_scores_is_refused(llama, name):
    add(llama, name)
    with pytest.raises(ConfigError, match=re.escape(name)):
        load(llama)


@pytest.mark.parametrize(
    ("names", "lines"),
    [
        (["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"], 1),
        (["model.mtp_layers.0.input_proj.weight"], 1),
        (["model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight"], 1),
        (["medusa_head.0.linear.weight", "draft_head.weight"], 1),
        (["v_head.summary.weight", "score.weight"], 1),
        (["model.vision_tower.layers.0.weight", "model.mm_projector.0.weight"], 1),
        (["model.layers.0.self_attn.k_scale"], 1),
        (["model.layers.0.self_attn.rotary_emb.inv_freq"], 0),
        (["model.layers.0.self_attn.rotary_emb.cos_cached"], 0),
        (["model.layers.0.self_attn.masked_bias"], 0),
    ],
)
def test_harmless_extras_get_at_most_one_line(llama, caplog, names, lines):
    expected = logprob(llama)
    add(llama, *names)
    assert logprob(llama) == expected
    assert [names[0] in line for line in said(caplog)] == [True] * lines


def test_a_tied_head_may_be_stored_twice(tmp_path, caplog):
    expected = logprob(plain.save_model(tmp_path, tie_word_embeddings=True))
    twice = lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"].clone()}  # noqa: E731
    rewrite(tmp_path / "model.safetensors", twice)
    assert logprob(tmp_path) == expected and said(caplog) == []


def test_every_way_in_refuses_unused_layers(llama, tmp_path):
    cut = with_config(plain.save_model(tmp_path / "cut"), num_hidden_layers=1)
    data = f"data={write_jsonl(tmp_path / 'rows.jsonl', [ROW])}"
    outcomes = [
        seqtool(command, data, f"output.dir={tmp_path / command}", *given)
        for command, *given in [
            ("eval-ppl", f"model={cut}"),
            ("score-logprobs", f"model={llama}", f"reference={cut}"),
            ("train", f"model={cut}"),
        ]
    ]
    sharded = [f"model={cut}", "parallel=fsdp", f"output.dir={tmp_path / 'fsdp'}"]
    for outcome in outcomes + forked(2, "eval-ppl", data, *sharded):
        assert outcome.code == 2 and "model.layers.1." in outcome.stderr


@pytest.fixture
def shards(tmp_path):
    models.tiny("llama").save_pretrained(tmp_path, max_shard_size="30KB")
    return sorted(tmp_path.glob("*.safetensors"))


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(ConfigError, match=shards[1].name):
        load(shards[1].parent)


def test_a_tensor_that_only_the_index_lists_is_named(shards):
    lost = min(load_file(shards[1]))
    rewrite(shards[1], lambda weights: {k: v for k, v in weights.items() if k != lost})
    with pytest.raises(ConfigError, match=f"lacks 1 tensor .{lost}"):
        load(shards[1].parent)


def test_shards_that_a_single_file_hides_are_refused(shards):
    save_file(models.tiny("llama", 1).state_dict(), shards[0].with_name("model.safetensors"))
    with pytest.raises(ConfigError, match="two sets of weights"):
        Scorer.from_pretrained(shards[0].parent)


@pytest.mark.parametrize("kept", [0, 20, -100])
@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_a_file_that_is_cut_short_is_named(shards, form, kept):
    file = shards[1]
    if form == "bin":
        for each in file.parent.glob("model*"):
            each.unlink()
        file = file.with_name("pytorch_model.bin")
        torch.save(models.tiny("llama").state_dict(), file)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ConfigError, match=f": {file.name} is cut short"):
        load(file.parent)


@pytest.mark.parametrize("lost", ["experts.3.", "experts.3.w1"])
def test_a_missing_expert_is_refused(tmp_path, lost):
    models.tiny("mixtral", num_local_experts=4).save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", lambda w: {k: w[k] for k in w if lost not in k})
    with pytest.raises(ConfigError, match="experts"):
        load(tmp_path)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nan_weights_are_named_and_no_precision_is_advised(llama, precision):
    name = "model.layers.1.mlp.up_proj.weight"
    rewrite(llama / "model.safetensors", lambda w: w | {name: w[name] * torch.nan})
    with pytest.raises(RunError, match=f"NaN or infinity in 1 tensor .{name}") as raised:
        Scorer.from_pretrained(llama, precision=precision)
    assert "precision=" not in str(raised.value)


def test_a_nan_in_one_ranks_shard_is_named_on_all(llama, tmp_path):
    def spoil(weights):
        weights["model.norm.weight"][-1] = torch.nan
        return weights

    rewrite(llama / "model.safetensors", spoil)
    given = [f"model={llama}", f"data={write_jsonl(tmp_path / 'rows.jsonl', [ROW])}"]
    for outcome in forked(2, "eval-ppl", *given, "parallel=fsdp", f"output.dir={tmp_path / 'o'}"):
        assert outcome.code == 1 and "(model.norm.weight)" in outcome.stderr


@pytest.mark.parametrize("command", ["eval-ppl", "score-logprobs", "train"])
def test_a_nan_that_only_the_data_meets_gets_no_advice_to_use_fp32(llama, tmp_path, command):
    def spoil(weights):
        weights["model.embed_tokens.weight"][5] = torch.nan
        return weights

    rewrite(llama / "model.safetensors", spoil)
    given = [f"model={llama}", f"data={write_jsonl(tmp_path / 'rows.jsonl', [ROW])}"]
    outcome = seqtool(command, *given, f"output.dir={tmp_path / 'out'}")
    assert outcome.code == 1 and "NaN" in outcome.stderr
    assert "precision=fp32" not in outcome.stderr


def test_weights_that_overflow_fp16_get_advice_that_helps(llama):
    name = "model.norm.weight"
    rewrite(llama / "model.safetensors", lambda w: w | {name: w[name] * 1e6})
    with pytest.raises(RunError, match=f"{name}.*precision=bf16"):
        Scorer.from_pretrained(llama, precision="fp16")
    assert logprob(llama, precision="bf16") < 0
