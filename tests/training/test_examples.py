"""Records that become other examples than one each: joined texts, and a chat's replies."""

import json

import pytest
import torch

from tests import models
from tests.chat_templates import reply, tokenizer_with, user
from tests.cli import write_jsonl
from tests.training import plain
from tests.training.plain import metrics, train

JOINED = ['protocol.join=" </s> "', "protocol.window=8", "protocol.bos=never"]


def texts(path, *more):
    rows = [{"text": f"w4 w5 w{n} w7 w8", "topic": topic} for n, topic in enumerate("aab", 20)]
    return write_jsonl(path, [*rows, *more])


@pytest.mark.parametrize(("text", "warned"), [("w9 w9", False), ("w9 <s> w9", True)])
def test_only_the_users_separator_is_a_special_token_without_a_warning(
    llama, tmp_path, text, warned
):
    data = texts(tmp_path / "data.jsonl", {"text": text})
    outcome = train(llama, data, tmp_path / "run", *JOINED, "train.steps=1")
    assert ("special-token" in outcome.stderr) == warned


def test_held_out_groups_are_scored_apart_while_training_texts_are_joined(llama, tmp_path):
    data = texts(tmp_path / "data.jsonl")
    grouped = ["data.group_by=topic", *JOINED[1:]]
    train(llama, data, tmp_path / "run", JOINED[0], *grouped, f"train.valid.held={data}")
    # Three texts of five tokens, two separators and the closing EOS, less the first token.
    assert sum(line["tokens"] for line in metrics(tmp_path / "run")) == 17
    plain.command("eval_ppl", tmp_path / "run/model", data, tmp_path / "eval", *grouped)
    (alone,) = json.loads((tmp_path / "eval/results.json").read_text())["datasets"].values()
    last = metrics(tmp_path / "run")[-1]
    found = [last[f"valid/held/groups/{topic}/loss"] for topic in "ab"]
    assert found == pytest.approx([alone["groups"][topic]["loss"] for topic in "ab"], abs=1e-5)


def test_each_reply_is_learnt_with_its_reasoning_after_the_history_that_it_saw(tmp_path):
    tokenizer = tokenizer_with("qwen3")
    model = models.tiny("llama", vocab_size=len(tokenizer))
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "start")
    chat = [
        *(user("Is it dry?"), reply("Take a coat.", reasoning_content="Fog is damp.")),
        *(user("And boots?"), reply("Those too.", reasoning_content="Mud is deep.")),
    ]
    data = write_jsonl(tmp_path / "data.jsonl", [{"messages": chat}])
    train(tmp_path / "start", data, tmp_path / "run", "data.turns=each")

    losses = []
    for at in (1, 3):
        prompt = tokenizer.apply_chat_template(chat[:at], add_generation_prompt=True).input_ids
        text = tokenizer.apply_chat_template(chat[: at + 1], tokenize=False).rstrip("\n")
        assert chat[at]["reasoning_content"] in text
        ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
        scores = model(input_ids=ids[None, :-1]).logits[0].log_softmax(-1)
        losses.append(-scores.gather(1, ids[1:, None])[len(prompt) - 1 :, 0])
    loss = torch.cat(losses).mean()
    loss.backward()
    (step,) = metrics(tmp_path / "run")
    assert step["loss"] == pytest.approx(loss.item(), abs=1e-5)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
