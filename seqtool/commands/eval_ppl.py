"""`seqtool eval-ppl`: loss and perplexity with their intervals, a report, and the trackers."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from seqtool.commands.checks import Sets, check_groups, checked_sets
from seqtool.commands.inputs import by_set
from seqtool.commands.scoring_run import ScoringRun, scoring_result
from seqtool.config import Config
from seqtool.data.columns import lookup
from seqtool.metrics.evaluation import Evaluation, speed
from seqtool.report.console import results_console
from seqtool.report.console.eval_table import print_results
from seqtool.report.figures import printable
from seqtool.report.pages.eval_page import write_report
from seqtool.report.trackers import Trackers, validation_values
from seqtool.runtime.files import atomic_write, json_line
from seqtool.runtime.scoring_folder import report_path
from seqtool.runtime.world import World
from seqtool.scoring.lines import strict_json


def run(config: Config, world: World, folder: Path) -> int:
    sets = checked_sets(config, world)
    with world.at_own_pace():
        check_groups(config, sets)
    settings = _file_settings(config, sets)
    results = scoring_result(config, world, folder, "eval", sets, settings, _evaluate)
    if results is None:
        return 0
    console = results_console()
    print_results(console, results)
    console.print(f"The report is {printable(str(report_path(folder)))}", soft_wrap=True)
    with world.busy():  # a tracker may upload for long
        _track(config, folder, results)
    return 0


def _file_settings(config: Config, sets: Sets) -> dict[str, Any]:
    settings = {f"interval.{key}": value for key, value in asdict(config.interval).items()}
    settings["seed"] = config.seed if config.interval.sequences or config.interval.tokens else None
    settings["logger.train_tokens"] = config.logger.train_tokens
    columns = {
        name: {"data.group_by": data.group_by, "data.columns.id": data.columns.id}
        for name, data in sets.items()
    }
    return settings | by_set(columns)


def _evaluate(scoring: ScoringRun) -> dict[str, Any]:
    config, sets, files = scoring.inputs.config, scoring.inputs.sets, scoring.files
    group_by = {name: data.group_by for name, data in sets.items()}
    evaluation = Evaluation(group_by, config.interval, config.seed)
    with atomic_write(files.lines) as file:
        for name, data in sets.items():
            for scored in scoring.score(name):
                line = evaluation.add(name, scored)
                identifier = lookup(scored.encoded.row.fields, data.columns.id or "id")
                if identifier is not None:
                    line["id"] = strict_json(identifier)
                file.write(json_line(line))

    results, provenance = evaluation.result(), scoring.provenance()
    for name, result in results["datasets"].items():
        result |= speed(scoring.timings[name]) | {
            "model": config.model.path,
            "checkpoint_path": config.model.adapter or config.model.path,
            "val_data": sets[name].path,
            "train_tokens": config.logger.train_tokens,
            "protocol_fingerprint": provenance["data"][name]["protocol"]["fingerprint"],
        }
    tokenizer, setup = scoring.inputs.vocabulary.tokenizer, _setup(config, provenance)
    write_report(files.report, results, evaluation.extremes, tokenizer, setup)
    return results


def _setup(config: Config, provenance: dict[str, Any]) -> dict[str, str]:
    """What the report says under its title."""
    protocol = next(iter(provenance["data"].values()))["protocol"]
    temperature = config.score.temperature
    setup = {
        "model": config.model.path,
        "data": ", ".join(provenance["data"]),
        "adapter": config.model.adapter,
        "reference": config.reference.path,
        "precision": provenance["precision"],
        "temperature": temperature if temperature != 1 else None,
        "protocol": f"{protocol['name']} ({protocol['fingerprint']})",
        "window": protocol["window"],
        "stride": protocol["stride"],
        "seqtool": provenance["versions"]["seqtool"],
    }
    return {key: str(value) for key, value in setup.items() if value is not None}


def _track(config: Config, folder: Path, results: dict[str, Any]) -> None:
    logger = config.logger
    values: dict[str, float | str | None] = {**validation_values(results["datasets"])}
    values |= {"epoch": logger.epoch, "train_tokens": logger.train_tokens}
    if len(results["datasets"]) > 1:
        values["valid/micro_loss"] = results["overall"]["loss"]
        values["valid/macro_loss"] = results["macro"]["loss"]
    places = (logger.step, logger.epoch, logger.train_tokens, 0)
    with Trackers(logger, folder, asdict(config)) as trackers:
        trackers.log(values, round(next(place for place in places if place is not None)))
