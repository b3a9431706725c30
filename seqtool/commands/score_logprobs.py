"""`seqtool score-logprobs`: the log-prob of every scored token, a line for each record."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.config import Config
from seqtool.data.tokenize.vocabulary import with_original_tokenizer
from seqtool.errors import ConfigError
from seqtool.messages import printable, warn
from seqtool.prepare.checks import check_columns, checked_sets
from seqtool.prepare.run import Run
from seqtool.prepare.score_folder import ScoresFolder
from seqtool.report.console import results_console
from seqtool.report.console.score_table import group_tables, score_table
from seqtool.report.console.token_view import print_passages
from seqtool.report.pages.score_page import write_report
from seqtool.runtime.files import atomic_write
from seqtool.runtime.world import World
from seqtool.scoring.outputs import ScoreOutputs
from seqtool.scoring.passages import Passage
from seqtool.scoring.tables import open_table
from seqtool.scoring.words import WordSplitter

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline

_SPREADSHEET_ROWS = 2**20 - 1  # below the header, in Excel and LibreOffice
_WORD_RULES = 2  # raised when words are split otherwise, so that stored runs are computed again


def run(config: Config, world: World, path: Path) -> int:
    by_word = config.output.unit == "word"
    if by_word and config.score.hidden_states:
        raise ConfigError("output.unit=word cannot go with score.hidden_states. Make two runs.")
    sets = checked_sets(config, world)
    check_columns(config, sets, world)
    config = with_original_tokenizer(config)
    if world.is_main and (config.logger.wandb or config.logger.tensorboard):
        warning = "logger: score-logprobs sends nothing to trackers. Its summary is in run.json."
        warn(warning)
    folder = ScoresFolder(path, config)
    with Run.open(config, world, folder, sets) as run:
        # Words need more of the model, so progress that was saved without them is of no use.
        result = run.stored_result(work={"output.unit=word": _WORD_RULES} if by_word else None)
        if result is None:
            splitter = WordSplitter(run.vocabularies.model) if by_word else None
            runner = run.load_runner(splitter.token_sets if splitter else None)
            with run.scoring(runner) as pipeline:
                outputs = _score(run, folder, pipeline, splitter)
                result = run.write_record(runner.engine, lambda: _report(run, folder, outputs))
    if world.is_main:
        _show(result, folder)
    return 0


def _score(
    run: Run, folder: ScoresFolder, pipeline: Pipeline, splitter: WordSplitter | None
) -> ScoreOutputs:
    """Every rank scores. Rank 0 has the files, and gets the summaries."""
    world, config, table_path = run.world, run.config, folder.table
    with ExitStack() as files:
        table = None
        if table_path is not None:
            held = world.held_by_main(lambda: open_table(table_path, config.output), None)
            table = files.enter_context(held)
        lines = files.enter_context(world.held_by_main(lambda: atomic_write(folder.lines), None))
        outputs = ScoreOutputs(config, run.vocabulary, run.loaders, lines, table, splitter)
        for loader in run.loaders:
            if splitter is not None:  # the sweep's stored tokens lack the words' ends
                loader = replace(loader, encoder=splitter.with_ends(loader.encoder), stored=None)
            pipeline.write(loader, partial(outputs.write, loader.name))
    if table and table_path and table_path.suffix == ".csv" and table.rows > _SPREADSHEET_ROWS:
        limit = f"A spreadsheet opens only the first {_SPREADSHEET_ROWS:,}."
        warn(f"{table_path} has {table.rows:,} rows. {limit}")
    return outputs


def _report(run: Run, folder: ScoresFolder, outputs: ScoreOutputs) -> dict[str, Any]:
    """On rank 0: write the page, and return the figures of run.json."""
    result, temperature = outputs.result(), run.config.score.temperature
    setup = run.opening() | ({"temperature": str(temperature)} if temperature != 1 else {})
    setup["seqtool"] = run.provenance["versions"]["seqtool"]
    write_report(folder.page, result, outputs.passages, setup)
    if few := outputs.passages.all_if_few():
        result["passages"] = list(map(asdict, few))  # so that a finished run shows them again
    return result | folder.feature_count()


def _show(result: dict[str, Any], folder: ScoresFolder) -> None:
    console = results_console()
    print_passages(console, list(map(Passage.from_json, result.get("passages", []))))
    console.print(score_table(result["datasets"]))
    for table in group_tables(result["datasets"]):
        console.print("", table)
    files = " and ".join(map(str, folder.products))
    console.print(f"\nScores are in {printable(files)}", soft_wrap=True)
    if folder.page.exists():
        console.print(f"The report is {printable(str(folder.page))}", soft_wrap=True)
