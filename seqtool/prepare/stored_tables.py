"""Write another table, or other kept columns, for a finished run of score-logprobs.

The data is tokenised again, and each record takes its scores from its stored line. The writers
are those of a fresh run, so the files are too. No model is loaded.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import IO, TYPE_CHECKING, Any

from seqtool.data.loader import Loader
from seqtool.data.tokenize.spelling import Speller
from seqtool.errors import ConfigError, DataError
from seqtool.messages import say
from seqtool.prepare.attempt import Attempt
from seqtool.prepare.scoring import ScoringRun
from seqtool.report.progress import reading
from seqtool.runs.identity import TABLE_KEYS, WORD_RULE
from seqtool.runs.journal import Journal, discard_journal
from seqtool.runs.matching import SCORES_FINGERPRINT, scores_fingerprint
from seqtool.runs.outputs import TABLES, is_unchanged, set_aside
from seqtool.runs.record import RunRecord
from seqtool.runs.record_lines import Line, score_parts
from seqtool.runtime.files import atomic_write, checksums, compact_line
from seqtool.runtime.world import World
from seqtool.scoring.lines import LineWriter
from seqtool.scoring.stored_scores import restore, why_no_table
from seqtool.scoring.tables import RowWriter, open_table
from seqtool.scoring.word_rows import joins_words

if TYPE_CHECKING:
    from seqtool.scoring.table_file import Table


def refuse_unstored_table(attempt: Attempt, world: World) -> None:
    """Refuse a table that the finished run's scores do not give. This needs no torch."""
    record = attempt.record
    unit = _unit(attempt.identity.settings)
    if record is None or unit is None or not _asks_for_other_table(attempt) or attempt.may_replace:
        return
    reason = world.on_main(partial(_why_no_table, record, unit))
    if reason is not None:
        raise ConfigError(
            f"The scores in {record.folder} do not give a table with output.unit={unit}: {reason}. "
            "Nothing was changed. To score the data again, choose another output.dir, or add "
            "output.overwrite=true."
        )


def write_from_stored_scores(run: ScoringRun) -> ScoringRun:
    """Give a finished run the table and the kept columns that it lacks, if its scores suffice.

    The run that is returned then repeats a finished one.
    """
    attempt = run.attempt
    if not (_asks_for_other_table(attempt) or attempt.repeats_finished_run):
        return run
    assert attempt.stored is not None and attempt.record is not None
    record = run.world.on_main(partial(_rewrite, run, attempt.record))
    if record is None:
        run.world.on_main(partial(_discard_unfit_journal, run))
        return run
    stored = replace(attempt.stored, record=record, settings=record.settings)
    comparison = attempt.identity.compare(stored)
    return replace(run, attempt=replace(attempt, stored=stored, comparison=comparison))


def _asks_for_other_table(attempt: Attempt) -> bool:
    return attempt.comparison is not None and attempt.comparison.asks_for_other_table


def _discard_unfit_journal(run: ScoringRun) -> None:
    """Progress in mending a damaged run may be of another unit, and words need more of a model."""
    path = run.folder.journal
    if not path.exists():
        return
    with closing(Journal(path)) as journal:
        saved = journal.settings() or {}
    if saved.get(WORD_RULE) != run.attempt.identity.work.get(WORD_RULE):
        discard_journal(path)


def _unit(settings: dict[str, object]) -> str | None:
    """Return what a row of the run's table is, or None if it has no table."""
    if settings["output.table"] is None and settings["output.unit"] is None:
        return None
    return str(settings["output.unit"] or "record")


def _why_no_table(record: RunRecord, unit: str) -> str | None:
    """Judge by the first score that has targets, since all of a run's have the same keys."""
    try:
        for line in chain.from_iterable(map(record.lines, record.totals)):
            if "error" in line:
                continue
            for score in score_parts(line):
                if score["num_tokens"]:
                    return why_no_table(score, unit)
    except DataError:  # Lines that are lost or damaged are computed again, with any table.
        pass
    return None


def _rewrite(run: ScoringRun, record: RunRecord) -> RunRecord | None:
    folder = run.folder
    settings = run.attempt.identity.settings
    has_lost_table = folder.table is not None and not folder.table.exists()
    if not (_asks_for_other_table(run.attempt) or has_lost_table):
        return None
    if not folder.lines.is_file() or not record.matches_checksum(folder.lines):
        return None
    unit = _unit(settings)
    if unit is not None and _why_no_table(record, unit) is not None:
        return None
    folder.refuse_foreign_files(run.attempt.stored)
    if _lacks_reference(run):  # The data is scored again anyway, which writes the table too.
        _keep_earlier_table(run, record)
        return None
    say("The stored scores give what is asked for, so the model is not loaded.")
    try:
        folder.rewritten.mkdir()
        _write_files(run, record)
        content = _new_content(run, record)
        _keep_earlier_table(run, record)
        RunRecord.write(folder.rewritten / folder.record.name, content)
    finally:
        folder.settle_rewrite()
    return RunRecord.read(folder.record)


def _lacks_reference(run: ScoringRun) -> bool:
    if not run.reference_folder.is_wanted:
        return False
    stored = run.reference_folder.of_run(run.attempt, run.setup)
    return stored is None or stored.fingerprint is None


def _new_content(run: ScoringRun, record: RunRecord) -> dict[str, Any]:
    """Return what run.json holds once the rewritten files have taken their places."""
    rewritten = run.folder.rewritten
    settings = run.attempt.identity.settings
    content = deepcopy(record.content)
    provenance = content["provenance"]
    provenance["checksums"] = record.checksums | checksums(rewritten, rewritten.iterdir())
    if (rewritten / run.folder.lines.name).exists():
        provenance[SCORES_FINGERPRINT] = scores_fingerprint(run.folder.lines, record)
    for key in TABLE_KEYS:
        provenance["settings"][key] = settings[key]
        name = key.removeprefix("output.")
        content["config"]["output"][name] = getattr(run.config.output, name)
    return content


def _write_files(run: ScoringRun, record: RunRecord) -> None:
    folder = run.folder
    output = run.config.output
    with ExitStack() as files:
        lines_file = None
        if output.keep != record.settings["output.keep"]:
            lines_file = files.enter_context(atomic_write(folder.rewritten / folder.lines.name))
        table = None
        if folder.table is not None:
            path = folder.rewritten / folder.table.name
            table = files.enter_context(open_table(path, output, joins_words(run.config)))
        for loader in run.loaders:
            _write_data_set(run, loader, record.lines(loader.name), lines_file, table)


def _write_data_set(
    run: ScoringRun,
    loader: Loader,
    lines: Iterator[Line],
    lines_file: IO[str] | None,
    table: Table | None,
) -> None:
    output = run.config.output
    line_writer = LineWriter(data=loader.data, keep=output.keep, omit_tokens=output.omit_tokens)
    row_writer = None
    if table is not None:
        tokenizer = run.setup.vocabulary.tokenizer
        speller = None if tokenizer is None else Speller(tokenizer, loader.tokenizer_lock)
        row_writer = RowWriter(table, output, loader.data, speller)
    alone = World()
    with reading(alone, f"writing {loader.name}") as progress:
        records = chain.from_iterable(loader.own_blocks(alone, progress))
        for encoded, stored_line in zip(records, lines, strict=True):
            line = line_writer.without_kept(encoded, stored_line)
            scored, words = restore(encoded, line)
            if output.unit != "word":
                words = [None] * len(words)
            if row_writer is not None:
                row_writer.add(scored, line, words)
            if lines_file is not None:
                lines_file.write(compact_line(line_writer.with_kept(scored, line)))


def _keep_earlier_table(run: ScoringRun, record: RunRecord) -> None:
    """Rename the table that is about to be replaced, unless the stored scores can give it again."""
    table = run.folder.table
    if table is None or not is_unchanged(table, record.checksums):
        return  # Whatever replaces it keeps one that the user has edited.
    # run.json has the unit of the latest table only, so it tells nothing of one in another format.
    unit = _unit(record.settings)
    is_latest = table.name == TABLES[record.settings["output.table"] or "csv"]
    if unit is None or not is_latest or _why_no_table(record, unit) is not None:
        say(f"The earlier table is kept as {set_aside(table)}.")
