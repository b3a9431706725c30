"""The weights of records and turns, from the file to a part's targets."""

import pickle
from itertools import groupby

import pytest

from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Tally, merge_tallies, summarise
from seqtool.config import CheckConfig, Columns
from seqtool.data.parcels import Parcel
from seqtool.report.collate_check import stats_phrases
from tests.chat_templates import call, reply, result, stock, tokenizer_with, user
from tests.data.tools import chatml, encode, encoder, protocol, rows

TEXT = {"text": "Bells rang out."}
CHAT = [user("Hi"), reply("One two", weight=0.5), user("More"), reply("Three four five")]


def trained(record, tokenizer=chatml, **data):
    return encode(record, tokenizer, "train", **data)


def by_weight(part, tokenizer):
    """The text of each run of targets that have one weight."""
    pairs = zip(part.target_ids().tolist(), part.weights.tolist(), strict=True)
    runs = groupby(pairs, key=lambda pair: pair[1])
    return [(tokenizer.decode([token for token, _ in run]), weight) for weight, run in runs]


@pytest.mark.parametrize(
    ("record", "data"),
    [
        (TEXT, {}),
        ({"text": "Bells rang. " * 30}, {"context": 16}),
        ({"prompt": "Bells", "completion": " rang out loud"}, {"max_length": 4}),
        ({"prompt": "Bells rang. " * 800, "completions": [" A", " B c"]}, {"context": 4096}),
        ({"prompt": "Bells", "chosen": " rang", "rejected": " fell down"}, {}),
        ({"input_ids": [4, 5, 6, 7, 8], "seq_lens": [3, 2]}, {}),
        ({"input_ids": [4, 5, 6, 7], "action_mask": [1, 0, 1]}, {}),
        ({"messages": CHAT[2:]}, {}),
    ],
)
def test_a_records_weight_reaches_every_target_on_every_rank(record, data):
    assert all(part.weights is None for part in trained(record | {"weight": 1}, **data).parts)
    found = trained(record | {"Weight": "2.5"}, **data)
    (sent,) = pickle.loads(pickle.dumps(Parcel.of([found]))).opened([found.row])
    assert sent.parts and "unread-column" not in sent.flags
    for part in sent.parts:
        assert part.num_targets and part.weights.tolist() == [2.5] * part.num_targets
        assert part.weights.dtype == "float32"


@pytest.mark.parametrize("key", ["weight", "loss_weight", "loss_scale"])
def test_a_turns_weight_is_multiplied_by_the_records(key):
    messages = [CHAT[0], reply("One two", train=True, **{key: 0.5}), *CHAT[2:]]
    found = trained({"messages": messages, "weight": 3})
    runs = [("One two<|im_end|>", 1.5), ("Three four five<|im_end|>", 3)]
    assert (by_weight(found.parts[0], chatml()), found.flags) == (runs, {})
    assert trained({"messages": messages[:2], "weight": 2}).parts[0].weights is None


def test_weights_follow_a_cut():
    whole = trained({"messages": CHAT}).parts[0]
    right = trained({"messages": CHAT}, max_length=len(whole.examples[0].tokens) - 3).parts[0]
    assert by_weight(right, chatml()) == [("One two<|im_end|>", 0.5), ("Three four", 1)]
    left = trained({"messages": CHAT}, max_length=8, truncate="left").parts[0]
    assert len(left.examples) > 1 and by_weight(left, chatml()) == by_weight(whole, chatml())


def test_a_weight_stays_with_its_turn_where_results_are_joined():
    calls = reply("", tool_calls=[call("f", {}), call("g", {})])
    messages = [user("Go"), calls, result("a"), result("b"), reply("Done.", weight=2), *CHAT[2:]]
    tokenizer = tokenizer_with("gemma")
    runs = by_weight(trained({"messages": messages}, tokenizer).parts[0], tokenizer)
    assert [text for text, weight in runs if weight == 2] == ["Done.<end_of_turn>"]


def test_harmony_turns_have_weights():
    tokenizer = tokenizer_with("gpt-oss")
    spelt = [reply("<|channel|>final<|message|>A", weight=2)]
    split = [reply("T", channel="analysis", weight=3), reply("B", channel="final", weight=3)]
    found = trained({"messages": [user("Q"), *spelt, user("R"), *split]}, tokenizer)
    (first, two), (second, three) = by_weight(found.parts[0], tokenizer)
    assert (first, two, three) == ("<|channel|>final<|message|>A<|end|>", 2, 3) and "T" in second
    split[0]["weight"] = 0.5
    found = trained({"messages": [user("R"), *split]}, tokenizer)
    assert found.parts[0].weights is None and "differ in weight" in found.flags["unknown-key"]


@pytest.mark.parametrize("weight", [0, 0.5])
def test_a_template_does_not_see_a_weight(weight):
    tokenizer = tokenizer_with("{{ messages | map('length') | join }}" + stock("chatml"))
    messages = [CHAT[0], reply("One", weight=weight), *CHAT[2:]]
    (example,) = trained({"messages": messages}, tokenizer).examples()
    assert tokenizer.decode(example.tokens).startswith("2222<")


@pytest.mark.parametrize("weight", [-1, "-0.5", float("nan"), "inf", 1e39, 10**400])
def test_a_number_that_is_no_weight_is_a_bad_record(weight):
    assert "'weight'" in trained(TEXT | {"weight": weight}).error
    assert encode(TEXT | {"weight": weight}, purpose="eval").error is None


def test_a_product_beyond_float32_is_a_bad_record():
    record = {"messages": [user("Hi"), reply("A", weight=1e30)], "weight": 1e30}
    assert "times a reply's" in trained(record).error


@pytest.mark.parametrize("weight", ["12 kg", [1, 2], {"kg": 3}])
def test_a_weight_that_is_no_number_is_flagged(weight):
    found = trained(TEXT | {"weight": weight})
    assert found.parts[0].weights is None and "not a number" in found.flags["extra-column"]


def test_only_training_leaves_out_a_record_of_weight_zero():
    record = {"prompt": "Bells", "completions": [" rang", " fell"], "weight": 0}
    found = trained(record)
    assert found.flags == {"undesirable": "'weight' is 0"}
    assert not any(part.num_targets for part in found.parts)
    assert list(encode(record, purpose="eval").flags) == ["unread-column"]


@pytest.mark.parametrize("purpose", ["eval", "score"])
def test_scoring_does_not_weigh(purpose):
    found = encode({"messages": CHAT, "weight": 3}, chatml, purpose, columns={"weight": "absent"})
    assert found.parts[0].weights is None and "only training" in found.flags["unknown-key"]


def test_naming_the_column():
    def weights(cells, **columns):
        found = trained(TEXT | cells, columns=columns)
        assert not found.flags
        return found.error or (found.parts[0].weights is not None and found.parts[0].weights[0])

    assert weights({"weight": 9, "sample_weight": 2}, weight="sample_weight") == 2
    assert weights({"meta": {"w": 2}}, weight="meta.w") == 2
    assert weights({"meta": {"w": None}}, weight="meta.w") is False
    assert weights({"w": ""}, weight="w") is False
    assert weights({"weight": 0}, weight="none") is False
    assert weights({"weight": "12"}, text="weight") is False
    assert "'wieght'" in weights({"wieght": 2}, weight="weight")
    assert "lacks" in weights({}, weight="w")


def test_rows_that_are_joined_are_flagged_and_not_weighed():
    tool = encoder(purpose="train", rule=protocol(join="\n"))
    (found,) = tool.encode(list(tool.prepare(rows([TEXT, TEXT | {"weight": 0}, TEXT]))))
    assert found.parts[0].weights is None and "joins all rows" in found.flags["unread-column"]


def test_the_audit_says_that_weights_are_in_use():
    shares = [[TEXT, TEXT | {"weight": 0.1}], [{"text": "Heavy.", "weight": 1200}]]
    by_rank = [[Tally("a", columns=Columns()), Tally("")] for _ in shares]
    for (tally, _), records in zip(by_rank, shares, strict=True):
        for record in encoder(purpose="train").encode(rows(records)):
            tally.note_record(record)
    own, overall = (summarise(t, RuleSet(CheckConfig()), 0) for t in merge_tallies(by_rank))
    assert overall.stats["weights"] == {"records": 2, "min": 0.1, "max": 1200}
    assert own.stats["columns"] == {"read": ["text", "weight"], "unread": []}
    assert stats_phrases(own.stats)["Weights"].startswith("0.1 to 1,200 in 2 records")
    assert [finding["rule"] for finding in own.findings] == ["duplicate"]
