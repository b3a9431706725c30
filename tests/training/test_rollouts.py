"""Rollouts as trainers and servers write them: cut off, masked, or with gaps in their log-probs."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests import field
from tests.cli import read_jsonl, write_jsonl
from tests.training import plain

GRPO = [*plain.SGD, "objective=grpo"]
ADVANTAGE = 0.5 / (0.5**0.5 + 1e-4)  # of the better of two completions with the rewards 1 and 0


@pytest.fixture(scope="module")
def base():
    return field.models() / "base"


def rows_of(name):
    return read_jsonl(field.INPUTS / name)


def first_step(model, rows, folder, *more):
    data = write_jsonl(folder / "rows.jsonl", rows)
    plain.train(model, data, folder / "run", *more)
    return plain.metrics(folder / "run")[0]


def refusal(model, rows, folder, *more):
    data = write_jsonl(folder / "rows.jsonl", rows)
    message = plain.train(model, data, folder / "run", *more, code=2).stderr
    assert not (folder / "run" / "train.json").exists()
    return " ".join(message.split())


@torch.no_grad()
def log_probs(model, prompt, completion):
    ids = torch.tensor([*prompt, *completion])
    logits = model(input_ids=ids[None, :-1]).logits[0]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_reply_that_was_cut_off_gets_no_end_token(base, tmp_path, form):
    from transformers import AutoTokenizer

    rows, data = rows_of("cut-rollout.jsonl"), field.INPUTS / "cut-rollout.jsonl"
    if form == "parquet":
        data = tmp_path / "rows.parquet"
        pq.write_table(pa.Table.from_pylist(rows), data)
    plain.train(base, data, tmp_path / "run", *GRPO)
    tokenizer = AutoTokenizer.from_pretrained(base)
    ended, cut = (len(tokenizer.encode(row["completion"])) for row in rows)
    (line,) = plain.metrics(tmp_path / "run")
    assert line["tokens"] == ended + 1 + cut
    assert line["loss"] == pytest.approx(ADVANTAGE * (cut - ended - 1) / line["tokens"])


def test_what_a_tool_wrote_is_no_target(base, tmp_path):
    line = first_step(base, rows_of("tool-mask.jsonl"), tmp_path, *GRPO)
    assert line["tokens"] == 5
    assert line["loss"] == pytest.approx(-ADVANTAGE * (3 - 2) / 5)


def test_an_unread_mask_stops_training_until_it_is_mapped_or_ignored(base, tmp_path):
    (row,) = rows_of("tool-mask.jsonl")
    row["by_model"] = row.pop("tool_mask")
    for more in ([], ["data.on_error=skip"]):
        message = refusal(base, [row], tmp_path, *GRPO, *more)
        assert "line 1: unread-column: 'by_model'" in message
        assert "data.columns.loss_mask" in message and "check.ignore=[unread-column]" in message
    data = tmp_path / "rows.jsonl"
    plain.command("collate_check", base, data, tmp_path / "check", "objective=grpo", code=1)
    plain.command("score_logprobs", base, data, tmp_path / "scores")
    for setting, targets in {
        "data.columns.loss_mask=by_model": 5,
        "check.ignore=[unread-column]": 8,
    }.items():
        plain.train(base, data, tmp_path / str(targets), *GRPO, setting)
        assert plain.metrics(tmp_path / str(targets))[0]["tokens"] == targets


def as_whole_sequence(row):
    mask = [0] * len(row["prompt_ids"]) + row["completion_mask"]
    ids = row["prompt_ids"] + row["completion_ids"]
    return {"input_ids": ids, "loss_mask": mask, "reward": row["reward"]}


def as_rollout(row):
    ids = row["prompt_ids"] + row["completion_ids"]
    return {"input_ids": ids, "action_mask": row["completion_mask"], "reward": row["reward"]}


@pytest.mark.parametrize("form", [dict, as_whole_sequence, as_rollout])
def test_a_masked_rollout_counts_in_its_groups_advantages(base, tmp_path, form):
    rows = [form(row) for row in rows_of("masked-rollout.jsonl")[::-1]]
    line = first_step(base, rows, tmp_path, *GRPO)
    assert line["loss"] == pytest.approx(-0.57725, abs=1e-5)
    assert line["tokens"] == 11


def test_a_masked_row_without_rewards_is_still_an_error(base, tmp_path):
    assert "line 3: no-targets" in refusal(base, rows_of("masked-rollout.jsonl"), tmp_path)


def test_a_null_log_prob_gives_its_token_a_ratio_of_1(base, tmp_path):
    (row,) = rows_of("null-logprob.jsonl")
    line = first_step(base, [row], tmp_path, *GRPO)
    model = plain.load(base)
    ours = torch.cat([log_probs(model, row["prompt_ids"], ids) for ids in row["completion_ids"]])
    ratios = (ours + 6).exp()
    ratios[1] = 1
    advantages = ADVANTAGE * torch.tensor([1, 1, 1, -1, -1])
    losses = -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    assert line["ratio"] == pytest.approx(ratios.mean().item(), abs=1e-5)
    assert line["loss"] == pytest.approx(losses.mean().item(), abs=1e-5)
    assert plain.record(tmp_path / "run")["result"]["missing_logprobs"] == 1

    plain.command("score_logprobs", base, tmp_path / "rows.jsonl", tmp_path / "scores")
    summary = plain.record(tmp_path / "scores", "run.json")["summary"]
    gap = (ours[[0, 2, 3, 4]] + 6).abs().mean().item()
    assert summary["sampler_mean_gap"] == pytest.approx(gap, abs=1e-5)
    assert summary["flags"] == {"missing-logprob": 1}


def test_completions_that_are_all_alone_are_refused(base, tmp_path):
    rows = [{"prompt_ids": [50 + n], "completion_ids": [9, 0], "reward": n} for n in range(3)]
    assert "objective.group_column" in refusal(base, rows, tmp_path, *GRPO)
    checked = plain.command(
        "collate_check", base, tmp_path / "rows.jsonl", tmp_path / "check", "objective=grpo", code=1
    )
    assert "objective.group_column" in checked.stdout
    (finding,) = plain.record(tmp_path / "check", "check.json")["findings"]
    assert (finding["rule"], finding["severity"]) == ("bad-grouping", "error")


def test_sft_learns_only_the_right_completion_of_a_labelled_group(llama, tmp_path):
    row = {"prompt": "w4", "completions": [" w5 w6 w7", " w8"], "label": 1}
    line = first_step(llama, [row], tmp_path, *plain.SGD)
    expected = -log_probs(plain.load(llama), [4], [8, plain.EOS]).mean().item()
    assert (line["tokens"], line["loss"]) == (2, pytest.approx(expected, abs=1e-5))


@pytest.mark.parametrize(
    ("settings", "beta"),
    [
        ("objective.name=simpo", 2),
        ("objective=simpo", 2),
        ("objective=dpo objective.name=simpo", 2),
        ("objective=simpo objective.beta=0.1", 0.1),
    ],
)
def test_simpo_has_its_own_beta_however_it_is_chosen(llama, tmp_path, settings, beta):
    (pair,) = plain.pairs(1)
    line = first_step(llama, [pair], tmp_path, *plain.SGD, *settings.split())
    model = plain.load(llama)
    with torch.no_grad():
        chosen, rejected = (plain.side_log_probs(model, pair, s) for s in ("chosen", "rejected"))
    loss = -torch.nn.functional.logsigmoid(beta * (chosen.mean() - rejected.mean()) - 0.5)
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_grpo_chosen_by_its_name_has_no_kl_penalty(base, tmp_path):
    line = first_step(base, rows_of("tool-mask.jsonl"), tmp_path, *plain.SGD, "objective.name=grpo")
    assert "kl" not in line
    assert plain.record(tmp_path / "run")["provenance"]["settings"]["objective.beta"] == 0


def test_an_unfinished_run_keeps_the_beta_that_earlier_releases_gave_it(
    llama, pairs, tmp_path, sigterm_in_step
):
    settings = [*plain.FOUR_STEPS, "objective.name=simpo"]
    plain.train(llama, pairs, tmp_path / "whole", *settings, "objective.beta=0.1")
    sigterm_in_step(2)
    plain.train(llama, pairs, tmp_path / "run", *settings, "objective.beta=0.1", code=143)
    assert "Resumed after step 2" in plain.train(llama, pairs, tmp_path / "run", *settings).stderr
    plain.assert_same_run(tmp_path / "run", tmp_path / "whole")
    finished = plain.train(llama, pairs, tmp_path / "run", *settings, code=2)
    assert "objective.beta: was 0.1, is now 2.0" in finished.stderr
