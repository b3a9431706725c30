"""The entry point: pick the subcommand, and turn errors into messages and exit codes."""

from __future__ import annotations

import gc
import sys
from typing import NoReturn

from seqtool.cli.failures import reported
from seqtool.cli.help import COMMANDS, command_help, overview
from seqtool.cli.process import prepare_process
from seqtool.errors import ConfigError, did_you_mean
from seqtool.runtime.world import leave_world


def main() -> NoReturn:
    prepare_process()
    code = run(sys.argv[1:])
    if code == 0:  # after a failure the others may never come, and leaving would wait for them
        leave_world()
    gc.freeze()  # else Python spends a second on its way out, collecting what torch imported
    sys.exit(code)


def run(argv: list[str]) -> int:
    """Run one command line, and return its exit code."""
    return reported(lambda: _dispatch(argv))


def _dispatch(argv: list[str]) -> int:
    if not argv:
        print(overview(), file=sys.stderr)
        return ConfigError.exit_code
    for at, word in enumerate(argv[:2]):  # Hydra's habit puts it after the subcommand
        if word in ("--shell-completion", "-sc"):
            from seqtool.cli.completion import shell_completion

            return shell_completion(argv[at + 1 :])
    command, *arguments = [argv[1], "--help"] if argv[0] == "help" and argv[1:] else argv
    if command in ("-h", "--help", "help"):
        print(overview())
        return 0
    if command == "--version":
        from importlib.metadata import version

        print(f"seqtool {version('seqtool')}")
        return 0
    if command not in COMMANDS:
        hint = did_you_mean(command, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise ConfigError(f"There is no command '{command}'.{hint}")
    from seqtool.report.console import messages_on_stderr

    if command == "compare":
        from seqtool.commands import compare

        with messages_on_stderr():
            return compare.main(arguments)
    if {"-h", "--help"} & set(arguments):
        print(command_help(command))
        return 0
    from seqtool.cli.launch import launch

    with messages_on_stderr():
        return launch(command, arguments)
