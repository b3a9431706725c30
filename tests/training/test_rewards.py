"""How GRPO reads rewards, and what it and distillation refuse before any weights load."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from seqtool.engine.engine import Engine
from seqtool.training import model as training_model
from tests import models
from tests.cli import write_jsonl
from tests.training import losses, plain

GRPO = [*plain.SGD, "objective=grpo", "train.batch_size=16"]
GROUPS = [
    {"prompt": "w4 w5", "completions": [" w6", " w7 w8", " w9"], "rewards": [1, 0, 0.5]},
    {"prompt": "w4 w6", "completions": [" w6 w3", " w7"], "rewards": [2, 5]},
    {"prompt": "w9", "completions": [" w6", " w7", " w8"], "rewards": [0.1, 0.1, 0.1]},
]
SINGLES = [
    {"prompt": group["prompt"], "completion": completion, "reward": reward}
    for group in GROUPS
    for completion, reward in zip(group["completions"], group["rewards"], strict=True)
]


def rollouts(group):
    """As ColossalAI has them: padded, and with a list around each reward."""
    sides = [losses.side({**group, "x": side}, "x") for side in group["completions"]]
    rows = [(prompt + reply + [0] * (3 - len(reply)), len(reply)) for prompt, reply in sides]
    return {
        "input_ids": [ids for ids, _ in rows],
        "attention_mask": [[int(token > 0) for token in ids] for ids, _ in rows],
        "action_mask": [[int(at < count) for at in range(3)] for _, count in rows],
        "reward": [[reward] for reward in group["rewards"]],
    }


def advantages(group):
    rewards = torch.tensor(group["rewards"], dtype=torch.float64)
    return {
        **group,
        "advantages": ((rewards - rewards.mean()) / (rewards.std() + 1e-4))
        .round(decimals=9)
        .tolist(),
    }


@pytest.fixture(scope="module")
def expected(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("groups")
    outcome = plain.train(llama, write_jsonl(root / "groups.jsonl", GROUPS), root / "run", *GRPO)
    assert "In 1 of 3 groups all rewards are equal" in outcome.stderr
    return plain.metrics(root / "run")[0]


def test_the_figures(expected):
    assert expected["reward"] == pytest.approx(8.8 / 8) and expected["examples"] == 3
    assert (expected["ratio"], expected["clip_share"]) == (1, 0) and "kl" not in expected


@pytest.mark.parametrize("form", ["singles", "csv", "parquet", "rollouts", "advantages", "renamed"])
def test_other_forms_give_the_same_update(llama, expected, tmp_path, form):
    data, more = tmp_path / f"rows.{form if form in ('csv', 'parquet') else 'jsonl'}", []
    if form == "csv":
        rows = (";".join(map(str, row.values())) for row in SINGLES)
        data.write_text("\r\n".join(["Prompt;Completion;Reward", *rows]))
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(SINGLES), data)
    elif form == "renamed":
        write_jsonl(data, [{**g, "rewards": "stale", "judge": {"x": g["rewards"]}} for g in GROUPS])
        more = ["objective.reward_column=judge.x"]
    else:
        made = {"rollouts": map(rollouts, GROUPS), "advantages": map(advantages, GROUPS)}
        write_jsonl(data, list(made.get(form, SINGLES[::2] + SINGLES[1::2])))
    assert "unread" not in plain.train(llama, data, tmp_path / "run", *GRPO, *more).stderr
    (line,) = plain.metrics(tmp_path / "run")
    for key in ("loss", "grad_norm", "reward"):
        assert line[key] == pytest.approx(expected[key], abs=1e-6)
    result = json.loads((tmp_path / "run" / "train.json").read_text())["result"]
    assert (result["groups"], result["equal_reward_groups"]) == (3, 1)


def test_clip_share_ratio_and_kl(llama, tmp_path):
    other, (group, *_) = plain.save_model(tmp_path / "other", seed=1), losses.groups()
    more = [*GRPO, "objective.beta=0.1", f"reference={other}"]
    plain.train(llama, write_jsonl(tmp_path / "rows.jsonl", [group]), tmp_path / "run", *more)
    ours, theirs = (
        torch.cat(
            [losses.log_probs(model, group["prompt_ids"], c) for c in group["completion_ids"]]
        )
        for model in map(plain.load, (llama, other))
    )
    ratio, gap = (
        (ours - torch.tensor([v for own in group["action_log_probs"] for v in own])).exp(),
        theirs - ours,
    )
    lengths = torch.tensor(list(map(len, group["completion_ids"])))
    gains = torch.tensor(advantages(group)["advantages"]).repeat_interleave(lengths) > 0
    clipped = torch.where(gains, ratio > 1.2, ratio < 0.8)
    assert clipped[gains].any() and clipped[~gains].any() and not clipped.all()
    figures = {"ratio": ratio, "clip_share": clipped.double(), "kl": (gap.exp() - gap - 1) * ratio}
    (line,) = plain.metrics(tmp_path / "run")
    for key, values in figures.items():
        assert line[key] == pytest.approx(values.mean().item(), abs=1e-5)


def test_a_groups_prompt_is_computed_once_and_a_large_group_is_divided(
    llama, tmp_path, monkeypatch
):
    sizes, usual = [], Engine.loss_inputs
    monkeypatch.setattr(
        Engine, "loss_inputs", lambda e, b, *a: sizes.append(b.input_ids.numel()) or usual(e, b, *a)
    )
    replies = [[first] * 10 for first in range(10, 18)]
    group = {"prompt_ids": [5] * 100, "completion_ids": replies, "rewards": list(range(8))}
    data = write_jsonl(tmp_path / "rows.jsonl", [group])
    plain.train(llama, data, tmp_path / "one", *GRPO)
    plain.train(llama, data, tmp_path / "two", *GRPO, "collator.max_tokens=136")
    assert sizes == [100 + 8 * 9, 136, 136]


@pytest.fixture
def refusal(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(training_model, "load_model", lambda *_: pytest.fail("it loads"))

    def run(rows, *more):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        return " ".join(plain.train(llama, data, tmp_path / "run", *more, code=2).stderr.split())

    return run


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rewards": None}, "needs 'rewards' or 'advantages'"),
        ({"rewards": [1, 2]}, "'rewards' has 2 values for 3 completions"),
        ({"rewards": [1, None, 2]}, "'rewards' must hold finite numbers"),
        ({"rewards": ["good", "bad", "bad"]}, "'rewards' must hold finite numbers"),
        ({"advantages": [1, 1e60, 2]}, "'advantages' must hold finite numbers"),
        ({"reward": 1}, "it has both 'rewards' and 'reward'"),
        ({"action_log_probs": [[-1], [-1], [-1]]}, "needs the ids that were sampled"),
        ({"completions": None, "chosen": " w3", "rejected": " w4"}, "this is a pair record"),
    ],
)
def test_a_record_that_grpo_cannot_use(refusal, change, cause):
    found = refusal([GROUPS[1], GROUPS[0] | change], *GRPO)
    assert "line 2" in found and cause in found


def test_a_lone_reward_whose_prompt_is_cut(refusal):
    row = {"input_ids": [3, 4, 5, 6, 7, 8, 9], "action_mask": [1], "reward": 1}
    assert "cannot be told" in refusal([row], *GRPO, "data.max_length=5", "data.truncate=left")


@pytest.mark.parametrize("value", [-9999, 0.7])
def test_a_samplers_log_prob_that_cannot_be_one(refusal, value):
    row = {"prompt_ids": [3], "completion_ids": [9], "advantage": 1, "action_log_probs": [value]}
    assert f"has {value}, which no sampled token" in refusal([row], *GRPO)


def checked(model, rows, folder, *more):
    data = write_jsonl(folder / "rows.jsonl", rows)
    outcome = plain.command("collate_check", model, data, folder, "objective=grpo", *more)
    return " ".join(outcome.stderr.split())


def test_a_token_across_the_prompts_end_does_not_split_its_group(tmp_path):
    replies = {"56": 1, "56.": 1, "\nno": 0, "\nidea": 0}
    rows = [{"prompt": "7 x 8 = ", "completion": text, "reward": r} for text, r in replies.items()]
    rows.append({"prompt": "Alone", "completion": " here", "reward": 1})
    assert "In 1 of 2 groups all rewards are equal" in checked(models.GPT2, rows, tmp_path)


def test_chats_with_several_turns_can_name_their_group(tmp_path):
    def chat(question, answer, reward):
        turns = zip(["user", "assistant"] * 2, ["hi", "hello", question, answer], strict=True)
        messages = [{"role": role, "content": text} for role, text in turns]
        return {"messages": messages, "reward": reward, "task": question}

    rows = [
        chat(question, answer, question == "easy")
        for question in ("easy", "hard")
        for answer in "ab"
    ]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    refused = plain.train(models.SMOL_INSTRUCT, data, tmp_path / "run", "objective=grpo", code=2)
    assert "the first reply is the same in every chat" in " ".join(refused.stderr.split())
    for setting in ("data.turns=last", "objective.group_column=task"):
        found = checked(models.SMOL_INSTRUCT, rows, tmp_path, setting)
        assert "In 2 of 2 groups" in found


def test_settings_that_cannot_work(refusal, llama):
    rows = plain.pairs(2)
    assert "needs a teacher" in refusal(rows, "objective=distill")
    assert "uses no reference as it is set" in refusal(GROUPS, *GRPO, f"reference={llama}")
    assert "objective.beta must be above 0" in refusal(rows, "objective=dpo", "objective.beta=0")
    empty = [rows[0] | {"rejected": ""}]
    assert "rejected side has no target" in refusal(
        empty, "objective=simpo", "data.append_eos=false"
    )


@pytest.mark.parametrize(
    ("scoring", "training", "cause"),
    [
        ("data.append_eos=true", "", "it has no top-k"),
        ("score.top_k=2", "", "data.append_eos: false there, true here"),
        ("score.top_k=2 data.append_eos=true data.limit=1", "", "lacks 1 of the records"),
        ("score.top_k=2 score.temperature=2", "", "score.temperature=2"),
        ("score.top_k=2", "objective.reverse=true", "objective.reverse needs"),
    ],
)
def test_a_stored_teacher_that_does_not_fit(refusal, llama, tmp_path, scoring, training, cause):
    data = write_jsonl(tmp_path / "scored.jsonl", plain.pairs(2))
    plain.command("score_logprobs", llama, data, tmp_path / "scores", *scoring.split())
    more = ["objective=distill", f"objective.reference_scores={tmp_path}/scores", *training.split()]
    assert cause in refusal(plain.pairs(2), *more)
