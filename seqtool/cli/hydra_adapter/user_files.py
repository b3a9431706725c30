"""The two hooks in Hydra that a user's YAML files pass through.

`_Repository` reads them, and turns each choice such as `model: gpt2` into an override of the
packaged defaults list. `UserFileLoader` merges them, checks their keys, and notes which file each
setting came from. cli/user_yaml.py has the rules for both.
"""

from __future__ import annotations

import copy
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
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
from omegaconf import MISSING, DictConfig, OmegaConf, flag_override, open_dict

from seqtool.cli import stored_config, user_yaml
from seqtool.cli.hydra_adapter.messages import config_errors, short_message
from seqtool.cli.overrides import TEXT_OVERRIDE, typed_key
from seqtool.cli.user_yaml import DECIDING_KEYS, DEFAULTS, group_of, override_key, settings_in
from seqtool.errors import ConfigError

PACKAGED = "_packaged"  # conf/config.yaml, under a name that a user's config.yaml does not hide
_CHOICES = "_choice"  # a group whose options each override one entry of the defaults list
_GLOBAL = "_global_"
_SECTION_OF = {override_key(section): section for section in DECIDING_KEYS}


@dataclass
class _UserFile(ConfigResult):
    file: str = ""  # as messages name it
    spelled: Any = None  # its content with each value as text
    chooses: bool = False  # whether it has a key such as `model: gpt2`


class _Repository(ConfigRepository):
    def __init__(self, search_path: ConfigSearchPath, primary: str, typed: Sequence[str]) -> None:
        super().__init__(search_path)
        self.primary = primary
        self.typed = [override.partition("=")[0].lstrip("+~") for override in typed]
        self.translates = False

    def __deepcopy__(self, memo: Any) -> _Repository:
        """A deep copy would have a ConfigStore of its own, and miss what a file registers."""
        return copy.copy(self)

    def load_config(self, config_path: str) -> ConfigResult | None:
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None or source.scheme() != "file":
            return super().load_config(config_path)
        path = Path(source.path, ConfigSource._normalize_file_name(config_path))
        file = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
        with user_yaml.naming(file), config_errors(ValueError, OSError):
            try:
                text = path.read_text("utf-8-sig")
            except UnicodeDecodeError:
                raise ConfigError("it is not in UTF-8. Save it in that encoding.") from None
            spelled = yaml.load(text, yaml.BaseLoader)
            if spelled and not isinstance(spelled, dict):
                raise ConfigError("it must hold settings, such as `model: gpt2`.")
            loaded = _UserFile(**vars(super().load_config(config_path)), file=file, spelled=spelled)
            loaded.header = ConfigSource._get_header_dict(text)  # Hydra misses it after a BOM
            is_primary = config_path.removesuffix(".yaml") == self.primary
            if self._is_stored(Path(source.path), config_path):
                self._remove_code(loaded, is_primary)
            folder, package = config_path.rpartition("/")[0], loaded.header["package"]
            is_global = package == _GLOBAL or (package is None and (is_primary or not folder))
            # An option is read while the defaults list is, too late to choose another option.
            is_option = not is_primary and folder.partition("/")[0] in DECIDING_KEYS
            if is_global and not is_option and self.translates:
                self._translate(loaded, config_path, is_primary)
        return loaded

    def _is_stored(self, root: Path, config_path: str) -> bool:
        """Whatever Hydra finds beside a stored config has come with it."""
        if stored_config.is_record_folder(root):
            return True
        files = (
            root / f"{name.removesuffix('.yaml')}.yaml" for name in (config_path, self.primary)
        )
        return any(file.is_file() and stored_config.is_stored(file) for file in files)

    def _remove_code(self, loaded: _UserFile, is_primary: bool) -> None:
        if not is_primary or loaded.defaults_list:
            raise ConfigError(
                "a stored config runs no code, so it cannot bring in other files or options. "
                "If you trust them, copy them to a folder of your own, and name that one."
            )
        if loaded.header["package"] not in (None, _GLOBAL):  # It would hide where its keys go.
            raise ConfigError("a stored config runs no code, so it cannot have a `@package` line.")
        content: Any = OmegaConf.to_container(loaded.config)
        if stored_config.is_record_folder(Path(loaded.file).parent):
            user_yaml.as_repeat(content, Path(loaded.file).parent)
        loaded.config = OmegaConf.create(stored_config.without_code(content, self.typed))
        loaded.spelled = (loaded.spelled or {}) | {"output": content.get("output")}

    def _translate(self, loaded: _UserFile, config_path: str, is_primary: bool) -> None:
        """Put the packaged config first, and a choice's override wherever the file makes one.

        Each override is a config of its own, since among siblings the last one wins. A file's own
        overrides would win over all that follows it, such as `+experiment=`.
        """
        content: Any = OmegaConf.to_container(loaded.config)
        own: list[InputDefault] = []
        for key in [key for key in content if user_yaml.is_choice(key, content[key])]:
            value = content.pop(key)
            given = loaded.spelled.get(key, value) if isinstance(value, int | float) else value
            own.append(_choice(key, user_yaml.option_for(key, given, self)))
        loaded.chooses = bool(own)
        own.append(ConfigDefault(path="_self_"))
        entries: list[InputDefault] = [ConfigDefault(path=f"/{PACKAGED}")] if is_primary else []
        overrides = []  # Hydra wants them last
        for entry in loaded.defaults_list or ():
            if entry.is_self():
                entries, own = entries + own, []
            elif isinstance(entry, GroupDefault) and (section := self._section(entry, config_path)):
                entries.append(_choice(section, self._option(section, entry)))
            elif entry.is_override():
                overrides.append(entry)
            elif not self._is_packaged(entry, config_path):
                entries.append(entry)
        loaded.config, loaded.defaults_list = OmegaConf.create(content), entries + own + overrides
        if is_primary:
            loaded.header["package"] = _GLOBAL

    def _section(self, entry: GroupDefault, config_path: str) -> str | None:
        """The section that the entry chooses an option for, if it is one of seqtool's."""
        group, folder = str(entry.group), config_path.rpartition("/")[0]
        if folder and not group.startswith("/") and self.group_exists(f"{folder}/{group}"):
            return None
        group = group.lstrip("/")
        key = group if entry.package in (None, group) else f"{group}@{entry.package}"
        return key if key in DECIDING_KEYS else _SECTION_OF.get(key)

    def _option(self, section: str, entry: GroupDefault) -> Any:
        """What Hydra itself can find stays as it is."""
        value = entry.value
        names = value if isinstance(value, list) else [value]
        known = all(self.config_exists(f"{group_of(section)}/{name}") for name in names)
        is_other_choice = re.fullmatch(r"\$\{[\w/@]+\}", str(value))
        if is_other_choice or (known and (section != "task" or len(names) == 1)):
            return value
        return user_yaml.option_for(section, value, self)

    def _is_packaged(self, entry: InputDefault, config_path: str) -> bool:
        """The packaged config and its schema are there already, and would reset what follows."""
        if not isinstance(entry, ConfigDefault) or entry.package not in (None, _GLOBAL):
            return False
        name = str(entry.path).removeprefix("/").removesuffix(".yaml")
        folder = "" if str(entry.path).startswith("/") else config_path.rpartition("/")[0]
        if folder and self.config_exists(f"{folder}/{name}"):
            return False
        source = self._find_object_source(name, ObjectType.CONFIG)
        is_users = source is not None and source.scheme() == "file"
        return name in ("config", "schema") and (not is_users or name == config_path)


def _choice(section: str, option: Any) -> ConfigDefault:
    name = f"{section}-{zlib.crc32(ascii(option).encode()):08x}"
    content = {"defaults": [{f"override /{override_key(section)}": option}]}
    ConfigStore.instance().store(name, content, _CHOICES, package=_GLOBAL)
    return ConfigDefault(path=f"/{_CHOICES}/{name}")


@dataclass
class _Layer:
    """One entry of the final defaults list."""

    default: ResultDefault
    config: Any  # a DictConfig, or for a user's file a dict
    file: str | None = None

    @property
    def path(self) -> str:
        return str(self.default.config_path)

    def is_option_of(self, section: str) -> bool:
        is_placed = self.default.package in (section, "") and section in self.config
        is_text = section == "data" and self.path.startswith("_text/")
        return is_placed and (is_text or self.path.startswith(f"{group_of(section)}/"))


class UserFileLoader(ConfigLoaderImpl):
    def __init__(self, search_path: ConfigSearchPath, name: str, typed: Sequence[str]) -> None:
        super().__init__(search_path)
        repository = self.repository = _Repository(search_path, name.removesuffix(".yaml"), typed)
        # The options in `hydra.searchpath` must be known before the file's choices are read.
        more = [each for each in typed if each.lstrip("+").startswith("hydra.searchpath=")]
        _, searched = self._parse_overrides_and_create_caching_repo(name, more)
        repository.sources, repository.translates = searched.get_sources(), True
        self._typed: list[str] = []  # the keys on the command line
        self._origins: dict[str, str] = {}  # the file that has set each of the other keys
        self._replaced: dict[str, list[str]] = {}  # by file, the keys that a later option undid

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> DictConfig:
        keys = [typed_key(each) for each in overrides]
        self._typed = [_SECTION_OF.get(key, key).lstrip("+~") for key in keys]
        if TEXT_OVERRIDE in keys:
            self._typed.append("data.text")
        try:
            composed = super().load_configuration(config_name, overrides, *args, **kwargs)
        except HydraException as error:  # Hydra names a config, but not the folder that it is in
            place = re.match(r"In '(.+?)': ", message := short_message(error))
            if place and isinstance(loaded := self.repository.load_config(place[1]), _UserFile):
                raise ConfigError(f"{loaded.file}: {message[place.end() :]}") from error
            raise
        by_file: dict[str, list[str]] = {}
        for key, file in self._origins.items():
            if key not in self._typed and "${" not in key:
                by_file.setdefault(file, []).append(key)
        with open_dict(composed.hydra.runtime):
            notes = {"set_in": by_file, "replaced_in": self._replaced}
            composed.hydra.runtime.update({name: keys for name, keys in notes.items() if keys})
        return composed

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        layers = [self._layer(default, repo) for default in defaults]
        if "data.text" in self._typed and "data" not in self._typed:  # it replaces a file's choice
            layers = [each for each in layers if each.default.override_key != "data"]
        self._origins, self._replaced = {}, {}
        for section in DECIDING_KEYS if any(layer.file for layer in layers) else ():
            self._let_last_choice_win(section, layers)
        composed = OmegaConf.create()
        usual = dict(settings_in(DEFAULTS))
        with flag_override(composed, "no_deepcopy_set_nodes", True):
            for layer in layers:
                if layer.file is None:
                    composed.merge_with(layer.config)
                    continue
                with user_yaml.naming(layer.file), config_errors():
                    composed.merge_with(layer.config)
                for key, value in settings_in(layer.config):
                    self._origins.pop(key, None)
                    if key.partition(".")[0] != "hydra" and value != usual.get(key, usual):
                        self._origins[key] = layer.file
                    if value == MISSING and key in usual:  # a merge would keep the default
                        OmegaConf.update(composed, key, MISSING, merge=False)
        return composed

    def _layer(self, default: ResultDefault, repo: IConfigRepository) -> _Layer:
        loaded = repo.load_config(str(default.config_path))
        if not isinstance(loaded, _UserFile):
            return _Layer(default, self._load_single_config(default, repo).config)
        with user_yaml.naming(loaded.file):
            content: Any = OmegaConf.to_container(loaded.config)
            content = user_yaml.checked(content, loaded.spelled, default.package or "")
            if default.package and loaded.chooses:
                raise ConfigError(f"it chooses options, so it cannot go under '{default.package}'.")
            if "searchpath" in content.get("hydra", {}) and not default.primary:
                raise ConfigError("hydra.searchpath can be set only in the primary config.")
        return _Layer(default, content, loaded.file)

    def _let_last_choice_win(self, section: str, layers: list[_Layer]) -> None:
        marks = [each for each in layers if each.path.startswith(f"{_CHOICES}/{section}-")]
        if section in self._typed or f"{section}.text" in self._typed:
            earlier, chooser = layers, None
        elif marks:
            last = next(at for at, each in enumerate(layers) if each is marks[-1])
            earlier, chooser = layers[:last], marks[-1].default.parent
        else:
            return
        options = [each for each in layers if each.is_option_of(section)]
        option: Any = OmegaConf.to_container(
            OmegaConf.merge({}, *(OmegaConf.create(each.config)[section] for each in options))
        )
        for layer in earlier:
            if layer.file and layer.path != chooser and not layer.is_option_of(section):
                for key in user_yaml.give_way(layer.config, section, option):
                    self._replaced.setdefault(layer.file, []).append(key)
        if chooser and any(DEFAULTS[section].get(key) != option[key] for key in option):
            self._origins[section] = next(str(each.file) for each in layers if each.path == chooser)
