"""`precision=auto` and `device=auto` follow what is measured on the model, in every entry point."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from seqtool import RunError, Scorer
from seqtool.engine import engine, precision, trial
from seqtool.engine.backbone import Backbone
from seqtool.lm_eval import SeqtoolLM
from tests import field, models
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.scale.launch import succeeds
from tests.training.conftest import sigterm_in_step  # noqa: F401

DOCS = f"+data={field.DOCS}"
QUIZ = [f"+data={field.INPUTS / 'quiz.jsonl'}", "task.prompt=q", "task.choices=c", "task.answer=a"]
RECORDS = {
    "eval-ppl": "results.json",
    "eval-tasks": "results.json",
    "score-logprobs": "run.json",
    "train": "train.json",
}
FELL_BACK = "so it runs in fp32."


def offer_bf16():
    precision.offers_bf16 = lambda device: True


@pytest.fixture
def gpu(monkeypatch):
    """`auto` chooses as for a GPU that has bf16."""
    monkeypatch.setattr(precision, "offers_bf16", lambda device: True)


@pytest.fixture(scope="module")
def sound():
    return field.models() / "base"


@pytest.fixture(scope="module")
def noisy(sound, tmp_path_factory):
    """Like Pythia's, its attention logits are so large that bf16 cannot tell them apart."""
    folder = shutil.copytree(sound, tmp_path_factory.mktemp("models") / "noisy")
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "lm_head.weight")):
            weight *= 16
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def pairs(tmp_path):
    sides = {"chosen": " heat", "rejected": " cold"}
    rows = [{"prompt": line["text"][:30], **sides} for line in read_jsonl(field.DOCS)]
    return write_jsonl(tmp_path / "pairs.jsonl", rows)


@pytest.fixture
def loads(monkeypatch):
    """The dtypes in which weights were loaded for scoring."""
    dtypes, load_model = [], engine.load_model

    def noting(source, dtype, *arguments, **options):
        dtypes.append(dtype)
        return load_model(source, dtype, *arguments, **options)

    monkeypatch.setattr(engine, "load_model", noting)
    return dtypes


def run(command, model, folder, *settings):
    """The command's record, and all that it printed."""
    outcome = seqtool(command, f"model={model}", f"output.dir={folder}", *settings)
    assert outcome.code == 0, outcome.stderr
    return json.loads((folder / RECORDS[command]).read_text()), outcome.stdout + outcome.stderr


def as_earlier_settings(settings):
    """Earlier releases stored no noise, and only the first part of a tokenizer's fingerprint."""
    settings.pop("noise", None)
    settings["model.tokenizer"] = settings["model.tokenizer"].partition("-")[0]
    return settings


def store_as_unmeasured(file):
    """Make the record of a run in bf16 what earlier releases wrote under `auto` on a GPU."""
    record = json.loads(file.read_text())
    for key in ("noise", "tf32", "cards"):
        del record["provenance"][key]
    record["config"]["precision"]["name"] = "auto"
    record["provenance"]["checksum"] = None
    as_earlier_settings(record["provenance"]["settings"])
    file.write_text(json.dumps(record, indent=2))


def test_pythia_gets_fp32s_perplexity(gpu, tmp_path):
    record, printed = run("eval-ppl", models.PYTHIA, tmp_path, DOCS)
    wide = Scorer.from_pretrained(models.PYTHIA, precision="fp32")
    expected = wide.perplexity(read_jsonl(field.DOCS))["perplexity"]
    assert record["overall"]["perplexity"] == pytest.approx(expected, rel=1e-3)
    assert record["provenance"]["noise"]["model"]["bf16"] > 1.5
    assert printed.count(FELL_BACK) == 1


@pytest.mark.parametrize("name", [models.GPT2, models.SMOL])
def test_sound_real_models_keep_bf16(gpu, name):
    assert Scorer.from_pretrained(name).model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("command", "settings", "numbers"),
    [
        ("eval-ppl", [DOCS], "documents.jsonl"),
        ("eval-tasks", QUIZ, "items.jsonl"),
        ("score-logprobs", [DOCS], "scores.jsonl"),
        ("train", [DOCS, "train.steps=1"], "model/model.safetensors"),
        ("train", [DOCS, "train.steps=1", "train.lora.rank=2"], "model/adapter_model.safetensors"),
    ],
)
def test_every_command_falls_back_to_fp32(gpu, noisy, tmp_path, command, settings, numbers):
    auto, wide = tmp_path / "auto", tmp_path / "wide"
    record, printed = run(command, noisy, auto, *settings)
    run(command, noisy, wide, *settings, "precision=fp32")
    assert (auto / numbers).read_bytes() == (wide / numbers).read_bytes()
    provenance = record["provenance"]
    assert provenance["precision"] == provenance["settings"]["precision"] == "fp32"
    assert provenance["noise"]["model"].keys() == {"bf16", "fp32"}
    assert printed.count(FELL_BACK) == 1
    for page in auto.glob("report.html"):
        assert "bf16" not in page.read_text()


def test_a_sound_model_loads_once_and_a_rerun_loads_nothing(gpu, sound, noisy, tmp_path, loads):
    record, printed = run("eval-ppl", sound, tmp_path / "sound", DOCS)
    assert record["provenance"]["precision"] == "bf16" and "rounding" not in printed
    assert loads == [torch.bfloat16]
    run("eval-ppl", noisy, tmp_path / "noisy", DOCS)
    loads.clear()
    for model, name in ((sound, "sound"), (noisy, "noisy")):
        assert "had finished" in run("eval-ppl", model, tmp_path / name, DOCS)[1]
    assert loads == []


def test_a_reference_follows_the_model_and_is_measured_too(gpu, sound, noisy, tmp_path):
    cases = [
        (noisy, [f"reference={sound}"], ("fp32", "fp32")),
        (noisy, [f"reference={sound}", "reference.precision=auto"], ("fp32", "bf16")),
        (sound, [f"reference={noisy}"], ("bf16", "fp32")),
    ]
    for number, (model, settings, expected) in enumerate(cases):
        provenance = run("eval-ppl", model, tmp_path / str(number), DOCS, *settings)[0][
            "provenance"
        ]
        assert (provenance["precision"], provenance["reference"]["precision"]) == expected
        assert "had finished" in run("eval-ppl", model, tmp_path / str(number), DOCS, *settings)[1]


def test_bf16_by_name_runs_with_a_warning_and_a_tolerance_that_means_something(noisy, tmp_path):
    record, printed = run("eval-ppl", noisy, tmp_path, DOCS, "precision=bf16")
    noise = record["provenance"]["noise"]["model"]["bf16"]
    assert record["provenance"]["precision"] == "bf16"
    assert f"by {noise:.2g} nats, so its scores are likely wrong. Use precision=fp32." in printed
    assert Scorer.from_pretrained(noisy, precision="bf16")._engine.tolerance <= noise


def test_the_python_api_and_the_lm_eval_back_end(gpu, sound, noisy, caplog):
    assert Scorer.from_pretrained(sound).model.dtype == torch.bfloat16
    assert caplog.messages == []
    back_end = SeqtoolLM(str(noisy), dtype="auto")
    assert back_end.get_model_info() == {"model_dtype": "torch.float32"}
    assert caplog.text.count(FELL_BACK) == 1
    assert SeqtoolLM(str(noisy), dtype="bfloat16").scorer.model.dtype == torch.bfloat16
    assert caplog.text.count("likely wrong. Use precision=fp32") == 1


def test_it_stops_where_fp32_does_not_fit(gpu, noisy, monkeypatch):
    from transformers import LlamaForCausalLM

    load = LlamaForCausalLM.from_pretrained

    def on_a_small_card(*arguments, dtype, **options):
        if dtype == torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return load(*arguments, dtype=dtype, **options)

    monkeypatch.setattr(LlamaForCausalLM, "from_pretrained", on_a_small_card)
    with pytest.raises(RunError, match=r"not fit .* fp32.*parallel=fsdp.*cpu.*precision=bf16"):
        Scorer.from_pretrained(noisy)


@pytest.mark.parametrize(
    ("command", "settings"), [("eval-ppl", []), ("train", ["train.steps=1", "train.batch_size=2"])]
)
def test_ranks_fall_back_together_under_fsdp(noisy, tmp_path, command, settings):
    arguments = [command, f"model={noisy}", DOCS, f"output.dir={tmp_path}", "parallel=fsdp"]
    outcome = succeeds(2, *arguments, *settings, faults={0: offer_bf16, 1: offer_bf16})
    provenance = json.loads((tmp_path / RECORDS[command]).read_text())["provenance"]
    assert (provenance["precision"], provenance["ranks"]) == ("fp32", 2)
    assert (outcome.stdout + outcome.stderr).count(FELL_BACK) == 1


def interrupt_scoring(monkeypatch, model, folder, *settings):
    """Leave a journal with all the scores, and no record."""

    def fail(*arguments):
        raise RunError("The disk is gone.")

    with monkeypatch.context() as patch:
        patch.setattr("seqtool.prepare.scoring.describe_run", fail)
        assert seqtool("eval-ppl", f"model={model}", DOCS, f"output.dir={folder}", *settings).code
    return folder / "progress-eval.sqlite"


def test_a_resume_keeps_the_choice_in_its_journal(gpu, sound, noisy, tmp_path, loads, monkeypatch):
    for model in (sound, noisy):
        interrupt_scoring(monkeypatch, model, tmp_path / model.name)
    loads.clear()
    # On the next card the noise would come out on the other side of the limit.
    measure = engine.SelfCheck._measure_plain

    def noisier(check):
        measure(check)
        check.noise = 1.0

    monkeypatch.setattr(engine.SelfCheck, "_measure_plain", noisier)
    for model, expected in ((sound, "bf16"), (noisy, "fp32")):
        record, _ = run("eval-ppl", model, tmp_path / model.name, DOCS)
        assert record["provenance"]["precision"] == expected
    assert loads == [torch.bfloat16, torch.float32]


def test_an_unmeasured_result_stands_only_if_the_model_is_sound(gpu, sound, noisy, tmp_path):
    for model in (sound, noisy):
        run("eval-ppl", model, tmp_path / model.name, DOCS, "precision=bf16")
        store_as_unmeasured(tmp_path / model.name / "results.json")
    assert "had finished" in run("eval-ppl", sound, tmp_path / sound.name, DOCS)[1]
    again, _ = run("eval-ppl", noisy, tmp_path / noisy.name, DOCS)
    wide, _ = run("eval-ppl", noisy, tmp_path / "wide", DOCS, "precision=fp32")
    assert again["overall"]["loss"] == wide["overall"]["loss"]


def test_an_unmeasured_journal_gives_no_noisy_score(gpu, noisy, tmp_path, monkeypatch):
    journal = interrupt_scoring(monkeypatch, noisy, tmp_path / "old", "precision=bf16")
    with closing(sqlite3.connect(journal)) as database, database:
        (settings,) = database.execute("SELECT settings FROM run").fetchone()
        earlier = json.dumps(as_earlier_settings(json.loads(settings)))
        database.execute("UPDATE run SET settings = ?", [earlier])
    again, _ = run("eval-ppl", noisy, tmp_path / "old", DOCS)
    wide, _ = run("eval-ppl", noisy, tmp_path / "wide", DOCS, "precision=fp32")
    assert again["overall"]["loss"] == wide["overall"]["loss"]


def test_a_result_in_bf16_by_name_is_not_replaced_by_auto(gpu, noisy, tmp_path):
    run("eval-ppl", noisy, tmp_path, DOCS, "precision=bf16")
    outcome = seqtool("eval-ppl", f"model={noisy}", DOCS, f"output.dir={tmp_path}")
    assert outcome.code == 2 and "precision: was bf16, is now fp32" in outcome.stderr


def test_a_run_that_began_on_the_cpu_stays_in_fp32(sound, tmp_path, monkeypatch):
    interrupt_scoring(monkeypatch, sound, tmp_path)
    monkeypatch.setattr(precision, "offers_bf16", lambda device: True)
    record, printed = run("eval-ppl", sound, tmp_path, DOCS)
    assert record["provenance"]["precision"] == "fp32" and "stays in fp32" in printed


def test_training_resumes_in_the_precision_that_it_fell_back_to(
    gpu,
    noisy,
    tmp_path,
    sigterm_in_step,  # noqa: F811
):
    settings = [DOCS, "train.steps=3", "train.batch_size=2"]
    resumed, wide = tmp_path / "resumed", tmp_path / "wide"
    sigterm_in_step(2)
    assert seqtool("train", f"model={noisy}", f"output.dir={resumed}", *settings).code
    assert "Resumed after step" in run("train", noisy, resumed, *settings)[1]
    run("train", noisy, wide, *settings, "precision=fp32")
    weights = "model/model.safetensors"
    assert (resumed / weights).read_bytes() == (wide / weights).read_bytes()


def test_unmeasured_training_goes_on_in_fp32(gpu, noisy, pairs, tmp_path, sigterm_in_step):  # noqa: F811
    settings = [f"+data={pairs}", "objective=dpo", "train.steps=3", "train.batch_size=2"]
    settings.append("train.lora.rank=2")
    old, wide = tmp_path / "old", tmp_path / "wide"
    sigterm_in_step(2)
    assert seqtool("train", f"model={noisy}", f"output.dir={old}", *settings, "precision=bf16").code
    store_as_unmeasured(old / "train.json")
    record, printed = run("train", noisy, old, *settings)
    assert record["provenance"]["precision"] == "fp32" and "Resumed after step" in printed
    run("train", noisy, wide, *settings, "precision=fp32")
    assert (old / "reference.npy").read_bytes() == (wide / "reference.npy").read_bytes()


def test_the_command_line_switches_tf32_off(sound, tmp_path):
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = True
    assert precision.uses_tf32()
    provenance = run("eval-ppl", sound, tmp_path, DOCS, "precision=fp32")[0]["provenance"]
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert (provenance["tf32"], provenance["cards"]) == (False, [])
    assert 0 < provenance["noise"]["model"]["fp32"] < 1e-4


@pytest.fixture
def mac(monkeypatch):
    """`cpu:0` stands in for Apple's GPU. Call this with what its forward does to the states."""
    stand_in, call = torch.device("cpu", 0), Backbone.call

    def set_up(fault):
        def faulty_call(backbone, **inputs):
            if backbone.device != stand_in:
                return call(backbone, **inputs)
            norm = backbone.model_info.inner.model.norm
            with norm.register_forward_hook(lambda module, given, states: fault(states)):
                return call(backbone, **inputs)

        monkeypatch.setattr(Backbone, "call", faulty_call)
        monkeypatch.setattr(trial, "needs_cpu_check", lambda device: device == stand_in)
        monkeypatch.setattr("seqtool.engine.devices._best_device", lambda ranks: ("cpu:0", None))

    return set_up


def lacks_an_operator(states):
    raise NotImplementedError("The operator 'aten::silu' is not implemented for the MPS device.")


@pytest.mark.parametrize(
    ("fault", "takes_over"),
    [
        (lambda states: states, False),
        (lambda states: states * 1.02, True),
        (lambda states: states * (1.02 if states.shape[1] > 128 else 1), True),
        (lambda states: states * torch.nan, True),
        (lacks_an_operator, True),
    ],
    ids=["sound", "wrong", "wrong on long rows", "NaN", "failing"],
)
def test_the_cpu_takes_over_from_a_mac_that_differs(mac, sound, tmp_path, fault, takes_over):
    expected, _ = run("eval-ppl", sound, tmp_path / "cpu", DOCS)
    mac(fault)
    record, printed = run("eval-ppl", sound, tmp_path / "mac", DOCS)
    assert record["overall"]["loss"] == expected["overall"]["loss"]
    assert record["provenance"]["fast_paths"] == expected["provenance"]["fast_paths"]
    assert ("device=auto runs this model on the CPU" in printed) == takes_over


def test_a_mac_that_differs_is_refused_when_it_is_named(mac, sound, tmp_path):
    mac(lambda states: states * 1.02)
    outcome = seqtool("eval-ppl", f"model={sound}", DOCS, f"output.dir={tmp_path}", "device=cpu:0")
    assert outcome.code == 2 and "nats from the CPU's. Use device=cpu." in outcome.stderr
