"""One job: a run, or one point of a sweep. A launcher may pickle it and call it elsewhere."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from seqtool.cli.compose import typed_config
from seqtool.cli.failures import reported
from seqtool.runtime.world import join_world, launched_size


@dataclass(frozen=True)
class Job:
    command: str

    def __call__(self, composed: DictConfig) -> int:
        code = reported(lambda: self._run(composed))
        # Hydra goes on to the next job. After a stop it must not, and a rank cannot go on alone.
        if code > 128 or (code and launched_size() > 1):
            raise SystemExit(code)
        return code

    def _run(self, composed: DictConfig) -> int:
        config = typed_config(composed)
        world = join_world(config.parallel.timeout)
        hydra = HydraConfig.get()
        folder = Path(hydra.runtime.output_dir)
        if config.output.dir is not None:
            own = str(hydra.sweep.subdir) if hydra.mode == RunMode.MULTIRUN else ""
            folder = Path(hydra.runtime.cwd, Path(config.output.dir).expanduser(), own)
        if folder.is_relative_to(Path.cwd()):
            folder = folder.relative_to(Path.cwd())  # shorter in messages
        command = import_module(f"seqtool.commands.{self.command.replace('-', '_')}")
        code: int = command.run(config, world, world.from_main(folder))
        world.barrier()  # so that a late failure on one rank fails them all
        return code
