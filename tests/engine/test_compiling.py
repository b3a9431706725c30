"""The size of the work decides what is compiled. Here the CPU stands in for a GPU."""

import json

import numpy as np
import pytest
import torch

import seqtool
from scripts.gpu_check.models import make_config, random_model
from seqtool.data import loader
from seqtool.engine import compiling, fused_layers
from seqtool.engine.compiling import COMPILED_PATHS, OVERRIDE, Workload
from seqtool.engine.model_info import ModelInfo
from seqtool.scoring.runner import Runner
from tests import fusing, models, reference
from tests.cli import seqtool as command_line
from tests.cli import write_jsonl
from tests.scale.launch import succeeds
from tests.training import plain

CUDA = torch.device("cuda")
ROWS = np.random.default_rng(0).integers(3, 97, (12, 21)).tolist()
RECORDS = [{"input_ids": ids} for ids in ROWS]


def repaid_from(positions, patch=None, kernels=lambda kernel: kernel):
    """From so many positions on, the work repays the fused layers, and nothing else."""
    patch = patch or pytest.MonkeyPatch()
    patch.setattr(compiling, "compiles_on", lambda device: True)
    patch.setattr(compiling, "_LEAST_FUSED_BATCH", 0)
    limits = {"fused_layers": positions}
    patch.setattr(Workload, "break_even", lambda _, path: limits.get(path, np.inf))
    patch.setattr(fused_layers, "compiled_by_rows", kernels)


def provenance(path):
    return json.loads(path.read_text())["provenance"]


@pytest.mark.parametrize("shape", ["bench-0.5b", "bench-8b"])
def test_wikitext_2_compiles_nothing_and_a_large_corpus_everything(shape):
    model_info = ModelInfo(random_model(make_config(shape, tiny=False), "meta"))
    workload = Workload(model_info, CUDA)
    workload.add(300_000)
    assert workload.paths() == [] and workload.is_open
    workload.add(300_000, still_to_come=20_000_000)
    assert workload.paths() == list(COMPILED_PATHS) and not workload.is_open
    assert workload.suits_fused_layers(16384) and not workload.suits_fused_layers(512)
    on_cpu = Workload(model_info, torch.device("cpu"))
    on_cpu.add(1e12)
    assert on_cpu.paths() == []


def test_the_variable_overrides_the_rule(monkeypatch):
    model_info = ModelInfo(models.tiny("llama"))
    for asked, paths in [("all", [*COMPILED_PATHS]), ("none", []), ("fused_head", ["fused_head"])]:
        monkeypatch.setenv(OVERRIDE, asked)
        workload = Workload(model_info, CUDA)
        assert workload.paths() == paths
        workload.add(1e15)
        assert workload.paths() == paths
    monkeypatch.setenv(OVERRIDE, "yes")
    with pytest.raises(seqtool.ConfigError, match="SEQTOOL_COMPILE must be auto, all, none"):
        Workload(model_info, CUDA)


def test_a_scorer_proves_a_path_late_on_the_weights_as_they_are_then(monkeypatch, caplog):
    repaid_from(300, monkeypatch)
    model = models.tiny("llama")
    scorer = seqtool.Scorer(model)
    scorer.perplexity(RECORDS)
    assert "fused_layers" not in scorer.fast_paths
    for use in (lambda: scorer.perplexity(RECORDS), lambda: scorer.log_probs(torch.tensor(ROWS))):
        with torch.no_grad():
            model.lm_head.weight *= 1.5
        use()
        assert {"fused_layers", "packed"} <= set(scorer._engine.paths_taken)
    (line,) = scorer.score(RECORDS[:1])
    expected = reference.log_probs(model, ROWS[0])
    np.testing.assert_allclose(line["token_logprobs"], expected, atol=1e-4)
    assert "is off" not in caplog.text


def test_a_path_that_scoring_brings_in_has_its_gradients_proved_too(monkeypatch, caplog):
    def wrong_backward(kernel):
        factor = 1.05 if kernel is fused_layers._gradients else 1
        return lambda *by_row, **shared: tuple(x * factor for x in kernel(*by_row, **shared))

    repaid_from(200, monkeypatch, wrong_backward)
    scorer = seqtool.Scorer(models.tiny("llama"))
    scorer.log_probs(torch.tensor(ROWS[:1]))
    scorer.perplexity(RECORDS)
    assert "fused_layers" in scorer.fast_paths
    scorer.log_probs(torch.tensor(ROWS[:1]))
    assert "fused_layers is off for this model: the gradient of" in caplog.text


def test_an_interrupted_proof_leaves_its_path_off_until_the_next(monkeypatch):
    def interrupted(kernel):
        raise KeyboardInterrupt

    repaid_from(100, monkeypatch, interrupted)
    scorer = seqtool.Scorer(models.tiny("llama"))
    with pytest.raises(KeyboardInterrupt):
        scorer.perplexity(RECORDS)
    assert "fused_layers" not in scorer.fast_paths
    repaid_from(100, monkeypatch)
    scorer.perplexity(RECORDS)
    assert "fused_layers" in scorer._engine.paths_taken


@pytest.fixture
def scoring(tmp_path):
    """The arguments of a command that scores 240 positions."""
    models.tiny("llama").save_pretrained(tmp_path / "model")
    data = write_jsonl(tmp_path / "rows.jsonl", RECORDS)
    return ["score-logprobs", f"model={tmp_path / 'model'}", f"data={data}"]


@pytest.mark.parametrize("limit, is_fused", [(220, True), (260, False)])
def test_a_command_decides_at_its_first_block_and_alike_on_a_resume(
    limit, is_fused, scoring, tmp_path, monkeypatch
):
    repaid_from(limit, monkeypatch)
    monkeypatch.setattr(loader, "_MOST_ROWS", 4)
    launch, seen = Runner.launch, []

    def failing_once(runner, *arguments):
        seen.append("fused_layers" in runner.engine.fast_paths)
        if len(seen) == 3:
            raise seqtool.RunError("The third block fails.")
        return launch(runner, *arguments)

    monkeypatch.setattr(Runner, "launch", failing_once)
    assert command_line(*scoring, f"output.dir={tmp_path / 'run'}").code != 0
    assert command_line(*scoring, f"output.dir={tmp_path / 'run'}").code == 0
    assert seen == [is_fused] * 6
    assert ("fused_layers" in provenance(tmp_path / "run/run.json")["fast_paths"]) == is_fused


def _traced_from_100():
    patch = pytest.MonkeyPatch()
    repaid_from(100, patch)
    fusing.trace_row_kernels(patch)


def test_sharded_ranks_prove_a_path_together_in_mid_run(scoring, tmp_path):
    faults = dict.fromkeys([0, 1], _traced_from_100)
    succeeds(2, *scoring, f"output.dir={tmp_path / 'run'}", "parallel=fsdp", faults=faults)
    assert "fused_layers" in provenance(tmp_path / "run/run.json")["fast_paths"]
    first = json.loads((tmp_path / "run/scores.jsonl").read_text().splitlines()[0])
    expected = reference.log_probs(models.tiny("llama"), ROWS[0])
    np.testing.assert_allclose(first["token_logprobs"], expected, atol=1e-4)


def test_training_decides_by_all_its_steps(tmp_path, monkeypatch):
    start = plain.save_model(tmp_path / "start", "llama")
    pairs = write_jsonl(tmp_path / "pairs.jsonl", plain.pairs())
    options = [*plain.FOUR_STEPS, "train.activation_checkpointing=true"]
    long = plain.arguments(start, pairs, tmp_path / "long", *options, "parallel=fsdp")
    stderr = succeeds(2, *long, faults=dict.fromkeys([0, 1], _traced_from_100)).stderr
    assert "Compiling fused_layers" in stderr and "is off" not in stderr
    assert "fused_layers" in provenance(tmp_path / "long/train.json")["fast_paths"]
    plain.assert_equals_plain(tmp_path / "long", start, "sft")

    repaid_from(100_000, monkeypatch)
    plain.train(start, pairs, tmp_path / "short", *options)
    assert "fused_layers" not in provenance(tmp_path / "short/train.json")["fast_paths"]
