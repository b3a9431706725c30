"""Why a sampler's log-probs differ, on real `generate` output of a tiny model."""

import copy
import csv
import json
import re
import signal
from functools import partial

import numpy as np
import pytest
import torch

from scripts.parity.samplers import CASES, Case, sample, temperature_error
from seqtool.engine.head.logits import ReadyLogits
from seqtool.engine.head.outline import outline_columns
from seqtool.metrics.sampler_cause import Outlines
from seqtool.scoring.gaps import SamplerGaps
from seqtool.types import EncodedRecord, Example, Part, Row, ScoredRecord, TokenScores
from tests import models
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.report.pages.browser import Page
from tests.scale.launch import forked, signal_at_batch, succeeds

MORE_CASES = {
    "honest, sampled with top-p": Case("rounding", 0.7, top_p=0.8, raw=True),
    "all three": Case("truncated", 0.7, top_k=20, top_p=0.8),
    "greedy, with log-probs of 0": Case("truncated", top_k=1),
    "min-p": Case("truncated", min_p=0.1),
    "shifted and cold": Case("shifted", 0.7, shift=1),
    "a penalty": Case("unknown", 1.0, repetition_penalty=1.5),
}


@pytest.fixture(scope="module")
def model():
    # A wider head than the usual one makes distributions as peaked as a real model's.
    model = models.tiny("llama", vocab_size=400)
    model.lm_head.weight.data *= 2.5
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    model.save_pretrained(folder)
    return folder


def rollouts(model, case, count=8, seed=0):
    torch.manual_seed(seed)
    return sample(model, torch.randint(3, 400, (count, 5)).tolist(), case, 16)


def arguments(folder, output, sets):
    settings = ["score-logprobs", f"model={folder}", f"output.dir={output}"]
    for name, records in sets.items():
        settings.append(f"data.sets.{name}={write_jsonl(output.parent / f'{name}.jsonl', records)}")
    return settings


def score(folder, output, sets, *settings):
    outcome = seqtool(*arguments(folder, output, sets), *settings)
    assert outcome.code == 0, outcome.stderr
    return json.loads((output / "run.json").read_text()), outcome.stdout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_planted_cause_is_named(model, folder, tmp_path, dtype):
    sampler = copy.deepcopy(model).to(dtype)
    cases = CASES | MORE_CASES
    sets = {}
    for seed, case in enumerate(cases.values()):
        sets[f"set{seed}"] = rollouts(sampler, case, seed=seed)
    run, _ = score(folder, tmp_path / "out", sets)
    summaries = dict(zip(cases, run["datasets"].values(), strict=True))
    named = {name: summary["sampler_cause"] for name, summary in summaries.items()}
    assert named == {name: case.cause for name, case in cases.items()}
    for name, case in cases.items():
        assert temperature_error(case, summaries[name]) <= 0.02, name
        if case.cause in ("rounding", "unknown"):
            assert "sampler_temperature" not in summaries[name]
    assert run["summary"]["sampler_cause"] == "unknown"  # The sets disagree.


def test_the_runs_own_temperature_is_no_fault_and_raw_log_probs_then_are(model, folder, tmp_path):
    sets = {
        "tempered": rollouts(model, Case("rounding", 0.7)),
        "raw": rollouts(model, Case("temperature", 0.7, raw=True)),
        "plain": [{"input_ids": [5, 6, 7]}],
    }
    run, printed = score(folder, tmp_path / "out", sets, "score.temperature=0.7")
    tempered, raw, plain = run["datasets"].values()
    assert tempered["sampler_cause"] == "rounding" and "sampler_cause" not in plain
    assert raw["sampler_cause"] == "temperature"
    assert raw["sampler_temperature"] == pytest.approx(1, abs=0.005)
    assert "raw: The sampler's log-probs are at temperature 1." in printed


def test_other_weights_and_mixed_temperatures_fit_nothing(model, folder, tmp_path):
    stale = copy.deepcopy(model)
    torch.manual_seed(0)
    for weight in stale.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    sets = {
        "stale": rollouts(stale, Case("unknown")),
        "mixed": rollouts(model, Case("unknown", 0.6)) + rollouts(model, Case("unknown"), seed=1),
    }
    run, printed = score(folder, tmp_path / "out", sets)
    assert [summary["sampler_cause"] for summary in run["datasets"].values()] == ["unknown"] * 2
    assert "No known cause fits" in printed


def test_log_probs_that_no_truncation_could_raise_so_far_fit_nothing(model, folder, tmp_path):
    other = models.tiny("llama", seed=3, vocab_size=400)
    other.lm_head.weight.data *= 2.5
    honest = rollouts(model, Case("rounding"), count=4)
    sets = {"other_greedy": rollouts(other, Case("unknown", top_k=1, raw=True), count=4)}
    for name, factor in {"zeros": 0, "negated": -1, "base_10": 1 / np.log(10)}.items():
        sets[name] = []
        for rollout in honest:
            values = [factor * value for value in rollout["logprobs"]]
            sets[name].append(rollout | {"logprobs": values})
    run, _ = score(folder, tmp_path / "out", sets)
    assert [summary["sampler_cause"] for summary in run["datasets"].values()] == ["unknown"] * 4


def test_a_bf16_run_puts_an_honest_sampler_down_to_rounding(model, folder, tmp_path):
    sets = {"honest": rollouts(model, Case("rounding"))}
    run, _ = score(folder, tmp_path / "out", sets, "precision=bf16")
    assert run["summary"]["sampler_cause"] == "rounding"


def test_one_wrong_token_leads_every_view(model, folder, tmp_path):
    records = rollouts(copy.deepcopy(model).bfloat16(), Case("rounding"), count=40)
    records[31]["logprobs"][9] -= 3
    records[2]["logprobs"][0] = None
    output = tmp_path / "out"
    run, printed = score(folder, output, {"rollouts": records}, "output.unit=token")
    assert run["summary"]["sampler_cause"] == "unknown"

    with (output / "scores.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert table[2 * 16]["sampler_gap"] == table[2 * 16]["sampler_logprob"] == ""
    table.sort(key=lambda row: -float(row["sampler_gap"] or 0))
    assert float(table[0]["sampler_logprob"]) == pytest.approx(records[31]["logprobs"][9])
    assert float(table[0]["sampler_gap"]) == pytest.approx(3, abs=0.3)
    worst = [(int(row["index"]), int(row["position"])) for row in table[:30]]
    assert worst[0] == (31, 9)
    assert [(gap["index"], gap["position"]) for gap in run["largest_gaps"]] == worst

    token = records[31]["token_ids"][9]
    assert re.search(rf'Largest gaps\s+record.*\n─+\n *31 +9 +" {token}"', printed)
    assert max(map(len, re.findall("─+", printed))) <= 80
    source = (output / "report.html").read_text()
    first_row = Page(source.partition("<table")[2].split("<tr")[2].partition(">")[2]).text
    assert first_row.startswith("319") and f'" {token}"' in first_row
    # A finished run shows the same again.
    assert score(folder, output, {"rollouts": records}, "output.unit=token")[1] == printed


def test_ranks_and_a_resume_find_the_same(model, folder, tmp_path):
    sets = {"rollouts": rollouts(model, Case("truncated", 0.7, top_p=0.9), count=24)}
    expected, _ = score(folder, tmp_path / "whole", sets)
    command = [*arguments(folder, tmp_path / "out", sets), "collator.max_tokens=32"]
    faults = {0: partial(signal_at_batch, 12, signal.SIGTERM)}
    assert forked(1, *command, faults=faults)[0].code == 128 + signal.SIGTERM
    assert "Resumed" in succeeds(2, *command, "parallel=sp2", "parallel.shard_weights=true").stderr
    run = json.loads((tmp_path / "out" / "run.json").read_text())
    assert run["summary"]["sampler_cause"] == "truncated"
    assert run["summary"]["sampler_temperature"] == expected["summary"]["sampler_temperature"]
    gaps = [[gap["sampler_gap"] for gap in each["largest_gaps"]] for each in (run, expected)]
    np.testing.assert_allclose(*gaps, atol=1e-4)


def test_responses_train_with_grpo_as_their_plain_rollouts_do(model, folder, tmp_path):
    torch.manual_seed(0)
    group = sample(model, [[5, 6, 7]] * 3, Case("temperature", 0.9), 6)
    plain = {"prompt_ids": [5, 6, 7], "rewards": [1, 0, 3]}
    plain["completion_ids"] = [rollout["token_ids"] for rollout in group]
    plain["action_log_probs"] = [rollout["logprobs"] for rollout in group]
    choices = []
    for rollout, reward in zip(group, plain["rewards"], strict=True):
        listing = {"token_logprobs": rollout["logprobs"]}
        choices.append(rollout | {"logprobs": listing, "reward": reward})
    forms = {
        "plain": ([plain], []),
        "group": ([{"choices": choices}], ["objective.reward_column=choices.reward"]),
        "singles": ([{"choices": [choice], "reward": choice["reward"]} for choice in choices], []),
    }
    steps = {}
    for name, (records, more) in forms.items():
        data = write_jsonl(tmp_path / f"{name}.jsonl", records)
        settings = [f"+data={data}", f"model={folder}", f"output.dir={tmp_path / name}"]
        outcome = seqtool("train", *settings, "objective=grpo", "train.steps=1", *more)
        assert outcome.code == 0, outcome.stderr
        (line,) = read_jsonl(tmp_path / name / "metrics.jsonl")
        steps[name] = line["loss"], line["ratio"], line["tokens"]
    assert steps["plain"][1] != pytest.approx(1, abs=1e-3)
    assert steps["group"] == pytest.approx(steps["plain"], abs=1e-5)
    assert steps["singles"] == pytest.approx(steps["plain"], abs=1e-5)


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.0])
def test_an_outline_gives_the_softmax_at_any_temperature(temperature):
    torch.manual_seed(0)
    logits = 3 * torch.randn(70, 5000) - 100
    logits[:, 10:20] = -torch.inf
    targets = torch.randint(20, 5000, (70,))
    columns = outline_columns(ReadyLogits(logits), targets)
    outlines = Outlines(**{name: values.numpy() for name, values in columns.items()})
    expected = (logits.double() / temperature).log_softmax(1).gather(1, targets[:, None])[:, 0]
    np.testing.assert_allclose(outlines.logprobs(temperature), expected, atol=2e-3)


@pytest.mark.parametrize(("count", "length"), [(2000, 4), (60, 3000)])
def test_the_sample_is_bounded_and_spread_over_the_data(count, length):
    gaps = SamplerGaps()
    for index in range(count):
        example = Example(np.full(length, index), np.arange(length) >= length - 2)
        part = Part([example], sampler_logprobs=np.zeros(2, np.float32))
        record = EncodedRecord(Row(index, "", {}), "tokens", [part])
        scores = TokenScores(np.full(2, -1, np.float32), np.zeros(2, np.bool_))
        gaps.add(ScoredRecord(record, [scores]), {"index": index}, None)
    indices = [rollout.example.tokens[0] for rollout in gaps.sample()]
    assert 1 < len(indices) <= 256 and (len(indices) - 1) * length < 2**14
    assert min(indices) < count / 2 < max(indices)
    assert gaps.tokens == 2 * count and len(gaps.largest) == 30
