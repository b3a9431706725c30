"""A user's YAML files pass through two hooks in Hydra.

`_Repository` reads them, and turns each choice such as `model: gpt2` into an override of the
packaged defaults list. `UserFileLoader` merges them, checks their keys, and notes which file each
setting came from. cli/user_yaml.py has the rules for both.
"""

from __future__ import annotations

import copy
import pickle
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault, ResultDefault
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf, flag_override, open_dict

from seqtool import private_api
from seqtool.cli import stored_config, user_yaml
from seqtool.cli.hydra_adapter.messages import config_errors, short_message
from seqtool.cli.overrides import TEXT_GROUP, TEXT_OVERRIDE, typed_key
from seqtool.cli.user_yaml import DECIDING_KEYS, DEFAULTS, group_of, override_key, settings_in
from seqtool.cli.values import YamlValue
from seqtool.errors import ConfigError

PACKAGED = "_packaged"  # conf/config.yaml, under a name that a user's config.yaml does not hide

_HYDRA = "hydra-core"
_CHOICES = "_choice"  # a group whose options each override one entry of the defaults list
_GLOBAL = "_global_"
_SECTION_OF = {override_key(section): section for section in DECIDING_KEYS}
_DEFAULT_VALUES = dict(settings_in(DEFAULTS))

# These never change, yet every job of a sweep would build them again. Hydra alters what it loads,
# so each use needs a copy, and unpickling makes one far sooner than parsing or `deepcopy` does.
_BUILT_IN_PACKAGES = ("pkg://hydra.conf", "pkg://seqtool.conf")
_BUILT_IN_SCHEMAS = ("hydra/config", "schema", PACKAGED)
_PICKLED_BUILT_INS: dict[tuple[str, str], bytes] = {}  # by source and config path


@dataclass
class _UserFile(ConfigResult):
    file: str = ""  # as messages name it
    spelling: Any = None  # its content with each value as text
    chooses: bool = False  # whether it has a key such as `model: gpt2`


class _Repository(ConfigRepository):
    """The repository finds and reads config files, and translates those of the user."""

    def __init__(
        self, search_path: ConfigSearchPath, primary: str, arguments: Sequence[str]
    ) -> None:
        # Hydra would never call the override of a renamed method, and a stored config would run.
        private_api.read(_HYDRA, ConfigRepository, "load_config")
        super().__init__(search_path)
        self.primary = primary
        self.typed_keys = [argument.partition("=")[0].lstrip("+~") for argument in arguments]
        self.translates = False  # It does once the whole search path is known.

    def __deepcopy__(self, memo: Any) -> _Repository:
        """Copy shallowly, as a deep copy's own ConfigStore would miss what a file registers."""
        return copy.copy(self)

    def load_config(self, config_path: str) -> ConfigResult | None:
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None:
            return None
        if _is_built_in(source, config_path):
            return self._load_built_in(source, config_path)
        if source.scheme() != "file":
            return super().load_config(config_path)
        path = Path(source.path, ConfigSource._normalize_file_name(config_path))
        if path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        with user_yaml.naming(str(path)), config_errors(ValueError, OSError):
            loaded = self._read(path, config_path)
            is_primary = config_path.removesuffix(".yaml") == self.primary
            if self._is_stored(Path(source.path), config_path):
                self._remove_code(loaded, is_primary)
            folder = config_path.rpartition("/")[0]
            package = loaded.header["package"]
            is_global = package == _GLOBAL or (package is None and (is_primary or not folder))
            # An option is read while the defaults list is, too late to choose another option.
            is_option = not is_primary and folder.partition("/")[0] in DECIDING_KEYS
            if is_global and not is_option and self.translates:
                self._translate(loaded, config_path, is_primary)
        return loaded

    def _load_built_in(self, source: ConfigSource, config_path: str) -> ConfigResult:
        key = (source.full_path(), config_path)
        if key not in _PICKLED_BUILT_INS:
            _PICKLED_BUILT_INS[key] = pickle.dumps(super().load_config(config_path))
        loaded: ConfigResult = pickle.loads(_PICKLED_BUILT_INS[key])
        return loaded

    def _read(self, path: Path, config_path: str) -> _UserFile:
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError("it is not in UTF-8. Save it in that encoding.") from None
        spelling = yaml.load(text, yaml.BaseLoader)
        if spelling and not isinstance(spelling, dict):
            raise ConfigError("it must hold settings, such as `model: gpt2`.")
        result = super().load_config(config_path)
        loaded = _UserFile(**vars(result), file=str(path), spelling=spelling)
        loaded.header = ConfigSource._get_header_dict(text)  # Hydra misses it after a BOM.
        return loaded

    def _is_stored(self, root: Path, config_path: str) -> bool:
        """Tell whether a file is a stored config, or lies beside one and so has come with it."""
        if stored_config.is_record_folder(root):
            return True
        for name in (config_path, self.primary):
            file = root / f"{name.removesuffix('.yaml')}.yaml"
            if file.is_file() and stored_config.is_stored(file):
                return True
        return False

    def _remove_code(self, loaded: _UserFile, is_primary: bool) -> None:
        if not is_primary or loaded.defaults_list:
            raise ConfigError(
                "a stored config runs no code, so it cannot bring in other files or options. "
                "If you trust them, copy them to a folder of your own, and name that one."
            )
        if loaded.header["package"] not in (None, _GLOBAL):  # It would hide where its keys go.
            raise ConfigError("a stored config runs no code, so it cannot have a `@package` line.")
        content: Any = OmegaConf.to_container(loaded.config)
        folder = Path(loaded.file).parent
        if stored_config.is_record_folder(folder):
            stored_config.as_repeat(content, folder)
        loaded.config = OmegaConf.create(stored_config.without_code(content, self.typed_keys))

    def _translate(self, loaded: _UserFile, config_path: str, is_primary: bool) -> None:
        """Put the packaged config first, and a choice's override wherever the file makes one.

        Each override is a config of its own, since among siblings the last one wins. A file's own
        overrides would win over all that follows it, such as `+experiment=`.
        """
        content: Any = OmegaConf.to_container(loaded.config)
        choices = self._pop_choices(content, loaded.spelling)
        body = [*choices, ConfigDefault(path="_self_")]  # It takes the place of `_self_`.
        entries: list[InputDefault] = []
        if is_primary:
            entries.append(ConfigDefault(path=f"/{PACKAGED}"))
            loaded.header["package"] = _GLOBAL
        overrides = []  # Hydra wants them last.
        for entry in loaded.defaults_list or []:
            choice = self._listed_choice(entry, config_path)
            if entry.is_self():
                entries += body
                body = []
            elif choice is not None:
                entries.append(choice)
            elif entry.is_override():
                overrides.append(entry)
            elif not self._is_packaged(entry, config_path):
                entries.append(entry)
        loaded.config = OmegaConf.create(content)
        loaded.defaults_list = [*entries, *body, *overrides]
        loaded.chooses = bool(choices)

    def _pop_choices(self, content: dict[Any, Any], spelling: Any) -> list[ConfigDefault]:
        """Take keys such as `model: gpt2` out of `content`, as entries for its defaults list."""
        choices = []
        for key, value in list(content.items()):
            if not user_yaml.is_choice(key, value):
                continue
            del content[key]
            if isinstance(value, int | float):  # It is a name that YAML took for a number.
                value = spelling.get(key, value)
            choices.append(_choice(key, user_yaml.option_for(key, value, self)))
        return choices

    def _listed_choice(self, entry: InputDefault, config_path: str) -> ConfigDefault | None:
        """Return the choice that an entry of a defaults list makes for one of seqtool's groups."""
        if not isinstance(entry, GroupDefault):
            return None
        group = str(entry.group)
        folder = config_path.rpartition("/")[0]
        if folder and not group.startswith("/") and self.group_exists(f"{folder}/{group}"):
            return None  # It is the user's own group of the same name.
        key = group.lstrip("/")
        if entry.package not in (None, key):
            key = f"{key}@{entry.package}"
        section = _SECTION_OF.get(key, key)
        if section not in DECIDING_KEYS:
            return None
        return _choice(section, self._option(section, entry.value))

    def _option(self, section: str, value: Any) -> Any:
        """Return the option for an entry's value. What Hydra itself can find stays as it is."""
        if re.fullmatch(r"\$\{[\w/@]+\}", str(value)):  # It refers to another group's choice.
            return value
        names = value if isinstance(value, list) else [value]
        are_known = all(self.config_exists(f"{group_of(section)}/{name}") for name in names)
        if are_known and (section != "task" or len(names) == 1):
            return value
        return user_yaml.option_for(section, value, self)

    def _is_packaged(self, entry: InputDefault, config_path: str) -> bool:
        """Tell whether the entry names the packaged config or its schema.

        Those are in the list already, and a second time would reset what has come since.
        """
        if not isinstance(entry, ConfigDefault) or entry.package not in (None, _GLOBAL):
            return False
        path = str(entry.path)
        name = path.removeprefix("/").removesuffix(".yaml")
        folder = config_path.rpartition("/")[0]
        if folder and not path.startswith("/") and self.config_exists(f"{folder}/{name}"):
            return False
        source = self._find_object_source(name, ObjectType.CONFIG)
        is_users = source is not None and source.scheme() == "file"
        return name in ("config", "schema") and (not is_users or name == config_path)


def _is_built_in(source: ConfigSource, config_path: str) -> bool:
    """Tell whether a config comes with Hydra or seqtool, and so is nothing of the user's."""
    if source.scheme() == "structured":
        return config_path in _BUILT_IN_SCHEMAS
    return source.full_path() in _BUILT_IN_PACKAGES


def _choice(section: str, option: Any) -> ConfigDefault:
    """Register a config that only chooses `option`, and return its entry for a defaults list."""
    name = f"{section}-{zlib.crc32(ascii(option).encode()):08x}"
    content = {"defaults": [{f"override /{override_key(section)}": option}]}
    ConfigStore.instance().store(name, content, _CHOICES, package=_GLOBAL)
    return ConfigDefault(path=f"/{_CHOICES}/{name}")


@dataclass
class _Layer:
    """A layer is one entry of the final defaults list, with its content."""

    default: ResultDefault
    config: Any  # a DictConfig, or for a user's file a dict
    file: str | None = None  # if it is a user's

    @property
    def path(self) -> str:
        return str(self.default.config_path)

    def is_option_of(self, section: str) -> bool:
        is_placed = self.default.package in (section, "") and section in self.config
        is_text = section == "data" and self.path.startswith(f"{TEXT_GROUP}/")
        return is_placed and (is_text or self.path.startswith(f"{group_of(section)}/"))


class UserFileLoader(ConfigLoaderImpl):
    """The loader composes configs from packaged files and the user's.

    Hydra asks for the same config several times, so the loader hands back those that it has kept.
    """

    def __init__(
        self, search_path: ConfigSearchPath, primary: str, arguments: Sequence[str]
    ) -> None:
        # Hydra would never call the override of a renamed method.
        for name in (
            "load_configuration",
            "load_sweep_config",
            "_compose_config_from_defaults_list",
        ):
            private_api.read(_HYDRA, ConfigLoaderImpl, name)
        super().__init__(search_path)
        repository = _Repository(search_path, primary, arguments)
        private_api.write(_HYDRA, self, "repository", repository)
        # The options in `hydra.searchpath` must be known before the file's choices are read.
        paths = [word for word in arguments if word.lstrip("+").startswith("hydra.searchpath=")]
        _, searched = self._parse_overrides_and_create_caching_repo(primary, paths)
        private_api.write(_HYDRA, repository, "sources", searched.get_sources())
        repository.translates = True

        # These keys of Hydra's section, such as the folder, are settled only after composing.
        self.hydra_settings: dict[str, Any] = {}
        self._kept: dict[tuple[RunMode, tuple[str, ...]], DictConfig] = {}
        self._kept_jobs: dict[tuple[str, ...], DictConfig] = {}
        # The rest describes the config that is being composed.
        self._typed: list[str] = []  # the keys on the command line
        self._origins: dict[str, str] = {}  # the file that has set each of the other keys
        self._replaced: dict[str, list[str]] = {}  # by file, the keys that a later option undid

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the kept configs, since a launcher pickles the loader for every job."""
        return vars(self) | {"_kept": {}, "_kept_jobs": {}}

    def keep(self, primary: str | None, overrides: list[str], mode: RunMode) -> DictConfig:
        """Compose a config, and keep it for when Hydra asks."""
        composed = self.load_configuration(primary, overrides, mode)
        self._kept[mode, tuple(overrides)] = composed
        return composed

    def keep_job(self, sweep: DictConfig, overrides: list[str]) -> DictConfig:
        """Compose the config of a sweep's job, and keep it for when the launcher asks."""
        composed = self.load_sweep_config(sweep, overrides)
        self._kept_jobs[tuple(overrides)] = composed
        return composed

    def apply_hydra_settings(self, composed: DictConfig) -> None:
        OmegaConf.set_readonly(composed.hydra, False)  # Hydra locks its section at each use.
        for key, value in self.hydra_settings.items():
            OmegaConf.update(composed.hydra, key, value, force_add=True)

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        composed = self._kept_jobs.get(tuple(sweep_overrides))
        if composed is None:
            return super().load_sweep_config(master_config, sweep_overrides)
        OmegaConf.copy_cache(master_config, composed)
        self.apply_hydra_settings(composed)
        return composed

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        # It is handed back only once, as `hydra.verbose` asks again and takes the answer apart.
        composed = self._kept.pop((run_mode, tuple(overrides)), None)
        if composed is None:
            self._note_typed_keys(overrides)
            try:
                composed = super().load_configuration(
                    config_name, overrides, run_mode, from_shell, validate_sweep_overrides
                )
            except HydraException as error:
                self._raise_for_user_file(error)
                raise
            self._note_file_keys(composed)
        self.apply_hydra_settings(composed)
        return composed

    def _note_typed_keys(self, overrides: list[str]) -> None:
        keys = [typed_key(override) for override in overrides]
        self._typed = [_SECTION_OF.get(key, key).lstrip("+~") for key in keys]
        if TEXT_OVERRIDE in keys:
            self._typed.append("data.text")

    def _raise_for_user_file(self, error: HydraException) -> None:
        """Name the file if the error is in a user's. Hydra leaves out the folder that it is in."""
        message = short_message(error)
        place = re.match(r"In '(.+?)': ", message)
        if place is None:
            return
        loaded = self.repository.load_config(place[1])
        if isinstance(loaded, _UserFile):
            raise ConfigError(f"{loaded.file}: {message[place.end() :]}") from error

    def _note_file_keys(self, composed: DictConfig) -> None:
        """Leave notes in Hydra's section, where they reach the job under any launcher."""
        changed: dict[str, list[str]] = {}
        for key, file in self._origins.items():
            if key not in self._typed and "${" not in key:
                changed.setdefault(file, []).append(key)
        with open_dict(composed.hydra.runtime) as runtime:
            if changed:
                runtime["set_in"] = changed
            if self._replaced:
                runtime["replaced_in"] = self._replaced

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        layers = [self._layer(default, repo) for default in defaults]
        if "data.text" in self._typed and "data" not in self._typed:  # It replaces a file's choice.
            layers = [layer for layer in layers if layer.default.override_key != "data"]
        self._origins = {}
        self._replaced = {}
        if any(layer.file for layer in layers):
            for section in DECIDING_KEYS:
                self._let_last_choice_win(section, layers)
        composed = OmegaConf.create()
        with flag_override(composed, "no_deepcopy_set_nodes", True):
            for file, neighbours in groupby(layers, key=lambda layer: layer.file):
                contents = [layer.config for layer in neighbours]
                if file is None:
                    # Each call ends with a walk over the whole config, so one call takes them all.
                    composed.merge_with(*contents)
                    continue
                for content in contents:
                    self._merge_user_file(composed, file, content)
        return composed

    def _merge_user_file(self, composed: DictConfig, file: str, content: dict[Any, Any]) -> None:
        with user_yaml.naming(file), config_errors():
            composed.merge_with(content)
        for key, value in settings_in(content):
            self._origins.pop(key, None)
            is_default = key in _DEFAULT_VALUES and value == _DEFAULT_VALUES[key]
            if key.partition(".")[0] != "hydra" and not is_default:
                self._origins[key] = file
            if value == MISSING and key in _DEFAULT_VALUES:  # The merge has kept the default.
                OmegaConf.update(composed, key, MISSING, merge=False)

    def _layer(self, default: ResultDefault, repo: IConfigRepository) -> _Layer:
        loaded = repo.load_config(str(default.config_path))
        if not isinstance(loaded, _UserFile):
            return _Layer(default, self._load_single_config(default, repo).config)
        with user_yaml.naming(loaded.file):
            written = YamlValue(OmegaConf.to_container(loaded.config), loaded.spelling)
            content = user_yaml.checked(written, default.package or "")
            if default.package and loaded.chooses:
                raise ConfigError(f"it chooses options, so it cannot go under '{default.package}'.")
            if "searchpath" in content.get("hydra", {}) and not default.primary:
                raise ConfigError("hydra.searchpath can be set only in the primary config.")
        return _Layer(default, content, loaded.file)

    def _let_last_choice_win(self, section: str, layers: list[_Layer]) -> None:
        """Drop from the user's files what would undo the last choice of an option for `section`."""
        earlier = layers
        chooser = None  # the config that has made the choice, or None for the command line
        if section not in self._typed and f"{section}.text" not in self._typed:
            prefix = f"{_CHOICES}/{section}-"
            choices = [index for index, layer in enumerate(layers) if layer.path.startswith(prefix)]
            if not choices:
                return
            earlier = layers[: choices[-1]]
            chooser = layers[choices[-1]].default.parent

        option = _merged_options(section, layers)
        for layer in earlier:
            if layer.file and layer.path != chooser and not layer.is_option_of(section):
                for key in user_yaml.drop_earlier_choice(layer.config, section, option):
                    self._replaced.setdefault(layer.file, []).append(key)
        if chooser and any(DEFAULTS[section].get(key) != option[key] for key in option):
            chooser_file = next(layer.file for layer in layers if layer.path == chooser)
            self._origins[section] = str(chooser_file)


def _merged_options(section: str, layers: list[_Layer]) -> Any:
    """Return the settings of the options that are chosen for `section`, as one dict."""
    merged = OmegaConf.create()
    for layer in layers:
        if layer.is_option_of(section):
            merged.merge_with(OmegaConf.create(layer.config)[section])
    return OmegaConf.to_container(merged)
