"""A DataLoader whose data-parallel ranks share the samples out, none lost and none repeated."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, Sampler


@dataclass(eq=False)
class _RankSampler(Sampler[int]):
    """This sampler serves one rank. DistributedSampler would repeat samples to even them out."""

    total: int
    used: int  # the rest of an epoch's order is dropped
    rank: int
    ranks: int
    shuffle: bool
    seed: int
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(range(self.rank, self.used, self.ranks))

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        if self.shuffle:
            order = torch.randperm(self.total, generator=generator)
        else:
            order = torch.arange(self.total)
        return iter(order[self.rank : self.used : self.ranks].tolist())


def make_dataloader(
    dataset: Any,
    collator: Callable[[list[Any]], Any],
    batch_size: int,
    *,
    shuffle: bool = False,
    drop_last: bool = False,
    group: dist.ProcessGroup | None = None,
    seed: int = 0,
    **dataloader_options: Any,
) -> DataLoader[Any]:
    """Make a DataLoader of this rank's batches of `dataset`.

    `group` is the data-parallel group. Without it all ranks take part, and each run of
    `collator.sp_degree` neighbouring ranks gets the same batches. With `drop_last` all ranks get
    the same number of full batches; without it each sample comes exactly once.
    """
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise ValueError("make_dataloader needs a data set with a length and indices.")
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    rank, ranks = _data_parallel_place(group, getattr(collator, "sp_degree", 1))
    total = len(dataset)
    used = total
    if drop_last:
        used -= total % (ranks * batch_size)
    # Workers take their seeds from this, so that sequence-parallel peers augment alike.
    dataloader_options.setdefault("generator", torch.Generator().manual_seed(seed + rank))
    sampler = _RankSampler(total, used, rank, ranks, shuffle, seed)
    return DataLoader(
        dataset,
        batch_size,
        sampler=sampler,
        collate_fn=collator,
        drop_last=drop_last,
        **dataloader_options,
    )


def _data_parallel_place(group: dist.ProcessGroup | None, sp_degree: int) -> tuple[int, int]:
    """Return this process's data-parallel rank, and the number of such ranks."""
    if group is not None:
        return dist.get_rank(group), dist.get_world_size(group)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return 0, 1
    if dist.get_world_size() % sp_degree:
        raise ValueError(
            f"The collator's sp_degree, {sp_degree}, does not divide the {dist.get_world_size()} "
            "ranks. Pass the data-parallel group as group=."
        )
    return dist.get_rank() // sp_degree, dist.get_world_size() // sp_degree
