"""Hydra's flags, which every subcommand but compare takes."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from seqtool.errors import ConfigError

_INFO = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
FLAGS: dict[tuple[str, ...], dict[str, Any]] = {
    ("--multirun", "-m"): {"action": "store_true"},
    ("--cfg", "-c"): {"choices": ["job", "hydra", "all"]},
    ("--resolve",): {"action": "store_true"},
    ("--package", "-p"): {},
    ("--info", "-i"): {"nargs": "?", "const": "all", "choices": _INFO},
    ("--config-path", "-cp"): {},
    ("--config-dir", "-cd"): {},
    ("--config-name", "-cn"): {},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. Settings are key=value: see `{self.prog} --help`.")


def parse_flags(command: str, arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(f"seqtool {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    for names, rule in FLAGS.items():
        parser.add_argument(*names, **rule)
    return parser.parse_intermixed_args(arguments)
