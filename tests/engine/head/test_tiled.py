import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import seqtool
from seqtool.engine.head import Request
from seqtool.engine.head.logits import LinearLogits, LogitTransform, ReadyLogits
from seqtool.engine.head.tiled import TiledHead

VOCABULARY = 7001  # several tiles, and a ragged last one


def head(tokens=9, seed=0, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(seed)
    hidden, weight, bias = (
        torch.randn(shape, generator=generator)
        for shape in [(tokens, 8), (vocabulary, 8), (vocabulary,)]
    )
    targets = torch.randint(vocabulary, (tokens,), generator=generator)
    targets[0], targets[-1] = 0, vocabulary - 1
    return hidden, weight, bias, targets


def full(hidden, weight, bias, scale=1.0, softcap=None, temperature=1.0):
    logits = (hidden.double() @ weight.double().T + bias.double()) * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return (logits / temperature).log_softmax(-1)


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=1e-5)


@given(
    seed=st.integers(0, 999),
    tokens=st.integers(1, 9),
    chunk_size=st.none() | st.integers(1, 10),
    tail=st.fixed_dictionaries(
        {},
        optional={"scale": st.just(0.4), "softcap": st.just(3.0), "temperature": st.just(0.6)},
    ),
)
def test_values_and_gradients_equal_autograds(seed, tokens, chunk_size, tail):
    *inputs, targets = head(tokens, seed, 5000)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    hidden, weight, bias = inputs
    token_weights = torch.arange(tokens) % 4.0  # a backward that assumes a plain mean fails here
    found = seqtool.token_log_probs(hidden, weight, targets, bias, chunk_size=chunk_size, **tail)
    expected = full(*inputs, **tail).gather(1, targets[:, None])[:, 0]
    assert_close(found, expected)
    for ours, theirs in zip(
        torch.autograd.grad(found @ token_weights, inputs),
        torch.autograd.grad(expected @ token_weights.double(), inputs),
        strict=True,
    ):
        assert_close(ours, theirs, 1e-5 * max(1.0, theirs.abs().max()))


@pytest.mark.parametrize("ignored", [[1, 4], list(range(6))])
def test_ignored_targets_give_zero_and_no_gradient(ignored):
    hidden, weight, _, targets = head(6, vocabulary=50)
    targets[ignored] = -100
    hidden[ignored] = torch.nan  # selected out, not multiplied by 0
    hidden.requires_grad_(), weight.requires_grad_()
    found = seqtool.token_log_probs(hidden.view(2, 3, 8), weight, targets.view(2, 3))
    found.sum().backward()
    assert (found == 0).flatten().nonzero()[:, 0].tolist() == ignored
    assert not hidden.grad[ignored].any() and weight.grad.isfinite().all()


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_inputs_get_an_fp32_softmax(autocast):
    hidden, weight, bias, targets = head()
    hidden, weight, bias = hidden.bfloat16().requires_grad_(), weight.bfloat16(), bias - 100
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = seqtool.token_log_probs(hidden, weight, targets, bias)
        found.sum().backward()
    assert (found.dtype, hidden.grad.dtype) == (torch.float32, torch.bfloat16)
    assert_close(found, full(hidden, weight, bias).gather(1, targets[:, None])[:, 0])


@pytest.mark.parametrize(
    "targets, options",
    [([0, 50], {}), ([0, -1], {}), ([0], {}), ([0.0, 1.0], {}), ([0, 1], {"temperature": 0})],
)
def test_bad_arguments_are_refused(targets, options):
    hidden, weight, *_ = head(2, vocabulary=50)
    with pytest.raises(ValueError):
        seqtool.token_log_probs(hidden, weight, torch.tensor(targets), **options)


@pytest.mark.parametrize("ready", [False, True])
def test_entropy_top_k_greedy_and_kl_equal_those_of_full_logits(ready):
    hidden, weight, bias, targets = head()
    other = (hidden + 0.3 * head(seed=1)[0], weight, bias + 100)  # an offset must cost no digits
    ours, theirs = full(hidden, weight, bias, temperature=0.7), full(*other, temperature=0.7)
    targets[2:5] = ours.argmax(1)[2:5]
    logits = ReadyLogits(hidden @ weight.T + bias) if ready else LinearLogits(hidden, weight, bias)
    found = TiledHead(4).score(logits, targets, Request(0.7, 5, True), LinearLogits(*other))

    assert_close(found["logprobs"], ours.gather(1, targets[:, None])[:, 0])
    assert_close(found["reference_logprobs"], theirs.gather(1, targets[:, None])[:, 0])
    assert_close(found["entropy"], -(ours.exp() * ours).sum(1))
    assert_close(found["kl"], (theirs.exp() * (theirs - ours)).sum(1))
    assert_close(found["top_logprobs"], ours.topk(5).values)
    assert found["top_ids"].equal(ours.topk(5).indices)
    assert found["greedy"].equal(ours.argmax(1) == targets)
    assert found["top1_agrees"].equal(ours.argmax(1) == theirs.argmax(1))
    assert 0 < found["top1_agrees"].sum() < len(targets)


def test_a_tie_is_greedy_only_for_the_lowest_id():
    logits = torch.zeros(4, VOCABULARY)
    logits[:, [5, 9, 6000]] = 1
    found = TiledHead().score(ReadyLogits(logits), torch.tensor([5, 9, 6000, 0]), Request())
    assert found["greedy"].tolist() == [True, False, False, False]


def test_forbidden_tokens_leave_the_others_finite():
    logits = torch.full((1, VOCABULARY), -torch.inf)
    logits[0, -4:] = 0
    ready = ReadyLogits(logits)
    found = TiledHead().score(ready, torch.tensor([VOCABULARY - 1]), Request(entropy=True), ready)
    assert_close(found["logprobs"], -torch.tensor([4.0]).log())
    assert_close(found["entropy"], torch.tensor([4.0]).log())
    assert found["kl"] == 0


def test_top_k_beyond_the_vocabulary_lists_it_all():
    hidden, weight, bias, targets = head(vocabulary=7)
    found = TiledHead().score(
        LinearLogits(hidden, weight, bias, LogitTransform()), targets, Request(top_k=20)
    )
    assert_close(found["top_logprobs"].exp().sum(1), torch.ones(len(targets)))
