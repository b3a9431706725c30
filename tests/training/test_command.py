"""What `seqtool train` takes in, refuses and writes."""

import gc
import json
import math
import weakref
from importlib.resources import files

import numpy as np
import pytest
import torch

from seqtool.config import TrainConfig
from seqtool.training import model as training_model
from seqtool.training.orders import SetItems
from seqtool.training.schedule import Schedule
from tests import vision_models
from tests.cli import seqtool, write_jsonl
from tests.training import plain
from tests.training.plain import metrics, train

HELD_OUT = files("seqtool.conf") / "samples" / "sample-chat-heldout.jsonl"


def train_by_cli(*arguments):
    outcome = seqtool(*plain.arguments(*arguments))
    assert outcome.code == 0, outcome.stderr
    return outcome


def evaluated(model, data, folder, *more):
    plain.command("eval_ppl", model, data, folder, *more)
    return json.loads((folder / "results.json").read_text())["overall"]


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(
        "seqtool.training.model.load_model", lambda *_, **__: pytest.fail("weights were loaded")
    )


def items(count):
    return [SetItems("data", 0, np.ones(count, np.int64))]


def test_every_epoch_has_every_item_once_in_a_new_order():
    schedule = Schedule(TrainConfig(epochs=3, batch_size=4), items(10), seed=-1, lr=1.0)
    assert schedule.steps == 9
    epochs = [np.concatenate([schedule.items(at + n) for n in range(3)]) for at in (7, 1, 4)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert [schedule.epochs(step) for step in (1, 3, 5)] == [0.4, 1, 1.8]


def test_the_cosine_schedule():
    schedule = Schedule(
        TrainConfig(steps=5, warmup_steps=2, schedule="cosine"), items(1), 0, lr=3.0
    )
    assert [schedule.lr(step) for step in range(1, 6)] == pytest.approx([1, 2, 3, 2.25, 0.75])


@pytest.mark.parametrize(
    ("rows", "more", "examples"),
    [
        ([{"text": "w4 w5 w6"}, {"text": "w7"}], [], 2),
        ([{"text": " ".join(["w9"] * 20)}], ["protocol.window=8"], 3),
        ([{"prompt": "w4 w5", "completion": " w6 w7"}], [], 1),
        ([{"prompt": "w4 w5", "completions": [" w6", " w7 w8"]}], [], 2),
        ([{"input_ids": [0, 5, 0, 7, 8], "loss_mask": [0, 0, 1, 0, 1]}], [], 1),
    ],
)
def test_the_first_loss_is_eval_ppls(llama, tmp_path, rows, more, examples):
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    train(llama, data, tmp_path / "run", *more)
    expected = evaluated(llama, data, tmp_path / "eval", "data.append_eos=true", *more)
    (line,) = metrics(tmp_path / "run")
    assert (line["examples"], line["tokens"]) == (examples, expected["tokens"])
    assert line["loss"] == pytest.approx(expected["loss"], abs=1e-5)


def test_chats_with_validation_a_template_and_a_tracker(tiny_model, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from transformers import AutoTokenizer

    template, run = tmp_path / "template.jinja", tmp_path / "run"
    template.write_text((tiny_model / "chat_template.jinja").read_text().replace("helpful", "odd"))
    more = ["train.valid.held=seqtool:sample-chat-heldout.jsonl", "train.valid_every=2"]
    more += ["train.valid.few.path=seqtool:sample.jsonl", "train.valid.few.limit=2"]
    more += [f"model.chat_template={template}", "train.lr=0.01", "logger=tensorboard"]
    outcome = train_by_cli(
        tiny_model, "sample-chat", run, "data.limit=6", "train.batch_size=2", *more
    )

    lines = metrics(run)
    assert ["valid/held/loss" in line for line in lines] == [False, True, True]
    assert (lines[-1]["valid/held/documents"], lines[-1]["valid/few/documents"]) == (8, 2)
    after = evaluated(run / "model", HELD_OUT, tmp_path / "eval")["loss"]
    assert lines[-1]["valid/held/loss"] == pytest.approx(after, abs=1e-5)
    assert f"{after:.4f}" in outcome.stdout and "tokens/s" in outcome.stderr
    assert "odd" in AutoTokenizer.from_pretrained(run / "model").chat_template
    page = (run / "report.html").read_text()
    assert "<polyline" in page and "valid/held" in page
    tracked = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in tracked.Scalars("valid/held/loss")] == [0, 2, 3]
    events = tracked.Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3]
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in lines])


def test_image_chats_train_the_vision_tower_and_save_the_processor(tmp_path):
    from transformers import AutoModelForImageTextToText

    start, run = vision_models.save_tiny_qwen2_vl(tmp_path / "start"), tmp_path / "run"
    turns = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "Snow."}]
    rows = []
    for width in (56, 84, 112):
        vision_models.noise(width, 56).save(tmp_path / f"{width}.png")
        rows.append({"messages": turns, "images": [f"{width}.png"]})
    data = write_jsonl(tmp_path / "chats.jsonl", rows)
    train(start, data, run, "train.lr=0.01", f"train.valid.same={data}")
    (line,) = metrics(run)
    for model, key in ((start, "loss"), (run / "model", "valid/same/loss")):
        expected = evaluated(model, data, tmp_path / key.replace("/", "-"))["loss"]
        assert line[key] == pytest.approx(expected, abs=1e-5)
    before, after = (
        AutoModelForImageTextToText.from_pretrained(folder).model.visual.patch_embed.proj.weight
        for folder in (start, run / "model")
    )
    assert (before - after).abs().max() > 1e-3


def test_an_adapter_is_evaluated_and_trained_further(llama, pairs, tmp_path, monkeypatch):
    from safetensors.torch import load_file

    monkeypatch.chdir(llama.parent)
    lora = ["train.lora.rank=2", "train.lora.modules=[q_proj,v_proj]", "train.lr=0.05"]
    train(f"./{llama.name}", pairs, tmp_path / "one", *lora, "precision=bf16")
    adapter = tmp_path / "one" / "model"
    weights = load_file(adapter / "adapter_model.safetensors")
    assert len(weights) == 8 and {w.dtype for w in weights.values()} == {torch.float32}
    monkeypatch.chdir(tmp_path)
    loss = evaluated(adapter, pairs, tmp_path / "eval", "data.append_eos=true")["loss"]
    assert loss < plain.sft_loss(plain.load(llama), None, plain.pairs()).item() - 0.01
    train(adapter, pairs, tmp_path / "two")
    assert metrics(tmp_path / "two")[0]["loss"] == pytest.approx(loss, abs=1e-5)
    further = evaluated(tmp_path / "two" / "model", pairs, tmp_path / "2", "data.append_eos=true")
    assert further["loss"] < loss


def test_an_adapter_names_the_base_that_it_was_last_trained_on(llama, pairs, tmp_path):
    train(llama, pairs, tmp_path / "one", "train.lora.rank=2")
    other = plain.save_model(tmp_path / "other", seed=1)
    more = [f"model.adapter={tmp_path / 'one' / 'model'}", f"train.valid.all={pairs}"]
    train(other, pairs, tmp_path / "two", *more)
    loss = evaluated(tmp_path / "two" / "model", pairs, tmp_path / "eval")["loss"]
    assert loss == pytest.approx(metrics(tmp_path / "two")[0]["valid/all/loss"], abs=1e-5)


def test_a_sweep_frees_each_model_before_the_next_loads(llama, pairs, tmp_path, monkeypatch):
    weights, alive, load = [], [], training_model.load_model

    def watching(*arguments, **options):
        alive.append(sum(weight() is not None for weight in weights))
        model = load(*arguments, **options)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(training_model, "load_model", watching)
    gc.disable()  # Python collects by counts of objects, and knows nothing of a device's memory
    try:
        more = ["-m", "train.lr=0.1,0.2", "train.activation_checkpointing=true"]
        train_by_cli(llama, pairs, tmp_path, *more)
    finally:
        gc.enable()
    assert alive == [0, 0]
    assert [metrics(tmp_path / job)[0]["lr"] for job in "01"] == [0.1, 0.2]


GOOD = {"input_ids": [4, 5, 6]}


@pytest.mark.parametrize(
    ("row", "more", "message"),
    [
        ({"input_ids": "abc"}, [], "line 2: bad-record"),
        ({"input_ids": [4, 5], "loss_mask": [0, 0]}, [], "line 2: no-targets"),
        ({"input_ids": [4, 500]}, [], "line 2: id-out-of-range"),
        (GOOD, ["check.fatal=[duplicate]"], "line 2: duplicate"),
    ],
)
def test_error_rules_stop_the_run_or_are_skipped(llama, tmp_path, request, row, more, message):
    data = write_jsonl(tmp_path / "rows.jsonl", [GOOD, row, {"input_ids": [7, 8]}])
    skipping = train(llama, data, tmp_path / "skip", *more, "data.on_error=skip")
    assert "Left out 1 row of rows: 1." in skipping.stderr
    assert metrics(tmp_path / "skip")[0]["tokens"] == 3
    record = json.loads((tmp_path / "skip" / "train.json").read_text())
    assert record["datasets"]["rows"]["skipped_rows"] == [1]
    request.getfixturevalue("no_weights")
    assert message in train(llama, data, tmp_path / "stop", *more, code=2).stderr


def test_cut_rows_are_reported(llama, pairs, tmp_path):
    stderr = train(llama, pairs, tmp_path, "data.max_length=16").stderr
    assert "Warning: truncated in" in stderr
    assert "truncated in" in (tmp_path / "report.html").read_text()


def test_data_that_cannot_serve_is_refused_before_the_weights(llama, pairs, tmp_path, no_weights):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": "w4"}])
    bad = write_jsonl(tmp_path / "bad.jsonl", [GOOD, {"input_ids": "abc"}])
    masked = write_jsonl(tmp_path / "masked.jsonl", [{**GOOD, "loss_mask": [0, 0, 0]}])
    for data, more, message in [
        (text, ["objective=dpo"], "line 1: bad-record: objective=dpo takes pairs"),
        (text, ["objective=dpo", "data.on_error=skip"], "has no record to train on"),
        (pairs, [f"train.valid.x={bad}"], "bad.jsonl, line 2"),
        (pairs, [f"train.valid.x={masked}"], "has no token to score"),
        (pairs, ["train.valid.x=absent.jsonl"], "absent.jsonl"),
        (pairs, ["train.valid.x.paht=a"], "train.valid.x.paht is not a setting"),
        (pairs, [f"reference={llama}"], "objective=sft uses no reference"),
        (pairs, ["objective=dpo", "objective.reference_scores=absent"], "there is no absent"),
        (pairs, ["objective=dpo", "reference.revision=main"], "there is no reference"),
        (pairs, [f"train.valid.x={pairs}", "data.group_by=kind"], "no record has the column"),
        (pairs, ["train.lora.alpha=8"], "train.lora.rank"),
        (pairs, ["train.betas=[0.9]"], "train.betas"),
    ]:
        assert message in train(llama, data, tmp_path / "run", *more, code=2).stderr


def test_a_quantised_model_is_not_trained_in_full(llama, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.LlamaForCausalLM.is_quantized", True, raising=False)
    assert "is quantised" in train(llama, pairs, tmp_path, code=2).stderr


@pytest.mark.parametrize("modules", ["[q_prj]", "[v_proj,q_prj]"])
def test_a_mistyped_lora_module_is_refused(llama, pairs, tmp_path, modules):
    more = ["train.lora.rank=2", f"train.lora.modules={modules}"]
    stderr = train(llama, pairs, tmp_path, *more, code=2).stderr
    assert "train.lora.modules" in stderr and "q_prj" in stderr


def test_dpo_on_the_sample_pairs_with_the_defaults(tiny_model, tmp_path):
    outcome = train_by_cli(tiny_model, "sample-pairs", tmp_path, "objective=dpo")
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert "reward margin" in outcome.stdout and "accuracy" in outcome.stderr
    assert "Reward margin" in (tmp_path / "report.html").read_text()


def test_flags_of_a_validation_set_are_reported(tiny_model, tmp_path):
    rows = [{"prompt": "One", "completion": f" {n}", "label": n > 0} for n in range(3)]
    held = f"train.valid.held={write_jsonl(tmp_path / 'held.jsonl', rows)}"
    outcome = train_by_cli(tiny_model, "sample-chat", tmp_path / "run", "data.limit=2", held)
    assert "undesirable in 1 row of held" in outcome.stderr
    datasets = json.loads((tmp_path / "run/train.json").read_text())["datasets"]
    assert {f["rule"]: f["rows"] for f in datasets["valid/held"]["findings"]}["undesirable"] == [0]
