"""Divide a block of records into pools of examples for the model, and gather their scores."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from seqtool.batching.plan import Plan, in_pools
from seqtool.batching.ranks import Wave
from seqtool.data.cut_parts import JoinedPart
from seqtool.runs.journal import Key
from seqtool.runtime.array_file import ArrayFile
from seqtool.types import Batch, EncodedRecord, Example, Part, ScoredRecord, TokenScores


class Block:
    """A block holds its records up to the first bad one, or all of them with `skip_bad`."""

    def __init__(self, records: list[EncodedRecord], skip_bad: bool) -> None:
        self.some_good = any(record.error is None for record in records)
        self.bad: EncodedRecord | None = None  # the record that stops the pass
        self.records = records
        if not skip_bad:
            for index, record in enumerate(records):
                if record.error:
                    self.bad = record
                    self.records = records[:index]
                    break
        self.size = 0
        self.targets = 0
        for record in self.records:
            self.size += record.row.size
            if record.error is None:
                for part in record.parts:
                    self.targets += part.num_targets
        # A long part is spread over several pools, and gets a piece of its scores from each.
        self._scores: dict[Part, list[TokenScores]] = defaultdict(list)
        # Those of a long joined text go to a file for each column instead.
        self._files: dict[Part, dict[str, ArrayFile]] = defaultdict(dict)

    def pools(self, scale: int) -> Iterator[Pool]:
        """Yield at least one pool, which may be empty. An ordinary block makes just one."""
        for entries in in_pools(self._with_targets(), itemgetter(1), scale):
            keys = []
            examples = []
            parts = []
            for key, example, part in entries:
                keys.append(key)
                examples.append(example)
                parts.append(part)
            yield Pool(self, keys, examples, parts, [None] * len(keys))

    def _with_targets(self) -> Iterator[tuple[Key, Example, Part]]:
        """Yield each example that has targets, with its key in the journal and its part."""
        for record in self.records:
            if record.error is not None:
                continue
            number = 0
            for part in record.parts:
                for example in part.examples:
                    if example.num_targets:
                        yield (record.row.index, number), example, part
                    number += 1

    def keep(self, pool: Pool) -> None:
        """Take the scores of a finished pool. The pools must come in their order."""
        start = 0
        for part, count in Counter(pool.parts).items():
            if count == 1:
                scores = pool.scores[start]
            else:
                scores = TokenScores.join(pool.scores[start : start + count])
            if isinstance(part, JoinedPart):
                _append(self._files[part], scores)
            else:
                self._scores[part].append(scores)
            start += count

    def scored(self) -> list[ScoredRecord]:
        """Return the records with their scores. Call this once, after every pool is kept."""
        for part, files in self._files.items():
            columns = {name: file.mapped() for name, file in files.items()}
            self._scores[part] = [TokenScores(**columns)]
        scored = []
        for record in self.records:
            scores: list[TokenScores] = []
            if record.error is None:
                for part in record.parts:
                    scores.append(TokenScores.join(self._scores.pop(part, [])))
            scored.append(ScoredRecord(record, scores))
        return scored


def _append(files: dict[str, ArrayFile], scores: TokenScores) -> None:
    """Add each column [k] to its file. A joined text is only evaluated, so it has no top-k."""
    for name, values in scores.arrays().items():
        if name not in files:
            files[name] = ArrayFile(values.dtype)
        files[name].append(values)


@dataclass(slots=True, eq=False)
class Work:
    """Work is the examples of a pool that have no saved scores, planned for all ranks."""

    places: Sequence[int]  # in the pool
    records: list[int]  # the index of each one's record
    examples: list[Example]
    waves: list[Wave]
    plans: list[Plan | None]  # this rank's
    built: deque[Batch]  # the batches of the first of those


@dataclass(slots=True, eq=False)
class Pool:
    """A pool holds examples with targets that are planned together."""

    block: Block
    keys: list[Key]
    examples: list[Example]
    parts: list[Part]  # each example's
    scores: list[Any]  # each example's TokenScores, once rank 0 has them
    work: Work | None = None
