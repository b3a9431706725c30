"""`seqtool score-logprobs`: the log-prob of every scored token, a line for each record."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.errors import ConfigError
from seqtool.messages import warn
from seqtool.metrics.sampler_cause import Diagnosis
from seqtool.prepare import scoring
from seqtool.prepare.attempt import Attempt, identify_early
from seqtool.prepare.inputs import resolve_inputs
from seqtool.prepare.job import Job
from seqtool.prepare.scoring import ScoringRun
from seqtool.prepare.scoring_folder import ScoringFolder
from seqtool.prepare.stored_tables import refuse_unstored_table, write_from_stored_scores
from seqtool.report.console.render import print_report
from seqtool.report.pages.render import write_page
from seqtool.report.score_logprobs import score_report
from seqtool.runs.identity import WORD_RULE
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import atomic_write
from seqtool.scoring.outputs import ScoreOutputs
from seqtool.scoring.tables import open_table
from seqtool.scoring.word_rows import joins_words, with_word_table
from seqtool.scoring.words import WordSplitter

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline
    from seqtool.scoring.runner import Runner

_SPREADSHEET_ROWS = 2**20 - 1  # This many fit below the header, in Excel and LibreOffice.
_WORD_RULES = 2  # Raise it when words are split otherwise, so that stored runs are computed again.


def run(config: Config, job: Job) -> int:
    world = job.world
    config = with_word_table(config)
    computation = {}
    if config.output.unit == "word":
        if config.score.hidden_states:
            raise ConfigError("output.unit=word cannot go with score.hidden_states. Make two runs.")
        # Words need more of the model, so progress that was saved without them is of no use.
        computation[WORD_RULE] = _WORD_RULES
    inputs = resolve_inputs(config, job)
    if world.is_main and (config.logger.wandb or config.logger.tensorboard):
        warn("logger: score-logprobs sends nothing to trackers. Its summary is in run.json.")
    folder = ScoringFolder(job.folder, Command.SCORE_LOGPROBS, config)

    with scoring.lock_folder(folder, inputs, world) as stored:
        attempt = identify_early(inputs, folder, stored, world, computation=computation)
        attempt = _with_stored_words(attempt)
        refuse_unstored_table(attempt, world)
        scoring_run = write_from_stored_scores(scoring.prepare_scoring(attempt, folder, job))
        record = scoring.reuse_finished_run(scoring_run)
        if record is None:
            record = _score(scoring_run)

    if world.is_main:
        page = folder.page if folder.page.exists() else None
        print_report(score_report(record.content, scoring_run.opening(), page, folder.results))
    return 0


def _with_stored_words(attempt: Attempt) -> Attempt:
    """Let a finished run keep its words' scores if it is scored again, whatever its next table."""
    if attempt.may_replace:  # The stored run may yet prove to be of another model or other data.
        return attempt
    if attempt.record is None or attempt.record.settings.get(WORD_RULE) != _WORD_RULES:
        return attempt
    computation = attempt.identity.computation | {WORD_RULE: _WORD_RULES}
    return replace(attempt, identity=replace(attempt.identity, computation=computation))


def _score(run: ScoringRun) -> RunRecord:
    """Load the models, score the data, and store the result."""
    from seqtool.scoring.diagnosis import diagnose_samplers

    splitter = None
    if WORD_RULE in run.attempt.identity.computation:
        splitter = WordSplitter(run.setup.vocabularies.model)
    runner = _load_runner(run, splitter)
    with scoring.open_pipeline(run, runner) as pipeline:
        outputs = _write_scores(run, pipeline, splitter)
        description = scoring.describe_run(run, runner.engine)
        gaps = outputs.sampler_gaps()
        diagnoses = diagnose_samplers(gaps, pipeline, run.config.score.temperature)
        return run.world.on_main(partial(_save, run, outputs, diagnoses, description))


def _load_runner(run: ScoringRun, splitter: WordSplitter | None) -> Runner:
    """Load the models, with a request for all that the `score` settings ask of them."""
    import torch

    from seqtool.drafts.writer import DraftFeatures, draft_layers
    from seqtool.engine.head import Request
    from seqtool.scoring.runner import Runner

    score = run.config.score
    engine, reference = scoring.load_models(run)
    token_sets = None  # [2, V]: the tokens whose probability word surprisal needs
    if splitter is not None:
        token_sets = torch.from_numpy(splitter.token_sets).to(run.setup.placement.device)
    drafts = None
    if run.folder.features is not None:
        layers = draft_layers(score.layers, len(engine.backbone.model_info.layers))
        # Sequence-parallel peers have the same features, so only the first of them writes.
        writes = run.world.rank % engine.sp_degree == 0
        has_several_sets = len(run.loaders) > 1
        drafts = DraftFeatures(run.folder.features, layers, writes, has_several_sets)
    request = Request(score.temperature, score.top_k, score.entropy, token_sets)
    return Runner(engine, request, reference, drafts)


def _write_scores(
    run: ScoringRun, pipeline: Pipeline, splitter: WordSplitter | None
) -> ScoreOutputs:
    """Every rank scores. Rank 0 writes the lines and any table, and gets the summaries."""
    config = run.config
    world = run.world
    folder = run.folder
    with ExitStack() as files:
        table = None
        if folder.table is not None:
            opener = partial(open_table, folder.table, config.output, joins_words(config))
            table = files.enter_context(world.held_by_main(opener, None))
        lines = files.enter_context(world.held_by_main(partial(atomic_write, folder.lines), None))
        outputs = ScoreOutputs(config, run.setup.vocabulary, run.loaders, lines, table, splitter)
        for loader in run.loaders:
            if splitter is not None:  # The tokens that a sweep shares lack the words' ends.
                loader = replace(loader, encoder=splitter.with_ends(loader.encoder), stored=None)
            pipeline.write(loader, partial(outputs.write, loader.name))
    is_csv = folder.table is not None and folder.table.suffix == ".csv"
    if table is not None and is_csv and table.rows > _SPREADSHEET_ROWS:
        limit = f"A spreadsheet opens only the first {_SPREADSHEET_ROWS:,}."
        warn(f"{folder.table} has {table.rows:,} rows. {limit}")
    return outputs


def _save(
    run: ScoringRun,
    outputs: ScoreOutputs,
    diagnoses: dict[str, Diagnosis],
    description: dict[str, Any],
) -> RunRecord:
    """On rank 0: write the page, and then run.json, which marks the run as finished."""
    folder = run.folder
    result = outputs.result(diagnoses)
    passages = outputs.passages.all_if_few()
    if passages:  # They are stored so that a finished run shows them again.
        result["passages"] = [asdict(passage) for passage in passages]
    if folder.features is not None:
        result["feature_files"] = len(folder.list_feature_files())

    heading = run.opening()
    if run.config.score.temperature != 1:
        heading["temperature"] = str(run.config.score.temperature)
    heading["seqtool"] = description["provenance"]["versions"]["seqtool"]
    report = score_report(result, heading, folder.page, folder.results, outputs.passages)
    write_page(folder.page, report)
    return RunRecord.write(folder.record, result | description)
