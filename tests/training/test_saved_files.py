"""A saved model carries its source's config and tokenizer files, changed only where it changed."""

import json
import shutil

import pytest
from tokenizers import Tokenizer
from transformers import AutoConfig

from seqtool.config import ModelConfig
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.models.resolve import resolve_model
from tests import field, models
from tests.cli import seqtool
from tests.training import plain

STEP = "checkpoints/step-000001"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
LISTS = ["Steps:\n\n1. Mix", "In 2024:\n\n10. Bake  12 rolls\n11. Wait", "a  1\t\t22\n\n\n333"]


def train(source, run, *more):
    plain.train(source, field.DOCS, run, "train.steps=1", "train.batch_size=2", *more)
    return run


def export(model, folder, *more):
    outcome = seqtool("export", f"model={model}", f"output.dir={folder}", *more)
    assert outcome.code == 0, outcome.stderr
    return folder


def saved_in_every_way(source, folder):
    """The models by name. Those with an adapter come last."""
    full, lora = train(source, folder / "full"), train(source, folder / "lora", "train.lora.rank=2")
    return {
        "export": export(source, folder / "export"),
        "model": full / "model",
        "checkpoint": full / STEP,
        "export of a checkpoint": export(full / STEP, folder / "of-checkpoint"),
        "merged": export(lora / STEP, folder / "merged", "export.merge=true"),
        "adapter": lora / "model",
        "adapter's checkpoint": lora / STEP,
        "exported adapter": export(lora / "model", folder / "adapter"),
    }


def files_of(model):
    for inner in ("config", "adapter"):
        if (model / inner).is_dir():
            return model / inner
    return model


def config_of(model):
    return json.loads((files_of(model) / "config.json").read_text())


def test_files_in_the_spelling_of_transformers_4_stay_as_they_are(tmp_path):
    source = field.models() / "v4-config"
    assert config_of(source)["rope_theta"] == 500000 and "rope_parameters" not in config_of(source)
    for name, model in saved_in_every_way(source, tmp_path).items():
        configs = () if "adapter" in name else ("config.json",)
        for file in (*TOKENIZER_FILES, *configs):
            assert (files_of(model) / file).read_bytes() == (source / file).read_bytes(), name


def test_only_what_changed_is_changed(tmp_path):
    source = shutil.copytree(field.models() / "v4-config", tmp_path / "source")
    config = config_of(source) | {"torch_dtype": "float32", "a_servers_key": 3}
    del config["dtype"]
    (source / "config.json").write_text(json.dumps(config))
    release = export(source, tmp_path / "release", "export.dtype=bf16")
    assert config_of(release) == config | {"torch_dtype": "bfloat16"}

    design = ["model.init=random", "model.config.num_hidden_layers=1"]
    model = train(source, tmp_path / "run", *design, "model.config.rope_theta=2000") / "model"
    assert config_of(model) == config | {"num_hidden_layers": 1, "rope_theta": 2000}
    assert AutoConfig.from_pretrained(model).rope_parameters["rope_theta"] == 2000


def test_a_splitting_rule_that_the_tokenizers_class_drops_is_saved(tmp_path):
    source = field.models() / "own-pretokenizer"
    texts = [*LISTS, *field.DOCS.read_text().splitlines()]
    rules = Tokenizer.from_file(str(source / "tokenizer.json"))
    expected = [rules.encode(text).ids for text in texts]
    assert models.tokenizer(source)(texts).input_ids != expected
    for name, model in saved_in_every_way(source, tmp_path).items():
        assert (
            load_vocabulary(resolve_model(ModelConfig(str(model)))).tokenizer(texts).input_ids
            == expected
        ), name


def test_a_real_tokenizer_from_the_hub_gives_its_files_ids_once_saved(tmp_path):
    rules = Tokenizer.from_pretrained(models.SMOL)
    expected = [rules.encode(text).ids for text in LISTS]
    assert len(expected[0]) == 6
    sizes = {"hidden_size": 9 * 2, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}
    design = [f"model.config.{key}={value}" for key, value in sizes.items()]
    run = train(models.SMOL, tmp_path / "run", "model.init=random", *design)
    release = export(run / STEP, tmp_path / "release")
    for model in (run / "model", release):
        assert (model / "merges.txt").is_file()
        stored = Tokenizer.from_file(str(model / "tokenizer.json"))
        assert [stored.encode(text).ids for text in LISTS] == expected
    assert (
        load_vocabulary(resolve_model(ModelConfig(str(release)))).tokenizer(LISTS).input_ids
        == expected
    )


@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_new_template_goes_where_the_source_had_its_own(place, tmp_path):
    source = shutil.copytree(field.models() / "base", tmp_path / "source")
    if place == "chat_template.jinja":
        (source / place).write_text("{{ 'old' }}")
    else:
        settings = json.loads((source / place).read_text()) | {"chat_template": "{{ 'old' }}"}
        (source / place).write_text(json.dumps(settings))
    (template := tmp_path / "new.jinja").write_text("{{ 'new' }}")
    release = export(source, tmp_path / "release", f"model.chat_template={template}")
    assert "{{ 'new' }}" in (release / place).read_text()
    assert models.tokenizer(release).chat_template == "{{ 'new' }}"
