"""The GPU check must be able to fail. CI also runs it on the CPU, where it must pass."""

import json
import math
import subprocess
import sys

import psutil
import pytest
import torch

from scripts.gpu_check import benchmark, clone, head, hybrid, marked_tests, models, plain, precision
from scripts.gpu_check.agreement import PlainScores, judge_paths
from scripts.gpu_check.commands import Commands
from scripts.gpu_check.findings import Failure, Findings
from scripts.gpu_check.one_rank import seqtool
from scripts.gpu_check.paths import judge_compiled
from scripts.gpu_check.report import write_report
from scripts.gpu_check.settings import Settings
from scripts.gpu_check.supervisor import supervise
from seqtool.engine.head import fused

ROWS = torch.randint(512, (3, 40), generator=torch.Generator().manual_seed(0))
MARK = "mark." + "gpu"  # Spelled out, it would put this file among those that the check collects.
REQUESTS = [(row[:1], row[1:]) for row in ROWS.tolist()]


def tiny(shape):
    return models.random_model(models.make_config(shape, tiny=True), "cpu")


@torch.no_grad()
def packed(model, fault=None):
    """The rows end to end in one pass, as a fast path would run them."""
    count, width = ROWS.shape
    place = torch.arange(count * width)
    positions, back = place % width, place[:, None] - place
    sees = (back >= 0) & (back <= positions[:, None] + (4 if fault == "leak" else 0))
    masks = torch.where(sees, 0.0, -math.inf).to(model.dtype)[None, None]
    if window := getattr(model.config, "sliding_window", None):
        near = masks if fault == "window" else masks.masked_fill(back >= window, -math.inf)
        masks = {"full_attention": masks, "sliding_attention": near}
    if fault == "positions":  # as if a shared prefix of 8 tokens were counted one too long
        positions = positions + (positions >= 8)
    logits = model(ROWS.view(1, -1), attention_mask=masks, position_ids=positions[None]).logits
    log_probs = logits.view(count, width, -1)[:, :-1].float().log_softmax(2)
    return log_probs.gather(2, ROWS[:, 1:, None])[..., 0].tolist()


@pytest.mark.parametrize("shape", ["llama", "qwen3", "gemma", "gpt2"])
def test_a_sound_packed_pass_agrees_and_faulty_ones_do_not(shape):
    model = tiny(shape)
    expected = PlainScores(model, REQUESTS)
    expected.judge_tokens(packed(model), {})
    for fault in ["leak", "positions", *(["window"] if shape == "gemma" else [])]:
        with pytest.raises(Failure, match="x the tolerance"):
            expected.judge_tokens(packed(model, fault), {})


@pytest.mark.parametrize("error", [0.3, math.nan])
def test_one_wrong_token_fails(error):
    model = tiny("llama")
    scores = packed(model)
    scores[1][20] += error
    with pytest.raises(Failure, match="x the tolerance"):
        PlainScores(model, REQUESTS).judge_tokens(scores, {})


def test_weights_that_hide_faults_make_the_check_blind(monkeypatch):
    monkeypatch.setattr(models, "_GAIN", 0.1)
    model = tiny("llama")
    with pytest.raises(Failure, match="blind"):
        PlainScores(model, REQUESTS).judge_tokens(packed(model), {})


@pytest.mark.parametrize("shape", ["gemma", "gpt2", "bench-0.5b"])
def test_widening_a_module_at_a_time_is_the_fp32_pass(shape):
    model = tiny(shape)
    with plain.in_fp32(model):
        found = plain.log_probs(model, REQUESTS[0])
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert torch.equal(found, plain.log_probs(model.float(), REQUESTS[0]))


@pytest.mark.parametrize("name", ["score", "evaluate", "sft", "dpo"])
def test_a_command_that_ignores_the_window_fails(name, tmp_path):
    commands = Commands("gemma", Settings("gemma", "cpu", str(tmp_path)), tmp_path)
    config = commands.saved / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": 2048}))
    command = getattr(commands, name)()
    seqtool(command.arguments)
    with pytest.raises(Failure, match="x the tolerance"):
        command.judge({})


@pytest.mark.parametrize("shape", ["deltanet", "mamba2"])
def test_a_hybrid_whose_branches_lose_their_state_fails(shape, monkeypatch):
    checks = hybrid.HybridChecks(Settings(shape, "cpu", ""))
    checks.shared({})
    monkeypatch.setattr("seqtool.engine.recurrent.layout._starting_states", lambda *_: None)
    for check in (checks.shared, checks.carried, checks.gradients):
        with pytest.raises(Failure, match="x the tolerance"):
            check({})


def test_a_lost_fast_path_fails_with_its_reason():
    with pytest.raises(Failure, match=r"Not used: fused_attention.*did not compile"):
        judge_paths(["packed", "tiled_head"], ["fused_attention: did not compile"], True, {})


def test_dropout_excuses_fused_attention_but_not_the_fused_head():
    judge_paths(["packed", "tiled_head", "fused_head", "fused_layers"], [], True, {}, dropout=True)
    with pytest.raises(Failure, match=r"Not used: fused_head\."):
        judge_paths(["packed", "tiled_head"], [], True, {}, dropout=True, has_layers_to_fuse=False)


@pytest.mark.parametrize("choice", ["auto", "fused_layers", "all"])
def test_other_compiled_paths_than_those_asked_for_fail(choice):
    judge_compiled(["fused_head"], "fused_head", on_gpu=True)
    with pytest.raises(Failure, match=r"It compiled \['fused_head'\], not"):
        judge_compiled(["fused_head"], choice, on_gpu=True)


@pytest.mark.parametrize(
    "faulty, fault, failed, why",
    [
        (fused._reduce, lambda found: (found[0] + 1e-3, *found[1:]), 4, "logprobs"),
        (fused._reduce, lambda found: (*found[:2], found[2] + 1, *found[3:]), 2, "greedy"),
        (fused._gradient, lambda found: found * 1.02, 2, "gradient"),
        (fused._gradient, lambda found: 1 / 0, 2, "did not run: ZeroDivisionError"),
    ],
)
def test_a_faulty_fused_head_fails(faulty, fault, failed, why, monkeypatch, tmp_path):
    def uncompiled(kernel):
        return (lambda *a, **k: fault(kernel(*a, **k))) if kernel is faulty else kernel

    monkeypatch.setattr(fused, "compiled_by_rows", uncompiled)
    head.run(Settings("head", "cpu", ""), findings := Findings(tmp_path, "head"))
    failures = [found.why for found in findings.read().values() if found.status == "failed"]
    assert len(failures) == failed and all(why in failure for failure in failures)


@pytest.mark.parametrize(
    "limit, failed",
    [(0.5, []), (math.inf, ["auto, noisy", "bf16 by name"]), (0, ["auto, sound"])],
)
def test_a_wrong_choice_of_precision_fails(limit, failed, monkeypatch, tmp_path):
    for module in ("seqtool.engine.precision", "scripts.gpu_check.precision"):
        monkeypatch.setattr(f"{module}.offers_bf16", lambda device: True)
    monkeypatch.setattr("seqtool.engine.precision._NOISE_LIMIT", limit)
    monkeypatch.chdir(tmp_path)
    precision.run(Settings("precision", "cpu", ""), findings := Findings(tmp_path, "precision"))
    failures = [name for name, finding in findings.read().items() if finding.status != "passed"]
    assert len(failures) == len(failed) and all(map(str.startswith, failures, failed))


def test_a_batch_size_that_runs_out_of_memory_is_passed_over():
    def seconds_at(size):
        if size > 16:
            raise torch.OutOfMemoryError
        return {16: 5, 8: 3, 4: 4}[size]

    assert benchmark.best_batch_size(seconds_at, requests=100) == 8


def test_a_card_too_small_for_8b_is_skipped(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (15e9, 16e9))
    benchmark.run(Settings("bench-8b", "cuda", ""), findings := Findings(tmp_path, "bench-8b"))
    (finding,) = findings.read().values()
    assert finding.status == "skipped" and "needs 22 GB" in finding.why


def test_missing_test_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(marked_tests, "find_spec", lambda name: name == "pytest")
    marked_tests.run(Settings("tests", "cpu", ""), findings := Findings(tmp_path, "tests"))
    assert "need hypothesis" in findings.read()["pytest"].why


@pytest.fixture
def staged(tmp_path):
    clone.stage(tmp_path / "clone")
    return tmp_path / "clone"


def part(code):
    """The command of a part that runs `code` with its `findings`."""
    imports = "from pathlib import Path\nfrom scripts.gpu_check.findings import *"
    return [sys.executable, "-c", f"{imports}\nfindings = Findings(Path('..'), 'tests')\n{code}"]


@pytest.mark.parametrize(
    "test, failure",
    [
        (f"@pytest.{MARK}\ndef test_it(): pytest.skip()", "test_it: It was skipped"),
        (f"# Nothing has {MARK} here.", "NO_TESTS_COLLECTED"),
    ],
)
def test_on_cuda_tests_that_do_not_run_fail(test, failure, staged, tmp_path):
    (staged / "tests").rename(staged / "unused")
    (staged / "tests").mkdir()
    (staged / "tests" / "test_it.py").write_text(f"import pytest\n{test}")
    code = "from scripts.gpu_check.marked_tests import *\nrun(Settings('', 'cuda', ''), findings)"
    supervise("tests", part(code), staged, tmp_path, 300)
    (found,) = write_report(tmp_path)
    assert failure in found


def test_the_copy_runs_with_no_site_packages(staged):
    code = "import seqtool.conf, importlib.metadata as m; print(seqtool.conf.__file__)\n"
    code += "print(m.version('seqtool'))"
    command, variables = [sys.executable, "-S", "-c", code], clone.environment(staged)
    path, version = subprocess.check_output(command, cwd=staged, env=variables, text=True).split()
    assert path.startswith(str(staged))
    assert f'version = "{version}"' in (staged / "pyproject.toml").read_text()


def test_a_part_past_its_limit_keeps_its_findings_and_parts_add_up(staged, tmp_path):
    code = """
import subprocess
with findings.checking("wrong"): 1 / 0
with findings.checking("right") as figures: figures["Error"] = "0.25"
with findings.checking("endless"):
    rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path("pid").write_text(str(rank.pid))
    rank.wait()
"""
    supervise("tests", part(code), staged, tmp_path, 5)
    supervise("gpt2", part("raise SystemExit(3)"), staged, tmp_path, 300)
    failed = [line.partition(":")[0] for line in write_report(tmp_path)]
    assert failed == ["tests, process", "tests, wrong", "tests, endless", "gpt2, process"]
    report = (tmp_path / "report.md").read_text()
    for words in ("0.25", "ZeroDivisionError", "limit of 5 s", "status 3", "| llama | not run"):
        assert words in report
    rank = int((staged / "pid").read_text())
    assert not psutil.pid_exists(rank) or psutil.Process(rank).status() == psutil.STATUS_ZOMBIE
