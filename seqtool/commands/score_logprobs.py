"""`seqtool score-logprobs`: the log-prob of every scored token, a line for each record."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from seqtool.commands.checks import checked_sets
from seqtool.commands.inputs import by_set
from seqtool.commands.scoring_run import ScoringRun, scoring_result
from seqtool.config import Config
from seqtool.data.columns import lookup
from seqtool.errors import did_you_mean
from seqtool.metrics.scores import ScoreSummary
from seqtool.report.console import results_console, say
from seqtool.report.console.score_table import score_table
from seqtool.report.figures import printable
from seqtool.runtime.files import atomic_write, json_line
from seqtool.runtime.world import World
from seqtool.scoring.lines import LineWriter


def run(config: Config, world: World, folder: Path) -> int:
    sets = checked_sets(config, world)
    if world.is_main and (config.logger.wandb or config.logger.tensorboard):
        warning = "logger: score-logprobs sends nothing to trackers. Its summary is in run.json."
        say(warning, "yellow")
    settings = {
        "output.keep": config.output.keep,
        "score.offsets": config.score.offsets,
        **by_set({name: {"data.columns.id": data.columns.id} for name, data in sets.items()}),
    }
    result = scoring_result(config, world, folder, "score", sets, settings, _write_scores)
    if result is None:
        return 0
    console = results_console()
    console.print(score_table(result["datasets"]))
    console.print(f"\nScores are in {printable(str(folder / 'scores.jsonl'))}", soft_wrap=True)
    return 0


def _write_scores(scoring: ScoringRun) -> dict[str, Any]:
    config, sets = scoring.inputs.config, scoring.inputs.sets
    tokenizer = scoring.inputs.vocabulary.tokenizer if config.score.offsets else None
    summaries = {name: ScoreSummary() for name in sets}
    several = len(summaries) > 1
    overall = ScoreSummary() if several else next(iter(summaries.values()))
    unseen = set(config.output.keep)
    with atomic_write(scoring.files.lines) as file:
        for name, data in sets.items():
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
        say(f"output.keep: no record has '{column}'.{did_you_mean(column, fields)}", "yellow")
    return {
        "summary": overall.result(),
        "datasets": {name: summary.result() for name, summary in summaries.items()},
    }
