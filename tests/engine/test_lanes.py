"""Two batches at once get the scores of the plain forward, and leave the model as it was."""

import json
import threading
from contextvars import copy_context
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model

import seqtool
from seqtool.engine import lanes, matmul
from seqtool.engine.task_sharing import Offers, share
from tests import cli, models
from tests.engine.test_prefixes import assert_plain, ids, positions_fed, rows, tree_size

WIDE = {"hidden_size": 512, "max_position_embeddings": 2048, "initializer_range": 0.02}
# Each batch has its own length, its own trimmed positions and its own attention.
PROMPTED = [{"prompt_ids": ids(200 + n, n), "completion_ids": ids(110, [n, 1])} for n in range(13)]


@pytest.fixture(autouse=True)
def two_threads():
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(usual)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_pairs_get_the_plain_scores_every_time(name):
    model = models.tiny(name, **WIDE).train()
    scorer = seqtool.Scorer(model)
    lines = list(scorer.score(PROMPTED))
    assert {"paired_batches", "trimmed_last_layer"} <= {*scorer._engine.paths_taken}
    assert lines == list(scorer.score(PROMPTED))
    assert model.training
    assert torch.get_num_threads() == 2
    assert_plain(model.eval(), PROMPTED, lines)


def test_spare_positions_of_onednn_change_no_score(monkeypatch):
    monkeypatch.setenv(matmul.OVERRIDE, "onednn")
    model, records = models.tiny("llama", **WIDE), rows(200, 3, 34)
    scorer = seqtool.Scorer(model)
    with positions_fed(model) as counts:
        lines = list(scorer.score(records))
    assert (tree_size(records), counts) == (299, [300])
    assert_plain(model, records, lines)


def test_a_lane_that_has_finished_takes_the_last_tasks_of_the_other():
    last_has_run = threading.Event()

    def wait():
        assert last_has_run.wait(60)
        return "first"

    def last():
        last_has_run.set()
        return "last"

    with lanes.new_lane() as busy:
        job = partial(copy_context().run, share, [wait, lambda: "middle", last])
    results = lanes.run_together([busy, Offers()], [job, lambda: "idle"])
    assert results == [["first", "middle", "last"], "idle"]


def test_pairs_take_a_carried_prefix():
    model, records = models.tiny("llama", **WIDE), rows(700, 100, 60)
    scorer = seqtool.Scorer(model)
    lines = list(scorer.score(records))
    assert {"paired_batches", "carried_prefixes"} <= {*scorer._engine.paths_taken}
    assert_plain(model, records, lines, every=9)


def test_pairs_write_and_read_a_stored_reference(tmp_path):
    models.tiny("llama", **WIDE).save_pretrained(tmp_path / "model")
    data = cli.write_jsonl(tmp_path / "rows.jsonl", PROMPTED)
    runs = {"base": "output.as_reference=true", "judged": f"reference={tmp_path / 'base'}"}
    for name, setting in runs.items():
        places = [f"+data={data}", f"model={tmp_path / 'model'}", f"output.dir={tmp_path / name}"]
        outcome = cli.seqtool("eval-ppl", *places, setting)
        assert outcome.code == 0, outcome.stderr
        results = json.loads((tmp_path / name / "results.json").read_text())
        assert "paired_batches" in results["provenance"]["fast_paths"]
    assert results["overall"]["reference"]["kl_percentiles"]["max"] < 1e-5


def test_a_hook_of_the_user_sees_one_batch_at_a_time():
    model = models.tiny("llama", **WIDE)
    scorer = seqtool.Scorer(model)
    assert "paired_batches" in scorer._engine.fast_paths
    with positions_fed(model):
        list(scorer.score(PROMPTED))
    assert "paired_batches" not in scorer._engine.paths_taken


def test_a_hook_on_every_module_sees_one_batch_at_a_time():
    scorer = seqtool.Scorer(models.tiny("llama", **WIDE))
    assert "paired_batches" in scorer._engine.fast_paths
    with torch.nn.modules.module.register_module_forward_hook(lambda *arguments: None):
        list(scorer.score(PROMPTED))
    assert "paired_batches" not in scorer._engine.paths_taken


def test_a_budget_of_the_user_holds_for_all_that_is_in_memory():
    scorer = seqtool.Scorer(models.tiny("llama", **WIDE), max_tokens=1024)
    list(scorer.score(PROMPTED))
    assert "paired_batches" not in scorer._engine.paths_taken


def test_rope_that_follows_the_batch_is_never_shared():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    scorer = seqtool.Scorer(models.tiny("llama", **WIDE, rope_parameters=rope))
    assert "paired_batches" not in scorer._engine.fast_paths


def test_a_plain_lora_is_shared():
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(models.tiny("llama", **WIDE), lora).eval()
    scorer = seqtool.Scorer(model)
    assert_plain(model, PROMPTED, scorer.score(PROMPTED), every=4)
    assert "paired_batches" in scorer._engine.paths_taken


def test_a_lora_that_rewrites_the_experts_in_each_forward_is_never_shared():
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(target_modules=[], target_parameters=experts, init_lora_weights=False)
    model = get_peft_model(models.tiny("mixtral", **WIDE), lora).eval()
    scorer = seqtool.Scorer(model)
    # Even a probe could leave the model with the adapter applied twice.
    assert "paired_batches" not in [*scorer.fast_paths, *scorer._engine.switched_off]
    assert_plain(model, PROMPTED, scorer.score(PROMPTED), every=4)


def test_the_autocast_of_the_caller_changes_no_score():
    model = models.tiny("llama", **WIDE)
    expected = list(seqtool.Scorer(model).score(PROMPTED[:4]))
    with torch.autocast("cpu", torch.bfloat16):
        assert list(seqtool.Scorer(model).score(PROMPTED[:4])) == expected


def differing_in_another_thread(monkeypatch, change):
    usual = torch.nn.Embedding.forward

    def forward(module, tokens):
        if threading.current_thread() is threading.main_thread():
            return usual(module, tokens)
        return change(usual(module, tokens))

    monkeypatch.setattr(torch.nn.Embedding, "forward", forward)


def test_the_self_check_notices_a_model_that_differs_in_the_second_lane(monkeypatch):
    differing_in_another_thread(monkeypatch, lambda states: states * 1.1)
    model = models.tiny("llama", **WIDE)
    scorer = seqtool.Scorer(model)
    assert [*scorer._engine.switched_off] == ["paired_batches"]
    assert_plain(model, PROMPTED, scorer.score(PROMPTED), every=4)


def test_a_pair_that_runs_out_of_memory_goes_on_one_batch_at_a_time(monkeypatch):
    def fail(states):
        raise MemoryError

    model = models.tiny("llama", **WIDE)
    scorer = seqtool.Scorer(model)
    differing_in_another_thread(monkeypatch, fail)
    assert_plain(model, PROMPTED, scorer.score(PROMPTED), every=4)
    assert torch.get_num_threads() == 2
