"""Inductor compiles the fused head for the CPU too. Few kinds of head are used: each costs time."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.exc import InductorError

from seqtool.engine.head import Request, fused
from seqtool.engine.head import logits as logits_module
from seqtool.engine.head.fused import FusedHead
from seqtool.engine.head.logits import LinearLogits, LogitTransform, ReadyLogits, Tiling
from seqtool.engine.head.tiled import TiledHead
from seqtool.types import SCORE_COLUMNS, ScoreColumn
from tests.engine.test_no_syncs import waits_forbidden

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def case(kind, device="cpu", tokens=9):
    """Logits and targets. `capped` ends in a ragged tile, and `bf16` is less than one block."""
    width = Tiling.of(
        ReadyLogits(torch.empty(0, 10**6, device=device.replace("meta", "cpu"))), None
    ).width
    vocabulary = {"capped": 2 * width + 1105, "biased": 2 * width, "bf16": 512}[kind]
    generator = torch.Generator().manual_seed(tokens)
    hidden, weight, bias = (
        torch.randn(shape, generator=generator).to(device)
        for shape in [(tokens, 8), (vocabulary, 8), (vocabulary,)]
    )
    targets = torch.randint(vocabulary, (tokens,), generator=generator)
    edges = torch.tensor([vocabulary - 1, 0, width - 1, width]) % vocabulary
    targets[:4] = edges[:tokens]
    logits = {
        "capped": LinearLogits(hidden, weight, bias, LogitTransform(0.8, 9.0)),
        "biased": LinearLogits(hidden, weight, bias - 100),  # as GPT-2's logits lie
        "bf16": LinearLogits(hidden.bfloat16(), weight.bfloat16()),
    }[kind]
    for tensor in inputs(logits):
        tensor.requires_grad_()
    return logits, targets.to(device)


def inputs(logits):
    return [t for t in (logits.hidden, logits.weight, logits.bias) if t is not None]


def exact(logits, temperature=1.0):
    values = logits.hidden.double() @ logits.weight.double().T
    values = (values if logits.bias is None else values + logits.bias) * logits.transform.scale
    if cap := logits.transform.cap:
        values = cap * torch.tanh(values / cap)
    return (values / temperature).log_softmax(1)


def with_gradients(values, logits):
    factors = torch.arange(1, len(values) + 1, device=values.device) % 4  # not a plain mean
    wanted = [tensor for tensor in inputs(logits) if tensor.requires_grad]
    return [values.detach(), *torch.autograd.grad((values * factors).sum(), wanted)]


def trained(head, logits, targets):
    return with_gradients(head.log_probs(logits, targets), logits)


class SoundHead(FusedHead):
    """A failed kernel fails the test, where the tiled head would otherwise hide it."""

    def launch(self, *arguments, **options):
        try:
            return super().launch(*arguments, **options)
        finally:
            assert self.failure is None


def sound(chunk_size=None):
    return SoundHead(chunk_size)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def assert_as_close(found, eager, expected):
    """As close to fp64 as the tiled head is."""
    assert (found.dtype, found.shape) == (eager.dtype, eager.shape)
    ours, theirs = ((values.double() - expected).norm() for values in (found, eager))
    assert ours <= 2 * theirs + torch.finfo(torch.float32).eps * expected.norm()


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(fused, "compiled_by_rows", lambda kernel: kernel)


@on_each_device
@pytest.mark.parametrize("kind", ["capped", "biased", "bf16"])
@pytest.mark.parametrize("temperature, chunk_size", [(1.0, None), (0.7, 16)])
def test_scores_and_gradients_are_as_exact_as_the_tiled_heads(
    device, kind, temperature, chunk_size
):
    logits, targets = case(kind, device, 50)
    full = exact(logits, temperature)
    targets[5:20] = full.argmax(1)[5:20]
    picked = full.gather(1, targets[:, None])[:, 0]
    heads = sound(chunk_size), TiledHead(chunk_size)

    found, eager = (h.score(logits, targets, Request(temperature, entropy=True)) for h in heads)
    assert heads[0].ran and found.keys() == eager.keys()
    assert found["greedy"].equal(full.argmax(1) == targets)
    assert_as_close(found["logprobs"], eager["logprobs"], picked)
    assert_as_close(found["entropy"], eager["entropy"], -(full.exp() * full).sum(1))

    heads[0].ran = False
    found, eager = (trained(h, logits.at_temperature(temperature), targets) for h in heads)
    assert heads[0].ran
    for ours, theirs, expected in zip(found, eager, with_gradients(picked, logits), strict=True):
        if ours.dtype == torch.bfloat16:  # The tile's gradient is rounded, and then the result.
            assert (ours - expected).float().norm() < 2**-7 * expected.float().norm()
        else:
            assert_as_close(ours, theirs, expected)


@on_each_device
def test_no_batch_after_the_self_checks_compiles_again(device):
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    probe = case("capped", device, 36)
    sound().score(*probe, Request())
    trained(sound(), *probe)
    assert counters["stats"]["unique_graphs"] - before == 4  # two kernels, for two widths
    for tokens in [1, 2, 3, 8, 17, 127, 128, 1024, 1025, 1105, 2048, 4097]:
        for chunk_size in [None, 1, 2] if tokens < 20 else [None]:
            logits, targets = case("capped", device, tokens)
            logits = replace(logits, transform=LogitTransform(1 / tokens, 2.0 + tokens))
            request = Request(0.5 + 1 / tokens, entropy=tokens % 2 == 0)
            found, eager = (
                (head.score(logits, targets, request), trained(head, logits, targets))
                for head in (sound(chunk_size), TiledHead(chunk_size))
            )
            torch.testing.assert_close(found, eager, atol=1e-5, rtol=1e-5)
    assert counters["stats"]["unique_graphs"] - before == 4


@on_each_device
def test_a_tie_is_greedy_only_for_the_lowest_id(device):
    logits, _ = case("biased", device, 5)
    tied = [1030, 1040, len(logits.bias) // 2, len(logits.bias) - 1]
    bias = torch.zeros_like(logits.bias)
    bias[tied] = 1
    logits = LinearLogits(logits.hidden * 0, logits.weight, bias)
    found = sound().score(logits, torch.tensor([*tied, 6], device=device), Request())
    assert found["greedy"].tolist() == [True, False, False, False, False]


@on_each_device
def test_a_certain_target_has_no_log_prob_above_0(device):
    logits, _ = case("biased", device, 50)
    found = sound().score(logits, exact(logits).argmax(1), Request(temperature=0.003))
    assert found["logprobs"].max() == 0


@on_each_device
def test_forbidden_tokens_leave_the_others_finite_and_nan_stays_nan(device):
    logits, _ = case("biased", device, 3)
    hidden, bias = torch.zeros_like(logits.hidden), torch.full_like(logits.bias, -torch.inf)
    hidden[2], bias[:4] = torch.nan, 0
    logits = LinearLogits(hidden, logits.weight, bias)
    found = sound().score(logits, torch.tensor([1, 3000, 1], device=device), Request(entropy=True))
    expected = torch.tensor([[1 / 4, 0, torch.nan], [4, 4, torch.nan]], device=device).log()
    found = torch.stack([found["logprobs"], found["entropy"]])
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nothing_is_read_back(device, request):
    if device == "meta":  # A meta tensor has no values, so any read fails.
        request.getfixturevalue("uncompiled")
    head, (logits, targets) = sound(4), case("capped", device)
    for waits in (nullcontext(), waits_forbidden(device)):  # compiling may wait
        with waits:
            head.score(logits, targets, Request(0.7, entropy=True))
            trained(head, logits, targets)
    assert head.ran


def test_tiles_need_not_be_whole_blocks(uncompiled, monkeypatch):
    logits, _ = case("capped", tokens=50)
    monkeypatch.setattr(logits_module, "_CPU_TILE", (16, 1500))
    assert sound().score(logits, exact(logits).argmax(1), Request())["greedy"].all()


def test_frozen_inputs_get_no_gradient():
    logits, targets = case("capped")
    logits.weight.requires_grad_(False), logits.bias.requires_grad_(False)
    torch.testing.assert_close(*(trained(h, logits, targets) for h in (sound(), TiledHead())))


def test_a_new_score_column_is_served(monkeypatch):
    def compute(rows, request):
        return rows.log_total

    monkeypatch.setitem(SCORE_COLUMNS, "new", ScoreColumn("<f4", {}, compute=compute))
    head = sound()
    torch.testing.assert_close(*(h.score(*case("capped"), Request()) for h in (head, head.tiled)))
    assert head.ran


def test_other_requests_go_to_the_tiled_head():
    head, (logits, targets) = sound(), case("capped")
    ready, empty = ReadyLogits(exact(logits).float()), replace(logits, hidden=logits.hidden[:0])
    for arguments in [
        (logits, targets, Request(top_k=3)),
        (logits, targets, Request(), ready),
        (ready, targets, Request()),
        (empty, targets[:0], Request()),
    ]:
        assert_same(head.score(*arguments), TiledHead().score(*arguments))
    for arguments in [(ready, targets), (empty, targets[:0])]:
        assert_same(head.log_probs(*arguments), TiledHead().log_probs(*arguments))
    assert not head.ran


@on_each_device
@pytest.mark.parametrize("kind", ["capped", "biased", "bf16"])
def test_sound_kernels_agree_with_the_tiled_head(device, kind):
    assert sound().disagreement(case(kind, device, 36)[0]) is None


@pytest.mark.parametrize("output, column", [(0, "logprobs"), (2, "greedy"), (4, "entropy")])
def test_a_fault_in_the_last_tile_alone_is_a_disagreement(output, column, monkeypatch):
    def faulty(tile, targets, **shared):
        found = list(fused._reduce(tile, targets, **shared))
        if tile.shape[1] == 1105:
            found[output] = (found[output] * 1.01).to(found[output].dtype)
        return found

    monkeypatch.setattr(fused, "compiled_by_rows", lambda kernel: faulty)
    assert sound().disagreement(case("capped", tokens=36)[0]).endswith(column)


def fail_later(monkeypatch, faulty, error):
    """The kernel `faulty` raises from its third tile on, when some sums have begun."""
    calls = []

    def failing(*by_row, **shared):
        calls.append(None)
        if len(calls) > 2:
            raise error
        return faulty(*by_row, **shared)

    monkeypatch.setattr(
        fused, "compiled_by_rows", lambda kernel: failing if kernel is faulty else kernel
    )
    return calls


@pytest.mark.parametrize("fails_in", ["score", "forward", "backward"])
def test_a_failed_kernel_gives_up_once_and_gives_the_tiled_heads_numbers(fails_in, monkeypatch):
    faulty = fused._gradient if fails_in == "backward" else fused._reduce
    calls = fail_later(monkeypatch, faulty, RuntimeError("no compiler\nat all"))
    logits, targets = case("capped")
    head = FusedHead(4)
    if fails_in != "score":
        found, eager = (trained(h, logits, targets) for h in (head, TiledHead(4)))
        assert_same(found[1:], eager[1:])
        torch.testing.assert_close(found[0], eager[0])
    assert_same(*(h.score(logits, targets, Request(0.7)) for h in (head, TiledHead(4))))
    assert_same(*(trained(h, logits, targets) for h in (head, TiledHead(4))))
    assert head.failure == "torch cannot compile or run its kernel here"
    assert len(calls) == 3  # The third call failed, and none followed.
    assert head.ran == (fails_in == "backward")


@pytest.mark.parametrize("faulty", [fused._reduce, fused._gradient])
@pytest.mark.parametrize("while_compiling", [False, True])
def test_running_out_of_memory_is_no_reason_to_give_up(faulty, while_compiling, monkeypatch):
    error = torch.OutOfMemoryError()
    fail_later(monkeypatch, faulty, InductorError(error, None) if while_compiling else error)
    with pytest.raises(torch.OutOfMemoryError):
        trained(sound(), *case("capped"))


def test_it_never_runs_uncompiled():
    head = FusedHead(None)
    with torch.compiler.set_stance("force_eager"):
        head.score(*case("capped"), Request())
    assert head.failure == "torch.compile is disabled"
