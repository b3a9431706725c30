"""Run seqtool inside the test's process, which saves importing torch each time.

`command_line` is the whole program. Hydra takes longer than a command on a tiny model, so `seqtool`
hands the command a Config instead, wherever the arguments are plain settings.
"""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from omegaconf import OmegaConf

from seqtool.cli import main
from seqtool.cli.failures import EXPECTED, exit_code
from seqtool.cli.hydra_adapter import JobRequest, typed_config
from seqtool.cli.job import JobRunner
from seqtool.cli.overrides import PATH_GROUPS, setting_value
from seqtool.cli.user_yaml import DECIDING_KEYS, group_of
from seqtool.cli.values import checked_config
from seqtool.config.fields import Command
from seqtool.errors import ConfigError

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, str(ROOT / "scripts" / "loopback_torchrun.py")]
COMMANDS = {str(command): command for command in Command}


class Outcome(NamedTuple):
    code: int
    stdout: str
    stderr: str


class NeedsHydra(Exception):
    """The arguments are more than options, paths and values."""


def outcome_of(function, *arguments):
    """Call a function that returns an exit code, and report its failure as the program would."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        try:
            code = function(*arguments)
        except EXPECTED as error:
            code = exit_code(error)
    return Outcome(code, stdout.getvalue(), stderr.getvalue())


def command_line(*words):
    return outcome_of(main.run, [str(word) for word in words])


def seqtool(*words):
    """Do what `command_line` does. Without Hydra, the folder gets no `.hydra/`."""
    name, *arguments = map(str, words)
    try:
        config = config_without_hydra(*arguments)
    except (NeedsHydra, ConfigError):  # The program itself must word the refusal of a bad value.
        return command_line(*words)
    folder = Path(config.output.dir or "").expanduser().absolute()
    if name not in COMMANDS or config.output.dir is None or folder.is_file():
        return command_line(*words)
    return outcome_of(_run_job, COMMANDS[name], JobRequest(config, arguments, folder))


def _run_job(command, request):
    if command != Command.EXPORT:  # Hydra makes the folder for the others.
        request.folder.mkdir(parents=True, exist_ok=True)
    return JobRunner(command, record_subfolder=None).run(request)


def config_of(*arguments):
    """Make the Config of `key=value` arguments, or raise ConfigError as the program would."""
    try:
        return config_without_hydra(*arguments)
    except (NeedsHydra, ConfigError):
        return config_from_hydra(*arguments)


def config_from_hydra(*arguments):
    shown = command_line("eval-ppl", *arguments, "--cfg", "job")
    if shown.code:
        raise ConfigError(shown.stderr.removeprefix("Error: ").rstrip())
    return typed_config(OmegaConf.create(shown.stdout))


def config_without_hydra(*arguments):
    """test_command_line.py holds this equal to `config_from_hydra`."""
    choices = {"model": "smollm2-135m"}  # The other default options repeat the schema's defaults.
    values = []
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        if not equals or key == "data.text" or "${" in text or "???" in text:
            raise NeedsHydra(argument)
        if key in DECIDING_KEYS:
            choices[key] = text
        elif key.startswith(("hydra", "~")) or "*" in text:
            raise NeedsHydra(argument)
        else:
            values.append((key, setting_value(key, text)))
    settings = OmegaConf.create({key: _option(key, text) for key, text in choices.items()})
    for key, value in values:
        OmegaConf.update(settings, key, value)
    return checked_config(OmegaConf.to_container(settings, resolve=True))


def _option(section, choice):
    packaged = ROOT / "conf" / group_of(section) / f"{choice}.yaml"
    if "/" not in choice and packaged.is_file():
        return OmegaConf.load(packaged)
    if section in PATH_GROUPS and choice and Path(choice).exists():
        return {"path": choice}
    raise NeedsHydra(f"{section}={choice}")


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
