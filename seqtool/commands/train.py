"""`seqtool train`: check the data, score the reference, take the steps, and write the model."""

from __future__ import annotations

from pathlib import Path

from seqtool.commands import checks
from seqtool.commands.train_setup import Setup
from seqtool.config import Config
from seqtool.report.console import print_finished, print_opening
from seqtool.report.console.train_table import print_result
from seqtool.runtime.lock import lock_run_dir
from seqtool.runtime.world import World
from seqtool.training.checkpoints import Checkpoints
from seqtool.training.folder import TrainFolder


def run(config: Config, world: World, folder: Path) -> int:
    checkpoints = Checkpoints(folder / "checkpoints", config.train.keep_checkpoints, world)
    files = TrainFolder(folder, checkpoints, config.output.overwrite)
    sets = checks.checked_sets(config, world, world.on_main(files.data_commits))
    checks.check_training(config)
    valid_sets = checks.validation_sets(config, world)
    checks.check_inputs_survive(config, [*sets.values(), *valid_sets.values()], files.outputs())
    with lock_run_dir(folder, world):
        setup = Setup(config, world, sets, valid_sets)
        if world.is_main:
            print_opening(setup.opening())
        stored = world.on_main(lambda: files.stored(setup.settings()))
        if stored and "result" in stored and world.on_main(files.model.exists):
            result = stored["result"]
            if world.is_main:
                print_finished()
        else:
            from seqtool.commands.train_run import TrainingRun

            result = TrainingRun(setup, files, stored).run()
    if world.is_main:
        print_result(result, setup.objective.figures, files.model, files.report)
    return 0
