"""Whether a finished scoring run was made on the tokens that today's code makes of its data.

Equal settings do not show that: seqtool, a tokenizer's library or a template's may have changed.
So the data is tokenised again, and compared with the hashes in the run's lines.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from seqtool.config.fields import Command
from seqtool.data.loader import Loader
from seqtool.errors import Damaged
from seqtool.metrics.documents import record_targets_hash
from seqtool.report.progress import reading
from seqtool.runs.record import RunRecord
from seqtool.runs.record_lines import Line, read_lines, score_parts
from seqtool.runtime.world import World
from seqtool.tasks.evaluate import item_identity
from seqtool.types import EncodedRecord


def has_todays_tokens(run: RunRecord, loaders: Sequence[Loader], contexts_may_differ: bool) -> bool:
    """On rank 0: compare the run's lines with today's records, up to the first that differs.

    A line without a `tokens_hash` says nothing of its targets' context. It is then taken to differ
    if `contexts_may_differ`, which says that a correction concerns this run's contexts.
    """
    try:
        for numbered_line, record in zip_longest(read_lines(run.lines_path), _records(loaders)):
            if numbered_line is None or record is None:
                return False
            if not _agrees(numbered_line[1], record, run.command, contexts_may_differ):
                return False
    except Damaged:  # Where no checksum is listed, damage to the lines shows only here.
        return False
    return True


def _records(loaders: Sequence[Loader]) -> Iterator[EncodedRecord]:
    alone = World()
    for loader in loaders:
        with reading(alone, f"checking {loader.name}") as progress:
            for block in loader.own_blocks(alone, progress):
                yield from block


def _agrees(line: Line, record: EncodedRecord, command: Command, contexts_may_differ: bool) -> bool:
    try:
        has_targets = record.error is None and any(part.num_targets for part in record.parts)
        was_scored = "error" not in line and line.get("tokens") != 0
        if not (has_targets and was_scored):
            # Draft features leave out some records that have targets, and the line then says so.
            return has_targets == was_scored or "score.hidden_states" in line.get("error", "")
        if command == Command.SCORE_LOGPROBS:
            stored = [score["tokens_hash"] for score in score_parts(line)]
            return stored == [part.tokens_hash() for part in record.parts]
        if command == Command.EVAL_TASKS:
            return _item_agrees(line, record, contexts_may_differ)
        return _document_agrees(line, record, contexts_may_differ)
    except (AttributeError, KeyError, TypeError, ValueError):  # The line is damaged.
        return False


def _item_agrees(line: Line, record: EncodedRecord, contexts_may_differ: bool) -> bool:
    today = item_identity(record)
    if "tokens_hash" not in line:
        del today["tokens_hash"]
        choices = len(line["logprobs"]) + len(line.get("unconditional_logprobs", []))
        if contexts_may_differ or choices != len(record.parts):
            return False
    return all(line.get(key) == value for key, value in today.items())


def _document_agrees(line: Line, record: EncodedRecord, contexts_may_differ: bool) -> bool:
    if "tokens_hash" in line:
        return bool(line["tokens_hash"] == record.tokens_hash())
    if contexts_may_differ and record.shape != "text":  # A text's context is its own targets.
        return False
    return bool(line["targets_hash"] == record_targets_hash(record))
