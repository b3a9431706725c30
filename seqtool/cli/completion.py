"""Tab completion for bash, zsh and fish, under Hydra's flag: `seqtool -sc install=bash`.

Hydra's own knows no subcommands or choices, and composes the config at each key press. This one
reads the schema and the folders of options, and imports neither Hydra nor torch.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from itertools import dropwhile, pairwise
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
_COMPARE_FLAGS = ["--json", "--page", "--no-page", "--train", "--help"]
_FOLDER_FLAGS = ("--config-path", "-cp", "--config-dir", "-cd")
_LAUNCHERS = ["basic", "slurm", "submitit_local", "submitit_slurm"]
# The files that a group takes besides folders, by how their names end.
_GROUP_FILES = {"data": ("",), "task": (".yaml", ".yml"), "model": (".gguf", ".json")}
_PATH_KEY = re.compile(
    r".*\.(path|dir|tokenizer|adapter|chat_template|shot_data|reference_scores)"
    r"|(data\.sets|train\.valid)\.[^.]+"
)


def shell_completion(arguments: list[str]) -> int:
    """`arguments` follow the flag."""
    action, _, shell = (arguments or [""])[0].partition("=")
    if shell not in _INSTALL or action not in ("install", "uninstall", "query"):
        raise ConfigError(
            "To complete commands with Tab, run the line for your shell:\n"
            '  eval "$(seqtool -sc install=bash)"\n'
            '  eval "$(seqtool -sc install=zsh)"\n'
            "  seqtool -sc install=fish | source"
        )
    if action != "query":
        print((_INSTALL if action == "install" else _UNINSTALL)[shell])
        return 0
    line, replaced, *_ = *arguments[1:], "", ""
    (*before, word), quote = _words(line)
    for found in sorted({each for each in _candidates(before, word) if each.startswith(word)}):
        if found.isprintable():
            print(replaced + _for_bash(found, len(word), quote) if shell == "bash" else found)
    return 0


def _words(line: str) -> tuple[list[str], str]:
    """The arguments, of which the last is being typed, and the quote that is still open."""
    for quote in ("", "'", '"'):
        with suppress(ValueError):
            words = shlex.split(f"{line}_{quote}")  # the mark keeps an empty last word
            words = list(dropwhile(re.compile(r"\w+=").match, words))[1:] or ["_"]
            return [*words[:-1], words[-1][:-1]], quote
    return [""], ""


def _for_bash(found: str, typed: int, quote: str) -> str:
    """What bash must add to the `typed` characters. It escapes nothing by itself."""
    rest = found[typed:]
    if quote == "'":
        return rest.replace("'", r"'\''")
    if quote:
        return re.sub(r'["$`\\]', r"\\\g<0>", rest)
    is_whole = not found.endswith(("=", "/", "."))
    return re.sub(r"[^\w@%+=:,./-]", r"\\\g<0>", rest) + " " * is_whole


def _candidates(before: list[str], word: str) -> list[str]:
    if not before or before == ["help"]:
        return ["--help", "--version"] if word.startswith("-") else list(COMMANDS)
    command, last = before[0], before[-1]
    if command == "compare":
        return _COMPARE_FLAGS if word.startswith("-") else _paths(word, ("",) * (last == "--page"))
    if word.startswith("-"):
        return ["--help", *(names[0] for names in FLAGS)]
    own = [Path(os.path.expanduser(b)) for a, b in pairwise(before) if a in _FOLDER_FLAGS]
    if last in _FOLDER_FLAGS:
        return _paths(word, ())
    if last in ("--config-name", "-cn"):
        return [name for folder in own for name in options_in(folder)] or _paths(word, (".yaml",))
    if last in ("--package", "-p"):
        return list(vars(Config()))
    for names, rule in FLAGS.items():
        if last in names and "choices" in rule:
            return list(rule["choices"])
    spelled, equals, value = word.partition("=")
    key, groups = spelled.lstrip("+~"), _groups(own)
    if not equals:
        return [spelled.removesuffix(key) + each for each in _keys(command, key, groups)]
    item = re.split(r"[,\[]", value)[-1]  # of a sweep or a list
    return [word.removesuffix(item) + each for each in _values(key, item, groups)]


def _groups(own: list[Path]) -> dict[str, list[str]]:
    groups = {"hydra/launcher": list(_LAUNCHERS)}
    for folder in [Path(str(files("seqtool.conf"))), *own]:
        for group in [*folder.glob("[!.]*/"), folder / "hydra/launcher"]:
            if options := options_in(group):
                groups.setdefault(group.relative_to(folder).as_posix(), []).extend(options)
    return groups | {"reference": groups["model"]}


def _keys(command: str, typed: str, groups: dict[str, list[str]]) -> Iterator[str]:
    """The command's, up to the next dot."""
    settings = all_settings(Config())
    used = [each for each in settings if command in map(str, each.declared["used_by"])]
    for key, value, _ in used:
        whole = key + ("." if isinstance(value, dict) else "=")
        yield whole[: whole.find(".", len(typed)) + 1 or None]
    unused = vars(Config()).keys() - {each.key.partition(".")[0] for each in used}
    yield from (f"{group}=" for group in groups if group not in unused)


def _values(key: str, typed: str, groups: dict[str, list[str]]) -> list[str]:
    group = {"reference": "model", "train.valid_tasks": "task"}.get(key, key)
    if group in groups:
        return groups[group] + (_paths(typed, _GROUP_FILES[group]) if group in _GROUP_FILES else [])
    if _PATH_KEY.fullmatch(key):
        return _paths(typed, () if key.endswith(".dir") else ("",))
    key = re.sub(r"^(data\.sets\.[^.]+|train\.valid\.[^.]+|task\.data)\.", "data.", key)
    return next((_choices(each) for each in all_settings(Config()) if each.key == key), [])


def _choices(setting: Setting) -> list[str]:
    section = Config()
    *way, name = setting.key.split(".")
    for each in way:
        section = getattr(section, each)
    if str(section.__dataclass_fields__[name].type).startswith("bool"):
        return ["true", "false"]
    word = setting.declared.get("or_word")
    return [word] if word else list(setting.declared.get("choices", ()))


def _paths(typed: str, endings: tuple[str, ...]) -> list[str]:
    """Folders, and the files whose names have one of the `endings`."""
    folder, slash, start = typed.rpartition("/")
    try:
        entries = list(os.scandir(os.path.expanduser(folder + slash) or "."))
    except OSError:
        return []
    shown = [each for each in entries if each.name.startswith(start)]
    return [
        folder + slash + each.name + "/" * os.path.isdir(each)
        for each in shown
        if (start or each.name[0] != ".") and (os.path.isdir(each) or each.name.endswith(endings))
    ]
