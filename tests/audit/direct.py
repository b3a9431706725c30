"""Run collate-check with command-line settings but without Hydra, which would triple the time."""

import io
from contextlib import redirect_stderr, redirect_stdout
from functools import reduce
from pathlib import Path

import yaml

from seqtool.cli.failures import reported
from seqtool.commands.collate_check import run
from seqtool.config import Config
from seqtool.prepare.job import Job
from seqtool.runtime.world import World
from tests.cli import Outcome

_GROUPS = {"data": "data.path", "model": "model.path", "collator": "collator.name"}


def collate_check(*settings):
    config = Config()
    for key, value in (setting.split("=", 1) for setting in settings):
        *sections, name = _GROUPS.get(key, key).split(".")
        section = reduce(getattr, sections, config)
        assert hasattr(section, name), key
        setattr(section, name, yaml.safe_load(value))
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        code = reported(lambda: run(config, Job(World(), Path(config.output.dir))))
    return Outcome(code, stdout.getvalue(), stderr.getvalue())
