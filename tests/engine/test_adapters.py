"""An adapter scores as the model that was saved, or is refused with the tensors at fault."""

import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from seqtool import ConfigError, DataError, Scorer
from seqtool.data.tokenize.vocabulary import load_vocabulary
from tests import models, reference
from tests.cli import seqtool, write_jsonl
from tests.engine.test_accounting import rewrite, said
from tests.scale.launch import forked, succeeds
from tests.training import plain

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WEIGHTS = "adapter_model.safetensors"
IDS = [5, 9, 30, 7, 8, 11]
NEW_TEXT, NEW_IDS = "w5 <a> w9 <b> w7 w8", [5, 97, 9, 98, 7, 8]
QV = ["q_proj", "v_proj"]


def lora(**settings):
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": QV} | settings)


def save_adapter(base, settings, size=None, **options):
    """Beside `base`, with weights as after training. With `size`, two tokens are added first."""
    model, folder = plain.load(base), base.with_name("adapter")
    torch.manual_seed(0)
    if size:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(["<a>", "<b>"])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(size, mean_resizing=False)
    model = peft.get_peft_model(model, settings).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, **options)
    return model, folder


def scores(path, record=None, **options):
    (line,) = Scorer.from_pretrained(path, **options).score([record or {"input_ids": IDS}])
    return line["token_logprobs"]


def assert_scores(found, model, ids):
    distributions = reference.distributions(model, ids)[1 - len(ids) :]
    expected = distributions.gather(1, torch.tensor(ids)[1:, None])[:, 0]
    np.testing.assert_allclose(found[1 - len(ids) :], expected, atol=1e-4)


@pytest.fixture
def base(tmp_path):
    return plain.save_model(tmp_path / "base", attention_bias=True)


KINDS = {
    "lora": lora,
    "no task": lambda: lora(task_type=None),
    "dora": lambda: lora(use_dora=True),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "all biases": lambda: lora(bias="all"),
    "some biases": lambda: lora(bias="lora_only"),
    "one layer": lambda: lora(layers_to_transform=[1], target_modules=[*QV, "absent"]),
    "whole modules": lambda: lora(modules_to_save=["lm_head", "embed_tokens", "norm"]),
    "tied modules": lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "lm_head"]),
    "tied lora": lambda: lora(target_modules=["embed_tokens"], ensure_weight_tying=True),
    "token rows": lambda: lora(trainable_token_indices=[5, 9]),
    "only token rows": lambda: peft.TrainableTokensConfig(token_indices=[5, 9]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "vera": lambda: peft.VeraConfig(r=2, target_modules=["q_proj"]),
    "loha": lambda: peft.LoHaConfig(r=2, target_modules=QV),
    "adalora": lambda: peft.AdaLoraConfig(target_modules=QV, total_step=9),
    "norms": lambda: peft.LNTuningConfig(task_type="CAUSAL_LM"),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_scores_as_saved_and_is_refused_without_a_tensor(kind, tied, tmp_path, caplog):
    base = plain.save_model(tmp_path / "base", attention_bias=True, tie_word_embeddings=tied)
    model, adapter = save_adapter(base, KINDS[kind]())
    assert_scores(scores(adapter), model, IDS)
    assert [line for line in said(caplog) if "fast path" not in line] == []
    stored = load_file(adapter / WEIGHTS)
    # VeRA's shared projections are drawn from a seed, and a tied tensor may be stored twice.
    lost = max(stored, key=lambda name: ("bias" in name, ".model." in name, name))
    copies = {name for name in stored if torch.equal(stored[name], stored[lost])}
    rewrite(adapter / WEIGHTS, lambda w: {name: w[name] for name in w if name not in copies})
    with pytest.raises(ConfigError, match="lacks"):
        scores(adapter)


def test_an_adapter_on_experts_scores_as_saved(tmp_path):
    base = plain.save_model(tmp_path / "base", "mixtral", num_local_experts=4)
    model, adapter = save_adapter(base, lora(target_parameters=["experts.down_proj"]))
    assert_scores(scores(adapter), model, IDS)


FAULTS = {
    "prefix": (lambda w: {f"module.{k}": w[k] for k in w}, r"lacks 8 .* holds 8 tensors \(module"),
    "inner prefix": (
        lambda w: {k.replace(".layers", ".model.layers"): w[k] for k in w},
        "lacks 8 .* holds 8",
    ),
    "half": (lambda w: {k: w[k] for k in w if ".1." not in k}, "lacks 4 .*layers.1.self_attn"),
    "empty": (lambda w: {}, "lacks 8 tensors"),
    "absent layers": (
        lambda w: w | {k.replace(".1.", ".2."): w[k].clone() for k in w},
        "holds 4 .*layers.2.self_attn",
    ),
    "untargeted": (
        lambda w: w | {k.replace("q_proj", "o_proj"): w[k].clone() for k in w},
        "holds 4 .*o_proj",
    ),
    "another rank": (
        lambda w: {k: w[k].repeat(2, 1) if "lora_A" in k else w[k] for k in w},
        r"q_proj.lora_A.weight, which is \[4, 32\] .* needs \[2, 32\]",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_adapter_that_does_not_fit_is_refused_with_the_names(base, fault):
    _, adapter = save_adapter(base, lora())
    rewrite(adapter / WEIGHTS, FAULTS[fault][0])
    with pytest.raises(ConfigError, match=FAULTS[fault][1]):
        scores(base, adapter=adapter)


def test_every_way_in_refuses_half_an_adapter(base, tmp_path):
    _, adapter = save_adapter(base, lora())
    rewrite(adapter / WEIGHTS, FAULTS["half"][0])
    data = f"data={write_jsonl(tmp_path / 'rows.jsonl', [{'input_ids': IDS}])}"
    outcomes = [
        seqtool(command, data, f"output.dir={tmp_path / command}", *given)
        for command, *given in [
            ("eval-ppl", f"model={base}", f"model.adapter={adapter}"),
            ("score-logprobs", f"model={base}", f"reference={adapter}"),
            ("train", f"model={adapter}"),
        ]
    ]
    sharded = [f"model={adapter}", "parallel=fsdp", f"output.dir={tmp_path / 'fsdp'}"]
    for outcome in outcomes + forked(2, "eval-ppl", data, *sharded):
        assert outcome.code == 2 and "lacks 4 tensors" in outcome.stderr


def test_an_adapter_for_another_base_is_refused_or_gets_a_line(base, tmp_path, caplog):
    _, adapter = save_adapter(base, lora())
    with pytest.raises(ConfigError, match="another shape"):
        scores(plain.save_model(tmp_path / "narrow", hidden_size=16), adapter=adapter)
    scores(plain.save_model(tmp_path / "twin", seed=1), adapter=adapter)
    assert [f"names {base} as its base" in line for line in said(caplog)] == [True]


def test_a_value_head_in_an_adapter_gets_one_line(base, caplog):
    model, adapter = save_adapter(base, lora())
    rewrite(adapter / WEIGHTS, lambda w: w | {"base_model.model.v_head.weight": torch.ones(1, 32)})
    assert_scores(scores(adapter), model, IDS)
    assert ["v_head" in line for line in said(caplog)] == [True]


def test_an_untied_head_is_not_loaded_into_a_tied_base(base, tmp_path):
    _, adapter = save_adapter(base, lora(), save_embedding_layers=True)
    with pytest.raises(ConfigError, match="the model ties them"):
        scores(plain.save_model(tmp_path / "tied", tie_word_embeddings=True), adapter=adapter)


def test_an_adapters_file_is_cut_or_missing(base):
    file = save_adapter(base, lora())[1] / WEIGHTS
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ConfigError, match=f"{WEIGHTS} is cut short"):
        scores(file.parent)
    file.unlink()
    with pytest.raises(ConfigError, match=f"{WEIGHTS} is missing"):
        scores(file.parent)


@pytest.mark.parametrize("beside", ["config.json", "*"])
def test_an_adapter_among_its_bases_files_is_accounted_for_too(base, beside):
    model, adapter = save_adapter(base, lora())
    for file in base.glob(beside):
        shutil.copy(file, adapter)
    named = {"adapter": adapter} if beside == "*" else {}  # Beside weights, it may be merged.
    assert_scores(scores(adapter, **named), model, IDS)
    rewrite(adapter / WEIGHTS, FAULTS["untargeted"][0])
    with pytest.raises(ConfigError, match="o_proj"):
        scores(adapter, **named)


GROWN = {
    "frozen": lambda: lora(),
    "whole modules": KINDS["whole modules"],
    "one module": lambda: lora(modules_to_save=["lm_head"]),
    "embeddings": KINDS["embeddings"],
    "token rows": lambda: lora(trainable_token_indices=[97, 98]),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("kind", "size"), [*((kind, 99) for kind in GROWN), ("frozen", 128)])
def test_an_adapter_with_added_tokens_scores_as_saved(kind, size, tied, tmp_path):
    base = plain.save_model(tmp_path / "base", tie_word_embeddings=tied)
    model, adapter = save_adapter(base, GROWN[kind](), size)
    assert load_vocabulary(models.source(adapter)).size == size
    assert_scores(scores(adapter, {"text": NEW_TEXT}), model, [1, *NEW_IDS])
    assert_scores(scores(base, {"text": NEW_TEXT}, adapter=adapter), model, [1, *NEW_IDS])


def test_a_padded_embedding_that_was_cut_to_the_tokenizer(tmp_path):
    model, adapter = save_adapter(plain.save_model(tmp_path / "base", vocab_size=128), lora(), 99)
    assert_scores(scores(adapter, {"input_ids": NEW_IDS}), model, NEW_IDS)
    with pytest.raises(DataError, match="outside the model's 0 to 98"):
        scores(adapter, {"input_ids": [5, 99]})


def test_token_rows_alone_serve_a_tied_base(tmp_path):
    base = plain.save_model(tmp_path / "base", tie_word_embeddings=True)
    model, adapter = save_adapter(base, GROWN["token rows"](), 99, save_embedding_layers=False)
    assert_scores(scores(adapter, {"input_ids": NEW_IDS}), model, NEW_IDS)


@pytest.mark.parametrize(
    ("kind", "layer"),
    [("one module", "embedding"), ("token rows", "head"), ("embeddings", "embedding")],
)
def test_new_rows_that_no_file_holds_are_refused(base, kind, layer):
    _, adapter = save_adapter(base, GROWN[kind](), 99, save_embedding_layers=False)
    with pytest.raises(ConfigError, match=f"the {layer}'s weights for 2 added tokens"):
        scores(adapter)


def test_added_tokens_without_any_weights_are_never_scored(base, caplog):
    _, adapter = save_adapter(base, lora(), 99, save_embedding_layers=False)
    with pytest.raises(DataError, match="token id 97 is outside"):
        scores(adapter, {"text": NEW_TEXT})
    assert "tokens from id 97 on" in caplog.text


def test_added_rows_without_their_tokenizer_need_one_to_be_named(base):
    model, adapter = save_adapter(base, lora(), 99)
    for file in adapter.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ConfigError, match="weights for 2 more tokens"):
        scores(adapter)
    assert_scores(scores(adapter, {"input_ids": NEW_IDS}, tokenizer=base), model, NEW_IDS)


def test_the_template_beside_the_adapter_is_used(base):
    _, adapter = save_adapter(base, lora())
    AutoTokenizer.from_pretrained(base, chat_template="{{ messages }}").save_pretrained(adapter)
    vocabulary = load_vocabulary(models.source(base, adapter=str(adapter)))
    assert vocabulary.tokenizer.chat_template == "{{ messages }}"


@pytest.mark.parametrize(
    ("kind", "tied"),
    [("frozen", True), ("whole modules", False), ("embeddings", False), ("token rows", True)],
)
def test_an_adapter_with_added_tokens_is_trained_further(kind, tied, tmp_path):
    base = plain.save_model(tmp_path / "base", tie_word_embeddings=tied)
    model, adapter = save_adapter(base, GROWN[kind](), 99)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": NEW_IDS}])
    command = ["train", f"model={adapter}", f"data={data}", *plain.SGD, "train.steps=2"]
    outcome = seqtool(*command, f"output.dir={tmp_path / 'one'}")
    assert outcome.code == 0, outcome.stderr
    succeeds(2, *command, "parallel=fsdp", f"output.dir={tmp_path / 'two'}")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, ids = torch.optim.SGD(weights, 0.05), torch.tensor([NEW_IDS])
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    for run in ("one", "two"):
        assert_scores(scores(tmp_path / run / "model", {"text": NEW_TEXT}), model, [1, *NEW_IDS])
    resized = plain.load(base)
    resized.resize_token_embeddings(99, mean_resizing=False)
    by_peft = peft.PeftModel.from_pretrained(resized, tmp_path / "two" / "model")
    assert_scores(reference.log_probs(by_peft, NEW_IDS), model, NEW_IDS)
