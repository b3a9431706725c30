"""Saved responses, in the layouts of vLLM's, SGLang's and OpenAI's schemas."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seqtool.config import Columns, DataConfig
from seqtool.data.readers.reading import read_rows
from seqtool.data.records.shapes import check_shapes
from seqtool.data.records.unread import column_use
from seqtool.errors import DataError
from tests.data.tools import encode, encoder, rows, spelled, windows

PROMPT, IDS, LOGPROBS = [464, 6766, 318], [4171, 13, 198], [-1.5, -0.25, -2.0]
EOS = 50256
USAGE = {"prompt_tokens": 3, "completion_tokens": 3, "total_tokens": 6}
WITH_IDS = {"prompt_token_ids": PROMPT, "token_ids": IDS}


def spelt(ids):
    return [f"token_id:{token}" for token in ids]


def completion(tokens=("a", "b", "c"), logprobs=LOGPROBS, **more):
    listing = {
        "text_offset": list(range(len(tokens))),
        "token_logprobs": logprobs,
        "tokens": list(tokens),
        "top_logprobs": None,
    }
    choice = {"index": 0, "text": "abc", "logprobs": listing, "finish_reason": "stop"}
    choice |= {"stop_reason": None, "prompt_logprobs": None} | more
    return {"id": "cmpl-1", "object": "text_completion", "choices": [choice], "usage": USAGE}


def chat_choice(tokens="abc", logprobs=LOGPROBS, **more):
    content = [
        {"token": token, "logprob": value, "bytes": [97], "top_logprobs": []}
        for token, value in zip(tokens, logprobs, strict=True)
    ]
    message = {"role": "assistant", "content": "abc", "tool_calls": []}
    return {"message": message, "logprobs": {"content": content}, "finish_reason": "stop"} | more


def chat(*choices, **more):
    return {"id": "c-1", "object": "chat.completion", "choices": choices, "usage": USAGE} | more


def batch_line(body, status=200, error=None):
    response = {"status_code": status, "request_id": "r", "body": body}
    return {"id": "b-1", "custom_id": "q-1", "response": response, "error": error}


def candidates(spell):
    """vLLM's engine gives the sampled token beside the likeliest, by id."""
    pairs = zip(IDS, LOGPROBS, strict=True)
    return [{"7": spell(-0.1), str(token): spell(value)} for token, value in pairs]


def request_output(spell):
    output = {"index": 0, "text": "abc", "token_ids": IDS, "cumulative_logprob": -3.75}
    output |= {"logprobs": candidates(spell), "finish_reason": "stop"}
    return {"request_id": "0", "prompt": "The sky", "prompt_token_ids": PROMPT, "outputs": [output]}


def triples(ids, logprobs):
    return [[value, token, None] for token, value in zip(ids, logprobs, strict=True)]


def sglang(prompt=PROMPT, **more):
    meta_info = {"finish_reason": {"type": "stop"}, "prompt_tokens": 3}
    meta_info["input_token_logprobs"] = triples(prompt, [None, -4.0, -5.0][: len(prompt)])
    meta_info["output_token_logprobs"] = triples(IDS, LOGPROBS)
    return {"text": "abc", "output_ids": IDS, "meta_info": meta_info} | more


def sglang_without_logprobs(output_ids):
    return {"text": "abc", "output_ids": output_ids, "meta_info": USAGE, "prompt_ids": PROMPT}


VLLM_CHAT = chat(chat_choice(token_ids=IDS), prompt_token_ids=PROMPT)
ECHOED = [None, -4.0, -5.0, *LOGPROBS]
LAYOUTS = {
    "completion": completion(**WITH_IDS),
    "completion, spelt ids": completion(spelt(IDS)) | {"prompt": PROMPT},
    "completion, echo": completion("uvwabc", ECHOED, **WITH_IDS),
    "completion, echo of spelt ids": completion(spelt(PROMPT + IDS), ECHOED),
    "chat": VLLM_CHAT,
    "chat, spelt ids": chat(chat_choice(spelt(IDS)), prompt_token_ids=PROMPT),
    "chat of SGLang": chat(chat_choice(prompt_token_ids=PROMPT, response_token_ids=IDS)),
    "its meta_info": chat(chat_choice(prompt_token_ids=PROMPT, meta_info=sglang()["meta_info"])),
    "chat beside its request": {
        "messages": [{"role": "user", "content": "?"}],
        "response": VLLM_CHAT,
    },
    "batch": batch_line(VLLM_CHAT),
    "engine, objects": request_output(lambda value: {"logprob": value, "rank": 2}),
    "engine, numbers": request_output(float),
    "engine, reprs": request_output(lambda value: f"Logprob(logprob={value}, rank=2)"),
    "flat, with its text": WITH_IDS | {"logprobs": LOGPROBS, "prompt": "The sky", "text": "abc"},
    "flat, candidates": WITH_IDS | {"logprobs": candidates(float)},
    "SGLang": sglang(),
    "SGLang, prompt ids": sglang(PROMPT[-1:], prompt_token_ids=PROMPT),
    "SGLang beside its request": sglang([], input_ids=PROMPT),
}


def assert_is_the_rollout(record):
    assert record.error is None and record.flags.keys() <= {"missing-eos"}
    (part,) = record.parts
    assert windows(part) == [(PROMPT + IDS, IDS)]
    assert part.sampler_logprobs.tolist() == LOGPROBS


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
def test_each_layout_gives_the_same_rollout(tmp_path, layout, suffix):
    path = tmp_path / f"responses.{suffix}"
    record = LAYOUTS[layout]
    count = 102  # In a columnar file, only the first hundred rows are ever read whole.
    if suffix == "json":
        count = 1
        path.write_text(json.dumps(record, indent=2))
    elif suffix == "csv":
        cells = [
            value if isinstance(value, str) else json.dumps(value) for value in record.values()
        ]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([list(record), *[cells] * count])
    else:
        pq.write_table(pa.Table.from_pylist([record] * count), path)
    *_, last = read_rows(DataConfig(str(path)))
    training = encoder(purpose="train", also_read=["reward", "action_log_probs"])
    assert_is_the_rollout(encoder().encode([last])[0])
    assert_is_the_rollout(training.encode([last])[0])


def test_several_choices_are_a_group_and_one_that_was_cut_off_has_no_end():
    ended = chat_choice("ab", [-1, -2], token_ids=[13, EOS])
    cut = chat_choice("ab", [-3, -4], token_ids=[11, EOS], finish_reason="length")
    record = encode(chat(ended, cut, prompt_token_ids=PROMPT))
    assert record.shape == "group"
    assert [part.target_ids().tolist() for part in record.parts] == [[13, EOS], [11]]
    assert [part.sampler_logprobs.tolist() for part in record.parts] == [[-1, -2], [-3]]


@pytest.mark.parametrize("repeated", [[], PROMPT[-2:], PROMPT])
def test_the_end_of_the_prompt_in_sglangs_output_ids_is_not_scored(repeated):
    (part,) = encode(sglang_without_logprobs(repeated + IDS)).parts
    assert windows(part) == [(PROMPT + IDS, IDS)]


def test_a_placeholder_is_no_log_prob():
    record = encode(completion(logprobs=[-1, -9999.0, -2], **WITH_IDS))
    np.testing.assert_array_equal(record.parts[0].sampler_logprobs, [-1, np.nan, -2])
    assert list(record.flags) == ["missing-logprob"]


def test_a_mask_inside_a_choice_is_not_passed_over():
    record = encode(completion(tool_mask=[1, 0, 1], **WITH_IDS), purpose="train")
    assert "'choices.tool_mask'" in record.flags["unread-column"]


def test_the_columns_in_use_have_their_paths():
    read, _ = column_use(batch_line(VLLM_CHAT), Columns())
    assert {"response.body.choices.token_ids", "response.body.choices.logprobs"} <= set(read)


TWO_PROMPTS = completion(**WITH_IDS)
TWO_PROMPTS["choices"] += completion(prompt_token_ids=[5], token_ids=IDS)["choices"]


@pytest.mark.parametrize(
    ("record", "cause", "option"),
    [
        (completion(), "the tokens that were sampled", '"return_token_ids": true'),
        (batch_line(chat(chat_choice())), "the tokens that were sampled", "return_token_ids"),
        (chat(chat_choice(spelt(IDS))), "its prompt's token ids", "return_token_ids"),
        (completion(spelt(IDS)) | {"input_ids": None, "prompt": PROMPT + IDS}, "6 ids", "of 3"),
        ({"outputs": [{"token_ids": IDS}]}, "its prompt's token ids", "RequestOutput"),
        (sglang([]), "its prompt's token ids", '"logprob_start_len": 0'),
        (sglang(PROMPT[-1:]), "1 id for a prompt of 3 tokens", '"logprob_start_len": 0'),
        (sglang_without_logprobs([7, *IDS]), "4 ids for a reply of 3", '"return_logprob": true'),
        (chat({"delta": {"content": "a"}}), "chunk", '"stream": false'),
        (TWO_PROMPTS, "several prompts", "one prompt in each request"),
        (batch_line(None, 400, {"message": "too long"}), "failed", "too long"),
    ],
)
def test_what_a_response_lacks_is_named_before_a_model_loads(record, cause, option):
    with pytest.raises(DataError) as refusal:
        check_shapes(rows([record]), DataConfig("data.jsonl"))
    message = str(refusal.value)
    assert message.startswith("data.jsonl, line 1: ") and cause in message and option in message


@pytest.mark.parametrize(
    "beside",
    [
        {"choices": ["a", "b"], "outputs": [{"text": "c"}], "meta_info": {"lang": "en"}},
        {"response": chat(chat_choice())},
        {"response": VLLM_CHAT},
        WITH_IDS | {"logprobs": LOGPROBS},
    ],
)
def test_a_prompt_and_its_completion_stay_text(beside):
    """The ids beside them may be a teacher's, which mean something else to this tokenizer."""
    record = encode({"prompt": "A cat", "completion": " sat."} | beside)
    assert spelled(record) == [("A cat", " sat.")]


def test_log_probs_that_text_sets_aside_are_named_with_the_settings_that_read_them():
    row = {"prompt": "A cat", "completion": " sat.", "logprobs": LOGPROBS} | WITH_IDS
    fix = "data.columns.prompt=prompt_token_ids data.columns.completion=token_ids"
    assert fix in encode(row).flags["extra-column"]
    assert fix in encode(row, also_read=["action_log_probs"]).flags["unread-column"]
    columns = {"prompt": "prompt_token_ids", "completion": "token_ids"}
    assert_is_the_rollout(encode(row, columns=columns))


def test_grpo_does_not_pass_over_a_whole_response_beside_text():
    row = {"prompt": "A cat", "completion": " sat.", "response": VLLM_CHAT}
    assert "in 'response'" in encode(row, also_read=["action_log_probs"]).flags["unread-column"]
    del row["completion"]
    assert_is_the_rollout(encode(row, also_read=["action_log_probs"]))


@pytest.mark.parametrize(
    "beside",
    [
        {"meta_info": {"lang": "en"}, "response": chat(chat_choice())},
        {"prompt_token_ids": PROMPT, "outputs": [{"token_ids": IDS}]},
    ],
)
def test_a_text_stays_beside_a_response_that_has_no_ids_or_no_log_probs(beside):
    assert encode({"text": "A cat sat."} | beside).shape == "text"


def test_sglangs_text_can_still_be_scored_alone():
    assert encode(sglang([]), columns={"text": "text"}).shape == "text"


def test_faulty_ids_are_not_taken_for_missing_ones():
    record = encode(completion(prompt_token_ids=["464"], token_ids=IDS))
    assert "must hold token ids, not '464'" in record.error
