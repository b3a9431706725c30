"""Both kernels, on any prefix tree, equal attention over each sequence alone."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from seqtool.batching.layout import pack
from seqtool.engine.attention.kernels import FlexKernel, GpuSpanKernel, Softmax, SpanKernel
from seqtool.engine.attention.stacked import StackedKernel
from seqtool.engine.attention.stacked_backward import attend_with_gradients
from seqtool.engine.attention.stem import StemKernel
from seqtool.engine.attention.visibility import Visibility
from seqtool.engine.matmul import CpuKernels, using_kernels

HEADS, KV_HEADS, WIDTH = 4, 2, 16
SOFTMAXES = [Softmax(), Softmax(scale=0.5, cap=2.0), Softmax(sinks=torch.arange(4.0))]
windows = st.none() | st.sampled_from([1, 7, 130])


def prefix_tree(seed, multiple=1):
    random = np.random.default_rng(seed)
    sequences = []
    for _ in range(random.integers(1, 8)):
        own = random.integers(0, 1000, random.choice([0, 1, 5, 40, 300]) + (not sequences))
        parent = sequences[random.integers(len(sequences))] if sequences else own[:0]
        sequences.append(np.concatenate([parent[: random.integers(len(parent) + 1)], own]))
    header = random.integers(0, 1000, random.choice([0, 0, 70, 400]))
    sequences = [np.concatenate([header, each]) for each in sequences if len(each)]
    return pack(sorted(filter(len, sequences), key=list), share=True, multiple=multiple)


def alone(query, key, value, softmax, window):
    key, value = (states.repeat_interleave(HEADS // KV_HEADS, 0) for states in (key, value))
    scores = query @ key.mT * (softmax.scale or WIDTH**-0.5)
    if softmax.cap:
        scores = softmax.cap * torch.tanh(scores / softmax.cap)
    distance = torch.arange(query.shape[1])[:, None] - torch.arange(query.shape[1])
    weights = scores.exp() * ((distance >= 0) & (distance < (window or 10**6)))
    sinks = 0 if softmax.sinks is None else softmax.sinks.exp()[:, None, None]
    return (weights / (weights.sum(-1, keepdim=True) + sinks) @ value).transpose(0, 1)


def check(make_kernel, seed, softmax, window, device="cpu"):
    row = prefix_tree(seed)
    torch.manual_seed(seed)
    states = [torch.randn(1, n, len(row.tokens), WIDTH) for n in (HEADS, KV_HEADS, KV_HEADS)]
    stem = int(np.argmax(np.append(row.visible_until, 0) < len(row.tokens)))
    carried = max(stem - 1, 0) * (seed % 2)
    kernel = make_kernel(Visibility(row.visible_until, row.positions, window, carried))
    sinks = None if softmax.sinks is None else softmax.sinks.to(device)
    placed = Softmax(softmax.scale, 0.0, softmax.cap, sinks)
    fed = [states[0][:, :, carried:], *states[1:]]
    output = kernel(*(tensor.to(device) for tensor in fed), placed).cpu()
    for path in row.paths:
        expected = alone(*(tensor[0][:, path] for tensor in states), softmax, window)
        torch.testing.assert_close(
            output[0, path[carried:] - carried], expected[carried:], atol=1e-5, rtol=1e-4
        )


@given(st.integers(0, 9999), st.sampled_from(SOFTMAXES), windows, st.booleans())
def test_span_kernel(seed, softmax, window, gradients):
    with torch.set_grad_enabled(gradients):  # which decides how the row is cut
        check(SpanKernel, seed, softmax, window)


@given(st.integers(0, 9999), st.sampled_from([None, 0.5]), windows, st.booleans())
def test_stacked_kernel(seed, scale, window, every_size):
    with using_kernels(CpuKernels(onednn=True, every_size=every_size)):
        check(StackedKernel, seed, Softmax(scale), window)


@settings(max_examples=12)
@given(st.integers(0, 9999), st.sampled_from([None, 0.5]), windows, st.booleans())
def test_stacked_gradients_are_about_as_close_to_fp64_as_sdpas(seed, scale, window, every_size):
    row = prefix_tree(seed)
    length = len(row.tokens)
    assume(length > 8 and window != 1)  # With one key, queries and keys have no gradient.
    visibility = Visibility(row.visible_until, row.positions, window)
    torch.manual_seed(seed)
    shapes = [(HEADS, WIDTH), (KV_HEADS, WIDTH), (KV_HEADS, WIDTH // 2)]
    states = [torch.randn(1, length, *shape).transpose(1, 2) for shape in shapes]
    upstream = torch.randn(1, length, HEADS, WIDTH // 2)

    def gradients(kernel, dtype=torch.float32):
        inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in states]
        return torch.autograd.grad(kernel(*inputs, Softmax(scale)), inputs, upstream.to(dtype))

    exact = gradients(SpanKernel(visibility), torch.float64)
    plain = gradients(SpanKernel(visibility))
    with using_kernels(CpuKernels(onednn=True, every_size=every_size)):
        found = gradients(partial(attend_with_gradients, StackedKernel(visibility)))
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert (ours - truth).norm() < 3 * (theirs - truth).norm()


@settings(max_examples=12)
@given(st.integers(0, 9999), st.sampled_from(SOFTMAXES), windows)
def test_gpu_span_kernel_and_its_gradients(seed, softmax, window):
    check(GpuSpanKernel, seed, softmax, window)
    row = prefix_tree(seed)
    shapes = [(1, heads, len(row.tokens), WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    states = [torch.randn(shape, requires_grad=True) for shape in shapes]
    gradients = []
    for kind in (GpuSpanKernel, SpanKernel):
        output = kind(Visibility(row.visible_until, row.positions, window))(*states, softmax)
        gradients.append(torch.autograd.grad(output.square().sum(), states))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("softmax", SOFTMAXES[:2])
def test_the_gpu_span_kernel_keeps_only_its_inputs_for_backward(softmax):
    length = 2000
    shapes = [(1, heads, length, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    states = [torch.randn(shape, requires_grad=True) for shape in shapes]
    kernel = GpuSpanKernel(Visibility(np.full(length, length), np.arange(length), window=1500))
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        kernel(*states, softmax)
    assert sum(kept.values()) == sum(tensor.nbytes for tensor in states)


@given(st.integers(0, 9999), st.sampled_from([None, 0.5]), st.integers(0, 9))
def test_stem_kernel(seed, scale, shorter):
    def kernel(seen):
        shared = np.argmax(np.append(seen.until, 0) < len(seen.until))
        stem = max(min(shared, len(seen.until) - 1) - shorter, seen.carried)
        assume(stem > 0)
        return StemKernel(seen, int(stem))

    with torch.no_grad():
        check(kernel, seed, Softmax(scale), None)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@settings(max_examples=8)
@given(st.integers(0, 9999), st.sampled_from(SOFTMAXES), windows)
def test_flex_kernel_uncompiled(seed, softmax, window):
    check(lambda visibility: FlexKernel(visibility, torch.device("cpu")), seed, softmax, window)


@pytest.mark.gpu
@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.parametrize("seed, window", [(1, None), (2, 7), (3, 130)])
def test_flex_kernel_on_cuda(seed, softmax, window):
    check(lambda seen: FlexKernel(seen, torch.device("cuda")), seed, softmax, window, "cuda")


@given(st.integers(0, 9999), windows)
def test_block_lists_agree_with_the_mask(seed, window):
    """Only the compiled kernel reads these lists, so they are checked apart."""
    row = prefix_tree(seed, multiple=16)
    length = len(row.tokens)
    expected = np.eye(length, dtype=bool)
    for path in row.paths:
        for place, query in enumerate(path):
            expected[query, path[max(0, place + 1 - (window or length)) : place + 1]] = True
    by_block = expected.reshape(length // 16, 16, length // 16, 16)
    masked, whole = Visibility(row.visible_until, row.positions, window).blocks(16)
    assert (by_block.any((1, 3)) <= (masked | whole)).all()
    assert (whole <= by_block.all((1, 3))).all()
    if window is None:
        assert np.array_equal(masked | whole, by_block.any((1, 3)))
