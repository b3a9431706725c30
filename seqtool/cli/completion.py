"""Complete commands with Tab in bash, zsh and fish, after `seqtool -sc install=<shell>`.

Hydra's own completion knows no subcommands or choices, and composes the config at each key press.
This one reads the schema and the folders of options, and imports neither Hydra nor torch.
"""

from __future__ import annotations

import os
import re
import shlex
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

from seqtool.cli.flags import FLAGS
from seqtool.cli.help import COMMANDS, options_in
from seqtool.config import Config
from seqtool.config.fields import Setting, all_settings
from seqtool.errors import ConfigError

# Each script hands over the line up to the cursor. bash adds the part that it will replace, which
# begins after the last `=` or `:`.
_INSTALL = {
    "bash": r"""_seqtool() {
  mapfile -t COMPREPLY < <("${1/#\~/$HOME}" -sc query=bash "${COMP_LINE:0:COMP_POINT}" "$2")
}
complete -o nospace -F _seqtool seqtool""",
    "zsh": r"""_seqtool() {
  local line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX"
  local -a found=(${(f)"$(${~words[1]} -sc query=zsh $line)"})
  compadd -S '' -- ${(M)found:#*[=/.]}
  compadd -- ${found:#*[=/.]}
}
(( $+functions[compdef] )) || { autoload -U compinit && compinit }
compdef _seqtool seqtool""",
    "fish": "complete -c seqtool -f -a '(seqtool -sc query=fish (commandline -cp))'",
}
_UNINSTALL = {
    "bash": "complete -r seqtool",
    "zsh": "compdef -d seqtool",
    "fish": "complete -e -c seqtool",
}
_COMPARE_FLAGS = ["--json", "--markdown", "--page", "--no-page", "--train", "--help"]
_SELECT_FLAGS = ["--by", "--lowest", "--highest", "--below", "--above", "--output"]
_SELECT_FLAGS += ["--part", "--data", "--help"]
_FOLDER_FLAGS = ("--config-path", "-cp", "--config-dir", "-cd")
_LAUNCHERS = ["basic", "slurm", "submitit_local", "submitit_slurm"]
# A path is offered if it is a folder, or a file whose name has one of the wanted endings.
_ANY_FILE = ("",)
_NO_FILES = ()
_GROUP_FILES = {"data": _ANY_FILE, "task": (".yaml", ".yml"), "model": (".gguf", ".json")}
_PATH_KEY = re.compile(
    r".*\.(path|dir|tokenizer|adapter|chat_template|shot_data|reference_scores)"
    r"|(data\.sets|train\.valid)\.[^.]+"
)


def shell_completion(arguments: list[str]) -> int:
    """Print a shell's script, or answer its query. `arguments` are the words after `-sc`."""
    request, line, replaced = [*arguments, "", "", ""][:3]
    action, _, shell = request.partition("=")
    if shell not in _INSTALL or action not in ("install", "uninstall", "query"):
        raise ConfigError(
            "To complete commands with Tab, run the line for your shell:\n"
            '  eval "$(seqtool -sc install=bash)"\n'
            '  eval "$(seqtool -sc install=zsh)"\n'
            "  seqtool -sc install=fish | source"
        )
    if action == "install":
        print(_INSTALL[shell])
    elif action == "uninstall":
        print(_UNINSTALL[shell])
    else:
        _print_completions(shell, line, replaced)
    return 0


def _print_completions(shell: str, line: str, replaced: str) -> None:
    words, open_quote = _split(line)
    word = words[-1]
    for candidate in sorted(set(_candidates(words[:-1], word))):
        if not candidate.startswith(word) or not candidate.isprintable():
            continue
        if shell == "bash":
            print(replaced + _rest_for_bash(candidate, word, open_quote))
        else:
            print(candidate)


def _split(line: str) -> tuple[list[str], str]:
    """Return the arguments, of which the last is being typed, and the quote that is still open."""
    for quote in ("", "'", '"'):
        try:
            words = shlex.split(f"{line}_{quote}")  # The `_` keeps an empty last word.
        except ValueError:
            continue
        while words and re.match(r"\w+=", words[0]):  # This sets an environment variable.
            del words[0]
        arguments = words[1:] or ["_"]
        arguments[-1] = arguments[-1][:-1]
        return arguments, quote
    return [""], ""


def _rest_for_bash(candidate: str, typed: str, open_quote: str) -> str:
    """Return what bash must add to the `typed` start of a word. It escapes nothing by itself."""
    rest = candidate.removeprefix(typed)
    if open_quote == "'":
        return rest.replace("'", r"'\''")
    if open_quote:
        return re.sub(r'["$`\\]', r"\\\g<0>", rest)
    rest = re.sub(r"[^\w@%+=:,./-]", r"\\\g<0>", rest)
    if candidate.endswith(("=", "/", ".")):  # The word goes on.
        return rest
    return f"{rest} "


def _candidates(before: list[str], word: str) -> list[str]:
    """Return what may stand in the place of `word`, after the arguments `before`."""
    if not before or before == ["help"]:
        return ["--help", "--version"] if word.startswith("-") else list(COMMANDS)
    command = before[0]
    if command == "compare":
        if word.startswith("-"):
            return _COMPARE_FLAGS
        return _paths(word, _ANY_FILE if before[-1] == "--page" else _NO_FILES)
    if command == "select":
        return _select_candidates(before[-1], word)
    if word.startswith("-"):
        return ["--help", *(names[0] for names in FLAGS)]
    users_folders = []
    for flag, value in pairwise(before):
        if flag in _FOLDER_FLAGS:
            users_folders.append(Path(os.path.expanduser(value)))
    flag_values = _flag_values(before[-1], word, users_folders)
    if flag_values is not None:
        return flag_values

    groups = _groups(users_folders)
    signed_key, equals, value = word.partition("=")
    key = signed_key.lstrip("+~")
    if not equals:
        sign = signed_key.removesuffix(key)
        return [sign + completion for completion in _keys(command, key, groups)]
    last_item = re.split(r"[,\[]", value)[-1]  # of a sweep or a list
    start = word.removesuffix(last_item)
    return [start + completion for completion in _values(key, last_item, groups)]


def _select_candidates(previous: str, word: str) -> list[str]:
    if word.startswith("-"):
        return _SELECT_FLAGS
    if previous == "--by":
        from seqtool.scoring.tables import RECORD_FIGURES  # This takes a while to import.

        return list(RECORD_FIGURES)
    if previous == "--part":
        return ["chosen", "rejected"]
    if previous in ("--lowest", "--highest", "--below", "--above"):
        return []
    return _paths(word, _ANY_FILE if previous == "--data" else _NO_FILES)


def _flag_values(flag: str, word: str, users_folders: list[Path]) -> list[str] | None:
    """Return the values that `flag` takes, or None if it is no flag that takes one."""
    if flag in _FOLDER_FLAGS:
        return _paths(word, _NO_FILES)
    if flag in ("--config-name", "-cn"):
        names = []
        for folder in users_folders:
            names += options_in(folder)
        return names or _paths(word, (".yaml",))
    if flag in ("--package", "-p"):
        return list(vars(Config()))
    for spellings, rule in FLAGS.items():
        if flag in spellings and "choices" in rule:
            return list(rule["choices"])
    return None


def _groups(users_folders: list[Path]) -> dict[str, list[str]]:
    """Return the options of each group, packaged or the user's."""
    groups = {"hydra/launcher": list(_LAUNCHERS)}
    for folder in [Path(str(files("seqtool.conf"))), *users_folders]:
        for group in [*folder.glob("[!.]*/"), folder / "hydra/launcher"]:
            options = options_in(group)
            if options:
                groups.setdefault(group.relative_to(folder).as_posix(), []).extend(options)
    groups["reference"] = groups["model"]
    return groups


def _keys(command: str, typed: str, groups: dict[str, list[str]]) -> list[str]:
    """Return the groups and keys that the command uses, each up to the next dot after `typed`."""
    keys = []
    unused_sections = set(vars(Config()))
    for key, value, declared in all_settings(Config()):
        if command not in map(str, declared["used_by"]):
            continue
        unused_sections.discard(key.partition(".")[0])
        whole = f"{key}." if isinstance(value, dict) else f"{key}="
        next_dot = whole.find(".", len(typed))
        keys.append(whole if next_dot < 0 else whole[: next_dot + 1])
    return keys + [f"{group}=" for group in groups if group not in unused_sections]


def _values(key: str, typed: str, groups: dict[str, list[str]]) -> list[str]:
    """Return the values that a group or a key takes."""
    group = {"reference": "model", "train.valid_tasks": "task"}.get(key, key)
    if group in _GROUP_FILES:
        return groups[group] + _paths(typed, _GROUP_FILES[group])
    if group in groups:
        return groups[group]
    if _PATH_KEY.fullmatch(key):
        return _paths(typed, _NO_FILES if key.endswith(".dir") else _ANY_FILE)
    # A data set's own keys are those of `data`.
    key = re.sub(r"^(data\.sets\.[^.]+|train\.valid\.[^.]+|task\.data)\.", "data.", key)
    for setting in all_settings(Config()):
        if setting.key == key:
            return _choices(setting)
    return []


def _choices(setting: Setting) -> list[str]:
    """Return all the values of a setting that has only a few."""
    section = Config()
    *section_names, name = setting.key.split(".")
    for section_name in section_names:
        section = getattr(section, section_name)
    if str(section.__dataclass_fields__[name].type).startswith("bool"):
        return ["true", "false"]
    if "or_word" in setting.declared:
        return [setting.declared["or_word"]]
    return list(setting.declared.get("choices", ()))


def _paths(typed: str, endings: tuple[str, ...]) -> list[str]:
    """Return the folders, and the files with one of the `endings`, that begin with `typed`."""
    folder, slash, start = typed.rpartition("/")
    parent = folder + slash
    try:
        entries = list(os.scandir(os.path.expanduser(parent) or "."))
    except OSError:
        return []
    paths = []
    for entry in entries:
        is_hidden = entry.name.startswith(".") and not start
        if is_hidden or not entry.name.startswith(start):
            continue
        if os.path.isdir(entry):
            paths.append(f"{parent}{entry.name}/")
        elif entry.name.endswith(endings):
            paths.append(parent + entry.name)
    return paths
