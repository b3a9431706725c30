"""The subcommands with a config take Hydra's flags. Three of them say where a user's files are."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from seqtool.errors import ConfigError, did_you_mean

_INFO_TOPICS = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
FLAGS: dict[tuple[str, ...], dict[str, Any]] = {
    ("--multirun", "-m"): {"action": "store_true"},
    ("--cfg", "-c"): {"choices": ["job", "hydra", "all"]},
    ("--resolve",): {"action": "store_true"},
    ("--package", "-p"): {},
    ("--info", "-i"): {"nargs": "?", "const": "all", "choices": _INFO_TOPICS},
    ("--config-path", "-cp"): {},
    ("--config-dir", "-cd"): {},
    ("--config-name", "-cn"): {},
}


class SearchPath(NamedTuple):
    """A search path is the user's folders, which come before the packaged one."""

    folders: list[Path]
    primary: str  # the name of the primary config, without `.yaml`


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. Settings are key=value: see `{self.prog} --help`.")


def parse_flags(command: str, arguments: list[str]) -> argparse.Namespace:
    """Return the flags by their long names, and the other arguments as `overrides`."""
    parser = _Parser(f"seqtool {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    for names, rule in FLAGS.items():
        parser.add_argument(*names, **rule)
    return parser.parse_intermixed_args(arguments)


def search_path(flags: argparse.Namespace) -> SearchPath:
    """Work out the search path from `--config-path`, `--config-dir` and `--config-name`."""
    folders = []
    if flags.config_path is not None:
        folders.append(_existing_folder("--config-path", flags.config_path))
    if flags.config_dir is not None:
        folders.append(_existing_folder("--config-dir", flags.config_dir))
    if flags.config_name is not None:
        return _with_primary(folders, flags.config_name)
    if flags.config_path is not None and not _has_config_or_groups(folders[0]):
        raise ConfigError(
            f"--config-path: {flags.config_path} has no config.yaml. Name a file with "
            f"--config-name.{_listing(folders)}"
        )
    return SearchPath(folders, "config")


def _with_primary(folders: list[Path], name: str) -> SearchPath:
    """Find the file that `--config-name` names: in the folders, or from the working directory."""
    if name.endswith(".yml"):
        raise ConfigError(f"--config-name: Hydra reads only .yaml files, so rename {name}.")
    name = name.removesuffix(".yaml")
    file = Path(f"{name}.yaml").expanduser()
    is_inside = not file.is_absolute() and ".." not in file.parts
    if is_inside and any((folder / file).is_file() for folder in folders):
        return SearchPath(folders, file.as_posix().removesuffix(".yaml"))
    if file.is_file() and not (name == "config" and folders):
        return SearchPath([file.parent, *folders], file.stem)
    if name == "config":  # This is the packaged one.
        return SearchPath(folders, name)
    places = " or ".join([*map(str, folders), "the working directory"])
    advice = did_you_mean(name, _config_names([*folders, Path()])) or _listing(folders)
    raise ConfigError(f"--config-name: there is no {file} in {places}.{advice}")


def _existing_folder(flag: str, path: str) -> Path:
    folder = Path(path).expanduser()
    if folder.is_file():
        raise ConfigError(f"{flag} takes a folder. For one file, write --config-name {path}")
    if not folder.is_dir():
        raise ConfigError(f"{flag}: there is no folder {path}.")
    return folder


def _has_config_or_groups(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() or any(folder.glob("*/**/*.yaml"))


def _config_names(folders: list[Path]) -> list[str]:
    names = []
    for folder in folders:
        names += [path.stem for path in folder.glob("*.yaml")]
    return sorted(names)


def _listing(folders: list[Path]) -> str:
    names = _config_names(folders)
    if not names:
        return ""
    return f" Its files are {', '.join(names)}."
