"""`model=run/checkpoints/*`: from a glob to the checkpoints that it matches, in step order."""

from __future__ import annotations

import glob
import math
import os
import re
from pathlib import Path

from hydra.core.config_loader import ConfigLoader

from seqtool.cli.overrides import filled_items, quoted, rewrite, unquoted
from seqtool.config import ModelConfig
from seqtool.errors import ConfigError, counted
from seqtool.models.gguf_file import is_gguf
from seqtool.models.training_place import CHECKPOINT_NAME, training_place
from seqtool.runs.outputs import is_set_aside

MODEL_KEYS = [
    f"{whose}{key}" for whose in ("model", "reference") for key in ("", ".path", ".adapter")
]
_MODEL_FILES = ("config.json", "adapter_config.json", "trainer_state.json", "progress.json")
_WILDCARD = re.compile(r"[*?\[]")


def expand_globs(argument: str, loader: ConfigLoader, sweeping: bool) -> str | None:
    """An override that sweeps over all the matches. None if `argument` has no glob of models."""
    spelled, _, value = argument.partition("=")
    key = spelled.lstrip("+")
    if key not in MODEL_KEYS or not is_glob(value):
        return None
    # A folder's name may hold a comma.
    items = [value] if _matches(value) else filled_items(value)
    if not any(is_glob(unquoted(item)) for item in items):
        return None
    overrides: dict[str, str] = {}  # by real path, so that no model is scored twice
    for item in items:
        paths = [pattern := unquoted(item)]
        if is_glob(pattern):
            paths = _checkpoints(key, pattern)
            if not sweeping:
                raise ConfigError(
                    f"{key}: {pattern} matches {counted(len(paths), 'checkpoint')}. "
                    f"To run each, add -m. Or name one, as in {key}={paths[-1]}"
                )
        for path in map(_link_target, paths):
            own = rewrite(
                f"{key}={quoted(path) if '.' in key and '/' in path else path}", loader, False
            )
            overrides.setdefault(real_path(path), own)
    targets, _, values = zip(*(each.partition("=") for each in overrides.values()), strict=True)
    return f"{targets[0]}={','.join(values)}"


def real_path(given: str) -> str:
    """One spelling for a path, whether it still exists or not. A preset's name stays as it is."""
    return os.path.realpath(os.path.expanduser(given)) if "/" in given else given


def _link_target(given: str) -> str:
    """Follow a link such as `best`, since it may point to other weights when the sweep is rerun."""
    path = os.path.expanduser(given).rstrip("/")
    if "/" not in path or not os.path.islink(path) or not os.path.isdir(path):
        return given
    target = os.path.realpath(path)
    return target if os.path.isabs(path) else f"./{os.path.relpath(target)}"


def is_glob(text: str) -> bool:
    return bool(_WILDCARD.search(text)) and not os.path.exists(os.path.expanduser(text))


def _matches(pattern: str) -> list[str]:
    """A real folder's name, such as `run[1]`, wins over the pattern that it looks like."""
    parts = os.path.expanduser(pattern).rstrip("/").split("/")
    real = max(n for n in range(len(parts)) if n == 0 or os.path.isdir("/".join(parts[:n]) or "/"))
    return glob.glob("/".join([*map(glob.escape, parts[:real]), *parts[real:]]), recursive=True)


def _checkpoints(key: str, pattern: str) -> list[str]:
    matches = _matches(pattern)
    if paths := sorted(filter(_holds_model, matches), key=_step_order):
        # Else a bare name could be taken for a preset, a home folder or a quoted text.
        return [path if re.match(r"(?!['\"~]).*/", path) else f"./{path}" for path in paths]
    if not matches:
        raise ConfigError(f"{key}: nothing matches {pattern}")
    inner = [path for match in matches for path in glob.glob(f"{glob.escape(match)}/*")]
    hint = f" Did you mean {pattern.rstrip('/')}/* ?" if any(map(_holds_model, inner)) else ""
    names = ", ".join(sorted(Path(path).name for path in matches)[:5])
    raise ConfigError(f"{key}: {pattern} matches no checkpoint or model, only {names}.{hint}")


def _holds_model(path: str) -> bool:
    """An incomplete checkpoint counts too, so that its job fails and leaves no silent gap."""
    if is_gguf(path):
        return True
    folder = Path(path)
    unfinished = folder.name.startswith((".", "tmp-checkpoint-"))
    # A run sets aside what is damaged or replaced. Its `.weights` folders are good models.
    is_discarded = is_set_aside(folder) and folder.suffix != ".weights"
    if unfinished or is_discarded or not folder.is_dir():
        return False
    named = CHECKPOINT_NAME.fullmatch(folder.name) is not None
    return named or any((folder / name).is_file() for name in _MODEL_FILES)


def _step_order(path: str) -> tuple[list[str | int], float, list[str | int]]:
    """Sort by run, then by step. Folders with no step come last, by the numbers in their names."""
    parent, name = os.path.split(path)
    if named := CHECKPOINT_NAME.fullmatch(name):
        step: int | None = int(named[1])
    else:
        place = training_place(ModelConfig(path), quiet=True)
        step = place.step if place else None
    return _natural(parent), math.inf if step is None else step, _natural(name)


def _natural(text: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", text))]
