import pytest
import torch

from seqtool.engine.attention import onednn
from seqtool.engine.attention.kernels import Softmax
from seqtool.engine.matmul import CpuKernels, using_kernels

ONEDNN = CpuKernels(onednn=True, every_size=True)


def span(heads, kv_heads, count, length, mask, size=16):
    torch.manual_seed(0)
    shapes = [(count, heads), (length, kv_heads), (length, kv_heads)]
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


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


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
    states, mask = span(*shape)
    how = Softmax(scale)
    exact = by_hand(*(s.double() for s in states), mask, how)
    with using_kernels(ONEDNN):
        found, again = (onednn.attend(*states, mask, how) for _ in range(2))
    assert (found - exact).norm() < 2 * (by_hand(*states, mask, how) - exact).norm()
    assert torch.equal(found, again)


def test_one_query_with_values_of_another_size():
    (query, key, value), mask = span(4, 2, 1, 7, "prefix")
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
        onednn.attend(*states, None, Softmax())
    assert max(max(m * k, k * n, m * n) for m, k, n in products) <= 2**20
    assert len(set(products)) < 96  # what oneDNN keeps compiled
    assert sum(m * k * n for m, k, n in products) < 1.1 * 2 * 3 * 4 * 4096**2 / 2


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
    arguments = (*(s.to(dtype) for s in (*states, mask)), Softmax(dropout=dropout))
    with using_kernels(kernels):
        found = onednn.attend(*arguments)
    assert not products
    assert torch.allclose(found, by_hand(*arguments), atol=0.05) == (not dropout)
