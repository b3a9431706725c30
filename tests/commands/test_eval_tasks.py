"""eval-tasks from the command line, and what compare, collate-check and train do with tasks."""

import json
import math
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import yaml
from transformers import AutoModelForCausalLM

from scripts.parity.sample_items import sample_rows
from seqtool.metrics.proportions import paired_interval, share_interval
from tests import models, reference
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.scale.launch import forked, signal_at_batch, succeeds
from tests.tasks import KEYS, QUIZ, evaluated, outcome


@pytest.fixture
def quiz(tmp_path):
    return [f"+data={write_jsonl(tmp_path / 'quiz.jsonl', QUIZ)}", *KEYS]


def assert_same_items(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a["logprobs"], b["logprobs"], atol=1e-4)
        assert (a["index"], a["gold"], a["acc"]) == (b["index"], b["gold"], b["acc"])


def compared(*folders):
    found = seqtool("compare", "--json", *folders)
    assert found.code == 0, found.stderr
    assert seqtool("compare", *folders).code == 0
    return json.loads(found.stdout)["comparisons"][0]


def test_the_figures_are_those_of_a_plain_forward_pass(tiny_model, quiz, tmp_path):
    tasks, lines = evaluated(tiny_model, tmp_path / "run", *quiz, "output.keep=[question]")
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    encode, bits, right = models.tokenizer(models.SMOL_INSTRUCT).encode, [], 0
    for row, line in zip(QUIZ, lines, strict=True):
        prompt = f"Q: {row['question']}\nA:"
        scores = (reference.log_probs(model, encode(f"{prompt} {c}")) for c in row["options"])
        expected = [float(each[len(encode(prompt)) - 1 :].sum()) for each in scores]
        np.testing.assert_allclose(line["logprobs"], expected, atol=1e-4)
        assert (line["gold"], line["question"]) == (row["answer"], row["question"])
        size = len(f" {row['options'][row['answer']]}".encode())
        bits.append(-expected[row["answer"]] / size / math.log(2))
        right += int(np.argmax(expected) == row["answer"])
    found = tasks["quiz"]
    assert (found["items"], found["acc"]) == (4, right / 4)
    assert found["acc_ci"] == share_interval(right, 4)
    assert found["chance"] == pytest.approx(5 / 12)
    assert found["gold_bits_per_byte"] == pytest.approx(np.mean(bits), abs=1e-4)


def test_several_tasks_have_groups_a_mean_and_a_tracker(quick_model, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    data = write_jsonl(tmp_path / "last.jsonl", sample_rows("lambada_openai", 6))
    settings = ["task=[sample-quiz,lambada_openai]", f"data.sets.lambada_openai={data}"]
    settings += ["logger=tensorboard", "logger.step=7"]
    tasks, lines = evaluated(quick_model, tmp_path / "run", *settings)
    quiz, last = tasks.values()
    science = [line["acc"] for line in lines if line.get("group") == "science"]
    assert quiz["groups"]["science"]["acc"] == np.mean(science) and len(science) == 10
    losses = [-line["logprobs"][0] for line in lines[40:]]
    assert last["perplexity"] == pytest.approx(np.exp(np.mean(losses))) and last["chance"] is None
    mean = json.loads((tmp_path / "run/results.json").read_text())["mean"]
    assert mean["acc_ci"][0] < mean["acc"] == (quiz["acc"] + last["acc"]) / 2 < mean["acc_ci"][1]
    (point,) = (
        EventAccumulator(str(tmp_path / "run/tensorboard"))
        .Reload()
        .Scalars("valid/sample-quiz/acc")
    )
    assert (point.step, point.value) == (7, pytest.approx(quiz["acc"]))


def test_a_hub_layout_with_a_config_for_each_subject(quick_model, tmp_path):
    rows, names = sample_rows("blimp", 6), ["causative", "wh_island"]
    for name in names:
        write_jsonl(tmp_path / f"{name}.jsonl", [row for row in rows if row["UID"] == name])
    configs = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in names]
    (tmp_path / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    settings = ["task=blimp", f"+data=hf:{tmp_path}", f"task.configs=[{','.join(names)}]"]
    tasks, lines = evaluated(quick_model, tmp_path / "run", *settings, "data.limit=5")
    assert [own["items"] for own in tasks["blimp"]["groups"].values()] == [3, 2]
    assert [line["index"] for line in lines] == list(range(5))


def test_what_is_cut_skipped_or_odd_is_counted_and_named(quick_model, tmp_path):
    changes = [{"question": "Why? " * 30}, {"answer": 9}, {"options": ["a", "b", "a"]}]
    changes += [{"options": ["no " * 30, "b"]}, {"question": "<|im_end|>"}]
    rows = [QUIZ[0], *(QUIZ[0] | change for change in changes)]
    settings = [f"+data={write_jsonl(tmp_path / 'quiz.jsonl', rows)}", *KEYS, "data.max_length=20"]
    assert (
        "quiz.jsonl, line 3: the answer 9"
        in outcome(quick_model, tmp_path / "run", *settings).stderr
    )
    tasks, lines = evaluated(quick_model, tmp_path / "run", *settings, "data.on_error=skip")
    named = {flag: found["rows"] for flag, found in tasks["quiz"]["flags"].items()}
    assert named == {
        "truncated": [1],
        "bad-record": [2, 4],
        "duplicate-choice": [3],
        "special-token": [5],
    }
    assert tasks["quiz"]["items"] == 4 and "at most 19 fit" in lines[4]["error"]
    again = outcome(quick_model, tmp_path / "run", *settings, "data.on_error=skip")
    assert "had finished" in again.stderr and "truncated: 1 record (index 1)" in again.stdout


def test_a_rerun_with_other_shots_is_refused(quick_model, quiz, tmp_path):
    shots = write_jsonl(tmp_path / "shots.jsonl", QUIZ)
    settings = [*quiz, "task.shots=1", f"task.shot_data={shots}"]
    evaluated(quick_model, tmp_path / "run", *settings)
    write_jsonl(shots, QUIZ[::-1])
    assert "task.shot_data: was" in outcome(quick_model, tmp_path / "run", *settings).stderr


@pytest.mark.parametrize("parallel", ["data", "sp2"])
def test_two_ranks_stop_and_resume_with_the_same_draws(quick_model, tmp_path, parallel):
    settings = [
        "task=sample-quiz",
        "task.shots=1",
        "task.shot_order=fresh",
        "task.mutual_info=true",
    ]
    _, expected = evaluated(quick_model, tmp_path / "one", *settings)
    settings += [f"model={quick_model}", f"output.dir={tmp_path / 'two'}", f"parallel={parallel}"]
    settings += ["collator.max_tokens=64"]
    forked(2, "eval-tasks", *settings, faults={1: partial(signal_at_batch, 3, signal.SIGTERM)})
    assert not (tmp_path / "two/results.json").exists()
    assert "Resumed" in str(succeeds(2, "eval-tasks", *settings))
    assert_same_items(read_jsonl(tmp_path / "two/items.jsonl"), expected)


def test_compare_pairs_the_items_of_a_sweep(tiny_model, tmp_path):
    settings = ["task=sample-quiz", "task.shots=0,1", "task.prompt=Well, {{question}}"]
    settings += ["task.choices={{ ['A', 'B', 'C', 'D'] }}"]  # of one length, so that items flip
    found = outcome(tiny_model, tmp_path, "-m", *settings)
    assert found.code == 0, found.stderr
    a, b = (read_jsonl(tmp_path / f"{job}/items.jsonl") for job in (0, 1))
    flips = [(x["acc_norm"], y["acc_norm"]) for x, y in zip(a, b, strict=True)]
    gained, lost = flips.count((False, True)), flips.count((True, False))
    result = compared(tmp_path)
    assert gained + lost and (result["acc_norm_gained"], result["acc_norm_lost"]) == (gained, lost)
    assert result["acc_norm_difference_ci"] == pytest.approx(paired_interval(gained, lost, 40))
    change = np.mean([y["acc"] - x["acc"] for x, y in zip(a, b, strict=True)])
    assert result["acc_difference"] == result["tasks"]["sample-quiz"]["acc_difference"] == change
    assert "task.shots: 0 and 1" in result["settings_that_differ"]


def test_compare_refuses_runs_that_do_not_pair(quick_model, quiz, tmp_path):
    others = {"data.limit=3": "other data", "task.answer={{0}}": "another right answer"}
    evaluated(quick_model, tmp_path / "a", *quiz)
    for setting, cause in others.items():
        evaluated(quick_model, tmp_path / "b", *quiz, setting, "output.overwrite=true")
        assert cause in seqtool("compare", tmp_path / "a", tmp_path / "b").stderr
    seqtool(
        "eval-ppl",
        "+data=sample",
        "data.limit=1",
        f"model={quick_model}",
        f"output.dir={tmp_path / 'c'}",
    )
    assert "one of eval-ppl" in seqtool("compare", tmp_path / "a", tmp_path / "c").stderr
    assert "another command's" in outcome(quick_model, tmp_path / "c", *quiz).stderr
    reworded = "task.choices={{ options | map('upper') }}"
    evaluated(quick_model, tmp_path / "b", *quiz, reworded, "output.overwrite=true")
    assert "gold_bits_per_byte" not in compared(tmp_path / "a", tmp_path / "b")
    (lines := tmp_path / "a/items.jsonl").write_text(lines.read_text().replace("true", "false"))
    assert "checksum" in seqtool("compare", tmp_path / "a", tmp_path / "a").stderr


@pytest.mark.parametrize("shape", ["pairs", "groups"])
def test_score_logprobs_has_intervals_and_compares(quick_model, tmp_path, shape):
    rows = [
        {"prompt": "Pick", "completions": [f" box {n}", " no"], "label": n % 2} for n in range(9)
    ]
    data = "sample-pairs" if shape == "pairs" else write_jsonl(tmp_path / "groups.jsonl", rows)
    settings = [
        f"+data={data}",
        f"model={quick_model}",
        "data.limit=9",
        f"output.dir={tmp_path / 's'}",
    ]
    assert (
        "95% interval"
        in seqtool("score-logprobs", "-m", *settings, "score.temperature=1,0.1").stdout
    )
    a, b = (json.loads((tmp_path / f"s/{job}/run.json").read_text())["summary"] for job in (0, 1))
    key, result = "chosen_win_rate" if shape == "pairs" else "accuracy", compared(tmp_path / "s")
    assert a[f"{key}_ci"] == share_interval(round(9 * a[key]), 9)
    assert (result["acc_baseline"], result["acc"]) == (a[key], b[key])
    change = a["mean_token_logprob"] - b["mean_token_logprob"]
    assert change and result["loss_difference"] == pytest.approx(change)


def test_collate_check_shows_prompts_and_targets_and_lists_bad_items(quick_model, tmp_path):
    data = write_jsonl(tmp_path / "quiz.jsonl", [QUIZ[0], QUIZ[0] | {"answer": 5}, *QUIZ[1:]])
    settings = [f"+data={data}", *KEYS, "task.shots=1", f"model={quick_model}"]
    found = seqtool("collate-check", *settings, f"output.dir={tmp_path / 'run'}")
    assert found.code == 1 and "the answer 5 matches none" in found.stdout
    assert '"Q: Grass, mostly?\\nA: green\\n\\nQ: Sky?\\nA:"' in found.stdout
    assert "choice 0 (right)" in found.stdout and '" blue"' in found.stdout


def test_training_puts_benchmarks_on_its_curves(quick_model, tmp_path):
    (task := tmp_path / "few.yaml").write_text("include: sample-quiz\ndata: {limit: 8}\nshots: 1")
    settings = ["+data=sample", "data.max_length=16", "train.steps=2", "train.batch_size=2"]
    settings += [f"train.valid_tasks=[{task}]", "train.valid_every=1", "train.lr=0.05"]
    found = seqtool("train", *settings, f"model={quick_model}", f"output.dir={tmp_path / 'run'}")
    assert found.code == 0 and "acc on sample-quiz" in found.stdout, found.stderr
    assert "no effect" not in found.stderr
    first, last = read_jsonl(tmp_path / "run/metrics.jsonl")
    tasks, _ = evaluated(tmp_path / "run/model", tmp_path / "after", f"task={task}")
    bits = "valid/sample-quiz/gold_bits_per_byte"
    assert first[bits] != last[bits] == pytest.approx(tasks["sample-quiz"]["gold_bits_per_byte"])
    assert "Benchmark accuracy" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["+data=sample"], "No task was given"),
        (["task=arc_esy"], "Did you mean 'arc_easy'"),
        (["task=[piqa,copa]", "+data=sample"], "data.sets.piqa="),
        (["task=sample-quiz", "data.group_by=topik"], "no record of sample-quiz has the column"),
        (["task=sample-quiz", "data.limit=1", "data.group_by=null"], "Set task.data.group_by"),
        (["task=sample-quiz", "task.shots=40"], "only 39 shots"),
        (
            ["task=sample-quiz", "data.limit=1", "task.shot_order=fresh"],
            "no effect without task.shots",
        ),
        (["task=sample-quiz", "data.limit=1", "protocol.window=9"], "does not use protocol.window"),
    ],
)
def test_settings_that_cannot_work_or_do_nothing(quick_model, tmp_path, settings, message):
    assert message in outcome(quick_model, tmp_path, *settings).stderr


@pytest.mark.parametrize("command", ["eval-tasks", "score-logprobs"])
def test_a_models_context_is_named_only_if_it_cut_something(quick_model, quiz, tmp_path, command):
    short = shutil.copytree(quick_model, tmp_path / "short")
    config = json.loads((short / "config.json").read_text())
    config["max_position_embeddings"] -= 1
    (short / "config.json").write_text(json.dumps(config))
    if command == "score-logprobs":
        rows = [{"prompt": row["question"] * 3, "completion": " Yes."} for row in QUIZ]
        quiz = [f"+data={write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
    runs = {"a": [f"model={quick_model}"], "b": [f"model={short}"]}
    runs["cut"] = [*runs["a"], "data.max_length=8"]
    for name, settings in runs.items():
        assert seqtool(command, *quiz, *settings, f"output.dir={tmp_path / name}").code == 0
    assert compared(tmp_path / "a", tmp_path / "b")["settings_that_differ"] == []
    card = seqtool("compare", str(tmp_path / "a"), str(tmp_path / "b"), "--markdown")
    assert card.code == 0 and "max_length" not in card.stdout
    differing = compared(tmp_path / "a", tmp_path / "cut")["settings_that_differ"]
    assert any(setting.startswith("data.max_length") for setting in differing)
