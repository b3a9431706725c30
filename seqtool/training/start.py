"""Load a run's models, take its folder over, and make its trainer. Every rank does so."""

from __future__ import annotations

import gc
from dataclasses import dataclass
from functools import partial

import torch

from seqtool.engine.compiling import TRAINING_FACTOR
from seqtool.engine.engine import Engine
from seqtool.engine.precision import Precision
from seqtool.models.starting_models import keep_starting_models
from seqtool.prepare.attempt import discard_outdated_journal
from seqtool.prepare.setup import warn_of_slow_paths
from seqtool.training.balancing import Balancer, check_balancing_loss
from seqtool.training.model import check_learning, load_trainable
from seqtool.training.optimizer import Optimizer
from seqtool.training.record import RecordWriter
from seqtool.training.reference import ReferencePass
from seqtool.training.rerun import stored_decay
from seqtool.training.run import TrainingRun
from seqtool.training.saved_model import SavedModel
from seqtool.training.trainer import Trainer

_SAMPLED_EXAMPLES = 1000


@dataclass(frozen=True)
class _TrainableModel:
    """The model that a run trains, as its placement loads it."""

    run: TrainingRun

    def load(self, precision: Precision, device: torch.device) -> Engine:
        run = self.run
        return load_trainable(run.setup.models.model, run.config, precision, device, run.world)


def load_trainer(run: TrainingRun, record: RecordWriter) -> tuple[Engine, Trainer]:
    """Load the model with its starting weights, once the data has its reference's log-probs.

    A reference that only supplies log-probs is scored and freed first, so that the two models are
    never in memory together. Where none is named, the model as it starts is the reference. A stored
    reference needs only its head.
    """
    setup = run.setup
    # The steps before a resume count too, so that it compiles the same paths.
    epochs = run.schedule.epochs(run.schedule.steps)
    reference_pass = ReferencePass(run, record)
    reference_pass.load_stored()
    loads_reference_first = reference_pass.is_needed and setup.models.reference is not None
    if loads_reference_first:
        reference = setup.load_reference()
        _settle_work(reference, run, min(epochs, 1))
        warn_of_slow_paths(None, reference, run.world)
        run.world.on_main(partial(_take_over_folder, run))
        _write_first_record(reference, run, record)
        reference_pass.score(reference)
        del reference
        gc.collect()  # A model's modules form reference cycles, so `del` alone frees nothing.

    engine = setup.placement.load("model", _TrainableModel(run))
    _settle_work(engine, run, epochs * TRAINING_FACTOR)
    unused = check_learning(engine, run.data.holds_images)
    if run.router_loss:
        check_balancing_loss(engine, run.world)
    teacher = None
    if run.objective.reference == "live":
        teacher = setup.load_reference_beside(engine)
    if isinstance(teacher, Engine):
        _settle_work(teacher, run, epochs)
    warn_of_slow_paths(engine, teacher, run.world)
    if loads_reference_first:
        # The model's files may have changed while the reference was scored, which this refuses.
        run.world.on_main(partial(_keep_starting_models, run, resumes=True))
    else:
        run.world.on_main(partial(_take_over_folder, run))
    _write_first_record(engine, run, record)
    reference_pass.score(engine)

    optimizer = Optimizer(engine, run.config.train, run.world, unused)
    is_reference = _starts_as_its_reference(run)
    balancer = Balancer(engine, run.router_loss, run.world)
    trainer = Trainer(
        engine,
        optimizer,
        balancer,
        run.data,
        run.schedule,
        run.config,
        run.world,
        teacher,
        is_reference,
    )
    return engine, trainer


def _settle_work(engine: Engine, run: TrainingRun, epochs: float) -> None:
    """Have `engine` compile what so many passes over the data repay, and nothing later."""
    if not engine.backbone.workload.is_open:
        return
    lengths = run.data.example_lengths()
    # The index is on disk and may be huge, so only a sample of it is read.
    sample = lengths[:: max(1, len(lengths) // _SAMPLED_EXAMPLES)]
    engine.settle_work(epochs * len(lengths) * float(sample.mean()))


def prepare_saving(run: TrainingRun, engine: Engine) -> SavedModel:
    """Return what writes the trained model, and makes each checkpoint a model too."""
    return SavedModel(
        engine,
        run.setup.models.model,
        run.setup.vocabulary,
        run.data,
        run.config,
        run.folder.path,
        run.world,
        run.inputs.hub,
    )


def _take_over_folder(run: TrainingRun) -> None:
    """On rank 0: make way for this run. An old run's files may go only once a model has loaded."""
    attempt = run.attempt
    if attempt.resumes:
        discard_outdated_journal(attempt)
        _leave_earlier_decay(run)
    else:
        if attempt.supersedes:
            run.folder.supersede_run()
        run.folder.clear()
    _keep_starting_models(run, attempt.resumes)


def _leave_earlier_decay(run: TrainingRun) -> None:
    """On rank 0: if a `wsd` run is made longer, leave it only the checkpoints before its decay."""
    record = run.attempt.record
    if record is None or run.earlier_schedule is None:
        return
    decay = stored_decay(record, run.config.train, run.earlier_schedule)
    if decay is not None:
        run.folder.leave_decay(decay, record.is_finished)


def _keep_starting_models(run: TrainingRun, resumes: bool) -> None:
    """On rank 0: secure those of the models that another run may delete."""
    keep_starting_models(run.config, run.setup.models, run.folder.path, resumes)


def _write_first_record(engine: Engine, run: TrainingRun, record: RecordWriter) -> None:
    """Write train.json for a model that has just loaded, with earlier attempts' fast paths."""
    if run.attempt.record is not None:
        engine.backbone.ran.update(run.attempt.record.provenance["fast_paths"])
    record.write(engine)


def _starts_as_its_reference(run: TrainingRun) -> bool:
    """Say whether the reference is known to have the weights that the model starts with."""
    if not run.objective.reference:
        return False
    models = run.setup.models
    # A fingerprint is of the files, so it does not tell how they are quantised on loading.
    start = (models.model.fingerprint, models.model.quantize)
    if run.reference_scores is not None:
        record = run.reference_scores.record
        return record is not None and (record.model.revision, record.model.quantize) == start
    if models.stored is not None:
        return (models.stored.model.revision, models.stored.model.quantize) == start
    if models.reference is None:
        return True
    return (models.reference.fingerprint, models.reference.quantize) == start
