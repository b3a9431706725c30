"""Where a user's YAML files are: `--config-path`, `--config-dir` and `--config-name`."""

from __future__ import annotations

from pathlib import Path

from seqtool.errors import ConfigError, did_you_mean


def search_path(
    config_path: str | None, config_dir: str | None, name: str | None
) -> tuple[list[Path], str]:
    """The folders to search before the packaged one, and the primary config's name in them."""
    given = {"--config-path": config_path, "--config-dir": config_dir}
    folders = [_folder(flag, path) for flag, path in given.items() if path is not None]
    if name is None:
        if config_path is not None and not _has_config_or_groups(folders[0]):
            raise ConfigError(
                f"--config-path: {config_path} has no config.yaml. Name a file with --config-name."
                f"{_listing(folders)}"
            )
        return folders, "config"
    if name.endswith(".yml"):
        raise ConfigError(f"--config-name: Hydra reads only .yaml files, so rename {name}.")
    name = name.removesuffix(".yaml")
    file = Path(f"{name}.yaml").expanduser()
    is_inside = not file.is_absolute() and ".." not in file.parts
    if is_inside and any((folder / file).is_file() for folder in folders):
        return folders, file.as_posix().removesuffix(".yaml")
    if file.is_file() and not (name == "config" and folders):
        return [file.parent, *folders], file.stem
    if name == "config":  # the packaged one
        return folders, name
    places = " or ".join([*map(str, folders), "the working directory"])
    hint = did_you_mean(name, _names([*folders, Path()])) or _listing(folders)
    raise ConfigError(f"--config-name: there is no {file} in {places}.{hint}")


def _folder(flag: str, given: str) -> Path:
    folder = Path(given).expanduser()
    if folder.is_file():
        raise ConfigError(f"{flag} takes a folder. For one file, write --config-name {given}")
    if not folder.is_dir():
        raise ConfigError(f"{flag}: there is no folder {given}.")
    return folder


def _has_config_or_groups(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() or any(folder.glob("*/**/*.yaml"))


def _names(folders: list[Path]) -> list[str]:
    return sorted(path.stem for folder in folders for path in folder.glob("*.yaml"))


def _listing(folders: list[Path]) -> str:
    return f" Its files are {', '.join(names)}." if (names := _names(folders)) else ""
