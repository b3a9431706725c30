"""A tokenizer gives the ids that its files describe, wherever it is loaded from."""

import json
import shutil

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from seqtool.data.tokenize.vocabulary import load_vocabulary, tokenizer_fingerprint
from seqtool.data.tokenizer import TextTokenizer
from seqtool.runs.tokenizer_identity import same_tokenizer, same_vocabulary
from tests import field, models
from tests.cli import read_jsonl, seqtool

STEPS = "Steps:\n\n1. Mix"
TEXTS = [
    STEPS,
    "Do this:\n 1. Cut\n 2. Boil\n\n  10) Wait  25 minutes\t3",
    " It's 1,234.5 € in Zwo\u0308lf",
    *(row["text"] for row in read_jsonl(field.DOCS)),
]
QUIZ = [f"+data={field.INPUTS / 'quiz.jsonl'}", "task.prompt=q", "task.choices=c", "task.answer=a"]


@pytest.fixture
def own_rules():
    """A model whose tokenizer.json sets digits apart, and whose tokenizer's class does not."""
    return field.models() / "own-pretokenizer"


def loaded(path, **settings):
    names = {key: str(value) for key, value in settings.items()}
    return load_vocabulary(models.source(path, **names))


def ids_of(vocabulary):
    return [text.ids.tolist() for text in TextTokenizer(vocabulary.tokenizer).encode(TEXTS)]


def ids_by_file(file):
    backend = Tokenizer.from_file(str(file))
    return [backend.encode(text, add_special_tokens=False).ids for text in TEXTS]


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def succeed(*arguments):
    outcome = seqtool(*arguments)
    assert outcome.code == 0, outcome.stderr


def test_the_splitting_rule_of_the_file_is_followed(own_rules, tmp_path):
    succeed("eval-ppl", f"model={own_rules}", f"+data={field.DOCS}", f"output.dir={tmp_path}")
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["overall"]["loss"] == pytest.approx(0.2485, abs=2e-3)


@pytest.mark.parametrize("name", [models.SMOL, models.GPT2, models.PYTHIA])
def test_a_real_tokenizer_gives_the_ids_of_the_tokenizers_library(name):
    ids = ids_of(loaded(name))
    assert ids == ids_by_file(hf_hub_download(name, "tokenizer.json"))
    if name == models.SMOL:
        assert len(ids[0]) == 6


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "LlamaTokenizer", "GemmaTokenizer"])
def test_the_normaliser_and_the_bpe_settings_of_the_file_are_followed(named, tmp_path):
    folder = shutil.copytree(field.models() / "base", tmp_path / "model")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    backend.model.ignore_merges = True
    backend.save(str(folder / "tokenizer.json"))
    content = json.loads((folder / "tokenizer.json").read_text())
    edit(
        folder / "tokenizer.json",
        model=content["model"] | {"merges": content["model"]["merges"][:9]},
    )
    edit(folder / "tokenizer_config.json", tokenizer_class=named)
    assert ids_of(loaded(folder)) == ids_by_file(folder / "tokenizer.json")


def test_added_tokens_that_only_the_file_lists_keep_their_ids(tmp_path):
    folder = shutil.copytree(field.models() / "base", tmp_path / "model")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["Mix", "Boil"])
    backend.save(str(folder / "tokenizer.json"))
    listed = {str(backend.token_to_id("Boil")): {"content": "Boil", "special": False}}
    settings = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": listed}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    vocabulary = loaded(folder)
    assert ids_of(vocabulary) == ids_by_file(folder / "tokenizer.json")
    assert vocabulary.tokenizer.eos_token == "<|endoftext|>"  # Only the class says so.


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_bpe_dropout_is_off(named, tmp_path):
    folder = shutil.copytree(field.models() / "base", tmp_path / "model")
    expected = ids_by_file(folder / "tokenizer.json")
    content = json.loads((folder / "tokenizer.json").read_text())
    edit(folder / "tokenizer.json", model=content["model"] | {"dropout": 0.5})
    edit(folder / "tokenizer_config.json", tokenizer_class=named)
    assert ids_of(loaded(folder)) == expected


def test_a_class_that_overrules_its_files_on_purpose_keeps_its_rules(own_rules, tmp_path):
    folder = shutil.copytree(own_rules, tmp_path / "qwen")
    edit(folder / "config.json", model_type="qwen2", num_key_value_heads=4)
    by_class = AutoTokenizer.from_pretrained(folder)(TEXTS, add_special_tokens=False).input_ids
    assert ids_of(loaded(folder)) == by_class != ids_by_file(folder / "tokenizer.json")


def test_a_tokenizer_that_a_trainer_saved_with_an_adapter_splits_as_its_base(own_rules, tmp_path):
    adapter = shutil.copytree(field.models() / "lora-bias", tmp_path / "adapter")
    edit(adapter / "adapter_config.json", base_model_name_or_path=str(own_rules))
    AutoTokenizer.from_pretrained(own_rules, chat_template="{{ 1 }}").save_pretrained(adapter)
    expected = ids_by_file(own_rules / "tokenizer.json")
    assert ids_by_file(adapter / "tokenizer.json") != expected
    for vocabulary in (loaded(adapter), loaded(own_rules, adapter=adapter)):
        assert ids_of(vocabulary) == expected
        assert vocabulary.tokenizer.chat_template == "{{ 1 }}"
        assert tokenizer_fingerprint(vocabulary) == tokenizer_fingerprint(loaded(own_rules))


def test_an_adapters_tokenizer_gets_back_the_bos_that_its_class_dropped(tmp_path):
    base = shutil.copytree(field.models() / "base", tmp_path / "base")
    backend = Tokenizer.from_file(str(base / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[("bos", 0)])
    backend.save(str(base / "tokenizer.json"))
    edit(base / "tokenizer_config.json", tokenizer_class="GPTNeoXTokenizer")
    adapter = shutil.copytree(field.models() / "lora-bias", tmp_path / "adapter")
    AutoTokenizer.from_pretrained(base).save_pretrained(adapter)
    expected = backend.encode(STEPS).ids
    assert AutoTokenizer.from_pretrained(adapter).encode(STEPS) == expected[1:]
    assert loaded(base, adapter=adapter).tokenizer.encode(STEPS) == expected


@pytest.mark.parametrize("is_named", [False, True])
def test_the_rules_survive_training_and_export(own_rules, is_named, tmp_path):
    """A tokenizer that the user names keeps its rules too, though the base has others."""
    model = [f"model={own_rules}"]
    if is_named:
        model = [f"model={field.models() / 'base'}", f"model.tokenizer={own_rules}"]
    run, merged = tmp_path / "run", tmp_path / "merged"
    training = [f"+data={field.DOCS}", "train.steps=1", "train.lora.rank=2", "train.lr=0.01"]
    succeed("train", *model, *training, f"output.dir={run}")
    succeed("export", f"model={run / 'model'}", "export.merge=true", f"output.dir={merged}")
    expected = ids_by_file(own_rules / "tokenizer.json")
    for folder in (run / "model", *run.glob("checkpoints/step-*"), merged):
        assert ids_of(loaded(folder)) == expected
    assert ids_by_file(merged / "tokenizer.json") == expected


def test_the_fingerprint_covers_the_rules_and_not_their_spelling(own_rules, tmp_path):
    nested = shutil.copytree(field.models() / "base", tmp_path / "nested")
    backend = Tokenizer.from_file(str(nested / "tokenizer.json"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer])
    backend.save(str(nested / "tokenizer.json"))
    flagged = shutil.copytree(field.models() / "base", tmp_path / "flagged")
    edit(flagged / "tokenizer_config.json", add_bos_token=True)
    base = tokenizer_fingerprint(loaded(field.models() / "base"))
    assert tokenizer_fingerprint(loaded(nested)) == base
    for folder in (own_rules, flagged):
        other = tokenizer_fingerprint(loaded(folder))
        assert same_vocabulary(base, other) and not same_tokenizer(base, other)
    assert same_tokenizer(base, base.partition("-")[0])  # as earlier releases stored it


def test_add_bos_token_is_obeyed(tmp_path):
    succeed("eval-tasks", f"model={field.models() / 'bos-flag'}", *QUIZ, f"output.dir={tmp_path}")
    first = read_jsonl(tmp_path / "items.jsonl")[0]
    assert first["logprobs"] == pytest.approx([-21.63, -33.16], abs=0.01)


def test_each_end_flag_changes_only_its_own_end(tmp_path):
    folder = shutil.copytree(field.models() / "base", tmp_path / "model")
    text_ids = loaded(folder).tokenizer.encode(STEPS)
    edit(folder / "tokenizer_config.json", eos_token="<|im_end|>", add_bos_token=True)
    both = loaded(folder).tokenizer
    assert both.encode(STEPS) == [0, *text_ids]
    both.backend_tokenizer.save(str(folder / "tokenizer.json"))  # The file itself adds BOS.
    edit(folder / "tokenizer_config.json", add_bos_token=None, add_eos_token=True)
    assert loaded(folder).tokenizer.encode(STEPS) == [0, *text_ids, 2]
    edit(folder / "tokenizer_config.json", add_bos_token=False)
    assert loaded(folder).tokenizer.encode(STEPS) == [*text_ids, 2]


def test_a_mistral_model_keeps_its_template_beside_mistral_common(tmp_path, monkeypatch):
    """mistral-common needs an older numpy than the tests have, so it only seems to be installed."""
    from transformers.integrations.mistral import tokenizer as mistral
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    folder = shutil.copytree(field.models() / "base", tmp_path / "mistral")
    edit(folder / "config.json", model_type="mistral")
    (folder / "tekken.json").write_text("{}")
    (folder / "chat_template.jinja").write_text("{{ 1 }}")
    assert mistral.resolve_mistral_format(folder)[0]  # transformers would choose mistral-common.
    vocabulary = loaded(folder)
    assert vocabulary.tokenizer.chat_template == "{{ 1 }}"
    assert ids_of(vocabulary) == ids_by_file(folder / "tokenizer.json")
