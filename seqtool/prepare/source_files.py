"""A saved model carries its source's config and tokenizer files, changed only where it changed.

transformers would write them anew, in its own version's spelling. An older version then misreads
some values, such as `rope_theta`, and the tokenizer's file may lose rules that its class ignores.
"""

from __future__ import annotations

import copy
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from seqtool.data.tokenizer_loading import with_present_rules
from seqtool.models.hub import CONFIG_FILE, GENERATION_CONFIG_FILE, TOKENIZER_CONFIG_FILE
from seqtool.models.source import ModelSource
from seqtool.types import TokenizerInfo

_TEMPLATE = "chat_template.jinja"
_TOKENIZER_FILES = (
    TOKENIZER_CONFIG_FILE,
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    _TEMPLATE,
    "additional_chat_templates/*.jinja",
)
_PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")
_DTYPE_KEYS = ("dtype", "torch_dtype")


class SourceFiles:
    """SourceFiles holds the small files of the model that a saved model comes from.

    They are read at once, since their folder may be gone by the time that a run saves. Those of a
    Hub model come from the cache, so they are complete only once the model has loaded.
    """

    def __init__(self, source: ModelSource, vocabulary: TokenizerInfo) -> None:
        config_file = source.config_file()
        self._config = _read(config_file)
        self._generation = _read(source.generation_file())
        self._is_local = source.weights.is_local
        self._overrides = source.settings.config
        self._tokenizer = vocabulary.tokenizer
        self._folder = config_file.parent if config_file else None
        self._tokenizer_files = _tokenizer_files(vocabulary, self._folder)

    def digest(self) -> str:
        """Hash what a model's fingerprint leaves out: its tokenizer and generation files."""
        digest = xxhash.xxh3_64()
        if self._is_local:  # A Hub model's commit covers this file, which may not be cached yet.
            digest.update(self._generation or b"")
        for name, content in sorted(self._tokenizer_files.items()):
            digest.update(name.encode() + content)
        return digest.hexdigest()

    def has_config_keys(self, folder: Path) -> bool:
        """Tell whether any config.json in `folder` has all the keys that the source's has."""
        saved = _read(folder / CONFIG_FILE)
        if saved is None or self._config is None:
            return True
        return bool(json.loads(self._config).keys() <= json.loads(saved).keys())

    def restore_config(self, config: Any, folder: Path) -> None:
        """Replace the config.json that transformers wrote of `config` by the source's, updated."""
        file = folder / CONFIG_FILE
        written = json.loads(file.read_bytes())
        values = self._updated_config(type(config), written)
        if values is None:
            values = written
            _spell_rope_as_before(values, written.get("rope_parameters"))
        file.write_bytes(_encoded(values, self._config))

    def write_companions(self, generation: Any, folder: Path) -> None:
        """Write the generation settings, the processor, and the tokenizer with its template."""
        files = dict(self._tokenizer_files)
        if generation is not None:
            files[GENERATION_CONFIG_FILE] = self._generation_settings(generation)
        if self._tokenizer is not None and not self._is_beside_own_config(folder):
            files[TOKENIZER_CONFIG_FILE] = _with_class(
                files.get(TOKENIZER_CONFIG_FILE), self._tokenizer
            )
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def _is_beside_own_config(self, folder: Path) -> bool:
        """Tell whether the tokenizer will get its class from the same model type as before."""
        origin = getattr(self._tokenizer, "source_folder", None)
        if origin is None or self._folder is None or not (folder / CONFIG_FILE).is_file():
            return False
        return Path(origin).resolve() == self._folder.resolve()

    def _updated_config(self, config_class: Any, written: dict[str, Any]) -> dict[str, Any] | None:
        """Return the source's values with the model's changes, if they read back as `written`."""
        if self._config is None:
            return None
        values = json.loads(self._config)
        if values.get("model_type") != written.get("model_type"):
            return None
        try:
            _apply_changes(values, _as_written(config_class, values), written)
            _apply_overrides(values, self._overrides)
            read_back = _as_written(config_class, values)
            wanted = _as_written(config_class, written)
        except Exception:  # Each architecture has checks and errors of its own.
            return None
        if _differs(read_back, wanted, values):
            return None
        _set_dtype(values, written.get("dtype") or "float32")
        return dict(values)

    def _generation_settings(self, generation: Any) -> bytes:
        """Return the source's generation_config.json, with the changes that `generation` has."""
        written = json.loads(generation.to_json_string())
        if self._generation is None:
            return _encoded(written, None)
        try:
            values = json.loads(self._generation)
            _apply_changes(values, _as_written(type(generation), values), written)
        except (TypeError, ValueError):  # A model that starts at random does not read the file.
            return _encoded(written, None)
        return _encoded(values, self._generation)


def _read(file: Path | None) -> bytes | None:
    if file is None or not file.is_file():
        return None
    return file.read_bytes()


def _encoded(values: dict[str, Any], source: bytes | None) -> bytes:
    """Encode `values` as JSON. If the `source` file has just these values, its bytes are kept."""
    if source is not None and json.loads(source) == values:
        return source
    return (json.dumps(values, indent=2, ensure_ascii=False) + "\n").encode()


def _as_written(config_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Return what transformers would write of a config that it had read from `values`."""
    return dict(json.loads(config_class.from_dict(copy.deepcopy(values)).to_json_string()))


def _apply_changes(values: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """Change `values` where `after` differs from `before`. Those are in transformers' spelling."""
    for key in before.keys() - after.keys():
        values.pop(key, None)
    for key, value in after.items():
        if key in _DTYPE_KEYS or (key in before and before[key] == value):
            continue
        is_nested = isinstance(value, dict) and isinstance(before.get(key), dict)
        if key == "rope_parameters" and key not in values:
            _spell_rope_as_before(values, value)
        elif is_nested and isinstance(values.get(key), dict):
            _apply_changes(values[key], before[key], value)
        elif is_nested and key == "text_config":  # Older files have its keys at the top.
            _apply_changes(values, before[key], value)
        else:
            values[key] = copy.deepcopy(value)


def _apply_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Apply `model.config`, which may set a key that transformers writes under another name."""
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(values.get(key), dict):
            _apply_overrides(values[key], value)
        elif key in values and not isinstance(value, Mapping) and values[key] != value:
            values[key] = value


def _spell_rope_as_before(values: dict[str, Any], rope: Any) -> None:
    """Give RoPE's settings the names that transformers 4 knows. Version 5 reads them too."""
    if not isinstance(rope, dict) or "rope_theta" not in rope:  # They may differ by layer.
        return
    scaling = dict(rope)
    values["rope_theta"] = scaling.pop("rope_theta")
    if "rope_parameters" in values and scaling == {"rope_type": "default"}:
        return
    if "rope_parameters" in values:  # Version 5 takes `rope_scaling` in its place, so it is whole.
        values["rope_scaling"] = dict(rope)
    elif scaling != {"rope_type": "default"} or values.get("rope_scaling"):
        values["rope_scaling"] = scaling


def _differs(read_back: Any, wanted: Any, values: dict[str, Any]) -> bool:
    """Tell whether two configs differ in more than dtypes and the older names in `values`."""
    if not (isinstance(read_back, dict) and isinstance(wanted, dict)):
        return bool(read_back != wanted)
    for key in read_back.keys() | wanted.keys():
        if key in _DTYPE_KEYS or (key not in wanted and key in values):
            continue
        if _differs(read_back.get(key), wanted.get(key), values):
            return True
    return False


def _set_dtype(values: dict[str, Any], dtype: str, is_outer: bool = True) -> None:
    """State the dtype under the keys that the config has, also in its nested configs."""
    keys = [key for key in _DTYPE_KEYS if key in values]
    if is_outer and not keys and dtype != "float32":
        keys = list(_DTYPE_KEYS)
    for key in keys:
        values[key] = dtype
    for key, part in values.items():
        if isinstance(part, dict) and key.endswith("config") and key != "quantization_config":
            _set_dtype(part, dtype, is_outer=False)


def _tokenizer_files(vocabulary: TokenizerInfo, model_folder: Path | None) -> dict[str, bytes]:
    """Return the files of the tokenizer and any processor, with the template that the run uses."""
    tokenizer = vocabulary.tokenizer
    if tokenizer is None:
        return {}
    origin = getattr(tokenizer, "source_folder", None)
    if origin is None:
        return _rebuilt_files(tokenizer)
    files = _files_in(Path(origin), (*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()))
    files = with_present_rules(tokenizer, files)
    if model_folder is not None:
        files |= _files_in(model_folder, _PROCESSOR_FILES)
    if isinstance(tokenizer.chat_template, str):  # Several templates can only be the files' own.
        _set_template(files, tokenizer.chat_template)
    return files


def _files_in(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    """Read the files that match, and the folder's code if one of them names a class in it."""
    files = {}
    for pattern in patterns:
        for file in folder.glob(pattern):
            if file.is_file():
                files[file.relative_to(folder).as_posix()] = file.read_bytes()
    if any(name.endswith("config.json") and b'"auto_map"' in files[name] for name in files):
        files |= _files_in(folder, ("*.py",))
    return files


def _rebuilt_files(tokenizer: Any) -> dict[str, bytes]:
    """Save a tokenizer that has no files to carry, as one that was rebuilt from a GGUF file."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = _files_in(Path(folder), _TOKENIZER_FILES)
    settings = json.loads(files[TOKENIZER_CONFIG_FILE])
    settings["tokenizer_class"] = _class_name(tokenizer)
    return files | {TOKENIZER_CONFIG_FILE: _encoded(settings, None)}


def _set_template(files: dict[str, bytes], template: str) -> None:
    """Put `template` in each place that has one, or else in a file of its own."""
    has_place = "chat_template.json" in files
    for name in (TOKENIZER_CONFIG_FILE, "processor_config.json", "chat_template.json"):
        settings = json.loads(files.get(name, b"{}"))
        if settings.get("chat_template") is not None:
            files[name] = _encoded(settings | {"chat_template": template}, files[name])
            if name == TOKENIZER_CONFIG_FILE:
                has_place = True
    if _TEMPLATE in files or not has_place:
        files[_TEMPLATE] = template.encode()
    for name in list(files):
        if name.startswith("additional_chat_templates/"):
            del files[name]


def _with_class(source: bytes | None, tokenizer: Any) -> bytes:
    """Name the class in tokenizer_config.json, where config.json is absent or implies another."""
    settings = json.loads(source or b"{}")
    if not settings.get("tokenizer_class") and "auto_map" not in settings:
        settings = tokenizer.special_tokens_map | settings
        settings["tokenizer_class"] = _class_name(tokenizer)
    return _encoded(settings, source)


def _class_name(tokenizer: Any) -> str:
    """Return the name under which transformers 4 and 5 both know the tokenizer's class."""
    return type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
