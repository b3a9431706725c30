"""`seqtool eval-ppl`: loss and perplexity with their intervals, a report, and the trackers."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from seqtool.commands.provenance import stored_config
from seqtool.commands.scoring_run import ScoringRun, checked_sets, open_run
from seqtool.config import Config
from seqtool.config.data import DataConfig
from seqtool.data.columns import lookup
from seqtool.data.sources import read_rows
from seqtool.errors import ConfigError, did_you_mean
from seqtool.metrics.evaluation import NO_GROUP, Evaluation, group_of, speed
from seqtool.report.eval_page import write_report
from seqtool.report.eval_table import print_results
from seqtool.report.terminal import printable, results_console
from seqtool.report.trackers import Trackers, validation_values
from seqtool.runtime.files import json_line, whole_file
from seqtool.runtime.hub import check_reference_named
from seqtool.runtime.world import World
from seqtool.scoring.lines import strict_json


def run(config: Config, world: World, folder: Path) -> int:
    check_reference_named(config.reference)
    sets = checked_sets(config, world)
    _check_groups(config, sets)
    with open_run(config, world, folder, "eval", _outputs(config, sets)) as scoring:
        if not world.is_main:
            scoring.assist()
            return 0
        results = scoring.stored or _evaluate(scoring)
    console = results_console()
    print_results(console, results)
    console.print(f"The report is {printable(str(folder / 'report.html'))}", soft_wrap=True)
    _track(config, folder, results)
    return 0


def _check_groups(config: Config, sets: dict[str, DataConfig]) -> None:
    """Refuse a column that no record has. Reading stops at the first record that has it."""
    for column in sorted({data.group_by for data in sets.values() if data.group_by is not None}):
        if config.protocol.join is not None:
            raise ConfigError(
                f"protocol={config.protocol.name} joins all rows into one text, so "
                "data.group_by has nothing to group. Use protocol=default."
            )
        keys: list[str] = []
        for row in (
            r for data in sets.values() if data.group_by == column for r in read_rows(data)
        ):
            if group_of(row, column) != NO_GROUP:
                break
            keys = keys or list(map(str, row.fields))
        else:
            if keys:  # with no readable record at all, the run has a better message
                hint = did_you_mean(column, keys) or f" The first has {', '.join(keys[:12])}."
                raise ConfigError(f"data.group_by: no record has the column '{column}'.{hint}")


def _outputs(config: Config, sets: dict[str, DataConfig]) -> dict[str, Any]:
    outputs = {f"interval.{key}": value for key, value in asdict(config.interval).items()}
    outputs["seed"] = config.seed if config.interval.sequences or config.interval.tokens else None
    outputs["logger.train_tokens"] = config.logger.train_tokens
    for name, data in sets.items():
        where = f" of {name}" if len(sets) > 1 else ""
        outputs[f"data.group_by{where}"] = data.group_by
        outputs[f"data.columns.id{where}"] = data.columns.id
    return outputs


def _evaluate(scoring: ScoringRun) -> dict[str, Any]:
    config, model = scoring.config, scoring.config.model
    group_by = {name: data.group_by for name, data in scoring.sets.items()}
    evaluation = Evaluation(group_by, config.interval, config.seed)
    with whole_file(scoring.folder / "documents.jsonl") as file:
        for name, data in scoring.sets.items():
            for scored in scoring.score(name):
                line = evaluation.add(name, scored)
                identifier = lookup(scored.encoded.row.fields, data.columns.id or "id")
                if identifier is not None:
                    line["id"] = strict_json(identifier)
                file.write(json_line(line))

    results, provenance = evaluation.result(), scoring.provenance()
    for name, result in results["datasets"].items():
        result |= speed(scoring.timings[name]) | {
            "model": model.path,
            "checkpoint_path": model.adapter or model.path,
            "val_data": scoring.sets[name].path,
            "train_tokens": config.logger.train_tokens,
            "protocol_fingerprint": provenance["data"][name]["protocol"]["fingerprint"],
        }
    report, tokenizer = scoring.folder / "report.html", scoring.vocabulary.tokenizer
    write_report(report, results, evaluation.extremes, tokenizer, _setup(config, provenance))
    return scoring.finish(results)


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
    with Trackers(logger, folder, stored_config(config)) as trackers:
        trackers.log(values, round(next(place for place in places if place is not None)))
