import itertools
import shlex
import subprocess
import sys

import pytest

from seqtool.config import Columns, DataConfig
from seqtool.data.cells import TableCells
from seqtool.data.records.shapes import check_shapes
from seqtool.errors import DataError
from seqtool.types import NotRead, Row
from tests import field
from tests.cli import read_jsonl, seqtool
from tests.data.tools import chatml, encode, rows, windows

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SENTENCES = """item,condition,sentence
1,gp,The horse raced past the barn fell.
1,ctl,The horse that was raced past the barn fell.
2,gp,"While Anna dressed, the baby didn't cry."
"""


def refusal(records, **columns):
    with pytest.raises(DataError) as caught:
        check_shapes(rows(records), DataConfig(columns=Columns(**columns)))
    return str(caught.value)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (TableCells(item="1", condition="gp", sentence="It fell."), "text=sentence"),
        ({"url": "http://" + "a" * 50, "kind": "gp", "stimulus": "It fell."}, "text=stimulus"),
        ({"doc": {"body": "It fell."}, "prompt_id": "a"}, "text=doc.body"),
        ({"question": "Q?", "answer": "A", "id": "7"}, "prompt=question completion=answer"),
        (TableCells(question="2+2?", answer="4"), "prompt=question completion=answer"),
        ({"input": "Q?", "target": "A"}, "prompt=input completion=target"),
        ({"inputs": "Q?", "targets": "A"}, "prompt=inputs completion=targets"),
        ({"input": "Q?", "output": "A"}, "prompt=input completion=output"),
        ({"prompt": "Q?", "canonical": "A"}, "completion=canonical"),
        ({"instruction": "Q?", "input": "x", "answer": "A"}, "completion=answer"),
        ({"input": TURNS[:1], "ideal_reply": "A"}, "prompt=input completion=ideal_reply"),
        ({"dialog": TURNS, "question": "Hi", "answer": "Hello"}, "messages=dialog"),
        ({"data": TURNS, "source": "web"}, "messages=data"),
        ({"dialog": ["Hi", "Hello"], "act": [2, 3]}, "messages=dialog"),
        ({"token_ids": [5, 6, 7], "source": "web"}, "input_ids=token_ids"),
        ({"ids": [5, 6, 7], "mask": [0, 1, 1]}, "input_ids=ids loss_mask=mask"),
        (TableCells(encoded="[5, 6, 7]"), "input_ids=encoded"),
        ({"query_ids": [5], "response_ids": [6]}, "prompt=query_ids completion=response_ids"),
        ({"prompt_ids": [5], "response_ids": [6]}, "completion=response_ids"),
        ({"prefix": "A", "s_good": "A b", "s_bad": "A c"}, "chosen=s_good rejected=s_bad"),
        (
            {"question": "Q?", "response_chosen": "a", "response_rejected": "b"},
            "prompt=question chosen=response_chosen rejected=response_rejected",
        ),
        (
            {"query": "Q?", "choices": ["a", "b"], "gold": 1},
            "prompt=query completions=choices label=gold",
        ),
        (
            {"question": "Q?", "choices": {"label": ["A"], "text": ["an ant"]}, "answerKey": "A"},
            "prompt=question completions=choices.text",
        ),
        ({"ctx": "A", "endings": ["b", "c"], "label": "1"}, "prompt=ctx completions=endings"),
    ],
)
def test_the_refusal_gives_the_setting_that_reads_the_record(record, expected):
    message = refusal([record] * 3)
    assert message == f"data.jsonl, line 1: {encode(record).error}"
    settings = " ".join(f"data.columns.{each}" for each in expected.split())
    assert message.endswith(f" set {settings}")
    assert "Did you mean" not in message and "on_error" not in message
    columns = dict(each.split("=") for each in expected.split())
    assert encode(record, chatml, columns=columns).parts[0].num_targets


def test_settings_that_are_given_stand_unless_they_name_nothing():
    record = {"q": "Q?", "a": "Yes"}
    assert refusal([record], prompt="q").endswith(" set data.columns.completion=a")
    wrong = refusal([{"instruction": "Say it."}], text="question")
    assert wrong.endswith(" set data.columns.text=instruction") and "Did you mean" not in wrong


def test_half_of_a_shape_can_only_be_read_alone():
    message = refusal([{"prompt": "Q?", "label": True}])
    assert "no 'completion'" in message
    assert message.endswith("To read 'prompt' alone, set data.columns.text=prompt")


def test_a_name_with_a_space_is_quoted():
    message = refusal([{"my text": "It fell."}])
    assert shlex.split(message.rpartition(" set ")[2]) == ['data.columns.text="my text"']


def test_skipped_cells_go_by_their_names():
    record = dict.fromkeys(("item", "sentence"), NotRead.CELL)
    assert refusal([record]).endswith(" set data.columns.text=sentence")


def test_no_setting_is_offered_where_none_would_do():
    assert "no data.columns setting would" in refusal([{"x": 1.5, "y": 2.5}])


def test_an_ambiguous_file_is_refused_too():
    assert "data.columns.text=text" in refusal([{"text": "a", "messages": TURNS}])


@pytest.mark.parametrize("other", [{"text": "a"}, {"text": 7}, {"text": None}])
def test_one_row_with_a_shapes_keys_leaves_the_others_to_the_run(other):
    unreadable = Row(0, "line 0", {}, "not valid JSON")
    source = iter([unreadable, *rows([{"x": "a"}, other, {"x": "b"}])])
    check_shapes(source, DataConfig())
    assert [row.fields for row in source] == [{"x": "b"}]


@pytest.mark.parametrize(("size", "most"), [(0, 1000), (2**20, 9)])
def test_only_the_first_rows_are_read(size, most):
    numbers = itertools.count()
    endless = (Row(n, f"line {n}", {"x": "a"}, size=size) for n in numbers)
    with pytest.raises(DataError, match="line 0"):
        check_shapes(endless, DataConfig())
    assert next(numbers) == most


def test_a_table_of_sentences_is_refused_without_torch(tmp_path):
    (tmp_path / "sentences.csv").write_text(SENTENCES)
    program = """
import sys
from seqtool.config import DataConfig
from seqtool.data.readers import read_rows
from seqtool.data.records.shapes import check_shapes
data = DataConfig(path=sys.argv[1])
try:
    check_shapes(read_rows(data), data)
except ValueError as error:
    print(error, sorted({"torch", "transformers"} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", program, str(tmp_path / "sentences.csv")]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "sentences.csv, line 2: " in printed
    assert printed.endswith(" set data.columns.text=sentence []\n")


def test_a_servers_rollout_is_read_with_its_prompt():
    for record in read_jsonl(field.INPUTS / "server-rollouts.jsonl"):
        result = encode(record)
        (part,) = result.parts
        ids = record["prompt_token_ids"] + record["token_ids"]
        assert windows(part) == [(ids, record["token_ids"])] and not result.flags
        assert part.sampler_logprobs.tolist() == pytest.approx(record["logprobs"])


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"lead": [5, 6], "token_ids": [7, 8]}, "Both 'token_ids' and 'lead' may hold token ids"),
        ({"question": "Q?", "token_ids": [7, 8]}, "it needs the ids of 'question' beside it"),
        ({"prompt": "Q?", "output_ids": [7, 8]}, "it needs the ids of 'prompt' beside it"),
        ({"prompt_token_ids": [5, 6], "outputs": [{"ids": [7]}]}, "only a prompt's ids"),
    ],
)
def test_no_setting_is_offered_that_would_drop_a_prompt(record, expected):
    message = refusal([record])
    assert expected in message and " set data.columns." not in message


def test_a_mask_of_padding_is_not_offered_as_the_targets():
    message = refusal([{"ids": [5, 6, 0], "pad_mask": [0, 0, 1]}])
    assert message.endswith(" set data.columns.input_ids=ids")


def test_a_start_token_that_the_model_lacks_is_no_fault_of_the_record(tmp_path):
    model = field.models() / "start-outside"
    given = "eval-ppl", f"+data={field.DOCS}", f"model={model}", f"output.dir={tmp_path}"
    for more in ([], ["data.on_error=skip"]):
        outcome = seqtool(*given, *more)
        message = " ".join(outcome.stderr.split())
        assert outcome.code == 2 and "Mend the record" not in message
        assert "'<|stop|>', which is put before the text" in message
        assert "model.tokenizer" in message and "protocol.bos=never" in message
    assert seqtool(*given, "protocol.bos=never").code == 0
