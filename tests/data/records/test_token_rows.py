import tracemalloc

import numpy as np
import pytest

from tests.data.tools import encode, gpt2, llama_style, protocol, windows

ROLLOUT = {
    "input_ids": [0, 0, 5, 6, 7, 8, 0],
    "attention_mask": [0, 0, 1, 1, 1, 1, 0],
    "action_mask": [1, 1, 0],
    "action_log_probs": [-0.5, -1.5, None],
}


@pytest.mark.parametrize("tokenizer", [None, llama_style])
@pytest.mark.parametrize(
    ("record", "targets"),
    [
        ({"input_ids": [5, 6, 7]}, [6, 7]),
        ({"input_ids": "[5, 6, 7]", "loss_mask": ""}, [6, 7]),
        ({"input_ids": np.array([[5, 6, 7]]), "loss_mask": np.array([[1.0, 0, 1]])}, [7]),
        ({"input_ids": [5, 6, 7], "labels": [-100, 6, -100]}, [6]),
        ({"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0]}, [6, 7]),
        ({"Tokens": [5, 6, 7], "Masks": [False, False, True]}, [7]),
        ({"prompt_ids": [5, 6], "completion_ids": [7], "attention_mask": [1, 1]}, [7]),
        ({"prompt_ids": [0, 5, 6], "prompt_mask": [0, 1, 1], "completion_ids": [7]}, [7]),
        ({"prompt_ids": [5, 6], "prompt_mask": [0, 0], "completion_ids": [7]}, [7]),
    ],
)
def test_spellings_add_no_token(record, targets, tokenizer):
    result = encode(record, tokenizer, append_eos=True)
    (part,) = result.parts
    assert (result.shape, windows(part)) == ("tokens", [([5, 6, 7], targets)])
    assert (part.num_bytes, part.num_words) == (None, None)


def test_groups_and_pairs_of_ids():
    expected = [[([5, 6], [6])], [([5, 7, 8], [7, 8])]]
    group = encode({"prompt_ids": [5], "completion_ids": [[6], [7, 8]], "label": 1}, None)
    assert (group.shape, group.label, [windows(p) for p in group.parts]) == ("group", 1, expected)
    sides = {"chosen": {"tokens": [5, 6], "masks": [0, 1]}, "rejected": {"input_ids": [5, 7, 8]}}
    pair = encode(sides, None)
    assert (pair.shape, [windows(part) for part in pair.parts]) == ("pair", expected)


def test_rollouts_lose_their_padding_and_keep_the_samplers_scores():
    single = encode(ROLLOUT, None)
    assert (single.shape, windows(single.parts[0])) == ("rollout", [([5, 6, 7, 8], [7, 8])])
    renamed = encode({"tokens": [5, 6, 7], "action_mask": [1]}, None)
    assert windows(renamed.parts[0]) == [([5, 6, 7], [7])]
    other = {
        "input_ids": [0, 0, 5, 6, 9, 4, 3],
        "attention_mask": [0, 0, 1, 1, 1, 1, 1],
        "action_mask": [1, 0, 1],
        "action_log_probs": [-1, -2, -3],
    }
    group = encode({key: [ROLLOUT[key], other[key]] for key in ROLLOUT}, None)
    assert (group.shape, windows(group.parts[1])) == ("group", [([5, 6, 9, 4, 3], [9, 3])])
    assert [part.sampler_logprobs.tolist() for part in group.parts] == [[-0.5, -1.5], [-1, -3]]
    cut = encode(ROLLOUT, None, max_length=3, truncate="right")
    assert cut.parts[0].sampler_logprobs.tolist() == [-0.5]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [1, 2.5]}, "must hold token ids, not 2.5"),
        ({"input_ids": [1, True]}, "not true or false"),
        ({"input_ids": [[1, 2], [3, 4]]}, "a whole batch"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "1 entries for 2 tokens"),
        ({"input_ids": [1, 2], "loss_mask": [0, 0.5]}, "only 0 and 1"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not shifted"),
        ({"input_ids": [1, 2], "labels": [1, 2], "loss_mask": [0, 0]}, "different tokens"),
        ({"prompt_ids": [], "completion_ids": [1, 2]}, "'prompt_ids' is empty"),
        ({"prompt_ids": [0, 1], "completion_ids": [2], "attention_mask": [0, 1]}, "'prompt_mask'"),
        ({**ROLLOUT, "action_mask": [1, 1, 1]}, "calls padding"),
        ({**ROLLOUT, "action_mask": [1, 1, 1, 1, 0]}, "nothing predicts"),
        ({**ROLLOUT, "action_log_probs": [-1.0]}, "has 1 entries"),
        ({**ROLLOUT, "action_log_probs": [-1.0, -1e60, 0]}, "not a finite number"),
        ({**ROLLOUT, "input_ids": [ROLLOUT["input_ids"]] * 2}, "needs 2 lists"),
    ],
)
def test_bad_rows(record, cause):
    assert cause in encode(record, None).error


@pytest.mark.parametrize("wrong", [100, -1, 2**70])
def test_ids_out_of_range(wrong):
    result = encode({"input_ids": [99, wrong]}, None)
    assert result.flags == {"id-out-of-range": result.error}
    assert encode({"input_ids": [99, 0]}, None).error is None


@pytest.mark.parametrize("record", [{"input_ids": [1, 2], "loss_mask": [1, 0]}, {"input_ids": []}])
def test_a_fully_masked_row_is_flagged_and_no_error(record):
    result = encode(record, None)
    assert (result.error, list(result.flags)) == (None, ["no-targets"])


@pytest.mark.parametrize(
    ("ids", "squash", "expected"),
    [
        ([1, 2, 9, 3, 4, 0], False, ([1, 2, 9, 3, 4, 0], [3, 4])),
        ([1, 2, 9, 3, 4, 0], True, ([1, 2, 3, 4, 0], [3, 4])),
        ([9, 1, 2, 3, 4, 5], True, ([1, 2, 3, 4, 5], [2, 3, 4, 5])),
        ([1, 9, 2, 9, 3], True, ([1, 2, 3], [3])),
        ([1, 2, 3], False, ([1, 2, 3], [2, 3])),
    ],
)
def test_shard_masks(ids, squash, expected):
    result = encode({"input_ids": ids}, None, mask_left=9, mask_token=0, squash=squash)
    assert windows(result.parts[0]) == [expected]


def test_a_row_one_longer_than_the_context_fits_and_a_longer_one_is_windowed():
    fits = encode({"input_ids": [0, 1, 2, 3, 4]}, None, "eval", context=4)
    assert (len(fits.parts[0].examples), fits.flags) == (1, {})
    expected = [([0, 1, 2, 3, 4], [1, 2, 3, 4]), ([4, 5, 6], [5, 6])]
    for settings in ({"context": 4}, {"rule": protocol(window=4)}):
        longer = encode({"input_ids": list(range(7))}, None, "eval", **settings)
        assert (windows(longer.parts[0]), list(longer.flags)) == (expected, ["truncated"])


def test_special_token_flags():
    assert "double-bos" in encode({"input_ids": [1, 1, 7]}, llama_style).flags
    completion = {"input_ids": [4, 5, 6], "loss_mask": [0, 0, 1]}
    assert list(encode(completion, gpt2, "train").flags) == ["missing-eos"]
    assert encode({"input_ids": [5, 6]}, gpt2, "train").flags == {}  # It may be a piece of a text.
    assert encode({"input_ids": [5, 6, 50256]}, gpt2, "train").flags == {}


@pytest.mark.parametrize("key", ["loss_mask", "completion_mask", "Assistant_Masks", "label_mask"])
def test_a_mask_counts_under_each_of_its_names(key):
    def scored(record):
        return [part.target_ids().tolist() for part in encode(record).parts]

    assert scored({"input_ids": [5, 6, 7], key: [0, 0, 1]}) == [[7]]
    assert scored({"prompt_ids": [5], "completion_ids": [6, 7, 0], key: [1, 1, 0]}) == [[6, 7]]
    assert scored({"prompt": [5], "completion": [6, 7], key: [0, 1]}) == [[7]]
    side = {"input_ids": [5, 6, 7], key: [0, 0, 1]}
    assert scored({"chosen": side, "rejected": side}) == [[7], [7]]
    group = {"prompt_ids": [5], "completion_ids": [[6, 0], [7, 8]]}
    assert scored({**group, key: [[1, 0], [0, 1]]}) == [[6], [8]]
    assert "each of 2 completions" in encode({**group, key: [[1, 0]]}).error
    assert "3 entries for 2" in encode({**group, key: [[1, 0], [0, 1, 1]]}).error


def test_two_names_for_a_mask_need_a_choice():
    record = {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1], "assistant_masks": [0, 0, 1]}
    assert "data.columns.loss_mask" in encode(record).error
    (part,) = encode(record, columns={"loss_mask": "assistant_masks"}).parts
    assert part.target_ids().tolist() == [7]


@pytest.mark.parametrize(
    ("key", "agrees", "contradicts"),
    [
        ("loss_mask", [0, 0, 0, 0, 1, 1, 0], [0, 0, 0, 0, 0, 1, 0]),
        ("completion_mask", [1, 1, 0], [0, 1, 0]),
        ("labels", [-100] * 4 + [7, 8, -100], [-100] * 3 + [6, 7, 8, -100]),
    ],
)
def test_a_rollouts_other_masks_must_agree_with_its_actions(key, agrees, contradicts):
    result = encode({**ROLLOUT, key: agrees}, None)
    assert (windows(result.parts[0]), result.flags) == ([([5, 6, 7, 8], [7, 8])], {})
    assert "mark different tokens" in encode({**ROLLOUT, key: contradicts}, None).error
    group = {name: [value, value] for name, value in ROLLOUT.items()}
    assert "mark different tokens" in encode({**group, key: [agrees, contradicts]}, None).error


def test_a_response_mask_covers_the_last_tokens():
    for record in ({"input_ids": [5, 6, 7]}, {"prompt_ids": [5], "completion_ids": [6, 7]}):
        result = encode({**record, "response_mask": [0, 1]}, None)
        assert (windows(result.parts[0]), result.flags) == ([([5, 6, 7], [7])], {})
    both = {**record, "response_mask": [0, 1], "loss_mask": [1, 1]}
    assert "mark different tokens" in encode(both, None).error


def test_the_protocols_window_takes_effect_in_training():
    def trained(**settings):
        return encode({"input_ids": list(range(9))}, None, "train", protocol(window=4), **settings)

    first = ([0, 1, 2, 3, 4], [1, 2, 3, 4])
    assert windows(trained().parts[0]) == [first, ([4, 5, 6, 7, 8], [5, 6, 7, 8])]
    assert trained(context=5).parts[0].num_targets == 8
    (cut,) = trained(max_length=7).parts
    assert windows(cut) == [first, ([4, 5, 6], [5, 6])]
    assert cut.kept.tolist() == [True] * 6 + [False] * 2
    assert "over data.max_length=7" in trained(max_length=7, truncate="error").error


@pytest.mark.parametrize("settings", [{}, {"max_length": 64}, {"mask_token": 7}])
def test_a_group_of_ids_holds_its_prompt_once(settings):
    prompt, sides = [3 + n % 90 for n in range(900)], [[7, 4 + n % 50] for n in range(200)]
    tracemalloc.start()
    group = encode({"prompt_ids": prompt, "completion_ids": sides}, None, **settings)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < len(prompt) * len(sides) * 8 / 3
    for side, part in list(zip(sides, group.parts, strict=True))[::50]:
        alone = encode({"prompt_ids": prompt, "completion_ids": side}, None, **settings)
        assert windows(part) == windows(alone.parts[0])
