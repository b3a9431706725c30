import pytest
import torch.distributed as dist

from seqtool.errors import ConfigError
from seqtool.runtime.world import watching_ranks


def test_two_ranks_on_one_gpu_are_not_taken_for_a_dead_rank(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="one rank for each GPU"), watching_ranks(1):
        raise dist.DistBackendError("NCCL error\nDuplicate GPU detected : rank 0 and rank 1")
