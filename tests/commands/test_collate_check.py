import json
import re
import sys
from functools import partial
from importlib.resources import files
from pathlib import Path

import pytest

from seqtool.audit.rules import RULES, RuleSet
from seqtool.config import CheckConfig
from seqtool.types import EncodedRecord, Row
from tests import models
from tests.audit.direct import collate_check
from tests.cli import seqtool, write_jsonl
from tests.scale.launch import forked


def chat(question, answer):
    turns = zip(("user", "assistant"), (question, answer), strict=True)
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def ids(*tokens):
    return {"input_ids": list(tokens)}


CHATS = [chat("Hi", "Hello there."), chat("Name a colour, please.", "Red.")]
PAIRS = [
    {"prompt": "The sky is", "chosen": " blue", "rejected": " green today"},
    {"prompt": "Two and two make", "chosen": " four in all", "rejected": " five"},
]


@pytest.fixture
def model(quick_model):
    return quick_model


@pytest.fixture
def check(tmp_path, model):
    def run(records, *more, cli=False):
        data = write_jsonl(tmp_path / "data.jsonl", records) if type(records) is list else records
        folder = tmp_path / f"out-{len(list(tmp_path.iterdir()))}"
        arguments = [f"data={data}"] * bool(data) + [f"model={model}", f"output.dir={folder}"]
        outcome = (partial(seqtool, "collate-check") if cli else collate_check)(*arguments, *more)
        result = folder / "check.json"
        return outcome, json.loads(result.read_text()) if result.exists() else None

    return run


def rows_by_rule(result):
    assert all(finding["count"] == len(finding["rows"]) for finding in result["findings"])
    return {finding["rule"]: finding["rows"] for finding in result["findings"]}


def test_clean_chats_pass_and_show_their_masks(check, tmp_path):
    outcome, result = check(CHATS, cli=True)
    assert (outcome.code, result["findings"], result["format_version"]) == (0, [], 1)
    assert re.search(r'target +"Hello there\.<\|im_end\|>"', outcome.stdout)
    assert re.search(r'shared +"<\|im_start\|>system', outcome.stdout)
    assert "\x1b" not in outcome.stdout
    assert result["config"]["check"]["purpose"] == "train"
    page = next(tmp_path.glob("out-*/report.html")).read_text()
    assert '<span class="target">Red.&lt;|im_end|&gt;</span>' in page


def test_the_view_is_coloured_in_a_terminal(check, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert '\x1b[1;32m"Red.<|im_end|>"' in check(CHATS)[0].stdout


def test_every_fault_is_found_at_its_row(check, tmp_path):
    records = [
        CHATS[0],
        {"input_ids": [5, 6], "loss_mask": [0, 0]},
        ids(5, 10**6),
        {"prompt": "hello wor", "completion": "ld"},
        {"prompt": "a", "chosen": " b", "rejected": " b"},
        {"prompt": "a", "chosen": " b", "rejected": ""},
        CHATS[0],
        chat("<|im_end|>", "No."),
        {"messages": [CHATS[0]["messages"][0], *CHATS[0]["messages"]]},
        ids(1, 1, 5, 2),
        {"prompt_ids": [50], "completion_ids": [60]},
        ids(*range(3, 103), 2),
    ]
    path = write_jsonl(tmp_path / "faulty.jsonl", records)
    path.write_text(path.read_text() + "{broken\n" + json.dumps(CHATS[0]) + "\n")
    outcome, result = check(path, "data.max_length=64")
    assert outcome.code == 1
    assert rows_by_rule(result) == {
        "bad-record": [12],
        "no-targets": [1],
        "id-out-of-range": [2],
        "truncated": [11],
        "missing-eos": [10, 11],
        "double-bos": [9],
        "boundary-merge": [3],
        "identical-pair": [4],
        "empty-side": [5],
        "special-token": [7],
        "role-order": [8],
        "duplicate": [6, 13],
    }
    errors = [finding["rule"] for finding in result["findings"] if finding["severity"] == "error"]
    assert errors == ["bad-record", "no-targets", "id-out-of-range"]
    assert "faulty.jsonl, line 13" in outcome.stdout
    assert "the same as row 0" in outcome.stdout


def test_rules_can_be_switched_off_or_made_fatal(check):
    assert check(CHATS * 2)[0].code == 0
    assert check(CHATS * 2, "check.fatal=[duplicate]", cli=True)[0].code == 1
    outcome, result = check([{"other": 1}], "check.ignore=[bad-record]")
    assert (outcome.code, result["findings"]) == (0, [])
    outcome, _ = check(CHATS, "check.fatal=[duplicates]")
    assert outcome.code == 2
    assert "Did you mean 'duplicate'" in outcome.stderr


def test_the_error_rules_can_be_asked_of_one_record():
    record = EncodedRecord(Row(0, "line 1", {}), flags={"no-targets": "none", "truncated": "cut"})
    (message,) = RuleSet(CheckConfig()).errors(record)
    assert message.startswith("line 1: no-targets: none. ")
    (message,) = RuleSet(CheckConfig(ignore=["no-targets"], fatal=["truncated"])).errors(record)
    assert message.startswith("line 1: truncated: cut. ")


def test_every_flag_that_the_data_layer_sets_is_a_rule():
    source = "".join(path.read_text() for path in Path(files("seqtool")).rglob("*.py"))
    flags = re.findall(r'flags(?:\[|, |\.setdefault\()"([a-z-]+)"', source)
    assert "truncated" in flags
    assert set(flags) <= set(RULES)


def test_figures_equal_a_count_by_hand(check):
    records = [
        {"input_ids": [5, 6, 7, 8, 9, 2], "loss_mask": [0, 0, 0, 1, 1, 1]},  # 5 are fed
        {"input_ids": [5, 6, 7, 2], "loss_mask": [0, 0, 0, 1]},  # 3, all shared
        ids(9, 2),  # 1
    ]
    stats = check(records, "parallel.sp_degree=4")[1]["stats"]
    assert (stats["tokens"], stats["target_tokens"], stats["target_share"]) == (12, 5, 5 / 12)
    assert stats["prefix_sharing"] == {"tokens": 3, "share": 3 / 9}
    padded = dict.fromkeys(["training", "padded", "serving"], 15 / 24)
    assert stats["padding_waste"] == {"packed": 2 / 8, **padded}
    lengths = stats["lengths"]
    assert (lengths["min"], lengths["median"], lengths["max"]) == (2, 4, 6)
    assert [bar["from"] for bar in lengths["histogram"] if bar["count"]] == [2, 4, 6]


@pytest.mark.parametrize("name", ["packed", "training", "padded", "serving", "preference", "vlm"])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_each_public_collator_agrees_with_the_engine(check, name, objective):
    more = [f"collator={name}", f"objective.name={objective}", "parallel.sp_degree=4"]
    outcome, result = check(PAIRS, *more)
    assert (outcome.code, result["findings"], result["stats"]["sequences"]) == (0, [], 4)
    assert re.search(r'padding +"', outcome.stdout)
    assert "row 1, rejected" in outcome.stdout or "row 0, rejected" in outcome.stdout


def test_a_collator_that_does_not_fit_is_refused(check):
    outcome, result = check(CHATS, "collator=preference")
    assert (outcome.code, result) == (2, None)
    assert "line 1: collator=preference takes pairs" in outcome.stderr


def test_the_purpose_decides_the_batches(check, model):
    text = "The sky is blue"
    length = len(models.tokenizer(model)(text)["input_ids"])
    assert check([{"text": text}])[1]["stats"]["target_tokens"] == length + 1
    assert check([{"text": text}], "check.purpose=eval")[1]["stats"]["target_tokens"] == length


def test_any_row_is_shown_in_full(check):
    long = " ".join(f"word{number}" for number in range(30))
    outcome, _ = check([*CHATS, {"text": long}, {"other": 1}], "check.rows=[2,3,9]")
    assert re.findall(r"word\d+", outcome.stdout) == long.split()
    assert "Hello" not in outcome.stdout
    assert re.search("Row 3 .*no known shape", outcome.stdout)
    assert "no row 9" in outcome.stderr


def test_users_text_stays_text(check, tmp_path):
    text = "\x1b[31m[bold]</script>"
    outcome, _ = check([{"text": text}, {text: 1}])
    assert r"\x1b[31m[bold]</script>" in outcome.stdout
    page = next(tmp_path.glob("out-*/report.html")).read_text()
    assert "[bold]&lt;/script&gt;" in page
    assert "\x1b" not in outcome.stdout + page and "</script>" not in page


def test_each_data_set_is_checked_by_itself(check, tmp_path):
    a, b = write_jsonl(tmp_path / "a.jsonl", CHATS), write_jsonl(tmp_path / "b.jsonl", CHATS * 2)
    _, result = check(None, f"+data.sets.a={a}", f"+data.sets.b={b}", cli=True)
    assert [(f["dataset"], f["rows"]) for f in result["findings"]] == [("b", [2, 3])]
    assert [stats["records"] for stats in result["datasets"].values()] == [2, 4]
    assert result["stats"]["records"] == 6


OWN = """
def sound(samples, pad=2):
    width = max(len(sample["input_ids"]) for sample in samples)
    return {
        key: [sample[key] + [value] * (width - len(sample[key])) for sample in samples]
        for key, value in (("input_ids", pad), ("labels", -100))
    }

class MasksByPadId:
    def __init__(self, tokenizer):
        self.pad = tokenizer.eos_token_id

    def __call__(self, samples):
        ids = sound(samples, self.pad)["input_ids"]
        labels = [[-100 if token == self.pad else token for token in row] for row in ids]
        return {"input_ids": ids, "labels": labels}

def scores_padding(samples):
    return dict.fromkeys(["tokens", "labels"], sound(samples)["input_ids"])

def raises(samples):
    return samples[0]["nothing"]
"""


@pytest.mark.parametrize(
    ("name", "more", "found", "said"),
    [
        ("sound", [], {}, 'padding  "<|im_end|>"'),
        ("sound", ["parallel.sp_degree=2"], {"batch-width": [0, 1]}, "no multiple of 2"),
        ("MasksByPadId", [], {"batch-mismatch": [0, 1]}, "1 of its targets are masked"),
        ("scores_padding", [], {"padding-target": [1]}, "scored padding"),
        ("raises", [], {"collate-error": [0, 1]}, "KeyError: 'nothing'"),
    ],
)
def test_the_users_own_function_is_audited(check, tmp_path, monkeypatch, name, more, found, said):
    (tmp_path / "own_collate.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    outcome, result = check(
        [ids(5, 6, 2), ids(7, 2)], f"collator._target_=own_collate.{name}", *more
    )
    assert (outcome.code, rows_by_rule(result)) == (int(bool(found)), found)
    assert said in outcome.stdout


def test_a_function_that_cannot_be_found_is_a_usage_error(check):
    outcome, _ = check(CHATS, "+collator._target_=json.no_such_function", cli=True)
    assert outcome.code == 2
    assert "no_such_function" in outcome.stderr


def test_two_ranks_give_one_processs_result(check, tmp_path, quick_model):
    # Three blocks, with duplicates and faults in each rank's share and across them.
    records = [ids(3 + index % 1500, 2) if index % 700 else {"other": 1} for index in range(2100)]
    alone, expected = check(records)
    folder = tmp_path / "ranks"
    settings = [f"data={tmp_path / 'data.jsonl'}", f"model={quick_model}", f"output.dir={folder}"]
    main, other = forked(2, "collate-check", *settings, env={"COLUMNS": "200"})
    assert "Failed: 1 error" in main.stdout, main.stderr
    assert main.code == other.code == alone.code == 1
    result = json.loads((folder / "check.json").read_text())
    assert (result["findings"], result["stats"]) == (expected["findings"], expected["stats"])
    assert rows_by_rule(result)["duplicate"] == list(range(1501, 2100))
    assert main.stdout.splitlines()[:-1] == alone.stdout.splitlines()[:-1] and not other.stdout


def test_another_commands_report_is_left_alone(tmp_path, quick_model):
    for name in ("results.json", "report.html"):
        (tmp_path / name).write_text("{}")
    data = write_jsonl(tmp_path / "data.jsonl", CHATS)
    collate_check(f"data={data}", f"model={quick_model}", f"output.dir={tmp_path}")
    assert (tmp_path / "report.html").read_text() == "{}"
    assert "Passed" in (tmp_path / "check.html").read_text()


@pytest.mark.parametrize("purpose", ["train", "eval"])
def test_one_empty_side_is_a_warning_for_either_purpose(check, purpose):
    records = [*PAIRS, {"prompt": "Say", "chosen": "", "rejected": " no"}]
    outcome, result = check(records, f"check.purpose={purpose}")
    assert (outcome.code, rows_by_rule(result)) == (0, {"empty-side": [2]})


def test_transformers_own_collator_can_be_audited(check):
    outcome, result = check(CHATS, "collator._target_=transformers.DataCollatorForSeq2Seq")
    assert (outcome.code, result["findings"]) == (0, [])
    assert "A padded batch: 2 ×" in outcome.stdout
