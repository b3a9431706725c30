"""Draw the solved examples that come before an item. The item itself is never one of them."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, replace
from random import Random

from seqtool.errors import BadRecord, DataError, counted
from seqtool.metrics.evaluation import NO_GROUP, group_of
from seqtool.tasks.items import Item, ItemReader
from seqtool.types import Row

_SEED = 1234  # lm-eval's


def seeded_generators() -> dict[str, Random]:
    """Make the random generators for one pass over a task's items, one for each pool of shots."""
    return defaultdict(lambda: Random(_SEED))


class Shots:
    """Shots are drawn from pools of items, one for each value of `task.shots_by`."""

    def __init__(self, reader: ItemReader, strict: bool = True) -> None:
        """Read the shots. collate-check is not `strict`, as it lists bad items itself."""
        task = reader.task
        rules = task.rules
        self._count = rules.shots or 0
        self._column = rules.shots_by
        self._is_fixed = rules.shot_order == "fixed"
        self._draws_spare = task.shot_data is None or bool(rules.spare_shot)
        self._pools: dict[str, list[Item]] = defaultdict(list)
        if not self._count:
            return
        has_own_source = task.shot_data is not None
        data = task.shot_data or replace(task.data, limit=None)
        if not strict and not has_own_source:
            data = replace(data, on_error="skip")
        self._fill_pools(reader.items(data, of_shots=has_own_source))

        if self._column and list(self._pools) == [NO_GROUP]:
            raise DataError(f"task.shots_by: no record of {data.source} has '{self._column}'.")
        most = max((len(pool) for pool in self._pools.values()), default=0)
        if not has_own_source:
            most -= 1  # The item itself is in the pool.
        if most < self._count:
            raise DataError(
                f"task.shots={self._count}, but {data.source} can give an item only "
                f"{counted(most, 'shot')}. Lower task.shots, or name a task.shot_data."
            )

    def _fill_pools(self, items: Iterator[tuple[Row, Item]]) -> None:
        """Keep every item for random shots, and for fixed ones only as many as may be needed."""
        for row, item in items:
            pool = self._pools[self._group(row)]
            if not self._is_fixed or len(pool) < self._count:
                pool.append(item)
            elif not self._suffices(pool) and _question(item) not in map(_question, pool):
                pool.append(item)  # It is a spare, for an item that is among the fixed shots.
            if self._is_fixed and self._column is None and self._suffices(pool):
                break

    def fingerprint(self) -> str | None:
        if not self._count:
            return None
        digest = hashlib.sha256()
        for group, pool in self._pools.items():
            for item in pool:
                digest.update(json.dumps([group, *astuple(item)]).encode())
        return digest.hexdigest()[:16]

    def draw(self, row: Row, item: Item, generators: dict[str, Random]) -> list[Item]:
        """Give an item its shots. Call this for every item in order, with the same generators."""
        count = self._count
        if not count:
            return []
        group = self._group(row)
        pool = self._pools.get(group, [])
        if not self._is_fixed:
            wanted = count + 1 if self._draws_spare else count
            drawn = generators[group].sample(pool, min(wanted, len(pool)))
            shots = _others(drawn, item)
            if len(shots) >= count:
                return shots[:count]
        others = _others(pool, item)
        if len(others) < count:
            among = f" whose {self._column} is {group!r}" if self._column else ""
            raise BadRecord(f"there are only {len(others)} shots{among}, not {count}.")
        if self._is_fixed:
            return others[:count]
        # The first draw held too many copies of the item.
        return generators[group].sample(others, count)

    def _group(self, row: Row) -> str:
        if self._column is None:
            return ""
        return group_of(row, self._column)

    def _suffices(self, pool: list[Item]) -> bool:
        """Tell whether enough shots are left, whichever of them the item is."""
        return len(pool) > self._count and len({_question(shot) for shot in pool}) > self._count


def _others(shots: list[Item], item: Item) -> list[Item]:
    """Keep the shots that are not copies of the item, which would give its answer away."""
    return [shot for shot in shots if _question(shot) != _question(item)]


def _question(item: Item) -> tuple[object, ...]:
    return item.prompt, frozenset(item.choices), item.target
