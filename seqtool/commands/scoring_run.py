"""What eval-ppl and score-logprobs share: from the run's folder to the passes and the result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.commands.checks import Sets, check_inputs_survive
from seqtool.commands.inputs import Inputs, by_set
from seqtool.config import Config
from seqtool.errors import DataError
from seqtool.report.console import print_finished, print_opening, print_switched_off
from seqtool.runtime.lock import lock_run_dir
from seqtool.runtime.scoring_folder import ScoringFolder
from seqtool.runtime.stop import StopFlag, deferred_stops
from seqtool.runtime.world import World
from seqtool.types import Purpose, ScoredRecord, Timing

if TYPE_CHECKING:
    from seqtool.scoring.runner import Runner


def scoring_result(
    config: Config,
    world: World,
    folder: Path,
    purpose: Purpose,
    sets: Sets,
    file_settings: dict[str, Any],
    write: Callable[[ScoringRun], dict[str, Any]],
) -> dict[str, Any] | None:
    """Every rank calls this. Rank 0 gets the result, whether it is new or stored.

    `file_settings` change the run's files, but no score. On rank 0, `write` iterates
    `run.score(name)` to its end for each data set, writes its files and returns its figures.
    """
    files = ScoringFolder(folder, purpose, config.output.overwrite)
    check_inputs_survive(config, sets.values(), files.outputs)
    with lock_run_dir(folder, world), closing(files):
        inputs = Inputs(config, world, sets, purpose)
        if world.is_main:
            print_opening(inputs.opening())
        result = world.on_main(lambda: files.stored(_score_settings(inputs), file_settings))
        if result is None:
            runner = _load_runner(inputs, files)
            world.on_main(lambda: files.begin(_score_settings(inputs)))
            with deferred_stops(impatient=world.size == 1) as stop:
                result = ScoringRun(inputs, files, file_settings, runner, stop).complete(write)
                # A signal after the last batch lets the files be written, but must end a sweep.
                stop.raise_if_stopped(world)
        elif world.is_main:
            print_finished()
    return result if world.is_main else None


class ScoringRun:
    def __init__(
        self,
        inputs: Inputs,
        files: ScoringFolder,
        file_settings: dict[str, Any],
        runner: Runner,
        stop: StopFlag,
    ) -> None:
        from seqtool.commands.passes import Passes

        self.inputs, self.files, self._file_settings = inputs, files, file_settings
        self.timings = {name: Timing() for name in inputs.sets}
        self._passes = Passes(inputs, runner, stop, files.journal)
        self._writing = ExitStack()  # from the last pass until the files are written

    def complete(self, write: Callable[[ScoringRun], dict[str, Any]]) -> dict[str, Any] | None:
        if not self.inputs.world.is_main:
            for name in self.inputs.sets:
                for _ in self.score(name):
                    pass
            return None
        with self._writing:
            result = write(self)
            result |= {"provenance": self.provenance(), "config": asdict(self.inputs.config)}
            self.files.finish(result)
        return result

    def score(self, name: str) -> Iterator[ScoredRecord]:
        """One data set's records in input order on rank 0, and nothing on the other ranks."""
        data, encoder, found = self.inputs.sets[name], self.inputs.encoders[name], False
        for scored in self._passes.over(data, encoder, name, timing=self.timings[name]):
            found = found or any(len(scores.logprobs) for scores in scored.scores)
            yield scored
        self._passes.runner.engine.pool_paths()
        if not self.inputs.world.from_main(found):
            raise DataError(
                f"{data.path} has no token to score. `seqtool collate-check` shows why not."
            )
        if self.inputs.world.is_main and name == list(self.inputs.sets)[-1]:
            self._writing.enter_context(self.inputs.world.busy())

    def provenance(self) -> dict[str, Any]:
        settings = _score_settings(self.inputs) | self._file_settings
        return self.inputs.provenance(self._passes.runner.engine, settings)


def _score_settings(inputs: Inputs) -> dict[str, Any]:
    """All that the scores depend on, by a name that a user knows."""
    keys = ["temperature"]
    if inputs.purpose == "score":
        keys += ["top_k", "entropy", "hidden_states", "layers"]
    return {
        **inputs.settings(),
        **{f"score.{key}": getattr(inputs.config.score, key) for key in keys},
        **by_set({name: {"data name": name} for name in inputs.sets}),
    }


def _load_runner(inputs: Inputs, files: ScoringFolder) -> Runner:
    from seqtool.drafts.writer import DraftFeatures, draft_layers
    from seqtool.engine.engine import Engine
    from seqtool.engine.head import Request
    from seqtool.scoring.runner import Runner

    config, world, score = inputs.config, inputs.world, inputs.config.score
    engine = Engine.load(config.model, inputs.precision, inputs.device, config, world)
    reference = None
    if config.reference.path:
        precision = inputs.reference_precision
        reference = Engine.load(config.reference, precision, inputs.device, config, world)
        engine.pair_with(reference)
    if world.is_main:
        print_switched_off(engine.switched_off, "the model")
        print_switched_off(reference.switched_off if reference else {}, "the reference")
    if inputs.purpose == "eval":
        return Runner(engine, Request(score.temperature), reference)
    drafts = None
    if score.hidden_states:
        layers = draft_layers(score.layers, len(engine.backbone.model_info.layers))
        writes = world.rank % engine.sp_degree == 0
        drafts = DraftFeatures(files.features, layers, writes)
    request = Request(score.temperature, score.top_k, score.entropy)
    return Runner(engine, request, reference, drafts)
