"""A run or an export outlives the checkpoint or `model/` of another run that it is based on."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import seqtool as api
from tests.cli import seqtool
from tests.training import plain
from tests.training.plain import train

FIRST = ["train.batch_size=3", "train.lr=0.01", "train.save_every=1", "train.keep_checkpoints=1"]
LORA = ["train.batch_size=3", "train.lr=0.01", "train.lora.rank=2", "train.schedule=constant"]
PLACES = ["model", "checkpoints/step-000001"]


def loss(model, **options):
    scorer = api.Scorer.from_pretrained(model, device="cpu", **options)
    return scorer.perplexity(plain.pairs(), append_eos=True)["loss"]


@pytest.fixture
def first(llama, pairs, tmp_path):
    """Trains the first run up to a step. Each call prunes its checkpoint and rewrites `model/`."""

    def to_step(step):
        train(llama, pairs, tmp_path / "first", *FIRST, f"train.steps={step}")
        return tmp_path / "first"

    return to_step


@pytest.mark.parametrize("place", PLACES)
def test_an_adapter_keeps_its_loss_and_goes_on_while_its_bases_run_does(
    place, first, pairs, tmp_path
):
    base, run = first(1) / place, tmp_path / "lora"
    train(base, pairs, tmp_path / "unbroken", *LORA, "train.steps=3")
    train(base, pairs, run, *LORA, "train.steps=2")
    kept = run / "starting-models/base"
    weights = [*kept.glob("*.safetensors"), *kept.glob("*.distcp")]
    assert weights and all(file.samefile(base / file.name) for file in weights)
    assert not (kept / "optimizer").exists()
    before, of_base = loss(run / "model"), loss(base)

    assert abs(loss(first(3) / "model") - of_base) > 0.01
    assert not (tmp_path / "first/checkpoints/step-000001").exists()
    assert loss(run / "model") == before
    assert loss(run / "checkpoints/step-000002") == before
    said = train(base, pairs, run, *LORA, "train.steps=3").stderr
    assert "so the run uses its copy" in " ".join(said.split())
    plain.assert_same_run(run, tmp_path / "unbroken")

    after = loss(run / "model")
    shutil.rmtree(tmp_path / "first")
    assert loss(run.rename(tmp_path / "moved") / "model") == after


def test_a_reference_and_the_start_of_a_whole_model_are_kept_too(first, pairs, tmp_path):
    base = first(1) / PLACES[1]
    dpo = ["objective=dpo", f"reference={tmp_path / 'first/model'}", *plain.SGD]
    train(base, pairs, tmp_path / "unbroken", *dpo, "train.steps=2")
    train(base, pairs, tmp_path / "run", *dpo, "train.steps=1")
    first(2)
    train(base, pairs, tmp_path / "run", *dpo, "train.steps=2")
    plain.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_an_exported_adapter_outlives_both_runs(first, pairs, tmp_path):
    run, release = tmp_path / "lora", tmp_path / "release"
    train(first(1) / "model", pairs, run, *LORA, "train.steps=2")
    before = loss(run / "model")
    for more in ([], ["output.overwrite=true"]):
        outcome = seqtool("export", f"model={run / 'model'}", f"output.dir={release}", *more)
        assert outcome.code == 0, outcome.stderr
    assert not list(release.glob("*.old"))
    shutil.rmtree(run)
    shutil.rmtree(tmp_path / "first")
    assert loss(release) == before
    with torch.no_grad():
        model = AutoPeftModelForCausalLM.from_pretrained(release)
        assert plain.sft_loss(model, None, plain.pairs()).item() == pytest.approx(before, abs=1e-5)


def test_the_model_folder_refuses_a_base_that_has_changed(llama, pairs, tmp_path):
    base, run = shutil.copytree(llama, tmp_path / "base"), tmp_path / "lora"
    train(base, pairs, run, *LORA, "train.steps=1")
    assert not (run / "starting-models").exists()  # seqtool never deletes a user's own model.
    before = loss(run / "model")
    plain.save_model(base, seed=1, tie_word_embeddings=True)
    with pytest.raises(api.ConfigError, match="is not the model that"):
        loss(run / "model")
    with pytest.raises(api.ConfigError, match="is not the model that"):
        loss(base, adapter=run / "model")
    assert loss(llama, adapter=run / "model") == before


def test_a_base_that_is_replaced_while_the_run_starts_stops_it(first, pairs, tmp_path, monkeypatch):
    from seqtool.training import start

    later = shutil.copytree(first(2) / "model", tmp_path / "later")
    base, load = first(3) / "model", start.load_trainable

    def load_while_the_other_run_saves(*arguments, **options):
        engine = load(*arguments, **options)
        shutil.rmtree(base)
        later.rename(base)
        return engine

    monkeypatch.setattr(start, "load_trainable", load_while_the_other_run_saves)
    said = train(base, pairs, tmp_path / "lora", *LORA, "train.steps=1", code=1).stderr
    assert "changed while this run was starting" in " ".join(said.split())


def test_a_users_files_among_the_starting_models_are_kept(first, llama, pairs, tmp_path):
    base, run = first(1) / "model", tmp_path / "lora"
    (run / "starting-models").mkdir(parents=True)
    (run / "starting-models/notes.txt").write_text("mine")
    assert "is in the way" in train(base, pairs, run, *LORA, "train.steps=1", code=2).stderr
    shutil.rmtree(run)
    train(base, pairs, run, *LORA, "train.steps=1")
    (run / "starting-models/notes.txt").write_text("mine")
    train(llama, pairs, run, *LORA, "train.steps=1", "output.overwrite=true")
    assert (run / "starting-models.old/notes.txt").read_text() == "mine"


def test_a_users_files_in_the_model_folder_survive_an_extension(first):
    model = first(1) / "model"
    names = [*(file.name for file in model.iterdir()), "README.md", "notes.txt"]
    names.remove("model.safetensors")
    names.remove("seqtool.json")
    for name in names:
        (model / name).write_text(f"my {name}")
    first(2)
    first(3)
    texts = {file.read_bytes() for file in model.iterdir()}
    assert {f"my {name}".encode() for name in names} <= texts
    assert not list(model.glob("*.safetensors.old")) and not list(model.glob("*.2.old"))
    assert loss(model) == pytest.approx(loss(model.parent / "checkpoints/step-000003"), abs=1e-5)
