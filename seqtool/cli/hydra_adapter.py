"""From Hydra over conf/ to the typed Config. No other file touches Hydra's internals."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import OmegaConfDumper
from omegaconf.errors import OmegaConfBaseException

from seqtool.cli.overrides import KEYS, QUESTION_MARKS
from seqtool.config import Config, with_samples
from seqtool.config.fields import validate
from seqtool.errors import ConfigError, did_you_mean
from seqtool.runtime.hub import expand_home


@contextmanager
def hydra_for(command: str, config_dir: str | None) -> Iterator[Hydra]:
    """`@hydra.main` would read sys.argv and exit the process, so this builds what it builds."""
    version.setbase("1.3")
    store = ConfigStore.instance()
    store.store("schema", Config)
    search_path = create_config_search_path("pkg://seqtool.conf")
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise ConfigError(f"--config-dir: there is no folder {config_dir}.")
        # In front: Hydra puts it last, where a packaged file of the same name would silently win.
        search_path.prepend("command-line", f"file://{Path(config_dir).absolute()}")
    GlobalHydra.instance().clear()
    try:
        yield Hydra.create_main_hydra2(command, search_path)
    finally:
        GlobalHydra.instance().clear()


def typed_config(composed: DictConfig) -> Config:
    with config_errors():
        given: Any = OmegaConf.to_container(
            OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        )
        # Merging again catches keys that a user's own YAML or `+key=` has added.
        merged = OmegaConf.merge(OmegaConf.structured(Config), given)
        text = merged.data.text
        if merged.data._get_node("text")._value() == QUESTION_MARKS:
            merged.data.text = None  # `to_object` would take it for a missing value
        config = OmegaConf.to_object(merged)
    assert isinstance(config, Config)
    validate(config)
    if config.output.dir == "":  # most likely a shell variable that is not set
        raise ConfigError("output.dir is empty. For the current folder, write output.dir=./")
    if "${" in (config.output.dir or ""):  # Hydra would read its own folder as an interpolation
        raise ConfigError(f"output.dir cannot hold '${{', as {config.output.dir} does.")
    for section in (config.data, config.train, config.task):
        with_samples(vars(section))
    config.data.text = text  # even one that begins with `seqtool:` is no path
    config.model, config.reference = expand_home(config.model), expand_home(config.reference)
    return config


def show_config(
    hydra: Hydra, name: str, overrides: list[str], part: str, package: str | None, resolve: bool
) -> None:
    """`--cfg`. Hydra resolves in place, and would then read the `${` of a text a second time."""
    composed = hydra.compose_config(name, overrides, RunMode.RUN)
    HydraConfig.instance().set_config(composed)
    shown: Any = hydra.get_sanitized_cfg(composed, part)
    if package not in (None, "_global_"):
        shown = OmegaConf.select(shown, str(package))
        if shown is None:
            raise ConfigError(f"--package: the config has no value at '{package}'.")
        if not OmegaConf.is_config(shown):
            print(shown)
            return
        print(f"# @package {package}")
    print(to_yaml(shown, resolve), end="")


class _Dumper(OmegaConfDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """PyYAML reads a U+0085 back as a space, unless it is escaped in double quotes."""
        node = self.str_representer(self, text)
        node.style = '"' if "\x85" in text else node.style
        return node


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(config: DictConfig, resolve: bool = False) -> str:
    content = OmegaConf.to_container(config, resolve=resolve, enum_to_str=True)
    return yaml.dump(content, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def sweep_jobs(
    hydra: Hydra, composed: DictConfig, overrides: list[str]
) -> list[tuple[list[str], Config]]:
    """Every job's overrides and config, so that a bad value in the last stops the first."""
    from_yaml = [f"{k}={v}" for k, v in (composed.hydra.sweeper.get("params") or {}).items()]
    if not composed.hydra.sweeper._target_.endswith(BasicSweeper.__name__):
        from_yaml = []  # a plugin's are in a language of its own
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides(from_yaml + overrides)
    own = [override for override in parsed if not override.is_hydra_override()]
    return [
        (job, typed_config(hydra.config_loader.load_sweep_config(composed, job)))
        for job in BasicSweeper.split_arguments(own, None)[0]
    ]


def has_numbered_jobs(composed: DictConfig) -> bool:
    """Whether the folders of a sweep's jobs have Hydra's own names."""
    return str(composed.hydra.sweep._get_node("subdir")) == "${hydra.job.num}"


def is_dated(section: DictConfig) -> bool:
    """Hydra's default folders are named for the time, so seqtool makes them. Others may exist."""
    return "${now:" in str(section._get_node("dir"))


@contextmanager
def config_errors() -> Iterator[None]:
    """Turn what Hydra and OmegaConf raise for a bad config into a short ConfigError."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(_short_message(error)) from error


def _short_message(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    key = getattr(cause, "full_key", None)
    if cause is None or not key:
        return str(error).split("Config search path:")[0].strip()
    if isinstance(cause, AttributeError | KeyError) and "Interpolation" not in str(cause):
        return f"There is no setting '{key}'.{did_you_mean(key, KEYS)}"
    return f"{key}: {str(cause).splitlines()[0]}"
