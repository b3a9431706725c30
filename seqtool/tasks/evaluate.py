"""Benchmarks as a plain function, which eval-tasks and training's validation both call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np
import xxhash

from seqtool.data.loader import Loader
from seqtool.metrics.accuracy import ACCURACIES, Mistake, TaskTotals
from seqtool.metrics.evaluation import group_of
from seqtool.metrics.perplexity import LN2
from seqtool.runtime.files import compact_line
from seqtool.scoring.lines import add_id, kept_columns
from seqtool.tasks.encoder import ItemRow
from seqtool.tasks.items import Item
from seqtool.types import EncodedRecord, ScoredRecord, all_true, total

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline

# A kept column is renamed if it has the name of one of these keys of items.jsonl.
_RESERVED_KEYS = (
    *("task", "index", "gold", "logprobs", "unconditional_logprobs", *ACCURACIES),
    *("gold_bits_per_byte", "gold_hash", "tokens_hash", "group", "flags", "error"),
)


def evaluate_tasks(
    pipeline: Pipeline,
    loaders: Sequence[Loader],
    items: IO[str] | None = None,
    keep: Sequence[str] = (),
) -> dict[str, TaskTotals]:
    """Every rank calls this, and rank 0 gets each task's totals.

    `items` gets a line for each record, with the columns named in `keep`.
    """
    totals = {loader.name: TaskTotals(loader.data.group_by) for loader in loaders}

    def write(loader: Loader, block: list[ScoredRecord]) -> None:
        task_totals = totals[loader.name]
        for scored in block:
            row = cast(ItemRow, scored.encoded.row)
            line = _line(loader, scored, row)
            if "acc" in line and not line["acc"]:
                assert row.item is not None
                task_totals.note_mistake(_mistake(row, row.item, line["logprobs"]))
            task_totals.add(line)
            if items is not None:
                line |= kept_columns(row, loader.data, keep, line, _RESERVED_KEYS)
                items.write(compact_line(line))

    for loader in loaders:
        pipeline.write(loader, partial(write, loader))
    return totals


def _line(loader: Loader, scored: ScoredRecord, row: ItemRow) -> dict[str, Any]:
    """Make an item's line, with its figures or with its error."""
    record, data = scored.encoded, loader.data
    line: dict[str, Any] = {"task": loader.name, "index": row.index}
    add_id(line, row, data)
    if record.error is not None or row.item is None:
        line["error"] = record.error
        return line
    line |= _graded(scored, row.item)
    if data.group_by is not None:
        line["group"] = group_of(row, data.group_by)
    if record.flags:
        line["flags"] = list(record.flags)
    return line


def _graded(scored: ScoredRecord, item: Item) -> dict[str, Any]:
    """Grade an item. As in lm-eval, ties go to the first, and lengths omit the delimiter."""
    choices, gold = item.choices, item.gold
    # The shape is [1, choices], or [2, choices] with the unconditional scores of `mutual_info`.
    sums = np.array([total(scores.logprobs) for scores in scored.scores]).reshape(-1, len(choices))
    # Equal choices must tie, though rounding may differ between their batches.
    first_index: dict[str, int] = {}
    for index, choice in enumerate(choices):
        first_index.setdefault(choice, index)
    sums = sums[:, [first_index[choice] for choice in choices]]
    logprobs = sums[0]
    texts = [text for _, text in item.pairs()]
    rankings = {
        "acc": logprobs,
        "acc_norm": logprobs / [len(text) for text in texts],
        "acc_bytes": logprobs / [len(text.encode()) for text in texts],
    }
    line: dict[str, Any] = {"gold": gold, "logprobs": logprobs.tolist()}
    if len(sums) > 1:
        unconditional = sums[1]
        line["unconditional_logprobs"] = unconditional.tolist()
        rankings["acc_mutual_info"] = logprobs - unconditional
    if len(choices) > 1:
        line |= {name: int(values.argmax()) == gold for name, values in rankings.items()}
    else:  # A lone target is right if greedy decoding would write it.
        line |= dict.fromkeys(rankings, all_true(scored.scores[0].greedy))
    size = scored.encoded.parts[gold].num_bytes
    line["gold_bits_per_byte"] = float(-logprobs[gold] / LN2 / size)
    return line | item_identity(scored.encoded)


def item_identity(record: EncodedRecord) -> dict[str, Any]:
    """Return the keys of a good item's line that need no weights, and that identify the item."""
    item = cast(ItemRow, record.row).item
    assert item is not None
    _, text = item.pairs()[item.gold]
    return {
        "gold": item.gold,
        "gold_hash": xxhash.xxh32_hexdigest(text.encode()),
        "tokens_hash": record.tokens_hash(),
    }


def _mistake(row: ItemRow, item: Item, logprobs: list[float]) -> Mistake:
    # A lone target has no rival, so it is measured against certainty.
    best = max(logprobs) if len(logprobs) > 1 else 0.0
    lead = best - logprobs[item.gold]
    return Mistake(
        lead, -row.index, row.place, item.prompt, item.choices, item.target, item.gold, logprobs
    )
