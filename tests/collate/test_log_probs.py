import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from seqtool.collate.log_probs import action_log_probs, log_probs_from_logits
from tests.ranks import in_ranks


def case(vocab_size=100, columns=100):
    generator = torch.Generator().manual_seed(0)
    logits = 5 * torch.randn(3, 7, columns, generator=generator)
    return logits, torch.randint(vocab_size, (3, 7), generator=generator)


def with_gradient(function, logits):
    logits = logits.clone().requires_grad_()
    values = function(logits)
    (values * torch.arange(values.numel()).view_as(values)).sum().backward()
    return values.detach(), logits.grad


def reference(logits, ids, actions, vocab_size):
    def plain(logits):
        full = logits[:, :-1, :vocab_size].double().log_softmax(-1)
        return full.gather(-1, ids[:, 1:, None])[:, -actions:, 0].float()

    return with_gradient(plain, logits)


@given(actions=st.integers(1, 6), chunk_size=st.integers(1, 20), vocab_size=st.integers(1, 100))
def test_values_and_gradients_equal_a_plain_softmax(actions, chunk_size, vocab_size):
    logits, ids = case(vocab_size)
    found = with_gradient(
        lambda x: action_log_probs(x, ids, actions, chunk_size, vocab_size), logits
    )
    torch.testing.assert_close(found, reference(logits, ids, actions, vocab_size))


def test_bf16_logits_are_summed_in_fp32():
    logits = torch.zeros(1, 3, 50_257, dtype=torch.bfloat16)
    found = action_log_probs(logits, torch.tensor([[1, 2, 3]]), 2)
    torch.testing.assert_close(found, torch.full((1, 2), -10.8249), rtol=0, atol=1e-4)


def test_large_logits_lose_no_digits():
    logits, ids = case()
    found = action_log_probs(logits + 3000, ids, 4)
    torch.testing.assert_close(found, reference(logits + 3000, ids, 4, 100)[0])


def test_no_actions_give_no_columns():
    assert action_log_probs(*case(), 0).shape == (3, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_actions": 7}, "num_actions"),
        ({"num_actions": -1}, "num_actions"),
        ({"num_actions": 2, "chunk_size": 0}, "chunk_size"),
        ({"num_actions": 6, "vocab_size": 3}, "outside the vocabulary"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        action_log_probs(*case(), **options)


def test_labels_are_not_shifted_and_ignored_ones_give_zero_whatever_their_logits():
    logits = torch.tensor([[[0.25, 0.75], [torch.nan, 1.0], [0.0, 1.0]]]).log()
    labels = torch.tensor([[0, -100, 1]])
    values, gradient = with_gradient(lambda x: log_probs_from_logits(x, labels), logits)
    torch.testing.assert_close(values, torch.tensor([[0.25, 1.0, 1.0]]).log())
    assert not gradient.any()
    assert log_probs_from_logits(logits.half(), labels).dtype == torch.float32
    with pytest.raises(ValueError, match="do not go with"):
        log_probs_from_logits(logits, labels[:, :2])


# Widths of the shards, and the true vocabulary: uneven, padded, and with a shard of padding alone.
SHARDINGS = [((64, 36), None), ((64, 64), 100), ((104, 24), 100)]


def _sharded(rank):
    pair = dist.new_group([1, 2])  # not the world, so that group ranks differ from global ones
    results = []
    for widths, vocab_size in SHARDINGS if rank else []:
        logits, ids = case(100, sum(widths))

        def score(shard, ids=ids, vocab_size=vocab_size):
            return action_log_probs(shard, ids, 5, 6, vocab_size, pair)

        results.append(with_gradient(score, logits.split(widths, -1)[rank - 1]))
    return results


def test_vocabulary_shards_of_any_widths():
    _idle, first, second = in_ranks(3, _sharded)
    for (widths, _size), left, right in zip(SHARDINGS, first, second, strict=True):
        values, gradient = reference(*case(100, sum(widths)), 5, 100)
        torch.testing.assert_close((left[0], right[0]), (values, values))
        torch.testing.assert_close(torch.cat([left[1], right[1]], -1), gradient)
