import pytest

from seqtool import Scorer
from tests import models
from tests.data.tools import encode, llama_style, windows

IDS = [10, 11, 12, 20, 21, 22]
APART = [([10, 11, 12], [11, 12]), ([20, 21, 22], [21, 22])]


@pytest.mark.parametrize(
    "bounds",
    [
        {"seq_lengths": [3, 3]},
        {"doc_lens": "[3, 3, 0]"},
        {"position_ids": [0, 1, 2, 0, 1, 2], "labels": [-100, 11, 12, -100, 21, 22]},
        {"position_ids": [[0, 1, 2, 0, 1, 2]], "labels": IDS, "loss_mask": [0, 1, 1, 0, 1, 1]},
        {"cu_seqlens": [0, 3, 6]},
        {"cu_seq_lens_q": [3, 6], "cu_seq_lens_k": [0, 3, 6], "Seq_Lens": [3, 3]},
        {"attention_mask": [1, 1, 1, 2, 2, 2]},
        {"segment_ids": [0, 0, 0, 1, 1, 1]},
        {"document_ids": [7, 7, 7, 3, 3, 3]},
        {"input_ids": [*IDS, 0, 0], "attention_mask": [1, 1, 1, 2, 2, 2, 0, 0]},
        {"input_ids": [*IDS, 0, 0], "segment_ids": [1, 1, 1, 2, 2, 2, 0, 0]},
        {"input_ids": [*IDS, 0, 0], "seq_idx": [0, 0, 0, 1, 1, 1, -1, -1]},
        {"input_ids": [*IDS, 0, 0], "position_ids": [0, 1, 2, 0, 1, 2, 0, 0]},
        {"input_ids": [0, *IDS], "attention_mask": [0] + [1] * 6, "seq_lengths": [3, 3]},
    ],
)
@pytest.mark.parametrize("purpose", ["score", "train"])
def test_each_document_is_an_example_of_its_own(bounds, purpose):
    result = encode({"input_ids": IDS, **bounds}, None, purpose)
    (part,) = result.parts
    assert (result.shape, windows(part), result.flags) == ("tokens", APART, {})


def test_the_second_document_scores_as_it_does_alone():
    ids = [100, 101, 102, 200, 201, 202]
    labels = [-100, 101, 102, -100, 201, 202]
    records = [
        {"input_ids": ids, "seq_lengths": [3, 3]},
        {"input_ids": ids, "position_ids": [0, 1, 2, 0, 1, 2], "labels": labels},
        {"input_ids": ids[3:]},
        {"input_ids": ids},
    ]
    scorer = Scorer.from_pretrained(models.GPT2, precision="fp32")
    *packed, alone, joined = (line["token_logprobs"] for line in scorer.score(records))
    assert [scores[2:] for scores in packed] == [pytest.approx(alone, abs=1e-4)] * 2
    assert joined[3:] != pytest.approx(alone, abs=1e-2)


@pytest.mark.parametrize(
    "other",
    [
        {"position_ids": [0, 1, 2, 3, 4, 5]},
        {"seq_lengths": 6},
        {"document_ids": ["a", "b"]},
        {"doc_ids": [41, 42]},
    ],
)
def test_a_row_without_bounds_is_one_document(other):
    result = encode({"input_ids": IDS, **other}, None)
    assert (windows(result.parts[0]), result.flags) == ([(IDS, IDS[1:])], {})


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [
        ({"seq_lengths": [3, 2]}, "covers 5 tokens, and the row has 6"),
        ({"cu_seqlens": [0, 7, 6]}, "negative length"),
        ({"position_ids": [0, 1]}, "2 entries for 6 tokens"),
        ({"seq_lengths": [2, 4], "position_ids": [0, 1, 2, 0, 1, 2]}, "different documents"),
        ({"attention_mask": [1, 1, 2, 2, 1, 1]}, "only 0 and 1"),
        ({"position_ids": [0, 1, 2, 0, 1, 2], "action_mask": [1]}, "packs several documents"),
    ],
)
def test_bad_bounds(bounds, cause):
    assert cause in encode({"input_ids": IDS, **bounds}, None).error


def test_a_pairs_side_is_not_packed():
    pair = {"chosen": {"input_ids": IDS, "seq_lengths": [3, 3]}, "rejected": {"input_ids": IDS}}
    assert "packs several documents" in encode(pair, None).error


@pytest.mark.parametrize("positions", [[5, 6, 7, 0, 1, 2], [0, 1, 9, 0, 1, 2], [0, 1, 2, 3, 4, 5]])
def test_positions_that_the_model_will_not_see_are_flagged(positions):
    result = encode({"input_ids": IDS, "position_ids": positions, "seq_lengths": [3, 3]}, None)
    assert (windows(result.parts[0]), list(result.flags)) == (APART, ["unread-column"])


def test_each_document_is_fitted_by_itself():
    record = {"input_ids": [1, 11, 12, 13, 14, 20, 21], "seq_lengths": [5, 2]}
    assert encode(record, None, context=4).flags == {}
    (left,) = encode(record, llama_style, max_length=4).parts
    assert windows(left) == [([1, 11, 12, 13], [11, 12, 13]), ([1, 13, 14], [14]), ([20, 21], [21])]
    (right,) = encode(record, None, "train", max_length=4).parts
    assert right.target_ids().tolist() == [11, 12, 13, 21]
    assert right.kept.tolist() == [True, True, True, False, True]
