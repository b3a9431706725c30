"""However the work is split, the numbers are those of one process."""

import numpy as np
import pytest
import torch

from tests import models
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.ranks import in_ranks
from tests.scale import cases
from tests.scale.cases import assert_close, assert_plain_scores, assert_same_scores, read_json
from tests.scale.conftest import SETTINGS
from tests.scale.launch import all_succeed, forked, succeeds

SPLITS = {
    "3 ranks": (3, "parallel=data"),
    "sp2": (2, "parallel=sp2"),
    "2 x sp2": (4, "parallel=sp2"),
    "fsdp": (3, "parallel=fsdp"),
    "sp2 with fsdp": (4, "parallel=sp2", "parallel.shard_weights=true"),
}


def alone(*arguments):
    outcome = seqtool(*arguments)
    assert outcome.code == 0, outcome.stderr
    return outcome


@pytest.mark.parametrize(
    ("model_type", "ranks", "parallel"),
    [
        ("llama", 4, "sp4"),
        ("gpt_oss", 2, "sp2"),
        ("gpt_oss", 4, "sp4"),
        ("gpt_oss", 2, "fsdp"),
        ("gpt2", 2, "sp2"),
    ],
)
def test_prefixes_windows_and_sinks(saved, tmp_path, model_type, ranks, parallel):
    model, folder = saved(model_type)
    data = write_jsonl(tmp_path / "groups.jsonl", cases.families())
    settings = [f"data={data}", f"model={folder}", f"output.dir={tmp_path}"]
    settings += [f"parallel={parallel}", "collator.max_tokens=256"]
    all_succeed(ranks, [["score-logprobs", *settings]])
    assert_plain_scores(tmp_path, model, cases.families())
    assert "shared_prefixes" in read_json(tmp_path / "run.json")["provenance"]["fast_paths"]


@pytest.mark.parametrize(
    ("rows", "ranks", "parallel"),
    [(5, 2, "data"), (1, 4, "data"), (1, 4, "sp2"), (1, 3, "fsdp")],
)
def test_idle_and_uneven_ranks(saved, tmp_path, rows, ranks, parallel):
    model, folder = saved()
    records = cases.documents(rows)
    data = write_jsonl(tmp_path / "rows.jsonl", records)
    settings = [f"data={data}", f"model={folder}", f"output.dir={tmp_path}"]
    first, *others = forked(ranks, "score-logprobs", *settings, f"parallel={parallel}")
    assert first.code == 0, first.stderr
    assert others == [(0, "", "")] * (ranks - 1)  # only rank 0 speaks
    assert_plain_scores(tmp_path, model, records)


def test_no_target_is_lost_at_a_shards_edge(saved, tmp_path):
    model, folder = saved()
    ids = cases.documents(1, 22, 22)[0]["input_ids"]
    # 21 positions are fed, and the first shard holds 11 of them.
    records = [{"prompt_ids": ids[:n], "completion_ids": [ids[n:]]} for n in (10, 11, 12, 21)]
    records.append({"prompt_ids": ids[:1], "completion_ids": [ids[1:2]]})
    data = write_jsonl(tmp_path / "rows.jsonl", records)
    settings = [f"data={data}", f"model={folder}", f"output.dir={tmp_path}"]
    succeeds(2, "score-logprobs", *settings, "parallel=sp2", "collator.max_tokens=2")
    assert_plain_scores(tmp_path, model, records)


@pytest.mark.parametrize("split", SPLITS)
def test_reference_top_k_and_hidden_states(saved, tmp_path, split):
    ranks, *parallel = SPLITS[split]
    data = write_jsonl(tmp_path / "rows.jsonl", cases.documents(7))
    command = ["score-logprobs", f"data={data}", f"model={saved()[1]}", "collator.max_tokens=64"]
    command += [f"reference={saved('llama', 1)[1]}", "score.top_k=3", "score.entropy=true"]
    command += ["score.hidden_states=true", "score.layers=[0,1,2]"]
    one, many = tmp_path / "one", tmp_path / "many"
    alone(*command, f"output.dir={one}")
    all_succeed(ranks, [[*command, *parallel, f"output.dir={many}"]])
    assert_same_scores(many, one)
    files = [sorted(folder.glob("features/*/*")) for folder in (one, many)]
    assert len(files[0]) == 7
    for expected, found in zip(*files, strict=True):
        torch.testing.assert_close(torch.load(found), torch.load(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("split", ["3 ranks", "2 x sp2"])
def test_eval_ppl_on_text_and_chats(quick_model, tmp_path, split):
    ranks, *parallel = SPLITS[split]
    sets = "data.sets={text:'seqtool:sample.jsonl',chat:'seqtool:sample-chat.jsonl'}"
    command = ["eval-ppl", sets, "data.limit=7", "protocol.window=32", f"model={quick_model}"]
    one, many = tmp_path / "one", tmp_path / "many"
    alone(*command, f"output.dir={one}")
    succeeds(ranks, *command, *parallel, f"output.dir={many}")
    ours, theirs = (read_json(folder / "results.json")["overall"] for folder in (many, one))
    assert (ours["tokens"], ours["documents"]) == (theirs["tokens"], 14)
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
    assert_close(*(read_jsonl(folder / "documents.jsonl") for folder in (many, one)), slack=1e-3)


def test_collate_check_sweep_goes_on_after_findings(saved, tmp_path):
    records = cases.documents(2500, longest=8)  # several blocks
    good = write_jsonl(tmp_path / "good.jsonl", records[:5])
    records[1500] = records[7] = {"input_ids": [5, 1000]}
    bad = write_jsonl(tmp_path / "bad.jsonl", records)
    command = ["collate-check", f"model={saved()[1]}"]
    assert seqtool(*command, f"data={bad}", f"output.dir={tmp_path / 'one'}").code == 1
    outcomes = forked(2, *command, "-m", f"data={bad},{good}", f"output.dir={tmp_path / 'two'}")
    assert [outcome.code for outcome in outcomes] == [1, 1]
    ours, theirs = (read_json(tmp_path / name / "check.json") for name in ("two/0", "one"))
    assert (ours["findings"], ours["stats"]) == (theirs["findings"], theirs["stats"])
    assert [7, 1500] in [finding["rows"] for finding in ours["findings"]]
    assert (tmp_path / "two/1/check.json").exists()


def test_bloom_is_refused_for_sp_and_falls_back_under_fsdp(saved, tmp_path):
    model, folder = saved("bloom")
    data = write_jsonl(tmp_path / "groups.jsonl", cases.families())
    command = ["score-logprobs", f"data={data}", f"model={folder}", f"output.dir={tmp_path}"]
    for outcome in forked(2, *command, "parallel=sp2"):
        assert outcome.code == 2
        assert "cannot run sequence-parallel" in outcome.stderr
        assert "parallel=data" in outcome.stderr
    assert "packed is off" in succeeds(3, *command, "parallel=fsdp").stderr
    assert_plain_scores(tmp_path, model, cases.families())


@pytest.mark.parametrize(("ranks", "advice"), [(1, 2), (3, 4)])
def test_a_degree_must_divide_the_ranks(saved, tmp_path, ranks, advice):
    settings = ["data=sample", f"model={saved()[1]}", f"output.dir={tmp_path}", "parallel=sp2"]
    for outcome in forked(ranks, "eval-ppl", *settings):
        assert outcome.code == 2
        assert f"torchrun --nproc-per-node {advice} -m seqtool" in outcome.stderr


def _choose_bf16():
    from seqtool.engine import precision

    precision.choose_precision = lambda *_: precision.Precision("bf16", torch.bfloat16)


def test_ranks_whose_cards_choose_different_precisions_stop(saved, tmp_path):
    settings = ["data=sample", f"model={saved()[1]}", f"output.dir={tmp_path}"]
    for outcome in forked(2, "eval-ppl", *settings, faults={1: _choose_bf16}):
        assert outcome.code == 2 and "fp32 on cpu, but rank 1 in bf16 on cpu" in outcome.stderr


def _tiny_engine(model_type, rank, size, **parallel):
    from seqtool.config import ParallelConfig
    from seqtool.engine.engine import Engine
    from seqtool.engine.precision import Precision
    from seqtool.runtime.world import World

    model = models.tiny(model_type, **SETTINGS[model_type])
    how = {"parallel": ParallelConfig(**parallel), "world": World(rank, size)}
    return model, Engine(model, Precision.of_weights(model.dtype), model.device, **how)


def _family_rows():
    groups = cases.families()[::2]
    return [
        (g["prompt_ids"] + ids, len(g["prompt_ids"])) for g in groups for ids in g["completion_ids"]
    ]


def _weighted(log_probs):
    return (log_probs * (torch.arange(len(log_probs)) % 4)).mean()


def _gradients(rank, model_type, degree):
    from seqtool.batching.batches import build_batch
    from seqtool.types import Example

    model, engine = _tiny_engine(model_type, rank, degree, sp_degree=degree)
    examples = [Example(np.array(ids), np.arange(len(ids)) >= n) for ids, n in _family_rows()]
    with engine.backbone.log_probs(build_batch(examples, engine.batching)) as log_probs:
        _weighted(log_probs).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(("model_type", "degree"), [("llama", 2), ("gpt_oss", 2), ("gpt_oss", 3)])
def test_sequence_parallel_gradients_add_up_to_autograds(model_type, degree):
    shares = in_ranks(degree, _gradients, model_type, degree)
    model, pieces = models.tiny(model_type, **SETTINGS[model_type]), []
    for ids, first in _family_rows():
        row = torch.tensor(ids)
        table = model(row[None, :-1]).logits[0].log_softmax(-1)
        pieces.append(table.gather(1, row[1:, None])[first - 1 :, 0])
    _weighted(torch.cat(pieces)).backward()
    for name, weight in model.named_parameters():
        total = sum(share[name] for share in shares)
        torch.testing.assert_close(total, weight.grad, atol=1e-5, rtol=1e-4, msg=name)


def _weights_held(rank):
    from seqtool.engine.head import Request

    model, engine = _tiny_engine("llama", rank, 2, shard_weights=True)
    engine.score(engine.filler(), Request())
    return sum(weight.to_local().numel() for weight in model.model.layers.parameters())


def test_under_fsdp_a_rank_keeps_half_of_the_layers_weights():
    layers = models.tiny("llama", **SETTINGS["llama"]).model.layers
    assert in_ranks(2, _weights_held) == [sum(w.numel() for w in layers.parameters()) // 2] * 2
