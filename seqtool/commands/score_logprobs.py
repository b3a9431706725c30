"""`seqtool score-logprobs`: the log-prob of every scored token, a line for each record."""

from __future__ import annotations

from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from seqtool.commands.checks import checked_sets
from seqtool.commands.run import Run
from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.data.columns import lookup
from seqtool.drafts import FEATURE_FOLDERS
from seqtool.errors import did_you_mean
from seqtool.metrics.scores import ScoreSummary
from seqtool.report.console import results_console, say
from seqtool.report.console.score_table import score_table
from seqtool.report.figures import printable
from seqtool.runtime.files import atomic_write, json_line
from seqtool.runtime.folder import RunFolder
from seqtool.runtime.world import World
from seqtool.scoring.lines import LineWriter

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline


def run(config: Config, world: World, path: Path) -> int:
    sets = checked_sets(config, world)
    if world.is_main and (config.logger.wandb or config.logger.tensorboard):
        warning = "logger: score-logprobs sends nothing to trackers. Its summary is in run.json."
        say(warning, "yellow")
    lines, overwrite = path / "scores.jsonl", config.output.overwrite
    features = sorted(path.glob(f"features/{FEATURE_FOLDERS}")) if overwrite else []
    record, journal = path / "run.json", path / "progress-score.sqlite"
    folder = RunFolder(path, Command.SCORE_LOGPROBS, overwrite, record, journal, [lines, *features])
    with Run.open(config, world, folder, sets) as run:
        result = run.stored_result()
        if result is None:
            with run.scoring(run.load_runner()) as pipeline:
                with world.held_by_main(lambda: atomic_write(lines), None) as file:
                    summary = _write_scores(run, pipeline, file)
                result = run.write_record(pipeline.runner.engine, lambda: summary)
    if world.is_main:
        console = results_console()
        console.print(score_table(result["datasets"]))
        console.print(f"\nScores are in {printable(str(lines))}", soft_wrap=True)
    return 0


def _write_scores(run: Run, pipeline: Pipeline, file: IO[str] | None) -> dict[str, Any]:
    """Every rank scores. Rank 0 has the file, and gets the summaries."""
    keep = run.config.output.keep
    tokenizer = run.vocabulary.tokenizer if run.config.score.offsets else None
    summaries = {loader.name: ScoreSummary() for loader in run.loaders}
    several = len(summaries) > 1
    overall = ScoreSummary() if several else next(iter(summaries.values()))
    unseen = set(keep if file else ())
    for loader in run.loaders:
        writer = LineWriter(tokenizer, loader.data.columns.id, keep)
        for scored in pipeline.score(loader, needs_targets=True):
            assert file is not None
            fields = scored.encoded.row.fields
            unseen -= {column for column in unseen if lookup(fields, column) is not None}
            line = writer.line(scored)
            summaries[loader.name].add(scored)
            if several:
                line["dataset"] = loader.name
                overall.add(scored)
            file.write(json_line(line))
    for column in sorted(unseen):
        say(f"output.keep: no record has '{column}'.{did_you_mean(column, fields)}", "yellow")
    return {
        "summary": overall.result(),
        "datasets": {name: summary.result() for name, summary in summaries.items()},
    }
