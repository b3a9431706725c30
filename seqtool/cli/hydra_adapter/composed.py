"""Read what Hydra has composed: the typed Config, and the settings of Hydra's own section."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf._utils import OmegaConfDumper

from seqtool.cli.hydra_adapter.messages import config_errors
from seqtool.cli.overrides import as_typed
from seqtool.cli.user_yaml import FileKeys, settings_in
from seqtool.cli.values import checked_config, within
from seqtool.config import Config
from seqtool.errors import ConfigError


@dataclass(frozen=True)
class Composed:
    """Composed is the config of a command line. In a sweep, it lacks the values that vary."""

    overrides: list[str]
    config: DictConfig
    record_subfolder: str | None  # `.hydra`, unless the user has changed it

    @property
    def asks_for_sweep(self) -> bool:
        return bool(self.config.hydra.mode == RunMode.MULTIRUN)

    @property
    def launcher(self) -> str:
        """The launcher is named by its class."""
        return str(self.config.hydra.launcher._target_)

    @property
    def has_numbered_jobs(self) -> bool:
        """A sweep's jobs are numbered unless the user has named their folders otherwise."""
        return _unresolved(self.config.hydra.sweep, "subdir") == "${hydra.job.num}"

    def sweep_parameters(self) -> list[str]:
        """Return `hydra.sweeper.params` as arguments. A plugin's are in a language of its own."""
        sweeper = self.config.hydra.sweeper
        with config_errors():  # Reading the values fills in their interpolations.
            if not sweeper._target_.endswith(".BasicSweeper") or not sweeper.params:
                return []
            return [f"{key}={value}" for key, value in sweeper.params.items()]

    def has_dated_folder(self, sweeping: bool) -> bool:
        """Tell whether Hydra's folder is named for the time, as it is by default."""
        return "${now:" in _unresolved(self._folder_section(sweeping), "dir")

    def hydra_folder(self, sweeping: bool) -> str:
        """Return the folder that Hydra's own settings give the run or the sweep."""
        HydraConfig.instance().set_config(self.config)  # The name may hold `${hydra:job.name}`.
        with config_errors():
            return str(self._folder_section(sweeping).dir)

    def sweep_record(self) -> str:
        """Return the text that Hydra would store in a sweep's folder."""
        return to_yaml(self.config)

    def _folder_section(self, sweeping: bool) -> Any:
        return self.config.hydra.sweep if sweeping else self.config.hydra.run


@dataclass(frozen=True)
class JobRequest:
    """A request is all that a job takes from Hydra, as plain values."""

    config: Config
    arguments: list[str]  # as a user would type them
    folder: Path
    file_keys: FileKeys = field(default_factory=FileKeys)
    record: dict[str, str] = field(default_factory=dict)  # the files for `.hydra/`, by their names
    index: int = 0  # the job's place in its sweep
    sweep_folder: str | None = None


class HydraJob:
    """HydraJob is the job that Hydra is running now."""

    def __init__(self, config: DictConfig) -> None:
        """`config` is what Hydra has handed to the task function. It lacks Hydra's own section."""
        self._config = config
        self._hydra: Any = HydraConfig.get()
        self._is_in_sweep = self._hydra.mode == RunMode.MULTIRUN
        # Converting the list as a whole leaves its interpolations as they are.
        overrides: Any = OmegaConf.to_container(self._hydra.overrides.task)
        self.arguments = [as_typed(str(override)) for override in overrides]

    @property
    def folder(self) -> Path:
        """The job's folder follows an `output.dir` that a sweep varies, as Hydra's does not."""
        if self._config.output.dir is None:
            return Path(self._hydra.runtime.output_dir)
        folder = Path(self._hydra.runtime.cwd, Path(self._config.output.dir).expanduser())
        if self._is_in_sweep:
            return folder / str(self._hydra.sweep.subdir)
        return folder

    def request(self) -> JobRequest:
        config = typed_config(self._config)
        record = {
            "config.yaml": to_yaml(self._config),
            "overrides.yaml": yaml.safe_dump(self.arguments),
            "hydra.yaml": to_yaml(HydraConfig.instance().cfg),
        }
        request = JobRequest(config, self.arguments, self.folder, _file_keys(self._hydra), record)
        if not self._is_in_sweep:
            return request
        return replace(request, index=self._hydra.job.num, sweep_folder=str(self._hydra.sweep.dir))


def _unresolved(section: DictConfig, key: str) -> str:
    return str(section._get_node(key))


def _file_keys(hydra: Any) -> FileKeys:
    """Read the notes that `UserFileLoader` has left in Hydra's section."""
    notes: Any = OmegaConf.to_container(hydra.runtime)
    return FileKeys(notes.get("set_in", {}), notes.get("replaced_in", {}))


def typed_config(composed: DictConfig) -> Config:
    """Resolve and check the settings. The message for a bad one names the file that has set it."""
    try:
        return checked_config(_resolved_settings(composed))
    except ConfigError as error:
        if "hydra" not in composed:
            raise
        key = re.split("[ :]", str(error))[0]  # A message about a value begins with its key.
        for file, keys in _file_keys(composed.hydra).changed.items():
            if any(within(file_key, key) for file_key in keys):
                raise ConfigError(f"{file}: {error}") from error
        raise


def _resolved_settings(composed: DictConfig) -> dict[str, Any]:
    """Return all but Hydra's own section as plain values, with the interpolations filled in."""
    written: Any = OmegaConf.to_container(composed)
    written.pop("hydra", None)
    for key, value in settings_in(written):
        if value == MISSING:
            raise ConfigError(f"{key} is ???, so it needs a value. Add {key}=<value>.")
    settings = {}
    with config_errors():
        for name in written:
            value = composed[name]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
            settings[name] = value
    return settings


class _Dumper(OmegaConfDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        node = self.str_representer(self, text)
        if "\x85" in text:  # PyYAML reads this back as a space, unless it is escaped.
            node.style = '"'
        return node


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(config: Any, resolve: bool = False) -> str:
    """Return a config as YAML that reads back to the same values."""
    content = OmegaConf.to_container(config, resolve=resolve, enum_to_str=True)
    return str(yaml.dump(content, Dumper=_Dumper, allow_unicode=True, sort_keys=False))
