"""The entry point picks the subcommand, and turns errors into messages and exit codes.

Each branch imports what it needs, so that `--help` and Tab completion answer at once.
"""

from __future__ import annotations

import gc
import sys
from importlib import import_module
from typing import NoReturn

from seqtool.cli.failures import EXPECTED, exit_code
from seqtool.cli.help import COMMANDS, command_help, overview
from seqtool.cli.process import prepare_process
from seqtool.config.fields import Command
from seqtool.errors import ConfigError, did_you_mean
from seqtool.runtime.world import leave_world


def main() -> NoReturn:
    prepare_process()
    code = run(sys.argv[1:])
    if code == 0:  # After a failure the others may never come, and leaving would wait for them.
        leave_world()
    # Python would spend a second on its way out, collecting what torch imported. Triton, though,
    # reports each of its objects that is not collected as a leak.
    if "triton" not in sys.modules:
        gc.freeze()
    sys.exit(code)


def run(argv: list[str]) -> int:
    """Run one command line, and return its exit code."""
    try:
        return _dispatch(argv)
    except EXPECTED as error:
        return exit_code(error)


def _dispatch(argv: list[str]) -> int:
    if not argv:
        print(overview(), file=sys.stderr)
        return ConfigError.exit_code
    for index, word in enumerate(argv[:2]):  # Hydra's users put this flag after the subcommand.
        if word in ("--shell-completion", "-sc"):
            from seqtool.cli.completion import shell_completion

            return shell_completion(argv[index + 1 :])
    name, *words = argv
    if name == "help" and words:
        name = words[0]
        words = ["--help"]
    if name in ("-h", "--help", "help"):
        print(overview())
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(f"seqtool {version('seqtool')}")
        return 0
    if name not in COMMANDS:
        advice = did_you_mean(name, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise ConfigError(f"There is no command '{name}'.{advice}")
    return _run_subcommand(name, words)


def _run_subcommand(name: str, words: list[str]) -> int:
    from seqtool.report.console import messages_on_stderr

    if name in ("compare", "select"):  # They take no config, and have a help of their own.
        command = import_module(f"seqtool.commands.{name}")
        with messages_on_stderr():
            return int(command.main(words))
    if "-h" in words or "--help" in words:
        print(command_help(name))
        return 0
    from seqtool.cli.launch import launch

    with messages_on_stderr():
        return launch(Command[name.replace("-", "_").upper()], words)
