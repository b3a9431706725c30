"""The parser of the commands that take flags instead of a config."""

from __future__ import annotations

import argparse
from typing import NoReturn

from seqtool.errors import ConfigError


class Parser(argparse.ArgumentParser):
    """This parser raises its errors, so that they are shown as all others are."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}\n{self.format_usage().strip()}")
