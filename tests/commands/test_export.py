"""`seqtool export` writes a folder that plain transformers or peft loads, and loses nothing."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests import field
from tests.cli import seqtool, write_jsonl
from tests.training import plain


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return plain.save_model(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


def save_adapter(base, folder, settings):
    model = get_peft_model(plain.load(base), settings)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    save_adapter(base, folder := tmp_path_factory.mktemp("lora"), LoraConfig(r=2))
    return folder


def export(model, folder, *more, code=0):
    outcome = seqtool("export", f"model={model}", f"output.dir={folder}", *more)
    assert outcome.code == code, outcome.stderr
    return outcome


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_sum_is_rounded_and_not_its_parts(base, adapter, tmp_path):
    export(adapter, tmp_path / "release", "export.merge=true", "export.dtype=bf16")
    exact = PeftModel.from_pretrained(plain.load(base), adapter).merge_and_unload()
    found = plain.load(tmp_path / "release")
    torch.testing.assert_close(found.state_dict(), exact.bfloat16().state_dict(), atol=0, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "release")("w7").input_ids == [7]
    assert names(tmp_path) == ["release"]
    assert not [name for name in names(tmp_path / "release") if name.startswith((".", "adapter"))]


def test_an_adapters_modules_are_listed_in_the_same_order_by_every_process(base, tmp_path):
    modules = ["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"]
    save_adapter(base, tmp_path / "lora", LoraConfig(r=2, target_modules=modules))
    export(tmp_path / "lora", tmp_path / "release")
    written = json.loads((tmp_path / "release/adapter_config.json").read_text())
    assert written["target_modules"] == modules


def test_without_merge_it_is_an_adapter_that_names_its_base(base, adapter, tmp_path):
    from peft import AutoPeftModelForCausalLM

    export(base, tmp_path, f"model.adapter={adapter}", "export.dtype=fp16")
    files = [load_file(folder / "adapter_model.safetensors") for folder in (adapter, tmp_path)]
    torch.testing.assert_close({k: t.half() for k, t in files[0].items()}, files[1], atol=0, rtol=0)
    assert AutoPeftModelForCausalLM.from_pretrained(tmp_path).name_or_path == str(base)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [4, 5]},
        {"use_dora": True},
    ],
    ids=str,
)
def test_a_merge_scores_as_the_adapter_did(settings, base, tmp_path):
    model = save_adapter(base, tmp_path / "adapter", LoraConfig(r=2, **settings))
    export(tmp_path / "adapter", tmp_path / "release", "export.merge=true")
    ids = torch.arange(3, 20)[None]
    found = plain.load(tmp_path / "release")(ids).logits
    torch.testing.assert_close(found, model(ids).logits, atol=1e-5, rtol=0)


def test_what_cannot_be_merged_is_refused(base, adapter, tmp_path, monkeypatch):
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    save_adapter(base, tmp_path / "prompt", prompt)
    merge = [tmp_path / "release", "export.merge=true"]
    assert "learnt prompt" in export(tmp_path / "prompt", *merge, code=2).stderr
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *_, **__: None)
    assert "log-probs would move" in export(adapter, *merge, code=2).stderr


def test_a_lora_bias_merges_only_into_a_layer_that_has_a_bias(tmp_path):
    said = export(field.models() / "lora-bias", tmp_path / "no", "export.merge=true", code=2).stderr
    assert "q_proj has no bias to add that to" in " ".join(said.split())
    export(field.models() / "lora-bias", tmp_path / "as-adapter")

    start = plain.save_model(tmp_path / "start", attention_bias=True)
    model = save_adapter(start, tmp_path / "adapter", LoraConfig(r=2, lora_bias=True))
    export(tmp_path / "adapter", tmp_path / "release", "export.merge=true")
    ids = torch.arange(3, 20)[None]
    found = plain.load(tmp_path / "release")(ids).logits
    torch.testing.assert_close(found, model(ids).logits, atol=1e-5, rtol=0)


def test_routers_that_the_architecture_keeps_in_fp32_stay_so(tmp_path):
    start = plain.save_model(tmp_path / "start", "ernie4_5_moe", **plain.ERNIE)
    export(start, tmp_path / "release", "export.dtype=bf16")
    found = load_file(tmp_path / "release/model.safetensors")
    assert found["model.layers.1.mlp.gate.weight"].dtype == torch.float32
    assert found["model.norm.weight"].dtype == torch.bfloat16
    assert json.loads((tmp_path / "release/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(("value", "message"), [(1e5, "100,000 in 1 tensor"), (torch.nan, "NaN")])
def test_what_fp16_cannot_hold_is_refused(value, message, base, tmp_path):
    model = plain.load(base)
    model.model.norm.weight.data[0] = value
    model.save_pretrained(tmp_path / "large")
    said = export(tmp_path / "large", tmp_path / "release", "export.dtype=fp16", code=2).stderr
    assert message in said and "model.norm.weight" in said
    assert names(tmp_path) == ["large"]


def test_users_files_are_kept_and_an_earlier_model_goes_whole(base, adapter, tmp_path, monkeypatch):
    export(adapter, release := tmp_path / "release")
    (release / ".git").mkdir()
    mine = ["README.md", "model_v1.safetensors", "model.fp32.safetensors", "adapter_model.md"]
    for name in (*mine, ".git/HEAD", "model-00001-of-00002.safetensors"):
        (release / name).write_text("mine")
    before = names(release)
    assert "is not empty" in export(base, release, code=2).stderr

    def full_disk(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("seqtool.prepare.source_files.SourceFiles.write_companions", full_disk)
        assert "disk is full" in export(base, release, "output.overwrite=true", code=1).stderr
    assert names(release) == before and names(tmp_path) == ["release"]
    export(base, release, "output.overwrite=true")
    aside = "model-00001-of-00002.safetensors.old"
    assert names(release) == sorted([*names(base), ".git", *mine, "export.json", aside])
    assert (release / "README.md").read_text() == (release / ".git/HEAD").read_text() == "mine"


def contents(folder):
    return {file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("is_earlier_export", [True, False])
def test_a_users_file_under_any_name_of_an_export_is_kept(
    is_earlier_export, base, adapter, tmp_path
):
    export(base, tmp_path / "whole")
    export(adapter, tmp_path / "adapter")
    release = tmp_path / ("whole" if is_earlier_export else "theirs")
    release.mkdir(exist_ok=True)
    planted = set()
    for name in {*names(tmp_path / "whole"), *names(tmp_path / "adapter")}:
        if name != "export.json" or not is_earlier_export:
            (release / name).write_text(f"my {name}")
            planted.add(f"my {name}".encode())
    assert "is not empty" in export(base, release, code=2).stderr
    for model in (adapter, base, adapter, base):
        export(model, release, "output.overwrite=true")
        assert planted <= contents(release)
    torch.testing.assert_close(plain.load(release).state_dict(), plain.load(base).state_dict())
    assert not list(release.glob("*.2.old"))  # What export wrote itself is not set aside.


def test_a_file_is_no_folder_to_export_to(base, tmp_path):
    (tmp_path / "release").write_text("mine")
    export(base, tmp_path / "release", "output.overwrite=true", code=2)
    assert (tmp_path / "release").read_text() == "mine"


def test_a_repeat_notices_a_changed_template(base, tmp_path):
    source, release = shutil.copytree(base, tmp_path / "source"), tmp_path / "release"
    export(source, release)
    (release / "README.md").write_text("mine")
    assert "already holds" in export(source, release).stdout
    (source / "chat_template.jinja").write_text("{{ messages }}")
    assert "have changed since" in " ".join(export(source, release, code=2).stderr.split())


def test_a_repeat_mends_an_earlier_releases_export_that_lost_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "released/v2", tmp_path / "v2"))
    release = Path("finished/export")
    repeat = ["finished/kept-lora/checkpoints/step-000004", release, "export.merge=true"]
    record = json.loads((release / "export.json").read_text())
    # A run's label is a hash of its folder's path, and this is a copy.
    export(repeat[0], "now", repeat[2])
    record["provenance"] = json.loads(Path("now/export.json").read_text())["provenance"]
    record["provenance"]["checksum"] = None
    (release / "export.json").write_text(json.dumps(record, indent=2))
    assert "already holds" in export(*repeat).stdout

    rules = json.loads((release / "tokenizer.json").read_text())
    damaged = json.dumps(rules | {"normalizer": {"type": "Lowercase"}})
    damaged = damaged.ljust(record["files"]["tokenizer.json"])
    (release / "tokenizer.json").write_text(damaged)
    assert "It is written again" in " ".join(export(*repeat).stderr.split())
    assert json.loads((release / "tokenizer.json").read_text()) == rules
    assert (release / "tokenizer.json.old").read_text() == damaged


def test_an_earlier_export_without_a_place_in_training_is_the_same_export(base, tmp_path):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", plain.pairs(4))
    plain.train(base, pairs, tmp_path / "run", "train.steps=1")
    repeat = [tmp_path / "run/model", tmp_path / "release", "model.adapter=none"]
    export(*repeat)
    file = tmp_path / "release/export.json"
    record = json.loads(file.read_text())
    record["provenance"]["checksum"] = None
    model = record["provenance"]["model"]

    model["training"]["step"] += 1
    file.write_text(json.dumps(record))
    assert "is not empty" in " ".join(export(*repeat, code=2).stderr.split())
    model["training"] = None
    file.write_text(json.dumps(record))
    assert "already holds" in " ".join(export(*repeat).stdout.split())


def test_a_kill_between_the_renames_loses_no_file(base, tmp_path):
    (tmp_path / ".release.replaced").mkdir()
    (tmp_path / ".release.replaced/notes.txt").write_text("mine")
    export(base, tmp_path / "release", "output.overwrite=true")
    assert (tmp_path / "release/notes.txt").read_text() == "mine"
    assert names(tmp_path) == ["release"]


def test_its_inputs_and_the_working_folder_are_never_replaced(base, adapter, tmp_path, monkeypatch):
    before = names(base), names(adapter)
    for folder in (adapter, base):
        assert "which it needs" in export(adapter, folder, "output.overwrite=true", code=2).stderr
    assert (names(base), names(adapter)) == before
    monkeypatch.chdir(tmp_path)
    assert "Name one inside it" in export(base, "./", "output.overwrite=true", code=2).stderr


def test_a_training_runs_own_folders_are_refused(base, tmp_path):
    pairs, run = write_jsonl(tmp_path / "pairs.jsonl", plain.pairs(4)), tmp_path / "run"
    plain.train(base, pairs, run, "train.steps=1")
    copied = shutil.copytree(run / "checkpoints/step-000001", tmp_path / "copied")
    (trainers := tmp_path / "checkpoint-5").mkdir()
    (trainers / "trainer_state.json").write_text("{}")
    inside = ["model", "model/bf16", "checkpoints/step-000001", "checkpoints/step-000002"]
    before = sorted(tmp_path.rglob("*"))
    for target in (*(run / each for each in inside), copied, copied / "hf", trainers):
        refusal = export(base, target, "output.overwrite=true", code=2).stderr
        assert "belongs to a training run" in " ".join(refusal.split())
    assert sorted(tmp_path.rglob("*")) == before
    export(run / "model", run / "release")


def test_help_and_unused_settings(base, tmp_path):
    shown = seqtool("export", "--help").stdout
    assert "export.merge" in shown and "max_length" not in shown
    said = export(base, tmp_path, "precision=bf16", "seed=1", "export.merge=true").stderr
    for warning in ("export does not use precision", "seed has no effect", "merge has no effect"):
        assert warning in said


def test_a_repeated_sweep_keeps_its_finished_exports(base, adapter, tmp_path):
    export(f"{base},{adapter}", tmp_path, "-m")
    weights = tmp_path / "0/model.safetensors"
    written = weights.stat().st_mtime_ns
    assert export(f"{base},{adapter}", tmp_path, "-m").stdout.count("already holds") == 2
    assert weights.stat().st_mtime_ns == written
    assert "is not empty" in export(base, tmp_path / "0", "export.dtype=bf16", code=2).stderr
    assert "is not empty" in export(base, tmp_path / "1", code=2).stderr
    weights.write_bytes(b"")
    assert "is not empty" in export(base, tmp_path / "0", code=2).stderr
