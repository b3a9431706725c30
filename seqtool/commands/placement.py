"""Where a command's models run, and in which precision."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.errors import ConfigError
from seqtool.runtime.world import World
from seqtool.training.objective_config import load_objective

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine


class Placement:
    """Chooses the device and the precisions, and loads the models there. Every rank makes one."""

    def __init__(self, config: Config, world: World, command: Command) -> None:
        from seqtool.engine.devices import choose_device
        from seqtool.engine.precision import choose_precision

        self._config, self._world = config, world
        self.device = choose_device(config.device, world.size)
        self.precision = choose_precision(config.precision.name, self.device)
        check_ranks_alike(f"{self.precision.name} on {self.device.type}", world)
        # By default the reference rounds as the model does, or rounding alone would part the two.
        asked = config.reference.precision
        if command == Command.TRAIN:
            from seqtool.training.model import training_precision

            self.precision = training_precision(config, self.device)
            if load_objective(config.objective).reference == "live":
                asked = (
                    asked or self.precision.name
                )  # it stays in memory, and needs no fp32 weights
        self.reference_precision = choose_precision(asked, self.device) if asked else self.precision

    def provenance(self) -> dict[str, Any]:
        return {
            "precision": self.precision.name,
            "device": self.device.type,
            "ranks": self._world.size,
        }

    def load_engine(self, reference: bool = False) -> Engine:
        """The model, or the reference, for scoring."""
        from seqtool.engine.engine import Engine

        config = self._config
        source, precision = config.model, self.precision
        if reference:
            source, precision = config.reference, self.reference_precision
        return Engine.load(source, precision, self.device, config, self._world)

    def load_trainable(self) -> Engine:
        from seqtool.training.model import load_trainable

        return load_trainable(self._config, self.precision, self.device, self._world)


def check_ranks_alike(placement: str, world: World) -> None:
    """`auto` can come out differently on a node with an older card, or a broken one."""
    placements = world.gather(placement)
    for rank, other in enumerate(placements):
        if other != placements[0]:
            raise ConfigError(
                f"Rank 0 would run in {placements[0]}, but rank {rank} in {other}. "
                "Set device and precision, so that all ranks run alike or say why they cannot."
            )
