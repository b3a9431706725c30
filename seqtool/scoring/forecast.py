"""Tell the engines how much work a pass holds, so that they compile only what it repays."""

from __future__ import annotations

from collections.abc import Sequence

from seqtool.batching.ranks import Wave
from seqtool.data.loader import Loader
from seqtool.data.readers import CheckedRows
from seqtool.engine.engine import Engine
from seqtool.runtime.world import World
from seqtool.scoring.pools import Pool


class Forecast:
    """A forecast scales the positions so far up to the size of the data, where that is known.

    Every rank makes one, and counts every pool. That includes a pool with saved scores, so that a
    resumed run changes its paths at the same record as the run that it continues.
    """

    def __init__(self, engines: Sequence[Engine], loader: Loader, world: World) -> None:
        self._engines = engines
        self._positions = 0
        self._size = 0.0  # of the rows that those positions came from
        self._whole_size: int | None = None
        if self.is_needed and isinstance(loader.rows, CheckedRows):
            # The pass that hashed the rows has added up their size, on rank 0 alone.
            self._whole_size = world.from_main(loader.rows.size)

    @property
    def is_needed(self) -> bool:
        return any(engine.backbone.workload.is_open for engine in self._engines)

    def count(self, pool: Pool, waves: Sequence[Wave]) -> None:
        """Count a pool before it runs. `waves` are the plan of all its examples."""
        if not pool.examples:
            return
        positions = 0
        for wave in waves:
            for plans in wave:
                positions += sum(plan.positions for plan in plans if plan is not None)
        targets = sum(example.num_targets for example in pool.examples)
        self._positions += positions
        self._size += pool.block.size * targets / pool.block.targets
        still_to_come = 0.0
        if self._whole_size and 0 < self._size < self._whole_size:
            still_to_come = self._positions * (self._whole_size / self._size - 1)
        for engine in self._engines:
            engine.add_work(positions, still_to_come)
