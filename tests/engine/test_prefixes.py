"""A long prefix goes through the model once, and the scores are those of the plain forward."""

import weakref
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest
import torch

import seqtool
from seqtool.engine import prefixes
from seqtool.engine.engine import Engine
from tests import fusing, models, reference
from tests.cli import read_jsonl, write_jsonl
from tests.engine.test_architectures import PACKED, tiny
from tests.scale.launch import succeeds
from tests.training import plain

LONG = {"max_position_embeddings": 9000, "num_hidden_layers": 1}
# For the large workloads, whose time goes to attention. The small ones have grouped heads.
ONE_HEAD = {**LONG, "num_attention_heads": 1, "num_key_value_heads": 1}


def ids(count, seed):
    return np.random.default_rng(seed).integers(3, 97, count).tolist()


def rows(header, count, own=30, seed=0):
    start = ids(header, seed)
    return [{"prompt_ids": start, "completion_ids": ids(own, [seed, n + 1])} for n in range(count)]


def sequences(records):
    for record in records:
        sides = record.get("completion_ids", [])
        for side in sides if sides and isinstance(sides[0], list) else [sides]:
            yield record.get("input_ids") or record["prompt_ids"] + side


def tree_size(records):
    fed = sorted(sequence[:-1] for sequence in sequences(records))
    total = len(fed[0])
    for before, after in pairwise(fed):
        length = min(len(before), len(after))
        total += len(after) - np.append(np.not_equal(before[:length], after[:length]), 1).argmax()
    return total


@contextmanager
def positions_fed(model):
    counts = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, given: counts.append(given[0].numel())):
        yield counts


def assert_plain(model, records, lines, every=1):
    scores = [score for line in lines for score in line.get("completions", [line])]
    for sequence, score in list(zip(sequences(records), scores, strict=True))[::every]:
        expected = reference.log_probs(model, sequence)[-score["num_tokens"] :]
        np.testing.assert_allclose(score["token_logprobs"], expected, atol=1e-4)


def workload(kind, header):
    if kind == "rows":  # they span several blocks
        return rows(header, 600_000 // header)
    if kind == "group":
        completions = [ids(6, n) for n in range(1000)]
        return [{"prompt_ids": ids(header, 0), "completion_ids": completions}]
    if kind == "long replies":
        return rows(header, 3, own=1000)
    if kind == "scored header":
        return [{"input_ids": sequence} for sequence in sequences(rows(header, 80))]
    system = ids(200, 9)  # then several documents, each with its questions
    asked = [row for seed in range(3) for row in rows(header - 200, 20, 60, seed)]
    return [row | {"prompt_ids": system + row["prompt_ids"]} for row in asked]


@pytest.mark.parametrize("header", [1000, 3000, 8000])
@pytest.mark.parametrize("kind", ["rows", "group", "long replies", "scored header", "nested"])
def test_little_more_than_the_prefix_tree_is_computed(kind, header):
    model, records = models.tiny("llama", **ONE_HEAD), workload(kind, header)
    scorer = seqtool.Scorer(model)
    with positions_fed(model) as counts:
        lines = list(scorer.score(records, window=9000))
    assert sum(counts) <= 1.05 * tree_size(records)
    assert max(counts) <= header + 4096
    assert_plain(model, records, lines, every=len(list(sequences(records))) // 2)


@pytest.mark.parametrize("header", [1000, 3000, 8000])
@pytest.mark.parametrize("system", [0, 200])
def test_headers_that_take_turns(header, system):
    model = models.tiny("llama", **ONE_HEAD)
    records = [
        row for seed in range(4) for row in rows(header - system, 200_000 // header, 8, seed)
    ]
    records = [row | {"prompt_ids": ids(system, 9) + row["prompt_ids"]} for row in records]
    np.random.default_rng(0).shuffle(records)
    scorer = seqtool.Scorer(model)
    with positions_fed(model) as counts:
        lines = list(scorer.score(records, window=9000))
    assert sum(counts) <= 1.3 * tree_size(records)
    assert_plain(model, records, lines, every=len(records) // 3)


def test_very_many_headers_that_take_turns_are_computed_three_times_at_most():
    model = models.tiny("llama", **ONE_HEAD)
    turns = zip(*(rows(1000, 60, 2, seed) for seed in range(30)), strict=True)
    records = [row for turn in turns for row in turn]
    scorer = seqtool.Scorer(model)
    with positions_fed(model) as counts:
        lines = list(scorer.score(records))
    assert sum(counts) <= 1.05 * tree_size(records) + 2 * 30 * 1000
    assert_plain(model, records, lines, every=599)


@pytest.fixture
def positions_held(monkeypatch):
    """The positions of all the prefixes that are alive, at each attention call that leaves one."""
    alive, counts, usual = weakref.WeakSet(), [], prefixes.Carry.whole_states

    def counted(carry, key, value):
        if carry.kept is not None:
            alive.add(carry.kept)
            counts.append(sum(len(prefix.tokens) for prefix in alive))
        return usual(carry, key, value)

    monkeypatch.setattr(prefixes.Carry, "whole_states", counted)
    return counts, alive


@pytest.mark.parametrize(("passes", "most_prompts"), [(1, 2), (2, 10)])
def test_prompts_that_are_done_with_are_let_go(positions_held, passes, most_prompts):
    counts, alive = positions_held
    records = [row for seed in range(60) for row in rows(1000, 5, 400, seed)]
    scorer = seqtool.Scorer(models.tiny("llama", **ONE_HEAD))
    list(scorer.score(records * passes))
    assert 1000 <= max(counts) <= most_prompts * 1400
    assert not alive


def test_the_prefixes_stay_within_their_memory(positions_held, monkeypatch):
    monkeypatch.setattr("seqtool.engine.engine.carry_budget", lambda _: 600)
    model, records = models.tiny("llama", **ONE_HEAD), workload("nested", 1000) * 3
    np.random.default_rng(0).shuffle(records)
    assert_plain(model, records, seqtool.Scorer(model).score(records), every=20)
    assert 600 < max(positions_held[0]) <= 1200


def mixed():
    """Prefixes that nest, rows that score other parts of one, a duplicate, and strangers."""
    records = [*rows(150, 6), *rows(140, 4, 9, seed=1), *rows(3, 2, seed=2)]
    whole = next(sequences(records))
    return [*records, records[0], {"input_ids": whole}, {"input_ids": whole[:135]}]


@pytest.mark.parametrize("name", PACKED)
def test_every_packed_architecture(name):
    model = tiny(name)
    scorer = seqtool.Scorer(model, max_tokens=64)
    assert_plain(model, mixed(), scorer.score(mixed()))
    # Longrope gives such long rows other keys, so there each runs alone.
    assert ("carried_prefixes" in scorer._engine.paths_taken) == (name != "phi3")


def test_under_fused_attention(monkeypatch, recwarn):
    fusing.offer(monkeypatch)
    model, records = models.tiny("llama", **LONG), [*rows(700, 8, 50), *mixed()]
    scorer = seqtool.Scorer(model, max_tokens=200)
    assert_plain(model, records, scorer.score(records))
    assert {"carried_prefixes", "fused_attention"} <= {*scorer._engine.paths_taken}


def test_nothing_is_carried_over_a_change_of_weights():
    model, records = models.tiny("llama"), rows(200, 4)
    scorer = seqtool.Scorer(model)
    list(scorer.score(records))
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.neg_()
    assert_plain(model, records, scorer.score(records))


def test_nor_over_a_change_between_two_lines():
    model, records = models.tiny("llama", **LONG), rows(2000, 800, 4)
    lines = seqtool.Scorer(model).score(records)
    next(lines)
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()  # torch does not count this change
    assert_plain(model, records[-1:], list(lines)[-1:])


def test_after_the_last_batch_no_probe_looks_for_a_change():
    model, records = models.tiny("llama", **LONG), rows(1000, 100)
    lines = seqtool.Scorer(model).score(records)
    with positions_fed(model) as counts:
        assert len(list(lines)) == 100
    assert len(counts) > 1
    assert min(counts) > 8


def test_with_no_memory_for_a_prefix_it_is_computed_again(monkeypatch, caplog):
    model, records = models.tiny("llama"), rows(200, 4)
    scorer = seqtool.Scorer(model, max_tokens=64)
    monkeypatch.setattr(
        prefixes.Carry, "whole_states", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert_plain(model, records, scorer.score(records))
    assert "Out of memory" in caplog.text


def test_the_self_check_notices_wrong_carried_keys(monkeypatch):
    usual = prefixes.Carry.whole_states

    def stale(carry, key, value):
        key, value = usual(carry, key, value)
        return torch.cat([key[:, :, : carry.length] / 2, key[:, :, carry.length :]], 2), value

    monkeypatch.setattr(prefixes.Carry, "whole_states", stale)
    model, records = models.tiny("llama", **LONG), rows(1000, 100)
    scorer = seqtool.Scorer(model)
    assert "carried_prefixes" not in scorer.fast_paths
    with positions_fed(model) as counts:
        lines = list(scorer.score(records))
    assert sum(counts) <= 1.3 * tree_size(records)  # batches grow instead
    assert_plain(model, records, lines, every=33)


@pytest.mark.parametrize("parallel", ["data", "fsdp", "sp2"])
def test_every_column_on_two_ranks(tmp_path, parallel):
    model, other = (
        plain.save_model(tmp_path / name, max_position_embeddings=256, num_hidden_layers=layers)
        for name, layers in (("model", 2), ("other", 1))
    )
    scored = [{"input_ids": sequence} for sequence in sequences(rows(151, 9, seed=3))]
    data = write_jsonl(tmp_path / "rows.jsonl", [*mixed(), *scored])
    more = [f"reference={other}", "score.top_k=2", "score.entropy=true"]
    plain.command("score_logprobs", model, data, tmp_path / "one", *more, "collator=training")
    settings = [f"model={model}", f"+data={data}", f"output.dir={tmp_path / 'two'}", *more]
    succeeds(2, "score-logprobs", *settings, f"parallel={parallel}", "collator.max_tokens=64")
    assert "carried_prefixes" in (tmp_path / "two/run.json").read_text()
    lines = (read_jsonl(tmp_path / run / "scores.jsonl") for run in ("one", "two"))
    for expected, found in zip(*lines, strict=True):
        for key in ("token_logprobs", "token_kl", "token_entropy", "top_logprobs"):
            np.testing.assert_allclose(found[key], expected[key], atol=1e-4)


@pytest.mark.parametrize("header", [1000, 8000])
def test_a_training_step_computes_its_header_once(tmp_path, monkeypatch, header):
    model, records = plain.save_model(tmp_path / "model", **LONG), rows(header, 32)
    data, usual, counts = write_jsonl(tmp_path / "rows.jsonl", records), Engine.loss_inputs, []

    def counted(engine, batch, *more):
        counts.append(batch.input_ids.numel())
        return usual(engine, batch, *more)

    monkeypatch.setattr(Engine, "loss_inputs", counted)
    more = ["train.batch_size=32", "train.steps=1", "data.max_length=9000"]
    plain.command("train", model, data, tmp_path / "run", *more)
    assert header < sum(counts) <= 1.05 * tree_size(records)
