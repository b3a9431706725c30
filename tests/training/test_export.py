"""A saved model stops at the token that ended its replies in training."""

import json
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

from seqtool.config import Config, ModelConfig
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.engine.precision import choose_precision
from seqtool.models.hub import Hub
from seqtool.models.resolve import identify_model, resolve_model
from seqtool.runtime.world import World
from seqtool.training.model import load_trainable
from seqtool.training.saved_model import SavedModel
from tests import models
from tests.cli import write_jsonl
from tests.training import plain

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Yes."}]
IM_END = 2


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """As SmolLM2's base model, it has <|im_end|> but ends at <|endoftext|>, which is id 0."""
    folder, tokenizer = tmp_path_factory.mktemp("base"), models.tokenizer(models.SMOL)
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    models.tiny("llama", vocab_size=len(tokenizer), **ids).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def exported(start, folder, stop_ids, rank=None, steps=0):
    config, cpu = Config(ModelConfig(str(start), chat_template=CHATML)), torch.device("cpu")
    config.train.lora.rank = rank
    source = identify_model(resolve_model(config.model))
    vocabulary = load_vocabulary(source)
    engine = load_trainable(source, config, choose_precision("fp32", cpu), cpu, World())
    model = engine.backbone.model
    ids = vocabulary.tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    optimizer = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    data = SimpleNamespace(stop_ids=stop_ids)
    saved = SavedModel(engine, source, vocabulary, data, config, folder, World(), Hub())
    saved.write_folder(folder)
    return folder


def reply(model, folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        CHAT[:1], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=12, **options)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])


def ends(folder, file="generation_config.json"):
    return json.loads((folder / file).read_text())["eos_token_id"]


def test_a_model_stops_where_it_learnt_to(base, tmp_path):
    folder = exported(base, tmp_path / "model", {IM_END}, steps=40)
    assert ends(folder) == ends(folder, "config.json") == [0, IM_END]
    assert reply(plain.load(folder), folder) == "Yes.<|im_end|>"
    assert reply(plain.load(folder), folder, eos_token_id=0).startswith("Yes.<|im_end|>\n")


def test_train_finds_the_stop_token_in_its_data(base, tmp_path):
    (template := tmp_path / "chatml.jinja").write_text(CHATML)
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": CHAT}])
    more = [f"model.chat_template={template}", "train.steps=40", "train.lr=0.02"]
    plain.train(base, data, tmp_path, *more)
    assert reply(plain.load(tmp_path / "model"), tmp_path / "model") == "Yes.<|im_end|>"


def test_an_adapter_lists_its_stop_tokens_and_says_how_to_use_them(base, tmp_path, caplog):
    folder = exported(base, tmp_path / "model", {IM_END}, rank=16, steps=80)
    assert "eos_token_id=[0, 2]" in caplog.text
    model = PeftModel.from_pretrained(plain.load(base), folder)
    settings = GenerationConfig.from_pretrained(folder)
    assert reply(model, folder, generation_config=settings) == "Yes.<|im_end|>"
    assert ends(exported(folder, tmp_path / "further", {0})) == [0, IM_END]


@pytest.mark.parametrize("stop_ids", [(), {0}])
def test_an_end_token_that_is_listed_changes_nothing(base, tmp_path, stop_ids):
    folder = exported(base, tmp_path / "model", stop_ids)
    assert ends(folder) == ends(folder, "config.json") == 0


def test_an_ordinary_token_does_not_become_an_end_token(base, tmp_path, caplog):
    bracket = models.tokenizer(models.SMOL).convert_tokens_to_ids(">")
    assert ends(exported(base, tmp_path / "model", {bracket})) == 0
    assert "Replies end in '>'" in caplog.text


def test_generation_settings_that_transformers_will_not_save_are_kept(tmp_path):
    start, settings = plain.save_model(tmp_path / "start"), {"eos_token_id": [2], "top_p": 0.5}
    (start / "generation_config.json").write_text(json.dumps(settings))
    saved = GenerationConfig.from_pretrained(exported(start, tmp_path / "model", {1}))
    assert (saved.eos_token_id, saved.top_p) == ([2, 1], 0.5)
