"""Expand `model=run/checkpoints/*` to the checkpoints that it matches, in step order."""

from __future__ import annotations

import glob
import math
import os
import re
from pathlib import Path

from seqtool.cli.grammar import filled_items, quoted, unquoted
from seqtool.cli.overrides import rewrite
from seqtool.cli.values import Groups
from seqtool.errors import ConfigError, counted
from seqtool.models.preview import holds_weights_file, step_of
from seqtool.models.training_place import CHECKPOINT_NAME
from seqtool.runs.outputs import CHECKPOINT_RECORD, is_set_aside

MODEL_KEYS = (
    "model",
    "model.path",
    "model.adapter",
    "reference",
    "reference.path",
    "reference.adapter",
)
_MODEL_FILES = ("config.json", "adapter_config.json", "trainer_state.json", CHECKPOINT_RECORD)
_WILDCARD = re.compile(r"[*?\[]")


def has_model_glob(argument: str) -> bool:
    """Tell whether a `key=value` argument names models by a glob."""
    key, _, value = argument.lstrip("+").partition("=")
    if key not in MODEL_KEYS or not is_glob(value):
        return False
    return any(is_glob(item) for item in _items(value))


def expand_globs(argument: str, groups: Groups, sweeping: bool) -> str:
    """Return an override that sweeps over all the models that `argument` names or matches."""
    key, _, value = argument.lstrip("+").partition("=")
    paths = []
    for item in _items(value):
        if not is_glob(item):
            paths.append(item)
            continue
        matches = _checkpoints(key, item)
        if not sweeping:
            raise ConfigError(
                f"{key}: {item} matches {counted(len(matches), 'checkpoint')}. "
                f"To run each, add -m. Or name one, as in {key}={matches[-1]}"
            )
        paths += matches

    hydra_key = key
    values: dict[str, str] = {}  # by real path, so that no model is scored twice
    for path in map(_link_target, paths):
        # Unlike a group, a setting such as model.path would find interpolations in a path.
        typed = quoted(path) if "." in key and "/" in path else path
        hydra_key, _, hydra_value = rewrite(f"{key}={typed}", groups, sweeping=False).partition("=")
        values.setdefault(real_path(path), hydra_value)
    return f"{hydra_key}={','.join(values.values())}"


def is_glob(text: str) -> bool:
    return bool(_WILDCARD.search(text)) and not os.path.exists(os.path.expanduser(text))


def real_path(path: str) -> str:
    """Return one spelling for a path, whether it still exists or not. A preset's name stays."""
    if "/" not in path:
        return path
    return os.path.realpath(os.path.expanduser(path))


def _items(value: str) -> list[str]:
    """Split a value at its commas, unless the whole matches folders whose names hold a comma."""
    if _matches(value):
        return [unquoted(value)]
    return [unquoted(item) for item in filled_items(value)]


def _link_target(name: str) -> str:
    """Follow a link such as `best`, since it may point to other weights when the sweep is rerun."""
    path = os.path.expanduser(name).rstrip("/")
    if "/" not in path or not os.path.islink(path) or not os.path.isdir(path):
        return name
    target = os.path.realpath(path)
    if os.path.isabs(path):
        return target
    return f"./{os.path.relpath(target)}"


def _matches(pattern: str) -> list[str]:
    """Return a glob's matches. A real folder's name, such as `run[1]`, is taken literally."""
    parts = os.path.expanduser(pattern).rstrip("/").split("/")
    literal_parts = 0
    for count in range(1, len(parts)):
        if os.path.isdir("/".join(parts[:count]) or "/"):
            literal_parts = count
    start = [glob.escape(part) for part in parts[:literal_parts]]
    return glob.glob("/".join(start + parts[literal_parts:]), recursive=True)


def _checkpoints(key: str, pattern: str) -> list[str]:
    """Return the models that a glob matches, in step order. It is refused if there are none."""
    matches = _matches(pattern)
    if not matches:
        raise ConfigError(f"{key}: nothing matches {pattern}")
    models = [path for path in matches if _holds_model(path)]
    if models:
        return [_as_path(path) for path in sorted(models, key=_step_order)]
    advice = ""
    for match in matches:
        if any(_holds_model(path) for path in glob.glob(f"{glob.escape(match)}/*")):
            advice = f" Did you mean {pattern.rstrip('/')}/* ?"
    names = ", ".join(sorted(Path(path).name for path in matches)[:5])
    raise ConfigError(f"{key}: {pattern} matches no checkpoint or model, only {names}.{advice}")


def _as_path(match: str) -> str:
    """Spell a match so that it cannot be taken for a preset, a home folder or a quoted text."""
    if "/" in match and not match.startswith(("'", '"', "~")):
        return match
    return f"./{match}"


def _holds_model(path: str) -> bool:
    """Tell whether a match is a model. A broken checkpoint is one, so that its job fails aloud."""
    if holds_weights_file(path):
        return True
    folder = Path(path)
    is_unfinished = folder.name.startswith((".", "tmp-checkpoint-"))
    # A run sets aside what is damaged or replaced. Its `.weights` folders are good models.
    is_discarded = is_set_aside(folder) and folder.suffix != ".weights"
    if is_unfinished or is_discarded or not folder.is_dir():
        return False
    if CHECKPOINT_NAME.fullmatch(folder.name):
        return True
    return any((folder / name).is_file() for name in _MODEL_FILES)


def _step_order(path: str) -> tuple[list[str | int], float, list[str | int]]:
    """Sort by run, then by step. Folders with no step come last, by the numbers in their names."""
    parent, name = os.path.split(path)
    named_step = CHECKPOINT_NAME.fullmatch(name)
    step = int(named_step[1]) if named_step else step_of(path)
    return _natural_order(parent), math.inf if step is None else step, _natural_order(name)


def _natural_order(text: str) -> list[str | int]:
    """Put `run-2` before `run-10`. The split gives text and digits in turn."""
    parts = re.split(r"(\d+)", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
