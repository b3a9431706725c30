"""Benchmarks as a plain function, which eval-tasks and training's validation both call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np
import xxhash

from seqtool.data.columns import lookup
from seqtool.data.loader import Loader
from seqtool.metrics.accuracy import ACCURACIES, Mistake, TaskTotals
from seqtool.metrics.evaluation import group_of
from seqtool.metrics.perplexity import LN2
from seqtool.runtime.files import compact_line
from seqtool.scoring.lines import kept_columns, strict_json
from seqtool.tasks.encoder import ItemRow
from seqtool.tasks.items import Item
from seqtool.types import EncodedRecord, ScoredRecord, all_true, total

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline

_OWN_KEYS = (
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
        own, data = totals[loader.name], loader.data
        for scored in block:
            record, row = scored.encoded, cast(ItemRow, scored.encoded.row)
            line: dict[str, Any] = {"task": loader.name, "index": row.index}
            if (identifier := lookup(row.fields, data.columns.id or "id")) is not None:
                line["id"] = strict_json(identifier)
            if record.error is not None or row.item is None:
                line["error"] = record.error
            else:
                line |= _graded(scored, row.item)
                if data.group_by is not None:
                    line["group"] = group_of(row, data.group_by)
                if record.flags:
                    line["flags"] = list(record.flags)
                if not line["acc"]:
                    own.note_mistake(_mistake(row, row.item, line["logprobs"]))
            own.add(line)
            if items is not None:
                line |= kept_columns(row, data, keep, line, _OWN_KEYS.__contains__)
                items.write(compact_line(line))

    for loader in loaders:
        pipeline.write(loader, partial(write, loader))
    return totals


def _graded(scored: ScoredRecord, item: Item) -> dict[str, Any]:
    """An item's figures. As in lm-eval, ties go to the first, and lengths omit the delimiter."""
    choices, gold = item.choices, item.gold
    sums = np.array([total(found.logprobs) for found in scored.scores]).reshape(-1, len(choices))
    # Equal choices must tie, though rounding may differ between their batches.
    firsts: dict[str, int] = {}
    logprobs, *unconditional = sums[:, [firsts.setdefault(c, at) for at, c in enumerate(choices)]]
    texts = [text for _, text in item.pairs()]
    rankings = {
        "acc": logprobs,
        "acc_norm": logprobs / [len(text) for text in texts],
        "acc_bytes": logprobs / [len(text.encode()) for text in texts],
    }
    line: dict[str, Any] = {"gold": gold, "logprobs": logprobs.tolist()}
    if unconditional:
        line["unconditional_logprobs"] = unconditional[0].tolist()
        rankings["acc_mutual_info"] = logprobs - unconditional[0]
    if len(choices) > 1:
        line |= {name: int(values.argmax()) == gold for name, values in rankings.items()}
    else:
        line |= dict.fromkeys(rankings, all_true(scored.scores[0].greedy))
    size = scored.encoded.parts[gold].num_bytes
    line["gold_bits_per_byte"] = float(-logprobs[gold] / LN2 / size)
    return line | item_identity(scored.encoded)


def item_identity(record: EncodedRecord) -> dict[str, Any]:
    """The keys of a good item's line that need no weights, and tell whether it is the same item."""
    item = cast(ItemRow, record.row).item
    assert item is not None
    _, text = item.pairs()[item.gold]
    return {
        "gold": item.gold,
        "gold_hash": xxhash.xxh32_hexdigest(text.encode()),
        "tokens_hash": record.tokens_hash(),
    }


def _mistake(row: ItemRow, item: Item, logprobs: list[float]) -> Mistake:
    lead = max(logprobs) * (len(logprobs) > 1) - logprobs[item.gold]
    return Mistake(
        lead, -row.index, row.place, item.prompt, item.choices, item.target, item.gold, logprobs
    )
