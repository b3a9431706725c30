"""A resolved data set is its settings, with what was settled when a command opened it."""

from __future__ import annotations

from dataclasses import dataclass, field

from seqtool.config import DataConfig
from seqtool.config.fields import Binds, setting
from seqtool.data.readers.pipes import Pipe, Pipes, is_pipe, refusal


@dataclass
class ResolvedData(DataConfig):
    """`Sources` makes these, and `dataclasses.replace` keeps what they hold.

    The readers also take a plain `DataConfig`. It has no pipes, and follows `data.revision`.
    """

    commit: str | None = setting(None, binds=Binds.NOTHING)  # of a Hub data set
    pipes: Pipes | None = field(
        default=None, repr=False, compare=False, metadata={"binds": Binds.NOTHING}
    )


def source_commit(data: DataConfig) -> str | None:
    """Return the Hub commit to which `data` is pinned, or None if it is not pinned."""
    if isinstance(data, ResolvedData):
        return data.commit
    return None


def pipe_at(name: str, data: DataConfig) -> Pipe | None:
    """Return the pipe that `name`, a part of `data.path`, stands for. None if it is no pipe."""
    if isinstance(data, ResolvedData) and data.pipes is not None:
        return data.pipes.find(name)
    if is_pipe(name):
        raise refusal(name)
    return None
