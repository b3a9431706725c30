import pytest
import torch

from seqtool.engine.attention import onednn
from seqtool.engine.attention.kernels import Softmax
from seqtool.engine.matmul import CpuKernels, using_kernels

ONEDNN = CpuKernels(onednn=True, every_size=True)


def span(heads, kv_heads, count, length, mask, size=16):
    torch.manual_seed(0)
    shapes = [(count, heads), (length, kv_heads), (length, kv_heads), (count, heads)]
    states = [torch.randn(1, *shape, size).transpose(1, 2) for shape in shapes]
    later = torch.full((count, length), -torch.inf).triu(length - count + 1)
    if mask == "holes":
        later[::2, 3 : (length - count) // 2] = -torch.inf
        later[:, 1] = torch.arange(count) % 3 - 1.0  # finite, and it sums to nothing
    return states, {"causal": None, "none": torch.zeros(count, length)}.get(mask, later)


def by_hand(query, key, value, mask, how):
    key, value = (s.repeat_interleave(query.shape[1] // key.shape[1], 1) for s in (key, value))
    scores = query @ key.mT * (how.scale or query.shape[-1] ** -0.5)
    mask = torch.full(scores.shape[2:], -torch.inf).triu(1) if mask is None else mask
    return (scores + mask).softmax(-1) @ value


def with_gradients(attend, states, mask, how, dtype=torch.float32):
    *inputs, upstream = (s.to(dtype).detach().requires_grad_() for s in states)
    output = attend(*inputs, mask, how)
    return output.detach(), *torch.autograd.grad(output, inputs, upstream)


@pytest.mark.parametrize("scale", [None, 0.7])
@pytest.mark.parametrize(
    "shape",
    [
        (4, 2, 9, 9, "causal"),
        (2, 2, 700, 700, "causal"),
        (3, 1, 2101, 2101, "causal"),
        (4, 4, 30, 50, "none"),
        (6, 2, 201, 8100, "prefix"),
        (4, 1, 150, 3000, "holes"),
    ],
)
def test_it_is_about_as_close_to_fp64_as_plain_fp32(shape, scale):
    arguments = (*span(*shape), Softmax(scale))
    exact = with_gradients(by_hand, *arguments, torch.float64)
    plain = with_gradients(by_hand, *arguments)
    with using_kernels(ONEDNN):
        found, again = (with_gradients(onednn.attend, *arguments) for _ in range(2))
    for ours, repeated, theirs, truth in zip(found, again, plain, exact, strict=True):
        assert (ours - truth).norm() < 2 * (theirs - truth).norm()
        assert torch.equal(ours, repeated)


def test_one_query_with_values_of_another_size():
    (query, key, value, _), mask = span(4, 2, 1, 7, "prefix")
    arguments = (query, key, value[..., :5], mask, Softmax())
    with using_kernels(ONEDNN):
        torch.testing.assert_close(onednn.attend(*arguments), by_hand(*arguments))


@pytest.fixture
def products(monkeypatch):
    """The size of each product that attention sends to oneDNN."""
    sizes, product = [], onednn.onednn_product

    def recorded(left, right):
        sizes.append((len(left), *right.shape))
        return product(left, right)

    monkeypatch.setattr(onednn, "onednn_product", recorded)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    return sizes


def test_a_long_span_takes_small_blocks_of_few_shapes(products):
    states, _ = span(3, 1, 4096, 4096, "causal", size=4)
    with using_kernels(CpuKernels(onednn=True)):
        with_gradients(onednn.attend, states, None, Softmax())
    assert max(max(m * k, k * n, m * n) for m, k, n in products) <= 2**20
    assert len(set(products)) < 96  # what oneDNN keeps compiled
    assert sum(m * k * n for m, k, n in products) < 1.1 * 7 * 3 * 4 * 4096**2 / 2


@pytest.mark.parametrize(
    "kernels, dropout, dtype",
    [
        (CpuKernels(every_size=True), 0.0, torch.float32),
        (CpuKernels(onednn=True), 0.0, torch.float32),
        (ONEDNN, 0.5, torch.float32),
        (ONEDNN, 0.0, torch.bfloat16),
    ],
)
def test_the_rest_is_left_to_sdpa(products, kernels, dropout, dtype):
    states, mask = span(4, 2, 20, 30, "prefix")
    arguments = (*(s.to(dtype) for s in (*states[:3], mask)), Softmax(dropout=dropout))
    with using_kernels(kernels):
        found = onednn.attend(*arguments)
    assert not products
    assert torch.allclose(found, by_hand(*arguments), atol=0.05) == (not dropout)
