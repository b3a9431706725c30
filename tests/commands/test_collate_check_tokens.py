"""Token rows and dumped batches in a file get the rules that work from tokens alone."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import DataCollatorWithFlattening

from tests.audit.test_check_batches import CHATS, family, found, padded, sample, samples
from tests.cli import seqtool, write_jsonl
from tests.commands.test_collate_check import check, rows_by_rule  # noqa: F401
from tests.data.tools import encode

SOUND = samples("chatml")
UNMASKED = {"input_ids": SOUND[0]["input_ids"]}
CUT = sample(CHATS[2], "chatml", limit=-4)
INSTRUCTED = [sample([{"role": "system", "content": "Be brief."}, *c], "chatml") for c in CHATS]
JOINED = {key: INSTRUCTED[0][key] + INSTRUCTED[1][key] for key in ("input_ids", "labels")}
SHIFTED = {"input_ids": SOUND[1]["input_ids"][:-1], "labels": SOUND[1]["labels"][1:]}


@pytest.fixture
def model(tiny_model):
    """What `check` runs on. The rows hold ids of the whole vocabulary."""
    return tiny_model


def dumped(batch):
    return {key: values.tolist() for key, values in batch.items()}


def test_token_rows_are_judged_by_their_tokens(check):  # noqa: F811
    text = {"input_ids": list(range(100, 130))}
    outcome, result = check([SOUND[1], UNMASKED, CUT, JOINED, SHIFTED, text])
    assert (outcome.code, result["passed"]) == (1, False)
    assert rows_by_rule(result) == {
        "prompt-target": [1],
        "missing-eos": [2],
        "cross-document": [3],
        "shifted-labels": [4],
    }
    assert "assistant_only_loss=True" in outcome.stdout
    assert check([UNMASKED])[0].code == 1
    assert check([UNMASKED], "check.ignore=[prompt-target]")[1]["passed"]


def test_dumped_batches_are_judged_row_by_row(check):  # noqa: F811
    whole = {"input_ids": UNMASKED["input_ids"], "labels": UNMASKED["input_ids"]}
    batches = [
        padded(SOUND, "chatml"),
        DataCollatorWithFlattening(return_seq_idx=True)(INSTRUCTED),
        padded([SOUND[1], whole, CUT], "chatml"),
        padded([SOUND[1], sample(CHATS[0], "chatml", limit=4), SHIFTED], "chatml"),
    ]
    outcome, result = check([dumped(batch) for batch in batches[:2]])
    assert (outcome.code, result["findings"], result["stats"]["sequences"]) == (0, [], 6)
    outcome, result = check([dumped(batch) for batch in batches])
    assert rows_by_rule(result) == {
        "prompt-target": [2],
        "missing-eos": [2],
        "no-targets": [3],
        "shifted-labels": [3],
    }
    assert outcome.code == 1 and "in sequence 2, the last reply has no end token" in outcome.stdout


def by_side(chosen, rejected):
    batch = {}
    for side, rows in (("chosen", chosen), ("rejected", rejected)):
        batch |= {f"{side}_{key}": ids for key, ids in dumped(padded(rows, "chatml")).items()}
    return batch


def with_shift_labels(batch):
    labels = batch.pop("labels")
    return batch | {"shift_labels": [[*row[1:], -100] for row in labels]}


def test_a_dumped_batch_has_the_findings_of_a_live_one():
    flat = dumped(DataCollatorWithFlattening()(SOUND))
    unpaired = dumped(padded(SOUND, "chatml")) | {"label": [True, False, True]}
    unpaired["KL_completion_mask"] = unpaired["attention_mask"]
    cases = [
        (by_side(SOUND, SOUND[::-1]), []),
        (by_side(SOUND[:1], [CUT]) | {"chosen": ["Red."], "rejected": ["One"]}, ["missing-eos"]),
        (unpaired, []),
        (with_shift_labels(dumped(padded(SOUND, "chatml"))), []),
        (with_shift_labels(dict(flat)), []),
        (flat, []),
        (flat | {"attention_mask": [[1] * len(flat["labels"][0])]}, ["cross-document"]),
    ]
    for batch, rules in cases:
        record = encode(batch, family("chatml"), "train")
        assert (record.error, list(record.flags)) == (None, rules)
        assert list(found(batch, family("chatml"))) == rules


def test_a_file_may_hold_batches_of_pairs(check, tmp_path):  # noqa: F811
    batches = [by_side(SOUND, SOUND[::-1]), by_side(SOUND[:1], [CUT])]
    pq.write_table(pa.Table.from_pylist(batches), tmp_path / "pairs.parquet")
    _, result = check(tmp_path / "pairs.parquet")
    assert (rows_by_rule(result), result["stats"]["sequences"]) == ({"missing-eos": [1]}, 8)
    assert sorted(result["stats"]["columns"]["read"]) == sorted(batches[0])
    pair = {"prompt": "The sky is", "chosen": " blue", "rejected": " green"}
    assert encode(pair | batches[1], family("chatml"), "train").shape == "pair"


def test_a_clean_file_leaves_out_what_fails_the_audit(check, tmp_path):  # noqa: F811
    check([SOUND[1], UNMASKED], "check.write_clean=true")
    (clean,) = tmp_path.glob("out-*/clean.jsonl")
    assert json.loads(clean.read_text()) == SOUND[1]


def test_train_follows_a_rows_own_masks_and_refuses_a_whole_batch(tiny_model, tmp_path):
    def train(name, rows):
        data = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        settings = [f"data={data}", f"model={tiny_model}", f"output.dir={tmp_path / name}"]
        return seqtool("train", *settings, "train.steps=1", "data.on_error=skip")

    outcome = train("rows", [UNMASKED, JOINED])
    assert outcome.code == 0 and "prompt-target" in outcome.stderr
    (data_set,) = json.loads((tmp_path / "rows/train.json").read_text())["datasets"].values()
    assert data_set["skipped_rows"] == []
    assert [finding["severity"] for finding in data_set["findings"]] == ["warning", "warning"]

    outcome = train("batch", [dumped(padded(SOUND, "chatml"))])
    assert outcome.code != 0 and "line 1: the row holds a whole batch" in outcome.stderr


@pytest.mark.parametrize("purpose", ["score", "eval"])
def test_scoring_takes_no_batch_and_judges_no_mask(purpose):
    assert "whole batch" in encode(dumped(padded(SOUND, "chatml")), family("chatml"), purpose).error
    assert encode(UNMASKED, family("chatml"), purpose).flags == {}


def test_a_turn_may_end_with_another_token_than_eos():
    assert encode(sample(CHATS[1], "gemma"), family("gemma"), "train").flags == {}


def test_a_rollout_that_says_it_was_cut_needs_no_end_token():
    start = CUT["labels"].count(-100)
    rollout = {"prompt_ids": CUT["input_ids"][:start], "completion_ids": CUT["input_ids"][start:]}
    assert list(encode(rollout, family("chatml"), "train").flags) == ["missing-eos"]
    assert encode(rollout | {"finish_reason": "length"}, family("chatml"), "train").flags == {}


def test_a_collator_class_takes_keywords_and_the_masks_are_said_to_be_ours(check):  # noqa: F811
    flatten = "collator._target_=transformers.DataCollatorWithFlattening"
    outcome, result = check(SOUND, flatten)
    assert result["passed"] and "were seqtool's own" in outcome.stdout
    outcome, result = check(SOUND, flatten, "collator.args.return_position_ids=false")
    assert "without position_ids" in outcome.stdout and not result["passed"]
    outcome, _ = check(SOUND, "collator._target_=json.dumps", "collator.args.indent=1")
    assert outcome.code == 2 and "keywords for a class" in outcome.stderr
    outcome, _ = check(SOUND, "collator.args.indent=1")
    assert "no effect without collator._target_" in outcome.stderr
    assert "seqtool's own" not in outcome.stdout


def test_a_rollout_without_an_end_token_was_cut_unless_it_says_otherwise():
    def flags(row, **settings):
        settings["also_read"] = ("reward", "action_log_probs")
        return list(encode(row | {"reward": 1}, family("chatml"), "train", **settings).flags)

    start = CUT["labels"].count(-100)
    chat = {"prompt_ids": CUT["input_ids"][:start], "completion_ids": CUT["input_ids"][start:]}
    text = {"prompt_ids": [500, 501], "completion_ids": [502, 503]}
    for rollout in (chat, text):
        assert flags(rollout) == []
        assert flags(rollout | {"finish_reason": "stop"}) == ["missing-eos"]
    masked = {"completion_ids": [502, family("chatml").eos_token_id], "completion_mask": [1, 0]}
    assert flags(text | masked) == ["missing-eos"]
    columns = {"completion": "choices.0.ids"}
    for reason, rules in {"length": [], "stop": ["missing-eos"]}.items():
        nested = {"prompt": [500, 501], "choices": [{"ids": [502, 503], "finish_reason": reason}]}
        assert flags(nested, columns=columns) == rules
