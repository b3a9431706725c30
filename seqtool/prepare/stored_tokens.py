"""Whether a finished scoring run was made on the tokens that today's code makes of its data.

Equal settings do not show that: seqtool, a tokenizer's library or a template's may have changed.
So the data is tokenised again, and compared with the hashes in the run's lines.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from seqtool.config.fields import Command
from seqtool.data.loader import Loader
from seqtool.metrics.documents import targets_hash
from seqtool.report.console.progress import reading
from seqtool.runtime.world import World
from seqtool.tasks.evaluate import item_identity
from seqtool.types import EncodedRecord

Line = dict[str, Any]


def has_todays_tokens(
    lines: Path, loaders: Sequence[Loader], command: Command, contexts_may_differ: bool
) -> bool:
    """On rank 0. `lines` is the run's file with a line for each record.

    Earlier releases stored no hash of a target's context in documents.jsonl and items.jsonl.
    `contexts_may_differ` says that a correction since then concerns this run's contexts.
    """
    with lines.open("rb") as file:
        for text, record in zip_longest(file, _records(loaders)):
            if text is None or record is None:
                return False
            try:
                if not _agrees(json.loads(text), record, command, contexts_may_differ):
                    return False
            except (ValueError, KeyError, TypeError):  # The first release kept no checksum.
                return False
    return True


def _records(loaders: Sequence[Loader]) -> Iterator[EncodedRecord]:
    alone = World()
    for loader in loaders:
        with reading(alone, f"checking {loader.name}") as progress:
            for block in loader.own_blocks(alone, progress):
                yield from block


def _agrees(line: Line, record: EncodedRecord, command: Command, contexts_may_differ: bool) -> bool:
    has_targets = record.error is None and any(part.num_targets for part in record.parts)
    was_scored = "error" not in line and line.get("tokens") != 0
    if not (has_targets and was_scored):
        # Draft features leave out some records that have targets, and the line then says so.
        return has_targets == was_scored or "score.hidden_states" in line.get("error", "")
    if command == Command.SCORE_LOGPROBS:
        stored = [score["tokens_hash"] for score in _scores(line)]
        return stored == [part.tokens_hash() for part in record.parts]
    if command == Command.EVAL_TASKS:
        today = item_identity(record)
        if "tokens_hash" not in line:
            today["tokens_hash"] = None
            choices = len(line["logprobs"]) + len(line.get("unconditional_logprobs", []))
            if contexts_may_differ or choices != len(record.parts):
                return False
        return all(line.get(key) == value for key, value in today.items())
    if "tokens_hash" in line:
        return bool(line["tokens_hash"] == record.tokens_hash())
    if contexts_may_differ and record.shape != "text":  # a text's context is its own targets
        return False
    return bool(line["targets_hash"] == targets_hash(*(p.target_ids() for p in record.parts)))


def _scores(line: Line) -> list[Line]:
    """The scores in a line of scores.jsonl, one for each part of its record."""
    if "completions" in line:
        return list(line["completions"])
    if "chosen" in line:
        return [line["chosen"], line["rejected"]]
    return [line]
