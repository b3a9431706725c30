import pytest
import torch.distributed as dist

from seqtool.collate.collators import ServingCollator
from seqtool.collate.dataloader import make_dataloader
from tests.ranks import in_ranks


def loader(count, batch_size=2, sp_degree=1, **options):
    dataset = [{"tokens": [index]} for index in range(count)]
    return make_dataloader(dataset, ServingCollator(sp_degree=sp_degree), batch_size, **options)


def batches(loader):
    found = [batch["tokens"][:, -1].tolist() for batch in loader]
    assert len(found) == len(loader)
    return found


def test_it_needs_no_process_group():
    assert batches(loader(5, num_workers=0)) == [[0, 1], [2, 3], [4]]
    assert batches(loader(5, drop_last=True)) == [[0, 1], [2, 3]]


def test_the_order_is_a_function_of_seed_and_epoch():
    shuffled = loader(20, 20, shuffle=True)
    first = batches(shuffled)
    assert first == batches(shuffled) != batches(loader(20, 20, shuffle=True, seed=7))
    shuffled.sampler.set_epoch(1)
    assert batches(shuffled) != first
    assert sorted(*batches(shuffled)) == sorted(*first) == list(range(20))


def test_a_stream_is_refused():
    with pytest.raises(ValueError, match="length"):
        make_dataloader(iter([]), ServingCollator(), 2)


def _on_four_ranks(rank):
    data_parallel = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    with pytest.raises(ValueError, match="group="):
        loader(5, sp_degree=3)
    return {
        "five": batches(loader(5, group=data_parallel)),
        "neighbours": batches(loader(5, sp_degree=2)),
        "one": batches(loader(1)),
        "shuffled": batches(loader(11, shuffle=True)),
        "even": batches(loader(23, shuffle=True, drop_last=True)),
    }


def test_ranks_share_the_samples_out():
    results = in_ranks(4, _on_four_ranks)
    seen = {key: [result[key] for result in results] for key in results[0]}
    assert seen["five"] == seen["neighbours"] == [[[0, 2], [4]]] * 2 + [[[1, 3]]] * 2
    assert seen["one"] == [[[0]], [], [], []]
    assert sorted(i for rank in seen["shuffled"] for batch in rank for i in batch) == [*range(11)]
    assert [[len(batch) for batch in rank] for rank in seen["even"]] == [[2, 2]] * 4
    assert len({i for rank in seen["even"] for batch in rank for i in batch}) == 16
