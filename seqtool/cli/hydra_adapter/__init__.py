"""From Hydra over conf/ to the typed Config. No code outside this package touches its internals."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra as Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf._utils import OmegaConfDumper

from seqtool.cli.hydra_adapter.messages import config_errors as config_errors
from seqtool.cli.hydra_adapter.user_files import PACKAGED, UserFileLoader
from seqtool.cli.overrides import QUESTION_MARKS, within
from seqtool.cli.user_yaml import DECIDING_KEYS, settings_in
from seqtool.config import Config, with_samples
from seqtool.config.fields import validate
from seqtool.errors import ConfigError
from seqtool.models.source import expand_home


@contextmanager
def hydra_for(
    command: str, folders: Sequence[Path] | None, name: str = "config", typed: Sequence[str] = ()
) -> Iterator[Hydra]:
    """`@hydra.main` would read sys.argv and exit the process, so this builds what it builds.

    `folders` are the user's, `name` is the primary config, and `typed` are the overrides.
    """
    version.setbase("1.3")
    store = ConfigStore.instance()
    store.store("schema", Config)
    store.store(PACKAGED, yaml.safe_load((files("seqtool.conf") / "config.yaml").read_bytes()))
    search_path = create_config_search_path("pkg://seqtool.conf")
    for folder in reversed(folders or ()):
        # In front: Hydra puts it last, where a packaged file of the same name would silently win.
        search_path.prepend("command-line", f"file://{folder.absolute()}")
    try:
        with config_errors():
            hydra = Hydra(command, UserFileLoader(search_path, name, typed))
        GlobalHydra.instance().clear()
        GlobalHydra.instance().initialize(hydra)
        yield hydra
    finally:
        GlobalHydra.instance().clear()
        HydraConfig.instance().cfg = None


def set_in_files(composed: DictConfig | None = None) -> dict[str, list[str]]:
    """The keys that each of the user's files has changed, by default for the running job."""
    return _keys_by_file(HydraConfig.instance().cfg if composed is None else composed, "set_in")


def replaced_in_files() -> dict[str, list[str]]:
    """The keys of each of the user's files that an option, chosen after it, has undone."""
    return _keys_by_file(HydraConfig.instance().cfg, "replaced_in")


def _keys_by_file(composed: Any, name: str) -> dict[str, list[str]]:
    found = None if composed is None else OmegaConf.select(composed, f"hydra.runtime.{name}")
    return {file: list(keys) for file, keys in (found or {}).items()}


def with_own_groups(hydra: Hydra, name: str, overrides: list[str]) -> list[str]:
    """`experiment=a` and `+experiment=a` both work, whether the defaults list has it or not."""
    keys = [each.partition("=")[0].removeprefix("+") for each in overrides]
    own = {key for key in keys if re.fullmatch(r"[\w-]+", key) and key not in DECIDING_KEYS}
    if not own:
        return overrides
    for key in (key for key in own if sum(each.startswith(f"+{key}=") for each in overrides) > 1):
        raise ConfigError(f"+{key} is given twice. To combine them, write '+{key}=[first,second]'.")
    plain = hydra.config_loader.compute_defaults_list(name, [], RunMode.MULTIRUN)
    listed = plain.overrides.known_choices
    return [
        ("" if key in listed else "+") + each.removeprefix("+") if key in own else each
        for key, each in zip(keys, overrides, strict=True)
    ]


def typed_config(composed: DictConfig) -> Config:
    try:
        return _typed_config(composed)
    except ConfigError as error:
        key = re.split("[ :]", str(error))[0]  # a message about a value begins with its key
        for file, keys in set_in_files(composed).items():
            if any(within(each, key) for each in keys):
                raise ConfigError(f"{file}: {error}") from error
        raise


def _typed_config(composed: DictConfig) -> Config:
    with config_errors():
        given: Any = OmegaConf.to_container(
            OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        )
        for key in (key for key, value in settings_in(given) if value == MISSING):
            raise ConfigError(f"{key} is ???, so it needs a value. Add {key}=<value>.")
        # Merging again catches keys that `+key=` has added.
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


def show_info(hydra: Hydra, name: str, overrides: list[str], topic: str) -> None:
    """`--info`. Hydra logs it, and after `| head` would print a traceback for each further line."""
    with redirect_stdout(io.StringIO()) as shown:
        hydra.show_info(topic, name, overrides)
    print(shown.getvalue(), end="")


class _Dumper(OmegaConfDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """PyYAML reads a U+0085 back as a space, unless it is escaped in double quotes."""
        node = self.str_representer(self, text)
        node.style = '"' if "\x85" in text else node.style
        return node


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(config: DictConfig, resolve: bool = False) -> str:
    content = OmegaConf.to_container(config, resolve=resolve, enum_to_str=True)
    return str(yaml.dump(content, Dumper=_Dumper, allow_unicode=True, sort_keys=False))


def sweep_parameters(composed: DictConfig) -> list[str]:
    """`hydra.sweeper.params` as overrides. A plugin's are in a language of its own."""
    sweeper = composed.hydra.sweeper
    if not sweeper._target_.endswith(BasicSweeper.__name__):
        return []
    return [f"{key}={value}" for key, value in (sweeper.params or {}).items()]


def sweep_jobs(
    hydra: Hydra, composed: DictConfig, overrides: list[str]
) -> list[tuple[list[str], Config]]:
    """Every job's overrides and config, so that a bad value in the last stops the first."""
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides(overrides)
    own = [override for override in parsed if not override.is_hydra_override()]
    return [
        (job, typed_config(hydra.config_loader.load_sweep_config(composed, job)))
        for job in BasicSweeper.split_arguments(own, None)[0]
    ]


@contextmanager
def diverting_save(name: str, save: Callable[[DictConfig, Path], None]) -> Iterator[None]:
    """Hand to `save` the config that a sweeper would write to a file of this name.

    Hydra has no setting that keeps a sweeper from writing it.
    """
    original, usual = vars(OmegaConf)["save"], OmegaConf.save

    def divert(config: Any, f: Any, resolve: bool = False) -> None:
        if isinstance(f, str | Path) and Path(f).name == name:
            save(config, Path(f))
        else:
            usual(config, f, resolve)

    OmegaConf.save = staticmethod(divert)  # type: ignore[method-assign]
    try:
        yield
    finally:
        OmegaConf.save = original  # type: ignore[method-assign]


def has_numbered_jobs(composed: DictConfig) -> bool:
    """Whether the folders of a sweep's jobs have Hydra's own names."""
    return str(composed.hydra.sweep._get_node("subdir")) == "${hydra.job.num}"


def is_dated(section: DictConfig) -> bool:
    """Hydra's default folders are named for the time, so seqtool makes them. Others may exist."""
    return "${now:" in str(section._get_node("dir"))
