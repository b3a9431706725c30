"""`seqtool eval-ppl`: loss and perplexity with their intervals, a report, and the trackers."""

from __future__ import annotations

from functools import partial
from typing import Any

from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.metrics.evaluation import Evaluation, speed
from seqtool.prepare import scoring
from seqtool.prepare.attempt import identify_early
from seqtool.prepare.inputs import resolve_inputs
from seqtool.prepare.job import Job
from seqtool.prepare.scoring import ScoringRun
from seqtool.prepare.scoring_folder import ScoringFolder
from seqtool.report.console.render import print_report
from seqtool.report.eval_ppl import eval_ppl_report
from seqtool.report.pages.render import write_page
from seqtool.report.trackers import trained_tokens
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import atomic_write
from seqtool.types import Timing


def run(config: Config, job: Job) -> int:
    world = job.world
    inputs = resolve_inputs(config, job)
    folder = ScoringFolder(job.folder, Command.EVAL_PPL, config)
    # The seed changes only the bootstraps' intervals.
    has_bootstrap = config.interval.sequences or config.interval.tokens
    files = {"seed": config.seed if has_bootstrap else None}

    with scoring.lock_folder(folder, inputs, world) as stored:
        attempt = identify_early(inputs, folder, stored, world, files=files)
        scoring_run = scoring.prepare_scoring(attempt, folder, job)
        record = scoring.reuse_finished_run(scoring_run)
        if record is None:
            record = _evaluate(scoring_run)

    if world.is_main:
        print_report(eval_ppl_report(record.content, _heading(scoring_run, record), folder.page))
        scoring.track(scoring_run, record)
    return 0


def _evaluate(run: ScoringRun) -> RunRecord:
    """Load the models, score the data, and store the result."""
    from seqtool.engine.head import Request
    from seqtool.scoring.evaluate import evaluate
    from seqtool.scoring.runner import Runner

    config = run.config
    engine, reference = scoring.load_models(run)
    runner = Runner(engine, Request(config.score.temperature), reference)
    with scoring.open_pipeline(run, runner) as pipeline:
        with run.world.held_by_main(partial(atomic_write, run.folder.lines), None) as lines:
            evaluation = evaluate(
                pipeline, run.loaders, config.interval, config.seed, lines, config.output.keep
            )
        description = scoring.describe_run(run, engine)
        return run.world.on_main(partial(_save, run, evaluation, pipeline.timings, description))


def _save(
    run: ScoringRun, evaluation: Evaluation, timings: dict[str, Timing], description: dict[str, Any]
) -> RunRecord:
    """On rank 0: write the page, and then results.json, which marks the run as finished."""
    folder = run.folder
    model = run.attempt.inputs.models.model
    results = evaluation.result()
    for name, result in results["datasets"].items():
        data = description["provenance"]["data"][name]
        result |= speed(timings[name])
        result["model"] = model.settings.path
        result["checkpoint_path"] = model.named_adapter or model.settings.path
        result["val_data"] = data["path"]
        result["train_tokens"] = trained_tokens(run.config.logger, model.training)
        result["protocol_fingerprint"] = data["protocol"]["fingerprint"]
    content = results | description

    heading = _heading(run, RunRecord.from_content(folder.record, content))
    tokenizer = run.setup.vocabulary.tokenizer
    report = eval_ppl_report(results, heading, folder.page, evaluation.extremes, tokenizer)
    write_page(folder.page, report)
    return RunRecord.write(folder.record, content)


def _heading(run: ScoringRun, record: RunRecord) -> dict[str, str]:
    """Return what the report says under its title."""
    config = run.config
    model = run.setup.models.model
    reference = run.setup.models.reference
    protocol = next(iter(record.data.values())).protocol
    heading: dict[str, Any] = {
        "model": f"{config.model.path}, at random" if model.is_random else config.model.path,
        "data": ", ".join(record.data),
        "adapter": model.named_adapter,
        "quantised to": model.quantize,
        "tokenizer": config.model.tokenizer,
    }
    if reference is not None:
        heading["reference"] = config.reference.path
        heading["reference's adapter"] = reference.named_adapter
        heading["reference quantised to"] = reference.quantize
        heading["reference's precision"] = record.settings["reference.precision"]
    stored = run.setup.models.stored
    if stored is not None:
        heading["reference"] = f"{config.reference.path}, stored from {stored.model.name}"
        heading["reference's precision"] = stored.precision
    heading["precision"] = record.provenance["precision"]
    if config.score.temperature != 1:
        heading["temperature"] = config.score.temperature
    heading["protocol"] = f"{protocol['name']} ({protocol['fingerprint']})"
    heading["window"] = protocol["window"]
    heading["stride"] = protocol["stride"]
    heading["seqtool"] = record.provenance["versions"]["seqtool"]
    return {label: str(value) for label, value in heading.items() if value is not None}
