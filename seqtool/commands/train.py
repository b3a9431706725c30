"""`seqtool train`: check the data, score DPO's reference, take the steps, and write the model."""

from __future__ import annotations

from pathlib import Path

from seqtool.commands import provenance
from seqtool.commands.train_folder import TrainFolder
from seqtool.commands.train_setup import Setup, checked
from seqtool.config import Config
from seqtool.report.terminal import progress_console
from seqtool.report.train_results import print_result
from seqtool.runtime.folder import claimed
from seqtool.runtime.world import World
from seqtool.training.checkpoints import Checkpoints


def run(config: Config, world: World, folder: Path) -> int:
    sets, valid_sets = checked(config, world, folder)
    checkpoints = Checkpoints(folder / "checkpoints", config.train.keep_checkpoints, world)
    files = TrainFolder(folder, checkpoints, config.output.overwrite)
    with claimed(folder, world):
        setup = Setup(config, world, sets, valid_sets)
        if world.is_main:
            provenance.print_opening(setup.opening())
        settings = setup.settings()
        stored = world.on_main(lambda: files.stored(settings))
        if stored and "result" in stored and world.on_main(files.model.exists):
            result = stored["result"]
            if world.is_main:
                progress_console().print("This run had finished. Its stored result follows.")
        else:
            from seqtool.commands.train_run import TrainingRun

            result = TrainingRun(setup, files, stored).run()
    if world.is_main:
        print_result(result, files.model, files.report)
    return 0
