import pytest
import torch

from seqtool.collate.tensors import (
    bind_batch,
    compress_masks,
    masked_mean,
    masked_sum,
    restore_masks,
    unbind_batch,
    with_defaults,
)


def test_masked_values_never_leak():
    x = torch.tensor([[1, -torch.inf], [torch.nan, 2], [3, 5]], requires_grad=True)
    mask = torch.tensor([[1, 0], [0, 0], [1, 1]])
    assert masked_sum(x, mask).tolist() == [1, 0, 8]
    assert masked_mean(x, mask).tolist() == [1, 0, 4]
    assert masked_mean(x, mask.float(), dim=0).tolist() == [2, 5]
    masked_mean(x, mask).sum().backward()
    assert x.grad.tolist() == [[1, 0], [0, 0], [0.5, 0.5]]


def test_a_broadcast_mask_counts_each_element():
    assert masked_mean(torch.tensor([[2.0, 4.0]]), torch.tensor([[1]])).tolist() == [3]


def test_sums_are_fp32():
    ones = torch.ones(1, 1001, dtype=torch.bfloat16)
    assert masked_sum(ones, ones).tolist() == [1001]
    assert masked_mean(ones, ones).dtype == torch.float32


def test_bind_and_unbind_are_inverses():
    samples = [{"ids": torch.tensor([i, i + 1]), "reward": torch.tensor(i / 2)} for i in range(3)]
    batch = bind_batch(samples)
    assert batch["ids"].tolist() == [[0, 1], [1, 2], [2, 3]]
    torch.testing.assert_close(unbind_batch(batch), samples)


def test_unequal_keys_or_lengths_are_refused():
    one, two = torch.ones(1), torch.ones(2)
    with pytest.raises(ValueError, match="sample 0 has no 'b'"):
        bind_batch([{"a": one}, {"a": one, "b": one}])
    with pytest.raises(ValueError, match="sample 1: 'a'"):
        bind_batch([{"a": one}, {"a": two}])
    with pytest.raises(ValueError, match="differ in length"):
        unbind_batch({"a": one, "b": two})


def test_masks_go_to_bool_and_back_in_a_copy():
    batch = {key: torch.tensor([1, 0]) for key in ("attention_mask", "action_mask", "input_ids")}
    small = compress_masks(batch)
    torch.testing.assert_close(restore_masks(small), batch)
    assert [value.dtype for value in small.values()] == [torch.bool, torch.bool, torch.int64]
    assert batch["action_mask"].dtype == torch.int64
    assert compress_masks({"other": 1}) == {"other": 1}


def test_defaults_fill_only_what_is_missing():
    data = {"a": None}
    assert with_defaults(data, {"a": 1, "b": 2}) == {"a": None, "b": 2}
    assert data == {"a": None}
