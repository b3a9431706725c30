"""Hydra's record of a command: `.hydra/` in a job's folder, and a sweep's `multirun.yaml`.

Hydra writes them before a run can be refused, over those of the run that is there. So its own
`.hydra/` is switched off, and the job writes the same files once it has a right to the folder.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from seqtool.cli.folders import is_unused
from seqtool.cli.overrides import as_typed
from seqtool.runtime.stop import Stopped
from seqtool.runtime.world import World, launched_rank


@contextmanager
def recorded(
    folder: Path, subfolder: str | None, composed: DictConfig, world: World
) -> Iterator[None]:
    """Record the job at once where no run is. Else wait until it has finished, or saved."""
    if subfolder is None:
        yield
        return
    record = folder / subfolder

    def begin() -> None:
        if not record.exists() or is_unused(folder):
            _write(record, composed)

    def end() -> None:
        if world.is_main:
            with suppress(OSError):  # the result, or the stop, is what the user must hear of
                _write(record, composed)

    world.on_main(begin)
    try:
        yield
    except Stopped:
        end()
        raise
    end()


def _write(record: Path, composed: DictConfig) -> None:
    record.mkdir(parents=True, exist_ok=True)
    OmegaConf.save(composed, record / "config.yaml")
    OmegaConf.save(HydraConfig.instance().cfg, record / "hydra.yaml")
    (record / "overrides.yaml").write_text(yaml.safe_dump(typed_overrides()), encoding="utf-8")


def typed_overrides() -> list[str]:
    """The running job's, as a user would type them."""
    overrides = OmegaConf.to_container(HydraConfig.get().overrides.task)
    return [as_typed(str(override)) for override in overrides or ()]


def keeping_sweep_record(folder: str | None, sweep: Callable[[], list[int]]) -> list[int]:
    """The exit codes of `sweep`. If no job succeeds, an earlier sweep's record is put back."""
    if folder is None or launched_rank():
        return sweep()
    record = Path(folder, "multirun.yaml").expanduser()
    earlier = record.read_bytes() if record.exists() else None
    codes = sweep()
    if earlier is not None and all(codes):
        record.write_bytes(earlier)
    return codes
