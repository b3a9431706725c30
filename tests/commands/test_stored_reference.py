"""`output.as_reference`, and `reference=` with its folder: all must equal a live reference."""

import json
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import field, models, vision_models
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.scale.launch import all_succeed, forked, signal_at_batch
from tests.training.plain import LONGROPE

DRAW = random.Random(0)
HEADER = DRAW.choices(range(3, 97), k=140)  # long enough to be carried from batch to batch
STORE = "output.as_reference=true"
SMALL_BATCHES = "collator.max_tokens=64"
TEACHERS = {
    "capped": ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8, "hidden_size": 48}),
    "biased": ("phi", {"hidden_size": 64}),
    "scaled": ("granite", {"logits_scaling": 4.0}),
}


def ids(count):
    return DRAW.choices(range(3, 97), k=count)


ROWS = [{"input_ids": ids(length)} for length in (9, 30, 17, 50)]
ROWS += [{"input_ids": HEADER + ids(length)} for length in (40, 50, 60)]
ROWS += [ROWS[0], {"prompt": HEADER, "completion": ids(6)}]
PAIRS = [{"prompt": ids(5), "chosen": ids(4 + n), "rejected": ids(6)} for n in range(4)]
GROUPS = [{"prompt": ids(5), "completions": [ids(4), ids(7)], "rewards": [n, 5]} for n in range(3)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored-reference")
    models.tiny("llama").save_pretrained(root / "student")
    for name, (model_type, settings) in TEACHERS.items():
        teacher = models.tiny(model_type, seed=1, **settings)
        if teacher.lm_head.bias is not None:
            torch.nn.init.normal_(teacher.lm_head.bias)
        teacher.save_pretrained(root / name)
    for name, rows in {"rows": ROWS, "pairs": PAIRS, "groups": GROUPS}.items():
        write_jsonl(root / f"{name}.jsonl", rows)
    return root


@pytest.fixture(autouse=True)
def home(root, tmp_path, monkeypatch):
    for path in root.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)


def arguments(command, model, folder, *settings, data="rows.jsonl"):
    return [command, f"+data={data}", f"model=./{model}", f"output.dir={folder}", *settings]


def run(*words, **data):
    outcome = seqtool(*arguments(*words, **data))
    assert outcome.code == 0, outcome.stderr
    return outcome


def refusal(*words, **data):
    outcome = seqtool(*arguments(*words, **data))
    assert outcome.code != 0
    return " ".join(outcome.stderr.split())


def figures(folder):
    """All of eval-ppl's figures against the reference, as one flat mapping."""
    flat = {}
    reference = json.loads(Path(folder, "results.json").read_text())["overall"]["reference"]
    for key, value in reference.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{percentile}": number for percentile, number in value.items()}
        elif not key.startswith("perplexity") and not key.endswith("_ci"):
            flat[key] = value
    assert flat["kl"] > 0.01 and "kl_percentiles.99" in flat
    return flat


def assert_judged_as_live(teacher, stored="base"):
    run("eval-ppl", "student", "live", f"reference=./{teacher}")
    run("eval-ppl", "student", "judged", f"reference=./{stored}", SMALL_BATCHES)
    assert figures("judged") == pytest.approx(figures("live"), abs=1e-5)


def first_step(folder, *settings, **data):
    """Return the figures of one step, and its gradients, which Adam's first moment holds."""
    one_step = ["train.steps=1", "train.batch_size=16", "train.max_grad_norm=1000"]
    run("train", "student", folder, *one_step, *settings, **data)
    return read_jsonl(Path(folder, "metrics.jsonl"))[0], gradients(folder)


def gradients(folder):
    saved = Path(folder, "checkpoints/step-000001/optimizer")
    moments = {}
    for name, entry in dcp.FileSystemReader(saved).read_metadata().state_dict_metadata.items():
        if "exp_avg" in name and "exp_avg_sq" not in name:
            moments[name] = torch.empty(entry.size)
    dcp.load(moments, checkpoint_id=saved, no_dist=True)
    return torch.cat([moments[name].flatten() for name in sorted(moments)]) / (1 - 0.9)


def assert_trained_as_live(teacher, *settings, **data):
    live, live_gradients = first_step("live", f"reference=./{teacher}", *settings, **data)
    step, stored_gradients = first_step("taught", "reference=./base", *settings, **data)
    assert live_gradients.norm().item() == pytest.approx(live["grad_norm"], rel=1e-4)
    torch.testing.assert_close(stored_gradients, live_gradients, rtol=0, atol=1e-5)
    assert step.keys() == live.keys()
    for key in live:
        if isinstance(live[key], float) and "second" not in key and "perplexity" not in key:
            assert step[key] == pytest.approx(live[key], abs=1e-5), key


@pytest.mark.parametrize("teacher", TEACHERS)
def test_kl_and_its_percentiles_equal_a_live_references_whose_model_is_gone(teacher):
    shutil.copytree(teacher, "original")
    run("eval-ppl", "original", "base", STORE, SMALL_BATCHES)
    shutil.rmtree("original")
    assert_judged_as_live(teacher)
    for folder in ("base", "judged"):
        assert "carried_prefixes" in Path(folder, "results.json").read_text()


def test_a_prefix_is_not_shared_where_the_reference_scores_it_by_the_length_of_its_row():
    models.tiny("phi3", seed=1, **LONGROPE).save_pretrained("longrope")
    Path("rows.jsonl").unlink()
    write_jsonl(Path("rows.jsonl"), [{"input_ids": HEADER[:length]} for length in (8, 30)])
    run("eval-ppl", "longrope", "base", STORE)
    assert_judged_as_live("longrope")


def test_text_in_windows_with_a_reference_that_pads_its_vocabulary():
    for name, original in {"student": "v4-config", "padded": "padded-teacher"}.items():
        Path(name).unlink(missing_ok=True)
        Path(name).symlink_to(field.models() / original)
    text = {"data": field.DOCS}
    run("eval-ppl", "padded", "base", STORE, "data.append_eos=true", "protocol.window=16", **text)
    assert_trained_as_live("padded", "objective=distill", "protocol.window=16", **text)
    message = refusal("eval-ppl", "student", "run", "reference=./base", "protocol.window=8", **text)
    assert "protocol.window: 16 there, 8 here" in message
    assert "data.append_eos: true there, false here" in message
    assert "another vocabulary" in refusal("eval-ppl", "capped", "run", "reference=./base")


def test_words_go_with_writing_and_with_reading_a_reference():
    for name, original in {"student": "v4-config", "padded": "padded-teacher"}.items():
        Path(name).unlink(missing_ok=True)
        Path(name).symlink_to(field.models() / original)
    rows = [{"text": "The rain fell"}, {"text": "The rain fell on the harbour all night. " * 3}]
    write_jsonl(Path("text.jsonl"), [*rows, {"prompt": "The rain", "completion": " fell on"}])
    score = partial(run, "score-logprobs", data="text.jsonl")
    words = ["output.unit=word", "protocol.window=16"]
    score("padded", "plain", STORE, "protocol.window=16")
    score("padded", "base", STORE, *words)
    plain, base = (
        load_file(f"{name}/distributions/index.safetensors") for name in ("plain", "base")
    )
    assert plain["index"][0].tolist() == base["index"][0].tolist()
    assert "had finished" in score("padded", "base", STORE, "protocol.window=16").stderr

    score("student", "live", "reference=./padded", *words)
    live = pd.read_csv("live/scores.csv")
    for stored in ("plain", "base"):
        score("student", f"by-{stored}", f"reference=./{stored}", *words)
        pd.testing.assert_frame_equal(pd.read_csv(f"by-{stored}/scores.csv"), live, atol=1e-5)
        lines = read_jsonl(Path(f"by-{stored}/scores.jsonl"))
        for line, live_line in zip(lines, read_jsonl(Path("live/scores.jsonl")), strict=True):
            assert line["token_kl"] == pytest.approx(live_line["token_kl"], abs=1e-5)


@pytest.mark.parametrize("setting", ["adapter=./lora", "quantize=nf4"])
def test_an_adapted_or_quantised_model_is_stored_as_it_scores(setting):
    lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("biased"), lora)
    adapted.save_pretrained("lora")
    run("eval-ppl", "biased", "base", STORE, f"model.{setting}")
    run("eval-ppl", "student", "live", "reference=./biased", f"reference.{setting}")
    run("eval-ppl", "student", "judged", "reference=./base")
    assert figures("judged") == pytest.approx(figures("live"), abs=1e-5)


def test_rows_that_differ_only_in_their_images_are_kept_apart():
    vision_models.save_tiny_qwen2_vl(Path("vision"))
    turns = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "Snow."}]
    for angle in (0, 90, 180):
        vision_models.noise(56, 56).rotate(angle).save(f"{angle}.png")
    for name, angles in {"seen": (0, 90), "unseen": (180,)}.items():
        rows = [{"messages": turns, "images": [f"{angle}.png"]} for angle in angles]
        write_jsonl(Path(f"{name}.jsonl"), rows)
    run("score-logprobs", "vision", "base", STORE, data="seen.jsonl")
    run("score-logprobs", "vision", "run", "reference=./base", data="seen.jsonl")
    first, second = read_jsonl(Path("run/scores.jsonl"))
    assert abs(first["logprob"] - second["logprob"]) > 0.01
    assert max(first["token_kl"] + second["token_kl"]) < 1e-5
    message = refusal("score-logprobs", "vision", "other", "reference=./base", data="unseen.jsonl")
    assert "unseen.jsonl, line 1" in message


def test_reference_scores_of_other_images_are_refused():
    vision_models.save_tiny_qwen2_vl(Path("vision"))
    prompt = [{"role": "user", "content": "<image>What?"}]
    pair = {"prompt": prompt, "chosen": "Snow.", "rejected": "Rain."}
    for angle in (0, 90):
        vision_models.noise(56, 56).rotate(angle).save(f"{angle}.png")
    for name, angles in {"seen": (0, 90), "first": (0,), "other": (0, 0)}.items():
        rows = [pair | {"images": [f"{angle}.png"]} for angle in angles]
        write_jsonl(Path(f"{name}.jsonl"), rows)
    as_training = "data.append_eos=true", "data.truncate=right"
    run("score-logprobs", "vision", "scored", *as_training, data="seen.jsonl")
    dpo = (
        "objective=dpo",
        "objective.reference_scores=scored",
        "train.steps=1",
        "train.batch_size=2",
    )
    for name in ("seen", "first"):
        run("train", "vision", name, *dpo, data=f"{name}.jsonl")
        assert read_jsonl(Path(name, "metrics.jsonl"))[0]["loss"] == pytest.approx(np.log(2), 1e-4)
    message = refusal("train", "vision", "other", *dpo, data="other.jsonl")
    assert "row 1 was scored on other images" in message


def test_the_files_are_plain_safetensors_that_give_the_models_logits():
    write_jsonl(Path("one.jsonl"), ROWS[:1])
    run("score-logprobs", "biased", "base", STORE, data="one.jsonl")
    head = load_file("base/distributions/head.safetensors")
    inputs = load_file("base/distributions/inputs.safetensors")["inputs"]
    assert load_file("base/distributions/index.safetensors")["index"].shape == (4, 1)
    assert len({file.stat().st_mode for file in Path("base/distributions").iterdir()}) == 1
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained("biased")
        expected = model(torch.tensor([ROWS[0]["input_ids"][:-1]])).logits[0]
    torch.testing.assert_close(inputs @ head["weight"].T + head["bias"], expected)


@pytest.mark.parametrize(("teacher", "reverse"), [("capped", "false"), ("biased", "true")])
def test_distillation_has_a_live_teachers_losses_and_gradients(teacher, reverse):
    run("score-logprobs", teacher, "base", STORE, "data.append_eos=true")
    settings = ["objective=distill", f"objective.reverse={reverse}", "objective.temperature=2"]
    assert_trained_as_live(teacher, *settings, "objective.sft_weight=0.5", SMALL_BATCHES)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ("pairs.jsonl", ["objective=dpo", "+train.valid.held=pairs.jsonl"]),
        ("groups.jsonl", ["objective=grpo", "objective.beta=0.5", "objective.temperature=0.7"]),
    ],
)
def test_dpo_and_grpo_equal_a_live_references(data, settings):
    run("score-logprobs", "capped", "base", STORE, data=data)
    assert_trained_as_live("capped", *settings, data=data)


def test_a_write_is_stopped_on_one_rank_resumed_on_two_and_read_on_any_number():
    store = arguments("eval-ppl", "biased", "base", STORE, "collator.max_tokens=32")
    (stopped,) = forked(1, *store, faults={0: partial(signal_at_batch, 3, signal.SIGTERM)})
    assert stopped.code == 128 + signal.SIGTERM, stopped.stderr
    assert "is not finished" in refusal("eval-ppl", "student", "early", "reference=./base")
    # Rows that never reached the disk are scored again, although the journal has their scores.
    inputs = Path("base/distributions/inputs.safetensors")
    inputs.write_bytes(inputs.read_bytes()[:-5])

    distil = ["objective=distill", "train.steps=1", "train.batch_size=16", "parallel=fsdp"]
    dpo = ["objective=dpo", "train.steps=1", "train.batch_size=16"]
    pairs = {"data": "pairs.jsonl"}
    run("score-logprobs", "capped", "scored", STORE, **pairs)
    commands = [
        store,
        arguments("eval-ppl", "biased", "sharded", STORE, "parallel=fsdp"),
        arguments("eval-ppl", "biased", "split", STORE, "parallel=sp2", SMALL_BATCHES),
        arguments("eval-ppl", "student", "on-two", "reference=./base", "parallel=sp2"),
        arguments("train", "student", "taught", "reference=./base", *distil),
        arguments("train", "student", "preferred", "reference=./scored", *dpo, **pairs),
    ]
    all_succeed(2, commands)
    tokens = json.loads(Path("base/results.json").read_text())["overall"]["tokens"]
    assert len(load_file(inputs)["inputs"]) <= tokens  # Nothing is stored twice.
    assert_judged_as_live("biased")
    expected = pytest.approx(figures("live"), abs=1e-5)
    assert figures("on-two") == expected
    for stored in ("sharded", "split"):
        run("eval-ppl", "student", f"by-{stored}", f"reference=./{stored}")
        assert figures(f"by-{stored}") == expected
    (step,) = read_jsonl(Path("taught/metrics.jsonl"))
    assert step["loss"] == pytest.approx(figures("live")["kl"], abs=1e-5)
    run("train", "student", "live-dpo", "reference=./capped", *dpo, **pairs)
    (step,) = read_jsonl(Path("preferred/metrics.jsonl"))
    (live_step,) = read_jsonl(Path("live-dpo/metrics.jsonl"))
    assert step["loss"] == pytest.approx(live_step["loss"], abs=1e-5)


def test_a_16_bit_reference_takes_half_the_space_and_equals_a_live_one():
    run("eval-ppl", "capped", "base", STORE, "precision=bf16")
    assert load_file("base/distributions/inputs.safetensors")["inputs"].dtype == torch.bfloat16
    run("eval-ppl", "student", "live", "reference=./capped", "reference.precision=bf16")
    run("eval-ppl", "student", "judged", "reference=./base")
    assert figures("judged") == pytest.approx(figures("live"), abs=1e-4)


def test_damage_at_seeded_places_gives_the_right_result_or_a_clear_error():
    run("eval-ppl", "biased", "sound", STORE)
    run("eval-ppl", "student", "expected", "reference=./sound")
    draw = random.Random(4)
    refused = 0
    for number, name in enumerate(sorted(Path("sound/distributions").iterdir()) * 5):
        shutil.rmtree("base", ignore_errors=True)
        shutil.copytree("sound", "base")
        file = Path("base/distributions", name.name)
        content = bytearray(file.read_bytes())
        kind = number // 4
        if kind == 0:
            file.unlink()
        elif kind == 1:
            file.write_bytes(content[: draw.randrange(len(content))])
        else:
            place = draw.randrange(256 if kind == 2 else len(content))
            content[place] ^= 1 << draw.randrange(8)
            file.write_bytes(content)
        outcome = seqtool(*arguments("eval-ppl", "student", f"run-{number}", "reference=./base"))
        if outcome.code:
            assert outcome.code == 2 and file.name in outcome.stderr, outcome.stderr
            refused += 1
        else:
            assert figures(f"run-{number}") == figures("expected")
    assert refused >= 16


def test_repeating_the_command_adds_keeps_or_mends_the_reference():
    run("eval-ppl", "biased", "base")
    assert "output.as_reference=true" in refusal("eval-ppl", "student", "run", "reference=./base")
    run("eval-ppl", "biased", "base", STORE)
    inputs = Path("base/distributions/inputs.safetensors")
    sound = inputs.read_bytes()
    assert "had finished" in run("eval-ppl", "biased", "base", STORE).stderr
    assert "had finished" in run("eval-ppl", "biased", "base").stderr
    inputs.write_bytes(sound[:999] + bytes([sound[999] ^ 1]) + sound[1000:])
    assert "is damaged" in run("eval-ppl", "biased", "base", STORE).stderr
    assert inputs.read_bytes() == sound


def test_training_goes_on_with_a_reference_that_other_batches_have_mended():
    run("eval-ppl", "biased", "base", STORE, "collator.max_tokens=32")
    distil = ["reference=./base", "objective=distill", "train.batch_size=4"]
    run("train", "student", "run", *distil, "train.steps=1")
    index = Path("base/distributions/index.safetensors")
    checksums = load_file(index)["index"][3].tolist()
    index.unlink()
    run("eval-ppl", "biased", "base", STORE, "collator=padded")
    assert load_file(index)["index"][3].tolist() != checksums
    run("train", "student", "run", *distil, "train.steps=2")


def test_another_table_leaves_the_reference_and_the_runs_that_use_it():
    run("score-logprobs", "biased", "base", STORE)
    run("eval-ppl", "student", "run", "reference=./base")
    files = {file: file.stat().st_mtime_ns for file in Path("base/distributions").iterdir()}
    for settings in (["output.table=csv"], ["output.unit=token", "output.keep=[prompt]", STORE]):
        assert "is not loaded" in run("score-logprobs", "biased", "base", *settings).stderr
    Path("base/scores.jsonl").unlink()
    run("score-logprobs", "biased", "base")
    assert {file: file.stat().st_mtime_ns for file in files} == files
    assert "had finished" in run("eval-ppl", "student", "run", "reference=./base").stderr


def test_a_run_is_bound_to_its_stored_reference_and_never_replaces_it():
    run("eval-ppl", "biased", "base", STORE)
    run("eval-ppl", "student", "run", "reference=./base")
    assert "had finished" in run("eval-ppl", "student", "run", "reference=./base").stderr
    replacing = ["reference=./base", "output.overwrite=true"]
    assert "which it needs" in refusal("eval-ppl", "student", "base", *replacing)
    assert "in the way" in refusal("score-logprobs", "capped", "base", STORE)
    run("score-logprobs", "student", "base", *replacing)

    run("eval-ppl", "capped", "base", STORE, "output.overwrite=true")
    assert not list(Path("base").glob("*.old"))
    assert "reference: was stored-" in refusal("eval-ppl", "student", "run", "reference=./base")
    run("eval-ppl", "biased", "base", "output.overwrite=true")
    assert not Path("base/distributions").exists()


def test_a_users_folder_of_that_name_is_kept_and_the_references_is_no_data():
    Path("data/distributions").mkdir(parents=True)
    shutil.copy("rows.jsonl", "data")
    Path("data/distributions/notes.txt").write_text("mine")
    assert "in the way" in refusal("eval-ppl", "biased", "data", STORE)
    run("eval-ppl", "biased", "data", STORE, "output.overwrite=true")
    shutil.move("data/distributions.old/notes.txt", "notes.txt")
    run("eval-ppl", "student", "run", "reference=./data", data="data")
    assert len(read_jsonl(Path("run/documents.jsonl"))) == len(ROWS)


def test_other_tokens_are_refused_with_the_setting_that_differs():
    run("eval-ppl", "biased", "base", STORE)
    run("eval-ppl", "student", "fewer", "reference=./base", "data.limit=2")
    message = refusal("eval-ppl", "student", "run", "reference=./base", "data.max_length=20")
    assert "rows.jsonl, line 2" in message and "data.max_length: 256 there, 20 here" in message
    distil = ["reference=./base", "objective=distill", "data.max_length=145"]
    assert "data.max_length: 256 there, 145 here" in refusal("train", "student", "run", *distil)
    precision = ["reference=./base", "reference.precision=bf16"]
    assert "reference.precision cannot" in refusal("eval-ppl", "student", "run", *precision)

    run("eval-ppl", "biased", "chosen", STORE, data="pairs.jsonl")
    dpo = ["reference=./chosen", "objective=dpo"]
    assert "chosen side" in refusal("train", "student", "run", *dpo, data="pairs.jsonl")


def test_a_head_that_cannot_be_separated_is_refused():
    lora = LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("student"), lora)
    adapted.save_pretrained("lora", save_embedding_layers=False)
    message = refusal("eval-ppl", "student", "base", STORE, "model.adapter=./lora")
    assert "cannot separate the head" in message and "not a plain linear layer" in message


def test_the_size_is_stated_and_a_small_disk_is_refused_before_anything_is_replaced(monkeypatch):
    write_jsonl(Path("long.jsonl"), [{"input_ids": ids(201)} for _ in range(25)])
    outcome = run("eval-ppl", "biased", "base", STORE, data="long.jsonl")
    size = sum(file.stat().st_size for file in Path("base/distributions").glob("*.safetensors"))
    assert f"takes {size / 1e6:.1f} MB for 5,000 tokens" in outcome.stderr

    before = np.fromfile("base/distributions/inputs.safetensors", np.uint8)
    full = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    assert "MB free" in refusal("eval-ppl", "capped", "base", STORE, "output.overwrite=true")
    assert np.array_equal(np.fromfile("base/distributions/inputs.safetensors", np.uint8), before)
