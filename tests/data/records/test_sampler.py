"""The sampler's log-probs beside a prompt's ids."""

import numpy as np
import pytest

from seqtool.config import Columns
from seqtool.data.records.unread import column_use
from tests.data.tools import encode

ONE = {"prompt_ids": [4, 5], "completion_ids": [6, 7, 8]}
GROUP = {"prompt_ids": [4, 5], "completion_ids": [[6, 7, 8], [9]]}


def logprobs(record, **settings):
    found = encode(record, **settings)
    assert not found.flags.keys() & {"unread-column", "extra-column"}
    return [part.sampler_logprobs.tolist() for part in found.parts]


@pytest.mark.parametrize(
    "key", ["action_log_probs", "sampling_per_token_logps", "old_per_token_logps"]
)
def test_they_line_up_with_the_completion(key):
    record = ONE | {key: [-1, None, -3], "completion_mask": [1, 0, 1]}
    assert logprobs(record) == [[-1, -3]]
    assert key in column_use(record, Columns())[0]


@pytest.mark.parametrize("length", [2, 9000])
def test_a_group_has_a_list_for_each_completion(length):
    record = GROUP | {"prompt_ids": [4] * length, "action_log_probs": [[-1, -2, -3], [-4]]}
    assert logprobs(record, context=None) == [[-1, -2, -3], [-4]]
    assert logprobs(record, context=None, max_length=length + 2, truncate="right")[0] == [-1, -2]


def test_deleted_separators_do_not_shift_them():
    assert logprobs(ONE | {"action_log_probs": [-1, -2, -3]}, mask_left=6, squash=True) == [
        [-2, -3]
    ]


def test_of_two_names_the_samplers_is_read_and_the_other_flagged():
    found = encode(ONE | {"old_per_token_logps": [-9] * 3, "sampling_per_token_logps": [-1] * 3})
    assert found.parts[0].sampler_logprobs.tolist() == [-1] * 3
    assert "old_per_token_logps" in found.flags["extra-column"]


@pytest.mark.parametrize(
    ("record", "values", "cause"),
    [
        (ONE, [-1, -2], "2 entries for 3 tokens"),
        (ONE, [-1, -1e60, -3], "not a finite number"),
        (GROUP, [[-1, -2, -3]], "a list for each of 2"),
        (GROUP, [[-1, -2, -3], []], "0 entries for 1 tokens"),
    ],
)
def test_values_that_do_not_fit_stop_only_an_objective_that_reads_them(record, values, cause):
    record = record | {"action_log_probs": values}
    found = encode(record)
    assert cause in found.flags["extra-column"]
    assert found.parts[0].num_targets and found.parts[0].sampler_logprobs is None
    assert cause in encode(record, purpose="train", also_read=["action_log_probs"]).error


@pytest.mark.parametrize("record", [ONE, {"input_ids": [4, 5, 6, 7, 8], "action_mask": [1, 1, 1]}])
def test_a_null_is_a_log_prob_that_is_not_known(record):
    found = encode(record | {"action_log_probs": [-1, None, -3]}, also_read=["action_log_probs"])
    np.testing.assert_array_equal(found.parts[0].sampler_logprobs, [-1, np.nan, -3])
    assert found.flags == {"missing-logprob": "the sampler gave no log-prob for 1 target"}


def test_log_probs_under_an_unknown_name_stop_an_objective_that_needs_them():
    record = ONE | {"inference_logprobs": [-1, -2, -3]}
    assert list(encode(record).flags) == ["extra-column"]
    assert (
        "data.columns.action_log_probs=inference_logprobs"
        in encode(record, also_read=["action_log_probs"]).flags["unread-column"]
    )


@pytest.mark.parametrize("beside", [{"logprobs": [-1.0, -2.0]}, {"tool_mask": [1, 0]}])
def test_a_list_beside_the_ids_of_nested_completions_is_not_passed_over(beside):
    outputs = [{"token_ids": ids} | beside for ids in ([6, 7], [8, 9])]
    columns = {"prompt": "prompt_token_ids", "completions": "outputs.token_ids"}
    record = {"prompt_token_ids": [4, 5], "outputs": outputs}
    result = encode(record, purpose="train", columns=columns, also_read=["action_log_probs"])
    assert f"'outputs.{next(iter(beside))}'" in result.flags["unread-column"]


@pytest.mark.parametrize("record", [ONE, {"input_ids": [4, 5, 6, 7, 8], "action_mask": [1, 1, 1]}])
def test_another_name_can_be_mapped(record):
    mapped = {"action_log_probs": "server.logps"}
    assert logprobs(record | {"server": {"logps": [-1, -2, -3]}}, columns=mapped) == [[-1, -2, -3]]


def test_a_mapping_sets_the_usual_names_aside():
    record = ONE | {"old_per_token_logps": [-9] * 3}
    found = encode(record, columns={"action_log_probs": "none"})
    assert found.parts[0].sampler_logprobs is None


def test_mapped_log_probs_beside_text_stop_an_objective_that_needs_them():
    record = {"prompt": "A cat", "completion": " sat.", "logps": [-1, -2]}
    found = encode(record, columns={"action_log_probs": "logps"}, also_read=["action_log_probs"])
    assert "'logps' is not read, as it needs the ids" in found.flags["unread-column"]
