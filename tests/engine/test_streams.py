"""Two batches at a time give the same scores, and run only where the model can be shared."""

import threading
import time
from concurrent.futures import CancelledError
from dataclasses import replace

import numpy as np
import pytest
import torch

import seqtool
from seqtool.collate.plan import Plan
from seqtool.engine import engine
from seqtool.engine.attention import PackedLayout
from seqtool.engine.backbone import Backbone
from seqtool.engine.precision import Precision
from seqtool.engine.streams import can_stream, streamed
from seqtool.scoring.schedule import for_streams
from seqtool.types import Example
from tests import models, reference
from tests.engine.test_architectures import PACKED, tiny

ROWS = [np.random.default_rng(n).integers(3, 97, 40 + n % 7).tolist() for n in range(12)]
# Some batches trim their last layer, and some do not.
RECORDS = [
    {"prompt_ids": ids[:cut], "completion_ids": ids[cut:]}
    for ids, cut in zip(ROWS, [1, 30] * 6, strict=True)
]


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def heads(monkeypatch):
    """For each batch, its thread and torch's threads there."""
    seen, usual = [], engine.score_targets

    def spy(*arguments):
        seen.append((threading.current_thread(), torch.get_num_threads()))
        return usual(*arguments)

    monkeypatch.setattr(engine, "score_targets", spy)
    return seen


def check_scores(scorer):
    lines = list(scorer.score(RECORDS))
    for ids, line in zip(ROWS, lines, strict=True):
        expected = reference.log_probs(scorer.model, ids)[-line["num_tokens"] :]
        np.testing.assert_allclose(line["token_logprobs"], expected, atol=1e-4)
    return lines


@pytest.mark.parametrize("name", sorted(set(PACKED) - {"phi3"}))
def test_streams_in_step_with_each_other(name, monkeypatch):
    """Each waits for the other in every layer, so whatever they could mix up, they do."""
    scorer = seqtool.Scorer(tiny(name), max_tokens=48)
    assert "two_streams" in scorer.fast_paths
    meeting, usual = threading.Barrier(2, timeout=60), PackedLayout.attend

    def meet(*arguments):
        if threading.current_thread() is not threading.main_thread():
            meeting.wait()
            met.append(True)
        return usual(*arguments)

    met = []
    monkeypatch.setattr(PackedLayout, "attend", meet)
    check_scores(scorer)
    assert len(met) >= len(ROWS) * 2


def test_runs_repeat_exactly_and_leave_no_trace(heads):
    model = models.tiny("gpt2").train()
    scorer = seqtool.Scorer(model, max_tokens=48)
    assert list(scorer.score(RECORDS)) == list(scorer.score(RECORDS))
    assert {threads for _, threads in heads} == {1}
    assert not any(thread.is_alive() for thread, _ in heads)
    assert all(m.training and not m._forward_pre_hooks for m in model.modules())
    assert torch.is_grad_enabled() and torch.get_num_threads() == 2
    later = []
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert later == [2]


def test_a_hook_added_later_has_the_model_to_itself(heads):
    scorer = seqtool.Scorer(models.tiny("llama"), max_tokens=48)
    scorer.model.model.norm.register_forward_hook(lambda module, given, output: output * 2)
    check_scores(scorer)
    assert set(heads) == {(threading.main_thread(), 2)}


def test_a_model_that_keeps_state(monkeypatch, caplog):
    model = models.tiny("llama")
    usual = type(model.model.norm).forward

    def remembering(self, states):
        self.last = states
        return usual(self, self.last)

    monkeypatch.setattr(type(model.model.norm), "forward", remembering)
    scorer = seqtool.Scorer(model, max_tokens=48)
    assert "its forward pass changes last of model." in caplog.text
    assert "packed" in scorer.fast_paths
    check_scores(scorer)


def test_a_model_that_changes_a_module_and_puts_it_back(monkeypatch, caplog):
    model = models.tiny("llama")
    layer = type(model.model.layers[0])

    def meddling(self, *arguments, usual=layer.forward, **options):
        self.mlp.busy = True
        output = usual(self, *arguments, **options)
        del self.mlp.busy
        return output

    monkeypatch.setattr(layer, "forward", meddling)
    assert "two_streams" not in seqtool.Scorer(model).fast_paths
    assert "changes busy of model.layers.0.mlp" in caplog.text


def test_dropout_is_off_before_any_stream_starts(monkeypatch):
    """Else the first stream to end a batch would turn it back on under the other."""
    scorer = seqtool.Scorer(models.tiny("gpt2").train(), max_tokens=48)
    usual, modes = engine.Engine.score, []

    def score(*arguments):
        modes.append(scorer.model.training)
        return usual(*arguments)

    monkeypatch.setattr(engine.Engine, "score", score)
    list(scorer.score(RECORDS))
    assert modes == [False] * len(RECORDS) and scorer.model.training


def test_the_callers_autocast_keeps_batches_in_its_thread(heads):
    scorer = seqtool.Scorer(models.tiny("llama"), max_tokens=48)
    with torch.autocast("cpu", torch.bfloat16):
        list(scorer.score(RECORDS))
    assert set(heads) == {(threading.main_thread(), 2)}


def test_leaving_early_abandons_the_running_batches_and_starts_no_more():
    model = models.tiny("llama")
    backbone = Backbone(model, Precision.of_weights(model.dtype), model.device)
    (layer, *_), started, abandoned = backbone.anatomy.layers, [], []

    def work(job):
        started.append(job)
        deadline = time.monotonic() + 60
        while job and time.monotonic() < deadline:
            try:
                layer()
            except TypeError:  # it got past the hooks
                time.sleep(0.05)
            except CancelledError:
                abandoned.append(job)
                time.sleep(0.05)
                break

    with streamed([backbone], work, range(50)) as results:
        next(results)
    assert sorted(abandoned) == sorted(started)[1:] and len(started) < 50


def test_batches_with_images_run_alone():
    plain = Example(np.zeros(2, np.int64), np.array([False, True]))
    examples = [plain, plain, replace(plain, images={"pixel_values": torch.zeros(1)})]
    _, alone = for_streams([Plan([index], 1000) for index in (2, 0, 1)], examples, 2, 0)
    assert [plan.members for plan in alone] == [[2]]


def test_rope_that_is_rewritten_for_long_rows():
    dynamic = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 2.0}
    for model in (tiny("phi3"), models.tiny("llama", rope_parameters=dynamic)):
        assert "two_streams" not in seqtool.Scorer(model).fast_paths


def test_a_failure_in_one_stream_ends_both(monkeypatch):
    scorer = seqtool.Scorer(models.tiny("llama"), max_tokens=48)
    before = threading.active_count()

    def broken(*arguments):
        raise ValueError("broken")

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="broken"):
        patch.setattr(engine, "score_targets", broken)
        list(scorer.score(RECORDS))
    assert threading.active_count() == before
    assert scorer.model.config._attn_implementation == "sdpa"
    check_scores(scorer)


@pytest.mark.parametrize(
    "sizes, expected",
    [
        ([1000, 1000], [1000, 1000]),
        ([1000, 1000, 1000], [1000, 1000]),
        ([1000, 500, 480], [1000, 500, 480]),
        ([1000, 300], []),
        ([4000, 4000, 900, 900], [900, 900]),
        ([4000, 4000], []),
    ],
)
def test_what_runs_side_by_side(sizes, expected):
    example = Example(np.zeros(2, np.int64), np.array([False, True]))
    together, alone = for_streams([Plan([0], size) for size in sizes], [example], 2, 0)
    assert [plan.positions for plan in together] == expected
    assert sorted(plan.positions for plan in together + alone) == sorted(sizes)


def test_batches_with_more_targets_start_first():
    examples = [Example(np.zeros(1001, np.int64), np.arange(1001) >= n) for n in (900, 1, 800, 100)]
    together, _ = for_streams([Plan([index], 1000) for index in range(4)], examples, 2, 1)
    assert [plan.members for plan in together] == [[1], [3], [2], [0]]


def test_a_lora_on_experts_which_rewires_them_in_each_pass():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny("mixtral"), lora).eval()
    assert not can_stream(Backbone(model, Precision.of_weights(model.dtype), model.device))
    check_scores(seqtool.Scorer(model, max_tokens=48))


def test_memory_for_only_one_batch(monkeypatch, caplog):
    scorer, usual = seqtool.Scorer(models.tiny("llama"), max_tokens=48), engine.score_targets

    def tight(*arguments):
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError
        return usual(*arguments)

    monkeypatch.setattr(engine, "score_targets", tight)
    check_scores(scorer)
    assert "Going on with one" in caplog.text
