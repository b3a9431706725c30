"""What eval-ppl and score-logprobs share: checks, the run's folder, resuming, and the passes."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.commands import provenance
from seqtool.commands.inputs import Inputs
from seqtool.config import Config, DataConfig
from seqtool.data.sources import check_source, data_sets, read_rows
from seqtool.errors import ConfigError, DataError
from seqtool.report.terminal import progress_console
from seqtool.runtime.files import read_json, write_json
from seqtool.runtime.folder import claimed, refuse_changes, starts_over
from seqtool.runtime.hub import check_model
from seqtool.runtime.journal import Journal, discard_journal
from seqtool.runtime.stop import StopFlag, Stopped, deferred_stops
from seqtool.runtime.world import World
from seqtool.types import Purpose, Scored, Timing

if TYPE_CHECKING:
    from seqtool.scoring.runner import Runner

# For each purpose: the result file, which is written last, then the other files of a run.
_FILES = {
    "score": ("run.json", "scores.jsonl"),
    "eval": ("results.json", "documents.jsonl", "report.html"),
}
FEATURES = "features"


def checked_sets(config: Config, world: World) -> dict[str, DataConfig]:
    """The data sets, once all is checked that can be without importing torch."""
    if not config.data.path and not config.data.sets:
        raise ConfigError("No data was given. Add +data=<file>, or try +data=sample.")
    if config.collator.name == "regions":
        raise ConfigError("collator=regions works only in collate-check. Use collator=auto.")
    if config.collator._target_ is not None:
        raise ConfigError("collator._target_ works only in collate-check, which audits it.")
    sets = data_sets(config.data)
    for data in sets.values():
        check_source(data)
    check_model(config.model)
    if config.reference.path:
        check_model(config.reference, "reference")
    world.check_degree(config.parallel.sp_degree)
    if config.parallel.sp_degree > 1 and config.collator.name not in ("auto", "packed"):
        raise ConfigError(
            f"collator={config.collator.name} pads, and only packed rows run sequence-parallel. "
            "Use collator=auto."
        )
    return sets


@contextmanager
def open_run(
    config: Config, world: World, folder: Path, purpose: Purpose, outputs: dict[str, Any]
) -> Iterator[ScoringRun]:
    """Every rank opens the run. `outputs` are the settings that change its files but no score.

    If `run.stored` is set, the run had finished. Otherwise rank 0 iterates `run.score(name)` to
    its end for each of `run.sets`, writes its files and calls `run.finish`. Other ranks `assist`.
    """
    sets = checked_sets(config, world)
    with claimed(folder, world), ExitStack() as stack:
        run = ScoringRun(config, world, folder, purpose, sets, outputs, stack)
        yield run
        # A signal after the last batch lets the files be written, but must still end a sweep.
        if signal_number := max(world.gather(run.stop.signal_number)):
            raise Stopped(signal_number)


class ScoringRun:
    def __init__(
        self,
        config: Config,
        world: World,
        folder: Path,
        purpose: Purpose,
        sets: dict[str, DataConfig],
        outputs: dict[str, Any],
        stack: ExitStack,
    ) -> None:
        self.config, self.world, self.folder, self.sets = config, world, folder, sets
        self.timings = {name: Timing() for name in sets}
        self._purpose, self._outputs, self._stack = purpose, json.loads(json.dumps(outputs)), stack
        self._result_path = folder / _FILES[purpose][0]
        self._journal_path = folder / f"progress-{purpose}.sqlite"
        self._journal: Journal | None = None
        self.stop = StopFlag()
        self._starts_over = starts_over(config.output.overwrite)
        self._inputs = Inputs(config, world, sets, purpose)
        self.vocabulary = self._inputs.vocabulary
        if world.is_main:
            provenance.print_opening(self._inputs.opening())
        self.stored: dict[str, Any] | None = world.on_main(self._look_in_folder)
        if self.stored is None:
            self._runner = self._load_runner()
            world.on_main(self._begin)
            self.stop = stack.enter_context(deferred_stops(impatient=world.size == 1))

    def score(self, name: str) -> Iterator[Scored]:
        """One data set's records in input order on rank 0, and nothing on the other ranks."""
        from seqtool.report.progress import ScoringProgress
        from seqtool.scoring.pipeline import Pipeline

        data = self.sets[name]
        pipeline = Pipeline(
            self._runner,
            self._inputs.encoders[name],
            skip_errors=data.on_error == "skip",
            images=self.vocabulary.processor is not None,
            collator=self.config.collator,
            world=self.world,
            stop=self.stop,
            journal=self._journal,
            name=name,
            timing=self.timings[name],
        )
        with ExitStack() as stack:
            if self.world.is_main:  # a Hub stream would be downloaded twice to measure it
                reread = None if str(data.path).startswith("hf:") else partial(read_rows, data)
                pipeline.watcher = stack.enter_context(ScoringProgress(name, reread))
            found = False
            for scored in pipeline.run(read_rows(data)):
                found = found or any(len(scores.logprobs) for scores in scored.scores)
                yield scored
        if not self.world.from_main(found):
            raise DataError(
                f"{data.path} has no token to score. `seqtool collate-check` shows why not."
            )

    def assist(self) -> None:
        """All that a rank other than 0 has to do."""
        for name in self.sets if self.stored is None else ():
            for _ in self.score(name):
                pass

    def finish(self, content: dict[str, Any]) -> dict[str, Any]:
        """On rank 0: write and return the result, whose file marks the run as finished."""
        result = {
            **content,
            "provenance": self.provenance(),
            "config": provenance.stored_config(self.config),
        }
        write_json(self._result_path, result)
        assert self._journal is not None
        self._journal.close()
        discard_journal(self._journal_path)
        return result

    def provenance(self) -> dict[str, Any]:
        engine = self._runner.engine
        return {
            **self._inputs.fingerprints,
            "precision": self._inputs.precision.name,
            "device": self._inputs.device.type,
            "ranks": self.world.size,
            "fast_paths": engine.fast_paths,
            "switched_off": engine.switched_off,
            "versions": provenance.library_versions(),
            "settings": self._settings | self._outputs,
        }

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """All that the scores depend on, by a name that a user knows."""
        score, sources = self.config.score, self._inputs.fingerprints
        settings = {
            "model": sources["model"]["revision"],
            "model.tokenizer": sources["model"]["tokenizer_fingerprint"],
            "precision": self._inputs.precision.name,
            "score.temperature": score.temperature,
        }
        if self._purpose == "score":
            for key in ("top_k", "entropy", "hidden_states", "layers"):
                settings[f"score.{key}"] = getattr(score, key)
        if sources["reference"]:
            settings["reference"] = sources["reference"]["revision"]
            settings["reference.precision"] = sources["reference"]["precision"]
        for name, data in sources["data"].items():
            where = f" of {name}" if len(self.sets) > 1 else ""
            own = {"data name": name, "data": data["fingerprint"], **data["settings"]}
            settings |= {key + where: value for key, value in own.items()}
        return dict(json.loads(json.dumps(settings)))

    def _look_in_folder(self) -> dict[str, Any] | None:
        """The finished run's result, if there is one. A different run in the folder is refused."""
        if self._starts_over:
            return None
        try:
            return self._earlier_run()
        except (ConfigError, DataError):
            if not self.config.output.overwrite:
                raise
        self._starts_over = True  # a restarted job that had not yet replaced the old run
        return None

    def _earlier_run(self) -> dict[str, Any] | None:
        if self._result_path.exists():
            stored = read_json(self._result_path)
            settings = stored.get("provenance", {}).get("settings", {})
            refuse_changes(self.folder, settings, self._settings | self._outputs)
            if all((self.folder / name).exists() for name in _FILES[self._purpose]):
                progress_console().print("This run had finished. Its stored result follows.")
                return stored
        if self._journal_path.exists() and (saved := self._open_journal().settings()):
            refuse_changes(self.folder, saved, self._settings)
        return None

    def _begin(self) -> None:
        """Only now that the model has loaded may an old run's files go."""
        if self._starts_over:
            if self._journal is not None:
                self._journal.close()
                self._journal = None
            for name in _FILES[self._purpose]:
                (self.folder / name).unlink(missing_ok=True)
            discard_journal(self._journal_path)
            if self._purpose == "score":
                for shard in (self.folder / FEATURES).glob("rows_*-*"):
                    shutil.rmtree(shard)
        self._open_journal().begin(self._settings)

    def _open_journal(self) -> Journal:
        if self._journal is None:
            self._journal = Journal(self._journal_path)
            self._stack.callback(self._journal.close)
        return self._journal

    def _load_runner(self) -> Runner:
        from seqtool.engine.engine import Engine
        from seqtool.engine.head import Request
        from seqtool.scoring.drafts import DraftFeatures, draft_layers
        from seqtool.scoring.runner import Runner

        config, world, score = self.config, self.world, self.config.score
        engine = Engine.load(
            config.model, self._inputs.precision, self._inputs.device, config, world
        )
        reference = None
        if config.reference.path:
            precision = self._inputs.reference_precision
            reference = Engine.load(config.reference, precision, self._inputs.device, config, world)
            engine.pair_with(reference)
        if world.is_main:
            provenance.print_switched_off(engine.switched_off, "the model")
            provenance.print_switched_off(
                reference.switched_off if reference else {}, "the reference"
            )
        if self._purpose == "eval":
            return Runner(engine, Request(score.temperature), reference)
        drafts = None
        if score.hidden_states:
            layers = draft_layers(score.layers, len(engine.backbone.anatomy.layers))
            writes = world.rank % engine.sp_degree == 0
            drafts = DraftFeatures(self.folder / FEATURES, layers, writes)
        request = Request(score.temperature, score.top_k, score.entropy)
        return Runner(engine, request, reference, drafts)
