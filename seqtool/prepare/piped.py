"""What a command does about piped data before it reads it, and what it says of it."""

from __future__ import annotations

import threading

from seqtool.config import DataConfig
from seqtool.data.readers import check_source
from seqtool.data.readers.formats import format_of, is_guessed
from seqtool.data.readers.paths import data_files, needs_datasets
from seqtool.data.readers.pipes import Pipe
from seqtool.data.readers.reading import is_echoed
from seqtool.data.readers.streams import CHUNK
from seqtool.messages import say
from seqtool.runtime.world import World

_QUIET_SECONDS = 3
_READ_AS = {"json": "JSON", "csv": "CSV", "tsv": "TSV", "text": "plain text"}


def open_source(data: DataConfig, world: World) -> None:
    """Every rank calls this for each data set: it takes in any pipe, and checks the source."""
    files = [] if needs_datasets(data) else data_files(data)
    pipes = [file for file in files if isinstance(file, Pipe)]
    for pipe in pipes:
        waiting = threading.Timer(_QUIET_SECONDS, say, [f"Waiting for the data from {pipe}."])
        if world.is_main:
            waiting.start()
        try:
            if world.size > 1:
                pipe.share(world)
            elif data.limit is None:  # its writer may fill another of the run's pipes next
                pipe.copy_up_to()
            else:
                pipe.copy_up_to(CHUNK)
        finally:
            waiting.cancel()
    check_source(data)
    for pipe in pipes if world.is_main else ():
        _say_how_it_is_read(pipe, data)


def _say_how_it_is_read(pipe: Pipe, data: DataConfig) -> None:
    kind = format_of(pipe, data)
    if is_echoed(pipe, data):
        say(f"Reading {pipe} as one line, without its newline. data.format=text keeps that.")
    elif is_guessed(pipe, data) and not (kind == "text" and data.split_on):
        say(f"Reading {pipe} as {_READ_AS[kind]}. If it is not, set data.format.")
