"""`seqtool score-logprobs`: the log-prob of every scored token, a line for each record."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.data.loader import Loader
from seqtool.errors import ConfigError
from seqtool.messages import warn
from seqtool.prepare import scoring
from seqtool.prepare.attempt import Attempt, identify_early, identify_fully
from seqtool.prepare.inputs import resolve_inputs, warn_of_absent_columns
from seqtool.prepare.job import Job
from seqtool.prepare.pipelines import resumable_pipeline
from seqtool.prepare.scoring_folder import ScoringFolder
from seqtool.prepare.setup import Setup, set_up
from seqtool.report.console import print_opening
from seqtool.report.console.render import print_report
from seqtool.report.pages.render import write_page
from seqtool.report.score_logprobs import score_report
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import atomic_write
from seqtool.scoring.outputs import ScoreOutputs
from seqtool.scoring.tables import open_table
from seqtool.scoring.words import WordSplitter

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline
    from seqtool.scoring.runner import Runner

_SPREADSHEET_ROWS = 2**20 - 1  # This many fit below the header, in Excel and LibreOffice.
_WORD_RULES = 2  # Raise it when words are split otherwise, so that stored runs are computed again.


def run(config: Config, job: Job) -> int:
    world = job.world
    computation = {}
    if config.output.unit == "word":
        if config.score.hidden_states:
            raise ConfigError("output.unit=word cannot go with score.hidden_states. Make two runs.")
        # Words need more of the model, so progress that was saved without them is of no use.
        computation["output.unit=word"] = _WORD_RULES
    inputs = resolve_inputs(config, job)
    if world.is_main and (config.logger.wandb or config.logger.tensorboard):
        warn("logger: score-logprobs sends nothing to trackers. Its summary is in run.json.")
    folder = ScoringFolder(job.folder, Command.SCORE_LOGPROBS, config)

    with scoring.lock_folder(folder, inputs, world) as stored:
        attempt = identify_early(inputs, folder, stored, world, computation=computation)
        setup = set_up(inputs, job, "score")
        loaders = [setup.record_loader(data_set, "score") for data_set in inputs.data_sets]
        opening = setup.opening(data=loaders)
        if world.is_main:
            print_opening(opening)
        attempt = identify_fully(attempt, setup, loaders)
        warn_of_absent_columns(attempt.inputs, world)

        attempt = scoring.supersede_if_outdated(attempt, setup, loaders)
        record = scoring.reuse_finished_run(attempt, folder, world)
        if record is None:
            record = _score(attempt, folder, setup, loaders)

    if world.is_main:
        page = folder.page if folder.page.exists() else None
        print_report(score_report(record.content, opening, page, folder.results))
    return 0


def _score(
    attempt: Attempt, folder: ScoringFolder, setup: Setup, loaders: list[Loader]
) -> RunRecord:
    """Load the models, score the data, and store the result."""
    splitter = None
    if setup.config.output.unit == "word":
        splitter = WordSplitter(setup.vocabularies.model)
    runner = _load_runner(folder, setup, splitter, has_several_sets=len(loaders) > 1)
    scoring.take_over_folder(attempt, folder, setup.world)
    with resumable_pipeline(runner, attempt, setup) as pipeline:
        outputs = _write_scores(pipeline, folder, setup, loaders, splitter)
        description = scoring.describe_run(attempt, folder, setup, runner.engine)
        return setup.world.on_main(partial(_save, outputs, description, folder, setup, loaders))


def _load_runner(
    folder: ScoringFolder, setup: Setup, splitter: WordSplitter | None, has_several_sets: bool
) -> Runner:
    """Load the models, with a request for all that the `score` settings ask of them."""
    import torch

    from seqtool.drafts.writer import DraftFeatures, draft_layers
    from seqtool.engine.head import Request
    from seqtool.scoring.runner import Runner

    score = setup.config.score
    engine, reference = scoring.load_models(setup)
    token_sets = None  # [2, V]: the tokens whose probability word surprisal needs
    if splitter is not None:
        token_sets = torch.from_numpy(splitter.token_sets).to(setup.placement.device)
    drafts = None
    if folder.features is not None:
        layers = draft_layers(score.layers, len(engine.backbone.model_info.layers))
        # Sequence-parallel peers have the same features, so only the first of them writes.
        writes = setup.world.rank % engine.sp_degree == 0
        drafts = DraftFeatures(folder.features, layers, writes, has_several_sets)
    request = Request(score.temperature, score.top_k, score.entropy, token_sets)
    return Runner(engine, request, reference, drafts)


def _write_scores(
    pipeline: Pipeline,
    folder: ScoringFolder,
    setup: Setup,
    loaders: list[Loader],
    splitter: WordSplitter | None,
) -> ScoreOutputs:
    """Every rank scores. Rank 0 writes the lines and any table, and gets the summaries."""
    config = setup.config
    world = setup.world
    with ExitStack() as files:
        table = None
        if folder.table is not None:
            opener = partial(open_table, folder.table, config.output)
            table = files.enter_context(world.held_by_main(opener, None))
        lines = files.enter_context(world.held_by_main(partial(atomic_write, folder.lines), None))
        outputs = ScoreOutputs(config, setup.vocabulary, loaders, lines, table, splitter)
        for loader in loaders:
            if splitter is not None:  # The tokens that a sweep shares lack the words' ends.
                loader = replace(loader, encoder=splitter.with_ends(loader.encoder), stored=None)
            pipeline.write(loader, partial(outputs.write, loader.name))
    is_csv = folder.table is not None and folder.table.suffix == ".csv"
    if table is not None and is_csv and table.rows > _SPREADSHEET_ROWS:
        limit = f"A spreadsheet opens only the first {_SPREADSHEET_ROWS:,}."
        warn(f"{folder.table} has {table.rows:,} rows. {limit}")
    return outputs


def _save(
    outputs: ScoreOutputs,
    description: dict[str, Any],
    folder: ScoringFolder,
    setup: Setup,
    loaders: list[Loader],
) -> RunRecord:
    """On rank 0: write the page, and then run.json, which marks the run as finished."""
    result = outputs.result()
    passages = outputs.passages.all_if_few()
    if passages:  # They are stored so that a finished run shows them again.
        result["passages"] = [asdict(passage) for passage in passages]
    if folder.features is not None:
        result["feature_files"] = len(folder.list_feature_files())

    heading = setup.opening(data=loaders)
    if setup.config.score.temperature != 1:
        heading["temperature"] = str(setup.config.score.temperature)
    heading["seqtool"] = description["provenance"]["versions"]["seqtool"]
    report = score_report(result, heading, folder.page, folder.results, outputs.passages)
    write_page(folder.page, report)
    return RunRecord.write(folder.record, result | description)
