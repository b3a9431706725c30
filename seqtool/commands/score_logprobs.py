"""`seqtool score-logprobs`: the log-prob of every scored token, a line for each record."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from seqtool.commands.checks import check_columns, checked_sets
from seqtool.commands.run import Run
from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.drafts import is_whole, shards
from seqtool.metrics.evaluation import capped
from seqtool.metrics.scores import ScoreSummary
from seqtool.report.console import results_console, say
from seqtool.report.console.score_table import group_tables, score_table
from seqtool.report.figures import printable
from seqtool.runtime.files import atomic_write, compact_line
from seqtool.runtime.folder import RunFolder
from seqtool.runtime.world import World
from seqtool.scoring.lines import LineWriter
from seqtool.types import ScoredRecord

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline


class _ScoresFolder(RunFolder):
    """Draft features are guarded like the scores, by a run that would write or replace them."""

    def __init__(self, path: Path, config: Config) -> None:
        files = path / "run.json", path / "progress-score.sqlite", [path / "scores.jsonl"]
        super().__init__(path, Command.SCORE_LOGPROBS, config.output.overwrite, *files)
        self._has_features = config.score.hidden_states

    def guarded(self) -> list[Path]:
        concerned = self._has_features or self.overwrite
        return [*super().guarded(), *(shards(self.path / "features") if concerned else ())]

    def _features(self) -> list[Path]:
        folders = shards(self.path / "features") if self._has_features else []
        return [file for folder in folders for file in folder.glob("*.ckpt")]

    def feature_count(self) -> dict[str, int]:
        return {"feature_files": len(self._features())} if self._has_features else {}

    def others_are_whole(self) -> bool:
        if torn := next(filterfalse(is_whole, self._features()), None):
            say(f"{torn} is damaged, so the features are computed again.", "yellow")
        return torn is None

    def is_finished(self, record: dict[str, Any]) -> bool:
        # The first release did not count them.
        enough = all(n >= record.get(key, 1) for key, n in self.feature_count().items())
        return enough and super().is_finished(record)


def run(config: Config, world: World, path: Path) -> int:
    sets = checked_sets(config, world)
    check_columns(config, sets, world)
    if world.is_main and (config.logger.wandb or config.logger.tensorboard):
        warning = "logger: score-logprobs sends nothing to trackers. Its summary is in run.json."
        say(warning, "yellow")
    folder = _ScoresFolder(path, config)
    (lines,) = folder.products
    with Run.open(config, world, folder, sets) as run:
        result = run.stored_result()
        if result is None:
            with run.scoring(run.load_runner()) as pipeline:
                with world.held_by_main(lambda: atomic_write(lines), None) as file:
                    summary = _write_scores(run, pipeline, file)
                result = run.write_record(
                    pipeline.runner.engine, lambda: summary | folder.feature_count()
                )
    if world.is_main:
        console = results_console()
        console.print(score_table(result["datasets"]))
        for table in group_tables(result["datasets"]):
            console.print("", table)
        console.print(f"\nScores are in {printable(str(lines))}", soft_wrap=True)
    return 0


def _write_scores(run: Run, pipeline: Pipeline, file: IO[str] | None) -> dict[str, Any]:
    """Every rank scores. Rank 0 has the file, and gets the summaries."""
    keep = run.config.output.keep
    tokenizer = run.vocabulary.tokenizer if run.config.score.offsets else None
    summaries = {loader.name: ScoreSummary() for loader in run.loaders}
    groups: dict[str, dict[str, ScoreSummary]] = {
        name: defaultdict(ScoreSummary) for name in summaries
    }
    several = len(summaries) > 1
    overall = ScoreSummary() if several else next(iter(summaries.values()))

    def write(name: str, writer: LineWriter, block: list[ScoredRecord]) -> None:
        assert file is not None
        for scored in block:
            line = writer.line(scored)
            summaries[name].add(scored)
            if writer.data.group_by is not None:
                groups[name][capped(line["group"], groups[name])].add(scored)
            if several:
                line["dataset"] = name
                overall.add(scored)
            file.write(compact_line(line))

    for loader in run.loaders:
        writer = LineWriter(tokenizer, loader.data, keep, loader.tokenizer_lock)
        pipeline.write(loader, partial(write, loader.name, writer))
    datasets = {name: summary.result() for name, summary in summaries.items()}
    for name, own in groups.items():
        if own:
            datasets[name]["groups"] = {group: own[group].result() for group in sorted(own)}
    return {"summary": overall.result(), "datasets": datasets}
