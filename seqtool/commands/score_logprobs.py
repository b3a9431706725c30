"""`seqtool score-logprobs`: the log-prob of every scored token, a line for each record."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from seqtool.commands.scoring_run import ScoringRun, open_run
from seqtool.config import Config
from seqtool.data.columns import lookup
from seqtool.errors import did_you_mean
from seqtool.metrics.scores import ScoreSummary
from seqtool.report.score_table import score_table
from seqtool.report.terminal import printable, progress_console, results_console
from seqtool.runtime.files import json_line, whole_file
from seqtool.runtime.hub import check_reference_named
from seqtool.runtime.world import World
from seqtool.scoring.lines import LineWriter


def run(config: Config, world: World, folder: Path) -> int:
    check_reference_named(config.reference)
    if world.is_main and (config.logger.wandb or config.logger.tensorboard):
        warning = "logger: score-logprobs sends nothing to trackers. Its summary is in run.json."
        progress_console().print(warning, style="yellow")
    outputs = {
        "output.keep": config.output.keep,
        "score.offsets": config.score.offsets,
        "data.columns.id": config.data.columns.id,
    }
    with open_run(config, world, folder, "score", outputs) as scoring:
        if not world.is_main:
            scoring.assist()
            return 0
        result = scoring.stored or scoring.finish(_write_scores(scoring))
    console = results_console()
    console.print(score_table(result["datasets"]))
    console.print(f"\nScores are in {printable(str(folder / 'scores.jsonl'))}", soft_wrap=True)
    return 0


def _write_scores(scoring: ScoringRun) -> dict[str, Any]:
    config = scoring.config
    tokenizer = scoring.vocabulary.tokenizer if config.score.offsets else None
    summaries = {name: ScoreSummary() for name in scoring.sets}
    several = len(summaries) > 1
    overall = ScoreSummary() if several else next(iter(summaries.values()))
    unseen = set(config.output.keep)
    with whole_file(scoring.folder / "scores.jsonl") as file:
        for name, data in scoring.sets.items():
            writer = LineWriter(tokenizer, data.columns.id, config.output.keep)
            for scored in scoring.score(name):
                fields = scored.encoded.row.fields
                unseen -= {column for column in unseen if lookup(fields, column) is not None}
                line = writer.line(scored)
                summaries[name].add(scored)
                if several:
                    line["dataset"] = name
                    overall.add(scored)
                file.write(json_line(line))
    for column in sorted(unseen):
        warning = f"output.keep: no record has '{column}'.{did_you_mean(column, fields)}"
        progress_console().print(printable(warning), style="yellow")
    return {
        "summary": overall.result(),
        "datasets": {name: summary.result() for name, summary in summaries.items()},
    }
