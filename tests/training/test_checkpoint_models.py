"""A checkpoint is a model: it scores as model/ and its export do, or it is refused."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import seqtool as api
from seqtool.data.tokenize.vocabulary import load_vocabulary
from tests import models
from tests.cli import seqtool, write_jsonl
from tests.scale.launch import succeeds
from tests.training import plain
from tests.training.plain import train
from tests.vision_models import save_tiny_qwen2_vl

RELEASE = Path(__file__).parents[1] / "released" / "v1"
RUN = ["train.steps=4", "train.batch_size=3", "train.lr=0.01", "train.save_every=2"]
LAST = Path("checkpoints", "step-000004")
KINDS = {
    "full": [],
    "frozen": ["train.freeze=[layers.0,embed_tokens]"],
    "lora": ["train.lora.rank=2"],
    "frozen lora": ["train.lora.rank=2", "train.freeze=[lora_A]"],
    "lora on a tied head": ["train.lora.rank=2", "train.lora.modules=[lm_head,v_proj]"],
}


def loss(model, **options):
    scorer = api.Scorer.from_pretrained(model, device="cpu", **options)
    return scorer.perplexity(plain.pairs(), append_eos=True)["loss"]


@torch.no_grad()
def plain_loss(model):
    return plain.sft_loss(model, None, plain.pairs()).item()


def exported(model, folder, *more):
    outcome = seqtool("export", f"model={model}", f"output.dir={folder}", *more)
    assert outcome.code == 0, outcome.stderr
    return folder


def evaluated(folder):
    return json.loads((folder / "results.json").read_text())


def assert_one_model(run, start, tmp_path):
    expected = loss(run / "model")
    merged = plain.load(exported(run / LAST, tmp_path / "release", "export.merge=true"))
    assert loss(run / LAST) == pytest.approx(expected, abs=1e-5)
    assert plain_loss(merged) == pytest.approx(expected, abs=1e-5)
    assert abs(plain_loss(plain.load(start)) - expected) > 1e-3
    return expected


@pytest.fixture(scope="module")
def full(llama, pairs, tmp_path_factory):
    train(llama, pairs, folder := tmp_path_factory.mktemp("full"), *RUN)
    return folder


@pytest.fixture
def lora(llama, pairs, tmp_path, monkeypatch):
    """A LoRA run on a base of its own, both named from a working folder that is then left."""
    monkeypatch.chdir(shutil.copytree(llama, tmp_path / "project" / "base").parent)
    train("./base", pairs, Path("run"), *RUN, *KINDS["lora"])
    monkeypatch.chdir(tmp_path)
    return tmp_path / "project" / "run"


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_the_model_and_the_export_agree(kind, llama, pairs, tmp_path):
    train(llama, pairs, tmp_path / "run", *RUN, *KINDS[kind])
    assert_one_model(tmp_path / "run", llama, tmp_path)


@pytest.mark.parametrize("kind", ["frozen", "frozen lora"])
def test_they_agree_when_written_and_when_read_under_fsdp(kind, llama, pairs, tmp_path):
    run, fsdp = tmp_path / "run", "parallel=fsdp"
    succeeds(2, *plain.arguments(llama, pairs, run, *RUN, *KINDS[kind], fsdp))
    expected = assert_one_model(run, llama, tmp_path)
    more = [f"+data={pairs}", "data.append_eos=true", f"output.dir={tmp_path / 'eval'}", fsdp]
    succeeds(3, "eval-ppl", f"model={run / LAST}", *more)
    assert evaluated(tmp_path / "eval")["overall"]["loss"] == pytest.approx(expected, abs=1e-5)


def test_experts_are_exported_in_the_layout_of_their_files(pairs, tmp_path):
    start = plain.save_model(tmp_path / "start", "mixtral", num_local_experts=4)
    train(start, pairs, tmp_path / "run", *RUN)
    assert_one_model(tmp_path / "run", start, tmp_path)
    files = [load_file(tmp_path / each / "model.safetensors") for each in ("start", "release")]
    assert files[0].keys() == files[1].keys()


def test_a_vision_model_keeps_its_processor_and_its_files_layout(tmp_path):
    from transformers import AutoModelForImageTextToText

    start, run = save_tiny_qwen2_vl(tmp_path / "start"), tmp_path / "run"
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "A short text."}])
    train(start, data, run, *RUN, "train.freeze=[visual]")
    shutil.rmtree(start)
    release = exported(run / LAST, tmp_path / "release")
    states = [AutoModelForImageTextToText.from_pretrained(f) for f in (run / "model", release)]
    torch.testing.assert_close(*(each.state_dict() for each in states), atol=0, rtol=0)
    assert load_vocabulary(models.source(release)).processor is not None


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own_llama"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_goes_along_and_runs_only_when_trusted(llama, pairs, tmp_path):
    start, run = shutil.copytree(llama, tmp_path / "start"), tmp_path / "run"
    (start / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((start / "config.json").read_text())
    config |= {"model_type": "own_llama", "auto_map": classes}
    (start / "config.json").write_text(json.dumps(config))
    trust, env = "model.trust_remote_code=true", {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    succeeds(1, *plain.arguments(start, pairs, run, *RUN, trust), env=env)
    shutil.rmtree(start)
    export = ["export", f"model={run / LAST}", f"output.dir={tmp_path / 'release'}"]
    assert "runs code of its own" in seqtool(*export).stderr
    succeeds(1, *export, trust, env=env)
    assert (tmp_path / "release/own.py").read_text() == OWN_CODE
    weights = [load_file(f / "model.safetensors") for f in (run / "model", tmp_path / "release")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_sweep_exports_each(full, tmp_path):
    outcome = seqtool("export", "-m", f"model={full}/checkpoints/*", f"output.dir={tmp_path}")
    assert outcome.code == 0, outcome.stderr
    records = [json.loads((tmp_path / job / "export.json").read_text()) for job in "01"]
    assert [each["provenance"]["model"]["training"]["step"] for each in records] == [2, 4]


def test_every_command_takes_one(full, pairs, tmp_path):
    early, last = full / "checkpoints/step-000002", full / LAST
    plain.command("collate_check", last, pairs, tmp_path / "check")
    plain.command("score_logprobs", last, pairs, tmp_path / "scores", f"reference={early}")
    provenance = json.loads((tmp_path / "scores/run.json").read_text())["provenance"]
    assert provenance["model"]["revision"] != provenance["reference"]["revision"]
    refused = plain.command("score_logprobs", early, pairs, tmp_path / "scores", code=2)
    assert "model: was" in refused.stderr
    train(last, pairs, tmp_path / "further", *plain.FOUR_STEPS)
    plain.assert_equals_plain(tmp_path / "further", full / "model", "sft")
    assert "would replace" in train(last, pairs, full, "output.overwrite=true", code=2).stderr


def test_an_adapter_is_trained_on_a_checkpoint_and_further_from_its_own(full, pairs, tmp_path):
    train(full / LAST, pairs, tmp_path / "run", *RUN, *KINDS["lora"])
    assert_one_model(tmp_path / "run", full / "model", tmp_path)
    unmerged = seqtool("export", f"model={tmp_path / 'run' / LAST}", f"output.dir={tmp_path}/a")
    assert unmerged.code == 2 and "export.merge=true" in unmerged.stderr
    for name, start in [("from-checkpoint", LAST), ("from-model", "model")]:
        train(tmp_path / "run" / start, pairs, tmp_path / name, *RUN)
    plain.assert_same_run(tmp_path / "from-checkpoint", tmp_path / "from-model")


@pytest.mark.parametrize("kind", ["frozen", "lora"])
def test_a_copy_has_the_runs_template_and_stop_tokens(kind, llama, tmp_path):
    template = "{% for m in messages %}w3 {{ m.content }} <s> {% endfor %}"
    turns = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6 w7"}]
    data, start = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}]), tmp_path / "start"
    (tmp_path / "own.jinja").write_text(template)
    more = [*RUN, *KINDS[kind], f"model.chat_template={tmp_path / 'own.jinja'}"]
    train(shutil.copytree(llama, start), data, tmp_path / "run", *more)
    expected, copy = loss(tmp_path / "run/model"), tmp_path / "deep/er/copy"
    shutil.copytree(tmp_path / "run" / LAST, copy)
    for gone in ["run", "start"] if kind == "frozen" else ["run"]:
        shutil.rmtree(tmp_path / gone)
    (tmp_path / "own.jinja").unlink()
    assert loss(copy) == pytest.approx(expected, abs=1e-5)
    release = exported(copy, tmp_path / "release", "export.merge=true")
    assert (release / "chat_template.jinja").read_text() == template
    for file in ("config.json", "generation_config.json"):
        assert json.loads((release / file).read_text())["eos_token_id"] == [2, 1]


def test_an_adapters_base_may_move_but_not_change(lora, llama, tmp_path):
    expected = loss(lora / "model")
    moved = lora.parent.rename(tmp_path / "moved")
    checkpoint = moved / "run" / LAST
    assert loss(checkpoint) == pytest.approx(expected, abs=1e-5)
    base = (moved / "base").rename(tmp_path / "elsewhere")
    with pytest.raises(api.ConfigError, match=r"There is no folder .*project/base"):
        loss(checkpoint)
    assert loss(base, adapter=checkpoint) == pytest.approx(expected, abs=1e-5)
    change_weights(base.rename(moved / "base"))
    for model, adapter in [(checkpoint, None), (moved / "base", checkpoint)]:
        with pytest.raises(api.ConfigError, match="is not the model that"):
            loss(model, adapter=adapter)


def change_weights(folder):
    weights = {k: 1.01 * w for k, w in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_a_whole_model_is_no_adapter_and_a_folder_of_checkpoints_no_model(full, llama):
    with pytest.raises(api.ConfigError, match="no adapter"):
        loss(llama, adapter=full / LAST)
    with pytest.raises(api.ConfigError, match=r"Did you mean .*step-000004"):
        loss(full / "checkpoints")


def flip_a_bit(file, at=None):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "file", ["__0_0.distcp", ".metadata", "progress.json", "config/tokenizer.json"]
)
def test_damage_is_named(file, full, tmp_path):
    copy = shutil.copytree(full / LAST, tmp_path / "copy")
    flip_a_bit(copy / file)
    with pytest.raises(api.DataError, match=file):
        loss(copy)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "v1")


def old_loss(model, **options):
    records = map(json.loads, (RELEASE / "pairs.jsonl").read_text().splitlines())
    return api.Scorer.from_pretrained(model, device="cpu", **options).perplexity(records)["loss"]


@pytest.mark.parametrize("run", ["dpo", "sft-fsdp", "lora"])
def test_those_of_the_first_release_are_models(run, released, tmp_path):
    """The reference puts the weights in by hand, as torch itself reads them."""
    from peft import LoraConfig, get_peft_model
    from torch.distributed.checkpoint import load

    checkpoint = released / "stopped" / run / "checkpoints/step-000003"
    model = plain.load(released / "model")
    if run == "lora":
        model = get_peft_model(model, LoraConfig(r=2, lora_alpha=4, target_modules=["v_proj"]))
    trained = {name: w.detach() for name, w in model.named_parameters() if w.requires_grad}
    load({"weights": trained}, checkpoint_id=checkpoint, no_dist=True)
    (model.merge_and_unload() if run == "lora" else model).save_pretrained(tmp_path / "by-hand")
    for file in [*(released / "model").glob("tokenizer*"), released / "model/chat_template.jinja"]:
        shutil.copy(file, tmp_path / "by-hand")
    expected = old_loss(tmp_path / "by-hand")
    assert abs(old_loss(released / "model") - expected) > 1e-4
    assert old_loss(checkpoint) == pytest.approx(expected, abs=1e-5)
    release = exported(checkpoint, tmp_path / "release", "export.merge=true")
    assert old_loss(release) == pytest.approx(expected, abs=1e-5)
    if run != "dpo":
        more = [f"+data={RELEASE / 'pairs.jsonl'}", f"output.dir={tmp_path}/eval", "parallel=fsdp"]
        succeeds(2, "eval-ppl", f"model={checkpoint}", *more)
        assert evaluated(tmp_path / "eval")["overall"]["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("run", ["dpo", "lora"])
def test_an_old_one_is_refused_once_what_it_needs_has_changed(run, released, tmp_path):
    checkpoint, base = released / "stopped" / run / "checkpoints/step-000003", released / "model"
    with pytest.raises(api.ConfigError, match=r"there is no .*train\.json"):
        old_loss(shutil.copytree(checkpoint, tmp_path / "a/b/copy"))
    (base / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(api.ConfigError, match="The chat template that"):
        old_loss(checkpoint)
    shutil.copy(RELEASE / "model/chat_template.jinja", base)
    change_weights(base)
    with pytest.raises(api.ConfigError, match="is not the model that"):
        old_loss(checkpoint)
    shutil.rmtree(base)
    with pytest.raises(api.ConfigError, match="There is no folder model"):
        old_loss(checkpoint)


def test_an_old_adapters_base_may_be_named_where_it_has_moved(released):
    checkpoint = released / "stopped/lora/checkpoints/step-000003"
    expected = old_loss(checkpoint)
    moved = (released / "model").rename(released / "moved")
    assert old_loss(moved, adapter=checkpoint) == expected


def test_damage_to_an_old_ones_weights_is_noticed_without_checksums(released):
    checkpoint = released / "stopped/dpo/checkpoints/step-000003"
    before = models.fingerprint(checkpoint)
    weight = api.Scorer.from_pretrained(checkpoint).model.get_input_embeddings().weight
    file = checkpoint / "__0_0.distcp"
    flip_a_bit(file, file.read_bytes().index(weight[5].detach().numpy().tobytes()))
    assert models.fingerprint(checkpoint) != before
    with pytest.raises(api.DataError, match="does not match its checksum"):
        old_loss(checkpoint)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["index", "entry"])
def test_nothing_in_a_checkpoint_is_run(place, released, tmp_path, monkeypatch):
    from torch.distributed.checkpoint import save

    checkpoint, mark = released / "stopped/dpo/checkpoints/step-000003", tmp_path / "ran"
    if place == "index":
        (checkpoint / ".metadata").write_bytes(pickle.dumps(MakesAFolder(mark)))
    else:
        weights = {name: MakesAFolder(mark) for name in plain.load(released / "model").state_dict()}
        save({"weights": weights}, checkpoint_id=checkpoint, no_dist=True)
    with pytest.raises(api.DataError, match=r"never run|is no tensor"):
        old_loss(checkpoint)
    monkeypatch.chdir(released)
    command = json.loads(Path("runs.json").read_text())["finished"]["dpo"].split()
    resumed = seqtool(*command, "output.dir=stopped/dpo")
    assert resumed.code == 2 and "step-000003 is damaged" in resumed.stderr
    assert not mark.exists()
